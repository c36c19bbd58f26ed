"""Registers glinsat with torch, and torch with glinsat's core: the operators, the arrays and the safe classes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from glinsat._arrays import is_tracing
from glinsat._call import FRONTENDS, Frontend, Outputs
from glinsat._context import get_device_context
from glinsat._options import Options
from glinsat._planner.calls import run_solve
from glinsat._problem.constraints import Constraints
from glinsat._solution import Solution
from glinsat._status import Status
from glinsat._torch import host_operators  # noqa: F401
from glinsat._torch.arrays import TORCH
from glinsat._torch.derivatives import solve
from glinsat._torch.fast_path import FastSolve
from glinsat._torch.layer import GLinSAT
from glinsat._torch.private import register_pytree_node

_PLAIN_TYPES = Tensor, torch.nn.Parameter


class TorchFrontend(Frontend):
    def solve(self, arguments: tuple[Any, ...], options: Options) -> Outputs:
        if options.backward == "implicit":
            return solve(*arguments)
        if is_tracing():
            raise ValueError(
                'backward="unrolled" runs only in eager autograd; use backward="implicit" under transforms'
            )
        return run_solve(*arguments[:9], options, *arguments[10:])  # the encoded options omit `backward`

    def call_eagerly(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            function = torch.compiler.disable(function)
        return function(*arguments)

    def get_cache_key(self, scores: Any) -> Any:
        if type(scores) not in _PLAIN_TYPES or torch.compiler.is_compiling():
            return None
        # A graph would outlive the memoised call's tensors.
        if get_device_context(device := scores.device).is_capturing():
            return None
        return scores.shape, scores.dtype, device, scores.layout

    def bind(self, arguments: tuple[Any, ...], is_strict: bool) -> Callable[[Tensor], Outputs]:
        return FastSolve(arguments[1:], is_strict)


FRONTENDS[TORCH.name] = TorchFrontend()
GLinSAT.__module__ = "glinsat"  # so that pickles and tracebacks use the public name
torch.serialization.add_safe_globals([Constraints, GLinSAT, Solution, Status])  # for `torch.load` with its defaults
register_pytree_node(
    Solution,
    lambda solution: (solution._get_arrays(), None),
    lambda tensors, _: Solution(*tensors),
    serialized_type_name="glinsat.Solution",
)
