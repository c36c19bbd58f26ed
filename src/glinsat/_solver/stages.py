"""The sequence of stages that takes a sample from its data to its status. A driver runs it, and decides nothing.

The initial stage takes every problem, in the scores' precision. Each later one takes the problems that have certain
statuses, and is skipped if there are none.
"""

import enum
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from glinsat._solver import failed_samples, retries
from glinsat._solver.apdagd import apdagd
from glinsat._solver.constants import DOUBLE, EXTENDED, SINGLE, Precision
from glinsat._solver.gradients import probed_refinement
from glinsat._solver.inactive_rows import INACTIVE_ROW_ARRAYS, resolve_inactive_rows
from glinsat._solver.interior_point import interior_point
from glinsat._solver.newton import newton
from glinsat._solver.protocol import Method, Traits
from glinsat._solver.refinement import refinement
from glinsat._solver.regularizers import BINARY, Regularizer
from glinsat._solver.tasks import (
    BACKENDS,
    DualProblem,
    DualResult,
    NormalProblem,
    NormalResult,
    Problem,
    Result,
    Settings,
    Task,
)
from glinsat._status import Status

# Sets of statuses, as bit masks.
EVERY_PROBLEM = 0  # whatever its report holds
SOLVED, INFEASIBLE, STALLED = (1 << status for status in (Status.SOLVED, Status.INFEASIBLE, Status.STALLED))
FAILED = sum(1 << status for status in Status if status != Status.SOLVED)

SOLVE_ARRAYS = Problem._fields + Result._fields
NORMAL_ARRAYS = NormalProblem._fields + NormalResult._fields
DUAL_ARRAYS = DualProblem._fields + DualResult._fields
_FIRST_ORDER_EFFORT = 100.0  # APDAGD takes about this many times the iterations of a second-order method
_FIXED_BOUNDS = dict(lower="fixed_lower", upper="fixed_upper")

get_task = functools.cache(Task)  # an engine knows a task by its identity


class Backend(NamedTuple):
    """An engine, and what the block groups that it serves have in common."""

    name: str  # from `BACKENDS`
    has_unregularized: bool = False
    has_uneliminated: bool = False
    needs_double: bool = False  # eliminating rows first, or a column with no curvature, would lose float32's digits
    has_long_rows: bool = False
    has_factors: bool = True

    def get_task(self, method: Method, array_names: tuple[str, ...], traits: Traits) -> Task:
        return get_task(method, array_names, traits, BACKENDS.index(self.name))


# Their stages go first, and take the whole of each sample.
ACTIVE_SET, MATRIX_SCALING = Backend("numba-active-set"), Backend("numba-sinkhorn")


class Stage(NamedTuple):
    backend: Backend
    task: Task
    settings: Settings = Settings()
    statuses: int = EVERY_PROBLEM
    selector: str = "report"  # the array that holds the statuses: one for each block, or one for the sample
    aliases: tuple[tuple[str, str], ...] = ()  # the program's names for some of the task's arrays
    is_on_host: bool = False  # it runs in the CPU kernels, whatever the backend
    follows_leading: bool = False  # it may get every problem, though it selects them

    @property
    def is_initial(self) -> bool:
        return self.follows_leading or not self.statuses

    @property
    def array_names(self) -> list[str]:
        return list(map(dict(self.aliases).get, self.task.array_names, self.task.array_names))

    @property
    def is_for_failures(self) -> bool:
        return bool(self.statuses) and not self.statuses & SOLVED

    def rename(self, **aliases: str) -> "Stage":
        return self._replace(aliases=(*self.aliases, *aliases.items()))


MERGE: Any = None  # in place of a stage: the driver makes each sample's report from those of its blocks


class DerivativeKind(enum.Enum):
    PLAIN = enum.auto()
    PROBED = enum.auto()  # its report also tells whether the weights determine the multiplier
    FLOORED = enum.auto()  # for the weights from the operator `floor`, which need float64


class SolvePolicy(NamedTuple):
    """All that a solve's stages depend on, besides the backends."""

    prefers_newton: bool
    regularizer: Regularizer
    settings: Settings
    precision: Precision
    has_caps: bool = False  # see `Traits`
    has_metric: bool = False
    has_inactive_rows: bool = False
    has_fallback: bool = False  # failed samples get harmless results, since the caller will not raise
    has_host_stages: bool = True  # not in a CUDA graph
    leading: tuple[Stage, ...] = ()


