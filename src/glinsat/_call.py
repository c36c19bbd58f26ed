"""One call, in any framework: from the user's arguments to the solver's, and back."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from glinsat._arrays import (
    NUMPY,
    Array,
    get_device,
    get_namespace,
    is_compiling,
    is_tracing,
    to_default,
    to_device,
    to_numpy,
)
from glinsat._entries import join
from glinsat._graph_call import GraphArguments, run_by_graph
from glinsat._memory import require_batch
from glinsat._options import WITH_BLOCK_REPORTS, Options
from glinsat._planner.calls import Solve, run_solve
from glinsat._planner.failures import build_infeasible_error
from glinsat._planner.structures import mark_constant
from glinsat._problem.conflict import describe_conflict, find_sample_conflict
from glinsat._problem.constraints import Constraints
from glinsat._problem.fields import flatten_points, is_array
from glinsat._problem.metric import REQUIREMENTS, Metric
from glinsat._problem.origins import Origin
from glinsat._problem.sources import Swaps
from glinsat._problem.standard_form import StandardForm, join_duals, split_duals
from glinsat._problem.validation import as_scores, as_theta_column, parse_theta
from glinsat._solution import STATUS, Solution
from glinsat._status import InfeasibleError, InvalidInputError, SolveError, Status

type Outputs = tuple[Array, ...]  # `x`, the duals, the reduced scores, the weights and the report


class Frontend:
    """How a framework runs the solver. This is NumPy's; the others also attach derivatives."""

    def solve(self, arguments: tuple[Any, ...], options: Options) -> Outputs:
        """`arguments` are those of `run_solve`."""
        return run_solve(*arguments)

    def call_eagerly(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Outside any graph that a compiler is building."""
        return function(*arguments)

    def get_cache_key(self, scores: Any) -> Any:
        """All that the checks of a call depend on. None if a call with these scores must not be memoised."""
        return (scores.shape, scores.dtype) if type(scores) is np.ndarray and not is_compiling() else None

    def bind(self, arguments: tuple[Any, ...], is_strict: bool) -> Callable[[Array], Outputs]:
        """`solve` for other scores with the same cache key. If `is_strict`, only `x` is used."""
        solve, sizes = Solve(*arguments), (arguments[3].shape[-1], arguments[4].shape[-1])

        def solve_again(scores: Array) -> Outputs:
            require_batch(math.prod(scores.shape[:-1]), *sizes, None)
            return solve(scores)

        return solve_again


FRONTENDS = {NUMPY.name: Frontend()}  # by the namespace's name


class Call(NamedTuple):
    """A call with its arguments checked and in standard form. `given` is the scores as the user passed them."""

    given: Any
    scores: Array  # flat
    theta: Array
    form: StandardForm
    options: Options
    warm: tuple[Array | None, Array | None]
    metric: Metric | None
    origin: tuple[Origin, dict[str, Any]] | None  # for a set from CVXPY, with the call's fields
    graphs: GraphArguments | None  # for a call with `batch=`
    bound_solve: Callable[[Array], Outputs] | None  # for a repeat of an earlier call

    def build_solver_scores(self) -> Array:
        if (costs := self.form.costs) is None:
            return self.scores
        return join([self.scores, get_namespace(costs).astype(costs, self.scores.dtype)])

    def build_arguments(self, is_strict: bool, with_block_reports: bool = False) -> tuple[Any, ...]:
        """For `run_solve`. If `is_strict`, it raises on a failure."""
        form, counts = self.form, list(self.form.counts) if is_strict else []
        metric = self.metric.build_arguments() if self.metric else (None, None)
        settings = self.options.encode() + WITH_BLOCK_REPORTS * with_block_reports, counts, list(form.linear)
        rounding = (form.rounding, None) if isinstance(form.rounding, float) else (0.0, form.rounding)
        data = self.build_solver_scores(), self.theta, *form[:4], *self.warm, form.pattern
        return *data, *settings, *metric, *rounding, self.metric and self.metric.null_eigenvalue

    def run(self, is_strict: bool, with_block_reports: bool = False) -> Outputs:
        """The first output has the scored, auxiliary and excess variables."""
        try:
            if self.bound_solve:
                return self.bound_solve(self.build_solver_scores())
            arguments = self.build_arguments(is_strict, with_block_reports)
            return FRONTENDS[get_namespace(self.scores).name].solve(arguments, self.options)
        except SolveError as error:
            raise self.restate_error(error) from None

    def compute_point(self) -> Any:
        outputs = self._run_by_graph(is_strict=True)[0] if self.graphs else self.run(is_strict=True)
        return self._extract_point(outputs[0])

    def compute_solution(self) -> Solution:
        outputs, form, is_solved = self._run_by_graph(False) if self.graphs else (self.run(False), self.form, None)
        variables, dual, reduced, _, report = outputs
        xp = get_namespace(variables)
        parts = [*split_duals(xp.astype(dual, variables.dtype), form.counts), xp.stop_gradient(reduced), report]
        if form.costs is not None:
            with xp.ignore_float_errors():
                excess = xp.astype(form.compute_excess(variables[..., : form.count + form.auxiliary]), variables.dtype)
            is_solved = report[..., STATUS, None] == int(Status.SOLVED) if is_solved is None else is_solved
            auxiliary = xp.copy(variables[..., form.count : form.count + form.auxiliary])
            parts += [auxiliary, xp.where(is_solved, excess, xp.stop_gradient(excess))]
        is_converted = get_device(self.given) == xp.get_device(variables)
        return Solution(self._extract_point(variables), *(parts if is_converted else map(self.convert_result, parts)))

    def convert_result(self, array: Array) -> Any:
        """To the framework and the device of the user's scores."""
        return to_device(array, get_device(self.given))

    def _run_by_graph(self, is_strict: bool) -> tuple[Outputs, StandardForm, Any]:
        frontend = FRONTENDS[get_namespace(self.scores).name]
        return frontend.call_eagerly(run_by_graph, self, is_strict)

    def _extract_point(self, variables: Array) -> Any:
        x = variables if self.form.costs is None else get_namespace(variables).copy(variables[..., : self.form.count])
        return self.convert_result(x if x.ndim == self.given.ndim else x.reshape(self.given.shape))

    def restate_error(self, error: SolveError) -> SolveError:
        """The solver knows no CVXPY constraint, and a bad price or metric reaches it as NaN."""
        if is_tracing():
            return error
        if isinstance(error, InfeasibleError) and self.origin:
            conflict = find_sample_conflict(self.scores, self.form, error.samples[0], *self.origin, is_quick=True)
            if conflict:
                return build_infeasible_error(error.samples, self.scores.shape[:-1], describe_conflict(conflict))
        causes = (
            [] if self.form.costs is None else [(self.form.costs, "soft_le, soft_ge and soft_eq must not be negative")]
        )
        causes += [(self.metric.diagonal, REQUIREMENTS[self.metric.name])] if self.metric else []
        for values, cause in causes if isinstance(error, InvalidInputError) else ():
            is_invalid = np.broadcast_to(np.isnan(to_numpy(values)).any(-1), self.scores.shape[:-1])
            if samples := np.flatnonzero(is_invalid)[:8].tolist():
                return InvalidInputError(f"Invalid input in samples {samples}: {cause}", error.samples)
        return error


def prepare_call(
    given: Any,
    constraints: Constraints,
    theta: Any,
    warm_start: Solution | None,
    options: Options,
    overrides: dict[str, Any],
    metric: Metric | None = None,
    swaps: Swaps = (),
    batch: Any = None,
) -> Call:
    scores = _parse_scores(given, constraints._shape)
    with get_namespace(scores).ignore_float_errors():
        form = constraints._build_form(scores, options.regularizer, overrides, swaps)
        if options.normalize_scores:
            scores = _normalize_scores(scores, form)
    if form.costs is not None and options.method == "apdagd":
        raise ValueError('method="apdagd" takes neither auxiliary variables nor soft rows; use method="auto"')
    theta, graphs = parse_theta(theta), None
    if batch is not None:
        theta, graph_theta = (1.0, theta) if is_array(theta) and theta.ndim else (theta, None)
        build_form = functools.partial(constraints._build_form, scores, options.regularizer, overrides, swaps)
        graphs = GraphArguments(batch, graph_theta, build_form)
    theta = as_theta_column(theta, scores)
    warm = (None, None) if warm_start is None else _parse_warm_start(warm_start, scores, form)
    origin = constraints._origin and (constraints._origin, overrides)
    metric = metric and metric.fit_to(scores, "scores")
    return Call(given, scores, theta, form, options, warm, metric, origin, graphs, None)


def run_call(
    scores: Any,
    prepare: Callable[[], Call],
    is_strict: bool,
    cache: dict[Any, Any],
    settings: Any,
    shared_theta: Array | None = None,
) -> Any:
    """The point if `is_strict`, and else the solution. `cache` memoises the call, for other scores of the same kind.

    `settings` must decide all that `prepare` reads besides the scores, or be None. `shared_theta` is a scalar on the
    scores' device, which each repeat reads afresh.
    """
    key = None if settings is None else FRONTENDS[get_namespace(scores).name].get_cache_key(scores)
    if key and (repeat := cache.get(key := (key, settings, is_strict))):
        return repeat(scores)
    call = prepare()
    xp = get_namespace(call.theta)
    is_supported = call.options.backward == "implicit" and not call.options.normalize_scores
    if not (key and is_supported and xp.can_cache(call.theta) and xp.has_values(call.theta)):
        return call.compute_point() if is_strict else call.compute_solution()
    repeat = cache[key] = _bind_call(call, is_strict, shared_theta)
    return repeat(scores)  # the first call too, since checkpointing needs each to save the same tensors


def _bind_call(call: Call, is_strict: bool, shared_theta: Array | None) -> Callable[[Any], Any]:
    """A function that repeats the call on other scores. It keeps no reference to the present ones."""
    xp, flat_shape = get_namespace(call.scores), call.scores.shape
    with xp.constant_scope():
        theta = xp.copy(call.theta) if shared_theta is None else xp.stop_gradient(shared_theta).reshape(1)
        arguments = call._replace(theta=theta).build_arguments(is_strict)
    mark_constant(*arguments[1 if shared_theta is None else 2 :])
    solve = FRONTENDS[xp.name].bind(arguments, is_strict)
    is_parsed = call.scores is call.given
    constants, finish = (theta, *call[3:-1], solve), Call.compute_point if is_strict else Call.compute_solution

    def repeat(given: Any) -> Any:
        scores = given if is_parsed else _parse_scores(given, None).reshape(flat_shape)
        return finish(Call(given, scores, *constants))

    def repeat_directly(scores: Array) -> Array:
        try:
            return solve(scores)[0]
        except SolveError as error:
            raise Call(scores, scores, *constants).restate_error(error) from None

    return repeat_directly if is_strict and is_parsed and call.form.costs is None else repeat


def check_constraints(constraints: Any) -> None:
    if not isinstance(constraints, Constraints):
        raise TypeError(f"constraints must be a glinsat.Constraints; got {type(constraints).__name__}")


def _parse_scores(given: Any, shape: tuple[int, ...] | None) -> Array:
    if isinstance(given, np.ndarray) and is_compiling():
        given = to_default(given)
    return flatten_points(as_scores(given), shape)


def _normalize_scores(scores: Array, form: StandardForm) -> Array:
    """`c / u`. A variable with no width, or an infinite one, keeps its score; a finite mask stays finite."""
    xp = get_namespace(scores)
    width = xp.zero_nonfinite((form.upper - form.lower)[..., : scores.shape[-1]], 1.0)
    limit, is_finite = xp.finfo(scores.dtype).max, xp.isfinite(scores)
    ratio = xp.where(is_finite, scores, 0.0) / xp.where(width > 0, width, 1.0)
    return xp.where(is_finite, xp.astype(xp.clip(ratio, -limit, limit), scores.dtype), scores)


def _parse_warm_start(previous: Solution, scores: Array, form: StandardForm) -> tuple[Array, Array]:
    if not isinstance(previous, Solution):
        raise TypeError(f"warm_start must be a Solution from solve(); got {type(previous).__name__}")
    reduced, duals = previous._reduced, (previous.dual_le, previous.dual_ge, previous.dual_eq)
    counts = tuple(dual.shape[-1] for dual in duals)
    if reduced.shape != (*scores.shape[:-1], form.lower.shape[-1]) or counts != form.counts:
        raise ValueError(
            f"warm_start is for scores of shape {tuple(previous.x.shape)} and {counts} rows, but this call has "
            f"{tuple(scores.shape)} and {form.counts}. Pass a solution of the same size and soft rows, or None"
        )
    xp, device = get_namespace(scores), get_device(scores)
    dual, reduced = [xp.stop_gradient(to_device(array, device)) for array in (join_duals(*duals), reduced)]
    return xp.astype(dual, xp.float64), xp.astype(reduced, scores.dtype)
