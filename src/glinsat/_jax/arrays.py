"""The array namespace for JAX arrays and tracers. Importing this module registers it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from glinsat._arrays import Array, Namespace, register_namespace


class JaxNamespace(Namespace):
    name = "jax"
    array_types = jax.Array, jax.core.Tracer

    @property
    def float64(self) -> Any:
        return jax.dtypes.canonicalize_dtype(jnp.float64)

    @property
    def int64(self) -> Any:
        return jax.dtypes.canonicalize_dtype(jnp.int64)

    def as_scores(self, name: str, array: Array) -> Array:
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(f"{name} must be a floating-point array; got {array.dtype}")
        return array

    def as_field(self, name: str, array: Array) -> Array | None:
        if jnp.iscomplexobj(array):
            raise TypeError(f"{name} must be real; got {array.dtype}")
        return array if self.is_live(array) else None

    def build_sparse(self, index: Array, values: Array, shape: tuple[int, ...]) -> Array:
        return jnp.zeros(shape, values.dtype).at[tuple(index)].add(values)

    def has_values(self, array: Array) -> bool:
        return not self.is_live(array)

    def can_cache(self, array: Array) -> bool:
        return False

    def stop_gradient(self, array: Array) -> Array:
        return jax.lax.stop_gradient(array) if self.is_live(array) else array

    def copy(self, array: Array) -> Array:
        """A JAX array is immutable."""
        return array

    def clip(self, array: Array, low: Any, high: Any) -> Array:
        """The derivative at a limit is 1, as in torch. JAX's own is 1/2."""
        return jnp.where(array < low, low, jnp.where(array > high, high, array))

    def can_read(self, *arrays: Array) -> bool:
        """Under `jit`, even an operation on a concrete array gives a tracer."""
        return False

    def is_live(self, array: Array) -> bool:
        return isinstance(array, jax.core.Tracer)

    def sigmoid(self, array: Array) -> Array:
        return jax.nn.sigmoid(array)

    def segment_sum(self, terms: Array, index: Array, length: int) -> Array:
        return jnp.zeros((*terms.shape[:-1], length), terms.dtype).at[..., index].add(terms)

    def segment_max(self, terms: Array, index: Array, length: int) -> Array:
        return jnp.zeros((*terms.shape[:-1], length), terms.dtype).at[..., index].max(terms)

    def segment_min(self, terms: Array, index: Array, length: int) -> Array:
        return jnp.full((*terms.shape[:-1], length), jnp.inf, terms.dtype).at[..., index].min(terms)

    def is_positive_definite(self, matrix: Array) -> Array:
        return jnp.isfinite(jnp.linalg.cholesky(matrix)).all((-2, -1))

    def update_on_host(self, function: Any, arrays: Sequence[Array], is_skipped: Array, index: Array) -> Any:
        """The data crosses as 32-bit words, since a callback's thread may lack x64 and would round it."""
        dtypes = [array.dtype for array in arrays]

        def run(*given: Any) -> Any:
            values = [np.ascontiguousarray(words).view(dtype) for words, dtype in zip(given, dtypes)]
            return tuple(result.view(np.uint32) for result in function(*values, given[-1], index))

        def call_back(*given: Array) -> Any:
            words = [array.view(np.uint32) for array in given]
            types = tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in words)
            results = jax.pure_callback(run, types, *words, is_skipped, vmap_method="broadcast_all")
            return tuple(result.view(dtype) for result, dtype in zip(results, dtypes))

        return jax.lax.cond(is_skipped.all(), lambda *given: given, call_back, *arrays)


JAX = JaxNamespace(jnp)
register_namespace(JAX)
