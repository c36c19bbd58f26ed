"""One namespace of array functions for each framework, so that the same code runs on NumPy, torch and JAX.

A namespace has the names of the array API standard, and the methods below for what the standard lacks. JAX's accepts
NumPy operands, and its device is NumPy's: data that depends on no JAX array stays in NumPy, where it can be read.
"""

import contextlib
import itertools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse as sp

type Array = Any  # a NumPy array, a torch tensor or a JAX array
type Device = Any  # `HOST`, or a `torch.device`

HOST = None


class Namespace:
    """NumPy's, and the base of the others. The methods that take indices or lengths act on the last axis."""

    name = "numpy"
    array_types: tuple[type, ...] = (np.ndarray,)
    number_types: tuple[type, ...] = float, int
    size_types: tuple[type, ...] = int, np.integer
    host: Device = HOST
    float64: Any  # for JAX without x64, float32

    def __init__(self, library: ModuleType) -> None:
        for name, value in vars(library).items():
            if not (name.startswith("_") or hasattr(type(self), name)):
                setattr(self, name, value)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def get_device(self, array: Array) -> Device:
        return HOST

    def choose_device(self, arrays: Sequence[Array]) -> Device:
        """Where these arrays, of any frameworks, should meet."""
        return HOST

    def to_device(self, array: Array, device: Device) -> Array:
        """Also takes another framework's array. A tensor then loses its gradient."""
        return get_namespace(array).to_host(array)

    def to_host(self, array: Array) -> Array:
        """The array as NumPy and JAX functions take it."""
        return array

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def as_scores(self, name: str, array: Array) -> Array:
        """The user's array, of a dtype that the caller can then convert to float32 or float64."""
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold real numbers; got {type(array).__name__} of {array.dtype}")
        return np.asarray(array, None if array.dtype.kind == "f" else np.float64)

    def as_field(self, name: str, array: Array) -> Array | None:
        """The user's array, if it must stay in its framework. With None, the caller copies it through NumPy."""
        return None

    def get_roundoff(self, data: Any) -> float:
        """The unit roundoff of its dtype, if that is a float narrower than float64. Otherwise 0."""
        dtype = None if is_compiling() else getattr(data, "dtype", None)
        is_rounded = isinstance(dtype, np.dtype) and dtype.itemsize < 8 and self.issubdtype(dtype, np.floating)
        return float(self.finfo(dtype).eps) / 2 if is_rounded else 0.0

    def find_source(self, array: Array) -> Any:
        """What a set keeps for the user's array: the array, or a `Leaf` that follows its replacements."""
        return array

    def list_entries(self, array: Array) -> tuple[Array, Array] | None:
        """The sorted coordinates and the values of a sparse array. None for a dense one."""
        return None

    def build_sparse(self, index: Array, values: Array, shape: tuple[int, ...]) -> Any:
        return sp.coo_array((values, tuple(index)), shape, copy=True)

    def to_dense(self, array: Array) -> Array:
        return array

    def astype(self, array: Array, dtype: Any) -> Array:
        """Copies only if the dtype differs."""
        return array if array.dtype == dtype else array.astype(dtype)

    def stop_gradient(self, array: Array) -> Array:
        return array

    def can_read(self, *arrays: Array) -> bool:
        """Whether branching on their values is both allowed and cheap."""
        return True

    def has_values(self, array: Array) -> bool:
        """False for a JAX tracer and for a tensor on the meta device."""
        return True

    def can_cache(self, array: Array) -> bool:
        """Whether arrays like this one, if they are made in `constant_scope`, can serve later calls."""
        return True

    def is_known(self, mask: Array) -> bool:
        """Whether the mask can be read, and is all true."""
        return self.can_read(mask) and bool(mask.all())

    def is_live(self, array: Array) -> bool:
        """Whether it may change or carry a derivative, so that its present values must not decide any structure."""
        return False

    def is_compiling(self) -> bool:
        """Whether a compiler traces this Python code, with sizes that may be symbolic."""
        return False

    def is_tracing(self) -> bool:
        """Whether arrays made now are placeholders, which must be neither inspected nor cached."""
        return False

    def is_same_size(self, size: int, expected: int) -> bool:
        return size == expected

    def is_statically_true(self, condition: Any) -> bool:
        """For a condition on sizes. It is False where a compiler would need a guard on a symbolic size to know."""
        return condition

    def constant_scope(self) -> contextlib.AbstractContextManager[Any]:
        """Arrays that outlive a call are made inside it."""
        return contextlib.nullcontext()

    def ignore_float_errors(self) -> contextlib.AbstractContextManager[Any]:
        """NumPy would warn of the infinities and NaN that mark absent rows and failed samples."""
        return contextlib.nullcontext() if is_compiling() else np.errstate(all="ignore")

    def fill_vector(self, length: int, value: float, device: Device) -> Array:
        """In float64."""
        return np.full(length, value, np.float64)

    def sigmoid(self, array: Array) -> Array:
        return self.exp(-self.logaddexp(0.0, -array))

    def zero_nonfinite(self, array: Array, fill: float = 0.0) -> Array:
        """Replaces NaN and both infinities by `fill`."""
        return self.where(self.isfinite(array), array, fill)

    def pad_end(self, array: Array, count: int, fill: float = 0.0) -> Array:
        return self.concat([array, self.full((*array.shape[:-1], count), fill, dtype=array.dtype)], axis=-1)

    def split_last_axis(self, array: Array, lengths: Sequence[int]) -> Sequence[Array]:
        return [array[..., end - length : end] for length, end in zip(lengths, itertools.accumulate(lengths))]

    def sum_to_size(self, array: Array, shape: Sequence[int]) -> Array:
        """The transpose of `broadcast_to`."""
        extra = array.ndim - len(shape)
        axes = [axis for axis in range(array.ndim) if axis < extra or shape[axis - extra] != array.shape[axis]]
        return self.sum(array, axis=tuple(axes)).reshape(shape) if axes else array

    def gather(self, array: Array, index: Array) -> Array:
        return self.take(array, index, axis=-1)

    def segment_sum(self, terms: Array, index: Array, length: int) -> Array:
        """The transpose of `gather`: `result[..., index[k]] += terms[..., k]`."""
        batch_size = math.prod(terms.shape[:-1])
        flat_index = index if terms.ndim == 1 else (index + length * np.arange(batch_size)[:, None]).ravel()
        sums = np.bincount(flat_index, terms.ravel(), batch_size * length)
        return sums.reshape(*terms.shape[:-1], length).astype(terms.dtype, copy=False)

    def segment_max(self, terms: Array, index: Array, length: int) -> Array:
        """Like `segment_sum`. Each maximum starts at 0."""
        result = np.zeros((*terms.shape[:-1], length), terms.dtype)
        np.maximum.at(result.T, index, terms.T)
        return result

    def segment_min(self, terms: Array, index: Array, length: int) -> Array:
        """Like `segment_sum`. Each minimum starts at infinity."""
        result = np.full((*terms.shape[:-1], length), np.inf, terms.dtype)
        np.minimum.at(result.T, index, terms.T)
        return result

    def build_triangle_index(self, size: int, device: Device) -> Array:
        """The `(2, count)` coordinates below the diagonal, row by row."""
        return np.stack(np.tril_indices(size, -1))

    def is_positive_definite(self, matrix: Array) -> Array:
        """For each symmetric matrix of a batch."""
        from scipy.linalg.lapack import dpotrf  # slow to import

        flags = [dpotrf(matrix[sample], lower=True)[1] == 0 for sample in np.ndindex(matrix.shape[:-2])]
        return np.array(flags, bool).reshape(matrix.shape[:-2])

    def update_on_host(self, function: Any, arrays: Sequence[Array], is_skipped: Array, index: Array) -> Any:
        """`function(*arrays, is_skipped, index)` in NumPy, with no derivative. It returns new values for `arrays`.

        It must return them unchanged if `is_skipped` is all true, so that a framework can spare the call.
        """
        return function(*arrays, is_skipped, index)

    def compute_row_max(self, matrix: Array) -> Array:
        return self.max(matrix, axis=-1)

    def dense_matvec(self, x: Array, transposed: Array) -> Array:
        """`x` times a matrix `(..., columns, rows)`."""
        return x @ transposed if transposed.ndim == 2 else (x[..., None, :] @ transposed)[..., 0, :]

    def sparse_matvec(self, values: Array, index: Array, x: Array, row_count: int) -> Array:
        return self.segment_sum(values * self.gather(x, index[1]), index[0], row_count)

    def sparse_outer(self, y: Array, x: Array, index: Array, shape: Sequence[int]) -> Array:
        """`y x'` at `index`, summed to `shape`."""
        return self.sum_to_size(self.gather(y, index[0]) * self.gather(x, index[1]), shape)


