"""A batch's moments in one pass over x, from the sums of d = x − pivot and of d².

The mean of any 1/k of the values is within √k standard deviations of the overall mean. With that as
the pivot, E[d²] − E[d]² amplifies rounding error at most k times, for any data in any order.
"""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbn._core import moments as core
from jaxbn._core.moments import Moments, apply_mask, compute_masked_max, count_values
from jaxbn._kernels.barriers import materialize_vectors
from jaxbn._kernels.lowering import LoweringTarget, bind_custom_lowering
from jaxbn._kernels.sums import sum_per_channel

SAMPLING_RATIO = 32  # k: the pivot is the mean of at least 1/k of the values.
SAMPLING_RATIO_16_BIT = 1024  # k for 16-bit x, whose rounding error exceeds 1,024 times float32's.
# On GPU, reading this many elements is faster than locating a sample of valid ones under a mask.
MAX_UNSAMPLED_SIZE = 2**20


def compute_moments(
    x: Array, mask: Array | None, axes: tuple[int, ...], input_dtype: np.dtype
) -> Moments:
    """`core.compute_moments` for real x of a static shape, upcast from `input_dtype`."""
    results = bind_custom_lowering(
        lambda x, mask: core.compute_moments(x, mask, axes).mean_remainder_var,
        x,
        mask,
        forward=partial(_compute_forward, axes, input_dtype),
        backward=partial(_compute_backward, axes),
        saved_outputs=slice(2),
    )
    return Moments.from_batch(count_values(x, mask, axes), *results)


def _compute_forward(
    axes: tuple[int, ...],
    input_dtype: np.dtype,
    target: LoweringTarget,
    x: Array,
    mask: Array | None,
) -> Sequence[Array]:
    """Returns `(mean, remainder, var)`, computed per shard of the batch and then merged."""
    shard_count = math.gcd(len(x), target.shard_count) if 0 in axes else 1
    if shard_count == 1:
        return materialize_vectors(
            target, _compute_in_one_pass(target, x, mask, axes, input_dtype).mean_remainder_var
        )
    x, mask = jax.tree.map(partial(_split_into_shards, shard_count), (x, mask))
    shard_moments = _compute_in_one_pass(
        target, x, mask, tuple(axis + 1 for axis in axes), input_dtype
    )
    return materialize_vectors(
        target, core.merge_shards(_gather_shards(shard_moments)).mean_remainder_var
    )


def average_batches(batches: Moments) -> Moments:
    """`core.average_batches` with a single collective."""

    def forward(target: LoweringTarget, batches: Moments) -> Moments:
        shard_count = math.gcd(len(batches.count), target.shard_count)
        if shard_count == 1:
            return core.average_batches(batches)
        shard_moments = core.average_batches(
            jax.tree.map(lambda a: _split_into_shards(shard_count, a).swapaxes(0, 1), batches)
        )
        return core.average_batches(_gather_shards(shard_moments))

    if not isinstance(batches.count.shape[0], int):
        return core.average_batches(batches)
    return Moments(*bind_custom_lowering(core.average_batches, batches, forward=forward))


