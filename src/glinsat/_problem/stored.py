"""What a pickle holds: plain data and a format version, so that it names nothing private."""

import functools
from typing import Any

import numpy as np
import scipy.sparse as sp

from glinsat._arrays import get_default_namespace, get_namespace, to_default
from glinsat._entries import Entries
from glinsat._problem.fields import list_scipy_entries
from glinsat._problem.sources import LEAF_TYPES, RECIPES, Derived, Leaf


def encode_source(source: Any) -> Any:
    """Each private class becomes a dict whose one key is its tag."""
    if isinstance(source, Derived):
        function, arguments = source
        if isinstance(function, functools.partial):  # from a pickle of 0.1.0
            arguments, function = (*function.args, *arguments), function.func
        name = next((name for name, known in RECIPES.items() if known is function), function)
        return {"derived": [name, *map(encode_source, arguments)]}
    if isinstance(source, Entries):
        return {"entries": [*map(encode_source, source[:2]), *source[2:]]}
    if isinstance(source, Leaf):
        return {source.tag: source.get_state()}
    if isinstance(source, list | tuple | range):
        return (list if isinstance(source, list) else tuple)(map(encode_source, source))
    xp = get_default_namespace()  # `torch.load` takes no NumPy array by default
    if sp.issparse(source):
        return xp.build_sparse(*list_scipy_entries("data", source), source.shape)
    if get_namespace(source) is xp or not hasattr(source, "__array__"):
        return source
    array = np.asarray(source)
    return to_default(array.astype(array.dtype.char if array.dtype.char in "ef" or array.dtype == np.int64 else float))


def decode_source(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return to_default(stored)
    ((tag, state),) = stored.items()
    if tag == "derived":
        return Derived(RECIPES.get(state[0], state[0]), tuple(map(decode_source, state[1:])))
    return Entries(*map(to_default, state)) if tag == "entries" else LEAF_TYPES[tag].from_state(state)
