"""A depthwise convolution, as a sum of shifted copies of x times their weights.

XLA compiles that sum into one vectorized loop, and its own convolution into a far slower one.
"""

import math
from functools import partial, reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbn._kernels.cpu import blocked_sums
from jaxbn._kernels.window import Window, compute_weighted_sum

MAX_TAPS_PER_STEP = 13  # One loop over more taps is slower than several.
MAX_SUMS_PER_STEP = 9  # XLA does not vectorize a loop with many more sums.
MAX_UNPADDED_READS = 3  # If each input is read more often, a padded copy of x is faster.


def forward(window: Window, x: Array, kernel: Array) -> Array:
    offsets = window.offsets
    read_count = len(offsets) / math.prod(window.strides)
    if read_count <= MAX_UNPADDED_READS and not window.has_input_dilation:
        read_tap = partial(window.slice_and_pad_tap, lax.optimization_barrier(x))
    else:
        read_tap = partial(window.slice_tap, lax.optimization_barrier(window.pad_input(x)))
    kernel = lax.optimization_barrier(kernel)  # A transposed one would be read with strides.
    weights = jnp.unstack(kernel.reshape(len(offsets), *[1] * (x.ndim - 1), -1))
    steps = np.array_split(range(len(offsets)), math.ceil(len(offsets) / MAX_TAPS_PER_STEP))
    totals = (
        compute_weighted_sum(map(read_tap, offsets[taps]), (weights[tap] for tap in taps))
        for taps in steps
    )
    return reduce(lambda y, total: lax.optimization_barrier(y) + total, totals)


def compute_kernel_gradient(window: Window, x: Array, kernel: Array, dy: Array) -> Array:
    def compute_tap_gradients(*shifted: Array) -> Array:
        terms = [tap_input * dy for tap_input in shifted]
        return jnp.stack(blocked_sums.sum_terms(terms, tuple(range(x.ndim - 1)), 1))

    return window.map_over_taps(x, compute_tap_gradients, MAX_SUMS_PER_STEP)
