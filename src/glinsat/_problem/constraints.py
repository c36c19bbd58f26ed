"""The feasible set, as users describe it."""

import os
from collections.abc import Sequence
from typing import Any

from glinsat._arrays import HOST, get_device, get_namespace, is_compiling, to_default, to_device
from glinsat._entries import Entries, join
from glinsat._problem import validation
from glinsat._problem.fields import (
    BOUNDS,
    FIELDS,
    MATRICES,
    PRICES,
    SIDES,
    as_array,
    as_field,
    broadcast_last_axis,
    drop_empty_blocks,
    flatten_field,
    flatten_points,
    is_array,
    move_field,
)
from glinsat._problem.form_cache import FormCache
from glinsat._problem.intersection import Operand, join_sources, join_ties
from glinsat._problem.origins import join_origins
from glinsat._problem.readers.cvxpy import read_cvxpy
from glinsat._problem.readers.mps import read_mps_fields
from glinsat._problem.rounding import join_rounding
from glinsat._problem.sources import evaluate
from glinsat._problem.violation import compute_violation


def _build_field_property(name: str) -> Any:
    def read(constraints: "Constraints") -> Any:
        source = constraints._live.get(name)
        field = constraints._fields.get(name) if source is None else as_field(name, evaluate(source, (), {}), False)
        if isinstance(field, Entries) and field.index is not None and field.values.ndim == 1:
            xp = get_namespace(values := to_default(field.values))
            return xp.build_sparse(to_device(field.index, get_device(values)), values, field[2:])
        return None if field is None else get_namespace(array := to_default(as_array(name, field))).copy(array)

    return property(read, doc=f"A float64 copy of `{name}`, or None. A matrix with zeros may come back sparse.")


