"""Compiled, exported and traced programs give the layer's answers, or are refused."""

import io
import shutil

import pytest
import torch
from torch.testing import assert_close

import glinsat
from glinsat import Constraints, GLinSAT, sets

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit:DeprecationWarning")
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
HALVES = [1, 1, 0, 0], [0, 0, 1, 1]


def with_gradient(function, scores):
    x = function(scores := scores.clone().requires_grad_())
    return x, *torch.autograd.grad(x, scores, torch.arange(4.0).expand_as(x))


@needs_compiler
def test_inductor_keeps_two_sets_of_one_shape_apart():
    """It builds each set's pattern in the graph, and reuses one buffer for both."""
    first, second = (Constraints(A_eq=row, b_eq=1, lower=0, upper=1) for row in HALVES)

    def twice(scores):
        return glinsat.project(glinsat.project(scores, first, 2.0), second, 2.0)

    compiled, scores = torch.compile(twice, fullgraph=True), torch.randn(3, 4)
    x, trained = compiled(scores), with_gradient(compiled, scores)
    assert_close(x[:, 2:].sum(1), torch.ones(3))
    assert_close((x, trained), (twice(scores), with_gradient(twice, scores)))


@pytest.mark.parametrize("options", [{}, dict(engine="torch"), dict(linear_solver="cg"), dict(method="active-set")])
def test_the_operator_sees_a_buffer_that_is_filled_again(options):
    """As a compiled graph does, forward and backward, with the pattern and the values."""
    boxes = [Constraints(A_eq=[k * a for a in row], b_eq=1, lower=0, upper=1) for k, row in enumerate(HALVES, 1)]
    scores, buffers = torch.rand(3, 4) / 4, None
    for layer in (GLinSAT(box, regularizer="euclidean", **options) for box in boxes):
        arguments = layer._prepare(scores, None, None, {}).build_arguments(True)[1:]
        buffers = buffers or [own.clone() if isinstance(own, torch.Tensor) else own for own in arguments]
        for buffer, own in zip(buffers, arguments):
            if isinstance(own, torch.Tensor):
                buffer.data.copy_(own)  # which leaves its version as it was
        found = with_gradient(lambda given, buffers=buffers: torch.ops.glinsat.solve(given, *buffers)[0], scores)
        assert_close(found, with_gradient(layer, scores))


@pytest.mark.parametrize("flat", [True, False])
def test_a_set_with_a_shape_exports_for_any_batch_size(flat):
    layer, shape = GLinSAT(sets.assignment(3)), (9,) if flat else (3, 3)
    program = torch.export.export(layer, (torch.randn(2, *shape),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    for batch in (1, 3, 9):
        scores = torch.randn(batch, *shape)
        assert_close(program.module()(scores), layer(scores))


class Deployed(torch.nn.Module):
    """It leaves the operator's optional arguments at their defaults once, and gives them all once."""

    def __init__(self):
        super().__init__()
        soft = Constraints(A_le=torch.ones(4), b_le=torch.tensor(0.1), soft_le=0.2, lower=0, upper=1)
        self.first, self.second = (
            GLinSAT(sets.assignment(2)),
            GLinSAT(soft, regularizer="euclidean", metric=torch.eye(4) + 0.1),
        )

    def forward(self, scores):
        return self.first(scores), self.first.solve(scores).x, self.second(scores)


@needs_compiler
def test_aot_inductor(tmp_path):
    model, scores = Deployed(), torch.randn(5, 4)
    program = torch.export.export(model, (torch.randn(2, 4),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    loaded = torch._inductor.aoti_load_package(package)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(loaded(scores), model(scores))


class Model(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.register_buffer("k", torch.tensor(2.0))
        self.layer = GLinSAT(sets.top_k(4, self.k), **options)

    def forward(self, scores, upper):
        return self.layer(scores) + self.layer(scores, upper=upper)


with_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has dropped TorchScript")


@with_torchscript
def test_a_traced_program_follows_its_inputs_and_buffers():
    model, stored = Model(), io.BytesIO()
    model(*(example := (torch.randn(2, 4), torch.ones(2, 4))))
    torch.jit.save(torch.jit.trace(model, example, check_trace=False), stored)
    loaded, inputs = torch.jit.load(io.BytesIO(stored.getvalue())), (torch.randn(5, 4), torch.rand(5, 4) + 0.5)
    model.k.fill_(1.0), loaded.k.fill_(1.0)
    assert_close(loaded(*inputs), model(*inputs))


@with_torchscript
def test_torchscript_refuses_what_it_cannot_record():
    with pytest.raises(ValueError, match='use backward="implicit"'):
        torch.jit.trace(Model(method="apdagd", backward="unrolled"), (torch.randn(2, 4), torch.ones(2, 4)))
    with pytest.raises(RuntimeError, match=r"torch\.export"):
        torch.jit.script(Model())


@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
@pytest.mark.parametrize("is_learned", [False, True], ids=["fast path", "learned data"])
def test_compiled_autograd_after_an_eager_forward_pass(is_learned):
    """Two layers of one shape share a compiled graph, and must not share their data."""
    torch.compiler.reset()
    for row in HALVES:
        total = torch.tensor(0.8, requires_grad=is_learned)
        layer, scores = GLinSAT(Constraints(A_eq=row, b_eq=total, lower=0, upper=1), 2.0), torch.randn(3, 4)
        inputs = [scores.requires_grad_(), *[total] * is_learned]
        expected = torch.autograd.grad(layer(scores).square().sum(), inputs)
        loss = layer(scores).square().sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
            loss.backward()
        assert_close([tensor.grad for tensor in inputs], expected)
