"""The derivative rule: implicit differentiation of the optimality conditions.

The results of `solve`, and those of `solve_normal`, are a root `(x, s, v)` of

    s + C x + A'v = c        x = X(s)        A x = b

For `solve`, `s` is the reduced scores, `v` is minus the duals, and `X` is the primal minimiser. For `solve_normal`,
`X(s) = D s`. Either way, with `D = dX/ds`, a change in the arguments changes the root by the solution of

    [ C   I   A'] [dx]   [ DIRECTION + EQUIVALENT_SCORE ]
    [ I  -D   0 ] [ds] = [ DISPLACEMENT                 ]
    [ A   0   0 ] [dv]   [ TARGET                       ]

An operator's `Linearization` lists the linear `Term`s that link each argument and result to those blocks. The JVP
goes from the arguments through the system to the results. The matrix is symmetric, so the VJP is the same computation
in the other direction. Both solve with `solve_normal`, which has this rule too, and that gives every higher order.
"""

import enum
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from glinsat._arrays import Array, Namespace, get_namespace
from glinsat._derivatives.system import Operators, System
from glinsat._derivatives.vertices import Vertex


class Block(enum.Enum):
    """A block of the right-hand side, and the block of the solution that is its adjoint."""

    DIRECTION = "dx"
    EQUIVALENT_SCORE = "dx - DISPLACEMENT"  # a change in `X`, divided by `D`; it is left out of `ds`
    DISPLACEMENT = "ds"  # a change in `X` that holds where `D` is 0 too
    TARGET = "dv"


class Term(NamedTuple):
    """A linear map from the tangent or cotangent of one array into a block, and the transpose of that map."""

    block: Block
    apply: Callable[[Array], Array]
    transpose: Callable[[Array], Array]


class Linearization:
    """An operator at one result."""

    system: System
    x: Array  # in float64, over all columns
    multiplier: Array
    like: Array  # any array of the shape of `x`
    result_dtypes: Sequence[Any]  # of the differentiable results, which come first
    saved: Any = None  # of a solve, which may be at a vertex

    def __init__(self, operators: Operators, arrays: Sequence[Any], settings: Any) -> None:
        """`arrays` and `settings` are those that `save` returned."""
        raise NotImplementedError

    @staticmethod
    def save(arguments: Sequence[Any], results: Sequence[Array]) -> tuple[Sequence[Any], Any]:
        """The arrays that the rule needs, and the settings that are not arrays."""
        raise NotImplementedError

    @staticmethod
    def try_shortcut(operators: Operators, arrays: Any, settings: Any, indices: list[int], cotangents: Any) -> Any:
        """The result of `Rule.compute_vjp` in a last backward pass, or None where only the rule gives it."""

    def get_argument_terms(self, index: int) -> list[Term]:
        raise NotImplementedError

    def get_result_terms(self, index: int) -> list[Term]:
        raise NotImplementedError

    @property
    def xp(self) -> Namespace:
        return get_namespace(self.system.weight)

    def mask_failed(self, array: Array) -> Array:
        """Sets the rows of failed samples to 0."""
        return array

    def build_column_term(self, length: int) -> Term:
        """For an array that is the first `length` columns of `DIRECTION`."""
        xp, missing_count = self.xp, self.system.weight.shape[-1] - length
        if xp.is_statically_true(missing_count == 0):
            return Term(Block.DIRECTION, lambda array: array, lambda array: array)
        return Term(Block.DIRECTION, lambda array: xp.pad_end(array, missing_count), lambda array: array[..., :length])

    def build_diagonal_term(self, block: Block, like: Array, scale: Callable[[Array], Array] = lambda a: a) -> Term:
        """For an elementwise `scale`, to which an array of the shape of `like` broadcasts."""
        return Term(block, scale, lambda array: self.xp.sum_to_size(scale(array), like.shape))

    def build_matrix_terms(self) -> list[Term]:
        """For the values of `A`."""
        matrix, x, v = self.system.matrix, self.x, self.multiplier
        return [
            Term(Block.DIRECTION, lambda da: -matrix.with_values(da).rmatvec(v), lambda dx: -matrix.outer(v, dx)),
            Term(Block.TARGET, lambda da: -matrix.with_values(da).matvec(x), lambda dv: -matrix.outer(dv, x)),
        ]

    def build_coupling_term(self, values: Array, vector: Array) -> Term:
        """For `values` with the pattern of `C`, which add their product with `vector` to `DIRECTION`."""
        triangle = self.system.build_triangle(values)
        return Term(
            Block.DIRECTION,
            lambda array: self.system.apply_coupling(vector, array),
            lambda step: triangle.outer(step, vector) + triangle.outer(vector, step),
        )


