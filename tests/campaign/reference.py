"""The true answer for a batch, what rounding the data does to it, and the gradients that points near it have."""

import numpy as np
from scipy.special import expit

from tests import references
from tests.campaign import newton
from tests.campaign.newton import BINARY, EUCLIDEAN, ROUNDING, SHANNON

KINDS = dict(binary=BINARY, shannon=SHANNON, euclidean=EUCLIDEAN)
PROBES = 4  # random roundings of the data
VANISHED = 1e-12  # an answer this small beside the one without rows is 0, unless a row's `b` holds it there


class Reference:
    """`case` may have a right-hand side for each sample. `duals` are a second place for the search to start.

    Where rounding leaves the answer open, many points meet the conditions. `is_warm` asks for the one nearest to
    `duals`, and `is_loosened` for the one whose inequalities have a rounding more room.

    `implied` lists rows that follow from others. They are left out of derivatives, since rounding makes them differ.

    Attributes:
        x: The answer, for the samples that are `optimal`.
        scale: Each variable's width, or the size of the answer in a wider box.
        noise: How far each variable moves when all the data changes by float64's rounding.
    """

    def __init__(self, case, scores, theta, regularizer, duals=None, implied=(), is_warm=False, is_loosened=False):
        A_ub, b_ub, A_eq, b_eq, lower, upper = references.blocks(case)
        self.kind, self.theta, (count, self.n) = KINDS[regularizer], theta, scores.shape
        b_ub, b_eq, lower, upper = (np.broadcast_to(v, (count, v.shape[-1])) for v in (b_ub, b_eq, lower, upper))
        self.A, self.signed = np.vstack([A_ub, A_eq]), len(A_ub)
        limits = np.c_[b_ub, b_eq]
        if self.kind == BINARY:  # a slack is the variable `-a.x`, so that a huge `b` is only a bound
            least = np.minimum(A_ub * lower[0], A_ub * upper[0]).sum(1)
            lower, upper = np.c_[lower, -b_ub], np.c_[upper, np.maximum(-least, -b_ub)]
            self.A, self.signed, b_ub = np.c_[self.A, np.eye(len(self.A), len(A_ub))], 0, 0 * b_ub
        self.A, self.columns = np.array(self.A, order="C"), np.array(self.A.T, order="C")
        self.b, self.lower, self.upper = (np.array(v, order="C") for v in (np.c_[b_ub, b_eq], lower, upper))
        self.width, self.scores = self.upper - self.lower, self._padded(scores)
        self.counted = ~np.isin(np.arange(len(self.A)), implied)

        unconstrained = self._size_without_rows()
        narrowest = np.where(self.width > 0, self.width, np.inf).min(1, keepdims=True) if self.kind else np.inf
        self.faintest = 1e-18 * np.minimum(self.width, np.minimum(unconstrained, narrowest))
        self.start = start = np.zeros_like(self.b) if duals is None else np.array(theta * duals, order="C")
        everyone = np.arange(count)
        *point, self.optimal = self._optima(everyone, self.b, self.scores, start, int(is_warm))
        if is_loosened:
            room = 2 * ROUNDING * (np.abs(point[0].real) @ np.abs(self.columns) + np.abs(self.b))
            self.b = self.b + np.nan_to_num(room) * (np.arange(len(self.A)) < self.signed)
            *point, self.optimal = self._optima(everyone, self.b, self.scores, start, int(is_warm))
        self._x, self.y, self.z = (np.where(self.optimal[:, None], v.real, 0) for v in point)
        self.x = self._x[:, : self.n]
        size = np.abs(self.x).max(1, keepdims=True)
        held = ((np.abs(self.x @ self.columns[: self.n]) > np.abs(limits) / 2) & (limits != 0)).any(1, keepdims=True)
        fallback = np.maximum(unconstrained, (self.kind == EUCLIDEAN) * np.abs(theta * scores).max(1, keepdims=True))
        size = np.where(held | (size > VANISHED * unconstrained), size, fallback)
        self.scale = np.minimum(self.width[:, : self.n], size)

        magnitude = np.abs(self._x) + self.faintest
        terms, floored = np.abs(self._x) @ np.abs(self.columns), magnitude @ np.abs(self.columns)
        self.row_size = np.where(self.b == 0, floored, terms + np.abs(self.b)) + 1e-100
        largest = (magnitude[:, None] * (self.A != 0)).max(2, initial=1e-50)
        self.damping = 1e-36 * self.row_size**2 / largest**self.kind  # below what any rounding can show
        self.z_terms = np.abs(theta * self.scores) + np.abs(self.y) @ np.abs(self.A)
        self.z_noise = ROUNDING * self.z_terms
        self.noise = self._noise()[:, : self.n]

    def _optima(self, samples, b, scores, start, first=0):
        lower, upper, faintest = self.lower[samples], self.upper[samples], self.faintest[samples]
        problem = self.kind, self.A, self.columns, self.signed, b, lower, upper, float(self.theta)
        x, y, z, optimal = newton.optima(*problem, scores, faintest, start, first)
        play = VANISHED * np.minimum(upper - lower, np.abs(x.real).max(1, keepdims=True)) + ROUNDING * np.abs(x.real)
        is_inside = (x.real >= lower - play) & (x.real <= upper + play)  # with huge duals, rounding may leave the box
        outside, sizes = np.abs(x.real - x.real.clip(lower, upper)), np.abs(self.columns)
        is_harmless = outside @ sizes <= 1e-6 * ((np.abs(x.real) + faintest) @ sizes + np.abs(b))  # to the rows
        return x, y, z, optimal & is_inside.all(1) & (is_harmless | (b == 0)).all(1)

    def solve_again_with_rounded_data(self, samples):
        """Widens these samples' `noise` by what linearising misses, such as a row that rounding frees. It is slow."""
        rng, samples = np.random.default_rng(0), np.repeat(samples, PROBES)
        b, scores = self.b[samples], self.scores[samples]
        signs = np.resize([1.0, -1.0], (len(samples), 1))  # each change is tried both ways
        pushes, pulls = (np.repeat(rng.choice([-2, 2], v[::2].shape), 2, 0) * signs * ROUNDING for v in (b, scores))
        b, scores = b + pushes * self.row_size[samples], scores + pulls * self.z_terms[samples] / self.theta
        x, _, _, optimal = self._optima(samples, b, scores, self.y[samples])
        np.maximum.at(self.noise, samples, np.where(optimal[:, None], np.abs(x.real[:, : self.n] - self.x[samples]), 0))

    def solve_again_towards(self, samples, x, reach):
        """The same, for the rounding of `b` that would best explain another answer `x`, or its entries beyond `reach`.

        Beyond it the set may be empty, so random roundings can miss it. The search starts from that answer's duals.
        """
        far, whole = (
            self._padded(np.where(np.abs(x - self.x) > least, x - self.x, 0))[samples] @ self.columns
            for least in (reach, 0)
        )
        limit, last_bit = 2 * ROUNDING * self.row_size[samples], np.spacing(np.abs(self.b[samples]))
        moved = 0
        for change in (far, far + np.sign(far) * last_bit, whole):  # `b` may round back either way
            b = self.b[samples] + change.clip(-limit, limit)
            found, _, _, optimal = self._optima(samples, b, self.scores[samples], self.start[samples], first=1)
            moved = np.maximum(moved, np.where(optimal[:, None], np.abs(found.real[:, : self.n] - self.x[samples]), 0))
        self.noise[samples] += moved

    def is_certified(self, x, reach):
        """Whether `x` is within `reach` of a point that meets the optimality conditions for a rounding of `b`.

        It holds where the change in `b` that explains `x` is below the last bit of `b`, which no search can represent.
        The point is the minimiser for `duals`, after Newton steps on single rows, the shortest first.
        """
        y, columns, lower, upper = (v.astype(np.longdouble) for v in (self.start, self.columns, self.lower, self.upper))
        is_inequality, samples = np.arange(len(self.A)) < self.signed, np.arange(len(y))
        for _ in range(len(self.A) + 1):
            z = np.longdouble(self.theta) * self.scores + y @ columns.T
            if self.kind == BINARY:
                point = lower + (upper - lower) * expit((upper - lower) * z)
                slope = (point - lower) * (upper - point)
            else:
                point = (z if self.kind == EUCLIDEAN else lower + np.exp(z.clip(max=1e3))).clip(lower, upper)
                slope = (point - lower if self.kind == SHANNON else point > lower) * (point < upper)
            residual, size = self.b - point @ columns, np.abs(point) @ np.abs(columns) + np.abs(self.b)
            is_met = np.where(is_inequality & (y == 0), -residual, np.abs(residual)) <= 2 * ROUNDING * size
            is_optimal = (is_met & ~(is_inequality & (y > 0))).all(1)
            steps = np.where(is_met, np.inf, residual / (slope @ columns**2 + 1e-300))
            rows = np.abs(steps).argmin(1)
            y[samples, rows] += np.where(is_met.all(1), 0, steps[samples, rows])
        return is_optimal & (np.abs(x - point[:, : self.n]) <= reach).all(1)

    def _padded(self, values):
        return np.array(np.pad(values, ((0, 0), (0, len(self.columns) - self.n))), float, order="C")

    def _size_without_rows(self):
        z, lower, upper = (v[:, : self.n] for v in (self.theta * self.scores, self.lower, self.upper))
        if self.kind == BINARY:
            return (upper - lower).max(1, keepdims=True)
        free = z if self.kind == EUCLIDEAN else lower + np.exp(z.clip(max=100))
        return np.abs(free.clip(lower, upper)).max(1, keepdims=True) + 1e-100

    def _with_slacks(self, reach):
        return np.c_[reach, reach @ np.abs(self.columns[: self.n, : len(self.columns) - self.n])]

    def _slopes(self, reach, z_noise):
        """The least and the greatest `dx_j/dz_j` that a variable has within `reach` of its value."""
        z, width = self.z, self.width
        if self.kind == BINARY:
            near = (width * expit(-width * np.abs(z)) - reach).clip(0)
            far = np.minimum(width * expit(-width * (np.abs(z) - z_noise).clip(0)) + reach, width / 2)
            return near * (width - near), far * (width - far)
        if self.kind == SHANNON:
            low, high = (np.exp((z + sign * z_noise).clip(max=200)) for sign in (-1, 1))
            offset = self._x - self.lower  # `z` may have lost every digit to huge duals
            least = (offset - reach).clip(0) * (offset + reach < width)
            return least, np.minimum(high + reach, width) * (low - reach < width)
        depth = np.minimum(z - self.lower, self.upper - z)
        return 1.0 * (depth > reach), 1.0 * (depth >= -reach - z_noise)

    def _active(self, reach, slopes):
        """The rows that may bind at a point within `reach`, and those that must."""
        equality = np.arange(len(self.A)) >= self.signed
        tight = self.b - self._x @ self.columns <= reach @ np.abs(self.columns) + 2 * ROUNDING * self.row_size
        pull = np.abs(self.y[..., None] * self.A) * slopes[:, None]
        pulling = (pull > (reach + slopes * self.z_noise)[:, None]).any(2)
        return (equality | tight) & self.counted, (equality | pulling) & self.counted

    def _typical_slopes(self):
        return (self.width[:, : self.n] * self.scale, self.scale, np.ones_like(self.scale))[self.kind]

    def _noise(self):
        """By linearising twice: as the point is, and with variables that sit on bounds a little free to leave them."""
        rng, nothing = np.random.default_rng(0), np.zeros_like(self.z)
        bounds = np.abs(self._x) if self.kind == EUCLIDEAN else np.abs(self._x) + np.abs(self._anchors())
        sizes = self.z_noise, ROUNDING * bounds, ROUNDING * self.row_size
        changes = [size[:, None] * rng.standard_normal((PROBES, size.shape[1])) for size in sizes]
        slopes = self._slopes(nothing, nothing)[1]
        freed = self._slopes(self._with_slacks(VANISHED * self.scale), self.z_noise)[1]
        freed = freed + VANISHED * self._padded(self._typical_slopes())
        moves = [
            newton.largest_moves(self.A, self.columns, d, self.damping, active, *changes)
            for d, active in zip((freed, slopes), self._active(nothing, slopes))
        ]
        return np.maximum(*moves)

    def _anchors(self):
        """The bounds from which an entropy measures."""
        return np.where(self.z > 0, self.upper, self.lower) if self.kind == BINARY else self.lower

    def balanced(self, upstream):
        """`upstream` in units in which every variable matters alike to the gradient."""
        return upstream / np.sqrt(self._typical_slopes()).clip(1e-25)

    def gradient(self, upstream, reach, min_scale=0.0):
        """The middle and the radius of the gradients of `upstream . x` at points within `reach`, and their scale.

        The Jacobian is symmetric, and grows with each slope and as rows are dropped. So at all those points it lies
        between two matrices, and Cauchy and Schwarz's inequality on their difference gives the radius.
        """
        reach, padded = self._with_slacks(reach), self._padded(upstream)
        slopes = self._slopes(reach, self.z_noise)
        (low, low_diagonal), (high, high_diagonal) = (
            newton.jacobians(self.A, self.columns, d, share * self.damping, active, padded)
            for d, share, active in zip(slopes, (1e-30, 1), self._active(reach, slopes[1]))  # damping adds to it too
        )
        spread = np.abs(((high - low) * padded).sum(1, keepdims=True))
        radius = np.sqrt(np.abs(high_diagonal - low_diagonal)) * np.sqrt(spread) / 2
        radius = np.maximum(radius, np.abs(high - low) / 2)  # it is never less, unless `spread` has cancelled
        typical = np.maximum(self._typical_slopes(), min_scale if self.kind == SHANNON else 0.0)
        scale = np.sqrt(typical * (typical * upstream**2).sum(1, keepdims=True))
        own = np.sqrt(np.abs(low_diagonal * (low * padded).sum(1, keepdims=True)))[:, : self.n]
        scale = np.maximum(scale, own)  # a small answer in the middle of a wide box can have a large gradient
        return tuple(self.theta * v[:, : self.n] for v in ((low + high) / 2, radius, scale))
