"""The operators as one JAX primitive, with the derivative rule attached.

Only JAX arrays are operands. NumPy arrays are constants, which stay outside XLA: they keep float64 without x64, and the
solver keeps what it has derived from them.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from glinsat._arrays import Array
from glinsat._context import NUMPY
from glinsat._derivatives.normal import NormalLinearization
from glinsat._derivatives.rule import Rule
from glinsat._derivatives.signatures import FLOOR, SOLVE, SOLVE_NORMAL, Signature
from glinsat._derivatives.solve import SolveLinearization
from glinsat._derivatives.system import Operators
from glinsat._jax.gradients import GRADIENTS
from glinsat._jax.host_call import prepare_host_call
from glinsat._jax.linear_map import LinearMap, Use, cast_to_varying, get_tangent_types
from glinsat._planner.calls import to_batch
from glinsat._planner.gradients import Saved
from glinsat._planner.structures import get_cache


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Template:
    """A list of values, without the JAX arrays at `indices`."""

    values: Sequence[Any]
    indices: Sequence[int]

    @staticmethod
    def split(values: Sequence[Any]) -> tuple["Template", list[Array]]:
        indices = [index for index, value in enumerate(values) if isinstance(value, jax.Array)]
        constants = [None if index in indices else _freeze(value) for index, value in enumerate(values)]
        return Template(constants, indices), [values[index] for index in indices]

    def fill(self, arrays: Sequence[Any]) -> list[Any]:
        return list((dict(enumerate(self.values)) | dict(zip(self.indices, arrays))).values())

    def __repr__(self) -> str:
        return "Template"


def _has_batch_axes(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 1 and value.dtype.kind == "f"  # a pattern has two axes too


def _freeze(value: Any) -> Any:
    """The user may edit an array after the call."""
    return np.array(value) if isinstance(value, np.ndarray) and get_cache(value) is None else value


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Operator:
    name: str
    signature: Signature
    own_dtype_indices: Sequence[int]  # of the arguments that the solver takes in any dtype; the others are float64
    constant_count: int = 0  # of the last results, which have no derivative

    def __call__(self, *arguments: Any) -> Any:
        results = self.bind(arguments)
        return results if len(results) > 1 else results[0]

    def bind(self, arguments: Sequence[Any]) -> Sequence[Array]:
        if any((leader := jax.typeof(arguments[self.signature.leader])).sharding.spec):
            return self._bind_shards(arguments, leader.sharding, leader.shape[:-1])
        template, operands = Template.split(arguments)
        types = get_tangent_types(operands)
        return _primitive.bind(*[cast_to_varying(own, types) for own in operands], operator=self, template=template)

    def _bind_shards(self, arguments: Sequence[Any], sharding: Any, batch_shape: tuple[int, ...]) -> Sequence[Array]:
        """For a batch with an explicit sharding: each device takes its own samples."""
        template, operands = Template.split(
            [jnp.broadcast_to(a, (*batch_shape, a.shape[-1])) if _has_batch_axes(a) else a for a in arguments]
        )
        batch = jax.P(*sharding.spec[:-1], None)
        specs = tuple(batch if operand.ndim > 1 else jax.P() for operand in operands)
        run = jax.shard_map(
            lambda *own: self.bind(template.fill(own)), mesh=sharding.mesh, in_specs=specs, out_specs=batch
        )
        return run(*[jax.reshard(operand, sharding.update(spec=spec)) for operand, spec in zip(operands, specs)])

    def __repr__(self) -> str:
        return self.name


solve = Operator("solve", SOLVE, (0, 7), 2)
solve_normal = Operator("solve_normal", SOLVE_NORMAL, (0, 1))
floor = Operator("floor", FLOOR, (0, 1))
_gradients = Operator("gradients", GRADIENTS, (0, 10, 11, 12))


def _fuse_gradients(saved: Saved, grad_x: Array, needed: Sequence[bool], *settings: Any) -> list[Any]:
    indices = [0, *(index for index, is_needed in enumerate(needed, 1) if is_needed)]
    return list(map(dict(zip(indices, _gradients(grad_x, *saved, settings, indices))).get, range(len(needed) + 1)))


_OPERATORS = Operators(solve_normal, floor)
_FUSED_OPERATORS = _OPERATORS._replace(fused_gradients=_fuse_gradients)  # that one has no rule for `vmap`
_RULES = {solve: Rule(SolveLinearization, _OPERATORS), solve_normal: Rule(NormalLinearization, _OPERATORS)}


def _get_result_types(*types: Any, operator: Operator, template: Template) -> list[Any]:
    arguments = template.fill(types)
    leader = arguments[operator.signature.leader]
    return [
        leader.update(shape=shape, dtype=jax.dtypes.canonicalize_dtype(dtype), weak_type=False)
        for shape, dtype in operator.signature.describe_results(arguments)
    ]


def _widen(operands: Sequence[Array], operator: Operator, template: Template) -> list[Array]:
    is_own = [index in operator.own_dtype_indices for index in template.indices]
    return [operand if own else operand.astype(np.float64, copy=False) for operand, own in zip(operands, is_own)]


def _run_eagerly(*operands: Array, operator: Operator, template: Template) -> list[Array]:
    """Nothing is compiled, and an error reaches the caller as it is."""
    results = operator.signature.run(*template.fill(_widen(list(map(np.asarray, operands)), operator, template)))
    leader = template.fill(operands)[operator.signature.leader]
    device = leader.device if getattr(leader, "committed", False) and len(leader.devices()) == 1 else None
    return jax.device_put(list(results) if isinstance(results, tuple | list) else [results], device)


@jax.enable_x64(True)
def _lower(ctx: Any, *operands: Any, operator: Operator, template: Template, is_cpu: bool) -> Any:
    def call(*given: Array) -> list[Array]:
        arrays = _widen(given, operator, template)
        if operator in _RULES:  # the driver takes only arrays that are shared, or have the batch's shape
            batch_shape = template.fill(arrays)[operator.signature.leader].shape[:-1]
            arrays = [to_batch(array, batch_shape, NUMPY) for array in arrays]
        host_call = prepare_host_call(operator.signature, template.fill(arrays), template.indices)
        results = host_call.call_through_ffi(arrays) if is_cpu else host_call.call_through_callback(arrays)
        return [result.astype(own.dtype) for result, own in zip(results, ctx.avals_out)]

    return mlir.lower_fun(call)(ctx, *operands)


def _batch(operands: Sequence[Array], axes: Sequence[Any], *, operator: Operator, template: Template) -> Any:
    size = next(operand.shape[axis] for operand, axis in zip(operands, axes) if axis is not None)
    all_axes = list(map(dict(zip(template.indices, axes)).get, range(len(template.values))))
    results = operator.bind(operator.signature.move_mapped_axes(template.fill(operands), all_axes, size))
    return results, [0] * len(results)


def _differentiate(
    operands: Sequence[Array], tangents: Sequence[Any], *, operator: Operator, template: Template
) -> Any:
    results, rule = _primitive.bind(*operands, operator=operator, template=template), _RULES[operator]
    arguments = template.fill(operands)
    given = {index: tangent for index, tangent in zip(template.indices, tangents) if type(tangent) is not ad.Zero}
    arrays, settings = rule.linearization.save(arguments, results)
    (saved, point), indices = Template.split(arrays), list(given)
    result_count = len(results) - operator.constant_count

    def apply(point: Sequence[Array], vectors: Sequence[Any], _: Use) -> Any:
        return rule.compute_jvp(saved.fill(point), settings, zip(indices, vectors))

    def transpose(point: Sequence[Array], vectors: Sequence[Any], use: Use) -> Any:
        own = rule._replace(operators=_FUSED_OPERATORS) if use is Use.RUN else rule
        return own.compute_vjp(saved.fill(point), settings, indices, vectors, use is not Use.DIFFERENTIATE)

    input_types = get_tangent_types([arguments[index] for index in indices])
    derivative = LinearMap(apply, transpose, input_types, get_tangent_types(results[:result_count]))
    zeros = [ad.Zero(own) for own in get_tangent_types(results[result_count:])]
    return results, [*derivative(point, list(given.values())), *zeros]


_primitive = Primitive("glinsat")
_primitive.multiple_results = True
_primitive.def_impl(_run_eagerly)
_primitive.def_abstract_eval(_get_result_types)
mlir.register_lowering(_primitive, functools.partial(_lower, is_cpu=False))
mlir.register_lowering(_primitive, functools.partial(_lower, is_cpu=True), platform="cpu")
ad.primitive_jvps[_primitive] = _differentiate
batching.primitive_batchers[_primitive] = _batch
