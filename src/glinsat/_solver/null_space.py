"""Makes a derivative's system consistent where the optimum is not unique.

The system is then singular, along the optimal face. A loss that varies on the face has no derivative, so that part of
its gradient is removed, which leaves the pseudoinverse. It is the residual at which iterative refinement stagnates.
"""

from glinsat._solver import constants
from glinsat._solver.primitives import INFINITY, Value, where
from glinsat._solver.protocol import Engine
from glinsat._solver.system import eliminate_column, recover_move


def remove_null_component(engine: Engine) -> None:
    """From `dual_residual`, in extended precision. It starts again after each removal, until no residual is left."""
    state, input_norm = engine.state, engine.reduction("max")
    for row in engine.rows():
        row.null_part = engine.system(0.0)
    for column in engine.columns():
        column.null_part = column.dual_residual
        input_norm.add(abs(engine.working(column.dual_residual)))
    state.null_norm, state.filter_count, state.is_filtering = INFINITY, 0.0, input_norm.value > 0.0
    for _ in engine.while_any("is_filtering"):
        norm = _refine_null_part(engine)
        state.is_filtering = state.is_filtering & (norm > engine.traits.precision.pivot_fraction * input_norm.value)
        has_stagnated = state.is_filtering & (norm > constants.PROGRESS * state.null_norm)
        for row in engine.rows():
            row.null_part = where(has_stagnated, 0.0, row.null_part)
        for column in engine.columns():
            column.dual_residual = residual = column.dual_residual - where(has_stagnated, column.null_part, 0.0)
            column.null_part = where(has_stagnated, residual, column.null_part)
        state.null_norm, state.filter_count = where(has_stagnated, INFINITY, norm), state.filter_count + 1.0
        state.is_filtering = state.is_filtering & (state.filter_count < constants.MAX_STAGE_ITERATIONS)
        engine.log(filter_count=state.filter_count, null_norm=norm)


def _refine_null_part(engine: Engine) -> Value:
    """Replaces `null_part` by the residual of a solve with it. Returns the norm of the columns' part."""
    traits = engine.traits
    for row in engine.rows():
        row.search = row.null_part
    for column in engine.columns():
        column.add_to("search", -eliminate_column(engine, column, "search", column.weight, column.null_part))
    engine.solve("search")
    for column in engine.columns():
        dz = column.dot("search")
        move = where(
            column.weight > 0.0, recover_move(engine, column, "search", column.weight, column.null_part, dz), 0.0
        )
        column.correction = move
        column.add_to("null_part", -move)
        column.null_part = column.null_part + dz - move * (1.0 / (column.true_weight + traits.precision.tiny))
    norm = engine.reduction("max")
    for column in engine.columns():
        residual = column.null_part - column.coupled("correction") if traits.has_metric else column.null_part
        is_regularized = (column.true_weight == INFINITY) | (column.is_uneliminated & (column.weight > 0.0))
        column.null_part = residual = where(is_regularized, residual, 0.0)
        norm.add(abs(engine.working(residual)))
    return norm.value
