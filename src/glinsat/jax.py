"""The layer on JAX arrays. It needs the extra `[jax]`, and no torch."""

from typing import Any

from glinsat import _functional
from glinsat._extras import import_extra
from glinsat._problem.constraints import Constraints
from glinsat._solution import Solution

import_extra("jax", "glinsat.jax", "jax")

from glinsat._jax.frontend import as_jax_array  # noqa: E402

__all__ = ["nearest", "project", "solve"]


def project(
    scores: Any, constraints: Constraints, theta: Any = None, *, warm_start: Solution | None = None, **keywords: Any
) -> Any:
    """`glinsat.project`, for every JAX transform. Compiled code cannot raise, so there a failed sample is NaN.

    Example:
        >>> import glinsat.jax, jax.numpy as jnp
        >>> x = glinsat.jax.project(jnp.array([1.0, 0.5, -1.0]), glinsat.sets.simplex(3), regularizer="shannon")
        >>> [round(value, 3) for value in x.tolist()]
        [0.574, 0.348, 0.078]
    """
    return _functional.project(as_jax_array("scores", scores), constraints, theta, warm_start=warm_start, **keywords)


def solve(
    scores: Any, constraints: Constraints, theta: Any = None, *, warm_start: Solution | None = None, **keywords: Any
) -> Solution:
    """`glinsat.solve`, for every JAX transform. The `Solution` is a pytree.

    Example:
        >>> import glinsat.jax, jax
        >>> solve = jax.jit(lambda k: glinsat.jax.solve(jax.numpy.zeros(4), glinsat.sets.top_k(4, k)))
        >>> bool(solve(2.0).ok), bool(solve(5.0).ok)
        (True, False)
    """
    return _functional.solve(as_jax_array("scores", scores), constraints, theta, warm_start=warm_start, **keywords)


def nearest(y: Any, constraints: Constraints, *, warm_start: Solution | None = None, **keywords: Any) -> Any:
    """`glinsat.nearest`, for every JAX transform. Compiled code cannot raise, so there a failed sample is NaN.

    Example:
        >>> import glinsat.jax, jax.numpy as jnp
        >>> x = glinsat.jax.nearest(jnp.array([0.9, 0.5, -0.3]), glinsat.sets.simplex(3))
        >>> [round(value, 3) for value in x.tolist()]
        [0.7, 0.3, 0.0]
    """
    return _functional.nearest(as_jax_array("y", y), constraints, warm_start=warm_start, **keywords)
