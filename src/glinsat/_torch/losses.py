"""A loss that trains through the layer without a backward solve."""

import math
from typing import Any

import torch
from torch import Tensor

from glinsat._arrays import is_tracing, to_default
from glinsat._call import Call
from glinsat._entries import join
from glinsat._problem.fields import as_array, flatten_points, is_live
from glinsat._problem.standard_form import StandardForm, find_auxiliary_rows
from glinsat._problem.validation import as_scores
from glinsat._solver.regularizers import REGULARIZERS
from glinsat._torch.layer import GLinSAT

_TARGET_TOLERANCE = 1e-3  # relative; a target in half precision passes, and a wrong label does not
_MASK = 1e30  # stands for an infinite score, since 0 times infinity is NaN


def fenchel_young_loss(layer: GLinSAT, scores: Any, target: Any, *, theta: Any = None, **fields: Any) -> Any:
    """For each sample, how far `target` falls short of `layer(scores)` in the layer's own objective.

    It is convex in the scores, never negative, and zero only where the layer returns `target`. Its gradient is
    `layer(scores) - target`, so the backward pass needs no linear solve, unless `theta`, the target or constraint data
    need gradients too. The target pays the price of each soft row that it misses. You give no auxiliary values for the
    target: the loss finds the best ones with one more solve, or two if there are soft rows too.

    Args:
        layer: Supplies the set, the regulariser and the options.
        scores: `(..., n)`, or in the set's shape.
        target: Points that meet the bounds and the hard rows, shaped like `scores`.
        theta: Replaces the layer's for this call.
        **fields: Replace the layer's data for this call, as in `GLinSAT.forward`.

    Returns:
        One loss for each sample.

    Raises:
        ValueError: If a target is not in the set.
        SolveError: If any sample is not solved.

    Example:
        >>> import glinsat, torch
        >>> softmax = glinsat.GLinSAT(glinsat.sets.simplex(2), regularizer="shannon")
        >>> glinsat.fenchel_young_loss(softmax, torch.zeros(2), [1, 0]).round(decimals=3)  # cross-entropy
        tensor(0.6930)
    """
    if not isinstance(layer, GLinSAT):
        raise TypeError(f"layer must be a glinsat.GLinSAT; got {type(layer).__name__}")
    call = layer._prepare(to_default(as_scores(scores)), theta, None, fields)._replace(given=scores)
    given = as_array("target", target).to(call.scores.device)
    target = flatten_points(given, layer._constraints._shape)
    if target.shape != call.scores.shape:
        raise ValueError(f"target has shape {tuple(given.shape)}, but must match scores, of {tuple(scores.shape)}")
    variables, dual, *_ = call.run(is_strict=True)
    data = target, call.theta, *call.form[:4], call.form.costs, *(call.metric.build_arguments() if call.metric else ())
    if is_tracing() or any(map(is_live, data)):
        return call.convert_result(_compute_loss(call, variables, dual, target).to(variables.dtype))
    loss = _compute_loss(call._replace(scores=call.scores.detach()), variables.detach(), dual.detach(), target)
    gradient = variables[..., : call.form.count] - target.to(variables.dtype)
    return call.convert_result(_WithGradient.apply(loss.to(variables.dtype), call.scores, gradient))


