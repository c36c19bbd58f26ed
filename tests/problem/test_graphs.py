"""With `batch=`, each graph must get what a call on that graph alone gives."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import glinsat
from glinsat import Constraints, Status, sets

SIZES = 3, 5, 4
BATCH = torch.arange(3).repeat_interleave(torch.tensor(SIZES))
SUMS = (torch.arange(3)[:, None] == BATCH).double()
BOX = dict(lower=0.0, upper=1.0)


def draw_inputs(*shape):
    """Each graph has one `=` row and one soft `<=` row. The matrix needs a gradient, so it lists its zeros."""
    inputs = dict(scores=torch.randn(*shape, 12), theta=1 + 2 * torch.rand(3), A_le=SUMS * torch.rand(12))
    inputs |= dict(b_le=0.2 + torch.rand(3), soft_le=0.5 + torch.rand(3), b_eq=torch.tensor([1.3, 2.5, 1.8]))
    return {name: value.double().requires_grad_() for name, value in inputs.items()}


def solve_together(inputs, **options):
    return glinsat.solve(constraints=Constraints(A_eq=SUMS, b_eq=1, **BOX), batch=BATCH, **inputs, **options)


def solve_alone(inputs, graph, **options):
    fields = {name: inputs[name][graph] for name in ("theta", "b_le", "soft_le", "b_eq")}
    fields |= dict(scores=inputs["scores"][..., graph == BATCH], A_le=inputs["A_le"][graph, graph == BATCH])
    return glinsat.solve(constraints=sets.simplex(SIZES[graph]), **fields, **options)


def assert_same_as_alone(inputs, **options):
    actual, alone = solve_together(inputs, **options), [solve_alone(inputs, graph, **options) for graph in range(3)]
    assert_close(actual.status, torch.stack([solution.status for solution in alone], -1))
    assert actual.iterations.shape == actual.violation.shape == actual.status.shape
    assert actual.x.isfinite().all() and (actual.violation[actual.ok] <= 1e-9).all()
    results = []
    for name, is_solved in dict(x=actual.ok[..., BATCH], dual_eq=True, dual_le=True, excess_le=actual.ok).items():
        pair = getattr(actual, name), torch.cat([getattr(solution, name) for solution in alone], -1)
        assert_close(*(array * is_solved for array in pair), atol=1e-6, rtol=0)
        results.append([array.sin().sum() for array in pair])
    gradients = [torch.autograd.grad(sum(losses), list(inputs.values())) for losses in zip(*results)]
    assert_close(*gradients, atol=1e-5, rtol=0)
    return actual


@pytest.mark.parametrize("shape", [(), (2,)])
@pytest.mark.parametrize("regularizer", ["binary", "euclidean"])
def test_each_graph_has_its_own_result_and_theta(shape, regularizer):
    assert assert_same_as_alone(draw_inputs(*shape), regularizer=regularizer).ok.all()


@pytest.mark.parametrize(
    "name, index, value, status",
    [
        ("b_eq", 1, 9.0, Status.INFEASIBLE),
        ("scores", 4, torch.nan, Status.INVALID_INPUT),
        ("A_le", (1, 4), torch.nan, Status.INVALID_INPUT),
        ("theta", 1, -1.0, Status.INVALID_INPUT),
    ],
)
def test_a_failed_graph_harms_no_other(name, index, value, status):
    inputs = draw_inputs()
    inputs[name].data[index] = value
    solution = solve_together(inputs) if name == "theta" else assert_same_as_alone(inputs)
    assert solution.status.tolist() == [Status.SOLVED, status, Status.SOLVED]
    gradient = torch.autograd.grad(solve_together(inputs).x.square().sum(), inputs["scores"])[0]
    assert gradient[BATCH != 1].all() and not gradient[BATCH == 1].any()
    with pytest.raises(glinsat.SolveError, match=r"raphs \[1\]") as caught:
        glinsat.project(constraints=Constraints(A_eq=SUMS, b_eq=1, **BOX), batch=BATCH, **inputs)
    assert caught.value.samples == [1]


def test_a_segment_softmax_with_shuffled_variables_and_masks():
    order = torch.randperm(12)
    scores, theta, batch = torch.randn(12), torch.tensor([1.0, 2.0, 3.0]), BATCH[order]
    scores[0] = -torch.inf
    expected = (terms := (theta[batch] * scores).exp()) / torch.zeros(3).index_add(0, batch, terms)[batch]
    layer = glinsat.GLinSAT(Constraints(**BOX), regularizer="shannon")
    fields = dict(theta=theta, batch=batch, A_eq=SUMS[:, order].to_sparse(), b_eq=1.0)
    solution = layer.solve(scores, **fields)
    compiled = torch.compile(
        lambda c: layer.solve(c, theta=theta, batch=batch, A_eq=SUMS[:, order], b_eq=1.0).x, backend="aot_eager"
    )
    warm = layer.solve(scores, warm_start=solution, **fields)
    for actual in (
        solution.x,
        layer(scores, **fields),
        torch.tensor(layer(scores.numpy(), **fields)),
        compiled(scores),
        warm.x,
    ):
        assert_close(actual, expected, atol=1e-4, rtol=0)
    assert (warm.iterations <= solution.iterations).all()


def test_nearest_with_auxiliary_variables_and_a_block_diagonal_metric():
    blocks = [torch.eye(size).double() + 0.2 for size in SIZES]
    y, metric, identity = torch.randn(12).double(), torch.block_diag(*blocks).requires_grad_(), torch.eye(12)
    A_le = torch.cat(
        [torch.cat([sign * identity, -identity], 1) for sign in (1, -1)] + [torch.cat([0 * SUMS, SUMS], 1)]
    )
    bounds = dict(lower=[-1.0] * 12 + [-np.inf] * 12, upper=[1.0] * 12 + [np.inf] * 12)
    balls = Constraints(A_le=A_le, b_le=[0] * 24 + [1] * 3, auxiliary=12, **bounds)
    alone = [
        glinsat.nearest(part, sets.l1_ball(len(part), 1), metric=block) for part, block in zip(y.split(SIZES), blocks)
    ]
    assert_close(glinsat.nearest(y, balls, metric=metric, batch=BATCH), torch.cat(alone), atol=1e-6, rtol=0)
    keywords = dict(regularizer="euclidean", metric=metric, batch=BATCH, b_le=[0] * 24 + [1, -1, 1])
    solution = glinsat.solve(metric @ y, balls, **keywords)
    assert solution.ok.tolist() == [True, False, True]
    assert_close(solution.x[:3], alone[0], atol=1e-6, rtol=0)
    with pytest.raises(ValueError, match="metric links"):
        glinsat.nearest(y, balls, metric=identity + 0.1, batch=BATCH)


def test_a_row_with_no_variable_belongs_to_the_graph_before_it():
    rows = Constraints(A_eq=torch.cat([SUMS[:2], torch.zeros(1, 12), SUMS[2:]]), b_eq=1, **BOX)
    assert glinsat.solve(torch.zeros(12), rows, batch=BATCH).ok.tolist() == [True, False, True]


def test_decode():
    scores, rows = torch.randn(12), Constraints(A_eq=SUMS, b_eq=[1, 9, 2], A_le=SUMS, b_le=9, soft_le=1, **BOX)
    x, status = glinsat.decode(scores, rows, batch=BATCH, return_status=True)
    assert status.tolist() == [Status.SOLVED, Status.INFEASIBLE, Status.SOLVED]
    for graph, k in ((0, 1), (2, 2)):
        own = scores[graph == BATCH]
        assert torch.equal(x[graph == BATCH].bool(), own >= own.topk(k).values[-1])
    with pytest.raises(glinsat.InfeasibleError, match=r"graphs \[1\]"):
        glinsat.decode(scores, rows, batch=BATCH)


@pytest.mark.parametrize(
    "keywords, message",
    [
        (dict(batch=BATCH[1:]), "batch must hold"),
        (dict(batch=BATCH.float()), "batch must hold"),
        (dict(batch=BATCH - 1), "batch must hold"),
        (dict(A_ge=torch.ones(12), b_ge=1), "A_ge row 0 links graphs"),
        (dict(theta=torch.ones(2)), "one value for each graph"),
        (dict(linear_solver="cg"), "batch= needs"),
    ],
)
def test_bad_input_is_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        glinsat.solve(torch.zeros(12), Constraints(A_eq=SUMS, b_eq=1, **BOX), **(dict(batch=BATCH) | keywords))


def test_transforms_are_refused():
    with pytest.raises(ValueError, match="batch= needs"):
        torch.vmap(lambda c: glinsat.project(c, Constraints(A_eq=SUMS, b_eq=1, **BOX), batch=BATCH))(torch.zeros(2, 12))
