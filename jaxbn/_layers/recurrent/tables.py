"""Reads and updates the rows of a `StepState`, which has one row per time step."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxbn._core.moments import Moments, apply_mask
from jaxbn._core.running import MomentsAccumulator, accumulate_batch, update_moving_average
from jaxbn._core.types import State, StepState, get_running_state

MIN_COUNT = 16
# The cell state's mean drifts quickly relative to its standard deviation, so 0.99 would lag.
MOMENTUM = 0.9


def get_row_index(state: StepState, step: Array) -> Array:
    """Returns the row of `state` for `step`. Steps past the last row map to the last row."""
    return jnp.clip(step, 0, len(state.count) - 1)


def is_trusted(count: Array, min_count: int) -> Array:
    """Returns whether each row's `count` has reached `min_count`, or else the largest count."""
    return count >= jnp.minimum(min_count, count.max())


def find_trusted_rows(state: StepState, min_count: int) -> Array:
    """Returns, for each row, the last trusted row up to it, or else the first trusted row."""
    trusted = is_trusted(state.count, min_count)
    rows = jnp.arange(len(trusted), dtype=jnp.int32)
    return lax.cummax(jnp.where(trusted, rows, trusted.argmax().astype(rows.dtype)))


def gather_step_statistics(state: StepState, trusted_rows: Array, steps: Array) -> State:
    """Returns the inference statistics at `steps`. `trusted_rows` is from `find_trusted_rows`."""
    sharding = jax.typeof(steps).sharding

    def gather_rows(table: Array, rows: Array) -> Array:
        return table.at[rows].get(out_sharding=sharding if any(sharding.spec) else None)

    rows = gather_rows(trusted_rows, get_row_index(state, steps))
    return State(gather_rows(state.mean, rows), gather_rows(state.var, rows))


def merge_accumulators(
    accumulator: MomentsAccumulator, update: MomentsAccumulator
) -> MomentsAccumulator:
    """Returns `accumulator` with `update`, the per-row moments of one LSTM call, added."""
    accumulator = accumulate_batch(accumulator, update.moments)
    between_batch_sum = apply_mask(
        update.between_batch_var * update.moments.count, update.moments.is_finite
    )
    return accumulator._replace(
        between_batch_var=accumulator.between_batch_var
        + between_batch_sum / jnp.maximum(accumulator.moments.count, 1)
    )


@partial(jax.jit, static_argnames="unbiased")
def update_rows(
    rows: StepState, batch: Moments, momentum: Array, batch_count: ArrayLike, unbiased: bool
) -> StepState:
    """Updates one row, or all rows, with moments that count as `batch_count` full batches.

    A row is the count-weighted average of its batches until `1 - momentum**batch_count` gives a new
    batch more weight. From then on it is an exponential moving average.
    """
    # A row has a single count, so either all of its channels are updated or none is.
    channel_axes = tuple(range(rows.count.ndim, rows.mean.ndim))
    is_valid = (
        (batch.is_finite & (batch.degrees_of_freedom > 0)).all(channel_axes)
        & (momentum >= 0)
        & (momentum <= 1)
    )
    added_count = apply_mask(batch.count.max(channel_axes).astype(rows.count.dtype), is_valid)
    update_rate = 1 - jnp.asarray(momentum, added_count.dtype) ** jnp.asarray(
        batch_count, added_count.dtype
    )
    batch_weight = apply_mask(
        jnp.maximum(update_rate, added_count / jnp.maximum(rows.count + added_count, 1)), is_valid
    )
    batch_weight = jnp.expand_dims(batch_weight, channel_axes)
    running = update_moving_average(get_running_state(rows), batch, batch_weight, unbiased=unbiased)
    return StepState(*running, rows.count + added_count)
