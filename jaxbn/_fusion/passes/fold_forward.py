"""Folds an inference norm into the dense layer or unpadded convolution that follows it."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, primitives

from jaxbn._core.folding import fold
from jaxbn._core.types import Params, State
from jaxbn._fusion import linear_ops
from jaxbn._fusion.norms import NormSite, UnsupportedPatternError, describe_users
from jaxbn._fusion.passes.fold_backward import (
    MAX_MEAN_TO_STD,
    require_affine,
    require_constant_weights,
    require_within_limit,
)
from jaxbn._jaxpr.graph import Graph, Node, Value, bind_equation, derive_constants


def fold_forward(graph: Graph, norm: NormSite) -> str:
    require_affine(norm)
    operands = norm.operands
    node, y, channel_indices = _find_following_linear_op(norm)
    x_index = node.inputs.index(y)
    kernel = node.inputs[1 - x_index]
    weights = kernel, operands.params, operands.running, operands.epsilon
    require_constant_weights(weights)
    dtypes = {value.aval.dtype for value in (operands.x, y, kernel, *node.outputs)}
    if len(dtypes) > 1 or linear_ops.is_low_precision(node, kernel):
        raise UnsupportedPatternError(
            "low_precision",
            f"{node.equation.primitive.name} after the norm uses {sorted(map(str, dtypes))} at "
            f"precision={node.params['precision']}. "
            "Uncentered inputs require full float32 or float64",
        )

    shape = _get_minimal_input_shape(node, x_index, channel_indices)
    fold_fn = partial(
        _compute_kernel_and_shift, node.equation, x_index, np.broadcast_to(channel_indices, shape)
    )
    new_kernel, shift = derive_constants(fold_fn, *weights)

    graph.replace(node, None, [new_kernel, y] if x_index else [y, new_kernel], node.outputs)
    graph.splice_after(node, jnp.add, shift)
    norm.replace_with_function(graph, lambda x: x, operands.x)
    return "folded forward"


def _find_following_linear_op(norm: NormSite) -> tuple[Node, Value, np.ndarray]:
    """Returns the linear op that consumes `y`, its input, and that input's channel indices."""
    value = norm.y
    features = [axis for axis in range(value.aval.ndim) if axis not in norm.config.axes]
    if norm.config.activation or norm.operands.residual is not None or len(features) != 1:
        raise UnsupportedPatternError(
            "unsupported_option",
            f"the norm has activation={norm.config.activation}, "
            f"residual={norm.operands.residual and norm.operands.residual.aval} "
            f"and axis={features}. "
            "It requires None, None and one axis",
        )
    (axis,) = features
    if not isinstance(value.aval.shape[axis], int):
        raise UnsupportedPatternError(
            "unsupported_shape", f"the norm has a symbolic channel count, {value.aval.shape[axis]}"
        )
    channel_indices = np.arange(value.aval.shape[axis])
    while (node := value.only_user) is not None:
        if linear_ops.is_linear_op(node):
            other_axes = [a for a in range(value.aval.ndim) if a != axis]
            return node, value, np.expand_dims(channel_indices, other_axes)
        if node.primitive is primitives.transpose_p:
            axis = node.params["permutation"].index(axis)
        elif linear_ops.is_reshape(node):
            axis, channel_indices = reshape_channel_indices(
                channel_indices, value.aval.shape[axis + 1 :], node.outputs[0].aval.shape
            )
        else:
            break
        (value,) = node.outputs
    raise UnsupportedPatternError(
        "no_linear_op",
        f"the norm's output goes to {describe_users(value)}, not to one matmul or convolution",
    )


