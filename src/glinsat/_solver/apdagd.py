"""The paper's solver: adaptive primal-dual accelerated gradient descent (APDAGD) on the dual

    F(y) = (1 / theta) sum softplus(theta u (c + A'y)) - b.y,        grad F = A x(y) - b.

It needs only products with `A` and `A'`. On the torch engine, autograd can unroll it.
"""

from glinsat._solver import accelerated, constants
from glinsat._solver.declarations import declare_state
from glinsat._solver.primitives import Value, clip, exp, maximum, sqrt, where
from glinsat._solver.protocol import Engine
from glinsat._solver.state import Apdagd
from glinsat._solver.system import summed
from glinsat._status import Status


@declare_state(Apdagd)
def apdagd(engine: Engine) -> None:
    state, tol = engine.state, engine.setting("tol")
    _start(engine)
    for _ in engine.while_any("is_running"):
        alpha, tau = accelerated.step_sizes(state.smoothness, state.beta)
        squared_gradient = _take_gradient(engine, tau)
        drop = _change_in_objective(engine, tau * alpha)
        allowance = constants.LINE_SEARCH_ROUNDINGS * engine.traits.precision.epsilon
        is_accepted = state.is_running & (drop + squared_gradient / (2.0 * state.smoothness) <= allowance)
        residual = _advance(engine, is_accepted, alpha, tau)
        state.smoothness = accelerated.next_smoothness(
            state.smoothness, is_accepted, state.was_accepted, state.is_running
        )
        state.was_accepted = is_accepted
        state.iteration_count = where(state.is_running, state.iteration_count + 1.0, state.iteration_count)

        is_near = state.is_running & (residual <= tol)
        for _ in engine.if_any(is_near):  # the running residual drifts, so the true one decides
            state.status = where(
                is_near & (_recompute_residual(engine, is_near) <= tol), float(Status.SOLVED), state.status
            )
        is_due = state.is_running & (state.iteration_count >= state.next_search)
        for _ in engine.if_any(is_due):
            _look_for_certificate(engine, is_due)
        state.is_running = (state.status == float(Status.MAX_ITER)) & (state.iteration_count < state.iteration_limit)
    engine.store_columns("position", "mean")
    engine.store_rows("dual", "eta")
    engine.report(state.status, state.iteration_count, _recompute_residual(engine, False))


def _start(engine: Engine) -> None:
    state = engine.state
    for _ in engine.constants():
        engine.load_matrix()
        engine.load_rows("rhs", "exact_b")
        for row in engine.rows():
            row.b, row.one = engine.working(row.exact_b), engine.double(1.0)
        engine.scale_matrix("one", None)
    engine.load_columns("z", "first_z")
    state.theta, state.iteration_limit = (
        engine.working(engine.load_sample(array_name)) for array_name in ("theta", "budget")
    )
    state.smoothness = engine.working(engine.load_sample("smoothness"))
    state.next_search = constants.CERTIFICATE_INTERVAL
    state.beta = 0.0
    state.iteration_count = 0.0
    state.status = float(Status.MAX_ITER)
    state.was_accepted = False
    state.is_running = True
    for row in engine.rows():
        row.eta = row.zeta = row.residual = engine.working(0.0)
    for column in engine.columns():
        column.mean = _sigmoid(column.first_z)
    _recompute_residual(engine, True)


def _sigmoid(z: Value) -> Value:
    return 1.0 / (1.0 + exp(-clip(z, -constants.SATURATED, constants.SATURATED)))


def _take_gradient(engine: Engine, tau: Value) -> Value:
    """At the point between `eta` and `zeta`. Returns its squared length."""
    for row in engine.rows():
        row.middle, row.sum = row.eta + tau * (row.zeta - row.eta), summed(engine, -row.b)
    for column in engine.columns():
        column.z = column.first_z + engine.state.theta * column.dot("middle")
        column.position = _sigmoid(column.z)
        column.add_to("sum", column.position)
    squares = engine.reduction("sum")
    for row in engine.rows():
        row.gradient = engine.working(row.sum)
        squares.add(row.gradient * row.gradient)
    return squares.value


def _change_in_objective(engine: Engine, length: Value) -> Value:
    theta, entropies, linear = engine.state.theta, engine.reduction("sum"), engine.reduction("sum")
    for column in engine.columns():
        entropies.add(accelerated.softplus_change(column.z, -theta * length * column.dot("gradient")))
    for row in engine.rows():
        linear.add(row.b * row.gradient)
    return entropies.value / theta + length * linear.value


def _advance(engine: Engine, is_accepted: Value, alpha: Value, tau: Value) -> Value:
    """Returns the length of the averaged point's running residual."""
    alpha, tau, squares = where(is_accepted, alpha, 0.0), where(is_accepted, tau, 0.0), engine.reduction("sum")
    for column in engine.columns():
        column.mean = column.mean + tau * (column.position - column.mean)
    for row in engine.rows():
        row.eta = where(is_accepted, row.middle - tau * alpha * row.gradient, row.eta)
        row.zeta = row.zeta - alpha * row.gradient
        row.residual = row.residual + tau * (row.gradient - row.residual)
        squares.add(row.residual * row.residual)
    engine.state.beta = engine.state.beta + alpha
    return sqrt(squares.value)


def _recompute_residual(engine: Engine, chosen: Value) -> Value:
    """Returns the length of `A mean - b`, which replaces the running residual where that is chosen."""
    squares = engine.reduction("sum")
    for row in engine.rows():
        row.sum = summed(engine, -row.b)
    for column in engine.columns():
        column.add_to("sum", column.mean)
    for row in engine.rows():
        residual = engine.working(row.sum)
        row.residual = where(chosen, residual, row.residual)
        squares.add(residual * residual)
    return sqrt(squares.value)


def _look_for_certificate(engine: Engine, is_due: Value) -> None:
    """A ray that shows `|A x - b| > tol` on the whole box becomes the duals."""
    state, rounding = engine.state, constants.LONG_ROW * engine.traits.precision.epsilon
    state.next_search = where(is_due, state.next_search + constants.CERTIFICATE_INTERVAL, state.next_search)
    for vector, sign in (("eta", 1.0), ("gradient", -1.0)):
        gain, squares, support = (engine.reduction("sum") for _ in range(3))
        for row in engine.rows():
            row.ray = sign * getattr(row, vector)
            gain.add(row.b * row.ray - rounding * abs(row.b * row.ray))
            squares.add(row.ray * row.ray)
        for column in engine.columns():
            support.add(maximum(column.dot("ray"), 0.0))
        is_proved = gain.value - support.value > engine.setting("tol") * sqrt(squares.value)
        is_proved = is_proved & is_due & (state.status == float(Status.MAX_ITER))
        state.status = where(is_proved, float(Status.INFEASIBLE), state.status)
        for row in engine.rows():
            row.eta = where(is_proved, row.ray, row.eta)
