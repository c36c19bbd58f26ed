"""Optimises LLVM IR for a target machine. The caller holds Numba's compiler lock."""

from collections.abc import Sequence
from typing import Any

from llvmlite import binding


def optimize_module(text: str, machine: Any, speed_level: int, passes: Sequence[str] = ()) -> Any:
    """Runs the named passes if there are any, and otherwise LLVM's pipeline for that level."""
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    tuning = binding.create_pipeline_tuning_options(speed_level=speed_level)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False  # lanes or threads do that
    builder = binding.create_pass_builder(machine, tuning)
    manager = binding.create_new_module_pass_manager() if passes else builder.getModulePassManager()
    for name in passes:
        getattr(manager, f"add_{name}_pass")()
    manager.run(module, builder)
    return module
