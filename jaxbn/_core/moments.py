"""The mean and variance of a batch, and the formulas that merge those of several batches."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbn._core.types import State


class Moments(NamedTuple):
    """The count, mean and biased variance of a set of values, per channel.

    Near 1e6, consecutive float32 values are 0.06 apart, so `mean` alone is too imprecise to
    normalize with. `remainder` holds its rounding error: μ = mean + remainder.
    """

    count: Array  # m  # pyright: ignore[reportIncompatibleMethodOverride]
    degrees_of_freedom: Array  # Σ (m − 1) over batches. 0 where no batch had two values.
    mean: Array
    remainder: Array
    var: Array

    @classmethod
    def from_batch(cls, count: Array, mean: Array, remainder: Array, var: Array) -> "Moments":
        count = jnp.zeros_like(var) + count
        return cls(count, jnp.maximum(count - 1, 0), mean, remainder, var)

    @classmethod
    def from_state(cls, state: State) -> "Moments":
        zeros = jnp.zeros_like(state.var)
        return cls(zeros, zeros, state.mean, jnp.zeros_like(state.mean), state.var)

    @property
    def mean_remainder_var(self) -> tuple[Array, Array, Array]:
        """The mean, remainder and variance, in the order of `from_batch`'s parameters."""
        return self.mean, self.remainder, self.var

    @property
    def is_finite(self) -> Array:
        return jnp.isfinite(self.mean) & jnp.isfinite(self.var)

    @property
    def unbiased_var(self) -> Array:
        """Σ m·σ² / Σ (m − 1), which is m / (m − 1) · σ² for one batch."""
        where = self.var.__array_namespace__().where  # Reports pass NumPy arrays.
        return self.var * where(
            self.degrees_of_freedom > 0, self.count / self.degrees_of_freedom.clip(1), 1
        )

    def subtract_mean(self, x: Array) -> Array:
        """x − μ"""
        return (x - self.mean) - self.remainder

    def shift_mean(self, offset: Array) -> "Moments":
        """Adds `offset` to the mean, and stores the rounding error in `remainder`."""
        offset += self.remainder
        mean = self.mean + offset
        return self._replace(mean=mean, remainder=lax.stop_gradient((self.mean - mean) + offset))

    def where(self, channels: Array, fallback: "Moments") -> "Moments":
        return jax.tree.map(lambda a, b: jnp.where(channels, a, b), self, fallback)

    def keep_channels(self, channels: Array) -> "Moments":
        """Zeroes every field in the channels where `channels` is false."""
        return jax.tree.map(lambda value: jnp.where(channels, value, 0), self)


def compute_moments(x: Array, mask: Array | None, axes: tuple[int, ...]) -> Moments:
    """Returns μ and σ² over `axes` of the values where `mask` is true, with x's rank."""
    count = count_values(x, mask, axes)

    def compute_mean(values: Array) -> Array:
        # Dividing first keeps the sum from overflowing.
        return multiply_by_real(values, 1 / jnp.maximum(count, 1)).sum(axes, keepdims=True)

    # Subtracting one of the channel's values makes a constant channel exact at any magnitude.
    pivot = compute_masked_max(x, mask, axes)
    mean = pivot + compute_mean(apply_mask(x - pivot, mask))
    remainder = lax.stop_gradient(compute_mean(apply_mask(x - mean, mask)))
    var = compute_mean(compute_squared_magnitude(apply_mask((x - mean) - remainder, mask)))
    return Moments.from_batch(count, mean, remainder, replace_inf_with_nan(var))


def blend_moments(
    old: Moments, new: Moments, batch_weight: Array, pooled: Array | bool = True
) -> Moments:
    """Chan's merge with weights 1 − a and a, where a is `batch_weight`. Counts come from `new`.

    μ = (1 − a)·μ_old + a·μ_new
    σ² = (1 − a)·σ²_old + a·σ²_new + a·(1 − a)·(μ_new − μ_old)², the last term only if `pooled`
    """
    mean_difference = old.subtract_mean(new.mean) + new.remainder
    between_var = compute_squared_magnitude(
        mean_difference, jnp.where(pooled, batch_weight * (1 - batch_weight), 0)
    )
    # Interpolating from the nearer endpoint is exact at a = 0, at a = 1, and when old equals new.
    start = old.where(batch_weight < 0.5, new)
    step_fraction = jnp.where(batch_weight < 0.5, batch_weight, batch_weight - 1)
    var = start.var + step_fraction * (new.var - old.var) + between_var
    return start.shift_mean(multiply_by_real(mean_difference, step_fraction))._replace(
        count=new.count, degrees_of_freedom=new.degrees_of_freedom, var=var
    )


