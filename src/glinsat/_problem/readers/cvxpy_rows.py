"""Reduces each CVXPY constraint to affine expressions that must be 0, or at most 0."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

_LINEAR_ATTRIBUTES = {"nonneg", "nonpos", "pos", "neg", "bounds", "boolean", "integer", "symmetric", "diag", "sparsity"}


class Block(NamedTuple):
    """`is_plain` marks `linear <= data` and `linear == data`, and `is_box` constant bounds on a whole variable."""

    rows: Any
    is_equality: bool
    prices: Any = None
    is_plain: bool = False
    is_box: bool = False

    def is_as_written(self, became_bounds: np.ndarray) -> bool:
        """Whether a user who replaces a matrix or a right-hand side can tell what this block adds to it."""
        return self.is_box if became_bounds.any() else self.is_plain


def build_linear_blocks(
    cp: Any, index: int, constraint: Any, soft: Mapping[Any, Any], computed: dict[int, Any]
) -> list[Block]:
    """The rows of the auxiliary variables that the constraint's atoms need, then its own."""
    if not isinstance(constraint, cp.Constraint):
        raise TypeError(f"constraints[{index}] ({constraint}) is not a CVXPY constraint")
    try:
        blocks = _reduce_constraint(cp, constraint)
        if blocks is None and constraint.parameters():
            blocks = _reduce_constraint(cp, _replace_computed_terms(cp, constraint, computed))
    except (ValueError, NotImplementedError) as error:
        raise ValueError(
            f"constraints[{index}] ({constraint}) has no linear form without a solver; rewrite it with atoms such as "
            f"abs, max and norm1. CVXPY reports: {error}"
        ) from error
    if blocks is None:
        cause = "is not linear, nor convex and piecewise linear; rewrite it with atoms such as abs, max and norm1"
        if constraint.is_dcp() and not constraint.is_dcp(dpp=True):
            cause = "is not affine in its Parameters, by CVXPY's DPP rules; write each product of them as one"
        raise ValueError(f"constraints[{index}] ({constraint}) {cause}")
    *added, own = blocks
    left, right = constraint.args[0], constraint.args[-1]
    is_box = not constraint.parameters() and any(isinstance(side, cp.Variable) for side in (left, right))
    is_plain = not (added or right.variables() or left.parameters()) and left.is_affine() and left.variables()
    if is_plain:
        zeros = {id(variable): cp.Constant(np.zeros(variable.shape)) for variable in left.variables()}
        is_plain = not abs(left.tree_copy(zeros).value).sum()
    prices = soft.get(constraint)
    if prices is not None:
        if np.shape(prices) not in ((), own.rows.shape) or (isinstance(prices, cp.Expression) and not _is_data(prices)):
            raise ValueError(f"soft needs a number, array or Parameter of shape {own.rows.shape} for ({constraint})")
        prices = cp.Constant(np.zeros(own.rows.shape)) + prices
    return [*added, Block(own.rows, own.is_equality, prices, bool(is_plain), is_box)]


def build_attribute_blocks(cp: Any, variable: Any) -> list[Block]:
    """The bounds and the equalities that a variable's attributes imply. Integrality is relaxed."""
    given = {name: value for name, value in variable.attributes.items() if value is not None and value is not False}
    if others := sorted(given.keys() - _LINEAR_ATTRIBUTES):
        raise ValueError(f"{variable} has the attribute {others[0]!r}; use a plain variable, and linear constraints")
    if not isinstance(given.get("boolean", True), bool):
        raise ValueError(f"{variable} is boolean in some entries only; give those entries bounds of 0 and 1 instead")
    lower, upper = given.get("bounds", (None, None))
    lower = [lower, 0 if given.keys() & {"nonneg", "pos", "boolean"} else None]
    upper = [upper, 1 if "boolean" in given else 0 if given.keys() & {"nonpos", "neg"} else None]
    if not all(_is_data(side) for side in (lower[0], upper[0]) if isinstance(side, cp.Expression)):
        raise ValueError(f"the bounds of {variable} are not affine in their Parameters; write them as constraints")
    rows = [-variable + side for side in lower if side is not None]
    rows += [variable - side for side in upper if side is not None]
    index, entries = np.arange(variable.size).reshape(variable.shape), cp.vec(variable, order="C")
    equalities = []
    if len(zero_index := index[_find_structural_zeros(variable)]):
        # Bounds make them finite, as an entropy needs. Equalities keep them at 0 when a call replaces the bounds.
        rows = [cp.vec(each, order="C")[np.setdiff1d(index, zero_index)] for each in rows]
        rows += [entries[zero_index], -entries[zero_index]]
        equalities.append(entries[zero_index])
    if "symmetric" in given and (is_upper := index < index.mT).any():
        equalities.append(entries[index[is_upper]] - entries[index.mT[is_upper]])
    return [Block(each, False, is_box=True) for each in rows] + [Block(each, True) for each in equalities]


