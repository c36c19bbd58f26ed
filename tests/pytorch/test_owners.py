"""A set looks up a module's buffer or Parameter, or a view of one, on each call. So it cannot go stale."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch.func import functional_call
from torch.nn import Module, Parameter
from torch.testing import assert_close

from glinsat import Constraints, GLinSAT, sets
from glinsat._torch import owners

SCORES = torch.tensor([0.3, -0.2, 0.1, 0.2, 0.0, 0.4], dtype=torch.float64)
OLD, NEW = torch.tensor([[1.0, 2, 1], [2, 1, 3]]), torch.tensor([[2.0, 1, 4], [1, 3, 2]])


def build_owner(is_parameter, values=OLD):
    owner = Module()
    owner.k = (Parameter if is_parameter else torch.nn.Buffer)(values.clone())
    return owner


def build_layer(k):
    """It reads `k` whole, and through a scalar, a strided view, a transpose, an expansion and a list."""
    rows = Constraints(A_le=k.view(1, 6), b_le=[k[1, 2]], lower=0, upper=k.T[1:, 0].expand(3, 2).T, shape=(2, 3))
    return GLinSAT(rows & Constraints(lower=-1, upper=k, shape=(2, 3)) & sets.top_k(6, k[1, 0]), k[0, 1])


class Model(Module):
    def __init__(self, is_parameter):
        super().__init__()
        self.k = build_owner(is_parameter).k
        self.layer = build_layer(self.k)

    def forward(self, scores):
        return self.layer(scores)


def load_new(model, **options):
    model.load_state_dict({"k": NEW.clone()}, strict=False, **options)
    return model


def assign_new(model):
    values = NEW.T.contiguous().T  # with other strides
    model.k = Parameter(values) if isinstance(model.k, Parameter) else values
    return model


CHANGES = {
    "load": load_new,
    "cast": lambda model: load_new(model.double()),
    "deepcopy": lambda model: load_new(copy.deepcopy(model).double()),
    "pickle": lambda model: load_new(pickle.loads(pickle.dumps(model)), assign=True),
    "to_empty": lambda model: load_new(model.to("meta").to_empty(device="cpu")),
    "assignment": assign_new,
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("is_parameter", [False, True], ids=["buffer", "parameter"])
def test_a_model_follows_its_tensor_and_the_views_of_it(is_parameter, name):
    model, reference = Model(is_parameter), NEW.clone().requires_grad_()
    assert_close(model(SCORES), build_layer(OLD)(SCORES))
    actual, expected = (changed := CHANGES[name](model))(SCORES), build_layer(reference)(SCORES)
    assert_close(actual, expected)
    if is_parameter:
        gradients = torch.autograd.grad(actual[0], changed.k), torch.autograd.grad(expected[0], reference)
        assert_close(*gradients, check_dtype=False)
    if changed is not model:
        assert_close(model(SCORES), build_layer(OLD)(SCORES))
    restored = Model(is_parameter)
    restored.load_state_dict(changed.state_dict())
    assert_close(restored(SCORES), expected)


@pytest.mark.parametrize("is_parameter", [False, True], ids=["buffer", "parameter"])
def test_compiled_exported_and_functional_calls_follow_the_views(is_parameter):
    model, expected = Model(is_parameter), build_layer(NEW)(SCORES)
    assert_close(functional_call(model, {"k": NEW}, SCORES), expected)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    compiled(SCORES)
    load_new(model)
    assert_close(compiled(SCORES), expected)
    assert_close(torch.export.export(model, (SCORES,)).module()(SCORES), expected)


def copy_with_parametrisation(owner):
    """torch copies such a module without `__setstate__`."""
    owner.weight = Parameter(torch.ones(2))
    return copy.deepcopy(torch.nn.utils.parametrize.register_parametrization(owner, "weight", torch.nn.Tanh()))


def forget_modules(owner):
    """As if the module were older than the import."""
    owners._registry.__init__()
    return owner


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda owner: pickle.loads(pickle.dumps(owner)), copy_with_parametrisation, forget_modules],
)
def test_a_set_finds_the_buffer_of_a_module_that_never_registered_it(duplicate):
    sets.top_k(6, torch.tensor(1.0))
    owner = duplicate(build_owner(False))
    constraints = sets.top_k(6, owner.k[0, 2]) & Constraints(lower=0, upper=owner.k, shape=(2, 3))
    load_new(owner.double())
    assert constraints.b_eq == 4 and constraints.upper.tolist() == [1] * 6


def test_models_that_were_built_from_one_tensor_each_follow_their_own_buffer():
    k, models = torch.tensor(2.0), [Module(), Module()]
    for model in models:
        model.register_buffer("k", k)
        model.layer = GLinSAT(sets.top_k(6, model.k))
    models[1].k = torch.tensor(3.0)
    assert [model.layer.constraints.b_eq for model in models] == [2, 3]


def test_a_buffer_that_is_itself_a_view():
    owner, data = Module(), torch.arange(12.0).view(3, 4)
    owner.register_buffer("k", data[1:, ::2].T)
    followed, constant = sets.top_k(20, owner.k[1, 0]), sets.top_k(20, data[1, 1])
    owner.double().k.add_(1)
    assert (followed.b_eq, constant.b_eq) == (7, 5)


def test_a_layer_is_no_owner_of_the_parameters_that_it_borrows():
    k = Parameter(torch.tensor(2.0))
    first, second = (GLinSAT(sets.top_k(6, k)) for _ in range(2))
    first.constraints = sets.top_k(6, Parameter(torch.tensor(3.0)))
    assert second.constraints.b_eq == 2


def test_a_view_of_a_parameter_adds_no_key_and_keeps_its_own_gradient():
    view = Parameter(torch.tensor([2.0, 1.0]))[0]
    layer = GLinSAT(sets.top_k(6, view))
    assert list(layer.state_dict()) == ["theta"]
    assert_close(torch.autograd.grad(layer(SCORES).sum(), view)[0], torch.tensor(1.0))


def test_what_cannot_be_followed_raises():
    owner = build_owner(False)
    with pytest.raises(ValueError, match="view of 'k' that is sparse or has another dtype"):
        owner.register_buffer("k", OLD.to(torch.complex64))
        sets.top_k(6, owner.k.real[0, 0])
    owner.k = OLD.clone()
    layer = GLinSAT(sets.top_k(6, owner.k[0, 0]))
    owner.k = OLD.T
    with pytest.raises(ValueError, match=r"shape has changed from \(2, 3\) to \(3, 2\)"):
        layer(SCORES)
    del owner.k
    with pytest.raises(ValueError, match="buffer 'k', which is gone"):
        layer(SCORES)


META_LAYERS = {
    "views": build_layer,
    "routing": lambda k: GLinSAT(sets.routing(2, 3, 1, k[0]) & sets.monotone(6, 0, 1), [2.0]),
    "transport": lambda k: GLinSAT(sets.transport([3, 4], k[0]), regularizer="shannon"),
    "flow": lambda k: GLinSAT(sets.flow([0, 0, 0, 1, 1, 2], [1, 2, 3, 2, 3, 3], [1, 0, 0, -1], k.flatten())),
    "l1_ball": lambda k: GLinSAT(sets.l1_ball(6, k[0, 1]) & sets.knapsack([k[0, 0], 1, 1, 1, 1, 1], 0.5)),
    "metric": lambda k: GLinSAT(sets.assignment(2, 3), regularizer="euclidean", metric=np.eye(6) + 0.1),
    "weights": lambda k: GLinSAT(sets.assignment(2, 3), regularizer="euclidean", weights=k),
    "scipy": lambda k: GLinSAT(Constraints(A_le=sp.eye_array(6), b_le=0.1, soft_le=k.view(6), lower=0, upper=1)),
}


@pytest.mark.parametrize("name", META_LAYERS)
@pytest.mark.parametrize("is_parameter", [False, True], ids=["buffer", "parameter"])
def test_a_model_built_on_the_meta_device(is_parameter, name):
    with torch.device("meta"):
        model = build_owner(is_parameter, torch.empty(2, 3))
        model.layer = META_LAYERS[name](model.k)
        assert model.layer(torch.empty(5, 6)).shape == (5, 6) and "GLinSAT" in repr(model)
    model.to_empty(device="cpu").k.data.copy_(NEW)
    assert len(list(model.parameters())) == is_parameter, "the layer's Parameter is still its owner's"
    assert_close(model.layer(SCORES), META_LAYERS[name](NEW)(SCORES))


def test_a_constant_tensor_on_the_meta_device_is_named():
    with torch.device("meta"):
        layer = GLinSAT(Constraints(A_eq=torch.ones(6), b_eq=1, lower=0, upper=1))
    with pytest.raises(ValueError, match="A_eq is on the meta device"):
        layer.to_empty(device="cpu")(SCORES)


def test_a_parameter_trains_through_a_view_that_autograd_refuses_after_an_edit():
    owner = build_owner(True, torch.tensor([2.0, 1.0]))
    layer, optimizer = GLinSAT(sets.top_k(6, owner.k.unbind()[0])), torch.optim.SGD(owner.parameters(), 0.25)
    for _ in range(20):
        optimizer.zero_grad()
        (layer(SCORES).sum() - 3).square().backward()
        optimizer.step()
    assert_close(owner.k.detach(), torch.tensor([3.0, 1.0]))


@pytest.mark.parametrize("is_parameter", [False, True], ids=["buffer", "parameter"])
def test_a_checkpoint_is_assigned_to_a_model_on_the_meta_device(is_parameter):
    def build_model():
        model = build_owner(is_parameter, torch.tensor(2.0))
        model.layer = GLinSAT(sets.top_k(6, model.k), model.k)
        return model

    with torch.device("meta"):
        model = build_model()
    model.load_state_dict(build_model().state_dict(), assign=True)
    model.k.data.fill_(3)
    assert_close(model.layer(SCORES), GLinSAT(sets.top_k(6, 3), 3)(SCORES))
    assert len(list(model.parameters())) == is_parameter
