"""Ties a method to the declarations in `state`, so that writing any other name fails on every engine."""

import inspect
from collections.abc import Callable
from typing import Any

from glinsat._solver.protocol import Method

KINDS = "Scalars", "Rows", "Columns"
_declared_types: dict[Method, dict[str, dict[str, type]]] = {}


def declare_state(*groups: type) -> Callable[[Method], Method]:
    def register(method: Method) -> Method:
        _declared_types[method] = {kind: {} for kind in KINDS}
        for group in groups:
            for kind in set(KINDS) & set(vars(group)):
                _declared_types[method][kind] |= inspect.get_annotations(getattr(group, kind))
        return method

    return register


class Variables(dict[str, Any]):
    """An engine's storage for one of the `KINDS` of a method's state, by name."""

    def __init__(self, method: Method, kind: str) -> None:
        self.method, self.kind, self.types = method, kind, _declared_types[method][kind]

    def __setitem__(self, name: str, storage: Any) -> None:
        if name not in self.types:
            raise AttributeError(f"{self.method.__name__} writes {name!r}, which is not among its declared {self.kind}")
        super().__setitem__(name, storage)


def create_variables(method: Method) -> list[Variables]:
    return [Variables(method, kind) for kind in KINDS]