def _find_structural_zeros(variable: Any) -> np.ndarray:
    """A mask of the entries that `diag` or `sparsity` fixes at 0."""
    is_zero = np.zeros(variable.shape, bool)
    if variable.attributes["diag"]:
        is_zero[...] = ~np.eye(variable.shape[-1], dtype=bool)
    elif variable.sparse_idx is not None:
        is_zero[...] = True
        is_zero[tuple(variable.sparse_idx)] = False
    return is_zero


def _is_data(expression: Any) -> bool:
    """Whether it is affine in its Parameters, and holds no variable."""
    return not expression.variables() and (expression == 0).is_dcp(dpp=True)


def _reduce_constraint(cp: Any, constraint: Any) -> list[Block] | None:
    """None if it takes more than linear rows whose data is affine in the Parameters."""
    from cvxpy.reductions.dcp2cone.dcp2cone import Dcp2Cone

    kinds = cp.constraints
    equalities = kinds.Equality | kinds.Zero
    linear = equalities | kinds.Inequality | kinds.NonNeg | kinds.NonPos
    leaves = [*constraint.variables(), *constraint.parameters(), *constraint.constants()]
    if not (isinstance(constraint, linear) and constraint.is_dcp(dpp=True) and all(leaf.is_real() for leaf in leaves)):
        return None
    # CVXPY derives initial values for its auxiliary variables from `.value`, which fails for a sparse or NaN one.
    placeholders = {id(variable): _copy_without_value(cp, variable) for variable in constraint.variables()}
    originals = {id(placeholders[id(variable)]): variable for variable in constraint.variables()}
    own, added = Dcp2Cone().canonicalize_tree(_expand_cumsum(cp, constraint).tree_copy(placeholders), False)
    parts = [*added, own]
    if not all(isinstance(part, linear) and (part.expr == 0).is_dcp(dpp=True) for part in parts):
        return None
    rows = [-part.expr if isinstance(part, kinds.NonNeg) else part.expr for part in parts]
    return [Block(row.tree_copy(originals), isinstance(part, equalities)) for row, part in zip(rows, parts)]


def _copy_without_value(cp: Any, variable: Any) -> Any:
    return cp.Variable(variable.shape, nonneg=variable.is_nonneg(), nonpos=variable.is_nonpos())


def _expand_cumsum(cp: Any, node: Any) -> Any:
    """CVXPY would give this linear atom auxiliary variables, and its rows would then lose their entropy."""
    arguments = [_expand_cumsum(cp, argument) for argument in node.args]
    if not isinstance(node, cp.cumsum):
        return node if all(new is old for new, old in zip(arguments, node.args)) else node.copy(arguments)
    if not node.ndim:
        return arguments[0]
    axis = (node.axis or 0) % node.ndim
    before, after = (sp.eye_array(math.prod(sizes)) for sizes in (node.shape[:axis], node.shape[axis + 1 :]))
    sums = sp.kron(sp.kron(before, np.tri(node.shape[axis]), "csr"), after, "csr")
    return cp.reshape(cp.Constant(sums) @ cp.vec(arguments[0], order="C"), node.shape, order="C")


def _replace_computed_terms(cp: Any, node: Any, computed: dict[int, Any]) -> Any:
    """A copy with a new Parameter for each term such as `p * q`. `computed` keeps the term under that one's id."""
    if not node.parameters():
        return node
    if isinstance(node, cp.Expression) and not node.variables():
        if _is_data(node):
            return node
        placeholder = cp.Parameter(
            node.shape, nonneg=node.is_nonneg(), nonpos=node.is_nonpos() and not node.is_nonneg()
        )
        computed[placeholder.id] = node
        return placeholder
    if isinstance(node, cp.atoms.affine.binary_operators.DivExpression) and not node.args[1].variables():
        node = cp.multiply(1 / node.args[1], node.args[0])
    return node.copy([_replace_computed_terms(cp, argument, computed) for argument in node.args]) if node.args else node
