"""A device that runs the GPU kernels on the host."""

import ctypes
import functools
import os
from typing import Any

import numpy as np

from glinsat._codegen.cpu.target import get_processor
from glinsat._codegen.gpu.emulator import MAX_SHUFFLED, EmulatedCode, Launch
from glinsat._codegen.gpu.engine import Variant
from glinsat._runtime import host
from glinsat._runtime.gpu.kernels import Kernel, load_binary


def is_emulator_enabled() -> bool:
    return os.environ.get("GLINSAT_CUDA_EMULATOR") == "1"


class EmulatedDevice:
    """See `kernels.Device`."""

    multiprocessor_count, max_shared_bytes = 1, 99 << 10  # the shared memory of most cards

    def __init__(self) -> None:
        self.is_descending = False  # the order in which it runs the threads between two barriers
        self._kernels: dict[Variant, Kernel] = {}

    def load_kernel(self, variant: Variant) -> Kernel:
        if variant not in self._kernels:
            compile_ir = functools.partial(host.compile_object, is_optimized=False)
            element_bytes, binary = load_binary(variant, f"emulator {get_processor()}", EmulatedCode, compile_ir)
            self._kernels[variant] = Kernel(element_bytes, functools.partial(self._launch, host.link_object(binary)))
        return self._kernels[variant]

    def allocate_flags(self, count: int) -> np.ndarray:
        return np.zeros(count, np.float32)

    def synchronize(self, stream: int) -> None:
        pass

    def _launch(self, kernel: Any, blocks: int, threads: int, shared_bytes: int, record: Any, stream: int) -> None:
        memory = [np.zeros(length) for length in (shared_bytes // 8 + 2, threads, threads, threads * MAX_SHUFFLED)]
        shared, *others = (array.ctypes.data for array in memory)
        fields = 0, self.is_descending, blocks, threads, ctypes.addressof(record), shared + -shared % 16, shared_bytes
        launch = np.array([*fields, *others], np.int64)
        kernel.run(launch.ctypes.data)
        if Launch(*launch).has_diverged:
            raise RuntimeError("The threads of an emulated block wait at different barriers")


EMULATOR = EmulatedDevice()
