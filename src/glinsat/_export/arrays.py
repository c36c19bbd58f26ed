"""An array namespace that writes loops into the exported function, so that it builds the standard form as a call does.

An array is a rule for reading its element at a flat index. So elementwise operations fuse, and only a concatenation, a
reduction or a sort takes memory. NumPy works out every change of shape ahead of time, on the flat indices.
"""

import math
import operator
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from glinsat._arrays import Namespace, to_numpy
from glinsat._codegen.tracer import DOUBLE, FLAG, INDEX, INTEGER, SINGLE, Array, Traced
from glinsat._export.function import Function
from glinsat._solver.primitives import where

ELEMENTS = {np.dtype(np.float32): SINGLE, np.dtype(np.float64): DOUBLE}
_BOOL, _DOUBLE = np.dtype(bool), np.dtype(np.float64)


def _define_operator(function: Callable[..., Any], dtype: Any = None, is_reflected: bool = False) -> Any:
    return lambda *operands: map_elements(function, *operands[:: -1 if is_reflected else 1], dtype=dtype)


class TracedArray:
    """It holds floats or flags. An integer is a float64."""

    __array_ufunc__ = None  # so that NumPy's operators defer to these

    def __init__(self, code: Function, shape: Sequence[int], dtype: np.dtype, read: Callable[[Traced], Traced]) -> None:
        self.code, self.shape, self.dtype, self.read = code, tuple(shape), dtype, read
        self.ndim, self.size = len(shape), math.prod(shape)

    def list_indices(self) -> np.ndarray:
        return np.arange(self.size).reshape(self.shape)

    def select(self, indices: np.ndarray) -> "TracedArray":
        """The elements at these flat indices."""
        code, flat = self.code, np.ravel(indices)
        start, step = (int(flat[0]), int(flat[1] - flat[0])) if flat.size > 1 else (int(flat.sum()), 0)
        if (flat == start + step * np.arange(flat.size)).all():
            return TracedArray(code, np.shape(indices), self.dtype, lambda index: self.read(start + step * index))
        listed = code.array(code.locate_constant(flat.astype(np.uint32)), INDEX)
        return TracedArray(code, np.shape(indices), self.dtype, lambda index: self.read(listed[index]))

    def store(self, memory: Array | None = None) -> Array:
        """By default in the workspace."""
        memory = memory or self.code.allocate(self.size, ELEMENTS.get(self.dtype, DOUBLE))
        for index in self.code.range(0, self.size):
            memory[index] = _to_number(self.read(index))
        return memory

    def __getitem__(self, key: Any) -> "TracedArray":
        return self.select(self.list_indices()[key])

    def reshape(self, *shape: Any) -> "TracedArray":
        return self.select(self.list_indices().reshape(*shape))

    @property
    def mT(self) -> "TracedArray":
        return self.select(self.list_indices().mT)

    def astype(self, dtype: Any) -> "TracedArray":
        element = ELEMENTS[np.dtype(dtype)]
        return map_elements(lambda value: self.code.convert(_to_number(value), element), self, dtype=np.dtype(dtype))

    __add__, __radd__ = _define_operator(operator.add), _define_operator(operator.add, None, True)
    __sub__, __rsub__ = _define_operator(operator.sub), _define_operator(operator.sub, None, True)
    __mul__, __rmul__ = _define_operator(operator.mul), _define_operator(operator.mul, None, True)
    __truediv__, __rtruediv__ = _define_operator(operator.truediv), _define_operator(operator.truediv, None, True)
    __neg__, __abs__ = _define_operator(operator.neg), _define_operator(abs)
    __floordiv__ = _define_operator(lambda value, divisor: (value / divisor).intrinsic("floor"))
    __lt__, __le__, __gt__, __ge__, __eq__, __and__, __or__, __invert__ = (
        _define_operator(getattr(operator, name), _BOOL)
        for name in ["lt", "le", "gt", "ge", "eq", "and_", "or_", "invert"]
    )
    __rand__, __ror__ = __and__, __or__


