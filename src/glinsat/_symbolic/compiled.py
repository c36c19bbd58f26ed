"""Numba compilation, with a disk cache that can never stop a call, and the notice that each compile gives."""

import contextlib
import functools
import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import event
from numba.core.caching import CompileResultCacheImpl, FunctionCache

_logger = logging.getLogger("glinsat.compile")
_COMPILED_PACKAGES = "_codegen", "_runtime", "_symbolic", "_solver", "_sampling", "_decode"
_COMPILED_SOURCES = "_basis.py", *(f"{name}/**/*.py" for name in _COMPILED_PACKAGES)
_CHOSEN_LOCATOR, *_OTHER_LOCATORS = CompileResultCacheImpl._locator_classes


class _ChosenDirectory(_CHOSEN_LOCATOR):  # type: ignore[valid-type, misc]
    """`NUMBA_CACHE_DIR`. Numba passes over one that is read-only, as a container's filled cache often is."""

    def ensure_cache_path(self) -> None:
        os.makedirs(self.get_cache_path(), exist_ok=True)


class _ForgivingCache(FunctionCache):
    """A damaged file counts as missing, and one that cannot be written is skipped."""

    class _impl_class(CompileResultCacheImpl):
        _locator_classes = _ChosenDirectory, *_OTHER_LOCATORS

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # Numba tracks only the function's own file, and not the helpers and constants that it inlines from others.
        self._cache_file._source_stamp = self._cache_file._source_stamp, compute_source_digest()

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling a damaged file can raise anything
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(signature, compiled)


class _Announcer(event.Listener):
    def on_start(self, started: Any) -> None:
        dispatcher = started.data["dispatcher"]
        function = dispatcher.py_func
        if str(function.__module__).startswith("glinsat.") and dispatcher.targetoptions.get("nogil"):
            announce(f"a routine on constraints ({function.__name__.strip('_').replace('_', ' ')})")

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Announcer())


def announce(what: str) -> None:
    """A warning, since that is the least that Python shows where logging is not configured."""
    outlook = (
        "later runs load it from the cache"
        if _is_writable(find_cache_directory())
        else "set NUMBA_CACHE_DIR to a writable directory to keep it"
    )
    _logger.warning("glinsat: compiling %s; %s", what, outlook)


def compiled(function: Callable[..., Any]) -> Any:
    dispatcher = numba.njit(function, nogil=True, no_cfunc_wrapper=True, error_model="numpy")
    with contextlib.suppress(RuntimeError, OSError):  # no directory for the cache is writable
        dispatcher._cache = _ForgivingCache(function)
    return dispatcher


def inlined[Function](function: Function) -> Function:
    """For a helper of a `compiled` function. It counts no references, so it cannot allocate an array."""
    options = dict(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy", _nrt=False)
    return numba.njit(function, **options)


@functools.cache
def compute_source_digest() -> str:
    """Of all the source that compiled code can contain."""
    package = Path(__file__).parents[1]
    files = sorted(file for pattern in _COMPILED_SOURCES for file in package.glob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest() + llvmlite.__version__


def find_cache_directory() -> str | None:
    """Where Numba caches this package's code: `NUMBA_CACHE_DIR`, the package's directory, or the user's."""
    try:
        return _ForgivingCache(find_cache_directory).cache_path
    except (RuntimeError, OSError):
        return None


def _is_writable(directory: str | None) -> bool:
    return directory is not None and os.access(directory, os.W_OK)
