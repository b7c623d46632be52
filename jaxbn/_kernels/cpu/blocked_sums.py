"""Per-channel sums on CPU, where a short variadic reduction compiles to one vectorized loop.

Separate sums would each read the inputs, and materialize any term that needs a mask or a ReLU.
"""

import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

MAX_BLOCKS, MIN_BLOCKS = 8, 4  # More blocks are no faster, and often slower.


def sum_terms(terms: Sequence[Array], axes: tuple[int, ...], shard_count: int) -> Sequence[Array]:
    """Sums each term over `axes`, in blocks along the first of them that can be split."""
    if shard_count == 1:
        terms, axes = _merge_adjacent_axes(terms, axes)
    for axis in axes if isinstance(terms[0].size, int) else ():
        shard_size, remainder = divmod(terms[0].shape[axis], shard_count)
        block_count = max(k for k in range(1, MAX_BLOCKS + 1) if shard_size % k == 0)
        if block_count < MIN_BLOCKS and shard_count == 1:
            block_count = min(MAX_BLOCKS, shard_size)
        if not remainder and block_count >= MIN_BLOCKS:
            return _sum_in_blocks(terms, axes, axis, shard_count, block_count)
    return [term.sum(axes) for term in terms]


def _merge_adjacent_axes(
    terms: Sequence[Array], axes: tuple[int, ...]
) -> tuple[list[Array], tuple[int, ...]]:
    """Merges adjacent axes that are all reduced or all retained. Longer loops vectorize better."""
    runs = itertools.groupby(enumerate(terms[0].shape), lambda item: item[0] in axes)
    sizes, reduced_flags = zip(
        *((math.prod(n for _, n in run), is_reduced) for is_reduced, run in runs), strict=True
    )
    axes = tuple(axis for axis, is_reduced in enumerate(reduced_flags) if is_reduced)
    return [term.reshape(sizes) for term in terms], axes


def _sum_in_blocks(
    terms: Sequence[Array], axes: tuple[int, ...], axis: int, shard_count: int, block_count: int
) -> Sequence[Array]:
    """Sums the terms over `axes`, after adding `block_count` blocks of `axis` within each shard."""
    shape = terms[0].shape
    blocked_size = shape[axis] - shape[axis] // shard_count % block_count
    before, after = shape[:axis], shape[axis + 1 :]
    heads = (lax.slice_in_dim(term, 0, blocked_size, axis=axis) for term in terms)
    partials = lax.reduce(
        [head.reshape(*before, shard_count, block_count, -1, *after) for head in heads],
        [jnp.zeros((), term.dtype) for term in terms],
        lambda left, right: list(map(jnp.add, left, right)),
        (axis + 1,),
    )
    partials = lax.optimization_barrier(partials)
    totals = [part.reshape(*before, -1, *after).sum(axes) for part in partials]
    if blocked_size == shape[axis]:
        return totals
    tails = (lax.slice_in_dim(term, blocked_size, None, axis=axis).sum(axes) for term in terms)
    return [total + tail for total, tail in zip(totals, tails, strict=True)]
