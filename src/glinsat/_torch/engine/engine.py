"""Feeds a method one block group at a time, in runs of samples that fit in memory."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from glinsat._solver.stages import Stage
from glinsat._solver.tasks import REPORT_WIDTH, STATUS
from glinsat._symbolic.blocks import BlockGroup
from glinsat._torch.engine.matrices import Layout
from glinsat._torch.engine.passes import Passes
from glinsat._torch.private import autocast_may_be_on

_RUN_BYTES = 1 << 29


class Engine:
    """It factors densely if `is_factored`, and otherwise uses conjugate gradients."""

    is_native = False

    def __init__(
        self, block_groups: Sequence[BlockGroup], column_count: int, device: torch.device, is_factored: bool
    ) -> None:
        self._layouts = [Layout(block_group, column_count, device, is_factored) for block_group in block_groups]

    def scratch_bytes(self, batch: int, thread_count: int) -> float:
        each = max(layout.bytes_per_sample for layout in self._layouts)
        return min(batch * each, max(each, _RUN_BYTES))

    def bind(self, stage: Stage, arrays: Any, batch: int, changing: Sequence[int]) -> Callable[[Any], bool]:
        return functools.partial(self._run, stage, batch)

    def _run(self, stage: Stage, batch: int, arrays: Any) -> bool:
        """The last of the arrays is the stage's selector."""
        flat: list[Any] = [
            array if array is None else array.view(array.shape[:-1].numel(), array.shape[-1]) for array in arrays
        ]
        named = dict(zip(stage.task.array_names, flat))
        statuses = flat[-1][:, STATUS::REPORT_WIDTH, None]
        is_unsolved = []
        for layout in self._layouts:
            first = min(layout.block_group.first_block, statuses.shape[1] - 1)  # a sample's report serves every block
            own = statuses[:, first : first + layout.block_group.block_count]
            pending = (2 ** own.long() & stage.statuses) > 0 if stage.statuses else None
            samples = torch.arange(batch, device=own.device) if pending is None else pending.any(1).nonzero()[:, 0]
            for some in samples.split(max(1, _RUN_BYTES // layout.bytes_per_sample)) if len(samples) else ():
                chosen = None if pending is None else pending[some]
                with (
                    torch.autocast(own.device.type, enabled=False) if autocast_may_be_on() else contextlib.nullcontext()
                ):
                    stage.task.method(Passes(layout, stage.task, named, stage.settings, some, chosen))
            is_unsolved.append(own.any())
        return not torch.stack(is_unsolved).any()

    def compile(self, stage: Stage) -> None:
        pass
