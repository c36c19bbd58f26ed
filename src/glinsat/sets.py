"""Ready-made constraint sets. Combine them, with each other or with any `Constraints`, by `&`.

A set over a `p` by `q` matrix takes scores of shape `(..., p, q)`, or flat and row-major. Sizes are integers; every
other argument may be a tensor or an array, with leading axes to make it per sample, and may require a gradient.
"""

import math
from typing import Any

from glinsat._arrays import Array, get_default_namespace, get_device, get_namespace, is_compiling, is_tracing
from glinsat._entries import Entries, join, stack
from glinsat._memory import require, require_batch
from glinsat._problem.constraints import Constraints
from glinsat._problem.field_set import as_column
from glinsat._problem.fields import as_array, as_entries, broadcast_last_axis, move_to_one_device
from glinsat._problem.sources import Derived, Rows, recipe
from glinsat._problem.validation import parse_size

__all__ = [
    "assignment",
    "flow",
    "knapsack",
    "l1_ball",
    "monotone",
    "partial_matching",
    "routing",
    "simplex",
    "top_k",
    "transport",
]


def simplex(n: int) -> Constraints:
    """`n` weights in [0, 1] that sum to 1.

    Args:
        n: The number of weights.

    Returns:
        A set with one `=` row.

    Raises:
        ValueError: If `n` is less than 1.

    Example:
        >>> simplex(3)
        Constraints(3 variables in [0, 1]; 1 = row (3 entries))
    """
    return top_k(n, 1.0)


def top_k(n: int, k: Any) -> Constraints:
    """`n` values in [0, 1] that sum to `k`.

    Args:
        n: The number of values.
        k: A scalar, or one value for each sample as `(batch,)` or `(batch, 1)`.

    Returns:
        A set with one `=` row, whose `b_eq` is `k`.

    Raises:
        ValueError: If `n` is less than 1.

    Example:
        >>> top_k(5, [1, 2])
        Constraints(5 variables in [0, 1]; 1 = row (5 entries); per sample: b_eq)
    """
    return Constraints(A_eq=_build_row_sums(1, parse_size("n", n)), b_eq=_as_per_sample("k", k), lower=0.0, upper=1.0)


def assignment(p: int, q: int | None = None) -> Constraints:
    """A `p` by `q` matrix in [0, 1] whose rows and columns sum to 1; along the longer side, to at most 1.

    Args:
        p: The number of rows.
        q: The number of columns; by default `p`.

    Returns:
        A set of shape `(p, q)`.

    Raises:
        ValueError: If a size is less than 1.

    Example:
        >>> assignment(2, 3)
        Constraints(2 by 3 variables in [0, 1]; 3 <= rows (6 entries); 2 = rows (6 entries))
    """
    p, q = parse_size("p", p), parse_size("q", p if q is None else q)
    rows, columns = _build_row_sums(p, q), _build_column_sums(p, q)
    if p == q:
        return Constraints(A_eq=stack(rows, columns), b_eq=1.0, lower=0.0, upper=1.0, shape=(p, q))
    shorter, longer = (rows, columns) if p < q else (columns, rows)
    return Constraints(A_eq=shorter, b_eq=1.0, A_le=longer, b_le=1.0, lower=0.0, upper=1.0, shape=(p, q))


def partial_matching(p: int, q: int, pairs: Any) -> Constraints:
    """A `p` by `q` matrix in [0, 1] whose rows and columns sum to at most 1, and all of it to `pairs`.

    Args:
        p: The number of rows.
        q: The number of columns.
        pairs: A scalar, or one value for each sample as `(batch,)` or `(batch, 1)`.

    Returns:
        A set of shape `(p, q)`, whose `b_eq` is `pairs`.

    Raises:
        ValueError: If a size is less than 1.

    Example:
        >>> partial_matching(2, 3, 1)
        Constraints(2 by 3 variables in [0, 1]; 5 <= rows (12 entries); 1 = row (6 entries))
    """
    p, q = parse_size("p", p), parse_size("q", q)
    margins, everything = stack(_build_row_sums(p, q), _build_column_sums(p, q)), _build_row_sums(1, p * q)
    total = _as_per_sample("pairs", pairs)
    return Constraints(A_le=margins, b_le=1.0, A_eq=everything, b_eq=total, lower=0.0, upper=1.0, shape=(p, q))


