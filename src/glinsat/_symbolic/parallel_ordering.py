"""Reorders a factor so that its elimination tree is shallow, at the price of more fill-in.

Minimum degree eliminates a chain, such as the periods of a schedule, from its ends, and a thread block must then take
its nodes one at a time. Eliminating an independent set in each round is cyclic reduction, which halves the chain.
"""

import numpy as np

from glinsat._symbolic.symbolic import Factor

_DEGREE_RATIO = 3  # to a round's smallest degree; the inside of a band has twice the degree of its ends
_MAX_GROWTH = 8  # of the operations: a graph that fills in more is no chain


def reorder_for_depth(factor: Factor) -> Factor | None:
    """None if it would take too many operations."""
    row_counts = np.diff(factor.start)
    neighbours: dict[int, set[int]] = {node: set() for node in range(len(row_counts))}
    for column, row in zip(np.repeat(np.arange(len(row_counts)), row_counts).tolist(), factor.row.tolist()):
        neighbours[column].add(row)
        neighbours[row].add(column)
    budget, columns = _MAX_GROWTH * int(row_counts @ row_counts), {}
    while neighbours:
        by_degree, blocked = sorted(neighbours, key=lambda node: len(neighbours[node])), set()
        max_degree = _DEGREE_RATIO * len(neighbours[by_degree[0]]) + 1
        for node in by_degree:
            if node not in blocked and len(neighbours[node]) <= max_degree:
                columns[node] = clique = neighbours.pop(node)
                if (budget := budget - len(clique) ** 2) < 0:
                    return None
                blocked |= clique
                for other in clique:
                    neighbours[other] |= clique
                    neighbours[other] -= {node, other}
    order = np.array(list(columns), np.int64)
    rank = np.argsort(order).tolist()
    rows = [sorted(rank[row] for row in clique) for clique in columns.values()]
    start = np.cumsum([0, *map(len, rows)])
    return Factor(
        factor.uneliminated, factor.order[order], start, np.array([row for own in rows for row in own], np.int64)
    )
