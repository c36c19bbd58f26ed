"""SIMD for Numba's loops, which would not vectorise across so few samples: the tracer writes their bodies."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from glinsat._codegen.tracer import DOUBLE, Array, Code, Traced

LANES = 16


class _NumbaCode(Code):
    def __init__(self, builder: ir.IRBuilder) -> None:
        self.module, self.builder = builder.module, builder


def lanewise(body: Callable[..., None]) -> Any:
    """Makes `body` callable from Numba. It takes integers, arrays `(n, LANES)` of float64, and named tuples of those.

    Indexing an array gives a traced value with all its lanes.
    """

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        code, vector = _NumbaCode(builder), ir.VectorType(DOUBLE, LANES)

        def convert(kind: Any, value: Any) -> Any:
            if isinstance(kind, types.Array):
                data = context.make_array(kind)(context, builder, value).data
                return Array(code, builder.bitcast(data, vector.as_pointer()), vector)
            if not isinstance(kind, types.BaseTuple):
                return Traced(code, context.cast(builder, value, kind, types.int64))
            items = [convert(item, builder.extract_value(value, index)) for index, item in enumerate(kind)]
            return SimpleNamespace(**dict(zip(kind.fields, items))) if hasattr(kind, "fields") else items

        body(*convert(signature.args[0], arguments[0]))

    return intrinsic(lambda _, *kinds: (types.void(types.StarArgTuple.from_types(kinds)), generate))
