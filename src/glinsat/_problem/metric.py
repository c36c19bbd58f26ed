"""The matrix `M` of the Euclidean regulariser `x'Mx / 2`, from `weights=` or `metric=`."""

import functools
import math
from typing import Any, NamedTuple

from glinsat._arrays import (
    Array,
    Device,
    get_device,
    get_namespace,
    is_compiling,
    is_on_host,
    is_tracing,
    to_device,
)
from glinsat._entries import Entries, join, split_index
from glinsat._memory import require
from glinsat._planner.structures import mark_constant
from glinsat._problem.fields import as_array, as_entries, broadcast_last_axis, flatten_field, is_live
from glinsat._problem.spectrum import MAX_DENSE_SIZE, MAX_NEGATIVE_EIGENVALUE, clip_spectrum
from glinsat._problem.validation import ShapeError, broadcasts_to
from glinsat._solver.constants import NULL_EIGENVALUE, SINGLE

METRICS = "weights", "metric"
REQUIREMENTS = {
    "weights": "weights must be finite and not negative",
    "metric": "metric must be finite, symmetric and positive semidefinite: no eigenvalue below -1e-6 of the largest",
}
# Of `sqrt(M_ii M_jj)`. Rounding in float32 stays below it, even after an inverse; half of a matrix does not.
_MAX_ASYMMETRY = 1e-3


class Metric(NamedTuple):
    """`below` is the strictly lower triangle, or None. A sample whose matrix is invalid has NaN on its diagonal."""

    name: str
    diagonal: Array
    below: Entries | None
    null_eigenvalue: Array | None = None  # see `clip_spectrum`; None if it is known to be 0

    def to_device(self, device: Device) -> "Metric":
        below = None if self.below is None else self.below.to_device(device)
        null_eigenvalue = None if self.null_eigenvalue is None else to_device(self.null_eigenvalue, device)
        return Metric(self.name, to_device(self.diagonal, device), below, null_eigenvalue)

    def fit_to(self, points: Array, label: str) -> "Metric":
        """On the device of a batch of flat points, and as long as they are."""
        count, own = points.shape[-1], self.diagonal.shape
        lengths = ((count,), (1,), ()) if self.name == "weights" else ((count,),)
        if own[-1:] not in lengths or not broadcasts_to(own[:-1], points.shape[:-1]):
            raise ShapeError(
                f"{{{self.name}}}, and {{{label}}}. The former covers the {count} scored variables, and its leading "
                "axes must broadcast to the batch without enlarging it",
                {self.name: own if self.name == "weights" else (*own, own[-1]), label: points.shape},
            )
        return self._replace(diagonal=broadcast_last_axis(self.diagonal, count)).to_device(get_device(points))

    def build_arguments(self) -> tuple[Array, Array | None]:
        """The values and the pattern that the solver takes."""
        if self.below is None:
            return self.diagonal, None
        return join([self.diagonal, self.below.values]), self.below.index

    def matvec(self, x: Array) -> Array:
        product = get_namespace(self.diagonal).zero_nonfinite(self.diagonal, 1.0) * x
        return product if self.below is None else product + self.below.matvec(x) + self.below.rmatvec(x)


def choose_metric(weights: Any, metric: Any, regularizer: str) -> tuple[str, Any] | None:
    """The name and the value of the one that is given."""
    if weights is None and metric is None:
        return None
    if weights is not None and metric is not None:
        raise ValueError("weights and metric were both given; pass one, since weights is a diagonal metric")
    name, value = ("weights", weights) if metric is None else ("metric", metric)
    if regularizer != "euclidean":
        raise ValueError(f'{name} needs regularizer="euclidean"; got {regularizer!r}')
    return name, value


def parse_metric(name: str, value: Any, shape: tuple[int, ...] | None) -> Metric:
    """Constant data that all samples share is refused at once. Other bad data fails only its own samples, later."""
    if name == "weights":
        diagonal, below, null_eigenvalue = flatten_field(name, as_array(name, value), shape), None, None
        is_valid = (diagonal >= 0) & (diagonal < math.inf)
    else:
        diagonal, below, null_eigenvalue, is_valid = _parse_matrix(as_entries(name, value, prune=False))
    if diagonal.ndim <= 1 and is_on_host(diagonal) and not (is_live(diagonal) or is_tracing() or is_valid.all()):
        raise ValueError(REQUIREMENTS[name])
    return Metric(name, get_namespace(diagonal).where(is_valid, diagonal, math.nan), below, null_eigenvalue)


