"""The options of a solve, checked once."""

import functools
import math
import numbers
from typing import Any, NamedTuple

from glinsat._solver.regularizers import REGULARIZERS

_CHOICES = {
    "regularizer": tuple(REGULARIZERS),
    "method": ("auto", "interior-point", "active-set", "apdagd"),
    "linear_solver": ("auto", "cholesky", "cg"),
    "engine": ("auto", "numba", "cuda", "torch"),
    "backward": ("implicit", "unrolled"),
}
# After encoded options, it makes the operator `solve` append the report of each block to the sample's. Only eager code
# may ask for that, since the number of blocks depends on the pattern.
WITH_BLOCK_REPORTS = " blocks"


class Options(NamedTuple):
    """See `GLinSAT` for the meaning of each."""

    regularizer: str = "binary"
    method: str = "auto"
    linear_solver: str = "auto"
    engine: str = "auto"
    backward: str = "implicit"
    tol: float | None = None
    max_iter: int | None = None
    normalize_scores: bool = False

    def encode(self) -> str:
        """A form that a torch operator can take as one argument."""
        names = f"{self.regularizer} {self.method} {self.linear_solver} {self.engine}"
        return f"{names} {self.tol or 0.0} {self.max_iter or 0}"


@functools.lru_cache(maxsize=256)
def decode_options(text: str) -> Options:
    regularizer, method, linear_solver, engine, tol, max_iter = text.removesuffix(WITH_BLOCK_REPORTS).split()
    options = Options(
        regularizer, method, linear_solver, engine, tol=float(tol) or None, max_iter=int(max_iter) or None
    )
    return migrate_options(options)


def migrate_options(stored: Options) -> Options:
    """For options from a pickle or an exported program."""
    return stored._replace(engine="cuda") if stored.engine == "triton" else stored


def parse_options(given: dict[str, Any]) -> Options:
    for name, value in given.items():
        if name not in Options._fields:
            raise TypeError(f"unknown option {name!r}; the options are {', '.join(Options._fields)}")
        if name == "engine" and value == "triton":
            raise ValueError('engine="triton" has been replaced; use engine="cuda", or the default "auto"')
        if name in _CHOICES and value not in _CHOICES[name]:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, _CHOICES[name]))}; got {value!r}")
    options = Options(**given)
    _check_positive("tol", options.tol, numbers.Real, "a number")
    _check_positive("max_iter", options.max_iter, numbers.Integral, "an integer")
    if not isinstance(options.normalize_scores, bool):
        raise TypeError(f"normalize_scores must be True or False; got {options.normalize_scores!r}")
    _check_combination(options)
    return options


def _check_positive(name: str, value: Any, kind: type, description: str) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(f"{name} must be {description} or None; got {value!r}")
    if not 0 < value < math.inf:  # type: ignore[operator]
        raise ValueError(f"{name} must be positive and finite; got {value!r}")


def _check_combination(options: Options) -> None:
    if options.backward == "unrolled" and options.method != "apdagd":
        raise ValueError('backward="unrolled" needs method="apdagd"; other methods use backward="implicit"')
    if options.method == "apdagd" and options.regularizer != "binary":
        raise ValueError(
            f'method="apdagd" needs a smooth, unconstrained dual, which regularizer={options.regularizer!r} lacks: '
            'its slacks have no entropy. Use method="auto", with linear_solver="cg" to stay matrix-free'
        )
    if options.method == "active-set" and (
        options.regularizer != "euclidean" or options.engine in ("torch", "cuda") or options.linear_solver == "cg"
    ):
        raise ValueError(
            'method="active-set" needs regularizer="euclidean", and runs only in the CPU kernels, with a factor. '
            'Use method="auto"'
        )
    torch_only = {
        'linear_solver="cg"': options.engine in ("numba", "cuda") and options.linear_solver == "cg",
        'backward="unrolled"': options.engine in ("numba", "cuda") and options.backward == "unrolled",
        'method="apdagd"': options.engine == "cuda" and options.method == "apdagd",
    }
    for choice, refused in torch_only.items():
        if refused:
            raise ValueError(f'engine={options.engine!r} cannot run {choice}; use engine="auto" or "torch"')
