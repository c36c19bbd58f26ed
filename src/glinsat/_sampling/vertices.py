"""Random vertices of a set."""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from glinsat._arrays import Array, get_device, get_namespace, to_device
from glinsat._basis import compress_columns, require_inverse
from glinsat._host_call import as_rows, call_on_host, prepare_host_call
from glinsat._memory import require
from glinsat._problem.constraints import Constraints
from glinsat._runtime.cpu.chunks import run_in_chunks
from glinsat._sampling.pivotal import OUTSIDE, SAMPLED, UNBOUNDED, Draws, Polytope, sample_vertices
from glinsat._status import InvalidInputError

_TOLERANCE = 1e-3  # relative, and as loose as the loosest default of the layer: a wrong point misses by far more
_MAX_SEED = 2**63 - 1
_ERRORS = {
    OUTSIDE: "is not a point of the set. Pass the layer's output, with the same fields",
    UNBOUNDED: "is in an unbounded set, where it need not be a mean of vertices. Give the variables finite bounds",
}


def sample_vertex(
    x: Any, constraints: Constraints, sample_shape: Sequence[int] = (), generator: Any = None, **fields: Any
) -> Any:
    """Random vertices of the set, whose expectation is `x`. The gradient is the identity (straight-through).

    Where the set's vertices are integral, as for a top-k, an assignment, a matching, a routing or a flow with integer
    data, so are the samples, and they meet the rows exactly.

    Args:
        x: Points of the set, such as the layer's output: `(..., n)`, or in the set's shape. A tensor or a NumPy array.
        constraints: A bounded set, with neither auxiliary variables nor soft rows.
        sample_shape: The shape of the independent draws for each point.
        generator: A `torch.Generator` for a tensor, and by default torch's global one. For an array, a
            `numpy.random.Generator` or a seed.
        **fields: Replace the set's data for this call, as `parameters=` does for a set from CVXPY.

    Returns:
        `(*sample_shape, *x.shape)`, in the type of `x`.

    Raises:
        InvalidInputError: If a point violates a row or a bound by more than 0.1% of its size, or the set is unbounded.

    Example:
        >>> import glinsat, torch
        >>> x = torch.tensor([0.9, 0.6, 0.5])
        >>> vertices = glinsat.sample_vertex(x, glinsat.sets.top_k(3, 2), (10_000,), torch.Generator().manual_seed(0))
        >>> vertices.sum(1).unique(), vertices.mean(0).round(decimals=1)
        (tensor([2.]), tensor([0.9000, 0.6000, 0.5000]))
    """
    points, form = prepare_host_call("x", x, constraints, fields)
    if form.costs is not None:
        raise ValueError("sample_vertex takes a set with neither auxiliary variables nor soft rows")
    sizes: Any = (sample_shape,) if isinstance(sample_shape, numbers.Integral) else sample_shape
    if not (isinstance(sizes, Sequence) and all(isinstance(size, int | np.integer) and size >= 0 for size in sizes)):
        raise ValueError(f"sample_shape must be a sequence of sizes, such as (8,); got {sample_shape!r}")
    xp, device, count = get_namespace(x), get_device(x), math.prod(sizes)
    if isinstance(points, np.ndarray):
        require(count * (12 * points.size + 8 * points[..., :1].size), None, f"Drawing {count} vertices", "Draw fewer.")
    seeds = to_device(_draw_seeds(x, (*points.shape[:-1], count), generator), get_device(points))
    tol = max(_TOLERANCE, float(xp.finfo(x.dtype).eps)) if x.dtype.itemsize < 4 else _TOLERANCE
    vertices = call_on_host("sample_vertex", sample_batch, (points, seeds, *form[:5]), tol)[0]
    vertices = to_device(get_namespace(vertices).moveaxis(vertices, -2, 0).reshape((*sizes, *x.shape)), device)
    return vertices + (x - xp.stop_gradient(x)) if xp.is_live(x) else vertices


def sample_batch(x: np.ndarray, seeds: np.ndarray, *arguments: Any) -> tuple[np.ndarray, np.ndarray]:
    """`(..., draws, n)` for `seeds` of shape `(..., draws)`, and a status. The arguments are a form's, and `tol`."""
    (*data, pattern, tol), batch = arguments, x.shape[:-1]
    polytope = Polytope._make(as_rows(array.astype(float, copy=False), batch) for array in data)
    shape = polytope.rhs.shape[1], polytope.lower.shape[1]
    require_inverse(shape[0], "sample_vertex")
    points, seeds = as_rows(x.astype(float, copy=False), batch, True), as_rows(seeds, batch, True)
    vertices, status = np.empty((*seeds.shape, x.shape[-1])), np.full(len(points), SAMPLED)
    draws, columns = Draws(points, seeds, vertices, status), compress_columns(pattern, shape)
    run_in_chunks(functools.partial(sample_vertices, columns, polytope, draws, tol), seeds.size, shape[1])
    for failure, reason in _ERRORS.items() if status.any() else ():
        if samples := np.flatnonzero(status == failure).tolist():
            raise InvalidInputError(f"sample_vertex: in samples {samples[:8]}, x {reason}", samples)
    return vertices.astype(x.dtype, copy=False).reshape((*batch, *vertices.shape[1:])), status.reshape(batch)


def _draw_seeds(x: Array, shape: tuple[int, ...], generator: Any) -> Array:
    """One for each vertex, so that a vertex depends on no other sample."""
    xp = get_namespace(x)
    if xp.name != "torch":
        if not isinstance(generator, np.random.Generator | numbers.Integral | None):
            raise TypeError(f"for an array, generator must be a numpy.random.Generator or a seed; got {generator!r}")
        return np.random.default_rng(generator).integers(_MAX_SEED, size=shape)  # type: ignore[arg-type]
    if generator is None:
        return xp.randint(_MAX_SEED, shape, device=xp.host)
    if not isinstance(generator, xp.Generator):
        raise TypeError(f"for a tensor, generator must be a torch.Generator; got {generator!r}")
    return xp.randint(_MAX_SEED, shape, generator=generator, device=generator.device)
