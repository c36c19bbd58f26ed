"""`find_conflict`, and the conflicts that errors name. Clarabel, through CVXPY, judges feasibility."""

import pickle

import cvxpy as cp
import numpy as np
import pytest
import torch

import glinsat
from glinsat import Constraints, InfeasibleError, find_conflict, sets


def is_feasible(constraints):
    problem = cp.Problem(cp.Minimize(0), constraints)
    problem.solve(cp.CLARABEL)
    return problem.status == cp.OPTIMAL


def assert_irreducible(conflict, background=()):
    assert conflict and not is_feasible([*conflict, *background])
    for index in range(len(conflict)):
        assert is_feasible([*conflict[:index], *conflict[index + 1 :], *background])


def draw_fields(seed):
    random = np.random.default_rng(seed)
    fields = dict(lower=np.where(random.random(6) < 0.3, -np.inf, -1.0), upper=random.uniform(0.5, 2, 6))
    for kind, count, offset in (("le", 12, -0.3), ("ge", 6, 0.3), ("eq", 2, 0.0)):
        fields[f"A_{kind}"] = random.normal(size=(count, 6)) * (random.random((count, 6)) < 0.5)
        fields[f"b_{kind}"] = (offset + 0.5 * random.normal(size=count)) * fields[f"A_{kind}"].any(1)
    return fields


@pytest.mark.parametrize("seed", range(8))
def test_a_conflict_is_irreducible_in_any_units(seed):
    fields, x = draw_fields(seed), cp.Variable(6)
    conflict = find_conflict(Constraints(**fields))
    relations = dict(A_le=cp.Expression.__le__, A_ge=cp.Expression.__ge__, A_eq=cp.Expression.__eq__)
    rows = [relations[name](fields[name][row] @ x, fields[f"b{name[1:]}"][row]) for name, row in conflict]
    is_bounded = np.isfinite(fields["lower"])
    assert_irreducible(rows, [x[is_bounded] >= -1, x <= fields["upper"]])
    for unit in (1e-12, 1e12):
        scaled = {name: value / unit if name.startswith("A") else value for name, value in fields.items()}
        scaled |= {name: unit * fields[name] for name in ("lower", "upper")}
        assert find_conflict(Constraints(**scaled)) == conflict


def build_cycle():
    """Twenty rows `x[i] - x[j] <= b`. Only the cycle through the first five variables has a negative length."""
    tails, heads = np.r_[0:5, 4:19], np.r_[1:5, 0, 5:20]
    return Constraints(A_le=np.eye(20)[tails] - np.eye(20)[heads], b_le=np.r_[-0.1, [0] * 19], lower=0, upper=1)


def test_the_error_names_only_the_conflict():
    assert find_conflict(build_cycle()) == [("A_le", row) for row in range(5)]
    layer = glinsat.GLinSAT(build_cycle())
    for _ in range(2):  # the second call is memoised
        with pytest.raises(InfeasibleError, match=f"meets {', '.join(f'A_le row {row}' for row in range(5))}\\. "):
            layer(torch.zeros(20))


def test_a_large_conflict_is_left_to_find_conflict():
    rows = sets.transport(np.ones(20), np.full(20, 1.01))
    with pytest.raises(InfeasibleError, match="most of all A_eq row"):
        glinsat.project(torch.zeros(20, 20), rows)
    assert find_conflict(rows) == [("A_eq", row) for row in range(40)]


