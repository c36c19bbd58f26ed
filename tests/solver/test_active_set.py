"""The active-set method: what it solves by itself, what it must leave, and what it keeps between calls."""

import gc
import weakref

import cvxpy as cp
import numpy as np
import pytest
import torch

import glinsat
from glinsat import Constraints, Status, sets
from glinsat._codegen.cpu.driver import Request
from glinsat._runtime.cpu.active_set import Engine
from glinsat._runtime.cpu.program import CALL, CpuProgram
from glinsat._solver.stages import ACTIVE_SET
from tests.models import close

INF = np.inf
FORCED = dict(regularizer="euclidean", method="active-set")
FREE = dict(lower=-INF, upper=INF)


@pytest.fixture
def alone(monkeypatch, new_programs):
    """No other method may finish a solve or a derivative."""
    serve_request = CpuProgram.serve_request

    def check_request(program, call, owned):
        """A later stage's first use asks for its kernel."""
        stage = program.stages[call[CALL.stage_index] - (call[CALL.request] == Request.LAUNCH)]
        assert stage.backend is ACTIVE_SET or not stage.is_for_failures, "the active-set method left a sample"
        serve_request(program, call, owned)

    monkeypatch.setattr(CpuProgram, "serve_request", check_request)


def random_case(seed, n, inequalities, equalities, is_bounded=True, batch=()):
    rng = np.random.default_rng(seed)
    inside, (G, E) = rng.uniform(-0.3, 0.3, n), (rng.normal(size=(*batch, m, n)) for m in (inequalities, equalities))
    case = dict(A_le=G, b_le=G @ inside + rng.uniform(0.1, 1, inequalities), A_eq=E, b_eq=E @ inside)
    return case | (
        dict(lower=-rng.uniform(0.4, 1, n), upper=np.where(np.arange(n) % 3, 0.7, INF)) if is_bounded else FREE
    )


def random_metric(*shape):
    root = torch.randn(*shape, shape[-1], dtype=torch.float64)
    return root @ root.mT / shape[-1] + 0.2 * torch.eye(shape[-1])


def by_clarabel(case, gradient, metric):
    x = cp.Variable(len(gradient))
    lower, upper = (np.broadcast_to(case[side], x.shape) for side in ("lower", "upper"))
    rows = [x[np.isfinite(side)] * sign <= side[np.isfinite(side)] * sign for sign, side in ((-1, lower), (1, upper))]
    rows += [case["A_le"] @ x <= case["b_le"], case["A_eq"] @ x == case["b_eq"]]
    problem = cp.Problem(cp.Minimize(cp.quad_form(x, metric) / 2 - gradient @ x), [row for row in rows if row.size])
    problem.solve(cp.CLARABEL, tol_gap_abs=1e-12, tol_gap_rel=1e-12, tol_feas=1e-12)
    return x.value, rows[2].dual_value


def value_and_gradient(scores, rows, upstream=None, **options):
    scores = scores.clone().requires_grad_()
    x = glinsat.project(scores, rows, 1.0, **(options or FORCED))
    upstream = torch.arange(x.shape[-1]).to(x).cos().expand_as(x) if upstream is None else upstream
    return x.detach(), torch.autograd.grad(x, scores, upstream)[0]


@pytest.mark.parametrize("has_metric", [False, True])
@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize(
    "sizes", [(1, 3, 0), (2, 20, 0, False), (9, 120, 0), (17, 9, 8), (33, 41, 3, False), (5, 4, 5), (140, 60, 7, False)]
)
def test_answers_and_duals_are_clarabels(alone, sizes, is_shared, has_metric):
    n, batch = sizes[0], () if is_shared else (9,)
    case, scores = random_case(0, *sizes, batch=batch), 2 * torch.randn(9, n, dtype=torch.float64)
    metric = random_metric(*batch, n) if has_metric else torch.eye(n)
    solution = glinsat.solve(scores, Constraints(**case), 1.5, **FORCED, **(dict(metric=metric) if has_metric else {}))
    assert solution.engine == "numba-active-set"
    own = {name: value[-1] if batch and name[1] == "_" else value for name, value in case.items()}
    x, dual = by_clarabel(own, 1.5 * scores[-1].numpy(), metric.expand(9, n, n)[-1].numpy())
    close(solution.x[-1], x, 1e-6)
    close(1.5 * solution.dual_le[-1], dual, 1e-5)