def _parse_matrix(matrix: Entries) -> tuple[Array, Entries | None, Array | None, Array]:
    xp, count = get_namespace(matrix.values), matrix.column_count
    if matrix.row_count != count:
        raise ValueError(f"metric must be square; got {matrix.row_count} by {count}. Pass a diagonal as weights=")
    diagonal, lower, upper, index = _split_triangles(matrix)
    constant = xp.stop_gradient(diagonal)
    margin = MAX_NEGATIVE_EIGENVALUE * xp.max(constant, axis=-1, keepdims=True)
    if not index.shape[1]:
        is_valid = xp.all((constant >= -margin) & (constant < math.inf), axis=-1, keepdims=True)
        return _replace_value(diagonal, xp.clip(constant, 0.0, math.inf)), None, None, is_valid
    root = xp.sqrt(abs(constant) + margin)
    tolerance = _MAX_ASYMMETRY * xp.gather(root, index[0]) * xp.gather(root, index[1])
    is_valid = xp.all(abs(lower - upper) <= tolerance, axis=-1, keepdims=True)
    is_valid = is_valid & xp.all(xp.isfinite(constant), axis=-1, keepdims=True)
    diagonal, below = xp.zero_nonfinite(diagonal), Entries(xp.zero_nonfinite((lower + upper) / 2), index, count, count)
    constants, is_skipped = (xp.stop_gradient(diagonal), xp.stop_gradient(below.values)), ~is_valid
    if matrix.index is None or count <= MAX_DENSE_SIZE:
        is_skipped = is_skipped | _is_clearly_definite(constants[0], below.with_values(constants[1]))
    if xp.is_known(is_skipped):
        return diagonal, below, None, is_valid
    *clipped, null_eigenvalue = xp.update_on_host(clip_spectrum, (*constants, xp.zeros_like(margin)), is_skipped, index)
    diagonal, below = _replace_value(diagonal, clipped[0]), below.with_values(_replace_value(below.values, clipped[1]))
    is_valid = is_valid & ~xp.isnan(clipped[0])
    return diagonal, below, None if xp.is_known(null_eigenvalue == 0) else null_eigenvalue, is_valid


def _split_triangles(matrix: Entries) -> tuple[Array, Array, Array, Array]:
    """The diagonal, the entries below it, their transposes above it, and the coordinates of the former."""
    count, values = matrix.column_count, matrix.values
    xp, device = get_namespace(values), get_device(values)
    if matrix.index is None:
        is_cacheable = get_namespace(device).can_cache(values)
        index = (_get_cached_triangle_index if is_cacheable else xp.build_triangle_index)(count, device)
        row, column = split_index(index)
        lower, upper = xp.gather(values, row * count + column), xp.gather(values, column * count + row)
        return values[..., :: count + 1], lower, upper, index
    row, column = split_index(matrix.index)
    on_diagonal = xp.arange(count, device=device) * (count + 1)
    mirrored = xp.concat([xp.maximum(row, column) * count + xp.minimum(row, column), on_diagonal])
    flat_index, position = xp.unique(mirrored, return_inverse=True)
    lower, upper = (
        xp.segment_sum(xp.where(is_inside, values, 0.0), position[:-count], len(flat_index))
        for is_inside in (row >= column, row < column)
    )
    is_below = flat_index // count > flat_index % count
    index = xp.stack([flat_index // count, flat_index % count])[:, is_below]
    return lower[..., ~is_below], lower[..., is_below], upper[..., is_below], index


@functools.lru_cache(maxsize=8)
def _get_cached_triangle_index(count: int, device: Device) -> Array:
    with (xp := get_namespace(device)).constant_scope():
        mark_constant(index := xp.build_triangle_index(count, device))
    return index


def _is_clearly_definite(diagonal: Array, below: Entries) -> Array:
    """The quick test that most metrics pass. It is in their own framework, so they stay on their device."""
    xp, device, count = get_namespace(diagonal), get_device(diagonal), below.column_count
    if not is_compiling():
        suggestion = "Pass a sparse metric, or one that the samples share."
        require(32 * math.prod(diagonal.shape) * count, device, "Checking the metric", suggestion)
    triangle, identity = below.to_dense(), xp.eye(count, dtype=diagonal.dtype, device=device)
    margin = NULL_EIGENVALUE if diagonal.dtype.itemsize == 8 else SINGLE.backward_error  # JAX may lack float64
    return xp.is_positive_definite(triangle + triangle.mT + ((1 - margin) * diagonal)[..., None] * identity)[..., None]


def _replace_value(array: Array, value: Array) -> Array:
    """`value`, with the derivative of `array`."""
    return value + (array - get_namespace(array).stop_gradient(array))
