"""The reference's loops over samples, in double-double arithmetic.

A point is accepted by the optimality conditions alone: it is the regulariser's response to `z = theta c + A'y`, its
inequalities' duals have the right sign, and its rows hold to float64's rounding. So neither the duals that it starts
from nor the way that it is found can bias it.
"""

import math

import numpy as np

from tests.campaign.doubled import CANCELLED, add, compiled, divide, eliminated, factor, multiply, solve, times

BINARY, SHANNON, EUCLIDEAN = range(3)
ROUNDING = 4 * np.finfo(float).eps
DAMPINGS = (
    1e-19,
    1e-22,
    1e-19,
    1e-26,
)  # taken in turn: the first suits redundant rows, and the others nearly redundant ones
STEPS = 30  # for each damping


@compiled
def _respond(kind, z, lower, upper):
    """The variable as an exact anchor plus an offset, and its slope."""
    width = upper - lower
    if kind == BINARY:
        odds = math.exp(-abs(width * z.real))
        offset = width * odds / (1 + odds)
        slope = width * offset / (1 + odds)
        return (upper, -offset, slope) if z.real > 0 else (lower, offset, slope)
    if kind == SHANNON:
        offset = math.exp(z.real) * (1 + z.imag) if abs(z.real) < 200 else math.exp(min(z.real, 200.0))
        return (lower, offset, offset) if offset < width else (upper, 0.0, 0.0)
    if (z.real - lower) + z.imag < 0:
        return lower, 0.0, 0.0
    return (upper, 0.0, 0.0) if (z.real - upper) + z.imag > 0 else (z.real, z.imag, 1.0)


@compiled
def _rise(line, length):
    """The dual's derivative along `dz`, as a share of the one at the start.

    As much of it as `dead` may be rounding in `b`. That is damped, or the duals of redundant rows would run away.
    """
    kind, z, dz, lower, upper, anchors, offsets, slopes, ascent, damped, dead = line
    fall = min(length * damped, dead)
    for j in range(len(z)):
        move = length * dz[j].real
        anchor, offset, slope = _respond(kind, add(z[j], complex(move)), lower[j], upper[j])
        if slope > 0 and abs(slope - slopes[j]) < 1e-4 * slope and (kind != BINARY or abs(move) * abs(offset) < 1):
            fall += dz[j].real * move * (slope + slopes[j]) / 2  # a difference of offsets would be mostly rounding
        else:
            fall += dz[j].real * ((anchor - anchors[j]) + (offset - offsets[j]))
    return 1 - fall / ascent


@compiled
def _step_length(line, longest):
    """Newton's own step, or by bisection one that ends just short of the dual's top, beyond which it may be flat."""
    if longest >= 1 and abs(_rise(line, 1.0)) <= 0.1 and _rise(line, 0.5) >= 0.2:
        return 1.0
    short, long, length = 0.0, np.inf, min(1.0, longest)
    for _ in range(90):
        rise = _rise(line, length)
        if rise >= 1e-3 and (rise <= 1e-2 or length == longest):
            return length
        short, long = (length, long) if rise >= 1e-3 else (short, length)
        if long == np.inf:
            length = min(longest, length * max(2, length**0.5))
        elif short == 0:
            length = long * min(0.5, long)
        else:
            length = math.sqrt(short) * math.sqrt(long)
        if not short < length < long:
            break
    return long if long < np.inf else short


