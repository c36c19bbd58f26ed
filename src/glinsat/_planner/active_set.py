"""The active-set stage, which goes ahead of the others where it is expected to be faster."""

import itertools
import math
import weakref
from typing import Any, NamedTuple

import numpy as np

from glinsat._arrays import to_numpy
from glinsat._codegen.descriptors import Placeholder
from glinsat._context import Context
from glinsat._options import Options
from glinsat._planner.structures import Structure, get_cache
from glinsat._runtime.cpu.active_set import Engine, get_active_set_stage
from glinsat._solver.active_set.method import estimate_search_time
from glinsat._solver.constants import DOUBLE
from glinsat._solver.stages import STALLED, DerivativeKind, Stage
from glinsat._solver.tasks import NormalProblem, Problem, Settings
from glinsat._status import SizeLimitError
from glinsat._symbolic.blocks import Pattern

_MAX_BYTES = 1 << 30  # of the dense matrices
_FEW_BOUNDS = 0.25  # of the variables: with fewer, the estimate for none is the nearer one
_OWN_MATRICES = 1.35  # what per-sample matrices multiply the interior-point method's time by
_SINGLE_LANE_COST = 3.5  # the same for a large problem that runs alone
_FULL_BATCH = 16  # it fills that method's lanes
_MAX_OVERHEAD = 0.5  # of its time: if a sample with no binding row takes less, every sample is worth trying
_DERIVATIVE_FRACTION = 0.3  # of the search time: a derivative is a third of that, but a tenth of the other method's
_EXPECTED_CALLS = 100  # that share the one reduction of a constant matrix, which can take many seconds
_MAX_COMPARED = 4  # earlier matrices that a new array is compared with
_DERIVATIVE = Settings(DOUBLE.step_tolerance, max_iter=1)


class _Reduced(NamedTuple):
    """Copies of a shared matrix and metric, and their reduction."""

    values: np.ndarray
    metric: tuple[np.ndarray | None, ...]
    reduction: np.ndarray


class ActiveSet:
    """`wins` lists the calls that it takes, by whether samples share their matrix and whether variables have bounds.

    Each plan is the stages that go first, and their array `reduction`.
    """

    def __init__(
        self, engine: Engine, reduced: dict[int, _Reduced], wins: set[tuple[bool, ...]], max_search_time: float
    ) -> None:
        self.engine, self._wins, self._max_search_time = engine, wins, max_search_time
        self._reduced = reduced  # by the id of a matrix that is still alive

    def plan_solve(self, problem: Problem, settings: Settings) -> tuple[tuple[Stage, ...], Any]:
        values, metric, wins = problem.values, (problem.diagonal, problem.coupling), self._wins
        is_shared = _can_reduce(values, *metric)
        is_chosen = (is_shared, True) in wins or ((is_shared, False) in wins and self._has_few_bounds(problem))
        if not (is_chosen and is_shared):
            self._reduced.pop(id(values), None)
        if not (is_chosen and _are_double(values, problem.coupling)):
            return (), None
        reduction = (self._find(values, metric) or self._reduce(values, metric)).reduction if is_shared else None
        return (self._get_stage(settings, False, is_shared),), reduction

    def plan_derivative(self, problem: NormalProblem, kind: DerivativeKind) -> tuple[tuple[Stage, ...], Any]:
        """The weights hide part of the metric, so it takes the last solve's, and the kernel checks that this fits."""
        if kind is DerivativeKind.FLOORED or not _are_double(problem.values, problem.coupling):  # no projection's
            return (), None
        reduced = self._find(problem.values, None) if _can_reduce(problem.values) else None
        stages = [self._get_stage(_DERIVATIVE, True, True)] if reduced else []
        if (False, True) in self._wins and (not reduced or reduced.metric[0] is not None):
            own = self._get_stage(_DERIVATIVE, True, False)
            stages.append(own._replace(statuses=STALLED) if stages else own)
        return tuple(stages), reduced and reduced.reduction

    def _get_stage(self, settings: Settings, is_backward: bool, is_shared: bool) -> Stage:
        max_time = self._max_search_time * (_DERIVATIVE_FRACTION if is_backward else 1)
        return get_active_set_stage(settings._replace(max_search_time=max_time), is_backward, is_shared)

    def _has_few_bounds(self, problem: Problem) -> bool:
        if Placeholder in (type(problem.lower), type(problem.upper)):
            return False
        lower, upper = (
            to_numpy(bound)[..., : self.engine.shape.variable_count] for bound in (problem.lower, problem.upper)
        )
        return bool((np.isfinite(lower) | np.isfinite(upper)).mean() < _FEW_BOUNDS)

    def _find(self, values: Any, metric: tuple[Any, ...] | None) -> _Reduced | None:
        """Only a constant matrix is known by its identity. Any other may have been edited in place."""
        own = self._reduced.get(id(values))
        for known in [own] if own else itertools.islice(reversed(list(self._reduced.values())), _MAX_COMPARED):
            is_same = (own is not None and get_cache(values) is not None) or _are_equal(values, known.values)
            if is_same and (metric is None or all(map(_are_equal, metric, known.metric))):
                return known if own or metric is None else self._keep(values, known)
        return None

    def _reduce(self, values: Any, metric: tuple[Any, ...]) -> _Reduced:
        copy, *copies = (array if array is None else to_numpy(array).copy() for array in (values, *metric))
        return self._keep(values, _Reduced(copy, tuple(copies), self.engine.reduce(copy, *copies)))  # type: ignore[arg-type]

    def _keep(self, values: Any, reduced: _Reduced) -> _Reduced:
        if id(values) not in self._reduced:
            weakref.finalize(values, self._reduced.pop, id(values), None)
        self._reduced[id(values)] = reduced
        return reduced


