"""Sets far from the unit box. Each is built around a feasible point, or with a row that contradicts others."""

import zlib
from typing import NamedTuple

import numpy as np
import torch

DECADES = 24  # of boxes, and of scores


class Wide(NamedTuple):
    seed: int
    shape: str
    regularizer: str
    dtype: torch.dtype
    unit: int  # the power of ten of a middling variable
    box_decades: int
    score_decades: int
    row_decades: int
    sharpness: int  # the power of ten of a middling score, in the units in which 1 is mild
    infinite: float  # the share of bounds that are absent; under "binary" they are huge
    degenerate: float  # the share of bounds and inequalities that the feasible point meets exactly
    per_sample: bool
    conflict: bool
    linear_solver: str


def draw(rng):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    box_decades = pick(0, 0, 0, 6, 12, DECADES)
    spare = (DECADES - box_decades) // 2
    return Wide(
        seed=int(rng.integers(2**32)),
        shape=pick(*SHAPES),
        regularizer=pick("binary", "shannon", "euclidean"),
        dtype=pick(torch.float32, torch.float64),
        unit=pick(0, int(rng.integers(-spare, spare + 1))),
        box_decades=box_decades,
        score_decades=pick(0, 0, 0, 6, 12, DECADES),
        row_decades=pick(0, DECADES),
        sharpness=pick(-2, 0, 0, 1, 1, 2, 4),
        infinite=pick(0.0, 0.0, 0.3, 1.0),
        degenerate=pick(0.0, 0.0, 0.5),
        per_sample=pick(False, False, True),
        conflict=bool(rng.random() < 0.1),
        linear_solver="cg" if rng.random() < 0.03 else "auto",
    )


def _spread(rng, decades, size):
    return 10 ** (decades * (rng.random(size) - 0.5))


def _random_rows(rng, count, n):
    A = rng.integers(-2, 3, (count, n)) * 1.0 if rng.random() < 0.5 else rng.standard_normal((count, n))
    return A * (rng.random((count, n)) < rng.uniform(0.2, 1))


def _scattered(rng, decades):
    """Random rows, in which the variables have like terms or like coefficients."""
    n = rng.integers(2, 21)
    size = _spread(rng, decades, n)
    units = size if rng.random() < 0.7 else 1.0
    A_eq, A_le = (_random_rows(rng, count, n) / units for count in (rng.integers(min(n, 7)), rng.integers(1, 9)))
    return A_eq, A_le, size


def _shared(rng, decades):
    """Groups of different sizes, each with a row of its own. One or two variables of any size are in all the rows."""
    groups, members, shared = rng.integers(2, 6), rng.integers(1, 5), rng.integers(1, 3)
    size = np.r_[np.repeat(_spread(rng, decades, groups), members), _spread(rng, max(decades, 8), shared)]
    links = rng.choice([-1.0, 1.0], (groups, shared)) * _spread(rng, rng.choice([0, 12]), (groups, shared))
    A, equalities = np.c_[np.kron(np.eye(groups), np.ones(members)), links], rng.integers(groups + 1)
    return A[:equalities], A[equalities:], size


def _tiny(rng, decades):
    """A transport plan whose marginals span the decades. `build` leaves its box far wider than they are."""
    p, q = rng.integers(2, 6, 2)
    size = np.outer(*(_spread(rng, max(decades, 6) / 2, count) for count in (p, q))).ravel()
    A = np.r_[np.kron(np.eye(p), np.ones(q)), np.kron(np.ones(p), np.eye(q))]
    equalities = rng.choice([p, p + q])
    return A[:equalities], A[equalities:], size


