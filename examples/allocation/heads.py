"""Three ways from a Gaussian to an action. Each head returns a sample and its log-probability, or a mean action."""

import torch
from torch import Tensor, nn
from torch.distributions import Normal

import glinsat
from glinsat.distributions import PolytopeNormal

THETA = 2.0  # on the unit box, the layer is then `(1 + tanh(scores)) / 2`


class PolytopeHead(nn.Module):
    """The layer, with the exact density of its output."""

    is_timed = True  # PolytopeNormal does not run the layer's hooks

    def __init__(self, constraints: glinsat.Constraints):
        super().__init__()
        self.layer = glinsat.GLinSAT(constraints, THETA)

    def forward(self, loc: Tensor, scale: Tensor, limits: Tensor) -> tuple[Tensor, Tensor]:
        policy = PolytopeNormal(self.layer, loc, scale, b_le=limits)
        action = policy.rsample()
        return action, policy.log_prob(action)

    def choose_action(self, loc: Tensor, limits: Tensor) -> Tensor:
        return self.layer(loc, b_le=limits)


class BoxHead(nn.Module):
    """The usual squashed Gaussian, which knows only the bounds."""

    def forward(self, loc: Tensor, scale: Tensor, limits: Tensor) -> tuple[Tensor, Tensor]:
        z = (normal := Normal(THETA * loc, THETA * scale)).rsample()
        return z.sigmoid(), (normal.log_prob(z) + nn.functional.softplus(z) + nn.functional.softplus(-z)).sum(-1)

    def choose_action(self, loc: Tensor, limits: Tensor) -> Tensor:
        return torch.sigmoid(THETA * loc)


class ProjectionHead(BoxHead):
    """The squashed Gaussian, then the nearest feasible point. The log-probability is that of the point before."""

    def __init__(self, constraints: glinsat.Constraints):
        super().__init__()
        self.layer = glinsat.GLinSAT(constraints, regularizer="euclidean")

    def forward(self, loc: Tensor, scale: Tensor, limits: Tensor) -> tuple[Tensor, Tensor]:
        action, log_prob = super().forward(loc, scale, limits)
        return self.layer(action, b_le=limits), log_prob

    def choose_action(self, loc: Tensor, limits: Tensor) -> Tensor:
        return self.layer(super().choose_action(loc, limits), b_le=limits)
