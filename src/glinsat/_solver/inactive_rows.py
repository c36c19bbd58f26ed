"""The dual of an inequality that is far from active, under the binary regulariser.

Such a row's slack is all but at the top of its range. The distance is too small for the tolerance to resolve, and does
not matter to `x`. But derivatives depend on it: those of a set with `b = 1e20`, and those by a learned row near zeros.
"""

from glinsat._solver.constants import DOUBLE, SMALL_FRACTION
from glinsat._solver.declarations import declare_state
from glinsat._solver.failed_samples import get_output_limit
from glinsat._solver.faults import is_finite, is_nan
from glinsat._solver.primitives import log, maximum, minimum, where
from glinsat._solver.protocol import Engine
from glinsat._solver.regularizers import BINARY
from glinsat._solver.state import Double
from glinsat._solver.system import term_size

INACTIVE_ROW_ARRAYS = "theta", "values", "lower", "upper", "dual", "reduced", "weight", "report"


class InactiveRows:
    """In the user's units."""

    class Rows:
        dual: Double
        slack_range: Double
        variable_range: Double  # of `a.x` over the box
        distance: Double  # of `a.x` from its least value over the box, which is the slack's from its top
        slack_variance: Double  # `p q` for the slack of an inactive row, and otherwise 0

    class Columns:
        lower: Double
        upper: Double
        width: Double  # 0 without an entropy
        reduced: Double
        weight: Double


@declare_state(InactiveRows)
def resolve_inactive_rows(engine: Engine) -> None:
    """The distance comes from the row's own terms, so it needs no `b`."""
    theta, limit = engine.load_sample("theta"), get_output_limit(engine)
    engine.load_matrix()
    engine.load_rows("dual", "dual")
    for name in ("lower", "upper", "reduced", "weight"):
        engine.load_columns(name, name, double=True)
    for row in engine.rows():
        row.slack_range = row.variable_range = row.distance = engine.double(0.0)
    for column in engine.columns():
        width = column.upper - column.lower
        column.width = width = where(column.is_unregularized | ~is_finite(width), 0.0, width)
        variable_width, z = where(column.is_slack, 0.0, width), theta * width * column.reduced
        p, q, _ = BINARY.compute_primal(where(is_nan(z), 0.0, z), 0.0, 1.0)
        column.scatter_reduce("slack_range", "sum", term_size, width - variable_width)
        column.scatter_reduce("variable_range", "sum", term_size, variable_width)
        column.scatter_reduce("distance", "sum", lambda entry, amount: maximum(entry, 0.0) * amount, variable_width * p)
        column.scatter_reduce(
            "distance", "sum", lambda entry, amount: maximum(-entry, 0.0) * amount, variable_width * q
        )
    for row in engine.rows():
        is_inactive = row.variable_range < SMALL_FRACTION * row.slack_range
        # For a row of zeros the true dual is infinite. This one is that of a row at the level of rounding.
        fraction = where(row.distance > 0.0, row.distance / row.slack_range, 2.0 * DOUBLE.epsilon)
        row.dual = where(is_inactive, log((1.0 - fraction) / fraction) / (theta * row.slack_range), row.dual)
        row.slack_variance = where(is_inactive, fraction * (1.0 - fraction), 0.0)
    for column in engine.columns(slacks_only=True):
        variance = column.gather_reduce("slack_variance", "sum", lambda _, value: value)
        is_found, width = (variance > 0.0) & ~column.is_unregularized, column.width
        column.reduced = where(is_found, minimum(column.dot("dual"), limit), column.reduced)
        column.weight = where(is_found, minimum(theta * width * (width * variance), limit), column.weight)
    engine.store_rows("dual", "dual")
    for name in ("reduced", "weight"):
        engine.store_columns(name, name)
