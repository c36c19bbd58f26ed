"""Integer programs, with each of HiGHS's points checked on the data as given."""

import math
import time

import numpy as np
import scipy.sparse as sp

from glinsat._decode.linear import STATUSES, solve_linear
from glinsat._decode.program import RESOLUTION, ROUNDING, Outcome, Program, compute_min_gap, normalise_scores
from glinsat._status import Status

_DIGIT = 2.0**12  # the factor by which each round shrinks the scores; its rows have coefficients up to this
_TOLERANCE = 2.0**-16  # well above HiGHS's own for integer programs
_CONFIRMING_NODES = 1000  # for confirming "infeasible" without presolve's short proofs
_COMPLETION_SECONDS = 1.0  # past the deadline, to make the best point found meet the rows


def solve_integer(program: Program, deadline: float) -> Outcome:
    """Tries the relaxation first, which is several times quicker and often integral already."""
    status, relaxed = solve_linear(program, deadline)
    if status == Status.INFEASIBLE or not (program.integer & (program.lower < program.upper)).any():
        return status, relaxed
    if status == Status.INVALID_INPUT:  # unbounded, if it has any point
        status = _search_tree(program._replace(scores=0 * program.scores), deadline)[0]
        return Status.INVALID_INPUT if status == Status.SOLVED else status, None
    if status == Status.SOLVED and relaxed is not None:
        rounded = np.where(program.integer, relaxed.round(), relaxed)
        change = np.abs(rounded - relaxed)
        is_as_good = (
            change.max() < RESOLUTION and np.abs(program.scores) @ change <= compute_min_gap(program.scores) / _DIGIT
        )
        if is_as_good and not program.compute_violation(rounded).any():
            return status, rounded

    reduced, units = program.reduce()
    min_gap, (status, x) = compute_min_gap(reduced.scores), _search_tree(reduced, deadline)
    while x is not None and status == Status.SOLVED and RESOLUTION * np.abs(reduced.scores).max() > min_gap:
        reduced, x = _remove_leading_digits(reduced, x)
        status, x = _search_tree(reduced, deadline, x)
    if x is None:
        return status, None
    x = program.restore(units * x[: len(units)])
    completed = _solve_continuous(program, x, deadline) if len(reduced.scores) > len(units) else None
    return status, x if completed is None else completed


def _remove_leading_digits(program: Program, x: np.ndarray) -> tuple[Program, np.ndarray]:
    """The same program with smaller scores, and `x`, which is nearly optimal, as a point of it.

    With `scores = unit * digits + remainders`, a new variable stands for how far `digits . x` is from its value at `x`.
    It can move only as far as the remainders can make up for. If the digits cover a continuous variable, whose value
    is itself rounded, the large scores are taken whole and their total is fixed.
    """
    unit = np.abs(program.scores).max() / _DIGIT
    large = np.abs(program.scores) > unit / 2
    if program.integer[large].all():
        remainders = np.array([math.remainder(score, unit) for score in program.scores])  # this rounds nothing
        digits, rounding = ((program.scores - remainders) / unit).round(), 0.0
        widths = (program.upper - program.lower).clip(max=1 / RESOLUTION)
        max_change = np.floor(np.abs(remainders / unit) @ widths + 1 / _DIGIT)
    else:
        remainders, digits, rounding, max_change = program.scores * ~large, large * program.scores / unit, ROUNDING, 0.0
    matrix = sp.block_array([[program.matrix, None], [sp.csr_array(digits[None]), -sp.eye_array(1)]], format="csr")
    added = (digits @ x, digits @ x, -max_change, max_change, True, rounding)
    extended = [np.append(field, entry) for field, entry in zip(program[2:], added)]
    return Program(np.append(remainders, unit if max_change else 0), matrix, *extended), np.append(x, 0)


def _solve_continuous(program: Program, x: np.ndarray, deadline: float) -> np.ndarray | None:
    """The best point with the integers of `x`, if there is one."""
    bounds = {side: np.where(program.integer, x, getattr(program, side)) for side in ("lower", "upper")}
    return solve_linear(program._replace(**bounds), max(deadline, time.monotonic() + _COMPLETION_SECONDS))[1]


def _search_tree(program: Program, deadline: float, best: np.ndarray | None = None) -> Outcome:
    """HiGHS's branch and bound, continued wherever its answer depends on its tolerances, as it does under a big M."""
    nodes = [program]
    while nodes:
        node = nodes.pop()
        is_free_integer = node.integer & (node.lower < node.upper)
        status, candidate = _branch_and_bound(node, deadline) if is_free_integer.any() else solve_linear(node, deadline)
        if candidate is None:
            if status == Status.INFEASIBLE:
                continue
            return status, best
        nearest = candidate.round().clip(node.lower, node.upper)
        x = _solve_continuous(node, nearest, deadline)
        if x is not None and (best is None or program.compute_objective(x) > program.compute_objective(best)):
            best = x
        if status != Status.SOLVED:
            return status, best
        tolerance = RESOLUTION * (np.abs(node.scores) @ np.abs(candidate))
        is_refuted = x is not None and node.scores @ (x - candidate) > tolerance + _TOLERANCE * (
            np.abs(node.scores) @ np.abs(x)
        )
        if not is_free_integer.any() or (
            best is not None and node.scores @ (candidate - best) <= tolerance and not is_refuted
        ):
            continue
        rounded = np.where(node.integer, nearest, candidate)
        branching_score = (
            abs(node.matrix).T @ (node.compute_violation(rounded) > 0) * (np.abs(candidate - rounded) + ROUNDING)
        )
        chosen = np.where(is_free_integer, branching_score + ROUNDING * np.abs(candidate - rounded), -1).argmax()
        value = nearest[chosen]
        for low, high in ((node.lower[chosen], value - 1), (value + 1, node.upper[chosen]), (value, value)):
            if low <= high:
                nodes.append(node._replace(lower=node.lower.copy(), upper=node.upper.copy()))
                nodes[-1].lower[chosen], nodes[-1].upper[chosen] = low, high
    return Status.INFEASIBLE if best is None else Status.SOLVED, best


def _branch_and_bound(program: Program, deadline: float) -> Outcome:
    from scipy.optimize import milp

    reduced, units = program.reduce()
    matrix = reduced.matrix.tocsc()
    # Presolve may cut off integer points that only just meet an inequality. The caller checks each point.
    is_widened = np.isinf(reduced.row_upper - reduced.row_lower) & (abs(matrix) @ ~reduced.integer == 0)
    margin = _TOLERANCE * is_widened * abs(matrix).max(axis=1).toarray().ravel()
    rows = matrix, reduced.row_lower - margin, reduced.row_upper + margin
    box = np.array([reduced.lower, reduced.upper])
    near_box = np.where(np.abs(box) * ROUNDING < 1, box, [[-np.inf], [np.inf]])  # far bounds ruin presolve's sums
    status = Status.MAX_ITER
    for bounds, extra_options in ((near_box, {}), (box, dict(presolve=False, node_limit=_CONFIRMING_NODES))):
        options = dict(time_limit=max(deadline - time.monotonic(), 0.0), mip_rel_gap=0.0, **extra_options)
        result = milp(
            -normalise_scores(reduced.scores),
            integrality=reduced.integer,
            bounds=bounds,
            constraints=rows,
            options=options,
        )
        if result.x is not None:
            return STATUSES.get(result.status, Status.MAX_ITER), program.restore(units * result.x)
        status = Status.INFEASIBLE if result.status == 2 else status
    return status, None
