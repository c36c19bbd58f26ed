"""The maps from the values of CVXPY Parameters to fields. Every transform sees through them."""

import math

from glinsat._arrays import Array, get_device, get_namespace, to_device
from glinsat._entries import Entries, join, split_index
from glinsat._problem.fields import move_to_one_device
from glinsat._problem.sources import recipe


@recipe("affine")
def apply_affine_map(offset: Array, weights: Array, index: Array, *values: Array) -> Array:
    """`offset + W p`, where `p` joins the values. `W` stays sparse, so that an infinite value meets no zero."""
    if not values:
        return offset
    offset, weights, index, *moved = move_to_one_device([offset, weights, index, *values])
    xp, (row, column) = get_namespace(*moved), split_index(index)
    return offset + xp.segment_sum(weights * xp.gather(join(moved), column), row, offset.shape[-1])


@recipe("matrix")
def build_matrix(values: Array, index: Array, row_count: int, column_count: int) -> Entries:
    return Entries(values, to_device(index, get_device(values)), row_count, column_count)


@recipe("tightest_bound")
def compute_tightest_bound(sign: float, coefficients: Array, sides: Array, columns: Array, column_count: int) -> Array:
    """The upper (`sign` 1) or lower (-1) bounds that the rows `coefficient * x[column] <= side` set."""
    slopes, sides, columns = move_to_one_device([sign * coefficients, sides, columns])
    xp = get_namespace(slopes, sides)
    is_bound = (slopes > 0) & xp.isfinite(sides)
    limits = xp.where(is_bound, sides, 0.0) / xp.where(is_bound, slopes, 1.0)
    is_inactive = xp.where(slopes < 0, sides > -math.inf, xp.where(slopes == 0, sides >= 0, sides == math.inf))
    limits = xp.where(is_bound, limits, xp.where(is_inactive, math.inf, math.nan))  # NaN fails the sample
    return sign * xp.segment_min(limits, columns, column_count) + 0.0
