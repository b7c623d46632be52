"""Tests whether batches were drawn at random.

The mean of N shuffled examples has at most 1 / N of the variance of one value. Sorted examples give
it more, and Algorithm 2 omits that between-batch variance from its estimate.
"""

import functools
import math
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbn._core.devices import reshard_like

SAMPLED_COLUMN_COUNT = 64  # How many of each example's values are tested.
NEG_LOG_P_VALUE = 9  # A false positive has a probability under e⁻⁹.
MIN_VARIANCE_FRACTION = 0.02  # A smaller between-batch fraction of the variance is ignored.


class ShufflingTest:
    """Tests the largest array of each batch, where sorting shows sooner than in a norm's means."""

    def __init__(self) -> None:
        self.batch_count = self.example_count = 0
        # By the axis that may hold the examples, then by shape: Σ n, Σ n·μ, Σ n·μ² and Σ n·σ².
        self._sums: dict[int, dict[tuple[int, ...], Any]] = defaultdict(dict)

    def add_batch(self, batch: object) -> None:
        arrays = [a for a in jax.tree.leaves(batch) if np.ndim(a) and a.size and _is_real(a)]
        if not arrays:
            return
        x = max(arrays, key=lambda array: array.size)
        # Sequences may have time first, and a batch of graphs has fewer examples than nodes.
        axes = range(2 if x.ndim in (3, 5) or (x.ndim == 2 and x.dtype.kind in "iu") else 1)
        self.example_count += min(*map(len, arrays), *(x.shape[axis] for axis in axes))
        self.batch_count += 1
        for axis in axes:
            with np.errstate(all="ignore"):
                moments_fn = (
                    _jitted_moments if isinstance(x, jax.Array) else _compute_column_moments
                )
                mean, var = np.asarray(moments_fn(x, axis), float)
                terms = x.shape[axis] * np.stack([np.ones_like(mean), mean, mean**2, var])
            sums, shape = self._sums[axis], x.shape[:axis] + x.shape[axis + 1 :]
            sums[shape] = sums.get(shape, 0) + np.where(np.isfinite(terms).all(0), terms, 0)

    @functools.cached_property
    def inputs_are_sorted(self) -> bool:
        def is_axis_sorted(by_shape: dict[tuple[int, ...], np.ndarray]) -> bool:
            count, first, second, within = np.concatenate(list(by_shape.values()), 1)
            between = second - first**2 / np.maximum(count, 1)
            return self.exceeds_chance(np.where(between > 1e-10 * second, between, 0), within)

        return bool(self._sums) and all(map(is_axis_sorted, self._sums.values()))

    def exceeds_chance(self, between: Any, within: Any, max_examples: float = math.inf) -> bool:
        """Whether the variance `between` batches is too large against that `within` them.

        `max_examples` caps the number of examples that a batch is taken to hold.
        """
        varies = between + within > 0
        if self.batch_count < 2 or not varies.any():
            return False
        between_fraction = np.mean(between[varies] / (between + within)[varies])
        # The tail of a χ² (Laurent and Massart, 2000), which also holds for correlated channels.
        degrees_of_freedom = self.batch_count - 1
        chance = (
            degrees_of_freedom
            + 2 * math.sqrt(degrees_of_freedom * NEG_LOG_P_VALUE)
            + 2 * NEG_LOG_P_VALUE
        ) / self.batch_count
        return bool(
            between_fraction
            > max(
                chance / min(self.example_count / self.batch_count, max_examples),
                MIN_VARIANCE_FRACTION,
            )
        )


def _compute_column_moments(x: Any, axis: int) -> Any:
    """Returns the mean and variance along `axis`, for a sample of each example's values."""
    rows = reshard_like(x, like=x, replicated_axes=tuple(range(x.ndim))).swapaxes(0, axis)
    sample = rows.reshape(len(rows), -1)[
        :, :: x.size // len(rows) // SAMPLED_COLUMN_COUNT | 1
    ].astype("float32")
    return x.__array_namespace__().stack([sample.mean(0), sample.var(0)])


_jitted_moments = jax.jit(_compute_column_moments, static_argnums=1)


def _is_real(array: Any) -> bool:
    return any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool))
