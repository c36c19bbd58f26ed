"""Finds the analysis of a pattern again from the tensors that an operator gets.

Operators take only tensors, so that graphs can be compiled and saved. A compiled graph may fill one buffer with
several patterns in turn, so only a tensor that is marked as constant is known by its identity, and any other by its
bytes.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from glinsat._arrays import to_numpy
from glinsat._context import get_context
from glinsat._memory import BoundedCache, require
from glinsat._options import Options
from glinsat._symbolic.blocks import BlockGroup, ColumnKinds, Pattern, find_block_groups

_FLEETING = "fleeting"
_PLAIN_TYPES = "ndarray", "Tensor"  # a subclass may stand for an array that is being traced
_MAX_CACHE_SIZE = 64  # for one structure or tensor; an option such as `tol` may differ on every call
_caches: dict[int, dict[Any, Any]] = {}


class Structure:
    """A pattern, and all that is prepared for it. Nothing in `prepared` refers back to it, so it is freed at once."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        self.prepared = BoundedCache(_MAX_CACHE_SIZE)

    @functools.cached_property
    def block_groups(self) -> list[BlockGroup]:
        count, shape = self.pattern.entries.shape[1] + self.pattern.coupled.shape[1], self.pattern.shape
        suggestion = 'Use fewer constraints, or linear_solver="cg", which needs no analysis.'
        require(
            120 * count + 100 * sum(shape),
            None,
            f"Analysing {shape[0]} rows with {count} entries",
            suggestion,
        )
        return find_block_groups(self.pattern)


def mark_constant(*tensors: Any, is_fleeting: bool = False) -> None:
    """Promises that nothing will ever change these tensors. A fleeting one serves one call, so no cache may keep it."""
    for tensor in tensors:
        if type(tensor).__name__ in _PLAIN_TYPES and id(tensor) not in _caches:
            _caches[id(tensor)] = {_FLEETING: True} if is_fleeting else BoundedCache(_MAX_CACHE_SIZE)
            weakref.finalize(tensor, _caches.pop, id(tensor))


def get_cache(tensor: Any) -> dict[Any, Any] | None:
    """A place for what is derived from a constant tensor, which lives as long as it does. None for any other."""
    return _caches.get(id(tensor))


def are_constant(*tensors: Any) -> bool:
    return all(get_cache(tensor) is not None for tensor in tensors)


def memoise(name: Any, tensors: Sequence[Any], compute: Callable[[], Any]) -> Any:
    """`compute()`, which runs only once for that name if all the tensors are constant.

    The first tensor keeps the others alive. So list a set's arrays in one order, `upper` first, or they form a cycle.
    """
    for tensor in tensors:
        if (own := get_cache(tensor)) is None or _FLEETING in own:
            return compute()
    cache, key = _caches[id(tensors[0])], (name, *map(id, tensors))
    if (entry := cache.get(key)) is None:
        entry = cache[key] = compute(), tensors[1:]  # which keeps their ids from being reused
    return entry[0]


def get_unregularized_range(given: Sequence[int], scored: int, width: int, regularizer: str) -> Sequence[int]:
    """The range of columns with no regulariser. If none is given it is the slacks, unless they have an entropy."""
    return given or (scored, scored if regularizer == "binary" else width)


def find_structure(
    pattern: Any, metric_pattern: Any, rhs: Any, columns: Any, scored: int, linear: Sequence[int], options: Options
) -> Structure:
    """`rhs` and `columns` give only their lengths."""
    shape = rhs.shape[-1], columns.shape[-1]
    key = (
        shape,
        scored,
        *get_unregularized_range(linear, scored, shape[1], options.regularizer),
        _read_bytes(metric_pattern),
    )
    if (cache := get_cache(pattern)) is None:
        return _analyse_pattern(_read_bytes(pattern), *key)
    if (structure := cache.get(key)) is None:
        structure = cache[key] = _analyse_pattern(_read_bytes(pattern), *key)
    return structure


def _read_bytes(index: Any) -> bytes:
    """A constant tensor is read from its device only once."""
    if index is None:
        return b""
    cache = {} if get_context(index).device_type == "cpu" else _caches.get(id(index), {})
    if "bytes" not in cache:
        cache["bytes"] = to_numpy(index).tobytes()
    return cache["bytes"]


@functools.lru_cache(maxsize=16)
def _analyse_pattern(
    entries: bytes, shape: tuple[int, int], scored: int, first: int, end: int, coupled: bytes
) -> Structure:
    elements, pairs = (np.frombuffer(index, np.int64).reshape(2, -1) for index in (entries, coupled))
    return Structure(Pattern(elements, pairs, shape, ColumnKinds(first, end, scored)))
