"""What the active-set method asks of its engine.

Samples take different steps in this method, so an engine runs its lanes along one sample's vectors, and not across
problems. The method therefore has explicit loops and memory. Every vector is float64, and padded to whole lanes.
"""

from typing import Any, NamedTuple

from glinsat._solver.primitives import Value

LANES = 8
VectorEngine = Any  # `_codegen/cpu/vector_engine.py` has its methods
Vector = Any  # `vector[i]` is the lanes from `i` on, `vector.at[i]` one number, and `vector + i` the rest from `i` on


class Shape(NamedTuple):
    """The sizes of a problem. `unequal`, `equal` and `end` are where the parts of the stacked rows meet."""

    variable_count: int  # of variables
    inequality_count: int
    equality_count: int
    unequal: int
    equal: int
    end: int
    stacked_count: int  # with the metric's rows, if it couples variables
    stride: int  # between columns, and between vectors
    row_stride: int
    max_member_count: int
    has_gram: int
    entry_count: int  # without the slacks'
    entries: int  # the address of each one's index in its array, and its position in the stacked matrix
    coupling_count: int  # likewise for the metric, on both sides of its diagonal
    couplings: int
    entry_starts: int  # the address of where each `LANES` stacked rows start among the `entries`
    is_backward: bool
    is_reducing: bool  # the call has no samples, and fills the array `reduction`


# A derivative has its direction for `scores`, its step for `x` and its multiplier for `dual`, and reads `weight`.
ARRAY_NAMES = (
    *("values", "diagonal", "coupling", "scores", "rhs", "weight", "x", "dual", "reduction"),
    *("target", "theta", "lower", "upper", "reduced", "report"),
)


def square(value: Value) -> Value:
    return value * value
