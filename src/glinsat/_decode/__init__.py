"""An exact optimum of the scores over a set, for use after training."""

from typing import Any, Literal, overload

from glinsat._arrays import get_device, get_namespace, to_device
from glinsat._decode.batch import check_statuses, decode_batch
from glinsat._decode.graphs import decode_by_graph
from glinsat._host_call import call_on_host, prepare_host_call
from glinsat._problem.constraints import Constraints
from glinsat._problem.fields import as_array, flatten_shape
from glinsat._problem.standard_form import StandardForm


@overload
def decode(
    scores: Any, constraints: Constraints, integer: Any = ..., *, return_status: Literal[False] = ..., **more: Any
) -> Any: ...
@overload
def decode(
    scores: Any, constraints: Constraints, integer: Any = ..., *, return_status: Literal[True], **more: Any
) -> tuple[Any, Any]: ...
def decode(
    scores: Any,
    constraints: Constraints,
    integer: Any = True,
    *,
    time_limit: float = 60.0,
    return_status: bool = False,
    batch: Any = None,
    **fields: Any,
) -> Any:
    """The feasible point that maximises `scores . x`, less the price of any soft row it misses. It has no gradient.

    Args:
        scores: `(..., n)`, or in the set's shape; a tensor or a NumPy array. An infinite score holds its variable at
            a bound.
        constraints: The set. Its auxiliary variables are always continuous.
        integer: Whether the variables are integers: one flag for all, or one for each.
        time_limit: Seconds for each sample.
        return_status: Return `(x, status)` instead of raising. A sample that ran out of time has `MAX_ITER`, and the
            best point found, if any.
        batch: For each variable, the index of its graph. The status and `time_limit` are then for each graph.
        **fields: Replace the set's data for this call, as `parameters=` does for a set from CVXPY.

    Returns:
        The point, in the shape and type of `scores`.

    Raises:
        SolveError: If any sample has no proved optimum.

    Example:
        >>> import glinsat, torch
        >>> glinsat.decode(torch.tensor([3.0, 2.0, 2.0]), glinsat.sets.knapsack([3, 2, 2], 4))
        tensor([0., 1., 1.])
    """
    if not time_limit > 0:
        raise ValueError(f"time_limit must be a positive number of seconds; got {time_limit!r}")
    flat, form = prepare_host_call("scores", scores, constraints, fields)
    xp, device = get_namespace(flat), get_device(flat)

    def convert(name: str, value: Any) -> Any:
        if isinstance(value, bool | float):
            return xp.full((1,), value, dtype=xp.float64, device=device)
        return to_device(as_array(name, value), device)

    flags = flatten_shape(convert("integer", integer), constraints.shape)
    if flags.shape not in ((), (form.count,)) and not isinstance(integer, bool):
        raise ValueError(
            f"integer must be one flag, or one for each of {form.count} variables; got shape {tuple(flags.shape)}"
        )

    def decode_form(points: Any, part: StandardForm, is_integer: Any, is_strict: bool = False) -> Any:
        costs = part.rhs.reshape(-1)[:0] if part.costs is None else part.costs
        arrays = points, costs, *part[:5], is_integer, convert("rounding", part.rounding)
        return call_on_host("decode", decode_batch, arrays, sum(part.counts[:2]), float(time_limit), is_strict)

    if batch is None:
        x, status = decode_form(flat, form, flags.reshape(-1) != 0, not return_status)
    else:
        x, status = decode_by_graph(decode_form, flat, form, flags.reshape(-1) != 0, batch)
        if not return_status:
            check_statuses(status, "graphs")
    x = to_device(x.reshape(scores.shape), get_device(scores))
    return (x, to_device(status, get_device(scores))) if return_status else x