def list_solve_stages(backends: Sequence[Backend], policy: SolvePolicy, has_several_blocks: bool) -> list[Stage]:
    stages, later = list(policy.leading), list[Stage]()
    for backend in backends:
        initial, *fallbacks = list_method_stages(backend, policy)
        stages.append(initial._replace(statuses=STALLED, follows_leading=True) if policy.leading else initial)
        later += _list_recovery_stages(backend, policy, fallbacks)
    stages += later
    stages += [get_inactive_rows_stage(backend, policy.settings) for backend in backends if policy.has_inactive_rows]
    stages += [MERGE] * has_several_blocks
    sample_report = "sample_report" if has_several_blocks else "report"
    for backend in backends if policy.has_fallback else ():
        task = backend.get_task(failed_samples.store_fallback, failed_samples.FALLBACK_ARRAYS, Traits(BINARY, DOUBLE))
        stages.append(Stage(backend, task, policy.settings, FAILED, sample_report).rename(report=sample_report))
    return stages


def get_inactive_rows_stage(backend: Backend, settings: Settings) -> Stage:
    task = backend.get_task(resolve_inactive_rows, INACTIVE_ROW_ARRAYS, Traits(BINARY, DOUBLE, has_unregularized=True))
    return Stage(backend, task, settings, SOLVED)


def list_method_stages(backend: Backend, policy: SolvePolicy) -> list[Stage]:
    """The initial stage, and the fallbacks in float64 and in extended precision."""
    method = newton if policy.prefers_newton and not backend.has_unregularized else interior_point
    traits = Traits(policy.regularizer, policy.precision, has_metric=policy.has_metric)
    traits = traits._replace(has_caps=policy.has_caps and method is newton)
    return _escalate(backend, method, interior_point, SOLVE_ARRAYS, traits, policy.settings)


def list_centre_stages(backends: Sequence[Backend], policy: SolvePolicy) -> list[Stage]:
    """One problem in float64. The host solves that as fast as a card, and compiles its kernel several times as fast."""
    stages = [list_method_stages(backend, policy)[not backend.has_unregularized] for backend in backends]
    return [Stage(backend, task, policy.settings, is_on_host="cuda" in backend.name) for backend, task, *_ in stages]


def list_first_order_stages(backend: Backend, tol: float) -> list[Stage]:
    """APDAGD in float32 and in float64. The caller gives each the samples that suit it."""
    traits = Traits(BINARY, SINGLE, has_long_rows=backend.has_long_rows), Traits(BINARY, DOUBLE)
    tasks = (get_task(apdagd, DUAL_ARRAYS, own, BACKENDS.index(backend.name), _FIRST_ORDER_EFFORT) for own in traits)
    return [Stage(backend, task, Settings(tol)) for task in tasks]


def list_derivative_stages(
    backends: Sequence[Backend],
    kind: DerivativeKind,
    regularizer: Regularizer,
    precision: Precision,
    has_coupling: bool,
    leading: tuple[Stage, ...] = (),
) -> list[Stage]:
    """For the linear system of a derivative."""
    method = probed_refinement if kind is DerivativeKind.PROBED else refinement
    traits, stages, later = Traits(BINARY, precision, has_metric=has_coupling), list(leading), []
    settings = Settings(has_linear_variables=not regularizer.is_entropy)
    for backend in backends:
        initial, double, extended = _escalate(backend, refinement, refinement, NORMAL_ARRAYS, traits, settings)
        is_careful_enough = not _adds_to(initial, double)
        initial = initial._replace(task=backend.get_task(method, NORMAL_ARRAYS, initial.task.traits))
        if initial.task.traits.precision is SINGLE:
            promoted = initial.task.traits._replace(precision=DOUBLE, has_long_rows=False)
            promoted_stage = Stage(backend, backend.get_task(method, NORMAL_ARRAYS, promoted))
            if kind is DerivativeKind.FLOORED:
                initial = promoted_stage
            elif kind is DerivativeKind.PROBED and regularizer.is_entropy:
                # An entropy's weights are tiny but not 0, so float64 mostly decides what float32 cannot.
                initial = initial._replace(settings=Settings(stalls_if_undecided=True))
                later.append(promoted_stage._replace(statuses=STALLED))
        stages.append(initial._replace(statuses=STALLED, follows_leading=True) if leading else initial)
        later += [extended] if is_careful_enough else [double, extended]
    return stages + later


