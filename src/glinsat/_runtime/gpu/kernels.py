"""Traces a variant for a target, and caches the compiled result."""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from llvmlite import binding
from numba.core.compiler_lock import global_compiler_lock

from glinsat._codegen.gpu.engine import Variant, count_parameters
from glinsat._codegen.gpu.memory import Region
from glinsat._codegen.gpu.single_thread import SingleThreadEngine
from glinsat._codegen.gpu.target import GpuCode
from glinsat._codegen.gpu.thread_block import ThreadBlockEngine
from glinsat._runtime.cache import load_or_build
from glinsat._runtime.llvm import optimize_module
from glinsat._symbolic.gpu_factor import MAX_BLOCK_THREADS

_BLOCK_REGISTERS, _SINGLE_THREAD_REGISTERS = 65536 // MAX_BLOCK_THREADS, 255
# LLVM's own pipeline hoists so much out of the loop over problems that registers spill.
_BLOCK_PASSES = "sroa", "instruction_combine", "simplify_cfg", "loop_rotate", "simplify_cfg"
_HEADER = struct.Struct(f"{len(Region)}q")


class Kernel(NamedTuple):
    element_bytes: tuple[int, ...]  # of each `Region`
    launch: Callable[[int, int, int, Any, int], None]  # of blocks, threads, shared bytes, a ctypes record, a stream


class Device(Protocol):
    multiprocessor_count: int
    max_shared_bytes: int  # of one thread block

    def load_kernel(self, variant: Variant) -> Kernel: ...

    def allocate_flags(self, count: int) -> np.ndarray:
        """Host memory for float32 numbers, which a kernel can write at the same address. It is never freed."""

    def synchronize(self, stream: int) -> None: ...


def trace_kernel(variant: Variant, code_type: Callable[[int], GpuCode]) -> tuple[str, tuple[int, ...]]:
    """The LLVM IR, and `Kernel.element_bytes`."""
    engine_type = ThreadBlockEngine if variant.pattern is None else SingleThreadEngine
    engine = engine_type(code_type(count_parameters(variant)), variant)
    engine.trace()
    return str(engine.code.module), tuple(engine.memory.element_bytes.values())


def load_binary(
    variant: Variant, target: str, code_type: Callable[[int], GpuCode], compile_ir: Callable[[str], bytes]
) -> tuple[tuple[int, ...], bytes]:
    """`Kernel.element_bytes`, and the machine code for the target with this name."""

    def build() -> bytes:
        text, element_bytes = trace_kernel(variant, code_type)
        return _HEADER.pack(*element_bytes) + compile_ir(text)

    description = variant.traits.describe(variant.method)
    content = load_or_build(
        f"{description} {variant.traits[2:]} {variant[3:]} {target}", f"a GPU kernel ({description})", build
    )
    return _HEADER.unpack_from(content), content[_HEADER.size :]


@global_compiler_lock
def emit_ptx(text: str, variant: Variant) -> str:
    """For compute capability 7.0, which the driver compiles for any later card."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple("nvptx64-nvidia-cuda")
    machine = target.create_target_machine(cpu="sm_70", features="+ptx70", opt=2, codemodel="default")
    is_block = variant.pattern is None
    ptx = machine.emit_assembly(optimize_module(text, machine, 1, _BLOCK_PASSES if is_block else ()))
    # These are within 2 units in the last place, and spare each division a branch to a subroutine.
    ptx = ptx.replace("div.rn.f32", "div.full.f32").replace("rcp.rn.f32", "rcp.approx.f32")
    return ptx.replace("\n)\n", f"\n)\n.maxnreg {_BLOCK_REGISTERS if is_block else _SINGLE_THREAD_REGISTERS}\n", 1)
