"""Evaluates a term with the sparse factor, and reports whether float64 was enough for it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from glinsat._sampling.lanes import LANES, lanewise
from glinsat._sampling.sparse_factor import Plan, eliminate_node, fill_lanes, invert_selected, solve_system
from glinsat._sampling.terms import BINARY, GAUSSIAN, SHANNON, SUM_ERROR, Problem, Term
from glinsat._solver.primitives import clip, maximum, where
from glinsat._solver.regularizers import REGULARIZERS
from glinsat._symbolic.compiled import compiled, inlined

_MAX_ITERATIONS = 10  # far from the answer, a step may move `z` by only 1, and the basis is quicker
_MAX_ERROR = 0.1  # relative, in a weight: with more, rounding could hide that the rows force a column to its bound
_DEPENDENT_PIVOT = 2.0**-40  # as a fraction of its diagonal: what rounding leaves of a redundant row
_SCRATCH, _VALUE, _STEP_NORM, _ERROR, _TOL = range(5)


class Lanes(NamedTuple):
    """The state of a group of samples. The last axis is the lane, and the first the slot or the node."""

    slots: np.ndarray
    inverse: np.ndarray
    scalars: np.ndarray
    lower: np.ndarray  # for a row, `rhs`
    upper: np.ndarray  # for a row, `rhs_error`
    width: np.ndarray  # for a row, `is_row_used`
    gain: np.ndarray  # for a row, the sum of its terms' distances from their bounds
    reduced: np.ndarray  # for a row, the change in its dual
    weights: np.ndarray
    step: np.ndarray
    slope: np.ndarray  # `d log D / ds`; for a row, its diagonal before any row is eliminated
    anchor: np.ndarray  # the nearer bound; for a row, the error of its residual


@compiled
def evaluate_sparse(
    plan: Plan,
    kind: int,
    problem: Problem,
    estimate: np.ndarray,
    tol: float,
    term: Term,
    finds_rank: bool,
    start: int,
    stop: int,
) -> None:
    """Takes Newton steps from an estimate of `s` until `z` is within `tol`, for that range of samples.

    With `finds_rank`, it clears `is_row_used` for each row that depends on earlier ones.
    """
    column_count, node_count = estimate.shape[1], len(plan.start) - 1
    slots, nodes = np.empty((2, len(plan.node), LANES)), np.empty((9, node_count, LANES))
    lanes = Lanes(
        slots[0], slots[1], np.full((5, LANES), tol), nodes[0], nodes[1], nodes[2], nodes[3], nodes[4], nodes[5],
        nodes[6], nodes[7], nodes[8],
    )  # fmt: skip
    for first in range(start, stop, LANES):
        _load_group(plan, kind, problem, estimate, (start, first), lanes)
        for _ in range(_MAX_ITERATIONS):
            _form_system(plan, kind, lanes, column_count)
            for node in range(column_count, node_count):
                _invert_pivot(lanes, node, finds_rank)
                eliminate_node(plan, lanes.slots, lanes.weights, node, lanes.scalars)
            solve_system(plan, lanes.slots, lanes.weights, lanes.step, lanes.scalars)
            for node in range(node_count):
                _take_step(lanes, node, node < column_count and kind != GAUSSIAN)
            if not _has_unconverged_lane(lanes, tol):
                break
        invert_selected(plan, lanes.slots, lanes.weights, lanes.inverse)
        for node in range(node_count):
            _finish_node(lanes, node, kind if node < column_count else -1)
        if kind != GAUSSIAN:
            solve_system(plan, lanes.slots, lanes.weights, lanes.step, lanes.scalars)
            for column in range(column_count):
                _project_gradient(lanes, column)
        _store_group(plan, kind, problem, tol, term, first, lanes, finds_rank)


@inlined
def _load_group(
    plan: Plan, kind: int, problem: Problem, estimate: np.ndarray, firsts: tuple[int, int], lanes: Lanes
) -> None:
    column_count = estimate.shape[1]
    _load_array(estimate, firsts, lanes.reduced, 0, None)
    _load_array(problem.values, firsts, lanes.slots, len(lanes.weights), plan.entry)
    _load_array(problem.width, firsts, lanes.width, 0, None)
    _load_array(problem.is_row_used, firsts, lanes.width, column_count, plan.row)
    if kind != GAUSSIAN:
        _load_array(problem.gain, firsts, lanes.gain, 0, None)
        _load_array(problem.lower, firsts, lanes.lower, 0, None)
        _load_array(problem.upper, firsts, lanes.upper, 0, None)
        _load_array(problem.rhs, firsts, lanes.lower, column_count, plan.row)
        _load_array(problem.rhs_error, firsts, lanes.upper, column_count, plan.row)
    lanes.reduced[column_count:] = 0.0


@inlined
def _load_array(array: np.ndarray, firsts: tuple[int, int], target: np.ndarray, offset: int, indices: Any) -> None:
    """An array that all samples share is loaded once. Spare lanes repeat the last sample."""
    start, first = firsts  # of the range, and of this group
    if first == start or len(array) > 1:
        for index in range(array.shape[1] if indices is None else len(indices)):
            source, own = np.uint64(index if indices is None else indices[index]), np.uint64(offset + index)
            for lane in range(LANES):
                target[own, lane] = array[np.uint64(min(first + lane, len(array) - 1)), source]


@inlined
def _form_system(plan: Plan, kind: int, lanes: Lanes, column_count: int) -> None:
    """`x` is its nearer bound plus a signed distance, which `step` holds for a column."""
    fill_lanes(lanes.scalars, _VALUE, 0)
    fill_lanes(lanes.scalars, _STEP_NORM, 0)
    fill_lanes(lanes.scalars, _ERROR, 0)
    for rows in (lanes.step, lanes.anchor, lanes.gain, lanes.slope):
        rows[column_count:] = 0.0
    lanes.slots[column_count : len(lanes.weights)] = 0.0
    lanes.slots[plan.start[column_count] :] = 0.0
    for column in range(column_count):
        _linearise_column(lanes, column, kind)
        for slot in range(plan.start[column], plan.start[column + 1]):
            _add_entry(lanes, column, slot, plan.node[slot], kind)
        eliminate_node(plan, lanes.slots, lanes.weights, column, lanes.scalars)
    for node in range(column_count, len(lanes.weights)):
        _finish_row(lanes, node, kind)


@inlined
def _has_unconverged_lane(lanes: Lanes, tol: float) -> bool:
    """One whose factor has failed cannot converge."""
    is_any = False
    for lane in range(LANES):
        is_any |= tol < lanes.scalars[_STEP_NORM, lane] and abs(lanes.scalars[_VALUE, lane]) < math.inf
    return is_any


def _trace_cases(value: Any, *cases: int) -> Iterator[int]:
    for case in cases:
        with value.code.when(value == case):
            yield case


@lanewise
def _linearise_column(lanes: Any, j: Any, kind: Any) -> None:
    for case in _trace_cases(kind, BINARY, SHANNON, GAUSSIAN):
        width = lanes.width[j]
        gain, is_free = width if case == GAUSSIAN else lanes.gain[j], width > 0.0
        z, factor, exponent = where(is_free, gain * lanes.reduced[j], 0.0), gain * width, 0.0
        if case == GAUSSIAN:
            lanes.step[j], lanes.weights[j] = width * z, factor
        elif case == SHANNON:
            lanes.step[j] = distance = width * z.exp()
            lanes.anchor[j], lanes.weights[j], lanes.slope[j], exponent = lanes.lower[j], gain * distance, gain, z
        else:
            p, q, slope = REGULARIZERS["binary"].compute_primal(z, 0.0, 1.0)
            lanes.anchor[j] = where(z > 0.0, lanes.upper[j], lanes.lower[j])
            lanes.step[j], lanes.weights[j], lanes.slope[j] = (
                width * where(z > 0.0, -q, p),
                factor * slope,
                gain * (q - p),
            )
            factor, exponent = factor * maximum(p, q) * maximum(p, q), -abs(z)  # the weight itself may underflow
        lanes.scalars[_VALUE] -= exponent + where(is_free, factor.log(), 0.0)


@lanewise
def _add_entry(lanes: Any, j: Any, slot: Any, i: Any, kind: Any) -> None:
    with kind.code.when(kind < GAUSSIAN):
        at_bound, distance = lanes.slots[slot] * lanes.anchor[j], lanes.slots[slot] * lanes.step[j]
        lanes.step[i] += at_bound
        lanes.anchor[i] += abs(at_bound)
        lanes.slope[i] += distance
        lanes.gain[i] += abs(distance)


@lanewise
def _finish_row(lanes: Any, i: Any, kind: Any) -> None:
    """Where the bounds meet a row to rounding, they meet it exactly, so that tiny distances keep their digits.

    Its terms of each sign must then balance. A step on the logarithm of their ratio does that at once for a lone row.
    """
    with kind.code.when(kind < GAUSSIAN):
        error, residual = lanes.upper[i] + SUM_ERROR * lanes.anchor[i], lanes.step[i] - lanes.lower[i]
        is_met, total = abs(residual) <= error, maximum(lanes.gain[i], np.finfo(float).tiny.item())
        imbalance = clip(lanes.slope[i] / total, SUM_ERROR - 1.0, 1.0 - SUM_ERROR)
        excess = ((1.0 + imbalance) / (1.0 - imbalance)).log() / 2.0 - imbalance
        lanes.step[i] = where(is_met, total * excess, residual)
        lanes.anchor[i] = where(is_met, 0.0, error / total)
    lanes.slope[i] = lanes.slots[i]


@lanewise
def _invert_pivot(lanes: Any, i: Any, finds_rank: Any) -> None:
    pivot = lanes.slots[i]
    with finds_rank.code.when(finds_rank > 0):
        lanes.width[i] = where(pivot > _DEPENDENT_PIVOT * lanes.slope[i], lanes.width[i], 0.0)
    is_used = lanes.width[i] > 0.0
    lanes.weights[i] = where(is_used, -1.0 / pivot, 0.0)
    lanes.scalars[_VALUE] += where(is_used, where(pivot > 0.0, pivot.log(), math.nan), 0.0)


@lanewise
def _take_step(lanes: Any, j: Any, is_measured: Any) -> None:
    lanes.reduced[j] += lanes.step[j]
    with is_measured.code.when(is_measured > 0):
        lanes.scalars[_STEP_NORM] = maximum(lanes.scalars[_STEP_NORM], abs(lanes.gain[j] * lanes.step[j]))


@lanewise
def _finish_node(lanes: Any, j: Any, kind: Any) -> None:
    """The value takes the last step to first order. A column's `inverse` becomes its `grad_log_weight`."""
    for case in _trace_cases(kind, -1, BINARY, SHANNON, GAUSSIAN):
        if case < 0:  # a row
            error = lanes.slope[j] * lanes.inverse[j] * maximum(lanes.anchor[j], SUM_ERROR / lanes.scalars[_TOL])
            lanes.scalars[_ERROR] = maximum(lanes.scalars[_ERROR], error)
            lanes.step[j] = 0.0
        elif case == GAUSSIAN:
            z = where(lanes.width[j] > 0.0, lanes.width[j] * lanes.reduced[j], 0.0)
            lanes.scalars[_VALUE] += z * z
            lanes.inverse[j] += z * z - 1.0
            lanes.slope[j] = 2.0 * lanes.width[j] * z
        else:
            lanes.inverse[j] -= 1.0
            lanes.slope[j] *= lanes.inverse[j]
            lanes.scalars[_VALUE] += lanes.slope[j] * lanes.step[j]
            lanes.step[j] = lanes.slope[j]


