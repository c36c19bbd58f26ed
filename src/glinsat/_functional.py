"""The layer as a function."""

import math
from typing import Any

import numpy as np

from glinsat._arrays import Array, get_device, get_namespace, is_tracing, to_device, to_numpy
from glinsat._call import Call, check_constraints, prepare_call, run_call
from glinsat._options import Options, parse_options
from glinsat._planner.solver import SINGLE_TOL
from glinsat._problem.constraints import Constraints
from glinsat._problem.fields import FIELDS, as_array, flatten_field, flatten_points, is_array
from glinsat._problem.metric import METRICS, Metric, choose_metric, parse_metric
from glinsat._problem.validation import ShapeError, as_scores
from glinsat._solution import Solution
from glinsat._solver.constants import ROUNDINGS_OF_B
from glinsat._solver.regularizers import REGULARIZERS
from glinsat._status import InfeasibleError

_DEFAULTS = Options()
_OPTIONS = frozenset(Options._fields)
_DATA = frozenset((*FIELDS, "parameters"))


def project(
    scores: Any,
    constraints: Constraints,
    theta: float | Array | None = None,
    *,
    warm_start: Solution | None = None,
    batch: Any = None,
    **keywords: Any,
) -> Any:
    """The point of `constraints` that `scores` selects: `GLinSAT` as a function.

    Args:
        scores: `(..., n)`, or in the set's shape. A tensor or a NumPy array.
        constraints: The set. Reuse one object across calls, since it keeps what the solver has prepared.
        theta: The inverse temperature. By default 10 under `"binary"`, and 1 under the other regularisers.
        warm_start: An earlier `Solution` of the same size, to start from.
        batch: For each variable, the index of its graph, as in PyTorch Geometric. A tensor `theta`, the status and the
            rest of the report then have one entry for each graph.
        **keywords: The layer's options, `weights` or `metric`; fields of the set to replace for this call; and
            `parameters`, for a set from CVXPY.

    Returns:
        The point, in the shape and type of `scores`.

    Raises:
        SolveError: If any sample is not solved.

    Example:
        >>> import glinsat, torch
        >>> scores = torch.tensor([1.0, 0.5, -1.0])
        >>> glinsat.project(scores, glinsat.sets.simplex(3), regularizer="shannon").round(decimals=3)
        tensor([0.5740, 0.3480, 0.0780])
    """
    return _run(scores, constraints, theta, warm_start, batch, keywords, True)


def solve(
    scores: Any,
    constraints: Constraints,
    theta: float | Array | None = None,
    *,
    warm_start: Solution | None = None,
    batch: Any = None,
    **keywords: Any,
) -> Solution:
    """Like `project`, but returns the duals too, and reports failed samples instead of raising.

    Args:
        scores: `(..., n)`, or in the set's shape. A tensor or a NumPy array.
        constraints: The set.
        theta: The inverse temperature, with the defaults of `project`.
        warm_start: An earlier `Solution` of the same size, to start from.
        batch: As in `project`.
        **keywords: Those of `project`.

    Returns:
        The point, the duals, and each sample's status.

    Raises:
        ValueError: If an argument is malformed.

    Example:
        >>> import glinsat, torch
        >>> solution = glinsat.solve(torch.zeros(2, 4), glinsat.sets.top_k(4, [2, 5]))
        >>> [glinsat.Status(status).name for status in solution.status.tolist()]
        ['SOLVED', 'INFEASIBLE']
    """
    return _run(scores, constraints, theta, warm_start, batch, keywords, False)


