"""Sets from CVXPY, against sets written by hand and against CVXPY's own solutions."""

import copy
import pickle
import sys

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch.testing import assert_close

import glinsat
from glinsat import Constraints, GLinSAT, Status

from_cvxpy = Constraints.from_cvxpy
RNG = np.random.default_rng(0)
WEIGHTS = RNG.normal(size=(2, 3, 4))


def fields_of(constraints):
    fields = {name: getattr(constraints, name) for name in ("A_le", "b_le", "A_eq", "b_eq", "lower", "upper")}
    return {name: field.to_dense().tolist() for name, field in fields.items() if field is not None}


def solved_by_cvxpy(objective, variable, model):
    cp.Problem(objective, model).solve(cp.CLARABEL, canon_backend="SCIPY", tol_gap_abs=1e-11, tol_gap_rel=1e-11)
    return torch.tensor(variable.value.toarray() if sp.issparse(variable.value) else variable.value)


def test_rows_keep_their_order_and_single_entries_become_bounds():
    X = cp.Variable((2, 2), nonneg=True)
    model = [cp.sum(X, axis=1) == 1, X.T @ [1, 2] <= [3, 4], X <= 1, 2 * X[0, 1] <= 1, X[1, 0] >= 0.25]
    constraints = from_cvxpy(X, [*model, X[0, 0] - X[1, 1] >= 0.5])
    rows = dict(A_le=[[1, 0, 2, 0], [0, 1, 0, 2], [-1, 0, 0, 1]], b_le=[3, 4, -0.5])
    rows |= dict(A_eq=[[1, 1, 0, 0], [0, 0, 1, 1]], b_eq=[1, 1], lower=[0, 0, 0.25, 0], upper=[1, 0.5, 1, 1])
    assert fields_of(constraints) == rows and constraints.shape == (2, 2) and X.value is None


def test_a_list_is_joined_and_other_variables_are_auxiliary():
    X, y, t = cp.Variable((2, 2), boolean=True), cp.Variable(bounds=[-1, np.inf]), cp.Variable(nonpos=True)
    constraints = from_cvxpy([y, X], [t + X[0, 1] == 2 * y])
    bounds = dict(lower=[-1, 0, 0, 0, 0, -np.inf], upper=[np.inf, 1, 1, 1, 1, 0])
    assert fields_of(constraints) == dict(A_eq=[[-2, 0, 1, 0, 0, 1]], b_eq=[0], **bounds)
    assert (constraints.n, constraints.auxiliary) == (5, 1)


@pytest.mark.parametrize("axis", [0, 1, 2, (0, 2)])
def test_sums_over_axes_of_a_cube(axis):
    X, point = cp.Variable((2, 3, 4)), RNG.normal(size=(2, 3, 4))
    totals, scale = cp.Parameter(point.sum(axis).shape), cp.Parameter((2, 3, 4), value=WEIGHTS)
    totals.value = RNG.normal(size=totals.shape)
    constraints = from_cvxpy(X, [cp.sum(cp.multiply(scale, X), axis=axis) == totals])
    assert_close(constraints.A_eq @ torch.tensor(point.ravel()), torch.tensor((WEIGHTS * point).sum(axis).ravel()))
    assert constraints.b_eq.tolist() == totals.value.ravel().tolist() and constraints.shape == (2, 3, 4)


@pytest.mark.parametrize("axis", [0, 1, -1, None])
def test_running_sums_stay_plain_rows(axis):
    X = cp.Variable((2, 3, 4))
    constraints = from_cvxpy(X, [cp.cumsum(X, axis=axis) == 0])
    np.testing.assert_allclose(constraints.A_eq.to_dense().numpy() @ WEIGHTS.ravel(), WEIGHTS.cumsum(axis).ravel())


def test_coefficients_that_cvxpy_misplaces_are_never_used():
    X = cp.Variable((3, 3), value=RNG.normal(size=(3, 3)))
    broadcast = cp.diag(X) + cp.diag(X[0])
    try:
        rows = from_cvxpy(X, [broadcast == 0]).A_eq
    except ValueError as refusal:
        assert "wrong coefficients" in str(refusal)
    else:
        np.testing.assert_allclose(rows.to_dense().numpy() @ X.value.ravel(), broadcast.value.ravel())


