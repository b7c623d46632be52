"""Algorithm 2 of Ioffe and Szegedy (2015) on one layer's inputs."""

from collections.abc import Iterable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxbn._core import validation
from jaxbn._core.layout import reshape_like_state
from jaxbn._core.moments import compute_moments
from jaxbn._core.running import MomentsAccumulator, accumulate_batch
from jaxbn._core.types import Axis, State, get_compute_dtype
from jaxbn._statistics.batches import iterate_batches


def population_statistics(
    batches: Iterable[ArrayLike | tuple[ArrayLike, ArrayLike | None]],
    *,
    axis: Axis = -1,
    mask: ArrayLike | None = None,
    pooled: bool = False,
) -> State:
    """Returns E[x] and Var[x] = Σ m·σ² / Σ (m − 1), which is m / (m − 1) · E[σ²] for equal batches.

    It holds one batch at a time. As in `reestimate`, a batch counts in a channel if it has two
    values there, all finite. With `pooled`, one value is enough.

    Args:
        batches: one layer's inputs, each an array or an `(x, mask)` pair.
        axis: the feature axis or axes.
        mask: for every batch that comes without its own.
        pooled: give the variance of all the values together. Algorithm 2 leaves out the variance
            between batches, so it is too small on data that is not shuffled.

    >>> batches = [jnp.array([[0.0], [2.0]]), jnp.array([[10.0], [12.0]])]
    >>> print(*jaxbn.population_statistics(batches))
    [6.] [2.]
    >>> print(*jaxbn.population_statistics(batches, pooled=True))
    [6.] [26.]
    """
    pooled, accumulator = validation.validate_flag("pooled", pooled), None
    for index, batch in enumerate(iterate_batches(batches)):
        # `jnp.asarray` would stack a loader's `[x, y]`.
        is_array_list = isinstance(batch, list) and any(getattr(a, "ndim", 0) for a in batch)
        if is_array_list or (isinstance(batch, tuple) and len(batch) != 2):
            raise TypeError(
                f"a batch must be x or (x, mask), got a {type(batch).__name__} of {len(batch)} "
                "arrays. Drop any labels, as in (x for x, _ in batches)."
            )
        x, batch_mask = batch if isinstance(batch, tuple) else (batch, mask)
        x = validation.validate_floats("batch", x)  # pyright: ignore[reportArgumentType]
        shape = validation.get_feature_shape(x, axis)
        accumulator = accumulator or MomentsAccumulator.create_empty(jnp.zeros(shape, x.dtype))
        if shape != accumulator.moments.mean.shape:
            raise ValueError(
                f"batch {index} has {shape} channels on axis={axis}, "
                f"but the earlier ones have {accumulator.moments.mean.shape}"
            )
        valid, axes = (
            validation.validate_mask(batch_mask, x, axis),
            validation.get_reduction_axes(axis, x.ndim),
        )
        # Waiting keeps a fast loader from queueing batches in memory.
        accumulator = jax.block_until_ready(_accumulate_input(accumulator, x, valid, axes, pooled))
    assert accumulator is not None
    moments = accumulator.moments
    known = moments.count >= 2 if pooled else moments.degrees_of_freedom > 0
    if not known.all():
        raise ValueError(
            f"batches give no variance for {int((~known).sum())} of {known.size} channels: "
            f"each needs two valid, finite values{'' if pooled else ' in a batch, or pooled=True'}"
        )
    return State(moments.mean, moments.var) if pooled else accumulator.estimate


@partial(jax.jit, static_argnums=(3, 4))
def _accumulate_input(
    accumulator: MomentsAccumulator,
    x: Array,
    mask: Array | None,
    axes: tuple[int, ...],
    pooled: bool,
) -> MomentsAccumulator:
    batch = compute_moments(x.astype(get_compute_dtype(x.dtype)), mask, axes)
    return accumulate_batch(accumulator, reshape_like_state(accumulator.estimate, batch), pooled)
