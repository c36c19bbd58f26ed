"""Train soft actor-critic to allocate resources within linear limits, beside a penalty and a projection."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict, dataclass
from statistics import fmean, stdev

import torch
from torch import Tensor

import glinsat

from ..common import cli
from ..common.report import report, summarize
from ..common.training import train
from .agent import Agent
from .environment import EPISODE_LENGTH, Environment, Task, build_default_task, read_task
from .heads import BoxHead, PolytopeHead, ProjectionHead
from .plot import plot_runs

HEADS = dict(glinsat=PolytopeHead, projection=ProjectionHead, penalty=lambda _: BoxHead())
EPISODE_SEEDS = dict(validation=1, test=2)
TOLERANCE = 1e-4  # the excess from which an action counts as infeasible


@dataclass
class Budget:
    steps: int
    seed_count: int
    episode_count: int  # for validation, and for the test


FULL = Budget(steps=2000, seed_count=5, episode_count=256)
QUICK = Budget(steps=100, seed_count=2, episode_count=16)


def main(options: Namespace) -> None:
    budget = QUICK if options.quick else FULL
    task = read_task(options.data) if options.data else build_default_task()
    seeds = range(options.seed, options.seed + budget.seed_count)
    runs = {name: [train_agent(task, name, seed, budget, options) for seed in seeds] for name in HEADS}
    environment = Environment(task).to(options.device)

    def choose_greedily(state: Tensor) -> Tensor:
        """The least weighted squared backlog after this step."""
        work, limits = environment.predict_work(state), environment.get_limits(state)
        return glinsat.nearest(work, environment.constraints, weights=environment.weight, b_le=limits)

    methods = {name: summarize_seeds(own) for name, own in runs.items()}
    methods["greedy"] = run_episodes(environment, choose_greedily, "test", budget)
    metrics = summarize(runs["glinsat"]) | dict(budget=asdict(budget), methods=methods, runs=runs)
    report(options.out, metrics, methods, plot_runs(runs, methods["greedy"]["cost"]), "allocation.png")


def train_agent(task: Task, name: str, seed: int, budget: Budget, options: Namespace) -> dict:
    torch.manual_seed(seed)
    environment = Environment(task)
    agent = Agent(environment, HEADS[name](environment.constraints)).to(options.device)
    excesses = []

    def evaluate(agent: Agent, split: str) -> Tensor:
        excesses.append(agent.max_excess.item())  # the chosen checkpoint holds only the excess up to its own step
        return torch.tensor(run_episodes(environment, agent.choose_action, split, budget)["cost"])

    settings = dict(name=f"{name}-{seed}", steps=budget.steps, learning_rate=3e-3, seed=seed, options=options)
    results = train(agent, lambda agent: agent(), evaluate, **settings)
    results |= run_episodes(environment, agent.choose_action, "test", budget) | dict(training_violation=max(excesses))
    results["max_violation"] = max(results["test_violation"], results["training_violation"])
    layer = getattr(agent.head, "layer", None)
    return results | dict(engine=layer and layer.solve(torch.zeros_like(environment.demand)).engine)


@torch.no_grad()
def run_episodes(environment: Environment, choose: Callable[[Tensor], Tensor], split: str, budget: Budget) -> dict:
    """An infeasible action is counted, and replaced by the nearest feasible one, so that it gains nothing."""
    generator, costs, excesses = torch.Generator().manual_seed(EPISODE_SEEDS[split]), [], []
    state = environment.draw_states(budget.episode_count, generator)
    for _ in range(EPISODE_LENGTH):
        action = choose(state)
        excesses.append(environment.compute_excess(state, action).amax(1))
        if excesses[-1].max() > TOLERANCE:
            action = glinsat.nearest(action, environment.constraints, b_le=environment.get_limits(state))
        state, cost = environment.step(state, action, generator)
        costs.append(cost.mean().item())
    excess = torch.cat(excesses)
    return dict(
        cost=fmean(costs),
        infeasible_fraction=(excess > TOLERANCE).double().mean().item(),
        test_violation=excess.max().item(),
    )


def summarize_seeds(runs: list[dict]) -> dict:
    means = {key: fmean(run[key] for run in runs) for key in ("cost", "infeasible_fraction", "seconds")}
    worst = {key: max(run[key] for run in runs) for key in ("test_violation", "training_violation")}
    return means | dict(cost_deviation=stdev(run["cost"] for run in runs)) | worst


if __name__ == "__main__":
    cli.run(
        main, cli.make_parser("allocation", __doc__, "an .npz file with the arrays usage, capacity, demand and weight")
    )
