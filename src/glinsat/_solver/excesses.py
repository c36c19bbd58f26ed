"""Decides the excess of a soft row whose price is 0, or too small to resolve.

It can then grow together with the row's slack or opposite excess at no cost, so the iterations leave both free. Any
positive price would put one of them on its bound, and the one-sided derivative by the price needs to know which.
"""

from glinsat._solver import constants
from glinsat._solver.primitives import INFINITY, Value, maximum, reciprocal, where
from glinsat._solver.protocol import Column, Engine
from glinsat._solver.scales import get_tie_tolerance
from glinsat._solver.system import update_where


def cancel_opposite_columns(engine: Engine) -> None:
    """Changes the results of the last check, in the user's units. It changes no row's value."""
    for _ in engine.if_any(engine.state.has_auxiliary):
        for row in engine.rows():
            row.positive_part = row.negative_part = engine.working(0.0)
        for column in engine.columns():
            column.removable = distance = where(_can_grow_alone(engine, column), column.x - column.lower, 0.0)
            scaled = distance * engine.working(column.inverse_scale)
            column.scatter_reduce("positive_part", "sum", lambda entry, value: maximum(entry * value, 0.0), scaled)
            column.scatter_reduce("negative_part", "sum", lambda entry, value: maximum(-entry * value, 0.0), scaled)
        for column in engine.columns():
            _cancel_column(engine, column, column.removable)


def _can_grow_alone(engine: Engine, column: Column) -> Value:
    row_count = column.gather_reduce("slack", "sum", lambda entry, _: where(entry == 0.0, entry, 1.0))
    is_half_line = (column.upper == INFINITY) & (column.lower > -INFINITY)
    return column.is_unregularized & (column.inverse_hessian > 0.0) & is_half_line & (row_count == 1.0)


def _cancel_column(engine: Engine, column: Column, distance: Value) -> None:
    """Where a row holds exactly, a price does not move `x`. So its slack stays free, or else both excesses."""
    sign = column.gather_reduce("slack", "sum", lambda entry, _: entry)
    positive, negative, is_inequality = (
        column.gather_reduce(name, "sum", lambda entry, value: where(entry == 0.0, 0.0, value))
        for name in ("positive_part", "negative_part", "is_inequality")
    )
    own, opposite = where(sign > 0.0, positive, negative), where(sign > 0.0, negative, positive)
    rounding = constants.FEW_ROUNDINGS * engine.traits.precision.epsilon * own
    tie = get_tie_tolerance(engine) * engine.state.answer_scale + rounding
    is_paired = (distance > 0.0) & (opposite > 0.0)
    is_active = is_paired & (own - opposite < where((is_inequality > 0.0) & (sign < 0.0), tie, -tie))
    x = column.lower + where(is_active, 0.0, distance * maximum(own - opposite, 0.0) * reciprocal(own))
    update_where(column, is_paired, dict(x=x, reduced=x, inverse_hessian=where(is_active, 0.0, column.inverse_hessian)))
