"""Checks of the fields' shapes and values, with messages that name the argument and the fix."""

import math
import numbers
from typing import Any

import numpy as np

from glinsat._arrays import Array, get_default_namespace, get_device, get_namespace, is_compiling, to_device, to_numpy
from glinsat._memory import require_batch
from glinsat._problem.fields import (
    BLOCKS,
    BOUNDS,
    MATRICES,
    PRICES,
    Fields,
    as_array,
    broadcast_last_axis,
    get_values,
    is_array,
)


class ShapeError(ValueError):
    """Its template has a placeholder for each argument, so that the shapes can be restated as the user gave them."""

    def __init__(self, template: str, shapes: dict[str, Any]) -> None:
        super().__init__(template, shapes)
        self.template, self.shapes = template, shapes

    def __str__(self) -> str:
        return self.format_message({})

    def format_message(self, given: dict[str, tuple[str, Any]]) -> str:
        """`given` maps some of the arguments to the user's name and shape."""
        arguments = {name: given.get(name, (name, shape)) for name, shape in self.shapes.items()}
        return self.template.format_map(
            {key: f"{name} has shape {tuple(shape)}" for key, (name, shape) in arguments.items()}
        )


def get_field_shape(name: str, field: Any) -> tuple[int, ...]:
    return (*field.values.shape[:-1], field.row_count, field.column_count) if name in MATRICES else tuple(field.shape)


def get_batch_shape(field: Any) -> tuple[int, ...]:
    return tuple(get_values(field).shape[:-1])


def parse_size(name: str, value: Any, minimum: int = 1) -> Any:
    if isinstance(value, bool) or not isinstance(value, get_default_namespace().size_types):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    if value < minimum:  # type: ignore[operator]
        raise ValueError(f"{name} must be at least {minimum}; got {value}")
    return int(value) if isinstance(value, np.integer) else value


def parse_shape(shape: Any) -> tuple[int, ...] | None:
    if shape is None:
        return None
    return tuple(parse_size("shape's length", size) for size in (shape if isinstance(shape, tuple | list) else [shape]))


def count_variables(fields: Fields, auxiliary: int, shape: tuple[int, ...] | None) -> int | None:
    """Checks that the fields fit each other, and counts the scored variables. None means that any number fits."""
    _check_rows(fields)
    columns, witness = None, ""
    if shape is not None:
        columns, witness = math.prod(shape) + auxiliary, f"the set has shape={shape} and auxiliary={auxiliary}"
    for name in (*MATRICES, *BOUNDS):
        own = get_field_shape(name, fields[name]) if name in fields else ()
        if not own or (name not in MATRICES and own[-1] == 1):
            continue
        if columns is not None and own[-1] != columns:
            raise ValueError(
                f"{name} has shape {own}, but {witness}. The last axis of each is the variables"
                f"{', auxiliary ones too' if auxiliary else ''}; a bound with one value for each sample is (batch, 1)"
            )
        columns, witness = own[-1], f"{name} has shape {own}"
    if auxiliary and (columns is None or columns <= auxiliary):
        raise ValueError(
            f"auxiliary={auxiliary} leaves no scored variable, since {witness or 'no field has columns'}. "
            "The matrices and bounds cover the scored variables, and then the auxiliary ones"
        )
    return columns and columns - auxiliary


def fits_as_before(name: str, fields: Fields, columns: int) -> bool:
    """A quick test that a new vector, among fields that fit each other, needs no full check."""
    if name in MATRICES or (name not in BOUNDS and f"A_{name[-2:]}" not in fields):
        return False
    length = columns if name in BOUNDS else fields[f"A_{name[-2:]}"].row_count
    return fields[name].shape[-1:] in ((), (1,), (length,))


def _check_rows(fields: Fields) -> None:
    for matrix, side, price in BLOCKS:
        for given, needed in ((matrix, side), (side, matrix), (price, matrix)):
            if given in fields and needed not in fields:
                raise ValueError(f"{given} was given without {needed}; pass both or neither")
        for name in (side, price):
            if name in fields and fields[name].shape[-1:] not in ((), (1,), (fields[matrix].row_count,)):
                raise ValueError(
                    f"{name} has shape {tuple(fields[name].shape)}, but {matrix} has shape "
                    f"{get_field_shape(matrix, fields[matrix])}. The last axis of {name} is the "
                    f"{fields[matrix].row_count} rows; one value for each sample is (batch, 1)"
                )


def check_batches_agree(fields: Fields) -> None:
    batches = [(name, get_batch_shape(field)) for name, field in fields.items()]
    for position, (name, batch) in enumerate(batches):
        for other, other_batch in batches[:position]:
            if any(a != b and a != 1 and b != 1 for a, b in zip(batch[::-1], other_batch[::-1])):
                raise ShapeError(
                    f"{{{name}}} and {{{other}}}: their batch axes must be equal, or 1",
                    {own: get_field_shape(own, fields[own]) for own in (name, other)},
                )


