"""Compiles traced code to machine code for this processor, with Numba's LLVM."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import binding
from numba.core.compiler_lock import global_compiler_lock

from glinsat._codegen.cpu.target import get_processor
from glinsat._runtime.cache import load_or_build
from glinsat._runtime.llvm import optimize_module

KernelFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Kernel(NamedTuple):
    """A C function of one pointer."""

    address: int
    run: Callable[[int], None]
    owner: Any  # keeps the machine code


_kernels: dict[str, Kernel] = {}  # programs hold only their addresses, so none is ever freed


def load_kernel(name: str, description: str, trace: Callable[[], Any]) -> Kernel:
    """The function `kernel` of the traced module. The other arguments are those of `load_or_build`."""
    name, description = f"{name} {get_processor()}", f"a CPU kernel ({description})"
    with global_compiler_lock:  # so that two threads do not both compile it
        if name not in _kernels:
            _kernels[name] = link_object(load_or_build(name, description, lambda: compile_object(str(trace()))))
        return _kernels[name]


@global_compiler_lock
def compile_object(text: str, is_optimized: bool = True) -> bytes:
    machine = _create_machine(2 if is_optimized else 0)
    return machine.emit_object(optimize_module(text, machine, int(is_optimized)))


@global_compiler_lock
def link_object(machine_code: bytes) -> Kernel:
    owner = binding.create_mcjit_compiler(binding.parse_assembly(""), _create_machine(2))
    owner.add_object_file(binding.ObjectFileRef.from_data(machine_code))
    owner.finalize_object()
    address = owner.get_function_address("kernel")
    return Kernel(address, KernelFunction(address), owner)


def _create_machine(level: int) -> Any:
    (cpu, features), target = get_processor(), binding.Target.from_triple(binding.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(cpu, features, opt=level, reloc=relocation, codemodel="jitdefault", jit=True)
