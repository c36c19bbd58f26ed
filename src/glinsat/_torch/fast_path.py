"""The fast path, for the commonest call: eager, and with everything but the scores constant and known from before."""

from typing import Any

import torch
from torch import Tensor

from glinsat._derivatives.solve import SCORES, SolveLinearization, build_saved_system
from glinsat._memory import require_batch
from glinsat._planner.calls import NormalSolve, Solve
from glinsat._planner.structures import get_cache
from glinsat._torch import private
from glinsat._torch.attachment import is_last_order
from glinsat._torch.derivatives import SOLVE_RULE, solve
from glinsat._torch.tracing import is_observed


class FastSolve:
    """`solve` for scores of one shape, dtype and device. If a failure raises, it may leave out the last two results."""

    def __init__(self, arguments: tuple[Any, ...], is_strict: bool) -> None:
        self.arguments, self.is_strict = arguments, is_strict
        # A view of the layer's buffer, unless it is marked constant.
        self.shared_theta: Tensor | None = arguments[0] if get_cache(arguments[0]) is None else None
        self._is_large = True  # whether free memory decides if a call fits
        self._forward: Solve | None = None
        self._backward: NormalSolve | None = None

    def __call__(self, scores: Tensor) -> tuple[Tensor, ...]:
        if private.forward_mode_may_be_on() or is_observed((scores,)):
            return solve(scores, *self.arguments)
        if scores.requires_grad and torch.is_grad_enabled():
            return _Function.apply(scores, self)
        return self.forward(scores)

    def forward(self, scores: Tensor) -> tuple[Tensor, ...]:
        if self._is_large:
            rhs, lower = self.arguments[2:4]
            self._is_large = require_batch(scores.shape[:-1].numel(), rhs.shape[-1], lower.shape[-1], scores.device)
        if self._forward is None:
            self._forward = Solve(scores, *self.arguments)
        return self._forward(scores)

    def backward(self, ctx: Any, grad_x: Any, grad_dual: Any, grad_reduced: Any) -> Any:
        outputs, is_compiling = ctx.saved_tensors, torch.compiler.is_compiling()
        is_first_order = grad_dual is None and grad_reduced is None and not torch.is_grad_enabled()
        is_fast = is_first_order and grad_x is not None
        is_fast = is_fast and not (is_compiling or private.forward_mode_may_be_on() or is_observed((grad_x,)))
        theta = self.shared_theta
        if not (is_fast or is_compiling or theta is None or theta._version == ctx.theta_version):
            raise RuntimeError(
                "theta was modified in place after the forward pass; assign layer.theta a new value instead"
            )
        if not (is_fast and self._backward):
            like_scores = outputs[1][..., : self._forward.scored]  # type: ignore[union-attr]
            arrays, settings = SolveLinearization.save((like_scores, *self.arguments), (None, *outputs))
            if not is_fast or self.arguments[-1] is not None:  # a singular metric needs weights in float64
                cotangents = grad_x, grad_dual, grad_reduced
                return SOLVE_RULE.compute_vjp(arrays, settings, [SCORES], cotangents, is_last_order())[0]
            weight, *data = build_saved_system(arrays, settings)
            self._backward = NormalSolve(weight, grad_x, None, *data)  # type: ignore[arg-type]
        return self._backward(outputs[2], grad_x, with_multiplier=False)[1]


class _Function(private.SingleLevelFunction):
    """The duals and reduced scores are outputs too, since higher derivatives go through them."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, call: FastSolve) -> Any:
        outputs, ctx.call = call.forward(scores), call
        if call.shared_theta is not None:  # the first-order gradient does not read it, and so allows an edit
            ctx.theta_version = call.shared_theta._version
        ctx.save_for_backward(*outputs[1:])
        ctx.set_materialize_grads(False)
        if call.is_strict:
            return outputs[:3]
        ctx.mark_non_differentiable(*outputs[3:])
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_x: Any, grad_dual: Any, grad_reduced: Any, *_: Any) -> Any:
        return ctx.call.backward(ctx, grad_x, grad_dual, grad_reduced), None
