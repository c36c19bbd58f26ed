"""Checks a training step against float64 solves: its values directly, and its gradients by finite differences.

A float64 solve counts as a reference only if it meets the optimality conditions, which are evaluated here. No part of
the layer's backward pass is used.
"""

import collections

import torch

from glinsat import Status

STEPS = 1e-3, 1e-5  # of a difference, relative to each input's scale; the second settles disputes
OPTIMALITY_TOL = 1e-6
VALUE_TOL = {torch.float32: 1e-4, torch.float64: 1e-8}  # the manual's 10 tol
MIN_SCALE = 1e-7  # of the box, for an answer that vanishes: the manual's 1e-16 / tol
GRADIENT_TOL = 2e-3  # of a gradient's scale; the differences are no more accurate
MAX_SLOPE_GAP = 2e-3  # of a variable's scale: one-sided slopes that differ by more show a kink, which has no gradient


def check_optimality(layer, metric, scores, theta, fields, solution):
    """For each sample, whether `solution` is feasible, and optimal for its own duals."""
    call = layer._prepare(scores, theta, None, fields)
    form, count, regularizer = call.form, scores.shape[-1], layer.options.regularizer
    lower, upper = (bound.expand(len(scores), -1) for bound in (form.lower, form.upper))
    dual = torch.cat([-solution.dual_le, solution.dual_ge, -solution.dual_eq], -1)
    costs = call.build_solver_scores()
    costs = torch.nn.functional.pad(costs, (0, lower.shape[-1] - costs.shape[-1]))
    reduced, sizes = costs + form.matrix.rmatvec(dual), form.matrix.with_values(form.values.abs())
    dual_error = OPTIMALITY_TOL * (sizes.rmatvec(dual.abs()) + scores.abs().amax(-1, keepdim=True) + 1 / theta)
    x = solution.x.flatten(1)
    scale = compute_answer_scale(layer, fields, x)

    # Each column that a row adds takes up that row's room, as far as its bounds allow.
    variables = torch.cat([x, solution.auxiliary], -1)
    room, (rows, coefficients) = form.compute_row_slack(variables), form.get_added_columns()
    added = (room[:, rows] / coefficients).clamp(lower[:, variables.shape[1] :], upper[:, variables.shape[1] :])
    point = torch.cat([variables, added], -1)
    row_scale = sizes.matvec(point.abs() + scale) + form.rhs.abs()
    is_feasible = ((form.rhs - form.matrix.matvec(point)).abs() <= OPTIMALITY_TOL * row_scale).all(-1)
    primal_error = OPTIMALITY_TOL * torch.cat([scale + variables.abs(), row_scale[:, rows] / coefficients.abs()], -1)

    metric = torch.eye(count, dtype=x.dtype) if metric is None else metric

    def compute_minimiser(reduced):
        z, width = theta * reduced, upper - lower
        if regularizer == "binary":
            smooth = lower + width * (z * width).sigmoid()
        elif regularizer == "shannon":
            smooth = torch.minimum(lower + z.exp(), upper)
        else:
            smooth = point.clone()
            smooth[:, :count] += (z[:, :count] - x @ metric) / metric.diagonal()
            smooth = smooth.clamp(lower, upper)
        end = lower.shape[-1] if regularizer != "binary" else form.linear[1] if form.linear else count
        index = torch.arange(lower.shape[-1])
        return torch.where((index >= count) & (index < end), torch.where(z > 0, upper, lower), smooth)

    is_above = point >= compute_minimiser(reduced - dual_error) - primal_error
    is_below = point <= compute_minimiser(reduced + dual_error) + primal_error
    return solution.ok & is_feasible & (is_above & is_below).all(-1)


