"""Converts what users pass for a field to float64 arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from glinsat._arrays import (
    NUMPY,
    Array,
    Device,
    get_default_namespace,
    get_device,
    get_namespace,
    is_compiling,
    is_on_host,
    is_tracing,
    to_default,
    to_device,
)
from glinsat._entries import Entries
from glinsat._memory import require
from glinsat._status import ROW_KINDS

MATRICES, SIDES, PRICES = (tuple(f"{field}_{kind}" for kind in ROW_KINDS) for field in ("A", "b", "soft"))
BLOCKS = tuple(zip(MATRICES, SIDES, PRICES))
BOUNDS = "lower", "upper"
FIELDS = "A_le", "b_le", "A_ge", "b_ge", "A_eq", "b_eq", *BOUNDS, *PRICES
_MAX_UNCHECKED_SIZE = 1 << 20  # elements

Fields = dict[str, Any]  # `Entries` for a matrix, an array for the rest


def get_values(field: Any) -> Array:
    return field.values if isinstance(field, Entries) else field


def is_live(field: Any) -> bool:
    """Whether it may change or carry a derivative, so that its present values must not decide any structure."""
    return get_namespace(values := get_values(field)).is_live(values)


def is_array(value: Any) -> bool:
    return isinstance(value, get_namespace(value).array_types)


def as_field(name: str, value: Any, prune: bool = True) -> Any:
    return as_entries(name, value, prune) if name in MATRICES else as_array(name, value)


def as_array(name: str, value: Any) -> Array:
    """Dense and in float64. A tensor or a JAX tracer stays in its framework; other data goes to the default one."""
    if isinstance(value, Entries):
        return value.to_dense()
    xp = get_namespace(value)
    if xp is NUMPY or (array := xp.as_field(name, value)) is None:
        xp = get_namespace(array := _as_real(name, value.toarray() if _is_scipy(value) else value))
    _require_memory(name, array)
    return xp.astype(xp.to_dense(array), xp.float64)


def flatten_shape(array: Array, shape: tuple[int, ...] | None) -> Array:
    """Merges the last axes if they are `shape`. Comparing from the end puts no guard on a dynamic batch size."""
    if shape and len(shape) > 1 and array.shape[::-1][: len(shape)] == shape[::-1]:
        return array.reshape((*array.shape[: -len(shape)], math.prod(shape)))
    return array


def flatten_field(name: str, array: Array, shape: tuple[int, ...] | None) -> Array:
    """A field with a value for each variable, as `(..., n)` or `(..., 1)`. It may be flat, or broadcast to `shape`."""
    if shape is None or len(shape) < 2 or not array.ndim:
        return array
    if (flat := flatten_shape(array, shape)) is not array or array.shape[-1] == math.prod(shape):
        return flat
    xp, batch, own = get_namespace(array), array.shape[: -len(shape)], array.shape[-len(shape) :]
    if not all(size == 1 or xp.is_same_size(size, expected) for size, expected in zip(own[::-1], shape[::-1])):
        return array
    if all(size == 1 for size in own):
        return array.reshape((*batch, 1))
    if own[-1] == 1:
        raise ValueError(
            f"{name} has shape {tuple(array.shape)}, which is ambiguous for a set of shape {shape}. To broadcast it "
            f"over that shape, expand it to {(*batch, *shape)}; for one value for each sample, give it the shape "
            f"{(*array.shape[:-1], *[1] * len(shape))}"
        )
    _require_memory(name, expanded := xp.broadcast_to(array, (*batch, *shape)))
    return flatten_shape(expanded, shape)


def flatten_points(points: Array, shape: tuple[int, ...] | None) -> Array:
    """Like `flatten_shape`, except that `(1, n)`, which could be flat or shaped, is a batch of one."""
    is_flat = shape is None or (0 < points.ndim == len(shape) and shape[-1] == math.prod(shape))
    return points if is_flat else flatten_shape(points, shape)


def broadcast_last_axis(array: Array, length: int) -> Array:
    """Repeats a scalar, or a last axis of 1."""
    shape = array.shape
    return array if shape and shape[-1] == length else get_namespace(array).broadcast_to(array, (*shape[:-1], length))


def copy_field(field: Any) -> Any:
    """The copy has no gradient."""
    if isinstance(field, Entries):
        return Entries(copy_field(field.values), None if field.index is None else copy_field(field.index), *field[2:])
    xp = get_namespace(field)
    return xp.copy(xp.stop_gradient(field))


def drop_empty_blocks(fields: Fields) -> Fields:
    """An empty array in place of a matrix, as qpth's users write it, means that there are no such rows."""
    for block in BLOCKS:
        matrix, side = fields.get(block[0]), fields.get(block[1])
        if matrix is None:
            is_empty = side is not None and side.shape[-1:] == (0,)
        else:
            is_empty = not matrix.column_count and (side is None or side.shape[-1:] in ((), (0,)))
        if is_empty:
            fields = {name: field for name, field in fields.items() if name not in block}
    return fields


