"""The baseline: the paper's accelerated gradient method with a conjugate-gradient backward pass.

It is plain eager torch on a dense matrix, and shares no code with the package.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from tests.references import dense

PAPER_TOL = 1e-3


class PaperResult(NamedTuple):
    x: Tensor
    gradient: Tensor  # of `upstream . x`, with respect to the scores
    converged: bool  # whether every sample met the paper's termination criterion
    iterations: int


@torch.no_grad()
def paper_solver(case, scores, theta, upstream, tol=PAPER_TOL, max_iter=20_000):
    """Forward and backward for `(batch, n)` scores, on their device. Right-hand sides and bounds may be per sample."""
    n = scores.shape[-1]
    A, b, width, lower = (table.to(scores) for table in _standard_form(case, n))
    costs, upstream = (pad(table, (0, A.shape[1] - n)) for table in (scores, upstream))
    shifted, converged, iterations = _descend(A, b, width, costs, theta, tol, max_iter)
    curvature = theta * shifted * (width - shifted)
    multipliers = _conjugate_gradients(A, curvature, (curvature * upstream) @ A.T, tol)
    gradient = curvature * (upstream - multipliers @ A)
    return PaperResult(lower + shifted[:, :n], gradient[:, :n], converged, iterations)


def _standard_form(case, n):
    """`A t = b, 0 <= t <= width` in float64, where `t` is `x - lower` and then a slack for each inequality."""
    signs = {kind: sign for kind, sign in dict(le=1, ge=-1, eq=1).items() if f"A_{kind}" in case}
    rows = {kind: sign * torch.tensor(dense(case[f"A_{kind}"])).double() for kind, sign in signs.items()}
    lower, upper = (_table(case[key], n) for key in ("lower", "upper"))
    A = torch.cat(list(rows.values()))
    b = _side_by_side([sign * _table(case[f"b_{kind}"], len(rows[kind])) for kind, sign in signs.items()]) - lower @ A.T
    slacks = len(A) - len(rows.get("eq", ()))
    room = (b - (upper - lower) @ A.clamp_max(0).T)[:, :slacks]
    return torch.cat([A, torch.eye(len(A), slacks)], 1), b, _side_by_side([upper - lower, room]), lower


def _table(values, length):
    return torch.atleast_2d(torch.as_tensor(values, dtype=torch.float64, device="cpu")).expand(-1, length)


def _side_by_side(tables):
    return torch.cat([table.expand(max(map(len, tables)), -1) for table in tables], 1)


def _dot(left, right):
    return (left * right).sum(1, keepdim=True)


def _descend(A, b, width, costs, theta, tol, max_iter):
    """Each sample has its own step size. The batch runs until all of its samples are within `tol`."""
    sharpness, allowance = theta * width, 10 * torch.finfo(costs.dtype).eps
    average = width * torch.sigmoid(sharpness * costs)
    eta = zeta = costs.new_zeros(len(costs), len(A))
    beta = costs.new_zeros(len(costs), 1)
    lipschitz, accepted_before = beta + theta, beta != 0
    for iteration in range(1, max_iter + 1):
        alpha = (1 + torch.sqrt(1 + 4 * lipschitz * beta)) / (2 * lipschitz)
        tau = alpha / (beta + alpha)
        logits = sharpness * torch.addmm(costs, eta.lerp(zeta, tau), A)
        point = width * logits.sigmoid()
        slope = point @ A.T - b
        next_zeta = zeta - alpha * slope
        next_eta = eta.lerp(next_zeta, tau)
        rise = (softplus(sharpness * torch.addmm(costs, next_eta, A)) - softplus(logits)).sum(1, keepdim=True) / theta
        # The step is `-slope / lipschitz`, which turns the dual's linear term into `b . slope / lipschitz`.
        accepted = rise + _dot(slope, slope / 2 + b) / lipschitz <= allowance
        eta, zeta = next_eta.where(accepted, eta), next_zeta.where(accepted, zeta)
        beta, average = beta + alpha * accepted, average.lerp(point, tau * accepted)
        lipschitz = lipschitz * torch.where(accepted, torch.where(accepted_before, 0.5, 1.0), 2.0)
        accepted_before = accepted
        if (average @ A.T - b).norm(dim=1).max() <= tol:
            return average, True, iteration
    return average, False, max_iter


def _conjugate_gradients(A, curvature, rhs, tol):
    """Solves `A diag(curvature) A' v = rhs` for each sample, to a residual of `tol` relative to `rhs`."""
    answer, residual, direction = torch.zeros_like(rhs), rhs, rhs
    energy = _dot(rhs, rhs)
    goal = tol**2 * energy
    for _ in range(5 * len(A)):
        unfinished = energy > goal
        if not unfinished.any():
            break
        image = (curvature * (direction @ A)) @ A.T
        length = (energy / _dot(direction, image)).where(unfinished, 0.0)
        answer, residual = answer + length * direction, residual - length * image
        previous, energy = energy, _dot(residual, residual)
        direction = residual + (energy / previous).where(unfinished, 0.0) * direction
    return answer