def nearest(
    y: Any, constraints: Constraints, *, warm_start: Solution | None = None, batch: Any = None, **keywords: Any
) -> Any:
    """The point `x` of `constraints` that minimises `(x - y)' M (x - y) / 2`, plus the price of any soft row it misses.

    Args:
        y: `(..., n)`, or in the set's shape. A tensor or a NumPy array.
        constraints: The set.
        warm_start: An earlier `Solution` of the same size, to start from.
        batch: As in `project`.
        **keywords: `weights` for a diagonal `M`, or `metric` for a full one; with neither, `M` is the identity.
            An infinite weight fixes its variable at `y`. Any other keyword of `project` works too, except `theta`,
            `regularizer` and `normalize_scores`.

    Returns:
        The point, in the shape and type of `y`.

    Raises:
        SolveError: If any sample is not solved.

    Example:
        >>> import glinsat, torch
        >>> glinsat.nearest(torch.tensor([0.9, 0.5, -0.3]), glinsat.sets.simplex(3)).round(decimals=3)
        tensor([0.7000, 0.3000, 0.0000])
    """
    for name, required in (("regularizer", "euclidean"), ("theta", 1), ("normalize_scores", False)):
        if is_array(value := keywords.pop(name, None)) or value not in (None, required):
            raise ValueError(f"nearest works at {name}={required!r}; for another value, use project")
    keywords["regularizer"] = "euclidean"
    if all(keywords.get(name) is None for name in METRICS):
        as_scores(y, "y")
        return project(y, constraints, warm_start=warm_start, batch=batch, **keywords)
    check_constraints(constraints)
    if keywords.get("weights") is not None:
        keywords |= _fix_variables(y, constraints, keywords)
    options, fields, metric = _split_keywords(constraints, keywords)
    assert metric is not None
    given = as_scores(y, "y")
    xp, point = get_namespace(given), flatten_points(given, constraints._shape)
    try:
        # An infinite entry stays a mask, and one sample's NaN stays out of the gradient of a shared metric.
        with xp.ignore_float_errors():
            scores = metric.fit_to(point, "y").matvec(xp.zero_nonfinite(xp.astype(point, xp.float64)))
            scores = xp.where(xp.isfinite(point), scores, point)
            scores = scores if metric.below else xp.astype(scores, given.dtype)
        if scores.dtype != given.dtype:  # rounding M y would move x by as many times more as M's condition number
            options = options._replace(tol=options.tol or SINGLE_TOL)
        call = prepare_call(scores, constraints, 1.0, warm_start, options, fields, metric, batch=batch)
    except ShapeError as error:
        raise constraints._restate_error(error, keywords | {"y": y, "scores": y}) from None
    return to_device(xp.astype(call.compute_point(), given.dtype).reshape(given.shape), get_device(y))


def _fix_variables(y: Any, constraints: Constraints, keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords that turn each infinite weight into bounds at `y`. Weights that cannot be read stay as they are."""
    weights = as_array("weights", keywords["weights"])
    if is_tracing() or not get_namespace(weights).has_values(weights) or not (weights == math.inf).any():
        return {}
    finite_weights = {"weights": get_namespace(weights).where(weights == math.inf, 1.0, weights)}
    call = _prepare_call(y, constraints, 1.0, None, None, keywords | finite_weights)
    xp, point, form = get_namespace(call.scores), call.scores, call.form
    is_fixed = to_device(flatten_field("weights", weights, constraints._shape), get_device(point)) == math.inf
    lower, upper = form.lower[..., : form.count], form.upper[..., : form.count]
    margin = ROUNDINGS_OF_B * xp.finfo(point.dtype).eps / 2 * abs(xp.zero_nonfinite(point))
    is_outside = is_fixed & xp.isfinite(point) & ((point + margin < lower) | (point - margin > upper))
    if xp.has_values(is_outside) and not is_tracing() and is_outside.any():
        samples = np.flatnonzero(to_numpy(is_outside).any(-1)).tolist()
        raise InfeasibleError(
            f"In samples {samples[:8]}, an infinite weight fixes a variable at a y outside its bounds. "
            "Clip y, or use a finite weight",
            samples,
        )
    value = xp.where(is_outside, math.nan, point)  # under a JAX transform, this fails the sample
    return finite_weights | dict(lower=xp.where(is_fixed, value, lower), upper=xp.where(is_fixed, value, upper))


def _run(
    scores: Any, constraints: Any, theta: Any, warm_start: Any, batch: Any, keywords: dict[str, Any], is_strict: bool
) -> Any:
    check_constraints(constraints)
    is_constant = (
        warm_start is None
        and batch is None
        and not constraints._live
        and (theta is None or type(theta) in (float, int))
    )
    settings = (theta, *keywords.items()) if is_constant and _OPTIONS.issuperset(keywords) else None
    return run_call(
        scores,
        lambda: _prepare_call(scores, constraints, theta, warm_start, batch, keywords),
        is_strict,
        constraints._calls,
        settings,
    )


def _prepare_call(
    scores: Any, constraints: Constraints, theta: Any, warm_start: Any, batch: Any, keywords: dict[str, Any]
) -> Call:
    options, fields, metric = _split_keywords(constraints, keywords)
    theta = REGULARIZERS[options.regularizer].default_theta if theta is None else theta
    try:
        return prepare_call(scores, constraints, theta, warm_start, options, fields, metric, batch=batch)
    except ShapeError as error:
        raise constraints._restate_error(error, keywords | {"scores": scores}) from None


def _split_keywords(
    constraints: Constraints, keywords: dict[str, Any]
) -> tuple[Options, dict[str, Any], Metric | None]:
    given = {name: value for name, value in keywords.items() if name not in _DATA and name not in METRICS}
    options = parse_options(given) if given else _DEFAULTS
    metric = choose_metric(keywords.get("weights"), keywords.get("metric"), options.regularizer)
    fields = {name: value for name, value in keywords.items() if name in _DATA}
    return options, fields, None if metric is None else parse_metric(*metric, constraints._shape)
