"""Which of the user's CVXPY constraints each row and bound of a set came from."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from glinsat._problem.fields import MATRICES

FROM_ATTRIBUTE, FROM_FIELD = -1, -2  # the owners of a row that a variable implies, and of one given as an array
BOUND_ROWS = "bounds"


class Origin(NamedTuple):
    """`owners` has an index into `constraints` for each row of each matrix, and for each of the `BOUND_ROWS`.

    `build_box` gives a set over the same columns. Its rows are those, the constraints that became bounds. Its bounds
    are the ones that came from no constraint.
    """

    constraints: list[Any]
    owners: dict[str, np.ndarray]
    build_box: Callable[[], Any]


def join_origins(first: Any, second: Any) -> Origin | None:
    """For the intersection of two sets."""
    if first._origin is None and second._origin is None:
        return None
    left, right = _get_origin(first), _get_origin(second)
    owners = {
        name: np.r_[left.owners[name], np.where(own < 0, own, own + len(left.constraints))]
        for name, own in right.owners.items()
    }
    return Origin(left.constraints + right.constraints, owners, lambda: left.build_box() & right.build_box())


def _get_origin(constraints: Any) -> Origin:
    if constraints._origin is not None:
        return constraints._origin
    sources, count = constraints._fields | constraints._live, constraints.n
    row_counts = {name: constraints._fields[name].row_count if name in sources else 0 for name in MATRICES}
    owners = {name: np.full(row_count, FROM_FIELD) for name, row_count in (row_counts | {BOUND_ROWS: 0}).items()}
    box = dict(lower=sources["lower"], upper=sources["upper"], auxiliary=constraints.auxiliary, shape=count)
    return Origin([], owners, lambda: type(constraints)(**box))
