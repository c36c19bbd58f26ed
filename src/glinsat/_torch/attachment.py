"""Attaches the derivative rule to an operator the way torch's own operators have theirs: as its autograd kernel.

Every transform, and every graph that holds the operator, then sees both modes at each level of nesting.
An ordinary `autograd.Function` would be lost on export, and would drop the outer tangents of nested forward modes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from glinsat._derivatives.rule import Rule
from glinsat._torch import private
from glinsat._torch.operators import library, with_defaults
from glinsat._torch.tracing import is_observed


def is_last_order() -> bool:
    """In a backward pass: whether nothing can differentiate its results."""
    return not (torch.is_grad_enabled() or private.forward_mode_may_be_on())


def attach_rule(operator: Any, run: Callable[..., Any], rule: Rule, constant_count: int) -> Callable[..., Any]:
    """Returns a function that acts as the operator, and skips the dispatcher where nothing observes it.

    The last `constant_count` results have no derivative.
    """

    def forward(ctx: Any, direct: bool, *arguments: Any) -> Any:
        if direct:
            outputs = run(*arguments)
        else:  # Autograd is off in here, and the levels below this one need it.
            with torch.enable_grad(), private.set_forward_mode(True), private.below_autograd():
                outputs = operator(*arguments)
        saved, ctx.settings = rule.linearization.save(arguments, outputs)
        ctx.save_for_backward(*saved)
        if not direct or private.forward_mode_may_be_on():
            ctx.save_for_forward(*saved)
        ctx.mark_non_differentiable(*outputs[len(outputs) - constant_count :])
        ctx.set_materialize_grads(False)
        return outputs

    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        indices = [index for index, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed]
        gradients = rule.compute_vjp(ctx.saved_tensors, ctx.settings, indices, cotangents, is_last_order())
        return None, *map(dict(zip(indices, gradients)).get, range(len(ctx.needs_input_grad) - 1))

    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        with private.set_forward_mode(True):  # for outer levels; this level's tangents are stripped
            results = rule.compute_jvp(_strip_tangents(ctx.saved_tensors), ctx.settings, enumerate(tangents))
            return *results, *[None] * constant_count

    methods: dict[str, Any] = dict(
        forward=staticmethod(forward), backward=staticmethod(backward), jvp=staticmethod(jvp)
    )
    function: Any = type(operator.__name__.partition(".")[0], (private.SingleLevelFunction,), methods)

    def autograd_kernel(*arguments: Any) -> Any:
        arguments = with_defaults(operator, arguments)
        if not torch.is_grad_enabled() and not private.forward_mode_may_be_on():
            with private.below_autograd():
                return operator(*arguments)
        with private.allow_single_level():
            return function.apply(False, *arguments)

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or is_observed(arguments):
            return operator(*arguments)
        if torch.is_grad_enabled() or private.forward_mode_may_be_on():
            return function.apply(True, *arguments)
        return run(*arguments)

    library.impl(operator, autograd_kernel, "Autograd")
    return call


def _strip_tangents(tensors: Sequence[Any]) -> list[Any]:
    return [t if t is None or not t.is_floating_point() else forward_ad.unpack_dual(t).primal for t in tensors]
