"""The state of the layer as a module: `theta`, the Parameters, and how they are moved, saved and restored."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.parametrize import is_parametrized

from glinsat._arrays import is_tracing, to_device
from glinsat._format import get_format, with_format, without_format
from glinsat._memory import BoundedCache
from glinsat._options import Options, migrate_options
from glinsat._planner.structures import mark_constant
from glinsat._problem.constraints import Constraints
from glinsat._problem.field_set import MAX_CACHED_CALLS
from glinsat._problem.fields import FIELDS, as_array, broadcast_last_axis, flatten_shape
from glinsat._problem.metric import METRICS, Metric, parse_metric
from glinsat._problem.sources import Derived, Swaps, can_change, capture_source, evaluate, iter_leaves, recipe
from glinsat._problem.stored import decode_source, encode_source
from glinsat._problem.validation import parse_theta
from glinsat._torch.buffers import Buffer
from glinsat._torch.devices import get_storage_device
from glinsat._torch.owners import OwnedParameter
from glinsat._torch.tracing import can_read, is_live

# Assigning one of these would change nothing, so it is refused.
_SUGGESTIONS = {
    **dict.fromkeys((*FIELDS, "parameters"), "Pass it with the call, or assign a new set to layer.constraints"),
    **dict.fromkeys(("auxiliary", "shape"), "Assign a new set to layer.constraints"),
    **dict.fromkeys(METRICS, "Pass it with the call, or build a new layer"),
    **dict.fromkeys(Options._fields, "Build a new layer over layer.constraints"),
}
_SOURCE_TABLES = "_metric_sources", "_owners"


class LayerState(torch.nn.Module):
    theta: Any
    options: Options
    _constraints: Constraints
    _checked_theta: Any
    _version = 2  # of the `state_dict`. In 1, a Parameter inside a list had no key.

    def __init__(self) -> None:
        super().__init__()
        self._originals: dict[str, Tensor] = {}  # the Parameters that the data was built on, by their names here
        self._owners: dict[str, OwnedParameter] = {}  # for those, and for `theta`, if another module holds them too
        self._in_lists: list[str] = []
        self._metric_sources: dict[str, Any] = {}  # empty, or "weights" or "metric"

    def _list_swaps(self) -> Swaps:
        """`functional_call`, a parametrisation and assignment replace the Parameters that the data was built on."""
        return [(original, getattr(self, name)) for name, original in self._originals.items()]

    def _get_theta(self) -> Any:
        """A buffer is copied, since DistributedDataParallel or a schedule may edit it before the backward pass."""
        if self._theta is not None:
            owner = self._owners.get("theta")
            return evaluate(self._theta, [] if owner is None else [(owner.parameter, self.theta)])
        if is_live(theta := self.theta):
            return theta
        return theta.tolist() if not theta.dim() and can_read(theta) else theta.clone()

    def _set_theta(self, value: Any) -> None:
        """`_theta` is its source if another module owns it, and otherwise None."""
        with torch.inference_mode(False):
            if isinstance(source := capture_source("theta", value), Derived):
                raise TypeError(
                    "theta cannot follow tensors inside a list; pass one tensor, or the list with each call"
                )
            theta: Any = parse_theta(value)
            if not isinstance(value, Tensor):
                theta = self._build_theta_buffer(theta)
            elif value.is_floating_point():
                theta = value
        is_number = isinstance(value, float | int)  # its check is done, and needs no read from the device
        if not (is_number or torch.compiler.is_compiling() or theta.is_meta or (theta > 0).all()):
            raise ValueError("theta must be positive for every sample")
        self._theta: Any = source if isinstance(source, Buffer | OwnedParameter) else None
        self._owners.pop("theta", None)
        self._clear_memoised_calls()
        if isinstance(theta, torch.nn.Parameter) or is_parametrized(self, "theta"):
            self._record_owner("theta", source)
            super().__setattr__("theta", theta)
        else:
            self._parameters.pop("theta", None)
            self._buffers["theta"] = theta if self._theta is None else theta.detach()

    def _build_theta_buffer(self, theta: float | Tensor) -> Tensor:
        """On the meta device it would lose its value, so it stays on the CPU."""
        device = get_storage_device(self._get_device())
        return to_device(as_array("theta", theta), torch.device("cpu") if device.type == "meta" else device)

    def _get_device(self) -> torch.device:
        theta = self._buffers.get("theta", self._parameters.get("theta"))
        return torch.get_default_device() if theta is None else theta.device

    def _borrows_entry(self, name: str) -> bool:
        return name == "theta" or name in self._originals

    def _register_parameters(self) -> None:
        """Names each after its field. Those inside lists come last, so that the others keep the names they had."""
        for name in [name for name in self._originals if not name.startswith(METRICS)]:
            del self._originals[name], self._parameters[name]
            self._owners.pop(name, None)
        self._in_lists = []
        for in_lists in (False, True):
            for field, source in (self._constraints._live | self._metric_sources).items():
                for index, (leaf, parameter) in enumerate(_list_parameters(source, in_lists)):
                    if all(parameter is not known for known in self._originals.values()):
                        while (name := f"{field}_{index}" if index else field) in self._originals:
                            index += 1
                        self._originals[name] = parameter
                        self.register_parameter(name, parameter)
                        self._record_owner(name, leaf)
                        self._in_lists += [name] * in_lists

    def _record_owner(self, name: str, leaf: Any) -> None:
        if isinstance(leaf, OwnedParameter) and leaf.view is None:
            self._owners[name] = replace(leaf, parameter=leaf.get_parameter())

    def _tie_parameters(self) -> list[str]:
        """Takes each Parameter that its owner has replaced, so that the two stay one. Returns their names."""
        replaced = []
        for name, owner in self._owners.items():
            current = owner.get_parameter()
            if current is not owner.parameter and isinstance(current, torch.nn.Parameter) and name in self._parameters:
                self._parameters[name] = owner.parameter = current
                self._originals |= {name: current} if name in self._originals else {}
                replaced.append(name)
        return replaced

    def _clear_memoised_calls(self) -> None:
        self._calls = BoundedCache(MAX_CACHED_CALLS)  # for `run_call`
        self._checked_theta = False  # the buffer that `_get_constant_theta` last accepted

    def _place_constants(self, device: torch.device) -> None:
        constraints = self._constraints
        self._clear_memoised_calls()
        self._metric: Metric | None = None  # if it is constant
        for name, source in self._metric_sources.items():
            with torch.inference_mode(False):
                metric = parse_metric(name, evaluate(source), constraints._shape)
                self._metric = None if can_change(source) else metric.to_device(device)
            if self._metric and self._metric.below:
                mark_constant(self._metric.below.pattern)
        if constraints.n is not None:
            constraints._get_constant_form(constraints.n, device, self.options.regularizer == "binary")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SUGGESTIONS and name not in self._originals:
            raise AttributeError(f"layer.{name} cannot be assigned. {_SUGGESTIONS[name]}")
        if name == "theta":
            return self._set_theta(value)
        if name == "options":
            self._clear_memoised_calls()
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name == "theta":  # a parametrisation or a registered Parameter is about to take its place
            self._theta = None
            self._owners.pop(name, None)
        super().__delattr__(name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def convert_without_rounding(tensor: Tensor) -> Tensor:
            if tensor is self._buffers.get("theta") and not tensor.is_meta:  # it keeps its value through `to_empty`
                if target == tensor.device:
                    fn(tensor)  # `share_memory` works in place
                return tensor if device.type == "meta" else tensor.to(device)
            converted = fn(tensor)
            is_exact = converted.itemsize > tensor.itemsize or converted.dtype == tensor.dtype
            return converted if is_exact else tensor.to(converted.device)

        self._tie_parameters()
        tied = {name: owner for name, owner in self._owners.items() if self._parameters.get(name) is owner.parameter}
        device = get_storage_device(target := fn(torch.empty(0, device=self._get_device())).device)
        super()._apply(convert_without_rounding, recurse)
        for name, owner in tied.items():  # leaving the meta device makes new Parameters
            if owner.table.get(owner.name) is owner.parameter:
                owner.table[owner.name] = self._parameters[name]
        self._tie_parameters()
        self._place_constants(device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if not is_tracing():
            self._tie_parameters()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._theta is not None and "theta" in self._buffers and not torch.compiler.is_exporting():
            destination[prefix + "theta"] = as_array("theta", self._get_theta()).detach()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, *arguments: Any) -> None:
        for name in self._tie_parameters():
            if metadata.get("assign_to_params_buffers") and prefix + name in state_dict:
                state_dict[prefix + name] = self._parameters[name]
        source = self._theta
        if "theta" in self._buffers and isinstance(theta := state_dict.get(prefix + "theta"), Tensor):
            theta, current = theta.detach(), as_array("theta", self._get_theta())
            # An owner has loaded its own value by now, and keeps the layer unless this one differs.
            if (
                source is not None
                and not theta.is_meta
                and (current.is_meta or current.cpu().equal(theta.cpu().double()))
            ):
                state_dict[prefix + "theta"] = self.theta
            else:
                source = None
                state_dict[prefix + "theta"] = self._fit_theta_buffer(theta)
        if metadata.get("version", 1) < 2:
            for name in self._in_lists:
                state_dict.setdefault(prefix + name, getattr(self, name))
        super()._load_from_state_dict(state_dict, prefix, metadata, *arguments)
        if "theta" in self._buffers:
            self._theta = source
            self._clear_memoised_calls()

    def _fit_theta_buffer(self, theta: Tensor) -> Tensor:
        """Checks a stored `theta`, and returns it as float64. It replaces a buffer that could not hold it."""
        if theta.is_meta:
            return self.theta
        buffer, is_own = self.theta, self._theta is None
        self.theta = loaded = self._build_theta_buffer(theta).clone()
        is_alike = (buffer.shape, buffer.dtype, buffer.device) == (loaded.shape, loaded.dtype, loaded.device)
        if is_own and is_alike and buffer.is_contiguous() and not (buffer.requires_grad or buffer.is_inference()):
            self._buffers["theta"] = buffer
        return loaded

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError("torch.jit.script cannot compile GLinSAT. Use torch.export, and import glinsat to run it")

    def __getstate__(self) -> dict[str, Any]:
        derived = "_calls", "_checked_theta", "_metric"
        state = {name: value for name, value in super().__getstate__().items() if name not in derived}
        state["constraints"], state["options"] = state.pop("_constraints"), self.options._asdict()
        for table in _SOURCE_TABLES:
            state[table] = {name: encode_source(source) for name, source in state[table].items()}
        return with_format(state | {"_theta": encode_source(self._theta)})

    def __setstate__(self, state: dict[str, Any]) -> None:
        version = get_format(state)
        state = {"_in_lists": [], "_metric_sources": {}, "_owners": {}, "_theta": None} | without_format(state)
        options, state["_constraints"] = state["options"], state.pop("constraints")
        state["options"] = migrate_options(Options(**options) if isinstance(options, dict) else options)
        for table in _SOURCE_TABLES:
            state[table] = {name: decode_source(stored) for name, stored in state[table].items()}
        state["_theta"] = decode_source(state["_theta"])
        super().__setstate__(state if version >= 2 else _migrate_to_format_2(state))
        self._place_constants(torch.device("cpu"))


def _list_parameters(source: Any, in_lists: bool) -> list[tuple[Any, torch.nn.Parameter]]:
    """The leaves that are whole Parameters, each with its Parameter."""
    whole = [leaf for leaf in iter_leaves(source, in_lists) if not (isinstance(leaf, OwnedParameter) and leaf.view)]
    pairs = [(leaf, leaf.get_parameter() if isinstance(leaf, OwnedParameter) else leaf) for leaf in whole]
    return [(leaf, tensor) for leaf, tensor in pairs if isinstance(tensor, torch.nn.Parameter)]


def _migrate_to_format_2(state: dict[str, Any]) -> dict[str, Any]:
    """Until then `theta` was a plain attribute, and `weights` did not broadcast over the set's shape."""
    if (theta := state.pop("theta", None)) is not None:
        state["_buffers"]["theta"] = theta if isinstance(theta, Tensor) else as_array("theta", theta)
    if isinstance(state["_theta"], Buffer):
        state["_buffers"]["theta"] = theta.detach()
    else:
        state["_theta"] = None
    if (weights := state["_metric_sources"].get("weights")) is not None and (shape := state["_constraints"].shape):
        source = Derived(_flatten_format_1_weights, (shape, weights))
        state["_metric_sources"]["weights"] = source if can_change(weights) else evaluate(source)
    return state


@recipe("format_1_weights")
def _flatten_format_1_weights(shape: tuple[int, ...], weights: Any) -> Tensor:
    return broadcast_last_axis(flatten_shape(as_array("weights", weights), shape), math.prod(shape)).unflatten(
        -1, shape
    )
