"""`decode` against enumeration."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
import torch
from scipy.optimize import linprog

import glinsat
from glinsat import Constraints, Status, decode, sets
from tests import references

BINARY_POINTS = torch.tensor(list(itertools.product([0.0, 1.0], repeat=6)))


@pytest.mark.parametrize("mask", [0.0, -1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize(
    "constraints",
    [
        sets.assignment(2, 3),
        sets.assignment(3, 2),
        sets.partial_matching(2, 3, 1),
        sets.knapsack([3, 5, 2, 4, 6, 1], 9.5),
    ],
    ids=str,
)
def test_decode_finds_the_best_integer_point(constraints, mask):
    scores = (1e-3 * torch.randn(2, 4, 6)).index_fill(2, torch.tensor(1), mask or 1e-4)
    points = BINARY_POINTS[constraints.violation(BINARY_POINTS) == 0]
    assert torch.equal(decode(scores, constraints), points[(scores.double() @ points.double().T).argmax(-1)])


def test_decode_without_integers(mixed):
    scores = torch.randn(6, dtype=torch.float64)
    x = decode(scores, Constraints(**mixed), integer=False)
    np.testing.assert_allclose(x, references.highs_vertex(mixed, scores).x, atol=1e-9)


def test_decode_reports_each_sample():
    scores = torch.tensor([[1.0, 2, -torch.inf], [1, 2, 3], [torch.nan, 0, 0]])
    constraints = sets.top_k(3, [2, 1.5, 1])
    x, status = decode(scores, constraints, return_status=True)
    assert x[0].tolist() == [1, 1, 0] and status.tolist() == [0, Status.INFEASIBLE, Status.INVALID_INPUT]
    with pytest.raises(glinsat.InfeasibleError, match=r"\[1\]"):
        decode(scores.nan_to_num(), constraints)


def test_decode_admits_to_running_out_of_time():
    weights = torch.randint(1000, (8, 70))
    market_split = Constraints(A_eq=weights, b_eq=weights.sum(1) // 2, lower=0, upper=1)
    assert decode(torch.randn(70), market_split, time_limit=0.05, return_status=True)[1] == Status.MAX_ITER


def exact_value(scores, x):
    return sum(Fraction(score) * Fraction(amount) for score, amount in zip(scores.tolist(), x.tolist()))


SPREADS = {
    "30 decades": lambda c: c * 10 ** (30 * torch.rand_like(c) - 15),
    "300 decades": lambda c: c.abs() * 10 ** (-300 * torch.rand_like(c)),
    "a common offset": lambda c: 1e15 + (3 * c).round(),
    "tied large scores": lambda c: torch.where(torch.rand_like(c) < 0.6, 1e20 * torch.randint_like(c, 1, 4), c / 1e6),
    "forced masks": lambda c: torch.where(torch.rand_like(c) < 0.7, torch.finfo(c.dtype).min, c / 1e20),
}


@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize(
    "constraints, integer",
    [
        (sets.assignment(2, 3), True),
        (sets.top_k(6, 3), False),
        (sets.knapsack([3, 5, 2, 4, 6, 1], 9) & sets.top_k(6, 3), True),
    ],
    ids=["assignment", "linear", "integer"],
)
def test_decode_is_exact_at_any_spread_of_scores(constraints, integer, spread):
    scores = SPREADS[spread](torch.randn(4, 6, dtype=torch.float64))
    points = BINARY_POINTS[constraints.violation(BINARY_POINTS) == 0]
    for sample, x in zip(scores, decode(scores, constraints, integer)):
        assert exact_value(sample, x) == max(exact_value(sample, point) for point in points)


def test_a_large_score_on_a_continuous_variable_hides_no_small_one():
    scores = torch.tensor([3e-9, 2e-9, 2e-9, 1e20], dtype=torch.float64)
    assert decode(scores, sets.knapsack([3, 2, 2, 1], 5.5), [1, 1, 1, 0]).tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize("integers", [0, 3])
def test_decode_in_any_units(mixed, integers):
    rng, scores, integer = np.random.default_rng(0), torch.randn(6, dtype=torch.float64), np.arange(6) < integers
    fields = {name: mixed[name] for name in ("A_le", "b_le", "A_eq", "b_eq")} | dict(lower=-3.0, upper=3.0)
    expected = linprog(-scores.numpy(), *list(fields.values())[:4], bounds=(-3, 3), integrality=integer).x
    for _ in range(5):
        units, rows = np.where(integer, 1, 10 ** rng.uniform(-20, 20, 6)), 10 ** rng.uniform(-20, 20, 2)
        scaled = {f"A_{kind}": rows[:, None] * fields[f"A_{kind}"] / units for kind in ("le", "eq")}
        scaled |= {f"b_{kind}": rows * fields[f"b_{kind}"] for kind in ("le", "eq")}
        x = decode(scores / torch.tensor(units), Constraints(**scaled, lower=-3 * units, upper=3 * units), integer)
        np.testing.assert_allclose(x.numpy() / units, expected, atol=1e-6)


@pytest.mark.parametrize("big", [1e6, 1e10, 1e15])
@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_a_big_m_lets_nothing_through_a_closed_gate(big, unit):
    gates, demand = np.c_[np.eye(3), -big * unit * np.eye(3)], [1, 1, 1, 0, 0, 0]
    rows = dict(A_le=gates, b_le=0, A_ge=demand, b_ge=0.5 * unit, lower=0, upper=[big * unit] * 3 + [1] * 3)
    costs = torch.tensor([1 / unit, 3 / unit, 2 / unit, 5, 3, 4], dtype=torch.float64)
    x = decode(-costs, Constraints(**rows), integer=[0, 0, 0, 1, 1, 1])
    np.testing.assert_allclose(x, [0, 0.5 * unit, 0, 0, 1, 0], rtol=1e-11)


@pytest.mark.parametrize("size", [1e6, 1e13])
def test_whole_numbers_meet_their_rows_exactly(size):
    weights, scores = size + torch.randint(9, (2, 6)).double(), torch.rand(6, 6, dtype=torch.float64)
    for sample in scores:
        constraints = sets.knapsack(weights, weights @ (sample > 0.5).double() - 1)
        points = BINARY_POINTS[constraints.violation(BINARY_POINTS) == 0].double()
        assert torch.equal(decode(sample, constraints), points[(points @ sample).argmax()])


def test_decimals_meet_their_rows_to_rounding():
    assert decode(torch.ones(2), sets.knapsack([0.1, 0.2], 0.3)).tolist() == [1, 1]
    assert decode(torch.ones(1), Constraints(lower=0, upper=0.3 / 0.1)).tolist() == [3]


def test_every_marginal_of_a_plan_is_met_however_small():
    for supply, demand in (30 * torch.randn(8, 2, 6, dtype=torch.float64)).softmax(-1):
        plan = decode(torch.randn(36, dtype=torch.float64), sets.transport(supply, demand), integer=False).view(6, 6)
        np.testing.assert_allclose(torch.cat([plan.sum(1), plan.sum(0)]), torch.cat([supply, demand]), rtol=1e-11)


def test_a_narrow_miss_is_infeasible_and_a_far_bound_is_not_infinite():
    scores, pair = torch.ones(2, dtype=torch.float64), dict(A_ge=[1, 1], b_ge=2 + 1e-10, lower=0)
    assert decode(scores, Constraints(**pair, upper=1), False, return_status=True)[1] == Status.INFEASIBLE
    assert decode(scores, Constraints(**pair, upper=1e30), False).tolist() == [1e30, 1e30]
    assert decode(scores, Constraints(**pair, upper=np.inf), return_status=True)[1] == Status.INVALID_INPUT


def test_marginals_in_float32_may_move_by_their_rounding():
    supply, demand = torch.randn(2, 8, 6).softmax(-1)
    plans = decode(torch.randn(8, 6, 6), sets.transport(supply, demand), integer=False)
    torch.testing.assert_close((plans.sum(2), plans.sum(1)), (supply, demand), rtol=1e-6, atol=0)


def test_auxiliary_variables_stay_continuous():
    halves = Constraints(A_eq=[1, 1, -2], b_eq=0, lower=0, upper=[1, 1, 0.75], auxiliary=1)
    assert decode(torch.tensor([1.0, 2.0]), halves).tolist() == [0, 1]


def test_soft_rows_are_charged():
    rows = dict(A_le=[3, 5, 2, 4, 6, 1], b_le=7.5, A_ge=[1, 0, 1, 0, 0, 0], b_ge=3, A_eq=np.ones(6), b_eq=2)
    scores, prices = 2 * torch.randn(12, 6).double(), 2 * torch.rand(3, 12, 1).double()
    prices[0, :4] = torch.inf
    points = BINARY_POINTS.double()
    used = [points @ torch.tensor(rows[f"A_{kind}"]).double() - rows[f"b_{kind}"] for kind in ("le", "ge", "eq")]
    misses = torch.stack([used[0].relu(), (-used[1]).relu(), used[2].abs()])[:, None]
    best = (scores @ points.T - (prices * misses).nan_to_num(0, torch.inf).sum(0)).argmax(-1)
    given = dict(zip(("soft_le", "soft_ge", "soft_eq"), prices))
    assert torch.equal(decode(scores, Constraints(**rows, lower=0, upper=1), **given), points[best])


def test_shaped_numpy_scores_give_shaped_numpy_points():
    scores, box = np.ones((4, 2, 3), np.float32), Constraints(lower=0, upper=1.5, shape=(2, 3))
    x, status = decode(scores, box, integer=np.eye(2, 3), return_status=True)
    assert x.dtype == np.float32 and isinstance(status, np.ndarray) and status.tolist() == [0] * 4
    assert x.tolist() == [(1.5 - np.eye(2, 3) / 2).tolist()] * 4