@compiled
def _newton(kind, A, columns, signed, b, lower, upper, scores, faintest, y, x, z, is_lazy):
    """Active-set Newton steps on the dual, in place. The first `signed` rows are inequalities, with `y <= 0`.

    If it `is_lazy`, it leaves alone each row that holds to rounding, and so stays near its start.
    """
    m, n = A.shape
    anchors, offsets, slopes = np.zeros(n), np.zeros(n), np.zeros(n)
    damping, sizes, active = np.zeros(m), np.zeros(m), np.zeros(m, np.bool_)
    for step in range(len(DAMPINGS) * STEPS):
        pulls = times(columns, y)
        for j in range(n):
            z[j] = add(scores[j], pulls[j])
            anchors[j], offsets[j], slopes[j] = _respond(kind, z[j], lower[j], upper[j])
            response = add(complex(anchors[j]), complex(offsets[j]))
            exponent = abs(z[j].real) * (upper[j] - lower[j]) if kind == BINARY else 0.0
            terms = abs(scores[j].real)
            for i in range(m):
                terms += abs(columns[j, i] * y[i].real)
            play = ROUNDING * abs(offsets[j]) * (1 + exponent) + 2 * CANCELLED * slopes[j] * terms
            # `exp` is only as good as float64, so within its rounding the last step's prediction stands.
            gap = add(x[j], -response).real
            if not abs(gap) <= play:
                x[j] = add(response, complex(math.copysign(play, gap)))
        residual, met, largest = times(A, x), True, 1e-50
        for j in range(n):
            largest = max(largest, abs(x[j].real) + faintest[j])
        objective = 1.0 if kind == BINARY else largest if kind == SHANNON else largest * largest
        for i in range(m):
            size = abs(b[i]) + 1e-100
            for j in range(n):
                size += abs(A[i, j]) * (abs(x[j].real) + (b[i] == 0) * faintest[j])
            residual[i] = add(complex(b[i]), -residual[i])
            active[i] = i >= signed or y[i].real < 0 or residual[i].real < -ROUNDING * size
            met &= not active[i] or abs(residual[i].real) <= ROUNDING * size
            if is_lazy and abs(residual[i].real) <= ROUNDING * size:
                residual[i] = 0
            sizes[i], damping[i] = size, DAMPINGS[step // STEPS] * size * size / objective
        if met:
            return True
        while True:
            dy, blocked = solve(factor(columns, slopes, damping, active), active, residual), -1
            for i in range(signed):
                blocked = i if y[i] == 0 and dy[i].real > 0 else blocked
            if blocked < 0:
                break
            active[blocked] = False
        ascent, damped, dead, longest = 0j, 0.0, 0.0, np.inf
        for i in range(m):
            ascent, damped = add(ascent, multiply(dy[i], residual[i])), damped + damping[i] * dy[i].real ** 2
            dead += abs(dy[i].real) * ROUNDING * sizes[i]
            if i < signed and dy[i].real > 0 and -y[i].real / dy[i].real < longest:
                longest, blocked = -y[i].real / dy[i].real, i
        if not 0 < ascent.real < np.inf:
            return False
        dz = times(columns, dy)
        length = _step_length((kind, z, dz, lower, upper, anchors, offsets, slopes, ascent.real, damped, dead), longest)
        exact = divide(-y[blocked], dy[blocked]) if length == longest else complex(length)
        for i in range(m):
            y[i] = add(y[i], multiply(exact, dy[i]))
            if i < signed and (y[i].real > 0 or (i == blocked and length == longest)):
                y[i] = 0
        for j in range(n):
            x[j] = add(x[j], multiply(complex(length * slopes[j]), dz[j]))
    return False


@compiled
def optima(kind, A, columns, signed, b, lower, upper, theta, scores, faintest, start, first):
    """`x`, `y`, `z` and whether they are optimal, for each sample.

    It starts from 0, unless `first` is 1, and failing that from `start`.
    """
    x, z = np.zeros(scores.shape, np.complex128), np.zeros(scores.shape, np.complex128)
    y, optimal = np.zeros(b.shape, np.complex128), np.zeros(len(b), np.bool_)
    sharpened = np.zeros(len(columns), np.complex128)
    for s in range(len(b)):
        for j in range(len(columns)):
            sharpened[j] = multiply(complex(theta), complex(scores[s, j]))
        for warm in range(first, 2):
            for i in range(len(A)):
                y[s, i] = warm * (min(start[s, i], 0) if i < signed else start[s, i])
            for j in range(len(columns)):
                x[s, j] = 0
            optimal[s] = _newton(
                kind, A, columns, signed, b[s], lower[s], upper[s], sharpened, faintest[s], y[s], x[s], z[s], first == 1
            )
            if optimal[s]:
                break
    return x, y, z, optimal


@compiled
def _linear_move(A, columns, slopes, factors, active, pull, shift, push):
    """The move in `x` when `z` changes by `pull`, the bounds by `shift`, and `b` by `push`."""
    move = np.zeros(len(columns), np.complex128)
    for j in range(len(move)):
        move[j] = add(complex(shift[j]), multiply(complex(slopes[j]), complex(pull[j])))
    residual = times(A, move)
    for i in range(len(A)):
        residual[i] = add(complex(push[i]), -residual[i])
    dz = times(columns, solve(factors, active, residual))
    for j in range(len(move)):
        move[j] = add(move[j], multiply(complex(slopes[j]), dz[j]))
    return move


@compiled
def largest_moves(A, columns, slopes, damping, active, pulls, shifts, pushes):
    """Each variable's largest move over several changes to the data, which are along the second axis."""
    largest = np.zeros(slopes.shape)
    for s in range(len(slopes)):
        factors = factor(columns, slopes[s], damping[s], active[s])
        for k in range(pulls.shape[1]):
            move = _linear_move(A, columns, slopes[s], factors, active[s], pulls[s, k], shifts[s, k], pushes[s, k])
            for j in range(len(move)):
                largest[s, j] = max(largest[s, j], abs(move[j].real))
    return largest


@compiled
def jacobians(A, columns, slopes, damping, active, upstream):
    """For `J = dx/dz`: `J upstream`, and the diagonal of `J`."""
    products, diagonals = np.zeros(slopes.shape), np.zeros(slopes.shape)
    shift, push, column = np.zeros(len(columns)), np.zeros(len(A)), np.zeros(len(A), np.complex128)
    for s in range(len(slopes)):
        factors = factor(columns, slopes[s], damping[s], active[s])
        move = _linear_move(A, columns, slopes[s], factors, active[s], upstream[s], shift, push)
        for j in range(len(columns)):
            if slopes[s, j] > 0:
                for i in range(len(A)):
                    column[i] = columns[j, i]
                part, leverage = eliminated(factors, active[s], column), 0j
                for i in range(len(A)):
                    if part[i] != 0:
                        leverage = add(leverage, divide(multiply(part[i], part[i]), factors[2][i]))
                diagonals[s, j] = slopes[s, j] * add(1 + 0j, multiply(complex(-slopes[s, j]), leverage)).real
                products[s, j] = move[j].real
    return products, diagonals
