"""Defines the operators through which transforms and the compiler reach NumPy."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from glinsat._decode.batch import decode_batch
from glinsat._derivatives.signatures import Signature
from glinsat._host_call import OPERATORS
from glinsat._problem.spectrum import clip_spectrum
from glinsat._sampling.vertices import sample_batch
from glinsat._torch.arrays import TORCH
from glinsat._torch.operators import library

_FORM = "Tensor values, Tensor rhs, Tensor lower, Tensor upper, Tensor pattern"
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe


def _register(name: str, schema: str, function: Callable[..., Any], build_fake_results: Callable[..., Any]) -> None:
    library.define(name + schema, tags=_TAGS)
    operator = getattr(torch.ops.glinsat, name).default

    def run(*arguments: Any) -> Any:
        results = function(*[item.numpy(force=True) if isinstance(item, Tensor) else item for item in arguments])
        return tuple(torch.from_numpy(result).to(arguments[0].device) for result in results)

    def run_mapped(info: Any, axes: Sequence[Any], *arguments: Any) -> Any:
        return operator(*Signature(function, 0, ()).move_mapped_axes(arguments, axes, info.batch_size)), 0

    library.impl(operator, run, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, build_fake_results, lib=library)
    torch.library.register_vmap(operator, run_mapped, lib=library)
    OPERATORS.setdefault(TORCH.name, {})[name] = operator


def _build_fake_status(leader: Tensor) -> Tensor:
    return leader.new_empty(leader.shape[:-1], dtype=torch.int64)


_register(
    "decode",
    f"(Tensor scores, Tensor costs, {_FORM}, Tensor is_integer, Tensor rounding, SymInt inequality_count, "
    "float time_limit, bool is_strict) -> (Tensor, Tensor)",
    decode_batch,
    lambda scores, *_: (scores.new_empty(scores.shape), _build_fake_status(scores)),
)
_register(
    "sample_vertex",
    f"(Tensor x, Tensor seeds, {_FORM}, float tol) -> (Tensor, Tensor)",
    sample_batch,
    lambda x, seeds, *_: (x.new_empty((*x.shape[:-1], seeds.shape[-1], x.shape[-1])), _build_fake_status(x)),
)
_register(
    "clip_spectrum",
    "(Tensor diagonal, Tensor below, Tensor null_eigenvalue, Tensor is_skipped, Tensor index) "
    "-> (Tensor, Tensor, Tensor)",
    clip_spectrum,
    lambda *arrays: tuple(array.new_empty(array.shape) for array in arrays[:3]),
)
