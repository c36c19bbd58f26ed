"""Every use of torch's private API, each with a fallback for a torch that lacks it.

A query's fallback answers through the public API, or gives the answer that is safe. An action's fallback raises.
Ordinary first-order training needs none of the actions.
"""

import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def _find(name: str, fallback: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return _build_refusal(name) if fallback is None else fallback


def _build_refusal(name: str) -> Callable[..., Any]:
    def refuse(*_: Any, **__: Any) -> Any:
        raise NotImplementedError(
            f"glinsat needs {name.replace(':', '.')} for this call, and torch {torch.__version__} lacks it. Plain "
            "calls and backward() still work. For transforms, forward mode, compile and export, upgrade glinsat or "
            "install an earlier torch"
        )

    return refuse


def _gives_storage(tensor: Tensor) -> bool:
    try:
        return tensor.untyped_storage().data_ptr() is not None
    except RuntimeError:
        return False


def _is_placeholder(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not _gives_storage(tensor)


has_storage = _find("torch._C:_has_storage", _gives_storage)
is_transformed = _find("torch._C:_functorch.is_functorch_wrapped_tensor", _is_placeholder)
transforms_are_active = _find("torch._C:_are_functorch_transforms_active", lambda: _is_placeholder(torch.empty(0)))
count_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", lambda: 0)
jit_is_tracing = _find("torch._C:_is_tracing", _find("torch.jit:is_tracing", lambda: False))
autocast_may_be_on = _find("torch._C:_is_any_autocast_enabled", lambda: True)
get_raw_stream = _find("torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)

below_autograd = _find("torch._C:_AutoDispatchBelowAutograd")
set_forward_mode = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled")
register_pytree_node = _find("torch.utils._pytree:register_pytree_node", lambda *_, **__: None)

# An `autograd.Function` that serves one level of nested transforms, as the rules of torch's own operators do.
_SINGLE_LEVEL = "torch.autograd.function:_SingleLevelFunction"
_SingleLevelBase = _find(_SINGLE_LEVEL, torch.autograd.Function)
allow_single_level = _find("torch._functorch.utils:enable_single_level_autograd_function")
if _SingleLevelBase is torch.autograd.Function:
    allow_single_level = _build_refusal(_SINGLE_LEVEL)


class SingleLevelFunction(_SingleLevelBase):  # type: ignore[valid-type, misc]
    @staticmethod
    def _compiled_autograd_key(ctx: Any) -> Any:
        """Compiled autograd needs it, and torch defines it only on the public class."""
        return torch.autograd.Function._compiled_autograd_key(ctx)


_KNOWS_FORWARD_LEVEL = hasattr(forward_ad, "_current_level")


def forward_mode_may_be_on() -> bool:
    return not _KNOWS_FORWARD_LEVEL or forward_ad._current_level >= 0


def is_exporting() -> bool:
    """In torch 2.11, Dynamo takes the public function for True under `torch.compile` too."""
    if hasattr(torch.compiler, "_is_exporting_flag"):
        return torch.compiler._is_exporting_flag
    return torch.compiler.is_exporting()
