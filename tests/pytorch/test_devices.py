"""Calls on a device other than the CPU. Torch's "lazy" device stands in for a card, and for one without float64."""

import functools

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import glinsat
from benchmarks import families
from glinsat import sets
from glinsat._torch import devices
from glinsat._torch.context import TorchContext
from glinsat._torch.engine.passes import Passes


@functools.cache
def lazy():
    pytest.importorskip("torch._lazy.ts_backend").init()
    return torch.device("lazy")


@pytest.fixture(autouse=True)
def working_views(monkeypatch):
    """The lazy device's own `unbind` and `split` leave their results on the CPU."""

    def unbind(tensor, dim=0):
        return [tensor.select(dim, index) for index in range(tensor.size(dim))]

    def split(tensor, sizes, dim=0):
        if tensor.is_cpu:
            return own_split(tensor, sizes, dim)
        return [tensor.narrow(dim, sum(sizes[:index]), size) for index, size in enumerate(sizes)]

    own_split = torch.Tensor.split
    monkeypatch.setattr(torch.Tensor, "unbind", unbind)
    monkeypatch.setattr(torch.Tensor, "split", split)


class NoFloat64(torch.overrides.TorchFunctionMode):
    """As on Apple's mps, where it is an error even to convert while copying. Gradients have their tensors' types."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        results = function(*arguments, **(keywords or {}))
        tensors = [leaf for leaf in tree_leaves((arguments, results)) if isinstance(leaf, torch.Tensor)]
        if any(t.device.type == "lazy" for t in tensors) and any(t.dtype == torch.float64 for t in tensors):
            raise TypeError(f"{function} needs float64 on the device")
        return results


@pytest.fixture(params=["with float64", "without float64"])
def device(request, monkeypatch):
    if request.param == "with float64":
        yield lazy()
    else:
        monkeypatch.setattr(devices, "WITHOUT_FLOAT64", {"lazy"})
        with NoFloat64():
            yield lazy()


def assert_same_on(device, function, *inputs):
    """Compares the function's results, and their gradients to its inputs, with those on the CPU."""

    def run(target):
        leaves = [torch.tensor(values).to(target).requires_grad_() for values in inputs]
        results = tree_leaves(function(*leaves))
        total = sum(result.sin().sum() for result in results if result.requires_grad)
        return [*results, *torch.autograd.grad(total, leaves)]

    found = run(device)
    assert {tensor.device.type for tensor in found} == {device.type}
    assert_close(tree_map_only(torch.Tensor, torch.Tensor.cpu, found), run("cpu"), check_dtype=False)


SCORES = [[0.3, -0.2, 0.1, 0.5], [0.0, 0.4, -0.6, 0.2]]


def test_the_cpu_kernel_serves_a_small_set(device):
    def solve(scores):
        layer = glinsat.GLinSAT(sets.assignment(2), 3.0).to(scores.device)
        solution = layer.solve(scores)
        assert solution.engine == "numba-cholesky"
        return solution, layer(scores), layer(scores), glinsat.project(scores, layer.constraints)

    assert_same_on(device, solve, SCORES)


def test_fields_and_theta_may_come_with_the_call(device):
    def solve(scores, theta, A_le, b_eq, upper):
        return glinsat.solve(scores, sets.top_k(4, 2), theta, A_le=A_le, b_le=1.2, b_eq=b_eq, upper=upper, soft_le=0.1)

    assert_same_on(device, solve, SCORES, [2.0, 3.0], [[1.0, 0.5, 0.0, 2.0]], [[1.0], [2.0]], [1.0, 0.9, 0.8, 0.7])


def test_a_warm_start_saves_iterations(device):
    layer, scores = glinsat.GLinSAT(sets.top_k(4, 2), 20.0), torch.tensor(SCORES).to(device)
    cold = layer.solve(scores)
    warm = layer.solve(1.001 * scores, warm_start=cold)
    assert warm.ok.all() and (warm.iterations < cold.iterations).all()


def test_a_model_moves_with_its_parameters_and_buffers(device):
    def build():
        model = torch.nn.Module()
        model.register_buffer("upper", torch.tensor([1.0, 0.9, 0.8, 0.7], dtype=torch.float64))
        model.register_buffer("theta", torch.tensor(3.0))
        total = torch.nn.Parameter(torch.tensor([2.0]))
        model.layer = glinsat.GLinSAT(
            glinsat.Constraints(A_eq=np.ones(4), b_eq=total, lower=0, upper=model.upper), model.theta
        )
        return model.float()

    here, there, scores = build(), build().to(device), torch.tensor(SCORES)
    for model, target in ((here, "cpu"), (there, device)):
        model.theta.mul_(2)
        model.load_state_dict(model.state_dict())
        model.layer(scores.to(target)).square().sum().backward()
    assert there.layer.b_eq.grad.device.type == device.type
    assert_close(there.layer.b_eq.grad.cpu(), here.layer.b_eq.grad)


