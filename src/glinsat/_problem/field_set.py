"""The data behind a set: what it keeps, and what one call sees of it."""

from collections.abc import Collection
from typing import Any

from glinsat._arrays import (
    Array,
    get_default_namespace,
    get_namespace,
    is_tracing,
)
from glinsat._entries import Entries, join
from glinsat._format import with_format, without_format
from glinsat._memory import BoundedCache
from glinsat._problem import validation
from glinsat._problem.fields import (
    BOUNDS,
    FIELDS,
    SIDES,
    Fields,
    as_array,
    as_field,
    broadcast_last_axis,
    copy_field,
    drop_empty_blocks,
    flatten_field,
    flatten_shape,
    is_live,
    move_to_one_device,
)
from glinsat._problem.origins import Origin
from glinsat._problem.parameters import NamedParameter, check_parameters, parse_parameters
from glinsat._problem.rounding import compute_rounding, uncross_bounds
from glinsat._problem.sources import (
    Derived,
    Leaf,
    Rows,
    Swaps,
    apply_swaps,
    can_change,
    capture_source,
    check_not_meta,
    evaluate,
    get_roundoff,
    has_values,
    iter_leaves,
    map_leaves,
    recipe,
    replace_abstract_leaves,
)
from glinsat._problem.standard_form import find_group_rows
from glinsat._problem.stored import decode_source, encode_source
from glinsat._status import ROW_KINDS

_WHY_SEALED = {
    "imported": "a set from CVXPY, whose rows are not stored as they were written. "
    "Write the data as a cvxpy.Parameter and pass parameters={parameter: value}, or add rows with &",
    "l1_ball": "an l1_ball, whose >= rows define its auxiliary variables. Write yours as <= rows",
}
_MAX_CACHED_FORMS = 16  # each keeps an analysis alive, and the sizes may differ on every call
MAX_CACHED_CALLS = 64  # batch sizes and annealed thetas come and go
_SOURCE_TABLES = "_fields", "_live", "_tied", "_rounding"
_DERIVED = "_count", "_batched", "_named", "_leaves", "_abstract", "_infinite", "_rows", "_origin"
_CACHES = "_constant_forms", "_form_parts", "_calls"


