"""Double-double arithmetic on traced values: about 31 digits, as the sum of two float64 numbers (Dekker, 1971)."""

from typing import Any

from glinsat._codegen.tracer import DOUBLE, Array, Code, Traced


def _add_unfused(a: Traced, b: Traced) -> Traced:
    """An addition that LLVM may not fuse with a multiplication, since its rounding error is computed next."""
    return Traced(a.code, a.code.builder.fadd(*(operand.raw for operand in a.matched(b))))


class Extended:
    def __init__(self, high: Traced, low: Traced) -> None:
        self.high, self.low = high, low

    @staticmethod
    def of(code: Code, value: Any, width: int = 1) -> "Extended":
        parts = (value.high, value.low) if isinstance(value, Extended) else (value, 0.0)
        return Extended(*(code.convert(part, DOUBLE, width) for part in parts))

    @staticmethod
    def _normalise(large: Traced, small: Traced) -> "Extended":
        high = _add_unfused(large, small)
        return Extended(high, _add_unfused(small, -_add_unfused(high, -large)))

    def narrowed(self) -> Traced:
        return self.high

    def _match_widths(self, other: Any) -> tuple["Extended", "Extended"]:
        other = self.of(self.high.code, other, self.high.width)
        return self.of(self.high.code, self, other.high.width), other

    def __add__(self, other: Any) -> "Extended":
        a, b = self._match_widths(other)
        total = _add_unfused(a.high, b.high)
        from_b = _add_unfused(total, -a.high)
        error = _add_unfused(_add_unfused(a.high, -_add_unfused(total, -from_b)), _add_unfused(b.high, -from_b))
        return self._normalise(total, error + (a.low + b.low))

    def __mul__(self, other: Any) -> "Extended":
        a, b = self._match_widths(other)
        product = Traced(a.high.code, a.high.code.builder.fmul(a.high.raw, b.high.raw))
        error = a.high.intrinsic("fma", b.high, -product) + a.low * b.high
        return self._normalise(product, error + a.high * b.low if isinstance(other, Extended) else error)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Extended":
        return Extended(-self.high, -self.low)

    def __sub__(self, other: Any) -> "Extended":
        return self + -other

    def __rsub__(self, other: Any) -> "Extended":
        return -self + other

    def __rtruediv__(self, other: Any) -> "Extended":
        estimate = 1.0 / self.high
        return self._normalise(estimate, estimate * (1.0 - self * estimate).high) * other

    def __abs__(self) -> "Extended":
        return self.where(self.high >= 0.0, -self)

    def __gt__(self, other: Any) -> Traced:
        return self.high > self._match_widths(other)[1].high

    def where(self, condition: Traced, other: Any) -> "Extended":
        a, b = self._match_widths(other)
        return Extended(a.high.where(condition, b.high), a.low.where(condition, b.low))


class ExtendedArray:
    """Two arrays, or variables, that act as one."""

    def __init__(self, high: Array, low: Array) -> None:
        self.high, self.low, self.width = high, low, high.width

    def __getitem__(self, index: Any) -> Extended:
        return Extended(self.high[index], self.low[index])

    def __setitem__(self, index: Any, value: Any) -> None:
        value = Extended.of(self.high.code, value)
        self.high[index], self.low[index] = value.high, value.low


def variable(code: Code, value: Any) -> Any:
    """`Code.variable` for either kind of value."""
    if isinstance(value, Extended):
        return ExtendedArray(code.variable(value.high), code.variable(value.low))
    return code.variable(value)
