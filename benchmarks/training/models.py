"""Constraint sets from applications, in their natural units. Each builder draws its own data from `rng`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
import torch

from benchmarks import families
from glinsat import Constraints, sets

MODELS = {}


class Model(NamedTuple):
    """`compute_data(logits, state)` gives the tensors that change with each call, and `to_fields` its keywords.

    The network supplies `logit_count` logits. In a closed loop, `advance(state, x)` gives the next state.
    """

    constraints: Constraints
    score_scale: float = 1.0
    logit_count: int = 0
    compute_data: Callable = lambda logits, state: {}
    initial_state: Any = ()
    advance: Callable = lambda state, x: state
    to_fields: Callable = lambda data: {"parameters": data} if data else {}
    metric: Any = None  # for "euclidean"
    has_redundant_data: bool = False  # `b_eq` is learned, and its rows are dependent


def register(builder):
    MODELS[builder.__name__.removeprefix("build_")] = builder
    return builder


def draw_returns(rng, day_count, asset_count):
    """Daily returns with one market factor."""
    market = rng.normal(0.0004, 0.01, (day_count, 1)) * rng.uniform(0.5, 1.5, asset_count)
    return market + rng.normal(0.0003, 0.015, (day_count, asset_count))


def constrain_box(variable, lower, upper):
    return [variable >= lower, variable <= upper]


def constrain_simplex(weights):
    return [cp.sum(weights) == 1, *constrain_box(weights, 0, 1)]


def compute_cvar(losses, tail_count):
    return cp.sum_largest(losses, tail_count) / tail_count


def take_output(state, x):
    return x


def learn_limit(least, most):
    """One scalar Parameter named `limit`, between these values."""
    return dict(
        logit_count=1, compute_data=lambda logits, _: {"limit": least + (most - least) * logits[:, 0].sigmoid()}
    )


def feed_back(initial_state, advance=take_output):
    """A Parameter named `state`, which the previous output decides."""
    return dict(compute_data=lambda _, state: {"state": state}, initial_state=initial_state, advance=advance)


def limit_risk(rng, day_count, asset_count, compute_risk):
    """A long-only portfolio whose learned risk limit is a little above the risk of equal weights."""
    returns, weights = draw_returns(rng, day_count, asset_count), cp.Variable(asset_count)
    risk = float(compute_risk(cp.Constant(returns.mean(1))).value)
    rows = [*constrain_simplex(weights), compute_risk(returns @ weights) <= cp.Parameter(name="limit")]
    return Model(Constraints.from_cvxpy(weights, rows), **learn_limit(risk + 0.02 * abs(risk), risk + 0.5 * abs(risk)))


# Finance.


@register
def build_cvar(rng):
    return limit_risk(rng, 30, 8, lambda gains: compute_cvar(-gains, 3))


@register
def build_rockafellar_uryasev(rng):
    threshold = cp.Variable()
    returns, weights = draw_returns(rng, 40, 10), cp.Variable(10)
    limit = 1.1 * np.sort(-returns.mean(1))[-4:].mean()
    risk = threshold + cp.sum(cp.pos(-returns @ weights - threshold)) / 4
    return Model(Constraints.from_cvxpy(weights, [*constrain_simplex(weights), risk <= limit]))


@register
def build_absolute_deviation(rng):
    return limit_risk(rng, 40, 10, lambda gains: cp.norm1(gains) / 40)


@register
def build_downside_risk(rng):
    return limit_risk(rng, 30, 10, lambda gains: cp.sum(cp.neg(gains)) / 30)


@register
def build_worst_day(rng):
    return limit_risk(rng, 50, 10, lambda gains: cp.max(-gains))


@register
def build_tracking_error(rng):
    returns, weights = draw_returns(rng, 30, 10), cp.Variable(10)
    rows = [*constrain_simplex(weights), cp.norm1(returns @ (weights - 0.1)) / 30 <= cp.Parameter(name="limit")]
    return Model(Constraints.from_cvxpy(weights, rows), **learn_limit(0.001, 0.004))


@register
def build_turnover(rng):
    weights, previous = cp.Variable(20), cp.Parameter(20, name="state")
    rows = Constraints.from_cvxpy(weights, [*constrain_simplex(weights), cp.norm1(weights - previous) <= 0.2])
    return Model(rows, **feed_back(np.full(20, 0.05)))


@register
def build_markowitz_with_costs(rng):
    weights, previous = cp.Variable(12), cp.Parameter(12, name="state")
    turnover = cp.norm1(weights - previous) <= 0.1
    rows = Constraints.from_cvxpy(weights, [*constrain_simplex(weights), turnover], soft={turnover: 0.002})
    return Model(rows, 0.001, metric=np.cov(draw_returns(rng, 250, 12).T), **feed_back(np.full(12, 1 / 12)))


@register
def build_long_short(rng):
    weights, previous = cp.Variable(16), cp.Parameter(16, name="state")
    rows = [cp.sum(weights) == 0, cp.norm1(weights) <= 2, cp.norm1(weights - previous) <= 0.5]
    rows += [cp.abs(rng.normal(1, 0.3, 16) @ weights) <= 0.05, *constrain_box(weights, -0.25, 0.25)]
    return Model(Constraints.from_cvxpy(weights, rows), 0.1, **feed_back(np.zeros(16)))


@register
def build_concentration(rng):
    weights = cp.Variable(20)
    sectors = np.kron(np.eye(4), np.ones(5)) @ weights
    rows = [*constrain_simplex(weights), weights <= 0.1, cp.sum_largest(weights, 5) <= 0.4, sectors <= 0.35]
    return Model(Constraints.from_cvxpy(weights, rows))


@register
def build_bond_ladder(rng):
    """Dollars in each bond, with a duration to match and coupons to cover."""
    dollars, years = cp.Variable(15), np.linspace(1, 29, 15)
    rows = [cp.sum(dollars) == 1e7, years @ dollars == 1e7 * cp.Parameter(name="limit")]
    rows += [rng.uniform(0.03, 0.06, 15) @ dollars >= 3e5, *constrain_box(dollars, 0, 2e6)]
    return Model(Constraints.from_cvxpy(dollars, rows), 0.01, **learn_limit(8, 20))


@register
def build_trade_schedule(rng):
    """Shares to sell in each half hour, at most a tenth of the volume."""
    shares, volume = cp.Variable(13), rng.uniform(2e5, 1e6, 13)
    rows = [cp.sum(shares) == cp.Parameter(name="limit"), *constrain_box(shares, 0, volume / 10)]
    return Model(Constraints.from_cvxpy(shares, [*rows, cp.abs(cp.diff(shares)) <= 2e4]), 0.05, **learn_limit(1e4, 2e5))


# Control.


@register
def build_double_integrator(rng):
    """Accelerations over 1 s, with hard limits on their rate and the speed, and a soft one on the position."""
    inputs, state = cp.Variable(10), cp.Parameter(2, name="state")
    speed = state[1] + 0.1 * cp.cumsum(inputs)
    track = cp.abs(state[0] + 0.1 * cp.cumsum(speed)) <= 2
    rows = [*constrain_box(inputs, -3, 3), cp.abs(cp.diff(inputs)) <= 1, *constrain_box(speed, -1.5, 1.5), track]

    def advance(state, x):
        speed = state[:, 1] + 0.1 * x[:, 0]
        return torch.stack([state[:, 0] + 0.1 * speed, speed], 1)

    return Model(Constraints.from_cvxpy(inputs, rows, soft={track: 100.0}), **feed_back([0.0, 0.0], advance))


@register
def build_barrier_function(rng):
    """A safety filter whose half-planes are learned, and differ for each sample."""

    def compute_data(logits, _):
        return dict(A_le=logits[:, :18].unflatten(1, (6, 3)).tanh(), b_le=0.01 + logits[:, 18:].sigmoid())

    rows = Constraints(A_le=np.ones((6, 3)), b_le=1.0, lower=-2.0, upper=2.0)
    return Model(rows, logit_count=24, compute_data=compute_data, to_fields=dict)


@register
def build_robot_joints(rng):
    """Joint speeds in rad/s, with limits on the tool's speed and on each acceleration."""
    speeds, previous = cp.Variable(7), cp.Parameter(7, name="state")
    rows = [cp.norm_inf(rng.normal(0, 0.4, (3, 7)) @ speeds) <= 0.25, cp.abs(speeds - previous) <= 0.15]
    return Model(Constraints.from_cvxpy(speeds, [*rows, *constrain_box(speeds, -2.1, 2.1)]), **feed_back(np.zeros(7)))


