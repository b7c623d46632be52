"""The backward pass of Ioffe and Szegedy (2015), section 3, as explicit formulas.

It shares no arithmetic with the layer, so each can check the other.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxbn._core import validation
from jaxbn._core.devices import reshard_like
from jaxbn._core.types import Axis, Params, Renorm, State, get_compute_dtype, init
from jaxbn._layers.standard import validate_call


def backward(
    params: Params,
    x: ArrayLike,
    dy: ArrayLike,
    *,
    axis: Axis = -1,
    epsilon: ArrayLike = 1e-5,
    mask: ArrayLike | None = None,
    state: State | None = None,
    renorm: Renorm | None = None,
    momentum: ArrayLike = 0.99,
) -> tuple[Array, Params]:
    """Returns `(dx, dparams)` in training mode, given the output's gradient `dy`.

    The options are `batch_norm`'s. `state` is the state before the step, by default that of `init`.
    It affects only `renorm` and, with `momentum`, channels with fewer than two valid values.

    >>> params, _ = jaxbn.init(1)
    >>> x, dy = jnp.array([[1.0], [2.0], [3.0]]), jnp.array([[1.0], [0.0], [0.0]])
    >>> dx, dparams = jaxbn.backward(params, x, dy)
    >>> [round(float(value), 2) for value in (*dx[:, 0], *dparams.scale, *dparams.bias)]
    [0.2, -0.41, 0.2, -1.22, 1.0]
    """
    params, state, x, mask = validate_arguments(params, state, x, mask, axis, epsilon, renorm)
    axes = validation.get_reduction_axes(axis, x.ndim)
    dy, batch_weight = validate_dy(dy, x), validation.get_update_rate(momentum)
    return _apply_chain_rule(axes, params, state, x, dy, mask, renorm, epsilon, batch_weight)


@partial(jax.jit, static_argnums=0)
def _apply_chain_rule(
    axes: tuple[int, ...],
    params: Params,
    state: State,
    x: Array,
    dy: Array,
    valid: Array,
    renorm: Renorm | None,
    epsilon: Array,
    batch_weight: Array,
) -> tuple[Array, Params]:
    valid = reshard_like(valid, like=x)
    x_dtype, compute_dtype = (
        x.dtype,
        get_compute_dtype(*(a.dtype for a in jax.tree.leaves((params, x, dy)))),
    )
    x, dy, epsilon, renorm, batch_weight = jax.tree.map(
        lambda a: a.astype(compute_dtype), (x, dy, epsilon, renorm, batch_weight)
    )
    (gamma, _), running = jax.tree.map(
        lambda vector: reshard_like(
            jnp.expand_dims(vector.astype(compute_dtype), axes), like=x, replicated_axes=axes
        ),
        (params, state),
    )
    gamma = 1.0 if gamma is None else gamma

    def sum_channels(values: Array, where: Array | bool = True) -> Array:
        return jnp.where(where, values, 0).sum(axes, keepdims=True)

    # Algorithm 1. Subtracting an estimate of μ first avoids cancellation when the mean is large.
    count = sum_channels(valid.astype(compute_dtype))
    has_variance, m = count >= 2, jnp.maximum(count, 1)
    # The weight of the batch against the running statistics.
    a = jnp.where(has_variance, 1, batch_weight * count)
    maximum = x.max(axes, where=valid, initial=float(jnp.finfo(compute_dtype).min), keepdims=True)
    pivot = jnp.where(has_variance, maximum + sum_channels(x - maximum, valid) / m, running.mean)
    running_mean = running.mean - pivot
    mean = a * sum_channels(x - pivot, valid) / m
    output_mask = valid | jnp.isfinite(x)  # Non-finite padding has a constant output.
    centered, dy = jnp.where(output_mask, (x - pivot) - mean, 0), jnp.where(output_mask, dy, 0)
    var = a * sum_channels(centered**2 / m, valid) + jnp.where(
        has_variance, 0, (1 - a) * (running.var + mean**2)
    )
    r, d = 1.0, 0.0
    if renorm is not None:
        sigma = jnp.sqrt(running.var + epsilon)
        r = jnp.clip(jnp.sqrt(var + epsilon) / sigma, 1 / renorm.r_max, renorm.r_max)
        d = jnp.clip((mean - running_mean) / sigma, jnp.negative(renorm.d_max), renorm.d_max)
        r, d = jnp.where(has_variance, r, 1), jnp.where(has_variance, d, 0)
    x_hat = centered / jnp.sqrt(var + epsilon) * r + d

    # The chain rule. Every output depends on μ and σ², which depend on the valid values alone.
    dx_hat = dy * gamma * r
    dvar = sum_channels(dx_hat * centered / jnp.sqrt(var + epsilon)) * -0.5 / (var + epsilon)
    # The second term is 0 up to rounding. In blended channels, a third term cancels it exactly.
    dmean = (
        sum_channels(-dx_hat / jnp.sqrt(var + epsilon))
        + dvar * sum_channels(-2 * centered, valid & has_variance) / m
    )
    dx = dx_hat / jnp.sqrt(var + epsilon)
    dx += jnp.where(valid, a * (dvar * 2 * centered / m + dmean / m), 0)
    dgamma = sum_channels(dy * x_hat)
    dbeta = sum_channels(dy)

    def reshape_like_param(param: Array | None, gradient: Array) -> Array | None:
        return None if param is None else gradient.reshape(param.shape).astype(param.dtype)

    return dx.astype(x_dtype), Params(*map(reshape_like_param, params, (dgamma, dbeta)))


def validate_arguments(
    params: Params,
    state: State | None,
    x: ArrayLike,
    mask: ArrayLike | None,
    axis: Axis,
    epsilon: ArrayLike,
    renorm: Renorm | None,
) -> tuple[Params, State, Array, Array]:
    """Returns the arguments as arrays, with defaults for `state` and a mask of x's shape."""
    params, x = validation.validate_params(params), validation.validate_floats("x", x)
    if state is None:
        if renorm is not None:
            raise ValueError(f"renorm={renorm} needs state=, the running statistics, got None")
        _, state = init(validation.get_feature_shape(x, axis))
    dtypes = {a.dtype.name for a in jax.tree.leaves((params, validation.validate_state(state), x))}
    if any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes):
        raise TypeError(
            f"x, params and state must be real for the paper's formulas, got {sorted(dtypes)}"
        )
    call = validate_call(
        params, state, x, training=False, axis=axis, epsilon=epsilon, mask=mask, renorm=renorm
    )
    call.require_two_values()
    mask = call.operands.mask
    return (
        params,
        call.operands.running,
        x,
        jnp.broadcast_to(True if mask is None else mask, x.shape),
    )


def validate_dy(dy: ArrayLike, x: Array) -> Array:
    dy = validation.validate_floats("dy", dy)
    if dy.shape != x.shape:
        raise ValueError(f"dy has shape {dy.shape}, but must have x's shape {x.shape}")
    return dy
