"""Defines the operators that torch sees: `glinsat::solve`, `glinsat::solve_normal` and `glinsat::floor`.

Each is opaque to the compiler and has its own rules for shapes and `vmap`. They use `Library` directly,
since `custom_op` imports Dynamo and has no forward mode.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from glinsat._derivatives.signatures import FLOOR, SOLVE, SOLVE_NORMAL, Signature

_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe  # they read statuses from the device
library = torch.library.Library("glinsat", "DEF")
library.define(
    "solve(Tensor scores, Tensor theta, Tensor values, Tensor rhs, Tensor lower, Tensor upper, Tensor? warm_dual, "
    "Tensor? warm_reduced, Tensor pattern, str options, SymInt[] counts, SymInt[] linear=[], Tensor? metric=None, "
    "Tensor? metric_pattern=None, float rounding=0.0, Tensor? row_rounding=None, Tensor? null_eigenvalue=None) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    tags=_TAGS,
)
library.define(
    "solve_normal(Tensor weight, Tensor direction, Tensor? target, Tensor values, Tensor rhs, Tensor pattern, "
    "SymInt scored, str options, SymInt[] linear=[], Tensor? coupling=None, Tensor? metric_pattern=None, "
    "Tensor? lower=None, Tensor? upper=None) -> (Tensor, Tensor)",
    tags=_TAGS,
)
library.define(
    "floor(Tensor reduced, Tensor weight, Tensor theta, Tensor values, Tensor rhs, Tensor lower, Tensor upper, "
    "Tensor pattern, Tensor? metric, Tensor? metric_pattern, SymInt scored, str options, SymInt[] linear=[]) -> Tensor",
    tags=_TAGS,
)
floor = torch.ops.glinsat.floor.default
solve = torch.ops.glinsat.solve.default
solve_normal = torch.ops.glinsat.solve_normal.default
# The number of arguments that always arrive, and the values of the others where they do not.
_DEFAULTS: dict[Any, tuple[int, tuple[Any, ...]]] = {
    solve: (10, ([], [], None, None, 0.0, None, None)),
    solve_normal: (8, ([], None, None, None, None)),
    floor: (12, ([],)),
}


def with_defaults(operator: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """All the operator's arguments. The dispatcher drops the trailing ones that have their default values.

    AOTInductor passes None for an empty list.
    """
    required, defaults = _DEFAULTS[operator]
    optional = zip_longest(arguments[required:], defaults)
    return *arguments[:required], *(default if given is None else given for given, default in optional)


def _register(operator: Any, signature: Signature) -> None:
    def build_fake_results(*arguments: Any) -> Any:
        leader = arguments[signature.leader]
        results = [leader.new_empty(shape, dtype=dtype) for shape, dtype in signature.describe_results(arguments)]
        return tuple(results) if len(results) > 1 else results[0]

    def run_mapped(info: Any, axes: Sequence[Any], *arguments: Any) -> Any:
        results = operator(*signature.move_mapped_axes(arguments, axes, info.batch_size))
        return results, 0 if isinstance(results, Tensor) else (0,) * len(results)

    def run(*arguments: Any) -> Any:
        return signature.run(*with_defaults(operator, arguments))

    library.impl(operator, run, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, build_fake_results, lib=library)
    torch.library.register_vmap(operator, run_mapped, lib=library)


_register(solve, SOLVE)
_register(solve_normal, SOLVE_NORMAL)
_register(floor, FLOOR)
