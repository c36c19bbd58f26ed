"""Prepares a batch for the paper's solver, and picks each sample's precision."""

import functools
import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from glinsat._context import Context
from glinsat._entries import Entries
from glinsat._memory import require_batch
from glinsat._options import Options
from glinsat._planner.backends import choose_first_order_backend
from glinsat._planner.calls import run_solve
from glinsat._planner.failures import check_solve, find_faults
from glinsat._planner.inactive_rows import may_have_inactive_rows
from glinsat._planner.solver import Solver, build_engine
from glinsat._planner.structures import Structure
from glinsat._runtime.program import LaunchSequence
from glinsat._solver.constants import LONG_ROW
from glinsat._solver.faults import fix_bounds, get_fallback_value
from glinsat._solver.results import masked_reduced_score
from glinsat._solver.stages import (
    DUAL_ARRAYS,
    SOLVE_ARRAYS,
    Backend,
    get_inactive_rows_stage,
    list_first_order_stages,
)
from glinsat._solver.tasks import (
    ITERATIONS,
    REPORT_WIDTH,
    STATUS,
    VIOLATION,
    DualProblem,
    DualResult,
    Problem,
    Result,
    Settings,
)
from glinsat._status import Status
from glinsat._symbolic.blocks import build_single_block

APDAGD_TOL = 1e-3
_DEFAULT_MAX_ITER = 100_000
_FLOAT32_ITERATIONS = 20_000
_FLOAT32_SCORE = 1e4  # the largest scaled score whose rounding in float32 stays within the default tolerance
_LARGE_SCORE = 100.0


class _Prepared:
    def __init__(self, structure: Structure, options: Options, context: Context) -> None:
        block_group = build_single_block(structure.pattern)
        backend = Backend(
            choose_first_order_backend(block_group, options, context), has_long_rows=block_group.longest_row > LONG_ROW
        )
        engine = build_engine(backend.name, [block_group], block_group.shape[1], context)
        stages = list_first_order_stages(backend, options.tol or APDAGD_TOL)
        self.single, self.double = (LaunchSequence([stage], lambda _: engine, DUAL_ARRAYS, {}) for stage in stages)
        self.inactive_rows = {
            is_single: LaunchSequence([stage], lambda _: engine, SOLVE_ARRAYS, {})
            for is_single in (False, True)
            for stage in [get_inactive_rows_stage(backend, Settings(has_single_output=is_single))]
        }
        self.context, self.row_count = context, block_group.shape[0]
        with torch.inference_mode(False):
            self.entries = torch.tensor(structure.pattern.entries, device=context.device)


def solve_first_order(
    structure: Structure, solver: Solver, problem: Problem, counts: Sequence[int], scores: Tensor
) -> Result:
    """As `Solve`. The results carry autograd's graph if the problem's tensors do."""
    options, context, problem = solver.options, solver.context, problem._replace(scores=scores.contiguous())
    if (prepared := structure.prepared.get((options, context))) is None:
        prepared = structure.prepared[options, context] = _Prepared(structure, options, context)
    result = _solve(structure, prepared, problem, options)
    if counts:
        check_solve(structure, problem, result, result.report, "binary", counts, 0.0)
    if options.backward == "implicit" and may_have_inactive_rows(solver, problem):
        arrays, program = (*problem, *result), prepared.inactive_rows[scores.dtype == torch.float32]
        program.bind(arrays, scores.shape[:-1].numel(), (), context)(arrays)
    return _apply_fallback(problem, result) if result.report[..., STATUS].any() else result


def _apply_fallback(problem: Problem, result: Result) -> Result:
    """As `failed_samples.store_fallback`, in operations that autograd can follow."""
    status, count, limit = result.report[..., STATUS, None], result.x.shape[-1], torch.finfo(result.x.dtype).max
    x, lower, upper = (array.detach()[..., :count] for array in (result.x, problem.lower, problem.upper))
    fallback = get_fallback_value(x, lower, upper, status == int(Status.INVALID_INPUT), limit)
    has_failed = status != int(Status.SOLVED)
    x = torch.where(has_failed, fallback.to(result.x), result.x)
    return Result._make([x, *(array.masked_fill(has_failed, 0.0) for array in result[1:4]), result.report])


