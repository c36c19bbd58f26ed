"""How the engines that trace a method combine terms."""

from typing import Any

from glinsat._solver.primitives import INFINITY, Value, maximum, minimum

COMBINE: dict[str, Any] = {"sum": lambda total, term: total + term, "max": maximum, "min": minimum}
IDENTITY = {"sum": 0.0, "max": 0.0, "min": INFINITY}


def product(entry: Value, value: Value) -> Value:
    return entry * value
