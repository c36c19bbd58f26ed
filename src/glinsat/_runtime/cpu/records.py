"""Data that native code reads through pointers."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Record:
    """64-bit slots. A field that is an array or a record is stored as its address, and lives as long as this one."""

    def __init__(self, fields: Iterable[Any]) -> None:
        self.fields = list(fields)
        self.slots = np.array([own if isinstance(own, int) else _get_slot(own) for own in self.fields], np.int64)
        self.address = self.slots.ctypes.data


class Pointer(NamedTuple):
    """An address inside an array or a record."""

    target: Any
    byte_offset: Any


class RecordArray:
    """Consecutive records. Each column has one field of them all: integers, or a `Pointer` with an array of offsets."""

    def __init__(self, columns: Sequence[Any]) -> None:
        self._columns = columns
        slots = [_get_slot(own.target) + own.byte_offset if isinstance(own, Pointer) else own for own in columns]
        self.slots = np.array(slots, np.int64).T.copy()
        self.address = self.slots.ctypes.data

    @property
    def fields(self) -> list[Any]:
        """Of each record in turn."""
        return [
            Pointer(own.target, int(own.byte_offset[index])) if isinstance(own, Pointer) else int(own[index])
            for index in range(len(self.slots))
            for own in self._columns
        ]


def _get_slot(field: Any) -> int:
    return field.ctypes.data if isinstance(field, np.ndarray) else getattr(field, "address", field)
