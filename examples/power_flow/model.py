"""An MLP from the loads to a score for each generator, and the layer that turns those into a dispatch."""

import numpy as np
import torch
from scipy import sparse
from torch import nn

import glinsat

from .grid import NOISE, Grid

SCORE_SCALE = 10.0  # lets the scores reach the size that holds a generator at a limit within a few hundred steps
LAYER_PRICE = 1000.0  # of an overload, in the scores' units: so high that the layer avoids one wherever it can


def grid_constraints(grid: Grid) -> glinsat.Constraints:
    """The generators are scored and the bus angles auxiliary. Each bus balances, and each line's limit is soft."""
    flows = sparse.hstack([sparse.csr_array((len(grid.rating), len(grid.most))), grid.flow])
    widest = np.where(grid.is_reference, 0, np.inf)
    return glinsat.Constraints(
        A_eq=sparse.hstack([grid.placement, -grid.susceptance]),
        b_eq=grid.load + grid.fixed_load,
        A_le=sparse.vstack([flows, -flows]),
        b_le=np.r_[grid.rating - grid.shifted, grid.rating + grid.shifted],
        soft_le=LAYER_PRICE,
        lower=np.r_[grid.least, -widest],
        upper=np.r_[grid.most, widest],
        auxiliary=len(grid.load),
    )


class DispatchLayer(glinsat.GLinSAT):
    """Returns the overloads too. They are a module's outputs, so that its hooks see their backward pass."""

    def forward(self, scores: torch.Tensor, loads: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        solution = self.solve(scores, b_eq=loads)
        if not solution.ok.all():
            raise glinsat.SolveError(f"the layer failed on some loads; their statuses are {solution.status.tolist()}")
        return solution.x, solution.excess_le


class Dispatcher(nn.Module):
    """The layer works in float64, as a short line turns the rounding of an angle into 10,000 times as much power."""

    def __init__(self, grid: Grid, width: int = 64):
        super().__init__()
        self.register_buffer("usual", torch.tensor(grid.load + grid.fixed_load))
        self.register_buffer("costs", torch.tensor(grid.costs))
        self.spread, self.overload_price = NOISE * float(np.abs(grid.load).sum()), grid.overload_price
        self.mlp = nn.Sequential(nn.Linear(len(grid.load), width), nn.Tanh(), nn.Linear(width, len(grid.most)))
        nn.init.zeros_(self.mlp[-1].weight)
        nn.init.zeros_(self.mlp[-1].bias)
        self.layer = DispatchLayer(grid_constraints(grid), theta=1.0, normalize_scores=True)

    def scores(self, loads: torch.Tensor) -> torch.Tensor:
        return SCORE_SCALE * self.mlp(((loads - self.usual) / self.spread).float()).double()

    def forward(self, loads: torch.Tensor) -> torch.Tensor:
        """Each sample's cost."""
        return self.cost(*self.layer(self.scores(loads), loads))

    def cost(self, dispatch: torch.Tensor, overloads: torch.Tensor) -> torch.Tensor:
        constant, linear, square = self.costs.T
        return (constant + linear * dispatch + square * dispatch**2).sum(-1) + self.overload_price * overloads.sum(-1)
