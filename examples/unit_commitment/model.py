"""An MLP from a day's load curve to a soft schedule."""

import torch
from torch import nn
from torch.nn import functional as F

from .fleet import HOURS

SHORTFALL_WEIGHT = 3.0  # a unit wrongly off may shed load, which costs far more than one wrongly on


class Scheduler(nn.Module):
    """`layer` maps scores over (unit, [on, start, stop], hour) to [0, 1]."""

    def __init__(self, training_loads: torch.Tensor, units: int, layer: nn.Module, width: int = 128):
        super().__init__()
        self.register_buffer("mean", training_loads.mean())
        self.register_buffer("std", training_loads.std())
        self.mlp = nn.Sequential(
            nn.Linear(HOURS, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, units * 3 * HOURS)
        )
        self.layer = layer

    def scores(self, loads: torch.Tensor) -> torch.Tensor:
        return self.mlp((loads - self.mean) / self.std)

    def forward(self, loads: torch.Tensor) -> torch.Tensor:
        return self.layer(self.scores(loads))


def schedule_loss(model: nn.Module, loads: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Binary cross-entropy against labels (day, unit, [on, start, stop], hour)."""
    weight = torch.ones_like(labels)
    weight[:, :, 0] += (SHORTFALL_WEIGHT - 1) * labels[:, :, 0]
    return F.binary_cross_entropy(model(loads).view_as(labels), labels, weight)