def test_the_other_functions(device):
    def results(scores, weights):
        simplex, target = sets.simplex(4), torch.eye(4)[:2].to(scores.device)
        loss = glinsat.fenchel_young_loss(glinsat.GLinSAT(simplex), scores, target)
        nearest = glinsat.nearest(scores, simplex, weights=weights)
        return loss, nearest, glinsat.decode(scores, simplex), simplex.violation(scores)

    assert_same_on(device, results, SCORES, [1.0, 2.0, 3.0, 4.0])


def test_a_set_may_be_built_from_data_on_the_device(device):
    def project(scores, supply, weights):
        tail, head = torch.tensor([[0, 0, 1, 1], [1, 2, 2, 2]]).to(scores.device)
        flows = sets.flow(tail, head, supply - supply.mean(), 2.0)
        return glinsat.project(scores, flows & sets.knapsack(weights, 2.0), 1.0)

    assert_same_on(device, project, SCORES, [1.0, 0.0, -1.0], [1.0, 0.5, 0.7, 0.2])


def test_a_failure_is_named(device):
    with pytest.raises(glinsat.InfeasibleError, match="sample 1 of 2"):
        glinsat.project(torch.tensor(SCORES).to(device), sets.top_k(4, [2, 5]))


@pytest.fixture
def copied(monkeypatch):
    """The tensors that are copied to the host."""
    tensors = []

    def record(copy):
        def copy_and_record(tensor, *arguments, **keywords):
            if getattr(result := copy(tensor, *arguments, **keywords), "is_cpu", True):
                tensors.append(tensor)
            return result

        return copy_and_record

    for name in ("cpu", "to", "numpy"):
        monkeypatch.setattr(torch.Tensor, name, record(getattr(torch.Tensor, name)))
    return tensors


def test_constant_data_is_copied_to_the_host_once(copied):
    layer, scores = glinsat.GLinSAT(sets.assignment(2)), torch.tensor(SCORES).to(lazy()).requires_grad_()
    layer(scores), layer(scores)
    copied.clear()
    layer(scores).square().sum().backward()
    assert [tensor.shape for tensor in copied if not tensor.is_cpu] == [(2, 4)] * 3  # scores, weights and gradient


def test_the_pattern_of_a_metric_is_read_once(copied):
    """Under graph capture it could not be read."""
    layer = glinsat.GLinSAT(sets.simplex(4), regularizer="euclidean", metric=torch.eye(4) + 0.1).to(lazy())
    for _ in range(2):
        copied.clear()
        layer.solve(torch.tensor(SCORES).to(lazy()))
    assert all(tensor.is_cpu or tensor.is_floating_point() for tensor in copied)


@pytest.mark.parametrize(
    "case, batch, options, on_host",
    [
        (families.tour(20), 1024, {}, True),
        (dict(A_eq=np.ones((150, 600)), b_eq=1.0, lower=0.0, upper=1.0), 1024, {}, False),
        (dict(A_eq=np.ones((150, 600)), b_eq=1.0, lower=0.0, upper=1.0), 1024, dict(engine="numba"), True),
        (families.safety(12, 1000), 4096, dict(regularizer="euclidean"), True),
        (families.safety(12, 1000), 4096, dict(regularizer="euclidean", method="interior-point"), False),
        (families.tour(3), 1, dict(engine="torch"), False),
        (families.tour(3), 1, dict(linear_solver="cg"), False),
        (families.tour(3), 1, dict(method="apdagd"), False),
    ],
    ids=["sparse rows", "dense rows", "numba", "active set", "interior point", "torch", "cg", "apdagd"],
)
def test_where_a_call_runs(monkeypatch, case, batch, options, on_host):
    def stop(structure, options, context, *_):
        raise LookupError(context.device_type)

    monkeypatch.setattr(TorchContext, "get_thread_count", lambda _: 4)
    monkeypatch.setattr("glinsat._planner.calls.find_solver", stop)
    with pytest.raises(LookupError, match="cpu" if on_host else "lazy"):
        glinsat.project(torch.zeros(batch, families.size(case)).to(lazy()), glinsat.Constraints(**case), **options)


def test_the_torch_engine_skips_a_branch_on_a_device_too():
    """The branch for a warm start, for one, would spoil a cold start."""
    mask = torch.tensor([False, True]).to(lazy())
    assert Passes.if_any(None, mask) and not Passes.if_any(None, mask & ~mask) and not Passes.once_all(None, mask)
