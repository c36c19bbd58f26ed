"""Capture in a CUDA graph. With no card, the emulator runs what a graph would hold, and any host read is an error."""

import contextlib
import sys

import pytest
import torch
from torch.testing import assert_close

import glinsat
from benchmarks import families
from glinsat import Status, sets
from glinsat._runtime.gpu.driver import get_cuda_device
from glinsat._runtime.gpu.emulator import EMULATOR
from glinsat._torch.arrays import TORCH
from glinsat._torch.context import TorchContext
from tests.gpu.parity import ENGINE, HostReads, run_step

INF, NAN = torch.inf, torch.nan


@pytest.fixture
def run_in_graph(device, monkeypatch):
    """Captures a function and replays it once. It must load no kernel that the device has not loaded before."""

    @contextlib.contextmanager
    def emulate_capture():
        modules = [module for name, module in sys.modules.items() if name.startswith("glinsat.")]
        with monkeypatch.context() as patch, HostReads() as reads:
            patch.setattr(TorchContext, "is_capturing", lambda _: True)
            for owner in (*modules, TORCH):
                if callable(getattr(owner, "can_read", None)):
                    patch.setattr(owner, "can_read", lambda *_: False)
            yield
        assert not reads.locations

    def run(function, before_replay=lambda: None):
        target = EMULATOR if device.type == "cpu" else get_cuda_device(torch.cuda.current_device())
        loaded = set(target._kernels)
        if device.type == "cpu":
            before_replay()
            with emulate_capture():
                results = function()
        else:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                results = function()
            before_replay()
            graph.replay()
        assert set(target._kernels) == loaded
        return results

    return run


@pytest.fixture
def build_layer(device, monkeypatch):
    monkeypatch.setattr("glinsat._torch.layer.compile_cpu_kernels", lambda *_: None)

    def build(constraints, **options):
        layer = glinsat.GLinSAT(constraints, engine="cuda", **options).to(device)
        layer.warm_up()
        return layer

    return build


def assert_matches_eager_call(layer, scores, actual, **fields):
    expected = run_step(layer, scores.detach().clone().requires_grad_(), **fields)
    assert actual[0].engine == ENGINE and actual[0].status.tolist() == expected[0].status.tolist()
    for solution, gradient in (actual, expected):
        assert (
            solution.x.isfinite().all()
            and not gradient[~solution.ok].any()
            and not solution.dual_eq[~solution.ok].any()
        )
    is_compared = expected[0].status != Status.INFEASIBLE  # there, `x` is wherever the last stage stopped
    assert_close(
        *((solution.x[is_compared], gradient) for solution, gradient in (actual, expected)), atol=1e-4, rtol=1e-3
    )


def test_a_graph_replays_on_new_scores_after_warm_up(device, build_layer, run_in_graph):
    layer = build_layer(glinsat.Constraints(**families.tour(5)))
    scores = torch.zeros(4, 25, device=device, requires_grad=True)

    def fill_scores():
        scores.detach().normal_()
        scores.detach()[1:, 8] = torch.tensor([NAN, -INF, 0.0], device=device)
        scores.detach()[3, 10:15] = -INF

    actual = run_in_graph(lambda: run_step(layer, scores), fill_scores)
    assert actual[0].status.tolist() == [Status.SOLVED, Status.INVALID_INPUT, Status.SOLVED, Status.INFEASIBLE]
    assert_matches_eager_call(layer, scores, actual)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_failure_in_one_block_fails_only_its_sample(device, build_layer, run_in_graph, dtype):
    rows = dict(A_eq=[[1, 1, 0, 0], [0, 0, 0, 0]], b_eq=[1, 0], A_le=[[0, 0, 1, 2]], b_le=1, lower=0, upper=1)
    layer, scores = build_layer(glinsat.Constraints(**rows)), torch.randn(7, 4, dtype=dtype, device=device)
    fields = dict(b_le=[[1], [-1], [NAN], [-INF], [1], [1], [INF]], theta=[2, 2, 2, 2, -1, 2, 2], upper=[[1.0] * 4] * 7)
    fields = {name: torch.tensor(values, dtype=dtype, device=device) for name, values in fields.items()}
    fields["upper"][5, 0] = -1
    actual = run_in_graph(lambda: run_step(layer, scores.requires_grad_(), **fields))
    assert actual[0].status.tolist() == [0, 1, 3, 1, 3, 3, 0]
    assert_matches_eager_call(layer, scores, actual, **fields)


def test_a_graph_gives_the_gradients_of_a_learned_field(device, build_layer, run_in_graph):
    layer = build_layer(sets.top_k(6, torch.nn.Parameter(torch.tensor([2.0]))))
    scores = torch.randn(8, 6, device=device)

    def differentiate():
        return torch.autograd.grad(layer.solve(scores).x.square().sum(), layer.b_eq)

    assert_close(run_in_graph(differentiate), differentiate())


def test_a_derivative_that_fails_is_nan_for_its_sample(device, build_layer, run_in_graph):
    """No step can meet a target that asks two equal rows to differ."""
    layer = build_layer(glinsat.Constraints(A_eq=torch.ones(2, 3), b_eq=1, lower=0, upper=1))
    form = layer._prepare(torch.zeros(3, device=device), None, None, {}).form
    targets = torch.tensor([[1.0, 1.0], [1.0, -1.0]], device=device)
    weights, direction = torch.ones(2, 3, device=device), torch.zeros(2, 3, device=device)
    system = weights, direction, targets, form.values, form.rhs, form.pattern, 3, layer.options.encode()
    step = run_in_graph(lambda: torch.ops.glinsat.solve_normal(*system))[1]
    assert_close(step, torch.tensor([[1 / 3] * 3, [NAN] * 3], device=device), equal_nan=True)


def test_what_cannot_be_captured_is_refused(device, build_layer, run_in_graph):
    layer, scores = build_layer(sets.simplex(3)), torch.zeros(3, device=device)
    cold = glinsat.GLinSAT(sets.simplex(3), engine="cuda").to(device)
    for call, message in ((layer, r"only solve\(\)"), (cold.solve, r"warm_up\(\)")):
        with pytest.raises(ValueError, match=message):
            run_in_graph(lambda call=call: call(scores))
