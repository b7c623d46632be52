"""Training in four passes over x: moments and y, then two sums and ∂x."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

from jaxbn._core import algorithm
from jaxbn._core import moments as core
from jaxbn._core.activations import Activation
from jaxbn._core.moments import Moments, apply_mask
from jaxbn._core.types import Operands, Params, StaticConfig
from jaxbn._kernels import moments
from jaxbn._kernels.barriers import materialize_gradient, materialize_vectors_at_lowering
from jaxbn._kernels.lowering import LoweringTarget, bind_custom_lowering
from jaxbn._kernels.sums import sum_per_channel


def normalize_batch(config: StaticConfig, operands: Operands) -> tuple[Array, Moments | None]:
    """`algorithm.normalize_batch` with optimized reductions and a custom backward pass."""
    if operands.x.dtype == operands.running.mean.dtype:
        return _normalize_upcast(config, operands)
    # Save x in its original dtype, and repeat the upcast in the backward pass.
    return jax.checkpoint(
        partial(_normalize_upcast, config), prevent_cse=False, policy=_should_save_output
    )(operands)


def _should_save_output(primitive: Primitive, *_: object, **__: object) -> bool:
    return primitive is not lax.convert_element_type_p


def _normalize_upcast(config: StaticConfig, operands: Operands) -> tuple[Array, Moments]:
    x = materialize_gradient(operands.x.astype(operands.running.mean.dtype), config.axes)
    batch = compute_batch_moments(config, x, operands.mask, operands.x.dtype)
    statistics = algorithm.select_statistics(config, operands, batch)
    return transform_input(config, operands._replace(x=x), statistics), batch


def _supports_custom_lowering(config: StaticConfig, x: Array) -> bool:
    """Whether x is real and non-empty, with a static shape and several values per channel."""
    is_static = all(isinstance(size, int) for size in x.shape)
    return (
        is_static
        and x.size > 0
        and math.prod(x.shape[a] for a in config.axes) > 1
        and x.dtype.kind != "c"
    )


def compute_batch_moments(
    config: StaticConfig, x: Array, mask: Array | None, input_dtype: np.dtype | None = None
) -> Moments:
    """Returns the batch's moments over all devices. x may be upcast from `input_dtype`."""
    if _supports_custom_lowering(config, x):
        local_moments = moments.compute_moments(x, mask, config.axes, input_dtype or x.dtype)
    else:
        local_moments = core.compute_moments(x, mask, config.axes)
    return algorithm.merge_across_devices(config, local_moments)


def transform_input(config: StaticConfig, operands: Operands, statistics: Moments) -> Array:
    """`algorithm.transform_input` with a backward pass that computes both sums in one reduction."""
    x, residual, mask = operands.x, operands.residual, operands.mask
    if not _supports_custom_lowering(config, x):
        return algorithm.transform_input(config, operands, statistics)
    vectors = materialize_vectors_at_lowering(
        *jnp.broadcast_arrays(
            statistics.mean,
            *compute_effective_affine(statistics, operands.params, operands.epsilon),
        )
    )
    # Without a residual, the backward pass recomputes the activation's derivative from x.
    fused_activation = config.activation if residual is None else None
    (y,) = bind_custom_lowering(
        partial(_apply_elementwise, fused_activation),
        x,
        *vectors,
        mask,
        operands.activation_args if fused_activation else (),
        backward=partial(_compute_backward, fused_activation),
    )
    y = algorithm.add_residual(y, residual, mask)
    return apply_activation(config, operands, y) if residual is not None else y.astype(config.dtype)


def apply_activation(config: StaticConfig, operands: Operands, y: Array) -> Array:
    """Applies the activation, if any, where y is too expensive to recompute for the gradient."""
    if config.activation is None:
        return y.astype(config.dtype)
    rounded = y.astype(config.dtype) if config.activation.is_gate else y
    return config.activation.output_gradient_fn(rounded, *operands.activation_args)


def compute_effective_affine(
    statistics: Moments, params: Params, epsilon: Array
) -> tuple[Array, Array]:
    """Returns `(scale, bias)` such that γ·x̂ + β = (x − mean)·scale + bias, without cancellation."""
    scale = algorithm.compute_inverse_std(statistics, epsilon)
    scale = scale if params.scale is None else params.scale * scale
    return scale, (0 if params.bias is None else params.bias) - statistics.remainder * scale


def _apply_affine(x: Array, mean: Array, scale: Array, bias: Array, mask: Array | None) -> Array:
    output_mask = algorithm.is_valid_or_finite((x - mean) * scale, mask)
    return apply_mask(apply_mask(x - mean, output_mask) * scale + bias, output_mask)


def _apply_elementwise(activation: Activation | None, *args: Any) -> tuple[Array]:
    """Applies `_apply_affine` to `args[:-1]`, then the activation with the arguments `args[-1]`."""
    y = _apply_affine(*args[:-1])
    return (activation.function(y, *args[-1]) if activation else y,)


def _compute_backward(
    activation: Activation | None,
    target: LoweringTarget,
    args: Sequence[Any],
    _: object,
    cotangents: Sequence[Array],
) -> Sequence[object]:
    """Returns the VJP of `_apply_elementwise`, with both per-channel sums in one pass."""
    (x, mean, scale, bias, mask, activation_args), (dy, *dargs) = args, cotangents
    broadcast_vectors = (jnp.zeros_like(x) + vector for vector in (scale, bias))
    y, pullback = jax.vjp(
        lambda x, scale, bias: _apply_affine(x, mean, scale, bias, mask), x, *broadcast_vectors
    )
    if activation:
        dy, *dargs = jax.vjp(activation.function, y, *activation_args)[1](dy)
    if activation and not activation.is_gate and target.platform == "cpu":
        # Storing dy is cheaper than computing the activation's derivative twice.
        dy = lax.optimization_barrier(dy)
    dx, *terms = pullback(dy)
    axes = tuple(axis for axis, size in enumerate(scale.shape) if size == 1)
    dscale, dbias = sum_per_channel(target, terms, axes)
    return dx, -scale * dbias, dscale, dbias, None, dargs
