"""Matches the matmul or convolution next to a norm, or raises `UnsupportedPatternError`."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives

from jaxbn._fusion.norms import NormSite, UnsupportedPatternError
from jaxbn._jaxpr import vectors
from jaxbn._jaxpr.graph import Node, Value

DOT_ALGORITHM_TYPES = lax.DotAlgorithm, lax.DotAlgorithmPreset
# With fewer, the error of rounding a scaled kernel does not average out.
MIN_INPUT_CHANNELS = 16


class LinearOp(NamedTuple):
    """A matmul or convolution whose only consumer is a norm."""

    node: Node
    kernel_index: int  # 0 or 1, in `node.inputs`.
    feature_axes: tuple[int, ...]  # The kernel's axes that become the norm's features, in order.
    intermediate_nodes: list[Node]  # Casts, layout changes and the bias addition, in order.
    bias: Value | None

    @property
    def kernel(self) -> Value:
        return self.node.inputs[self.kernel_index]


def is_linear_op(node: Node) -> bool:
    if node.primitive not in (primitives.dot_general_p, primitives.conv_general_dilated_p):
        return False
    if isinstance(node.params["precision"], DOT_ALGORITHM_TYPES):
        raise UnsupportedPatternError(
            "dot_algorithm",
            f"{node.equation.primitive.name} has precision={node.params['precision']}, "
            "an algorithm that a rewrite cannot preserve",
        )
    return True


def is_reshape(node: Node) -> bool:
    """Whether `node` preserves the elements and their row-major order."""
    if node.primitive is primitives.broadcast_in_dim_p:
        return node.inputs[0].aval.size == node.outputs[0].aval.size
    is_row_major = node.primitive is primitives.reshape_p and node.params["dimensions"] is None
    return is_row_major or node.primitive is primitives.squeeze_p


def is_low_precision(node: Node, kernel: Value) -> bool:
    """Whether `node` multiplies in a 16-bit dtype or in TF32."""
    dtype, precision = kernel.aval.dtype, node.params["precision"]
    is_full_float32 = jax.default_backend() == "cpu" or precision == (lax.Precision.HIGHEST,) * 2
    return dtype.itemsize == 2 or (dtype == jnp.float32 and not is_full_float32)


def find_preceding_linear_op(norm: NormSite) -> LinearOp:
    """Finds the linear op that produces the norm's input, through a bias, casts and reshapes."""
    value, intermediate_nodes, bias = norm.operands.x, [], None
    features = [axis for axis in range(value.aval.ndim) if axis not in norm.config.axes]
    skipped_ops = primitives.add_p, primitives.transpose_p, primitives.convert_element_type_p
    while True:
        node = value.source
        if node is None or not (
            is_linear_op(node) or is_reshape(node) or node.primitive in skipped_ops
        ):
            producer = node.equation.primitive.name if node else "an argument or constant"
            raise UnsupportedPatternError(
                "no_linear_op",
                f"the norm's input comes from {producer}, not from a matmul or convolution",
            )
        if value.only_user is None:
            raise UnsupportedPatternError(
                "multiple_users",
                f"the result of {node.equation.primitive.name} before the norm has "
                f"{len(value.users)} users, and the limit is 1",
            )
        if not all(v.aval.dtype in vectors.FLOAT_DTYPES for v in (*node.inputs, value)):
            raise UnsupportedPatternError(
                "unsupported_dtype",
                f"{node.equation.primitive.name} before the norm maps "
                f"{[v.aval.dtype.name for v in node.inputs]} to {value.aval.dtype}, "
                "and all must be real floats of at least 16 bits",
            )
        if is_linear_op(node):
            return LinearOp(node, *_find_kernel_axes(node, features), intermediate_nodes, bias)
        intermediate_nodes.insert(0, node)
        output_shape, value = value.aval.shape, node.inputs[0]
        if node.primitive is primitives.add_p:
            if bias is not None:
                raise UnsupportedPatternError(
                    "not_a_bias", "two additions precede the norm, and the limit is one bias"
                )
            value, bias = _split_bias(node, features)
        elif node.primitive is primitives.transpose_p:
            features = [node.params["permutation"][axis] for axis in features]
        elif is_reshape(node):
            features = [_find_input_axis(node, output_shape, axis) for axis in features]
            if len(set(features)) < len(features):
                raise UnsupportedPatternError(
                    "channel_layout",
                    f"a reshape from {value.aval.shape} to {output_shape} before the norm "
                    "splits a channel axis",
                )


