"""Learn to match keypoints between two images when both have points without a partner."""

from argparse import Namespace
from dataclasses import asdict, dataclass

import torch

from ..common import cli
from ..common.report import over_runs, report, summarize
from ..common.training import train
from .features import ResNet18, pixel_patches
from .model import HEADS, Matcher, PartialMatching, best_matches, constraint_data, f1_score, matching_loss, violation
from .pairs import Batch, Pairs
from .plot import plot_matches
from .views import read_directory_groups, stereo_groups


@dataclass
class Budget:
    steps: int
    batch: int
    seeds: int
    stereo_windows: dict[str, int]
    pairs: dict[str, int]


FULL = Budget(500, 128, 3, dict(train=400, validation=60, test=100), dict(validation=256, test=2000))
QUICK = Budget(60, 32, 1, dict(train=60, validation=10, test=20), dict(validation=32, test=200))


def main(options: Namespace) -> None:
    budget = QUICK if options.quick else FULL
    groups = read_directory_groups(options.data) if options.data else stereo_groups(budget.stereo_windows)
    backbone = pixel_patches if options.quick else ResNet18(options.device)
    torch.manual_seed(0)  # the same clutter and held-out pairs for every --seed
    pairs = {split: Pairs(groups[split], backbone, options.device) for split in groups}
    held_out = {split: pairs[split].draw(count) for split, count in budget.pairs.items()}
    test = held_out["test"]

    runs, drawn = {method: [] for method in HEADS}, {}
    for seed in range(options.seed, options.seed + budget.seeds):
        for method, head in HEADS.items():
            torch.manual_seed(seed)
            model = Matcher(test.features.shape[-1], head()).to(options.device)
            results = train(
                model,
                lambda model: matching_loss(model, pairs["train"].draw(budget.batch)),
                lambda model, split: matching_loss(model, held_out[split]),
                name=f"{method}_seed{seed}",
                steps=budget.steps,
                learning_rate=2e-3,
                seed=seed,
                options=options,
            )
            measured, matches = evaluate(model, test)
            runs[method].append(results | measured)
            drawn.setdefault(method, matches)

    comparison = {method: over_runs(runs[method], "f1") for method in runs}
    metrics = summarize(runs["glinsat"]) | dict(budget=asdict(budget), methods=comparison, runs=runs)
    report(options.out, metrics, comparison, plot_matches(pairs["test"].views, test, drawn["glinsat"]), "matches.png")


@torch.no_grad()
def evaluate(model: Matcher, batch: Batch) -> tuple[dict, torch.Tensor]:
    soft = model(batch)
    hard = best_matches(soft, batch)
    measured = dict(f1=f1_score(hard, batch.truth).mean().item(), max_violation=violation(soft, batch).max().item())
    if isinstance(model.head, PartialMatching):
        measured["engine"] = model.head.layer.solve(model.scores(batch).flatten(1), **constraint_data(batch)).engine
    return measured, hard


if __name__ == "__main__":
    cli.run(main, cli.make_parser("matching", __doc__, "a directory with images and keypoints.json"))
