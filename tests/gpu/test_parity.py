"""The kernels against the torch engine and the independent references, on sets small enough for the emulator."""

import inspect

import numpy as np
import pytest
import scipy.linalg
import torch
from torch.testing import assert_close

import glinsat
from benchmarks import families
from glinsat import Status
from glinsat._codegen.gpu.emulator import EmulatedCode
from glinsat._derivatives.solve import SolveLinearization
from glinsat._runtime.gpu import engine, kernels
from glinsat._runtime.gpu.driver import get_cuda_device
from glinsat._runtime.gpu.emulator import EMULATOR
from glinsat._runtime.program import LaunchSequence
from glinsat._symbolic.gpu_factor import get_partition
from tests import references
from tests.gpu.parity import (
    BOTH_THREAD_GROUPS,
    ENGINE,
    analyse_case,
    assert_matches_reference,
    create_cotangent,
    solve_and_compare,
)

ONE_ROW = dict(A_eq=np.array([[1.0, 2.0, 1.0, 0.5]]), b_eq=1.5, lower=0.0, upper=1.0)
SIGNED = dict(A_le=[[1.0, -2.0, 0.5]], b_le=0.4, A_eq=[[1.0, 1.0, 1.0]], b_eq=1.0, lower=-0.5, upper=[1.0, 2.0, 0.7])


@pytest.mark.parametrize(
    "case, dtype",
    [(families.portfolio(150), torch.float32), (families.tour(3), torch.float32), (SIGNED, torch.float64)],
    ids=["long row", "redundant rows", "float64"],
)
def test_values_and_gradients(device, case, dtype):
    case = case | dict(upper=np.asarray(case["upper"]))
    scores = torch.randn(references.size(case), dtype=dtype, device=device)
    solution, gradient = solve_and_compare(case, scores)
    assert solution.ok and solution.violation < 1e-5
    reference = references.by_continuation(case, scores.cpu().numpy(), 3.0, create_cotangent(scores).cpu().numpy())
    assert_matches_reference(solution.x, gradient, reference)


@pytest.mark.parametrize("regularizer, lower", [("shannon", -0.5), ("euclidean", -np.inf)])
def test_other_regularizers(device, regularizer, lower):
    scores = torch.tensor([0.3, -0.2, 0.1], device=device)
    solution, _ = solve_and_compare(SIGNED | dict(lower=lower), scores, regularizer=regularizer)
    truth = references.by_primal_solver(SIGNED | dict(lower=lower), scores.cpu().double().numpy(), 3.0, regularizer)
    assert_close(solution.x.cpu(), torch.tensor(truth).float(), atol=1e-4, rtol=0)


@BOTH_THREAD_GROUPS
def test_per_sample_data_with_its_gradients(device):
    data = dict(
        theta=[2.0, 5.0],
        A_eq=[[[1.0, 1.0, 1.0]], [[0.5, 2.0, 1.0]]],
        b_le=[[0.4], [np.inf]],  # the second sample has no such row
        upper=[[1.0, 2.0, 0.7], [1.0, 2.0, -0.5]],  # and a pinned variable
    )
    data = {name: torch.tensor(values, device=device, requires_grad=True) for name, values in data.items()}
    assert solve_and_compare(SIGNED, torch.randn(2, 3, device=device), **data)[0].ok.all()


@pytest.mark.parametrize(
    "regularizer, theta, thread_group",
    [("binary", 2.0, "one thread"), ("binary", 300.0, None), ("euclidean", 50.0, None)],
    ids=["smooth", "saturated", "vertex"],
    indirect=["thread_group"],
)
def test_gradients_to_shared_fields(device, monkeypatch, regularizer, theta):
    """The CUDA engine finds them in one kernel, and the torch engine by the differentiable rule."""
    fields = {name: torch.tensor(field, device=device, requires_grad=True) for name, field in SIGNED.items()}
    theta, used, build = torch.tensor(theta, device=device, requires_grad=True), [], SolveLinearization.__init__
    monkeypatch.setattr(SolveLinearization, "__init__", lambda *given: used.append(given[3][1]) or build(*given))
    scores = torch.randn(5, 3, dtype=torch.float64, device=device)
    assert solve_and_compare(SIGNED, scores, theta, regularizer=regularizer, **fields)[0].ok.all()
    assert [options.split()[3] for options in used] == ["torch"]


