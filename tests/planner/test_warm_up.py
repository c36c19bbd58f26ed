"""After `warm_up()`, no call needs a kernel that it left out."""

import math

import pytest
import torch

from glinsat import Constraints, GLinSAT, Status, sets
from glinsat._planner import structures
from glinsat._runtime.cpu import active_set as active
from glinsat._runtime.cpu import engine as cpu
from glinsat._solver.constants import EXTENDED, LONG_ROW

DTYPES = torch.float32, torch.float64


@pytest.fixture
def warmed(monkeypatch):
    """Warms a layer up, and makes any other kernel an error. It compiles only those that calls then use."""
    listed, used, load, load_active = set(), set(), cpu._load_variant, active.load_active_set_kernel

    def allowed(name):
        assert name in listed, f"warm_up() left out {name}"
        used.add(name)
        return load_active() if name == "active set" else load(name)

    def warm(layer):
        structures._analyse_pattern.cache_clear()  # an earlier test's launches would hold their kernels
        for placeholder in (listed.add, allowed):
            monkeypatch.setattr(cpu, "_load_variant", placeholder)
            monkeypatch.setattr(
                active, "load_active_set_kernel", lambda placeholder=placeholder: placeholder("active set")
            )
            if placeholder is not allowed:
                layer.warm_up()
        return used

    return warm


def train(layer, scores, **fields):
    """A solve, one that starts from it, and gradients to the scores and the fields."""
    solution = layer.solve(scores.requires_grad_(), warm_start=layer.solve(scores, **fields), **fields)
    (solution.x * torch.randn_like(solution.x)).sum().backward()
    return solution


def per_sample(value, batch):
    value = torch.as_tensor(value)
    return value.expand(batch, *value.shape).clone().requires_grad_()


@pytest.mark.parametrize(
    "options",
    [dict(regularizer="binary"), dict(regularizer="shannon"), dict(regularizer="euclidean"), dict(method="apdagd")],
    ids=["binary", "shannon", "euclidean", "apdagd"],
)
def test_any_batch_precision_data_or_failure(warmed, mixed, options):
    layer = GLinSAT(Constraints(**mixed), **options)
    used = warmed(layer)
    for dtype in DTYPES:
        for batch in (1, 16, 17):
            assert train(layer, torch.randn(batch, 6, dtype=dtype)).ok.all()
        assert train(layer, 300 * torch.randn(2, 6, dtype=dtype), theta=0.01).ok.all()
        fields, scores = {name: per_sample(value, 3) for name, value in mixed.items()}, torch.randn(3, 6, dtype=dtype)
        fields["b_eq"].data[1], scores[2, 0] = 100.0, math.nan
        statuses = train(layer, scores, **fields).status.tolist()
        assert statuses == [Status.SOLVED, Status.INFEASIBLE, Status.INVALID_INPUT]
    assert used


def test_a_call_that_brings_prices_or_a_metric(warmed, mixed):
    layer = GLinSAT(Constraints(**mixed), regularizer="euclidean")
    used = warmed(layer)
    for fields in (dict(soft_eq=5.0), dict(weights=torch.rand(6) + 1), dict(metric=torch.eye(6) + 0.1, soft_le=5.0)):
        assert train(layer, torch.randn(3, 6), **fields).ok.all()
    assert train(layer, torch.randn(40, 6)).ok.all() and len(used) > 3


def test_the_active_set_method(warmed, mixed):
    layer = GLinSAT(Constraints(**mixed), regularizer="euclidean", method="active-set")
    used = warmed(layer)
    assert train(layer, torch.randn(3, 6)).ok.all() and "active set" in used


def test_a_box_of_no_fixed_size_and_a_lone_problem_with_a_long_row(warmed):
    layer, count = GLinSAT(Constraints(lower=0, upper=1)), 2 * LONG_ROW
    used = warmed(layer)
    assert train(layer, torch.randn(5)).ok.all()
    assert train(layer, torch.randn(count), A_eq=torch.ones(count), b_eq=7).ok.all()
    assert any(variant.traits.has_long_rows and variant.width == 1 for variant in used)


@pytest.mark.parametrize("options", [{}, dict(engine="torch"), dict(linear_solver="cg")], ids=["auto", "torch", "cg"])
def test_a_matrix_that_needs_extended_precision(warmed, monkeypatch, options):
    monkeypatch.setattr("glinsat._torch.engine.cg._STEPS_PER_ROW", 1)  # no number of them would be enough
    differences = torch.eye(40, dtype=torch.float64).diff(n=12, dim=0)
    layer = GLinSAT(Constraints(A_eq=differences, b_eq=0, lower=-1, upper=1), **options)
    used = warmed(layer)
    assert train(layer, torch.randn(3, 40, dtype=torch.float64)).ok.all()
    assert any(variant.traits.precision is EXTENDED for variant in used)


def test_it_leaves_the_layer_and_the_random_state_alone(warmed):
    layer, state = GLinSAT(sets.top_k(4, torch.nn.Parameter(torch.tensor(2.0)))), torch.get_rng_state()
    warmed(layer)
    assert layer.b_eq.grad is None and torch.equal(torch.get_rng_state(), state)
