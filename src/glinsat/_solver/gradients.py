"""The gradients by the set's data, for a backward pass that nothing will differentiate again.

They are those of `_derivatives/solve.py`, in one pass after the solve that gives the step and multiplier.
"""

from collections.abc import Callable
from typing import Protocol

from glinsat._solver import constants
from glinsat._solver.declarations import declare_state
from glinsat._solver.floor import VISIBLE, added_weight, floor_shows
from glinsat._solver.primal import ANSWER_ARRAYS, build_minimizer, load_answer
from glinsat._solver.primitives import INFINITY, Value, maximum, where
from glinsat._solver.protocol import Engine, Row
from glinsat._solver.refinement import factored_weight, refinement
from glinsat._solver.state import Conditioning, NullSpace, Probe, Refinement
from glinsat._solver.system import eliminate_column, summed, term_size
from glinsat._status import Status

_FLOORED = "floored_weight", "floored"  # and the multiplier that it gives
_DATA_GRADIENTS = "grad_theta", "grad_values", "grad_rhs", "grad_lower", "grad_upper"
GRADIENT_ARRAYS = *ANSWER_ARRAYS, "dual", "direction", "step", "multiplier", *_FLOORED, *_DATA_GRADIENTS, "report"

_RECOVERED = 2e3  # in roundings of the solve's precision: the error that shows an undecided multiplier
_HOPELESS = 0.1  # of `u`: a few more rounds would not remove so large an error


class Outputs(Protocol):
    """Stores that may sum over the samples, if these share the data. They skip an array that is absent."""

    def has(self, array_name: str) -> Value: ...

    def sum_columns(self, vector: str) -> Value:
        """Over one problem, in float64."""

    def store_columns(self, array_name: str, vector: str) -> None: ...

    def store_rows(self, array_name: str, vector: str) -> None: ...

    def store_entries(self, array_name: str, value: Callable[[Row, Row], Value]) -> None:
        """`value` is a function of the entry's row and column."""


@declare_state(Refinement, Conditioning, NullSpace, Probe)
def probed_refinement(engine: Engine) -> None:
    """`refinement`, and then a test that the weights decide the multiplier: the direction `A'u` must give back `u`.

    The array `rhs` holds `u`. The violation that it reports is the error, in units of what is allowed.
    """
    refinement(engine)
    state, allowed = engine.state, max(VISIBLE, _RECOVERED * engine.traits.precision.epsilon)
    engine.load_rows("rhs", "given_probe")
    for row in engine.rows():
        row.probe_size = engine.working(where(row.given_probe < INFINITY, row.given_probe, 0.0))
        row.probe = row.probe_error = engine.system(row.probe_size)
        row.sum = summed(engine, 0.0)
    for column in engine.columns():
        column.add_to(
            "sum", -eliminate_column(engine, column, "dy", factored_weight(engine, column), column.dot("probe"))
        )
    for row in engine.rows():
        row.probe_rhs = row.sum
    state.is_running, state.rounds, state.error = state.is_solved, 0.0, 0.0
    for _ in engine.while_any("is_running"):  # no more rounds than the multiplier itself had
        for row in engine.rows():
            row.dy = row.sum
        engine.solve("dy")
        for row in engine.rows():
            row.probe_error = row.probe_error + where(state.is_running, row.dy, 0.0)
            row.recovered_probe, row.sum = row.probe - row.probe_error, row.probe_rhs
        error = engine.reduction("max")
        for column in engine.columns():
            size = maximum(column.gather_reduce("probe_size", "sum", term_size), constants.SINGLE.tiny)
            fraction = abs(engine.working(column.dot("probe_error"))) / size
            error.add(where(fraction < INFINITY, fraction, INFINITY))
        state.error, state.rounds = error.value * (1.0 / allowed), state.rounds + 1.0
        state.is_running = (
            state.is_running & (state.error > 1.0) & (error.value < _HOPELESS) & (state.rounds < state.iteration_count)
        )
        for _ in engine.if_any(state.is_running):
            for column in engine.columns():  # a sum of its own, so that it has the rounding of a real residual
                weight = where(column.is_uneliminated, 0.0, factored_weight(engine, column))
                column.add_to("sum", weight * column.dot("recovered_probe"))
                if engine.traits.has_uneliminated:
                    column.set_uneliminated("dy", -column.dot("probe_error"))
    is_solved = state.is_solved & ~(engine.setting("stalls_if_undecided") * state.error > 1.0)
    engine.report(where(is_solved, engine.working(0.0), float(Status.STALLED)), state.iteration_count, state.error)


def gradients(engine: Engine, outputs: Outputs) -> None:
    has_metric = engine.traits.has_metric
    load_answer(engine)
    for array_name in ("direction", "step"):
        engine.load_columns(array_name, array_name)
    for array_name in ("dual", "multiplier"):
        engine.load_rows(array_name, array_name)
    for _ in engine.if_any(outputs.has("floored")):
        _choose_multiplier(engine, outputs)
    for column in engine.columns():
        primal, reduced = build_minimizer(engine, column), column.direction - column.dot("multiplier")
        reduced = reduced - column.coupled("step") if has_metric else reduced
        column.grad_lower = primal.scale_by_bound_derivative(False, reduced)
        column.grad_upper = primal.scale_by_bound_derivative(True, reduced)
        column.x, column.grad_theta = primal.x, column.step * primal.compute_theta_factor(engine.state.theta)
    for column in engine.columns() if has_metric else ():
        column.grad_theta = column.grad_theta + column.step * column.coupled("x") / engine.state.theta
    for array_name in ("grad_theta", "grad_lower", "grad_upper"):
        outputs.store_columns(array_name, array_name)
    outputs.store_rows("grad_rhs", "multiplier")
    outputs.store_entries("grad_values", lambda row, column: row.dual * column.step - row.multiplier * column.x)


def _choose_multiplier(engine: Engine, outputs: Outputs) -> None:
    engine.load_columns("floored_weight", "floored_weight", double=True)
    engine.load_rows("floored", "floored")
    for row in engine.rows():
        row.change = row.floored - row.multiplier
    for column in engine.columns():
        direction = where(abs(column.direction) < INFINITY, column.direction, 0.0)
        added = added_weight(column.floored_weight, column.weight)
        change, force = column.dot("change"), direction - column.dot("floored")
        column.change_term, column.force_term = added * change * change, added * force * force
    shows = floor_shows(outputs.sum_columns("change_term"), outputs.sum_columns("force_term"))
    for row in engine.rows():
        row.multiplier = where(shows, row.floored, row.multiplier)
