"""Prepares a layer's calls ahead of time, so that none pauses to compile and a CUDA graph can capture them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from glinsat._call import Call
from glinsat._options import Options
from glinsat._planner.calls import Solve
from glinsat._planner.warm_up import compile_cuda_kernels
from glinsat._runtime.gpu.emulator import is_emulator_enabled


def choose_cuda_device(options: Options, layer_device: torch.device) -> torch.device | None:
    """Where the layer's calls would run the CUDA engine, if anywhere."""
    if options.engine != "cuda":
        return None
    if layer_device.type == "cpu" and not is_emulator_enabled() and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return layer_device


@torch.inference_mode(False)
@torch.enable_grad()
def warm_up_cuda(prepare_call: Callable[[Tensor], Call], shape: Sequence[int], device: torch.device) -> None:
    """Solves once in each precision, which analyses the set and makes every read of its constant data."""
    for dtype in (torch.float32, torch.float64):
        scores = torch.zeros(tuple(shape), dtype=dtype, device=device, requires_grad=True)
        call = prepare_call(scores)
        x = call.run(is_strict=False)[0]
        torch.autograd.grad(x, scores, torch.zeros_like(x))
        compile_cuda_kernels(Solve(*call.build_arguments(is_strict=False)).solver)
