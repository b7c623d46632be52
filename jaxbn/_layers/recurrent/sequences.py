"""Runs the LSTM with the interface of Flax's `RNN`: layouts, lengths, resets and the carry."""

import math
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from jaxbn._core import validation
from jaxbn._core.moments import apply_mask
from jaxbn._core.running import MomentsAccumulator
from jaxbn._core.types import StepState, get_compute_dtype, get_running_state
from jaxbn._layers.recurrent import lstm, tables, training
from jaxbn._layers.recurrent.lstm import LstmConfig, States, Weights


@jax.tree_util.register_pytree_with_keys_class
class Carry(tuple[Array, Array]):
    """A tuple `(c, h)` that also has `step`: each sequence's time step, of shape (*batch, 1)."""

    step: Array
    _fields = "c", "h", "step"  # Makes Flax and Orbax serialize `step` too.

    def __new__(cls, c: Array, h: Array, step: Array) -> Self:
        carry = super().__new__(cls, (c, h))
        carry.step = step
        return carry

    def __getnewargs__(self) -> tuple[Array, Array, Array]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self.c, self.h, self.step

    def __repr__(self) -> str:
        return f"Carry(c={self[0]!r}, h={self[1]!r}, step={self.step!r})"

    @property
    def c(self) -> Array:
        return self[0]

    @property
    def h(self) -> Array:
        return self[1]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, Array]], None]:
        return [(GetAttrKey(name), getattr(self, name)) for name in self._fields], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: tuple[Array, Array, Array]) -> Self:
        return cls(*leaves)


InitialCarry = Carry | tuple[Array, Array] | None
# The most batches that one call counts as in the last row's moving average. Its steps come from the
# same sequences, so a higher weight would only add noise.
MAX_BATCH_COUNT = 5


class Inputs(NamedTuple):
    x: Array
    carry: InitialCarry
    lengths: Array | None
    resets: Array | None


class LstmResult(NamedTuple):
    carry: Carry
    outputs: Array
    states: States
    row_moments: tuple[MomentsAccumulator, ...]  # Each norm's per-row moments. Empty at inference.


@partial(jax.jit, static_argnums=0)
def run_lstm(
    config: LstmConfig, weights: Weights, states: States, inputs: Inputs, momentum: Array
) -> LstmResult:
    """Runs the LSTM over whole sequences and, in training, updates the three norms' `states`."""
    time_axis = 0 if config.time_major else inputs.x.ndim - 2
    compute_dtype = get_compute_dtype(config.dtype, weights.gate_bias.dtype)
    x = jnp.moveaxis(inputs.x.astype(compute_dtype), time_axis, 0)
    time_indices, lengths, active = _make_time_indices(x), None, None
    if inputs.lengths is not None:
        lengths = jnp.clip(inputs.lengths.astype(jnp.int32), 0, x.shape[0])[..., None]
        active = time_indices < lengths[None]

    def apply_direction(values: Array) -> Array:
        return _reverse_sequences(values, lengths) if config.reverse else values

    initial_carry = _make_initial_carry(inputs.carry, x, len(weights.hidden_kernel))
    keep_carry, start_indices = None, -initial_carry.step[None]
    if inputs.resets is not None:
        keep_carry = ~apply_direction(jnp.moveaxis(inputs.resets[..., None], time_axis, 0))
        start_indices = lax.cummax(jnp.where(keep_carry, start_indices, time_indices))
    steps = time_indices - start_indices
    steps_are_aligned = len(states[0].count) == 1 or (
        keep_carry is None and not isinstance(inputs.carry, Carry)
    )

    # The padding is zeroed, because a NaN in it would reach the gradients as 0·NaN.
    sequences = lstm.Sequences(
        apply_mask(apply_direction(x), active),
        time_indices if steps_are_aligned else steps,
        active,
        keep_carry,
    )
    c, h = (apply_mask(part, None if lengths is None else lengths > 0) for part in initial_carry)
    weights, row_moments = _cast_weights(weights, config.dtype, h), ()
    if config.training:
        states = lax.stop_gradient(states)
        c, h, accumulator = training.run_training(config, weights, states, sequences, (c, h))
        states = _update_states(config, states, accumulator, inputs, momentum)
        row_moments = _split_by_norm(accumulator)
    else:
        c, h = lstm.run_inference(config, weights, states, sequences, (c, h))

    def select_last_step(values: Array, default: Array) -> Array:
        """Returns each sequence's value at its last step, or `default` if its length is 0."""
        end_indices = jnp.full_like(initial_carry.step, x.shape[0]) if lengths is None else lengths
        value = apply_mask(values, time_indices == end_indices[None] - 1).sum(0, values.dtype)
        return jnp.where(end_indices > 0, value, default)

    outputs = apply_mask(h, active).astype(config.dtype)
    outputs = jnp.moveaxis(apply_direction(outputs) if config.keep_order else outputs, 0, time_axis)
    carry = Carry(
        select_last_step(c, initial_carry.c),
        select_last_step(h, initial_carry.h),
        select_last_step(steps + 1, initial_carry.step),
    )
    return LstmResult(carry, outputs, states, row_moments)


