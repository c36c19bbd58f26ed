"""A target that runs a GPU kernel on one host thread, for tests and debugging.

Each GPU thread is an LLVM coroutine that suspends at barriers and shuffles. A scheduler runs each one as far as it can,
in ascending or descending order. A data race makes the results depend on that order.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from glinsat._codegen.gpu.target import BYTE, GpuCode
from glinsat._codegen.tracer import DOUBLE, FLAG, INDEX, INTEGER, VOID, Code, Traced
from glinsat._solver.primitives import where
from glinsat._symbolic.schedules import WARP_SIZE

MAX_SHUFFLED = 16  # values in one shuffle
_POINTER = BYTE.as_pointer()
_FINISHED = 0  # as a thread's site. Barriers count up from it, and shuffles down.


class Launch(NamedTuple):
    """The argument of an emulated kernel."""

    has_diverged: Any  # the scheduler sets it if threads wait at different sites
    is_descending: Any
    block_count: Any
    thread_count: Any
    arguments: Any  # the address of the kernel's parameters
    shared_memory: Any
    shared_bytes: Any
    sites: Any  # the address of an int64 for each thread: where it is suspended
    handles: Any  # likewise: its coroutine
    exchange: Any  # the address of `MAX_SHUFFLED` float64 numbers for each thread


class _Token(ir.Type):
    null = "none"

    def _to_string(self) -> str:
        return "token"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Token)


class EmulatedCode(GpuCode):
    def __init__(self, parameter_count: int) -> None:
        super().__init__(ir.Module(), "thread", 3, _POINTER)
        set.add(self.function.attributes, "presplitcoroutine")  # llvmlite does not list this attribute
        identity = self.call("llvm.coro.id", _Token(), INDEX(16), *[_POINTER(None)] * 3)
        frame = self.call("malloc", _POINTER, self.call("llvm.coro.size.i64", INTEGER))
        self._handle = self.call("llvm.coro.begin", _POINTER, identity, frame)
        self._exit, self._site_count = self.function.append_basic_block(), 0
        with self.builder.goto_block(self._exit):
            self.call("llvm.coro.end", FLAG, self._handle, FLAG(0), _Token()(None))
            self.builder.ret(self._handle)

        self._launch = launch = _read_launch(self)
        self.thread, self.block, self.thread_count, self.block_count = (
            self.convert(value, INDEX) for value in (*self.parameters[1:], launch.thread_count, launch.block_count)
        )
        self.shared_memory, arguments = (
            self.get_global_pointer(launch.shared_memory),
            self.array(launch.arguments, INTEGER),
        )
        self.parameters = [arguments[index] for index in range(parameter_count)]
        self.synchronize_threads()

    def synchronize_threads(self) -> None:
        self._suspend(1)

    def shuffle(self, values: Sequence[Traced], lane: Traced) -> list[Traced]:
        assert len(values) <= MAX_SHUFFLED
        exchange = self.array(self._launch.exchange, DOUBLE)
        for index, value in enumerate(values):
            exchange[self.thread * MAX_SHUFFLED + index] = value
        self._suspend(-1)
        first = (self.warp_start + (lane & (WARP_SIZE - 1))) * MAX_SHUFFLED
        results = [self.convert(exchange[first + index], value.element) for index, value in enumerate(values)]
        self._suspend(-1)
        return results

    def finish(self) -> None:
        self._suspend(_FINISHED)
        self.builder.unreachable()
        _trace_scheduler(Code(self.module, "kernel", 1))

    def _suspend(self, sign: int) -> None:
        self._site_count += 1
        self.array(self._launch.sites, INTEGER)[self.thread] = sign * self._site_count
        resumed = self.function.append_basic_block()
        outcome = self.call("llvm.coro.suspend", BYTE, _Token()(None), FLAG(0))
        self.builder.switch(outcome, self._exit).add_case(BYTE(0), resumed)
        self.builder.position_at_end(resumed)


def _read_launch(code: Code) -> Launch:
    fields = code.array(code.parameters[0], INTEGER)
    return Launch(*(fields[index] for index in range(len(Launch._fields))))


def _trace_scheduler(code: Code) -> None:
    launch, builder = _read_launch(code), code.builder
    sites, handles = code.array(launch.sites, INTEGER), code.array(launch.handles, INTEGER)

    def iterate_threads(first: Any, end: Any) -> Iterator[Traced]:
        for index in code.range(first, end):
            yield where(launch.is_descending > 0, launch.thread_count - 1 - index, index)

    def check_convergence(first: Any, end: Any) -> Traced:
        site = sites[where(launch.is_descending > 0, launch.thread_count - end, first)]
        for thread in iterate_threads(first, end):
            with code.when(~(sites[thread] == site)):
                code.array(code.parameters[0], INTEGER)[Launch._fields.index("has_diverged")] = 1
                builder.ret_void()
        return site

    for block in code.range(0, launch.block_count):
        shared_memory = builder.inttoptr(launch.shared_memory.raw, _POINTER)
        code.call("memset", _POINTER, shared_memory, INDEX(255), launch.shared_bytes.raw)  # which reads as NaN
        for thread in code.range(0, launch.thread_count):
            handle = code.call("thread", _POINTER, code.parameters[0].raw, thread.raw, block.raw)
            handles[thread] = Traced(code, builder.ptrtoint(handle, INTEGER))
        for _ in code.repeat_while(lambda: ~(check_convergence(0, launch.thread_count) == _FINISHED)):
            for first in code.range(0, launch.thread_count, WARP_SIZE):
                is_running = code.variable(code.convert(True, FLAG))
                for _ in code.repeat_while(lambda: is_running[0]):  # noqa: B023
                    for thread in iterate_threads(first, first + WARP_SIZE):
                        code.call("llvm.coro.resume", VOID, builder.inttoptr(handles[thread].raw, _POINTER))
                    is_running[0] = check_convergence(first, first + WARP_SIZE) < _FINISHED
        for thread in code.range(0, launch.thread_count):
            code.call("free", VOID, builder.inttoptr(handles[thread].raw, _POINTER))
    builder.ret_void()
