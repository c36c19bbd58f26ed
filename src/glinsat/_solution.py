"""What `solve` returns."""

from dataclasses import dataclass, field, fields
from typing import Any

from glinsat._arrays import Array, get_default_namespace, get_namespace, to_default, to_numpy
from glinsat._format import with_format, without_format
from glinsat._solver.tasks import BACKEND, BACKENDS, ITERATIONS, STATUS, VIOLATION
from glinsat._status import Status


@dataclass(frozen=True, eq=False)
class Solution:
    """The point, the duals and a report for each sample. For NumPy scores it holds NumPy arrays.

    A row's dual is the rate at which the optimal value of the objective changes with that row's `b`, while the slacks
    keep their widths. A kind of row that the set lacks has duals of length 0. A failed sample has a finite `x` inside
    the box, zero duals and zero gradient.

    Attributes:
        x: The layer's output, shaped like the scores.
        dual_le: One value for each row of `A_le`.
        dual_ge: One value for each row of `A_ge`.
        dual_eq: One value for each row of `A_eq`.

    Example:
        >>> import glinsat, torch
        >>> solution = glinsat.solve(torch.zeros(2, 4), glinsat.sets.top_k(4, [2, 5]))
        >>> solution.ok.tolist(), solution.dual_eq.shape
        ([True, False], torch.Size([2, 1]))
    """

    x: Array
    dual_le: Array
    dual_ge: Array
    dual_eq: Array
    _reduced: Array = field(repr=False)
    _report: Array = field(repr=False)
    # Both are None for a set with only hard rows and no auxiliary variables.
    _auxiliary: Array | None = field(default=None, repr=False)
    _excess: Array | None = field(default=None, repr=False)

    @property
    def auxiliary(self) -> Array:
        """One optimal choice of the auxiliary variables. It is differentiable where it is unique.

        Example:
            >>> import glinsat, torch
            >>> glinsat.solve(torch.zeros(2, 3), glinsat.sets.l1_ball(3, 1)).auxiliary.shape
            torch.Size([2, 3])
        """
        return get_namespace(self.x).zeros_like(self.dual_eq[..., :0]) if self._auxiliary is None else self._auxiliary

    @property
    def excess_le(self) -> Array:
        """`max(a.x - b, 0)` for each soft row of `A_le`, and 0 for a hard one. It is differentiable.

        Example:
            >>> import glinsat, torch
            >>> rows = glinsat.Constraints(A_le=[1, 1], b_le=1, soft_le=100, lower=1, upper=2)
            >>> glinsat.solve(torch.zeros(2), rows, regularizer="euclidean").excess_le.round(decimals=3)
            tensor([1.])
        """
        return self._get_excess(self.dual_le, 0)

    @property
    def excess_ge(self) -> Array:
        """`max(b - a.x, 0)` for each soft row of `A_ge`, and 0 for a hard one. It is differentiable.

        Example:
            >>> import glinsat, torch
            >>> rows = glinsat.Constraints(A_ge=[1, 1], b_ge=5, soft_ge=100, lower=1, upper=2)
            >>> glinsat.solve(torch.zeros(2), rows, regularizer="euclidean").excess_ge.round(decimals=3)
            tensor([1.])
        """
        return self._get_excess(self.dual_ge, self.dual_le.shape[-1])

    @property
    def excess_eq(self) -> Array:
        """`a.x - b`, of either sign, for each soft row of `A_eq`, and 0 for a hard one. It is differentiable.

        Example:
            >>> import glinsat, torch
            >>> rows = glinsat.Constraints(A_eq=[1, 1], b_eq=5, soft_eq=100, lower=1, upper=2)
            >>> glinsat.solve(torch.zeros(2), rows, regularizer="euclidean").excess_eq.round(decimals=3)
            tensor([-1.])
        """
        return self._get_excess(self.dual_eq, self.dual_le.shape[-1] + self.dual_ge.shape[-1])

    @property
    def status(self) -> Array:
        """A `Status` value for each sample.

        Example:
            >>> import glinsat, torch
            >>> solution = glinsat.solve(torch.zeros(2, 4), glinsat.sets.top_k(4, [2, 5]))
            >>> solution.status == glinsat.Status.INFEASIBLE
            tensor([False,  True])
        """
        return _as_integers(self._report[..., STATUS])

    @property
    def ok(self) -> Array:
        """Whether each sample is solved.

        Example:
            >>> import glinsat, torch
            >>> solution = glinsat.solve(torch.zeros(2, 4), glinsat.sets.top_k(4, [2, 5]))
            >>> solution.x[solution.ok].shape
            torch.Size([1, 4])
        """
        return self._report[..., STATUS] == int(Status.SOLVED)

    @property
    def violation(self) -> Array:
        """Each sample's largest residual of a hard row, relative to that row's size.

        Under `method="apdagd"` it is the residual's 2-norm.

        Example:
            >>> import glinsat, torch
            >>> glinsat.solve(torch.randn(4), glinsat.sets.simplex(4)).violation <= 1e-5
            tensor(True)
        """
        return self._report[..., VIOLATION]

    @property
    def iterations(self) -> Array:
        """The iterations that each sample took, over all stages. With independent blocks, the most that any took.

        Example:
            >>> import glinsat, torch
            >>> glinsat.solve(torch.randn(8, 4), glinsat.sets.simplex(4)).iterations.shape
            torch.Size([8])
        """
        return _as_integers(self._report[..., ITERATIONS])

    @property
    def engine(self) -> str:
        """The code path that ran, such as `"numba-cholesky"` or `"torch-cg"`.

        Example:
            >>> import glinsat, torch
            >>> glinsat.solve(torch.zeros(4), glinsat.sets.simplex(4)).engine
            'numba-cholesky'
        """
        return BACKENDS[0 if 0 in self._report.shape else int(self._report[..., BACKEND].max())]

    def _get_excess(self, dual: Array, first: int) -> Array:
        if self._excess is None:
            return get_namespace(dual).zeros_like(dual)
        return self._excess[..., first : first + dual.shape[-1]]

    def _get_arrays(self) -> list[Any]:
        return [array for item in fields(self) if (array := getattr(self, item.name)) is not None]

    def __getstate__(self) -> dict[str, Any]:
        if get_namespace(self.x) is get_default_namespace():
            return with_format(vars(self))
        # `torch.load` takes no NumPy array by default.
        state = {name: to_default(to_numpy(array)) for name, array in vars(self).items() if array is not None}
        return with_format(state | {"is_numpy": True})

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = without_format(state)
        if state.pop("is_numpy", False):
            state = {name: to_numpy(array) for name, array in state.items()}
        vars(self).update(state)


def _as_integers(array: Array) -> Array:
    return (xp := get_namespace(array)).astype(array, xp.int64)
