"""Follows a tensor that is a module's buffer, which a checkpoint, a cast or an assignment may change or replace."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from glinsat._entries import Entries
from glinsat._problem.sources import Leaf, get_roundoff
from glinsat._torch.devices import to_storage_device
from glinsat._torch.operators import library
from glinsat._torch.private import is_exporting
from glinsat._torch.tracing import is_live

_sparse_buffers: "weakref.WeakValueDictionary[int, Buffer]" = weakref.WeakValueDictionary()


@dataclass(eq=False)
class View:
    """Where a view's elements lie in its base, in row-major order. That holds for any dtype, device and strides."""

    index: Tensor
    base_shape: tuple[int, ...]

    def get_state(self) -> Any:
        return {"view": [self.index, self.base_shape]}

    @classmethod
    def from_state(cls, state: Any) -> "View | None":
        return state and cls(*state["view"])

    def select(self, name: str, base: Tensor) -> Tensor:
        if base.shape != self.base_shape:
            raise ValueError(
                f"The set was built on a view of {name!r}, whose shape has changed from {self.base_shape} to "
                f"{tuple(base.shape)}; build the set again"
            )
        if self.index.device != base.device and base.is_cuda and not torch.compiler.is_compiling():
            with torch.inference_mode(False):
                self.index = self.index.to(base.device)
        return base.reshape(-1).index_select(0, self.index.to(base.device).reshape(-1)).reshape(self.index.shape)


@dataclass(eq=False)
class Buffer(Leaf, tag="buffer"):
    """The entry `name` of a module's table of buffers, or a view of it. `initial` is the value that the set saw."""

    table: dict[str, Any]
    name: str
    initial: Tensor
    view: View | None = None

    def __reduce__(self) -> Any:
        return Buffer, (self.table, self.name, self.initial, self.view)  # a copy needs its own identity

    def __post_init__(self) -> None:
        self._pattern: Any = None
        if self.initial.dim() == 2 and not (self.initial.dense_dim() or self.initial.is_meta):  # a sparse matrix
            _sparse_buffers[id(self)] = self
            self._pattern = (
                torch.tensor(id(self), device="cpu"),
                _coalesce(self.initial).indices().cpu(),
                *self.initial.shape,
            )

    def _needs_operator(self) -> bool:
        """Whether Dynamo is tracing, and cannot take the buffer because it is sparse."""
        return self._pattern is not None and torch.compiler.is_dynamo_compiling() and not is_exporting()

    def get_state(self) -> Any:
        return [self.table, self.name, self.initial, self.view and self.view.get_state()]

    @classmethod
    def from_state(cls, state: Any) -> "Buffer":
        return cls(*state[:3], *map(View.from_state, state[3:]))

    def get_data(self, *_: Any) -> Any:
        return self.table.get(self.name)

    def get_roundoff(self, *_: Any) -> float:
        return get_roundoff(self.initial)

    def read(self, *_: Any) -> Any:
        """A cast of the model does not round it: while the buffer is only a cast of `initial`, that is the value."""
        if self._needs_operator():
            return Entries(torch.ops.glinsat.sparse_buffer(*self._pattern[:2]), *self._pattern[1:])
        return self.initial if self.is_unchanged() else self.read_entry()

    def read_entry(self) -> Tensor:
        if (buffer := self.table.get(self.name)) is None:
            raise ValueError(f"The set was built on the buffer {self.name!r}, which is gone; build the set again")
        return buffer if self.view is None else self.view.select(self.name, buffer)

    def is_unchanged(self) -> bool:
        if self._needs_operator():
            return False
        now = self.read_entry()
        if is_live(now) or now.is_meta or self.initial.is_meta or now.layout != self.initial.layout:
            return False
        if now.is_cuda and torch.cuda.is_current_stream_capturing():  # values may not be read
            return False
        now = to_storage_device(now)
        if self.initial.device != now.device:
            with torch.inference_mode(False):
                self.initial = self.initial.to(now.device)
        if now.layout == torch.strided:
            return torch.equal(now, self.initial.to(now.dtype))
        now, first = _coalesce(now), _coalesce(self.initial)
        has_same_pattern = now.shape == first.shape and torch.equal(now.indices(), first.indices())
        return has_same_pattern and torch.equal(now.values(), first.values().to(now.dtype))


def _coalesce(sparse: Tensor) -> Tensor:
    return sparse.to_sparse_coo().coalesce()


def _read_sparse_values(identity: Tensor, index: Tensor) -> Tensor:
    """The operator through which a compiled graph reads a sparse buffer, each time that it runs."""
    buffer = _sparse_buffers[int(identity)]
    now = _coalesce(buffer.read())
    if now.requires_grad or now.shape != buffer.initial.shape or not torch.equal(now.indices().cpu(), index):
        raise ValueError(
            f"The sparse buffer {buffer.name!r} has other entries than when the set was built, or needs a gradient. "
            "torch.compile can follow only its values; build the set again, or store the matrix dense"
        )
    return now.values().to("cpu", torch.float64, copy=True)


library.define("sparse_buffer(Tensor identity, Tensor index) -> Tensor", tags=torch.Tag.cudagraph_unsafe)
library.impl("sparse_buffer", _read_sparse_values, "CompositeExplicitAutograd")
torch.library.register_fake(
    "glinsat::sparse_buffer", lambda _, index: index.new_empty(index.shape[1], dtype=torch.float64), lib=library
)
