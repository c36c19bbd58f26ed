"""Finds the errors that a regularised factor misses. Where rows are nearly dependent, a large error has a tiny
residual, and a solve removes almost none of it. A stage that finds such an error leaves the problem to the next one.
"""

from collections.abc import Callable

from glinsat._solver import constants
from glinsat._solver.primitives import INFINITY, Value, maximum, reciprocal, where
from glinsat._solver.protocol import Column, Engine
from glinsat._solver.system import (
    eliminate_column,
    get_nonzero_term_size,
    get_pseudorandom_value,
    recover_move,
    regularize_for_uneliminated,
    term_size,
)

OfColumn = Callable[[Column], Value]


def screen_matrix(engine: Engine) -> None:
    """Sets `may_be_ill_conditioned` from the unscaled matrix. A few rows of signs are dependent or far from it."""
    for row in engine.rows():
        row.min_magnitude, row.max_magnitude = engine.double(INFINITY), engine.double(0.0)
    for column in engine.columns():
        is_scored = where(column.is_slack, 0.0, engine.double(1.0))
        column.scatter_reduce("min_magnitude", "min", get_nonzero_term_size, is_scored)
        column.scatter_reduce("max_magnitude", "max", term_size, is_scored)
    row_count, unequal_count = engine.reduction("sum"), engine.reduction("sum")
    for row in engine.rows():
        row_count.add(engine.working(1.0))
        unequal_count.add(where(row.min_magnitude < row.max_magnitude, engine.working(1.0), 0.0))
    has_unequal_entries = (unequal_count.value > 0.0) & (row_count.value > 1.0)
    engine.state.may_be_ill_conditioned = has_unequal_entries | (row_count.value > constants.LONG_ROW)


def estimate_hidden_error(engine: Engine, get_weight: OfColumn, get_inverse_scale: OfColumn) -> Value:
    """The largest relative move that removes `refined_residual`, to within `residual_error`.

    It takes one step of preconditioned conjugate gradients, which unlike a solve has an exact line search.
    """
    state, max_residual = engine.state, engine.reduction("max")
    for row in engine.rows():
        residual = abs(engine.working(row.refined_residual))
        max_residual.add(where(residual > row.residual_error, residual, 0.0))
    state.hidden_error, normaliser = 0.0, reciprocal(max_residual.value)  # it keeps the squares in range
    for _ in engine.if_any(state.is_solved & (normaliser > 0.0)):
        for row in engine.rows():
            row.search = engine.system(row.refined_residual * normaliser)
        _solve_for_rows(engine)
        slope, curvature, max_move = engine.reduction("sum"), engine.reduction("sum"), engine.reduction("max")
        for row in engine.rows():
            slope.add(row.search * row.refined_residual - abs(row.search) * row.residual_error)
        for column in engine.columns():
            dz = column.dot("search")
            move = recover_move(engine, column, "search", get_weight(column), 0.0, dz)
            curvature.add(move * dz)
            max_move.add(where(column.is_slack | column.is_unregularized, 0.0, abs(move) * get_inverse_scale(column)))
        state.hidden_error = maximum(slope.value, 0.0) * (max_move.value * reciprocal(curvature.value))
    return state.hidden_error


def check_numerical_rank(engine: Engine, get_weight: OfColumn, get_test_weight: OfColumn) -> None:
    """Clears `is_solved` unless this precision resolves the columns with a test weight. It may overwrite the factor.

    Rounding, or the residual that saturated variables leave, can exceed that of nearly dependent rows. So this test has
    its own input: with equal weights, iterative refinement must project a random vector on the rows' null space.
    """
    state, precision = engine.state, engine.traits.precision
    state.is_testing = state.is_solved & state.may_be_ill_conditioned
    for _ in engine.if_any(state.is_testing):
        state.is_testing = state.is_testing & _is_factor_singular(engine, get_weight)
    for _ in engine.if_any(state.is_testing):
        engine.begin_assembly()
        for row in engine.rows():
            row.dual_regularization = row.test_norm = engine.working(0.0)
            row.test_residual = engine.wide(0.0)
        for column in engine.columns():
            column.test_weight = weight = get_test_weight(column)
            column.add_to("test_residual", where(weight > 0.0, get_pseudorandom_value(engine, column.index), 0.0))
            column.scatter_reduce("test_norm", "sum", term_size, where(weight > 0.0, engine.working(1.0), 0.0))
            column.assemble(weight)
            regularize_for_uneliminated(engine, column, weight)
        engine.factor("dual_regularization")
        state.test_round = 0.0
        for _ in engine.while_any("is_testing"):
            for row in engine.rows():
                row.search = engine.system(row.test_residual)
            _solve_for_rows(engine)
            for column in engine.columns():
                move = recover_move(engine, column, "search", column.test_weight, 0.0, column.dot("search"))
                column.add_to("test_residual", -move)
            max_residual = engine.reduction("max")
            for row in engine.rows():
                max_residual.add(abs(engine.working(row.test_residual)) * reciprocal(row.test_norm))
            state.is_testing = state.is_testing & (max_residual.value > constants.DOUBLE.backward_error)
            state.test_round = state.test_round + 1.0
            state.is_solved = state.is_solved & ~(state.is_testing & (state.test_round >= precision.refinements))
            state.is_testing = state.is_testing & state.is_solved


def _solve_for_rows(engine: Engine) -> None:
    for column in engine.columns() if engine.traits.has_uneliminated else ():
        column.set_uneliminated("search", 0.0)
    engine.solve("search")


def _is_factor_singular(engine: Engine, get_weight: OfColumn) -> Value:
    """Whether a solve fails to recover a random vector from its product with the factored matrix."""
    for row in engine.rows():
        row.test_vector, row.search = get_pseudorandom_value(engine, row.index), engine.system(0.0)
    for column in engine.columns():
        primal_rhs = -column.dot("test_vector")
        column.add_to("search", -eliminate_column(engine, column, "search", get_weight(column), primal_rhs))
    engine.solve("search")
    error = engine.reduction("max")
    for row in engine.rows():
        error.add(where(row.scale > 0.0, abs(row.search - row.test_vector), 0.0))
    return error.value > constants.SMALL_FRACTION
