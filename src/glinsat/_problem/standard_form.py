"""Equality rows over the variables and the columns that rows add. It is differentiable in torch and in JAX.

The columns are, in order: scored variables, auxiliary ones, excesses, plain slacks, and slacks with entropy.
"""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from glinsat._arrays import Array, Device, get_device, get_namespace
from glinsat._entries import Entries, join, stack_patterns
from glinsat._problem.fields import MATRICES, PRICES, Fields, broadcast_last_axis, get_values
from glinsat._status import ROW_KINDS

_MIN_COSTLY_COPY_SIZE = 10_000  # elements

# A role and a kind of row, such as ("excess", "le"). Each row of that kind that needs the role adds one column.
Group = tuple[str, str]


class Layout(NamedTuple):
    """`rows` lists the rows of each group. A group that it lacks takes all rows, and fixes the columns not needed."""

    count: int  # type: ignore[assignment]
    auxiliary: int
    is_binary: bool
    device: Device
    rows: dict[Group, Array]
    intermediates: dict[Any, Any]  # of the constant form, which calls reuse


class StandardForm(NamedTuple):
    """The `<=` rows, the `>=` rows negated, then the `=` rows. `counts` has how many there are of each.

    Each added column has one entry, and those come last in `values` and `pattern`, in the columns' order.
    """

    values: Array
    rhs: Array
    lower: Array
    upper: Array
    pattern: Array
    counts: tuple[int, ...]
    count: int  # type: ignore[assignment]  # of scored variables
    auxiliary: int
    costs: Array | None  # the scores of the auxiliary and excess columns, if there are any
    linear: tuple[int, ...]  # the range of the unregularised columns; empty without `costs`
    rounding: Any  # the unit roundoff of `rhs`: a float, or a float64 vector with one for each row

    @property
    def matrix(self) -> Entries:
        return Entries(self.values, self.pattern, self.rhs.shape[-1], self.lower.shape[-1])

    def get_added_columns(self) -> tuple[Array, Array]:
        """The row and the coefficient of each excess and slack."""
        first = self.pattern.shape[1] - (self.lower.shape[-1] - self.count - self.auxiliary)
        return self.pattern[0, first:], self.values[..., first:]

    def compute_row_slack(self, variables: Array) -> Array:
        """`b - a.x` for the scored and auxiliary variables, and 0 for a row that is absent or invalid."""
        xp = get_namespace(variables, self.values, self.rhs)
        point = xp.pad_end(xp.astype(variables, xp.float64), self.lower.shape[-1] - variables.shape[-1])
        activity = self.matrix.with_values(_zero_nonfinite(self.values)).matvec(point)
        return xp.where(xp.isfinite(self.rhs), self.rhs - activity, 0.0)

    def find_soft_rows(self) -> Array:
        """Whether each row has an excess that is not fixed."""
        xp, first = get_namespace(self.upper), self.count + self.auxiliary
        is_free = self.upper[..., first : first if self.costs is None else self.count + self.costs.shape[-1]] > 0
        rows = self.get_added_columns()[0][: is_free.shape[-1]]
        return xp.segment_sum(xp.astype(is_free, xp.int64), rows, self.rhs.shape[-1]) > 0

    def compute_excess(self, variables: Array) -> Array:
        """By how much the scored and auxiliary variables violate each soft row."""
        excess, device = -self.compute_row_slack(variables), get_device(variables)
        is_inequality = get_namespace(device).arange(excess.shape[-1], device=device) < sum(self.counts[:2])
        is_violated = self.find_soft_rows() & ~(is_inequality & (excess <= 0))
        return get_namespace(excess, is_violated).where(is_violated, excess, 0.0)


