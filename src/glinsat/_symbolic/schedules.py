"""Distributes sparse sums over the threads of a GPU, with no atomic operations.

Each sum belongs to a *target*. Up to a warp of adjacent threads share its terms, and combine their parts by shuffles.
The order of the additions is fixed, so results are reproducible to the bit.
"""

from typing import NamedTuple

import numpy as np

WARP_SIZE = 32
_MIN_TERMS_PER_THREAD = 2  # a shuffle costs about as much as a term


class Sums(NamedTuple):
    """The targets of one phase do not depend on each other."""

    targets: np.ndarray
    phases: np.ndarray  # of each target
    owners: np.ndarray  # for each term, the index of its target in `targets`


class Schedule(NamedTuple):
    """A task is one thread's part of a sum. The k-th terms of a warp's tasks are adjacent in memory."""

    tasks: np.ndarray  # (task, 4): first position, term count, target, and `stride | group << 8 | largest group << 16`
    phase_starts: np.ndarray  # in `tasks`, with its length last
    positions: np.ndarray  # of each term
    position_count: int


def build_schedule(sums: Sums, phase_count: int, thread_count: int) -> Schedule:
    lengths = np.bincount(sums.owners, minlength=len(sums.targets))
    per_thread = np.maximum(np.bincount(sums.phases, lengths, phase_count) / thread_count, _MIN_TERMS_PER_THREAD)
    exponents = np.ceil(np.log2(np.clip(lengths / per_thread[sums.phases], 1, WARP_SIZE)))
    group_sizes = 1 << exponents.astype(np.int64)
    # Powers of two in descending order never straddle a warp. Similar lengths in a warp leave few threads idle.
    order = np.lexsort((-lengths, -group_sizes, sums.phases))
    owner = np.repeat(order, group_sizes[order])
    first_task = np.empty(len(order), np.int64)
    first_task[order] = _compute_starts(group_sizes[order])
    task, phase, group = np.arange(len(owner)), sums.phases[owner], group_sizes[owner]
    counts = (lengths[owner] - (task - first_task[owner]) + group - 1) // group

    phase_starts = np.searchsorted(phase, np.arange(phase_count + 1))
    lane = (task - phase_starts[phase]) % WARP_SIZE
    warp, warp_starts = np.cumsum(lane == 0) - 1, np.flatnonzero(lane == 0)
    strides = np.diff(warp_starts, append=len(task))
    sizes = strides * np.maximum.reduceat(counts, warp_starts) if len(task) else strides
    starts = _compute_starts(sizes)[warp] + lane
    tasks = np.c_[starts, counts, sums.targets[owner], strides[warp] | group << 8 | group[warp_starts][warp] << 16]

    rank = np.empty(len(sums.owners), np.int64)
    rank[np.argsort(sums.owners, kind="stable")] = concatenate_ranges(np.zeros_like(lengths), lengths)
    step, member = np.divmod(rank, group_sizes[sums.owners])
    own_task = first_task[sums.owners] + member
    return Schedule(tasks, phase_starts, starts[own_task] + step * strides[warp[own_task]], int(sizes.sum()))


def concatenate_sums(parts: list[Sums]) -> Sums:
    offsets = _compute_starts(np.array([len(part.targets) for part in parts]))
    shifted = [part._replace(owners=part.owners + offset) for part, offset in zip(parts, offsets)]
    return Sums(*map(np.concatenate, zip(*shifted)))


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.repeat(starts - _compute_starts(lengths), lengths) + np.arange(lengths.sum())


def _compute_starts(lengths: np.ndarray) -> np.ndarray:
    return lengths.cumsum() - lengths
