"""Schedules for `momentum` and `renorm`. Each takes `step`, the number of completed steps."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxbn._core import validation
from jaxbn._core.types import Renorm


def cumulative_momentum(step: ArrayLike) -> Array:
    """step / (step + 1): the running statistics are the arithmetic mean over all batches.

    >>> [float(jaxbn.cumulative_momentum(step)) for step in (0, 1, 3)]
    [0.0, 0.5, 0.75]
    """
    step_count = _validate_step(step)
    return step_count / (step_count + 1)


def debiased_momentum(step: ArrayLike, momentum: ArrayLike = 0.99) -> Array:
    """The momentum that removes the moving average's bias toward its initial value, as in Adam.

    It is 1 − (1 − momentum) / (1 − momentum^(step + 1)), which starts at 0 and tends to `momentum`.

    >>> [round(float(jaxbn.debiased_momentum(step, 0.9)), 3) for step in (0, 1, 100)]
    [0.0, 0.474, 0.9]
    """
    validation.validate_scalar("momentum", momentum, 0, 1)
    step_count = _validate_step(step)
    update_rate = jnp.asarray(1 - momentum, step_count.dtype)  # pyright: ignore[reportOperatorIssue]
    # Clipped, because the formula is 0 / 0 at momentum 1 and 0·∞ at momentum 0.
    log_momentum = jnp.clip(jnp.log1p(-update_rate), -50, -1e-20)
    return (1 - update_rate) * abs(
        jnp.expm1(step_count * log_momentum) / jnp.expm1((step_count + 1) * log_momentum)
    )


def renorm_warmup(
    step: ArrayLike,
    limits: Renorm = Renorm(),  # noqa: B008
    *,
    start: int = 5_000,
    r_end: int = 40_000,
    d_end: int = 25_000,
) -> Renorm:
    """Returns `Renorm(1, 0)`, which is batch norm, until `start`, then ramps up to `limits`.

    The ramp is linear, and ends at step `r_end` for r_max and `d_end` for d_max. If both equal
    `start`, it is a step function. The defaults are those of Ioffe (2017).

    >>> [float(limit) for limit in jaxbn.renorm_warmup(25, start=0, r_end=100, d_end=50)]
    [1.5, 2.5]
    """
    validation.validate_renorm(limits)
    if min(r_end, d_end) < start:
        raise ValueError(
            f"r_end and d_end must be >= start={start}, got r_end={r_end} and d_end={d_end}"
        )
    step_count = _validate_step(step)

    def interpolate_limit(initial: float, final: ArrayLike, end: int) -> Array:
        progress = jnp.where(step_count >= end, 1, (step_count - start) / max(end - start, 1))
        return jnp.where(progress > 0, initial + progress * (jnp.asarray(final) - initial), initial)

    return Renorm(
        interpolate_limit(1.0, limits.r_max, r_end), interpolate_limit(0.0, limits.d_max, d_end)
    )


def _validate_step(step: ArrayLike) -> Array:
    validation.validate_scalar("step", step, 0)
    return jnp.asarray(step).astype(float)
