"""Data that came in float32, and flags that make torch round the inputs of its products."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from glinsat import Constraints, GLinSAT, Status, sets
from glinsat._planner import structures

aten = torch.ops.aten
PRODUCTS = aten.mm, aten.bmm, aten.mv, aten.dot, aten.addmm, aten.baddbmm, aten.addmv, aten.addbmm


def marginals():
    return torch.randn(2, 32, 6).softmax(-1)


@pytest.mark.parametrize("regularizer", ["binary", "shannon", "euclidean"])
def test_softmax_marginals_move_by_their_rounding(engine, regularizer):
    rows, columns = marginals()
    plans, gap = sets.transport(rows, columns), (rows.double().sum(1) - columns.double().sum(1)).abs()
    solution = GLinSAT(plans, regularizer=regularizer, engine=engine).solve(torch.randn(32, 6, 6).double())
    assert solution.ok.all() and gap.max() > 1e-8
    moved = (torch.cat([solution.x.sum(2) / rows, solution.x.sum(1) / columns], 1) - 1).abs().amax(1)
    assert moved.max() < 4 * torch.finfo(torch.float32).eps
    assert (
        (solution.violation >= 0.49 * moved) & (solution.violation <= 1.01 * moved)
    ).all()  # as a share of the terms


@pytest.mark.parametrize("regularizer", ["binary", "shannon", "euclidean"])
def test_float32_data_that_is_feasible_is_solved_to_tol(engine, regularizer):
    rows = marginals()[0]
    layer = GLinSAT(sets.transport(rows, rows.flip(1)), regularizer=regularizer, engine=engine)
    x = layer(torch.randn(32, 6, 6).double())
    assert_close((x.sum(2), x.sum(1)), (rows.double(), rows.flip(1).double()), rtol=2e-9, atol=0)


def test_a_larger_gap_or_one_in_float64_is_infeasible():
    rows, scores = marginals()[0], torch.randn(32, 36).double()
    for given, excess in ((rows, 1e-4), (rows.double(), 1e-7)):
        solution = GLinSAT(sets.transport(given, given * (1 + excess))).solve(scores)
        assert (solution.status == Status.INFEASIBLE).all()


class RoundedProducts(TorchDispatchMode):
    """Keeps ten bits of the float32 inputs of every dense product, as a device with TF32 does."""

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation.overloadpacket in PRODUCTS:
            arguments = [self.rounded(given) for given in arguments]
        with self:  # the layer's operators are made of further ones
            if operation.namespace == "glinsat":
                return operation._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *arguments)
        return operation(*arguments, **keywords or {})

    @staticmethod
    def rounded(given):
        if given.dtype != torch.float32 or given.layout != torch.strided:
            return given
        return (given.contiguous().view(torch.int32) & -(1 << 13)).view(torch.float32)


@pytest.mark.parametrize(
    "options",
    [
        dict(engine="torch"),
        dict(linear_solver="cg"),
        dict(method="apdagd", engine="torch"),
        dict(method="apdagd", backward="unrolled"),
        dict(regularizer="euclidean", method="active-set"),
        dict(regularizer="euclidean", engine="torch"),
    ],
    ids=lambda options: " ".join(options.values()),
)
def test_tf32_changes_no_answer_or_derivative(mixed, options):
    data = {name: torch.tensor(value, dtype=torch.float32) for name, value in mixed.items()}
    data |= dict(metric=torch.eye(6) + 0.1) if "regularizer" in options else {}
    scores, upstream = torch.randn(2, 4, 6)

    def results():
        structures._analyse_pattern.cache_clear()
        given = {name: value.clone().requires_grad_() for name, value in data.items()}
        x = GLinSAT(Constraints(**mixed), 2.0, **options)(own := scores.clone().requires_grad_(), **given)
        return x, *torch.autograd.grad(x, [own, *given.values()], upstream)

    exact = results()
    torch.set_float32_matmul_precision("high")
    try:
        expected = results()
        with RoundedProducts():
            assert (scores @ upstream.T - scores.double() @ upstream.double().T).abs().max() > 1e-4
            found = results()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_close(found, expected, rtol=1e-6, atol=1e-6)
    assert_close(found[0], exact[0], rtol=0, atol=1e-5)


def test_new_prices_keep_the_rounding_of_the_right_hand_side():
    entries = torch.tensor([0.1, 0.2, 0.7])  # in float32, their sum is not 1
    rows = Constraints(A_eq=torch.eye(3), b_eq=entries, A_le=[1, 0, 0], b_le=1, lower=0, upper=1) & sets.simplex(3)
    assert GLinSAT(rows).solve(torch.zeros(3, dtype=torch.float64), soft_le=1.0).ok
