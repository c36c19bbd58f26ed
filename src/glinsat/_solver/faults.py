"""What makes input unusable, and what a failed sample returns."""

from glinsat._solver.primitives import INFINITY, Value, clip, where
from glinsat._solver.regularizers import EUCLIDEAN, Regularizer


def is_nan(value: Value) -> Value:
    return ~(value == value)


def is_finite(value: Value) -> Value:
    return abs(value) < INFINITY


def is_positive(value: Value) -> Value:
    """And finite."""
    return (value > 0.0) & (value < INFINITY)


def find_variable_faults(
    regularizer: Regularizer, is_unregularized: Value, score: Value, lower: Value, upper: Value
) -> dict[str, Value]:
    """For each cause, whether a scored variable has it."""
    is_unbounded = ((score == INFINITY) & (upper == INFINITY)) | ((score == -INFINITY) & (lower == -INFINITY))
    is_fixed_at_infinity = (abs(score) == INFINITY) & (lower == upper) & (abs(lower) == INFINITY)
    column_scale = where(
        is_unregularized, EUCLIDEAN.compute_scaling(lower, upper)[1], regularizer.compute_scaling(lower, upper)[1]
    )
    return {
        "scores is infinite towards an infinite bound": is_unbounded | is_fixed_at_infinity,
        "lower exceeds upper": lower > upper,
        f"lower or upper is NaN, or an infinity that regularizer={regularizer.name!r} does not allow": is_nan(
            column_scale
        ),
        "scores holds NaN": is_nan(score) & (upper > lower),
    }


def fix_bounds(score: Value, lower: Value, upper: Value) -> tuple[Value, Value]:
    """Bounds that fix a variable with an infinite score where that score sends it."""
    return where(score == INFINITY, upper, lower), where(score == -INFINITY, lower, upper)


def get_fallback_value(x: Value, lower: Value, upper: Value, is_invalid: Value, limit: Value) -> Value:
    """A finite value in the box for a failed sample's variable. `limit` is the largest of the output's dtype."""
    lower, upper = (
        clip(where(is_nan(bound), end, bound), -limit, limit) for bound, end in ((lower, -limit), (upper, limit))
    )
    return clip(where(is_finite(x) & ~is_invalid, x, 0.0), lower, upper)
