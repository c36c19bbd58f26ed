"""The array namespace for tensors. Importing this module registers it.

torch's own functions accept `axis` and `keepdims`, so only those that differ from the standard are wrapped.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glinsat._arrays import Namespace, register_namespace
from glinsat._torch import private
from glinsat._torch.devices import to_storage_device
from glinsat._torch.owners import find_source
from glinsat._torch.tracing import can_read, is_live, is_statically_true

_CACHED_ELEMENT_COUNT = 1 << 16


class TorchNamespace(Namespace):
    name = "torch"
    array_types = Tensor, torch.device
    number_types = float, int, torch.SymInt, torch.SymFloat
    size_types = int, np.integer, torch.SymInt
    host = torch.device("cpu")

    def __init__(self) -> None:
        super().__init__(torch)
        vars(self).update(max=torch.amax, min=torch.amin, broadcast_arrays=torch.broadcast_tensors)
        vars(self).update(concat=torch.cat, moveaxis=torch.movedim, clip=torch.clamp)  # aliases have no rule for vmap
        vars(self).update(find_source=find_source, sigmoid=torch.sigmoid, is_compiling=torch.compiler.is_compiling)
        vars(self).update(can_read=can_read, is_live=is_live, is_statically_true=is_statically_true)

    def get_device(self, array: Tensor) -> torch.device:
        return array.device

    def choose_device(self, arrays: Sequence[Any]) -> torch.device:
        """Any other device wins over the CPU."""
        return [*[array.device for array in arrays if isinstance(array, Tensor) and not array.is_cpu], self.host][0]

    def to_device(self, array: Any, device: torch.device) -> Tensor:
        """A CPU scalar travels as a kernel argument: a copy would stall the stream, and break graph capture."""
        if not isinstance(array, Tensor):
            array = torch.from_numpy(_as_shareable(array))
        if array.device == device:
            return array
        return torch.zeros_like(array, device=device) + array if array.is_cpu and not array.dim() else array.to(device)

    def to_numpy(self, array: Tensor) -> np.ndarray:
        return array.numpy(force=True)

    to_host = to_numpy

    def as_scores(self, name: str, array: Tensor) -> Tensor:
        if not array.is_floating_point() or array.layout != torch.strided:
            raise TypeError(f"{name} must be a dense floating-point tensor; got {array.dtype}, {array.layout}")
        return to_storage_device(array)

    def as_field(self, name: str, array: Tensor) -> Tensor:
        if array.is_complex():
            raise TypeError(f"{name} must be real; got {array.dtype}")
        return to_storage_device(array)

    def get_roundoff(self, data: Tensor) -> float:
        return torch.finfo(data.dtype).eps / 2 if data.is_floating_point() and data.dtype != torch.float64 else 0.0

    def list_entries(self, array: Tensor) -> tuple[Tensor, Tensor] | None:
        if array.layout == torch.strided or array.dense_dim():
            return None
        listed = (array if array.is_sparse else array.to_sparse_coo()).coalesce()
        return listed.indices(), listed.values()

    def build_sparse(self, index: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
        return _build_sparse_tensor(index, values, shape).coalesce().clone()

    def to_dense(self, array: Tensor) -> Tensor:
        return array if array.layout == torch.strided else array.to_dense()

    def astype(self, array: Tensor, dtype: torch.dtype) -> Tensor:
        return array if array.dtype == dtype else array.to(dtype=dtype)  # as a keyword it is parsed sooner

    def take_along_axis(self, array: Tensor, indices: Tensor, axis: int = -1) -> Tensor:
        """It does not broadcast. `take_along_dim` would specialise symbolic sizes."""
        return array.gather(axis, indices)

    def sort(self, array: Tensor, axis: int = -1) -> Tensor:
        return array.sort(axis).values

    def copy(self, array: Tensor) -> Tensor:
        return array.clone()

    def ascontiguousarray(self, array: Tensor) -> Tensor:
        return array.contiguous()

    def broadcast_to(self, array: Tensor, shape: Sequence[int]) -> Tensor:
        return array.expand(size=shape)

    def nonzero(self, array: Tensor) -> tuple[Tensor, ...]:
        """`as_tuple` would use `unbind`, whose results a lazy device leaves on the CPU."""
        coordinates = array.nonzero()
        return tuple(coordinates[:, axis] for axis in range(array.dim()))

    def stop_gradient(self, array: Tensor) -> Tensor:
        return array.detach()

    def has_values(self, array: Tensor) -> bool:
        return not array.is_meta

    def can_cache(self, array: Tensor) -> bool:
        return not self.is_tracing() and type(array) is Tensor

    def is_same_size(self, size: int, expected: int) -> bool:
        """An exported program takes any batch size, so it must have no guard on one."""
        return is_statically_true(size == expected) if torch.compiler.is_exporting() else size == expected

    def is_tracing(self) -> bool:
        return torch.compiler.is_compiling() or private.transforms_are_active() or private.jit_is_tracing()

    def constant_scope(self) -> Any:
        """A set made during validation may go on to training."""
        return torch.inference_mode(False)

    def ignore_float_errors(self) -> Any:
        return contextlib.nullcontext()

    def fill_vector(self, length: int, value: float, device: torch.device) -> Tensor:
        return torch.full((length,), value, dtype=torch.float64, device=device)

    def zero_nonfinite(self, array: Tensor, fill: float = 0.0) -> Tensor:
        return array.nan_to_num(fill, fill, fill)

    def pad_end(self, array: Tensor, count: int, fill: float = 0.0) -> Tensor:
        return torch.nn.functional.pad(array, (0, count), value=fill)

    def split_last_axis(self, array: Tensor, lengths: Sequence[int]) -> Sequence[Tensor]:
        return array.split(list(lengths), -1)

    def sum_to_size(self, array: Tensor, shape: Sequence[int]) -> Tensor:
        return array.sum_to_size(shape)

    def gather(self, array: Tensor, index: Tensor) -> Tensor:
        """`index_select` takes several times as long on a batch."""
        return array.gather(-1, index.expand(*array.shape[:-1], -1))

    def segment_sum(self, terms: Tensor, index: Tensor, length: int) -> Tensor:
        return terms.new_zeros(*terms.shape[:-1], length).index_add(-1, index, terms)

    def segment_max(self, terms: Tensor, index: Tensor, length: int) -> Tensor:
        return terms.new_zeros(*terms.shape[:-1], length).scatter_reduce(-1, index.expand(terms.shape), terms, "amax")

    def segment_min(self, terms: Tensor, index: Tensor, length: int) -> Tensor:
        start = terms.new_full((*terms.shape[:-1], length), math.inf)
        return start.scatter_reduce(-1, index.expand(terms.shape), terms, "amin")

    def build_triangle_index(self, size: int, device: torch.device) -> Tensor:
        return torch.tril_indices(size, size, -1, device=device)

    def is_positive_definite(self, matrix: Tensor) -> Tensor:
        return torch.linalg.cholesky_ex(matrix).info == 0

    def update_on_host(self, function: Any, arrays: Sequence[Tensor], is_skipped: Tensor, index: Tensor) -> Any:
        return getattr(torch.ops.glinsat, function.__name__).default(*arrays, is_skipped, index)

    def compute_row_max(self, matrix: Tensor) -> Tensor:
        if can_read(matrix):  # several times as fast as `amax` on short rows
            return torch.max_pool1d(matrix.reshape(1, -1), matrix.shape[-1]).reshape(matrix.shape[:-1])
        return matrix.amax(-1)

    def dense_matvec(self, x: Tensor, transposed: Tensor) -> Tensor:
        """With a shared matrix, a contiguous batch is one product and not one for each sample."""
        if transposed.dim() == 2 and x.dim() > 1:
            return x.contiguous() @ transposed
        return (x.unsqueeze(-2) @ transposed).squeeze(-2)

    def sparse_matvec(self, values: Tensor, index: Tensor, x: Tensor, row_count: int) -> Tensor:
        """torch's sparse product is several times as fast on a batch, but few transforms can follow it."""
        is_batch = values.dim() == 1 and x.dim() == 2 and x.dtype == values.dtype
        if is_batch and can_read(x, values) and not (torch.is_grad_enabled() or private.forward_mode_may_be_on()):
            return (_build_sparse_tensor(index, values, (row_count, x.shape[1])) @ x.T.contiguous()).T.contiguous()
        return self.segment_sum(values * self.gather(x, index[1]), index[0], row_count)

    def sparse_outer(self, y: Tensor, x: Tensor, index: Tensor, shape: Sequence[int]) -> Tensor:
        if len(shape) == 1 and y.numel() and can_read(y, x):  # in chunks that stay in the cache
            left, right = y.reshape(-1, y.shape[-1]).T.contiguous(), x.reshape(-1, x.shape[-1]).T.contiguous()
            chunks = index.split(max(_CACHED_ELEMENT_COUNT // left.shape[1], 1), 1)
            return torch.cat([(left.index_select(0, i) * right.index_select(0, j)).sum(1) for i, j in chunks])
        return (self.gather(y, index[0]) * self.gather(x, index[1])).sum_to_size(shape)


def _as_shareable(array: Any) -> np.ndarray:
    """torch refuses negative strides, and warns of a read-only array."""
    return np.asarray(array) if torch.compiler.is_dynamo_compiling() else np.require(array, requirements=["C", "W"])


def _build_sparse_tensor(index: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    with torch.sparse.check_sparse_tensor_invariants(False):  # torch 2.11 warns even if the keyword says so
        return torch.sparse_coo_tensor(index, values, shape, device=values.device)


TORCH = TorchNamespace()
register_namespace(TORCH, is_default=True)