def require_min_input_channels(linear_op: LinearOp) -> None:
    """Raises if `linear_op` has fewer than `MIN_INPUT_CHANNELS` input channels."""
    kernel, dimension_numbers = linear_op.kernel.aval, linear_op.node.params["dimension_numbers"]
    is_dot = linear_op.node.primitive is primitives.dot_general_p
    # A convolution's spatial taps do not count, because their inputs are correlated.
    contracting = (
        dimension_numbers[0][linear_op.kernel_index] if is_dot else [dimension_numbers.rhs_spec[1]]
    )
    if (count := math.prod(kernel.shape[axis] for axis in contracting)) < MIN_INPUT_CHANNELS:
        raise UnsupportedPatternError(
            "too_few_inputs",
            f"a 16-bit or TF32 {linear_op.node.equation.primitive.name} has {count} input "
            f"channels, and rounding its kernel again requires at least {MIN_INPUT_CHANNELS}",
        )


def _split_bias(add: Node, features: list[int]) -> tuple[Value, Value]:
    """Returns the inputs of `add` as `(term, bias)`, where `bias` has one value per channel."""
    shape = add.outputs[0].aval.shape
    per_channel_shape = tuple(size if axis in features else 1 for axis, size in enumerate(shape))
    for term, bias in (add.inputs, add.inputs[::-1]):
        bias_shape, node = bias.aval.shape, bias.source
        if node and node.primitive is primitives.broadcast_in_dim_p:  # As Haiku's bias is.
            (bias,) = node.inputs
            sizes = dict(zip(node.params["broadcast_dimensions"], bias.aval.shape, strict=True))
            bias_shape = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
        if (
            term.aval.shape == shape
            and bias_shape == per_channel_shape
            and features == sorted(features)
        ):
            return term, bias
    raise UnsupportedPatternError(
        "not_a_bias",
        f"add before the norm has inputs of shapes {[v.aval.shape for v in add.inputs]}, "
        f"and neither is a bias of shape {per_channel_shape}",
    )


def _find_input_axis(reshape: Node, output_shape: tuple[int, ...], axis: int) -> int:
    input_shape = reshape.inputs[0].aval.shape
    for candidate, size in enumerate(input_shape):
        has_same_stride = math.prod(input_shape[candidate:]) == math.prod(output_shape[axis:])
        if size == output_shape[axis] and has_same_stride:
            return candidate
    raise UnsupportedPatternError(
        "channel_layout",
        f"a reshape from {input_shape} to {output_shape} before the norm "
        f"splits or merges channel axis {axis}",
    )


def _find_kernel_axes(node: Node, features: list[int]) -> tuple[int, tuple[int, ...]]:
    """Returns the kernel's index in `node.inputs`, and its axes that become `features`."""
    dimension_numbers = node.params["dimension_numbers"]
    if node.primitive is primitives.conv_general_dilated_p:
        axis_maps = [{}, {dimension_numbers.out_spec[1]: dimension_numbers.rhs_spec[0]}]
    else:  # The result has the batch axes, then the free axes of lhs, then those of rhs.
        (contracting, batch), axis_maps, start = dimension_numbers, [], len(dimension_numbers[1][0])
        for value, contracted, batched in zip(node.inputs, contracting, batch, strict=True):
            free = [axis for axis in range(value.aval.ndim) if axis not in (*contracted, *batched)]
            axis_maps.append(dict([*enumerate(batched), *enumerate(free, start)]))
            start += len(free)
    for kernel_index in (1, 0):
        if all(axis in axis_maps[kernel_index] for axis in features):
            return kernel_index, tuple(axis_maps[kernel_index][axis] for axis in features)
    raise UnsupportedPatternError(
        "channel_layout",
        f"the norm's channels are axes {features} of {node.equation.primitive.name}'s result, "
        "which are not output axes of its kernel",
    )
