"""Explains why a set is infeasible."""

import math
from typing import Any

import numpy as np

from glinsat._arrays import NUMPY, to_numpy
from glinsat._call import check_constraints
from glinsat._problem.conflict import find_sample_conflict
from glinsat._problem.constraints import Constraints
from glinsat._problem.fields import as_array, drop_empty_blocks, flatten_points
from glinsat._problem.validation import ShapeError, count_variables


def find_conflict(constraints: Constraints, scores: Any = None, **fields: Any) -> list[Any]:
    """For one infeasible sample, rows that no point within the bounds meets, and from which none can be dropped.

    Soft rows never conflict. If there are several conflicts, it returns one. It costs a linear program over all rows,
    and a smaller one for each row of the result.

    Args:
        constraints: The set.
        scores: One sample's scores. Only the infinite ones matter, since they hold their variables at a bound.
        **fields: Replace the set's data for this call, as `parameters=` does for a set from CVXPY. For a set with data
            for each sample, pass one sample's.

    Returns:
        A list of `(field, index)`, such as `("A_eq", 4)`. For a set from CVXPY it has your own constraint objects,
            including those that became bounds. It is empty if the sample is feasible.

    Raises:
        ValueError: If the data is for several samples, or holds NaN or crossed bounds.

    Example:
        >>> import glinsat
        >>> rows = glinsat.Constraints(A_le=[[1, 0], [1, 1]], b_le=1, A_ge=[1, 1], b_ge=1.5, lower=0, upper=1)
        >>> glinsat.find_conflict(rows)
        [('A_le', 1), ('A_ge', 0)]
    """
    check_constraints(constraints)
    if scores is None:
        points: Any = np.zeros(constraints.n or _count_given_variables(constraints, fields))
    else:
        points = flatten_points(to_numpy(as_array("scores", scores)), constraints.shape)
    if not points.ndim or math.prod(points.shape[:-1]) != 1:
        raise ValueError(f"scores has shape {tuple(np.shape(scores))}, but must be one sample's; pass scores[index]")
    points = np.atleast_2d(points)
    try:
        with NUMPY.ignore_float_errors():
            form = constraints._build_form(points, "euclidean", fields)
    except ShapeError as error:
        name = next(iter(error.shapes))
        raise ValueError(
            f"{name} has shape {tuple(error.shapes[name])}, which is for several samples, but find_conflict takes one. "
            f"Pass that sample's data with the call, as {name}=..."
        ) from None
    return find_sample_conflict(points, form, 0, constraints._origin, fields) or []


def _count_given_variables(constraints: Constraints, fields: dict[str, Any]) -> int:
    """For a set with only scalar bounds, whose rows come with the call."""
    current = drop_empty_blocks(constraints._fields | constraints._find_changes(fields, (), np.zeros(1)))
    return count_variables(current, 0, None) or 1
