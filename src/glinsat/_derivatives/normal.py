"""The terms of `solve_normal` in the derivative rule."""

from collections.abc import Sequence
from typing import Any

from glinsat._arrays import Array
from glinsat._derivatives.rule import Block, Linearization, Term
from glinsat._derivatives.system import Operators, System

_WEIGHT, _DIRECTION, _TARGET, _VALUES, _COUPLING = 0, 1, 2, 3, 9  # the indices of the differentiable arguments


class NormalLinearization(Linearization):
    @staticmethod
    def save(arguments: Sequence[Any], results: Sequence[Array]) -> tuple[Sequence[Any], Any]:
        return (*arguments[:6], *arguments[_COUPLING:], *results), arguments[6:_COUPLING]

    def __init__(self, operators: Operators, arrays: Sequence[Any], settings: Any) -> None:
        weight, direction, self._target, values, rhs, pattern, *optional, self.multiplier, self.x = arrays
        self.system = System(weight, values, rhs, pattern, *settings, *optional)
        self.result_dtypes = direction.dtype, direction.dtype
        self._columns = self.build_column_term(direction.shape[-1])
        self._direction = self._columns.apply(self.xp.astype(direction, self.xp.float64))
        self.like = self._direction
        if self.x.shape != self._direction.shape or self.x.dtype != self._direction.dtype:
            self.multiplier, self.x = self.system.solve(operators, self._direction, self._target)

    def get_argument_terms(self, index: int) -> list[Term]:
        if index == _WEIGHT:
            reduced = self.xp.zero_nonfinite(self.system.compute_reduced(self._direction, self.multiplier, self.x))
            return [self.build_diagonal_term(Block.DISPLACEMENT, self.system.weight, lambda array: array * reduced)]
        if index == _DIRECTION:
            return [self._columns]
        if index == _TARGET:
            return [self.build_diagonal_term(Block.TARGET, self._target)]
        if index == _VALUES:
            return self.build_matrix_terms()
        return [self.build_coupling_term(self.system.coupling, -self.x)] if index == _COUPLING else []

    def get_result_terms(self, index: int) -> list[Term]:
        return [self._columns if index else self.build_diagonal_term(Block.TARGET, self.multiplier)]
