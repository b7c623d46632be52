"""Per-channel vectors in a traced program: where they come from, and their values in NumPy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import primitives as p

from jaxbn._jaxpr.graph import Node, Value, find_reachable

ARITHMETIC_OPS: dict[Any, Callable[..., np.ndarray]] = {
    p.add_p: np.add,
    p.sub_p: np.subtract,
    p.mul_p: np.multiply,
    p.div_p: np.divide,
    p.max_p: np.maximum,
    p.neg_p: np.negative,
}
ROOT_OPS: dict[Any, Callable[..., np.ndarray]] = {
    p.sqrt_p: np.sqrt,
    p.rsqrt_p: lambda a: a**-0.5,
    p.pow_p: np.power,
}
FLOAT_DTYPES = tuple(map(jnp.dtype, ("float16", "bfloat16", "float32", "float64")))
COPY_OPS = (p.convert_element_type_p, p.stop_gradient_p, p.copy_p)
_INDEXING_OPS = p.reshape_p, p.squeeze_p, p.slice_p  # NumPy needs their shapes to be static.
LAYOUT_OPS = (*COPY_OPS, *_INDEXING_OPS, p.broadcast_in_dim_p, p.transpose_p)


def is_vector_op(node: Node | None) -> bool:
    """Whether the node is a layout or elementwise operation on real numbers."""
    return (
        node is not None
        and node.primitive in (*ARITHMETIC_OPS, *ROOT_OPS, *LAYOUT_OPS, p.integer_pow_p)
        and node.params.get("dimensions" if node.primitive is p.reshape_p else "") is None
        and node.outputs[0].aval.dtype in FLOAT_DTYPES
        and (node.primitive not in _INDEXING_OPS or _has_static_shapes(node))
    )


def _has_static_shapes(node: Node) -> bool:
    return all(isinstance(value.aval.size, int) for value in (*node.inputs, *node.outputs))


def find_origins(value: Value) -> list[Value]:
    """Finds the values that `value` is computed from by vector operations, nearest first."""
    return [each for each in find_reachable([value], _get_operands) if not _get_operands(each)]


def _get_operands(value: Value) -> list[Value]:
    return value.source.inputs if value.source and is_vector_op(value.source) else []


def is_scalar(value: Value) -> bool:
    return value.aval.ndim == 0 or all(each.aval.ndim == 0 for each in find_origins(value))


class Chain(NamedTuple):
    """The operations that turn one stored array into a vector, using only scalars besides."""

    origin: Value
    nodes: list[Node]
    end: Value

    def compute_indices(self) -> np.ndarray:
        """Returns, for each element of `end`, its index in the flattened origin."""
        indices = np.arange(self.origin.aval.size).reshape(self.origin.aval.shape)
        for node in self.nodes:
            indices = apply_layout_op(node, indices) if node.primitive in LAYOUT_OPS else indices
        return indices


def trace_chain(end: Value) -> Chain | None:
    """Traces a vector back to the one stored array that it comes from, if there is one."""
    value, nodes = end, []
    while (node := value.source) is not None:
        if not is_vector_op(node) or node.primitive not in (*ARITHMETIC_OPS, *LAYOUT_OPS):
            return None
        if len(vectors := [each for each in node.inputs if not is_scalar(each)]) != 1:
            return None
        (value,), nodes = vectors, [node, *nodes]
    return Chain(value, nodes, end) if value.aval.ndim else None


def evaluate_vector(
    value: Value, read_fn: Callable[[Value], Any], substitutions: dict[Value, Any]
) -> np.ndarray:
    """Computes the value in float64, from `substitutions` and from `read_fn` of its origins.

    A broadcast axis gets size 1.
    """
    node = value.source
    if value in substitutions or node is None or not is_vector_op(node):
        return np.asarray(substitutions[value] if value in substitutions else read_fn(value), float)
    arrays = [evaluate_vector(each, read_fn, substitutions) for each in node.inputs]
    if node.primitive in LAYOUT_OPS:
        return apply_layout_op(node, *arrays)
    with np.errstate(all="ignore"):
        if node.primitive is p.integer_pow_p:
            return arrays[0] ** node.params["y"]
        return (ARITHMETIC_OPS | ROOT_OPS)[node.primitive](*arrays)


def get_varying_shape(value: Value) -> tuple[int, ...]:
    """Returns the value's shape, with 1 for each broadcast axis."""
    return evaluate_vector(value, lambda origin: np.ones(origin.aval.shape), {}).shape


def apply_layout_op(node: Node, array: np.ndarray) -> np.ndarray:
    """Applies one of the `LAYOUT_OPS` to a NumPy array."""
    params, before, after = node.params, node.inputs[0].aval, node.outputs[0].aval
    if node.primitive in COPY_OPS or array.size == 1:
        return array if array.size > 1 else array.reshape((1,) * after.ndim)
    if node.primitive is p.broadcast_in_dim_p:
        kept = params["broadcast_dimensions"]
        return np.expand_dims(array, [axis for axis in range(after.ndim) if axis not in kept])
    if node.primitive is p.transpose_p:
        return array.transpose(params["permutation"])
    array = np.broadcast_to(array, before.shape)
    if node.primitive is p.slice_p:
        strides = params["strides"] or [1] * array.ndim
        return array[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]
    return array.reshape(after.shape)