def _solve(structure: Structure, prepared: _Prepared, problem: Problem, options: Options) -> Result:
    pattern, batch, dtype = structure.pattern, problem.scores.shape[:-1], problem.scores.dtype
    slacks = pattern.shape[1] - pattern.kinds.scored
    problem = Problem(*(t if t is None else t.reshape(t.shape[:-1].numel(), t.shape[-1]) for t in problem))
    has_own_values = any(len(array) > 1 for array in problem[2:6])  # the matrix is scaled by the bounds' widths
    entry_count = 2 * pattern.entries.shape[1] * has_own_values
    # Its float64 copies take about five times the memory of the other methods' vectors.
    require_batch(batch.numel(), 5 * pattern.shape[0], 5 * pattern.shape[1], problem.scores.device, entry_count)
    if problem.scores.isinf().any():
        lower, upper = fix_bounds(pad(problem.scores, (0, slacks)), problem.lower, problem.upper)
        problem = problem._replace(lower=lower, upper=upper)
    invalid = functools.reduce(
        operator.or_, (mask.any(-1) for mask in find_faults(problem, pattern, "binary").values())
    )
    is_impossible = (problem.rhs == -math.inf).any(1)
    skipped = invalid | is_impossible
    scores, theta, values, rhs, lower, upper = (array.double().nan_to_num(0.0, 0.0, 0.0) for array in problem[:6])
    present, width, scores = problem.rhs.isfinite(), upper - lower, pad(scores, (0, slacks))
    values = values if present.all() else values * present[:, prepared.entries[0]]
    matrix = Entries(values.squeeze(0), prepared.entries, *pattern.shape)
    y, reduced = _find_initial_duals(structure, problem, options, scores, matrix)
    by_values = matrix.with_values(matrix.values - matrix.values.detach()).rmatvec(y)  # 0, with a derivative
    z = (theta * width * (reduced + (scores - scores.detach()) + by_values)).clamp(-1e30, 1e30)
    budget = torch.where(skipped, 0.0, float(options.max_iter or _DEFAULT_MAX_ITER))[:, None]
    dual = DualProblem(
        z, theta, values * width[:, prepared.entries[1]], rhs - matrix.matvec(lower), budget, theta.detach()
    )
    position, moved, report = _run_stages(prepared, dual, options.tol or APDAGD_TOL, dtype)

    x = torch.minimum(lower + width * position, upper)[:, : pattern.kinds.scored]
    y = torch.where(report[:, STATUS, None] == int(Status.INFEASIBLE), moved, y + moved)
    report[:, VIOLATION].nan_to_num_(math.inf, math.inf)
    report[:, STATUS].masked_fill_(is_impossible, int(Status.INFEASIBLE)).masked_fill_(
        invalid, int(Status.INVALID_INPUT)
    )
    with torch.no_grad():
        masked = masked_reduced_score(pad(problem.scores, (0, slacks)))
        reduced = torch.where(width > 0, position.logit().clamp(-1e3, 1e3) / (theta * width), masked)
        weight = theta * width * width * position * (1 - position)
    arrays = x.to(dtype), y, reduced.to(dtype), weight.to(dtype), report
    return Result(*(array.reshape(*batch, array.shape[1]).clone() for array in arrays))


@torch.no_grad()
def _find_initial_duals(
    structure: Structure, problem: Problem, options: Options, scores: Tensor, matrix: Entries
) -> tuple[Tensor, Tensor]:
    """Zero, or the warm start, as in the paper; and the reduced scores.

    Its termination criterion needs moderate duals. So a sample with large scores starts from the duals of a softer
    problem, which cancel any large offset in them.
    """
    y = (torch.zeros_like(problem.rhs) if problem.warm_dual is None else problem.warm_dual).expand(len(scores), -1)
    reduced = scores + matrix.rmatvec(y)
    large = ((scores.abs() >= _LARGE_SCORE) & (problem.upper > problem.lower)).any(1)
    if not large.any():
        return y, reduced
    given = (array.detach()[0] if len(array) == 1 else array.detach()[large] for array in problem[1:6])
    own_scores, theta, data = problem.scores.detach()[large].double(), next(given), tuple(given)
    softer = options._replace(method="auto", backward="implicit", tol=1e-5, max_iter=None)
    arguments = (theta / 2).clamp_max(1), *data, None, None, matrix.index, softer, (), (), None, None, 0.0
    found = Result(*run_solve(own_scores, *arguments))
    is_solved, y = found.report[:, STATUS, None] == int(Status.SOLVED), y.clone()
    y[large] = torch.where(is_solved, found.dual, y[large])
    reduced[large] = torch.where(is_solved, found.reduced, reduced[large])
    return y, reduced


def _run_stages(prepared: _Prepared, dual: DualProblem, tol: float, dtype: torch.dtype) -> DualResult:
    """Float32 for the samples that it can resolve; float64 for the rest, and for those that it leaves unsolved."""
    report = dual.z.new_zeros(len(dual.z), REPORT_WIDTH, dtype=torch.float32)
    report[:, STATUS] = int(Status.MAX_ITER)
    result = DualResult(torch.zeros_like(dual.z), dual.z.new_zeros(len(dual.z), prepared.row_count), report)
    with torch.no_grad():
        rounding = torch.finfo(torch.float32).eps * (dual.rhs.norm(dim=1) + pad(dual.values.abs(), (0, 1)).amax(1))
        mild = (dual.z.amax(1) <= _FLOAT32_SCORE) & (10 * rounding <= tol) & (dtype == torch.float32)
    for program, chosen, limit in ((prepared.single, mild, _FLOAT32_ITERATIONS), (prepared.double, True, math.inf)):
        used = result.report[:, ITERATIONS]
        budget = (dual.budget[:, 0] - used).clamp_max(limit)
        samples = ((result.report[:, STATUS] == int(Status.MAX_ITER)) & (budget > 0) & chosen).nonzero()[:, 0]
        if len(samples):
            some = [
                array.contiguous() if len(array) == 1 else array[samples]
                for array in dual._replace(budget=budget[:, None])
            ]
            found = DualResult(*(array.new_empty(len(samples), array.shape[1]) for array in result))
            program.bind((*some, *found), len(samples), (), prepared.context)((*some, *found))
            found.report[:, ITERATIONS] += used[samples]
            result = DualResult(*(old.index_copy(0, samples, new) for old, new in zip(result, found)))
    return result
