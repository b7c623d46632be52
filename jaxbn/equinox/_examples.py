"""Equinox's layers get one example each. This recovers the batch from the `vmap` around them."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxbn._adapters import debiased
from jaxbn._core import validation
from jaxbn._core.devices import is_axis_bound
from jaxbn._core.moments import Moments, merge_shards
from jaxbn._core.types import Params, State
from jaxbn._layers import collection, standard


def gather_batch(x: Array, options: Mapping[str, Any]) -> tuple[Array, dict[str, Any]]:
    """Returns this device's examples along axis 0, and the options that apply to that batch.

    Under `vmap`, a gather is only a change of axes.
    """
    vmap_names, device_names = _split_axis_names(options["axis_name"])

    def gather_examples(array: Array) -> Array:
        for name in reversed(vmap_names):
            array = lax.all_gather(array, name, tiled=True)
        return array

    mask = validation.validate_mask(options.get("mask"), x, 0)
    arrays = x, mask, validation.validate_residual(options.get("residual"), x)
    x, mask, residual = jax.tree.map(lambda array: gather_examples(array[None]), arrays)
    changes = {"axis": 1, "axis_name": device_names or None, "mask": mask, "residual": residual}
    return x, {**options, **changes}


def select_example(batch: Array, axis_name: object) -> Array:
    """The inverse of `gather_batch`."""
    vmap_names, _ = _split_axis_names(axis_name)
    return batch[lax.axis_index(vmap_names) if vmap_names else 0]


def _split_axis_names(axis_name: object) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Returns the names that `vmap` binds, and those that `pmap` or `shard_map` binds."""
    names, mesh_axes = jax.tree.leaves(axis_name), jax.sharding.get_abstract_mesh().manual_axes
    device_names = tuple(name for name in names if name in mesh_axes)
    return tuple(name for name in names if name not in device_names), device_names


def collect_example(
    params: Params,
    variables: Any,
    x: Array,
    options: dict[str, Any],
    metadata: collection.LayerMetadata,
) -> Array:
    """`collect_batch_norm` for one example of a `vmap`, which at inference needs no `axis_name`."""
    axis_name = options["axis_name"]
    # Where `shard_map` has `check_vma=True`, JAX supports no collective over a `vmap` axis.
    if is_axis_bound(axis_name) and not jax.typeof(x).manual_axis_type.varying:
        y = standard.collect_batch_norm(params, variables, *gather_batch(x, options), metadata)
        return select_example(y, axis_name)
    assert metadata.codec is not None
    with collection.enter_layer():
        stored = State._make(metadata.codec.read_state(variables))
        changes = {"ghost_size": None, "axis_name": _split_axis_names(axis_name)[1] or None}
        _, example = standard.measure_batch(params, stored, x, options | changes)
        arrays = lax.stop_gradient((variables.mean, *example))
        batch = Moments._make(_merge_p.bind(*arrays, is_merged=False))
        is_frozen = collection.record_moments(metadata, variables, batch, options["epsilon"])
        statistics = stored._make(
            jnp.where(is_frozen, old, new.astype(old.dtype))
            for old, new in zip(stored, (batch.mean, batch.var), strict=True)
        )
        return debiased.apply_inference(params, statistics, x, options | {"adapt": None})


def _batching_rule(
    arrays: Sequence[Array], dims: Sequence[int | None], is_merged: bool
) -> tuple[Sequence[Array], Sequence[int | None]]:
    """Merges the examples if they share the stored mean. Otherwise, this is an ensemble's axis."""
    stored_mean, *moments = jax.vmap(lambda *slices: slices, tuple(dims))(*arrays)
    if dims[0] is not None:
        return _merge_p.bind(stored_mean, *moments, is_merged=is_merged), [0] * len(moments)
    merged = merge_shards(Moments._make(moments))
    return _merge_p.bind(arrays[0], *merged, is_merged=True), [None] * len(moments)


def _require_merged(_: Array, *moments: Array, is_merged: bool) -> Sequence[Array]:
    if not is_merged:
        raise ValueError(
            "the model calls an Equinox BatchNorm outside vmap, so the layer sees one example and "
            "no batch. Map the examples with jax.vmap(model, in_axes=(0, None))(batch, state)."
        )
    return moments


# Takes the stored mean and one example's moments. Returns those of all examples in a `vmap`.
_merge_p = Primitive("jaxbn_merge_examples")
_merge_p.multiple_results = True
_merge_p.def_abstract_eval(lambda _, *moments, is_merged: moments)
batching.primitive_batchers[_merge_p] = _batching_rule
mlir.register_lowering(_merge_p, mlir.lower_fun(_require_merged))