@register
def build_thrust_allocation(rng):
    """Newtons from each of eight thrusters, which must give a learned force and moment."""
    geometry = torch.tensor(rng.normal(0, 1, (3, 8)) * [[1], [1], [20]])

    def compute_data(logits, _):
        return dict(b_eq=2e4 * logits.tanh() @ geometry.to(logits.dtype).T)

    return Model(Constraints(A_eq=geometry, b_eq=0.0, lower=-5e4, upper=5e4), 1e-3, 8, compute_data, to_fields=dict)


@register
def build_thermostat(rng):
    """Watts of heating for each hour, with a soft comfort band in kelvin."""
    watts, start, hours = cp.Variable(12), cp.Parameter(1, name="state"), np.arange(12)
    response = np.tril(0.9 ** np.subtract.outer(hours, hours)) * 5e-4
    comfort = cp.abs(278 + (start[0] - 278) * 0.9 ** (hours + 1) + response @ watts - 294) <= 2
    rows = Constraints.from_cvxpy(watts, [*constrain_box(watts, 0, 6000), comfort], soft={comfort: 10.0})
    return Model(rows, 3e-4, **feed_back([293.0], lambda state, x: 278 + 0.9 * (state - 278) + 5e-4 * x[:, :1]))


@register
def build_battery(rng):
    """Kilowatts of charging and discharging for each hour."""
    power, charge = cp.Variable((2, 12)), cp.Parameter(1, name="state")
    stored = charge[0] + cp.cumsum(0.95 * power[0] - power[1] / 0.95)
    rows = Constraints.from_cvxpy(power, [*constrain_box(power, 0, 5), *constrain_box(stored, 0, 13.5)])
    return Model(rows, 0.2, **feed_back([6.0], lambda state, x: state + 0.95 * x[:, :1] - x[:, 12:13] / 0.95))


