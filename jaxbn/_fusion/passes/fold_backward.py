"""Folds an inference norm into the weights of the preceding linear op, at trace time."""

import itertools
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import primitives

from jaxbn._core import algorithm, layout
from jaxbn._core.folding import fold_without_rounding, is_representable
from jaxbn._core.types import StaticConfig, get_compute_dtype
from jaxbn._fusion.linear_ops import (
    LinearOp,
    find_preceding_linear_op,
    is_low_precision,
    require_min_input_channels,
)
from jaxbn._fusion.norms import NormSite, ReasonCode, UnsupportedPatternError
from jaxbn._jaxpr.graph import Graph, Value, derive_constants

# Limits on abs(mean) / std. The folded form cancels terms of this size, which amplifies rounding.
MAX_MEAN_TO_STD, MAX_LOW_PRECISION_MEAN_TO_STD = 1_000, 50
# The limit on a channel's ratio of weight norm to output magnitude, relative to the layer's median.
MAX_CANCELLATION = 8


def fold_backward(graph: Graph, norm: NormSite) -> str:
    require_affine(norm)
    operands, linear_op = norm.operands, find_preceding_linear_op(norm)
    kernel, shift = _fold_weights(norm, linear_op)

    inputs = [
        kernel if i == linear_op.kernel_index else x for i, x in enumerate(linear_op.node.inputs)
    ]
    graph.replace(linear_op.node, None, inputs, linear_op.node.outputs)
    for previous, node in itertools.pairwise([linear_op.node, *linear_op.intermediate_nodes]):
        if node.primitive is primitives.add_p:  # `shift` includes the bias.
            graph.replace_with_function(node, lambda z: z, *previous.outputs)
    norm.replace_with_function(
        graph, partial(_apply_shift, norm.config), operands.x, shift, operands.residual
    )
    return "folded once"


def require_affine(norm: NormSite) -> None:
    """Raises unless `norm` is a fixed real affine map of each channel."""
    if norm.operands.batch_weight is not None:
        raise UnsupportedPatternError(
            "unsupported_option", "the norm has adapt set, so its statistics depend on the batch"
        )
    if norm.operands.mask is not None:
        raise UnsupportedPatternError(
            "unsupported_option",
            f"the norm has a mask of shape {norm.operands.mask.aval.shape}, "
            "and folding requires mask=None",
        )
    if norm.config.dtype.kind == "c":
        raise UnsupportedPatternError(
            "unsupported_dtype",
            f"the norm has dtype={norm.config.dtype}, and folding requires a real one",
        )


def require_constant_weights(weights: object) -> None:
    if not all(value.constant for value in jax.tree.leaves(weights)):
        raise UnsupportedPatternError(
            "traced_weights",
            "the kernel, parameters or statistics are not constant while tracing. Close over them",
        )
    specs = (value.aval.sharding.spec for value in jax.tree.leaves(weights))
    if spec := next(filter(any, specs), None):
        raise UnsupportedPatternError(
            "explicit_sharding", f"a weight has explicit sharding {spec}. Replicate it"
        )


def require_within_limit(code: ReasonCode, quantity: str, values: Any, limit: int) -> None:
    """Raises if any of the per-channel `values` exceeds `limit` or is NaN."""
    if not (values <= limit).all():
        raise UnsupportedPatternError(
            code,
            f"{quantity} is {values.max():,.1f} in channel {values.argmax()}, "
            f"above the limit of {limit:,}",
        )


def _apply_shift(config: StaticConfig, z: Array, shift: Array, residual: Array | None) -> Array:
    """Adds `shift` and any residual to `z`, and applies any activation."""
    sum_dtype = (
        config.dtype if config.dtype == z.dtype else get_compute_dtype(config.dtype, z.dtype)
    )
    y = z.astype(sum_dtype) + layout.expand_vector(shift.astype(sum_dtype), z, config.axes)
    y = algorithm.add_residual(y, residual, None).astype(config.dtype)
    return config.activation.function(y) if config.activation else y


def _fold_weights(norm: NormSite, linear_op: LinearOp) -> list[Value]:
    """Returns the folded kernel and shift, or raises if the dtypes do not allow folding."""
    operands, kernel, dtype = norm.operands, linear_op.kernel, linear_op.kernel.aval.dtype
    weights = kernel, linear_op.bias, operands.params, operands.running, operands.epsilon
    require_constant_weights(weights)
    result_dtypes = {
        node.outputs[0].aval.dtype for node in (linear_op.node, *linear_op.intermediate_nodes)
    }
    if dtype.itemsize < linear_op.node.outputs[0].aval.dtype.itemsize:
        raise UnsupportedPatternError(
            "low_precision",
            f"the matmul returns {linear_op.node.outputs[0].aval.dtype}, "
            f"which is more precise than a folded {dtype} kernel",
        )
    if jnp.dtype("float16") in result_dtypes and norm.config.dtype != jnp.float16:
        raise UnsupportedPatternError(
            "out_of_range",
            f"the norm returns {norm.config.dtype}, but folding would compute it in float16, "
            "which has a smaller range",
        )
    has_low_precision = is_low_precision(linear_op.node, kernel) or any(
        result.itemsize == 2 for result in result_dtypes
    )
    if is_low_precision(linear_op.node, kernel):
        require_min_input_channels(linear_op)

    return derive_constants(
        partial(compute_kernel_and_shift, linear_op.feature_axes, has_low_precision), *weights
    )


def compute_kernel_and_shift(
    axes: tuple[int, ...],
    has_low_precision: bool,
    kernel: Any,
    bias: Any,
    params: Any,
    state: Any,
    epsilon: Any,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns one layer's folded kernel and shift, or raises if they would lose accuracy."""
    trailing_axes, input_axes = tuple(range(-len(axes), 0)), tuple(range(kernel.ndim - len(axes)))
    dtype, kernel = kernel.dtype, np.moveaxis(kernel, axes, trailing_axes)
    bias = np.zeros_like(state.mean) if bias is None else bias.reshape(state.mean.shape)
    unrounded, shift = map(
        np.array, fold_without_rounding(kernel, bias, params, state, trailing_axes, epsilon)
    )
    # XLA flushes subnormal weights to zero, and other runtimes are slow on them.
    unrounded[abs(unrounded) < np.finfo(unrounded.dtype).tiny] = 0

    mean, var, bias, kernel = (a.astype(unrounded.dtype) for a in (*state, bias, kernel))
    std = np.sqrt(var + epsilon)
    limit = MAX_LOW_PRECISION_MEAN_TO_STD if has_low_precision else MAX_MEAN_TO_STD
    require_within_limit("mean_too_large", "abs(mean) / std", abs(mean - bias) / std, limit)
    if has_low_precision:
        # A weight's rounding error is proportional to the weight, however small the output is.
        ratio = np.sqrt((kernel * kernel).sum(input_axes)) / np.hypot(mean - bias, std)
        cancellation = np.where(ratio == 0, 0, ratio / np.median(ratio))
        require_within_limit(
            "weights_cancel", "cancellation relative to the median", cancellation, MAX_CANCELLATION
        )
    if not is_representable(unrounded, dtype):
        raise UnsupportedPatternError(
            "out_of_range", f"kernel * scale / std overflows or underflows {dtype}"
        )
    return np.moveaxis(unrounded.astype(dtype), trailing_axes, axes), shift