def routing(tokens: int, experts: int, k: Any, capacity: Any) -> Constraints:
    """A matrix in [0, 1] in which each token takes `k` experts, and each expert at most `capacity` tokens.

    Args:
        tokens: The number of rows.
        experts: The number of columns.
        k: A scalar, or `(..., tokens)`. A token whose `k` is 0, such as padding, goes to no expert.
        capacity: A scalar, or `(..., experts)`. For either, one value for each sample is `(batch, 1)`.

    Returns:
        A set of shape `(tokens, experts)`, whose `b_eq` is `k` and `b_le` is `capacity`.

    Raises:
        ValueError: If a size is less than 1, or `k` or `capacity` has another shape.

    Example:
        >>> routing(8, 4, 2, 5)
        Constraints(8 by 4 variables in [0, 1]; 4 <= rows (32 entries); 8 = rows (32 entries))
    """
    p, q = parse_size("tokens", tokens), parse_size("experts", experts)
    _check_last_axis("k", k, p, "tokens")
    _check_last_axis("capacity", capacity, q, "experts")
    rows, columns = _build_row_sums(p, q), _build_column_sums(p, q)
    return Constraints(A_eq=rows, b_eq=k, A_le=columns, b_le=capacity, lower=0.0, upper=1.0, shape=(p, q))


def transport(supply: Any, demand: Any) -> Constraints:
    """A plan whose rows sum to `supply` and columns to `demand`, which must have equal totals.

    Entry `(i, j)` lies between 0 and `min(supply[i], demand[j])`.

    Args:
        supply: `(..., p)`.
        demand: `(..., q)`.

    Returns:
        A set of shape `(p, q)`, whose `b_eq` is `supply` and then `demand`. If a call replaces that, the caps follow.

    Raises:
        ValueError: If a marginal is not a vector, or a batch of them.

    Example:
        >>> transport([1, 3], [2, 2]).upper.tolist()
        [1.0, 1.0, 2.0, 2.0]
    """
    p, q = _get_length("supply", supply), _get_length("demand", demand)
    margins = stack(_build_row_sums(p, q), _build_column_sums(p, q))
    sums, limits = (Derived(function, (supply, demand)) for function in (_join_marginals, _take_smaller_marginal))
    plans = Constraints(A_eq=margins, b_eq=sums, lower=0.0, upper=limits, shape=(p, q))
    plans._tied = {"upper": Derived(_take_smaller_marginal, (Rows("b_eq", 0, p), Rows("b_eq", p, p + q)))}
    return plans


def flow(tail: Any, head: Any, supply: Any, capacity: Any) -> Constraints:
    """A flow between 0 and `capacity` on each arc `tail[e] -> head[e]`.

    Args:
        tail: The node that each arc leaves, counted from 0.
        head: The node that each arc enters.
        supply: Outflow minus inflow at each node, `(..., nodes)`: positive at a source and negative at a sink.
        capacity: A scalar, or `(..., arcs)`.

    Returns:
        A set with one variable for each arc, whose `b_eq` is `supply` and `upper` is `capacity`.

    Raises:
        ValueError: If an arc names no node, or the lengths differ.

    Example:
        >>> flow([0, 0, 1], [1, 2, 2], [3, 0, -3], 2)
        Constraints(3 variables in [0, 2]; 3 = rows (6 entries))
    """
    nodes = _get_length("supply", supply)
    tail, head = _parse_node_indices("tail", tail, nodes), _parse_node_indices("head", head, nodes)
    if tail.shape != head.shape:
        raise ValueError(f"tail and head need one node for each arc; got {len(tail)} and {len(head)}")
    _check_last_axis("capacity", capacity, len(tail), "arcs")
    xp = get_namespace(tail)
    arcs = xp.nonzero(tail != head)[0]  # a loop leaves its node's balance alone
    incidence = _build_differences(xp.concat([tail[arcs], head[arcs]]), xp.concat([arcs, arcs]), nodes, len(tail))
    return Constraints(A_eq=incidence, b_eq=supply, lower=0.0, upper=capacity)


