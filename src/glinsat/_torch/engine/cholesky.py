"""Solves the augmented system by batched dense factors: first the rows', then that of the uneliminated columns."""

from collections.abc import Callable

import torch
from torch import Tensor

from glinsat._solver.constants import Precision
from glinsat._torch.engine.matrices import Matrix, exact_product

Solver = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor | None]]  # on the rows' cells, and every column's


def cholesky_solver(
    matrix: Matrix, weight: Tensor, dual_regularization: Tensor, coupling: Tensor | None, precision: Precision
) -> Solver:
    layout = matrix.layout
    eliminated = weight.masked_fill(layout.is_uneliminated, 0.0)
    if layout.block_group.has_diagonal_gram:
        pivots = (matrix.gram_diagonal(eliminated) + dual_regularization + precision.tiny)[..., None]
        solve_rows = lambda rhs: rhs / pivots  # noqa: E731
    else:
        solve_rows = _factored(matrix.gram(eliminated), dual_regularization, precision)
    if not len(layout.uneliminated):
        return lambda rows, columns: (solve_rows(rows[..., None])[..., 0], columns)

    uneliminated = matrix.elements[..., layout.uneliminated]
    solved_uneliminated = solve_rows(uneliminated.expand(*weight.shape[:2], -1, -1))
    complement = exact_product("bkij,bkil->bkjl", uneliminated, solved_uneliminated)
    if coupling is not None:
        first, second = torch.searchsorted(layout.uneliminated, layout.coupled.contiguous())
        complement[..., first, second] += coupling
        complement[..., second, first] += coupling
    solve_uneliminated = _factored(complement, 1 / (weight[..., layout.uneliminated] + precision.tiny), precision)

    def solve(rows: Tensor, columns: Tensor | None) -> tuple[Tensor, Tensor]:
        assert columns is not None
        moves = solve_uneliminated(
            (exact_product("bkij,bki->bkj", solved_uneliminated, rows) - columns[..., layout.uneliminated])[..., None]
        )
        rows = rows - exact_product("bkij,bkj->bki", uneliminated, moves[..., 0])
        return solve_rows(rows[..., None])[..., 0], torch.zeros_like(weight).index_copy(
            -1, layout.uneliminated, moves[..., 0]
        )

    return solve


def _factored(gram: Tensor, extra: Tensor, precision: Precision) -> Callable[[Tensor], Tensor]:
    """Solves with `gram + diag(extra)`. It adds a fraction of the diagonal, and more if rounding breaks the factor."""
    scale = (gram.diagonal(dim1=-2, dim2=-1) + extra + precision.tiny).rsqrt()[..., None]
    gram = (gram * scale).mul_(scale.mT)
    diagonal = gram.diagonal(dim1=-2, dim2=-1).fill_(1 + 2 * precision.pivot_fraction)
    factor, failed = torch.linalg.cholesky_ex(gram)
    if failed.any():
        diagonal += (failed > 0)[..., None] * (precision.pivot_fraction * (10 + gram.shape[-1]))
        factor = torch.linalg.cholesky_ex(gram)[0]

    def solve(rhs: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(factor, rhs * scale, upper=False)
        return torch.linalg.solve_triangular(factor.mT, half, upper=True) * scale

    return solve
