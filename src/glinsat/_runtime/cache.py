"""Keeps compiled kernels on disk for later processes."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from glinsat._symbolic.compiled import announce, compute_source_digest, find_cache_directory

_DIGEST_SIZE = hashlib.sha256().digest_size


def load_or_build(name: str, description: str, build: Callable[[], bytes]) -> bytes:
    """`name` must distinguish the result from every other. Users see `description` when it has to be built."""
    directory, key = find_cache_directory(), hashlib.sha256(f"{name} {compute_source_digest()}".encode()).hexdigest()
    path = None if directory is None else Path(directory, f"kernel-{key[:24]}.bin")
    if (content := _read_file(path)) is None:
        announce(description)
        _write_file(path, content := build())
    return content


def _read_file(path: Path | None) -> bytes | None:
    """None for a file that is missing or corrupt."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes() if path else b""
        if stored[:_DIGEST_SIZE] == hashlib.sha256(stored[_DIGEST_SIZE:]).digest():
            return stored[_DIGEST_SIZE:]
    return None


def _write_file(path: Path | None, content: bytes) -> None:
    if path is not None:
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=path.parent) as directory:
            Path(directory, path.name).write_bytes(hashlib.sha256(content).digest() + content)
            os.replace(Path(directory, path.name), path)
