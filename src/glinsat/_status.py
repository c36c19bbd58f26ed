"""How a sample's solve ended, and the errors that report a failure."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

ROW_KINDS = "le", "ge", "eq"  # in the standard form's order


class Status(IntEnum):
    """The outcome for one sample, as in `Solution.status`.

    Example:
        >>> import glinsat, torch
        >>> solution = glinsat.solve(torch.zeros(4), glinsat.sets.top_k(4, 5))
        >>> glinsat.Status(solution.status.item()).name
        'INFEASIBLE'
    """

    SOLVED = 0
    """Optimal and feasible to `tol`."""
    INFEASIBLE = 1
    """A certificate shows that no point of the box satisfies the rows."""
    MAX_ITER = 2
    """The solver used up `max_iter` before it reached `tol`."""
    INVALID_INPUT = 3
    """The sample's scores or data hold NaN, crossed bounds or another unusable value."""
    STALLED = 4
    """The solver stopped making progress before it reached `tol`, so more iterations would not help."""
    UNBOUNDED = 5
    """A certificate shows that the objective improves without limit. Only a semidefinite metric allows that."""


class SolveError(RuntimeError):
    """Some samples were not solved. It is the base of the errors that say why.

    Args:
        message: What failed, and a suggestion.
        samples: The failed samples' indices in the flattened batch. They are kept as the attribute `samples`.

    Example:
        >>> import glinsat, torch
        >>> try:
        ...     glinsat.project(torch.zeros(3, 4), glinsat.sets.top_k(4, [2, 5, 6]))
        ... except glinsat.SolveError as error:
        ...     print(error.samples)
        [1, 2]
    """

    def __init__(self, message: str, samples: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.samples = list(samples)


class InfeasibleError(SolveError):
    """The constraints of some samples contradict each other. The message names rows that conflict.

    Example:
        >>> import glinsat, torch
        >>> try:
        ...     glinsat.project(torch.zeros(4), glinsat.sets.top_k(4, 5))
        ... except glinsat.InfeasibleError as error:
        ...     print("A_eq row 0" in str(error))
        True
    """


class UnboundedError(SolveError):
    """The objective of some samples improves without limit, along a direction in which the metric is 0.

    The attribute `direction` is a NumPy array with such a direction of the scored variables, for the first sample.

    Example:
        >>> import glinsat, torch
        >>> rows = glinsat.Constraints(lower=0, upper=torch.inf)
        >>> try:
        ...     glinsat.project(torch.ones(2), rows, regularizer="euclidean", weights=[1, 0])
        ... except glinsat.UnboundedError as error:
        ...     print(error.direction)
        [0. 1.]
    """

    def __init__(self, message: str, samples: Sequence[int] = (), direction: Any = None) -> None:
        super().__init__(message, samples)
        self.direction = direction


class ConvergenceError(SolveError):
    """Some samples did not reach the tolerance, or a backward pass could not find their derivative accurately.

    Example:
        >>> import glinsat, torch
        >>> try:
        ...     glinsat.project(torch.arange(4.0), glinsat.sets.simplex(4), max_iter=1)
        ... except glinsat.ConvergenceError as error:
        ...     print(error.samples)
        [0]
    """


class InvalidInputError(SolveError, ValueError):
    """Some samples hold NaN or another unusable value.

    Example:
        >>> import glinsat, torch
        >>> try:
        ...     glinsat.project(torch.tensor([[0, 1], [0, torch.nan]]), glinsat.sets.simplex(2))
        ... except glinsat.InvalidInputError as error:
        ...     print(error.samples)
        [1]
    """


class SizeLimitError(MemoryError, ValueError):
    """The call was refused before it started, because it is too large for the chosen solver or for memory.

    Example:
        >>> import glinsat, torch
        >>> try:
        ...     glinsat.nearest(torch.zeros(50_000), glinsat.sets.simplex(50_000), method="active-set")
        ... except glinsat.SizeLimitError as error:
        ...     print('Use method="auto"' in str(error))
        True
    """
