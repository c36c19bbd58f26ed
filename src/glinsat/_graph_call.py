"""Runs a call whose variables belong to several independent graphs, each with its own `theta` and status.

The graphs are one sample, whose blocks the solver treats alone. A graph's `theta` is folded into its scores. If graphs
fail, a second solve with their rows removed gives the others their derivatives.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from glinsat._arrays import Array, get_device, get_namespace, to_device, to_numpy
from glinsat._planner.structures import find_structure
from glinsat._problem.fields import MATRICES, Fields
from glinsat._problem.graphs import Graphs, assign_graphs, drop_links, find_nonzero_entries
from glinsat._problem.standard_form import StandardForm
from glinsat._problem.validation import broadcasts_to
from glinsat._solver.tasks import REPORT_WIDTH, STATUS, merge_statuses
from glinsat._status import InfeasibleError, InvalidInputError, SolveError, Status, UnboundedError

_MAX_LISTED = 8
_STATUSES = {
    InvalidInputError: Status.INVALID_INPUT,
    InfeasibleError: Status.INFEASIBLE,
    UnboundedError: Status.UNBOUNDED,
}


class GraphArguments(NamedTuple):
    batch: Any
    theta: Array | None  # for each graph; None if the call's own serves all
    build_form: Callable[..., StandardForm]  # the call's form again, given `edit_changes`


def run_by_graph(call: Any, is_strict: bool) -> tuple[tuple[Array, ...], StandardForm, Any]:
    """The outputs of `Call.run` with a report for each graph, the form, and a mask of the solved rows."""
    batch, theta, build_form = call.graphs
    if call.options.method == "apdagd" or call.options.linear_solver == "cg":
        raise ValueError('batch= needs the analysis of blocks, which method="apdagd" and linear_solver="cg" skip')
    graphs = assign_graphs(batch, call.scores, call.form)
    call, is_invalid = _drop_links(call, graphs, build_form), np.zeros(graphs.graph_count, bool)
    if theta is not None:
        theta, is_invalid = _parse_theta(theta, (*call.scores.shape[:-1], graphs.graph_count), get_device(call.scores))
        with get_namespace(call.scores).ignore_float_errors():
            call = _fold_theta(call, graphs, theta)
    if is_strict:
        return _run_strictly(call, graphs, is_invalid), call.form, None
    (x, dual, *others), report, is_row_solved = _run_leniently(call, graphs, is_invalid)
    dual = dual if theta is None else dual / _expand(theta, graphs.rows)
    return (x, dual, *others, report), call.form, is_row_solved


def _parse_theta(theta: Array, shape: tuple[int, ...], device: Any) -> tuple[Array, np.ndarray]:
    """With 1 in place of each invalid value, and a mask of those."""
    if not broadcasts_to(tuple(theta.shape), shape):
        raise ValueError(
            f"theta has shape {tuple(theta.shape)}, but with batch= it must be a scalar or have one value for each "
            f"graph, as {shape}"
        )
    xp = get_namespace(theta := to_device(theta, device))
    theta = xp.broadcast_to(theta, (*theta.shape[:-1], shape[-1]))
    is_valid = (theta > 0) & (theta < math.inf)
    return xp.where(is_valid, theta, 1.0), ~to_numpy(is_valid)


def _drop_links(call: Any, graphs: Graphs, build_form: Callable[..., StandardForm]) -> Any:
    """Listed zeros between graphs would join them into one block."""
    form, metric = call.form, call.metric

    def drop_from_changes(changes: Fields) -> Fields:
        rows = dict(zip(MATRICES, np.split(graphs.rows, np.cumsum(form.counts[:2]))))
        return changes | {
            name: drop_links(changes[name], rows[name], graphs.columns) for name in rows if name in changes
        }

    if (matrix := drop_links(form.matrix, graphs.rows, graphs.columns)).values is not form.values:
        form = build_form(drop_from_changes)  # or the slacks' widths would give those zeros a gradient
        matrix = drop_links(form.matrix, graphs.rows, graphs.columns)
    if metric and metric.below:
        below = drop_links(metric.below, graphs.columns, graphs.columns)
        if find_nonzero_entries(below).sum() < find_nonzero_entries(metric.below).sum():
            raise ValueError("batch needs independent graphs, but metric links two. Make it block diagonal")
        metric = metric._replace(below=below if below.values.shape[-1] else None)
    return call._replace(form=form._replace(values=matrix.values, pattern=matrix.index), metric=metric)


def _fold_theta(call: Any, graphs: Graphs, theta: Array) -> Any:
    """Multiplying a graph's objective by its `theta` multiplies its duals too, and leaves its point as it is."""
    xp, form, (warm_dual, warm_reduced) = get_namespace(call.scores), call.form, call.warm

    def scale(array: Array, first: int) -> Array:
        """A finite mask stays finite, and no NaN or infinity reaches the gradient of `theta`."""
        is_finite, limit = xp.isfinite(array), xp.finfo(array.dtype).max
        scaled = xp.where(is_finite, array, 0.0) * _expand(theta, graphs.columns[first : first + array.shape[-1]])
        return xp.where(is_finite, xp.astype(xp.clip(scaled, -limit, limit), array.dtype), array)

    return call._replace(
        scores=scale(call.scores, 0),
        form=form if form.costs is None else form._replace(costs=scale(form.costs, form.count)),
        warm=call.warm
        if warm_dual is None
        else (warm_dual * xp.stop_gradient(_expand(theta, graphs.rows)), warm_reduced),
    )


