"""A JAX primitive for a linear map that comes with its transpose.

JAX would transpose a JVP operation by operation. That cannot pass the rule's choice at a vertex, and without x64 it
would round the rule to float32. So JAX sees each derivative as one operation, whose functions run with x64 on.
"""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

from glinsat._arrays import Array


class Use(enum.Enum):
    """What JAX does with the operations that a function traces."""

    RUN = enum.auto()
    MAP = enum.auto()
    DIFFERENTIATE = enum.auto()


# It takes the point at which the map is defined, and the vectors. A vector or a result of None is zero.
type Function = Callable[[Sequence[Array], Sequence[Array | None], Use], Sequence[Array | None]]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LinearMap:
    apply: Function
    transpose: Function
    input_types: Sequence[Any]
    result_types: Sequence[Any]

    def __call__(self, point: Sequence[Array], vectors: Sequence[Array | None]) -> list[Array]:
        present = tuple(index for index, vector in enumerate(vectors) if vector is not None)
        return _primitive.bind(*point, *(vectors[index] for index in present), linear_map=self, present=present)

    def __repr__(self) -> str:
        return "LinearMap"


def get_tangent_types(arrays: Sequence[Array]) -> list[Any]:
    return [jax.typeof(array).update(weak_type=False) for array in arrays]


def cast_to_varying(array: Array, types: Sequence[Any]) -> Array:
    """Inside `shard_map`, marks it as varying over each mesh axis that one of `types` does. The transpose is a sum."""
    axes = {axis for own in types for axis in own.manual_axis_type.varying} - jax.typeof(array).manual_axis_type.varying
    return jax.lax.pcast(array, tuple(sorted(axes)), to="varying") if axes else array


def _split(operands: Sequence[Any], linear_map: LinearMap, present: Sequence[int]) -> tuple[Sequence[Any], list[Any]]:
    """The point and the vectors."""
    count = len(operands) - len(present)
    return operands[:count], list(map(dict(zip(present, operands[count:])).get, range(len(linear_map.input_types))))


def _cast(arrays: Sequence[Array | None], types: Sequence[Any]) -> list[Array]:
    arrays = [jnp.zeros(t.shape, t.dtype) if a is None else jnp.asarray(a, t.dtype) for a, t in zip(arrays, types)]
    return [cast_to_varying(array, [own]) for array, own in zip(arrays, types)]


@jax.enable_x64(True)
def _evaluate(*operands: Array, linear_map: LinearMap, present: Sequence[int], use: Use = Use.RUN) -> Any:
    return _cast(linear_map.apply(*_split(operands, linear_map, present), use), linear_map.result_types)


def _differentiate(operands: Sequence[Array], tangents: Sequence[Any], **parameters: Any) -> Any:
    """The derivative by all operands is again a linear map, which JAX derives from the functions themselves."""
    indices = [index for index, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    input_types = get_tangent_types([operands[index] for index in indices])
    result_types = parameters["linear_map"].result_types

    def restrict(point: Sequence[Array]) -> tuple[Callable[..., Any], list[Array]]:
        def evaluate(*varied: Array) -> Any:
            replaced = dict(enumerate(point)) | dict(zip(indices, varied))
            return _evaluate(*replaced.values(), **parameters, use=Use.DIFFERENTIATE)

        return evaluate, [point[index] for index in indices]

    def apply(point: Sequence[Array], vectors: Sequence[Any], _: Use) -> Any:
        return jax.jvp(*restrict(point), _cast(vectors, input_types))[1]

    def transpose(point: Sequence[Array], vectors: Sequence[Any], _: Use) -> Any:
        evaluate, varied = restrict(point)
        return jax.vjp(evaluate, *varied)[1](_cast(vectors, result_types))

    derivative = LinearMap(apply, transpose, input_types, result_types)
    return _primitive.bind(*operands, **parameters), derivative(operands, [tangents[index] for index in indices])


def _transpose(cotangents: Sequence[Any], *operands: Any, linear_map: LinearMap, present: Sequence[int]) -> Any:
    point, vectors = _split(operands, linear_map, present)
    transposed = LinearMap(linear_map.transpose, linear_map.apply, linear_map.result_types, linear_map.input_types)
    results = transposed(point, [None if type(cotangent) is ad.Zero else cotangent for cotangent in cotangents])
    return [None] * len(point) + [results[i] if ad.is_undefined_primal(vectors[i]) else None for i in present]


def _batch(operands: Sequence[Array], axes: Sequence[Any], *, linear_map: LinearMap, present: Sequence[int]) -> Any:
    """Every vector gets the mapped axis, so that the transpose needs no sum."""
    size = next(operand.shape[axis] for operand, axis in zip(operands, axes) if axis is not None)
    (point, vectors), (point_axes, vector_axes) = (_split(items, linear_map, present) for items in (operands, axes))
    vectors = [v if v is None else batching.bdim_at_front(v, axis, size) for v, axis in zip(vectors, vector_axes)]

    def vectorize(function: Function) -> Function:
        def run_mapped(point: Sequence[Array], vectors: Sequence[Any], use: Use) -> Any:
            use = Use.MAP if use is Use.RUN else use
            return jax.vmap(lambda own, given: function(own, given, use), (list(point_axes), 0))(list(point), vectors)

        return run_mapped

    input_types, result_types = (
        [unmapped_aval(size, 0, own) for own in types] for types in (linear_map.input_types, linear_map.result_types)
    )
    mapped = LinearMap(vectorize(linear_map.apply), vectorize(linear_map.transpose), input_types, result_types)
    return mapped(point, vectors), [0] * len(result_types)


_primitive = Primitive("glinsat_linear_map")
_primitive.multiple_results = True
_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(lambda *_, linear_map, present: linear_map.result_types)
mlir.register_lowering(_primitive, jax.enable_x64(True)(mlir.lower_fun(_evaluate)))
ad.primitive_jvps[_primitive] = _differentiate
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