NUMPY = Namespace(np)
_namespaces: list[Namespace] = []  # of the frameworks that are loaded
_default = [NUMPY]


def register_namespace(namespace: Namespace, is_default: bool = False) -> None:
    """Where arrays of several frameworks meet, the default's has the lowest priority after NumPy's."""
    _namespaces.insert(len(_namespaces) if is_default else 0, namespace)
    if is_default:
        _default[0] = namespace


def get_namespace(*arrays: Any) -> Namespace:
    """For arrays or devices. Numbers and None count as NumPy's."""
    for namespace in _namespaces:
        for array in arrays:
            if issubclass(type(array), namespace.array_types):  # Dynamo cannot trace JAX's `__instancecheck__`
                return namespace
    return NUMPY


def get_default_namespace() -> Namespace:
    """For data that came as numbers or lists: torch's once torch is imported, and NumPy's until then."""
    return _default[0]


def get_device(array: Array) -> Device:
    return get_namespace(array).get_device(array)


def to_device(array: Array, device: Device) -> Array:
    """The array in the device's framework. On `HOST`, a JAX array stays one."""
    return get_namespace(device).to_device(array, device)


def to_numpy(array: Array) -> np.ndarray:
    return get_namespace(array).to_numpy(array)


def to_default(array: Array) -> Array:
    """A NumPy array in the default namespace. Any other stays as it is."""
    return to_device(array, _default[0].host) if isinstance(array, (np.ndarray, np.generic)) else array


def is_on_host(array: Array) -> bool:
    xp = get_namespace(array)
    return xp.get_device(array) == xp.host


def is_compiling() -> bool:
    return _default[0].is_compiling()


def is_tracing() -> bool:
    return _default[0].is_tracing()
