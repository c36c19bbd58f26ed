"""Certificates of unboundedness: a feasible point, and a direction `d` with `A d = 0`, `M d = 0` and `c . d > 0` that
meets no bound. On such a problem the primal regularisation limits the step, which converges to that direction.
"""

from glinsat._solver import constants
from glinsat._solver.primitives import Value, minimum, where
from glinsat._solver.protocol import Column, Engine
from glinsat._solver.scales import get_rhs_error
from glinsat._solver.scaling import scaled_score
from glinsat._solver.semidefinite import get_score_tolerance, is_linear, is_semidefinite, is_unblocked
from glinsat._solver.system import term_size


def look_for_recession_direction(engine: Engine) -> None:
    """Tries the pending step, and sets `is_unbounded`. That step is then not taken."""
    state = engine.state
    for _ in engine.if_any(state.is_semidefinite & state.should_step):
        norm = engine.reduction("max")
        for column in engine.columns():
            column.trial = _clip_to_recession_cone(engine, column)
            norm.add(abs(column.trial))
        is_suspect = state.is_semidefinite & state.should_step
        is_suspect = is_suspect & (norm.value > constants.PATH_LENGTH_RATIO * state.initial_scale)
        for _ in engine.if_any(is_suspect):
            is_found = is_suspect & _is_recession_direction(engine, norm.value) & _is_feasible(engine)
            for column in engine.columns():
                column.ray = where(is_found, column.trial * column.scale, column.ray)
            state.is_unbounded = state.is_unbounded | is_found
    state.step_length = where(state.is_unbounded, 0.0, state.step_length)


def _clip_to_recession_cone(engine: Engine, column: Column) -> Value:
    is_open = is_unblocked(engine, column, column.dv)
    return where(is_open & (column.is_unregularized | is_semidefinite(engine, column)), column.dv, 0.0)


def _is_recession_direction(engine: Engine, norm: Value) -> Value:
    """`A` and `M` may change by their backward errors, and the scores by `tol`."""
    for row in engine.rows():
        row.trial = row.trial_terms = engine.working(0.0)
    gain, curved_norm = engine.reduction("sum"), engine.reduction("max")
    for column in engine.columns():
        direction = column.trial / norm
        column.trial = direction = where(abs(direction) > constants.DOUBLE.backward_error, direction, 0.0)
        column.add_to("trial", direction)
        column.scatter_reduce("trial_terms", "sum", term_size, direction)
        term = where(direction == 0.0, 0.0, direction * scaled_score(engine, column))
        gain.add(term - get_score_tolerance(engine) * abs(term))
        curved_norm.add(where(is_linear(engine, column), 0.0, abs(direction)))
    row_error, curvature = engine.reduction("max"), engine.reduction("max")
    for row in engine.rows():
        row_error.add(abs(row.trial) - constants.DOUBLE.step_tolerance * row.trial_terms)
    for column in engine.columns():
        curvature.add(abs(where(is_linear(engine, column), 0.0, column.trial) + column.coupled("trial")))
    return (
        (gain.value > 0.0)
        & (row_error.value <= 0.0)
        & (curvature.value <= engine.state.null_eigenvalue * curved_norm.value)
    )


def _is_feasible(engine: Engine) -> Value:
    """The iterate is far along the direction, so only its rounding may count towards a row's tolerance."""
    state, error = engine.state, engine.reduction("max")
    for row in engine.rows():
        scale = minimum(row.tolerance_scale, row.rhs_magnitude + state.score_scale)
        rounding = constants.MANY_ROUNDINGS * constants.DOUBLE.epsilon * row.max_term + get_rhs_error(engine, row)
        error.add(abs(engine.working(row.residual)) - engine.setting("tol") * scale - rounding)
    return error.value <= 0.0
