"""Lets pickles from 0.1.0 find the private names that they hold, wherever those live now."""

import sys
from types import ModuleType

from glinsat._entries import Entries
from glinsat._options import Options
from glinsat._problem.constraints import Constraints
from glinsat._problem.sources import RECIPES, Derived
from glinsat._solution import Solution

_STORED_AS = {
    "_linalg.entries.Entries": Entries,
    "_options.Options": Options,
    "_problem.constraints.Constraints": Constraints,
    "_problem.constraints._stack_matrices": RECIPES["stack_matrices"],
    "_problem.constraints._stack_rhs": RECIPES["stack_rows"],
    "_problem.constraints._tighter": RECIPES["tighter"],
    "_problem.fields.Derived": Derived,
    "_solution.Solution": Solution,
    "sets._as_column": RECIPES["column"],
    "sets._both_marginals": RECIPES["both_marginals"],
    "sets._smaller_marginal": RECIPES["smaller_marginal"],
}


def restore_old_names() -> None:
    sys.modules["glinsat._layer"] = sys.modules["glinsat"]  # whose `GLinSAT` imports torch only when it is read
    for path, value in _STORED_AS.items():
        module, _, name = f"glinsat.{path}".rpartition(".")
        setattr(sys.modules.setdefault(module, ModuleType(module)), name, value)