def _update_states(
    config: LstmConfig,
    states: States,
    accumulator: MomentsAccumulator,
    inputs: Inputs,
    momentum: Array,
) -> States:
    """Updates the three norms' running statistics with the per-row moments of one call."""
    # The last row receives many steps, so its weight follows its count. Only a call that continues
    # from a `Carry` may count as less than one batch.
    min_batch_count = 0 if isinstance(inputs.carry, Carry) else 1
    last_count = accumulator.moments.count[-1, 0] / _get_batch_size(config, inputs.x)
    batch_counts = jnp.ones_like(accumulator.moments.count[:, 0])
    batch_counts = batch_counts.at[-1].set(last_count.clip(min_batch_count, MAX_BATCH_COUNT))
    # One update of a concatenated table compiles faster than three updates.
    means, variances, counts = zip(*states, strict=True)
    table = StepState(jnp.concatenate(means, -1), jnp.concatenate(variances, -1), counts[0])
    table = tables.update_rows(table, accumulator.moments, momentum, batch_counts, unbiased=True)
    return tuple(
        StepState(*state, count=table.count) for state in _split_by_norm(get_running_state(table))
    )


def _get_batch_size(config: LstmConfig, x: Array) -> int:
    """Returns the number of sequences on all devices."""
    batch_shape = x.shape[1:-1] if config.time_major else x.shape[:-2]
    return math.prod(batch_shape) * (config.devices.size if config.devices else 1)


def require_two_sequences(config: LstmConfig, x: Array) -> None:
    if _get_batch_size(config, x) == 1:
        raise ValueError(
            f"inputs of shape {x.shape} are one sequence, but training needs at least 2 for batch "
            "statistics. Use a larger batch, axis_name to pool devices, or frozen=True if the "
            "statistics are trained. For inference, set use_running_average=True."
        )


