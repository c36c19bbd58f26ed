"""Runs the methods that derivatives by the set's data need: the probe, the floor, and the fused gradients."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from glinsat._arrays import Array, get_namespace, to_device, to_numpy
from glinsat._codegen.cpu.outputs import count_partial_sums, summed_gradients
from glinsat._codegen.gpu.outputs import sample_gradients
from glinsat._context import Context, get_context
from glinsat._options import decode_options
from glinsat._planner.backends import choose_context
from glinsat._planner.calls import NormalSolve, has_absent_rows, run_in_context, split_metric, to_batch
from glinsat._planner.solver import Solver, find_solver
from glinsat._planner.structures import find_structure
from glinsat._runtime.program import Program
from glinsat._solver.constants import DOUBLE, Precision
from glinsat._solver.floor import FLOOR_ARRAYS, floor
from glinsat._solver.gradients import GRADIENT_ARRAYS
from glinsat._solver.protocol import Traits
from glinsat._solver.regularizers import REGULARIZERS, Regularizer
from glinsat._solver.stages import ACTIVE_SET, Backend, DerivativeKind, Stage
from glinsat._solver.tasks import BACKEND, BACKENDS, REPORT_WIDTH, STATUS, VIOLATION

_GOLDEN = 0.618  # its multiples are spread evenly, and follow no pattern that rows have
# Of a shared matrix's gradient before its sum. Beyond it, the rule's product takes less memory.
_MAX_SAMPLE_ENTRIES = 1 << 25


class Saved(NamedTuple):
    """What the rules keep of a solve. Neither the scores nor `x`, so that callers may edit those in place."""

    theta: Array
    values: Array
    rhs: Array
    lower: Array
    upper: Array
    pattern: Array
    metric: Any
    metric_pattern: Array | None
    dual: Array
    reduced: Array
    weight: Array
    report: Array


def compute_coupling(metric: Any, pattern: Array | None, theta: Array) -> Array | None:
    """The metric's strictly lower triangle, over `theta`. It is finite for a failed sample too."""
    if pattern is None:
        return None
    coupling = metric[..., metric.shape[-1] - pattern.shape[1] :] / theta
    return get_namespace(coupling).zero_nonfinite(coupling)


def list_answer_stages(
    backends: Sequence[Backend], is_floor: bool, regularizer: Regularizer, precision: Precision, has_metric: bool
) -> list[Stage]:
    """For the floor, or else the gradients. `precision` is the solver's."""

    def get_stage(backend: Backend) -> Stage:
        is_summed = not is_floor and backend.name != "cuda-cholesky"
        method = floor if is_floor else summed_gradients if is_summed else sample_gradients
        traits = Traits(
            regularizer, precision if is_summed else DOUBLE, backend.has_unregularized, has_metric=has_metric
        )
        traits = traits._replace(has_uneliminated=is_floor and backend.has_uneliminated)
        return Stage(backend, backend.get_task(method, FLOOR_ARRAYS if is_floor else GRADIENT_ARRAYS, traits))

    return list(map(get_stage, backends))


def get_answer_program(solver: Solver, is_floor: bool, has_metric: bool) -> Program:
    arguments = solver.backends, is_floor, REGULARIZERS[solver.options.regularizer], solver.precision, has_metric
    names = FLOOR_ARRAYS if is_floor else GRADIENT_ARRAYS
    return solver.get_program((names, has_metric), names, lambda: list_answer_stages(*arguments))


class ProbedSolve(NormalSolve):
    kind = DerivativeKind.PROBED

    def _get_rows(self, rhs: Array) -> Array:
        probe = _get_probe(rhs.shape[-1], self._context)
        return get_namespace(rhs).where(rhs < math.inf, probe, rhs) if has_absent_rows(rhs) else probe


class _FlooredSolve(NormalSolve):
    kind = DerivativeKind.FLOORED


def solve_with_verdict(
    solve: NormalSolve, weight: Array, direction: Array, solve_report: Array, with_slacks: bool
) -> tuple[Array, Array, bool]:
    """The multiplier, the step, and whether the weights determine the former."""
    shape, context = direction.shape[:-1], get_context(direction)
    multiplier = context.allocate((*shape, solve.solver.pattern.shape[0]), direction.dtype)
    step = context.allocate((*shape, (weight if with_slacks else direction).shape[-1]), direction.dtype)
    report = solve.fill(to_batch(weight, shape, context), context.make_contiguous(direction), multiplier, step)
    is_determined = to_numpy(report)[:, VIOLATION::REPORT_WIDTH].max() <= 1
    if solve.program.stages[0].backend is ACTIVE_SET:  # it has no probe, but its own solves hold independent rows
        is_determined &= to_numpy(solve_report)[..., BACKEND].min() == BACKENDS.index(ACTIVE_SET.name)
    return multiplier, step, is_determined


@functools.lru_cache(maxsize=16)
def _get_probe(row_count: int, context: Context) -> Array:
    with get_namespace(context.device).constant_scope():
        return to_device(1 + _GOLDEN * np.arange(row_count) % 1, context.device)


