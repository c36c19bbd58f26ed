"""Where float64 data lives, for a device that may lack that type."""

import torch
from torch import Tensor

HOST = torch.device("cpu")
WITHOUT_FLOAT64 = {"mps"}


def get_storage_device(device: torch.device) -> torch.device:
    """Where the data of a call on this device lives. That needs float64, so for some devices it is the host."""
    lacks_float64 = device.type in WITHOUT_FLOAT64 or (
        device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64
    )
    return HOST if lacks_float64 else device


def to_storage_device(tensor: Tensor) -> Tensor:
    """A tensor that can become float64. Gradients flow back to the given one."""
    return tensor if tensor.is_cpu else tensor.to(get_storage_device(tensor.device))
