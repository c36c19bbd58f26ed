"""Learn short paths through 20 cities without labels: fixed start and end, and optionally a priority city."""

from argparse import Namespace
from dataclasses import asdict, dataclass

import torch
from tqdm import tqdm

from ..common import cli
from ..common.report import report, summarize
from ..common.training import process_group, train
from .maps import TEST_SEED, VALIDATION_SEED, tsplib_maps, uniform_maps
from .model import CITIES, TourNetwork, expected_length, tour_constraints
from .plot import plot_tours
from .search import beam_search, nearest_neighbour, optimal_lengths

DEADLINES = {"start_end": None, "priority": 6}
ROUNDING_THETA = 100.0


@dataclass
class Budget:
    width: int
    depth: int
    steps: int
    batch: int
    validation_maps: int
    test_maps: int
    exact_maps: int
    beam: int


FULL = Budget(
    width=64, depth=5, steps=5000, batch=128, validation_maps=1000, test_maps=10_000, exact_maps=200, beam=2048
)
QUICK = Budget(width=48, depth=2, steps=200, batch=64, validation_maps=64, test_maps=200, exact_maps=4, beam=128)


def main(options: Namespace) -> None:
    budget = QUICK if options.quick else FULL
    test = tsplib_maps(options.data, budget.test_maps) if options.data else uniform_maps(budget.test_maps, TEST_SEED)
    with process_group(options) as rank:
        test = test.to(options.device)
        fitted = {name: fit(name, budget, test, options) for name in DEADLINES}
    if rank > 0:
        return

    variants, comparison, drawn = {}, {}, {}
    for name, (model, results) in fitted.items():
        measured, paths, visits = evaluate(model, DEADLINES[name], test, budget)
        variants[name] = results | measured
        comparison |= {f"{name}, {method}": row for method, row in measured["methods"].items()}
        drawn[name] = DEADLINES[name], paths, visits
    metrics = summarize(list(variants.values())) | dict(budget=asdict(budget), variants=variants)
    report(options.out, metrics, comparison, plot_tours(test, drawn), "tours.png")


def fit(name: str, budget: Budget, test: torch.Tensor, options: Namespace) -> tuple[TourNetwork, dict]:
    def loss(model, cities):
        cities = cities.to(options.device)
        return expected_length(cities, model(cities)).mean()

    held_out = dict(validation=uniform_maps(budget.validation_maps, VALIDATION_SEED), test=test)
    torch.manual_seed(options.seed)
    model = TourNetwork(DEADLINES[name], budget.width, budget.depth).to(options.device)
    return model, train(
        model,
        lambda model: loss(model, torch.rand(budget.batch, CITIES, 2)),
        lambda model, split: loss(model, held_out[split]),
        name=name,
        steps=budget.steps,
        learning_rate=2e-3,
        seed=options.seed,
        options=options,
    )


@torch.no_grad()
def evaluate(model: TourNetwork, deadline: int | None, cities: torch.Tensor, budget: Budget) -> tuple:
    constraints = tour_constraints(deadline)
    visits, sharp = model(cities), model(cities, theta=ROUNDING_THETA)
    chunks = tqdm(list(zip(cities.split(16), visits.split(16))), "beam search")
    paths = torch.cat([beam_search(*chunk, deadline, budget.beam) for chunk in chunks])
    optimal = optimal_lengths(cities[: budget.exact_maps], deadline)

    def measure(matrices):
        feasible = constraints.violation(matrices.flatten(1)) == 0
        lengths = expected_length(cities, matrices)
        gaps = (lengths[: len(optimal)] / optimal - 1)[feasible[: len(optimal)]]
        return dict(
            feasible_share=feasible.double().mean().item(),
            mean_length=lengths[feasible].mean().item() if feasible.any() else None,
            optimality_gap=gaps.mean().item() if len(gaps) else None,
        )

    identity = torch.eye(CITIES, device=cities.device)
    measured = dict(
        max_violation=constraints.violation(torch.cat([visits, sharp]).flatten(1)).max().item(),
        engine=model.layer.solve(model.scores(cities[:1])).engine,
        methods={
            "beam_search": measure(identity[paths].mT),
            "rounding": measure(sharp.round()),
            "nearest_neighbour": measure(identity[nearest_neighbour(cities, deadline)].mT),
            "exact_on_subset": dict(mean_length=optimal.mean().item()),
        },
    )
    return measured, paths, visits


if __name__ == "__main__":
    cli.run(main, cli.make_parser("tsp", __doc__, "test on cities from a TSPLIB file, or a directory of them"))
