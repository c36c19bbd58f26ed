"""Double-double arithmetic, of about 32 digits on every platform, and a weighted least-squares factor in it.

A number is the sum of two floats. They travel as the two parts of a complex number, so that arrays can hold them.
"""

import numba
import numpy as np
from numba.extending import intrinsic

compiled = numba.njit(cache=True, error_model="numpy")
CANCELLED = 1e-28  # a sum this small beside its terms is rounding, and must not become a pivot
LEAST_PIVOT = 1e-48  # beside its diagonal entry: well above the square of the rounding, which a dependent row leaves


@intrinsic
def _fma(context, a, b, c):
    return a(a, b, c), lambda context, builder, signature, arguments: builder.fma(*arguments)


@compiled
def _normalised(high, low):
    total = high + low
    return complex(total, low - (total - high))


@compiled
def add(a, b):
    high = a.real + b.real
    part = high - a.real
    total = _normalised(high, (a.real - (high - part)) + (b.real - part) + (a.imag + b.imag))
    return 0j if abs(total.real) < CANCELLED * abs(a.real) else total


@compiled
def multiply(a, b):
    high = a.real * b.real
    return _normalised(high, _fma(a.real, b.real, -high) + (a.real * b.imag + a.imag * b.real))


@compiled
def divide(a, b):
    first = a.real / b.real
    return _normalised(first, add(a, multiply(b, complex(-first))).real / b.real)


@compiled
def times(A, vector):
    product = np.zeros(len(A), np.complex128)
    for i in range(len(A)):
        for j in range(len(vector)):
            if A[i, j] != 0:
                product[i] = add(product[i], multiply(complex(A[i, j]), vector[j]))
    return product


@compiled
def factor(columns, slopes, damping, active):
    """`U' P U = A diag(slopes) A' + diag(damping)` on the active rows, as `U`, where each row of it ends, and `P`.

    Gentleman's rotations take in one column at a time. They never form the product, which would square its condition.
    """
    m = len(damping)
    upper, ends, pivots = np.zeros((m, m), np.complex128), np.arange(1, m + 1), np.zeros(m, np.complex128)
    column = np.zeros(m, np.complex128)
    for i in range(m):
        pivots[i] = damping[i]
        for j in range(len(columns)):
            pivots[i] += LEAST_PIVOT * slopes[j] * columns[j, i] ** 2
    for j in range(len(columns)):
        if slopes[j] == 0:
            continue
        weight, end = complex(slopes[j]), 0
        for i in range(m):
            column[i] = columns[j, i] * active[i]
            end = i + 1 if column[i] != 0 else end
        for i in range(m):
            entry = column[i]
            if entry == 0:
                continue
            weighted = multiply(weight, entry)
            pivot = add(pivots[i], multiply(weighted, entry))
            inverse = divide(1 + 0j, pivot)
            cosine, sine = multiply(pivots[i], inverse), multiply(weighted, inverse)
            weight, pivots[i] = multiply(weight, cosine), pivot
            ends[i] = end = max(end, ends[i])
            for k in range(i + 1, end):
                before = upper[i, k]
                upper[i, k] = add(multiply(cosine, before), multiply(sine, column[k]))
                column[k] = add(column[k], multiply(-entry, before))
    return upper, ends, pivots


@compiled
def eliminated(factors, active, vector):
    """`U'^-1 vector` on the active rows."""
    upper, ends, _ = factors
    result = np.zeros(len(vector), np.complex128)
    for i in range(len(vector)):
        result[i] = add(result[i], vector[i]) if active[i] else 0
        if result[i] != 0:
            for k in range(i + 1, ends[i]):
                result[k] = add(result[k], multiply(-result[i], upper[i, k]))
    return result


@compiled
def solve(factors, active, vector):
    upper, ends, pivots = factors
    result = eliminated(factors, active, vector)
    for i in range(len(vector) - 1, -1, -1):
        result[i] = divide(result[i], pivots[i])
        for k in range(i + 1, ends[i]):
            result[i] = add(result[i], multiply(-result[k], upper[i, k]))
    return result
