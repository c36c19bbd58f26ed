"""Reads CVXPY constraints through CVXPY's own reduction to linear rows."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from glinsat._arrays import to_default
from glinsat._extras import import_extra
from glinsat._problem.origins import BOUND_ROWS, FROM_ATTRIBUTE, Origin
from glinsat._problem.parameters import NamedParameter
from glinsat._problem.readers.affine import apply_affine_map, build_matrix, compute_tightest_bound
from glinsat._problem.readers.cvxpy_rows import build_attribute_blocks, build_linear_blocks
from glinsat._problem.sources import Derived

_CHECK_TOLERANCE = 1e-6  # far above the rounding of a row, even in float32, and far below a misplaced coefficient


def read_cvxpy(variables: Any, constraints: Any, soft: Mapping[Any, Any], set_type: Any) -> tuple[Any, tuple[str, ...]]:
    """A `set_type`, and the kinds of row that are not stored as they were written."""
    cp = import_extra("cvxpy", "Constraints.from_cvxpy", "cvxpy")
    scored = list(variables) if isinstance(variables, list | tuple) else [variables]
    if not scored or not all(isinstance(item, cp.Variable) for item in scored) or len(set(scored)) < len(scored):
        raise TypeError(f"variable must be a cvxpy.Variable, or a list of different ones; got {variables!r}")
    constraints = [constraints] if isinstance(constraints, cp.Constraint) else list(constraints)
    if not isinstance(soft, Mapping) or not set(map(id, soft)) <= set(map(id, constraints)):
        raise ValueError("soft must map some of the objects in constraints to their prices")
    computed: dict[int, Any] = {}
    owned = [
        (index, block)
        for index, item in enumerate(constraints)
        for block in build_linear_blocks(cp, index, item, soft, computed)
    ]
    owners, blocks = [index for index, _ in owned], [block for _, block in owned]
    written = [variable for constraint in constraints for variable in constraint.variables()]
    every = list(dict.fromkeys([*scored, *written, *(item for block in blocks for item in block.rows.variables())]))
    blocks += [block for variable in every for block in build_attribute_blocks(cp, variable)]
    count = sum(variable.size for variable in scored)
    shape = variables.shape if isinstance(variables, cp.Variable) and variables.shape else (count,)
    build_set = functools.partial(set_type, auxiliary=sum(variable.size for variable in every) - count, shape=shape)
    rows = _Coefficients(cp, [block.rows for block in blocks], every, computed)
    prices = _Coefficients(cp, [-block.prices for block in blocks if block.prices is not None], [], computed)
    sizes = [block.rows.size for block in blocks]
    owner = np.repeat(owners + [FROM_ATTRIBUTE] * (len(blocks) - len(owners)), sizes).astype(int)
    is_equality = np.repeat([block.is_equality for block in blocks], sizes).astype(bool)
    is_soft = np.repeat([block.prices is not None for block in blocks], sizes).astype(bool)
    is_bound = (np.bincount(rows.row, minlength=sum(sizes)) == 1) & ~is_equality & ~is_soft
    masks = dict(le=~is_equality & ~is_bound, ge=np.zeros_like(is_bound), eq=is_equality)

    fields = rows.build_bounds(is_bound)
    for kind, mask in masks.items():
        fields |= rows.build_rows(kind, mask)
        if (mask & is_soft).any():
            hard = sp.csr_array(([math.inf], ([0], [prices.sides.shape[1] - 1])))
            positions = np.where(is_soft, is_soft.cumsum(), 0)[mask]
            fields[f"soft_{kind}"] = prices.build_source(sp.vstack([hard, prices.sides], format="csr")[positions])
    result, is_written = build_set(**fields), owner != FROM_ATTRIBUTE
    result._origin = Origin(
        constraints,
        {f"A_{kind}": owner[mask] for kind, mask in masks.items()} | {BOUND_ROWS: owner[is_bound & is_written]},
        lambda: build_set(**rows.build_bounds(is_bound & ~is_written), **rows.build_rows("le", is_bound & is_written)),
    )
    each = zip(blocks, np.split(is_bound, np.cumsum(sizes)))
    moved = {block.is_equality for block, bounds in each if not block.is_as_written(bounds)}
    return result, tuple("eq" if is_equality else "le" for is_equality in moved)


class _Coefficients:
    """Affine expressions as `A x - b`, with each expression, variable and Parameter flattened row by row.

    `entries` has a row for each entry of `A`, at `row` and `column`, and `sides` one for each of `b`. Each such row
    holds the weights of the Parameters' entries, and last a constant.
    """

    def __init__(self, cp: Any, expressions: list[Any], variables: list[Any], computed: dict[int, Any]) -> None:
        parameters = list(dict.fromkeys(item for expression in expressions for item in expression.parameters()))
        self.leaves = [_build_leaf(computed.get(parameter.id, parameter)) for parameter in parameters]
        self.owner = np.repeat(np.arange(len(parameters)), [parameter.size for parameter in parameters]).astype(int)
        rows, columns, indices = map(_list_row_major_indices, (expressions, variables, parameters))
        row_count, self.column_count = len(rows) - 1, len(columns) - 1
        tensor = _get_problem_tensor(cp, expressions, variables, parameters) if expressions else sp.coo_array((0, 1))
        tensor.sum_duplicates()
        tensor.eliminate_zeros()
        column, row = np.divmod(tensor.row.astype(np.int64), max(row_count, 1))
        row, column, parameter_index = rows[row], columns[column], indices[tensor.col]
        inside = column < self.column_count
        flat_index, position = np.unique(row[inside] * self.column_count + column[inside], return_inverse=True)
        self.row, self.column = np.divmod(flat_index, max(self.column_count, 1))
        self.entries = sp.csr_array(
            (tensor.data[inside], (position, parameter_index[inside])), (len(flat_index), len(indices))
        )
        self.sides = sp.csr_array(
            (-tensor.data[~inside], (row[~inside], parameter_index[~inside])), (row_count, len(indices))
        )
        self._check(cp, expressions, variables, parameters)

    def _check(self, cp: Any, expressions: list[Any], variables: list[Any], parameters: list[Any]) -> None:
        """Compares the rows with CVXPY's values at one point, as its coefficients are wrong for some broadcasts."""
        random = np.random.default_rng(0)
        point = {id(leaf): cp.Constant(random.uniform(1, 2, leaf.shape)) for leaf in (*variables, *parameters)}
        x = np.concatenate([*(np.ravel(point[id(leaf)].value) for leaf in variables), []])
        p = np.concatenate([*(np.ravel(point[id(leaf)].value) for leaf in parameters), [1]])
        terms, sides = self.entries @ p * x[self.column], self.sides @ p
        if not np.isfinite(terms).all():  # `Constraints` refuses it by name
            return
        ours = np.bincount(self.row, terms, len(sides)) - sides
        allowed = _CHECK_TOLERANCE * (np.bincount(self.row, abs(terms), len(sides)) + _CHECK_TOLERANCE)
        ends = np.cumsum([expression.size for expression in expressions])
        for expression, end in zip(expressions, ends):
            value, rows = expression.tree_copy(point).value, slice(end - expression.size, end)
            theirs = np.ravel(value.toarray() if sp.issparse(value) else value)
            if len(theirs) == expression.size and not np.allclose(
                ours[rows], theirs, _CHECK_TOLERANCE, allowed[rows], True
            ):
                raise ValueError(
                    f"CVXPY {cp.__version__} gives wrong coefficients for {expression}. "
                    "Write it without broadcasting, or in slices of at most two axes"
                )

    def build_bounds(self, is_bound: np.ndarray) -> dict[str, Any]:
        """The fields `lower` and `upper`, from the rows in this mask, which have one entry each."""
        slopes, can_change = self.entries[:, [-1]].toarray()[:, 0], np.diff(self.entries[:, :-1].indptr) > 0
        fields = {}
        for name, sign in (("lower", -1.0), ("upper", 1.0)):
            chosen = is_bound[self.row] & (can_change | ~(sign * slopes <= 0))
            sources = self.build_source(self.entries[chosen]), self.build_source(self.sides[self.row[chosen]])
            arguments = sign, *sources, to_default(self.column[chosen]), self.column_count
            fields[name] = Derived(compute_tightest_bound, arguments)
        return fields

    def build_rows(self, kind: str, mask: np.ndarray) -> dict[str, Any]:
        """The matrix and the right-hand side of one kind, from the rows in this mask."""
        if not mask.any():
            return {}
        chosen = mask[self.row]
        index = to_default(np.stack([mask.cumsum()[self.row[chosen]] - 1, self.column[chosen]]))
        arguments = self.build_source(self.entries[chosen]), index, int(mask.sum()), self.column_count
        return {f"A_{kind}": Derived(build_matrix, arguments), f"b_{kind}": self.build_source(self.sides[mask])}

    def build_source(self, weights: sp.csr_array) -> Derived:
        """Some of `entries` or `sides`, as a function of only those Parameters that they hold."""
        used = np.unique(self.owner[weights[:, :-1].indices])
        offset, listed = weights[:, [-1]].toarray()[:, 0], weights[:, np.flatnonzero(np.isin(self.owner, used))].tocoo()
        arrays = offset, listed.data, np.array(listed.coords, np.int64)
        return Derived(apply_affine_map, (*map(to_default, arrays), *(self.leaves[owner] for owner in used)))


