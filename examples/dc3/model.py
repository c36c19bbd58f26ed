"""The network, whose last layer is the projection, and the objective that trains it."""

import torch
from torch import Tensor, nn

import glinsat

from .data import Data

WIDTH = 200


class Solver(nn.Module):
    """Maps a problem's right-hand side to a feasible point."""

    def __init__(self, data: Data) -> None:
        super().__init__()
        sides, n = data.A.shape
        self.network = nn.Sequential(
            nn.Linear(sides, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, n)
        )
        rows = glinsat.Constraints(
            A_eq=data.A, b_eq=data.inputs[0], A_le=data.G, b_le=data.h, lower=-torch.inf, upper=torch.inf
        )
        self.layer = glinsat.GLinSAT(rows, theta=1.0, regularizer="euclidean")

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layer(self.network(inputs), b_eq=inputs)


def objective(y: Tensor, data: Data, convex: bool) -> Tensor:
    q, p = y.new_tensor(data.q), y.new_tensor(data.p)
    return y.square() @ q / 2 + (y if convex else y.sin()) @ p
