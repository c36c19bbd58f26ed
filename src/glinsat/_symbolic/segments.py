"""Ragged arrays, so that one NumPy call serves all the blocks of a pattern."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np


class Segments:
    """A partition of an array's items into consecutive segments, which may be empty."""

    def __init__(self, counts: Any) -> None:
        self.counts = np.asarray(counts, np.int64)
        self.bounds = np.zeros(len(self.counts) + 1, np.int64)
        self.counts.cumsum(out=self.bounds[1:])
        self.starts, self.ends = self.bounds[:-1], self.bounds[1:]

    @functools.cached_property
    def segment_index(self) -> np.ndarray:
        """Of each item."""
        return self.repeat(np.arange(len(self.counts)))

    @functools.cached_property
    def local_index(self) -> np.ndarray:
        """Of each item, within its segment."""
        return np.arange(self.bounds[-1]) - self.repeat(self.starts)

    def repeat(self, per_segment: np.ndarray) -> np.ndarray:
        """Each segment's value, for each of its items."""
        return per_segment.repeat(self.counts)

    def reduce(self, operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Each segment's reduction, or 0 if it is empty."""
        dtype = np.promote_types(values.dtype, np.int64)
        result, filled = np.zeros(len(self.counts), dtype), self.counts.nonzero()[0]
        result[filled] = operation.reduceat(values, self.starts[filled], dtype=dtype)
        return result

    def sum(self, values: np.ndarray) -> np.ndarray:
        return self.reduce(np.add, values)

    def accumulate(self, values: np.ndarray) -> np.ndarray:
        """For each segment in turn, 0 and then the cumulative sums of its values."""
        padded = np.zeros(len(values) + len(self.counts), np.int64)
        padded[self._padded_index] = values
        padded[self.ends[:-1] + np.arange(1, len(self.counts))] = -self.sum(values)[:-1]
        return padded.cumsum()

    def diff(self, sums: np.ndarray) -> np.ndarray:
        """The inverse of `accumulate`."""
        return (sums[1:] - sums[:-1])[self._padded_index - 1]

    @functools.cached_property
    def _padded_index(self) -> np.ndarray:
        """Of each item, if every segment begins with an extra one."""
        return np.arange(1, self.bounds[-1] + 1) + self.segment_index

    def select(self, indices: np.ndarray) -> tuple["Segments", np.ndarray]:
        """The segments at `indices`, and the indices of their items."""
        selected = Segments(self.counts[indices])
        return selected, np.arange(selected.bounds[-1]) + selected.repeat(self.starts[indices] - selected.starts)

    def split(self, values: Any) -> list[Any]:
        return [values[start:end] for start, end in itertools.pairwise(self.bounds.tolist())]


def join_arrays(arrays: Sequence[np.ndarray], dtype: Any = np.int64) -> tuple[Segments, np.ndarray]:
    """Concatenates along the last axis."""
    return Segments([array.shape[-1] for array in arrays]), np.concatenate(arrays, -1, dtype=dtype, casting="unsafe")


def invert_permutation(order: np.ndarray) -> np.ndarray:
    rank = np.empty(len(order), np.int64)
    rank[order] = np.arange(len(order))
    return rank