def _split_into_shards(shard_count: int, array: Array) -> Array:
    leading_shape = (1, 1) if len(array) == 1 else (shard_count, len(array) // shard_count)
    return array.reshape(*leading_shape, *array.shape[1:])


def _gather_shards(shard_moments: Moments) -> Moments:
    """Replicates all shards' moments with one all-reduce, in which each shard fills one slot."""
    shard_count = len(shard_moments.count)
    slots = jnp.eye(shard_count, dtype=bool).reshape(
        1, shard_count, shard_count, *[1] * (shard_moments.count.ndim - 1)
    )
    return Moments(*apply_mask(jnp.stack(shard_moments)[:, :, None], slots).sum(1))


def _compute_backward(
    axes: tuple[int, ...],
    target: LoweringTarget,
    args: tuple[Array, Array | None],
    saved: Sequence[Array],
    cotangents: Sequence[Array],
) -> tuple[Array, None]:
    """∂x = ∂σ²·2(x − μ) / m + ∂μ / m"""
    (x, mask), (mean, remainder), (dmean, _, dvar) = args, saved, cotangents
    inverse_count = 1 / jnp.maximum(count_values(x, mask, axes), 1)
    slope = 2 * dvar * inverse_count
    slope, offset = materialize_vectors(target, (slope, dmean * inverse_count - slope * remainder))
    return apply_mask((x - mean) * slope + offset, mask), None


def _compute_in_one_pass(
    target: LoweringTarget,
    x: Array,
    mask: Array | None,
    axes: tuple[int, ...],
    input_dtype: np.dtype,
) -> Moments:
    sampling_ratio = SAMPLING_RATIO_16_BIT if input_dtype.itemsize == 2 else SAMPLING_RATIO
    if target.platform == "cuda" and mask is not None and x.size <= MAX_UNSAMPLED_SIZE:
        sampling_ratio = 1
    pivot, prescale = (
        _find_pivot(target, x, mask, axes, input_dtype, sampling_ratio),
        _compute_prescale(x, axes),
    )
    shifted = apply_mask((x - pivot) * prescale, mask)
    shifted_sum, square_sum = sum_per_channel(target, [shifted, shifted * shifted], axes)
    count = count_values(x, mask, axes)
    return Moments.from_batch(
        count,
        *_convert_sums_to_moments(
            shifted_sum, square_sum, 1 / jnp.maximum(count, 1), pivot, prescale
        ),
    )


def _compute_prescale(x: Array, axes: tuple[int, ...]) -> float:
    """Returns a power of two near 1 / √m. Scaling by it keeps a sum of m squares in range."""
    return 2.0 ** -math.ceil(math.log2(math.prod(x.shape[axis] for axis in axes)) / 2)


def _convert_sums_to_moments(
    shifted_sum: Array,
    square_sum: Array,
    inverse_count: Array | float,
    pivot: Array,
    prescale: float,
) -> tuple[Array, Array, Array]:
    """Returns `(mean, remainder, var)` from the sums of (x − pivot)·prescale and of its square."""
    offset = shifted_sum * (inverse_count / prescale)
    var = square_sum * (inverse_count / prescale**2) - offset * offset
    mean = pivot + offset
    # Adding var − var turns an overflow into NaN.
    return mean, (pivot - mean) + offset, jnp.maximum(var, 0.0) + (var - var)


def _find_pivot(
    target: LoweringTarget,
    x: Array,
    mask: Array | None,
    axes: tuple[int, ...],
    input_dtype: np.dtype,
    sampling_ratio: int = SAMPLING_RATIO,
) -> Array:
    """Returns the mean of a sample of each channel. It is exact for a constant channel."""
    x, mask = _slice_sample(x, mask, axes, target.shard_count, sampling_ratio)
    if all(x.shape[axis] == 1 for axis in axes):
        return apply_mask(x, mask)

    def compute_mean(values: Array) -> Array:
        terms = apply_mask(values / jnp.maximum(count_values(x, mask, axes), 1), mask)
        return terms.sum(axes, keepdims=True)

    if input_dtype.itemsize == 2:  # Rounding to `input_dtype` removes the summation error.
        pivot = lax.reduce_precision(
            compute_mean(x), jnp.finfo(input_dtype).nexp, jnp.finfo(input_dtype).nmant
        )
    else:
        first_index = tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))
        origin = (
            x[first_index]
            if mask is None and target.shard_count == 1
            else compute_masked_max(x, mask, axes)
        )
        pivot = origin + compute_mean(x - origin)
    # If XLA recomputed the pivot for each use, it could round each one differently.
    return lax.optimization_barrier(pivot)


def _slice_sample(
    x: Array, mask: Array | None, axes: tuple[int, ...], shard_count: int, sampling_ratio: int
) -> tuple[Array, Array | None]:
    """Returns slices of x and `mask` with at least 1 / `sampling_ratio` of the valid values."""
    if mask is not None and (
        shard_count > 1 or any(mask.shape[a] != 1 for a in range(x.ndim) if a not in axes)
    ):
        return x, mask
    if (
        shard_count == 1 and mask is None and axes == tuple(range(len(axes)))
    ):  # One slice fuses best.
        x = x.reshape(-1, *[1] * (len(axes) - 1), *x.shape[len(axes) :])
    # Any later axis may be sharded too, and then slicing it would move data.
    for axis in axes if shard_count == 1 else axes[:1]:
        size = x.shape[axis]
        if size < 2 or sampling_ratio < 2 or jax.typeof(x).sharding.spec[axis]:
            continue
        sample_size, start = math.ceil(size / sampling_ratio), 0
        if mask is not None and mask.shape[axis] > 1:
            valid_counts = mask.sum([a for a in range(x.ndim) if a != axis])
            start = (
                sample_size
                * jnp.pad(valid_counts, (0, -size % sample_size))
                .reshape(-1, sample_size)
                .sum(1)
                .argmax()
            )
            mask = lax.dynamic_slice_in_dim(mask, start, sample_size, axis)
        x = lax.dynamic_slice_in_dim(x, start, sample_size, axis)
        sampling_ratio //= math.ceil(size / sample_size)
    return x, mask