def merge_pair(old: Moments, new: Moments, pooled: Array | bool) -> Moments:
    """Merges `old` and `new`, each weighted by its count."""
    count = old.count + new.count
    merged = blend_moments(old, new, new.count / jnp.maximum(count, 1), pooled)
    return merged._replace(
        count=count, degrees_of_freedom=old.degrees_of_freedom + new.degrees_of_freedom
    )


def merge_stacked(parts: Moments, pooled: Array | bool) -> Moments:
    """Chan's merge of the `parts` stacked along axis 0, weighted by their counts.

    `pooled` adds the variance of their means to the average of their variances.
    """
    count, is_nonempty = parts.count.sum(0), parts.count > 0
    weights = parts.count / jnp.maximum(count, 1)[None]
    pivot = compute_masked_max(parts.mean, is_nonempty, (0,))
    deviation = apply_mask((parts.mean - pivot) + parts.remainder, is_nonempty)
    offset = multiply_by_real(deviation, weights).sum(0)
    between_var = compute_squared_magnitude(deviation - offset[None], jnp.where(pooled, weights, 0))
    var = (weights * apply_mask(parts.var, is_nonempty) + between_var).sum(0)
    merged = Moments(count, parts.degrees_of_freedom.sum(0), pivot[0], jnp.zeros_like(offset), var)
    return merged.shift_mean(offset)


def merge_shards(parts: Moments) -> Moments:
    """Returns the moments of a whole batch from those of its shards, stacked along axis 0."""
    merged = merge_stacked(parts, pooled=True)
    return Moments.from_batch(
        merged.count, merged.mean, merged.remainder, replace_inf_with_nan(merged.var)
    )


def average_batches(batches: Moments) -> Moments:
    """Averages the moments of separate batches, stacked along axis 0.

    Batches with a single value in a channel are ignored, unless no batch has more than one.
    """
    has_no_variance = (batches.degrees_of_freedom == 0).all(0, keepdims=True)
    return merge_stacked(
        batches.keep_channels((batches.degrees_of_freedom > 0) | has_no_variance),
        pooled=has_no_variance,
    )


def count_values(x: Array, mask: Array | None, axes: tuple[int, ...]) -> Array:
    """Returns m, the number of valid values per channel, in x's real dtype."""
    real_dtype = jnp.finfo(x.dtype).dtype
    repeats = math.prod(x.shape[a] for a in axes if mask is None or mask.shape[a] == 1)
    count = jnp.full((1,) * x.ndim, repeats, real_dtype)
    return count if mask is None else count * mask.astype(real_dtype).sum(axes, keepdims=True)


def compute_masked_max(x: Array, mask: Array | None, axes: tuple[int, ...]) -> Array:
    """Returns each channel's largest valid value, or 0 if it has none. Stops the gradient."""
    x, min_value = lax.stop_gradient(x), jnp.finfo(x.dtype).min
    if mask is None and 0 not in x.shape:
        return x.max(axes, keepdims=True)
    maximum = (x if mask is None else jnp.where(mask, x, float(min_value))).max(
        axes, keepdims=True, initial=float(min_value)
    )
    return apply_mask(maximum, count_values(x, mask, axes) > 0)


def apply_mask(values: Array, mask: Array | None) -> Array:
    return values if mask is None else jnp.where(mask, values, 0)


def compute_squared_magnitude(z: Array, weight: Array | None = None) -> Array:
    """Returns weight·|z|², which is 0 for a weight of 0 even if |z|² overflows."""
    if jnp.iscomplexobj(z):
        return compute_squared_magnitude(z.real, weight) + compute_squared_magnitude(z.imag, weight)
    return z * z if weight is None else (weight * z) * z


def multiply_by_real(z: Array, real: Array) -> Array:
    """Returns `z * real`, with the cast that strict dtype promotion requires for complex `z`."""
    return z * real.astype(z.dtype)


def replace_inf_with_nan(var: Array) -> Array:
    """Replaces an overflowed variance with NaN. An infinite one would silently give x̂ = 0."""
    return var + lax.stop_gradient(var - var)
