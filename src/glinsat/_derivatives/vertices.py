"""Derivatives by the set's data, where the free variables cannot absorb every change in the rows.

At a vertex no variable is free, and at a degenerate one the free variables form separate clusters. A change in `b`
must then move a variable off its bound. So a second solve takes the weights with their Jacobian regularisation, from
the operator `floor`. It counts only where the true weights do not suffice, and never for derivatives by the scores.
That choice depends on the tangent or cotangent, so this is the one step that has no transpose.
"""

from collections.abc import Callable
from typing import NamedTuple

from glinsat._arrays import Array, get_namespace
from glinsat._derivatives.system import Operators, System
from glinsat._planner.gradients import Saved
from glinsat._solver.floor import VISIBLE, added_weight, floor_shows


class Vertex(NamedTuple):
    """A solve whose result may be a vertex."""

    operators: Operators
    system: System
    saved: Saved
    mask_failed: Callable[[Array], Array]

    def compute_leaving_step(self, target: Array) -> tuple[Array | None, Array]:
        """The step off the bounds that `A dx = target` needs, and the target that this leaves to the free variables."""
        xp, added = get_namespace(self.system.weight), self._compute_added_weight()
        if xp.is_known(added == 0):
            return None, target
        regularized, matrix = self._regularize(added), self.system.matrix
        step = regularized.solve(self.operators, xp.zeros_like(added), target)[1]
        leaving = step * xp.zero_nonfinite(added / xp.stop_gradient(regularized.weight))
        magnitudes = xp.abs(matrix.values)
        row_norms = matrix.with_values(magnitudes).matvec(xp.abs(step))
        threshold = VISIBLE * matrix.with_values(xp.zero_nonfinite(1.0 / magnitudes)).rmatvec(row_norms)
        leaving = xp.where(xp.any(xp.abs(leaving) > threshold, axis=-1, keepdims=True), leaving, 0.0)
        return leaving, matrix.matvec(step - leaving)

    def complete_multiplier(self, direction: Array, target: Array | None, multiplier: Array, step: Array) -> Array:
        """`multiplier`, or that of the regularised weights for a sample whose true weights leave it undetermined."""
        xp, system, matrix = get_namespace(step), self.system, self.system.matrix
        if (probed := self.operators.probe_multiplier(system, direction, target, self.saved, multiplier)) is not None:
            return probed
        added, multiplier = self._compute_added_weight(), xp.astype(multiplier, xp.float64)
        direction = xp.zero_nonfinite(direction)  # padding may bring NaN; any other is in `multiplier`, and stays
        met_target = None if target is None else matrix.matvec(step)  # the added weights would magnify the remainder
        regularized = self._regularize(added).solve(self.operators, direction, met_target)[0]
        parts = matrix.rmatvec(regularized - multiplier), direction - matrix.rmatvec(regularized)
        change, residual = (xp.sum(added * part * part, axis=-1, keepdims=True) for part in parts)
        return xp.where(floor_shows(change, residual), regularized, multiplier)

    def _regularize(self, added: Array) -> System:
        weight = self.system.weight
        return self.system._replace(weight=get_namespace(weight).where(weight < 0, 0.0, weight) + added)

    def _compute_added_weight(self) -> Array:
        """The Jacobian regularisation of each weight. It has no derivative."""
        xp, system = get_namespace(self.system.weight), self.system
        saved = Saved._make(a if a is None else get_namespace(a).stop_gradient(a) for a in self.saved)
        settings = system.scored, system.options, system.linear
        regularized = self.operators.floor(saved.reduced, saved.weight, *saved[:8], *settings)
        return self.mask_failed(added_weight(regularized, xp.astype(saved.weight, xp.float64)))
