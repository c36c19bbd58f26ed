"""Finds a conflict among a set's rows, and names it in the user's terms."""

import math
import textwrap
from typing import Any

import numpy as np
import scipy.sparse as sp

from glinsat._arrays import Array, to_numpy
from glinsat._planner.conflicts import ALWAYS_KEPT, System, build_system, find_conflicting_groups
from glinsat._problem.fields import BOUNDS, MATRICES
from glinsat._problem.origins import BOUND_ROWS, FROM_ATTRIBUTE, FROM_FIELD, Origin
from glinsat._problem.standard_form import StandardForm
from glinsat._solver.faults import fix_bounds
from glinsat._status import InvalidInputError

_MAX_QUOTE_LENGTH = 100


def find_sample_conflict(
    scores: Array,
    form: StandardForm,
    sample: int,
    origin: Origin | None,
    fields: dict[str, Any],
    is_quick: bool = False,
) -> list[Any] | None:
    """For one sample of the flat `scores`, in a call with these `fields`. See `find_conflicting_groups` for None."""
    scores = to_numpy(scores)
    system = _select_system(form, scores.shape[:-1], sample)
    labels: list[Any] = [(name, row) for name, count in zip(MATRICES, form.counts) for row in range(count)]
    groups = np.arange(len(labels))
    if origin is not None:
        system, owners = _unfold_bounds(system, scores, form, sample, origin, fields)
        groups = np.where(owners == FROM_FIELD, len(origin.constraints) + np.arange(len(owners)), owners)
        groups, labels = np.where(owners == FROM_ATTRIBUTE, ALWAYS_KEPT, groups), origin.constraints + labels
    masks = np.pad(scores.reshape(-1, form.count)[sample], (0, len(system.lower) - form.count))
    lower, upper = fix_bounds(masks, system.lower, system.upper)
    has_valid_rows = np.isfinite(system.matrix.data).all() and not np.isnan(system.rhs).any()
    if not (has_valid_rows and ((lower <= upper) & (lower < math.inf) & (upper > -math.inf)).all()):
        raise InvalidInputError(
            "find_conflict needs valid data, but the rows or bounds hold NaN, lower exceeds upper, or an infinite "
            "score meets an infinite bound. Correct the data",
            [sample],
        )
    found = find_conflicting_groups(system._replace(lower=lower, upper=upper), groups, is_quick)
    return None if found is None else [labels[group] for group in found]


def describe_conflict(conflict: list[Any]) -> str:
    """A CVXPY constraint is quoted, and shortened if it holds a large constant."""
    return ", ".join(
        "{} row {}".format(*item) if isinstance(item, tuple) else f"({textwrap.shorten(str(item), _MAX_QUOTE_LENGTH)})"
        for item in conflict
    )


def _select_system(form: StandardForm, batch: tuple[int, ...], sample: int) -> System:
    index = np.unravel_index(sample, batch)
    values, rhs, lower, upper = [
        np.broadcast_to(to_numpy(array), (*batch, array.shape[-1]))[index] for array in form[:4]
    ]
    column_count = form.count + (0 if form.costs is None else form.costs.shape[-1])
    return build_system(
        values, rhs, lower, upper, to_numpy(form.pattern), form.counts, column_count, to_numpy(form.rounding)
    )


def _unfold_bounds(
    system: System, scores: np.ndarray, form: StandardForm, sample: int, origin: Origin, fields: dict[str, Any]
) -> tuple[System, np.ndarray]:
    """The system with a row for each bound that came from a CVXPY constraint, and the owner of every row."""
    box_set, given = origin.build_box(), fields.get("parameters") or {}
    leaves = [leaf for found in box_set._named.values() for leaf in found]
    parameters = {key: value for key, value in given.items() if any(leaf.matches_key(key) for leaf in leaves)}
    box_form = box_set._build_form(scores, "euclidean", {"parameters": parameters})
    box = _select_system(box_form, scores.shape[:-1], sample)
    box.matrix.resize(len(box.rhs), len(system.lower))  # for the excess columns
    bounds, rhs = {}, box.rhs
    for name, sign in zip(BOUNDS, (-1, 1)):
        replaced_count = 0 if fields.get(name) is None else form.count  # a call's bound replaces the constraints'
        bounds[name] = getattr(system, name).copy()
        bounds[name][replaced_count : len(box.lower)] = getattr(box, name)[replaced_count:]
        rhs = np.where(sign * box.matrix[:, :replaced_count].sum(1) > 0, math.inf, rhs)
    owners = [
        origin.owners[name] if fields.get(name) is None else np.full(count, FROM_FIELD)
        for name, count in zip(MATRICES, form.counts)
    ]
    vectors = [np.r_[first, second] for first, second in zip(system[1:4], (rhs, *box[2:4]))]
    unfolded = System(sp.vstack([system.matrix, box.matrix], format="csr"), *vectors, **bounds)
    return unfolded, np.concatenate([*owners, origin.owners[BOUND_ROWS]])
