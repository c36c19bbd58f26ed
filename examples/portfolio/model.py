"""A forecaster of daily returns and their sizes, whose scores the layer turns into portfolio weights."""

import torch
from torch import nn

import glinsat

from .prices import FUTURE, PAST

PREFERRED_SHARE = 0.5
RISK_FREE_RATE = 0.03
TRADING_DAYS = 252
DAILY_SCALE = 0.02  # a typical daily move; dividing by it brings returns to about unit variance


def portfolio_constraints(preferred: torch.Tensor) -> glinsat.Constraints:
    """Fully invested, long only, and at least half in the preferred group."""
    return glinsat.Constraints(
        A_eq=torch.ones(len(preferred)), b_eq=1, A_ge=preferred, b_ge=PREFERRED_SHARE, lower=0, upper=1
    )


def sharpe_ratio(weights: torch.Tensor, future: torch.Tensor) -> torch.Tensor:
    """Annualised (mu.x - r) / sqrt(x' Sigma x), with the mean and covariance of the returns that followed."""
    daily = torch.einsum("ba,bad->bd", weights, future)
    return (TRADING_DAYS * daily.mean(1) - RISK_FREE_RATE) / (TRADING_DAYS**0.5 * daily.std(1))


def forecast_and_sharpe_loss(model: nn.Module, past: torch.Tensor, future: torch.Tensor) -> torch.Tensor:
    forecast, weights = model(past)
    # Returns themselves are nearly unpredictable, but their size is not, and risk is half of the Sharpe ratio.
    target = torch.cat([future, future.abs()], dim=-1) / DAILY_SCALE
    return nn.functional.mse_loss(forecast, target) - sharpe_ratio(weights, future).mean()


class Allocator(nn.Module):
    """One MLP, shared by all assets, reads an asset's past beside the market's. `layer` maps scores to weights."""

    def __init__(self, layer: nn.Module, width: int = 32):
        super().__init__()
        self.read_past = nn.Linear(PAST, width)
        self.read_statistics = nn.Linear(3, width)
        self.mix = nn.Sequential(nn.Linear(2 * width, width), nn.GELU())
        self.forecast = nn.Linear(width, 2 * FUTURE)
        self.score = nn.Sequential(nn.Linear(width, 1), nn.Tanh(), nn.Flatten())
        self.layer = layer

    def forecast_and_scores(self, past: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        past = past / DAILY_SCALE
        market = past.mean(1, keepdim=True)
        beta = (past * market).mean(2) / (market.square().mean(2) + 1e-6)
        statistics = torch.stack([past.mean(2) * PAST**0.5, past.std(2), beta], dim=-1)
        assets = nn.functional.gelu(self.read_past(past) / PAST**0.5 + self.read_statistics(statistics))
        hidden = self.mix(torch.cat([assets, assets - assets.mean(1, keepdim=True)], dim=-1))
        return self.forecast(hidden), self.score(hidden)

    def forward(self, past: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        forecast, scores = self.forecast_and_scores(past)
        return forecast, self.layer(scores)
