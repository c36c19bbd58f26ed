"""Held-out instances: the paper's uniform ones, or cities drawn from TSPLIB files."""

import re
from pathlib import Path

import numpy as np
import torch

from ..common import InputError
from .model import CITIES

TEST_SEED, VALIDATION_SEED = 1234, 4321


def uniform_maps(count: int, seed: int) -> torch.Tensor:
    return torch.tensor(np.random.RandomState(seed).uniform(size=(count, CITIES, 2)), dtype=torch.float32)


def tsplib_maps(path: Path, count: int) -> torch.Tensor:
    """Random sets of CITIES cities from a file, or from each file of a directory in turn, scaled to the unit square."""
    pools = read_directory(path) if path.is_dir() else [read_cities(path)]
    random = np.random.default_rng(TEST_SEED)
    maps = np.array([random.choice(pools[i % len(pools)], CITIES, replace=False) for i in range(count)])
    maps -= maps.min(axis=1, keepdims=True)
    return torch.tensor(maps / maps.max(axis=(1, 2), keepdims=True), dtype=torch.float32)


def read_directory(directory: Path) -> list[np.ndarray]:
    pools = []
    for path in sorted(directory.glob("*.[tT][sS][pP]")):
        try:
            pools.append(read_cities(path))
        except InputError as error:
            print(f"skipped {error}")
    if not pools:
        raise InputError(f"{directory} has no usable .tsp file")
    return pools


def read_cities(path: Path) -> np.ndarray:
    """A TSPLIB file's distinct coordinates, taken as points in a plane."""
    text = path.read_text(encoding="utf-8-sig", errors="replace")  # only a comment may hold other letters
    # The section runs up to the next line that starts with a keyword.
    section = re.search(r"(?ims)^\s*NODE_COORD_SECTION[\s:]*$(.*?)(?=^\s*[A-Z_]+\s*(:|$)|\Z)", text)
    if not (section and section[1].strip()):
        raise InputError(f"{path}: found no NODE_COORD_SECTION in UTF-8; the network needs coordinates, not distances")
    try:
        cities = np.loadtxt(section[1].splitlines(), ndmin=2)[:, 1:]
        if cities.shape[1] != 2 or not np.isfinite(cities).all():
            raise ValueError("some have other numbers")
    except ValueError as error:
        raise InputError(f"{path}: each city's line must be 'number x y', with decimal points; {error}") from None
    if (stated := re.search(r"(?im)^\s*DIMENSION[\s:=]*(\d+)", text)) and int(stated[1]) != len(cities):
        raise InputError(f"{path}: DIMENSION is {stated[1]} but {len(cities)} cities are listed")
    cities = np.unique(cities, axis=0)
    if len(cities) < CITIES:
        raise InputError(f"{path}: it has {len(cities)} distinct cities and needs at least {CITIES}")
    return cities
