"""Measures and limits a process's memory, on Linux. Elsewhere a measure is None."""

import contextlib
import ctypes
import gc
import os
import re
import sys
from pathlib import Path

_PROCESS = Path("/proc/self")


def process_peak():
    """The most bytes that this process has held."""
    return _status("VmHWM")


def with_peak_growth(call):
    """The result of `call()`, and the most bytes that it added to the process at once. This resets `process_peak`."""
    gc.collect(1)
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed pages unseen
    try:
        (_PROCESS / "clear_refs").write_text("5")
    except OSError:
        return call(), None
    before = _status("RssAnon") + _status("RssShmem")
    result = call()
    return result, max(0, process_peak() - _status("RssFile") - before)  # pages of library code do not count


def limit_to_half_of_memory():
    """An unrolled solver that does not converge would otherwise take all of it."""
    if sys.platform == "linux":
        import resource

        half = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        with contextlib.suppress(ValueError):  # the hard limit is lower already
            resource.setrlimit(resource.RLIMIT_DATA, (half, half))


def _status(key):
    with contextlib.suppress(OSError):
        return 1024 * int(re.search(rf"{key}:\s*(\d+)", (_PROCESS / "status").read_text())[1])
