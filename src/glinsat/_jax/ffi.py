"""The handler that XLA calls through its foreign function interface (FFI). It is traced, so it needs no C compiler.

The records are those of `xla/ffi/api/c_api.h` in jaxlib, as 64-bit slots. A custom call has one attribute: the index
of its `NativeCall` in a table. An address would change between processes, and defeat JAX's persistent cache.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock

from glinsat._arrays import Array
from glinsat._codegen import tracer
from glinsat._codegen.cpu.records import read_record
from glinsat._codegen.tracer import INTEGER, VOID, Code, Traced
from glinsat._runtime.cpu.program import CALL, JOB, load_driver
from glinsat._runtime.cpu.records import Record
from glinsat._runtime.cpu.scratch import allocate_aligned
from glinsat._runtime.host import compile_object, link_object

_NAME = "glinsat"
_MAJOR_VERSION, _MINOR_VERSION = 0, 6  # XLA refuses the handler if it no longer supports them
_METADATA_EXTENSION, _INTERNAL_ERROR = 1, 13
# Indices of slots, in `XLA_FFI_CallFrame`,
_EXTENSION, _API, _OPERAND_COUNT, _OPERANDS, _RESULT_COUNT, _RESULTS, _ATTRIBUTES = 1, 2, 7, 9, 12, 14, 20
# and in `XLA_FFI_Buffer`, `XLA_FFI_Scalar`, `XLA_FFI_Metadata_Extension`, `XLA_FFI_Metadata` and `XLA_FFI_Api`.
_DATA, _VALUE, _EXTENSION_TYPE, _METADATA, _VERSION, _CREATE_ERROR = 3, 1, 1, 3, 3, 6

_CreateError = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)


class NativeCall(NamedTuple):
    """What the handler needs to run the driver by itself. A `template` of 0 leaves every execution to Python."""

    template: Any = 0  # the address of the driver's argument, without the buffers' addresses and the scratch memory
    call: Any = 0  # the address of its working copy
    slot_count: Any = 0
    buffer_slots: Any = 0  # the address of each buffer's slot in the call


class _Shared(NamedTuple):
    """One native execution runs at a time. Python serves any that start meanwhile."""

    is_busy: Any
    native_calls: Any  # the address of the address of each
    scratch: Any
    scratch_size: Any


_SHARED = _Shared._make(range(len(_Shared._fields)))

# It gets the operands' and the results' addresses, and whether the driver has started.
# If so, it has stopped at a request or has met a failure.
type Serve = Callable[[Sequence[int], bool], None]


class Handler:
    """It keeps every call for the life of the process, since XLA may still run an executable that JAX has freed."""

    def __init__(self) -> None:
        self._calls: list[tuple[Serve, Record]] = []
        self._tables = [np.zeros(256, np.int64)]  # a running handler may still read an earlier one
        self._shared, self._lock = Record(_Shared(0, self._tables[0], 0, 0)), threading.Lock()
        self._callback = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)(self._serve)
        addresses = self._shared.address, ctypes.cast(self._callback, ctypes.c_void_p).value, load_driver().address
        self._kernel = link_object(compile_object(str(_trace_handler(*addresses)), is_optimized=False))
        jax.ffi.register_ffi_target(_NAME, jax.ffi.pycapsule(self._kernel.run), platform="cpu")

    def emit_call(self, serve: Serve, native: NativeCall, operands: Sequence[Array], types: Sequence[Any]) -> Any:
        with self._lock:
            if (index := len(self._calls)) == len(self._tables[-1]):
                self._tables.append(np.tile(self._tables[-1], 2))
                self._shared.slots[_SHARED.native_calls] = self._tables[-1].ctypes.data
            self._calls.append((serve, record := Record(native)))
            self._tables[-1][index] = record.address
        return jax.ffi.ffi_call(_NAME, types)(*operands, index=np.int64(index))

    def grow_scratch(self, size: int) -> tuple[int, int]:
        """For a started call. Returns the new memory's address and size."""
        self._scratch = allocate_aligned(size)
        self._shared.slots[[_SHARED.scratch, _SHARED.scratch_size]] = self._scratch.ctypes.data, size
        return self._scratch.ctypes.data, size

    def _serve(self, index: int, api: int, addresses: int, count: int, is_started: int) -> int:
        """Returns 0, or an `XLA_FFI_Error`."""
        try:
            self._calls[index][0]((ctypes.c_int64 * count).from_address(addresses)[:], bool(is_started))
        except BaseException as error:  # ctypes would print it and go on
            message = np.frombuffer(f"{type(error).__name__}: {error}\0".encode(), np.uint8)
            arguments = Record([4 * 8, 0, message, _INTERNAL_ERROR])
            return _CreateError(ctypes.c_int64.from_address(api + 8 * _CREATE_ERROR).value)(arguments.address)
        return 0


get_handler = global_compiler_lock(functools.cache(Handler))  # XLA takes only one


def _trace_handler(shared: int, callback: Any, driver: int) -> ir.Module:
    code = Code(ir.Module(), "kernel", 1, INTEGER)

    def read(address: Any, index: Any = 0) -> Traced:
        return code.array(code.convert(address, INTEGER), INTEGER)[index]

    frame, zero = code.parameters[0], code.convert(0, INTEGER)
    with code.when((extension := read(frame, _EXTENSION)) > 0):  # noqa: SIM117
        with code.when(read(extension, _EXTENSION_TYPE) & 0xFFFFFFFF == _METADATA_EXTENSION):
            code.array(read(extension, _METADATA), INTEGER)[_VERSION] = _MAJOR_VERSION | _MINOR_VERSION << 32
            code.builder.ret(zero.raw)

    operand_count = read(frame, _OPERAND_COUNT)
    count = operand_count + read(frame, _RESULT_COUNT)
    addresses = tracer.Array(code, code.builder.alloca(INTEGER, count.raw), INTEGER)
    for slot, first, end in ((_OPERANDS, zero, operand_count), (_RESULTS, operand_count, count)):
        for position in code.range(first, end):
            addresses[position] = read(read(read(frame, slot), position - first), _DATA)
    index = read(read(read(read(frame, _ATTRIBUTES)), _VALUE))

    def serve(is_started: bool) -> Any:
        arguments = index, read(frame, _API), addresses.address, count, code.convert(int(is_started), INTEGER)
        return code.call_address(code.convert(callback, INTEGER), INTEGER, *arguments)

    native = read_record(code, NativeCall, read(read(shared, _SHARED.native_calls), index))
    lock = code.array(code.convert(shared, INTEGER), INTEGER).get_pointer(_SHARED.is_busy)
    with code.when(native.template > 0):  # noqa: SIM117
        with code.when(Traced(code, code.builder.atomic_rmw("xchg", lock, INTEGER(1), "acquire")) == 0):
            call, error = code.array(native.call, INTEGER), code.variable(zero)
            for position in code.range(0, native.slot_count):
                call[position] = read(native.template, position)
            for position in code.range(0, count):
                call[read(native.buffer_slots, position)] = addresses[position]
            call[CALL.scratch] = read(shared, _SHARED.scratch)
            call[CALL.scratch_size] = read(shared, _SHARED.scratch_size)
            code.call_address(code.convert(driver, INTEGER), VOID, native.call)
            with code.when((call[CALL.request] > 0) | (call[JOB.unsolved_count] > 0)):
                error[0] = Traced(code, serve(is_started=True))
            code.builder.atomic_rmw("xchg", lock, INTEGER(0), "release")
            code.builder.ret(error[0].raw)
    code.builder.ret(serve(is_started=False))
    return code.module
