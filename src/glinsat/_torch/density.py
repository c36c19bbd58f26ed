"""The density of a layer's output on tensors: its arguments, and its place in autograd."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from glinsat._arrays import is_tracing
from glinsat._call import FRONTENDS, Call
from glinsat._entries import join
from glinsat._host_call import as_rows
from glinsat._planner.solver import DOUBLE_TOL, SINGLE_TOL
from glinsat._planner.structures import mark_constant, memoise
from glinsat._sampling.density import Density
from glinsat._sampling.hull import FlatForm
from glinsat._sampling.limits import find_binding_limit
from glinsat._sampling.terms import BINARY, SHANNON
from glinsat._torch.arrays import TORCH
from glinsat._torch.first_order import APDAGD_TOL
from glinsat._torch.layer import GLinSAT

_INPUTS = "scores", "deviation", "scale", "theta", "values", "rhs", "lower", "upper"
_DEFAULT_TOL = {torch.float32: SINGLE_TOL, torch.float64: DOUBLE_TOL}
_WEIGHT_TOLERANCE = 100  # the relative error that a weight may keep, in units of `tol`; the value's is about its square


class Answer(NamedTuple):
    """Scores, with an estimate of the layer's answer for them that carries no gradient."""

    scores: Tensor
    dual: Tensor
    reduced: Tensor


def prepare_density(layer: GLinSAT, loc: Tensor, theta: Any, fields: dict[str, Any]) -> Call:
    """The layer's call for `loc`. Where all else is constant, the layer memoises it, with its solve bound."""
    buffer: Any = layer._get_constant_theta() if theta is None and not fields else None
    is_constant = buffer is not None and buffer.is_cpu and layer.options.backward == "implicit"
    key: Any = is_constant and not layer.options.normalize_scores and FRONTENDS[TORCH.name].get_cache_key(loc)
    if key and (known := layer._calls.get(key := ("density", key, buffer.item()))):
        flat_shape, constants = known
        return Call(loc, loc if loc.shape == flat_shape else loc.reshape(flat_shape), *constants)
    call = layer._prepare(loc, theta, None, fields)
    _check_has_density(call)
    if key and TORCH.can_cache(call.theta) and (call.scores.dtype, call.scores.device) == (loc.dtype, loc.device):
        with TORCH.constant_scope():
            call = call._replace(theta=call.theta.clone())
            arguments = call.build_arguments(True)
        mark_constant(*arguments[1:])
        call = call._replace(bound_solve=FRONTENDS[TORCH.name].bind(arguments, True))
        layer._calls[key] = call.scores.shape, call[2:]
    return call


def _check_has_density(call: Call) -> None:
    form = call.form
    if form.costs is not None:
        raise ValueError("PolytopeNormal takes a set with neither auxiliary variables nor soft rows")
    cause = "the output is on the set's boundary with a positive probability, and so has no density"
    if call.options.regularizer == "euclidean":
        raise ValueError(f'Under regularizer="euclidean" {cause}. Use "binary"')
    if call.options.regularizer == "shannon":
        batch = call.scores.shape[:-1]
        if limit := memoise("binding limit", _get_data(call), lambda: find_binding_limit(_flatten(call, batch))):
            raise ValueError(f'{limit} can bind. Under regularizer="shannon" {cause}. Use "binary"')


def run_layer(call: Call, scores: Tensor) -> tuple[Tensor, Answer]:
    bound_solve = call.bound_solve if scores.shape == call.scores.shape else None
    x, dual, reduced, *_ = call._replace(scores=scores, bound_solve=bound_solve).run(True)
    return x, Answer(scores, dual.detach(), reduced.detach())


