"""How far a point is from meeting a set's bounds and hard rows."""

import math

import numpy as np
import scipy.sparse as sp

from glinsat._arrays import HOST, Array, get_device, get_namespace, is_compiling, is_tracing, to_device, to_numpy
from glinsat._entries import Entries, join, stack
from glinsat._memory import require_batch
from glinsat._problem.fields import BLOCKS, MATRICES, Fields

_SIGNS = dict(A_le=(1.0,), A_ge=(-1.0,), A_eq=(1.0, -1.0))  # that turn a block into `<=` rows
_LP_OPTIONS = dict(primal_feasibility_tolerance=1e-10, dual_feasibility_tolerance=1e-10)  # HiGHS's tightest


def compute_violation(fields: Fields, point: Array, free_count: int) -> Array:
    """Each sample's largest violation. `point` lacks the last `free_count` variables, which take their best values."""
    device = get_device(point)
    if not is_compiling():
        row_count = sum(fields[name].row_count for name in MATRICES if name in fields)
        require_batch(math.prod(point.shape[:-1]), 4 * row_count, point.shape[-1] + free_count, device)
    residuals = _compute_residuals(fields, get_namespace(point).pad_end(point, free_count) if free_count else point)
    xp = get_namespace(residuals)
    if not free_count:
        return xp.clip(xp.max(residuals, axis=-1), 0.0, math.inf)
    if is_tracing() or not xp.has_values(residuals):
        raise ValueError("auxiliary must be given in compiled or transformed code; pass the Solution's auxiliary")
    rows = _stack_rows(fields, point.shape[-1] + free_count)
    free_values, multipliers = _minimise_largest_residual(rows, to_numpy(residuals), free_count)
    residuals = _compute_residuals(fields, join([point, to_device(free_values, device)]))
    # By the envelope theorem, the multipliers weigh the residuals' gradients.
    weights = to_device(multipliers, device)
    weighted = (weights * xp.where(weights > 0, residuals, 0.0)).sum(-1)
    largest = xp.clip(xp.max(xp.stop_gradient(residuals), axis=-1), 0.0, math.inf)
    return largest + (weighted - xp.stop_gradient(weighted))


def _compute_residuals(fields: Fields, point: Array) -> Array:
    """Positive where a constraint is violated, in the order of `_stack_rows`. A soft row has `-inf`."""
    residuals = [fields["lower"] - point, point - fields["upper"]]
    for matrix, side, price in BLOCKS:
        if matrix in fields:
            difference = fields[matrix].matvec(point) - fields[side]
            for sign in _SIGNS[matrix]:
                residual = sign * difference
                if price in fields:
                    residual = get_namespace(residual, fields[price]).where(
                        fields[price] < math.inf, -math.inf, residual
                    )
                residuals.append(residual)
    return join(residuals)


def _stack_rows(fields: Fields, column_count: int) -> Entries:
    """The bounds and the rows as one matrix of `<=` rows, in NumPy."""
    index = np.tile(np.arange(column_count), (2, 1))
    blocks = [Entries(np.full(column_count, sign), index, column_count, column_count) for sign in (-1.0, 1.0)]
    for name in MATRICES:
        if name in fields:
            block = fields[name].to_device(HOST)
            blocks += [block.with_values(sign * block.values) for sign in _SIGNS[name]]
    return stack(*blocks)


def _minimise_largest_residual(rows: Entries, offsets: np.ndarray, free_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The free variables, and the rows' multipliers. `offsets` holds the residuals where the free variables are 0."""
    from scipy.optimize import linprog  # slow to import

    batch, cost = offsets.shape[:-1], np.eye(1, free_count + 1, free_count)[0]
    values = np.broadcast_to(rows.values, (*batch, rows.values.shape[-1]))
    free_values, multipliers = np.zeros((*batch, free_count)), np.zeros(offsets.shape)
    for sample in np.ndindex(*batch):
        if not ((offsets[sample] < math.inf).all() and np.isfinite(values[sample]).all()):
            continue  # its violation is NaN or infinite at any values
        is_present = offsets[sample] > -math.inf
        matrix = sp.csr_array((values[sample], rows.pattern), (rows.row_count, rows.column_count))
        matrix = sp.hstack([matrix[is_present][:, -free_count:], np.full((is_present.sum(), 1), -1.0)])
        bounds = [(None, None)] * free_count + [(0, None)]
        result = linprog(cost, matrix, -offsets[sample][is_present], bounds=bounds, options=_LP_OPTIONS)
        if not result.success:
            raise ValueError(f"auxiliary must be given, since none was found for sample {sample}: {result.message}")
        free_values[sample] = result.x[:-1]
        multipliers[sample][is_present] = -result.ineqlin.marginals * (result.fun > 0)
    return free_values, multipliers
