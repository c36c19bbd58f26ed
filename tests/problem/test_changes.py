"""A change to a layer's data takes effect, or raises."""

import pickle
import shutil

import numpy as np
import pytest
import torch
from torch.nn import Parameter
from torch.nn.utils import parametrize
from torch.testing import assert_close

import glinsat
from glinsat import Constraints, GLinSAT, sets

BOX = dict(lower=0, upper=1)
SCORES = torch.tensor([0.3, -0.2, 0.1, 0.2], dtype=torch.float64)


def total(layer, **keywords):
    return round(layer(SCORES, **keywords).sum().item(), 6)


@pytest.mark.parametrize(
    "build",
    [
        lambda k: sets.top_k(4, [k]),
        lambda k: sets.top_k(4, (k,)) & sets.knapsack([1, 1, 1, 1], 9),
        lambda k: Constraints(A_eq=[[1, 1, 1, 1], [1, -1, 0, 0]], b_eq=(k, 0.0), **BOX),
    ],
)
def test_a_parameter_inside_a_list(build):
    k = Parameter(torch.tensor(1.0))
    layer = GLinSAT(build(k))
    assert total(layer) == 1 and list(layer.parameters()) == [k]
    k.data += 1
    assert total(layer) == 2
    assert_close(torch.autograd.grad(layer(SCORES).sum(), k)[0], torch.tensor(1.0))
    assert_close(torch.func.functional_call(layer, {"b_eq": torch.tensor(3.0)}, SCORES).sum().item(), 3.0)


def test_a_parameter_inside_a_matrix_or_a_bound():
    k = Parameter(torch.tensor(1.0))
    layer = GLinSAT(Constraints(A_eq=[[k, k, k, k]], b_eq=2, lower=0, upper=[k, 1, 1, 1]))
    k.data += 1
    assert total(layer) == 1 and layer.constraints.upper[0] == 2


def test_constants_beside_a_parameter_are_copied():
    demand, rest = np.array([0.5, 0.5]), torch.tensor(0.5)
    layer = GLinSAT(sets.transport([Parameter(torch.tensor(0.5)), rest], demand))
    demand[:], _ = 7, rest.fill_(9)
    assert total(layer) == 1


class Model(torch.nn.Module):
    def __init__(self, k):
        super().__init__()
        self.register_buffer("k", torch.tensor(k))
        self.register_buffer("row", torch.ones(4, 1))
        self.layer = GLinSAT(Constraints(A_eq=self.row.T, b_eq=[self.k], **BOX))

    def forward(self, scores):
        return self.layer(scores)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(Model(2.0).state_dict()),
        lambda model: model.load_state_dict(Model(2.0).state_dict(), assign=True),
        lambda model: model.double().load_state_dict(Model(2.0).state_dict()),
        lambda model: model.k.data.fill_(2),
        lambda model: setattr(model, "k", torch.tensor(2.0)),
        lambda model: model.row.mul_(0.5),
    ],
)
def test_a_buffer_of_the_model(change):
    model = Model(1.0)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert total(model) == total(compiled) == 1
    change(model)
    assert total(model) == total(compiled) == 2
    assert glinsat.decode(SCORES, model.layer.constraints).sum() == 2


def test_a_buffer_is_swapped_and_never_rounded():
    model = Model(1.001)
    assert_close(torch.func.functional_call(model, {"k": torch.tensor(3.0)}, SCORES).sum().item(), 3.0)
    assert total(model.bfloat16()) == 1.001


def test_compiled_code_can_still_assign_its_buffers():
    class Counter(Model):
        def forward(self, scores):
            self.k = self.k + 1
            return self.layer(scores)

    compiled = torch.compile(Counter(0.0), fullgraph=True, backend="eager")
    assert [total(compiled), total(compiled)] == [1, 2]


def test_theta_in_a_buffer():
    model = Model(1.0)
    model.layer = GLinSAT(sets.simplex(4), model.k, regularizer="shannon")
    model.double().load_state_dict(model.state_dict())
    model.k.mul_(3)
    assert_close(model(SCORES), (3 * SCORES).softmax(0))
    with pytest.raises(TypeError, match="inside a list"):
        model.layer.theta = [Parameter(torch.tensor(1.0))]


def test_theta_under_a_parametrisation():
    layer = GLinSAT(sets.simplex(4), 5.0, regularizer="shannon")
    layer(SCORES)
    del layer.theta
    layer.register_parameter("theta", Parameter(torch.tensor(3.0)))
    parametrize.register_parametrization(layer, "theta", torch.nn.Hardtanh(1, 2))
    layer.load_state_dict(layer.state_dict())
    for each in (layer, torch.compile(layer, fullgraph=True, backend="eager")):
        assert_close(each(SCORES), (2 * SCORES).softmax(0))


@pytest.mark.parametrize("name", ["b_eq", "A_le", "upper", "soft_eq", "weights", "regularizer", "tol", "shape"])
def test_an_assignment_that_would_change_nothing_raises(name):
    layer = GLinSAT(sets.simplex(4))
    with pytest.raises(AttributeError, match=f"layer.{name} cannot be assigned"):
        setattr(layer, name, 2.0)
    if hasattr(layer.constraints, name):
        with pytest.raises(AttributeError):
            setattr(layer.constraints, name, 2.0)


