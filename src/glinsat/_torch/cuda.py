"""Gives the CUDA engine torch's memory and streams, and says where it can run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from glinsat._context import get_device_context
from glinsat._planner.structures import memoise
from glinsat._runtime.gpu.driver import MIN_CAPABILITY, get_cuda_device
from glinsat._runtime.gpu.emulator import EMULATOR, is_emulator_enabled
from glinsat._runtime.gpu.engine import Engine
from glinsat._symbolic.blocks import BlockGroup
from glinsat._torch.private import get_raw_stream


class TorchHost:
    """See `engine.Host`."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_emulated = device, device.type == "cpu"

    def allocate(self, size: int) -> torch.Tensor:
        buffer = torch.empty(size, dtype=torch.uint8, device=self._device)
        return buffer.fill_(255) if self._is_emulated else buffer  # which reads as NaN

    def upload(self, array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, device=self._device)

    def get_stream(self) -> int:
        return 0 if self._is_emulated else get_raw_stream(self._device.index)

    def is_capturing(self) -> bool:
        return get_device_context(self._device).is_capturing()

    def get_cache(self, arrays: Sequence[Any]) -> dict[Any, Any]:
        return memoise("CUDA constants", arrays, dict)


def build_cuda_engine(block_groups: Sequence[BlockGroup], column_count: int, device: torch.device) -> Engine:
    if device.type == "cpu" and is_emulator_enabled():
        return Engine(block_groups, column_count, EMULATOR, TorchHost(device))
    if reason := _find_obstacle(device):
        raise ValueError(f'engine="cuda" {reason}. Use engine="auto"')
    return Engine(block_groups, column_count, get_cuda_device(device.index), TorchHost(device))


def _find_obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on this device, or None if they can."""
    if device.type != "cuda":
        return f"needs scores on a CUDA device, or on the CPU with GLINSAT_CUDA_EMULATOR=1; got {device}"
    if torch.version.hip:
        return "needs an NVIDIA card, and this build of torch is for ROCm"
    if (capability := torch.cuda.get_device_capability(device)) < MIN_CAPABILITY:
        return "needs compute capability {}.{}, and this card has {}.{}".format(*MIN_CAPABILITY, *capability)
    return None