def find_group_rows(constants: Fields, count: int | None, auxiliary: int) -> dict[Group, Array]:
    """The rows of the groups that constant fields decide. A row takes a column if any sample needs it."""
    masks = {}
    for kind, name, price in zip(ROW_KINDS, MATRICES, PRICES):
        if name in constants and price in constants:
            prices = broadcast_last_axis(constants[price], constants[name].row_count)
            masks["excess", kind] = masks["deficit", kind] = prices != math.inf
        if name in constants and count and auxiliary:
            masks["plain", kind] = find_auxiliary_rows(constants[name], count, count + auxiliary)
            masks["entropic", kind] = ~masks["plain", kind]
    return {group: (xp := get_namespace(mask)).unique(xp.nonzero(mask)[-1]) for group, mask in masks.items()}


def build_form(
    fields: Fields,
    layout: Layout,
    base: StandardForm | None = None,
    changed: Collection[str] = (),
    pattern: Array | None = None,
) -> StandardForm:
    """Keeps each part of `base` that depends on no `changed` field, and `pattern` if that is known.

    The fields are on the layout's device. If a matrix or a price has changed, there must be no `base`.
    """
    builder = _FormBuilder(fields, layout, changed)
    if base is None:
        counts = tuple(fields[name].row_count if name in fields else 0 for name in MATRICES)
        arrays = builder.build_values(), builder.build_rhs(), builder.build_lower(), builder.build_upper()
        pattern = builder.build_pattern() if pattern is None else pattern
        return StandardForm(*arrays, pattern, counts, layout.count, layout.auxiliary, *builder.build_costs(), 0.0)
    moves_slacks = "b_le" in changed or "b_ge" in changed
    moves_widths = layout.is_binary and len(builder.rows) and (moves_slacks or "lower" in changed)
    rhs = builder.build_rhs() if moves_slacks or "b_eq" in changed else base.rhs
    lower = builder.build_lower() if "lower" in changed else base.lower
    upper = builder.build_upper() if "upper" in changed or moves_widths else base.upper
    return StandardForm(base.values, rhs, lower, upper, *base[4:])


