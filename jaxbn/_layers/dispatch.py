"""Runs a validated call of the layer, as a `jit` or as a primitive that wraps that `jit`.

The primitive carries the call's `StaticConfig`, so that `fuse` and `vmap` can rewrite the call.
Both remove it again, and every other consumer of a jaxpr sees standard operations.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.extend.core.primitives import jit_p
from jax.interpreters import ad, batching, mlir

from jaxbn._core import layout
from jaxbn._core.activations import RELU
from jaxbn._core.moments import Moments
from jaxbn._core.running import update_moving_average
from jaxbn._core.types import Operands, State, StaticConfig
from jaxbn._kernels import moments, normalization
from jaxbn._kernels.cpu import bfloat16

# Whether `apply_layer` always binds `batch_norm_p`. It is part of `jit`'s cache key.
emit_primitive = jax.make_user_context(False)


def normalize_with_moments(
    config: StaticConfig, operands: Operands
) -> tuple[Array, Moments | None]:
    """Returns `y` and the batch's moments, which have the shape of the running statistics."""
    if config.implementation == "reference":
        return layout.run_normalization(config, operands)
    return layout.run_normalization(
        config, operands, normalization.normalize_batch, moments.average_batches
    )


normalize_with_moments_jitted = jax.jit(normalize_with_moments, static_argnums=0)
# Layers with the same channel count share this trace, whatever their other dimensions.
_update_moving_average_jitted = jax.jit(update_moving_average, static_argnames="unbiased")


def compute_new_state(
    config: StaticConfig, operands: Operands, batch: Moments | None
) -> State | None:
    """Returns the updated running statistics, or `None` if the call does not update them."""
    if not config.training:
        return None
    return _update_moving_average_jitted(
        operands.running, batch, operands.batch_weight, unbiased=config.unbiased
    )


def _run_jaxbn_layer(config: StaticConfig, operands: Operands) -> tuple[Array, State | None]:
    """The layer in standard operations."""
    y, batch = normalize_with_moments(config, operands)
    if not config.training and bfloat16.is_affected(operands.x.dtype, y.dtype):
        y = bfloat16.end_fusion(y)
    return y, compute_new_state(config, operands, batch)


run_layer_jitted = jax.jit(_run_jaxbn_layer, static_argnums=0)
LAYER_JIT_NAME = _run_jaxbn_layer.__name__  # Identifies the layer in a jaxpr.


def apply_layer(config: StaticConfig, operands: Operands) -> tuple[Array, State | None]:
    """Returns `y` and, in training, the new running statistics."""
    if not (emit_primitive.value or _is_synchronized_over_vmap(config)):
        return run_layer_jitted(config, operands)
    with emit_primitive(False):  # Shares `jit`'s cache with calls outside `fuse`.
        jaxpr = jax.make_jaxpr(partial(run_layer_jitted, config))(operands)
    (call,), (arrays, tree) = jaxpr.eqns, jax.tree.flatten(operands)
    jit_params = tuple(call.params.items())
    y, *state = batch_norm_p.bind(*arrays, config=config, operand_tree=tree, jit_params=jit_params)
    return y, State(*state) if state else None


def _is_synchronized_over_vmap(config: StaticConfig) -> bool:
    """Whether a default training call has an `axis_name` that no `shard_map` or `pmap` binds."""
    if not (config.training and config.devices and config.implementation == "xla"):
        return False
    mesh_axes = jax.sharding.get_abstract_mesh().manual_axes
    return not set(jax.tree.leaves(config.devices.axis_name)).intersection(mesh_axes)


def _wrap_jit_rule(jit_rule: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **params: jit_rule(*args, **dict(params["jit_params"]))


def _batching_rule(
    axis_data: Any, arrays: Sequence[Array], dims: Sequence[int | None], **params: Any
) -> tuple[Sequence[Array], Sequence[int | None]]:
    """Turns the mapped axis into one more reduction axis if possible, or else maps the `jit`."""
    config, tree = params["config"], params["operand_tree"]
    operands, operand_dims = tree.unflatten(arrays), tree.unflatten(dims)
    axis_names = jax.tree.leaves(config.devices.axis_name) if config.devices else []
    if all(dim is None for dim in dims) and axis_data.name not in axis_names:
        outputs = batch_norm_p.bind(*arrays, **params)
        return outputs, [None] * len(outputs)

    is_synchronized = axis_names == [axis_data.name] and config.devices.groups is None
    if not (
        (is_synchronized or operands.batch_weight is None)
        and operand_dims.x is not None
        and (operands.residual is None or operand_dims.residual is not None)
        and not jax.tree.leaves(operand_dims._replace(x=None, mask=None, residual=None))
        and config.ghost_size is None
        and config.activation in (None, RELU)  # Any other is traced for one shape of `y`.
        and axis_data.explicit_mesh_axis is None
    ):
        jit_rule = batching.fancy_primitive_batchers[jit_p]
        return jit_rule(axis_data, arrays, dims, **dict(params["jit_params"]))

    # An unmapped mask gets a leading axis of size 1.
    batched_operands = {
        name: batching.bdim_at_front(array, getattr(operand_dims, name), 1)
        for name in ("x", "mask", "residual")
        if (array := getattr(operands, name)) is not None
    }
    config = config._replace(axes=(0, *(axis + 1 for axis in config.axes)), devices=None)
    y, *state = jax.tree.leaves(apply_layer(config, operands._replace(**batched_operands)))
    return [y, *state], [0, *[None] * len(state)]


batch_norm_p = Primitive("jaxbn_batch_norm")
batch_norm_p.multiple_results = True
batch_norm_p.def_impl(_wrap_jit_rule(jit_p.bind))
batch_norm_p.def_effectful_abstract_eval(_wrap_jit_rule(jit_p.abstract_eval))
ad.primitive_jvps[batch_norm_p] = _wrap_jit_rule(ad.primitive_jvps[jit_p])
batching.fancy_primitive_batchers[batch_norm_p] = _batching_rule
mlir.register_lowering(batch_norm_p, mlir.lower_fun(batch_norm_p.impl))