ATOMS = {
    "norm1": lambda X, P, s: [cp.norm1(X - P) <= s],
    "norm_inf": lambda X, P, s: [cp.norm_inf(X[0] - X[1]) <= s / 4],
    "abs": lambda X, P, s: [cp.abs(X - P) <= s / 4, cp.sum(X) == cp.sum(P)],
    "max and min": lambda X, P, s: [cp.max(X, axis=0) <= cp.min(X + P, axis=0) + 2 * s],
    "pos": lambda X, P, s: [s * cp.sum(cp.pos(X)) <= 1],
    "sum_largest": lambda X, P, s: [cp.sum_largest(X, 2) <= s],
    "matrix": lambda X, P, s: [s >= P @ X.T, cp.cumsum(X, axis=1) >= -s],
    "one entry": lambda X, P, s: [cp.multiply(P, X) <= s / 4, X[0] >= -s],
    "own auxiliary": lambda X, P, s: [cp.diff(X, axis=1) == (t := cp.Variable((2, 2), nonneg=True)), cp.sum(t) <= s],
}


def model_with(atom):
    X, P, s = cp.Variable((2, 3), bounds=[-2, 2]), cp.Parameter((2, 3), name="P"), cp.Parameter(nonneg=True)
    values = {P: torch.rand(3, 2, 3, dtype=torch.float64) - 0.5, s: 1 + torch.rand(3, dtype=torch.float64)}
    model = ATOMS[atom](X, P, s)
    return X, model, {used: values[used] for constraint in model for used in constraint.parameters()}


def with_sample(values, sample):
    for parameter, value in values.items():
        parameter.value = value[sample].numpy()


