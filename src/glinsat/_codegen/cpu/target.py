"""The processor that CPU kernels are compiled for."""

import functools

from llvmlite import binding
from numba.core.codegen import get_host_cpu_features
from numba.core.config import CPU_FEATURES, CPU_NAME

CACHE_LINE = 64


@functools.cache
def get_processor() -> tuple[str, str]:
    """Its name and its features."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return CPU_NAME or binding.get_host_cpu_name(), get_host_cpu_features() if CPU_FEATURES is None else CPU_FEATURES


def get_register_bytes() -> int:
    """The size of the processor's vector registers."""
    features = get_processor()[1].split(",")
    return 64 if "+avx512f" in features else 32 if "+avx" in features else 16
