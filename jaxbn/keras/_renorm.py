"""Keras's `renorm=True`, which averages standard deviations, in variables of its own."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxbn._core.running import update_moving_average
from jaxbn._core.types import Params, State
from jaxbn._layers import standard


def apply_renorm(
    layer: Any, params: Params, state: State, x: Array, options: dict[str, Any]
) -> Array:
    """Runs a training call: y = γ·(x̂·r + d) + β, with no gradient through r or d."""
    _, batch = standard.measure_batch(params, state, lax.stop_gradient(x), options)
    # The other channels are not corrected, and keep their state.
    is_valid = batch.is_finite & (batch.degrees_of_freedom > 0)
    std = jnp.sqrt(batch.var + layer.epsilon)

    def read_variable(variable: Any) -> Array:
        return variable.value.astype(std.dtype)

    limits = layer.renorm_clipping
    running_std = jnp.maximum(read_variable(layer.renorm_stddev), layer.epsilon**0.5)
    r = jnp.clip(std / running_std, limits.get("rmin"), limits.get("rmax"))
    d = (batch.mean - read_variable(layer.renorm_mean) + batch.remainder) / running_std
    if (d_max := limits.get("dmax")) is not None:
        d = jnp.clip(d, -d_max, d_max)
    is_corrected = is_valid & jnp.isfinite(r) & jnp.isfinite(d)
    r, d = jnp.where(is_corrected, r, 1), jnp.where(is_corrected, d, 0)
    scale = 1 if params.scale is None else params.scale
    params = Params(scale * r, scale * d + (0 if params.bias is None else params.bias))

    # `update_moving_average` averages whatever is in `var`, which here is σ.
    target = batch._replace(var=std).keep_channels(is_valid)
    for variables, momentum in (
        ((layer.renorm_mean, layer.renorm_stddev), layer.renorm_momentum),
        ((layer.moving_mean, layer.moving_stddev), layer.momentum),
    ):
        old = State(*map(read_variable, variables))
        new = update_moving_average(old, target, 1 - momentum)
        for variable, average, old_average in zip(variables, new, old, strict=True):
            variable.assign(jnp.where(is_valid, average, old_average))
    variance = jnp.maximum(read_variable(layer.moving_stddev) ** 2 - layer.epsilon, 0)
    layer.moving_variance.assign(jnp.where(is_valid, variance, state.var))
    return standard.validate_call(params, state, x, training=True, **options).apply()[0]
