"""Operations across the lanes of one SIMD value."""

import operator
from collections.abc import Callable
from typing import Any

from glinsat._codegen.tracer import INDEX, Traced, lanes_of


def reduce_lanes(value: Traced, combine: Callable[[Any, Any], Any] = operator.add) -> Traced:
    """Combines the lanes into one number."""
    builder = value.code.builder
    for shift in (shift for shift in (8, 4, 2, 1) if shift < value.width):
        order = lanes_of(INDEX, value.width)([lane ^ shift for lane in range(value.width)])
        value = combine(value, Traced(value.code, builder.shuffle_vector(value.raw, value.raw, order)))
    return Traced(value.code, builder.extract_element(value.raw, INDEX(0)))