class _FormBuilder:
    def __init__(self, fields: Fields, layout: Layout, changed: Collection[str]) -> None:
        self.fields, self.layout, self.changed = fields, layout, set(changed)
        self.static_xp = get_namespace(layout.device)  # for the pattern and other constants
        self.xp = get_namespace(layout.device, *[get_values(fields[name]) for name in changed if name in fields])
        self.variable_count = layout.count + layout.auxiliary
        self.blocks = {kind: fields[name] for kind, name in zip(ROW_KINDS, MATRICES) if name in fields}
        self._intermediates: dict[Any, Any] = {}
        self.rows = self._memoise("rows", self._assign_rows, *MATRICES, *PRICES)

    def _assign_rows(self) -> dict[Group, Array | None]:
        """The groups, in the columns' order. None stands for all rows."""
        layout, rows = self.layout, {}
        groups = [("excess", kind) for kind in self.blocks if f"soft_{kind}" in self.fields]
        groups += [("deficit", "eq")] if "soft_eq" in self.fields else []
        slacks = ["plain"] if not layout.is_binary else ["plain", "entropic"] if layout.auxiliary else ["entropic"]
        groups += [(role, kind) for role in slacks for kind in self.blocks if kind != "eq"]
        for role, kind in groups:
            deciding = (f"A_{kind}",) if role in slacks else (f"A_{kind}", f"soft_{kind}")
            takes_all = not self.changed.isdisjoint(deciding) or (role == "plain" and not layout.is_binary)
            rows[role, kind] = None if takes_all else layout.rows.get((role, kind))
        return rows

    def build_values(self) -> Array:
        def get_coefficients(role: str, kind: str) -> Array:
            if role in ("plain", "entropic"):
                return self._get_slack_coefficients(kind)
            return self._fill_rows(kind, -1.0 if role == "excess" else 1.0)

        added = [self._select_rows(group, get_coefficients(*group)) for group in self.rows]
        return join([*(self._get_block(kind).values for kind in self.blocks), *added] or [self._fill(0, 0.0)])

    def build_pattern(self) -> Array:
        xp, device, indices, start = self.static_xp, self.layout.device, {}, 0
        for kind, block in self.blocks.items():
            indices[kind] = xp.arange(start, start + block.row_count, device=device)
            start += block.row_count
        selected = [self._select_rows(group, indices[group[1]]) for group in self.rows]
        rows = xp.concat([xp.arange(0, device=device), *selected])
        added = xp.stack([rows, self.variable_count + xp.arange(len(rows), device=device)])
        return xp.concat([stack_patterns(list(self.blocks.values())), added], axis=1) if self.blocks else added

    def build_costs(self) -> tuple[Array | None, tuple[int, ...]]:
        if not self.layout.auxiliary and not self._count_columns("excess"):
            return None, ()
        groups = [group for group in self.rows if group[0] in ("excess", "deficit")]
        prices, where = [self._select_rows(group, self._get_prices(group[1])) for group in groups], self.xp.where
        # NaN fails only the sample whose price is negative.
        costs = [where(price == math.inf, 0.0, where(price >= 0, -price, math.nan)) for price in prices]
        end = self.variable_count + self._count_columns("excess", "deficit", "plain")
        return join([self._fill(self.layout.auxiliary, 0.0), *costs]), (self.layout.count, end)

    def build_rhs(self) -> Array:
        return join([self._get_side(kind) for kind in self.blocks] or [self._fill(0, 0.0)])

    def build_lower(self) -> Array:
        lower = broadcast_last_axis(self.fields["lower"], self.variable_count)
        added_count = self._count_columns("excess", "deficit", "plain", "entropic")
        return get_namespace(lower).pad_end(lower, added_count) if added_count else lower

    def build_upper(self) -> Array:
        limits = [self._select_rows(group, self._compute_limits(*group)) for group in self.rows]
        upper = self._memoise("upper", lambda: broadcast_last_axis(self.fields["upper"], self.variable_count), "upper")
        return join([upper, *limits])

    def _compute_limits(self, role: str, kind: str) -> Array:
        xp = self.xp
        if role in ("excess", "deficit"):
            return xp.where(self._get_prices(kind) == math.inf, 0.0, self._fill_rows(kind, math.inf))
        if not self.layout.is_binary:
            return self._fill_rows(kind, math.inf)
        if role == "plain":
            return xp.where(self._get_auxiliary_rows(kind), self._fill_rows(kind, math.inf), 0.0)
        minimum = self._memoise_rows("minimum", kind, lambda: self._minimise_over_box(kind), "lower", "upper")
        width = _zero_nonfinite(self._get_side(kind) - minimum) / self._get_slack_coefficients(kind)
        # A width that rounding had shortened would act as a second row, and hold `a.x` above its minimum.
        limits = xp.finfo(width.dtype)
        width = xp.clip(width * (1 + 2 * limits.eps), 0.0, limits.max)
        return xp.where(self._get_auxiliary_rows(kind), 0.0, width) if self.layout.auxiliary else width

    def _memoise(self, key: Any, compute: Callable[[], Any], *dependencies: str) -> Any:
        """`compute()`, unless the constant form has it, and none of the fields that it depends on has changed."""
        cache = self.layout.intermediates
        if self.changed and (key not in cache or not self.changed.isdisjoint(dependencies)):
            cache = self._intermediates
        if key not in cache:
            cache[key] = compute()
        return cache[key]

    def _memoise_rows(self, name: str, kind: str, compute: Callable[[], Any], *others: str) -> Any:
        return self._memoise((name, kind), compute, f"A_{kind}", *others)

    def _minimise_over_box(self, kind: str) -> Array:
        def split_by_sign() -> tuple[Entries, Entries]:
            block = self._get_block(kind)
            values = _zero_nonfinite(block.values)
            negative = self.xp.minimum(values, self._fill(1, 0.0))  # at 0, this has the mean of the one-sided slopes
            return block.with_values(values - negative), block.with_values(negative)

        def compute_term(sign_index: int, name: str) -> Array:
            part, bound = (
                self._memoise_rows("parts", kind, split_by_sign)[sign_index],
                _zero_nonfinite(self.fields[name]),
            )
            if bound.shape[-1:] == (self.variable_count,):
                return part.matvec(bound)
            return bound * self._memoise_rows(
                f"{name} sum", kind, lambda: part.matvec(self._fill(self.variable_count, 1.0))
            )

        from_lower = self._memoise_rows("lower term", kind, lambda: compute_term(0, "lower"), "lower")
        return from_lower + self._memoise_rows("upper term", kind, lambda: compute_term(1, "upper"), "upper")

    def _get_slack_coefficients(self, kind: str) -> Array:
        """Each row's max norm. A slack is then in a variable's units, so its weight fits the scores' dtype."""

        def compute() -> Array:
            xp = get_namespace((block := self.blocks[kind]).values)
            norms = block.with_values(xp.stop_gradient(block.values)).compute_row_max_norms()
            return xp.where(norms > 0, norms, 1.0)

        return self._memoise_rows("coefficients", kind, compute)

    def _get_auxiliary_rows(self, kind: str) -> Array:
        columns = self.layout.count, self.variable_count
        return self._memoise_rows("auxiliary rows", kind, lambda: find_auxiliary_rows(self.blocks[kind], *columns))

    def _count_columns(self, *roles: str) -> int:
        groups = [(kind, rows) for (role, kind), rows in self.rows.items() if role in roles]
        return sum([self.blocks[kind].row_count if rows is None else len(rows) for kind, rows in groups])

    def _select_rows(self, group: Group, per_row: Array) -> Array:
        rows = self.rows[group]
        return per_row if rows is None else get_namespace(per_row).gather(per_row, rows)

    def _fill(self, length: int, value: float) -> Array:
        return self.static_xp.fill_vector(length, value, self.layout.device)

    def _fill_rows(self, kind: str, value: float) -> Array:
        return self._fill(self.blocks[kind].row_count, value)

    def _get_prices(self, kind: str) -> Array:
        return broadcast_last_axis(self.fields[f"soft_{kind}"], self.blocks[kind].row_count)

    def _get_block(self, kind: str) -> Entries:
        block = self.blocks[kind]
        return self._memoise_rows("negated", kind, lambda: block.with_values(-block.values)) if kind == "ge" else block

    def _get_side(self, kind: str) -> Array:
        """In the standard form `+inf` marks an absent row, which an equality cannot be."""

        def compute() -> Array:
            side = broadcast_last_axis(self.fields[f"b_{kind}"], self.blocks[kind].row_count)
            return -side if kind == "ge" else _zero_nonfinite(side, math.nan) if kind == "eq" else side

        return self._memoise_rows("side", kind, compute, f"b_{kind}")


