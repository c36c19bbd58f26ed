"""Chooses the program for a call, from what can be read of its data. Any array may be a `Placeholder`."""

import math
from typing import Any

from glinsat._planner.inactive_rows import may_have_inactive_rows
from glinsat._planner.initial_stage import find_centre, get_newton_spread, measure_spread
from glinsat._planner.solver import Solver
from glinsat._runtime.program import Program
from glinsat._solver.constants import DOUBLE
from glinsat._solver.regularizers import REGULARIZERS
from glinsat._solver.stages import DerivativeKind, SolvePolicy, list_derivative_stages, list_solve_stages
from glinsat._solver.tasks import NormalProblem, NormalResult, Problem, Result

# The arrays of each program. `reduction` is the active-set method's. With one block, `report` is the sample's too.
SOLVE_NAMES = *Problem._fields, "reduction", *Result._fields, "sample_report"
NORMAL_NAMES = *NormalProblem._fields, "reduction", *NormalResult._fields
_MIN_SINGLE_TOL = 5e-7  # float32 cannot reach a tighter one


class SolvePlan:
    """For a problem with any scores of one shape. `data` has the arrays between the scores and the results."""

    def __init__(self, solver: Solver, problem: Problem, rounding: float, has_fallback: bool) -> None:
        self._solver, self._theta, settings = solver, problem.theta, solver.settings
        if rounding or problem.warm_dual is not None:
            settings = settings._replace(rounding=rounding, has_warm_start=problem.warm_dual is not None)
        regularizer = REGULARIZERS[solver.options.regularizer]
        self._newton_spread = get_newton_spread(solver, problem)
        if self._newton_spread and regularizer.is_entropy and (centre := find_centre(solver, problem)):
            problem, settings = Problem(*problem[:-2], *centre), settings._replace(has_centre=True)
        leading, reduction = solver.leading.plan_solve(problem, settings) if solver.leading else ((), None)
        self.reads_scores = 0 < self._newton_spread < math.inf
        self.data = *problem[1:], reduction
        self._policy = (
            regularizer,
            settings,
            DOUBLE if settings.tol < _MIN_SINGLE_TOL else solver.precision,
            self._newton_spread < math.inf,
            solver.has_metric,
            may_have_inactive_rows(solver, problem),
            has_fallback,
            not solver.context.is_capturing(),
            leading,
        )

    def prefers_newton(self, scores: Any) -> bool:
        limit = self._newton_spread
        return limit == math.inf or (limit > 0 and measure_spread(scores, self._theta) < limit)

    def get_program(self, prefers_newton: bool) -> Program:
        solver, policy = self._solver, SolvePolicy(prefers_newton, *self._policy)
        has_several_blocks = solver.block_count > 1
        return solver.get_program(
            policy, SOLVE_NAMES, lambda: list_solve_stages(solver.backends, policy, has_several_blocks)
        )


def plan_derivative(solver: Solver, problem: NormalProblem, kind: DerivativeKind) -> tuple[Program, Any]:
    """The program for a derivative's linear system, and its array `reduction`."""
    leading, reduction = solver.leading.plan_derivative(problem, kind) if solver.leading else ((), None)
    regularizer, has_coupling = REGULARIZERS[solver.options.regularizer], solver.pattern.coupled.size > 0
    arguments = solver.backends, kind, regularizer, solver.precision, has_coupling, leading
    return solver.get_program((kind, leading), NORMAL_NAMES, lambda: list_derivative_stages(*arguments)), reduction
