"""Calls that have no derivative rule and run on the host, on NumPy arrays: `decode` and `sample_vertex`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from glinsat._arrays import NUMPY, Array, get_namespace, is_compiling, is_tracing, to_default, to_numpy
from glinsat._call import check_constraints
from glinsat._problem.constraints import Constraints
from glinsat._problem.fields import flatten_points
from glinsat._problem.standard_form import StandardForm
from glinsat._problem.validation import ShapeError, as_scores, check_fits

# By framework and then by NumPy function: an operator that a transform or a compiler can trace in its place.
OPERATORS: dict[str, dict[str, Callable[..., Any]]] = {}


def prepare_host_call(
    name: str, given: Any, constraints: Constraints, fields: dict[str, Any]
) -> tuple[Array, StandardForm]:
    """The flat points and the form, with plain slacks. They are NumPy's unless they are being traced."""
    check_constraints(constraints)
    points = as_scores(to_default(given) if is_compiling() else given, name)
    xp = get_namespace(points)
    is_traced = xp.name in OPERATORS and (is_tracing() or not xp.has_values(points))
    points = flatten_points(xp.stop_gradient(points) if is_traced else to_numpy(points), constraints.shape)
    if not fields:
        check_fits({}, constraints.n, points, name)
    try:
        with NUMPY.ignore_float_errors():
            return points, constraints._build_form(points, "euclidean", fields)
    except ShapeError as error:
        raise constraints._restate_error(error, fields | {"scores": given}) from None


def call_on_host(name: str, function: Callable[..., Any], arrays: Sequence[Array], *settings: Any) -> Any:
    """The first array has the batch's shape, to which the others broadcast."""
    xp = get_namespace(arrays[0])
    if xp.name not in OPERATORS:
        return function(*arrays, *settings)
    return OPERATORS[xp.name][name](*[xp.stop_gradient(array) for array in arrays], *settings)


def as_rows(array: np.ndarray, batch: Sequence[int], is_full: bool = False) -> np.ndarray:
    """As compiled loops take it: with a row for each sample, or with one for all unless `is_full`."""
    if array.shape[:-1] != batch and (is_full or math.prod(array.shape[:-1]) != 1):
        array = np.broadcast_to(array, (*batch, array.shape[-1]))
    array = array.reshape(math.prod(array.shape[:-1]), array.shape[-1])
    return array if array.flags.carray else array.copy()