def reshape_channel_indices(
    channel_indices: np.ndarray, trailing_shape: tuple[int, ...], shape: tuple[int, ...]
) -> tuple[int, np.ndarray]:
    """Returns the axis of `shape` that contains the feature axis, and its channel indices."""
    for axis, size in enumerate(shape):
        stride, period = math.prod(shape[axis + 1 :]), math.prod(trailing_shape)
        is_static = all(isinstance(n, int) for n in (size, stride, period))
        if (
            is_static
            and period % stride == 0
            and size * stride % (period * len(channel_indices)) == 0
        ):
            return axis, np.resize(channel_indices.repeat(period // stride), size)
    raise UnsupportedPatternError(
        "channel_layout", f"a reshape to {shape} after the norm splits its channel axis"
    )


def _get_minimal_input_shape(node: Node, x_index: int, channel_indices: np.ndarray) -> list[int]:
    """Returns the shape of an input for which `node` uses each weight exactly once."""
    params, x, dimension_numbers = (
        node.params,
        node.inputs[x_index].aval,
        node.params["dimension_numbers"],
    )
    if node.primitive is primitives.dot_general_p:
        contracting, batch = dimension_numbers
        sizes = {} if batch[0] else {axis: x.shape[axis] for axis in contracting[x_index]}
    else:
        if set(params["padding"]) - {(0, 0)} or set(params["lhs_dilation"]) - {1}:
            raise UnsupportedPatternError(
                "padding",
                f"the convolution after the norm has padding={params['padding']} and "
                f"lhs_dilation={params['lhs_dilation']}, whose zeros would get no shift",
            )
        _, features, *positions = dimension_numbers.lhs_spec
        _, _, *taps = (node.inputs[1].aval.shape[axis] for axis in dimension_numbers.rhs_spec)
        spans = ((n - 1) * step + 1 for n, step in zip(taps, params["rhs_dilation"], strict=True))
        sizes = dict(zip(positions, spans, strict=True)) | {features: x.shape[features]}
        if x_index or params["batch_group_count"] > 1 or channel_indices.shape[features] == 1:
            sizes = {}
    shape = [sizes.get(axis, 1) for axis in range(x.ndim)]
    if not sizes or np.broadcast_shapes(channel_indices.shape, shape) != tuple(shape):
        raise UnsupportedPatternError(
            "channel_layout",
            f"{node.equation.primitive.name} after the norm has "
            f"dimension_numbers={dimension_numbers}, "
            "and must contract the channels without batching",
        )
    if params.get("out_sharding") is not None or any(x.sharding.spec):
        raise UnsupportedPatternError(
            "explicit_sharding",
            f"{node.equation.primitive.name} after the norm has input sharding {x.sharding.spec} "
            f"and out_sharding={params.get('out_sharding')}. Neither may be explicit",
        )
    return shape


def _compute_kernel_and_shift(
    equation: JaxprEqn,
    x_index: int,
    channel_indices: np.ndarray,
    kernel: Array,
    params: Params,
    state: State,
    epsilon: Array,
) -> tuple[Array, Array]:
    """Returns `(K·scale, K·shift)` for K·(scale·x + shift), or raises if they lose accuracy."""
    mean_to_std = abs(state.mean) / np.sqrt(state.var + epsilon)
    require_within_limit("mean_too_large", "abs(mean) / std", mean_to_std, MAX_MEAN_TO_STD)
    precise_equation = equation.replace(
        params=equation.params | {"precision": (lax.Precision.HIGHEST,) * 2}
    )
    scale, shift = (
        a.astype(kernel.dtype)[channel_indices] for a in fold(params, state, epsilon=epsilon)
    )

    def apply_linear_op(x: Array, kernel: Array) -> Array:
        return bind_equation(precise_equation, *((kernel, x) if x_index else (x, kernel)))[0]

    # The gradient for a weight is the input that it multiplies, for any layout and groups.
    scaled_kernel = kernel * jax.grad(lambda kernel: apply_linear_op(scale, kernel).sum())(kernel)
    if not np.isfinite(scaled_kernel).all():
        raise UnsupportedPatternError(
            "out_of_range", f"kernel * scale / std overflows {kernel.dtype}"
        )
    return scaled_kernel, apply_linear_op(shift, kernel)