def _run_strictly(call: Any, graphs: Graphs, is_invalid: np.ndarray) -> tuple[Array, ...]:
    if failed := np.flatnonzero(np.broadcast_to(is_invalid, (*call.scores.shape[:-1], graphs.graph_count))).tolist():
        raise InvalidInputError(
            f"theta must be positive and finite, and is not for graphs {failed[:_MAX_LISTED]}", failed
        )
    try:
        return call.run(is_strict=True)
    except SolveError as error:
        statuses = _solve_once(call, graphs)[1][..., STATUS]
        status = _STATUSES.get(type(error))
        failed = np.flatnonzero(statuses == status if status else statuses).tolist()
        error.args, error.samples = (f"Graphs {failed[:_MAX_LISTED]} of {statuses.size} failed. {error}",), failed
        raise


def _run_leniently(call: Any, graphs: Graphs, is_invalid: np.ndarray) -> tuple[list[Array], Array, Array]:
    """The first four outputs, the report, and the mask of solved rows."""
    xp, device = get_namespace(call.scores), get_device(call.scores)
    outputs, report = _solve_once(call, graphs)
    report[..., STATUS] = np.where(is_invalid, Status.INVALID_INPUT, report[..., STATUS])
    fallback, is_uneliminated = xp.stop_gradient(outputs[0]), np.ones(report.shape[:-1], bool)
    while (is_uneliminated != (is_solved := report[..., STATUS] == Status.SOLVED)).any():
        is_uneliminated = is_solved
        outputs, latest = _solve_once(_remove_graphs(call, graphs, to_device(is_uneliminated, device)), graphs)
        report = np.where(is_uneliminated[..., None], latest, report)
        outputs[0] = xp.where(
            _expand(to_device(is_uneliminated, device), graphs.columns[: fallback.shape[-1]]), outputs[0], fallback
        )
    return outputs, to_device(report, device), _expand(to_device(is_uneliminated, device), graphs.rows)


def _solve_once(call: Any, graphs: Graphs) -> tuple[list[Array], np.ndarray]:
    """The first four outputs, and the report `(..., graph, field)`."""
    *outputs, reports = call.run(is_strict=False, with_block_reports=True)
    form, metric_pattern = call.form, call.metric and call.metric.below and call.metric.below.index
    structure = find_structure(
        form.pattern, metric_pattern, form.rhs, form.lower, outputs[0].shape[-1], form.linear, call.options
    )
    block_graphs = np.concatenate(
        [
            np.c_[graphs.rows[block_group.rows], graphs.columns[block_group.columns]][:, 0]
            for block_group in structure.block_groups
        ]
    )
    sample_shape = tuple(call.scores.shape[:-1])
    blocks = to_numpy(reports)[..., REPORT_WIDTH:].reshape(*sample_shape, len(block_graphs), REPORT_WIDTH)
    blocks = np.moveaxis(blocks, -2, 0)
    report = np.zeros((graphs.graph_count, *sample_shape, REPORT_WIDTH), np.float32)
    np.maximum.at(report, block_graphs, blocks)
    for block in np.flatnonzero(blocks[..., STATUS].any(tuple(range(1, blocks.ndim - 1)))):
        merged = report[block_graphs[block], ..., STATUS]
        merged[...] = merge_statuses(merged, blocks[block, ..., STATUS])
    return outputs, np.moveaxis(report, 0, -2).copy()


def _remove_graphs(call: Any, graphs: Graphs, is_uneliminated: Array) -> Any:
    """The call with the other graphs' rows absent, their variables fixed at 0, and none of their data read."""
    xp, form, metric = get_namespace(call.scores), call.form, call.metric

    def replace(array: Array, owners: np.ndarray, value: float) -> Array:
        return xp.where(_expand(is_uneliminated, owners[: array.shape[-1]]), array, value)

    if metric:
        metric = metric._replace(diagonal=replace(metric.diagonal, graphs.columns, 1.0))
    if metric and (below := metric.below):
        values = replace(below.values, graphs.columns[to_numpy(below.index)[0]], 0.0)
        metric = metric._replace(below=below.with_values(values))
    form = form._replace(
        values=replace(form.values, graphs.rows[to_numpy(form.pattern)[0]], 1.0),
        rhs=replace(form.rhs, graphs.rows, math.inf),
        lower=replace(form.lower, graphs.columns, 0.0),
        upper=replace(form.upper, graphs.columns, 0.0),
        costs=None if form.costs is None else replace(form.costs, graphs.columns[form.count :], 0.0),
    )
    return call._replace(scores=replace(call.scores, graphs.columns, 0.0), form=form, metric=metric)


def _expand(per_graph: Array, owners: np.ndarray) -> Array:
    return get_namespace(per_graph).gather(per_graph, to_device(owners, get_device(per_graph)))
