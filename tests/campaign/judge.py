"""Holds the layer's answers to the manual's rule, through the public interface alone."""

import collections
from typing import NamedTuple

import numpy as np
import torch

import glinsat
from glinsat import Status
from tests import references
from tests.campaign.reference import Reference

ROUNDOFF = 2.0**-53
TOL = {torch.float32: 1e-5, torch.float64: 1e-9}
# In units of `tol`. "violation" is how far `Solution.violation` falls short of the same figure in float64.
LIMITS = dict(rows=1, violation=0.25, value=10, gradient=10)
FAULTS = "false INFEASIBLE", "not finite", "out of the box", *(f"wrong {name}" for name in LIMITS)


class Verdict(NamedTuple):
    counts: collections.Counter
    errors: dict  # for each of `LIMITS`, every sample's error in units of `tol`; 0 where there was nothing to compare
    solution: glinsat.Solution
    reference: Reference | None

    @property
    def faults(self):
        return {name: self.counts[name] for name in FAULTS if self.counts[name]}

    @property
    def unsolved(self):
        """Samples whose set is clearly feasible or clearly not, and that got neither an answer nor a certificate."""
        kinds, endings = ("feasible", "infeasible"), ("MAX_ITER", "STALLED", "INVALID_INPUT")
        return sum(self.counts[kind, ending] for kind in kinds for ending in endings)


def row_violations(case, x, scale, tol):
    """Each row's violation by the manual's rule; and the same with no floor under rows whose terms vanish."""
    A_ub, b_ub, A_eq, b_eq, *_ = references.blocks(case)
    floored, bare = [], []
    for A, b, excess in ((A_ub, b_ub, np.positive), (A_eq, b_eq, np.abs)):
        size, miss = np.abs(A * x[:, None]).max(2) + np.abs(b) + 1e-300, excess(x @ A.T - b)
        floor = np.where(b == 0, 1e-3, 5e-15 / tol) * np.abs(A * scale[:, None]).max(2)
        floored.append(miss / np.maximum(size, floor))
        bare.append(miss / size)
    return np.hstack(floored), np.hstack(bare)


def without_negligible_rhs(case):
    """An infeasible case as the manual reads it: an entry of `b` that is only a rounding error is 0."""
    A_ub, b_ub, A_eq, b_eq, lower, upper = references.blocks(case)
    extent = np.maximum(*(np.abs(np.nan_to_num(bound, posinf=0, neginf=0)) for bound in (lower, upper)))
    largest = np.abs(np.concatenate([b_ub, b_eq], -1)).max(-1, keepdims=True)
    result = dict(lower=lower, upper=upper)
    for kind, A, b in (("le", A_ub, b_ub), ("eq", A_eq, b_eq)):
        is_negligible = np.abs(b) < np.finfo(float).eps * np.maximum(np.abs(A) @ extent, largest)
        result |= {f"A_{kind}": A, f"b_{kind}": np.where(is_negligible, 0.0, b)}
    return result


def judge(case, scores, theta, regularizer, kind="feasible", implied=(), **options):
    """Solves a batch and differentiates it. `kind` says whether the set is feasible, infeasible or borderline."""
    scores, tol, precision = scores.detach().requires_grad_(), TOL[scores.dtype], torch.finfo(scores.dtype)
    solution = glinsat.solve(scores, glinsat.Constraints(**case), theta, regularizer=regularizer, **options)
    x, ok = solution.x.detach().double().numpy(), solution.ok.numpy()
    counts = collections.Counter((kind, Status(status).name) for status in solution.status.tolist())
    counts["false INFEASIBLE"] = counts["feasible", "INFEASIBLE"]
    lower, upper = (torch.tensor(bound).to(scores.dtype).double().numpy() for bound in references.blocks(case)[4:])
    counts["out of the box"] = int(((x < lower) | (x > upper)).any(1).sum())

    errors, reference = dict.fromkeys(LIMITS, np.zeros(len(x))), None
    scale = np.minimum(upper - lower, np.abs(x).max(1, keepdims=True) if kind == "feasible" else np.inf)
    scale = np.where(np.isfinite(scale), scale, np.abs(x).max(1, keepdims=True))
    upstream = np.random.default_rng(0).standard_normal(x.shape)
    if kind == "feasible":
        duals = (
            torch.cat([-solution.dual_le, solution.dual_ge, -solution.dual_eq], 1).detach().double().nan_to_num(0, 0, 0)
        )
        problem = case, scores.detach().double().numpy(), theta, regularizer, duals.numpy(), implied
        reference = Reference(*problem)
        least = np.minimum(_least_size(regularizer, theta * problem[1], lower, upper, x, tol), upper - lower)
        scale = np.maximum(np.where(reference.optimal[:, None], reference.scale, scale), least) + precision.tiny / tol
        upstream = np.where(reference.optimal[:, None], reference.balanced(upstream), upstream)
    upstream = torch.tensor(upstream).to(scores.dtype)
    try:
        gradient = torch.autograd.grad(solution.x, scores, upstream)[0].double().numpy()
    except glinsat.SolveError:
        gradient, counts["gradient raised"] = None, int(ok.sum())
    counts["not finite"] = int((~np.isfinite(x if gradient is None else x + gradient)).any(1).sum())

    floored, bare = row_violations(case, x, scale, tol)
    if kind != "feasible":  # a feasible block keeps its own `b`
        floored = np.minimum(floored, row_violations(without_negligible_rhs(case), x, scale, tol)[0])
    floored, bare = floored.max(1, initial=0), bare.max(1, initial=0)
    reported = solution.violation.detach().double().numpy()
    errors["rows"] = np.where(ok, np.maximum(floored, reported), 0) / tol
    errors["violation"] = np.where(ok, (floored - reported).clip(0), 0) / tol
    counts["violation overstated, within tol"] = int((ok & (reported - bare > LIMITS["violation"] * tol)).sum())
    if reference is not None:
        compared = ok & reference.optimal
        counts["solved, with no reference"] = int((ok & ~compared).sum())
        answer = x, gradient, upstream.double().numpy(), least, precision, tol
        errors["value"], errors["gradient"], found = _compare(reference, compared, *answer)
        counts.update(found)
        for is_loosened in (False, True):  # the exact answer for other data within a rounding is as good
            disputed = (errors["value"] > LIMITS["value"]) | (errors["gradient"] > LIMITS["gradient"])
            if disputed.any():
                other = Reference(*problem, is_warm=not is_loosened, is_loosened=is_loosened)
                value, slope, _ = _compare(other, disputed & other.optimal, *answer)
                agrees = disputed & other.optimal & (value <= LIMITS["value"]) & (slope <= LIMITS["gradient"])
                errors["value"][agrees], errors["gradient"][agrees] = value[agrees], slope[agrees]
                counts["right only for data that differs by a rounding"] += int(agrees.sum())
    counts.update({f"wrong {name}": int((~(errors[name] <= limit)).sum()) for name, limit in LIMITS.items()})
    return Verdict(+counts, errors, solution, reference)