class Rule(NamedTuple):
    """For one operator in one framework. The methods take what `save` returned. A tangent or cotangent of None is 0."""

    linearization: type[Linearization]
    operators: Operators

    def compute_jvp(self, arrays: Any, settings: Any, tangents: Iterable[tuple[int, Array | None]]) -> list[Array]:
        """The tangents of the differentiable results, from pairs of an argument's index and its tangent."""
        point = self.linearization(self.operators, arrays, settings)
        sources = [(point.get_argument_terms(index), array) for index, array in tangents if array is not None]
        sinks = [point.get_result_terms(index) for index in range(len(point.result_dtypes))]
        results = _propagate(self.operators, point, sources, sinks, point.xp.float64, is_forward=True)
        return list(map(point.xp.astype, results, point.result_dtypes))

    def compute_vjp(self, arrays: Any, settings: Any, indices: list[int], cotangents: Any, is_last_order: bool) -> Any:
        """The gradients by the arguments at `indices`, in any dtype.

        If `is_last_order`, nothing differentiates them again, so the solve starts in the results' precision.
        """
        if all(cotangent is None for cotangent in cotangents):
            return [None] * len(indices)
        saved = self.operators, arrays, settings
        if is_last_order and (gradients := self.linearization.try_shortcut(*saved, indices, cotangents)):
            return gradients
        point = self.linearization(*saved)
        sources = [
            (point.get_result_terms(index), array) for index, array in enumerate(cotangents) if array is not None
        ]
        sinks = [point.get_argument_terms(index) for index in indices]
        dtype = point.result_dtypes[0] if is_last_order else point.xp.float64
        return _propagate(self.operators, point, sources, sinks, dtype, is_forward=False)


def _propagate(
    operators: Operators, point: Linearization, sources: Any, sinks: list[list[Term]], dtype: Any, is_forward: bool
) -> list[Array]:
    """Applies the terms of each source to its array, solves, and applies the transposed terms of each sink."""
    xp, system = point.xp, point.system
    applied = [(term.block, term.apply(xp.astype(array, xp.float64))) for terms, array in sources for term in terms]
    sums = [_sum_optional(array for own, array in applied if own is block) for block in Block]
    direction, equivalent_score, displacement, target = (a if a is None else point.mask_failed(a) for a in sums)
    if direction is None:
        direction = xp.zeros_like(point.like, dtype=xp.float64)
    # Only the set's data can make a variable leave its bound, so only their derivatives need a vertex's treatment.
    argument_terms = [terms for terms, _ in sources] if is_forward else sinks
    has_data = any(term.block in (Block.DISPLACEMENT, Block.TARGET) for terms in argument_terms for term in terms)
    vertex = Vertex(operators, system, point.saved, point.mask_failed) if has_data and point.saved else None

    # Eliminating `ds` leaves the system of `solve_normal`, for the step `dx - displacement`.
    if displacement is not None:
        target = _sum_optional([target, -system.matrix.matvec(displacement)])
    if vertex and is_forward:
        leaving_step, target = vertex.compute_leaving_step(target)
        displacement = _sum_optional([displacement, leaving_step])
    if displacement is not None and system.coupling is not None:
        direction = direction - system.apply_coupling(displacement)
    multiplier, step = system.solve(operators, xp.astype(_sum_optional([direction, equivalent_score]), dtype), target)
    step = xp.astype(step, xp.float64)
    if vertex and not is_forward:
        multiplier = vertex.complete_multiplier(direction, target, multiplier, step)
    multiplier = xp.astype(multiplier, xp.float64)

    blocks = {
        Block.DIRECTION: lambda: _sum_optional([step, displacement]),
        Block.EQUIVALENT_SCORE: lambda: step,
        Block.DISPLACEMENT: lambda: system.compute_reduced(direction, multiplier, step),
        Block.TARGET: lambda: multiplier,
    }
    needed = {term.block for terms in sinks for term in terms}
    solution = {block: point.mask_failed(compute()) for block, compute in blocks.items() if block in needed}
    return [_sum_optional(term.transpose(solution[term.block]) for term in terms) for terms in sinks]


def _sum_optional(arrays: Iterable[Array | None]) -> Array:
    """None is zero, and costs no operation."""
    present = [array for array in arrays if array is not None]
    return functools.reduce(lambda a, b: a + b, present) if present else None
