"""Compiles traced modules to one object file, for any processor."""

from collections.abc import Mapping
from typing import Any

from llvmlite import binding
from numba.core.compiler_lock import global_compiler_lock

from glinsat._codegen.cpu.target import get_processor
from glinsat._runtime.llvm import optimize_module

_ARCHITECTURES = "x86_64", "aarch64", "arm64"  # little-endian, with 64-bit pointers


@global_compiler_lock
def create_target_machine(triple: str | None, processor: str | None) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    name, features = get_processor() if triple is None and processor is None else (processor or "", "")
    triple = binding.get_process_triple() if triple is None else triple
    if str(triple).partition("-")[0] not in _ARCHITECTURES:
        raise ValueError(f"target must be an LLVM triple for x86_64 or aarch64; got {triple!r}")
    target = binding.Target.from_triple(triple)
    return target.create_target_machine(name, features, opt=2, reloc="pic", codemodel="default")


@global_compiler_lock
def compile_library(module: Any, entry_name: str, kernels: Mapping[str, Any], machine: Any) -> bytes:
    """Only the entry is visible. Each of `kernels` is a module whose function `kernel` has the key as its name."""
    linked = optimize_module(str(module), machine, 1)
    for name, kernel in kernels.items():
        optimized = optimize_module(str(kernel), machine, 1)
        optimized.get_function("kernel").name = name
        linked.link_in(optimized)
    for symbol in (*linked.functions, *linked.global_variables):
        if symbol.name != entry_name and not symbol.is_declaration:
            symbol.linkage = "internal"
    return machine.emit_object(linked)