@register
def build_economic_dispatch(rng):
    """Megawatts from each generator, with line limits through shift factors, and load that can be shed."""
    power, capacity, factors = cp.Variable(10), rng.uniform(50, 600, 10), rng.normal(0, 0.2, (15, 10))
    balance = cp.sum(power) == cp.Parameter(name="limit")
    rows = [*constrain_box(power, 0.2 * capacity, capacity), balance]
    rows += [cp.abs(factors @ power) <= 0.4 * np.abs(factors @ capacity) + 40]
    demand = learn_limit(0.3 * capacity.sum(), 0.9 * capacity.sum())
    return Model(Constraints.from_cvxpy(power, rows, soft={balance: 1000.0}), 30.0, **demand)


@register
def build_power_flow(rng):
    """The same with voltage angles, which are free, dependent auxiliary variables."""
    power, angles, lines = cp.Variable(12), cp.Variable(12), draw_incidence(rng, 12, 20)
    flows = cp.multiply(rng.uniform(300, 3000, 20), lines.T @ angles)
    rows = [lines @ flows == power - cp.Parameter(name="limit") * rng.uniform(20, 100, 12), cp.abs(flows) <= 60]
    return Model(Constraints.from_cvxpy(power, [*rows, *constrain_box(power, 0, 200)]), 30.0, **learn_limit(0.5, 1.5))


# Routing.


def draw_arcs(rng, node_count, arc_count):
    """A directed ring with chords."""
    tail = np.r_[np.arange(node_count), rng.integers(node_count, size=arc_count - node_count)]
    return tail, (tail + np.r_[[1] * node_count, rng.integers(2, node_count, arc_count - node_count)]) % node_count


