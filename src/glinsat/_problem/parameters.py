"""The CVXPY Parameters of an imported set, and the values that a call gives them."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from glinsat._arrays import Array, get_namespace
from glinsat._problem.fields import as_array, broadcast_last_axis
from glinsat._problem.sources import Leaf, Parameters, Swaps
from glinsat._problem.validation import broadcasts_to


@dataclass(eq=False)
class NamedParameter(Leaf, tag="parameter"):
    """A leaf of a `Derived` field. Its values are float64 and flat, `(..., size)`, in row-major order.

    `least` and `most` (pickles hold these names) are the range that its declared sign allows. `original` is the CVXPY
    object. A set that was loaded from a file has none, and `saved_value` replaces its `.value`. A term such as `p * q`,
    which only CVXPY can compute, is a leaf too, with the names of its Parameters `inside`.
    """

    name: str
    id: int
    shape: tuple[int, ...]
    least: float = -math.inf
    most: float = math.inf
    inside: tuple[str, ...] = ()
    saved_value: Array | None = None
    original: Any = None

    def get_data(self, swaps: Swaps, parameters: Parameters | None) -> Any:
        """The value that a call gives, or None."""
        values = [value for key, value in (parameters or {}).items() if value is not None and self.matches_key(key)]
        return values[0] if values else None

    def read(self, swaps: Swaps, parameters: Parameters | None) -> Array:
        """The value that a call gives, or else the present `.value`.

        Without `parameters` it only supplies a shape. What is derived from it must not be checked, as bounds may cross.
        """
        if parameters is None:
            return broadcast_last_axis(as_array(self.name, min(1.0, self.most)), math.prod(self.shape))
        value = self.get_data(swaps, parameters)
        value = self._get_own_value() if value is None else value
        if value is None and self.inside:
            raise ValueError(f"the term {self.name} has no value; set the .value of {', '.join(self.inside)}")
        if value is None:
            raise ValueError(
                f"the Parameter {self.name!r} has no value; pass parameters={{{self.name!r}: ...}}, or set its .value"
            )
        array = as_array(f"parameters[{self.name!r}]", value)
        batch_axes = array.ndim - len(self.shape)
        if batch_axes < 0 or tuple(array.shape[batch_axes:]) != self.shape:
            raise ValueError(
                f"parameters[{self.name!r}] has shape {tuple(array.shape)}, but must have the Parameter's shape "
                f"{self.shape}, after any batch axes"
            )
        flat = array.reshape((*array.shape[:batch_axes], math.prod(self.shape)))
        if (self.least, self.most) == (-math.inf, math.inf):
            return flat
        # The rows were derived for the declared sign. Among many samples, another sign fails only its own.
        is_outside = (flat < self.least) | (flat > self.most)
        xp = get_namespace(flat)
        if not batch_axes and xp.can_read(flat) and is_outside.any():
            raise ValueError(f"parameters[{self.name!r}] lacks the sign that its Parameter declares; correct either")
        return xp.where(is_outside, math.nan, flat)

    def matches_key(self, key: Any) -> bool:
        if isinstance(key, str):
            return key == self.name
        if self.original is not None and key is self.original:
            return True
        return hasattr(key, "id") and key.name() == self.name and (key.id == self.id or self.original is None)

    def get_state(self) -> dict[str, Any]:
        """Plain data, from which it is rebuilt without CVXPY."""
        value = self._get_own_value()
        return vars(self) | dict(original=None, saved_value=None if value is None else as_array(self.name, value))

    @classmethod
    def from_state(cls, state: Any) -> "NamedParameter":
        return cls(**state)

    def _get_own_value(self) -> Any:
        return self.saved_value if self.original is None else self.original.value


def check_parameters(known: Iterable[NamedParameter], given: Any) -> None:
    """Checks that each key of a call's `parameters=` means one of the set's Parameters, and no two the same one."""
    if not isinstance(given, Mapping):
        raise TypeError(f"parameters must map each Parameter, or its name, to a value; got {type(given).__name__}")
    known = list(known)
    seen: set[tuple[int, str]] = set()
    for key in given:
        for term in known:
            if term.inside and str(key) in term.inside:
                raise ValueError(
                    f"parameters cannot give '{key}', as the set's term {term.name} is not affine in it. "
                    "Set its .value; or write that term as one Parameter, and compute its value in torch"
                )
        meant = {(parameter.id, parameter.name) for parameter in known if parameter.matches_key(key)}
        if not meant:
            names = ", ".join(sorted({repr(parameter.name) for parameter in known})) or "none"
            raise ValueError(f"parameters has the key '{key}', which is not a Parameter of this set; it has {names}")
        if len(meant) > 1:
            raise ValueError(f"parameters has the key '{key}', which several Parameters share; give each its own name")
        if meant <= seen:
            raise ValueError(f"parameters gives '{key}' twice, by object and by name; keep one")
        seen |= meant


def parse_parameters(known: Collection[NamedParameter], given: Mapping[Any, Any], batch: tuple[int, ...]) -> Any:
    """The values as arrays, once each one's batch axes are known to fit."""
    arrays = {}
    for key, value in given.items():
        if value is not None:
            own, *_ = [parameter for parameter in known if parameter.matches_key(key)]
            arrays[key] = array = as_array(f"parameters[{own.name!r}]", value)
            axes = array.ndim - len(own.shape)
            if axes > 0 and tuple(array.shape[axes:]) == own.shape and not broadcasts_to(array.shape[:axes], batch):
                raise ValueError(
                    f"parameters[{own.name!r}] has shape {tuple(array.shape)}, for a Parameter of shape {own.shape}. "
                    f"Its leading axes must broadcast to the batch {batch} without enlarging it"
                )
    return arrays