def move_field(field: Any, device: Device) -> Any:
    return field.to_device(device) if isinstance(field, Entries) else to_device(field, device)


def move_to_one_device(fields: Sequence[Any]) -> list[Any]:
    """Arrays or `Entries`, of any frameworks."""
    arrays = [get_values(field) for field in fields]
    device = get_namespace(*arrays).choose_device(arrays)
    return [move_field(field, device) for field in fields]


def as_entries(name: str, value: Any, prune: bool = True) -> Entries:
    """With `prune`, or on the host where reading is cheap, a constant dense matrix loses its all-zero elements."""
    if isinstance(value, Entries):
        return value
    if _is_scipy(value):
        return _as_sparse_entries(*list_scipy_entries(name, value), value.shape, prune=True)
    array = _as_real(name, value)
    if not array.ndim:
        raise ValueError(f"{name} must be a matrix (rows, variables), or one row; got a scalar")
    xp = get_namespace(array)
    if listed := xp.list_entries(array):
        return _as_sparse_entries(*listed, tuple(array.shape), prune=not xp.is_live(array))
    _require_memory(name, array)
    *batch, row_count, column_count = (1, *array.shape) if array.ndim == 1 else array.shape
    flat = xp.to_dense(array).reshape((*batch, row_count * column_count))
    is_constant = not (xp.is_live(array) or is_tracing()) and xp.has_values(array)
    if is_constant and (prune or is_on_host(array)) and 0 not in flat.shape:
        samples = flat.reshape(-1, flat.shape[-1])
        if not samples[0].all():
            used = xp.nonzero(samples.any(0))[0]
            if len(used) < samples.shape[1]:
                index = xp.stack([used // column_count, used % column_count])
                return Entries(xp.astype(xp.gather(flat, used), xp.float64), index, row_count, column_count)
    return Entries(xp.astype(flat, xp.float64), None, row_count, column_count)


def list_scipy_entries(name: str, array: Any) -> tuple[Array, Array]:
    """The coordinates, row by row, and the values."""
    listed = array.tocoo(copy=True)
    listed.sum_duplicates()  # in the array's own dtype, where True + True is True
    order = np.argsort(np.ravel_multi_index(listed.coords, listed.shape), kind="stable") if listed.nnz else slice(0)
    return to_default(np.array(listed.coords, np.int64)[:, order].copy()), _as_real(name, listed.data[order])


def _as_sparse_entries(index: Array, values: Array, shape: tuple[int, ...], prune: bool) -> Entries:
    xp = get_namespace(values)
    values = xp.astype(values, xp.float64)
    if len(shape) == 1:
        index, shape = xp.concat([xp.zeros_like(index), index]), (1, *shape)
    *batch, row_count, column_count = shape
    if batch:  # samples share the union of their patterns
        used, position = xp.unique(index[-2] * column_count + index[-1], return_inverse=True)
        sample = sum(index[axis] * math.prod(batch[axis + 1 :]) for axis in range(len(batch)))
        values = xp.segment_sum(values, sample * len(used) + position, math.prod(batch) * len(used))
        values, index = values.reshape((*batch, len(used))), xp.stack([used // column_count, used % column_count])
    elif prune:
        values, index = values[values != 0], index[:, values != 0]
    return Entries(values, index, row_count, column_count)


def _require_memory(name: str, array: Array) -> None:
    if not is_compiling() and (size := math.prod(array.shape)) > _MAX_UNCHECKED_SIZE:
        suggestion = "Pass a matrix as a sparse one, and data that samples share without a batch axis."
        require(18 * size, get_device(array), f"{name}, of shape {tuple(array.shape)},", suggestion)


def _is_scipy(value: Any) -> bool:
    return not (is_array(value) or isinstance(value, float | int | list | tuple)) and sp.issparse(value)


def _as_real(name: str, value: Any) -> Array:
    """A tensor or a JAX tracer keeps its dtype and layout."""
    xp = get_namespace(value)
    if xp is not NUMPY and (array := xp.as_field(name, value)) is not None:
        return array
    default = get_default_namespace()
    if isinstance(value, default.number_types):
        return default.full((), value, dtype=default.float64, device=default.host)
    if isinstance(value, list | tuple) and has_nested_items(value):
        items = [as_array(name, item) for item in value]  # not through NumPy, which would drop gradients
        if any(item.shape != items[0].shape for item in items):
            raise ValueError(f"{name} is ragged: give every row the same length")
        return get_namespace(*items).stack(move_to_one_device(items))
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is ragged: give every row the same length") from error
    if not is_compiling() and not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"{name} must hold real numbers; got {type(value).__name__} of {array.dtype}")
    _require_memory(name, array)
    return to_default(np.array(array, dtype=np.float64))


def has_nested_items(items: Sequence[Any]) -> bool:
    """Whether a list holds lists, tensors or JAX arrays."""
    return get_namespace(*items) is not NUMPY or any(isinstance(item, list | tuple) for item in items)