def _least_size(regularizer, scores, lower, upper, x, tol):
    """What the manual lets an answer that vanishes count as."""
    narrowest = np.min(upper - lower, where=upper > lower, initial=np.abs(upper - lower).max())
    if regularizer != "euclidean":
        depth = -np.max(lower, where=upper > lower, initial=-np.inf).clip(-1e300, 0)
        return ROUNDOFF / tol * (narrowest if regularizer == "binary" else depth)
    size = np.abs(scores.clip(lower, upper)).max(1, keepdims=True)
    size = np.where(scores.any(1, keepdims=True), size, min(1.0, narrowest))
    return np.where(np.abs(x).max(1, keepdims=True) <= 1e3 * ROUNDOFF * size, ROUNDOFF / tol * size, 0)


def _compare(reference, compared, x, gradient, upstream, least, precision, tol):
    """Each compared sample's errors in its value and its gradient, and counts of what could be compared."""
    scale = np.maximum(reference.scale, least) + precision.tiny / tol
    unit, reach = tol * scale, LIMITS["value"] * tol * scale
    doubtful = np.flatnonzero(_value_errors(reference, x, precision, unit, compared) > LIMITS["value"])
    reference.solve_again_with_rounded_data(doubtful)
    reference.solve_again_towards(doubtful, x, reach)
    value, noise = _value_errors(reference, x, precision, unit, compared), np.minimum(reference.noise, scale)
    blur = (noise / scale).max(1, keepdims=True)
    is_certified = value > LIMITS["value"]
    if is_certified.any():
        is_certified &= reference.is_certified(x, reach + precision.eps * np.abs(x))
    value[is_certified] = 0
    counts = {
        "values compared": int(compared.sum()),
        "values that only their own duals prove right": int(is_certified.sum()),
        "values compared, where rounding the data outweighs 10 tol": int((blur[compared] > 10 * tol).sum()),
    }
    if gradient is None:
        return value, 0 * value, counts
    compared = compared & (blur[:, 0] < 1e-2)  # beyond that the data does not fix the point, let alone its gradient
    middle, radius, size = reference.gradient(upstream, reach + noise + precision.eps * np.abs(reference.x), least)
    radius += blur * size + precision.tiny
    counts["gradients compared"] = int(compared.sum())
    counts["gradients compared, to within 1% of their scale"] = int((radius <= size / 100).all(1)[compared].sum())
    return value, _beyond(gradient - middle, radius, tol * size, compared), counts


def _beyond(difference, allowance, unit, compared):
    """Each compared sample's largest difference beyond the allowance."""
    return np.where(compared, ((np.abs(difference) - allowance).clip(0) / (unit + 1e-300)).max(1), 0)


def _value_errors(reference, x, precision, unit, compared):
    return _beyond(x - reference.x, reference.noise + precision.eps * np.abs(reference.x), unit, compared)


def assert_right(case, scores, theta, regularizer, implied=(), **options):
    """Every sample is solved, and its value and gradient were compared with the reference and found right."""
    verdict = judge(case, scores, theta, regularizer, implied=implied, **options)
    worst = {name: float(errors.max()) for name, errors in verdict.errors.items()}
    assert not verdict.faults and verdict.counts["gradients compared"] == len(scores), (dict(verdict.counts), worst)
    return verdict
