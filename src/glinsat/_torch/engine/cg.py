"""Solves the normal equations by conjugate gradients, with only products by `A` and `A'`."""

import torch
from torch import Tensor

from glinsat._solver.constants import Precision
from glinsat._torch.engine.cholesky import Solver
from glinsat._torch.engine.matrices import Matrix

_STEPS_PER_ROW = 10  # rounding makes it take several times as many steps as there are rows
_POLL_EVERY = 16  # steps, on a device, where reading a flag stalls the stream for longer than a step takes


def cg_solver(matrix: Matrix, weight: Tensor, dual_regularization: Tensor, precision: Precision) -> Solver:
    """Each sample stops when its squared residual, in the diagonal's norm, has fallen to `pivot_fraction` of the first.

    A fraction of the diagonal is added to it, which keeps redundant rows from breaking the recurrence.
    """
    diagonal = matrix.gram_diagonal(weight)
    dual_regularization = dual_regularization + precision.pivot_fraction * diagonal + precision.tiny
    preconditioner = 1 / (diagonal + dual_regularization)
    limit = min(_STEPS_PER_ROW * (matrix.layout.row_count + 2), precision.cg_steps)

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(-1, keepdim=True)

    def solve(rhs: Tensor, columns: Tensor | None) -> tuple[Tensor, Tensor | None]:
        size = dot(rhs.abs(), preconditioner.sqrt()).clamp_min(torch.finfo(rhs.dtype).tiny)  # keeps squares in range
        residual = rhs / size
        y, direction = torch.zeros_like(residual), preconditioner * residual
        norm = dot(residual, direction)
        goal = precision.pivot_fraction * norm
        active = norm > goal
        for iteration in range(limit):
            if (active.is_cpu or iteration % _POLL_EVERY == 0) and not active.any():
                break
            image = matrix.times(matrix.transposed_times(direction).mul_(weight)).addcmul_(
                dual_regularization, direction
            )
            curvature = dot(direction, image)
            active = active & (curvature > 0)
            length = torch.where(active, norm / curvature, 0)
            y.addcmul_(length, direction)
            residual.addcmul_(length, image, value=-1)
            scaled = preconditioner * residual
            norm, previous = dot(residual, scaled), norm
            active = active & (norm > goal)
            direction = scaled.addcmul_(torch.where(active, norm / previous, 0), direction)
        return y * size, columns

    return solve
