"""Casts and reshapes the operands, so that Algorithm 1 needs only broadcasting."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxbn._core import algorithm, moments
from jaxbn._core.devices import reshard_like
from jaxbn._core.moments import Moments
from jaxbn._core.types import Operands, State, StaticConfig, get_compute_dtype

NormalizeFn = Callable[[StaticConfig, Operands], tuple[Array, Moments | None]]
AverageFn = Callable[[Moments], Moments]


def run_normalization(
    config: StaticConfig,
    operands: Operands,
    normalize: NormalizeFn = algorithm.normalize_batch,
    average_fn: AverageFn = moments.average_batches,
) -> tuple[Array, Moments | None]:
    """Runs `normalize` on broadcastable operands. Returns y, and moments in the state's shape."""
    if config.ghost_size:
        y, batch = _normalize_ghost_batches(config, operands, normalize, average_fn)
    else:
        y, batch = normalize(config, make_broadcastable(config, operands, config.axes))
    return y, batch and reshape_like_state(operands.running, batch)


def make_broadcastable(config: StaticConfig, operands: Operands, axes: tuple[int, ...]) -> Operands:
    """Inserts size-1 `axes` in the params and state, and casts them and the scalar operands."""
    x, params, running = operands.x, operands.params, operands.running
    arrays = jax.tree.leaves((params, running, x, operands.residual))
    compute_dtype = get_compute_dtype(config.dtype, *(array.dtype for array in arrays))
    real_dtype = jnp.finfo(compute_dtype).dtype

    running = State(running.mean.astype(compute_dtype), running.var.real.astype(real_dtype))
    scalars = {
        "epsilon": operands.epsilon,
        "batch_weight": operands.batch_weight,
        "renorm": operands.renorm,
    }
    return operands._replace(
        params=jax.tree.map(
            lambda vector: expand_vector(vector.astype(compute_dtype), x, axes), params
        ),
        running=jax.tree.map(lambda vector: expand_vector(vector, x, axes), running),
        **jax.tree.map(lambda scalar: jnp.asarray(scalar, real_dtype), scalars),
    )


def expand_vector(vector: Array, x: Array, axes: tuple[int, ...]) -> Array:
    """Reshapes a per-channel vector to x's rank and sharding."""
    return reshard_like(jnp.expand_dims(vector, axes), like=x, replicated_axes=axes)


def reshape_like_state(state: State, batch: Moments) -> Moments:
    """Reshapes `batch` to the shape and sharding of `state`."""
    return jax.tree.map(lambda v: reshard_like(v.reshape(state.mean.shape), like=state.mean), batch)


def _normalize_ghost_batches(
    config: StaticConfig, operands: Operands, normalize: NormalizeFn, average_fn: AverageFn
) -> tuple[Array, Moments | None]:
    """Normalizes each group of `ghost_size` examples separately, and averages their moments."""
    assert config.ghost_size is not None
    x, mask, residual = jax.tree.map(
        partial(_split_ghost_batches, config.ghost_size),
        (operands.x, operands.mask, operands.residual),
    )
    group_config = config._replace(axes=tuple(axis + 1 for axis in config.axes), devices=None)
    grouped = operands._replace(x=x, mask=mask, residual=residual)
    y, group_moments = normalize(
        group_config, make_broadcastable(config, grouped, (0, *group_config.axes))
    )
    assert group_moments is not None
    batch = average_fn(group_moments)
    if config.devices:
        batch = average_fn(config.devices.gather(batch))
    return reshard_like(y.reshape(operands.x.shape), like=operands.x), batch


def _split_ghost_batches(ghost_size: int, array: Array) -> Array:
    batch_size, *example_shape = array.shape
    if batch_size == 1:  # A mask that broadcasts over the batch axis.
        return array[None]
    sharding = jax.typeof(array).sharding
    mesh_axes = jax.tree.leaves(sharding.spec[0])
    if mesh_axes and (batch_size // ghost_size) % math.prod(
        sharding.mesh.shape[name] for name in mesh_axes
    ):
        array = reshard_like(
            array, like=array, replicated_axes=(0,)
        )  # A group spans explicit shards.
    return array.reshape(batch_size // ghost_size, ghost_size, *example_shape)
