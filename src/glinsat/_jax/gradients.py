"""The gradients by the set's data as one call on the host, where the fused kernel is far faster than XLA's passes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from glinsat._derivatives.rule import Rule
from glinsat._derivatives.signatures import Signature
from glinsat._derivatives.solve import SolveLinearization
from glinsat._derivatives.system import Operators
from glinsat._planner.calls import run_solve_normal
from glinsat._planner.gradients import fused_gradients, run_floor

_NUMPY_RULE = Rule(SolveLinearization, Operators(run_solve_normal, run_floor, fused_gradients=fused_gradients))


@np.errstate(all="ignore")
def _run_gradients(grad_x: np.ndarray, *arguments: Any) -> list[np.ndarray]:
    """It takes the fields of `Saved`, the settings, and the indices of the arguments of `solve` that need one."""
    *arrays, settings, indices = arguments
    return _NUMPY_RULE.compute_vjp(arrays, settings, indices, (grad_x, None, None), True)


class _GradientSignature(Signature):
    def describe_results(self, arguments: Sequence[Any]) -> list[tuple[tuple[int, ...], Any]]:
        """Those of the scores and the set's data have the indices that they have for `solve`."""
        return [(arguments[index].shape, np.float64 if index else arguments[0].dtype) for index in arguments[-1]]


GRADIENTS = _GradientSignature(_run_gradients, 0, [])