def check_fits(fields: Fields, count: int | None, points: Array, label: str) -> None:
    """Checks the fields against the scores, or another batch of points."""
    shape = tuple(points.shape)
    if not shape or shape[-1] == 0 or (count is not None and shape[-1] != count):
        raise ValueError(
            f"{label} has shape {shape}, but its last axis must be the {count or 'one or more'} variables. "
            "For a matrix of them, give the set that shape=, or flatten it with .flatten(-2)"
        )
    for name, field in fields.items():
        if (batch := get_batch_shape(field)) and not broadcasts_to(batch, shape[:-1]):
            raise ShapeError(
                f"{{{name}}}, and {{{label}}}. The leading axes of the former must broadcast to the batch "
                f"{shape[:-1]} without enlarging it",
                {name: get_field_shape(name, field), label: shape},
            )


def broadcasts_to(shape: tuple[int, ...], batch: tuple[int, ...]) -> bool:
    return len(shape) <= len(batch) and all(a == 1 or a == b for a, b in zip(shape[::-1], batch[::-1]))


def check_shared_values(fields: Fields) -> None:
    """Data that every sample shares is refused at once. One sample's bad data fails only that sample, later."""
    shared = {name: field for name, field in fields.items() if not get_batch_shape(field)}
    for name, field in shared.items():
        values = get_values(field)
        xp = get_namespace(values)
        if name not in PRICES and math.isfinite(values.sum()):
            continue
        if xp.isnan(values).any():
            raise ValueError(f"{name} holds NaN; replace it with a number")
        if (name in MATRICES or name == "b_eq") and xp.isinf(values).any():
            raise ValueError(f"{name} holds an infinite value; only b_le, b_ge and the bounds may")
        if name in PRICES and (values < 0).any():
            raise ValueError(f"{name} must not be negative: it is the price of violating a row, and inf for a hard row")
        if name in ("lower", "upper") and (values == (math.inf if name == "lower" else -math.inf)).any():
            raise ValueError(f"{name} holds an infinity of the wrong sign, which no value can meet")
    if "lower" in shared and "upper" in shared:
        crossed = np.flatnonzero(to_numpy(shared["lower"]) > to_numpy(shared["upper"]))[:5].tolist()
        if crossed:
            raise ValueError(f"lower exceeds upper at variables {crossed}; make them equal to pin a variable")


def find_infinite_bounds(fields: Fields, count: int | None, auxiliary: int) -> tuple[str, ...]:
    """The shared bounds that are infinite for a scored variable."""
    shared = [name for name in BOUNDS if not (get_batch_shape(fields[name]) or math.isfinite(fields[name].sum()))]
    bounds = {name: broadcast_last_axis(fields[name], (count or 1) + auxiliary)[:count] for name in shared}
    return tuple(name for name, bound in bounds.items() if (abs(bound) == math.inf).any())


def check_bounds_suit(infinite: tuple[str, ...], regularizer: str) -> None:
    for name in infinite:
        if regularizer == "binary" or (regularizer == "shannon" and name == "lower"):
            others = '"euclidean"' if name == "lower" else '"shannon" or "euclidean"'
            raise ValueError(
                f"{name} must be finite under regularizer={regularizer!r}. "
                f"Give every variable a finite bound, or use regularizer={others}"
            )


def as_scores(scores: Any, label: str = "scores") -> Array:
    """In float32 or float64, and in their own framework. Rounding `x` to a narrower dtype would make it infeasible."""
    xp = get_namespace(scores)
    if not is_array(scores):
        raise TypeError(f"{label} must be a torch tensor or a NumPy array; got {type(scores).__name__}")
    if not is_compiling() and scores.ndim:  # before any copy: a broadcast array may be of any size
        require_batch(math.prod(scores.shape[:-1]), 0, scores.shape[-1], xp.get_device(scores))
    scores = xp.as_scores(label, scores)
    return xp.astype(scores, xp.float32 if scores.dtype.itemsize < 8 else xp.float64)


def parse_theta(theta: Any) -> float | Array:
    """A number stays one. An array's value is read only where that is cheap and the value is shared."""
    if isinstance(theta, bool | str) or theta is None:
        raise TypeError(f"theta must be a positive number or a tensor of them; got {theta!r}")
    if isinstance(theta, float | int | numbers.Real):
        if not 0 < theta < math.inf:  # type: ignore[operator]
            raise ValueError(f"theta must be positive and finite; got {theta}")
        return float(theta)
    xp = get_namespace(array := as_array("theta", theta))
    if xp.is_statically_true(math.prod(array.shape) == 1) and xp.can_read(array):
        parse_theta(array.item())
    return array


def as_theta_column(theta: Any, scores: Array) -> Array:
    """A parsed `theta`, with a last axis that broadcasts over the variables."""
    device = get_device(scores)
    if not is_array(theta):
        xp = get_namespace(device)
        if is_compiling():  # a factor stays an input of the graph, where a fill value would recompile it
            return xp.fill_vector(1, 1.0, device) * theta
        return xp.fill_vector(1, theta, device)
    batch = tuple(scores.shape[:-1])
    if theta.shape == (1,):
        return to_device(theta, device)
    if theta.ndim and not (theta.ndim == len(batch) and broadcasts_to(tuple(theta.shape), batch)):
        raise ShapeError(
            f"theta has shape {tuple(theta.shape)}, but must be a scalar or have the batch's shape {batch}; {{scores}}",
            {"scores": scores.shape},
        )
    theta = to_device(theta, device)
    return theta[..., None] if theta.ndim else broadcast_last_axis(theta, 1)  # AOTInductor cannot unsqueeze a constant
