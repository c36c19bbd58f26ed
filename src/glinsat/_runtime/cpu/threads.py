"""Runs a kernel on several threads, where the driver cannot."""

import contextlib
import ctypes
import functools
import os
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from glinsat._runtime.host import KernelFunction

_FORKED_WITHOUT_EXEC = 0x40  # among the flags that Linux keeps for a process
_is_forked = False  # since this module was imported


class _Pool:
    """Daemon threads. Unlike a `ThreadPoolExecutor`, they still take work once the main thread has ended."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._worker_count, self._lock = 0, threading.Lock()

    def start_workers(self, count: int) -> int:
        """Returns how many of them there are: none can start at interpreter shutdown, or past a limit on threads."""
        with self._lock, contextlib.suppress(RuntimeError):
            while self._worker_count < max(count, os.cpu_count() or 1):
                threading.Thread(target=self._serve_jobs, name="glinsat", daemon=True).start()
                self._worker_count += 1
        return min(count, self._worker_count)

    def submit_job(self, function: Callable[[int], None], address: int) -> Future[None]:
        future: Future[None] = Future()
        self._jobs.put((future, function, address))
        return future

    def _serve_jobs(self) -> None:
        while True:
            future, function, address = self._jobs.get()
            try:
                function(address)
            finally:
                future.set_result(None)


_pool = _Pool()


def run_kernel(kernel: int, address: int, thread_count: int) -> None:
    """For work that is short enough to need no interrupting. Any number of threads gives the same result."""
    worker_count = _pool.start_workers(thread_count - 1) if thread_count > 1 else 0
    others = [_pool.submit_job(KernelFunction(kernel), address) for _ in range(worker_count)]
    try:
        KernelFunction(kernel)(address)
    finally:
        wait(others)


def run_interruptibly(kernel: int, address: int, thread_count: int, cancel: Callable[[], None]) -> None:
    """Leaves the calling thread in Python, where Ctrl-C reaches it."""
    running = []
    try:
        for _ in range(_pool.start_workers(thread_count)):
            running.append(_pool.submit_job(KernelFunction(kernel), address))
        if not running:
            KernelFunction(kernel)(address)
        while wait(running, timeout=0.2).not_done:
            pass
    except BaseException:
        cancel()  # it also stops every later stage of the call
        wait(running)  # they write to memory that the caller is about to free
        raise


def _may_be_forked() -> bool:
    """Only the kernel knows of a fork before this module's import, and a sandbox may report no flags at all."""
    if _is_forked:
        return True
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    return not flags or bool(flags & _FORKED_WITHOUT_EXEC)


@functools.cache
def find_openmp_entry() -> int:
    """0, or the entry to torch's OpenMP pool, whose idle workers spin and would take cores from any other.

    A forked child has none of its parent's threads, and OpenMP would wait for them for ever.
    """
    if sys.platform != "linux":
        return 0
    try:
        if _may_be_forked():
            return 0
        parallel = ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD).GOMP_parallel
    except (OSError, AttributeError, IndexError, ValueError):
        return 0
    return ctypes.cast(parallel, ctypes.c_void_p).value or 0


def _reset_after_fork() -> None:
    global _is_forked, _pool
    _is_forked, _pool = True, _Pool()
    find_openmp_entry.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
