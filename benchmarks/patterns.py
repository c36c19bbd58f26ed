"""The cost of a batch of graphs with a new pattern, as a multiple of the same call once the pattern is known.

python -m benchmarks.patterns [--quick]
"""

import argparse
import itertools
import time

import numpy as np
import torch

import glinsat

GRAPH_COUNTS = 32, 320
MIN_NODE_COUNT, MAX_NODE_COUNT = 20, 60
EDGES_PER_NODE = 2
STEP_COUNT = 40  # the first half is not timed: it compiles, and fills the cache of patterns


def draw_graphs(rng, graph_count):
    """Rings with random chords: both nodes of each edge, and the graph of each node."""
    node_counts = rng.integers(MIN_NODE_COUNT, MAX_NODE_COUNT + 1, graph_count)
    edges = []
    for first, count in zip(node_counts.cumsum() - node_counts, node_counts):
        ring, pairs = np.arange(count), np.array(np.triu_indices(count, 2))
        pairs = pairs[:, pairs[1] - pairs[0] < count - 1]
        chords = pairs[:, rng.choice(pairs.shape[1], (EDGES_PER_NODE - 1) * count, replace=False)]
        edges.append(first + np.c_[[ring, (ring + 1) % count], chords])
    return torch.tensor(np.concatenate(edges, 1)), torch.arange(graph_count).repeat_interleave(
        torch.tensor(node_counts)
    )


def build_incidence(edges, node_count, head_value=1.0):
    edge_count = edges.shape[1]
    index = torch.stack([edges.flatten(), torch.arange(edge_count).repeat(2)])
    values = torch.tensor([1.0, head_value]).repeat_interleave(edge_count)
    return torch.sparse_coo_tensor(index, values, (node_count, edge_count), check_invariants=False).coalesce()


def build_matching(edges, node_graphs):
    return dict(A_le=build_incidence(edges, len(node_graphs)), b_le=1.0), node_graphs[edges[0]]


def build_flow(edges, node_graphs):
    incidence = build_incidence(edges, len(node_graphs), -1.0)
    supply = incidence @ (torch.randint(2, 7, (edges.shape[1],)) / 8)
    return dict(A_eq=incidence, b_eq=supply), node_graphs[edges[0]]


def build_independent_set(edges, node_graphs):
    return dict(A_le=build_incidence(edges, len(node_graphs)).T.coalesce(), b_le=1.0), node_graphs


PROBLEMS = {"Matching": build_matching, "Flow": build_flow, "Independent set": build_independent_set}


def measure_call(layer, scores, fields):
    """The CPU seconds of a forward and a backward pass."""
    start = time.process_time()
    torch.autograd.grad(layer(scores, **fields).square().sum(), scores)
    return time.process_time() - start


def measure_steps(build_problem, graph_count, has_batch, step_count):
    """The median seconds of the first call on a pattern, and of the second."""
    layer, rng = glinsat.GLinSAT(glinsat.Constraints(lower=0, upper=1), theta=2.0), np.random.default_rng(has_batch)
    seconds = []
    for _ in range(step_count):
        fields, batch = build_problem(*draw_graphs(rng, graph_count))
        scores = torch.randn(len(batch), requires_grad=True)
        seconds.append([measure_call(layer, scores, fields | dict(batch=batch) if has_batch else fields) for _ in "12"])
    return np.median(seconds[step_count // 2 :], 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    is_quick = parser.parse_args().quick
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("| Rows | Graphs | `batch=` | New pattern | Known pattern | Ratio |\n" + "| --- " * 6 + "|")
    for name, graph_count, has_batch in itertools.product(PROBLEMS, (3,) if is_quick else GRAPH_COUNTS, (True, False)):
        new, known = measure_steps(PROBLEMS[name], graph_count, has_batch, 2 if is_quick else STEP_COUNT)
        cells = name, graph_count, "yes" if has_batch else "no", f"{1e3 * new:.1f} ms", f"{1e3 * known:.1f} ms"
        print("|", " | ".join(map(str, cells)), f"| {new / known:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
