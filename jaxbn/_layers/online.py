"""Online normalization (Chiley et al., 2019; Yan et al., 2020), for batch sizes down to 1.

The forward pass blends the batch into the running statistics. The backward pass uses moving
averages of the layer's ∂γ and ∂β in place of batch norm's two sums over the batch.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxbn._core import algorithm, layout, validation
from jaxbn._core.moments import Moments, apply_mask
from jaxbn._core.running import update_moving_average
from jaxbn._core.types import (
    Axis,
    OnlineState,
    Operands,
    Params,
    StaticConfig,
    get_compute_dtype,
    get_running_state,
    init,
)
from jaxbn._kernels import normalization
from jaxbn._kernels.barriers import materialize_gradient
from jaxbn._layers import standard
from jaxbn._layers.collection import LayerMetadata, collect_with

# With fewer values, σ can be tiny by chance, and the averaged backward pass would amplify errors.
WARMUP_COUNT = 16
GRADIENT_MOMENTUM = 0.99
# The averages are stale after this many training calls without `observe_gradients`.
MAX_STALE_STEPS = 100


def init_online(
    num_features: int | Sequence[int], *, dtype: DTypeLike = jnp.float32
) -> tuple[Params, OnlineState]:
    """Returns a new layer for `online_norm`. It always has γ and β, whose gradients it learns from.

    >>> params, state = jaxbn.init_online(2)
    >>> print(state.mean, state.var, state.dscale)
    [0. 0.] [1. 1.] [0. 0.]
    """
    params, (mean, var) = init(num_features, dtype=dtype)
    vectors = (jnp.zeros_like(var) for _ in range(3))
    return params, OnlineState(
        mean, var, *vectors, *(jnp.full((), n, var.dtype) for n in (0, 0, 1))
    )


def collect_online_norm(
    params: Params, state: OnlineState, x: ArrayLike, frozen: bool = False, **options: Any
) -> Array:
    """Records the moments of x, and returns y, while `reestimate` or `diagnose` runs."""
    metadata = LayerMetadata(validation.validate_flag("training", options.get("training")), frozen)
    state = validation.validate_state(state, OnlineState)

    def inference_fn() -> Array:
        return online_norm(params, state, x, **{**options, "training": False})[0]

    return standard.collect_batch_norm(params, state, x, options, metadata, inference_fn)


@collect_with(collect_online_norm)
def online_norm(
    params: Params,
    state: OnlineState,
    x: ArrayLike,
    *,
    training: bool,
    axis: Axis = -1,
    momentum: ArrayLike = 0.999,
    epsilon: ArrayLike = 1e-5,
    dtype: DTypeLike | None = None,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> tuple[Array, OnlineState]:
    """Normalizes a batch of any size, down to one value. Follow each step with `observe_gradients`.

    Training blends the batch into the running statistics, which start from the first one, and
    normalizes with the result. Its gradient treats μ and σ as constants, and is

        ∂x = γ / σ · (∂y − ∂β / m − x̂·∂γ / m)

    with the averages of ∂β and ∂γ that `observe_gradients` keeps. For the first 16 values, and
    while it has no averages or stale ones, the gradient is the blend's own. Inference is
    `batch_norm`'s, with x̂ limited to what training could give: ±√n, where the statistics hold n
    values. The options are `batch_norm`'s.

    >>> params, state = jaxbn.init_online(1)
    >>> for value in (1000.0, 1002.0):
    ...     y, state = jaxbn.online_norm(params, state, jnp.array([[value]]), training=True)
    >>> print(f"{y[0, 0]:.2f}", state.mean.round())
    1.00 [1001.]
    """
    validated = validation.validate_state(state, OnlineState)
    call = standard.validate_call(
        params,
        get_running_state(validated),
        x,
        training=training,
        axis=axis,
        momentum=momentum,
        epsilon=epsilon,
        dtype=dtype,
        mask=mask,
        axis_name=axis_name,
    )
    if call.dtype.kind == "c":
        raise TypeError(f"online_norm takes real values, got {call.dtype}")
    if call.config.training:
        return run_training_step(call.config, call.operands, validated)
    # Rounding comes after the limit, or float16 could overflow first.
    wide_config = call.config._replace(dtype=get_compute_dtype(call.dtype))
    y, _ = call._replace(config=wide_config).apply()
    y = _limit_outliers(call.config, y, call.operands.params, validated.filled, call.operands.mask)
    return y, state


@partial(jax.jit, static_argnums=0)
def _limit_outliers(
    config: StaticConfig, y: Array, params: Params, filled: Array, mask: Array | None
) -> Array:
    """Returns y with x̂ clipped to ±√n, where the statistics hold n values.

    Training stays within that, since it blends a value in before normalizing it. The stored σ alone
    can be 0, after one example or in a feature that has always been 0.
    """

    def expand_vector(vector: Array | None, default: float) -> Array:
        values = jnp.full_like(filled, default if vector is None else vector, y.dtype)
        return layout.expand_vector(values, y, config.axes)

    scale, bias, value_count = (
        expand_vector(params.scale, 1),
        expand_vector(params.bias, 0),
        -expand_vector(filled, 0),
    )
    radius, applies = (
        abs(scale) * lax.stop_gradient(abs(value_count) ** 0.5),
        (value_count > 0) & jnp.isfinite(y),
    )
    applies = applies if mask is None else applies & mask
    return jnp.where(applies, jnp.clip(y, bias - radius, bias + radius), y).astype(config.dtype)


@partial(jax.jit, static_argnums=0)
def run_training_step(
    config: StaticConfig, operands: Operands, state: OnlineState
) -> tuple[Array, OnlineState]:
    """Returns `(y, new_state)`."""
    state = lax.stop_gradient(state)
    broadcast = layout.make_broadcastable(
        config, operands._replace(running=get_running_state(state)), config.axes
    )
    x = materialize_gradient(broadcast.x.astype(broadcast.running.mean.dtype), config.axes)
    batch = normalization.compute_batch_moments(config, x, broadcast.mask)
    batch_moments = layout.reshape_like_state(operands.running, lax.stop_gradient(batch))
    effective_count, batch_weight, is_warm = _compute_batch_weight(
        state.filled, batch_moments.count, operands.batch_weight
    )

    use_averages = layout.expand_vector(is_warm & is_observed(state), x, config.axes)
    # During warm-up, or without recent averages, differentiate through the blended statistics.
    batch = lax.stop_gradient(batch).where(use_averages, batch)
    running = Moments.from_state(broadcast.running)
    statistics = algorithm.adapt_statistics(
        running, batch, layout.expand_vector(batch_weight.astype(x.dtype), x, config.axes)
    )
    terms = lax.stop_gradient(
        _compute_backward_terms(config, broadcast, state, statistics, use_averages)
    )
    x = cast(Array, _attach_backward_terms(x, broadcast.mask, terms))
    y = normalization.transform_input(config, broadcast._replace(x=x), statistics)
    return y, _update_state(state, batch_moments, effective_count, batch_weight)


def _compute_batch_weight(
    filled: Array, count: Array, update_rate: Any
) -> tuple[Array, Array, Array]:
    """Returns `(effective_count, batch_weight, is_warm)` after adding a batch of `count` values.

    The statistics are a count-weighted average in which old counts decay by the momentum,
    `1 - update_rate`. `effective_count` is the sum of the decayed counts, and `filled` is minus its
    previous value. Warm-up ends at `WARMUP_COUNT` values, or at half the steady-state count.
    """
    count, update_rate = count.astype(filled.dtype), jnp.asarray(update_rate, filled.dtype)
    # Format 2 checkpoints store a positive `filled`: a fraction of the steady-state count.
    previous_count = jnp.where(filled > 0, filled * count / update_rate, -filled)
    effective_count = jnp.where(
        update_rate > 0, (1 - update_rate) * previous_count + count, -filled
    )
    batch_weight = apply_mask(
        jnp.maximum(count / jnp.maximum(effective_count, 1), update_rate), update_rate > 0
    )
    has_enough_values = batch_weight * WARMUP_COUNT < jnp.maximum(count, 1)
    is_warm = has_enough_values | (2 * update_rate * previous_count > count)
    return effective_count, batch_weight, is_warm


def _update_state(
    state: OnlineState, batch: Moments, effective_count: Array, batch_weight: Array
) -> OnlineState:
    # One non-finite channel discards the batch in every channel.
    batch = batch.keep_channels(batch.is_finite.all())
    mean, var = update_moving_average(get_running_state(state), batch, batch_weight, pooled=True)
    is_updated = batch.count > 0
    unobserved = state.unobserved + is_updated.any().astype(state.unobserved.dtype)
    filled = jnp.where(is_updated, -effective_count, state.filled)
    return state._replace(mean=mean, var=var, filled=filled, unobserved=unobserved)


def _compute_backward_terms(
    config: StaticConfig,
    operands: Operands,
    state: OnlineState,
    statistics: Moments,
    use_averages: Array,
) -> tuple[Array, ...]:
    """Returns μ, 1 / σ, γ / σ · ∂β / m and γ / σ · ∂γ / m, in the rank of x."""
    scale, _ = require_scale_and_bias(operands.params, "params")
    inverse_std = algorithm.compute_inverse_std(statistics, operands.epsilon)
    factor = apply_mask(scale * inverse_std / jnp.maximum(statistics.count, 1), use_averages)
    dbias, dscale = (
        factor
        * layout.expand_vector((state.loss_scale * a).astype(factor.dtype), operands.x, config.axes)
        for a in (state.dbias, state.dscale)
    )
    return statistics.mean, inverse_std, dbias, dscale


@jax.custom_vjp
def _attach_backward_terms(x: Array, mask: Array | None, terms: tuple[Array, ...]) -> Array:
    """Returns `x` unchanged. The backward pass subtracts γ / σ · (∂β + x̂·∂γ) / m from ∂x."""
    return x


def _subtract_backward_terms(
    residuals: tuple[Array, Array | None, tuple[Array, ...]], dx: Array
) -> tuple[Array, None, None]:
    x, mask, (mean, inverse_std, dbias, dscale) = residuals
    return dx - apply_mask(dbias + (x - mean) * inverse_std * dscale, mask), None, None


_attach_backward_terms.defvjp(lambda x, *rest: (x, (x, *rest)), _subtract_backward_terms)


def observe_gradients(
    state: OnlineState,
    dparams: Params,
    *,
    momentum: ArrayLike = GRADIENT_MOMENTUM,
    loss_scale: ArrayLike = 1.0,
) -> OnlineState:
    """Adds a step's ∂γ and ∂β to the averages that `online_norm`'s gradient uses.

    Non-finite gradients are skipped.

    Args:
        state: the state that this step's `online_norm` call returned.
        dparams: the loss's gradient for that layer's params, before clipping or weight decay. It
            is summed over devices, and over the calls since the last observation.
        momentum: the weight of the previous averages, from 0 to 1.
        loss_scale: the factor that multiplies the next step's loss. `dparams` is unscaled.

    >>> params, state = jaxbn.init_online(1)
    >>> print(jaxbn.observe_gradients(state, jaxbn.Params(jnp.array([2.0]), jnp.zeros(1))).dscale)
    [2.]
    """
    return observe_gradients_if(state, dparams, True, momentum=momentum, loss_scale=loss_scale)


def observe_gradients_if(
    state: OnlineState,
    dparams: Params,
    was_trained: ArrayLike,
    *,
    momentum: ArrayLike = GRADIENT_MOMENTUM,
    loss_scale: ArrayLike = 1.0,
) -> OnlineState:
    """Like `observe_gradients`, but updates the averages only where `was_trained` is true."""
    state = validation.validate_state(state, OnlineState)
    dparams = validation.validate_params(dparams)
    validation.validate_scalar("momentum", momentum, 0, 1)
    validation.validate_scalar("loss_scale", loss_scale, 0)
    for gradient in require_scale_and_bias(dparams, "dparams"):
        if gradient.shape != state.mean.shape:
            raise ValueError(
                f"dparams has shape {gradient.shape}, but state has shape {state.mean.shape}. "
                "Pass the gradient of this layer's own params."
            )
    return _update_averages(state, dparams, was_trained, momentum, loss_scale)


@jax.jit
def _update_averages(
    state: OnlineState, dparams: Params, was_trained: Array, momentum: Array, loss_scale: Array
) -> OnlineState:
    # Layers stacked by `scan` or `vmap` have leading axes on every field, including the counters.
    channel_axes = tuple(range(state.observed.ndim, state.mean.ndim))
    gradients = [g.astype(state.dscale.dtype) for g in require_scale_and_bias(dparams, "dparams")]
    is_finite = jnp.isfinite(gradients[0] + gradients[1]).all(channel_axes)
    should_update = was_trained & is_finite & (momentum >= 0) & (momentum <= 1)
    # `observed` is a moving average of ones from 0. Dividing by it is Adam's bias correction.
    rate = jnp.asarray(1 - momentum, state.observed.dtype)
    observed = state.observed + rate * (1 - state.observed)
    step_weight = rate / jnp.where(observed > 0, observed, 1)
    update_mask, step_weight, call_count = (
        jnp.expand_dims(a, channel_axes)
        for a in (should_update, step_weight, jnp.maximum(state.unobserved, 1))
    )
    dscale, dbias = (
        jnp.where(update_mask, old + step_weight * (new / call_count - old), old)
        for old, new in zip((state.dscale, state.dbias), gradients, strict=True)
    )
    return state._replace(
        dscale=dscale,
        dbias=dbias,
        observed=jnp.where(should_update, observed, state.observed),
        unobserved=apply_mask(state.unobserved, ~should_update),
        loss_scale=jnp.full_like(state.loss_scale, loss_scale),
    )


def is_observed(state: OnlineState) -> Array:
    """Returns whether `state` has gradient averages that are not stale."""
    return (state.observed > 0) & (state.unobserved < MAX_STALE_STEPS)


def require_scale_and_bias(params: Params, argument_name: str) -> tuple[Array, Array]:
    if params.scale is None or params.bias is None:
        missing = "scale" if params.scale is None else "bias"
        raise ValueError(
            f"{argument_name} must have a scale and a bias, got {missing}=None. Online "
            "normalization needs their gradients. To fix them at 1 and 0, exclude them from the "
            "optimizer."
        )
    return params.scale, params.bias
