"""Every tuning constant of the methods. All are pure numbers, so that a change of units changes no decision."""

import math
from typing import NamedTuple


class Precision(NamedTuple):
    """The arithmetic of one stage, and the constants that follow from it."""

    name: str
    epsilon: float  # the max relative error of one rounding of a variable
    dual_epsilon: float  # the same for a reduced score
    tiny: float  # keeps divisors above zero
    huge: float  # the max magnitude of a scaled bound or score: the product of two does not overflow
    min_fraction: float  # of a distance to a bound or of the barrier, so that no quotient or product underflows
    pivot_fraction: float  # the relative rounding of a pivot; adding it spares redundant rows a presolve
    uneliminated_fraction: float  # of the uneliminated columns' part of the diagonal, so that a row can go before them
    max_free_weight: float  # the weight of a free unregularised variable, in units of a regularised variable's
    backward_error: float  # of a row's terms: the residual that may remain after refinement
    step_tolerance: float  # of a derivative: the size of its last refinement
    max_stalled_iterations: float  # without progress, before the next stage takes over
    cg_steps: int  # of one solve by conjugate gradients

    @property
    def refinements(self) -> int:
        """One for each decimal digit: a solve that gains less than that is better left to the next precision."""
        return int(-math.log10(self.dual_epsilon))

    @property
    def mark(self) -> float:
        """Negated, it stands for a weight of 0 in this precision's results. It grows with the precision."""
        return SMALLEST_SINGLE * (SINGLE, DOUBLE, EXTENDED).index(self)


# fmt: off
SINGLE = Precision(
    "float32", epsilon=2.0**-24, dual_epsilon=2.0**-24, tiny=1e-30, huge=1e15, min_fraction=1e-18,
    pivot_fraction=2e-7, uneliminated_fraction=1e-4, max_free_weight=1e4,
    backward_error=4e-6, step_tolerance=1e-4, max_stalled_iterations=12.0, cg_steps=400,
)
DOUBLE = Precision(
    "float64", epsilon=2.0**-53, dual_epsilon=2.0**-53, tiny=1e-200, huge=1e60, min_fraction=1e-130,
    pivot_fraction=1e-14, uneliminated_fraction=1e-10, max_free_weight=1e7,
    backward_error=1e-12, step_tolerance=1e-9, max_stalled_iterations=30.0, cg_steps=5000,
)
EXTENDED = DOUBLE._replace(
    name="extended", dual_epsilon=2.0**-104, pivot_fraction=1e-29, uneliminated_fraction=1e-20, max_free_weight=1e10,
    step_tolerance=1e-12,
)
# fmt: on

# Floating-point arithmetic.
SMALLEST_SINGLE = 1.2e-38  # what float32 output loses to underflow
SMALLEST_FACTOR = DOUBLE.tiny**0.5  # a product of two such numbers is still above `tiny`
SATURATED = -math.log(SINGLE.tiny)  # a sigmoid this far out is 0 or 1, and further out it is subnormal and slow
NULL_EIGENVALUE = DOUBLE.backward_error  # of a metric with a unit diagonal: no refined solve tells it from 0
LONG_ROW = 512  # terms of the longest sum that is left in float32, and so its max error in roundings

# The termination criteria, besides `backward_error` and `step_tolerance`.
GUARANTEED_ERROR = 10.0  # times `tol` and a variable's scale: the max error that the manual states for `SOLVED`
SMALL_FRACTION = 1e-3  # a quantity below this fraction of its typical size is negligible
CHANCE_TERM_COUNT = 100.0  # the smallest of more terms than this is smaller by chance, in proportion to their count
FEW_ROUNDINGS = 8.0  # in units of epsilon: the error of a short computation
MANY_ROUNDINGS = LONG_ROW**0.5  # the same for a sum over a row or a column, whose errors add as a random walk
ROUNDINGS_OF_B = 4.0  # in units of its dtype's rounding: how far `b` may move, as a softmax rounds several times

# Both second-order methods.
OUTLIER_RATIO = 1e4  # a score this far above the others is a mask, and such a bound or `b` stands for no limit
PATH_LENGTH_RATIO = 30.0  # a dual step or a dual is short beside a path this many times as long
PROGRESS = 0.5  # a measure makes progress when it falls to this fraction, as the residual does in a step this long
MAX_FAILED_CHECKS = 3.0  # of a termination criterion with no progress, before the next stage takes over

# Newton's method.
INITIAL_MEAN_SCORE = 1.6  # the mean magnitude that the scaled scores start from; the method converges at once there
CONTINUATION_GROWTH = 1.8  # their growth at each iteration, until they are whole
NEWTON_REGULARIZATION = 1e-2  # times `tol` and the row's scale, added to its pivot, so that no saturated row stalls
FORCED_REGULARIZATION = 0.1  # the same where the rows force variables to bounds, which makes more rows redundant
MAX_DECAY = 30.0  # by which one step may shrink a distance to a bound; more overshoots, as there is no line search
MAX_EXTRA_GROWTH = 0.01  # of a variable's range: what a step may add to the linear one, which is all that rows offset
SECANT_FRACTION = (
    1 / 3
)  # of `primal_rhs`, at which the weight is taken; the duals' step cancels some of the secant's 1/2
MAX_SECANT_FACTOR = 2.0  # by which that may change the weight, as it is only a first-order estimate
CAP_FADING = 10.0  # of a variable's weight, for each unit of the multiplier of its Shannon upper bound
SHARP_SCORE = -math.log(SINGLE.epsilon)  # a scaled score this large saturates its variable, to float32's rounding

# The interior-point method.
INDICATOR_MARGIN = 0.1  # of the distance to a bound: a predictor that leaves or removes less has decided that bound
MAX_STEP_RATIO = 200.0  # by which one step may shrink a distance or a multiplier, or raise the barrier
CUT_STEP = 0.9  # of the way to a bound that cuts the step short; more lets iterates cycle between two bounds
MAX_STAGE_ITERATIONS = 200.0  # of any stage but the last, so that linear convergence cannot use all of `max_iter`
WARM_MARGIN = 0.1  # of the scores' relative change: how far a warm start moves in from the bounds
RELAXATION = 0.8  # of a row's tolerance: its max residual, on a set that is proved to need one
RELAXATION_MARGIN = 100.0  # times the proved need, which certificates understate; and times the scores, for its dual

# The active-set method.
ACTIVE_SET_SOLVES = 3  # one, and two refinements: rows that need more are too ill-conditioned for their Gram matrix
FIRST_QUOTA = 8  # the first round adds one row for this many free dimensions, since few of those are dropped again
ROWS_FOR_A_TRY = 192  # checking this many rows costs as much as trying to add one more
QUOTA_GROWTH = 2  # each later round may add this many times the rows that the last one gained

# APDAGD.
CERTIFICATE_INTERVAL = 32.0  # iterations between searches for a certificate
LINE_SEARCH_ROUNDINGS = 20.0  # the paper's `delta`, of ten machine epsilons: with one, float32 stalls
