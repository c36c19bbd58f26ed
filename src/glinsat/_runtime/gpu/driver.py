"""A card, through the CUDA driver's C interface. The driver compiles PTX, so no toolkit is needed."""

import ctypes
import functools
import sys
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any

import numpy as np

from glinsat._codegen.gpu.engine import Variant
from glinsat._codegen.gpu.target import PtxCode
from glinsat._runtime.gpu.kernels import Kernel, emit_ptx, load_binary

# From cuda.h.
_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 16, 75, 76, 97
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_JIT_INPUT_PTX = 1
_HOST_ALLOC_PORTABLE_AND_MAPPED = 3
_PARAMETER_BUFFER_POINTER, _PARAMETER_BUFFER_SIZE = 1, 2

MIN_CAPABILITY = 7, 0
_LaunchOptions = c_void_p * 5


@functools.cache
def _load_library() -> Any:
    library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    _check_result(library.cuInit(0), library)
    return library


def _check_result(result: int, library: Any) -> None:
    if result:
        library.cuGetErrorString(result, byref(message := ctypes.c_char_p()))
        raise RuntimeError(f"The CUDA driver returned error {result}: {(message.value or b'unknown').decode()}")


class CudaDevice:
    """See `kernels.Device`. It uses the primary context, as every framework does."""

    def __init__(self, index: int) -> None:
        self._library, self._handle, self._context = (library := _load_library()), c_int(), c_void_p()
        _check_result(library.cuDeviceGet(byref(self._handle), index), library)
        _check_result(library.cuDevicePrimaryCtxRetain(byref(self._context), self._handle), library)
        self.capability = self._get_attribute(_CAPABILITY_MAJOR), self._get_attribute(_CAPABILITY_MINOR)
        self.multiprocessor_count = self._get_attribute(_MULTIPROCESSOR_COUNT)
        self.max_shared_bytes = self._get_attribute(_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
        self._kernels: dict[Variant, Kernel] = {}

    def load_kernel(self, variant: Variant) -> Kernel:
        if variant not in self._kernels:
            self._call("cuDriverGetVersion", byref(version := c_int()))
            target = f"CUDA {self.capability} {version.value}"
            element_bytes, binary = load_binary(
                variant, target, PtxCode, lambda ir: self._assemble(emit_ptx(ir, variant))
            )
            self._call("cuModuleLoadData", byref(module := c_void_p()), binary)
            self._call("cuModuleGetFunction", byref(function := c_void_p()), module, b"kernel")
            limit = self._get_attribute(_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
            self._call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, limit)
            self._kernels[variant] = Kernel(element_bytes, functools.partial(self._launch, function))
        return self._kernels[variant]

    def allocate_flags(self, count: int) -> np.ndarray:
        self._call("cuMemHostAlloc", byref(address := c_void_p()), c_size_t(4 * count), _HOST_ALLOC_PORTABLE_AND_MAPPED)
        return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), (count,))

    def synchronize(self, stream: int) -> None:
        self._call("cuStreamSynchronize", c_void_p(stream))

    def _launch(self, function: Any, blocks: int, threads: int, shared_bytes: int, record: Any, stream: int) -> None:
        size, address = c_size_t(ctypes.sizeof(record)), ctypes.addressof(record)
        options = _LaunchOptions(_PARAMETER_BUFFER_POINTER, address, _PARAMETER_BUFFER_SIZE, ctypes.addressof(size))
        self._call(
            "cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, shared_bytes, c_void_p(stream), None, options
        )

    def _assemble(self, ptx: str) -> bytes:
        text, binary, size = ptx.encode() + b"\0", c_void_p(), c_size_t()
        self._call("cuLinkCreate_v2", 0, None, None, byref(linker := c_void_p()))
        try:
            self._call("cuLinkAddData_v2", linker, _JIT_INPUT_PTX, text, c_size_t(len(text)), None, 0, None, None)
            self._call("cuLinkComplete", linker, byref(binary), byref(size))
            return ctypes.string_at(binary, size.value)
        finally:
            self._call("cuLinkDestroy", linker)

    def _get_attribute(self, attribute: int) -> int:
        self._call("cuDeviceGetAttribute", byref(value := c_int()), attribute, self._handle)
        return value.value

    def _call(self, name: str, *arguments: Any) -> None:
        """The calling thread may have another device's context, or none."""
        library = self._library
        _check_result(library.cuCtxPushCurrent_v2(self._context), library)
        try:
            _check_result(getattr(library, name)(*arguments), library)
        finally:
            library.cuCtxPopCurrent_v2(None)


get_cuda_device = functools.cache(CudaDevice)