def test_masks_and_fields():
    scores = torch.zeros(3, 3)
    scores[:2, 1:] = -torch.inf  # two rows can use only the first column
    assert find_conflict(sets.assignment(3)) == []
    assert find_conflict(sets.assignment(3), scores) in (
        [("A_eq", 0), ("A_eq", 1), ("A_eq", 3)],
        [("A_eq", 2), ("A_eq", 4), ("A_eq", 5)],
    )
    assert find_conflict(sets.top_k(4, [2, 5]), b_eq=torch.tensor([[5.0]], requires_grad=True)) == [("A_eq", 0)]
    assert find_conflict(sets.top_k(4, 5), soft_eq=1.0) == []
    assert find_conflict(Constraints(lower=0, upper=1), A_le=np.eye(3), b_le=[np.inf, -np.inf, 1]) == [("A_le", 1)]
    assert find_conflict(sets.l1_ball(2, 1) & sets.top_k(2, 1.5)) == [
        ("A_le", 0),
        ("A_ge", 0),
        ("A_ge", 1),
        ("A_eq", 0),
    ]


def test_rounding_is_no_conflict():
    marginals = torch.tensor([0.1, 0.2, 0.7])
    assert find_conflict(sets.transport(marginals, [0.5, 0.5])) == []
    assert len(find_conflict(sets.transport(marginals.double(), [0.5, 0.5]))) == 5
    assert find_conflict(Constraints(A_le=[1, 1], b_le=-1e-17, lower=0, upper=1)) == []
    assert find_conflict(Constraints(A_le=[1, 1], b_le=-1e-3, lower=0, upper=1e9)) == [("A_le", 0)]


@pytest.mark.parametrize(
    "rows, keywords, message",
    [
        (sets.top_k(4, [2, 5]), {}, "b_eq has shape .* several samples"),
        (sets.top_k(4, 5), dict(scores=torch.zeros(2, 4)), "scores has shape .* one sample"),
        (sets.top_k(4, 5), dict(b_eq=np.nan), "NaN"),
        (sets.top_k(4, 5), dict(lower=2), "lower exceeds upper"),
    ],
)
def test_bad_input_is_refused(rows, keywords, message):
    with pytest.raises(ValueError, match=message):
        find_conflict(rows, **keywords)


def test_a_set_from_cvxpy_gives_the_users_constraints():
    w, cap, turnover = cp.Variable(4, nonneg=True, name="w"), cp.Parameter(name="cap"), cp.Parameter(name="turnover")
    budget, capped, close = cp.sum(w) == 1, w <= cap, cp.norm1(w - np.array([0.7, 0.1, 0.1, 0.1])) <= turnover
    rows = Constraints.from_cvxpy(w, [w[1] + w[2] <= 0.9, budget, w <= 1, capped, close])
    assert find_conflict(rows, parameters=dict(cap=0.5, turnover=1)) == []
    for values, expected in [((0.2, 5), [budget, capped]), ((0.5, 0.1), [capped, close]), ((-1, 5), [capped])]:
        cap.value, turnover.value = values
        assert find_conflict(rows) == expected
        assert_irreducible(expected)
    assert find_conflict(rows, upper=0.2) == [budget]
    with pytest.raises(InfeasibleError, match=r"In sample 1, .* meets \(Sum\(w.* == 1.0\), \(w <= .*cap.*\)\. "):
        glinsat.project(torch.zeros(2, 4), rows, parameters=dict(cap=torch.tensor([0.5, 0.2]), turnover=5.0))
    cap.value = 0.2
    assert find_conflict(pickle.loads(pickle.dumps(rows))) == [("A_eq", 0)]


def test_an_intersection_mixes_constraints_and_rows():
    w = cp.Variable(3)
    capped, ordered = w[:2] <= 0.2, w[2] <= w[0]
    rows = Constraints.from_cvxpy(w, [w[0] + w[1] <= 5, capped, ordered])
    extra = Constraints(A_le=[[1, 1, 1], [0, 0, 1]], b_le=5, lower=-1, upper=1)
    assert find_conflict(extra & rows & sets.simplex(3)) == [capped, ordered, ("A_eq", 0)]
    assert find_conflict(sets.l1_ball(3, 9) & rows & Constraints(A_ge=[0, 1, 0], b_ge=0.3, lower=0, upper=1)) == [
        capped,
        ("A_ge", 6),
    ]
