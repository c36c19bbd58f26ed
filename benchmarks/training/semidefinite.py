"""Models whose metric is only semidefinite, or whose learned prices reach 0."""

import cvxpy as cp
import numpy as np
import torch

from benchmarks.training.models import Model, constrain_simplex, draw_returns, learn_limit, register
from glinsat import Constraints, sets


@register
def build_short_history(rng):
    """Mean-variance with a covariance from fewer days than assets, and a learned cap on each holding."""
    returns, weights = draw_returns(rng, 8, 20), cp.Variable(20)
    rows = Constraints.from_cvxpy(weights, [*constrain_simplex(weights), weights <= cp.Parameter(name="limit")])
    return Model(rows, 1e-4, metric=np.cov(returns.T), **learn_limit(0.1, 0.6))


@register
def build_free_inputs(rng):
    """Five states and then five inputs of a scalar system. Only the states have a cost."""
    dynamics = np.c_[np.eye(5) - 0.9 * np.eye(5, k=-1), -0.5 * np.eye(5)]
    limits = np.repeat([10.0, 1.0], 5)

    def compute_data(logits, _):
        return dict(b_eq=logits.tanh())

    rows = Constraints(A_eq=dynamics, b_eq=0.0, lower=-limits, upper=limits)
    return Model(rows, 1.0, 5, compute_data, to_fields=dict, metric=np.diag(np.repeat([2.0, 0.0], 5)))


@register
def build_linear_svm(rng):
    """The dual, for 20 points in three dimensions. The scores are learned margins."""
    labels = np.repeat([1.0, -1.0], 10)
    features = labels[:, None] * rng.normal(size=(20, 3)) + 0.7
    return Model(Constraints(A_eq=labels, b_eq=0.0, lower=0, upper=1), metric=features @ features.T)


@register
def build_linear_production(rng):
    """A linear program with learned capacities."""

    def compute_data(logits, _):
        return dict(b_le=20 + 80 * logits.sigmoid())

    rows = Constraints(A_le=rng.uniform(0, 3, (6, 12)), b_le=60.0, lower=0, upper=30)
    return Model(rows, 1.0, 6, compute_data, to_fields=dict, metric=np.zeros((12, 12)))


@register
def build_waived_fees(rng):
    """Proportional fees for leaving equal weights. A ReLU makes about half of them 0."""

    def compute_data(logits, _):
        return dict(soft_eq=torch.nn.functional.pad(0.1 * logits.relu(), (1, 0), value=torch.inf))

    rows = sets.simplex(8) & Constraints(A_eq=np.eye(8), b_eq=1 / 8, soft_eq=0.1, lower=0, upper=1)
    return Model(rows, 0.1, 8, compute_data, to_fields=dict)