def list_temporaries(row_count: int, column_count: int, report_length: int) -> dict[str, int]:
    """The arrays that only the stages use, and the length of each for one sample."""
    lengths = dict(rhs=row_count, dual=row_count, report=report_length)
    retried = [(prefix, name) for prefix, changed in retries.CHANGES.items() for name in (changed, *Result._fields)]
    return dict.fromkeys(_FIXED_BOUNDS.values(), column_count) | {
        f"{prefix}_{name}": lengths.get(name, column_count) for prefix, name in retried
    }


def _escalate(
    backend: Backend, method: Method, fallback: Method, names: tuple[str, ...], traits: Traits, settings: Settings
) -> list[Stage]:
    """The fallbacks take every feature, so that all sets share their kernels."""
    precision = DOUBLE if backend.needs_double else traits.precision
    extended = Traits(traits.regularizer, EXTENDED, True, True, traits.has_metric)
    double = extended._replace(precision=DOUBLE, has_uneliminated=backend.name != "torch-cg")
    traits = traits._replace(
        precision=precision, has_unregularized=backend.has_unregularized, has_uneliminated=backend.has_uneliminated
    )
    traits = traits._replace(has_long_rows=precision is SINGLE and backend.has_long_rows)
    initial = backend.get_task(method, names, double if precision is DOUBLE and method is fallback else traits)
    careful = settings._replace(has_warm_start=False, is_careful=True)
    last = Stage(backend, backend.get_task(fallback, names, extended), careful._replace(is_last=True), STALLED)
    return [
        Stage(backend, initial, settings),
        Stage(backend, backend.get_task(fallback, names, double), careful, STALLED),
        last._replace(is_on_host=True),
    ]


def _adds_to(initial: Stage, double: Stage) -> bool:
    """Whether the float64 fallback is worth running, where extended precision can follow."""
    return initial.task is not double.task or not initial.backend.has_factors


def _list_recovery_stages(backend: Backend, policy: SolvePolicy, fallbacks: Sequence[Stage]) -> Iterator[Stage]:
    double, extended = (stage.rename(**_FIXED_BOUNDS) for stage in fallbacks)
    traits = Traits(policy.regularizer, DOUBLE, True, has_metric=policy.has_metric)
    screening = backend.get_task(failed_samples.screen_input, failed_samples.SCREENING_ARRAYS, traits)
    yield Stage(backend, screening, statuses=FAILED)
    if not policy.has_host_stages or _adds_to(list_method_stages(backend, policy)[0], double):
        yield double
    if not policy.has_host_stages:
        return
    yield extended

    def run_pass(method: Method, names: tuple[str, ...], statuses: int, mask_ratio: float = 0.0) -> Stage:
        task, settings = backend.get_task(method, names, Traits(BINARY, DOUBLE)), policy.settings
        return Stage(backend, task, settings._replace(mask_ratio=mask_ratio), statuses).rename(**_FIXED_BOUNDS)

    def retry(prefix: str, preparation: Stage) -> Iterator[Stage]:
        """Solves again with one array changed, into results of its own."""
        changed, results = retries.CHANGES[prefix], {name: f"{prefix}_{name}" for name in Result._fields}
        yield preparation.rename(changed=f"{prefix}_{changed}", report=results["report"])
        for stage in (double, extended):
            yield stage._replace(selector=results["report"]).rename(**results, **{changed: f"{prefix}_{changed}"})

    for prefix, ratio in zip(("low", "high"), retries.MASK_RATIOS):
        yield from retry(prefix, run_pass(retries.shrink_masks, retries.SHRINKING_ARRAYS, STALLED, ratio))
    yield run_pass(retries.accept_smaller_masks, retries.MASK_PROOF_ARRAYS, STALLED)
    yield from retry("new", run_pass(retries.zero_negligible_rhs, retries.ZEROING_ARRAYS, INFEASIBLE))
    yield run_pass(retries.accept_if_solved, retries.ACCEPTANCE_ARRAYS, INFEASIBLE)
