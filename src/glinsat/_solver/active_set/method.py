"""A dual active-set method for `"euclidean"`, after Goldfarb and Idnani (1983), that adds several rows at a time.

A bound is a row like any other. The metric and the equalities are removed once for each matrix, which leaves

    minimise |u - start|^2 / 2   subject to   low <= R u <= high

The *working set* holds independent rows at their limits, with multipliers of the right sign. Each round adds the most
violated rows, and then drops those whose multipliers would change sign, so the dual objective always rises.

A derivative, and a step of iterative refinement, are the same problem with `low = high` on the rows that bind and no
limit on the others.

The work grows with the cube of the rows that bind. So a sample that starts with too many violated rows, as large scores
cause in a box, is left to the next stage at once.
"""

from glinsat._solver import constants
from glinsat._solver.active_set.protocol import VectorEngine
from glinsat._solver.active_set.tile import Tile
from glinsat._solver.active_set.working_set import WorkingSet
from glinsat._solver.primitives import INFINITY, Value, maximum, minimum, where


def active_set(engine: VectorEngine) -> None:
    tile = Tile(engine)
    for _ in tile.iterate_groups():
        _solve(tile)


def _solve(tile: Tile) -> None:
    """A sample that fails the check on the user's own data is left unsolved."""
    for _ in tile.while_any_is_open(constants.ACTIVE_SET_SOLVES):
        tile.reduce_residuals()
        for sample in tile.iterate_open_samples():
            with sample.working_set() as rows:
                _search(rows, is_first=sample.numbers.rounds == 0.0)
        for _ in tile.while_any_is_open(1):
            tile.expand_steps()
        for sample in tile.iterate_open_samples():
            sample.store_if(sample.is_accurate())


def estimate_search_time(violated_count: Value, dimension: Value) -> Value:
    """In nanoseconds, for a solve and its derivative. Beyond `dimension` rows, each one that is added drops another."""
    size = minimum(violated_count, 2.0 * dimension)
    return violated_count * size * (3.0 + 0.026 * size)


def _search(rows: WorkingSet, is_first: Value) -> None:
    engine, state = rows.engine, rows.state
    with engine.when(is_first & ((max_time := engine.get_setting("max_search_time")) > 0.0)):
        state.has_failed = estimate_search_time(rows.count_violated(), engine.double(rows.dimension)) > max_time
    min_value = 1 + rows.checked_count // constants.ROWS_FOR_A_TRY
    state.quota = min_value + rows.dimension // constants.FIRST_QUOTA
    for _ in rows.rounds_while_violated():
        before, state.tried = state.size, 0
        for row, is_fixed in rows.iterate_most_violated(
            lambda: (state.tried < state.quota) & (state.size < rows.dimension)
        ):
            # Only with converged multipliers does a dependent row show that another must go, or that none can.
            with rows.when(~rows.try_adding(row) & ~is_fixed & (state.tried == 0) & (state.size == before)):
                step = rows.step_to_first_zero(along="exchange", limit=INFINITY)
                state.has_failed = step == INFINITY
                with rows.when(~state.has_failed):
                    rows.drop_blocking()
                    state.has_failed = ~rows.try_adding(row, multiplier=step)
            state.tried = where(is_fixed, state.tried, state.tried + 1)
        rows.compute_direction()
        for _ in rows.repeat_while(lambda: rows.step_to_first_zero(along="direction", limit=1.0) < 1.0):
            rows.drop_blocking()
        state.quota = maximum(constants.QUOTA_GROWTH * (state.size - before), min_value)
        rows.move_point()
    # Tight rows with no multiplier can still fix a variable between them, so the derivative must hold them too.
    for row in rows.iterate_tight():
        rows.try_adding(row)
