"""A convolution with one multiplication for each weight and output position.

XLA's own convolution is fast only in the forward pass of an ungrouped layer. The other cases are
matmuls with a copy of each window's inputs (im2col).
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxbn._kernels.window import Sizes, Window

MIN_BLOCK_ROWS = 384  # Blocks of about this many rows stay in the cache.


def forward(window: Window, x: Array, kernel: Array) -> Array:
    if kernel.ndim == 2:
        return _convolve_pointwise(window, x, kernel)
    if not uses_patches(window, x, kernel):
        return _convolve_channels_last(window, x, kernel)
    patches = _copy_patches(window, x, kernel)
    weights = kernel.reshape(patches.shape[-1], len(patches), -1).swapaxes(0, 1)
    y = (patches @ weights).swapaxes(0, 1)
    return y.reshape(x.shape[0], *window.count_outputs(x.shape), -1)


def uses_patches(window: Window, x: Array, kernel: Array) -> bool:
    """Whether `forward` copies each window's inputs."""
    return kernel.shape[-2] < x.shape[-1] and not window.has_input_dilation


def compute_kernel_gradient(window: Window, x: Array, kernel: Array, dy: Array) -> Array:
    if kernel.ndim == 2:
        x = window.slice_tap(window.pad_input(x), window.offsets[0])
        return multiply_transposed(lax.collapse(x, 0, -1)[None], lax.collapse(dy, 0, -1)[None])
    patches = _copy_patches(window, x, kernel)
    by_group = dy.reshape(patches.shape[1], len(patches), -1).swapaxes(0, 1)
    return multiply_transposed(patches, lax.optimization_barrier(by_group)).swapaxes(0, 1)


def multiply_transposed(a: Array, b: Array) -> Array:
    """Returns aᵀ·b for stacks of matrices. XLA is up to twice as fast on short blocks of rows."""
    count, row_count, _ = a.shape
    block_count = 1
    if isinstance(row_count, int):
        # The partial products must stay small beside the inputs.
        min_rows = max(MIN_BLOCK_ROWS, 4 * min(a.shape[-1], b.shape[-1]))
        block_count = next(
            (n for n in range(row_count // min_rows, 1, -1) if row_count % n == 0), 1
        )
    a, b = (array.reshape(count, block_count, -1, array.shape[-1]) for array in (a, b))
    return lax.optimization_barrier(jnp.einsum("nbri,nbro->nbio", a, b)).sum(1)


def _convolve_pointwise(window: Window, x: Array, kernel: Array) -> Array:
    def multiply_by_kernel(x: Array) -> Array:
        return (lax.collapse(x, 0, -1) @ kernel).reshape(*x.shape[:-1], -1)

    def pad_and_stride(x: Array) -> Array:
        return window.slice_tap(window.pad_input(x), window.offsets[0])

    if window.has_input_dilation:
        return pad_and_stride(multiply_by_kernel(x))
    return multiply_by_kernel(pad_and_stride(x))


def _copy_patches(window: Window, x: Array, kernel: Array) -> Array:
    """Returns each window's inputs, with shape (groups, windows, taps × channels of a group)."""
    padded, channels = window.pad_input(x), kernel.shape[-2]
    by_group = jnp.moveaxis(padded.reshape(*padded.shape[:-1], -1, channels), -2, 0)
    images = lax.collapse(lax.optimization_barrier(by_group), 0, 2)
    if max(window.dilation) > 1:
        patches = jnp.stack([window.slice_tap(images, offset) for offset in window.offsets], -2)
    else:
        patches = _gather_windows(window, images, window.count_outputs(x.shape))
    return lax.optimization_barrier(patches).reshape(len(by_group), -1, kernel[..., 0].size)


def _gather_windows(window: Window, padded: Array, output_sizes: Sizes) -> Array:
    """Copies undilated windows in one loop. Each row of a window is contiguous."""
    channels, grid_shape = padded.shape[-1], (padded.shape[0], *output_sizes)
    steps = (1, *window.strides[:-1], window.strides[-1] * channels)
    starts = [lax.broadcasted_iota(jnp.int32, grid_shape, i) * step for i, step in enumerate(steps)]
    rank = len(grid_shape)
    return lax.gather(
        lax.collapse(padded, -2),
        jnp.stack(starts, -1),
        lax.GatherDimensionNumbers(tuple(range(rank, 2 * rank - 1)), (0,), tuple(range(rank))),
        (1, *window.taps[:-1], window.taps[-1] * channels),
        mode="promise_in_bounds",
    )


def _convolve_channels_last(window: Window, x: Array, kernel: Array) -> Array:
    channel_axis = x.ndim - 1
    data_layout = (0, channel_axis, *range(1, channel_axis))
    return lax.conv_general_dilated(
        x,
        kernel,
        window.strides,
        [(before, after) for before, after, _ in window.padding],
        [interior + 1 for _, _, interior in window.padding],
        window.dilation,
        lax.ConvDimensionNumbers(
            data_layout, (channel_axis, channel_axis - 1, *range(channel_axis - 1)), data_layout
        ),
        x.shape[-1] // kernel.shape[-2],
    )
