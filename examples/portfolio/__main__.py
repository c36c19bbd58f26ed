"""Learn to allocate for the next 120 days from the last 120, with at least half in a preferred group of stocks."""

from argparse import Namespace
from dataclasses import asdict, dataclass

import torch

import glinsat

from ..common import cli
from ..common.report import over_runs, report, summarize
from ..common.training import train
from .baselines import Softmax, fixed_rules
from .model import Allocator, forecast_and_sharpe_loss, portfolio_constraints, sharpe_ratio
from .plot import plot_portfolio
from .prices import preferred_mask, read_returns, split_by_time, windows

THETA = 10.0


@dataclass
class Budget:
    steps: int
    batch: int
    seeds: int
    stride: int  # days between held-out windows


FULL = Budget(steps=500, batch=32, seeds=3, stride=5)
QUICK = Budget(steps=200, batch=32, seeds=1, stride=20)


def main(options: Namespace) -> None:
    budget = QUICK if options.quick else FULL
    returns = read_returns(options.data)
    preferred = preferred_mask(returns.columns, options.preferred)
    constraints = portfolio_constraints(preferred)
    periods = split_by_time(returns)
    data = {
        name: windows(days, 1 if name == "train" else budget.stride, options.device) for name, days in periods.items()
    }
    past, future = data["test"]

    def measure(weights):
        violation = constraints.violation(weights)
        return dict(
            sharpe=sharpe_ratio(weights, future).mean().item(),
            feasible_share=(violation <= 1e-4).double().mean().item(),
            max_violation=violation.max().item(),
        )

    runs, comparison, drawn = {}, {}, {}
    for method, layer in {"glinsat": glinsat.GLinSAT(constraints, theta=THETA), "softmax": Softmax(THETA)}.items():
        runs[method] = []
        for seed in range(options.seed, options.seed + budget.seeds):
            torch.manual_seed(seed)
            model = Allocator(layer).to(options.device)
            results = fit(model, data, f"{method}_seed{seed}", seed, budget, options)
            with torch.no_grad():
                scores = model.forecast_and_scores(past)[1]
                weights = layer(scores)
            if method == "glinsat":
                results["engine"] = layer.solve(scores).engine
            drawn.setdefault(method, weights)
            runs[method].append(results | measure(weights))
        comparison[method] = over_runs(runs[method], "sharpe", "feasible_share")
    for method, weights in fixed_rules(past, preferred).items():
        drawn[method], comparison[method] = weights, measure(weights)

    metrics = summarize(runs["glinsat"]) | dict(
        assets=len(preferred),
        preferred=list(returns.columns[preferred.numpy()]),
        periods={name: list(days.index[[0, -1]].strftime("%Y-%m-%d")) for name, days in periods.items()},
        test_windows=len(past),
        budget=asdict(budget),
        methods=comparison,
        runs=runs,
    )
    figure = plot_portfolio(periods["test"], drawn, preferred, budget.stride)
    report(options.out, metrics, comparison, figure, "portfolio.png")


def fit(model: Allocator, data: dict, name: str, seed: int, budget: Budget, options: Namespace) -> dict:
    def batch_loss(model):
        past, future = data["train"]
        chosen = torch.randint(len(past), (budget.batch,))
        return forecast_and_sharpe_loss(model, past[chosen], future[chosen])

    return train(
        model,
        batch_loss,
        lambda model, split: forecast_and_sharpe_loss(model, *data[split]),
        name=name,
        steps=budget.steps,
        learning_rate=2e-3,
        seed=seed,
        options=options,
    )


if __name__ == "__main__":
    parser = cli.make_parser("portfolio", __doc__, "a CSV file of daily prices: dates, and a column for each asset")
    parser.add_argument("--preferred", nargs="+", type=str.upper, metavar="TICKER", help="the preferred group")
    cli.run(main, parser)