@pytest.mark.parametrize("atom", ATOMS)
def test_decode_reaches_the_optimum_of_cvxpy(atom):
    X, model, values = model_with(atom)
    scores = torch.randn(3, 2, 3, dtype=torch.float64)
    x = glinsat.decode(scores, from_cvxpy(X, model), integer=False, parameters=values)
    for sample in range(3):
        with_sample(values, sample)
        expected = solved_by_cvxpy(cp.Maximize(cp.sum(cp.multiply(scores[sample].numpy(), X))), X, model)
        assert_close(x[sample], expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("atom", ATOMS)
def test_the_nearest_point_and_its_gradients(atom):
    X, model, values = model_with(atom)
    constraints, y = from_cvxpy(X, model), torch.randn(3, 2, 3, dtype=torch.float64)

    def nearest(*given):
        return glinsat.nearest(y, constraints, parameters=dict(zip(values, given)), tol=1e-11)

    x = nearest(*values.values())
    for sample in range(3):
        with_sample(values, sample)
        assert_close(
            x[sample], solved_by_cvxpy(cp.Minimize(cp.sum_squares(X - y[sample].numpy())), X, model), atol=1e-5, rtol=0
        )
    assert torch.autograd.gradcheck(
        nearest, [value.requires_grad_() for value in values.values()], eps=1e-5, atol=1e-4, fast_mode=True
    )


@pytest.fixture
def floored():
    """A layer with Parameters in a row and in a bound, and the same layer written by hand."""
    w, floor, cap = cp.Variable(4, nonneg=True), cp.Parameter(name="floor"), cp.Parameter(4, name="cap")
    layer = GLinSAT(from_cvxpy(w, [cp.sum(w) == 1, w[0] + w[1] >= floor, 2 * w <= cap]), 2.0)
    scores = torch.randn(3, 4, dtype=torch.float64)

    def by_hand(floor, cap):
        rows = dict(A_eq=np.ones(4), b_eq=1, A_ge=[1, 1, 0, 0], b_ge=floor, lower=0, upper=cap / 2)
        return glinsat.project(scores, Constraints(**rows), 2.0)

    return layer, scores, floor, cap, by_hand


def test_parameters_by_object_by_name_and_by_value(floored):
    layer, scores, floor, cap, by_hand = floored
    caps, floors = 1 + torch.rand(3, 4, dtype=torch.float64), torch.tensor([0.2, 0.5, 0.7], dtype=torch.float64)
    assert_close(layer(scores, parameters={floor: floors, "cap": caps}), by_hand(floors[:, None], caps))
    with pytest.raises(ValueError, match="'floor' has no value"):
        layer(scores, parameters={cap: caps})
    for floor.value in (0.1, 0.6):
        assert_close(layer(scores, parameters={cap: caps}), by_hand(floor.value, caps))


def test_parameters_under_transforms(floored):
    layer, scores, floor, cap, by_hand = floored
    caps, floor.value = 1 + torch.rand(3, 4, dtype=torch.float64), 0.5

    def by_name(scores, caps):
        return layer(scores, parameters={"cap": caps})

    assert_close(torch.vmap(by_name)(scores, caps), by_hand(0.5, caps))
    assert_close(torch.func.jacfwd(by_name, 1)(scores, caps), torch.func.jacrev(by_hand, 1)(0.5, caps))
    assert torch.autograd.gradgradcheck(
        lambda caps: by_name(scores, caps), caps.clone().requires_grad_(), fast_mode=True
    )
    for function in (by_name, lambda scores, caps: layer(scores, parameters={cap: caps})):
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        for floor.value in (0.5, 0.7):
            assert_close(compiled(scores, caps), by_hand(floor.value, caps))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_keeps_its_parameters(floored, duplicate):
    layer, scores, floor, cap, by_hand = floored
    caps, floor.value = 1 + torch.rand(4, dtype=torch.float64), 0.5
    for key in (cap, "cap"):
        assert_close(duplicate(layer)(scores, parameters={key: caps}), by_hand(0.5, caps))
    assert b"cvxpy" not in pickle.dumps(layer) and b"_problem" not in pickle.dumps(layer)


def test_parameters_in_a_variables_bounds():
    top = cp.Parameter(2)
    constraints = from_cvxpy(cp.Variable(2, bounds=[-top, 2 * top + 1]), [])
    top.value = np.array([1.0, np.inf])
    assert fields_of(constraints) == dict(lower=[-1, -np.inf], upper=[3, np.inf])


def test_a_value_that_the_rows_cannot_take_fails_its_sample_alone():
    x, slope, side = cp.Variable(1, bounds=[-4, 4]), cp.Parameter(name="slope"), cp.Parameter(name="side")
    scale = cp.Parameter(name="scale", nonneg=True)
    values = dict(slope=[2, -2, 0, 0, np.nan, 2], side=[1, 1, 1, -1, 1, 1], scale=[1, 1, 1, 1, 1, -1])
    constraints = from_cvxpy(x, [slope * x <= side, scale * cp.abs(x) <= 3])
    x, status = glinsat.decode(
        torch.tensor([[1.0], [-1.0]]).repeat(3, 1), constraints, False, parameters=values, return_status=True
    )
    assert x[:3, 0].tolist() == [0.5, -0.5, 3] and status.tolist() == [0] * 3 + [Status.INVALID_INPUT] * 3
    with pytest.raises(ValueError, match=r"'scale'\] lacks the sign"):
        glinsat.decode(torch.ones(1), constraints, parameters=dict(slope=1, side=1, scale=-1))


def test_terms_that_only_cvxpy_can_compute_follow_their_values():
    x, p, q = cp.Variable(2, nonneg=True), cp.Parameter(name="p"), cp.Parameter(name="q")
    constraints = from_cvxpy(x, [x[0] <= p * q, x[1] / q <= 1, cp.sum(x) >= cp.exp(p)])
    for p.value, q.value in ((0.0, 2.0), (1.0, 4.0)):
        assert constraints.upper.tolist() == [p.value * q.value, q.value] and constraints.b_le == -np.exp(p.value)
    with pytest.raises(ValueError, match=r"cannot give 'p'.*one Parameter"):
        glinsat.decode(torch.ones(2), constraints, parameters={p: 1.0})


def test_soft_constraints():
    x, price = cp.Variable(2, bounds=[0, 4]), cp.Parameter(name="price")
    model = [x[0] <= 1, cp.sum(x) <= 7, cp.abs(x[1] - 2) <= 0.5]
    constraints = from_cvxpy(x, model, soft={model[0]: price, model[2]: 0.5})
    points = glinsat.decode(torch.tensor([[2.0, 1.0]] * 2), constraints, False, parameters={price: [3.0, 1.0]})
    assert points.tolist() == [[1, 4], [4, 3]]


def test_a_field_can_be_replaced_only_where_it_is_stored_as_written():
    w, scores = cp.Variable(3), torch.tensor([3.0, 2.0, 1.0])
    plain = [cp.sum(w) == 1, w >= 0, w <= 1, w[0] + w[1] <= 1]
    assert glinsat.decode(scores, from_cvxpy(w, plain), False, b_eq=1.5, b_le=0.75).tolist() == [0.75, 0, 0.75]
    rewritten = dict(b_ge=w[1] + w[2] >= 0.25, b_eq=w[0] - 1 == w[1])
    others = [w[1] + w[2] >= 0.25, w[0] <= 0.5, w[1] + w[2] + 1 <= 2, cp.norm1(w) <= 2]
    for name, constraint in [*rewritten.items(), *(("b_le", other) for other in others)]:
        with pytest.raises(ValueError, match="parameters="):
            glinsat.decode(scores, from_cvxpy(w, [*plain, constraint]), **{name: 0.5})


def test_bad_parameters_are_named(floored):
    layer, scores, _, cap, _ = floored
    for given, message in (
        ({"flor": 0.5}, "'flor', which is not a Parameter of this set; it has 'cap', 'floor'"),
        ({cp.Parameter(name="floor"): 0.5}, "not a Parameter of this set"),
        ({cap: np.ones(4), "cap": np.ones(4)}, "twice"),
        ({"floor": 0.5, "cap": np.ones(3)}, r"parameters\['cap'\] has shape \(3,\)"),
    ):
        with pytest.raises(ValueError, match=message):
            layer(scores, parameters=given)


def test_what_cannot_be_read_is_refused_with_its_text(monkeypatch):
    x = cp.Variable(3, name="x")
    for constraint in (
        cp.norm(x) <= 1,
        cp.norm1(x) >= 1,
        cp.abs(x) == 1,
        cp.exp(x) <= 2,
        1j * x == 0,
        cp.SOC(x[0], x[1:]),
    ):
        with pytest.raises(ValueError, match=r"constraints\[1\].*not linear") as refusal:
            from_cvxpy(x, [x >= 0, constraint])
        assert str(constraint) in str(refusal.value)
    with pytest.raises(ValueError, match="'PSD'"):
        from_cvxpy(x, [x[0] <= cp.Variable((2, 2), PSD=True)])
    with pytest.raises(ValueError, match="upper must be finite"):
        GLinSAT(from_cvxpy(x, [x >= 0]))
    monkeypatch.setitem(sys.modules, "cvxpy", None)
    with pytest.raises(ImportError, match="pip install cvxpy"):
        from_cvxpy(x, [])


@pytest.mark.parametrize("shape", [(5, 2), (2, 3, 2)])
def test_a_parameter_with_the_wrong_batch_is_named(shape):
    x, caps, total = cp.Variable(4), cp.Parameter(2, name="caps"), cp.Parameter(name="total")
    rows = Constraints.from_cvxpy(x, [x >= 0, x <= 1, x[:2] + x[2:] <= caps, cp.sum(x) <= total])
    given = dict(caps=torch.ones(shape), total=torch.ones(3))
    for call in (glinsat.project, glinsat.decode, lambda point, rows, **fields: rows.violation(point, **fields)):
        with pytest.raises(ValueError, match=r"parameters\['caps'\] has shape .* the batch \(3,\)"):
            call(torch.zeros(3, 4), rows, parameters=given)


STRUCTURES = {
    "symmetric": dict(shape=(3, 3), symmetric=True),
    "a batch of symmetric matrices": dict(shape=(2, 3, 3), symmetric=True),
    "diag": dict(shape=(3, 3), diag=True),
    "diag and nonneg": dict(shape=(3, 3), diag=True, nonneg=True),
    "sparsity": dict(shape=(3, 3), sparsity=([0, 1, 2, 2], [1, 1, 0, 2])),
}


@pytest.mark.filterwarnings("ignore:Reading from a sparse CVXPY")
@pytest.mark.parametrize("name", STRUCTURES)
def test_a_structured_variable_before_and_after_it_has_a_value(name):
    X = cp.Variable(**STRUCTURES[name])
    target, model = RNG.normal(size=X.shape), [cp.sum(X) == 1, cp.sum_largest(X, 2) <= 1.5, cp.abs(X) <= 0.9]
    before = from_cvxpy(X, model)
    expected = solved_by_cvxpy(cp.Minimize(cp.sum_squares(X - target)), X, model)
    for constraints in (before, from_cvxpy(X, model)):
        assert_close(glinsat.nearest(torch.tensor(target), constraints), expected, atol=1e-5, rtol=0)


def test_a_diagonal_variable_needs_bounds_only_on_its_diagonal_and_stays_diagonal():
    X, scores = cp.Variable((3, 3), diag=True), torch.randn(3, 3, dtype=torch.float64)
    constraints = from_cvxpy(X, [cp.diag(X) >= 0, cp.diag(X) <= 1])
    assert_close(glinsat.project(scores, constraints, 1.0), scores.diag().sigmoid().diag())
    assert_close(glinsat.nearest(scores, constraints, lower=-9, upper=9), scores.diag().diag())


def test_a_symmetric_auxiliary_variable():
    x, S = cp.Variable(2), cp.Variable((2, 2), symmetric=True)
    constraints = from_cvxpy(x, [x[0] == S[0, 1], x[1] == S[1, 0]])
    assert_close(glinsat.nearest(torch.tensor([1.0, 3.0]), constraints), torch.tensor([2.0, 2.0]))


def test_an_atom_that_needs_a_solver_is_refused_by_index():
    x, y = cp.Variable(3), cp.Variable(3)
    with pytest.raises(ValueError, match=r"constraints\[1\].*no linear form"):
        from_cvxpy(x, [x >= 0, cp.suppfunc(y, [y >= 0, y <= 1])(x) <= 0.5])
