"""Seeded random models that mix auxiliary variables, soft rows and metrics, and Clarabel's answers to them."""

import cvxpy as cp
import numpy as np
import torch

N = 5
SIGNS = dict(le=1, ge=-1, eq=1)
REGULARIZERS = "binary", "shannon", "euclidean"
MIXES = [(name, seed) for name in REGULARIZERS for seed in (1, 2, 3, 7)] + [("euclidean", 4)]


def close(actual, expected, atol=1e-5):
    np.testing.assert_allclose(torch.as_tensor(actual).detach(), torch.as_tensor(expected).detach(), atol=atol, rtol=0)


def random_scores(*shape):
    return 2 * torch.randn(*shape, dtype=torch.float64)


def as_leaves(fields, options):
    """Every number of a model, as tensors that need gradients."""
    data = {name: value for name, value in (fields | options).items() if name not in ("auxiliary", "regularizer")}
    return {name: torch.tensor(value, dtype=torch.float64, requires_grad=True) for name, value in data.items()}


def random_model(seed, regularizer):
    """The keywords of `Constraints`, and those of the layer. The bits of the seed pick the features."""
    rng = np.random.default_rng(seed)
    auxiliary, is_soft, is_full = 2 * (seed & 1), seed & 2, seed & 4
    lower, upper = -rng.uniform(0.5, 1, N + auxiliary), rng.uniform(0.5, 2, N + auxiliary)
    inside = lower + (upper - lower) * rng.uniform(0.3, 0.7, N + auxiliary)
    lower[N : N + 1], upper[N:] = -np.inf, np.inf
    fields = dict(lower=lower, upper=upper, auxiliary=auxiliary)
    for kind, height in (("le", 3), ("ge", 2), ("eq", 1 + auxiliary)):
        A = rng.standard_normal((height, N + auxiliary))
        A[0, N:] = 0  # the other equalities then fix the auxiliary variables
        fields[f"A_{kind}"], fields[f"b_{kind}"] = A, A @ inside + 0.3 * SIGNS[kind] * (kind != "eq")
        if is_soft:
            price = rng.uniform(0.1, 1, height)
            price[1 if kind == "eq" else 2 :] = np.inf
            fields[f"soft_{kind}"] = price
            fields[f"b_{kind}"] -= SIGNS[kind] * np.isfinite(price) * rng.choice([0, 1, 9], height)
    options = dict(regularizer=regularizer, theta=rng.uniform(0.5, 2))
    if regularizer == "euclidean":
        root = rng.standard_normal((N, N))
        options |= dict(metric=root @ root.T + 0.3 * np.eye(N)) if is_full else dict(weights=rng.uniform(0.2, 5, N))
    return fields, options


def by_clarabel(fields, scores, theta, regularizer, weights=None, metric=None, fixed=None):
    """The scored and auxiliary variables, and the optimal value. `fixed` holds the scored ones at a point."""
    n, lower, upper = len(scores), fields["lower"], fields["upper"]
    z = cp.Variable(len(lower))
    x, has_lower, has_upper = z[:n], np.isfinite(lower), np.isfinite(upper)
    rows = [z[has_lower] >= lower[has_lower], z[has_upper] <= upper[has_upper]]
    rows += [] if fixed is None else [x == fixed]
    gain, shares = scores @ x, [(x - lower[:n]) / (upper - lower)[:n]]
    for kind, sign in SIGNS.items():
        prices = fields.get(f"soft_{kind}", np.full(len(fields[f"b_{kind}"]), np.inf))
        for a, b, price in zip(sign * fields[f"A_{kind}"], sign * fields[f"b_{kind}"], prices):
            excess = cp.Variable(nonneg=kind != "eq") if price < np.inf else 0
            gain -= price * cp.abs(excess) if price < np.inf else 0
            slack, width = b + excess - a @ z, b - np.minimum(a[:n] * lower[:n], a[:n] * upper[:n]).sum()
            has_entropy = regularizer == "binary" and kind != "eq" and not a[n:].any()
            rows.append(slack == 0 if kind == "eq" or (has_entropy and width <= 0) else slack >= 0)
            shares += [slack / width] if has_entropy and width > 0 else []
    if regularizer == "binary":
        penalty = -sum(cp.sum(cp.entr(share) + cp.entr(1 - share)) for share in shares)
    elif regularizer == "shannon":
        penalty = -cp.sum(cp.entr(x - lower[:n]) + x - lower[:n])
    else:
        penalty = cp.quad_form(x, np.diag(weights) if metric is None else metric) / 2
    problem = cp.Problem(cp.Maximize(gain - penalty / theta), rows)
    problem.solve(cp.CLARABEL, tol_gap_abs=1e-11, tol_gap_rel=1e-11, tol_feas=1e-11)
    return z.value, problem.value
