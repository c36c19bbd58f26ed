"""Every derivative against finite differences, and every transform against plain autograd."""

import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

import glinsat
from glinsat import Constraints, sets
from glinsat._options import Options


def everything(mixed, batch, **options):
    """A function of the scores, theta and every field, which returns `x` and the duals; and its inputs."""
    names = ["theta", *mixed]
    values = [torch.tensor(1.5, dtype=torch.float64), *map(torch.tensor, mixed.values())]
    inputs = [
        torch.randn(2, 6, dtype=torch.float64),
        *(value.expand((*batch, *value.shape)).clone() for value in values),
    ]
    layer = glinsat.GLinSAT(Constraints(**mixed), tol=1e-12, **options)

    def function(scores, *data):
        solution = layer.solve(scores, **dict(zip(names, data)))
        return torch.cat([solution.x, solution.dual_le, solution.dual_ge, solution.dual_eq], -1)

    return function, [tensor.requires_grad_() for tensor in inputs]


@pytest.mark.parametrize("regularizer", ["binary", "shannon", "euclidean"])
@pytest.mark.parametrize("batch", [(), (2,)], ids=["shared", "per-sample"])
def test_first_and_second_derivatives_by_everything(mixed, batch, regularizer):
    function, inputs = everything(mixed, batch, regularizer=regularizer)
    assert gradcheck(
        function, inputs, atol=1e-5, check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True
    )
    assert gradgradcheck(function, inputs, atol=1e-4, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("options", [dict(engine="torch"), dict(linear_solver="cg")], ids=["torch", "cg"])
def test_derivatives_in_the_torch_engine(mixed, options):
    function, inputs = everything(mixed, (), **options)
    assert gradcheck(function, inputs, atol=1e-5, fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(function, inputs, atol=1e-4, fast_mode=True)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_sparse_matrix_gets_gradients_on_its_pattern(layout):
    dense = torch.tensor([[1.0, 2, 0, 1], [0, -1, 1, 0]], dtype=torch.float64)
    scores, gradients = torch.randn(3, 4, dtype=torch.float64), []
    for matrix in (dense.to_sparse(layout=layout), dense.clone()):
        x = glinsat.project(scores, Constraints(A_le=matrix.requires_grad_(), b_le=[1.5, 0.2], lower=0, upper=1), 2.0)
        gradients.append(torch.autograd.grad(x.square().sum(), matrix)[0])
    assert_close(gradients[0].to_dense(), gradients[1] * (dense != 0))


def test_gradients_by_redundant_rows_are_right_along_feasible_changes(engine):
    scores = torch.randn(2, 12, dtype=torch.float64)

    def plan(left, right):
        return glinsat.project(scores, sets.transport(left.softmax(0), right.softmax(0)), 3.0, engine=engine, tol=1e-12)

    assert gradcheck(plan, [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in (3, 4)], atol=1e-5)


def test_a_masked_variable_follows_its_bound():
    scores = torch.tensor([0.3, -torch.inf, 0.1, torch.inf], dtype=torch.float64)
    bounds = [torch.full((4,), value, dtype=torch.float64, requires_grad=True) for value in (-0.1, 1.0)]
    for regularizer in ("binary", "shannon", "euclidean"):
        layer = glinsat.GLinSAT(sets.top_k(4, 2), 1.0, regularizer=regularizer, tol=1e-12)
        assert gradcheck(lambda lower, upper, layer=layer: layer(scores, lower=lower, upper=upper), bounds, atol=1e-5)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_gradients_scale_with_the_loss(route, scale):
    scores, upstream = torch.randn(2, 4, 16)
    x = glinsat.project(scores.requires_grad_(), sets.assignment(4), 2.0, **route)
    plain, scaled = (torch.autograd.grad(x, scores, g, retain_graph=True)[0] for g in (upstream, scale * upstream))
    assert_close(scaled / scale, plain, atol=1e-4, rtol=1e-3)


@pytest.fixture
def smooth(mixed):
    """A scalar function of scores and a right-hand side, its arguments, and its Hessian by plain autograd."""
    layer, weights = glinsat.GLinSAT(Constraints(**mixed), 1.0, tol=1e-12), torch.randn(6, dtype=torch.float64)

    def loss(both):
        return (layer(both[:6], b_le=both[6:]) * weights).sum().square()

    point = torch.cat([torch.randn(6, dtype=torch.float64), torch.tensor(mixed["b_le"])])
    return loss, point, torch.autograd.functional.hessian(loss, point)


@pytest.mark.parametrize("inner", [func.jacrev, func.jacfwd])
@pytest.mark.parametrize("outer", [func.jacrev, func.jacfwd])
def test_every_way_to_a_hessian(smooth, outer, inner):
    loss, point, hessian = smooth
    assert_close(outer(inner(loss))(point), hessian)


def test_third_derivatives(smooth):
    loss, point, _ = smooth
    step = 1e-5 * torch.randn_like(point)
    change = (func.hessian(loss)(point + step) - func.hessian(loss)(point - step)) / 2
    for mode in (func.jacfwd, func.jacrev):
        assert_close(mode(mode(mode(loss)))(point) @ step, change, atol=1e-9, rtol=1e-4)


def test_forward_mode_over_a_plain_backward():
    layer = glinsat.GLinSAT(sets.top_k(5, 2), 1.0)
    scores, tangent, upstream = torch.randn(3, 5, dtype=torch.float64)
    expected = func.hessian(lambda c: layer(c) @ upstream)(scores) @ tangent
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(scores.requires_grad_(), tangent)
        assert_close(forward_ad.unpack_dual(torch.autograd.grad(layer(dual), dual, upstream)[0]).tangent, expected)


def test_vmap_over_scores_and_data(mixed):
    layer, scores = glinsat.GLinSAT(Constraints(**mixed), 2.0), torch.randn(4, 3, 6, dtype=torch.float64)
    uppers, thetas = torch.tensor(mixed["upper"]) + torch.rand(4, 6), 1 + torch.rand(4)
    assert_close(torch.vmap(layer, 1, 1)(scores), layer(scores))
    mapped = torch.vmap(lambda upper, theta: layer.solve(scores[0], upper=upper, theta=theta))(uppers, thetas)
    assert_close(mapped.x, torch.stack([layer(scores[0], upper=u, theta=t) for u, t in zip(uppers, thetas)]))
    assert mapped.ok.shape == (4, 3) and "numba" in mapped.engine
    per_sample = torch.vmap(func.grad(lambda c: layer(c).square().sum()))(scores)
    assert_close(per_sample, torch.autograd.grad(layer(scores.requires_grad_()).square().sum(), scores)[0])


def test_sets_built_inside_a_transform():
    scores, ks = torch.randn(5, dtype=torch.float64), torch.tensor([1.0, 2.5], dtype=torch.float64)
    totals = torch.vmap(func.grad_and_value(lambda k: glinsat.project(scores, sets.top_k(5, k)).sum()))(ks)
    assert_close(totals, (torch.ones_like(ks), ks))


def test_functional_call_replaces_parameters():
    layer = glinsat.GLinSAT(sets.top_k(5, torch.nn.Parameter(torch.tensor(2.0))))
    assert_close(func.functional_call(layer, {"b_eq": torch.tensor(3.0)}, torch.randn(5)).sum(), torch.tensor(3.0))


class Model(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.linear, self.layer = torch.nn.Linear(6, 6), glinsat.GLinSAT(Constraints(**case), 2.0)

    def forward(self, features, upper):
        scores = self.linear(features)
        solution = self.layer.solve(scores, upper=upper)
        other = glinsat.project(scores, self.layer.constraints, 3.0, regularizer="binary")
        return self.layer(scores) + solution.x * solution.ok[:, None] + solution.dual_eq.sum() + other


def outputs_and_gradients(model, mixed, batch=3):
    dtype = next(model.parameters()).dtype
    torch.manual_seed(1)
    inputs = torch.randn(batch, 6, dtype=dtype, requires_grad=True), torch.tensor(mixed["upper"], requires_grad=True)
    x = model(*inputs)
    return x, *torch.autograd.grad(x.square().sum(), inputs)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiles_as_one_graph(mixed, backend):
    model = Model(mixed)
    if backend == "inductor":  # with no arithmetic around the layer, it needs no C++ compiler
        layer, scores = torch.compile(model.layer, fullgraph=True), torch.randn(3, 6)
        model.layer.theta = torch.tensor(2.0, dtype=torch.float64)
        assert_close(layer(scores), model.layer(scores))
        return
    compiled = torch.compile(model.double(), fullgraph=True, backend=backend)
    for batch, theta in ((3, 2.0), (5, 3.0), (7, 4.0)):
        model.layer.theta = theta
        assert_close(outputs_and_gradients(compiled, mixed, batch), outputs_and_gradients(model, mixed, batch))


def test_a_compiled_graph_still_raises():
    compiled = torch.compile(glinsat.GLinSAT(sets.simplex(3)), fullgraph=True, backend="aot_eager")
    with pytest.raises(glinsat.InfeasibleError, match="sample 1"):
        compiled(torch.randn(2, 3), b_eq=torch.tensor([[1.0], [4.0]]))


@pytest.mark.parametrize("strict", [False, True])
def test_exports_and_reloads(mixed, tmp_path, strict):
    model = Model(mixed).double()
    example, shapes = (torch.randn(4, 6).double(), torch.tensor(mixed["upper"])), ({0: torch.export.Dim("batch")}, None)
    torch.export.save(torch.export.export(model, example, dynamic_shapes=shapes, strict=strict), tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    assert_close(outputs_and_gradients(loaded, mixed), outputs_and_gradients(model, mixed))
    forward_mode = (func.jacfwd(each)(*example) for each in (loaded, model))
    assert_close(*forward_mode)


def test_opcheck(mixed):
    scores = torch.randn(2, 6, dtype=torch.float64, requires_grad=True)
    call = glinsat.GLinSAT(Constraints(**mixed))._prepare(scores, 1.0, None, {})
    data = [tensor.clone().requires_grad_() for tensor in call.build_arguments(False)[1:6]]
    options, pattern = Options().encode(), call.form.pattern
    results = torch.library.opcheck(torch.ops.glinsat.solve, (scores, *data, None, None, pattern, options, []))
    weight, target = (torch.rand(2, size, dtype=torch.float64, requires_grad=True) for size in (10, 6))
    arguments = weight, scores, target, data[1], call.form.rhs, pattern, 6, options
    results |= torch.library.opcheck(torch.ops.glinsat.solve_normal, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_the_output_can_be_edited_in_place():
    scores = torch.randn(2, 3, 4, requires_grad=True)
    gradients = [
        torch.autograd.grad(edit(glinsat.project(scores, sets.simplex(4), 1.0))[..., 0].sum(), scores)[0]
        for edit in (lambda x: x.mul_(2), lambda x: x * 2)
    ]
    np.testing.assert_array_equal(*gradients)


def test_gradients_by_a_large_sparse_matrix():
    """It is too large to be made dense, so the rules use their sparse products."""
    count, (scores, upstream) = 600, torch.randn(2, 80, 600, dtype=torch.float64)
    matrix = (torch.eye(count) + torch.eye(count).roll(1, 1))[1:].double().to_sparse()

    def loss(factor, b):
        A = torch.sparse_coo_tensor(matrix.indices(), factor, matrix.shape, check_invariants=False)
        return glinsat.project(scores, Constraints(A_le=A, b_le=b, lower=0, upper=1), 1.0)

    inputs = matrix.values().requires_grad_(), torch.ones(count - 1, dtype=torch.float64, requires_grad=True)
    plain = torch.autograd.grad(loss(*inputs), inputs, upstream)
    steps = [1e-5 * torch.randn_like(tensor) for tensor in inputs]
    above, below = (loss(*(t.detach() + sign * step for t, step in zip(inputs, steps))) for sign in (1, -1))
    expected = ((above - below) * upstream).sum() / 2
    assert_close(sum(gradient @ step for gradient, step in zip(plain, steps)), expected, rtol=1e-3, atol=0)
