"""The gradients by the set's data. A kernel stores each sample's, and the caller sums those of shared data."""

from collections.abc import Callable
from typing import Any

from glinsat._codegen.tracer import Traced
from glinsat._solver.declarations import declare_state
from glinsat._solver.gradients import gradients
from glinsat._solver.state import Answer, Gradients


@declare_state(Answer, Gradients)
def sample_gradients(engine: Any) -> None:
    """It needs float64 as its working precision."""
    gradients(engine, _Outputs(engine))


class _Outputs:
    """See `gradients.Outputs`."""

    def __init__(self, engine: Any) -> None:
        self._engine, self.store_columns, self.store_rows = engine, engine.store_columns, engine.store_rows

    def has(self, array_name: str) -> Traced:
        return self._engine.arrays[array_name].address > 0

    def sum_columns(self, vector: str) -> Traced:
        total = self._engine.reduction("sum")
        for column in self._engine.columns():
            total.add(getattr(column, vector))
        return total.value

    def store_entries(self, array_name: str, value: Callable[[Any, Any], Traced]) -> None:
        with self._engine.code.when(self.has(array_name)):
            for index, row, column in self._engine.iterate_entries():
                self._engine.write_element(array_name, index, value(row, column))
