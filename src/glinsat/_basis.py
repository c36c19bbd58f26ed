"""A basis of a sparse matrix's columns, with its explicit inverse, for the compiled loops that pivot."""

import functools
from typing import Any, NamedTuple

import numba
import numpy as np
import scipy.sparse as sp
from numba.cpython.unsafe.numbers import trailing_zeros

from glinsat._memory import require
from glinsat._runtime.cpu.chunks import get_thread_count
from glinsat._symbolic.compiled import inlined

CANCELLATION = 2.0**-36  # a sum below this fraction of its terms is taken for 0: rounding, grown over many pivots
as_signed: Any = np.int64  # Numba would mix a signed and an unsigned index as a float


class Columns(NamedTuple):
    """A sparsity pattern by columns. Unsigned indices spare the compiled loops Python's negative indexing."""

    start: np.ndarray
    row: np.ndarray
    entry: np.ndarray  # the index of each in the standard form's `values`


class Basis(NamedTuple):
    """The inverse is stored in full. Bit sets cover its nonzeros, so that the work follows its sparsity."""

    inverse: np.ndarray  # `[i, k]` is the effect of row `i` on the basic variable at position `k`: `B^-1` transposed
    row_bits: np.ndarray
    position_bits: np.ndarray
    column_bits: np.ndarray
    column: np.ndarray
    support: np.ndarray
    rows: np.ndarray


def compress_columns(pattern: np.ndarray, shape: tuple[int, int]) -> Columns:
    return _compress_columns(np.ascontiguousarray(pattern, np.int64).tobytes(), shape)


@functools.lru_cache(maxsize=16)
def _compress_columns(pattern: bytes, shape: tuple[int, int]) -> Columns:
    row, column = np.frombuffer(pattern, np.int64).reshape(2, -1)
    matrix = sp.csc_array((np.arange(len(row)), (row, column)), shape)
    return Columns(*(index.astype(np.uint32) for index in (matrix.indptr, matrix.indices, matrix.data)))


def require_inverse(row_count: int, work: str, extra_column_count: int = 0) -> None:
    size = 8 * row_count * (row_count + extra_column_count) * get_thread_count()
    require(size, None, f"{work} on {row_count} rows", "Use a set with fewer rows.")


@numba.njit(inline="always")  # an `inlined` function cannot return a view
def get_row(array: np.ndarray, sample: int) -> np.ndarray:
    """Of an array with a row for each sample, or one for all."""
    return array[min(sample, len(array) - 1)]


@numba.njit(inline="always")
def allocate_basis(size: int) -> Basis:
    bits, indices = np.zeros((2 * size + 1, (size + 63) // 64), np.uint64), np.empty((2, size + 1), np.uint32)
    return Basis(np.zeros((size, size)), bits[:size], bits[size:-1], bits[-1], np.zeros(size), indices[0], indices[1])


@inlined
def reset_basis(basis: Basis) -> None:
    """To one artificial variable for each row."""
    for row in range(len(basis.inverse)):
        for position in basis.rows[: list_nonzeros(basis.inverse[row], basis.row_bits[row], basis.rows)]:
            basis.inverse[row, position] = 0.0
        basis.row_bits[row] = basis.position_bits[row] = 0
        basis.row_bits[row, row // 64] = basis.position_bits[row, row // 64] = np.uint64(1) << np.uint64(row % 64)
        basis.inverse[row, row] = 1.0


@inlined
def list_nonzeros(values: np.ndarray, bits: np.ndarray, indices: np.ndarray) -> int:
    """Writes their indices, and returns their count. `bits` marks at least those, and afterwards only those."""
    count, one = np.uint64(0), np.uint64(1)
    for word in range(len(bits)):
        remaining = kept = bits[word]
        while remaining:
            bit = np.uint64(trailing_zeros(remaining))
            indices[count] = index = np.uint64(64 * word) + bit
            is_zero = np.uint64(values[index] == 0.0)
            count, kept, remaining = count + one - is_zero, kept ^ (is_zero << bit), remaining & (remaining - one)
        bits[word] = kept
    return as_signed(count)


@inlined
def list_rows(basis: Basis, position: int) -> int:
    """Writes to `basis.rows` the rows that affect a position, and returns their count."""
    return list_nonzeros(basis.inverse[:, position], basis.position_bits[position], basis.rows)


@inlined
def estimate_row_count(basis: Basis, position: Any) -> int:
    """At least what `list_rows` returns."""
    count = 0
    for word in basis.position_bits[position]:
        while word:  # LLVM makes this one instruction
            word, count = word & (word - np.uint64(1)), count + 1
    return count


@inlined
def transform_column(basis: Basis, columns: Columns, values: np.ndarray, column: int) -> int:
    """Sets `basis.column` to `B^-1 a`, and `basis.support` to its nonzeros' positions. Returns their count."""
    result, bits, support = basis.column, basis.column_bits, basis.support
    for index in range(list_nonzeros(result, bits, support)):
        result[support[index]] = 0.0
    bits[:] = 0
    for entry in range(columns.start[column], columns.start[column + 1]):
        row, value = columns.row[entry], values[columns.entry[entry]]
        for index in range(list_nonzeros(basis.inverse[row], basis.row_bits[row], support)):
            result[support[index]] = _add(result[support[index]], value * basis.inverse[row, support[index]])
        _merge_bits(bits, basis.row_bits[row])
    return list_nonzeros(result, bits, support)


@inlined
def pivot(basis: Basis, position: int, count: int) -> None:
    """Replaces the basic variable at `position` by the last transformed column, which has `count` nonzeros."""
    for index in range(list_rows(basis, position)):
        row = basis.rows[index]
        factor = basis.inverse[row, position] / basis.column[position]
        for other in basis.support[:count]:
            basis.inverse[row, other] = _add(basis.inverse[row, other], -factor * basis.column[other])
        basis.inverse[row, position] = factor
        _merge_bits(basis.row_bits[row], basis.column_bits)
    for other in basis.support[:count]:
        _merge_bits(basis.position_bits[other], basis.position_bits[position])


@inlined
def _merge_bits(target: np.ndarray, source: np.ndarray) -> None:
    for word in range(len(target)):
        target[word] |= source[word]


@inlined
def _add(first: float, second: float) -> float:
    total = first + second
    return total if abs(total) > CANCELLATION * abs(first) else 0.0
