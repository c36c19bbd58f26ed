"""A thread block's copy of the matrix, scaled and in the order in which the sums read it."""

from typing import Any

from glinsat._codegen.gpu.memory import Region, Vector
from glinsat._codegen.gpu.sums import iterate_in_parallel
from glinsat._codegen.tracer import DOUBLE, SINGLE, Array, Traced, size_of
from glinsat._solver.primitives import where
from glinsat._symbolic.gpu_plan import ABSENT


class MatrixCopy:
    """Samples often share the matrix, but not `b` or the bounds. If a sample's scale factors then equal those of the
    launch's reference sample, it reads that one's copy, which stays in the cache.
    """

    def __init__(self, engine: Any, own_address: Traced, block: Traced) -> None:
        self._engine, self._code, self.own_address, job = engine, engine.code, own_address, engine.job
        self._has_reference, self._reference = job.reference > 0, job.reference + job.constants_stride * block
        self._address, self._is_scaled = self._code.variable(own_address), False

    def view(self, element: Any) -> Array:
        scaled = Region.SINGLE_MATRIX if element == SINGLE else Region.DOUBLE_MATRIX
        region = scaled if self._is_scaled else Region.UNSCALED_MATRIX
        self._engine.memory.element_bytes[region] = size_of(element)
        return self._code.array(self._address[0] + self._engine.region_offsets[region], element)

    def load(self) -> None:
        self._copy_unless(self._has_reference, None, None)

    def scale(self, row_scale: Vector, column_scale: Vector | None) -> None:
        engine, code, difference = self._engine, self._code, self._engine.reduction("max")
        with code.when(self._has_reference):
            for scale, count in ((row_scale, engine.row_count), (column_scale, engine.column_count)):
                for index in () if scale is None else iterate_in_parallel(code, 0, count):
                    own_pointers, own = dict(engine.memory.pointers), scale[index]  # type: ignore[index]
                    engine.locate_constants(self._reference)
                    difference.add(where(own == scale[index], engine.working(0.0), 1.0))  # type: ignore[index]
                    engine.memory.pointers.update(own_pointers)
            engine.finish_pass()
        self._is_scaled = True
        self._copy_unless(self._has_reference & (difference.value == 0.0), row_scale, column_scale)

    def _copy_unless(self, is_reused: Traced, row_scale: Vector | None, column_scale: Vector | None) -> None:
        engine, code, plan = self._engine, self._code, self._engine.plan
        self._address[0] = where(is_reused, self._reference, self.own_address)
        entry_count = plan.entry_count
        position_entry = plan.position_entry
        rows = plan.entry_row
        columns = plan.entry_column
        entries = engine.view_entry_indices()
        array_names = [("values", row_scale), ("coupling", column_scale)][: 1 + engine.traits.has_metric]
        for position in iterate_in_parallel(code, 0, where(is_reused, 0, plan.position_count)):
            entry, value = position_entry[position], code.variable(engine.double(0.0))
            for (array_name, first_scale), is_own in zip(array_names, (entry < entry_count, entry >= entry_count)):
                with code.when(is_own & (entry > ABSENT)):
                    value[0] = engine.read_element(array_name, entries[entry], DOUBLE)
                    for scale, indices in ((column_scale, columns), (first_scale, rows)):
                        if scale is not None:
                            value[0] *= scale[indices[entry]]
            for element in dict.fromkeys((DOUBLE, engine.element if self._is_scaled else DOUBLE)):
                self.view(element)[position] = value[0]
        code.synchronize_threads()
