"""Learn which generators to run in each hour of a day, keeping their minimum up and down times."""

from argparse import Namespace
from dataclasses import asdict, dataclass

import numpy as np
import torch
from joblib import Memory
from tqdm import tqdm

import glinsat

from ..common import InputError, cli
from ..common.report import report, summarize
from ..common.training import train
from .dispatch import operate
from .evaluation import compare, evaluate
from .fleet import commitment_rules, read_fleet
from .loads import read_days, split_days
from .model import Scheduler, schedule_loss
from .plot import plot_day

TRAINING_THETA = 1.0
THETAS = [1, 3, 10, 100, 1000]


@dataclass
class Budget:
    unit_stride: int  # keep every n-th unit
    steps: int
    batch: int
    days: dict[str, int]


FULL = Budget(unit_stride=1, steps=1500, batch=16, days=dict(train=244, validation=61, test=61))
QUICK = Budget(unit_stride=5, steps=150, batch=8, days=dict(train=6, validation=2, test=2))


def main(options: Namespace) -> None:
    budget = QUICK if options.quick else FULL
    fleet = read_fleet().iloc[:: budget.unit_stride]
    constraints = glinsat.Constraints(**commitment_rules(fleet))
    loads = split_days(read_days(options.data), fleet.power_output_maximum.sum(), budget.days, seed=0)
    solve_milp = Memory(options.out / "labels", verbose=0).cache(operate)
    optima = {split: [solve_milp(fleet, day) for day in tqdm(loads[split], f"MILP, {split}")] for split in loads}

    def tensor(rows):
        return torch.tensor(np.array(rows), dtype=torch.float32, device=options.device)

    data = {split: (tensor(loads[split]), tensor([day.schedule for day in optima[split]])) for split in loads}
    layer = glinsat.GLinSAT(constraints, theta=TRAINING_THETA)
    model, results = fit(layer, data, "glinsat", budget, options)
    baseline, baseline_results = fit(torch.nn.Sigmoid(), data, "sigmoid", budget, options)

    def assess(model):
        return evaluate(model, constraints, fleet, loads["test"], optima["test"])

    comparison = {"milp": compare(dict(enumerate(optima["test"])), optima["test"]), "sigmoid": assess(baseline)[0]}
    for theta in THETAS:
        layer.theta = theta
        comparison[f"theta_{theta}"], operations = assess(model)
    if not operations:
        raise InputError(f"no rounded schedule is feasible at theta {THETAS[-1]}, as the scores tie; raise --steps")
    results["engine"] = layer.solve(model.scores(data["test"][0])).engine
    results["max_violation"] = max(comparison[f"theta_{theta}"]["max_violation"] for theta in THETAS)

    metrics = summarize([results]) | dict(
        units=len(fleet),
        budget=asdict(budget),
        methods=comparison,
        runs=dict(glinsat=results, sigmoid=baseline_results),
    )
    peak = max(operations, key=lambda day: loads["test"][day].max())
    figure = plot_day(loads["test"][peak], operations[peak], optima["test"][peak])
    report(options.out, metrics, comparison, figure, "schedule.png")


def fit(layer: torch.nn.Module, data: dict, name: str, budget: Budget, options: Namespace) -> tuple[Scheduler, dict]:
    loads, labels = data["train"]

    def batch_loss(model):
        chosen = torch.randint(len(loads), (budget.batch,))
        return schedule_loss(model, loads[chosen], labels[chosen])

    torch.manual_seed(options.seed)
    model = Scheduler(loads, labels.shape[1], layer).to(options.device)
    return model, train(
        model,
        batch_loss,
        lambda model, split: schedule_loss(model, *data[split]),
        name=name,
        steps=budget.steps,
        learning_rate=3e-3,
        seed=options.seed,
        options=options,
    )


if __name__ == "__main__":
    cli.run(main, cli.make_parser("unit_commitment", __doc__, "a CSV file of hourly load; its columns are summed"))
