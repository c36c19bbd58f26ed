"""A block group's matrix as tensors: dense for BLAS, or as a list of entries.

Vectors here have the shape `(sample, block, length)`. Shared data has one sample.
"""

import functools
import warnings

import numpy as np
import torch
from torch import Tensor

from glinsat._solver.tasks import REPORT_WIDTH
from glinsat._symbolic.blocks import BlockGroup

_REDUCTIONS = {"sum": ("sum", 0.0), "max": ("amax", 0.0), "min": ("amin", torch.inf)}


class Layout:
    """A block group's index arrays on a device."""

    def __init__(self, block_group: BlockGroup, column_count: int, device: torch.device, is_factored: bool) -> None:
        def tensor(array: np.ndarray) -> Tensor:
            return torch.tensor(array, dtype=torch.int64, device=device)

        self.block_group, self.is_factored, self.scored = block_group, is_factored, block_group.kinds.scored
        (self.row_count, self.width), self.column_count = block_group.shape, column_count
        self.scored_entries = int(block_group.column_start[self.scored])  # each slack has one more
        self.is_dense = is_factored or block_group.is_dense
        with torch.inference_mode(False):  # a layout outlives the call, and unrolled gradients save its tensors
            self.rows, self.columns, self.entries = map(
                tensor, (block_group.rows, block_group.columns, block_group.entries)
            )
            self.entry_row, self.entry_column = map(tensor, (block_group.entry_row, block_group.entry_column))
            self.couplings, self.coupled = map(tensor, (block_group.couplings, block_group.coupled))
            self.uneliminated = tensor(block_group.uneliminated if is_factored else np.zeros(0))
            self.index = torch.arange(self.width, device=device)[None, None]
            blocks = block_group.first_block + np.arange(block_group.block_count)
            self.report_indices = tensor(REPORT_WIDTH * blocks[:, None] + np.arange(REPORT_WIDTH))
            self.is_uneliminated = torch.isin(self.index, self.uneliminated)

    @property
    def bytes_per_sample(self) -> int:
        nodes = self.row_count * (not self.block_group.has_diagonal_gram) + len(self.uneliminated)
        matrices = 3 * self.row_count * self.scored + 3 * nodes * nodes * self.is_factored if self.is_dense else 0
        return (
            8
            * self.block_group.block_count
            * (matrices + 6 * len(self.entry_row) + 60 * self.width + 50 * self.row_count)
        )

    @functools.cached_property
    def compressed(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """For the matrix and for its transpose: the order of the entries, and CSR's two index arrays."""
        layouts = []
        for row, column, row_count, width in (
            (self.entry_row, self.entry_column, self.row_count, self.width),
            (self.entry_column, self.entry_row, self.width, self.row_count),
        ):
            order = (row * width + column).argsort()
            start = torch.searchsorted(row[order], torch.arange(row_count + 1, device=row.device))
            layouts.append((order, start.int(), column[order].int()))
        return layouts


def reduce_into(terms: Tensor, indices: Tensor, length: int, combine: str) -> Tensor:
    name, identity = _REDUCTIONS[combine]
    start = terms.new_full((*terms.shape[:-1], length), identity)
    return start.scatter_reduce(-1, indices.expand(terms.shape), terms, name)


def exact_product(formula: str, a: Tensor, b: Tensor) -> Tensor:
    """`torch.einsum`, in float64 where a global flag would let it round float32 inputs to fewer digits."""
    backend = torch.backends.mkldnn if a.is_cpu else torch.backends.cuda
    if a.dtype == torch.float32 and backend.matmul.fp32_precision not in ("ieee", "none"):
        return torch.einsum(formula, a.double(), b.double()).float()
    return torch.einsum(formula, a, b)


class Matrix:
    def __init__(self, layout: Layout, values: Tensor) -> None:
        self.layout, self.values = layout, values

    def times(self, x: Tensor) -> Tensor:
        layout = self.layout
        if layout.is_dense:
            product = exact_product("bkj,bkij->bki", x[..., : layout.scored], self.elements)
            return product + self.slack_sums(self._slack_values * x[..., layout.scored :])
        if self._compressed:
            return (self._compressed[0] @ x[:, 0].T.contiguous()).T.contiguous()[:, None]
        return reduce_into(self.values * x[..., layout.entry_column], layout.entry_row, layout.row_count, "sum")

    def transposed_times(self, y: Tensor) -> Tensor:
        layout = self.layout
        if layout.is_dense:
            slacks = self._slack_values * y[..., layout.entry_row[layout.scored_entries :]]
            return torch.cat([exact_product("bki,bkij->bkj", y, self.elements), slacks], -1)
        if self._compressed:
            return (self._compressed[1] @ y[:, 0].T.contiguous()).T.contiguous()[:, None]
        return reduce_into(self.values * y[..., layout.entry_row], layout.entry_column, layout.width, "sum")

    def slack_sums(self, terms: Tensor) -> Tensor:
        return reduce_into(terms, self.layout.entry_row[self.layout.scored_entries :], self.layout.row_count, "sum")

    def gram(self, weight: Tensor) -> Tensor:
        """`A diag(weight) A'`."""
        scored = self.layout.scored
        gram = exact_product("bkin,bkjn->bkij", self.elements * weight[:, :, None, :scored], self.elements)
        gram.diagonal(dim1=-2, dim2=-1).add_(self.slack_sums(self._slack_values.square() * weight[..., scored:]))
        return gram

    def gram_diagonal(self, weight: Tensor) -> Tensor:
        return self._squared.times(weight)

    @functools.cached_property
    def _squared(self) -> "Matrix":
        return Matrix(self.layout, self.values.square())

    @functools.cached_property
    def elements(self) -> Tensor:
        """The scored columns, as dense matrices."""
        layout, count = self.layout, self.layout.scored_entries
        elements = self.values.new_zeros(*self.values.shape[:2], layout.row_count, layout.scored)
        elements[:, :, layout.entry_row[:count], layout.entry_column[:count]] = self.values[..., :count]
        return elements

    @property
    def _slack_values(self) -> Tensor:
        return self.values[..., self.layout.scored_entries :]

    @functools.cached_property
    def _compressed(self) -> list[Tensor]:
        """The matrix and its transpose for torch's sparse product, which takes one matrix and no gradient to it."""
        if self.values.shape[:2] != (1, 1) or self.values.requires_grad:
            return []
        values, shape = self.values[0, 0], self.layout.block_group.shape
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse (CSR tensor support is in beta|invariant checks)")
            return [
                torch.sparse_csr_tensor(start, column, values[order], size, device=start.device, check_invariants=False)
                for (order, start, column), size in zip(self.layout.compressed, (shape, shape[::-1]))
            ]
