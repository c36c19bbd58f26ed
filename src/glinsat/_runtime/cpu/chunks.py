"""Shares a Numba loop over samples among the threads that the kernels use."""

import ctypes
from collections.abc import Callable

from glinsat._arrays import get_default_namespace
from glinsat._context import get_context
from glinsat._runtime.cpu.threads import find_openmp_entry, run_kernel
from glinsat._runtime.host import KernelFunction

# In columns times samples. Less than the least is not worth a thread, and between chunks Ctrl-C reaches Python.
_MIN_CHUNK_WORK, _MAX_CHUNK_WORK = 1 << 12, 1 << 20
_OpenMPEntry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


def get_thread_count() -> int:
    """torch's setting if it is loaded, and else OpenMP's."""
    xp = get_default_namespace()
    return get_context(xp.empty(0, device=xp.host)).get_thread_count()


def run_in_chunks(loop: Callable[[int, int], None], sample_count: int, column_count: int, multiple: int = 1) -> None:
    """Calls `loop(start, stop)`, which releases the GIL, on ranges that start at a multiple and cover the samples."""
    work = sample_count * column_count
    if work < 2 * _MIN_CHUNK_WORK:
        return loop(0, sample_count)
    thread_count = min(get_thread_count(), work // _MIN_CHUNK_WORK, -(-sample_count // multiple))
    size = multiple * -(-sample_count // (multiple * max(thread_count, work // _MAX_CHUNK_WORK)))
    starts = iter(range(0, sample_count, size))
    errors: list[BaseException] = []

    def take_chunks(_: object) -> None:
        try:
            while not errors and (start := next(starts, None)) is not None:
                loop(start, min(start + size, sample_count))
        except BaseException as error:  # it cannot pass through the thread pool's C frames
            errors.append(error)

    if thread_count == 1:
        take_chunks(None)
    else:
        address = ctypes.cast(callback := KernelFunction(take_chunks), ctypes.c_void_p).value or 0
        if parallel := find_openmp_entry():
            _OpenMPEntry(parallel)(callback, None, thread_count, 0)
        else:
            run_kernel(address, 0, thread_count)
    if errors:
        raise errors[0]