def map_elements(function: Callable[..., Any], *operands: Any, dtype: Any = None) -> Any:
    """With NumPy's rules for shapes and dtypes. At least one operand is traced."""
    code, shape = _get_code(operands), np.broadcast_shapes(*(getattr(operand, "shape", ()) for operand in operands))
    arrays: list[Any] = [own if isinstance(own, Real) else _broadcast(_to_traced(code, own), shape) for own in operands]
    dtype = dtype or np.result_type(*(getattr(array, "dtype", array) for array in arrays))

    def read(index: Traced) -> Traced:
        element = ELEMENTS.get(dtype, DOUBLE)
        return function(
            *(code.convert(float(own), element) if isinstance(own, Real) else own.read(index) for own in arrays)
        )

    return TracedArray(code, shape, dtype, read)


def _get_code(operands: Sequence[Any]) -> Function:
    return next(operand.code for operand in operands if isinstance(operand, TracedArray))


def _to_number(value: Traced) -> Traced:
    return where(value, value.code.convert(1.0, DOUBLE), 0.0) if value.element == FLAG else value


def _to_traced(code: Function, array: Any) -> TracedArray:
    if isinstance(array, TracedArray):
        return array
    array = to_numpy(array)
    dtype = array.dtype if array.dtype in (*ELEMENTS, _BOOL) else _DOUBLE
    values = code.array(
        code.locate_constant(array.astype(_DOUBLE if dtype == _BOOL else dtype)), ELEMENTS.get(dtype, DOUBLE)
    )
    return TracedArray(code, array.shape, dtype, lambda index: values[index] > 0.0 if dtype == _BOOL else values[index])


def _broadcast(array: TracedArray, shape: Sequence[int]) -> TracedArray:
    return array if array.shape == tuple(shape) else array.select(np.broadcast_to(array.list_indices(), shape))


def _reduce(terms: TracedArray, targets: np.ndarray, shape: Sequence[int], start: float, combine: Any) -> TracedArray:
    """`targets` has the flat index in the result of each term. A run of terms with one target stays in a register."""
    code, size, flat = terms.code, math.prod(shape), np.broadcast_to(targets, terms.shape).ravel()
    ordered, result = terms.select(np.argsort(flat, stable=True)), code.allocate(size, DOUBLE)
    ends = code.array(
        code.locate_constant(np.r_[0, np.bincount(flat, minlength=size).cumsum()].astype(np.uint32)), INDEX
    )
    for target in code.range(0, size):
        total = code.variable(code.convert(start, DOUBLE))
        for index in code.range(ends[target], ends[target + 1]):
            total[0] = combine(total[0], _to_number(ordered.read(index)))
        result[target] = total[0]
    return TracedArray(code, shape, _DOUBLE, result.__getitem__)


def _maximum(first: Traced, second: Traced) -> Traced:
    """NaN in either comes through."""
    return where((first > second) | ~(first == first), first, second)


def _minimum(first: Traced, second: Traced) -> Traced:
    return -_maximum(-first, -second)


def _define_function(name: str, function: Callable[..., Any], dtype: Any = None) -> Any:
    """Operands that are all constant stay in NumPy."""

    def apply(_: Any, *operands: Any) -> Any:
        is_traced = any(isinstance(operand, TracedArray) for operand in operands)
        return map_elements(function, *operands, dtype=dtype) if is_traced else getattr(np, name)(*operands)

    return apply


def _define_segment_reduction(start: float, combine: Any) -> Any:
    def reduce(_: Any, terms: TracedArray, index: np.ndarray, length: int) -> TracedArray:
        samples = np.arange(math.prod(batch := terms.shape[:-1])).reshape(*batch, 1)
        return _reduce(terms, length * samples + to_numpy(index), (*batch, length), start, combine)

    return reduce


def _define_reduction(start: float, combine: Any) -> Any:
    def reduce(_: Any, terms: TracedArray, axis: int, keepdims: bool = False) -> TracedArray:
        kept = np.empty(terms.shape, bool).any(axis, keepdims=True).shape
        result = _reduce(terms, np.arange(math.prod(kept)).reshape(kept), kept, start, combine)
        return result if keepdims else result.select(result.list_indices().squeeze(axis))

    return reduce


