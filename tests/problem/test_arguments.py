"""The forms that arguments may take, and the errors for those that they may not."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch.testing import assert_close

import glinsat
from glinsat import Constraints, GLinSAT, sets

MATRIX = np.array([[1, 1, 0, 0], [0, 1, 1, 1]])
BOX = dict(lower=0, upper=1)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        lambda A: A.astype(bool),
        lambda A: A.astype(">f4"),
        lambda A: np.asfortranarray(A[::-1])[::-1],
        lambda A: [torch.tensor(row) for row in A],
        lambda A: torch.tensor(A).half(),
        lambda A: torch.tensor(A)[None],
        lambda A: torch.tensor(A).to_sparse(),
        lambda A: torch.tensor(A).to_sparse_csr(),
        lambda A: torch.tensor(A).float().to_sparse_csc(),
        lambda A: torch.tensor(A).expand(3, 2, 4).to_sparse(),
        lambda A: sp.coo_array((np.full(10, 0.5), tuple(np.tile(index, 2) for index in A.nonzero()))),
        sp.lil_matrix,
        sp.dia_array,
        sp.dok_array,
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse CS")
def test_every_form_of_a_matrix(convert):
    scores = torch.randn(3, 4)
    truth = glinsat.project(scores, Constraints(A_le=MATRIX, b_le=[1, 1], **BOX))
    assert_close(glinsat.project(scores, Constraints(A_le=convert(MATRIX), b_le=1, **BOX)), truth)
    assert_close(glinsat.project(scores, Constraints(**BOX), A_le=convert(MATRIX), b_le=1), truth)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (1,), (2, 3), (2, 1, 17)])
def test_any_batch_shape(route, shape):
    scores = torch.randn(4, *shape).movedim(0, -1).requires_grad_()  # not contiguous
    totals = 1 + torch.rand(*shape[-1:], 1)
    solution = glinsat.solve(scores, sets.simplex(4), torch.ones(shape), b_eq=totals, **route)
    solution.x.sum().backward()
    assert solution.x.shape == scores.grad.shape == scores.shape and solution.dual_le.shape == (*shape, 0)
    assert solution.status.shape == solution.violation.shape == solution.iterations.shape == shape
    assert_close(solution.x.sum(-1), totals[..., 0].expand(shape), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_solved_and_returned_in_float32(route, dtype):
    scores = torch.randn(3, 9).to(dtype).requires_grad_()
    with torch.autocast("cpu", dtype):
        x = glinsat.project(scores, sets.assignment(3), 2.0, upper=torch.ones(9, dtype=dtype), **route)
        x.square().sum().backward()
    assert_close(x, glinsat.project(scores.float(), sets.assignment(3), 2.0, **route))
    assert scores.grad.dtype == dtype


def test_constant_data_is_copied():
    upper = torch.ones(3, dtype=torch.float64)
    constraints = Constraints(lower=0, upper=upper)
    upper.zero_(), constraints.upper.zero_()
    assert_close(glinsat.project(torch.zeros(3), constraints), torch.full((3,), 0.5))


def test_a_set_first_used_in_inference_mode_still_trains(route):
    with torch.inference_mode():
        layer = GLinSAT(sets.top_k(7, 3), 1.0, **route)
        layer(torch.randn(7), A_eq=torch.ones(7))
    scores, row = torch.randn(7, requires_grad=True), torch.ones(7, requires_grad=True)
    (layer(scores)[0] + layer(scores, A_eq=row)[0]).backward()
    assert scores.grad[0] > 0 and row.grad.any()


@pytest.mark.parametrize(
    "fields, error, message",
    [
        (dict(upper=1), TypeError, "lower"),
        (dict(A_le=MATRIX, **BOX), ValueError, "A_le was given without b_le"),
        (dict(b_eq=1, **BOX), ValueError, "b_eq was given without A_eq"),
        (dict(A_ge=MATRIX, b_ge=[1, 2, 3], **BOX), ValueError, r"b_ge has shape \(3,\).*\(2, 4\)"),
        (dict(A_eq=MATRIX, b_eq=1, lower=[0, 0], upper=1), ValueError, r"lower has shape \(2,\).*A_eq"),
        (dict(A_eq=MATRIX, b_eq=np.ones((3, 2)), lower=np.zeros((5, 4)), upper=1), ValueError, "batch axes"),
        (dict(A_eq=[[1, 2], [3]], b_eq=1, **BOX), ValueError, "A_eq is ragged"),
        (dict(A_eq=3, b_eq=1, **BOX), ValueError, "A_eq must be a matrix"),
        (dict(A_eq="rows", b_eq=1, **BOX), TypeError, "A_eq must hold real numbers"),
        (dict(A_eq=MATRIX * 1j, b_eq=1, **BOX), TypeError, "A_eq"),
        (dict(A_eq=[[1, np.nan]], b_eq=1, **BOX), ValueError, "A_eq holds NaN"),
        (dict(A_eq=MATRIX, b_eq=np.inf, **BOX), ValueError, "b_eq holds an infinite"),
        (dict(lower=[0, 2], upper=1), ValueError, r"lower exceeds upper at variables \[1\]"),
        (dict(lower=[0, None], upper=1), TypeError, "lower"),
    ],
)
def test_malformed_constraints(fields, error, message):
    with pytest.raises(error, match=message):
        Constraints(**fields)


@pytest.mark.parametrize(
    "keywords, error, message",
    [
        (dict(scores=[0.0] * 4), TypeError, "scores must be a torch tensor or a NumPy array"),
        (dict(scores=torch.ones(4, dtype=torch.int64)), TypeError, "scores"),
        (dict(scores=torch.ones(3, 5)), ValueError, r"scores has shape \(3, 5\).*4 variables"),
        (dict(scores=torch.ones(())), ValueError, "scores has shape"),
        (dict(constraints={}), TypeError, "constraints must be"),
        (dict(b_eq=torch.ones(3)), ValueError, r"b_eq has shape \(3,\).*\(batch, 1\)"),
        (dict(b_eq=torch.ones(2, 3, 1)), ValueError, "b_eq.*without enlarging"),
        (dict(upper=np.inf), ValueError, "upper"),
        (dict(theta=0), ValueError, "theta must be positive"),
        (dict(theta=torch.tensor([1.0, -1, 1])), ValueError, "theta is not positive"),
        (dict(theta=torch.ones(3, 1)), ValueError, r"theta has shape \(3, 1\)"),
        (dict(theta="10"), TypeError, "theta"),
        (dict(tol=-1.0), ValueError, "tol"),
        (dict(max_iter=2.5), TypeError, "max_iter"),
        (dict(method="newton"), ValueError, "method must be one of"),
        (dict(tolerance=1e-3), TypeError, "tolerance"),
        (dict(backward="unrolled"), ValueError, "apdagd"),
        (dict(method="apdagd", regularizer="shannon"), ValueError, "smooth"),
        (dict(engine="numba", linear_solver="cg"), ValueError, "engine"),
        (dict(warm_start=torch.ones(3, 4)), TypeError, "warm_start"),
    ],
)
def test_malformed_calls(keywords, error, message):
    with pytest.raises(error, match=message):
        glinsat.project(**dict(scores=torch.ones(3, 4), constraints=sets.simplex(4)) | keywords)


def test_infinite_bounds_need_a_regulariser_that_allows_them():
    with pytest.raises(ValueError, match=r"upper must be finite.*shannon"):
        GLinSAT(Constraints(lower=0, upper=np.inf))
    with pytest.raises(ValueError, match=r"lower must be finite.*euclidean"):
        GLinSAT(Constraints(lower=-np.inf, upper=1), regularizer="shannon")
    scores = torch.tensor([[0.0], [torch.inf], [1e3]])
    solution = glinsat.solve(scores, Constraints(lower=0, upper=np.inf), regularizer="shannon")
    assert solution.ok.tolist() == [True, False, False] and solution.x.isfinite().all()


@pytest.mark.parametrize("empty", [torch.Tensor(), [], np.zeros((0, 3)), torch.nn.Parameter(torch.Tensor())])
def test_an_empty_block_is_absent(empty):
    scores, side = torch.randn(2, 3), empty[:, 0] if isinstance(empty, np.ndarray) else empty
    expected, none = glinsat.project(scores, sets.simplex(3)), dict(A_le=empty, b_le=side)
    assert_close(
        glinsat.project(scores, Constraints(A_eq=[1, 1, 1], b_eq=1, **none, **BOX) & Constraints(**BOX)), expected
    )
    assert_close(glinsat.project(scores, sets.simplex(3) & sets.knapsack([1, 2, 3], 2), **none), expected)


@pytest.mark.parametrize(
    "rounding, build, fields",
    [
        (0.0, lambda: sets.transport([1, 2], np.array([1.5, 1.5])) & Constraints(lower=0, upper=torch.ones(4)), {}),
        ([2**-24] * 2 + [0] * 2, lambda: sets.transport(torch.ones(2), np.ones(2)), {}),
        ([0, 2**-24], lambda: sets.knapsack([1] * 4, 3) & sets.top_k(4, [np.float32(1)]), {}),
        (
            [2**-11, 2**-24],
            lambda: sets.top_k(4, torch.nn.Parameter(torch.ones(1).half())) & sets.top_k(4, torch.ones(1)),
            {},
        ),
        (2**-8, lambda: sets.simplex(4), dict(b_eq=[torch.tensor(1).bfloat16()])),
        (0.0, lambda: sets.top_k(4, torch.ones(1)), dict(b_eq=torch.tensor(1))),
    ],
)
def test_the_rounding_of_right_hand_sides_is_tracked(rounding, build, fields):
    actual = GLinSAT(build())._prepare(torch.zeros(4), None, None, fields).form.rounding
    np.testing.assert_array_equal(actual, rounding)


@pytest.mark.parametrize("dtype, returned", [("f4", "f4"), (">f8", "f8"), ("f2", "f4"), ("i8", "f8")])
def test_numpy_scores_give_numpy_results(dtype, returned):
    scores, rows = np.arange(12).reshape(2, 2, 3).astype(dtype)[::-1], sets.assignment(2, 3)
    layer = GLinSAT(rows, torch.nn.Parameter(torch.tensor(0.5)))
    solution = layer.solve(scores, warm_start=layer.solve(scores))
    expected = layer(torch.tensor(scores.astype(returned))).detach().numpy()
    for x in (solution.x, layer(scores), glinsat.project(scores, rows, 0.5)):
        assert type(x) is np.ndarray and x.dtype == returned and np.allclose(x, expected, atol=1e-4)
    names = "dual_le", "dual_eq", "status", "ok", "violation", "iterations", "auxiliary", "excess_le"
    others = (
        rows.violation(expected),
        glinsat.nearest(scores, rows),
        glinsat.fenchel_young_loss(layer, scores, expected),
    )
    assert {type(array) for array in (*others, *(getattr(solution, name) for name in names))} == {np.ndarray}
    assert solution.ok.all() and solution.engine


@pytest.mark.parametrize("shape", [(2, 3), (1, 6), (6, 1), (1, 2, 3)])
@pytest.mark.parametrize("batch", [(), (4,), (4, 2)])
def test_shaped_scores_and_bounds(shape, batch):
    scores, upper = torch.randn(*batch, 6), 0.5 + torch.rand(*batch, 6)
    row, shaped = dict(A_eq=np.ones(6), b_eq=2, lower=0), lambda flat: flat.unflatten(-1, shape)
    expected = glinsat.project(scores, Constraints(**row, upper=upper))
    rows = Constraints(**row, upper=torch.nn.Parameter(shaped(upper)), shape=shape) & Constraints(lower=0, upper=9)
    assert_close(glinsat.project(scores, rows), expected)
    assert_close(glinsat.project(shaped(scores), rows), shaped(expected))
    assert_close(
        glinsat.solve(shaped(scores), Constraints(**row, upper=1, shape=shape), upper=shaped(upper)).x, shaped(expected)
    )
    assert rows.shape == shape and rows.violation(shaped(expected)).max() < 1e-4


def test_marginals_rounded_to_float32_are_solved_beside_float64_scores():
    supply, demand = torch.randn(2, 16, 5).softmax(-1)
    plans = glinsat.project(torch.randn(16, 5, 5, dtype=torch.float64), sets.transport(supply, demand))
    assert_close((plans.sum(-1), plans.sum(-2)), (supply.double(), demand.double()), atol=0, rtol=1e-6)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float32])
def test_duplicate_scipy_entries_are_summed_as_scipy_sums_them(dtype):
    values, columns = np.ones(4, dtype), [0, 0, 1, 2]
    for matrix in (sp.coo_array((values, ([0] * 4, columns))), sp.csr_array((values, columns, [0, 4]))):
        assert Constraints(A_eq=matrix, b_eq=1, lower=0, upper=1).A_eq.to_dense().tolist() == matrix.toarray().tolist()
        assert matrix.nnz == 4, "the caller's array is unchanged"
