"""One term of a log-density, and the records that its two evaluators share.

Each column has a reduced score `s = c + A'y`, a value `x(s)` and a weight `D = dx/ds`. At the `y` with `A x = rhs`,

    term = log det(A D A') - sum(log D)

over the free columns and the independent rows. It is `log det(N' D^-1 N)` plus a constant, where the columns of `N` are
an orthonormal basis of the null space of `A`.
"""

from typing import NamedTuple

import numpy as np

# How `x` follows `s`, with `z = gain s`:
BINARY = 0  # `x = lower + width sigmoid(z)`, where `gain = theta width`
SHANNON = 1  # `x = lower + width exp(z)`, where `width = 1` and `gain = theta`
GAUSSIAN = 2  # `x = width z`, where `width = gain = 1 / scale`; the term then includes `sum(z^2)`

SUM_ERROR = 2.0**-48  # of a sum, relative to its terms: some tens of float64 roundings


class Problem(NamedTuple):
    """Each array is contiguous, with one row for each sample or one for all."""

    values: np.ndarray
    rhs: np.ndarray
    rhs_error: np.ndarray  # what the rounding of the data leaves undecided
    is_row_used: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    width: np.ndarray  # 0 for a fixed column, which is at `lower`
    gain: np.ndarray  # 0 for a fixed column


class Term(NamedTuple):
    """A row for each sample. The last four are the *details*, which only gradients by the set's data need."""

    value: np.ndarray
    is_accurate: np.ndarray
    grad_scores: np.ndarray
    grad_log_weight: np.ndarray  # at fixed `s`; for an entropy it is a detail too
    reduced: np.ndarray
    dual_step: np.ndarray  # the change in `y` from the estimate
    grad_rhs: np.ndarray
    projection: np.ndarray  # `(A D A')^-1 A D` at the entries of `A`


def allocate_term(estimate: np.ndarray, problem: Problem, has_details: bool) -> Term:
    """For an estimate of `s`, whose dtype the first two gradients take. The details have no rows unless needed."""
    count, detail_count = len(estimate), len(estimate) * has_details
    details = [
        np.zeros((detail_count, array.shape[1])) for array in (estimate, problem.rhs, problem.rhs, problem.values)
    ]
    return Term(np.empty(count), np.empty(count, bool), np.empty_like(estimate), np.empty_like(estimate), *details)
