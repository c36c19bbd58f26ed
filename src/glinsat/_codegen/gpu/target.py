"""What a GPU kernel needs beyond the tracer: thread indices, shared memory, barriers and shuffles."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from glinsat._codegen.tracer import DOUBLE, INDEX, VOID, Array, Code, Traced, size_of
from glinsat._symbolic.schedules import WARP_SIZE

BYTE = ir.IntType(8)
_GLOBAL_SPACE, _SHARED_SPACE = 1, 3
_ALL_LANES = INDEX(-1)


class GpuCode(Code):
    """Every thread of a block must reach each barrier, and every thread of a warp each shuffle."""

    integer = INDEX  # a GPU emulates 64-bit arithmetic with several instructions

    thread: Traced
    thread_count: Traced
    block: Traced
    block_count: Traced
    shared_memory: Any  # a pointer to bytes

    def get_alignment(self, kind: Any) -> int:
        return min(size_of(kind), 16)

    @property
    def lane(self) -> Traced:
        return self.thread & (WARP_SIZE - 1)

    @property
    def warp_start(self) -> Traced:
        """The first thread of this warp."""
        return self.thread & -WARP_SIZE

    def view_bytes(self, pointer: Any, kind: Any, read_only: bool = False) -> Array:
        return Array(self, self.builder.bitcast(pointer, kind.as_pointer()), kind, read_only)

    def array(self, address: Traced, kind: Any, read_only: bool = False) -> Array:
        return self.view_bytes(self.get_global_pointer(address), kind, read_only)

    def get_global_pointer(self, address: Traced) -> Any:
        return self.builder.inttoptr(address.raw, BYTE.as_pointer())

    def synchronize_threads(self) -> None:
        raise NotImplementedError

    def shuffle(self, values: Sequence[Traced], lane: Traced) -> list[Traced]:
        """The floating-point `values` that this lane of the warp holds."""
        raise NotImplementedError

    def finish(self) -> None:
        raise NotImplementedError


class PtxCode(GpuCode):
    """Pointers are generic, and LLVM infers their address spaces from where they start."""

    def __init__(self, parameter_count: int) -> None:
        super().__init__(ir.Module(), "kernel", parameter_count)
        self.function.calling_convention = "ptx_kernel"
        self.thread, self.thread_count, self.block, self.block_count = (
            Traced(self, self.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", INDEX))
            for name in ("tid", "ntid", "ctaid", "nctaid")
        )
        shared = ir.GlobalVariable(self.module, ir.ArrayType(BYTE, 0), "shared", _SHARED_SPACE)
        shared.align = 16
        self.shared_memory = self.builder.addrspacecast(shared, BYTE.as_pointer())

    def get_global_pointer(self, address: Traced) -> Any:
        pointer = self.builder.inttoptr(address.raw, BYTE.as_pointer(_GLOBAL_SPACE))
        return self.builder.addrspacecast(pointer, BYTE.as_pointer())

    def synchronize_threads(self) -> None:
        self.call("llvm.nvvm.barrier0", VOID)

    def shuffle(self, values: Sequence[Traced], lane: Traced) -> list[Traced]:
        builder, results = self.builder, []
        for value in values:
            word_count = 2 if value.element == DOUBLE else 1
            words = builder.bitcast(value.raw, ir.VectorType(INDEX, word_count))
            for index in map(INDEX, range(word_count)):
                arguments = _ALL_LANES, builder.extract_element(words, index), lane.raw, INDEX(WARP_SIZE - 1)
                words = builder.insert_element(
                    words, self.call("llvm.nvvm.shfl.sync.idx.i32", INDEX, *arguments), index
                )
            results.append(Traced(self, builder.bitcast(words, value.element)))
        return results

    def finish(self) -> None:
        self.builder.ret_void()


def load_adjacent(array: Array, index: Any, count: int) -> list[Traced]:
    """One vector load, so `index` must be a multiple of `count`."""
    code, loaded = array.code, array.lanes_at(index, count)[0].raw
    return [Traced(code, code.builder.extract_element(loaded, INDEX(k))) for k in range(count)]


def store_adjacent(array: Array, index: Any, values: Sequence[Any]) -> None:
    code, target = array.code, array.lanes_at(index, len(values))
    vector = target.kind(ir.Undefined)
    for k, value in enumerate(values):
        vector = code.builder.insert_element(vector, code.convert(value, array.element).raw, INDEX(k))
    target[0] = Traced(code, vector)
