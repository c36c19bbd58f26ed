"""Assigns each row and column of a standard form to a graph, for `batch=`."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from glinsat._arrays import Array, get_device, get_namespace, is_tracing, to_device, to_numpy
from glinsat._entries import Entries
from glinsat._problem.fields import MATRICES
from glinsat._problem.standard_form import StandardForm

_MAX_COUNT = 1 << 24  # each graph has a report, even one with no variable


class Graphs(NamedTuple):
    """The index of the graph of each row, and of each column."""

    rows: np.ndarray
    columns: np.ndarray
    graph_count: int


def assign_graphs(batch: Any, scores: Array, form: StandardForm) -> Graphs:
    """Values decide which variables a row links, since a dense matrix that needs a gradient lists its zeros."""
    xp = get_namespace(scores)
    if not (xp.can_cache(xp.stop_gradient(scores)) and xp.has_values(scores)) or is_tracing():
        raise ValueError(
            "batch= needs NumPy arrays or ordinary tensors, since it reads the graphs' pattern; use it outside "
            "torch.func, torch.export and JAX"
        )
    given = to_numpy(batch)
    if given.dtype.kind not in "iu" or given.shape != (form.count,) or given.min() < 0 or given.max() >= _MAX_COUNT:
        raise ValueError(
            f"batch must hold an integer from 0 to {_MAX_COUNT - 1} for each of the {form.count} variables, the index "
            f"of its graph; got {given.dtype} of shape {given.shape}"
        )
    row_count, column_count = form.rhs.shape[-1], form.lower.shape[-1]
    row, column = to_numpy(form.pattern)[:, find_nonzero_entries(form.matrix)]
    links = sp.coo_array((np.ones(len(row), bool), (row, row_count + column)), (row_count + column_count,) * 2)
    component_count, component = connected_components(links, directed=False)
    scored = component[row_count : row_count + form.count]
    graph = np.full(component_count, -1)
    graph[scored] = given
    if len(conflicts := np.flatnonzero(graph[scored] != given)):
        raise ValueError(_describe_link(form, given, row, column, conflicts[0], graph[scored[conflicts[0]]]))
    # A row with no variable, as for an isolated node, goes with the row before it, and so do its own columns.
    rows = graph[component[:row_count]]
    previous = np.maximum.accumulate(np.where(rows < 0, 0, np.arange(row_count)))
    graph[component[:row_count][rows < 0]] = rows[previous][rows < 0]
    graph = graph.clip(0)[component]
    return Graphs(graph[:row_count], graph[row_count:], int(given.max()) + 1)


def find_nonzero_entries(matrix: Entries) -> np.ndarray:
    """A mask of the entries that are not 0 in every sample."""
    return (to_numpy(matrix.values) != 0).any(tuple(range(matrix.values.ndim - 1)))


def drop_links(matrix: Entries, row_graphs: np.ndarray, column_graphs: np.ndarray) -> Entries:
    """Without the entries between two graphs."""
    row, column = to_numpy(matrix.pattern)
    if (is_inside := row_graphs[row] == column_graphs[column]).all():
        return matrix
    kept, xp = to_device(np.flatnonzero(is_inside), get_device(matrix.values)), get_namespace(matrix.values)
    return Entries(xp.gather(matrix.values, kept), get_namespace(kept).gather(matrix.pattern, kept), *matrix[2:])


def _describe_link(form: StandardForm, given: np.ndarray, row: Any, column: Any, variable: int, other: int) -> str:
    row, graph = row[column < form.count], given[column[column < form.count]]
    any_graph = np.zeros(form.rhs.shape[-1], given.dtype)
    any_graph[row] = graph
    if not len(linking := np.flatnonzero(any_graph[row] != graph)):
        cause = f"auxiliary variables link graphs {given[variable]} and {other}"
    else:
        index = row[linking[0]]
        name, own = [(name, own) for name, count in zip(MATRICES, form.counts) for own in range(count)][index]
        cause = f"{name} row {own} links graphs {graph[linking[0]]} and {any_graph[index]}"
    return f"batch needs independent graphs, but {cause}. Give each graph its own rows, or leave out batch"
