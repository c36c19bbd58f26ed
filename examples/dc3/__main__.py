"""Learn to solve DC3's convex and non-convex problems in one forward pass, with every constraint met."""

import time
from argparse import Namespace
from dataclasses import asdict, dataclass

import numpy as np
import torch

from ..common import cli
from ..common.report import report, summarize
from ..common.training import train
from .data import Data, generate, read, split
from .model import Solver, objective
from .optimum import optimal_values
from .plot import plot_gaps


@dataclass
class Budget:
    steps: int
    batch: int
    held_out: int  # the most problems used for validation, and for the test


FULL = Budget(steps=3000, batch=128, held_out=833)
QUICK = Budget(steps=150, batch=32, held_out=32)


def main(options: Namespace) -> None:
    budget = QUICK if options.quick else FULL
    data = read(options.data) if options.data else generate()
    parts = {name: part[: None if name == "train" else budget.held_out] for name, part in split(data.inputs).items()}
    inputs = {name: torch.tensor(part, dtype=torch.float32, device=options.device) for name, part in parts.items()}
    runs, gaps = {}, {}
    for name, convex in dict(convex=True, non_convex=False).items():
        optima = optimal_values(data, parts["test"], convex)
        torch.manual_seed(options.seed)
        model = Solver(data).to(options.device)
        results = fit(model, data, inputs, convex, name, budget, options)
        with torch.no_grad():
            started = time.perf_counter()
            solution = model.layer.solve(model.network(inputs["test"]), b_eq=inputs["test"])
            values = objective(solution.x.cpu().double(), data, convex).numpy()
            seconds = time.perf_counter() - started
        gaps[name] = (values - optima) / np.abs(optima)
        runs[name] = results | dict(
            objective=values.mean(),
            optimum=optima.mean(),
            optimality_gap=gaps[name].mean(),
            worst_gap=gaps[name].max(),
            max_violation=solution.violation.max().item(),
            test_seconds=seconds,
            engine=solution.engine,
        )
    shown = "objective", "optimum", "optimality_gap", "worst_gap", "max_violation", "seconds"
    comparison = {name: {key: run[key] for key in shown} for name, run in runs.items()}
    metrics = summarize(list(runs.values())) | dict(
        test_problems=len(parts["test"]), budget=asdict(budget), problems=runs
    )
    report(options.out, metrics, comparison, plot_gaps(gaps), "dc3.png")


def fit(model: Solver, data: Data, inputs: dict, convex: bool, name: str, budget: Budget, options: Namespace) -> dict:
    def loss(model, chosen):
        return objective(model(chosen), data, convex).mean()

    return train(
        model,
        lambda model: loss(model, inputs["train"][torch.randint(len(inputs["train"]), (budget.batch,))]),
        lambda model, part: loss(model, inputs[part]),
        name=name,
        steps=budget.steps,
        learning_rate=3e-3,
        seed=options.seed,
        options=options,
    )


if __name__ == "__main__":
    cli.run(main, cli.make_parser("dc3", __doc__, "an .npz file with the arrays q, p, A, inputs, G and h"))
