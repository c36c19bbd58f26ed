"""What the core needs from the framework that owns a call's arrays: memory, addresses and threads."""

import ctypes
import functools
import importlib
import mmap
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

MIN_HUGE_PAGE_BYTES = 4 << 20
_MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", None)
_madvise = ctypes.CDLL(None).madvise if _MADV_HUGEPAGE else None


class Context:
    """For NumPy arrays. `_torch.context` has the subclass for the tensors on one device."""

    device: Any = None
    device_type = "cpu"
    float32: Any = np.dtype(np.float32)
    float64: Any = np.dtype(np.float64)

    def allocate(self, shape: Sequence[int], dtype: Any) -> Any:
        return np.empty(shape, dtype)

    def allocate_zeros(self, shape: Sequence[int], dtype: Any) -> Any:
        return np.zeros(shape, dtype)

    def make_contiguous(self, array: Any) -> Any:
        if not isinstance(array, np.ndarray):  # it stands for one of XLA's buffers
            return array
        return array if array.flags.c_contiguous and array.flags.aligned else array.copy()

    def get_address(self, array: Any) -> int:
        return array.ctypes.data

    def get_thread_count(self) -> int:
        return _count_threads()

    def is_capturing(self) -> bool:
        """Whether a CUDA graph is being captured, when the host may not read from the device."""
        return False


NUMPY = Context()


def get_context(array: Any) -> Context:
    """A `Placeholder`, which is a tuple, counts as a NumPy array."""
    return NUMPY if isinstance(array, np.ndarray | tuple) else get_device_context(array.device)


@functools.cache
def get_device_context(device: Any) -> Any:
    """For a torch device, or its name."""
    if isinstance(device, str):
        return get_device_context(importlib.import_module("torch").device(device))
    return importlib.import_module("glinsat._torch.context").TorchContext(device)


def advise_huge_pages(address: int, size: int) -> None:
    """They are far cheaper to touch for the first time. NumPy asks for them itself."""
    if _madvise:
        padding = -address % mmap.PAGESIZE
        _madvise(ctypes.c_void_p(address + padding), ctypes.c_size_t(size - padding), _MADV_HUGEPAGE)


@functools.cache
def _count_threads() -> int:
    """OpenMP's variable sets the count, as it does for torch and BLAS."""
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdigit() and int(requested):
        return int(requested)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