def test_duals_and_higher_derivatives(device):
    scores, tangent = torch.randn(2, 4, dtype=torch.float64, device=device)

    def derivatives(name):
        def loss(scores):
            solution = glinsat.solve(scores, glinsat.Constraints(**ONE_ROW), 2.0, engine=name)
            return solution.x.square().sum() + solution.dual_eq.sum(), solution

        gradient, curvature, solution = torch.func.jvp(
            torch.func.grad(loss, has_aux=True), (scores,), (tangent,), has_aux=True
        )
        assert name in solution.engine
        return solution.dual_eq, gradient, curvature

    assert_close(derivatives("cuda"), derivatives("torch"))


def test_few_thread_blocks_solve_blocks_of_several_patterns_in_turn(device, monkeypatch):
    monkeypatch.setattr(engine, "MAX_SCRATCH_BYTES", 30_000)
    rows = [[1, 0, 2, 0, 0], [0, 1, 0, 1, 0], [0, 0, 0, 0, 0]]  # two alike, an empty row and a free variable
    case = dict(A_eq=rows, b_eq=[1.0, 0.5, 0.0], lower=0.0, upper=1.0)
    assert solve_and_compare(case, torch.randn(3, 5, device=device), theta=1.0)[0].ok.all()


@pytest.mark.parametrize("thread_group", ["one thread"], indirect=True)
@pytest.mark.parametrize("fields", [{}, dict(b_eq=[[1.0], [0.5]])], ids=["shared", "per sample"])
def test_tiny_blocks_beside_a_large_one(device, fields):
    """The 70 blocks of two variables end in a partly filled thread block, and the last variable is in no row."""
    rows = scipy.linalg.block_diag(*[[1.0, 2.0]] * 70, np.r_[np.ones(33), 0])
    case = dict(A_eq=rows, b_eq=1.0, lower=0.0, upper=1.0)
    assert solve_and_compare(case, torch.randn(2, 174, device=device), theta=0.5, **fields)[0].ok.all()


@pytest.mark.parametrize("thread_group", ["one thread"], indirect=True)
@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "misaligned"])
def test_one_thread_moves_a_whole_sample_in_vectors_if_it_is_aligned(device, offset):
    scores = torch.randn(70 * 4 + 1, device=device)[offset:][: 70 * 4].view(70, 4)
    assert solve_and_compare(families.assignment(2), scores, b_eq=1.0)[0].ok.all()


@pytest.mark.parametrize("shared_bytes", [6_600, 2_800], ids=["columns", "everything"])
def test_state_that_exceeds_shared_memory_is_spilled(device, monkeypatch, shared_bytes):
    target = get_cuda_device(torch.cuda.current_device()) if device.type == "cuda" else EMULATOR
    monkeypatch.setattr(target, "max_shared_bytes", shared_bytes)
    variants, load = [], target.load_kernel
    monkeypatch.setattr(target, "load_kernel", lambda variant: variants.append(variant) or load(variant))
    assert solve_and_compare(families.assignment(14), torch.randn(2, 196, device=device), b_eq=1.0)[0].ok.all()
    spill_counts = [variant.spill_count for variant in variants if not variant.traits.is_double_or_higher]
    assert max(spill_counts) == (3 if shared_bytes > 2_800 else 5)


def test_a_chain_is_eliminated_in_few_levels(device):
    case = families.storage(64)
    assert get_partition(analyse_case(case)[0]).level_count < 20
    assert solve_and_compare(case, torch.randn(128, device=device))[0].ok


