"""Memory for the CPU kernels, aligned to cache lines."""

import threading

import numpy as np

from glinsat._codegen.cpu.target import CACHE_LINE

_MAX_RETAINED_BYTES = 256 << 20
_local = threading.local()


def allocate_aligned(size: int) -> np.ndarray:
    memory = np.empty(size + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][:size]


def get_scratch_memory(size: int) -> tuple[np.ndarray, int, int]:
    """Memory, its address and its size. Each thread retains it between calls, because page faults are slow."""
    retained = getattr(_local, "scratch", None)
    if retained is not None and retained[2] >= size:
        return retained
    allocated = (memory := allocate_aligned(size)), memory.ctypes.data, size
    if size <= _MAX_RETAINED_BYTES:
        _local.scratch = allocated
    return allocated