@torch.no_grad()
def is_in_set(call: Call, x: Tensor) -> Tensor:
    """Whether each point is within `tol` of every row and bound, relative to its size or to the set's."""
    form, count, tol = call.form, call.form.count, _get_tolerance(call, x)
    x, lower, upper = x.double(), form.lower[..., :count], form.upper[..., :count]
    norms = _multiply_rows(call, form.values.square(), x.new_ones(count)).sqrt()
    distances = join([(form.rhs.abs() / norms).nan_to_num(0.0, 0.0), x.new_zeros(1)]).amax(-1, keepdim=True)
    set_scale = (upper - lower).amax(-1, keepdim=True).minimum(distances.where(distances > 0, math.inf))
    scale = x.abs().amax(-1, keepdim=True).maximum(set_scale.nan_to_num(0.0, 0.0))
    lower, upper = upper.where(call.scores == math.inf, lower), lower.where(call.scores == -math.inf, upper)
    slack, slack_count = form.compute_row_slack(x), sum(form.counts[:2])
    violation = join([-slack[..., :slack_count], slack[..., slack_count:].abs()])
    row_scale = _multiply_rows(call, form.values.abs(), x.abs()) + form.rhs.abs() + norms * scale
    is_in_box = (x.isfinite() & ((lower - x).maximum(x - upper) <= tol * scale)).all(-1)
    return is_in_box & (violation <= tol * row_scale).all(-1)


def invert_layer(call: Call, x: Tensor, known: Answer | None) -> Answer:
    """The regulariser's gradient, as scores for which the layer returns `x`. `known` may give its values exactly.

    A distance to a bound counts as at least the rounding of `x`.
    """
    form, count = call.form, call.form.count
    if known and not any(tensor.requires_grad for tensor in (x, call.theta, *form[:4])):
        return known._replace(scores=known.scores.detach())
    precision = torch.finfo(x.dtype if x.is_floating_point() else call.scores.dtype)
    point, is_binary = x.double().nan_to_num(0.0, 0.0, 0.0), call.options.regularizer == "binary"
    size, coefficients = point.detach().abs(), form.get_added_columns()[1]
    slack_count = coefficients.shape[-1]
    if slack_count:
        row_size = _multiply_rows(call, form.values.detach().abs(), size)
        size = join([size, row_size[..., :slack_count] / coefficients])
        point = join([point, form.compute_row_slack(point)[..., :slack_count] / coefficients])
    width = form.upper - form.lower
    is_free = (width > 0) & (is_binary or torch.arange(width.shape[-1], device=x.device) < count)
    width = width.where(is_free & is_binary, 1.0)
    error = precision.eps / 4 * size + precision.tiny
    z = (point - form.lower).maximum(error).log()
    if is_binary:
        z = z - (form.upper - point).maximum(error + torch.finfo(width.dtype).eps / 4 * width.detach()).log()
    if known:
        z = (known.reduced * call.theta * width).detach() + (z - z.detach())
    reduced = z.where(is_free, 0.0) / (call.theta * width)
    dual = torch.nn.functional.pad(reduced[..., count:] / coefficients, (0, form.counts[2]))
    scores = (reduced - form.matrix.rmatvec(dual))[..., :count] if slack_count else reduced
    return Answer(scores, dual.detach(), reduced.detach())


def compute_log_density(
    call: Call, answer: Answer, deviation: Tensor, scale: Tensor, is_inside: Tensor | None
) -> Tensor:
    """`call.scores` is the scores' mean, and `deviation` is their distance from it."""
    inputs = answer.scores, deviation, scale, call.theta, *call.form[:4]
    needed = [name for name, tensor in zip(_INPUTS, inputs) if tensor.requires_grad and torch.is_grad_enabled()]
    apply = _LogDensity.apply if is_tracing() else _EagerLogDensity.apply
    apply = torch.compiler.disable(apply) if torch.compiler.is_compiling() else apply
    constants = call.scores.detach(), call.form.pattern, answer.dual, answer.reduced, is_inside
    return apply(*inputs, *constants, _Settings(call, needed))[0]


class _Settings:
    """Unlike a tuple, it is opaque to `torch.func`."""

    def __init__(self, call: Call, needed: list[str]) -> None:
        self.call, self.needed = call, needed


