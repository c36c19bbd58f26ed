"""How a kernel receives the arrays of a call."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from glinsat._codegen.tracer import INTEGER, Traced


class ArrayDescriptor(NamedTuple):
    """All zeros for an array that is absent."""

    address: Any
    length: Any  # of one sample
    size: Any  # of all samples; it equals `length` if they share the array
    item_size: Any


class Placeholder(NamedTuple):
    """An array that does not exist yet. Native code will write its address into the call."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)


def describe_arrays(arrays: Sequence[Any]) -> list[int]:
    """The fields of an `ArrayDescriptor` for each, concatenated."""
    fields: list[int] = []
    for array in arrays:
        if array is None:
            fields += 0, 0, 0, 0
        elif isinstance(array, np.ndarray):
            fields += array.ctypes.data, array.shape[-1], array.size, array.itemsize
        elif isinstance(array, Placeholder):
            fields += 0, array.shape[-1], math.prod(array.shape), array.dtype.itemsize
        else:
            fields += array.data_ptr(), array.shape[-1], array.numel(), array.itemsize
    return fields


def is_among(status: Traced, statuses: Traced) -> Traced:
    """Whether a report's status is in a bit mask."""
    return (statuses >> Traced(status.code, status.code.builder.fptosi(status.raw, INTEGER))) & 1 > 0
