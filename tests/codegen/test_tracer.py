"""The tracer's own elementary functions, and the machine code of its stores."""

import numpy as np
import pytest
from llvmlite import binding, ir

from glinsat._codegen.tracer import DOUBLE, INTEGER, SINGLE, Code, lanes_of
from glinsat._runtime.host import compile_object, link_object
from glinsat._runtime.llvm import optimize_module
from glinsat._solver.primitives import log_ratio, where

LANE_COUNT = 8


def trace_update(update, element):
    """The kernel's argument points to the addresses of two arrays, and to their length in vectors."""
    code = Code(ir.Module(), "kernel", 1)
    arguments = code.array(code.parameters[0], INTEGER)
    first, second = (code.array(arguments[index], lanes_of(element, LANE_COUNT)) for index in range(2))
    for index in code.range(0, arguments[2]):
        first[index] = update(first[index], second[index])
    code.builder.ret_void()
    return str(code.module)


@pytest.mark.parametrize("dtype, element", [(np.float32, SINGLE), (np.float64, DOUBLE)], ids=["float32", "float64"])
@pytest.mark.parametrize("spread", [1.0, 40.0])
def test_log_ratio_is_accurate_to_a_few_roundings(dtype, element, spread):
    numerator, denominator = np.exp(-spread * np.random.default_rng(0).random((2, 4096))).astype(dtype)
    expected = np.log(numerator.astype(np.longdouble) / denominator)
    arguments = np.array([numerator.ctypes.data, denominator.ctypes.data, len(numerator) // LANE_COUNT])
    kernel = link_object(compile_object(trace_update(log_ratio, element)))
    kernel.run(arguments.ctypes.data)
    assert (abs(numerator - expected) <= 2 * np.finfo(dtype).eps * np.maximum(abs(expected), 1)).all()


def test_a_conditional_update_takes_no_masked_store():
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple("x86_64-unknown-linux-gnu").create_target_machine("znver3", opt=2)
    text = trace_update(lambda old, new: where(new > 0.0, new, old), SINGLE)
    assembly = machine.emit_assembly(optimize_module(text, machine, 1))
    assert "vblendv" in assembly and "vmaskmov" not in assembly
