"""What earlier releases stored still opens, and what this one stores names nothing private."""

import copy
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch.testing import assert_close

import glinsat
from glinsat import Constraints, GLinSAT, sets
from glinsat._options import decode_options
from tests.scripts import run_script
from tests.stored.write import build_basic_models, build_models

STORED_DIRECTORY = Path(__file__).parent / "stored"
MODEL_NAMES = {"0.1.0": list(build_basic_models()), "format-1": list(build_models())}
STORED_MODELS = [(version, name) for version, names in MODEL_NAMES.items() for name in names]
OUTPUTS = {version: torch.load(STORED_DIRECTORY / version / "outputs.pt") for version in MODEL_NAMES}
SCORES = OUTPUTS["0.1.0"]["scores"]
CLOSE = dict(atol=1e-6, rtol=0)


def load_stored(version, name):
    return torch.load(STORED_DIRECTORY / version / name, weights_only=False)


class PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("glinsat") or (module == "glinsat" and name in glinsat.__all__), (module, name)
        return super().find_class(module, name)


def reloaded(value):
    return PublicOnly(io.BytesIO(pickle.dumps(value))).load()


@pytest.mark.parametrize(("version", "name"), STORED_MODELS)
def test_a_stored_model_gives_the_same_output_and_still_trains(version, name):
    for model in (load_stored(version, "models.pt")[name], reloaded(load_stored(version, "models.pt")[name])):
        assert_close(model(SCORES), OUTPUTS[version][name], **CLOSE)
        if parameters := list(model.parameters()):
            gradients = torch.autograd.grad(model(SCORES).square().sum(), parameters)
            assert all(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("name", ["buffer", "buffer_view", "buffer_theta", "buffer_bound", "sparse_buffer"])
def test_a_stored_model_still_follows_its_buffer(name):
    stored, expected = load_stored("format-1", "models.pt")[name], build_models()[name]
    for model in (stored, expected):
        model.k.mul_(0.75)
    assert_close(stored(SCORES), expected(SCORES), **CLOSE)
    assert not stored(SCORES).allclose(OUTPUTS["format-1"][name], atol=1e-3)


@pytest.mark.parametrize(("version", "name"), STORED_MODELS)
def test_a_stored_state_dict_loads(version, name):
    model, state = build_models()[name], load_stored(version, "state_dicts.pt")[name]
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            parameter += key in state
    model.load_state_dict(state)
    assert_close(model(SCORES), OUTPUTS[version][name], **CLOSE)


@pytest.mark.parametrize("version", MODEL_NAMES)
def test_a_stored_set_and_solution(version):
    (constraints, solution), expected = load_stored(version, "set_and_solution.pt"), OUTPUTS[version]["x"]
    assert_close(glinsat.project(SCORES, constraints, 2.0, warm_start=solution), expected, **CLOSE)
    assert_close(glinsat.project(SCORES, constraints & Constraints(lower=0, upper=1), 2.0), expected, **CLOSE)
    assert solution.ok.all() and solution.engine == "numba-cholesky" and not solution.excess_le.any()


@pytest.mark.parametrize("version", MODEL_NAMES)
def test_a_stored_exported_program(version):
    x, solution = torch.export.load(STORED_DIRECTORY / version / "exported.pt2").module()(SCORES)
    expected = OUTPUTS[version]
    assert_close((x, solution.x, solution.dual_eq), (expected["x"], expected["x"], expected["dual_eq"]), **CLOSE)


def test_a_stored_layer_for_the_triton_engine_opens_with_the_cuda_engine():
    layer = load_stored("format-1", "triton_layer.pt")
    assert layer.options.engine == "cuda" and decode_options("binary auto auto triton 0.0 0").engine == "cuda"
    assert_close(glinsat.project(SCORES, layer.constraints, layer.theta), OUTPUTS["format-1"]["triton"], **CLOSE)


def test_a_stored_bound_stays_per_sample():
    layer = load_stored("format-1", "per_sample_bound_layer.pt")
    assert_close(layer(SCORES), OUTPUTS["format-1"]["per_sample_bound"], **CLOSE)


def test_a_released_pickle_opens_before_glinsat_is_imported():
    run_script(
        "import sys, torch; torch.load(sys.argv[1], weights_only=False)", STORED_DIRECTORY / "0.1.0" / "models.pt"
    )


def everything():
    """A model with every kind of source."""
    model, parameter = torch.nn.Module(), lambda value: torch.nn.Parameter(torch.tensor(value))
    model.register_buffer("radius", torch.tensor(0.9))
    soft = Constraints(A_le=torch.eye(6)[:2], b_le=[parameter(0.1), 0.2], soft_le=parameter(0.5), lower=0, upper=1)
    rows = sets.l1_ball(6, model.radius) & soft & sets.transport(parameter([0.2, 0.4]), [0.2, 0.2, 0.2])
    model.layer = GLinSAT(rows, regularizer="euclidean", metric=torch.nn.Parameter(torch.eye(6) + 0.1))
    return model


@pytest.mark.parametrize("duplicate", [reloaded, copy.deepcopy])
def test_a_new_pickle_names_only_public_classes(duplicate):
    model, marginals = everything(), [0.1, 0.7, 0.1, 0.1, 0.6]
    solution = model.layer.solve(SCORES, b_eq=marginals)
    twin = duplicate(model)
    assert_close(twin.layer(SCORES, b_eq=marginals), solution.x)
    assert list(twin.state_dict()) == list(model.state_dict())
    twin.radius.fill_(0.7)
    assert_close((twin.layer.constraints.b_le[0].item(), model.layer.constraints.b_le[0].item()), (0.7, 0.9), **CLOSE)
    with torch.no_grad():
        assert_close(duplicate(model.layer.solve(SCORES, b_eq=marginals)).excess_le, solution.excess_le)


def test_a_layer_opens_without_running_foreign_code():
    stored = io.BytesIO()
    torch.save(build_models()["intersection"][1], stored)
    layer = torch.load(io.BytesIO(stored.getvalue()))
    assert_close(layer(SCORES), OUTPUTS["0.1.0"]["x"], **CLOSE)


def test_every_kind_of_source_opens_with_the_defaults_of_torch_load():
    supply = torch.nn.Parameter(torch.tensor([0.2, 0.4]))
    layers = [model[-1] for model in build_models().values()] + [everything().layer]
    layers.append(GLinSAT(sets.transport(supply, np.full(3, 0.2)) & sets.top_k(np.int64(6), [np.float32(0.6)])))
    layers.append(GLinSAT(sets.simplex(6), np.float64(2), regularizer="euclidean", metric=sp.eye_array(6) * 2))
    layers.append(GLinSAT(sets.top_k(6, supply[1]), regularizer="euclidean", weights=np.arange(1, 7)))
    for layer in layers:
        with torch.no_grad():
            solutions, stored = (layer.solve(SCORES), layer.solve(SCORES.numpy())), io.BytesIO()
        torch.save((layer, solutions, glinsat.Status.SOLVED), stored)
        loaded, loaded_solutions, status = torch.load(io.BytesIO(stored.getvalue()))
        assert torch.equal(loaded(SCORES), solutions[0].x) and status is glinsat.Status.SOLVED
        for actual, expected in zip(loaded_solutions, solutions):
            assert type(actual.x) is type(expected.x)
            assert_close((actual.x, actual.status, actual.excess_le), (expected.x, expected.status, expected.excess_le))


def test_per_sample_weights_of_format_1_stay_per_sample():
    state = GLinSAT(sets.assignment(2, 3), regularizer="euclidean").__getstate__()
    layer, weights = GLinSAT.__new__(GLinSAT), [[1.0], [4.0]]
    layer.__setstate__(state | dict(glinsat_format=1, theta=1.0, _buffers={}, _metric_sources=dict(weights=weights)))
    assert_close(layer(SCORES), glinsat.nearest(SCORES / torch.tensor(weights), layer.constraints), **CLOSE)


def test_a_newer_format_is_refused(monkeypatch):
    layer = GLinSAT(sets.simplex(6))
    for value in (layer, layer.constraints, layer.solve(SCORES)):
        with monkeypatch.context() as patch:
            patch.setattr("glinsat._format.FORMAT", 99)
            stored = pickle.dumps(value)
        with pytest.raises(ValueError, match=r"format 99.*Upgrade glinsat"):
            pickle.loads(stored)