def knapsack(weights: Any, capacity: Any) -> Constraints:
    """Values in [0, 1] with `weights @ x <= capacity`.

    Args:
        weights: One row `(n,)`, or a matrix `(..., resources, n)`. So one row for each sample is `(batch, 1, n)`.
        capacity: For one row, a scalar or one value for each sample. For a matrix, one for each resource.

    Returns:
        A set whose `A_le` is `weights` and `b_le` is `capacity`.

    Raises:
        ValueError: If `capacity` does not fit the rows.

    Example:
        >>> knapsack([3, 2, 2], 4)
        Constraints(3 variables in [0, 1]; 1 <= row (3 entries))
    """
    one_row = as_entries("weights", weights).row_count == 1
    return Constraints(
        A_le=weights, b_le=_as_per_sample("capacity", capacity) if one_row else capacity, lower=0.0, upper=1.0
    )


def l1_ball(n: int, radius: Any) -> Constraints:
    """`n` values between `-radius` and `radius`, whose absolute values sum to at most `radius`.

    Args:
        n: The number of values. The set has as many auxiliary variables, each at least its value's size.
        radius: A scalar, or one value for each sample as `(batch,)` or `(batch, 1)`.

    Returns:
        A set whose `b_le` is `radius`. If a call replaces that, the box follows.

    Raises:
        ValueError: If `n` is less than 1, or a shared `radius` is negative.

    Example:
        >>> l1_ball(3, 2)
        Constraints(3 variables in [-2, 2]; 3 auxiliary; 1 <= row (3 entries); 6 >= rows (12 entries))
    """
    n, limit = parse_size("n", n), _as_per_sample("radius", radius)
    xp, rows = get_default_namespace(), _build_flat_index(2, n)
    # One auxiliary t for each variable: t - x >= 0 and t + x >= 0, and the sum of t is at most the radius.
    signs = xp.astype(xp.where(rows < n, -1.0, 1.0), xp.float64)
    index = xp.stack([xp.concat([rows, rows]), xp.concat([rows % n, n + rows % n])])
    above_size = Entries(xp.concat([signs, xp.ones_like(signs)]), index, 2 * n, 2 * n)
    total = Entries(signs[n:], xp.stack([xp.zeros_like(rows[n:]), rows[n:]]), 1, 2 * n)
    lower, upper = (Derived(_compute_ball_bound, (sign, n, limit)) for sign in (-1, 1))
    ball = Constraints(A_le=total, b_le=limit, A_ge=above_size, b_ge=0.0, lower=lower, upper=upper, auxiliary=n)
    given = Rows("b_le", 0, 1)
    ball._tied = {
        "lower": Derived(_compute_ball_bound, (-1, n, given)),
        "upper": Derived(_compute_ball_bound, (1, n, given)),
    }
    ball._lifted, ball._sealed = True, {"ge": "l1_ball"}
    return ball


def monotone(n: int, lower: Any, upper: Any) -> Constraints:
    """`n` values between `lower` and `upper` that never fall: `x[i] <= x[i + 1]`.

    Args:
        n: The number of values.
        lower: A scalar, or `(..., n)`.
        upper: Likewise.

    Returns:
        A set with `n - 1` rows `x[i] - x[i + 1] <= 0`, so a `b_le` of `-step` asks for a rise of at least `step`.

    Raises:
        ValueError: If `n` is less than 1, or a bound has another length.

    Example:
        >>> monotone(4, 0, 1)
        Constraints(4 variables in [0, 1]; 3 <= rows (6 entries))
    """
    xp, rows = get_default_namespace(), _build_flat_index(1, parse_size("n", n))[:-1]
    steps = _build_differences(xp.concat([rows, rows]), xp.concat([rows, rows + 1]), n - 1, n)
    return Constraints(A_le=steps, b_le=0.0, lower=lower, upper=upper)


