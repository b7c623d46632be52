"""Updates of the inference statistics: a moving average, or the paper's Algorithm 2."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxbn._core.moments import Moments, apply_mask, blend_moments, merge_pair
from jaxbn._core.types import State, get_compute_dtype


def update_moving_average(
    state: State,
    batch: Moments,
    batch_weight: Array,
    *,
    unbiased: bool = False,
    pooled: bool = False,
) -> State:
    """running = momentum·running + (1 − momentum)·batch, where `batch_weight` is 1 − momentum.

    A channel with one value has no variance, so its squared distance from the running mean is added
    instead. With `pooled`, that term is added for every channel.
    """
    batch = batch._replace(var=batch.unbiased_var) if unbiased else batch
    old, batch = _cast_moments(state.mean, Moments.from_state(state), batch)
    batch_weight = jnp.asarray(batch_weight, old.var.dtype)
    repaired = repair_statistics(old, batch)
    is_pooled = pooled or batch.degrees_of_freedom == 0
    new = blend_moments(repaired, batch, batch_weight, is_pooled)
    should_update = (batch.count > 0) & (batch_weight > 0) & new.is_finite
    mean = _ensure_progress(new.mean, repaired.mean, batch.mean)
    var = _ensure_progress(new.var, repaired.var, jnp.where(is_pooled, new.var, batch.var))
    return State(jnp.where(should_update, mean, old.mean), jnp.where(should_update, var, old.var))


def repair_statistics(running: Moments, batch: Moments, where: Array | bool = True) -> Moments:
    """Replaces running statistics that are non-finite or have a negative variance.

    Those channels take the batch's statistics, or mean 0 and variance 1 if it has no values.
    """
    is_invalid = where & ~(running.is_finite & (running.var >= 0))
    replacement = batch._replace(var=jnp.where(batch.count > 0, batch.var, 1))
    return replacement.where(is_invalid, running)


def _ensure_progress(new: Array, old: Array, target: Array) -> Array:
    """Moves `new` one ULP toward `target` where the update from `old` was lost to rounding.

    Otherwise the moving average would never converge to `target`.
    """
    if jnp.iscomplexobj(new):
        parts = ((part(new), part(old), part(target)) for part in (jnp.real, jnp.imag))
        return lax.complex(*(_ensure_progress(*arguments) for arguments in parts))
    # Between 0.6 and 1.2 ULP, which rounds to 1 ULP.
    one_ulp = 0.6 * float(jnp.finfo(new.dtype).eps) * abs(old)
    return new + lax.stop_gradient(apply_mask(jnp.sign(target - old) * one_ulp, new == old))


class MomentsAccumulator(NamedTuple):
    """Algorithm 2's per-channel accumulator over batches."""

    moments: Moments
    rejected_count: Array  # The number of batches whose moments were not finite.
    between_batch_var: Array  # The variance of the batches' means, which Algorithm 2 leaves out.

    @classmethod
    def create_empty(cls, like: Array) -> "MomentsAccumulator":
        zero = jnp.zeros_like(like, get_compute_dtype(like.dtype))
        return cls(Moments.from_state(State(zero, zero.real)), zero.real, zero.real)

    @property
    def estimate(self) -> State:
        """E[x] and Var[x]"""
        return State(self.moments.mean, self.moments.unbiased_var)


def accumulate_batch(
    accumulator: MomentsAccumulator, batch: Moments, pooled: bool = False
) -> MomentsAccumulator:
    """Adds `batch` to `accumulator`, except in the channels where it is not finite.

    With `pooled`, the variance of the batch means is included in the variance.
    """
    rejected_count = accumulator.rejected_count + (~batch.is_finite).astype(
        accumulator.rejected_count.dtype
    )
    old, new = _cast_moments(accumulator.moments.mean, accumulator.moments, batch)
    new = new.keep_channels(new.is_finite)
    # Single-value batches are used only if no batch has more values. The variance is then the
    # variance between them.
    is_pooled = pooled | (old.degrees_of_freedom + new.degrees_of_freedom == 0)
    old, new = (
        part.keep_channels(is_pooled | (part.degrees_of_freedom > 0)) for part in (old, new)
    )
    means = merge_pair(
        old._replace(var=accumulator.between_batch_var), new._replace(var=0 * new.var), pooled=True
    )
    return MomentsAccumulator(merge_pair(old, new, is_pooled), rejected_count, means.var)


def _cast_moments(mean: Array, *parts: Moments) -> list[Moments]:
    """Casts `parts` to the precision of `mean`. If any mean is complex, all become complex."""
    is_complex = any(jnp.iscomplexobj(part.mean) for part in parts)
    mean_dtype = get_compute_dtype(mean.dtype, jnp.complex64 if is_complex else jnp.float32)
    real_dtype = jnp.finfo(mean_dtype).dtype
    dtypes = Moments(real_dtype, real_dtype, mean_dtype, mean_dtype, real_dtype)  # pyright: ignore[reportArgumentType]
    return [Moments(*map(jnp.astype, part, dtypes)) for part in parts]
