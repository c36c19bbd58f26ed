"""Bounds caches, and refuses work that would not fit in memory. A `device` is torch's, or None for the host."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from glinsat._context import get_device_context
from glinsat._status import SizeLimitError

_ALWAYS_FITS = 128 << 20
_UNCHECKED_ON_CUDA = 2 << 30  # asking for its free memory is slow, and running out there is an ordinary error
_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# The files of a control group's cap and use, and the prefix of the counts that include the groups below it.
_VERSION_1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_VERSION_2 = "memory.max", "memory.current", ""


class BoundedCache(dict[Any, Any]):
    """A dict that evicts its oldest entries. Reads cost what a dict's do."""

    def __init__(self, max_size: int) -> None:
        super().__init__()
        self.max_size = max_size

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value)
        for oldest in list(self)[: -self.max_size]:
            self.pop(oldest, None)


def require_batch(batch_size: int, row_count: int, column_count: int, device: Any, entry_count: int = 0) -> bool:
    """`require` for a batch's vectors, and for `entry_count` matrix entries in each sample."""
    size = batch_size * (32 * column_count + 16 * row_count + 16 * entry_count)
    if size <= _ALWAYS_FITS:
        return False
    work = f"A batch of {batch_size}, with {row_count + column_count + entry_count} values in each sample,"
    return require(size, device, work, "Use a smaller batch, and give data that samples share no batch axis.")


def require(size: float, device: Any, work: str, suggestion: str) -> bool:
    """Returns whether the size is large enough for the answer to depend on what else is in memory."""
    unchecked = _UNCHECKED_ON_CUDA if _get_device_type(device) == "cuda" else _ALWAYS_FITS
    if size > unchecked and size > (free_bytes := available(device)):
        raise SizeLimitError(
            f"{work} needs about {size / 1e9:.2f} GB, and {free_bytes / 1e9:.2f} GB is free. {suggestion}"
        )
    return size > unchecked


def available(device: Any) -> float:
    """Free bytes, or infinity where the system does not tell."""
    if _get_device_type(device) != "cpu":
        return get_device_context(device).get_free_bytes()
    if sys.platform != "linux":
        return float("inf")
    import resource

    limits = list(_iterate_cgroup_free_bytes())
    if "MemAvailable:" in (system := _words(_PROC / "meminfo")):
        limits.append(int(system[system.index("MemAvailable:") + 1]) * 1024)
    pages = _words(_PROC / "self/statm")
    for kind, used in zip((resource.RLIMIT_AS, resource.RLIMIT_DATA), pages[0:1] + pages[5:6]):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(limit - int(used) * os.sysconf("SC_PAGE_SIZE"))
    return max(min(limits, default=float("inf")), 0)


def _get_device_type(device: Any) -> str:
    return getattr(device, "type", "cpu")


def _iterate_cgroup_free_bytes() -> Iterator[int]:
    """What is left under the cap of this process's control group, and of each group above it."""
    for membership in _text(_PROC / "self/cgroup").splitlines():
        _, controllers, path = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, (cap_file, used_file, prefix) = _CGROUPS / controllers, _VERSION_1 if controllers else _VERSION_2
        names = Path(path).parts[1:]
        while names and not mount.joinpath(*names).is_dir():  # a container mounts only its own part of the tree
            names = names[1:]
        for group in (mount.joinpath(*names[:depth]) for depth in range(len(names) + 1)):
            if (cap := _text(group / cap_file).strip()).isdigit():
                words = _words(group / "memory.stat")
                counts = dict(zip(words[::2], words[1::2]))
                reclaimable = sum(int(counts.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
                yield int(cap) - int(_text(group / used_file) or 0) + reclaimable


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    """Empty where the system lacks the file, or hides it."""
    try:
        return path.read_text()
    except OSError:
        return ""