def _compute_loss(call: Call, variables: Tensor, dual: Tensor, target: Tensor) -> Tensor:
    """The duals split the gap into one term for each column, and none of those is negative."""
    form, theta, f = call.form, call.theta, REGULARIZERS[call.options.regularizer]
    count, variable_count, columns = form.count, form.count + form.auxiliary, form.lower.shape[-1]
    scores = call.scores.double().nan_to_num(0.0, _MASK, -_MASK)
    scores = scores if form.costs is None else join([scores, form.costs])
    reduced = torch.nn.functional.pad(scores, (0, columns - scores.shape[-1])) + form.matrix.rmatvec(dual)
    best = _clip_to_box(variables[..., :variable_count].double(), form)
    expected = _append_added_columns(call, _complete_target(call, target, best))

    def compute_penalty(point: Tensor, span: slice) -> Tensor:
        origin, unit, _, top = f.compute_scaling(form.lower[..., span], form.upper[..., span])
        fraction = (point - origin) / torch.where(unit > 0, unit, 1.0)
        return torch.where(unit > 0, f.penalty(fraction, top - fraction), 0.0) / theta

    # At the optimum, an excess or a plain slack is 0 wherever its reduced score is not.
    terms = [reduced[..., :variable_count] * (best - expected[..., :variable_count])]
    entropic = _find_first_entropic(call)
    terms.append(-reduced[..., variable_count:entropic].clamp_max(0) * expected[..., variable_count:entropic])
    x, t = best[..., :count], expected[..., :count]
    if call.metric:
        terms.append((t - x) * call.metric.matvec(t + x) / (2 * theta))
    else:
        terms.append(compute_penalty(t, slice(count)) - compute_penalty(x, slice(count)))
    if entropic < columns:
        span = slice(entropic, None)
        slack = _compute_best_slack(theta, form.upper[..., span], reduced[..., span])
        terms.append(reduced[..., span] * (slack - expected[..., span]))
        terms.append(compute_penalty(expected[..., span], span) - compute_penalty(slack, span))
    if form.auxiliary:  # with this, the values of the auxiliary variables cancel out
        terms.append(-dual * torch.where(form.rhs.isfinite(), form.rhs - form.matrix.matvec(expected), 0.0))
    total = join(terms).sum(-1)
    return total - total.detach().clamp_max(0)


def _complete_target(call: Call, target: Tensor, best: Tensor) -> Tensor:
    """The checked target, with any rounding past the bounds removed, and auxiliary values that are best for it."""
    form, count = call.form, call.form.count
    inside = _clip_to_box(target, form)
    target = torch.where((form.lower == form.upper)[..., :count], inside, target)  # padding may hold anything
    if not is_tracing():
        _check_target(target, inside, not form.auxiliary and _violates_rows(form, _append_added_columns(call, inside)))
    if not form.auxiliary:
        return inside
    variable_count = count + form.auxiliary
    has_prices = form.costs is not None and form.costs.shape[-1] > form.auxiliary
    if has_prices or not is_tracing():
        with torch.no_grad():
            hard_rows = form._replace(rhs=torch.where(form.find_soft_rows(), math.inf, form.rhs))
            nearest = _solve_euclidean(call, inside, hard_rows)
        if not is_tracing():
            _check_target(target, nearest[..., :count])
    if not has_prices:  # any auxiliary values will do
        return join([inside, best[..., count:]])
    return join([inside, _find_cheapest_auxiliary(call, inside, nearest[..., count:variable_count])])


def _find_cheapest_auxiliary(call: Call, target: Tensor, feasible: Tensor) -> Tensor:
    """Solves with the scored variables fixed. Hard rows give way by the rounding that the `feasible` values leave."""
    form, count, variable_count = call.form, call.form.count, call.form.count + call.form.auxiliary
    row_slack, inequalities = form.compute_row_slack(join([target, feasible])).detach(), form.counts[0] + form.counts[1]
    violation = torch.cat([row_slack[..., :inequalities].clamp_max(0), row_slack[..., inequalities:]], -1)
    rhs = form.rhs - torch.where(form.find_soft_rows(), 0.0, violation)
    fixed = form._replace(
        rhs=torch.where(find_auxiliary_rows(form.matrix, count, variable_count), rhs, math.inf),
        lower=join([target, form.lower[..., count:]]),
        upper=join([target, form.upper[..., count:]]),
    )
    return _solve_euclidean(call, torch.zeros_like(target), fixed)[..., count:variable_count]


