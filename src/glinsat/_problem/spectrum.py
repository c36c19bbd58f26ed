"""Classifies a metric that is not clearly positive definite, and removes the negative eigenvalues of rounding."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from glinsat._solver.constants import FEW_ROUNDINGS, MANY_ROUNDINGS, NULL_EIGENVALUE, SINGLE

MAX_NEGATIVE_EIGENVALUE = 1e-6  # of the largest one
MAX_DENSE_SIZE = 500  # beyond this many variables, a sparse factorisation is the quicker test
_TEST_SHIFT = NULL_EIGENVALUE / 10  # of the diagonal: it covers the rounding of a factorisation
_SHIFTS = 0.0, *10.0 ** np.arange(-12, 1)
_INVERSE_ITERATIONS = 3

Solver = Callable[[np.ndarray], np.ndarray]


@np.errstate(all="ignore")
def clip_spectrum(
    diagonal: np.ndarray, below: np.ndarray, null_eigenvalue: np.ndarray, is_skipped: np.ndarray, index: np.ndarray
) -> tuple[np.ndarray, ...]:
    """New values of the first three, for each matrix that is not skipped. An indefinite one gets a diagonal of NaN.

    `below` lists the strictly lower triangle. With the diagonal scaled to 1, eigenvalues up to `null_eigenvalue` count
    as 0. That is 0 for a matrix that is definite apart from its zero rows.
    """
    arrays = diagonal, below, null_eigenvalue = tuple(
        np.array(a, order="C") for a in (diagonal, below, null_eigenvalue)
    )
    for sample in map(tuple, np.argwhere(~np.asarray(is_skipped)[..., 0])):
        diagonal[sample], below[sample], null_eigenvalue[sample] = _clip_matrix(diagonal[sample], below[sample], index)
    return arrays


def _clip_matrix(diagonal: np.ndarray, below: np.ndarray, index: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """A matrix that needs entries outside its pattern, or digits beyond its dtype, gets the smallest shift instead."""
    dtype, is_coupled = diagonal.dtype, np.bincount(index[:, below != 0].ravel(), minlength=len(diagonal)) > 0
    diagonal, below = diagonal.astype(float), below.astype(float)

    def factor_shifted(shifted: np.ndarray) -> Solver | None:
        return _factor(np.where(is_coupled | (shifted != 0), shifted * (1 + _TEST_SHIFT), 1.0), below, index)

    if solve := factor_shifted(diagonal):
        return diagonal, below, NULL_EIGENVALUE * _is_singular(solve, diagonal)
    if not isinstance(matrix := _build_matrix(diagonal, below, index), np.ndarray):
        margin = MAX_NEGATIVE_EIGENVALUE * _estimate_largest_eigenvalue(matrix)
        change, is_valid = 0.0, margin > 0 and _factor(diagonal + margin, below, index) is not None
    else:
        values, vectors = np.linalg.eigh(matrix)
        margin, change = MAX_NEGATIVE_EIGENVALUE * values[-1], abs(values[0] / diagonal.mean())
        if is_valid := values[0] >= -margin:
            # The negative eigenvalues show how much rounding has also added to other zero eigenvalues.
            rounding = MAX_NEGATIVE_EIGENVALUE * (abs(vectors) * (abs(matrix) @ abs(vectors))).sum(0)
            is_kept = values > np.clip(-FEW_ROUNDINGS * values[0], 0.0, rounding)
            root = vectors[:, is_kept] * np.sqrt(values[is_kept])
            clipped = (root @ root.T).astype(dtype).astype(float)
            diagonal, below = np.where(is_coupled, clipped.diagonal(), diagonal), clipped[*index] * (below != 0)
    diagonal = diagonal.clip(0)
    for shift in _SHIFTS if is_valid else ():
        if factor_shifted(shifted := (diagonal + shift * is_coupled * (diagonal + margin)).astype(dtype).astype(float)):
            return (
                shifted,
                below,
                float(np.clip(MANY_ROUNDINGS * (change + shift), NULL_EIGENVALUE, SINGLE.backward_error)),
            )
    return np.full_like(diagonal, np.nan), below, 0.0


def _build_matrix(diagonal: np.ndarray, below: np.ndarray, index: np.ndarray) -> np.ndarray | sp.csc_array:
    count = len(diagonal)
    if count > MAX_DENSE_SIZE and 4 * len(below) < count * count:
        triangle = sp.coo_array((below, tuple(index)), (count, count))
        return sp.csc_array(triangle + triangle.T + sp.diags_array(diagonal))
    matrix = np.diag(diagonal)
    matrix[*index] = matrix[*index[::-1]] = below
    return matrix


def _factor(diagonal: np.ndarray, below: np.ndarray, index: np.ndarray) -> Solver | None:
    """None unless the matrix is positive definite: elimination down its diagonal then meets only positive pivots."""
    from scipy.linalg.lapack import dpotrf, dpotrs  # slow to import, and rarely needed
    from scipy.sparse.linalg import splu

    if isinstance(matrix := _build_matrix(diagonal, below, index), np.ndarray):
        lower, failure = dpotrf(matrix, lower=True)
        return None if failure else lambda vector: dpotrs(lower, vector, lower=True)[0]
    try:
        factor = splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0.0, options=dict(SymmetricMode=True))
    except RuntimeError:  # it is singular
        return None
    return factor.solve if (factor.perm_r == factor.perm_c).all() and (factor.U.diagonal() > 0).all() else None


def _is_singular(solve: Solver, diagonal: np.ndarray) -> bool:
    """By inverse iteration on the matrix with a unit diagonal. Its zero rows do not count."""
    root, vector = np.sqrt(diagonal), np.sin(np.arange(1.0, len(diagonal) + 1) ** 2)
    for _ in range(_INVERSE_ITERATIONS):
        vector = root * solve(root * vector / np.linalg.norm(vector))
    return bool(np.linalg.norm(vector) * NULL_EIGENVALUE > 1)


def _estimate_largest_eigenvalue(matrix: sp.csc_array) -> float:
    from scipy.sparse.linalg import eigsh

    start = np.sin(np.arange(1.0, matrix.shape[0] + 1) ** 2)
    return float(eigsh(matrix, 1, which="LA", v0=start, tol=1e-3, return_eigenvectors=False)[0])
