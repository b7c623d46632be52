"""Per-channel sums, arranged so that XLA reads each large array once."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxbn._kernels.cpu import blocked_sums
from jaxbn._kernels.gpu import packed_sums
from jaxbn._kernels.lowering import LoweringTarget


def sum_per_channel(
    target: LoweringTarget, terms: Sequence[Array], axes: tuple[int, ...]
) -> list[Array]:
    """Sums `terms` of one shape over `axes`, keeping the dimensions."""
    output_shape = [1 if axis in axes else size for axis, size in enumerate(terms[0].shape)]
    match target:
        case LoweringTarget("cpu"):
            sums = blocked_sums.sum_terms(terms, axes, target.shard_count)
        # `all-reduce` does not support a custom reducer, so sharded inputs use `jnp.sum`.
        case LoweringTarget("cuda", 1) if terms[0].dtype == jnp.float32 and len(terms) == 2:
            sums = packed_sums.sum_pair(terms, axes)
        case _:
            sums = [term.sum(axes) for term in terms]
    return [total.reshape(output_shape) for total in sums]
