"""What the engines that trace a method share: named vectors, and reductions within one thread."""

from collections.abc import Callable
from typing import Any

from glinsat._codegen.combiners import COMBINE
from glinsat._codegen.tracer import Traced
from glinsat._solver.protocol import Combine


class Elements:
    """One element of every vector in `vectors`, as attributes. `allocate(value)` makes a vector at its first write."""

    def __init__(self, vectors: dict[str, Any], index: Any, allocate: Callable[[Any], Any]) -> None:
        self.__dict__.update(_vectors=vectors, index=index, _allocate=allocate)

    def __getattr__(self, name: str) -> Any:
        if name not in self._vectors:
            raise AttributeError(f"{name} is read before it is written")
        return self._vectors[name][self.index]

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._vectors:
            self._vectors[name] = self._allocate(value)
        self._vectors[name][self.index] = value


class SerialReduction:
    def __init__(self, total: Any, combine: Combine) -> None:
        self._total, self._combine = total, COMBINE[combine]

    @property
    def value(self) -> Traced:
        return self._total[0]

    def add(self, value: Any) -> None:
        self._total[0] = self._combine(self._total[0], value.narrowed() if hasattr(value, "narrowed") else value)
