"""Raises the error for failed samples, and words it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from glinsat._arrays import Array, get_namespace, to_device, to_numpy
from glinsat._entries import Entries
from glinsat._planner.conflicts import build_system, find_conflicting_groups
from glinsat._planner.structures import Structure
from glinsat._solver import faults
from glinsat._solver.regularizers import REGULARIZERS
from glinsat._solver.tasks import ITERATIONS, REPORT_WIDTH, STATUS, VIOLATION, NormalProblem, Problem, Result
from glinsat._status import ROW_KINDS, ConvergenceError, InfeasibleError, InvalidInputError, Status, UnboundedError
from glinsat._symbolic.blocks import Pattern

_MAX_LISTED = 8
_FALLBACK = "To carry on with the other samples, call solve() and read its status."


def find_faults(problem: Problem, pattern: Pattern, regularizer: str) -> dict[str, Array]:
    """For each cause of `INVALID_INPUT`, a mask of the elements at fault."""
    (unregularized_start, _, count), xp, scores = pattern.kinds, get_namespace(problem.scores), problem.scores
    is_unregularized = to_device(np.arange(count) >= unregularized_start, xp.get_device(scores))
    bounds = problem.lower[..., :count], problem.upper[..., :count]
    *variables, nan_scores = faults.find_variable_faults(
        REGULARIZERS[regularizer], is_unregularized, scores, *bounds
    ).items()
    metric = problem.theta if problem.diagonal is None else problem.diagonal
    has_finite_coupling = problem.coupling is None or xp.all(xp.isfinite(problem.coupling), axis=-1, keepdims=True)
    return {
        "theta is not positive and finite": ~faults.is_positive(problem.theta),
        **dict(variables),
        "A_{kind} holds NaN or an infinity": ~xp.isfinite(problem.values),
        "b_{kind} holds NaN, or an infinity in an equality": xp.isnan(problem.rhs),
        "the metric is not semidefinite and finite": ~(faults.is_finite(metric) & has_finite_coupling),
        **dict([nan_scores]),  # last, since a bad metric or bound can cause them
    }


@np.errstate(all="ignore")
def check_solve(
    structure: Structure,
    problem: Problem,
    result: Result,
    report: Array,
    regularizer: str,
    counts: Sequence[int],
    rounding: float,
) -> None:
    """Raises for the gravest kind of failure. It needs the results as the methods left them, with no fallback."""
    report = to_numpy(report)
    statuses, batch = report[..., STATUS].ravel(), report.shape[:-1]
    for status in (Status.INVALID_INPUT, Status.INFEASIBLE, Status.UNBOUNDED, Status.STALLED, Status.MAX_ITER):
        if samples := np.flatnonzero(statuses == status).tolist():
            break
    else:
        return
    first = tuple(map(int, np.unravel_index(samples[0], batch)))
    own = Problem(*(array if array is None else to_numpy(array[first[: array.ndim - 1]]) for array in problem))
    found = Result(*(to_numpy(array[first]) for array in result))
    which, name = _name_samples(samples, batch)
    pattern = structure.pattern
    matrix = Entries(own.values, pattern.entries, *pattern.shape)
    if status == Status.INVALID_INPUT:
        cause = _describe_fault(own, pattern, regularizer, counts)
        raise InvalidInputError(f"Invalid input in {which}. In sample {name}, {cause}. {_FALLBACK}", samples)
    if status == Status.INFEASIBLE:
        if rows := _find_quick_conflict(own, pattern, counts, rounding):
            raise build_infeasible_error(samples, batch, ", ".join(_name_row(row, counts) for row in rows))
        weights = _weigh_certificate(structure, own, matrix, found.dual, found.report[STATUS::REPORT_WIDTH] == status)
        raise build_infeasible_error(samples, batch, f"the rows, most of all {_name_rows(weights, counts)}")
    if status == Status.UNBOUNDED:
        direction = _extract_direction(structure, found, pattern.kinds.unregularized_start)
        variables = _list_largest(abs(direction), lambda i: f"variable {i} {'rises' if direction[i] > 0 else 'falls'}")
        raise UnboundedError(
            f"The objective is unbounded for {which}. In sample {name}, it improves without limit along a direction in "
            f"which the metric is 0, and {variables}. Bound these variables, or give them a positive "
            f"weight. {_FALLBACK}",
            samples,
            direction,
        )
    excess = matrix.matvec(np.pad(np.nan_to_num(found.x.astype(float)), (0, pattern.shape[1] - len(found.x)))) - own.rhs
    excess = np.where(np.arange(len(excess)) < counts[0] + counts[1], excess.clip(0), abs(excess))
    ending, suggestion = ("stalled", "Raise tol") if status == Status.STALLED else ("stopped", "Raise max_iter or tol")
    raise ConvergenceError(
        f"The solver did not converge for {which}. Sample {name} {ending} after {int(report[first][ITERATIONS])} "
        f"iterations with a violation of {float(report[first][VIOLATION]):.1e}, worst in {_name_rows(excess, counts)}. "
        f"{suggestion}, lower theta, or set normalize_scores=True if the box is wide. {_FALLBACK}",
        samples,
    )


def build_infeasible_error(samples: list[int], batch: Sequence[int], conflict: str) -> InfeasibleError:
    which, name = _name_samples(samples, batch)
    return InfeasibleError(
        f"The constraints are infeasible for {which}. In sample {name}, no point within the bounds meets {conflict}. "
        f"Loosen or soften these rows, loosen the bounds, or mask fewer scores. {_FALLBACK}",
        samples,
    )


def check_derivative(problem: NormalProblem, report: Array) -> None:
    """A sample whose incoming gradient is not finite is no failure: like any operator, the solve passes that on."""
    if not (has_failed := to_numpy(report)[:, STATUS::REPORT_WIDTH].any(-1)).any():
        return
    weight, direction = to_numpy(problem.weight), to_numpy(problem.direction)
    is_finite = np.isfinite(np.where(weight[..., : direction.shape[-1]] > 0, direction, 0.0)).all(-1)
    is_finite &= ~np.isnan(weight).any(-1)
    if problem.target is not None:
        is_finite &= np.isfinite(to_numpy(problem.target)).all(-1)
    if samples := np.flatnonzero(has_failed & is_finite.ravel()).tolist():
        raise ConvergenceError(
            f"The derivative did not converge for samples {samples[:_MAX_LISTED]}: their rows are too ill-conditioned. "
            'Use linear_solver="auto", float64 scores or rescaled variables, or remove rows that are nearly dependent.',
            samples,
        )


def _describe_fault(own: Problem, pattern: Pattern, regularizer: str, counts: Sequence[int]) -> str:
    scores = np.pad(own.scores, (0, pattern.shape[1] - len(own.scores)))
    lower, upper = faults.fix_bounds(scores, own.lower, own.upper)
    causes = find_faults(own._replace(lower=lower, upper=upper), pattern, regularizer)
    text, index = next((text, int(mask.argmax())) for text, mask in causes.items() if mask.any())
    if "{kind}" not in text:
        return text if text.startswith("theta") else f"{text}, at variable {index}"
    kind, row = _locate_row(int(pattern.entries[0, index]) if text.startswith("A_") else index, counts)
    return f"{text.format(kind=kind)}, in row {row}"


def _name_samples(samples: list[int], batch: Sequence[int]) -> tuple[str, str]:
    """A phrase for all of them, and the index of the first."""
    indices = [tuple(map(int, np.unravel_index(sample, batch or (1,)))) for sample in samples[:_MAX_LISTED]]
    names = [str(index[0] if len(index) == 1 else index) for index in indices]
    return f"sample{'s' * (len(samples) > 1)} {_join_names(names, len(samples))} of {math.prod(batch)}", names[0]


def _find_quick_conflict(own: Problem, pattern: Pattern, counts: Sequence[int], rounding: float) -> list[int] | None:
    bounds = faults.fix_bounds(np.pad(own.scores, (0, pattern.shape[1] - len(own.scores))), own.lower, own.upper)
    row_rounding = rounding if own.rounding is None else rounding + own.rounding
    system = build_system(own.values, own.rhs, *bounds, pattern.entries, counts, len(own.scores), row_rounding)
    return find_conflicting_groups(system, np.arange(len(own.rhs)), is_quick=True)


def _weigh_certificate(structure: Structure, own: Problem, matrix: Entries, ray: Any, is_infeasible: Any) -> Any:
    """Each row's part in it. `is_infeasible` has a flag for each block."""
    if (own.rhs == -math.inf).any():
        return (own.rhs == -math.inf).astype(float)
    widths = np.nan_to_num(own.upper - own.lower, posinf=1.0)
    row_norms = matrix.with_values(matrix.values * widths[matrix.pattern[1]]).compute_row_max_norms()
    weights = np.nan_to_num(abs(ray) * (row_norms + abs(own.rhs)), posinf=0.0)
    for block_group in structure.block_groups if len(is_infeasible) > 1 else ():  # other blocks hold duals
        weights[block_group.rows[~is_infeasible[block_group.first_block :][: block_group.block_count]]] = 0
    return weights


