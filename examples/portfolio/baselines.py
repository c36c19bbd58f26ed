"""Allocations to compare with."""

import cvxpy as cp
import torch
from sklearn.covariance import ledoit_wolf
from tqdm import tqdm

from .model import PREFERRED_SHARE

RISK_AVERSION = 5.0


class Softmax(torch.nn.Module):
    """Sums to one but knows nothing of the preferred group."""

    def __init__(self, theta: float):
        super().__init__()
        self.theta = theta

    def forward(self, scores: torch.Tensor) -> torch.Tensor:
        return (self.theta * scores).softmax(-1)


def fixed_rules(past: torch.Tensor, preferred: torch.Tensor) -> dict[str, torch.Tensor]:
    """Weights (window, asset) of the rules that need no training."""
    equal = past.new_full(past.shape[:2], 1 / len(preferred))
    share = max(PREFERRED_SHARE, preferred.double().mean().item())
    by_group = torch.where(preferred, share / preferred.sum(), (1 - share) / (~preferred).sum())
    return {
        "equal_weights": equal,
        "equal_weights_by_group": by_group.to(past).expand_as(equal),
        "mean_variance": torch.stack([mean_variance(window, preferred) for window in tqdm(past, "mean-variance")]),
    }


def mean_variance(past: torch.Tensor, preferred: torch.Tensor) -> torch.Tensor:
    """Markowitz on the past window, under the same constraints; shrinkage copes with more assets than days."""
    returns, weights = past.T.double().cpu().numpy(), cp.Variable(len(past), nonneg=True)
    variance = cp.quad_form(weights, ledoit_wolf(returns)[0], assume_PSD=True)
    utility = len(returns) * (returns.mean(0) @ weights - RISK_AVERSION * variance)  # of the window, so of order 1
    constraints = [cp.sum(weights) == 1, preferred.double().cpu().numpy() @ weights >= PREFERRED_SHARE]
    cp.Problem(cp.Maximize(utility), constraints).solve(cp.CLARABEL)
    return past.new_tensor(weights.value)
