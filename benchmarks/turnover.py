"""Times the manual's portfolio with a turnover limit beside cvxpylayers, and compares answers and gradients.

    python -m benchmarks.turnover [--quick]

Forward plus backward at batch 128 in float64, to the returns, the previous weights and the limit. Both layers are timed
with their default tolerances. Errors are against cvxpylayers with Moreau at a tight tolerance, on the same samples.
That reference's own gradients are smoothed a little, so the last column compares with central differences instead.
"""

import functools
import statistics

import cvxpy as cp
import torch
from cvxpylayers.torch import CvxpyLayer

import glinsat
from benchmarks.harness import report
from benchmarks.harness.timing import clocked

REPEATS = 5
STEP = 1e-6  # of the central differences
TIGHT = dict(ipm_settings=dict(tol_gap_abs=1e-12, tol_gap_rel=1e-12, tol_feas=1e-12))


def layers(risk):
    """Each takes the returns, the previous weights and the limit. The first is the reference."""
    assets = len(risk)
    w, returns, previous, limit = cp.Variable(assets), cp.Parameter(assets), cp.Parameter(assets), cp.Parameter()
    rows = [cp.sum(w) == 1, w >= 0, cp.norm1(w - previous) <= limit]
    problem = cp.Problem(cp.Maximize(returns @ w - cp.quad_form(w, risk.numpy()) / 2), rows)
    ours = glinsat.GLinSAT(glinsat.Constraints.from_cvxpy(w, rows), regularizer="euclidean", metric=risk)

    def peer(solver, **settings):
        layer = CvxpyLayer(problem, [returns, previous, limit], [w], solver=solver, solver_args=settings)
        return lambda *data: layer(*data)[0]

    return {
        "reference": peer("MOREAU", **TIGHT),
        "glinsat": lambda scores, held, cap: ours(scores, parameters={previous: held, limit: cap}),
        "cvxpylayers, Moreau": peer("MOREAU"),
        "cvxpylayers, diffcp": peer("DIFFCP"),
    }


def step(layer, data, upstream):
    weights = layer(*data)
    return weights.detach(), *torch.autograd.grad(weights, data, upstream)


def compare(assets, batch):
    torch.manual_seed(0)
    draw = functools.partial(torch.randn, dtype=torch.float64)
    risk = (draw(assets, 3) @ draw(3, 500) / 2 + draw(assets, 500)).cov()  # three factors, and each asset's own
    data = 0.1 * draw(batch, assets), draw(batch, assets).softmax(-1), 0.1 + 0.4 * draw(batch).sigmoid()
    data, upstream = [part.requires_grad_() for part in data], draw(batch, assets)
    contenders = layers(risk)
    expected, own_seconds = step(contenders.pop("reference"), data, upstream), None
    direction = draw(batch, assets), data[1].detach() * draw(batch, assets), draw(batch)
    with torch.no_grad():
        ends = [contenders["glinsat"](*(a + h * d for a, d in zip(data, direction))) for h in (STEP, -STEP)]
    slopes = ((ends[0] - ends[1]) * upstream).sum(1) / (2 * STEP)
    for name, layer in contenders.items():
        weights, *gradients = step(layer, data, upstream)  # also loads and compiles
        seconds = statistics.median(clocked(step, layer, data, upstream)[1] for _ in range(REPEATS))
        own_seconds = own_seconds or seconds
        errors = [(weights - expected[0]).abs().max()]
        errors += [(actual - right).norm() / right.norm() for actual, right in zip(gradients, expected[1:])]
        along = sum((gradient * d).reshape(batch, -1).sum(1) for gradient, d in zip(gradients, direction))
        errors.append((along - slopes).norm() / slopes.norm())
        timing = report.duration(seconds), report.times(seconds / own_seconds)
        yield str(assets), name, *timing, *(f"{error:.0e}" for error in errors)


def main():
    quick = report.argument_parser(__doc__).parse_args().quick
    gradients = (f"Gradient error: {name}" for name in ("returns", "previous", "limit", "by differences"))
    headings = "Assets", "Layer", "Time", "Ratio", "x error", *gradients
    print(report.machine(), report.markdown(headings, []), sep="\n\n")
    for assets in (5,) if quick else (20, 100):
        for line in compare(assets, 4 if quick else 128):
            print(report.markdown_line(line), flush=True)


if __name__ == "__main__":
    main()
