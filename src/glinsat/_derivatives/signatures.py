"""What a framework must know of the three operators to trace them: their results' shapes, and their batch axes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from glinsat._arrays import get_namespace
from glinsat._planner.calls import run_solve, run_solve_normal
from glinsat._planner.gradients import run_floor
from glinsat._solver.tasks import REPORT_WIDTH


class Signature(NamedTuple):
    """The argument at index `leader` has the batch's shape, and the other arrays broadcast to that."""

    run: Callable[..., Any]
    leader: int
    # For each result: the index of an argument with its length, and its dtype's name or None for the leader's.
    results: Sequence[tuple[int | None, str | None]]

    def describe_results(self, arguments: Sequence[Any]) -> list[tuple[tuple[int, ...], Any]]:
        """The shape and dtype of each."""
        leader = arguments[self.leader]
        lengths = [REPORT_WIDTH if index is None else arguments[index].shape[-1] for index, _ in self.results]
        dtypes = [getattr(get_namespace(leader), name) if name else leader.dtype for _, name in self.results]
        return [((*leader.shape[:-1], length), dtype) for length, dtype in zip(lengths, dtypes)]

    def move_mapped_axes(self, arguments: Sequence[Any], axes: Sequence[Any], size: int) -> list[Any]:
        """For `vmap`: the arguments for which the mapped axis is the first batch axis."""
        leader, moved = arguments[self.leader], list(arguments)
        xp, rank = get_namespace(leader), leader.ndim + (axes[self.leader] is None)
        for index, (argument, axis) in enumerate(zip(arguments, axes)):
            if isinstance(axis, int):
                argument = xp.moveaxis(argument, axis, 0)
                moved[index] = argument.reshape((size, *[1] * (rank - argument.ndim), *argument.shape[1:]))
        if axes[self.leader] is None:
            moved[self.leader] = xp.broadcast_to(leader, (size, *leader.shape))
        return moved


SOLVE = Signature(run_solve, 0, [(0, None), (3, "float64"), (4, None), (4, None), (None, "float32")])
SOLVE_NORMAL = Signature(run_solve_normal, 1, [(4, None), (1, None)])
FLOOR = Signature(run_floor, 0, [(0, "float64")])