class Constraints(FormCache):
    """The set `A_le x <= b_le, A_ge x >= b_ge, A_eq x = b_eq, lower <= x <= upper`. Any block may be absent.

    Constant data is copied, in float64. A Parameter, a module's buffer and a tensor that requires a gradient are
    not copied, but read on every call. Leading axes on any field make it per sample. Each field can be read back, as
    in `constraints.b_eq`, which gives a float64 copy or None. The copy is a tensor if torch has been imported, and
    otherwise a NumPy or SciPy array.

    Args:
        A_le: `(rows, n)` or `(..., rows, n)`: a dense or sparse tensor, a NumPy or SciPy array, or nested lists.
            A 1-D array is one row, and an empty one has no rows. `A_ge` and `A_eq` are alike.
        b_le: A scalar, `(rows,)` or `(..., rows)`. `+inf` removes a row, as `-inf` does in `b_ge`.
        lower: A scalar, `(n,)` or `(..., n)`. Required, since a default of 0 would forbid short positions unasked.
        upper: Likewise. `lower == upper` fixes a variable, whose score is then ignored.
        soft_le: The price, in the scores' units, of each unit by which a row is missed. It may be 0, and is shaped
            like `b_le`; `inf`, the default, is a hard row. `soft_ge` and `soft_eq` are alike.
        auxiliary: How many of the last columns, of the matrices and the bounds, are auxiliary variables. They have no
            score and no penalty, are not in the output, and may have infinite bounds.
        shape: Lets the scores, the answer and the bounds have this shape in place of `(n,)`, in row-major order.
            A bound may also broadcast to it.

    Raises:
        ValueError: If the fields do not fit each other, or data that all samples share is unusable.
        TypeError: If a bound is missing, or a field does not hold real numbers.

    Example:
        >>> import glinsat
        >>> glinsat.Constraints(A_eq=[1, 1, 1], b_eq=1, A_le=[2, 1, 0], b_le=1, soft_le=100, lower=0, upper=1)
        Constraints(3 variables in [0, 1]; 1 soft <= row (2 entries); 1 = row (3 entries))
    """

    A_le, b_le, A_ge, b_ge, A_eq, b_eq, lower, upper, soft_le, soft_ge, soft_eq = map(_build_field_property, FIELDS)

    def __init__(
        self,
        *,
        A_le: Any = None,
        b_le: Any = None,
        A_ge: Any = None,
        b_ge: Any = None,
        A_eq: Any = None,
        b_eq: Any = None,
        lower: Any = None,
        upper: Any = None,
        soft_le: Any = None,
        soft_ge: Any = None,
        soft_eq: Any = None,
        auxiliary: int = 0,
        shape: Sequence[int] | None = None,
    ) -> None:
        if lower is None or upper is None:
            raise TypeError("Constraints needs both lower and upper, such as lower=0.0, upper=1.0")
        given = dict(zip(FIELDS, (A_le, b_le, A_ge, b_ge, A_eq, b_eq, lower, upper, soft_le, soft_ge, soft_eq)))
        super().__init__(given, validation.parse_size("auxiliary", auxiliary, 0), validation.parse_shape(shape))

    @classmethod
    def from_cvxpy(cls, variable: Any, constraints: Sequence[Any], *, soft: Any = None) -> "Constraints":
        """Reads linear and convex piecewise-linear CVXPY constraints. Integrality is dropped.

        An inequality on a single entry, and a variable's own `bounds` or `nonneg`, become bounds and not rows.
        A call gives the Parameters as `parameters={parameter_or_name: value}`; the others have their present `.value`.

        Args:
            variable: The variable that the scores are for, or a list of them, each flattened row by row and then
                joined. Any other variable is auxiliary, as are those that atoms such as `norm1` need.
            constraints: A list of CVXPY constraints.
            soft: Maps some of the constraints to the price of missing them: a number, an array or a Parameter.

        Returns:
            The set. With one variable, it has that variable's shape.

        Raises:
            ValueError: If a constraint is not piecewise linear, or not convex. The message gives its text.

        Example:
            >>> import cvxpy as cp, glinsat, torch
            >>> w, cap = cp.Variable(3, nonneg=True), cp.Parameter(name="cap")
            >>> rows = glinsat.Constraints.from_cvxpy(w, [cp.sum(w) == 1, w <= cap])
            >>> glinsat.decode(torch.tensor([3.0, 2.0, 1.0]), rows, integer=False, parameters={"cap": 0.75})
            tensor([0.7500, 0.2500, 0.0000])
        """
        imported, rewritten = read_cvxpy(variable, constraints, {} if soft is None else soft, cls)
        imported._lifted = imported._imported = True
        imported._sealed = dict.fromkeys(rewritten, "imported")
        return imported

    @classmethod
    def from_mps(cls, path: str | os.PathLike[str], *, lower: Any = None, upper: Any = None) -> "Constraints":
        """Reads an MPS model's rows and bounds through HiGHS. Its objective and integrality are ignored.

        Args:
            path: A file in free or fixed format, under any name. It may be compressed as `.gz` or `.bz2`.
            lower: Replaces the lower bounds that are infinite.
            upper: Replaces the upper bounds that are infinite.

        Returns:
            The set, over the file's columns in their order.

        Raises:
            ValueError: If HiGHS cannot read the file, or would skip some of it. The message gives the cause.

        Example:
            >>> import glinsat, pathlib, tempfile
            >>> lines = ["ROWS", " L CAP", "COLUMNS", " X CAP 1", " Y CAP 2", "RHS", " RHS CAP 4", "ENDATA"]
            >>> with tempfile.TemporaryDirectory() as directory:
            ...     _ = (path := pathlib.Path(directory, "plan.mps")).write_text("\\n".join(lines))
            ...     print(glinsat.Constraints.from_mps(path, upper=3))
            Constraints(2 variables in [0, 3]; 1 <= row (2 entries))
        """
        return cls(**read_mps_fields(path, lower, upper))

    @property
    def n(self) -> int | None:
        """The number of scored variables. It is None for a set with only scalar bounds, which fits any number.

        Example:
            >>> import glinsat
            >>> glinsat.sets.assignment(2, 3).n
            6
        """
        return self._count

    @property
    def auxiliary(self) -> int:
        """The number of auxiliary variables.

        Example:
            >>> import glinsat
            >>> glinsat.sets.l1_ball(3, 1).auxiliary
            3
        """
        return self._auxiliary

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The shape that scores may have in place of `(n,)`, or None.

        Example:
            >>> import glinsat
            >>> glinsat.sets.assignment(2, 3).shape
            (2, 3)
        """
        return self._shape

    def violation(self, x: Any, auxiliary: Any = None, **fields: Any) -> Any:
        """For each sample of `x`, the largest amount by which it breaks a hard row or a bound, in that row's units.

        Args:
            x: `(..., n)`, or in the set's shape.
            auxiliary: The values of the auxiliary variables, such as `Solution.auxiliary`. By default they take the
                values with the least violation, which costs a linear program for each sample.
            **fields: Replace the set's data for this call, as `parameters=` does for a set from CVXPY.

        Returns:
            A tensor of the batch's shape, in float64 if the device has that; a NumPy array if `x` is one.

        Raises:
            ValueError: If a shape does not fit.

        Example:
            >>> import glinsat, torch
            >>> glinsat.sets.simplex(2).violation(torch.tensor([[0.5, 0.5], [0.5, 0.75]])).tolist()
            [0.0, 0.25]
        """
        point = flatten_points(as_array("x", x), self._shape)
        if is_array(x) and get_device(x) is HOST and not is_compiling():
            point = to_device(point, HOST)
        current = drop_empty_blocks(self._fields | self._find_changes(fields, (), point))
        try:
            validation.check_fits(
                current, validation.count_variables(current, self._auxiliary, self._shape), point, "x"
            )
        except validation.ShapeError as error:
            raise self._restate_error(error, fields | {"x": x}) from None
        device = get_device(point)
        if auxiliary is not None:
            values, expected = as_array("auxiliary", auxiliary), (*point.shape[:-1], self._auxiliary)
            if values.shape != expected:
                raise ValueError(f"auxiliary has shape {tuple(values.shape)}, but must have {expected}")
            point = join([point, to_device(values, device)])
        current = {name: move_field(field, device) for name, field in current.items()}
        with get_namespace(point).ignore_float_errors():
            largest = compute_violation(current, point, self._auxiliary if auxiliary is None else 0)
        if not is_array(x) or get_device(x) == device:
            return largest
        # Under Dynamo, `x` may be a NumPy array. Otherwise its device lacks float64.
        return to_device(largest if get_device(x) is HOST else largest.float(), get_device(x))

    def __and__(self, other: "Constraints") -> "Constraints":
        """The intersection: every row of both sets, and the tighter of each bound.

        Args:
            other: A set over the same scored variables. Its rows and auxiliary variables follow this one's.

        Returns:
            A set that follows the Parameters and buffers of both. It has their shape, unless they disagree.

        Raises:
            ValueError: If the sets differ in their number of scored variables.

        Example:
            >>> import glinsat
            >>> glinsat.sets.simplex(3) & glinsat.Constraints(lower=-1, upper=0.5)
            Constraints(3 variables in [0, 0.5]; 1 = row (3 entries))
        """
        if not isinstance(other, Constraints):
            return NotImplemented
        if None not in (self.n, other.n) and self.n != other.n:
            raise ValueError(f"& needs sets over the same variables; got {self.n} and {other.n} of them")
        operands = self._as_operand(), other._as_operand(), self.n or other.n
        shapes = [shape for shape in (self._shape, other._shape) if shape and len(shape) > 1]
        shape = shapes[0] if shapes and shapes[0] == shapes[-1] else None
        for operand in (self, other):  # with no shape of its own, it has read a bound such as (p, 1) as per sample
            for name in () if operand._shape else BOUNDS:
                if operand._fields[name].shape[-1:] == (1,):
                    flatten_field(name, operand._fields[name], shape)
        both = Constraints(**join_sources(*operands), auxiliary=self._auxiliary + other._auxiliary, shape=shape)
        both._tied, both._lifted = join_ties(*operands), self._lifted or other._lifted
        both._rounding = join_rounding(
            (self._rounding, other._rounding), (operands[0].row_counts, operands[1].row_counts)
        )
        both._sealed, both._imported = self._sealed | other._sealed, self._imported or other._imported
        both._origin = join_origins(self, other)
        both._given_shapes = self._given_shapes | other._given_shapes
        return both

    def __repr__(self) -> str:
        size = " by ".join(map(str, self._shape)) if self._shape else self.n or "any number of"
        parts = [f"{size} variables in [{self._format_range('lower')}, {self._format_range('upper')}]"]
        parts += [f"{self._auxiliary} auxiliary"] if self._auxiliary else []
        for name, price, sign in zip(MATRICES, PRICES, ("<=", ">=", "=")):
            if name in self._fields:
                rows, entries = self._fields[name].row_count, self._fields[name].values.shape[-1]
                parts.append(
                    f"{rows} {'soft ' * (price in self._fields)}{sign} row{'s' * (rows != 1)} ({entries} entries)"
                )
        for label, names in (("per sample", self._batched), ("read on each call", self._live)):
            if names:
                parts.append(f"{label}: {', '.join(names)}")
        return f"Constraints({'; '.join(parts)})"

    def _format_range(self, name: str) -> str:
        bound = broadcast_last_axis(self._fields[name], (self._count or 1) + self._auxiliary)[..., : self._count]
        ends = [] if 0 in bound.shape else [f"{float(end):g}" for end in (bound.min(), bound.max())]
        return "..".join(dict.fromkeys(ends)) if self._has_values(name) else "?"

    def _as_operand(self) -> Operand:
        row_counts = {side: self._fields[name].row_count for name, side in zip(MATRICES, SIDES) if name in self._fields}
        return Operand(self._fields | self._live, self._tied, row_counts, self._auxiliary)
