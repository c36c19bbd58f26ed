"""Recipes for degenerate and barely feasible sets, and the verdict on a recipe of this kind or a wide one."""

import zlib
from typing import NamedTuple

import numpy as np
import scipy.optimize
import torch
from hypothesis import strategies as st

from tests import references
from tests.campaign import judge as rule
from tests.campaign import wide

SAMPLES = 16
FAULTS = rule.FAULTS


class Recipe(NamedTuple):
    seed: int
    variables: int
    equalities: int
    inequalities: int
    integral: bool
    width_decades: int
    row_decades: int
    at_bounds: float  # the share of the witness's entries that sit on a bound
    tight: float  # the share of the inequalities that it meets exactly
    dependent: bool
    edge: int | None  # adds a row that cuts 10^edge short of the set's far side, or beyond it
    beyond: bool
    theta: float
    tied: bool
    dtype: torch.dtype
    regularizer: str


CHOICES = dict(
    seed=range(2**31 - 1),
    variables=range(1, 25),
    equalities=range(9),
    inequalities=range(11),
    integral=[False, True],
    width_decades=[0, 0, 2, 6],
    row_decades=[0, 6],
    at_bounds=[0.0, 0.5, 1.0],
    tight=[0.0, 0.5, 1.0],
    dependent=[False, True],
    edge=[None] * 10 + list(range(-10, 0)),
    beyond=[False, True],
    theta=[10.0**power for power in range(-3, 6)],
    tied=[False, True],
    dtype=[torch.float32, torch.float64],
    regularizer=["binary", "binary", "binary", "shannon", "euclidean"],
)


def draw(rng):
    """A wide recipe, or one time in three a degenerate one."""
    if rng.random() < 1 / 3:
        return Recipe(**{name: choices[rng.integers(len(choices))] for name, choices in CHOICES.items()})
    return wide.draw(rng)


recipes = st.builds(
    Recipe,
    seed=st.integers(0, 2**32 - 1),
    variables=st.integers(1, 24),
    equalities=st.integers(0, 8),
    inequalities=st.integers(0, 10),
    integral=st.booleans(),
    width_decades=st.sampled_from([0, 0, 2, 6]),
    row_decades=st.sampled_from([0, 6]),
    at_bounds=st.sampled_from([0.0, 0.5, 1.0]),
    tight=st.sampled_from([0.0, 0.5, 1.0]),
    dependent=st.booleans(),
    edge=st.none() | st.integers(-10, -1),
    beyond=st.booleans(),
    theta=st.sampled_from([10.0**power for power in range(-3, 6)]),
    tied=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    regularizer=st.sampled_from(["binary", "binary", "binary", "shannon", "euclidean"]),
)


def build(recipe, samples=SAMPLES):
    """The case and a batch of scores."""
    rng, n = np.random.default_rng(zlib.crc32(repr(recipe).encode())), recipe.variables
    width = 10 ** (recipe.width_decades * (rng.random(n) - 0.5))
    lower = width * rng.choice([0.0, 0.0, -0.5, -1.0, 1.0], n)
    witness = lower + width * np.where(rng.random(n) < recipe.at_bounds, rng.integers(2, size=n), rng.random(n))

    def rows(count):
        A = rng.integers(-2, 3, (count, n)) * 1.0 if recipe.integral else rng.standard_normal((count, n))
        A *= rng.random((count, n)) < rng.uniform(0.2, 1)
        if recipe.dependent and count > 1:
            A[-1] = rng.integers(-2, 3, count - 1) @ A[:-1]
        return A * 2.0 ** np.round(3.3 * recipe.row_decades * (rng.random((count, 1)) - 0.5))

    A_eq, A_le = rows(recipe.equalities), rows(recipe.inequalities)
    loose = rng.random(len(A_le)) * (rng.random(len(A_le)) >= recipe.tight) * (np.abs(A_le) @ width) / 4
    case = dict(
        A_eq=A_eq, b_eq=A_eq @ witness, A_le=A_le, b_le=A_le @ witness + loose, lower=lower, upper=lower + width
    )
    if recipe.edge is not None:
        direction = rng.standard_normal(n) / width
        farthest = references.highs_vertex(case, direction)
        if farthest.success:
            shift = 10.0**recipe.edge * (1 if recipe.beyond else -1)
            case |= dict(A_ge=direction[None], b_ge=np.array([direction @ farthest.x + shift]))
    scores = rng.standard_normal((samples, n))
    return case, torch.tensor(scores.round() if recipe.tied else scores).to(recipe.dtype)


def least_violation(case):
    """By HiGHS: the least possible worst violation, as a share of the most that each row's terms can be."""
    A_ub, b_ub, A_eq, b_eq, lower, upper = references.blocks(case)
    A, b = np.vstack([A_ub, A_eq, -A_eq]), np.r_[b_ub, b_eq, -b_eq]
    size = np.abs(b) + (np.abs(A) * np.maximum(-lower, upper)).max(1, initial=0) + 1e-300
    A, b = A * (upper - lower) / size[:, None], (b - A @ lower) / size
    options = dict(primal_feasibility_tolerance=1e-10, dual_feasibility_tolerance=1e-10)
    cost, bounds = np.r_[0 * lower, 1], [(0, 1)] * len(lower) + [(0, None)]
    found = scipy.optimize.linprog(cost, np.c_[A, -np.ones(len(A))], b, bounds=bounds, options=options)
    return (A @ found.x[:-1].clip(0, 1) - b).max(initial=0) if found.success else np.nan


def replay(recipe, samples=128, **options):
    """The verdict on the set that a recipe of either kind stands for."""
    if isinstance(recipe, wide.Wide):
        case, scores, theta, implied = wide.build(recipe, samples)
        kind = "infeasible" if recipe.conflict else "feasible"
        options = options if recipe.linear_solver == "auto" else options | dict(linear_solver="cg", engine="auto")
    else:
        (case, scores), theta = build(recipe, samples), recipe.theta
        least = 0 if recipe.edge is None else least_violation(case)
        kind = "feasible" if least <= 1e-13 else "infeasible" if least > rule.TOL[recipe.dtype] else "borderline"
        last = recipe.inequalities + ("A_ge" in case) + recipe.equalities - 1
        implied = [last] if recipe.dependent and recipe.equalities > 1 else []
    return rule.judge(case, scores, theta, recipe.regularizer, kind, implied, **options)


def judge(recipe, **options):
    """Counts of the outcomes on a small batch, among which `FAULTS` must not appear."""
    return replay(recipe, SAMPLES, **options).counts
