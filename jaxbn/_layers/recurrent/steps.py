"""Batch norm at one time step, where the sequences may still be identical.

    variance_gate = min(1, σ² / ε)        x̂ = variance_gate · (x − μ) / √(σ² + ε)

A prefix common to all sequences has zero variance. Without the gate, each of its steps would
multiply the gradient, and any error in the running mean, by 1 / √ε. With the gate, such a step
outputs β in both training and inference.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxbn._core import algorithm, layout, validation
from jaxbn._core.devices import DeviceGroup, reshard_like
from jaxbn._core.moments import Moments, apply_mask, multiply_by_real
from jaxbn._core.types import Operands, Params, StaticConfig, StepState, get_running_state, init
from jaxbn._layers import collection, standard
from jaxbn._layers.recurrent import tables
from jaxbn._layers.recurrent.tables import MIN_COUNT, MOMENTUM

PERTURBATION_SCALE = 1e-3


def init_steps(
    num_features: int, max_steps: int, *, use_bias: bool = True, dtype: DTypeLike = jnp.float32
) -> tuple[Params, StepState]:
    """Returns a new layer for `batch_norm_step`. γ starts at 0.1, so a tanh does not saturate.

    Steps from `max_steps - 1` on share the last set of statistics.

    >>> params, state = jaxbn.init_steps(3, max_steps=5)
    >>> state.mean.shape, state.count.shape
    ((5, 3), (5,))
    """
    shape = validation.validate_positive_int("max_steps", max_steps), num_features
    params, _ = init(
        validation.validate_positive_int("num_features", num_features),
        use_bias=use_bias,
        dtype=dtype,
    )
    _, state = init(shape, dtype=dtype)
    assert params.scale is not None
    return params._replace(scale=0.1 * params.scale), StepState(
        *state, jnp.zeros(max_steps, jnp.float32)
    )


def _collect_moments(
    params: Params, state: StepState, x: ArrayLike, step: ArrayLike, **options: Any
) -> Array:
    """Records the moments of x for this step's row, and returns y."""
    training = validation.validate_flag("training", options.get("training"))
    with collection.enter_layer():
        stored_y, _ = batch_norm_step(params, state, x, step, **{**options, "training": False})
        batch_options = standard.get_collection_options(x, options)
        call, row_index, _ = _validate_call(params, state, x, step, **batch_options)
        batch_y, moments = _normalize_jitted(call.config, call.operands)
        min_count = options.get("min_count", MIN_COUNT)
        metadata = collection.LayerMetadata(
            training, min_count=min_count, table_size=state.mean.size
        )
    row = _read_row(state, row_index)
    is_frozen = collection.record_moments(metadata, row, moments, call.operands.epsilon)
    return jnp.where(is_frozen, stored_y, call.apply_activation(batch_y))


@collection.collect_with(_collect_moments)
def batch_norm_step(
    params: Params,
    state: StepState,
    x: ArrayLike,
    step: ArrayLike,
    *,
    training: bool,
    momentum: ArrayLike = MOMENTUM,
    min_count: int = MIN_COUNT,
    unbiased: bool = True,
    **options: Any,
) -> tuple[Array, StepState]:
    """`batch_norm` for one time step, with that step's own running statistics.

    Carry the state through `lax.scan`, and mask the sequences that have ended. A step's statistics
    are the average of its batches so far, weighted by their counts, until the moving average gives
    a new batch more weight. The initial 0 and 1 have no part in them.

    Inference, and a training step with fewer than two values, use the latest step up to this one
    that `min_count` values have reached, over all batches. In both modes, x̂ is multiplied by
    min(1, σ² / ε), so sequences that are still identical give β. Training adds a fixed pattern of
    1e-3 times that factor to x̂. Together, these keep the gradient finite.

    Args:
        params: γ and β, shared by all steps.
        state: from `init_steps` or the previous call.
        x: this step's values.
        step: an integer from 0, which may be traced.
        training: a Python bool.
        momentum: as in `batch_norm`, but lower, since a recurrent state's mean moves fast.
        min_count: the fewest values that make a step's statistics trustworthy.
        unbiased: on by default, because late steps see small batches.
        **options: any others of `batch_norm`, such as `mask`.

    >>> params, state = jaxbn.init_steps(1, max_steps=3)
    >>> x = jnp.array([[1.0], [3.0]])
    >>> y, state = jaxbn.batch_norm_step(params, state, x, 0, training=True)
    >>> print(state.mean.ravel(), state.count)
    [2. 0. 0.] [2. 0. 0.]
    """
    validation.validate_scalar("momentum", momentum, 0, 1)
    # Momentum 1: a single sequence has no weight in the statistics that normalize it.
    options |= {"training": training, "unbiased": unbiased, "momentum": 1.0}
    call, row_index, own_row = _validate_call(
        params, state, x, step, min_count=min_count, **options
    )
    config, (y, batch) = call.config, _normalize_jitted(call.config, call.operands)
    if config.training:
        call.require_two_values()
        # Late steps all move one row, so each is weighted by the fraction of sequences left.
        size = math.prod(y.shape[a] for a in config.axes) * (
            config.devices.size if config.devices else 1
        )
        is_late = jnp.asarray(step).astype(row_index.dtype) > row_index
        weight = jnp.where(is_late, batch.count.max() / jnp.maximum(size, 1), 1)
        own_row = tables.update_rows(own_row, batch, momentum, weight, config.unbiased)
        state = lax.stop_gradient(_write_row(state, row_index, own_row))
    return call.apply_activation(y), state


