"""Writes LLVM code from Python: traced numbers, memory, loops and branches.

A `Traced` holds an integer, a flag or a float. A flag or float may have several lanes, one for each problem, so that
code which reads as scalar code runs as SIMD whatever the sparsity. Operands spread over the lanes, and take the wider
precision, as tensors do.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir

FLAG, INDEX, INTEGER, SINGLE, DOUBLE = ir.IntType(1), ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.DoubleType()
VOID = ir.VoidType()
_BY_WIDTH = FLAG, INDEX, INTEGER, SINGLE, DOUBLE
_FUSED = ("contract",)


def lanes_of(element: Any, width: int) -> Any:
    return element if width == 1 else ir.VectorType(element, width)


def size_of(kind: Any) -> int:
    return getattr(kind, "count", 1) * (4 if getattr(kind, "element", kind) in (SINGLE, INDEX) else 8)


class Code:
    """One function under construction. Its parameters are 64-bit integers."""

    integer = INTEGER  # the type of loop counters and loaded indices

    def __init__(self, module: ir.Module, name: str, parameter_count: int, result: Any = VOID) -> None:
        self.module = module
        self.function = ir.Function(module, ir.FunctionType(result, [INTEGER] * parameter_count), name)
        self.function.attributes.add("nounwind")
        self.parameters = [Traced(self, parameter) for parameter in self.function.args]
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self._entry = self.split_block()

    def convert(self, value: Any, element: Any, width: int = 1) -> "Traced":
        """A plain or traced number as this element type, with at least this many lanes."""
        if not isinstance(value, Traced):
            return Traced(self, lanes_of(element, width)(value if width == 1 else [value] * width))
        raw, builder = value.raw, self.builder
        if value.element != element:
            if value.element in (INDEX, INTEGER):
                cast = {INDEX: builder.trunc, INTEGER: builder.sext}.get(element, builder.sitofp)
            else:
                cast = builder.fpext if element == DOUBLE else builder.fptrunc
            raw = cast(raw, lanes_of(element, value.width))
        if value.width < width:
            first = builder.insert_element(lanes_of(element, width)(ir.Undefined), raw, INDEX(0))
            raw = builder.shuffle_vector(first, first, lanes_of(INDEX, width)(None))
        return Traced(self, raw)

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        """Calls an LLVM intrinsic, or another function of the module, on raw values."""
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(self.module.globals.get(name) or ir.Function(self.module, kind, name), arguments)

    def call_address(self, address: "Traced", result: Any, *arguments: "Traced") -> Any:
        """Calls a C function through its address."""
        kind = ir.FunctionType(result, [argument.raw.type for argument in arguments])
        function = self.builder.inttoptr(address.raw, kind.as_pointer())
        return self.builder.call(function, [argument.raw for argument in arguments])

    def subroutine(self, name: str, body: Callable[..., None], *arguments: Any) -> None:
        """Calls `body(code, *integers)`, which is traced only once for each name."""
        if name not in self.module.globals:
            code = Code(self.module, name, len(arguments))
            code.function.linkage = "internal"
            code.function.attributes.add("noinline")
            body(code, *code.parameters)
            code.builder.ret_void()
        self.call(name, VOID, *(self.convert(argument, INTEGER).raw for argument in arguments))

    def variable(self, value: Any) -> "Array":
        """A cell, at index 0, for a value that changes in a loop or a branch."""
        cell = Array(self, self._entry.alloca(value.raw.type), value.raw.type)
        self.builder.store(value.raw, cell.pointer)
        return cell

    def array(self, address: "Traced", kind: Any, read_only: bool = False) -> "Array":
        return Array(self, self.builder.inttoptr(address.raw, kind.as_pointer()), kind, read_only)

    def get_alignment(self, kind: Any) -> int:
        """What a load or store of this type may assume."""
        return 4

    def range(self, start: Any, stop: Any, step: Any = 1) -> Iterator["Traced"]:
        """A traced `step` must be positive."""
        counter, is_rising = self.variable(self.convert(start, self.integer)), isinstance(step, Traced) or step > 0
        for _ in self.repeat_while(lambda: counter[0] < stop if is_rising else counter[0] > stop):
            yield (index := counter[0])
            counter[0] = index + step

    def repeat_while(self, condition: Callable[[], "Traced"]) -> Iterator[None]:
        test, body, end = (self.function.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(end)

    def when(self, condition: "Traced") -> Any:
        return self.builder.if_then(condition.raw)

    def split_block(self) -> ir.IRBuilder:
        """A builder that can later add straight-line code at this point."""
        earlier, following = ir.IRBuilder(self.builder.block), self.function.append_basic_block()
        earlier.position_before(earlier.branch(following))
        self.builder.position_at_end(following)
        return earlier

    @contextlib.contextmanager
    def writing_to(self, builder: ir.IRBuilder) -> Iterator[None]:
        """Adds code to an earlier place in the function."""
        builder, self.builder = self.builder, builder
        yield
        self.builder = builder


def _operator(integer: str, real: str, reverse: bool = False) -> Any:
    def apply(self: "Traced", other: Any) -> Any:
        if not isinstance(other, Traced | int | float):
            return NotImplemented
        a, b = self.matched(other)[:: -1 if reverse else 1]
        builder = self.code.builder
        if a.element not in (SINGLE, DOUBLE):
            return Traced(self.code, getattr(builder, integer)(a.raw, b.raw))
        return Traced(self.code, getattr(builder, real)(a.raw, b.raw, flags=_FUSED))

    return apply


def _comparison(symbol: str) -> Any:
    def apply(self: "Traced", other: Any) -> Any:
        if not isinstance(other, Traced | int | float):
            return NotImplemented
        a, b = self.matched(other)
        builder = self.code.builder
        compare = builder.fcmp_ordered if a.element in (SINGLE, DOUBLE) else builder.icmp_signed
        return Traced(self.code, compare(symbol, a.raw, b.raw))

    return apply


class Traced:
    """A value of the function under construction, with the operators and methods that the formulas use."""

    def __init__(self, code: Code, raw: Any) -> None:
        self.code, self.raw = code, raw
        self.element, self.width = getattr(raw.type, "element", raw.type), getattr(raw.type, "count", 1)

    def matched(self, other: Any, width: int = 1) -> tuple["Traced", "Traced"]:
        """Both operands in one type."""
        element, width = self.element, max(self.width, width)
        if isinstance(other, Traced):
            element, width = max(element, other.element, key=_BY_WIDTH.index), max(width, other.width)
        return self.code.convert(self, element, width), self.code.convert(other, element, width)

    __add__, __radd__ = _operator("add", "fadd"), _operator("add", "fadd", True)
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", True)
    __mul__, __rmul__ = _operator("mul", "fmul"), _operator("mul", "fmul", True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", True)
    __floordiv__, __lshift__, __rshift__ = _operator("udiv", ""), _operator("shl", ""), _operator("ashr", "")
    __and__ = __rand__ = _operator("and_", "")
    __or__ = __ror__ = _operator("or_", "")
    __xor__ = _operator("xor", "")
    __lt__, __le__, __gt__, __ge__, __eq__ = map(_comparison, ("<", "<=", ">", ">=", "=="))

    def __bool__(self) -> bool:
        raise TypeError("a traced value is not known yet, so Python cannot branch on it")

    def __invert__(self) -> "Traced":
        return Traced(self.code, self.code.builder.not_(self.raw))

    def __neg__(self) -> "Traced":
        return Traced(self.code, self.code.builder.fneg(self.raw))

    def __abs__(self) -> "Traced":
        return self.intrinsic("fabs")

    def sqrt(self) -> "Traced":
        return self.intrinsic("sqrt")

    def intrinsic(self, name: str, *others: "Traced") -> "Traced":
        suffix = f"v{self.width}" * (self.width > 1) + ("f32" if self.element == SINGLE else "f64")
        raws = self.raw, *(other.raw for other in others)
        return Traced(self.code, self.code.call(f"llvm.{name}.{suffix}", self.raw.type, *raws))

    def where(self, condition: "Traced", other: Any) -> Any:
        if not isinstance(other, Traced | int | float):
            return other.where(~condition, self)
        a, b = self.matched(other, condition.width)
        return Traced(self.code, self.code.builder.select(condition.raw, a.raw, b.raw))

    def clamp_min(self, other: Any) -> Any:
        return self._replaced(self < other, other)

    def clamp_max(self, other: Any) -> Any:
        return self._replaced(self > other, other)

    def _replaced(self, condition: "Traced", other: Any) -> Any:
        return (self.matched(other)[1] if isinstance(other, int | float) else other).where(condition, self)

    def any(self) -> "Traced":
        """Whether a flag is set in any lane."""
        bits = ir.IntType(self.width)
        return Traced(
            self.code, self.code.builder.icmp_unsigned("!=", self.code.builder.bitcast(self.raw, bits), bits(0))
        )

    # LLVM's own `log` and `exp` would call the C library once for each lane.

    def log(self) -> "Traced":
        """`e log 2 + 2 atanh((m - 1) / (m + 1))` for `x = m 2^e`."""
        bits, root_half = self.as_bits(), self.matched(math.sqrt(0.5))[1].as_bits()
        exponent = (bits - root_half) >> self._mantissa_bits
        mantissa = self.from_bits(bits - (exponent << self._mantissa_bits))
        octaves = Traced(self.code, self.code.builder.sitofp(exponent.raw, self.raw.type))
        return octaves * math.log(2) + ((mantissa - 1.0) / (mantissa + 1.0))._twice_atanh(4, 10)

    def log_ratio(self, other: "Traced") -> "Traced":
        """As `log` of the quotient, with one division and not two. The bits' difference gives `e` to within 0.6."""
        bits, half = self.as_bits(), 1 << (self._mantissa_bits - 1)
        exponent = (bits - other.as_bits() + half) >> self._mantissa_bits
        scaled = self.from_bits(bits - (exponent << self._mantissa_bits))
        octaves = Traced(self.code, self.code.builder.sitofp(exponent.raw, self.raw.type))
        return ((scaled - other) / (scaled + other))._twice_atanh(4, 10) + octaves * math.log(2)

    def log1p(self) -> "Traced":
        return (self / (self + 2.0))._twice_atanh(7, 17)

    def exp(self) -> "Traced":
        """`2^n exp(r)` for `x = n log 2 + r`; 0 where it would be subnormal. It stops short of overflow."""
        single, rounder = self.element == SINGLE, 1.5 * 2.0**self._mantissa_bits
        x = self.clamp_max(88.0 if single else 709.0)
        shifted = x * (1 / math.log(2)) + rounder
        n = shifted - rounder
        r = x - n * 0.693359375 + n * 2.1219444005469058e-4  # log 2; its first part is short, so exact
        series = r._polynomial([1 / math.factorial(k) for k in range(8 if single else 14)])
        result = self.from_bits(series.as_bits() + (shifted.as_bits() << self._mantissa_bits))
        return result.where(self >= (-86.0 if single else -707.0), 0.0)

    def _twice_atanh(self, single_terms: int, double_terms: int) -> "Traced":
        count = single_terms if self.element == SINGLE else double_terms
        return self * (self * self)._polynomial([2 / (2 * k + 1) for k in range(count)])

    def _polynomial(self, coefficients: list[float]) -> Any:
        total: Any = coefficients[-1]
        for coefficient in coefficients[-2::-1]:
            total = total * self + coefficient
        return total

    @property
    def _mantissa_bits(self) -> int:
        return 23 if self.element == SINGLE else 52

    def as_bits(self) -> "Traced":
        kind = lanes_of(INDEX if self.element == SINGLE else INTEGER, self.width)
        return Traced(self.code, self.code.builder.bitcast(self.raw, kind))

    def from_bits(self, bits: "Traced") -> "Traced":
        return Traced(self.code, self.code.builder.bitcast(bits.raw, self.raw.type))


