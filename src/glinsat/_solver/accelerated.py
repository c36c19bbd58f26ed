"""Formulas for APDAGD. `smoothness` is the paper's `M`: its running guess at the gradient's Lipschitz constant."""

from glinsat._solver.constants import SATURATED
from glinsat._solver.primitives import Value, exp, log1p, maximum, minimum, sqrt, where


def step_sizes(smoothness: Value, beta: Value) -> tuple[Value, Value]:
    """The paper's `alpha` and `tau`."""
    alpha = (1.0 + sqrt(1.0 + 4.0 * smoothness * beta)) / (2.0 * smoothness)
    return alpha, alpha / (beta + alpha)


def softplus_change(z: Value, change: Value) -> Value:
    """Taken term by term, since the two sums are large and close."""
    return (maximum(z + change, 0.0) - maximum(z, 0.0)) + (_softplus_tail(z + change) - _softplus_tail(z))


def _softplus_tail(z: Value) -> Value:
    return log1p(exp(-minimum(abs(z), SATURATED)))


def next_smoothness(smoothness: Value, accepted: Value, accepted_before: Value, is_running: Value) -> Value:
    return where(
        accepted & accepted_before, 0.5 * smoothness, where(is_running & ~accepted, 2.0 * smoothness, smoothness)
    )
