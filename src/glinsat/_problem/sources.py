"""Where a field comes from. A source is data, or a `Derived` tree whose leaves each call reads anew."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from glinsat._arrays import NUMPY, Array, get_namespace, is_compiling, is_tracing, to_default
from glinsat._entries import Entries
from glinsat._problem.fields import as_array, copy_field, has_nested_items, is_live

Swaps = Sequence[tuple[Array, Array]]  # each torch Parameter that a set was built on, and its replacement
Parameters = Mapping[Any, Any]  # values for the Parameters of a set from CVXPY

_EXACT_TYPES = float, int, str
RECIPES: dict[str, Callable[..., Any]] = {}
LEAF_TYPES: dict[str, Any] = {}


def recipe[Function: Callable[..., Any]](name: str) -> Callable[[Function], Function]:
    """Marks a function of a `Derived`. Pickles store `name`, so neither it nor the arguments may ever change."""

    def register(function: Function) -> Function:
        RECIPES[name] = function
        return function

    return register


class Derived(NamedTuple):
    """A field computed from other data. If any of that can change, each call computes it afresh."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class Leaf:
    """A source that each call looks up. A pickle holds a subclass as `{tag: state}`."""

    tag: str

    def __init_subclass__(cls, tag: str) -> None:
        cls.tag, LEAF_TYPES[tag] = tag, cls

    def read(self, swaps: Swaps, parameters: Parameters | None) -> Any:
        raise NotImplementedError

    def get_data(self, swaps: Swaps, parameters: Parameters | None) -> Any:
        """The user's data behind it, for its dtype and for whether it has values."""
        raise NotImplementedError

    def get_roundoff(self, swaps: Swaps, parameters: Parameters | None) -> float:
        return get_roundoff(self.get_data(swaps, parameters))

    def apply_swaps(self, swaps: Swaps) -> Any:
        return self

    def is_unchanged(self) -> bool:
        """Whether it still has the value that the set was built on."""
        return False

    def get_state(self) -> Any:
        """Plain data, for `from_state`."""
        return list(vars(self).values())

    @classmethod
    def from_state(cls, state: Any) -> Any:
        return cls(*state)


class Rows(Leaf, tag="rows"):
    """Some rows of the right-hand side that a call gives. The call replaces this leaf before it reads any."""

    def __init__(self, side: str, start: int, stop: int) -> None:
        self.side, self.start, self.stop = side, start, stop


@recipe("list")
def from_list(name: str, *items: Any) -> Array:
    return as_array(name, items)


def capture_source(name: str, source: Any) -> Any:
    """The source as a set keeps it. If no leaf can change, that is its value; otherwise constant parts are copied."""
    if isinstance(source, Derived):
        function, arguments = source.function, [capture_source(name, argument) for argument in source.arguments]
        if not any(map(can_change, arguments)):
            return function(*arguments)
    elif type(source) in (list, tuple) and has_nested_items(source):
        function, arguments = from_list, [name, *[capture_source(name, item) for item in source]]
        if not any(map(can_change, arguments)):
            return source
    else:
        return source if is_tracing() else get_namespace(source).find_source(source)
    return Derived(function, tuple([item if can_change(item) else copy_data(item) for item in arguments]))


def can_change(source: Any) -> bool:
    return isinstance(source, Derived | Leaf) or is_live(source) or not _has_values(source)


def has_values(source: Any) -> bool:
    """False if it reads a JAX tracer, or a tensor on the meta device."""
    return all(_has_values(leaf) for leaf in iter_leaves(source))


def replace_abstract_leaves(source: Any, swaps: Swaps = (), parameters: Parameters | None = None) -> Any:
    """The source with a placeholder for each leaf that has no values. Only shapes may be derived from those."""

    def replace_leaf(leaf: Any) -> Any:
        if _has_values(leaf, swaps, parameters):
            return leaf
        return to_default(np.ones(as_array("data", evaluate(leaf, swaps, parameters)).shape))

    return source if is_tracing() else map_leaves(source, replace_leaf)


def check_not_meta(name: str, source: Any, swaps: Swaps) -> None:
    if any(getattr(_get_leaf_data(leaf, swaps), "is_meta", False) for leaf in iter_leaves(source)):
        raise ValueError(
            f"{name} is on the meta device, and has no values. Make it a Parameter or a buffer, which to_empty() and "
            "load_state_dict() fill; or give it as a list, a NumPy array or a tensor with device='cpu'"
        )


def _has_values(leaf: Any, swaps: Swaps = (), parameters: Parameters | None = None) -> bool:
    if isinstance(leaf, _EXACT_TYPES):
        return True
    data = _get_leaf_data(leaf, swaps, parameters)
    if type(data) in (list, tuple) and has_nested_items(data):
        return all(_has_values(item) for item in data)
    return get_namespace(data).has_values(data)


def _get_leaf_data(leaf: Any, swaps: Swaps = (), parameters: Parameters | None = None) -> Any:
    return leaf.get_data(swaps, parameters) if isinstance(leaf, Leaf) else apply_swaps(leaf, swaps)


def copy_data(data: Any) -> Any:
    if is_tracing():
        return data
    return copy_field(data) if isinstance(data, Entries) or get_namespace(data) is not NUMPY else copy.deepcopy(data)


def iter_leaves(source: Any, in_lists: bool = True) -> Iterator[Any]:
    if not isinstance(source, Derived):
        yield source
    elif in_lists or source.function is not from_list:
        for argument in source.arguments:
            yield from iter_leaves(argument, in_lists)


def map_leaves(source: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(source, Derived):
        return Derived(source.function, tuple([map_leaves(argument, function) for argument in source.arguments]))
    return function(source)


def apply_swaps(leaf: Any, swaps: Swaps) -> Any:
    if isinstance(leaf, Leaf):
        return leaf.apply_swaps(swaps)
    for original, replacement in swaps:
        if leaf is original:
            return replacement
    return leaf


def evaluate(source: Any, swaps: Swaps = (), parameters: Parameters | None = None) -> Any:
    """The source's value now. Without `parameters`, CVXPY's Parameters have values that only supply shapes."""
    if isinstance(source, Derived):
        return source.function(*[evaluate(argument, swaps, parameters) for argument in source.arguments])
    return source.read(swaps, parameters) if isinstance(source, Leaf) else apply_swaps(source, swaps)


def get_roundoff(source: Any, swaps: Swaps = (), parameters: Parameters | None = None) -> float:
    """The unit roundoff of the coarsest floating dtype in it; 0 for float64 and integers."""
    if isinstance(source, _EXACT_TYPES):
        return 0.0
    if isinstance(source, Leaf):
        return source.get_roundoff(swaps, parameters)
    if isinstance(source, (list, tuple)):
        return max([0.0, *[get_roundoff(item, swaps, parameters) for item in source]])
    if isinstance(source, np.ndarray) and is_compiling():  # Dynamo cannot trace a NumPy dtype
        source = to_default(source)
    source = apply_swaps(source, swaps) if swaps else source
    return get_namespace(source).get_roundoff(source)
