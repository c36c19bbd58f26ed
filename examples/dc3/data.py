"""The problems of Donti, Rolnick and Kolter, "DC3: A learning method for optimization with hard constraints" (2021)."""

import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..common import InputError

SHAPES = dict(q="n", p="n", A="mn", inputs="km", G="rn", h="r")
FEWEST_INPUTS = 12


class Data(NamedTuple):
    """Minimise `sum(q y^2) / 2` plus `p . y` or `p . sin(y)`, with `A y` equal to a row of `inputs`, and `G y <= h`."""

    q: np.ndarray
    p: np.ndarray
    A: np.ndarray
    inputs: np.ndarray
    G: np.ndarray
    h: np.ndarray


def generate(n: int = 100) -> Data:
    """The paper's seed and order of draws, so that 100 variables give its own problems."""
    rng = np.random.RandomState(17)
    q, p = rng.random(n), rng.random(n)
    A, inputs, G = rng.normal(size=(n // 2, n)), rng.uniform(-1, 1, (10_000, n // 2)), rng.normal(size=(n // 2, n))
    return Data(q, p, A, inputs, G, h=np.abs(G @ np.linalg.pinv(A)).sum(1))  # so `pinv(A) @ input` is feasible


def read(path: Path) -> Data:
    """A file that `numpy.savez` wrote, with an array for each field."""
    try:
        with np.load(path) as file:
            data = Data(*(np.asarray(file[name], float) for name in Data._fields))
    except (KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile):
        raise InputError(f"{path} must be an .npz file with the numeric arrays {', '.join(Data._fields)}") from None
    sizes = {}
    for name, array in data._asdict().items():
        fits = all(sizes.setdefault(axis, size) == size > 0 for axis, size in zip(SHAPES[name], array.shape))
        if not (fits and array.ndim == len(SHAPES[name]) and np.isfinite(array).all()):
            expected = ", ".join(str(sizes.get(axis, axis)) for axis in SHAPES[name])
            raise InputError(f"{name} in {path} must be finite, not empty, and shaped ({expected}); got {array.shape}")
    if len(data.inputs) < FEWEST_INPUTS:
        raise InputError(f"inputs in {path} needs at least {FEWEST_INPUTS} rows, so that some can be held out")
    return data


def split(inputs: np.ndarray) -> dict[str, np.ndarray]:
    """Ten parts to one and one, as in the paper."""
    held_out = len(inputs) // FEWEST_INPUTS
    return dict(zip(("train", "validation", "test"), np.split(inputs, [-2 * held_out, -held_out])))