def _solve_euclidean(call: Call, scores: Tensor, form: StandardForm) -> Tensor:
    """Slacks lose their entropy here. That moves no auxiliary variable, since the rows that hold one had none."""
    tol = call.options.tol and min(call.options.tol, _TARGET_TOLERANCE**2)  # well inside what the check allows
    options = call.options._replace(regularizer="euclidean", tol=tol)
    form = form._replace(linear=(form.count, form.lower.shape[-1]))
    return call._replace(scores=scores, theta=scores.new_ones(1), form=form, options=options, metric=None).run(True)[0]


def _append_added_columns(call: Call, variables: Tensor) -> Tensor:
    """The variables, with the excesses and slacks that are best for them."""
    form, variable_count = call.form, variables.shape[-1]
    rows, coefficients = form.get_added_columns()
    row_slack, limits = form.compute_row_slack(variables), form.upper[..., variable_count:]
    added = row_slack.index_select(-1, rows) / coefficients
    first = _find_first_entropic(call) - variable_count
    if form.costs is not None and first < len(rows):
        # For its entropy, a soft row's slack stays above 0, and the excess makes up for it.
        costs = form.costs[..., form.auxiliary :]
        by_row = costs.new_zeros(*costs.shape[:-1], row_slack.shape[-1]).index_add(-1, rows[: costs.shape[-1]], costs)
        cost, widths = by_row.index_select(-1, rows[first:]) * coefficients[..., first:], limits[..., first:]
        slacks = torch.where(
            cost < 0, added[..., first:].maximum(_compute_best_slack(call.theta, widths, cost)), added[..., first:]
        )
        row_slack = row_slack.index_add(
            -1, rows[first:], -torch.where(cost < 0, slacks.minimum(widths) * coefficients[..., first:], 0.0)
        )
        added = join([row_slack.index_select(-1, rows[:first]) / coefficients[..., :first], slacks])
    inside = added.clamp_min(0).minimum(limits)
    is_rounding = (limits > 0) & ~form.find_soft_rows().index_select(-1, rows)  # a hard row's slack keeps its gradient
    return join([variables, torch.where(is_rounding, added + (inside - added).detach(), inside)])


def _find_first_entropic(call: Call) -> int:
    """The first column that is a slack with entropy."""
    if call.form.linear:
        return call.form.linear[1]
    return call.form.count if call.options.regularizer == "binary" else call.form.lower.shape[-1]


def _compute_best_slack(theta: Tensor, width: Tensor, score: Tensor) -> Tensor:
    return width * torch.sigmoid(theta * width * score)


def _clip_to_box(point: Tensor, form: StandardForm) -> Tensor:
    """Removes rounding past the bounds, and keeps the gradient."""
    lower, upper = form.lower[..., : point.shape[-1]], form.upper[..., : point.shape[-1]]
    return torch.where(lower == upper, lower, point + (point.maximum(lower).minimum(upper) - point).detach())


@torch.no_grad()
def _violates_rows(form: StandardForm, point: Tensor) -> Tensor:
    size = form.matrix.with_values(form.values.abs()).matvec(point.abs() + _TARGET_TOLERANCE)
    return ((form.matrix.matvec(point) - form.rhs).nan_to_num(0.0, 0.0, 0.0).abs() > _TARGET_TOLERANCE * size).any(-1)


def _check_target(target: Tensor, inside: Tensor, broken: Any = False) -> None:
    is_outside = ~((target - inside).abs() <= _TARGET_TOLERANCE * (1 + inside.abs()))
    if samples := (is_outside.any(-1) | broken).reshape(-1).nonzero()[:8, 0].tolist():
        raise ValueError(f"target breaks the constraints in samples {samples}; it must be a point of the set")


class _WithGradient(torch.autograd.Function):
    """A value with a known gradient by the scores. The gradient keeps its own graph, for higher orders."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, scores: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        ctx.save_for_forward(gradient)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return None, upstream.unsqueeze(-1) * ctx.saved_tensors[0], None

    @staticmethod
    def jvp(ctx: Any, _: Any, tangent: Tensor, __: Any) -> Tensor:
        return (tangent * ctx.saved_tensors[0]).sum(-1)
