"""Finds the module that owns a tensor, so that a set can look the tensor up by name on each call.

A cast, a checkpoint or an assignment may replace a module's tensor, but not the entry that holds it.
"""

import functools
import gc
import math
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from glinsat._problem.fields import copy_field
from glinsat._problem.sources import Leaf, Swaps, apply_swaps
from glinsat._torch.buffers import Buffer, View
from glinsat._torch.tracing import is_live

_BUFFERS, _PARAMETERS = "_buffers", "_parameters"


class _Registry:
    """The live modules that have buffers, and those that have Parameters. A tensor does not know its owner."""

    def __init__(self) -> None:
        self._modules = {table: weakref.WeakValueDictionary[int, Module]() for table in (_BUFFERS, _PARAMETERS)}
        self.is_complete = False  # a module that is older than this import, or is a copy, has called no hook

    def add_module(self, table: str, module: Module, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._modules[table].pop(id(module), None)
            self._modules[table][id(module)] = module

    def list_modules(self, table: str) -> list[Module]:
        """The latest to register a tensor comes first, since models that share one each build a set on it in turn."""
        if not self.is_complete:
            self.is_complete = True
            for module in [item for item in gc.get_objects() if issubclass(type(item), Module)]:
                for name, modules in self._modules.items():
                    if vars(module).get(name):
                        modules.setdefault(id(module), module)
        return [module for item in reversed(self._modules[table].valuerefs()) if (module := item()) is not None]


_registry = _Registry()
_restore_module = Module.__setstate__


@functools.wraps(_restore_module)
def _restore_and_invalidate(module: Module, state: dict[str, Any]) -> None:
    _restore_module(module, state)
    for table in (_BUFFERS, _PARAMETERS):  # now, since the collector lists no object after `gc.freeze()`
        if state.get(table):
            _registry.add_module(table, module)
    _registry.is_complete = False  # torch copies a module with a parametrisation, but not its children, another way


torch.nn.modules.module.register_module_buffer_registration_hook(functools.partial(_registry.add_module, _BUFFERS))
torch.nn.modules.module.register_module_parameter_registration_hook(
    functools.partial(_registry.add_module, _PARAMETERS)
)
Module.__setstate__ = _restore_and_invalidate  # type: ignore[method-assign]  # torch has no hook for copies and pickles


class Entry(NamedTuple):
    """An entry of a module's buffers or Parameters. Holding the table, and not the module, makes no reference cycle."""

    table: dict[str, Any]
    name: str
    view: View | None


@dataclass(eq=False)
class OwnedParameter(Leaf, tag="owned_parameter"):
    """A module's Parameter, or a view of one. `parameter` serves once the entry is gone, as after a parametrisation."""

    table: dict[str, Any]
    name: str
    parameter: Tensor
    view: View | None = None
    given_view: Tensor | None = None  # the user's own tensor, whose hooks and gradient then work as usual
    given_version: int = 0  # after an edit in place, autograd refuses some kinds of view

    def get_parameter(self) -> Tensor:
        current = self.table.get(self.name)
        return self.parameter if current is None else current

    def get_data(self, swaps: Swaps, parameters: Any) -> Tensor:
        return apply_swaps(self.get_parameter(), swaps)

    def read(self, swaps: Swaps, parameters: Any) -> Tensor:
        return self._select(self.get_data(swaps, parameters))

    def apply_swaps(self, swaps: Swaps) -> Any:
        replacement = self.get_data(swaps, None)
        return self if replacement is self.get_parameter() else self._select(replacement)

    def get_state(self) -> Any:
        return [self.table, self.name, self.parameter, self.view and self.view.get_state()]

    @classmethod
    def from_state(cls, state: Any) -> "OwnedParameter":
        return cls(*state[:3], *map(View.from_state, state[3:]))

    def _select(self, parameter: Tensor) -> Tensor:
        if self.view is None:
            return parameter
        given = None if torch.compiler.is_compiling() else self.given_view
        if given is not None and given._version == self.given_version and _is_alias(given, parameter):
            return given
        return self.view.select(self.name, parameter)


def find_source(tensor: Tensor) -> Any:
    """The tensor, unless it is a module's Parameter or buffer, or a view of one."""
    if parameter := _find_parameter(tensor):
        return parameter
    entry = None if is_live(tensor) else _find_buffer(tensor)
    return Buffer(entry.table, entry.name, copy_field(tensor), entry.view) if entry else tensor


def _find_parameter(tensor: Tensor) -> OwnedParameter | None:
    """None unless the tensor is a module's Parameter, or a view of any Parameter."""
    base = tensor if isinstance(tensor, Parameter) else tensor._base
    if not isinstance(base, Parameter):
        return None
    entry = _find_entry(_PARAMETERS, base)
    if base is tensor:
        return entry and OwnedParameter(entry.table, entry.name, base)
    table, name, _ = entry or Entry({}, "a Parameter", None)
    return OwnedParameter(
        table, name, base, _describe_view(tensor, base) or _reject_view(name), tensor, tensor._version
    )


def _find_buffer(tensor: Tensor) -> Entry | None:
    """None unless the tensor is a module's buffer, or a view of one."""
    if (entry := _find_entry(_BUFFERS, tensor)) or (root := tensor._base) is None:
        return entry
    for module in _registry.list_modules(_BUFFERS):
        for name, buffer in module._buffers.items():
            if buffer is not None and (buffer is root or buffer._base is root) and not _is_borrowed(module, name):
                if view := _describe_view(tensor, buffer):
                    return Entry(module._buffers, name, view)
                if buffer is root:
                    _reject_view(name)
    return None


def _find_entry(table: str, tensor: Tensor) -> Entry | None:
    for module in _registry.list_modules(table):
        entries = vars(module)[table]
        for name, candidate in entries.items():
            if candidate is tensor and not _is_borrowed(module, name):
                return Entry(entries, name, None)
    return None


def _is_borrowed(module: Any, name: str) -> bool:
    """A layer registers its `theta` and its set's Parameters, but reuses those names when they are assigned."""
    return hasattr(type(module), "_borrows_entry") and module._borrows_entry(name)


def _is_alias(view: Tensor, base: Tensor) -> bool:
    """A cast gives a Parameter new memory, and leaves its earlier views on the old."""
    is_comparable = view._base is base and view.device == base.device and (base.is_cpu or base.is_cuda)
    return is_comparable and view.untyped_storage().data_ptr() == base.untyped_storage().data_ptr()


@torch.inference_mode(False)
def _describe_view(view: Tensor, base: Tensor) -> View | None:
    """None if some element of the view is not one of `base`."""
    if view.dtype != base.dtype or view.layout != torch.strided or base.layout != torch.strided:
        return None
    offset = torch.full((), view.storage_offset() - base.storage_offset(), device="cpu")
    for size, stride in zip(view.shape, view.stride()):
        offset = offset.unsqueeze(-1) + stride * torch.arange(size, device="cpu")
    axes = [(stride, base.shape[axis], math.prod(base.shape[axis + 1 :])) for axis, stride in enumerate(base.stride())]
    index = torch.zeros_like(offset)
    for stride, size, index_stride in [(1, base.numel(), 1)] if base.is_contiguous() else sorted(axes, reverse=True):
        if stride and size > 1:
            coordinate = (offset // stride).clamp(0, size - 1)
            index, offset = index + coordinate * index_stride, offset - coordinate * stride
    return None if offset.any() else View(index, tuple(base.shape))


def _reject_view(name: str) -> Any:
    raise ValueError(
        f"A set cannot follow a view of {name!r} that is sparse or has another dtype. Pass the tensor itself, pass "
        "the view with each call, or pass its clone() for a fixed copy"
    )