def test_samples_that_share_only_the_matrix(device):
    """The first two have the same scale factors, so they share a copy of the matrix. The others make their own."""
    case = families.dense(12, 4)
    upper = torch.tensor(case["upper"]).float() + torch.tensor([[0.0], [0.0], [0.5], [0.0]])
    limits = torch.tensor(case["b_le"]).float().repeat(4, 1)
    limits[3, 0] = torch.inf
    fields = dict(upper=upper.to(device), b_le=limits.to(device))
    assert solve_and_compare(case, torch.randn(4, 12, device=device), **fields)[0].ok.all()


def test_auxiliary_variables_and_soft_rows(device):
    case = dict(A_le=[[1.0, 0.0, -1.0], [0.0, 1.0, -1.0], [1.0, 1.0, 2.0]], b_le=[0.0, 0.0, 1.0], lower=0.0, upper=1.0)
    case |= dict(auxiliary=1, soft_le=[np.inf, np.inf, 0.3])
    solution, gradient = solve_and_compare(case, torch.tensor([0.9, 0.1], device=device))
    assert solution.ok and solution.excess_le[2] > 0.1 and gradient.all()


@BOTH_THREAD_GROUPS
def test_a_failed_sample_harms_no_other(device):
    scores = torch.tensor([0.5, -0.3, 0.2, 0.1], device=device).repeat(3, 1)
    scores[2, 1] = torch.nan
    totals = torch.tensor([[4.6], [1.5], [1.5]], device=device, requires_grad=True)
    solution, gradient = solve_and_compare(ONE_ROW, scores, b_eq=totals)
    assert solution.status.tolist() == [Status.INFEASIBLE, Status.SOLVED, Status.INVALID_INPUT]
    assert gradient.any(1).tolist() == [False, True, False]


def test_the_certificate_names_the_rows(device):
    case = dict(A_le=[[1, 1, 0], [0, 1, 1]], b_le=[2.5, 0.5], A_ge=[[0, 1, 1]], b_ge=1.5, lower=0.0, upper=1.0)
    scores = torch.zeros(3, dtype=torch.float64, device=device)
    with pytest.raises(glinsat.InfeasibleError, match=r"A_le row 1, A_ge row 0\."):
        glinsat.project(scores, glinsat.Constraints(**case), engine="cuda")


def test_rows_give_where_the_set_is_feasible_only_to_tol(device):
    case = dict(A_eq=[[1, 1, 0, 0], [0, 1, 1, 1]], b_eq=[2.00002, 2.0], lower=0.0, upper=1.0)
    assert solve_and_compare(case, torch.tensor([0.3, -0.2, 0.1, 0.4], device=device))[0].ok


def test_masks_and_a_large_offset(device):
    scores = torch.tensor([[0.5, -1e9, 0.25, -np.inf], [4096.5, 4095.75, 4096.25, 4096.0]], device=device)
    solution, _ = solve_and_compare(dict(A_eq=np.ones(4), b_eq=1.0, lower=0.0, upper=1.0), scores)
    assert solution.ok.all() and not solution.x[0, 1::2].any()


def test_a_metric_and_its_gradient(device):
    metric = torch.tensor([[2.0, 0.5, 0.0], [0.5, 1.0, 0.2], [0.0, 0.2, 1.5]], device=device, requires_grad=True)
    scores = torch.tensor([0.3, 0.1, 0.2], device=device)
    solution, gradient = solve_and_compare(SIGNED, scores, regularizer="euclidean", metric=metric)
    assert solution.ok and gradient.any()


def test_a_long_column_is_kept(device):
    case = dict(A_le=np.c_[np.eye(40), -np.ones(40)], b_le=0.0, lower=0.0, upper=1.0)
    assert [len(family.uneliminated) for family in analyse_case(case)] == [1]
    assert solve_and_compare(case, torch.randn(41, device=device), theta=0.5)[0].ok


def test_float64_keeps_the_digits_of_tiny_entries(device):
    """A constant that is rounded to float32, in a comparison or anywhere else, would spoil them."""
    scores = torch.tensor([0.0, -1.0, -120.0, -400.0], dtype=torch.float64, device=device)
    found = glinsat.project(scores, glinsat.sets.simplex(4), 1.0, regularizer="shannon", engine="cuda")
    assert_close(found, scores.softmax(0), atol=0, rtol=1e-9)


