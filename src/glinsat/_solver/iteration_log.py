"""The iteration log. It follows the first sample that each stage works on, if `glinsat.iterations` logs at DEBUG."""

import logging
from collections.abc import Iterable

from glinsat._solver.tasks import Task

_logger = logging.getLogger("glinsat.iterations")


def is_logging() -> bool:
    return _logger.isEnabledFor(logging.DEBUG)


def write_line(task: Task, sample: int, measures: Iterable[tuple[str, float]]) -> None:
    stage = f"{task.method.__name__.replace('_', ' ')} in {task.traits.precision.name}"
    _logger.debug("sample %d, %s: %s", sample, stage, ", ".join(f"{name} {value:.3g}" for name, value in measures))
