"""The records that a method reads and writes. An array is contiguous, with one row for each sample or one for all."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from glinsat._solver.primitives import Value, maximum, where
from glinsat._solver.protocol import Method, Traits
from glinsat._status import Status

Array = Any  # or None, where that is allowed

# The columns of a report: the one small array in which a method describes each block of each sample.
STATUS, ITERATIONS, VIOLATION, BACKEND = range(4)
REPORT_WIDTH = 4


def merge_statuses(first: Value, second: Value) -> Value:
    """A sample's status from those of two blocks. One that the data explains outranks the solver's own."""
    merged = maximum(first, second)
    for status in map(float, (Status.INFEASIBLE, Status.INVALID_INPUT)):
        merged = where((first == status) | (second == status), status, merged)
    return merged


class Problem(NamedTuple):
    """The standard form `A x = rhs, lower <= x <= upper`, slacks last. A row with `rhs = +inf` is absent.

    All but the scores are float64. The warm start is an earlier result's `dual` and `reduced`; the centre is the
    same pair for scores of 0 and a `theta` of 1.
    """

    scores: Array
    theta: Array
    values: Array
    rhs: Array
    lower: Array
    upper: Array
    warm_dual: Array = None
    warm_reduced: Array = None
    diagonal: Array = None  # of the metric, for each scored column
    coupling: Array = None  # the metric's entries below its diagonal
    rounding: Array = None  # the unit roundoff of each entry of `rhs`, added to `Settings.rounding`
    null_eigenvalue: Array = None  # of the metric with a unit diagonal: those up to it count as 0
    centre_dual: Array = None
    centre_reduced: Array = None


class Result(NamedTuple):
    """`reduced` is `c + A'y`, less the metric's coupling over `theta`. For a column with no regulariser it is instead
    `x + theta (c + A'y)`, which gives `x` when clipped, and its `weight` is infinite unless a bound is active.
    For an unbounded problem, `reduced` is the certificate.

    A weight of 0 is given as minus the `mark` of the precision that solved the problem. The variables that bounds
    hold may leave rows too ill-conditioned for a coarser one, so the derivative does not trust that either.
    """

    x: Array  # for the scored columns
    dual: Array  # float64; for an infeasible problem, the certificate
    reduced: Array
    weight: Array  # the derivative of `x` by its reduced score
    report: Array  # float32, with REPORT_WIDTH values for each block


class Settings(NamedTuple):
    tol: float = 0.0
    max_iter: float = 0.0  # over this and all earlier stages
    rounding: float = 0.0  # the unit roundoff of the dtype that all of `rhs` came in
    has_single_output: bool = False  # `x` is returned in float32
    has_warm_start: bool = False
    has_centre: bool = False
    is_careful: bool = False  # a cautious start, the full test on every iteration, and certificates
    is_last: bool = False
    stalls_if_undecided: bool = False  # see `probed_refinement`
    has_linear_variables: bool = False  # in a derivative, any column may have an infinite weight
    mask_ratio: float = 0.0  # see `retries`
    max_search_time: float = 0.0  # for one sample, by the active-set method's estimate; 0 is no limit


class DualProblem(NamedTuple):
    """For APDAGD: `A x = b, 0 <= x <= width`. It works on `x / width`, so `values` holds `A diag(width)`."""

    z: Array  # theta width c
    theta: Array
    values: Array
    rhs: Array
    budget: Array  # iterations
    smoothness: Array  # the first guess at it, which autograd must not follow


class DualResult(NamedTuple):
    position: Array  # x / width
    dual: Array  # for an infeasible sample, the certificate
    report: Array


class NormalProblem(NamedTuple):
    """Find `multiplier` and `step` with `(1 / weight + coupling) step + A' multiplier = direction, A step = target`.

    `direction` and `step` may leave out the slacks, whose direction is then 0.
    """

    weight: Array
    direction: Array
    target: Array
    values: Array
    rhs: Array  # only to tell which rows are absent
    coupling: Array = None
    box_lower: Array = None  # the bounds, where the weights scale with their widths
    box_upper: Array = None


class NormalResult(NamedTuple):
    multiplier: Array
    step: Array
    report: Array


# The arrays that describe the set. Where the samples share all of these, they share `Engine.constants` too.
SET_ARRAYS = "upper", "lower", "values", "rhs", "diagonal", "coupling", "rounding", "centre_dual", "centre_reduced"

# Stored solutions hold indices in this list, so a new name goes at its end.
BACKENDS = (
    "torch-cholesky",
    "torch-cg",
    "torch-apdagd",
    "numba-cholesky",
    "cuda-cholesky",
    "numba-apdagd",
    "numba-active-set",
    "numba-sinkhorn",
)


@dataclass(frozen=True, eq=False)
class Task:
    """A method that is ready for an engine. It is run on its input arrays and then its output arrays, report last."""

    method: Method
    array_names: tuple[str, ...]
    traits: Traits
    backend_index: int  # its name's index in `BACKENDS`
    effort: float = 1.0  # its iterations, in units of the interior-point method's