class _Answer:
    """A solve's answer as the arrays that `load_answer` reads."""

    def __init__(self, saved: Saved, solver: Solver, coupling: Array | None) -> None:
        self._solver, self._shape, self._has_metric = solver, saved.reduced.shape[:-1], saved.metric is not None
        diagonal = split_metric(saved.metric, solver.pattern)[0]
        arrays = saved.reduced, saved.weight, saved.theta, saved.values, saved.lower, saved.upper, diagonal, coupling
        self._arrays = [self.to_batch(array) for array in arrays]

    def to_batch(self, array: Array | None) -> Any:
        return array if array is None else to_batch(array, self._shape, self._solver.context)

    def run(self, is_floor: bool, *others: Any) -> None:
        solver, batch, context = self._solver, math.prod(self._shape), self._solver.context
        arrays = *self._arrays, *others, context.allocate((batch, solver.block_count * REPORT_WIDTH), context.float32)
        if is_floor:  # its factor must not have the metric's coupling
            arrays = tuple(None if name == "coupling" else array for name, array in zip(FLOOR_ARRAYS, arrays))
        get_answer_program(solver, is_floor, self._has_metric).bind(arrays, batch, (), context)(arrays)

    def compute_floored_weight(self, rhs: Array) -> Array:
        floored = self._solver.context.allocate(self._arrays[0].shape, self._solver.context.float64)
        self.run(True, self.to_batch(rhs), floored)
        return floored


def run_floor(reduced: Array, weight: Array, *arguments: Any) -> Array:
    """The operator `floor`."""
    *data, scored, options, linear = arguments
    saved, chosen = Saved(*data, None, reduced, weight, None), decode_options(options)  # type: ignore[call-arg]
    structure = find_structure(saved.pattern, saved.metric_pattern, saved.rhs, reduced, scored, linear, chosen)
    context, batch = get_context(reduced), math.prod(reduced.shape[:-1])
    if (target := choose_context(structure, chosen, context, batch)) is not context:
        return run_in_context(lambda *given: [run_floor(*given)], context, target, (reduced, weight, *arguments))[0]
    if not math.prod(reduced.shape):
        return context.allocate(reduced.shape, context.float64)
    solver = find_solver(structure, chosen, context, reduced, saved.values)
    return _Answer(saved, solver, None).compute_floored_weight(saved.rhs)


def fused_gradients(
    saved: Saved, grad_x: Array, needed: Sequence[bool], scored: int, options: str, linear: Sequence[int]
) -> list[Any] | None:
    """The gradients by the scores, and by those of `theta, values, rhs, lower, upper` that are `needed`.

    They are not differentiable. None unless every sample is solved, and one compiled engine serves the whole set.
    """
    shape, weight, context, xp = grad_x.shape[:-1], saved.weight, get_context(grad_x), get_namespace(grad_x)
    if not (batch := math.prod(shape)) or context.is_capturing():
        return None
    coupling = compute_coupling(saved.metric, saved.metric_pattern, saved.theta)
    optional = coupling, saved.metric_pattern, saved.lower, saved.upper
    system = saved.values, saved.rhs, saved.pattern, scored, options, linear, *optional
    needs_multiplier = any(needed[1:])
    solve = (ProbedSolve if needs_multiplier else NormalSolve)(weight, grad_x, None, *system)
    is_cuda = solve.uses_only("cuda-cholesky")
    if not (is_cuda or solve.uses_only("numba-cholesky")) or to_numpy(saved.report)[..., STATUS].any():
        return None
    if is_cuda and needed[1] and saved.values.ndim == 1 and batch * len(saved.values) > _MAX_SAMPLE_ENTRIES:
        return None
    multiplier, step, is_decided = solve_with_verdict(solve, weight, grad_x, saved.report, needed[0] or needed[1])
    grad_scores = step if step.shape == grad_x.shape else step[..., :scored]
    is_decided = is_decided or not needs_multiplier
    if is_decided and sum(needed) == needed[2]:
        return [grad_scores, None, None, xp.sum_to_size(xp.astype(multiplier, xp.float64), saved.rhs.shape)]
    answer, grad_x = _Answer(saved, solve.solver, coupling), context.make_contiguous(grad_x)
    floored_weight = floored = None
    if not is_decided:
        floored_weight = answer.compute_floored_weight(saved.rhs)
        floored = context.allocate(multiplier.shape, context.float64)
        # Padding may bring NaN. Any other is in `multiplier`, and stays.
        direction = grad_x if math.isfinite(grad_x.sum()) else xp.zero_nonfinite(grad_x)
        _FlooredSolve(floored_weight, direction, None, *system).fill(floored_weight, direction, floored, None)
    fields = saved.theta, saved.values, saved.rhs, saved.lower, saved.upper
    lengths = weight.shape[-1], *(field.shape[-1] for field in fields[1:])
    outputs = [
        _allocate_gradient(field, shape, length, is_cuda) if is_needed else None
        for field, length, is_needed in zip(fields, lengths, needed)
    ]
    given = answer.to_batch(saved.dual), grad_x, step, multiplier, floored_weight, floored
    answer.run(False, *given, *outputs)
    return [
        grad_scores,
        *(out if out is None else xp.sum_to_size(out, field.shape) for out, field in zip(outputs, fields)),
    ]


def _allocate_gradient(field: Array, shape: tuple[int, ...], length: int, is_per_sample: bool) -> Array:
    if field.ndim == 1 and not is_per_sample:
        return get_context(field).allocate_zeros((count_partial_sums(math.prod(shape)), length), field.dtype)
    return get_context(field).allocate((*shape, length), field.dtype)
