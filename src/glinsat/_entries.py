"""A matrix as a list of entries, over any array namespace: autograd, `vmap` and the compilers all see through it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from glinsat._arrays import Array, Device, get_device, get_namespace, to_device
from glinsat._memory import require_batch

_MAX_SMALL_DENSE_SIZE = 1 << 16  # elements


class Entries(NamedTuple):
    """`values` is `(..., count)`. `index` is `(2, count)`, or None where every element is listed, row by row.

    For JAX values, `index` is a NumPy array.
    """

    values: Array
    index: Array | None  # type: ignore[assignment]
    row_count: int
    column_count: int

    @property
    def pattern(self) -> Array:
        if self.index is not None:
            return self.index
        xp = get_namespace(device := get_device(self.values))
        flat_index = xp.arange(self.row_count * self.column_count, device=device)
        return xp.stack([flat_index // self.column_count, flat_index % self.column_count])

    def to_device(self, device: Device) -> "Entries":
        index = None if self.index is None else to_device(self.index, device)
        return Entries(to_device(self.values, device), index, self.row_count, self.column_count)

    def with_values(self, values: Array) -> "Entries":
        return Entries(values, self.index, self.row_count, self.column_count)

    def to_dense(self) -> Array:
        flat, size = self.values, self.row_count * self.column_count
        if self.index is not None:
            flat = get_namespace(flat).segment_sum(flat, self.index[0] * self.column_count + self.index[1], size)
        return flat.reshape((*flat.shape[:-1], self.row_count, self.column_count))

    def matvec(self, x: Array) -> Array:
        """`A x`, for each sample."""
        xp = get_namespace(self.values, x)
        if self.index is None or (self._prefers_dense() and x.ndim > 1):
            return xp.dense_matvec(x, self.to_dense().mT)
        return xp.sparse_matvec(self.values, self.index, x, self.row_count)

    def rmatvec(self, y: Array) -> Array:
        """`A' y`, for each sample."""
        xp = get_namespace(self.values, y)
        if self._prefers_dense():
            return xp.dense_matvec(y, self.to_dense())
        transposed = get_namespace(self.index).flip(self.index, (0,))
        return xp.sparse_matvec(self.values, transposed, y, self.column_count)

    def outer(self, y: Array, x: Array) -> Array:
        """`y x'` on the pattern, summed over the samples that share the values."""
        index = self.pattern
        if self.values.ndim == 1 and self._prefers_dense() and 0 not in y.shape:
            return (y.reshape(-1, self.row_count).mT @ x.reshape(-1, self.column_count))[index[0], index[1]]
        return get_namespace(y, x).sparse_outer(y, x, index, self.values.shape)

    def compute_row_max_norms(self) -> Array:
        xp = get_namespace(self.values)
        if self.index is None and 0 not in self.values.shape:
            return xp.compute_row_max(xp.abs(self.to_dense()))
        return xp.segment_max(xp.abs(self.values), self.pattern[0], self.row_count)

    def _prefers_dense(self) -> bool:
        if self.index is None:
            return True
        xp, size = get_namespace(self.values), self.row_count * self.column_count
        return self.values.ndim == 1 and (
            xp.is_statically_true(size <= 8 * self.values.shape[0])
            or xp.is_statically_true(size <= _MAX_SMALL_DENSE_SIZE)
        )


def split_index(index: Array) -> tuple[Array, Array]:
    """The rows and the columns. Unpacking would use `unbind`, whose results a lazy torch device leaves on the CPU."""
    return index[0], index[1]


def join(parts: Sequence[Array]) -> Array:
    """Concatenates along the last axis, broadcasting the others."""
    if len(parts) == 1:
        return parts[0]
    xp, leading = get_namespace(*parts), [part.shape[:-1] for part in parts]
    ranks = [len(shape) for shape in leading]
    batch = leading[ranks.index(max(ranks))]  # torch 2.11 cannot trace `key=` over symbolic sizes
    if any(shape and shape != batch for shape in leading):
        batch = xp.broadcast_arrays(*(part.sum(-1) for part in parts))[0].shape
    if batch and not xp.is_compiling():  # a shared part is about to be repeated for each sample
        require_batch(math.prod(batch), sum([part.shape[-1] for part in parts]), 0, xp.get_device(parts[0]))
    expanded = [
        part if own == batch else xp.broadcast_to(part, (*batch, part.shape[-1])) for part, own in zip(parts, leading)
    ]
    return xp.concat(expanded, axis=-1)


def stack_patterns(blocks: Sequence[Entries]) -> Array:
    patterns, row_count = [], 0
    for block in blocks:
        row, column = split_index(block.pattern)
        patterns.append(get_namespace(row).stack([row + row_count, column]))
        row_count += block.row_count
    return get_namespace(*patterns).concat(patterns, axis=1)


def stack(*blocks: Entries) -> Entries:
    row_count = sum(block.row_count for block in blocks)
    return Entries(join([block.values for block in blocks]), stack_patterns(blocks), row_count, blocks[0].column_count)