class TracedNamespace(Namespace):
    """It has what building a standard form needs."""

    name, array_types = "export", (TracedArray,)

    abs, where = _define_function("abs", abs), _define_function("where", where)
    isfinite = _define_function("isfinite", lambda value: operator.abs(value) < math.inf, _BOOL)
    isnan = _define_function("isnan", lambda value: ~(value == value), _BOOL)
    maximum, minimum = _define_function("maximum", _maximum), _define_function("minimum", _minimum)
    clip = _define_function("clip", lambda value, low, high: value.clamp_min(low).clamp_max(high))
    sum, max = _define_reduction(0.0, operator.add), _define_reduction(-math.inf, _maximum)
    segment_sum, segment_max = _define_segment_reduction(0.0, operator.add), _define_segment_reduction(0.0, _maximum)
    segment_min = _define_segment_reduction(math.inf, _minimum)

    def as_scores(self, name: str, array: Any) -> Any:
        return array

    as_field = as_scores

    def can_read(self, *arrays: Any) -> bool:
        return False

    def has_values(self, array: Any) -> bool:
        return False

    can_cache = has_values

    def is_live(self, array: Any) -> bool:
        return True

    def copy(self, array: Any) -> Any:
        return array

    def broadcast_to(self, array: Any, shape: Sequence[int]) -> Any:
        return _broadcast(array, shape) if isinstance(array, TracedArray) else np.broadcast_to(array, shape)

    def broadcast_arrays(self, *arrays: Any) -> list[Any]:
        return [self.broadcast_to(array, np.broadcast_shapes(*(own.shape for own in arrays))) for array in arrays]

    def atleast_1d(self, *arrays: Any) -> list[Any]:
        return [array if array.ndim else array.reshape(1) for array in arrays]

    def gather(self, array: Any, index: Any) -> Any:
        return array[..., to_numpy(index)]

    def dense_matvec(self, x: Any, transposed: Any) -> TracedArray:
        return self.sum(map_elements(operator.mul, x[..., None], transposed), axis=-2)

    def concat(self, arrays: Sequence[Any], axis: int = 0) -> TracedArray:
        code, dtype = _get_code(arrays), np.result_type(*(array.dtype for array in arrays))
        parts, indices, size = [_to_traced(code, array) for array in arrays], [], 0
        memory = code.allocate(sum(part.size for part in parts), ELEMENTS[dtype])
        for part in parts:
            part.store(memory.offset_by(size))
            indices.append(size + part.list_indices())
            size += part.size
        whole = StoredArray(code, (size,), dtype, memory)
        return whole if parts[0].ndim == 1 else whole.select(np.concatenate(indices, axis))

    def sort(self, vector: TracedArray) -> TracedArray:
        """Shell's method, which needs no recursion."""
        code, memory, gap = vector.code, vector.store(), vector.size
        while gap > 1:
            gap = (gap + 1) // 3 or 1
            for start in code.range(gap, vector.size):
                value, index = memory[start], code.variable(start)

                def is_out_of_order(index: Array = index, value: Traced = value, gap: int = gap) -> Traced:
                    return (index[0] >= gap) & (memory[(index[0] - gap).clamp_min(0)] > value)

                for _ in code.repeat_while(is_out_of_order):
                    memory[index[0]], index[0] = memory[index[0] - gap], index[0] - gap
                memory[index[0]] = value
        return StoredArray(code, vector.shape, vector.dtype, memory)

    def take_along_axis(self, vector: TracedArray, indices: TracedArray, axis: int) -> TracedArray:
        def read(index: Traced) -> Traced:
            return vector.read(Traced(index.code, index.code.builder.fptosi(indices.read(index).raw, INTEGER)))

        return TracedArray(vector.code, indices.shape, vector.dtype, read)


class StoredArray(TracedArray):
    """One that is contiguous in memory already."""

    def __init__(self, code: Function, shape: Sequence[int], dtype: np.dtype, memory: Array) -> None:
        super().__init__(code, shape, dtype, memory.__getitem__)
        self._memory = memory

    def store(self, memory: Array | None = None) -> Array:
        return super().store(memory) if memory else self._memory