def check_step(model, layer, theta, inputs, directions, x, cotangent, gradients):
    """Counts of outcomes. `inputs`, `directions` and `gradients` map names to tensors; one name is `"scores"`."""
    counts, is_double = collections.Counter(), x.dtype == torch.float64
    exact = {name: value.detach().double() for name, value in inputs.items()}
    x, cotangent = x.detach().double(), cotangent.double()

    def solve(step, rhs_shift):
        moved = {name: value + step * directions.get(name, 0.0) for name, value in exact.items()}
        scores = moved.pop("scores")
        fields = model.to_fields(moved)
        if model.has_redundant_data:
            fields["b_eq"] = fields["b_eq"] + rhs_shift
        return scores, fields, layer.solve(scores, theta=theta, **fields)

    rhs_shift = 0.0
    if model.has_redundant_data and not is_double:  # rounded rows conflict, so the reference takes those that `x` meets
        given = model.to_fields({name: value for name, value in exact.items() if name != "scores"})["b_eq"]
        form = layer._prepare(exact["scores"], theta, None, {"b_eq": given}).form
        rhs_shift = -form.compute_row_slack(x)[:, -given.shape[-1] :]
    scores, fields, center = solve(0.0, rhs_shift)
    is_compared = check_optimality(layer, model.metric, scores, theta, fields, center)
    for status in center.status[~center.ok].tolist():
        counts[f"reference {Status(status).name}"] += 1
    counts["wrong value"] = int((center.ok & ~is_compared).sum())

    expected = center.x.flatten(1)
    scale = compute_answer_scale(layer, fields, expected)
    is_wrong = ((x - expected).abs() > VALUE_TOL[torch.float64 if is_double else torch.float32] * scale).any(-1)
    counts["values compared"] = int(is_compared.sum())
    counts["wrong value"] += int((is_compared & is_wrong).sum())

    terms = [(gradients[name].double() * direction).reshape(len(x), -1) for name, direction in directions.items()]
    roundings = [torch.finfo(gradients[name].dtype).eps for name in directions]
    actual = sum(term.sum(-1) for term in terms)
    rounding = sum(epsilon * term.abs().sum(-1) for epsilon, term in zip(roundings, terms))
    variable_scale = compute_variable_scale(layer, fields, expected).clamp_min(torch.finfo(x.dtype).tiny)
    gradient_scale = (cotangent * variable_scale).norm(dim=-1)
    if model.has_redundant_data:  # conflicting entries of `b` move by up to two machine epsilons, and the slopes too
        rounding += 2 * max(torch.finfo(inputs[name].dtype).eps for name in inputs.keys() - {"scores"}) * gradient_scale
    is_disputed = is_compared.clone()
    for step in STEPS:
        low, high = (solve(sign * step, rhs_shift)[2] for sign in (-1, 1))
        slope = ((high.x - low.x).flatten(1) * cotangent).sum(-1) / (2 * step)
        curvature = ((high.x - 2 * center.x + low.x).flatten(1) / variable_scale).abs().amax(-1) / step
        is_smooth = low.ok & high.ok & (curvature <= MAX_SLOPE_GAP)
        allowed = GRADIENT_TOL * (gradient_scale + slope.abs()) + curvature * gradient_scale + rounding
        is_compared &= is_smooth | ~is_disputed
        is_disputed &= is_smooth & ~((actual - slope).abs() <= allowed)
        if not is_disputed.any():
            break
    counts["gradients compared"], counts["wrong gradient"] = int(is_compared.sum()), int(is_disputed.sum())
    return counts


def compute_width(layer, fields, x):
    call = layer._prepare(x, 1.0, None, fields)
    return (call.form.upper - call.form.lower)[..., : x.shape[-1]].detach()


def compute_answer_scale(layer, fields, x):
    return x.abs().amax(-1, keepdim=True) + MIN_SCALE * compute_width(layer, fields, x).amax(-1, keepdim=True)


def compute_variable_scale(layer, fields, x):
    """How far a variable moves for a unit change in its scaled score."""
    width = compute_width(layer, fields, x)
    return width if layer.options.regularizer == "binary" else width.minimum(compute_answer_scale(layer, fields, x))
