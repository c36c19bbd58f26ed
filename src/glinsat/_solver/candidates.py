"""The point that a method offers to the termination criterion, with its residuals and scales."""

from collections.abc import Callable
from typing import NamedTuple

from glinsat._solver import scales
from glinsat._solver.errors import ErrorNorm
from glinsat._solver.primitives import Value, clip, where
from glinsat._solver.protocol import Column, Engine
from glinsat._solver.system import term_size

OfColumn = Callable[[Engine, Column], Value]


class Candidate(NamedTuple):
    """One column. Without a regulariser, `inverse_hessian` is infinite or 0 and `distance` is the error in `z`."""

    x: Value
    z: Value
    inverse_hessian: Value  # the diagonal
    distance: Value  # from the method's iterate
    rounding: Value  # what the working precision has added to `x`, which is no part of the residual
    perturbations: tuple[Value, ...] = ()  # estimates of the error in `z`
    z_error: Value = None  # with those: a bound on it


def evaluate_candidate(engine: Engine, get_candidate: OfColumn) -> tuple[Value, Value, list[str]]:
    """Finds the candidate, its residuals and its scales.

    Returns its distance, which is NaN if anything is; the smallest relative term; and its perturbations' vectors.
    """
    for row in engine.rows():
        row.residual, row.max_term, row.correction = row.free_target, row.max_fixed_term, engine.system(0.0)
        row.slack_term = row.rounding = row.underflow = engine.working(0.0)
    distance, max_norm, nan_sum = ErrorNorm(engine), engine.reduction("max"), engine.reduction("sum")
    for column in engine.columns():
        found = get_candidate(engine, column)
        column.x = clip(found.x, column.lower, column.upper)
        column.reduced = found.z
        column.inverse_hessian = found.inverse_hessian
        column.distance, column.x_rounding = found.distance + 0.0 * found.x, found.rounding
        if found.perturbations:
            column.z_error = found.z_error
        perturbations = [f"perturbation_{index}" for index in range(len(found.perturbations))]
        for vector, perturbation in zip(perturbations, found.perturbations):
            setattr(column, vector, perturbation)
    for column in engine.columns():  # two short passes overlap better on a CPU than one long one
        x = column.x
        scaled = where(column.scale > 0.0, x * column.inverse_scale, 0.0)
        column.add_to("residual", -scaled)
        scales.add_terms(engine, column, scaled, max_norm)
        distance.add(column, column.distance)
        nan_sum.add(0.0 * (column.distance + column.scale))
        if engine.traits.has_unregularized:
            column.dual_residual = where(column.is_unregularized, column.distance, 0.0)
        if engine.traits.is_double_or_higher:  # the rows must hold for the answer as it is returned
            is_rounded = (engine.setting("has_single_output") > 0.0) & ~column.is_slack & (column.scale > 0.0)
            rounding = engine.single(x) - x
            column.add_to("rounding", where(is_rounded, rounding * column.inverse_scale, 0.0))
            nan_sum.add(where(is_rounded, 0.0 * rounding, 0.0))  # float32 may overflow
            column.scatter_reduce("underflow", "sum", term_size, where(is_rounded, column.inverse_scale, 0.0))
        else:
            column.add_to("rounding", column.x_rounding * engine.working(column.inverse_scale))
        if engine.traits.has_uneliminated:
            column.set_uneliminated("correction", 0.0)
    for column in engine.columns(slacks_only=True):
        column.add_to("slack_term", where(column.scale > 0.0, column.x * column.inverse_scale, 0.0))
    for row in () if engine.traits.is_double_or_higher else engine.rows():
        row.residual = row.residual + row.rounding
    min_relative_term = scales.compute_row_scales(engine, max_norm)
    return distance.value + nan_sum.value, min_relative_term, perturbations