@lanewise
def _project_gradient(lanes: Any, j: Any) -> None:
    lanes.slope[j] += lanes.weights[j] * lanes.step[j]


@inlined
def _store_group(
    plan: Plan, kind: int, problem: Problem, tol: float, term: Term, first: int, lanes: Lanes, finds_rank: bool
) -> None:
    column_count, has_details = term.grad_scores.shape[1], len(term.reduced) > 0
    for lane in range(min(LANES, len(term.value) - first)):
        sample, scalars = np.uint64(first + lane), lanes.scalars[:, lane]
        term.value[sample] = scalars[_VALUE]
        term.is_accurate[sample] = (
            scalars[_STEP_NORM] <= tol and scalars[_ERROR] <= _MAX_ERROR and abs(scalars[_VALUE]) < math.inf
        )
        for column in range(column_count):
            term.grad_scores[sample, column] = lanes.slope[column, lane]
        for column in range(column_count if kind == GAUSSIAN or has_details else 0):
            term.grad_log_weight[sample, column] = lanes.inverse[column, lane]
        if not has_details:
            continue
        for column in range(column_count):
            term.reduced[sample, column] = lanes.reduced[column, lane]
        for node, row in enumerate(plan.row, column_count):
            term.dual_step[sample, row], term.grad_rhs[sample, row] = lanes.reduced[node, lane], -lanes.step[node, lane]
            if finds_rank:
                problem.is_row_used[sample, row] = lanes.width[node, lane] > 0.0
        for slot, entry in enumerate(plan.entry, len(lanes.weights)):
            term.projection[sample, entry] = lanes.inverse[slot, lane]
