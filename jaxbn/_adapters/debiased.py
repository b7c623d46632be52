"""The bias-corrected moving average that Haiku and Equinox keep, as in Adam.

After `count` steps they store hidden = average·(1 − decay^count). The layer runs on the average
itself, so `renorm` sees the true statistics, and a channel that rejects a batch keeps its average.
"""

from collections.abc import Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxbn._adapters.options import widen_state
from jaxbn._core import validation
from jaxbn._core.moments import multiply_by_real
from jaxbn._core.schedules import debiased_momentum
from jaxbn._core.types import Params, Renorm, State
from jaxbn._layers import standard

# A step count at which decay^count is negligible for any decay up to 1 − 1e-6.
CONVERGED_COUNT = 2**24


@jax.jit
def compute_average(hidden: State, count: Array, decay: ArrayLike) -> State:
    """Returns hidden / (1 − decay^count), in at least float32."""
    return State._make(
        array / _compute_correction(array, count, decay) for array in widen_state(hidden)
    )


@jax.jit
def compute_hidden(average: State, count: Array, decay: ArrayLike) -> State:
    """The inverse of `compute_average`."""
    return State._make(array * _compute_correction(array, count, decay) for array in average)


def _compute_correction(like: Array, count: Array, decay: ArrayLike) -> Array:
    """Returns 1 − decay^count, or 1 where that is 0. A stack of layers has one count for each."""
    dtype = jnp.finfo(like.dtype).dtype
    correction = 1 - jnp.asarray(decay, dtype) ** count.astype(dtype)
    correction = jnp.where(correction == 0, 1, correction).astype(like.dtype)
    return jnp.expand_dims(correction, range(count.ndim, like.ndim))


def apply_training(
    params: Params, hidden: State, count: Array, decay: Any, x: Array, options: Mapping[str, Any]
) -> tuple[Array, State, State]:
    """Returns y, the new average and the new `hidden`. Schedules are functions of `count`."""
    average = compute_average(hidden, count, decay)
    momentum, step = options["momentum"], count.astype(jnp.float32)
    renorm: Any = options["renorm"](step) if callable(options["renorm"]) else options["renorm"]
    if renorm is not None:
        # The first step has no running statistics to renormalize toward.
        validation.validate_renorm(renorm)
        renorm = Renorm(jnp.where(step > 0, renorm.r_max, 1), jnp.where(step > 0, renorm.d_max, 0))
    scheduled = momentum(step) if callable(momentum) else debiased_momentum(step, momentum)
    options = {**options, "training": True, "momentum": scheduled, "renorm": renorm}
    y, new_average = standard.validate_call(params, average, x, **options).apply()
    if not callable(momentum):
        new_average = _add_initial_value(new_average, average, count, momentum)
    return y, cast(State, new_average), compute_hidden(new_average, count + 1, decay)


@jax.jit
def _add_initial_value(average: State, initial: State, count: Array, momentum: Array) -> State:
    """Bias correction assumes that hidden starts at 0. Equinox's variance starts at 1."""
    weight = jnp.where((count == 0) & (momentum < 1), momentum / (1 - momentum), 0)
    return jax.tree.map(
        lambda new, old: new + multiply_by_real(jnp.where(jnp.isfinite(old), old, 0), weight),
        average,
        initial,
    )


def apply_inference(params: Params, average: State, x: Array, options: Mapping[str, Any]) -> Array:
    return standard.validate_call(params, average, x, **drop_schedules(options)).apply()[0]


def drop_schedules(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options for a call that does not train, where no schedule applies."""
    return {**options, "training": False, "momentum": 0.0, "renorm": None}
