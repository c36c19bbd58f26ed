"""A differentiable layer that turns scores into a point that satisfies bounded linear constraints."""

import importlib as _importlib
import sys as _sys
from typing import TYPE_CHECKING

from glinsat import sets
from glinsat._conflict import find_conflict
from glinsat._decode import decode
from glinsat._export.library import export_library
from glinsat._extras import import_extra as _import_extra
from glinsat._functional import nearest, project, solve
from glinsat._old_names import restore_old_names as _restore_old_names
from glinsat._problem.constraints import Constraints
from glinsat._sampling.vertices import sample_vertex
from glinsat._solution import Solution
from glinsat._status import (
    ConvergenceError,
    InfeasibleError,
    InvalidInputError,
    SizeLimitError,
    SolveError,
    Status,
    UnboundedError,
)

if TYPE_CHECKING:
    from glinsat import distributions as distributions
    from glinsat._torch.layer import GLinSAT
    from glinsat._torch.losses import fenchel_young_loss

__all__ = [
    "Constraints",
    "ConvergenceError",
    "GLinSAT",
    "InfeasibleError",
    "InvalidInputError",
    "SizeLimitError",
    "Solution",
    "SolveError",
    "Status",
    "UnboundedError",
    "decode",
    "export_library",
    "fenchel_young_loss",
    "find_conflict",
    "nearest",
    "project",
    "sample_vertex",
    "sets",
    "solve",
]
_TORCH_MODULES = {"GLinSAT": "glinsat._torch.layer", "fenchel_young_loss": "glinsat._torch.losses"}


def __getattr__(name: str) -> object:
    if name not in (*_TORCH_MODULES, "distributions"):
        raise AttributeError(f"module 'glinsat' has no attribute {name!r}")
    _import_extra("torch", f"glinsat.{name}", "torch")
    if name in ("distributions", "jax"):
        return _importlib.import_module(f"glinsat.{name}")
    return getattr(_importlib.import_module(_TORCH_MODULES[name]), name)


def _load_torch_front_end(*_: object) -> None:
    _importlib.import_module("glinsat._torch.registration")
    globals().update({name: __getattr__(name) for name in _TORCH_MODULES})


for _name in __all__:  # so that pickles and tracebacks use the public names
    if isinstance(globals().get(_name), type):
        globals()[_name].__module__ = __name__
_restore_old_names()
if _sys.modules.get("torch"):
    _load_torch_front_end()
else:  # an exported program and `torch.load` need the registration, even if torch is imported later than glinsat
    _importlib.import_module("wrapt").register_post_import_hook(_load_torch_front_end, "torch")