def _validate_call(
    params: Params, state: StepState, x: ArrayLike, step: ArrayLike, **options: Any
) -> tuple[standard.LayerCall, Array, StepState]:
    """Returns the call with this step's running statistics, and its row's index and contents."""
    state = validation.validate_state(state, StepState)
    validation.validate_scalar("step", step, 0)
    if not jnp.issubdtype(jnp.result_type(step), jnp.integer):
        raise TypeError(f"step must be an integer, got {jnp.result_type(step)}")
    row_index = tables.get_row_index(state, jnp.asarray(step).astype(jnp.int32))
    min_count = validation.validate_positive_int("min_count", options.pop("min_count", MIN_COUNT))
    own_row, trusted = _read_own_and_trusted_rows(lax.stop_gradient(state), row_index, min_count)
    call = standard.validate_call(params, get_running_state(trusted), x, **options)
    mask = call.operands.mask
    if (
        mask is not None
        and math.prod(validation.get_feature_shape(mask, options.get("axis", -1))) != 1
    ):
        raise ValueError(f"mask must be the same for every channel, got shape {mask.shape}")
    return call, row_index, own_row


@partial(jax.jit, static_argnums=2)
def _read_own_and_trusted_rows(
    state: StepState, row_index: Array, min_count: int
) -> tuple[StepState, StepState]:
    """Reads the step's own row, and the trusted row that inference uses for it.

    Searching at every step would make a sequence cost its length squared. So would reading the
    table anywhere but in this branch: XLA would put that read after the write, and copy the table.
    """

    def search_rows() -> tuple[StepState, StepState]:
        return _read_row(state, row_index), _read_row(
            state, tables.find_trusted_rows(state, min_count)[row_index]
        )

    return lax.cond(
        state.count[row_index] < min_count, search_rows, lambda: (_read_row(state, row_index),) * 2
    )


def _read_row(table: StepState, row_index: Array) -> StepState:
    return jax.tree.map(
        lambda rows: lax.dynamic_index_in_dim(rows, row_index, keepdims=False), table
    )


def _write_row(table: StepState, row_index: Array, values: StepState) -> StepState:
    return jax.tree.map(
        lambda rows, new: lax.dynamic_update_index_in_dim(rows, new, row_index, 0), table, values
    )


def normalize_step(config: StaticConfig, operands: Operands) -> tuple[Array, Moments | None]:
    """Returns `(y, batch moments)`, with the variance gate and, in training, the perturbation."""
    batch = algorithm.compute_batch_moments(config, operands)
    statistics = algorithm.select_statistics(config, operands, batch)
    scale, bias = operands.params
    scale = multiply_by_real(
        jnp.ones_like(statistics.mean) if scale is None else scale,
        compute_variance_gate(statistics.var, operands.epsilon),
    )
    if config.training:
        x = operands.x.astype(scale.dtype)
        perturbation = apply_mask(scale * make_perturbation(x, config.devices), operands.mask)
        residual = 0 if operands.residual is None else operands.residual.astype(x.dtype)
        operands = operands._replace(residual=residual + perturbation)
    operands = operands._replace(params=Params(scale, bias))
    return algorithm.transform_input(config, operands, statistics), batch


_normalize_jitted: Any = jax.jit(
    partial(layout.run_normalization, normalize=normalize_step), static_argnums=0
)


def compute_variance_gate(var: Array, epsilon: Array) -> Array:
    """Returns min(1, var / epsilon), in a form whose derivative is finite at `epsilon=0`."""
    is_small = (var < epsilon).astype(var.dtype)
    return is_small * var * (1 / jnp.where(epsilon > 0, epsilon, 1)) + (1 - is_small)


def make_perturbation(like: Array, devices: DeviceGroup | None) -> Array:
    """Returns fixed pseudo-random values within ±`PERTURBATION_SCALE`, shaped like `like`.

    Training adds `variance_gate` times this to x̂. It breaks the symmetry between identical
    sequences, whose gradient would explode once the rest of the batch differs. Each value is a hash
    of its index, which needs no PRNG key and compiles quickly.
    """
    bits = lax.iota(jnp.uint32, like.size).reshape(like.shape) + 1
    if devices:
        bits += lax.axis_index(devices.axis_name).astype(jnp.uint32) * like.size
    for multiplier in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        bits *= jnp.uint32(multiplier)
        bits ^= bits >> 15
    pattern = bits.astype(jnp.float32) * 2.0**-31 - 1
    return reshard_like(PERTURBATION_SCALE * pattern.astype(like.dtype), like=like)
