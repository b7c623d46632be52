"""Two float32 sums on GPU as one reduction over pairs packed into uint64.

For a two-operand reduction, XLA's cost model counts each input as read twice. It then emits a
separate kernel for a ReLU's gradient mask, which costs up to three more passes over x. The packed
pair is one operand, and packing happens in registers at no cost.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

# XLA reduces up to this many rows in a loop fusion, which fuses with any producer.
MAX_LOOP_FUSION_ROWS = 31
MAX_BLOCKED_ROWS = 4096  # Up to this many rows, XLA's reduction kernel leaves most of the GPU idle.
# With fewer than MIN_TREE_CHANNELS channels and at most MAX_SERIAL_MERGE_ROWS rows, XLA adds up to
# 255 partial sums serially, and their rounding errors accumulate.
MIN_TREE_CHANNELS, MAX_SERIAL_MERGE_ROWS = 8, 2**16
ACCUMULATOR_COUNT = 16  # Per channel. XLA then sees enough columns to sum them as a tree.


def sum_pair(terms: Sequence[Array], axes: tuple[int, ...]) -> Sequence[Array]:
    """Sums two float32 terms over `axes`, in one reduction."""
    with jax.enable_x64(True):
        return _unpack_pair(_sum_packed(_pack_pair(terms), axes))


def _sum_packed(values: Array, axes: tuple[int, ...]) -> Array:
    def reduce_pairs(values: Array, axes: tuple[int, ...] = (0,)) -> Array:
        return lax.reduce(values, jnp.zeros((), values.dtype), _add_pairs, axes)

    row_count = math.prod(values.shape[axis] for axis in axes)
    if axes != tuple(range(len(axes))) or row_count <= MAX_LOOP_FUSION_ROWS:
        return reduce_pairs(values, axes)
    has_few_channels = values.size < MIN_TREE_CHANNELS * row_count
    if has_few_channels and MAX_LOOP_FUSION_ROWS**2 < row_count <= MAX_SERIAL_MERGE_ROWS:
        block_count, block_size = math.ceil(row_count / ACCUMULATOR_COUNT), ACCUMULATOR_COUNT
    elif row_count <= MAX_BLOCKED_ROWS:
        block_count = _choose_block_count(row_count)
        block_size = math.ceil(row_count / block_count)
    else:
        return reduce_pairs(values, axes)
    # Add the blocks of rows together, then the rows of the resulting block.
    padding = [(0, block_count * block_size - row_count), (0, 0)]
    padded = jnp.pad(values.reshape(row_count, -1), padding)
    partial_sums = reduce_pairs(padded.reshape(block_count, block_size, -1))
    return reduce_pairs(lax.optimization_barrier(partial_sums))


def _choose_block_count(row_count: int) -> int:
    """Prefers a count that makes both stages loop fusions, then one that divides `row_count`."""
    min_blocks = min(math.ceil(row_count / MAX_LOOP_FUSION_ROWS), MAX_LOOP_FUSION_ROWS // 2)
    return min(
        range(min_blocks, MAX_LOOP_FUSION_ROWS + 1),
        key=lambda n: (
            row_count > n * MAX_LOOP_FUSION_ROWS,
            row_count % n > 0,
            abs(n * n - row_count),
        ),
    )


def _pack_pair(pair: Sequence[Array]) -> Array:
    high, low = (lax.bitcast_convert_type(v, jnp.uint32).astype(jnp.uint64) for v in pair)
    return high << 32 | low


def _unpack_pair(bits: Array) -> list[Array]:
    halves = (half.astype(jnp.uint32) for half in (bits >> 32, bits))
    return [lax.bitcast_convert_type(half, jnp.float32) for half in halves]


def _add_pairs(a: Array, b: Array) -> Array:
    return _pack_pair(list(map(jnp.add, _unpack_pair(a), _unpack_pair(b))))
