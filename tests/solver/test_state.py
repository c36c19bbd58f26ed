"""The declarations of the methods' state."""

import pytest

from glinsat._codegen.cpu import engine as cpu
from glinsat._codegen.cpu.extended import ExtendedArray
from glinsat._codegen.cpu.outputs import summed_gradients
from glinsat._codegen.tracer import DOUBLE, FLAG, SINGLE
from glinsat._solver import constants, failed_samples, inactive_rows, retries, state, tasks
from glinsat._solver.apdagd import apdagd
from glinsat._solver.declarations import KINDS, create_variables, declare_state
from glinsat._solver.floor import FLOOR_ARRAYS, floor
from glinsat._solver.gradients import GRADIENT_ARRAYS, probed_refinement
from glinsat._solver.interior_point import interior_point
from glinsat._solver.newton import newton
from glinsat._solver.protocol import Traits
from glinsat._solver.regularizers import BINARY, EUCLIDEAN, SHANNON

SOLVE_ARRAYS = tasks.Problem._fields + tasks.Result._fields
NORMAL_ARRAYS = tasks.NormalProblem._fields + tasks.NormalResult._fields
# The storage of each type in float32, float64 and extended precision.
STORAGE = {
    state.Flag: (FLAG, FLAG, FLAG),
    state.Working: (SINGLE, DOUBLE, DOUBLE),
    state.Double: (DOUBLE, DOUBLE, DOUBLE),
    state.Wide: (DOUBLE, DOUBLE, ExtendedArray),
    state.System: (SINGLE, DOUBLE, ExtendedArray),
    state.Summed: (SINGLE, DOUBLE, ExtendedArray),
}
PRECISIONS = constants.SINGLE, constants.DOUBLE, constants.EXTENDED
# Together, the variants write every declared name.
VARIANTS = [
    (newton, SOLVE_ARRAYS, Traits(BINARY, constants.SINGLE)),
    (newton, SOLVE_ARRAYS, Traits(SHANNON, constants.SINGLE)),
    (interior_point, SOLVE_ARRAYS, Traits(EUCLIDEAN, constants.SINGLE, True)),
    (interior_point, SOLVE_ARRAYS, Traits(EUCLIDEAN, constants.EXTENDED, True, True, True)),
    (probed_refinement, NORMAL_ARRAYS, Traits(BINARY, constants.SINGLE, True)),
    (probed_refinement, NORMAL_ARRAYS, Traits(BINARY, constants.EXTENDED, True)),
    (floor, FLOOR_ARRAYS, Traits(BINARY, constants.DOUBLE, True)),
    (summed_gradients, GRADIENT_ARRAYS, Traits(EUCLIDEAN, constants.SINGLE, has_metric=True)),
    (apdagd, tasks.DualProblem._fields + tasks.DualResult._fields, Traits(BINARY, constants.SINGLE)),
    (
        failed_samples.screen_input,
        failed_samples.SCREENING_ARRAYS,
        Traits(EUCLIDEAN, constants.DOUBLE, has_metric=True),
    ),
    (failed_samples.store_fallback, failed_samples.FALLBACK_ARRAYS, Traits(BINARY, constants.DOUBLE)),
    (retries.shrink_masks, retries.SHRINKING_ARRAYS, Traits(BINARY, constants.DOUBLE)),
    (retries.accept_smaller_masks, retries.MASK_PROOF_ARRAYS, Traits(BINARY, constants.DOUBLE)),
    (retries.zero_negligible_rhs, retries.ZEROING_ARRAYS, Traits(BINARY, constants.DOUBLE)),
    (inactive_rows.resolve_inactive_rows, inactive_rows.INACTIVE_ROW_ARRAYS, Traits(BINARY, constants.DOUBLE, True)),
]


def trace_variables(monkeypatch, method, tables, traits):
    variables = create_variables(method)
    monkeypatch.setattr(cpu, "create_variables", lambda _: variables)
    cpu.trace(cpu.Variant(method, tables, traits, 1, False))
    return variables


def test_every_declaration_is_used_and_has_the_traced_type(monkeypatch):
    written = set()
    for method, tables, traits in VARIANTS:
        for variables in trace_variables(monkeypatch, method, tables, traits):
            for name, storage in variables.items():
                actual = ExtendedArray if isinstance(storage, ExtendedArray) else storage.element
                assert actual == STORAGE[variables.types[name]][PRECISIONS.index(traits.precision)], (method, name)
                written.add((variables.kind, name))
    groups = [group for group in vars(state).values() if isinstance(group, type)]
    groups += [retries.Retry, inactive_rows.InactiveRows]
    kinds = [getattr(group, kind) for group in groups for kind in KINDS if hasattr(group, kind)]
    assert written == {(kind.__name__, name) for kind in kinds for name in kind.__annotations__}


def test_a_misspelt_name_fails_when_it_is_traced(monkeypatch):
    @declare_state(state.Apdagd)
    def misspell_residual(engine):
        for row in engine.rows():
            row.residuel = engine.working(0.0)

    with pytest.raises(AttributeError, match="misspell_residual writes 'residuel'"):
        trace_variables(monkeypatch, misspell_residual, ("report",), Traits(BINARY, constants.SINGLE))
