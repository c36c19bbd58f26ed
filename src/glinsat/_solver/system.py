"""A column's part in the augmented system, whether it is eliminated or not. `protocol` has the system."""

from glinsat._solver.primitives import INFINITY, Value, where
from glinsat._solver.protocol import Column, Engine


def eliminate_column(engine: Engine, column: Column, rows: str, weight: Value, primal_rhs: Value) -> Value:
    """Returns the move that the rows must offset. An uneliminated column's `primal_rhs` goes into `rows` instead."""
    if engine.traits.has_uneliminated:
        column.set_uneliminated(rows, -primal_rhs)
    return where(column.is_uneliminated, 0.0, engine.system(weight) * primal_rhs)


def recover_move(engine: Engine, column: Column, rows: str, weight: Value, primal_rhs: Value, dz: Value) -> Value:
    """`dv`, once `rows` holds the solution. `dz` is the column's product with it."""
    move = weight * (dz + primal_rhs)
    return (
        where(column.is_uneliminated, column.get_uneliminated(rows), move) if engine.traits.has_uneliminated else move
    )


def regularize_for_uneliminated(engine: Engine, column: Column, weight: Value) -> None:
    """Dual regularisation. A row that goes before its uneliminated columns may have nothing else on its diagonal."""
    if engine.traits.has_uneliminated:
        amount = where(column.is_uneliminated, engine.traits.precision.uneliminated_fraction * weight, 0.0)
        column.scatter_reduce("dual_regularization", "sum", lambda entry, value: entry * entry * value, amount)


def summed(engine: Engine, value: Value) -> Value:
    """In a precision that suits a sum over a row."""
    return engine.wide(value) if engine.traits.has_long_rows else engine.system(value)


def term_size(entry: Value, value: Value) -> Value:
    return abs(entry * value)


def get_nonzero_term_size(entry: Value, value: Value) -> Value:
    size = abs(entry * value)
    return where(size > 0.0, size, INFINITY)


def get_pseudorandom_value(engine: Engine, index: Value) -> Value:
    """In [-1, 1], and the same on every call. The cubic breaks the sequence's linear relations, which a grid shares."""
    uniform = engine.working((index * 648055 + 250000) & (2**20 - 1)) / 2**19 - 1.0
    return uniform * (4.0 * uniform * uniform - 3.0)


def get_max_relative_entry(column: Column, sizes: str) -> Value:
    """The largest fraction of a row's size by which a unit of this column moves that row."""
    return column.gather_reduce(sizes, "max", lambda entry, size: abs(entry) / size)


def update_where(column: Column, condition: Value, values: dict[str, Value]) -> None:
    """Sets the named vectors where `condition` holds."""
    for name, value in values.items():
        setattr(column, name, where(condition, value, getattr(column, name)))
