"""The log-density of the layer's output for Gaussian scores, and its gradient.

Let `f` be the regulariser over `theta`, and `N` an orthonormal basis of the directions of the set's affine hull. The
layer maps `N'c` one to one onto the set's relative interior, with the inverse `N' grad f(x)`. So

    log p(x) = log Normal(N'c; N' loc, N' diag(scale^2) N) + log det(N' Hess f(x) N)

Each summand is a term of `terms`, apart from constants.
"""

import functools
import math
from collections.abc import Collection

import numpy as np
from scipy.special import expit

from glinsat._arrays import NUMPY
from glinsat._basis import compress_columns, require_inverse
from glinsat._runtime.cpu.chunks import run_in_chunks
from glinsat._sampling.basis_terms import evaluate_in_basis
from glinsat._sampling.hull import FlatForm, build_problem, find_hull, fix_columns
from glinsat._sampling.lanes import LANES
from glinsat._sampling.sparse_factor import Plan
from glinsat._sampling.sparse_terms import evaluate_sparse
from glinsat._sampling.terms import BINARY, GAUSSIAN, Problem, Term, allocate_term
from glinsat._solver.constants import SINGLE, SMALL_FRACTION
from glinsat._status import ConvergenceError

_MAX_EXACT_Z = SMALL_FRACTION * SINGLE.huge  # the solver may have clipped a larger one


class Density:
    """For one set and regulariser. It learns from its samples which variables the rows force to a bound."""

    def __init__(self, kind: int, form: FlatForm, dtype: np.dtype, masks: np.ndarray | None = None) -> None:
        """`masks` has an infinite score for each variable that is held at a bound."""
        self.kind, self.form, problem = kind, form, build_problem(kind, form)
        if masks is not None:
            problem = fix_columns(problem, NUMPY.pad_end(masks, form.lower.shape[1] - masks.shape[1]))
        self.hull = find_hull(form, problem, dtype)

    def evaluate(
        self,
        scores: np.ndarray,
        reduced: np.ndarray,
        deviation: np.ndarray,
        dual: np.ndarray,
        scale: np.ndarray,
        theta: np.ndarray,
        is_inside: np.ndarray | bool,
        tol: float,
        needed: Collection[str],
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Each sample's log-density, and its gradient by the `needed` arguments, fields of the form, or "scores".

        `reduced` and `dual` estimate the layer's answer for the scores, and `deviation` is the scores less `loc`.
        """
        largest_gain = theta.max(initial=0) * self.hull.problem.width.max(initial=0)
        if max(reduced.max(initial=0), -reduced.min(initial=0)) * largest_gain > _MAX_EXACT_Z:
            exact = NUMPY.pad_end(scores, reduced.shape[1] - scores.shape[1]) + self.form.matrix.rmatvec(dual)
            reduced = np.where(abs(theta * self.hull.problem.width * reduced) > _MAX_EXACT_Z, exact, reduced).astype(
                reduced.dtype
            )
        settings = is_inside, tol, not {"scores", "deviation", "scale"}.issuperset(needed)
        jacobian = None
        while jacobian is None:
            hull = self.hull
            problem = hull.problem._replace(gain=theta * hull.problem.width)
            jacobian = self._evaluate_term(hull.plan, self.kind, problem, reduced, *settings)
        precision = hull.equalities.width / scale
        equalities = hull.equalities._replace(width=precision, gain=precision)
        gaussian = self._evaluate_term(hull.equality_plan, GAUSSIAN, equalities, deviation, *settings)
        assert gaussian
        value, count = hull.constant + jacobian.value - gaussian.value / 2, self.form.variable_count
        if not needed:
            return value, {}
        gradients = dict(scores=jacobian.grad_scores[:, :count], deviation=gaussian.grad_scores * -0.5)
        gradients["scale"] = gaussian.grad_log_weight * (hull.equalities.width > 0.0) / scale
        if len(jacobian.reduced):
            with np.errstate(all="ignore"):  # near a vertex, the gradient by `rhs` can overflow
                gradients |= self._compute_data_gradients(problem, jacobian, dual, theta)
            (row, column), force = self.form.pattern, NUMPY.pad_end(gradients["deviation"], 1)
            gradients["values"] += hull.grad_values + 2 * jacobian.projection - gaussian.projection
            gradients["values"] += gaussian.dual_step[:, row] * force[:, column.clip(max=count)]
        return value, gradients

    def _evaluate_term(
        self,
        plan: Plan,
        kind: int,
        problem: Problem,
        estimate: np.ndarray,
        is_inside: np.ndarray | bool,
        tol: float,
        has_details: bool,
    ) -> Term | None:
        """If the rows turn out to force more columns, it updates the hull and returns None."""
        term = allocate_term(estimate := np.require(estimate, None, ("C", "W")), problem, has_details)
        loop = functools.partial(evaluate_sparse, plan, kind, problem, estimate, tol, term, False)
        run_in_chunks(loop, len(estimate), estimate.shape[1], LANES)
        if term.is_accurate.all():
            return term
        samples, shape = (
            np.flatnonzero(is_inside & ~term.is_accurate & ~np.isnan(estimate).any(1)),
            self.form.matrix[2:],
        )
        require_inverse(shape[0], "A density this near to a vertex", 2 * shape[1])
        part = Problem._make(array[samples] if len(array) > 1 else array for array in problem)
        start = np.where(part.width > 0.0, estimate[samples].astype(float), 0.0)
        exact = allocate_term(start, part, True)._replace(reduced=start)
        if len(samples):
            loop = functools.partial(
                evaluate_in_basis, compress_columns(self.form.pattern, shape), kind, part, tol, exact
            )
            run_in_chunks(loop, len(samples), math.prod(shape))
        if failed := samples[~exact.is_accurate].tolist():
            raise ConvergenceError(f"The density of samples {failed[:8]} did not converge. Use a smaller theta", failed)
        if kind != GAUSSIAN and np.isinf(exact.reduced).any():
            sides, known = np.zeros(estimate.shape), self.hull.problem
            sides[samples] = exact.reduced
            if all(len(array) == 1 for array in known):
                sides = sides[None, np.isinf(sides).sum(1).argmax()]
            self.hull = find_hull(self.form, fix_columns(known, sides), estimate.dtype)
            return None
        for whole, own in zip(term, exact):
            if len(whole):
                whole[samples] = own
        return term

    def _compute_data_gradients(
        self, problem: Problem, term: Term, dual: np.ndarray, theta: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Of the regulariser's term, through its weights and through the rows that decide its duals."""
        form, is_free = self.form, problem.width > 0.0
        reduced, grad_log_weight = (np.where(is_free, array, 0.0) for array in (term.reduced, term.grad_log_weight))
        grad_log_gain, force = grad_log_weight + term.grad_scores * reduced, -form.matrix.rmatvec(term.grad_rhs)
        if self.kind == BINARY:
            fraction = np.where(is_free, expit(problem.gain * reduced), problem.lower > form.lower)
            grad_upper = np.where(is_free, (grad_log_weight + grad_log_gain) / problem.width, 0.0) + force * fraction
            x = form.lower + (form.upper - form.lower) * fraction
        else:
            grad_upper, x = np.zeros_like(force), problem.lower + problem.width * np.exp(problem.gain * reduced)
        row, column = form.pattern
        return dict(
            theta=grad_log_gain.sum(1, keepdims=True) / theta,
            values=(dual + term.dual_step)[:, row] * term.grad_scores[:, column] - term.grad_rhs[:, row] * x[:, column],
            rhs=term.grad_rhs,
            lower=force - grad_upper,
            upper=grad_upper,
        )
