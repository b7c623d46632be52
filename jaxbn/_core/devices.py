"""Collectives over a named axis, and explicit sharding of per-channel arrays."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class DeviceGroup(NamedTuple):
    """The devices that share their statistics: a named axis, or groups within it."""

    axis_name: Hashable
    groups: tuple[tuple[int, ...], ...] | None

    @property
    def size(self) -> int:
        return lax.axis_size(self.axis_name) if self.groups is None else len(self.groups[0])

    def gather[Tree](self, tree: Tree) -> Tree:
        """Stacks every device's `tree`, whose leaves have equal shapes, along a new axis 0.

        Each device fills its own slot of one `psum`. Unlike with `all_gather`, `shard_map` can then
        infer that the result is replicated.
        """
        leaves, treedef = jax.tree.flatten(tree)
        dtype = np.result_type(*(leaf.dtype for leaf in leaves))
        packed = jnp.stack([leaf.astype(dtype) for leaf in leaves])[:, None]
        slot = lax.axis_index(self.axis_name)
        if self.groups is not None:
            slot = jnp.asarray(np.argsort(np.ravel(self.groups)) % self.size, slot.dtype)[slot]
        is_local_slot = (
            lax.broadcasted_iota(slot.dtype, (1, self.size) + (1,) * leaves[0].ndim, 1) == slot
        )
        slots = lax.psum(
            jnp.where(is_local_slot, packed, 0), self.axis_name, axis_index_groups=self.groups
        )
        return treedef.unflatten(
            part if jnp.iscomplexobj(leaf) else part.real
            for part, leaf in zip(slots, leaves, strict=True)
        )


def resolve_device_group(
    axis_name: Hashable | None, groups: Sequence[Sequence[int]] | None
) -> DeviceGroup | None:
    """Validates `axis_name` and `axis_index_groups`. Returns `None` if `axis_name` is `None`."""
    if axis_name is None:
        return None
    axis_name = tuple(axis_name) if isinstance(axis_name, list) else axis_name
    if not is_axis_bound(axis_name):
        raise ValueError(
            f"axis_name={axis_name!r} is not an axis of any enclosing shard_map, pmap or vmap. "
            "Under jit alone, omit axis_name: the statistics already cover all shards of x. "
            "With jaxbn.fuse, call explain inside the shard_map too."
        )
    size = lax.axis_size(axis_name)
    if groups is None:
        return DeviceGroup(axis_name, None)
    groups = tuple(tuple(int(index) for index in group) for group in groups)
    if len({len(group) for group in groups}) != 1 or sorted(np.ravel(groups)) != [*range(size)]:
        raise ValueError(
            f"axis_index_groups must split the indices 0 to {size - 1} of {axis_name!r} into "
            f"groups of one size, got {groups}"
        )
    return DeviceGroup(axis_name, groups)


def is_axis_bound(axis_name: Hashable) -> bool:
    if axis_name is None:
        return False
    try:
        lax.axis_size(axis_name)
    except NameError:
        return False
    return True


def reshard_like(array: Array, *, like: Array, replicated_axes: tuple[int, ...] = ()) -> Array:
    """Reshards `array` to the explicit sharding of `like`, except for `replicated_axes`."""
    target, current = jax.typeof(like).sharding, jax.typeof(array).sharding
    spec = jax.P(
        *(None if axis in replicated_axes else name for axis, name in enumerate(target.spec))
    )
    if not any((*spec, *current.spec)):
        return array
    return jax.reshard(array, jax.NamedSharding((target if any(spec) else current).mesh, spec))
