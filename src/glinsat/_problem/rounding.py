"""The rounding error that data carries from the dtype it was given in."""

import math
from collections.abc import Sequence
from typing import Any

from glinsat._arrays import Array, Device, get_default_namespace, get_namespace, to_device
from glinsat._problem.fields import BOUNDS, SIDES, as_array, broadcast_last_axis, move_to_one_device
from glinsat._problem.sources import (
    Derived,
    Parameters,
    Swaps,
    evaluate,
    get_roundoff,
    iter_leaves,
    map_leaves,
    replace_abstract_leaves,
)
from glinsat._solver.constants import DOUBLE, ROUNDINGS_OF_B

type Rounding = float | Array  # a unit roundoff: one for all rows, or a float64 vector with one for each


def compute_rounding(source: Any, swaps: Swaps = (), parameters: Parameters | None = None) -> Rounding:
    """For each row of a right-hand side, the unit roundoff of the coarsest dtype that it depends on.

    NaN in place of the leaves of one dtype marks the rows that depend on them, whatever the `Derived` computes.
    """
    if not isinstance(source, Derived):
        items = [get_roundoff(item) for item in source] if isinstance(source, list | tuple) else []
        is_mixed_vector = len(set(items)) > 1 and as_array("b", source).ndim == 1
        return as_array("b", items) if is_mixed_vector else get_roundoff(source, swaps, parameters)
    rounding: Rounding = 0.0
    for level in sorted({get_roundoff(leaf, swaps, parameters) for leaf in iter_leaves(source)} - {0.0}):

        def mark_leaf(leaf: Any, level: float = level) -> Any:
            concrete = replace_abstract_leaves(leaf, swaps, parameters)
            if get_roundoff(leaf, swaps, parameters) != level:
                return concrete
            array = as_array("b", evaluate(concrete, swaps, parameters))
            return get_namespace(array).stop_gradient(array) * math.nan

        marked = as_array("b", evaluate(map_leaves(source, mark_leaf), swaps, parameters))
        xp = get_namespace(marked)
        is_marked = xp.isnan(xp.atleast_2d(marked))
        is_marked = is_marked.reshape((math.prod(is_marked.shape[:-1]), is_marked.shape[-1])).all(0)
        rounding = take_coarser(rounding, level * xp.astype(is_marked, xp.float64))
    return rounding


def take_coarser(first: Rounding, second: Rounding) -> Rounding:
    if isinstance(first, float) and isinstance(second, float):
        return max(first, second)
    for rounding, other in ((first, second), (second, first)):
        if isinstance(rounding, float) and not rounding:
            return other
    first, second = move_to_one_device([as_array("b", first), as_array("b", second)])
    return get_namespace(first).maximum(first, second)


def stack_rounding(roundings: Sequence[Rounding], row_counts: Sequence[int], device: Device) -> Rounding:
    """The rounding of several blocks of rows, one below the other."""
    blocks = [(rounding, count) for rounding, count in zip(roundings, row_counts) if count]
    if all(isinstance(rounding, float) for rounding, _ in blocks) and len({rounding for rounding, _ in blocks}) <= 1:
        return blocks[0][0] if blocks else 0.0
    vectors = [broadcast_last_axis(to_device(as_array("b", rounding), device), count) for rounding, count in blocks]
    return get_namespace(device).concat(vectors)


def join_rounding(roundings: Sequence[dict[str, Any]], row_counts: Sequence[dict[str, int]]) -> dict[str, Any]:
    """The rounding of each field of an intersection, from those of its operands."""
    joined = {name: max(own.get(name, 0.0) for own in roundings) for name in BOUNDS}
    for name in SIDES:
        counts = [own.get(name, 0) for own in row_counts]
        joined[name] = stack_rounding([own.get(name, 0.0) for own in roundings], counts, get_default_namespace().host)
    return joined


def uncross_bounds(lower: Array, upper: Array, rounding: float) -> Array:
    """`upper`, raised to `lower` where the two cross by a rounding error. It keeps its gradient.

    Beside a bound of 0 that error comes from cancellation, so it is relative to the sample's median width.
    """
    xp = get_namespace(lower, upper)
    if xp.can_read(lower, upper) and not (lower > upper).any():
        return upper
    low, high = xp.broadcast_arrays(*xp.atleast_1d(xp.stop_gradient(lower), xp.stop_gradient(upper)))
    width = high - low
    is_regular = (width > 0) & (width < math.inf)
    middle = xp.clip((xp.sum(is_regular, axis=-1, keepdims=True) - 1) // 2, 0, width.shape[-1])
    median_width = xp.zero_nonfinite(xp.take_along_axis(xp.sort(xp.where(is_regular, width, math.inf)), middle, -1))
    scale = xp.minimum(abs(low), abs(high))
    error = ROUNDINGS_OF_B * xp.where(scale > 0, (rounding + DOUBLE.epsilon) * scale, DOUBLE.epsilon * median_width)
    return xp.where((width < 0) & (-width <= error) & (error < math.inf), low + (upper - high), upper)
