"""Decodes each graph of a call with `batch=` alone."""

from collections.abc import Callable
from typing import Any

import numpy as np

from glinsat._problem.graphs import assign_graphs
from glinsat._problem.standard_form import StandardForm


def decode_by_graph(
    decode_form: Callable[[np.ndarray, StandardForm, np.ndarray], tuple[Any, Any]],
    scores: np.ndarray,
    form: StandardForm,
    is_integer: np.ndarray,
    batch: Any,
) -> tuple[np.ndarray, np.ndarray]:
    """The point, and the status of each graph."""
    graphs = assign_graphs(batch, scores, form)
    x, status = np.empty_like(scores), np.zeros((*scores.shape[:-1], graphs.graph_count), np.int64)
    for graph in np.unique(graphs.columns[: form.count]):
        rows, columns = graphs.rows == graph, graphs.columns == graph
        variables = columns[: form.count]
        flags = np.broadcast_to(is_integer, form.count)[variables]
        x[..., variables], status[..., graph] = decode_form(scores[..., variables], _select(form, rows, columns), flags)
    return x, status


def _select(form: StandardForm, rows: np.ndarray, columns: np.ndarray) -> StandardForm:
    """The part of the form within these masks. It has no `linear`."""
    entries = rows[form.pattern[0]] & columns[form.pattern[1]]
    row, column = form.pattern[:, entries]
    return StandardForm(
        form.values[..., entries],
        form.rhs[..., rows],
        form.lower[..., columns],
        form.upper[..., columns],
        np.stack([rows.cumsum()[row], columns.cumsum()[column]]) - 1,
        tuple(int(mask.sum()) for mask in np.split(rows, np.cumsum(form.counts[:2]))),
        int(columns[: form.count].sum()),
        int(columns[form.count : form.count + form.auxiliary].sum()),
        None if form.costs is None else form.costs[..., columns[form.count :][: form.costs.shape[-1]]],
        (),
        form.rounding if isinstance(form.rounding, float) else form.rounding[rows],
    )