def _chain(rng, decades):
    """Each variable is at least a multiple of the last; or it is a store, which an inflow of its own fills."""
    n = rng.choice([12, 24, 50, 200], p=[0.4, 0.35, 0.2, 0.05])
    size = 10 ** (decades * rng.choice([-1, 1]) * np.linspace(-0.5, 0.5, n))
    if rng.random() < 0.5:
        return np.zeros((0, n)), np.eye(n - 1, n) * size[1] / size[0] - np.eye(n - 1, n, 1), size
    stores = np.eye(n // 2 - 1, n // 2, 1) - np.eye(n // 2 - 1, n // 2) * size[2] / size[0]
    return np.kron(stores, [1, 0]) - np.kron(np.eye(n // 2 - 1, n // 2), [0, 1]), np.zeros((0, n)), size


SHAPES = dict(scattered=_scattered, shared=_shared, tiny=_tiny, chain=_chain)


def _box(rng, recipe, size):
    """The bounds, and the corner from which the feasible point is at most `size` away."""
    n = len(size)
    corner = size * (0.0 if recipe.shape == "tiny" else rng.choice([0.0, 0.0, -0.5, 1.0], n))
    if recipe.shape == "chain" and rng.random() < 0.5:
        corner = 0 * size
    lower, upper = corner, corner + (np.full(n, size.sum()) if recipe.shape == "tiny" else size)
    far = size * 10.0 ** rng.integers(3, 13) if recipe.regularizer == "binary" else np.inf
    absent = rng.random(n) < recipe.infinite
    if recipe.regularizer != "shannon" and recipe.shape != "tiny":
        lower = np.where(absent & (rng.random(n) < 0.5), -far, lower)
    return lower, np.where(absent, np.maximum(far, upper), upper), corner


def _scores(rng, recipe, size, lower, upper, count):
    """`theta` times the scores."""
    n = len(size)
    mild = rng.standard_normal((count, n)) * 10.0**recipe.sharpness * _spread(rng, recipe.score_decades, n)
    if recipe.regularizer == "binary":
        return mild / (upper - lower if rng.random() < 0.7 else 10.0**recipe.unit)
    size = size if rng.random() < 0.7 else 10.0**recipe.unit
    if recipe.regularizer == "euclidean":
        return mild * size
    return np.log(size) + np.where(np.isinf(upper), mild.clip(max=10), mild)  # or the answer would overflow


def build(recipe, count):
    """The case, `count` scores, `theta`, and the rows that follow from others. A long chain gets fewer scores."""
    rng = np.random.default_rng(zlib.crc32(repr(recipe[:-1]).encode()))
    A_eq, A_le, size = SHAPES[recipe.shape](rng, recipe.box_decades)
    size, n = size * 10.0**recipe.unit, len(size)
    count = count if n <= 25 and recipe.linear_solver == "auto" else max(count // 8, 4)
    lower, upper, corner = _box(rng, recipe, size)
    shares = rng.random((count if recipe.per_sample else 1, n))
    point = corner + size * np.where(rng.random(n) < recipe.degenerate, shares.round(), shares)
    b_eq, b_le = point @ A_eq.T, point @ A_le.T
    b_le += rng.random(len(A_le)) * (rng.random(len(A_le)) >= recipe.degenerate) * (np.abs(A_le) @ size) / 4
    if recipe.shape == "chain" and not corner.any():
        b_eq, b_le = 0 * b_eq, 0 * b_le
        lower[0] = max(lower[0], size[0] / 4) if len(A_le) else lower[0]
    implied = [len(A_le) + recipe.conflict + len(A_eq) - 1] if recipe.shape == "tiny" and not len(A_le) else []
    if recipe.conflict:  # asks the sum of two rows to be above its limit by a tenth of their terms
        A, b = np.r_[A_le, A_eq], np.c_[b_le, b_eq]
        rows = rng.integers(len(A), size=2)
        terms = (np.abs(A[rows]) @ (np.abs(corner) + size)).sum() + np.abs(b[:, rows]).sum(1) + 1e-30
        A_le, b_le = np.r_[A_le, -A[None, rows].sum(1)], np.c_[b_le, -b[:, rows].sum(1) - terms / 10]
    case = dict(lower=lower, upper=upper)
    for kind, A, b in (("eq", A_eq, b_eq), ("le", A_le, b_le)):
        units = _spread(rng, recipe.row_decades, len(A))
        case |= {f"A_{kind}": A * units[:, None], f"b_{kind}": (b if recipe.per_sample else b[0]) * units}
    theta = 10.0 ** rng.integers(-2, 3)
    return case, torch.tensor(_scores(rng, recipe, size, lower, upper, count) / theta).to(recipe.dtype), theta, implied
