"""Algorithm 1 of Ioffe and Szegedy (2015).

Every per-channel array here has x's rank, and broadcasts against it: see `layout.py`.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxbn._core.moments import (
    Moments,
    apply_mask,
    blend_moments,
    compute_moments,
    merge_shards,
    multiply_by_real,
)
from jaxbn._core.running import repair_statistics
from jaxbn._core.types import Operands, Renorm, StaticConfig


def normalize_batch(config: StaticConfig, operands: Operands) -> tuple[Array, Moments | None]:
    """Returns `(y, batch_moments)`. The moments are `None` at inference without `adapt`."""
    batch = compute_batch_moments(config, operands)
    return transform_input(config, operands, select_statistics(config, operands, batch)), batch


def compute_batch_moments(config: StaticConfig, operands: Operands) -> Moments | None:
    """Returns μ = mean(x) and σ² = mean((x − μ)²), or `None` at inference without `adapt`."""
    if operands.batch_weight is None:
        return None
    x = operands.x.astype(operands.running.mean.dtype)
    return merge_across_devices(config, compute_moments(x, operands.mask, config.axes))


def transform_input(config: StaticConfig, operands: Operands, statistics: Moments) -> Array:
    """Normalizes x with `statistics`, then applies γ, β, the residual and the activation."""
    (scale, bias), mask = operands.params, operands.mask
    x = operands.x.astype(statistics.mean.dtype)

    # x̂ = (x − μ) / √(σ² + ε)
    centered, inverse_std = (
        statistics.subtract_mean(x),
        compute_inverse_std(statistics, operands.epsilon),
    )
    output_mask = is_valid_or_finite(multiply_by_real(centered, inverse_std), mask)
    x_hat = multiply_by_real(apply_mask(centered, output_mask), inverse_std)

    # y = γ·x̂ + β
    y = x_hat if scale is None else scale * x_hat
    y = y if bias is None else y + bias

    y = add_residual(apply_mask(y, output_mask), operands.residual, mask)
    y = config.activation.reference_fn(y, *operands.activation_args) if config.activation else y
    return y.astype(config.dtype)


def select_statistics(config: StaticConfig, operands: Operands, batch: Moments | None) -> Moments:
    """Returns the statistics to normalize with: the running ones, the batch's, or a blend.

    Values in the channel   Batch weight in training   Batch weight at inference
    2 or more               1                          `adapt`
    1                       1 − momentum               `adapt`
    0                       0                          0
    """
    running, batch_weight = Moments.from_state(operands.running), operands.batch_weight
    if batch is None or batch_weight is None:
        return running
    if not config.training:
        return adapt_statistics(running, batch, batch_weight)
    running = repair_statistics(running, batch)
    statistics, has_variance = batch, batch.degrees_of_freedom > 0
    if not _has_multiple_values(config, operands):
        statistics = batch.where(
            has_variance, _blend_nonempty_channels(running, batch, batch_weight)
        )
    if operands.renorm is None:
        return statistics
    return _renormalize_moments(
        statistics, running, operands.renorm, operands.epsilon, has_variance
    )


def adapt_statistics(running: Moments, batch: Moments, batch_weight: Array) -> Moments:
    """Repairs invalid running statistics, then blends in the batch's with `batch_weight`."""
    running = repair_statistics(running, batch, where=(batch.count > 0) & (batch_weight != 0))
    return _blend_nonempty_channels(running, batch, batch_weight)


def _blend_nonempty_channels(running: Moments, batch: Moments, batch_weight: Array) -> Moments:
    return blend_moments(running, batch, apply_mask(batch_weight, batch.count > 0))


def _renormalize_moments(
    batch: Moments, running: Moments, limits: Renorm, epsilon: Array, where: Array
) -> Moments:
    """Returns the μ and σ² that turn x̂ into x̂·r + d: Batch Renormalization (Ioffe, 2017)."""
    sigma, running_sigma = (jnp.sqrt(moments.var + epsilon) for moments in (batch, running))
    r = jnp.clip(sigma / running_sigma, 1 / limits.r_max, limits.r_max)
    d = (running.subtract_mean(batch.mean) + batch.remainder) / running_sigma
    d = jnp.clip(d, jnp.negative(limits.d_max), limits.d_max)
    r, d = lax.stop_gradient((jnp.where(where, r, 1), jnp.where(where, d, 0)))
    return batch.shift_mean(-d * sigma / r)._replace(var=(batch.var + epsilon) / r / r - epsilon)


def _has_multiple_values(config: StaticConfig, operands: Operands) -> bool:
    """Whether the shape guarantees at least two values per channel. A symbolic size may be 1."""
    sizes = (operands.x.shape[axis] for axis in config.axes)
    return operands.mask is None and math.prod(n for n in sizes if isinstance(n, int)) >= 2


def merge_across_devices(config: StaticConfig, local_moments: Moments) -> Moments:
    """Merges this device's moments with those of the other devices in `config.devices`."""
    return (
        local_moments
        if config.devices is None
        else merge_shards(config.devices.gather(local_moments))
    )


def compute_inverse_std(moments: Moments, epsilon: Array) -> Array:
    return 1 / jnp.sqrt(moments.var + epsilon)  # The derivative of `rsqrt` underflows early.


def is_valid_or_finite(values: Array, mask: Array | None) -> Array | None:
    """Returns `mask | isfinite(values)`, or `None` if there is no mask.

    Non-finite values in padding must be zeroed, or they would reach the gradients as 0·NaN.
    """
    return None if mask is None else mask | jnp.isfinite(values)


def add_residual(y: Array, residual: Array | None, mask: Array | None) -> Array:
    if residual is None:
        return y
    return y + apply_mask(residual, is_valid_or_finite(residual, mask)).astype(y.dtype)
