"""Gives the core torch's memory, threads and streams."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from glinsat._context import MIN_HUGE_PAGE_BYTES, Context, advise_huge_pages
from glinsat._symbolic.blocks import BlockGroup
from glinsat._torch.cuda import build_cuda_engine
from glinsat._torch.engine.engine import Engine


class TorchContext(Context):
    float32, float64 = torch.float32, torch.float64
    get_address: Any = staticmethod(Tensor.data_ptr)

    def __init__(self, device: torch.device) -> None:
        self.device, self.device_type = device, device.type

    def allocate(self, shape: Sequence[int], dtype: Any) -> Tensor:
        result = torch.empty(size=shape, dtype=dtype, device=self.device)  # as a keyword, `size` is parsed sooner
        if result.nbytes >= MIN_HUGE_PAGE_BYTES and self.device_type == "cpu" and type(result) is Tensor:
            advise_huge_pages(result.data_ptr(), result.nbytes)
        return result

    def allocate_zeros(self, shape: Sequence[int], dtype: Any) -> Tensor:
        return torch.zeros(size=shape, dtype=dtype, device=self.device)

    def make_contiguous(self, array: Tensor) -> Tensor:
        return array if array.is_contiguous() and not array.is_neg() else array.resolve_neg().contiguous()

    def get_thread_count(self) -> int:
        return torch.get_num_threads()

    def build_engine(self, name: str, block_groups: Sequence[BlockGroup], column_count: int) -> Any:
        """For a backend other than the CPU kernels."""
        if name == "cuda-cholesky":
            return build_cuda_engine(block_groups, column_count, self.device)
        return Engine(block_groups, column_count, self.device, name == "torch-cholesky")

    def is_capturing(self) -> bool:
        return self.device_type == "cuda" and torch.cuda.is_current_stream_capturing()

    def get_free_bytes(self) -> float:
        """Of a device other than the CPU. It is infinite where that cannot be asked."""
        if self.device_type != "cuda" or self.is_capturing():
            return float("inf")
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached
