"""What a method may ask of an engine.

A method is ordinary Python that is written for one problem (one block of one sample), as passes over its columns and
rows. The torch engine runs each pass once, on whole tensors. The compiled engines trace the same code into a kernel,
in which each pass is one fused loop. So branches on data go through `while_any`, `if_any` and `once_all`, and a value
that outlives a pass or such a branch is kept in `state`, a column, a row or a `Reduction`.

The linear algebra is the augmented system

    [ -(1 / weight + coupling)   A'                  ] [dv]   [-primal_rhs]
    [  A                         dual_regularization ] [dy] = [ residual  ]

Most columns are eliminated, as `dv = weight * (primal_rhs + A'dy)`. The analysis *keeps* the others as unknowns
beside the rows, so a vector over the rows also has an element for each uneliminated column.
"""

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, Protocol

from glinsat._solver.constants import SINGLE, Precision
from glinsat._solver.primitives import Value
from glinsat._solver.regularizers import Regularizer

Combine = Literal["sum", "max", "min"]
Term = Callable[[Value, Value], Value]  # of an entry of `A`, and of a row's or a column's value


class Traits(NamedTuple):
    """What is fixed when a method is traced. A flag that is False spares the kernel that feature's cost."""

    regularizer: Regularizer
    precision: Precision
    has_unregularized: bool = False  # some columns may have no regulariser
    has_uneliminated: bool = False
    has_metric: bool = False  # the arrays `diagonal` and `coupling` may be given
    has_long_rows: bool = False  # sums over a row would lose too much in float32
    has_caps: bool = False  # Shannon upper bounds may bind; only Newton's method needs telling

    @property
    def is_double_or_higher(self) -> bool:
        """Whether there are digits to spare for the checks that only hard sets need."""
        return self.precision is not SINGLE

    def describe(self, method: "Method") -> str:
        """What a compile notice calls the kernel."""
        return f"{method.__name__.replace('_', ' ')}, {self.regularizer.name}, {self.precision.name}"


class Row(Protocol):
    """A row during a pass. Any other attribute is an element of a vector that `state` declares."""

    index: Value  # an integer: its index in the block

    def __getattr__(self, vector: str) -> Value: ...

    def __setattr__(self, vector: str, value: Value) -> None: ...


class Column(Row, Protocol):
    """A column during a pass. A pass may read a row vector, or add to it, but not both."""

    is_slack: Value  # it comes after the scored columns
    is_unregularized: Value  # it has no regulariser; plain False without `has_unregularized`
    is_uneliminated: Value  # plain False without `has_uneliminated`

    def dot(self, rows: str) -> Value:
        """`sum_i A_ij rows_i`, in the vector's precision."""

    def add_to(self, rows: str, amount: Value) -> None:
        """`rows_i += A_ij amount`, in the vector's precision."""

    def gather_reduce(self, rows: str, combine: Combine, term: Term) -> Value:
        """Combines `term(A_ij, rows_i)` over the column's entries, from 0 (from infinity for `"min"`)."""

    def scatter_reduce(self, rows: str, combine: Combine, term: Term, amount: Value) -> None:
        """Combines `term(A_ij, amount)` into `rows_i`."""

    def coupled(self, columns: str) -> Value:
        """`sum_k coupling_jk columns_k`. The pass must not write that vector."""

    def assemble(self, weight: Value) -> None:
        """Gives the column's weight to the next `factor`."""

    def get_uneliminated(self, rows: str) -> Value:
        """An uneliminated column's element of a row vector. For any other column it is arbitrary."""

    def set_uneliminated(self, rows: str, value: Value) -> None:
        """Sets that element. Every vector that `solve` gets needs it, if there are uneliminated columns."""


class Reduction(Protocol):
    """A sum, largest or least value over one pass. A largest value starts from 0, and may lose NaN."""

    @property
    def value(self) -> Value: ...

    def add(self, value: Value) -> None: ...


class Engine(Protocol):
    """Arrays are the fields of a record in `tasks`. One that is None reads as zeros, and takes no stores."""

    traits: Traits
    state: Row  # one value or flag of each name for the whole problem

    def working(self, value: Value) -> Value:
        """In float32 or float64, as the precision says. A plain number or flag becomes an engine's value."""

    def double(self, value: Value) -> Value:
        """In float64."""

    def wide(self, value: Value) -> Value:
        """In the precision of duals and residuals: float64, or double-double in extended precision."""

    def system(self, value: Value) -> Value:
        """In the precision of the factor: the working one, or double-double in extended precision."""

    def single(self, value: Value) -> Value:
        """Rounded to float32."""

    def setting(self, name: str) -> Value:
        """A field of the call's settings, as a number in the working precision."""

    def columns(self, slacks_only: bool = False) -> Iterable[Column]: ...

    def rows(self) -> Iterable[Row]: ...

    def reduction(self, combine: Combine) -> Reduction:
        """Make it right before its pass. It is in the working precision."""

    def while_any(self, flag: str) -> Iterable[None]:
        """Repeats while that flag of `state` is set for any problem."""

    def if_any(self, mask: Value) -> Iterable[None]:
        """The body runs if any problem has the mask set. It must leave those without it unchanged."""

    def once_all(self, mask: Value) -> Iterable[None]:
        """The body runs if every problem has the mask set."""

    def constants(self) -> Iterable[None]:
        """A body that reads only the set's data, so problems that share that can share its results.

        Later code may read the vectors and state that it made, but not write them.
        """

    def load_sample(self, array_name: str) -> Value:
        """An array's one value for each sample, in float64."""

    def load_columns(self, array_name: str, vector: str, double: bool = False) -> None:
        """In the working precision, or float64. An array that covers only the scored columns gives the others 0."""

    def load_rows(self, array_name: str, vector: str) -> None:
        """In float64."""

    def load_matrix(self) -> None:
        """Reads `A` from the array `values` and, with `has_metric`, the array `coupling`."""

    def scale_matrix(self, rows: str, columns: str | None) -> None:
        """Multiplies `A` by these float64 vectors, and the coupling by `columns` on both sides.

        Until then, only float64 vectors may meet the matrix.
        """

    def store_columns(self, array_name: str, vector: str) -> None: ...

    def store_rows(self, array_name: str, vector: str) -> None: ...

    def find_sample_max(self, array_name: str, term: Callable[[Value], Value]) -> Value:
        """The largest `term` of the sample's elements, those of other blocks included. It starts from 0."""

    def load_report(self, array_name: str, field: int) -> Value:
        """A field of this problem's report, as an earlier stage left it."""

    def earlier_iterations(self) -> Value:
        """What earlier stages reported for this problem, or 0."""

    def report(self, status: Value, iterations: Value, violation: Value) -> None: ...

    def log(self, **measures: Value) -> None:
        """One line of the iteration log, on an engine that keeps one."""

    def begin_assembly(self) -> None:
        """Comes before each pass that calls `Column.assemble`."""

    def factor(self, dual_regularization: str, drop_dependent_rows: bool = False) -> None:
        """Factors the system. `inverse_pivot` in the formulas says how each pivot is guarded."""

    def solve(self, rows: str) -> None:
        """Replaces a right-hand side, in the system's precision, by the solution."""


Method = Callable[[Any], None]