def _split_by_norm(tree: Any) -> tuple[Any, ...]:
    """Splits each leaf's last axis 4:4:1, into one tree for each of the three norms."""
    parts = jax.tree.map(lambda a: jnp.split(a, np.array([4, 8]) * a.shape[-1] // 9, -1), tree)
    return tuple(jax.tree.transpose(jax.tree.structure(tree), None, parts))


def _cast_weights(weights: Weights, dtype: np.dtype, h: Array) -> Weights:
    """Casts the kernels to `dtype`, and converts the other weights to the dtype and rank of `h`."""

    def cast_weight(array: Array) -> Array:
        if array.ndim == 2:
            return array.astype(dtype)
        return jnp.expand_dims(array.astype(h.dtype), range(h.ndim - array.ndim))

    return jax.tree.map(cast_weight, weights)


def _make_initial_carry(carry: InitialCarry, x: Array, features: int) -> Carry:
    """Converts `carry` to a `Carry` with the dtype and sharding of `x`. `None` becomes zeros."""
    zero = jnp.zeros_like(x).sum((0, -1))[..., None]  # Inherits the sharding of x.
    zeros, step = jnp.repeat(zero, features, -1), zero.astype(jnp.int32)
    if carry is None:
        return Carry(zeros, zeros, step)
    if isinstance(carry, Carry):
        step += carry.step.astype(step.dtype)
    return Carry(*(zeros + part.astype(x.dtype) for part in carry), step=step)


def _make_time_indices(x: Array) -> Array:
    """Returns `arange(time)`, expanded to the rank of the time-major `x`."""
    return jnp.expand_dims(jnp.arange(x.shape[0], dtype=jnp.int32), range(1, x.ndim))


def _reverse_sequences(x: Array, lengths: Array | None) -> Array:
    """Reverses each sequence, leaving its padding at the end."""
    if lengths is None:
        return x[::-1]
    return jnp.take_along_axis(x, (lengths[None] - 1 - _make_time_indices(x)) % x.shape[0], 0)


def validate_inputs(
    weights: Weights,
    time_major: bool,
    x: ArrayLike,
    carry: InitialCarry,
    lengths: ArrayLike | None,
    resets: ArrayLike | None,
) -> Inputs:
    x = jnp.asarray(x)
    input_features, hidden_features = len(weights.input_kernel), len(weights.hidden_kernel)
    if x.ndim < 2 or x.shape[-1] != input_features:
        raise ValueError(f"inputs must be (*batch, time, {input_features}), got shape {x.shape}")
    step_count, batch_shape = (
        (x.shape[0], x.shape[1:-1]) if time_major else (x.shape[-2], x.shape[:-2])
    )
    if carry is not None:
        _validate_carry(carry, (*batch_shape, hidden_features))
    resets = None if resets is None else jnp.asarray(resets, bool)
    if resets is not None and resets.shape != x.shape[:-1]:
        raise ValueError(
            f"resets must have the shape of inputs without the features, {x.shape[:-1]}, "
            f"got {resets.shape}"
        )
    lengths = None if lengths is None else _validate_lengths(lengths, batch_shape, step_count)
    return Inputs(x, carry, lengths, resets)


def _validate_lengths(
    seq_lengths: ArrayLike, batch_shape: tuple[int, ...], step_count: int
) -> Array:
    with jax.ensure_compile_time_eval():
        lengths = jnp.asarray(seq_lengths)
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"seq_lengths must be integers, got {lengths.dtype}")
    if lengths.shape != batch_shape:
        raise ValueError(
            f"seq_lengths must have the batch shape {batch_shape}, got {lengths.shape}"
        )
    if not validation.is_traced(lengths) and isinstance(step_count, int):
        concrete_lengths = np.asarray(lengths)
        if ((concrete_lengths < 0) | (concrete_lengths > step_count)).any():
            raise ValueError(
                f"seq_lengths must be from 0 to the {step_count} steps of inputs, "
                f"got {concrete_lengths.min()} to {concrete_lengths.max()}"
            )
    return lengths


def _validate_carry(carry: tuple[Array, Array], shape: tuple[int, ...]) -> None:
    if len(carry) != 2 or any(jnp.shape(part) != shape for part in carry):
        shapes = tuple(map(jnp.shape, carry))
        raise ValueError(
            f"initial_carry must be (c, h), each of shape {shape} for these inputs, got {shapes}. "
            "Even one step needs a time axis in the inputs, and initialize_carry takes their "
            "shape without it."
        )
    if isinstance(carry, Carry) and jnp.shape(carry.step) != (*shape[:-1], 1):
        raise ValueError(
            f"initial_carry.step must have shape {(*shape[:-1], 1)}, got {jnp.shape(carry.step)}"
        )
