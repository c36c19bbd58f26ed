"""The engine that a method sees on tensors. A pass runs once, on every row or column of every problem.

Nothing is changed in place, so autograd can unroll a method. A branch reads its mask on every device, since
that wait costs less than launching a body that is not needed.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from glinsat._memory import available
from glinsat._solver.constants import SINGLE
from glinsat._solver.declarations import create_variables
from glinsat._solver.iteration_log import is_logging, write_line
from glinsat._solver.protocol import Combine, Term
from glinsat._solver.tasks import ITERATIONS, Settings, Task
from glinsat._status import SizeLimitError
from glinsat._torch.engine.cg import cg_solver
from glinsat._torch.engine.cholesky import cholesky_solver
from glinsat._torch.engine.matrices import Layout, Matrix, reduce_into

_COMBINE: dict[str, Any] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


class Vectors:
    """Whole vectors, as attributes."""

    def __init__(self, engine: "Passes", vectors: dict[str, Tensor], mask: Tensor | None = None) -> None:
        self.__dict__.update(_engine=engine, _vectors=vectors, _mask=mask)

    def __getattr__(self, name: str) -> Any:
        return self._vectors[name]

    def __setattr__(self, name: str, value: Any) -> None:
        old = self._vectors.get(name)
        if not isinstance(value, Tensor):
            value = self._engine.working(value) if old is None else old.new_full((1, 1, 1), value)
        value = value if old is None else value.to(old.dtype)
        self._vectors[name] = value if self._mask is None else torch.where(self._mask, value, old)


class Column(Vectors):
    def __init__(self, engine: "Passes", slacks_only: bool) -> None:
        super().__init__(engine, engine.column_vectors, engine.kinds["is_slack"] if slacks_only else None)
        self.__dict__.update(engine.kinds)

    def dot(self, rows: str) -> Tensor:
        vector = self._engine.whole_rows(rows)
        return self._engine.matrix(vector.dtype).transposed_times(vector)

    def add_to(self, rows: str, amount: Any) -> None:
        vector = self._engine.row_vectors[rows]
        self._engine.row_vectors[rows] = vector + self._engine.matrix(vector.dtype).times(self._whole(amount, vector))

    def gather_reduce(self, rows: str, combine: Combine, term: Term) -> Tensor:
        layout, vector = self._engine.layout, self._engine.whole_rows(rows)
        terms = term(self._engine.matrix(vector.dtype).values, vector[..., layout.entry_row])
        return reduce_into(terms, layout.entry_column, layout.width, combine)

    def scatter_reduce(self, rows: str, combine: Combine, term: Term, amount: Any) -> None:
        layout, vector = self._engine.layout, self._engine.row_vectors[rows]
        terms = term(self._engine.matrix(vector.dtype).values, self._whole(amount, vector)[..., layout.entry_column])
        self._engine.row_vectors[rows] = _COMBINE[combine](
            vector, reduce_into(terms, layout.entry_row, layout.row_count, combine)
        )

    def coupled(self, columns: str) -> Tensor:
        layout, vector = self._engine.layout, self._vectors[columns]
        terms = self._engine.coupling.repeat(1, 1, 2) * self._whole(vector, vector)[..., layout.coupled.flatten()]
        return reduce_into(terms, layout.coupled.flip(0).flatten(), layout.width, "sum")

    def assemble(self, weight: Tensor) -> None:
        self._engine.weight = self._whole(weight, weight).expand(*self._engine.batch, -1)

    def get_uneliminated(self, rows: str) -> Tensor:
        return self._engine.uneliminated_vectors[rows]

    def set_uneliminated(self, rows: str, value: Any) -> None:
        self._engine.uneliminated_vectors[rows] = self._whole(value, self._engine.working(0.0))

    def _whole(self, value: Any, like: Tensor) -> Tensor:
        value = value.to(like.dtype) if isinstance(value, Tensor) else like.new_full((1, 1, 1), value)
        value = value if self._mask is None else torch.where(self._mask, value, 0.0)
        return value.expand(-1, self._engine.batch[1], self._engine.layout.width)


class Reduction:
    def __init__(self, engine: "Passes", combine: Combine) -> None:
        self._engine, self._combine = engine, combine
        self.value = engine.working(torch.inf if combine == "min" else 0.0)

    def add(self, value: Any) -> None:
        if length := self._engine.pass_length:
            whole = self._engine.working(value).expand(-1, -1, length)
            reduce: Any = {"sum": whole.sum, "max": whole.amax, "min": whole.amin}[self._combine]
            self.value = _COMBINE[self._combine](self.value, reduce(-1, keepdim=True))


class Passes:
    """See `protocol.Engine`. It works on some `samples`, and stores only their `pending` blocks, or all if None."""

    def __init__(
        self, layout: Layout, task: Task, arrays: dict[str, Any], settings: Settings, samples: Tensor, pending: Any
    ) -> None:
        self.layout, self.task, self.traits, self.arrays = layout, task, task.traits, arrays
        self.samples, self.pending, self.batch = samples, pending, (len(samples), layout.block_group.block_count)
        self.dtype = torch.float32 if self.traits.precision is SINGLE else torch.float64
        self._settings = {name: self.working(float(value)) for name, value in settings._asdict().items()}
        scalars, self.row_vectors, self.column_vectors = create_variables(task.method)
        self.uneliminated_vectors: dict[str, Tensor] = {}
        self.state, self.pass_length = Vectors(weakref.proxy(self), scalars), 0  # a cycle would keep the vectors
        self.weight: Any = None
        self.coupling: Any = None
        index, (first, end, scored) = layout.index, layout.block_group.kinds
        is_unregularized = self.traits.has_unregularized and (index >= first) & (index < end)
        is_uneliminated = self.traits.has_uneliminated and layout.is_uneliminated
        self.kinds: dict[str, Any] = dict(
            index=index, is_slack=index >= scored, is_unregularized=is_unregularized, is_uneliminated=is_uneliminated
        )

    def _convert(self, value: Any, dtype: torch.dtype) -> Tensor:
        if isinstance(value, Tensor):
            return value.to(dtype)
        return self.samples.new_full((1, 1, 1), value, dtype=torch.bool if isinstance(value, bool) else dtype)

    def working(self, value: Any) -> Tensor:
        return self._convert(value, self.dtype)

    def double(self, value: Any) -> Tensor:
        return self._convert(value, torch.float64)

    def single(self, value: Any) -> Tensor:
        return self._convert(value, torch.float32)

    system, wide = working, double

    def setting(self, name: str) -> Tensor:
        return self._settings[name]

    def columns(self, slacks_only: bool = False) -> list[Column]:
        self.pass_length = self.layout.width
        return [Column(self, slacks_only)]

    def rows(self) -> list[Vectors]:
        self.pass_length = self.layout.row_count
        row = Vectors(self, self.row_vectors)
        row.__dict__["index"] = torch.arange(self.layout.row_count, device=self.samples.device)[None, None]
        return [row]

    def whole_rows(self, vector: str) -> Tensor:
        return self.row_vectors[vector].expand(-1, self.batch[1], self.layout.row_count)

    def reduction(self, combine: Combine) -> Reduction:
        return Reduction(self, combine)

    def while_any(self, flag: str) -> Iterator[None]:
        limit = self._unrolling_limit()
        for iteration in itertools.count():
            mask = getattr(self.state, flag)
            if iteration and not (mask if self.pending is None else mask & self.pending).any():
                return
            if iteration > limit:
                raise SizeLimitError(
                    f'backward="unrolled" has kept {iteration} iterations, which fill most of the free memory. '
                    'Use backward="implicit", a smaller batch or a looser tol'
                )
            yield

    def _unrolling_limit(self) -> float:
        """The iterations whose saved tensors fit in memory."""
        needed = [name for name, array in self.arrays.items() if array is not None and array.requires_grad]
        if not (torch.is_grad_enabled() and needed):
            return torch.inf
        each = (
            10 * self.layout.width + 16 * self.layout.row_count + 4 * len(self.layout.entry_row) * ("values" in needed)
        )
        return 0.7 * available(self.samples.device) / (self.batch[0] * each * self.dtype.itemsize + 80_000)

    def if_any(self, mask: Tensor) -> list[None]:
        return [None] * bool(mask.any())

    def once_all(self, mask: Tensor) -> list[None]:
        return [None] * bool(mask.all())

    def constants(self) -> list[None]:
        return [None]

    def _read(self, array_name: str, indices: Tensor, dtype: torch.dtype) -> Tensor:
        samples_data = self.arrays[array_name]
        if samples_data is None:
            return indices.new_zeros(1, *indices.shape, dtype=dtype)
        return (samples_data if len(samples_data) == 1 else samples_data[self.samples])[:, indices].to(dtype)

    def _write(self, array_name: str, indices: Tensor, values: Tensor) -> None:
        samples_data, at = self.arrays[array_name], (self.samples[:, None, None], indices)
        if samples_data is None:
            return
        values = values.to(samples_data.dtype).expand(*self.batch, indices.shape[1])
        samples_data[at] = values if self.pending is None else torch.where(self.pending, values, samples_data[at])

    def _get_column_indices(self, array_name: str) -> Tensor:
        covers_all = self.arrays[array_name] is None or self.arrays[array_name].shape[1] == self.layout.column_count
        return self.layout.columns if covers_all else self.layout.columns[:, : self.layout.scored]

    def load_sample(self, array_name: str) -> Tensor:
        return self._read(array_name, self.samples.new_zeros(1, 1), torch.float64)

    def load_columns(self, array_name: str, vector: str, double: bool = False) -> None:
        values = self._read(array_name, self._get_column_indices(array_name), torch.float64 if double else self.dtype)
        self.column_vectors[vector] = torch.nn.functional.pad(values, (0, self.layout.width - values.shape[-1]))

    def load_rows(self, array_name: str, vector: str) -> None:
        self.row_vectors[vector] = self._read(array_name, self.layout.rows, torch.float64)

    def load_matrix(self) -> None:
        self._matrices = {torch.float64: Matrix(self.layout, self._read("values", self.layout.entries, torch.float64))}
        if self.traits.has_metric:
            self.coupling = self._read("coupling", self.layout.couplings, self.dtype)

    def matrix(self, dtype: torch.dtype) -> Matrix:
        if dtype not in self._matrices:
            self._matrices[dtype] = Matrix(self.layout, self._matrices[torch.float64].values.to(dtype))
        return self._matrices[dtype]

    def scale_matrix(self, rows: str, columns: str | None) -> None:
        layout, values = self.layout, self.matrix(torch.float64).values
        if columns is not None:
            values = values * self.column_vectors[columns][..., layout.entry_column]
            if self.traits.has_metric:
                self.coupling = self.coupling * self.working(self.column_vectors[columns][..., layout.coupled].prod(-2))
        self._matrices = {torch.float64: Matrix(layout, values * self.whole_rows(rows)[..., layout.entry_row])}

    def store_columns(self, array_name: str, vector: str) -> None:
        indices = self._get_column_indices(array_name)
        self._write(
            array_name, indices, self.column_vectors[vector].expand(-1, -1, self.layout.width)[..., : indices.shape[1]]
        )

    def store_rows(self, array_name: str, vector: str) -> None:
        self._write(array_name, self.layout.rows, self.whole_rows(vector))

    def find_sample_max(self, array_name: str, term: Callable[[Tensor], Tensor]) -> Tensor:
        array = self.arrays[array_name]
        terms = term(array if len(array) == 1 else array[self.samples]).double()
        return torch.nn.functional.pad(terms, (0, 1)).amax(1)[:, None, None]

    def load_report(self, array_name: str, field: int) -> Tensor:
        return self._read(array_name, self.layout.report_indices[:, field, None], self.dtype)

    def earlier_iterations(self) -> Tensor:
        return self.working(0.0) if self.pending is None else self.load_report("report", ITERATIONS)

    def report(self, status: Any, iterations: Any, violation: Any) -> None:
        parts = (self.single(part).detach() for part in (status, iterations, violation, self.task.backend_index))
        self._write("report", self.layout.report_indices, torch.cat(torch.broadcast_tensors(*parts), -1))

    def log(self, **measures: Tensor) -> None:
        if is_logging():
            first = ((name, float(value.detach().flatten()[0])) for name, value in measures.items())
            write_line(self.task, int(self.samples[0]), first)

    def begin_assembly(self) -> None:
        pass

    def factor(self, dual_regularization: str, drop_dependent_rows: bool = False) -> None:
        arguments = self.matrix(self.dtype), self.weight, self.row_vectors[dual_regularization]
        if self.layout.is_factored:
            self._solver = cholesky_solver(*arguments, self.coupling, self.traits.precision)
        else:
            self._solver = cg_solver(*arguments, self.traits.precision)

    def solve(self, rows: str) -> None:
        rhs = self.row_vectors[rows].expand(*self.batch, self.layout.row_count)
        self.row_vectors[rows], uneliminated = self._solver(rhs, self.uneliminated_vectors.get(rows))
        if uneliminated is not None:
            self.uneliminated_vectors[rows] = uneliminated
