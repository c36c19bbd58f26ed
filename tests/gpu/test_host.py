"""What the host does around the kernels: reads, streams, and the choice of engine."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import glinsat
from benchmarks import families
from glinsat import sets
from glinsat._runtime.gpu.outcome import Outcome
from glinsat._symbolic import gpu_plan
from glinsat._torch import cuda
from tests.gpu.parity import ENGINE, HostReads, run_step


def test_each_pass_reads_one_flag(device, monkeypatch):
    """The row and the free variable take two routes, since only the row has a slack."""
    case = glinsat.Constraints(A_le=[[1.0, 1.0, 0.0]], b_le=1.0, lower=0.0, upper=1.0)
    layer, scores = glinsat.GLinSAT(case, regularizer="shannon", engine="cuda"), torch.randn(3, device=device)
    run_step(layer, scores.requires_grad_(), b_le=1.5)
    flags, read_flag = [], Outcome.__bool__
    monkeypatch.setattr(Outcome, "__bool__", lambda outcome: flags.append(outcome) or read_flag(outcome))
    with HostReads() as reads, torch.autograd.set_multithreading_enabled(False):
        x = layer(scores, b_le=1.5)
        assert len(flags) == 1
        torch.autograd.grad(x.square().sum(), scores)
    assert len(flags) == 2 and not reads.locations


def test_rocm_is_refused(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(ValueError, match="ROCm"):
        cuda.build_cuda_engine([], 0, torch.device("cuda", 99))


def test_the_compiler_keeps_the_operators_out_of_its_graphs():
    for operator in (torch.ops.glinsat.solve, torch.ops.glinsat.solve_normal):
        assert torch.Tag.cudagraph_unsafe in operator.default.tags


def test_cpu_scores_need_the_emulator(monkeypatch):
    monkeypatch.delenv("GLINSAT_CUDA_EMULATOR", raising=False)
    with pytest.raises(ValueError, match="needs scores on a CUDA device"):
        glinsat.project(torch.randn(3), sets.simplex(3), engine="cuda")


def test_too_large_a_block_is_refused(device, monkeypatch):
    monkeypatch.setattr(gpu_plan, "MAX_OPERATIONS", 100)
    with pytest.raises(glinsat.SizeLimitError, match='engine="auto"'):
        glinsat.project(torch.randn(77, device=device), sets.assignment(7, 11), engine="cuda")


def test_the_triton_engine_is_refused_with_its_new_name():
    with pytest.raises(ValueError, match='engine="cuda"'):
        glinsat.GLinSAT(sets.simplex(3), engine="triton")


@pytest.fixture
def tour(gpu):
    """A layer that has run once, and scores for it."""
    layer = glinsat.GLinSAT(glinsat.Constraints(**families.tour(8)), engine="cuda").to(gpu)
    scores = torch.randn(32, 64, device=gpu, requires_grad=True)
    run_step(layer, scores)
    return layer, scores


def test_the_kernels_run_on_the_current_stream(tour):
    (layer, scores), late = tour, torch.zeros_like(tour[1])
    expected = layer.solve(scores).x
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # a kernel on any other stream would see the zeros
        solution = layer.solve(late.copy_(scores.detach()))
    torch.cuda.synchronize()
    assert solution.engine == ENGINE and torch.equal(solution.x, expected)


def test_the_kernels_run_on_the_device_of_the_scores(tour):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    layer, scores = tour
    solution = layer.solve(scores.to("cuda:1"))
    assert solution.engine == ENGINE and solution.x.device.index == 1
    assert_close(solution.x.to(scores), layer(scores))


def test_the_kernels_read_theta_on_each_call(tour):
    layer, scores = tour
    layer(scores)
    layer.theta.data.mul_(2)
    assert_close(layer(scores), layer(scores, theta=20.0))


def test_several_threads_each_get_their_own_failures(tour):
    layer, scores = tour[0], tour[1].detach()

    def count_failures(failure_count):
        own = scores.clone()
        own[:failure_count, 9] = torch.nan
        return [int((~layer.solve(own).ok).sum()) for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count_failures, range(4))) == [[count] * 20 for count in range(4)]
