"""The elementwise operations that formulas may use besides arithmetic and comparison.

Each calls the method that a torch tensor has for it, and the engines' traced values have the same methods.
NumPy and JAX arrays lack them, so those that the derivative rule needs then call the array's namespace.
Plain Python numbers and flags are folded, so a choice that is known in advance costs nothing.
"""

from typing import Any

from glinsat._arrays import get_namespace

Value = Any  # a tensor, a traced value or a Python number

INFINITY = float("inf")
CONVENTIONAL_INFINITY = 1e20  # from here on, MPS files and LP solvers take a limit to be absent
NAN = float("nan")


def _is_plain(value: Value) -> bool:
    return isinstance(value, int | float)


def _lacks_methods(value: Value) -> bool:
    return not hasattr(value, "where")


def where(condition: Value, a: Value, b: Value) -> Value:
    """Unless the condition is plain, `a` and `b` cannot both be: the result would have no precision."""
    if _is_plain(condition):
        return a if condition else b
    if _lacks_methods(condition):
        return get_namespace(condition, a, b).where(condition, a, b)
    return b.where(~condition, a) if _is_plain(a) else a.where(condition, b)


def negated(condition: Value) -> Value:
    return not condition if _is_plain(condition) else ~condition


def maximum(a: Value, b: Value) -> Value:
    """NaN in `a` comes through. NaN in `b` may be lost."""
    if _is_plain(a):
        return max(a, b) if _is_plain(b) else b.clamp_min(a)
    return get_namespace(a, b).maximum(a, b) if _lacks_methods(a) else a.clamp_min(b)


def minimum(a: Value, b: Value) -> Value:
    """NaN in `a` comes through. NaN in `b` may be lost."""
    if _is_plain(a):
        return min(a, b) if _is_plain(b) else b.clamp_max(a)
    return get_namespace(a, b).minimum(a, b) if _lacks_methods(a) else a.clamp_max(b)


def clip(value: Value, low: Value, high: Value) -> Value:
    return minimum(maximum(value, low), high)


def reciprocal(value: Value) -> Value:
    """`1 / value` where it is positive, and 0 elsewhere."""
    return where(value > 0.0, 1.0 / value, 0.0)


def log(value: Value) -> Value:
    return value.log()


def log_ratio(numerator: Value, denominator: Value) -> Value:
    return numerator.log_ratio(denominator) if hasattr(numerator, "log_ratio") else log(numerator / denominator)


def log1p(value: Value) -> Value:
    """For values from 0 to 1."""
    return value.log1p()


def exp(value: Value) -> Value:
    """Where that would overflow, it is infinite or merely huge."""
    return get_namespace(value).exp(value) if _lacks_methods(value) else value.exp()


def sqrt(value: Value) -> Value:
    return value.sqrt()
