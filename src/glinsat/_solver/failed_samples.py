"""The passes that find unusable input, and that make a failed sample harmless."""

import functools
import operator

import numpy as np

from glinsat._solver import faults
from glinsat._solver.declarations import declare_state
from glinsat._solver.primitives import INFINITY, Value, where
from glinsat._solver.protocol import Engine
from glinsat._solver.state import FailedSample
from glinsat._solver.tasks import ITERATIONS, STATUS, VIOLATION
from glinsat._status import Status

_DATA = "scores", "theta", "values", "rhs", "lower", "upper", "diagonal", "coupling"
SCREENING_ARRAYS = *_DATA, "fixed_lower", "fixed_upper", "report"
FALLBACK_ARRAYS = "lower", "upper", "x", "dual", "reduced", "weight", "report"  # the sample's report


@declare_state(FailedSample)
def screen_input(engine: Engine) -> None:
    """Reports unusable input. For the next stages, it stores bounds that fix the variables with infinite scores."""
    has_metric = engine.traits.has_metric
    engine.load_matrix()
    for name in ("scores", "lower", "upper", "diagonal")[: 3 + has_metric]:
        engine.load_columns(name, name, double=True)
    engine.load_rows("rhs", "rhs")
    fault, min_rhs = engine.reduction("max"), engine.reduction("min")

    def add_fault(condition: Value) -> None:
        fault.add(where(condition, engine.working(1.0), 0.0))

    for row in engine.rows():
        add_fault(faults.is_nan(row.rhs))
        min_rhs.add(row.rhs)
        row.zero = engine.double(0.0)
    for column in engine.columns():
        column.zero = engine.double(0.0)
        column.fixed_lower, column.fixed_upper = faults.fix_bounds(column.scores, column.lower, column.upper)
    for column in engine.columns():
        bounds = column.fixed_lower, column.fixed_upper
        causes = faults.find_variable_faults(engine.traits.regularizer, column.is_unregularized, column.scores, *bounds)
        add_fault(~column.is_slack & functools.reduce(operator.or_, causes.values()))
        add_fault(faults.is_nan(column.dot("zero")))  # from an entry that is not finite
        if has_metric:
            add_fault(~faults.is_finite(column.diagonal) | faults.is_nan(column.coupled("zero")))
    for name in ("fixed_lower", "fixed_upper"):
        engine.store_columns(name, name)
    is_invalid = (fault.value > 0.0) | ~faults.is_positive(engine.load_sample("theta"))
    status, iterations, violation = (engine.load_report("report", field) for field in (STATUS, ITERATIONS, VIOLATION))
    status = where(min_rhs.value == -INFINITY, float(Status.INFEASIBLE), status)
    status = where(is_invalid, float(Status.INVALID_INPUT), status)
    engine.report(status, iterations, where(is_invalid | faults.is_nan(violation), INFINITY, violation))


def get_output_limit(engine: Engine) -> Value:
    """The largest finite value of the results' dtype."""
    single, double = (float(np.finfo(dtype).max) for dtype in (np.float32, np.float64))
    return where(engine.setting("has_single_output") > 0.0, engine.double(single), double)


@declare_state(FailedSample)
def store_fallback(engine: Engine) -> None:
    """Gives a failed sample a finite `x` inside the box, and zero for everything that a gradient is made from."""
    is_invalid = engine.load_sample("report") == float(Status.INVALID_INPUT)
    limit = get_output_limit(engine)
    for name in ("x", "lower", "upper"):
        engine.load_columns(name, name, double=True)
    for column in engine.columns():
        column.x = faults.get_fallback_value(column.x, column.lower, column.upper, is_invalid, limit)
        column.zero = engine.double(0.0)
    for row in engine.rows():
        row.zero = engine.double(0.0)
    engine.store_rows("dual", "zero")
    for name, vector in (("x", "x"), ("reduced", "zero"), ("weight", "zero")):
        engine.store_columns(name, vector)