def _get_problem_tensor(cp: Any, expressions: list[Any], variables: list[Any], parameters: list[Any]) -> sp.coo_array:
    """CVXPY's map from the Parameters' entries, and a 1, to the elements of `[A, -b]`, taken column by column."""
    from cvxpy.cvxcore.python.canonInterface import get_problem_matrix
    from cvxpy.lin_ops.lin_op import CONSTANT_ID

    def starts(sizes: dict[int, int]) -> dict[int, int]:
        return dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0)))

    widths = {variable.id: variable.size for variable in variables}
    sizes = {parameter.id: parameter.size for parameter in parameters} | {CONSTANT_ID: 1}
    trees, row_count = [item.canonical_form[0] for item in expressions], sum(item.size for item in expressions)
    layout = sum(widths.values()), starts(widths), sizes, starts(sizes), row_count
    backend = getattr(cp, "COO_CANON_BACKEND", cp.SCIPY_CANON_BACKEND)  # far quicker on large Parameters
    return get_problem_matrix(trees, *layout, backend).tocoo()


def _list_row_major_indices(items: Sequence[Any]) -> np.ndarray:
    """For each entry in CVXPY's order, which is column by column, its index in ours; and one more for a constant."""
    starts = np.cumsum([0, *(item.size for item in items)])
    indices = [start + np.arange(item.size).reshape(item.shape).ravel("F") for start, item in zip(starts, items)]
    return np.concatenate([*indices, starts[-1:]])


def _build_leaf(parameter: Any) -> NamedParameter:
    """A Parameter, or an expression of them that only CVXPY can compute."""
    inside = tuple(item.name() for item in parameter.parameters() if item is not parameter)
    limits = 0.0 if parameter.is_nonneg() else -math.inf, 0.0 if parameter.is_nonpos() else math.inf
    return NamedParameter(parameter.name(), parameter.id, parameter.shape, *limits, inside, original=parameter)
