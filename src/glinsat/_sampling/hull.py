"""A set's affine hull: which columns are free, and which rows are independent equalities."""

import math
from typing import NamedTuple

import numpy as np

from glinsat._entries import Entries
from glinsat._sampling.sparse_factor import Plan, plan_factor
from glinsat._sampling.sparse_terms import evaluate_sparse
from glinsat._sampling.terms import BINARY, GAUSSIAN, SUM_ERROR, Problem, allocate_term
from glinsat._solver.constants import ROUNDINGS_OF_B


class FlatForm(NamedTuple):
    """A standard form whose added columns are the slacks of its first rows, with one batch axis on each array."""

    values: np.ndarray
    rhs: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    pattern: np.ndarray
    variable_count: int
    rounding: np.ndarray | float  # the unit roundoff of `rhs`

    @property
    def matrix(self) -> Entries:
        return Entries(self.values, self.pattern, self.rhs.shape[-1], self.lower.shape[-1])


class AffineHull(NamedTuple):
    problem: Problem  # of the regulariser's term, for a `theta` of 1
    plan: Plan
    equalities: Problem  # of the Gaussian's term, for a scale of 1
    equality_plan: Plan
    constant: np.ndarray  # the part of the log-density that depends only on the set
    grad_values: np.ndarray  # of that part


def build_problem(kind: int, form: FlatForm) -> Problem:
    """Under Shannon's entropy, the inequalities cannot bind and are left out."""
    count, slack_count = form.variable_count, form.lower.shape[-1] - form.variable_count
    is_row_used, (lower, upper), rhs = np.isfinite(form.rhs), np.broadcast_arrays(form.lower, form.upper), form.rhs
    rhs_error = (ROUNDINGS_OF_B * form.rounding + SUM_ERROR) * abs(rhs := np.where(is_row_used, rhs, 0.0))
    if kind != BINARY:
        is_row_used[:, :slack_count] = False
        width = 1.0 * ((upper > lower) & (np.arange(count + slack_count) < count))
        return Problem(form.values, rhs, rhs_error, is_row_used, lower, upper, width, 1.0 * width)
    width = upper - lower
    if slack_count:
        # The slack of an inactive row is measured from its upper bound, since its `b` may be too large to subtract.
        half_range = form.matrix.with_values(abs(form.values)).matvec(width * (np.arange(width.shape[1]) < count)) / 2
        slack_range = width[:, count:] * form.values[:, -slack_count:]
        if (is_inactive := slack_range > 4 * half_range[:, :slack_count]).any():
            minimum = form.matrix.matvec((lower + upper) / 2 * (np.arange(width.shape[1]) < count)) - half_range
            is_row_inactive = np.pad(is_inactive, ((0, 0), (0, rhs.shape[1] - slack_count)))
            rhs = np.where(is_row_inactive, minimum, rhs)
            rhs_error = np.where(is_row_inactive, SUM_ERROR * (abs(minimum) + half_range), rhs_error)
            shift = width * np.pad(is_inactive, ((0, 0), (count, 0)))
            lower, upper = lower - shift, upper - shift
    return Problem(form.values, rhs, rhs_error, is_row_used, lower, upper, width, width)


def fix_columns(problem: Problem, reduced: np.ndarray) -> Problem:
    """Fixes each column with an infinite reduced score at the bound that it points to."""
    lower = np.where(reduced == math.inf, problem.upper, problem.lower)
    width = np.where(np.isinf(reduced), 0.0, problem.width)
    return problem._replace(lower=lower, width=width, gain=width)


def find_hull(form: FlatForm, problem: Problem, dtype: np.dtype) -> AffineHull:
    """A row is an equality unless its slack is free. With the scores' `dtype`, it needs no kernel of its own."""
    count, slack_count = form.variable_count, form.lower.shape[-1] - form.variable_count
    problem = Problem(*(np.require(array, requirements=("C", "W")) for array in problem))
    is_free, sample_count = problem.width > 0.0, max(map(len, (problem.values, problem.width, problem.is_row_used)))
    is_inequality = np.zeros((sample_count, problem.rhs.shape[1]), bool)
    is_inequality[:, :slack_count] = is_free[:, count:]
    is_inequality &= problem.is_row_used
    unit = 1.0 * is_free[:, :count]
    equalities = problem._replace(is_row_used=problem.is_row_used & ~is_inequality, width=unit, gain=unit)
    origin, plan = np.zeros((sample_count, count), dtype), _plan_rows(form, equalities, count)
    evaluate_sparse(
        plan, GAUSSIAN, equalities, origin, 1.0, term := allocate_term(origin, equalities, True), True, 0, sample_count
    )
    dimension = unit.sum(1) - equalities.is_row_used.sum(1)
    coefficients = np.where(is_free[:, count:], form.values[:, form.values.shape[1] - slack_count :], 1.0)
    constant = -(dimension * math.log(2 * math.pi) + term.value) / 2 - 2 * np.log(coefficients).sum(1)
    problem = problem._replace(is_row_used=equalities.is_row_used | is_inequality)
    own_plan = _plan_rows(form, problem, count + slack_count)
    return AffineHull(problem, own_plan, equalities, plan, constant, -term.projection)


def _plan_rows(form: FlatForm, problem: Problem, column_count: int) -> Plan:
    return plan_factor(form.pattern, problem.is_row_used.any(0), column_count)
