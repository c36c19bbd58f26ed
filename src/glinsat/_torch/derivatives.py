"""The operators with the derivative rule attached, and the shortcuts for tensors that can be read."""

from typing import Any

import torch
from torch import Tensor

from glinsat._derivatives.normal import NormalLinearization
from glinsat._derivatives.rule import Rule
from glinsat._derivatives.solve import SolveLinearization
from glinsat._derivatives.system import Operators, System
from glinsat._planner.calls import run_solve, run_solve_normal
from glinsat._planner.gradients import ProbedSolve, Saved, fused_gradients, solve_with_verdict
from glinsat._torch import operators
from glinsat._torch.attachment import attach_rule
from glinsat._torch.tracing import can_read, is_eager


def _fuse_gradients(saved: Saved, grad_x: Tensor, *arguments: Any) -> Any:
    return fused_gradients(saved, grad_x, *arguments) if is_eager(grad_x, *saved) else None


def _probe_multiplier(system: System, direction: Tensor, target: Any, saved: Saved, multiplier: Tensor) -> Any:
    if not (can_read(multiplier, system.weight, *saved) and multiplier.numel()):
        return None
    weight, direction = system.weight.detach(), direction.detach().to(multiplier.dtype)
    with torch.no_grad():
        solve = ProbedSolve(weight, direction, target, *system[1:])
        probed, _, is_determined = solve_with_verdict(solve, weight, direction, saved.report, False)
    if not is_determined:
        return None
    # A float32 multiplier has no derivative, and the probe may have improved it.
    return probed if multiplier.dtype == torch.float32 else multiplier


def _solve_normal(*arguments: Any) -> Any:
    return solve_normal(*arguments)  # whose own rule calls it, so it is defined below


_OPERATORS = Operators(_solve_normal, operators.floor, _probe_multiplier, _fuse_gradients)
SOLVE_RULE = Rule(SolveLinearization, _OPERATORS)
solve = attach_rule(operators.solve, run_solve, SOLVE_RULE, 2)
solve_normal = attach_rule(operators.solve_normal, run_solve_normal, Rule(NormalLinearization, _OPERATORS), 0)