class _LogDensity(torch.autograd.Function):
    """Computed on the host. The needed gradients are outputs too, so that differentiating them again raises."""

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        scores, deviation, scale, theta, *data, loc, pattern, dual, reduced, is_inside, settings = arguments
        call, batch = settings.call, reduced.shape[:-1]
        call = call._replace(form=call.form._make((*data, pattern, *call.form[5:])))
        kind, loc = BINARY if call.options.regularizer == "binary" else SHANNON, _as_rows(loc, batch)
        dtype = loc.dtype
        if np.isinf(loc).any():
            density = Density(kind, _flatten(call, batch), dtype, loc)
        else:
            key = "density", kind, batch if any(array.dim() > 1 for array in data) else None
            density = memoise(key, _get_data(call), lambda: Density(kind, _flatten(call, batch), dtype))
        arrays = [_as_rows(tensor, batch, True).astype(dtype, copy=False) for tensor in (scores, reduced, deviation)]
        arrays += [_as_rows(dual, batch, True), _as_rows(scale, batch), _as_rows(theta, batch)]
        mask: Any = True if is_inside is None else is_inside.numpy(force=True).reshape(-1)
        options: tuple[Any, ...] = *arrays, mask, _WEIGHT_TOLERANCE * _DEFAULT_TOL[call.scores.dtype], settings.needed
        value, gradients = density.evaluate(*options)
        results = [_as_tensor(value if is_inside is None else np.where(mask, value, -math.inf), batch, call.scores)]
        for name in settings.needed:
            gradient = gradients[name] if is_inside is None else np.where(mask[:, None], gradients[name], 0.0)
            results.append(_as_tensor(gradient, (*batch, gradient.shape[1]), arguments[_INPUTS.index(name)]))
        return tuple(results)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, outputs: Any) -> None:
        ctx.needed = inputs[-1].needed
        ctx.save_for_backward(*outputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *second_order: Tensor | None) -> Any:
        if any(cotangent is not None for cotangent in second_order):
            raise NotImplementedError("PolytopeNormal.log_prob has first derivatives only")
        weight = 0.0 if upstream is None else upstream.unsqueeze(-1)
        gradients = {name: gradient * weight for name, gradient in zip(ctx.needed, ctx.saved_tensors)}
        return *map(gradients.get, _INPUTS), *[None] * 6


class _EagerLogDensity(torch.autograd.Function):
    """With `setup_context`, which `torch.func` needs, torch inspects the signature on every call."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        _LogDensity.setup_context(ctx, arguments, outputs := _LogDensity.forward(*arguments))
        return outputs

    backward = staticmethod(_LogDensity.backward)


def _get_tolerance(call: Call, x: Tensor) -> float:
    """The layer's, for the coarser of the scores' dtype and the point's."""
    rounding = torch.finfo(x.dtype).eps if x.is_floating_point() else 0.0
    default = _DEFAULT_TOL[torch.float32 if x.dtype == torch.float32 else call.scores.dtype]
    return max(call.options.tol or (APDAGD_TOL if call.options.method == "apdagd" else default), rounding)


def _multiply_rows(call: Call, values: Tensor, x: Tensor) -> Tensor:
    """With slacks of 0."""
    return call.form.matrix.with_values(values).matvec(torch.nn.functional.pad(x, (0, sum(call.form.counts[:2]))))


def _get_data(call: Call) -> tuple[Tensor, ...]:
    return call.form.upper, call.form.lower, call.form.values, call.form.rhs, call.form.pattern


def _flatten(call: Call, batch: torch.Size) -> FlatForm:
    """The arrays are copies, or a cache of them would keep its own key alive."""
    form, rounding = call.form, call.form.rounding
    rounding = rounding.numpy(force=True) if isinstance(rounding, Tensor) else rounding
    arrays = [_as_rows(tensor, batch).copy() for tensor in form[:4]]
    return FlatForm._make((*arrays, form.pattern.numpy(force=True).copy(), form.count, rounding))


def _as_rows(tensor: Tensor, batch: torch.Size, is_full: bool = False) -> np.ndarray:
    return as_rows(tensor.numpy(force=True), batch, is_full)


def _as_tensor(array: np.ndarray, shape: Any, like: Tensor) -> Tensor:
    tensor = TORCH.astype(torch.from_numpy(array.reshape(shape)), like.dtype)
    return tensor if like.is_cpu else tensor.to(like.device)
