"""Says whether tensors are ordinary, or placeholders that a transform or a tracer follows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from glinsat._torch import private

_PLAIN = Tensor, torch.nn.Parameter


def can_read(tensor: Tensor, *others: Any) -> bool:
    """Whether branching on their values is both allowed and cheap."""
    return tensor.is_cpu and is_eager(tensor, *others)


def is_live(tensor: Tensor) -> bool:
    if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter) or torch.compiler.is_compiling():
        return True
    if private.is_transformed(tensor) or private.jit_is_tracing():
        return True
    return tensor.layout == torch.strided and forward_ad.unpack_dual(tensor).tangent is not None


def is_eager(*arguments: Any) -> bool:
    """Whether they have values, and nothing records the operations on them."""
    return not (torch.compiler.is_compiling() or is_observed(arguments))


def is_known(mask: Tensor) -> bool:
    """Whether the mask can be read, and is all true."""
    return can_read(mask) and bool(mask.all())


def is_statically_true(condition: Any) -> bool:
    """For a condition on sizes. It is False where the compiler would need a guard on a symbolic size to know."""
    if not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(condition)


def is_observed(arguments: Sequence[Any]) -> bool:
    """Whether a transform or a tracer must see the operations on these arguments, whose values may not be read."""
    if private.transforms_are_active() or private.count_dispatch_modes() or private.jit_is_tracing():
        return True
    for argument in arguments:
        if (kind := type(argument)) in _PLAIN:
            if not private.has_storage(argument) or argument.is_meta:
                return True
        elif issubclass(kind, Tensor):
            return True
    return False