def _can_reduce(*arrays: Any) -> bool:
    """Ahead of the call, and once for all samples."""
    return all(array is None or (array.ndim == 1 and type(array) is not Placeholder) for array in arrays)


def _are_double(*arrays: Any) -> bool:
    return all(array is None or array.dtype.itemsize == 8 for array in arrays)


def _are_equal(given: Any, known: np.ndarray | None) -> bool:
    return given is known if given is None or known is None else np.array_equal(to_numpy(given), known)


def _is_free_choice(options: Options) -> bool:
    is_free = options.method == options.linear_solver == "auto" and options.engine in ("auto", "numba")
    return is_free and options.regularizer == "euclidean"


def _has_unregularized_variables(pattern: Pattern) -> bool:
    return pattern.kinds.unregularized_start < pattern.kinds.scored


def estimate_max_time(pattern: Pattern, options: Options, batch: int) -> float:
    """In nanoseconds on one thread, whatever the data. It is infinite if the method may not run."""
    may_run = _is_free_choice(options) and not _has_unregularized_variables(pattern)
    return _estimate_time(pattern, batch, is_shared=False, is_bounded=True) if may_run else math.inf


def plan_active_set(
    structure: Structure, options: Options, context: Context, batch: int, is_double: bool
) -> ActiveSet | None:
    """None if no call of this kind should try it. `is_double` says how the interior-point method would work."""
    pattern, is_forced = structure.pattern, options.method == "active-set"
    if context.device_type != "cpu" or _has_unregularized_variables(pattern):
        if is_forced:
            raise ValueError('method="active-set" takes no auxiliary variables or soft rows; use method="auto"')
        return None
    if not (is_forced or _is_free_choice(options)):
        return None
    rival = math.inf if is_forced else _estimate_interior_point_time(structure, batch, is_double)
    cases = itertools.product((True, False), repeat=2)
    wins = {case for case in cases if _estimate_time(pattern, batch, *case) < rival * (1 if case[0] else _OWN_MATRICES)}
    lane_time = _estimate_interior_point_time(structure, _FULL_BATCH, is_double) / _FULL_BATCH
    overhead = _estimate_overhead(pattern, True) + _estimate_overhead(pattern, False) / _EXPECTED_CALLS / max(batch, 1)
    if overhead < _MAX_OVERHEAD * lane_time:
        wins.add((True, True))
    if not wins:
        return None
    if Engine not in structure.prepared:
        structure.prepared[Engine] = Engine(pattern), {}
    engine, reduced = structure.prepared[Engine]
    if (size := engine.shared_bytes + context.get_thread_count() * engine.thread_bytes(False)) <= _MAX_BYTES:
        max_search_time = min(rival / max(batch, 1), _SINGLE_LANE_COST * lane_time)
        return ActiveSet(engine, reduced, wins, 0.0 if is_forced else max_search_time)
    if is_forced:
        raise SizeLimitError(
            f'method="active-set" works on dense matrices, which would take {size / 1e9:.1f} GB here (the limit is '
            f'{_MAX_BYTES / 1e9:.1f} GB). Use method="auto"'
        )
    return None


# Both estimates are in nanoseconds, for a solve and its derivative. They are fitted to 2 to 400 variables.


def _estimate_time(pattern: Pattern, batch: int, is_shared: bool, is_bounded: bool) -> float:
    """With the usual count of binding rows."""
    count, slacks = pattern.kinds.scored, pattern.shape[1] - pattern.kinds.scored
    equalities = pattern.shape[0] - slacks
    members = min(max(count - equalities, 0), (0.75 if equalities else 0.5) * (slacks + count * is_bounded))
    shared_reduction = is_shared * _estimate_overhead(pattern, False) / _EXPECTED_CALLS
    return (
        4e3
        + shared_reduction
        + batch * (_estimate_overhead(pattern, is_shared) + estimate_search_time(members, members))
    )


def _estimate_overhead(pattern: Pattern, is_shared: bool) -> float:
    """For a sample with no binding row."""
    count, equalities = pattern.kinds.scored, pattern.shape[0] - pattern.shape[1] + pattern.kinds.scored
    reduction = 0 if is_shared else 1.2 + 0.35 * (equalities + count / 3 * bool(pattern.coupled.size))
    return 400 + count * (count + pattern.shape[0]) * (0.4 + reduction)


def _estimate_interior_point_time(structure: Structure, batch: int, is_double: bool) -> float:
    """A lone problem costs as much as several in lanes."""
    return sum(
        max(block_group.block_count * batch * (2.2 if is_double else 1), 10)
        * (0.2 * block_group.operations + 4 * len(block_group.entry_row) + 20 * block_group.shape[1])
        for block_group in structure.block_groups
    )
