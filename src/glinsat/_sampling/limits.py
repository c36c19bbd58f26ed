"""Decides whether a set's inequalities and upper bounds follow from its equalities and lower bounds."""

import numpy as np
import scipy.sparse as sp

from glinsat._arrays import NUMPY
from glinsat._sampling.hull import FlatForm
from glinsat._solver.constants import ROUNDINGS_OF_B, SINGLE

_MARGIN = 1 + ROUNDINGS_OF_B * SINGLE.epsilon  # a limit may be this much below what is implied, by rounding


def find_binding_limit(form: FlatForm) -> str | None:
    """Names one that does not. It asks a linear program only where no single equality decides."""
    count, slack_count = form.variable_count, form.lower.shape[1] - form.variable_count
    (row, column), width, row_count = form.pattern, (form.upper - form.lower)[:, :count], form.rhs.shape[1]
    remainder = form.rhs - form.matrix.matvec(form.lower)  # what each row leaves for `x - lower`
    row, column, values = row[column < count], column[column < count], form.values[:, column < count]
    values, entry_remainder = np.broadcast_arrays(values * (width[:, column] > 0.0), remainder[:, row])
    has_one_sign = abs(NUMPY.segment_sum(np.sign(values), row, row_count)) == NUMPY.segment_sum(
        1.0 * (values != 0.0), row, row_count
    )
    with np.errstate(all="ignore"):
        is_bounding = has_one_sign[:, row] & (row >= slack_count) & (values != 0.0)
        implied = 1 / NUMPY.segment_max(np.where(is_bounding, abs(values / entry_remainder), 0.0), column, count)
        largest = NUMPY.segment_sum(np.where(values > 0.0, values * implied[:, column], 0.0), row, row_count)
    width, remainder = (np.broadcast_to(array, (len(values), array.shape[1])) for array in (width, remainder))
    limits = np.c_[np.where(width > 0.0, width, np.inf), remainder[:, :slack_count]]
    for sample, index in np.argwhere(np.c_[implied, largest[:, :slack_count]] > _MARGIN * limits):
        from scipy.optimize import linprog  # slow to import

        matrix = sp.csr_array((values[sample], (row, column)), (row_count, count))
        scores = 1.0 * (np.arange(count) == index) if index < count else matrix[index - count].toarray()
        result = linprog(-scores, A_eq=matrix[slack_count:], b_eq=remainder[sample, slack_count:])
        if result.status == 3 or (result.status == 0 and -result.fun > _MARGIN * limits[sample, index]):
            return f"The upper bound of variable {index}" if index < count else f"Inequality {index - count}"
    return None
