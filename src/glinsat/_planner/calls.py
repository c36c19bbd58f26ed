"""What the operators `solve` and `solve_normal` run, on NumPy arrays or tensors of any batch shape."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from glinsat._arrays import Array, get_namespace, to_device, to_numpy
from glinsat._codegen.descriptors import Placeholder
from glinsat._context import Context, get_context
from glinsat._options import WITH_BLOCK_REPORTS, Options, decode_options
from glinsat._planner.backends import choose_context
from glinsat._planner.failures import check_derivative, check_solve
from glinsat._planner.initial_stage import allocate_result
from glinsat._planner.plans import SolvePlan, plan_derivative
from glinsat._planner.solver import find_solver
from glinsat._planner.structures import find_structure, get_cache, mark_constant, memoise
from glinsat._solver.stages import DerivativeKind
from glinsat._solver.tasks import REPORT_WIDTH, NormalProblem, NormalResult, Problem, Result
from glinsat._symbolic.blocks import Pattern

_SOLVE_CHANGES = "scores", *Result._fields, "sample_report"
_NORMAL_CHANGES = "weight", "direction", *NormalResult._fields


def run_solve(scores: Array, *arguments: Any) -> tuple[Array, ...]:
    return Solve(scores, *arguments)(scores)


def run_solve_normal(weight: Array, direction: Array, *arguments: Any) -> tuple[Array, ...]:
    return NormalSolve(weight, direction, *arguments)(weight, direction)


class Solve:
    """The operator `solve`, made ready for any scores that are like these. A call then only allocates and launches."""

    def __init__(
        self,
        scores: Array,
        theta: Array,
        values: Array,
        rhs: Array,
        lower: Array,
        upper: Array,
        warm_dual: Array | None,
        warm_reduced: Array | None,
        pattern: Array,
        options: str | Options,
        counts: Sequence[int],
        linear: Sequence[int],
        metric: Array | None,
        metric_pattern: Array | None,
        rounding: float,
        row_rounding: Array | None = None,
        null_eigenvalue: Array | None = None,
    ) -> None:
        shape, self.scored, context = scores.shape[:-1], scores.shape[-1], get_context(scores)
        self._has_block_reports = isinstance(encoded := options, str) and encoded.endswith(WITH_BLOCK_REPORTS)
        options = decode_options(options) if isinstance(options, str) else options
        if context.is_capturing():
            _check_capture(options, pattern, raises_on_failure=bool(counts))
        structure = find_structure(pattern, metric_pattern, rhs, lower, self.scored, linear, options)
        self._structure, self._counts, self._batch = structure, counts, math.prod(shape)
        self._rounding = rounding
        self._delegate: Any = None
        data = theta, values, rhs, lower, upper, warm_dual, warm_reduced
        if (target := choose_context(structure, options, context, self._batch)) is not context:
            others = pattern, encoded, counts, linear, metric, metric_pattern, rounding, row_rounding, null_eigenvalue
            self._delegate = lambda given: run_in_context(run_solve, context, target, (given, *data, *others))
            return
        self.solver = solver = find_solver(structure, options, context, scores, values, metric is not None)
        arrays = *data, *split_metric(metric, structure.pattern), row_rounding, null_eigenvalue
        self._problem = Problem(
            None, *[array if array is None else to_batch(array, shape, context) for array in arrays]
        )
        if not self._batch:
            self._delegate = lambda given: allocate_result(solver, given, 1)
        elif options.method == "apdagd":
            from glinsat._torch.first_order import solve_first_order

            self._delegate = functools.partial(solve_first_order, structure, solver, self._problem, counts)
        else:
            self.plan = SolvePlan(solver, self._problem, rounding, has_fallback=not counts)
            self._runs: dict[bool, Any] = {}  # by whether Newton's method goes first

    def __call__(self, scores: Array) -> tuple[Array, ...]:
        """`x`, the duals, the reduced scores, the weights and the report. Given the row counts, a failure raises."""
        if self._delegate:
            return self._delegate(scores)
        solver, plan, context = self.solver, self.plan, self.solver.context
        scores, merged = context.make_contiguous(scores), None
        result = allocate_result(solver, scores, solver.block_count)
        if solver.block_count > 1:
            merged = context.allocate((*scores.shape[:-1], REPORT_WIDTH), context.float32)
        arrays = scores, *plan.data, *result, merged
        if (run := self._runs.get(choice := plan.prefers_newton(scores))) is None:
            run = self._runs[choice] = plan.get_program(choice).bind(arrays, self._batch, _SOLVE_CHANGES, context)
        if not run(arrays) and self._counts:
            problem, report = self._problem._replace(scores=scores), result.report if merged is None else merged
            check_solve(
                self._structure, problem, result, report, solver.options.regularizer, self._counts, self._rounding
            )
        if self._has_block_reports:
            reports = [result.report if merged is None else merged, result.report]
            return *result[:-1], get_namespace(scores).concat(reports, axis=-1)
        return result if merged is None else (*result[:-1], merged)

    def plan_call(self, scores: Array) -> tuple[Any, tuple[Any, ...]]:
        """For a caller that has its own results: the program, and its arrays before those."""
        return self.plan.get_program(self.plan.prefers_newton(scores)), (scores, *self.plan.data)


class NormalSolve:
    """The operator `solve_normal`, made ready for any weight and direction that are like these."""

    kind = DerivativeKind.PLAIN

    def __init__(
        self,
        weight: Array,
        direction: Array,
        target: Array | None,
        values: Array,
        rhs: Array,
        pattern: Array,
        scored: int,
        options: str,
        linear: Sequence[int] = (),
        coupling: Array | None = None,
        metric_pattern: Array | None = None,
        lower: Array | None = None,
        upper: Array | None = None,
    ) -> None:
        self._shape, self.options, context = direction.shape[:-1], decode_options(options), get_context(direction)
        structure = find_structure(pattern, metric_pattern, rhs, weight, scored, linear, self.options)
        self._context, self._batch, self._row_count = context, math.prod(self._shape), rhs.shape[-1]
        self._delegate: Any = None
        self._bound: Any = None
        if (other := choose_context(structure, self.options, context, self._batch)) is not context:
            data = target, values, rhs, pattern, scored, options, linear, coupling, metric_pattern, lower, upper
            self._delegate = lambda *given: run_in_context(run_solve_normal, context, other, (*given, *data))
        elif self._batch:
            self.solver = find_solver(structure, self.options, context, direction, values)
            box = (lower, upper) if self.options.regularizer == "binary" else (None, None)  # only its weights follow it
            arrays = target, values, self._get_rows(rhs), coupling, *box
            self._data = [array if array is None else to_batch(array, self._shape, context) for array in arrays]

    def uses_only(self, name: str) -> bool:
        return not self._delegate and self.solver.uses_only(name)

    def __call__(self, weight: Array, direction: Array, with_multiplier: bool = True) -> tuple[Any, ...]:
        """The multiplier and the step. Every call of one object must ask for the same."""
        if self._delegate:
            return self._delegate(weight, direction)
        context, shape = self._context, self._shape
        multiplier = context.allocate((*shape, self._row_count), direction.dtype) if with_multiplier else None
        step = context.allocate(direction.shape, direction.dtype)
        if self._batch:
            self.fill(to_batch(weight, shape, context), context.make_contiguous(direction), multiplier, step)
        return multiplier, step

    def fill(self, weight: Array, direction: Array, multiplier: Array | None, step: Array | None) -> Array:
        """Returns the report."""
        context, problem = self._context, (weight, direction, *self._data)
        report = context.allocate((self._batch, self.solver.block_count * REPORT_WIDTH), context.float32)
        if self._bound is None:
            self.program, reduction = plan_derivative(self.solver, NormalProblem(*problem), self.kind)
            arrays = *problem, reduction, multiplier, step, report
            self._bound = self.program.bind(arrays, self._batch, _NORMAL_CHANGES, context), reduction
        run, reduction = self._bound
        if not (run((*problem, reduction, multiplier, step, report)) or context.is_capturing()):
            check_derivative(NormalProblem(*problem), report)
        return report

    def plan_call(self, weight: Array, direction: Array) -> tuple[Any, tuple[Any, ...]]:
        """See `Solve.plan_call`."""
        problem = NormalProblem(to_batch(weight, self._shape, self._context), direction, *self._data)
        program, reduction = plan_derivative(self.solver, problem, self.kind)
        return program, (*problem, reduction)

    def _get_rows(self, rhs: Array) -> Array:
        """It only tells which rows are absent. If none is, one sample stands for all, and they can share constants."""
        is_batch = rhs.ndim > 1 and self.uses_only("numba-cholesky") and not has_absent_rows(rhs)
        return rhs[(0,) * (rhs.ndim - 1)] if is_batch else rhs


def has_absent_rows(rhs: Array) -> bool:
    """NaN counts too, and so does a placeholder."""
    return isinstance(rhs, Placeholder) or memoise(
        "has absent rows", [rhs], lambda: not to_numpy(rhs).max(initial=0) < math.inf
    )


def split_metric(metric: Array | None, pattern: Pattern) -> tuple[Any, Any]:
    """The arrays `diagonal` and `coupling` of a `Problem`."""
    if metric is None:
        return None, None
    count = metric.shape[-1] - pattern.coupled.shape[1]
    return get_namespace(metric).pad_end(metric[..., :count], pattern.shape[1] - count, 1.0), metric[..., count:]


def to_batch(array: Array, batch_shape: tuple[int, ...], context: Context) -> Array:
    """A contiguous array that has the whole batch's shape, or only one axis."""
    if array.ndim > 1 and array.shape[:-1] != batch_shape:
        shape, is_shared = (*batch_shape, array.shape[-1]), math.prod(array.shape[:-1]) == 1
        array = array.reshape(shape[-1]) if is_shared else get_namespace(array).broadcast_to(array, shape)
    return context.make_contiguous(array)


def run_in_context(run: Callable[..., Any], source: Context, target: Context, arguments: Sequence[Any]) -> Any:
    """Copies the arrays among the arguments to `target`, and the results back. A constant is copied only once."""

    def copy(argument: Any) -> Any:
        if not hasattr(argument, "ndim") or get_context(argument) is target:
            return argument
        if (cache := get_cache(argument)) is None:
            return to_device(argument, target.device)
        if target not in cache:
            with get_namespace(target.device).constant_scope():
                cache[target] = to_device(argument, target.device)
            mark_constant(cache[target])
        return cache[target]

    return tuple(to_device(result, source.device) for result in run(*map(copy, arguments)))


def _check_capture(options: Options, pattern: Array, raises_on_failure: bool) -> None:
    if raises_on_failure or options.engine != "cuda":
        raise ValueError('A CUDA graph can capture only solve() with engine="cuda": other calls read from the device')
    if not get_cache(pattern):
        raise ValueError(
            "A CUDA graph cannot capture the analysis of a set. Move the layer to the device and call warm_up(), or "
            "make the same call once, before the capture; and pass no sparse matrix with the call"
        )