def draw_incidence(rng, node_count, arc_count):
    tail, head = draw_arcs(rng, node_count, arc_count)
    return np.eye(node_count)[:, tail] - np.eye(node_count)[:, head]


@register
def build_shortest_path(rng):
    grid = np.arange(25).reshape(5, 5)
    tail, head = np.r_[grid[:, :-1].ravel(), grid[:-1].ravel()], np.r_[grid[:, 1:].ravel(), grid[1:].ravel()]
    return Model(sets.flow(tail, head, np.eye(25)[0] - np.eye(25)[24], 1.0))


@register
def build_learned_capacities(rng):
    rows = sets.flow(*draw_arcs(rng, 12, 36), 10 * (np.eye(12)[0] - np.eye(12)[6]), 20.0)
    least = torch.tensor([11.0] * 12 + [0.0] * 24)  # the ring alone can carry the flow
    return Model(rows, 1.0, 36, lambda logits, _: dict(upper=least + 10 * logits.sigmoid()), to_fields=dict)


@register
def build_learned_supplies(rng):
    def compute_data(logits, _):
        return dict(b_eq=torch.cat([logits[:, :5].softmax(-1), -logits[:, 5:].softmax(-1)], 1))

    rows = sets.flow(*draw_arcs(rng, 12, 36), np.zeros(12), 2.0)
    return Model(rows, 1.0, 12, compute_data, to_fields=dict, has_redundant_data=True)


@register
def build_sharp_supplies(rng):
    """Sources, hubs and sinks in layers, with sharp supplies and demands."""

    def compute_data(logits, _):
        supply, demand = (4 * logits).split(4, 1)
        return dict(b_eq=torch.cat([supply.softmax(-1), 0 * logits[:, :3], -demand.softmax(-1)], 1))

    arcs = [(tail, head) for hub in range(4, 7) for end in range(4) for tail, head in ((end, hub), (hub, 7 + end))]
    rows = sets.flow(*zip(*arcs), np.zeros(11), 1.0)
    return Model(rows, 1.0, 8, compute_data, to_fields=dict, has_redundant_data=True)


@register
def build_traffic_engineering(rng):
    """Each demand's split over three paths, with links in Mbit/s."""
    splits, demands = cp.Variable((8, 3)), rng.uniform(100, 2000, 8)
    loads = (rng.random((10, 24)) < 0.3) * np.repeat(demands, 3)
    rows = [cp.sum(splits, 1) == 1, *constrain_box(splits, 0, 1)]
    rows += [loads @ cp.vec(splits, "C") <= cp.Parameter(name="limit") * loads.sum(1) / 3]
    return Model(Constraints.from_cvxpy(splits, rows), **learn_limit(1.05, 2))


@register
def build_tour(rng):
    return Model(Constraints(**families.tour(7)))


@register
def build_expert_routing(rng):
    return Model(sets.routing(12, 4, 2, 7))


# Transport and matching.


def learn_marginals(gain):
    def compute_data(logits, _):
        return dict(supply=(gain * logits[:, :6]).softmax(-1), demand=(gain * logits[:, 6:]).softmax(-1))

    def to_fields(data):
        caps = torch.minimum(data["supply"][:, :, None], data["demand"][:, None])
        return dict(b_eq=torch.cat([data["supply"], data["demand"]], 1), upper=caps)

    rows = sets.transport(np.full(6, 1 / 6), np.full(8, 1 / 8))
    return Model(rows, 1.0, 14, compute_data, to_fields=to_fields, has_redundant_data=True)


@register
def build_learned_marginals(rng):
    return learn_marginals(1.0)


@register
def build_sharp_marginals(rng):
    return learn_marginals(4.0)


@register
def build_assignment(rng):
    return Model(sets.assignment(7))


@register
def build_partial_matching(rng):
    rows = sets.partial_matching(6, 8, 4)
    return Model(rows, 1.0, 1, lambda logits, _: dict(b_eq=1 + 4.5 * logits.sigmoid()), to_fields=dict)


