"""The standard form that an exported function builds equals the one that a call builds."""

import ctypes

import numpy as np
import pytest
import torch

from glinsat import Constraints, GLinSAT, sets
from glinsat._codegen.tracer import DOUBLE, INDEX
from glinsat._export import library
from glinsat._export.arrays import StoredArray, TracedArray
from glinsat._export.function import Function
from glinsat._runtime.cpu.scratch import allocate_aligned
from glinsat._runtime.host import compile_object, link_object


def build_in_traced_code(layer, scores, fields):
    """The operator's arguments. Those that depend on the scores or the fields come from compiled code."""
    library._register_namespace()
    code, outputs = Function("kernel", 1), {}
    traced = {
        name: StoredArray(code, array.shape, array.dtype, code.array(code.locate_constant(array), DOUBLE))
        for name, array in (fields | dict(scores=scores)).items()
    }
    arguments = layer._prepare(traced.pop("scores"), traced.pop("theta", None), None, traced).build_arguments(False)
    for index, argument in enumerate(arguments):
        if isinstance(argument, TracedArray):
            outputs[index] = np.empty(argument.shape)
            argument.store(code.array(code.convert(outputs[index].ctypes.data, code.integer), DOUBLE))
    code.builder.ret(INDEX(0))
    kernel, workspace = link_object(compile_object(str(code.module))), allocate_aligned(code.workspace_bytes)
    kernel.run(ctypes.c_void_p(workspace.ctypes.data))
    return [outputs.get(index, argument) for index, argument in enumerate(arguments)]


def assert_same_arguments(layer, fields):
    scores = np.random.default_rng(1).normal(size=layer.constraints.n)
    given = {name: torch.tensor(array, requires_grad=True) for name, array in fields.items()}
    expected = layer._prepare(torch.tensor(scores), given.pop("theta", None), None, given).build_arguments(False)
    for actual, own in zip(build_in_traced_code(layer, scores, fields), expected, strict=True):
        if isinstance(own, torch.Tensor):
            np.testing.assert_allclose(actual, own.detach(), rtol=1e-14, atol=1e-14)
        else:
            assert actual == own


@pytest.mark.parametrize("regularizer", ["binary", "shannon", "euclidean"])
@pytest.mark.parametrize(
    "names",
    ["A_le", "b_ge", "A_eq b_eq", "A_ge lower", "upper", "soft_le soft_eq", "theta A_le b_le lower upper soft_ge"],
)
def test_fields(regularizer, names):
    rng = np.random.default_rng(0)
    fields = dict(lower=-rng.random(7), upper=rng.random(7), theta=np.array(2.0))
    for kind, count in dict(le=3, ge=2, eq=1).items():
        fields |= {f"A_{kind}": rng.normal(size=(count, 7)), f"b_{kind}": rng.normal(size=count)}
        fields[f"soft_{kind}"] = 1 + rng.random(count)
    data = {name: array for name, array in fields.items() if name != "theta" and "soft" not in name}
    layer = GLinSAT(Constraints(**data), regularizer=regularizer, normalize_scores=True)
    fields["b_le"][0], fields["lower"][0], fields["upper"][0] = np.inf, 1e-18, 0.0  # they cross by a rounding
    assert_same_arguments(layer, {name: fields[name] for name in names.split()})


def test_auxiliary_variables_and_weights():
    layer = GLinSAT(sets.l1_ball(4, 2.0), regularizer="euclidean")
    assert_same_arguments(layer, dict(weights=np.arange(1.0, 5.0), upper=np.ones(8)))


def test_bounds_that_follow_the_marginals():
    layer = GLinSAT(sets.transport(np.ones(2), np.full(4, 0.5)))
    assert_same_arguments(layer, dict(b_eq=np.array([1.5, 0.5, 0.2, 0.3, 0.7, 0.8])))
