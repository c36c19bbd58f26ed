"""Sends calls on JAX arrays to the JAX operators. Importing this module registers it."""

from typing import Any

import jax
import numpy as np

from glinsat._arrays import Array
from glinsat._call import FRONTENDS, Frontend, Outputs
from glinsat._jax import operators
from glinsat._jax.arrays import JAX
from glinsat._options import Options
from glinsat._planner.backends import find_need_for_torch
from glinsat._planner.structures import find_structure
from glinsat._solution import Solution

_ROUNDING = 14  # its index among the arguments of `run_solve`


class JaxFrontend(Frontend):
    def solve(self, arguments: tuple[Any, ...], options: Options) -> Outputs:
        scores, _, _, rhs, lower, *_, pattern = arguments[:9]
        structure = find_structure(pattern, arguments[13], rhs, lower, scores.shape[-1], arguments[11], options)
        if reason := find_need_for_torch(structure, options):
            raise ValueError(f"{reason} runs only on torch tensors; glinsat.jax has only the CPU kernels")
        given = list(arguments)
        if rhs.dtype == np.float32:  # without x64, its constant rows were rounded too
            given[_ROUNDING] = max(given[_ROUNDING], float(np.finfo(rhs.dtype).eps) / 2)
        return tuple(operators.solve(*given))

    def get_cache_key(self, scores: Any) -> None:
        """`jit` is the cache."""


def as_jax_array(name: str, array: Any) -> Array:
    if not isinstance(array, jax.Array | np.ndarray):
        raise TypeError(f"{name} must be a JAX or NumPy array; got {type(array).__name__}")
    return jax.numpy.asarray(array)


FRONTENDS[JAX.name] = JaxFrontend()
jax.tree_util.register_dataclass(Solution)
