"""Bounds and weights on a set with a shape, symbolic sizes, and the shapes that errors quote."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import glinsat
from glinsat import Constraints, GLinSAT, sets

BOX = Constraints(lower=0, upper=9, shape=(3, 4))


@pytest.mark.parametrize(
    "shape", [(4,), (1, 4), (1, 1), (3, 1, 4), (3, 1, 1), (3, 4), (3, 3, 4), (3, 1, 1, 1)], ids=str
)
def test_a_field_broadcasts_as_in_numpy(shape):
    values, point = 1 + torch.rand(shape), torch.full((3, 3, 3, 4), 9.0)
    expected = values.expand(point.shape)
    assert_close(glinsat.nearest(point, Constraints(lower=0, upper=values, shape=(3, 4))), expected)
    assert_close(glinsat.nearest(point, BOX, upper=values), expected)
    assert_close(glinsat.project(point, BOX, regularizer="euclidean", weights=values), 9 / expected)


def test_a_column_that_cannot_broadcast_over_the_shape_is_per_sample():
    upper = 1 + torch.rand(5, 1)
    assert_close(glinsat.nearest(torch.full((5, 3, 4), 9.0), BOX, upper=upper), upper[..., None].expand(5, 3, 4))


@pytest.mark.parametrize("shape", [(3, 1), (2, 3, 1)], ids=str)
def test_a_column_that_could_be_per_row_or_per_sample_is_refused(shape):
    values, point = torch.ones(shape), torch.zeros(2, 3, 3, 4)
    for call in (
        lambda: Constraints(lower=0, upper=values, shape=(3, 4)),
        lambda: BOX & Constraints(lower=0, upper=values),
        lambda: glinsat.decode(point, BOX, lower=values),
        lambda: glinsat.nearest(point, BOX, weights=values),
    ):
        with pytest.raises(ValueError, match=r"3, 1\), which is ambiguous.*expand it to .*3, 4\).*3, 1, 1\)"):
            call()


def test_an_intersection_keeps_a_per_sample_bound_per_sample():
    upper = 1 + torch.rand(3, 1, 1)
    both = BOX & Constraints(lower=0, upper=upper, shape=(3, 4))
    assert_close(glinsat.nearest(torch.full((3, 3, 4), 9.0), both), upper.expand(3, 3, 4))


SCORES, MISMATCHED = torch.zeros(2, 3, 4), torch.ones(5, 3, 4)


@pytest.mark.parametrize(
    ("call", "quoted"),
    [
        (lambda: glinsat.project(SCORES, BOX, upper=MISMATCHED), "upper has shape (5, 3, 4)"),
        (
            lambda: GLinSAT(BOX & Constraints(lower=0, upper=MISMATCHED, shape=(3, 4)))(SCORES),
            "upper has shape (5, 3, 4)",
        ),
        (lambda: glinsat.decode(SCORES.numpy(), BOX, lower=np.ones((5, 1, 4))), "lower has shape (5, 1, 4)"),
        (lambda: BOX.violation(SCORES, upper=MISMATCHED.tolist()), "upper has shape (5, 3, 4)"),
        (lambda: glinsat.nearest(SCORES, BOX, weights=MISMATCHED), "weights has shape (5, 3, 4)"),
        (lambda: GLinSAT(BOX, regularizer="euclidean", weights=MISMATCHED)(SCORES), "weights has shape (5, 3, 4)"),
        (lambda: glinsat.solve(SCORES, sets.partial_matching(3, 4, torch.ones(5))), "pairs has shape (5,)"),
        (lambda: GLinSAT(BOX)(SCORES, theta=torch.ones(5)), "theta has shape (5,)"),
        (lambda: Constraints(lower=SCORES, upper=MISMATCHED, shape=(3, 4)), "upper has shape (5, 3, 4)"),
    ],
)
def test_an_error_quotes_the_shapes_that_were_given(call, quoted):
    with pytest.raises(ValueError) as caught:
        call()
    assert quoted in str(caught.value) and "has shape (2, 3, 4)" in str(caught.value)


BUILDERS = {
    "routing": lambda n: sets.routing(n, 4, 2, (2 * n + 3) // 4 + 1),
    "routing with a fractional capacity": lambda n: sets.routing(n, 4, 2, 1.25 * n / 2),
    "simplex and l1_ball": lambda n: sets.simplex(4 * n) & sets.l1_ball(4 * n, 2.0),
    "top_k and monotone": lambda n: sets.top_k(4 * n, n) & sets.monotone(4 * n, 0, 1),
    "assignment": lambda n: sets.assignment(n, 4),
    "partial_matching": lambda n: sets.partial_matching(n, 4, 2),
    "transport": lambda n: sets.transport(torch.ones(n) * 4, torch.ones(4) * n),
    "knapsack": lambda n: sets.knapsack(torch.arange(4 * n), n),
    "flow": lambda n: sets.flow(torch.arange(4 * n) % n, torch.arange(4 * n) // 4, torch.zeros(n), 1.0),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_one_compile_serves_every_size(name):
    def project(scores):
        return glinsat.project(scores.flatten(), BUILDERS[name](scores.shape[0]), 3.0)

    torch.compiler.reset()
    compiled = torch.compile(project, fullgraph=True, backend=(counter := CompileCounterWithBackend("eager")))
    for size in (6, 7, 150):
        torch._dynamo.mark_dynamic(scores := torch.randn(size, 4), 0)
        assert_close(compiled(scores), project(scores), atol=1e-4, rtol=0)
    assert counter.frame_count == 1


class Router(torch.nn.Module):
    def forward(self, logits, upper):
        token_count = logits.shape[-2]
        return glinsat.project(logits, sets.routing(token_count, 4, 2, token_count), 3.0, upper=upper)


def test_a_router_exports_and_trains_for_any_batch_size_and_token_count():
    def draw_inputs(batch_size, token_count):
        return torch.randn(batch_size, token_count, 4, requires_grad=True), 0.9 + torch.rand(batch_size, 1, 1)

    batch, tokens = torch.export.Dim("batch"), torch.export.Dim("tokens", min=2)
    program = torch.export.export(Router(), draw_inputs(3, 6), dynamic_shapes=({0: batch, 1: tokens}, {0: batch}))
    compiled = torch.compile(Router(), fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(*draw_inputs(3, 6))
    for inputs in (draw_inputs(5, 5), draw_inputs(2, 9)):
        with torch.compiler.set_stance("fail_on_recompile"):
            outputs = [router(*inputs) for router in (Router(), program.module(), compiled)]
        expected, *others = [(x, torch.autograd.grad(x.square().sum(), inputs[0])) for x in outputs]
        assert_close(others, [expected] * 2, atol=1e-4, rtol=0)
