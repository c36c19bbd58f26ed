"""The exported function under construction, with its constants and its workspace."""

from typing import Any

import numpy as np
from llvmlite import ir

from glinsat._codegen.cpu.target import CACHE_LINE
from glinsat._codegen.tracer import INDEX, INTEGER, Array, Code, Traced, size_of
from glinsat._runtime.cpu.records import Pointer, Record, RecordArray


class Function(Code):
    """Its last parameter is the workspace's address."""

    def __init__(self, name: str, parameter_count: int) -> None:
        super().__init__(ir.Module(), name, parameter_count, INDEX)
        self.workspace_bytes = 0
        self._globals: dict[int, tuple[Any, Any]] = {}  # by the id of an object, which the entry keeps alive

    def allocate(self, count: int, element: Any) -> Array:
        """In the workspace."""
        address = self.parameters[-1] + self.workspace_bytes
        self.workspace_bytes += -(-count * size_of(element) // CACHE_LINE) * CACHE_LINE
        return self.array(address, element)

    def locate_constant(self, data: Any) -> Traced:
        return Traced(self, self._get_slot(data))

    def _get_slot(self, field: Any) -> Any:
        """A constant integer. An array, a `Record` or a list of fields becomes a global, and gives its address."""
        if isinstance(field, ir.Function):
            return field.ptrtoint(INTEGER)
        if isinstance(field, Pointer):
            return self._get_slot(field.target).add(INTEGER(field.byte_offset))
        if not isinstance(field, np.ndarray | Record | RecordArray | list):
            return INTEGER(int(field))
        if id(field) not in self._globals:
            if not isinstance(field, np.ndarray):
                slots = [*map(self._get_slot, field if isinstance(field, list) else field.fields)]
                value = ir.ArrayType(INTEGER, len(slots))(slots)
            else:  # a vector load may overrun it
                content = bytearray(field.tobytes() + bytes(CACHE_LINE))
                value = ir.ArrayType(ir.IntType(8), len(content))(content)
            variable = ir.GlobalVariable(self.module, value.type, f"data_{len(self._globals)}")
            variable.initializer, variable.global_constant, variable.align = value, True, CACHE_LINE
            self._globals[id(field)] = field, variable.ptrtoint(INTEGER)
        return self._globals[id(field)][1]