@register
def build_fair_ranking(rng):
    return Model(Constraints(**families.ranking(6, 2)))


@register
def build_warehouse_shipping(rng):
    """Tonnes from each warehouse to each shop."""
    tonnes, orders = cp.Variable((4, 8)), cp.Parameter(8, name="orders")
    rows = [cp.sum(tonnes, 1) <= rng.uniform(900, 1500, 4), cp.sum(tonnes, 0) >= orders, *constrain_box(tonnes, 0, 300)]
    return Model(Constraints.from_cvxpy(tonnes, rows), 20.0, 8, lambda logits, _: dict(orders=400 * logits.sigmoid()))


# Scheduling and selection.


@register
def build_unit_commitment(rng):
    """Two generators with minimum up and down times, and a learned reserve in megawatts."""
    case = families.commitment(2, 8, int(rng.integers(2**31)))
    reserve = np.c_[np.kron(rng.uniform(100, 400, 2), np.eye(8)), np.zeros((8, 32))]
    rows = Constraints(**case, A_ge=reserve, b_ge=0.0)
    return Model(rows, 1.0, 8, lambda logits, _: dict(b_ge=100 * logits.sigmoid()), to_fields=dict)


@register
def build_shift_cover(rng):
    """Nurses who start an eight-hour shift in each two-hour period."""
    starts, needed = cp.Variable(12), cp.Parameter(12, name="needed")
    cover = sum(np.roll(np.eye(12), shift, 0) for shift in range(4))
    rows = Constraints.from_cvxpy(
        starts, [cover @ starts >= needed, cp.sum(starts) <= 70, *constrain_box(starts, 0, 15)]
    )
    return Model(rows, 1.0, 12, lambda logits, _: dict(needed=5 + 15 * logits.sigmoid()))


@register
def build_vehicle_charging(rng):
    """Kilowatts for each car and hour, under a limit on the site's peak."""
    power, energy = cp.Variable((4, 8)), cp.Parameter(4, name="energy")
    rows = [cp.sum(power, 1) == energy, cp.max(cp.sum(power, 0)) <= 22, *constrain_box(power, 0, 11)]
    return Model(Constraints.from_cvxpy(power, rows), 0.2, 4, lambda logits, _: dict(energy=40 * logits.sigmoid()))


@register
def build_inventory(rng):
    orders, stock, demand = cp.Variable(10), cp.Parameter(1, name="state"), rng.uniform(50, 150, 10)
    levels = stock[0] + cp.cumsum(orders - demand)
    rows = Constraints.from_cvxpy(orders, [*constrain_box(levels, 0, 400), *constrain_box(orders, 0, 200)])
    return Model(rows, 5.0, **feed_back([100.0], lambda state, x: state + x[:, :1] - demand[0]))


@register
def build_arrival_times(rng):
    """Seconds since midnight at which trains arrive, two minutes apart at least."""
    planned = 6e4 + 180.0 * np.arange(15)
    return Model(Constraints(A_ge=np.diff(np.eye(15), axis=0), b_ge=120.0, lower=planned - 300, upper=planned + 600))


@register
def build_knapsack(rng):
    def compute_data(logits, _):
        return dict(A_le=1 + 30 * logits.unflatten(1, (2, 15)).sigmoid())

    return Model(sets.knapsack(np.ones((2, 15)), [60.0, 80.0]), 1.0, 30, compute_data, to_fields=dict)


@register
def build_top_k(rng):
    return Model(sets.top_k(30, 5), 1.0, 1, lambda logits, _: dict(b_eq=1 + 9 * logits.sigmoid()), to_fields=dict)


@register
def build_sparse_monotone(rng):
    return Model(sets.l1_ball(12, 3) & sets.monotone(12, -1, 1))


@register
def build_total_variation(rng):
    signal = cp.Variable(20)
    rows = [cp.tv(signal) <= cp.Parameter(name="limit"), *constrain_box(signal, 0, 255)]
    return Model(Constraints.from_cvxpy(signal, rows), 1.0, **learn_limit(50, 500))