def split_duals(dual: Array, counts: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """The solver's `y` as each block's sensitivities."""
    le, ge, eq = get_namespace(dual).split_last_axis(dual, counts)
    return -le if counts[0] else le, ge, -eq if counts[2] else eq


def join_duals(le: Array, ge: Array, eq: Array) -> Array:
    return get_namespace(le, ge, eq).concat([-le, ge, -eq], axis=-1)


def _zero_nonfinite(array: Array, fill: float = 0.0) -> Array:
    """Keeps one sample's NaN out of the gradients of data that it shares."""
    xp = get_namespace(array)
    is_large = xp.is_statically_true(math.prod(array.shape) > _MIN_COSTLY_COPY_SIZE)
    is_costly = (is_large or getattr(array, "requires_grad", False)) and xp.can_read(array)
    if is_costly and math.isfinite(xp.stop_gradient(array).sum()):
        return array  # a check costs less than a large copy, or than the copy's backward pass
    return xp.zero_nonfinite(array, fill)


def find_auxiliary_rows(block: Entries, first: int, end: int) -> Array:
    """A mask of rows. Values decide, and not the pattern, which lists the zeros of a matrix that needs a gradient."""
    xp, column = get_namespace(block.values), block.pattern[1]
    values = xp.where((column >= first) & (column < end), xp.stop_gradient(block.values), 0.0)
    return block.with_values(values).compute_row_max_norms() > 0