class Array:
    """Memory that holds values of one type. A store converts its value, and 32-bit indices load as integers."""

    def __init__(self, code: Code, pointer: Any, kind: Any, read_only: bool = False) -> None:
        self.code, self.pointer, self.kind, self._read_only = code, pointer, kind, read_only
        self.element, self.width = getattr(kind, "element", kind), getattr(kind, "count", 1)

    def get_pointer(self, index: Any) -> Any:
        offset = self.code.convert(index, INTEGER).raw
        return self.code.builder.gep(self.pointer, [offset], inbounds=True)

    @property
    def address(self) -> Traced:
        return Traced(self.code, self.code.builder.ptrtoint(self.pointer, INTEGER))

    def __getitem__(self, index: Any) -> Any:
        loaded = self.code.builder.load(self.get_pointer(index), align=self._alignment)
        if self._read_only:
            loaded.set_metadata("invariant.load", self.code.module.add_metadata([]))
        return Traced(self.code, self.code.builder.zext(loaded, self.code.integer) if self.kind == INDEX else loaded)

    def __setitem__(self, index: Any, value: Any) -> None:
        value = self.code.convert(value.narrowed() if hasattr(value, "narrowed") else value, self.element, self.width)
        if self.width > 1 and isinstance(value.raw, ir.SelectInstr) and not isinstance(self.pointer, ir.AllocaInstr):
            # Or LLVM turns `where(mask, new, old)` into a masked store, which is many times as slow on some processors.
            value = value.intrinsic("arithmetic.fence") if self.element in (SINGLE, DOUBLE) else value
        self.code.builder.store(value.raw, self.get_pointer(index), align=self._alignment)

    def lanes_at(self, index: Any, count: int) -> "Array":
        """The memory from `index` on, as values of `count` neighbouring numbers."""
        kind = lanes_of(self.element, count)
        pointer = self.code.builder.bitcast(self.get_pointer(index), kind.as_pointer())
        return Array(self.code, pointer, kind, self._read_only)

    def view(self, kind: Any) -> "Array":
        return Array(self.code, self.code.builder.bitcast(self.pointer, kind.as_pointer()), kind, self._read_only)

    def offset_by(self, index: Any) -> "Array":
        return Array(self.code, self.get_pointer(index), self.kind, self._read_only)

    def load_masked(self, mask: Traced) -> Traced:
        """The first value. It does not touch the memory of the other lanes."""
        arguments = self.pointer, INDEX(4), mask.raw, self.kind(None)
        return Traced(self.code, self.code.call(f"llvm.masked.load.{self._suffix}", self.kind, *arguments))

    def store_masked(self, value: Traced, mask: Traced) -> None:
        raw = self.code.convert(value, self.element).raw
        self.code.call(f"llvm.masked.store.{self._suffix}", VOID, raw, self.pointer, INDEX(4), mask.raw)

    @property
    def _suffix(self) -> str:
        return f"v{self.width}f{8 * size_of(self.element)}.p0"

    @property
    def _alignment(self) -> int | None:
        return None if self.element == FLAG else self.code.get_alignment(self.kind)
