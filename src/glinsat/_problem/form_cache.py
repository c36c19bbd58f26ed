"""Builds a call's standard form from the parts that a set has cached, and the fields that the call changes."""

import math
from collections.abc import Callable
from typing import Any

from glinsat._arrays import (
    Array,
    Device,
    get_device,
    get_namespace,
    is_compiling,
    is_tracing,
    to_device,
    to_numpy,
)
from glinsat._memory import require_batch
from glinsat._planner.structures import mark_constant
from glinsat._problem import validation
from glinsat._problem.field_set import FieldSet
from glinsat._problem.fields import (
    BOUNDS,
    MATRICES,
    PRICES,
    SIDES,
    Fields,
    drop_empty_blocks,
    move_field,
)
from glinsat._problem.rounding import Rounding, compute_rounding, stack_rounding, take_coarser, uncross_bounds
from glinsat._problem.sources import (
    Swaps,
    get_roundoff,
    iter_leaves,
)
from glinsat._problem.standard_form import Layout, StandardForm, build_form

_LAYOUT_FIELDS = frozenset((*MATRICES, *PRICES))


class FormCache(FieldSet):
    """A call rebuilds only what depends on its changes."""

    def _build_form(
        self,
        scores: Array,
        regularizer: str,
        overrides: dict[str, Any],
        swaps: Swaps = (),
        edit_changes: Callable[[Fields], Fields] | None = None,
    ) -> StandardForm:
        """The standard form that a call with these keywords sees, in the framework and on the device of the scores."""
        is_binary, device = regularizer == "binary", get_device(scores)
        changes = self._find_changes(overrides, swaps, scores) if overrides or self._live else {}
        changes = edit_changes(changes) if edit_changes else changes
        if self._infinite:
            validation.check_bounds_suit(tuple(name for name in self._infinite if name not in changes), regularizer)
        if not changes:
            validation.check_fits(self._batched, self._count, scores, "scores")
            return self._get_constant_form(self._count or scores.shape[-1], device, is_binary)[1]
        current, count = self._fields | changes, self._count
        if not (count and all(validation.fits_as_before(name, current, count + self._auxiliary) for name in changes)):
            current = drop_empty_blocks(current)
            count = validation.count_variables(current, self._auxiliary, self._shape)
        validation.check_fits(self._batched | changes, count, scores, "scores")
        count = count or scores.shape[-1]
        if not is_compiling():
            _require_form_memory(current, math.prod(scores.shape[:-1]), count + self._auxiliary, device)
        fields, base, layout = self._get_constant_form(self._count or count, device, is_binary)
        if self._count not in (None, count):
            base, layout = None, layout._replace(count=count, intermediates={})
        fields = {name: move_field(changes[name], device) if name in changes else fields[name] for name in current}
        is_rebuilt = base is None or not _LAYOUT_FIELDS.isdisjoint(changes)
        form = self._rebuild_form(fields, layout, changes) if is_rebuilt else build_form(fields, layout, base, changes)
        if "lower" in changes or "upper" in changes:
            levels = [level for name in BOUNDS for level in self._list_roundoffs(name, overrides, swaps)[1:]]
            levels += [self._rounding.get(name, 0.0) for name in BOUNDS]
            form = form._replace(upper=uncross_bounds(form.lower, form.upper, max(levels)))
        if is_rebuilt or "b_le" in changes or "b_ge" in changes or "b_eq" in changes:
            form = StandardForm._make([*form[:-1], self._get_row_rounding(overrides, swaps, form, device)])
        return form

    def _rebuild_form(self, fields: Fields, layout: Layout, changes: Fields) -> StandardForm:
        """New prices, and new values at the same coordinates of a matrix, keep the pattern and its analysis."""
        matrices, key, pattern = {name: changes[name] for name in MATRICES if name in changes}, None, None
        indices = [matrix.index for matrix in matrices.values() if matrix.index is not None]
        if not is_tracing() and all(get_namespace(index).can_read(index) for index in indices):
            shapes = [(name, matrix.index is None, *matrix[2:]) for name, matrix in matrices.items()]
            key = layout.count, layout.device, layout.is_binary, *[name for name in PRICES if name in changes], *shapes
            coordinates = [to_numpy(index).tobytes() for index in indices]
            pattern, cached_coordinates = self._form_parts.get(key, (None, None))
            pattern = pattern if cached_coordinates == coordinates else None
        form = build_form(fields, layout, None, changes, pattern)
        xp = get_namespace(layout.device)
        if key and pattern is None and xp.can_cache(form.pattern):
            with xp.constant_scope():
                form = form._replace(pattern=xp.copy(form.pattern))
            self._form_parts[key] = form.pattern, coordinates
            mark_constant(form.pattern)
        if matrices and form.values.ndim > 1 and get_namespace(form.values).can_read(form.values):
            form = form._replace(values=form.values[...])  # an object that only this call has
            mark_constant(form.values, is_fleeting=True)  # so that the backward pass need not probe it again
        return form

    def _get_constant_form(self, count: int, device: Device, is_binary: bool) -> tuple[Fields, Any, Layout]:
        """The snapshot on a device, its standard form, and that form's layout."""
        # Hashing a size would specialise it, where a compiled function builds the set.
        key = (count, str(device), is_binary) if self._constant_forms or not is_tracing() else None
        if key is not None and (cached := self._constant_forms.get(key)) is not None:
            return cached
        if self._batched and not is_compiling():
            batch_size = max(math.prod(validation.get_batch_shape(field)) for field in self._batched.values())
            _require_form_memory(self._fields, batch_size, count + self._auxiliary, device)
        xp = get_namespace(device)
        with xp.constant_scope():
            fields = {name: move_field(field, device) for name, field in self._fields.items()}
            rows = {group: to_device(index, device) for group, index in self._rows.items()}
            form = build_form(fields, layout := Layout(count, self._auxiliary, is_binary, device, rows, {}))
            rounding = stack_rounding([self._rounding.get(name, 0.0) for name in SIDES], form.counts, device)
            form = StandardForm._make([*[xp.ascontiguousarray(array) for array in form[:4]], *form[4:-1], rounding])
        if xp.can_cache(form.pattern) and not is_tracing():
            self._constant_forms[key] = fields, form, layout
            mark_constant(*form[:5])
        return fields, form, layout

    def _get_row_rounding(
        self, overrides: dict[str, Any], swaps: Swaps, form: StandardForm, device: Device
    ) -> Rounding:
        """The rounding of `form.rhs`. It is cached by the dtypes that decide it."""
        xp = get_namespace(device)
        minimum = get_roundoff(form.rhs) if form.rhs.dtype.itemsize < 8 else 0.0  # JAX may lack float64
        is_cacheable = not (is_tracing() or any(isinstance(value, (list, tuple)) for value in overrides.values()))
        roundoffs = [self._list_roundoffs(name, overrides, swaps) for name in SIDES]
        key = "rounding", device, form.counts, minimum, *roundoffs
        if is_cacheable and (rounding := self._form_parts.get(key)) is not None:
            return rounding
        roundings = []
        for name in SIDES:
            if overrides.get(name) is not None:
                roundings.append(compute_rounding(overrides[name]))
            else:
                live = compute_rounding(self._live.get(name, 0.0), swaps, overrides.get("parameters") or {})
                roundings.append(take_coarser(self._rounding.get(name, 0.0), live))
        with xp.constant_scope():
            rounding = stack_rounding([take_coarser(own, minimum) for own in roundings], form.counts, device)
        if is_cacheable and (isinstance(rounding, float) or xp.can_cache(rounding)):
            self._form_parts[key] = rounding
        return rounding

    def _list_roundoffs(self, name: str, overrides: dict[str, Any], swaps: Swaps) -> tuple[float, ...]:
        """Whether the call replaces the field, and then the unit roundoff of each leaf that the call reads for it."""
        if (given := overrides.get(name)) is not None:
            return True, get_roundoff(given)
        if name not in self._live:
            return (False,)
        parameters = overrides.get("parameters")
        return False, *[get_roundoff(leaf, swaps, parameters) for leaf in iter_leaves(self._live[name])]


def _require_form_memory(fields: Fields, batch_size: int, column_count: int, device: Device) -> None:
    """A per-sample field makes the parts of the standard form that depend on it per sample too."""
    row_count = entry_count = 0
    is_per_sample = False
    for name in MATRICES:
        if (matrix := fields.get(name)) is not None:
            row_count, entry_count = row_count + matrix.row_count, entry_count + matrix.values.shape[-1]
            is_per_sample |= matrix.values.ndim > 1
    require_batch(batch_size, row_count, column_count, device, entry_count * is_per_sample)