def test_assigning_a_set_replaces_its_parameters():
    layer, k = GLinSAT(sets.top_k(4, 1)), Parameter(torch.tensor(2.0))
    assert total(layer) == 1
    layer.constraints = sets.top_k(4, k)
    assert total(layer) == 2 and list(layer.parameters()) == [k]
    layer.constraints = sets.top_k(4, 3)
    assert total(layer) == 3 and not list(layer.parameters())
    with pytest.raises(ValueError, match="upper must be finite"):
        layer.constraints = Constraints(lower=0, upper=np.inf)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.load_state_dict(dict(theta=torch.tensor(1.0), b_eq=torch.tensor(2.0)), assign=True),
        lambda layer: setattr(layer, "b_eq", Parameter(torch.tensor(2.0))),
        lambda layer: parametrize.register_parametrization(layer, "b_eq", torch.nn.Hardtanh(2, 3)),
    ],
)
def test_the_layers_set_follows_its_parameters(change):
    first = sets.top_k(4, Parameter(torch.tensor(1.0)))
    layer = GLinSAT(first)
    change(layer)
    assert total(layer) == total(GLinSAT(layer.constraints)) == layer.constraints.b_eq == 2 and first.b_eq == 1


def test_new_marginals_bring_their_own_caps():
    uneven, row = torch.tensor([0.7, 0.3], dtype=torch.float64), dict(A_eq=[1, 0, 0, -1], lower=0, upper=0.65)
    for combine, before in ((lambda plans: plans, []), (lambda plans: Constraints(**row, b_eq=0.4) & plans, [0.4])):

        def replaced(marginal, combine=combine, before=before):
            sides = torch.cat([torch.tensor(before, dtype=torch.float64), marginal, marginal])
            return glinsat.project(SCORES, combine(sets.transport([0.5, 0.5], [0.5, 0.5])), 3.0, b_eq=sides)

        def rebuilt(marginal, combine=combine):
            return glinsat.project(SCORES, combine(sets.transport(marginal, marginal)), 3.0)

        along = (torch.tensor([1.0, 1.0 - 2 * (not before)], dtype=torch.float64),)
        assert_close(*(torch.func.jvp(function, (uneven,), along) for function in (replaced, rebuilt)))
    with pytest.raises(ValueError, match="pass the bounds too"):
        glinsat.project(SCORES, sets.transport(uneven, uneven), A_eq=[1, 1, 1, 1], b_eq=1)


def test_plain_calls_follow_theta_options_and_shapes():
    simplex = sets.simplex(4)
    layer = GLinSAT(simplex, regularizer="shannon")
    for theta in (1.0, 2.0, 2.0):
        layer.theta = theta
        assert_close(layer(SCORES), (theta * SCORES).softmax(0))
        assert_close(glinsat.project(SCORES, simplex, theta, regularizer="shannon"), (theta * SCORES).softmax(0))
        assert not glinsat.project(SCORES, simplex, theta).allclose(layer(SCORES))
    with pytest.raises(ValueError, match="4 variables"):
        layer(SCORES[:3])


def test_the_default_theta_gives_softmax_and_the_projection():
    coherent, point = Constraints(A_eq=[1, -1, -1], b_eq=0, lower=0, upper=np.inf), torch.tensor([3.0, 1, 2])
    assert_close(glinsat.project(point, coherent, regularizer="euclidean"), point, atol=1e-4, rtol=0)
    assert_close(glinsat.solve(SCORES, sets.simplex(4), regularizer="shannon").x, SCORES.softmax(0))
    assert [GLinSAT(sets.simplex(2), regularizer=name).theta for name in ("binary", "shannon", "euclidean")] == [
        10,
        1,
        1,
    ]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_annealing_does_not_recompile(backend):
    if backend == "inductor" and not shutil.which("g++"):
        pytest.skip("inductor needs a C++ compiler")
    torch.compiler.reset()
    rows = sets.assignment(2)
    layer = GLinSAT(rows)
    assigned = torch.compile(layer, fullgraph=True, backend=backend)
    given = torch.compile(lambda scores, theta: glinsat.project(scores, rows, theta), fullgraph=True, backend=backend)
    assigned(SCORES), given(SCORES, 0.5), given(SCORES, 0.7)  # torch takes a float as an input once it has changed
    with torch.compiler.set_stance("fail_on_recompile"):
        for theta in np.arange(1, 12) / 0.7:
            layer.theta = theta
            assert_close(assigned(SCORES), layer(SCORES))
            assert_close(given(SCORES, float(theta)), layer(SCORES))


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=["coo", "csr"])
def test_a_compiled_model_follows_a_sparse_buffer(layout):
    def model(rows):
        own = torch.nn.Sequential()
        own.register_buffer("A", torch.tensor(rows).to_sparse(layout=layout))
        return own.append(GLinSAT(Constraints(A_eq=own.A, b_eq=1, lower=0, upper=1), 1.0))

    first, second = model([[1.0, 1, 0, 0], [0, 0, 1, 2]]), model([[1.1, 3, 0, 0], [0, 0, 1, 1]])
    scores, duplicated = torch.randn(3, 4), pickle.loads(pickle.dumps(first))
    compiled, compiled_duplicate = (
        torch.compile(own, fullgraph=True, backend="aot_eager") for own in (first, duplicated)
    )
    assert_close(before := compiled(scores), first(scores))
    first.load_state_dict(second.state_dict())
    assert_close(compiled(scores), second(scores))
    assert_close(compiled_duplicate(scores), before)
    assert torch.equal(second(scores), second.half()(scores))  # a cast does not round it
    first.A = torch.ones(2, 4).to_sparse(layout=layout)
    with pytest.raises(ValueError, match="sparse buffer 'A'"):
        compiled(scores)
