"""`decode` where the relaxation is integral: it needs no HiGHS, agrees with it, and runs under transforms."""

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from torch.testing import assert_close

from benchmarks.sampling import build_flow, build_masked_assignment
from glinsat import Constraints, InfeasibleError, Status, decode, sets
from tests import references

SETS = {
    "top-k": sets.top_k(30, 7),
    "assignment": sets.assignment(7),
    "rectangle": sets.assignment(4, 7),
    "masked": build_masked_assignment(6),
    "large": build_masked_assignment(25),
    "wide": sets.assignment(20, 31),
    "tall": sets.assignment(31, 20),
    "matching": sets.partial_matching(6, 7, 4),
    "routing": sets.routing(12, 4, 2, 7),
    "flow": build_flow(10, 30),
    "intervals": Constraints(A_le=np.tri(8, 12, 4) - np.tri(8, 12, -1), b_le=3, lower=-1, upper=np.inf),
}
SCORES = {
    "float32": lambda c: c,
    "float64": lambda c: c.double() / 3,
    "ties": lambda c: c.round(),
    "all equal": lambda c: 0 * c + 1,
    "masks": lambda c: c.masked_fill(torch.arange(c.shape[-1]) == 1, -1e9),
}


@pytest.fixture
def without_highs(monkeypatch):
    monkeypatch.delattr("glinsat._decode.batch.solve_integer")


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize("name", SETS)
def test_the_fast_methods_alone_match_highs(without_highs, name, kind):
    constraints = SETS[name]
    scores = SCORES[kind](torch.randn(20, constraints.n))
    x = decode(scores, constraints)
    assert torch.equal(x, x.round()) and constraints.violation(x).max() == 0
    fields = "A_le", "b_le", "A_eq", "b_eq", "lower", "upper"
    case = {key: value.to_dense().numpy() for key in fields if (value := getattr(constraints, key)) is not None}
    *rows, lower, upper = references.blocks(case)
    for own, point in zip(scores[:3].double().numpy(), x.double().numpy()):
        assert own @ point == pytest.approx(-linprog(-own, *rows, bounds=np.c_[lower, upper]).fun, abs=1e-6)


def test_fractional_capacities_absent_rows_and_infinite_scores_need_no_highs(without_highs):
    scores = torch.tensor([[3.0, 0], [2, 0], [1, 0]]).repeat(3, 1, 1)
    scores[2, 0, 0] = -torch.inf
    x = decode(scores, sets.routing(3, 2, 1, 2), b_le=torch.tensor([[2.5, 2.5], [torch.inf, 1], [1, 2]]))
    assert x[..., 0].tolist() == [[1, 1, 0], [1, 1, 1], [0, 1, 0]]


def test_a_large_assignment_reports_each_sample():
    scores = torch.randn(4, 25, 25, dtype=torch.float64)
    scores[0, 3, 4], scores[1, 0], scores[2, 0, 0], scores[3, 0] = torch.inf, -torch.inf, torch.nan, -1e300
    x, status = decode(scores, sets.assignment(25), return_status=True)
    assert status.tolist() == [0, Status.INFEASIBLE, Status.INVALID_INPUT, 0] and x[0, 3, 4] == 1
    assert torch.equal(x[3, 1:], decode(scores[3, 1:], sets.assignment(24, 25)))


def test_an_odd_cycle_is_left_to_highs():
    triangle = Constraints(A_le=1 - np.eye(3), b_le=1, lower=0, upper=1)
    assert decode(torch.tensor([1.0, 1.2, 1.1]), triangle).tolist() == [0, 1, 0]
    assert decode(torch.tensor([1.0, 1.2, 1.1]), triangle, integer=False).tolist() == [0.5] * 3


def test_a_difference_below_the_rounding_of_the_duals_decides():
    scores = torch.tensor([[1e17, 1e17], [1.0, 2.0]], dtype=torch.float64)
    for own in (scores, scores.T, scores.flip(0), scores.T.flip(1)):
        assert decode(own, sets.assignment(2))[own == 2.0] == 1


def test_vmap_maps_over_scores_and_fields():
    scores, k = torch.randn(4, 6), torch.tensor([[1.0], [2.0], [7.0], [3.0]])

    def choose(scores, k):
        return decode(scores, sets.top_k(6, 1), b_eq=k, return_status=True)

    assert_close(torch.func.vmap(choose)(scores, k), choose(scores, k))
    assert_close(torch.func.vmap(choose, (None, 0))(scores[0], k), choose(scores[0].expand(4, 6), k))
    assert choose(scores, k)[1].tolist() == [0, 0, Status.INFEASIBLE, 0]


def test_grad_and_the_compiler_see_a_constant():
    constraints, scores = SETS["routing"], torch.randn(5, 12, 4, requires_grad=True)

    def compute_value(scores):
        return (scores * decode(scores, constraints, [True] * 48)).sum()

    compiled = torch.compile(compute_value, backend="aot_eager", fullgraph=True)
    for gradient in (torch.func.grad(compute_value)(scores), torch.autograd.grad(compiled(scores), scores)[0]):
        assert torch.equal(gradient, decode(scores, constraints))
    impossible = sets.top_k(2, 3)
    with pytest.raises(InfeasibleError):
        torch.compile(lambda scores: decode(scores, impossible), backend="aot_eager", fullgraph=True)(torch.zeros(2))