class FieldSet:
    """A snapshot of every field, and the sources of the live ones."""

    def __init__(self, given: dict[str, Any], auxiliary: int, shape: tuple[int, ...] | None) -> None:
        self._set_defaults()
        self._auxiliary, self._shape = auxiliary, shape
        xp = get_default_namespace()
        with xp.constant_scope(), xp.ignore_float_errors():  # torch 2.11 cannot trace a comprehension inside two
            self._capture_fields(given)

    def _capture_fields(self, given: dict[str, Any]) -> None:
        fields, live = {}, {}
        self._rounding = {name: compute_rounding(given[name]) for name in SIDES if given[name] is not None}
        self._rounding |= {name: get_roundoff(given[name]) for name in BOUNDS}
        for name, source in given.items():
            if source is not None:
                if name in BOUNDS and self._shape and not isinstance(source, float | int | Derived):
                    source = Derived(flatten_source, (name, self._shape, source))
                source = capture_source(name, source)
                is_changing = can_change(source)
                field = as_field(name, evaluate(replace_abstract_leaves(source)) if is_changing else source)
                if is_changing or is_live(field):
                    live[name] = source
                fields[name] = copy_field(field)
        self._fields: Fields = drop_empty_blocks(fields)
        self._live: dict[str, Any] = {name: source for name, source in live.items() if name in self._fields}
        self._analyse_fields()
        if not is_tracing():
            self._given_shapes = {name: _describe_argument(name, given[name]) for name in self._batched}
        try:
            validation.check_batches_agree(self._fields)
        except validation.ShapeError as error:
            raise self._restate_error(error, {}) from None
        if not is_tracing():
            self._check_values()

    def _set_defaults(self) -> None:
        """For all that a pickle holds. These names are part of its format."""
        self._fields = {}  # for live ones, a detached snapshot that supplies shapes
        self._live = {}
        self._tied: dict[str, Any] = {}  # bounds that a builder derives from a right-hand side, as sources over `Rows`
        self._auxiliary, self._shape, self._rounding = 0, None, {}
        self._lifted = False  # whether a builder or a reader added the auxiliary variables
        self._sealed: dict[str, str] = {}  # the kinds of row that a call may not replace, each with its origin
        self._imported = False  # from CVXPY
        self._origin: Origin | None = None  # likewise; a pickle leaves it out
        self._given_shapes = {}  # for errors: the name and the shape that a per-sample field came in

    def _check_values(self) -> None:
        lower, upper = move_to_one_device([self._fields[name] for name in BOUNDS])
        if (lower > upper).any():
            self._fields["upper"] = uncross_bounds(lower, upper, max(self._rounding[name] for name in BOUNDS))
            self._analyse_fields()
        validation.check_shared_values({name: self._fields[name] for name in self._fields if self._has_values(name)})

    def _has_values(self, name: str) -> bool:
        """Whether the snapshot has the field's values, and not placeholders."""
        return name not in self._named and name not in self._abstract

    def _analyse_fields(self) -> None:
        """Checks that the fields fit each other, and derives all that a pickle leaves out."""
        self._count = validation.count_variables(self._fields, self._auxiliary, self._shape)
        self._batched = {name: field for name, field in self._fields.items() if validation.get_batch_shape(field)}
        self._named: dict[str, list[NamedParameter]] = {}
        self._leaves: dict[str, list[Leaf]] = {}  # for the fields that change only through a `Leaf`
        for name, source in self._live.items():
            changing = [leaf for leaf in iter_leaves(source) if can_change(leaf)]
            if named := [leaf for leaf in changing if isinstance(leaf, NamedParameter)]:
                self._named[name] = named
            if changing and all(isinstance(leaf, Leaf) for leaf in changing):
                self._leaves[name] = changing
        self._abstract = [name for name, source in self._live.items() if not (is_tracing() or has_values(source))]
        sizes = _MAX_CACHED_FORMS, _MAX_CACHED_FORMS, MAX_CACHED_CALLS
        # `FormCache` fills the first two, and `run_call` the third.
        self._constant_forms, self._form_parts, self._calls = [{} if is_tracing() else BoundedCache(n) for n in sizes]
        self._infinite: tuple[str, ...] = ()
        self._rows = {}
        if not is_tracing():
            self._infinite = validation.find_infinite_bounds(self._fields, self._count, self._auxiliary)
            constants = {name: field for name, field in self._fields.items() if name not in self._live}
            with get_default_namespace().constant_scope():
                self._rows = find_group_rows(constants, self._count, self._auxiliary)

    def _apply_swaps(self, swaps: Swaps) -> Any:
        """The same set, over other Parameters."""
        result = object.__new__(type(self))
        result.__dict__.update(self.__dict__)
        result._live, result._tied = (
            {name: map_leaves(source, lambda leaf: apply_swaps(leaf, swaps)) for name, source in table.items()}
            for table in (self._live, self._tied)
        )
        return result

    def _find_changes(self, overrides: dict[str, Any], swaps: Swaps, points: Array) -> Fields:
        """The fields that a call cannot take from the snapshot. `overrides` may hold `parameters`.

        Those are checked against the batch of the flat `points`, while they can still be named.
        """
        given, parameters = self._parse_overrides(overrides, points)
        for name in self._abstract:
            if name not in given and get_namespace(points).has_values(points):
                check_not_meta(name, self._live[name], swaps)
        changes = {name: as_field(name, value, False) for name, value in given.items() if name not in BOUNDS}
        sources = {name: source for name, source in self._live.items() if not self._is_unchanged(name)}
        for name, source in (sources | self._resolve_ties(changes, given) if self._tied else sources).items():
            if name not in given or (name in BOUNDS and self._auxiliary):  # a call may bound only the scored variables
                changes[name] = as_field(name, evaluate(source, swaps, parameters), prune=False)
        for name in BOUNDS:
            if name in given:
                changes[name] = self._complete_bound(name, given[name], changes)
        return changes

    def _restate_error(self, error: validation.ShapeError, arguments: dict[str, Any]) -> ValueError:
        """The error with the shapes that the user gave, to the set or among a call's `arguments`."""
        given = {
            name: _describe_argument(name, arguments[name]) for name in error.shapes if arguments.get(name) is not None
        }
        return ValueError(
            error.format_message({name: own for name, own in (self._given_shapes | given).items() if own})
        )

    def _is_unchanged(self, name: str) -> bool:
        return name in self._leaves and all(leaf.is_unchanged() for leaf in self._leaves[name])

    def _parse_overrides(self, overrides: dict[str, Any], points: Array) -> tuple[dict[str, Any], Any]:
        for name in overrides:
            if name not in FIELDS and name != "parameters":
                raise TypeError(f"unknown argument {name!r}; the set's are {', '.join(FIELDS)} and parameters")
        given = {name: value for name, value in overrides.items() if value is not None}
        parameters = given.pop("parameters", {})
        if "parameters" in overrides:
            named = [leaf for found in self._named.values() for leaf in found]
            check_parameters(named, parameters)
            parameters = parse_parameters(named, parameters, tuple(points.shape[:-1]))
        for name in given if self._sealed or self._imported else ():
            kind, matrix = name[-2:], f"A_{name[-2:]}"
            is_elsewhere = self._imported and kind in ROW_KINDS and matrix not in given and matrix not in self._fields
            if is_elsewhere or kind in self._sealed:
                raise ValueError(f"{name} cannot be replaced on {_WHY_SEALED[self._sealed.get(kind, 'imported')]}")
        return given, parameters

    def _resolve_ties(self, given: Fields, replaced: Collection[str]) -> dict[str, Any]:
        """The sources of the bounds that must follow the right-hand sides that a call gives."""

        def resolve_rows(leaf: Any) -> Any:
            if not isinstance(leaf, Rows):
                return leaf
            matrix = f"A{leaf.side[1:]}"
            if leaf.side not in given:
                side = self._live.get(leaf.side, self._fields[leaf.side])
            elif matrix in given:
                raise ValueError(f"This set derives bounds from {leaf.side}; with a new {matrix}, pass the bounds too")
            else:
                side = given[leaf.side]
                validation.count_variables({matrix: self._fields[matrix], leaf.side: side}, 0, None)
            return Derived(_slice_rows, (side, self._fields[matrix].row_count, leaf.start, leaf.stop))

        return {
            name: map_leaves(source, resolve_rows)
            for name, source in self._tied.items()
            if name not in replaced
            and any(isinstance(leaf, Rows) and leaf.side in given for leaf in iter_leaves(source))
        }

    def _complete_bound(self, name: str, value: Any, changes: Fields) -> Array:
        """A call may bound the scored variables alone. A scalar does so if the user never saw the auxiliary ones."""
        bound, count = flatten_source(name, self._shape, value), self._count or 0
        length = bound.shape[-1] if bound.ndim else 1
        if not self._auxiliary or not (self._lifted if length == 1 else length == count):
            return bound
        own = broadcast_last_axis((self._fields | changes)[name], count + self._auxiliary)
        return join(move_to_one_device([broadcast_last_axis(bound, count), own[..., count:]]))

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in (*_DERIVED, *_CACHES)}
        for table in _SOURCE_TABLES:
            state[table] = {name: encode_source(source) for name, source in vars(self)[table].items()}
        return with_format(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set_defaults()
        vars(self).update(without_format(state))
        for table in _SOURCE_TABLES:
            vars(self)[table] = {name: decode_source(stored) for name, stored in vars(self)[table].items()}
        self._analyse_fields()


def _describe_argument(name: str, source: Any) -> tuple[str, tuple[int, ...]] | None:
    """None for a field that is derived from several arguments."""
    if isinstance(source, Derived):
        return _describe_argument(*source.arguments) if source.function is as_column else None
    if isinstance(source, Entries):
        return None
    return name, tuple(source.shape if hasattr(source, "shape") else as_array(name, source).shape)


@recipe("column")
def as_column(name: str, value: Any) -> Array:
    """One value for each sample, from `(batch,)` or `(batch, 1)`."""
    array = as_array(name, value)
    return array if array.shape[-1:] == (1,) else array[..., None]


@recipe("flat_field")
def flatten_source(name: str, shape: tuple[int, ...] | None, value: Any) -> Array:
    return flatten_field(name, as_array(name, value), shape)


@recipe("flat_bound")
def _flatten_format_1_bound(name: str, shape: tuple[int, ...] | None, bound: Any) -> Array:
    """Only pickles of format 1 name it. Their bounds did not broadcast over the shape."""
    return flatten_shape(as_array(name, bound), shape)


def _slice_rows(side: Any, row_count: int, start: int, stop: int) -> Array:
    return broadcast_last_axis(as_array("b", side), row_count)[..., start:stop]