@pytest.mark.parametrize("batch", [(), (2,)], ids=["shared", "per-sample"])
@pytest.mark.parametrize("kind", ["weights", "metric"])
def test_derivatives_are_finite_differences(request, batch, kind):
    if batch:  # shared tables do not fit the tiny weights that derivatives by the data give to held variables
        request.getfixturevalue("alone")
    case = {name: torch.tensor(value) for name, value in random_case(1, 6, 5, 1, batch=batch).items()}
    case |= dict(scores=torch.randn(2, 6).double(), theta=torch.tensor(1.3).double(), M=random_metric(*batch, 6))
    upper = case.pop("upper")

    def solve(*tensors):
        fields = dict(zip(case, tensors))
        scores, theta, M = (fields.pop(name) for name in ("scores", "theta", "M"))
        metric = M + M.mT if kind == "metric" else M.diagonal(0, -1, -2)
        solution = glinsat.solve(scores, Constraints(**fields, upper=upper), theta, **FORCED, **{kind: metric})
        return solution.x, solution.dual_le, solution.dual_eq

    leaves = [value.requires_grad_() for value in case.values()]
    assert torch.autograd.gradcheck(solve, leaves, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(solve, leaves, fast_mode=True)


@pytest.mark.parametrize("batch", [(), (16,)], ids=["shared", "per-sample"])
@pytest.mark.parametrize("kind", ["weights", "metric"])
def test_gradients_with_a_metric_and_bounds_need_no_other_method(alone, batch, kind):
    rows, metric = Constraints(**random_case(5, 11, 8, 2)), random_metric(*batch, 11)
    options = FORCED | {kind: metric if kind == "metric" else metric.diagonal(0, -1, -2)}
    scores, upstream, move = 2 * torch.randn(3, 16, 11).double()
    ahead, behind = (glinsat.project(scores + step * move, rows, 1.0, **options) for step in (1e-7, -1e-7))
    gradient = value_and_gradient(scores, rows, upstream, **options)[1]
    close((gradient * move).sum(1), ((ahead - behind) * upstream).sum(1) / 2e-7, 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("unit", [1e-15, 1e15])
def test_units_change_nothing(alone, dtype, unit):
    case, scores = random_case(2, 12, 30, 2), 2 * torch.randn(32, 12, dtype=dtype)
    scaled = {name: value * (1 if name[0] == "A" else unit) for name, value in case.items()}
    for kind, factors in (("le", np.logspace(-15, 15, 30)), ("eq", np.array([1e15, 1e-15]))):
        scaled |= {f"A_{kind}": scaled[f"A_{kind}"] * factors[:, None], f"b_{kind}": scaled[f"b_{kind}"] * factors}
    x, gradient = value_and_gradient(scores * unit, Constraints(**scaled))
    for actual, expected in zip((x / unit, gradient), value_and_gradient(scores, Constraints(**case))):
        close(actual, expected, 50 * torch.finfo(dtype).eps if dtype == torch.float32 else 1e-11)


def test_a_sample_does_not_depend_on_its_batch():
    rows, scores = Constraints(**random_case(3, 40, 70, 5)), 2 * torch.randn(27, 40, dtype=torch.float64)
    scores[[2, 9], 0], scores[4, 1] = np.nan, -INF
    solution = glinsat.solve(scores.requires_grad_(), rows, **FORCED)
    assert solution.ok.sum() == 25 and (solution.status[[2, 9]] == Status.INVALID_INPUT).all()
    gradient = torch.autograd.grad(solution.x[solution.ok].sum(), scores)[0]
    for sample in (3, 10, 26):
        x, own = value_and_gradient(scores[sample].detach(), rows, torch.ones(40).double())
        assert torch.equal(x, solution.x[sample]) and torch.equal(own, gradient[sample])


def test_absent_rows_pinned_variables_and_redundant_rows(alone):
    rows = dict(
        A_le=[[1, 0, 0, 0], [0, 1, 0, 0], [0, 2, 0, 0]], b_le=[INF, 0.5, 1], A_eq=[[1] * 4, [2] * 4], b_eq=[1, 2]
    )
    box = dict(lower=[-9, -9, -9, 0.25], upper=[9, 9, 9, 0.25])
    x, gradient = value_and_gradient(torch.tensor([1, 5, 0, np.nan]), Constraints(**rows, **box), torch.eye(4)[0])
    close(x, [0.625, 0.5, -0.375, 0.25])
    close(gradient, [0.5, 0, -0.5, 0])


def test_rows_whose_terms_all_vanish(alone):
    """Most of these points are nearest to the cone's apex."""
    normals, scores = torch.randn(40, 3).double() + torch.tensor([0, 0, 4]), torch.randn(64, 3).double()
    x, gradient = value_and_gradient(scores + torch.tensor([0, 0, 3]), Constraints(A_le=normals, b_le=0, **FREE))
    at_apex = (x == 0).all(1)
    assert at_apex.sum() > 32 and (gradient[at_apex] == 0).all() and (x @ normals.T).max() < 1e-14


def test_a_variable_that_is_pinned_by_rows_with_no_multiplier(alone):
    rows = Constraints(A_le=[[1, 1, 0]], b_le=1, lower=[0, 1, 0], upper=[1, 2, 1])
    x, gradient = value_and_gradient(torch.tensor([0, 0.5, 0.5]), rows, torch.ones(3))
    close(x, [0, 1, 0.5])
    close(gradient, [0, 0, 1])


@pytest.mark.parametrize("is_pressed", [False, True])
def test_a_narrow_variable_is_not_left_on_its_bound_by_rounding(is_pressed):
    """The answer is 1e-6 from the bound, which is below the rounding of the large score."""
    near = 1e-3 - 1e-6
    row = dict(A_le=[1, 1, 0], b_le=1 + near) if is_pressed else dict(A_eq=[1, -1, 0], b_eq=0)
    rows = Constraints(**row, lower=[0, 1 if is_pressed else -INF, -INF], upper=[1e-3, INF, INF])
    scores = torch.tensor([1e3, -1e3, 1e9] if is_pressed else [1e3 + 2 * near, -1e3, 1e9], dtype=torch.float64)
    close(glinsat.project(scores, rows, tol=1e-5, **FORCED)[0], near, 3e-8)


def test_gradient_by_b_at_an_ill_conditioned_vertex(alone):
    A = torch.tensor([[1e-5, 1], [1e-5, -1]], dtype=torch.float64) @ torch.linalg.qr(torch.randn(2, 2).double())[0]
    b = torch.full((2,), 1e-5, dtype=torch.float64, requires_grad=True)
    x = glinsat.project(3e5 * A.mean(0), Constraints(A_le=A, b_le=b, **FREE), **FORCED)
    close(torch.autograd.grad(x[0], b)[0] * 1e-5, A.inverse()[0] * 1e-5, 1e-9)


def test_a_row_with_entries_that_are_only_rounding(alone):
    """Shift factors are like this. The first variable's gradient is tiny, and must not be taken for 0."""
    rows = Constraints(A_le=[1, 1e-17, 0], b_le=1, A_eq=[1, 1, 1], b_eq=0, **FREE)
    _, gradient = value_and_gradient(torch.tensor([9.0, 0, 0]).double(), rows, torch.eye(3)[1].double())
    close(gradient * torch.tensor([1e17, 1, 1]).double(), [-0.5, 0.5, -0.5], 1e-7)


def test_rounding_to_float32_counts_against_a_tight_tol():
    rows = Constraints(A_eq=[3, 0], b_eq=1, **FREE)
    assert glinsat.solve(torch.zeros(2), rows, tol=1e-9, **FORCED).engine == "numba-cholesky"


def test_nearly_parallel_rows_are_refined(alone):
    turn = torch.linalg.qr(torch.randn(3, 3).double())[0]
    rows = Constraints(A_le=torch.tensor([[1e-5, 1, 0], [1e-5, -1, 0]], dtype=torch.float64) @ turn, b_le=1e-5, **FREE)
    x, _ = value_and_gradient(torch.tensor([3.0, 0, 2]).double() @ turn, rows)
    close(x @ turn.T, [1, 0, 2], 1e-9)


@pytest.mark.parametrize(
    "scores, fields",
    [
        ([0, 0], dict(A_le=[[1, 1], [-1, -1]], b_le=[0, -1])),
        ([0, 0], dict(A_eq=[[1, 1], [2, 2]], b_eq=[1, 3])),
        ([3, 0], dict(A_le=[[1e-9, 1], [1e-9, -1]], b_le=1e-9)),
        ([0.1, 0.2], dict(A_eq=[[1, 1 + 1e-9], [1, 1]], b_eq=[0.3 + 2e-10, 0.3])),
        ([2e-6, 1e-6, 3e-6, 1e12], dict(A_le=-np.diff(np.eye(4), axis=0), b_le=0)),
        ([-INF, 0], dict(A_le=[1, 1], b_le=-1, lower=-3)),
    ],
    ids=["infeasible", "contradictory", "nearly parallel", "ill-conditioned", "lost scores", "infinite score"],
)
def test_what_it_cannot_vouch_for_goes_to_the_interior_point_method(scores, fields):
    arguments = torch.tensor(scores).double(), Constraints(**FREE | fields)
    actual, expected = (
        glinsat.solve(*arguments, **FORCED | dict(method=name)) for name in ("active-set", "interior-point")
    )
    assert actual.engine == "numba-cholesky" and actual.status == expected.status
    close(actual.x[actual.ok], expected.x[expected.ok], 1e-9)


def test_a_huge_score_does_not_hide_the_others():
    close(glinsat.project(torch.tensor([-1e30, 0.5, 0.2, -1]), sets.simplex(4), **FORCED), [0, 0.65, 0.35, 0])


def test_edits_in_place_are_seen(alone):
    matrix, weights, scores = torch.tensor([[1.0, 1.0]]).double(), torch.ones(2).double(), torch.ones(2).double()
    layer = glinsat.GLinSAT(Constraints(A_eq=[1, 1], b_eq=1, **FREE), **FORCED)
    close(layer(scores, A_eq=matrix, weights=weights), [0.5, 0.5])
    matrix.numpy()[0, 1] = 0.5
    close(layer(scores, A_eq=matrix, weights=weights), [0.6, 0.8])
    weights.numpy()[0] = 4
    close(layer(scores, A_eq=matrix, weights=weights), [0.375, 1.25])


@pytest.mark.parametrize("other", [[[1, 0], [0, 3]], [[1, 0.5], [0.5, 1]]])
def test_a_derivative_keeps_its_own_metric_after_another_call(alone, other):
    layer, scores = glinsat.GLinSAT(Constraints(A_eq=[1, 2], b_eq=1, **FREE), **FORCED), torch.ones(2).requires_grad_()
    x = layer(scores, metric=torch.tensor([[1, -0.25], [-0.25, 1]]))
    layer(scores, metric=torch.tensor(other) + 1e-3)
    close(torch.autograd.grad(x[0], scores)[0], [2 / 3, -1 / 3])


def test_the_reduction_is_made_once_and_freed_with_its_matrix(monkeypatch):
    made, reduce = [], Engine.reduce

    def recorded(*arguments):
        memory = reduce(*arguments)
        made.append(weakref.ref(memory))
        return memory

    monkeypatch.setattr(Engine, "reduce", recorded)
    rows = Constraints(**random_case(4, 7, 5, 2))
    for _ in range(2):
        value_and_gradient(torch.randn(3, 7), rows)
    del rows
    gc.collect()
    assert [memory() for memory in made] == [None]


@pytest.mark.parametrize(
    "rows, engine",
    [
        (lambda: Constraints(**random_case(0, 100, 50, 50, False)), "numba-active-set"),
        (lambda: Constraints(**random_case(0, 10, 200, 0, batch=(16,))), "numba-active-set"),
        (lambda: Constraints(**random_case(0, 12, 20, 0, batch=(16,))), "numba-active-set"),
        (lambda: Constraints(**random_case(0, 150, 30, 0, False)), "numba-active-set"),
        (lambda: Constraints(**random_case(0, 150, 10, 0)), "numba-cholesky"),
        (lambda: sets.simplex(50), "numba-cholesky"),
        (lambda: sets.assignment(10), "numba-cholesky"),
    ],
)
def test_auto_picks_it_for_dense_rows_only(rows, engine):
    rows = rows()
    for choice in ("auto", "numba"):
        assert glinsat.solve(torch.randn(16, rows.n), rows, regularizer="euclidean", engine=choice).engine == engine


@pytest.mark.parametrize("equality_count", [0, 20])
def test_auto_leaves_it_the_samples_with_few_violated_rows(equality_count):
    rows = Constraints(**random_case(0, 200, 50, equality_count))
    scores = torch.randn(16, 200, dtype=torch.float64) * torch.tensor([0.1, 100.0]).repeat(8)[:, None]
    for samples, engine in ((scores[::2], "numba-active-set"), (scores[1::2], "numba-cholesky")):
        assert glinsat.solve(samples.float().repeat(2, 1), rows, regularizer="euclidean").engine == engine
    expected = value_and_gradient(scores, rows)
    for actual, forced in zip(value_and_gradient(scores.float(), rows, regularizer="euclidean"), expected):
        close(actual.double(), forced, 1e-4)


def test_forcing_it_where_it_cannot_run_raises():
    with pytest.raises(ValueError, match='needs regularizer="euclidean"'):
        glinsat.project(torch.zeros(3), sets.simplex(3), method="active-set")
    with pytest.raises(ValueError, match="no auxiliary variables"):
        glinsat.project(torch.zeros(3), sets.l1_ball(3, 1.0), **FORCED)
    with pytest.raises(glinsat.SizeLimitError, match="dense matrices"):
        glinsat.project(torch.zeros(20_000), sets.simplex(20_000), **FORCED)
