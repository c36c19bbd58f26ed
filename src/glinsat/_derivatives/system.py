"""The linear system of a derivative, and the operators through which a framework solves it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from glinsat._arrays import Array
from glinsat._entries import Entries


class Operators(NamedTuple):
    """A framework's operators, which take the arguments of `run_solve_normal` and `run_floor`.

    The last two are optional shortcuts, which return None where they do not apply.
    """

    solve_normal: Callable[..., tuple[Array, Array]]
    floor: Callable[..., Array]
    probe_multiplier: Callable[..., Any] = lambda *_: None  # the multiplier, if the true weights determine it
    fused_gradients: Callable[..., Any] = lambda *_: None  # the gradients by the set's data, from one kernel


class System(NamedTuple):
    """`(1 / D + C) d + A'v = g` and `A d = r`: the arguments of `solve_normal`, without `g` and `r`.

    `weight` is the diagonal of `D`, `values` lists `A`, and `coupling` lists the strictly lower triangle of `C`.
    """

    weight: Array
    values: Array
    rhs: Array  # only marks the absent rows
    pattern: Array
    scored: int
    options: str
    linear: list[int]
    coupling: Array | None
    metric_pattern: Array | None
    lower: Array | None  # the bounds only give the set's scale
    upper: Array | None

    @property
    def matrix(self) -> Entries:
        return Entries(self.values, self.pattern, self.rhs.shape[-1], self.weight.shape[-1])

    def solve(self, operators: Operators, direction: Array, target: Array | None = None) -> tuple[Array, Array]:
        """The multiplier `v` and the step `d`, for `g = direction` and `r = target`."""
        return operators.solve_normal(self.weight, direction, target, *self[1:])

    def build_triangle(self, values: Array) -> Entries:
        """The strictly lower triangle of a matrix with the pattern of `C`."""
        return Entries(values, self.metric_pattern, self.weight.shape[-1], self.weight.shape[-1])

    def apply_coupling(self, vector: Array, values: Array | None = None) -> Array:
        """`C vector`, or the same with other `values` in `C`."""
        triangle = self.build_triangle(self.coupling if values is None else values)
        return triangle.matvec(vector) + triangle.rmatvec(vector)

    def compute_reduced(self, direction: Array, multiplier: Array, step: Array) -> Array:
        """`g - A'v - C d`. It is `d / D` on a free column, and the bound's multiplier on any other."""
        reduced = direction - self.matrix.rmatvec(multiplier)
        return reduced if self.coupling is None else reduced - self.apply_coupling(step)
