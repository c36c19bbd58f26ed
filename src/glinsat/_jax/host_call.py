"""One operator in a compiled JAX program: runs it on the host, on XLA's buffers."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from glinsat._arrays import Array
from glinsat._codegen.descriptors import Placeholder
from glinsat._context import NUMPY
from glinsat._derivatives.signatures import SOLVE, SOLVE_NORMAL, Signature
from glinsat._derivatives.solve import LOWER, METRIC, RHS, UPPER, VALUES
from glinsat._jax.ffi import NativeCall, get_handler
from glinsat._planner.calls import NormalSolve, Solve
from glinsat._planner.failures import check_derivative
from glinsat._planner.structures import mark_constant
from glinsat._runtime.cpu.program import CALL, JOB, load_driver
from glinsat._runtime.cpu.threads import find_openmp_entry
from glinsat._solver.tasks import REPORT_WIDTH, STATUS, NormalProblem

_COUNTS = 10  # the index of the argument with which `run_solve` raises on a failure
_NORMAL_DATA = {3, 4}  # the indices of `values` and `rhs` for `run_solve_normal`
# Reading the data can give a faster plan, but needs Python. Below this many scores, that costs more than it gains.
_MIN_INSPECTED_SIZE = 1 << 12
_MAX_RETAINED_BYTES = 256 << 20  # of scratch memory


class HostCall:
    """`arguments` has the constants, and traced arrays at `indices`."""

    def __init__(self, signature: Signature, arguments: Sequence[Any], indices: Sequence[int]) -> None:
        self.signature, self.indices, self.arguments = signature, indices, list(arguments)
        mark_constant(*[argument for argument in arguments if isinstance(argument, np.ndarray)])
        for index in indices:
            self.arguments[index] = Placeholder(arguments[index].shape, arguments[index].dtype)
        self.operands = [self.arguments[index] for index in indices]
        self.results = [Placeholder(s, np.dtype(d)) for s, d in signature.describe_results(self.arguments)]
        self.is_strict = signature is SOLVE and bool(arguments[_COUNTS])
        if self.is_strict:  # compiled code cannot raise
            self.arguments[_COUNTS] = []

    def call_through_ffi(self, operands: Sequence[Array]) -> Sequence[Array]:
        types = [jax.ShapeDtypeStruct(*result) for result in self.results]
        return get_handler().emit_call(self._serve, self.plan_native_call(), operands, types)

    def call_through_callback(self, operands: Sequence[Array]) -> Sequence[Array]:
        """For a device other than the CPU. Arrays travel as bytes, since without x64 JAX would round float64."""

        def run(*given: Any) -> list[np.ndarray]:
            results = [np.empty(*result) for result in self.results]
            arrays = [np.array(array).view(own.dtype)[..., 0] for array, own in zip(given, self.operands)]
            self.run(arrays, results)
            return [result[..., None].view(np.uint8) for result in results]

        types = [jax.ShapeDtypeStruct((*shape, dtype.itemsize), np.uint8) for shape, dtype in self.results]
        results = jax.pure_callback(run, types, *[jax.lax.bitcast_convert_type(own, np.uint8) for own in operands])
        return [jax.lax.bitcast_convert_type(result, own.dtype) for result, own in zip(results, self.results)]

    def plan_native_call(self) -> NativeCall:
        return NativeCall()

    def run(self, operands: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> None:
        """Fills `results`."""
        found = self.signature.run(*self.fill(operands))
        for result, own in zip(results, found if isinstance(found, tuple | list) else [found]):
            result[...] = own

    def resume(self, operands: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> None:
        """Completes an execution that the handler has started."""
        raise NotImplementedError

    def fill(self, operands: Sequence[Any]) -> list[Any]:
        return list((dict(enumerate(self.arguments)) | dict(zip(self.indices, operands))).values())

    def _serve(self, addresses: Sequence[int], is_started: bool) -> None:
        arrays = list(map(_view_buffer, addresses, (*self.operands, *self.results)))
        (self.resume if is_started else self.run)(arrays[: len(self.operands)], arrays[len(self.operands) :])


class DriverCall(HostCall):
    """For `solve` and `solve_normal`, which are each one call of the driver."""

    def plan_native_call(self) -> NativeCall:
        leader, is_solve = self.arguments[self.signature.leader], self.signature is SOLVE
        if is_solve and METRIC in self.indices:  # Python splits it into two arrays
            return NativeCall()
        prepared = self._prepare(self.arguments)
        is_inspected = {*self.indices} & ({VALUES, RHS, LOWER, UPPER} if is_solve else _NORMAL_DATA)
        if math.prod(leader.shape) >= _MIN_INSPECTED_SIZE and (
            is_inspected or (is_solve and prepared.plan.reads_scores)
        ):
            return NativeCall()
        self._program, self._arrays = self._plan(prepared, self.arguments, self.results)
        # An operand that the program does not take goes to a spare slot after the call.
        slots = {id(array): self._program.get_slot(name) for name, array in zip(self._program.names, self._arrays)}
        packed = self._program.pack_call(self._arrays, math.prod(leader.shape[:-1]))
        self._template = np.frombuffer(packed, np.int64).copy()
        self._template[[CALL.max_threads, CALL.parallel]] = NUMPY.get_thread_count(), find_openmp_entry()
        self._call = (ctypes.c_int64 * ((count := len(self._template)) + 1))()
        buffer_slots = np.array([slots.get(id(array), count) for array in (*self.operands, *self.results)])
        return NativeCall(self._template, ctypes.addressof(self._call), count, buffer_slots)

    def run(self, operands: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> None:
        arguments = self.fill(operands)
        program, arrays = self._plan(self._prepare(arguments), arguments, results)
        if not program.bind(arrays, math.prod(results[0].shape[:-1]), (), NUMPY)(arrays):
            self._report_failures(arrays, results)

    def resume(self, operands: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> None:
        call, owned = self._call, dict[str, Any]()
        while call[CALL.request]:
            if call[CALL.scratch_size] < (size := call[CALL.needed_bytes]) <= _MAX_RETAINED_BYTES:
                call[CALL.scratch], call[CALL.scratch_size] = get_handler().grow_scratch(size)
            self._program.serve_request(call, owned)
            load_driver().run(ctypes.addressof(call))
        if call[JOB.unsolved_count]:
            buffers = dict(zip(map(id, (*self.operands, *self.results)), (*operands, *results)))
            self._report_failures([buffers.get(id(array), array) for array in self._arrays], results)

    def _prepare(self, arguments: Sequence[Any]) -> Any:
        return (Solve if self.signature is SOLVE else NormalSolve)(*arguments)

    def _plan(self, prepared: Any, arguments: Sequence[Any], results: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        """The program, and its arrays. They include a report for each block."""
        program, inputs = prepared.plan_call(*arguments[: self.signature.leader + 1])
        block_count = prepared.solver.block_count
        if self.signature is SOLVE and block_count == 1:
            return program, (*inputs, *results, None)
        report = np.empty((math.prod(results[0].shape[:-1]), block_count * REPORT_WIDTH), np.float32)
        return program, (*inputs, *results[:4], report, *results[4:])

    def _report_failures(self, arrays: Sequence[Any], results: Sequence[np.ndarray]) -> None:
        if self.signature is SOLVE_NORMAL:
            check_derivative(NormalProblem(*arrays[: len(NormalProblem._fields)]), arrays[-1])
        elif self.is_strict:
            results[0][results[-1][..., STATUS] != 0] = np.nan


def prepare_host_call(signature: Signature, arguments: Sequence[Any], indices: Sequence[int]) -> HostCall:
    has_samples = math.prod(arguments[signature.leader].shape[:-1]) > 0
    return (DriverCall if has_samples and signature in (SOLVE, SOLVE_NORMAL) else HostCall)(
        signature, arguments, indices
    )


def _view_buffer(address: int, like: Placeholder) -> np.ndarray:
    if not (size := math.prod(like.shape) * like.dtype.itemsize):
        return np.empty(*like)
    return np.ndarray(like.shape, like.dtype, (ctypes.c_char * size).from_address(address))