def test_a_repeated_call_asks_for_no_multiplier(device):
    """An output table may be absent, as an input may."""
    scores, gradients = torch.randn(4, device=device, requires_grad=True), []
    for name in ("cuda", "torch"):
        layer = glinsat.GLinSAT(glinsat.Constraints(**ONE_ROW), 1.0, regularizer="shannon", engine=name)
        layer(scores)
        gradients += torch.autograd.grad(layer(scores), scores, create_cotangent(scores))
    assert_close(*gradients)


def test_max_iter(device):
    solution, _ = solve_and_compare(ONE_ROW, torch.randn(4, device=device), max_iter=1)
    assert solution.status == Status.MAX_ITER and solution.iterations == 1


def test_a_softmax_needs_no_search(device):
    scores = torch.randn(150, device=device)
    solution, _ = solve_and_compare(families.simplex(150), scores, regularizer="shannon")
    assert_close(solution.x, (3 * scores).softmax(0), atol=2e-5, rtol=0)
    assert solution.iterations <= 1


def test_a_warm_start_saves_iterations(device):
    scores = torch.tensor([1.5, -0.3, 0.2, 0.9], device=device)
    cold = glinsat.solve(scores, glinsat.Constraints(**ONE_ROW), 3.0, engine="cuda")
    warm, _ = solve_and_compare(ONE_ROW, 1.001 * scores, warm_start=cold)
    assert cold.engine == ENGINE and warm.ok and warm.iterations < cold.iterations


def test_the_race_check_detects_a_missing_barrier(emulator, monkeypatch):
    synchronize = EmulatedCode.synchronize_threads

    def omit_in_tail(code):
        if inspect.currentframe().f_back.f_code.co_name != "_substitute_tail":
            synchronize(code)

    monkeypatch.setattr(EmulatedCode, "synchronize_threads", omit_in_tail)
    monkeypatch.setattr(kernels, "load_or_build", lambda name, description, build: build())
    monkeypatch.setattr(EMULATOR, "_kernels", {})
    case, direction = families.dense(60, 20), torch.randn(1, 80)
    form = glinsat.GLinSAT(glinsat.Constraints(**case))._prepare(direction[:, :60], None, None, {}).form

    def solve_system(is_descending):
        monkeypatch.setattr(EMULATOR, "is_descending", is_descending)
        monkeypatch.setattr(LaunchSequence, "_selects_any", lambda *_: False)
        monkeypatch.setattr("glinsat._planner.calls.check_derivative", lambda *_: None)
        system = torch.ones(80), direction, None, form.values, form.rhs, form.pattern, 60, "binary auto auto cuda 0 0"
        return torch.ops.glinsat.solve_normal(*system)[1].nan_to_num()

    assert not torch.equal(solve_system(False), solve_system(True))


@pytest.mark.parametrize("regularizer", ["binary", "shannon", "euclidean"])
def test_every_engine_finds_the_same_floor(device, regularizer):
    def floored(name, *arguments):
        return torch.ops.glinsat.floor(*arguments, 5, layer.options._replace(engine=name).encode(), linear)

    rows = glinsat.Constraints(A_eq=[1, 1, 1, 1, 1], b_eq=2, A_le=[1, 2, 0, 0, 0], b_le=5, lower=0, upper=1)
    layer = glinsat.GLinSAT(rows, 50.0, regularizer=regularizer, engine="numba")
    scores = torch.tensor([[9.0, 6, 1, -1, -torch.inf]], dtype=torch.float64)
    call = layer._prepare(scores, None, None, {})
    arguments, linear = (*call.run(False)[2:4], call.theta, *call.form[:5]), list(call.form.linear)
    expected = floored("numba", *arguments, None, None)
    assert (expected[0, :4] > 0).all() and expected[0, 4] == 0
    for name in ("torch", "cuda"):
        found = floored(name, *(table.to(device) for table in arguments), None, None)
        torch.testing.assert_close(found.cpu(), expected, rtol=1e-9, atol=0)
