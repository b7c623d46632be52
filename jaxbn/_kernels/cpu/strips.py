"""Runs a convolution on a few output rows at a time, to bound the size of its temporary arrays.

Splitting the first spatial axis, and not the batch, also serves a single large image and a batch
that is sharded or symbolic.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbn._kernels.barriers import make_dependent_zero
from jaxbn._kernels.window import Window

Results = tuple[Any, Any]  # (y, dkernel), where `None` stands for one that is not needed.
ConvolutionFn = Callable[[Window, Array, Any], Results]


def choose_strip_height(height: int, min_strip_count: float, tile_height: int) -> int:
    """Returns the multiple of `tile_height` that pads `height` least, in about that many strips."""
    tile_count, count = math.ceil(height / tile_height), math.ceil(min_strip_count)
    candidates = (tile_height * math.ceil(tile_count / n) for n in range(count, 2 * count))
    return min(candidates, key=lambda strip_height: -height % strip_height)


def map_over_strips(
    function: ConvolutionFn, window: Window, x: Array, dy: Array | None, strip_height: int
) -> Results:
    """Returns `function(window, x, dy)`, by concatenating y and summing ∂kernel over strips."""
    height, *other_sizes = window.count_outputs(x.shape)
    strip_count = math.ceil(height / strip_height)
    if strip_count == 1:
        return function(window, x, dy)
    padded_height, step = strip_count * strip_height, strip_height * window.strides[0]
    x = window.pad_for_output(x.shape, (padded_height, *other_sizes)).pad_input(x)
    if dy is not None:
        dy = jnp.pad(dy, [(0, 0), (0, padded_height - height), *[(0, 0)] * (dy.ndim - 2)])
    unpadded = window._replace(padding=((0, 0, 0),) * len(window.taps))
    input_height = step - window.strides[0] + window.dilated_sizes[0]
    slice_rows = partial(lax.dynamic_slice_in_dim, axis=1, allow_negative_indices=False)

    @jax.jit  # It is traced once, for its shapes and for the loop.
    def run_strip(index: Array) -> Results:
        x_strip = slice_rows(x, index * step, input_height)
        dy_strip = None if dy is None else slice_rows(dy, index * strip_height, strip_height)
        return lax.optimization_barrier(function(unpadded, x_strip, dy_strip))

    def add_strip(index: Array, totals: Results) -> Results:
        (y, dkernel), (y_strip, dkernel_strip) = totals, run_strip(index)
        if y is not None:
            y = lax.dynamic_update_slice_in_dim(y, y_strip, index * strip_height, 1)
        return y, jax.tree.map(jnp.add, dkernel, dkernel_strip)

    zero = lax.optimization_barrier(make_dependent_zero(lax.optimization_barrier(x)))
    y_aval, dkernel_aval = run_strip.eval_shape(0)
    y = jax.tree.map(lambda y: jnp.full((y.shape[0], padded_height, *y.shape[2:]), zero), y_aval)
    dkernel = jax.tree.map(lambda aval: jnp.full(aval.shape, zero), dkernel_aval)
    y, dkernel = lax.fori_loop(0, strip_count, add_strip, lax.optimization_barrier((y, dkernel)))
    return None if y is None else y[:, :height], dkernel
