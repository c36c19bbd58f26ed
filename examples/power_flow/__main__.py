"""Learn to dispatch a power grid's generators from its loads, with every bus in balance and line limits soft."""

from argparse import Namespace
from dataclasses import asdict, dataclass

import numpy as np
import torch

from ..common import cli
from ..common.report import report, summarize
from ..common.training import train
from .grid import find_case, read_grid
from .model import Dispatcher
from .optimum import optimal_dispatch
from .plot import plot_dispatch

SEEDS = dict(validation=1, test=2, train=3)


@dataclass
class Budget:
    case: str
    steps: int
    batch: int
    loads: dict[str, int]


FULL = Budget(case="300", steps=400, batch=8, loads=dict(train=4096, validation=16, test=128))
QUICK = Budget(case="57", steps=100, batch=4, loads=dict(train=256, validation=4, test=8))


def main(options: Namespace) -> None:
    budget = QUICK if options.quick else FULL
    grid = read_grid(options.data or find_case(options.case or budget.case))
    loads = {split: grid.draw_loads(count, SEEDS[split]) for split, count in budget.loads.items()}
    data = {split: torch.tensor(rows, device=options.device) for split, rows in loads.items()}
    best = optimal_dispatch(grid, loads["test"])
    torch.manual_seed(options.seed)
    model = Dispatcher(grid).to(options.device)
    unit = np.abs(grid.costs * grid.most[:, None] ** np.arange(3)).sum() or 1.0  # the cost at full output

    @torch.no_grad()
    def assess() -> tuple[dict, tuple, str]:
        solution = model.layer.solve(model.scores(data["test"]), b_eq=data["test"])
        dispatch, angles = solution.x.numpy(force=True), solution.auxiliary.numpy(force=True)
        costs = model.cost(solution.x, solution.excess_le).numpy(force=True)
        ours = dispatch, angles @ grid.flow.T + grid.shifted, costs
        imbalance = np.abs(dispatch @ grid.placement.T - angles @ grid.susceptance.T - loads["test"]).max()
        errors = dict(imbalance_mw=grid.base * imbalance, max_violation=solution.violation.max().item())
        return compare(ours) | errors, ours, solution.engine

    def compare(result: tuple) -> dict:
        _, flows, costs = result
        return dict(
            mean_cost=costs.mean(),
            cost_gap=costs.mean() / best[2].mean() - 1,
            worst_gap=(costs / best[2] - 1).max(),
            overload_mw=grid.base * (np.abs(flows) - grid.rating).clip(min=0).sum(1).mean(),
        )

    comparison = dict(highs=compare(best), untrained=assess()[0])
    results = train(
        model,
        lambda model: model(data["train"][torch.randint(len(data["train"]), (budget.batch,))]).mean() / unit,
        lambda model, split: model(data[split]).mean() / unit,
        name="glinsat",
        steps=budget.steps,
        learning_rate=1e-2,
        seed=options.seed,
        options=options,
    )
    comparison["glinsat"], ours, results["engine"] = assess()
    results["max_violation"] = comparison["glinsat"]["max_violation"]
    metrics = summarize([results]) | dict(
        case=grid.name,
        buses=len(grid.load),
        generators=len(grid.most),
        budget=asdict(budget),
        methods=comparison,
        runs=dict(glinsat=results),
    )
    report(options.out, metrics, comparison, plot_dispatch(grid, ours, best, loads["test"]), "dispatch.png")


if __name__ == "__main__":
    parser = cli.make_parser("power_flow", __doc__, "a MATPOWER case file (.m), in place of --case")
    parser.add_argument("--case", help="a PGLib case, by its number of buses or its name (300)")
    cli.run(main, parser)