def _extract_direction(structure: Structure, found: Result, count: int) -> np.ndarray:
    """The first `count` entries of the unbounded blocks' certificates, with a max norm of 1."""
    direction, is_unbounded = found.reduced.astype(float), found.report[STATUS::REPORT_WIDTH] == Status.UNBOUNDED
    for block_group in structure.block_groups if len(is_unbounded) > 1 else ():
        direction[block_group.columns[~is_unbounded[block_group.first_block :][: block_group.block_count]]] = 0
    return direction[:count] / abs(direction[:count]).max()


def _list_largest(weights: np.ndarray, get_name: Callable[[int], str]) -> str:
    chosen = np.flatnonzero(weights > 1e-2 * weights.max(initial=0))
    largest = sorted(chosen[np.argsort(-weights[chosen], stable=True)[:_MAX_LISTED]].tolist())
    return _join_names(list(map(get_name, largest)), len(chosen))


def _name_rows(weights: np.ndarray, counts: Sequence[int]) -> str:
    """Those with the largest weights."""
    return _list_largest(weights, lambda row: _name_row(row, counts)) or "no row"


def _name_row(row: int, counts: Sequence[int]) -> str:
    return "A_{} row {}".format(*_locate_row(row, counts))


def _locate_row(row: int, counts: Sequence[int]) -> tuple[str, int]:
    block = int(np.searchsorted(np.cumsum(counts), row, side="right"))
    return ROW_KINDS[block], row - sum(counts[:block])


def _join_names(names: list[str], count: int) -> str:
    return ", ".join(names) + (f" and {count - len(names)} more" if count > len(names) else "")
