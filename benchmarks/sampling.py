"""The cost of a density, of a random vertex and of `decode`, as multiples of the layer's own cost.

python -m benchmarks.sampling [--quick] [--only density|vertex|decode] [--threads N] [--theta THETA]
"""

import argparse
import statistics
import time

import numpy as np
import torch

import glinsat
from benchmarks import families
from glinsat import sets
from glinsat.distributions import PolytopeNormal

BATCH_SIZE = 128
DRAW_COUNT = 4
SAMPLING_SECONDS = 0.6


def build_flow(node_count, arc_count):
    """A ring with random chords, and integer capacities and supplies."""
    rng, ring = np.random.default_rng(0), np.arange(node_count)
    tail = np.r_[ring, rng.integers(node_count, size=arc_count - node_count)]
    head = (tail + np.r_[np.ones(node_count, int), rng.integers(1, node_count, arc_count - node_count)]) % node_count
    capacity = rng.integers(2, 6, arc_count)
    flow = rng.integers(1, capacity)
    return sets.flow(tail, head, np.bincount(tail, flow) - np.bincount(head, flow), capacity)


def build_masked_assignment(side):
    return sets.assignment(side) & glinsat.Constraints(lower=0, upper=1 - np.eye(side), shape=(side, side))


INTEGRAL_SETS = {
    "top 2 of 10": lambda: sets.top_k(10, 2),
    "top 10 of 100": lambda: sets.top_k(100, 10),
    "top 100 of 1,000": lambda: sets.top_k(1000, 100),
    "assignment 5 x 5": lambda: sets.assignment(5),
    "assignment 20 x 20": lambda: sets.assignment(20),
    "masked assignment 20 x 20": lambda: build_masked_assignment(20),
    "masked assignment 60 x 60": lambda: build_masked_assignment(60),
    "assignment 100 x 100": lambda: sets.assignment(100),
    "matching 20 x 24": lambda: sets.partial_matching(20, 24, 14),
    "routing 64 x 8": lambda: sets.routing(64, 8, 2, 20),
    "routing 512 x 8": lambda: sets.routing(512, 8, 2, 160),
    "flow, 240 arcs": lambda: build_flow(60, 240),
    "flow, 1,200 arcs": lambda: build_flow(300, 1200),
}
OTHER_SETS = {
    "tour of 20": lambda: glinsat.Constraints(**families.tour()),
    "portfolio of 493": lambda: glinsat.Constraints(**families.portfolio()),
    "dense 100 x 100": lambda: glinsat.Constraints(**families.dense()),
}


def measure_seconds(baseline, contender, draws, duration):
    """The median time of each function: CPU time on one thread. They alternate, so that both meet the same noise."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    for draw in draws:
        baseline(draw), contender(draw)
    times, end = [], clock() + duration
    while not times or clock() < end:
        for draw in draws:
            start = clock()
            baseline(draw)
            middle = clock()
            contender(draw)
            times.append((middle - start, clock() - middle))
    return [statistics.median(column) for column in zip(*times)]


def compare_density(layer, scores):
    """A plain step, and a step of soft actor-critic with a scale for each sample and variable."""
    upstream, scale = torch.randn_like(scores[0]), (0.5 + torch.rand_like(scores[0])).requires_grad_()

    def take_plain_step(loc):
        torch.autograd.grad((layer(loc) * upstream).sum(), loc)

    def take_policy_step(loc):
        policy = PolytopeNormal(layer, loc, scale)
        action = policy.rsample()
        torch.autograd.grad((action * upstream).sum() + policy.log_prob(action).sum(), (loc, scale))

    return take_plain_step, take_policy_step, [draw.requires_grad_() for draw in scores]


def compare_vertex(layer, scores):
    constraints, draws = layer.constraints, [(draw, layer(draw)) for draw in scores]
    return lambda draw: layer(draw[0]), lambda draw: glinsat.sample_vertex(draw[1], constraints), draws


def compare_decode(layer, scores):
    constraints = layer.constraints
    return layer, lambda draw: glinsat.decode(draw, constraints), scores


COMPARISONS = {
    "density": (compare_density, INTEGRAL_SETS | OTHER_SETS),
    "vertex": (compare_vertex, INTEGRAL_SETS | OTHER_SETS),
    "decode": (compare_decode, INTEGRAL_SETS),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="the first five sets only")
    parser.add_argument("--only", choices=COMPARISONS)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--theta", type=float, default=10.0)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    print("| Operation | Set | The layer, ms | Operation, ms | Ratio |\n| --- | --- | --- | --- | --- |")
    for operation in [options.only] if options.only else COMPARISONS:
        compare, builders = COMPARISONS[operation]
        for name, build in list(builders.items())[: 5 if options.quick else None]:
            layer = glinsat.GLinSAT(build(), options.theta)
            scores = [torch.randn(BATCH_SIZE, layer.constraints.n) for _ in range(DRAW_COUNT)]
            plain, own = measure_seconds(*compare(layer, scores), 0.0 if options.quick else SAMPLING_SECONDS)
            print(f"| {operation} | {name} | {1e3 * plain:.3g} | {1e3 * own:.3g} | {own / plain:.1f} |", flush=True)


if __name__ == "__main__":
    main()