def _build_row_sums(p: int, q: int) -> Entries:
    return _build_sums(_build_flat_index(p, q) // q, p)


def _build_column_sums(p: int, q: int) -> Entries:
    return _build_sums(_build_flat_index(p, q) % q, q)


def _build_flat_index(p: int, q: int) -> Array:
    xp = get_default_namespace()
    if not is_compiling():  # the message would specialise symbolic sizes
        require(250 * p * q, xp.host, f"A set of {p * q} variables", "Use a smaller one.")
    return xp.arange(p * q, device=xp.host)


def _build_sums(rows: Array, row_count: int) -> Entries:
    """The matrix that adds each variable to its row."""
    xp = get_default_namespace()
    index = xp.stack([rows, xp.arange(rows.shape[0], device=xp.host)])
    return Entries(xp.ones_like(rows, dtype=xp.float64), index, row_count, rows.shape[0])


def _build_differences(rows: Array, columns: Array, row_count: int, column_count: int) -> Entries:
    """The matrix with 1 at the first half of these coordinates, and -1 at the second half."""
    xp = get_namespace(rows)
    ones = xp.fill_vector(rows.shape[0] // 2, 1.0, get_device(rows))
    return Entries(xp.concat([ones, -ones]), xp.stack([rows, columns]), row_count, column_count)


def _as_per_sample(name: str, value: Any) -> Any:
    return Derived(as_column, (name, value))


@recipe("both_marginals")
def _join_marginals(supply: Any, demand: Any) -> Array:
    return join(move_to_one_device([as_array("supply", supply), as_array("demand", demand)]))


@recipe("smaller_marginal")
def _take_smaller_marginal(supply: Any, demand: Any) -> Array:
    supply, demand = move_to_one_device([as_array("supply", supply), as_array("demand", demand)])
    if not is_compiling():
        batch_size = max(math.prod(supply.shape[:-1]), math.prod(demand.shape[:-1]))
        require_batch(batch_size, 0, supply.shape[-1] * demand.shape[-1], get_device(supply))
    xp = get_namespace(supply, demand)
    smaller = xp.minimum(supply[..., None], demand[..., None, :])
    smaller = smaller.reshape((*smaller.shape[:-2], supply.shape[-1] * demand.shape[-1]))
    return xp.where(smaller < 0, 0.0, smaller)  # a negative marginal then fails as infeasible


@recipe("ball_bound")
def _compute_ball_bound(sign: int, n: int, radius: Array) -> Array:
    return sign * get_namespace(radius).pad_end(broadcast_last_axis(radius, n), n, math.inf)


def _check_last_axis(name: str, value: Any, length: int, items: str) -> None:
    shape = tuple(as_array(name, value).shape)
    if shape[-1:] not in ((), (1,), (length,)):
        raise ValueError(
            f"{name} has shape {shape}, but its last axis must be the {length} {items}; "
            "one value for each sample is (batch, 1)"
        )


def _get_length(name: str, value: Any) -> int:
    shape = as_array(name, value).shape
    if not shape or not shape[-1]:
        raise ValueError(f"{name} must be a vector, or a batch of them; got shape {tuple(shape)}")
    return shape[-1]


def _parse_node_indices(name: str, value: Any, nodes: int) -> Array:
    given = as_array(name, value)
    xp = get_namespace(given)
    if not xp.has_values(given):
        raise ValueError(
            f"{name} is on the meta device or is traced, and has no values; give it as a list, or with device='cpu'"
        )
    if given.ndim != 1 or not (is_tracing() or ((given >= 0) & (given < nodes) & (given == given.round())).all()):
        raise ValueError(
            f"{name} must be a vector of node numbers from 0 to {nodes - 1}, since supply has {nodes} nodes"
        )
    return xp.astype(given, xp.int64)
