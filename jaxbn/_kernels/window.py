"""Sliding-window geometry for arrays of shape (batch, *positions, channels).

A tap is one spatial element of the kernel.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

Sizes = tuple[int, ...]


class Window(NamedTuple):
    """A kernel's size, strides, dilation and padding, with one entry per spatial axis."""

    taps: Sizes
    strides: Sizes
    dilation: Sizes
    padding: tuple[tuple[int, int, int], ...]  # (before, after, interior), as in `lax.pad`.

    @property
    def offsets(self) -> np.ndarray:
        """Each tap's offset from the window's origin: one row per tap, in row-major order."""
        taps = np.array([*itertools.product(*map(range, self.taps))], np.int32)
        return taps * np.array(self.dilation, np.int32)

    @property
    def dilated_sizes(self) -> list[int]:
        return [(n - 1) * step + 1 for n, step in zip(self.taps, self.dilation, strict=True)]

    @property
    def has_input_dilation(self) -> bool:
        """Whether the input has interior padding, as in a transposed convolution."""
        return any(interior for _, _, interior in self.padding)

    def count_outputs(self, x_shape: Sizes) -> Sizes:
        """Returns the number of windows along each spatial axis of x."""
        axes = zip(x_shape[1:-1], self.dilated_sizes, self.strides, self.padding, strict=True)
        return tuple(
            (before + (size - 1) * (interior + 1) + 1 + after - dilated_size) // stride + 1
            for size, dilated_size, stride, (before, after, interior) in axes
        )

    def pad_input(self, x: Array, fill: float = 0) -> Array:
        return lax.pad(x, x.dtype.type(fill), [(0, 0, 0), *self.padding, (0, 0, 0)])

    def slice_tap(self, padded: Array, offset: Array | np.ndarray) -> Array:
        """Returns the input element that the tap at `offset` reads, for every output position."""
        batch, *positions, channels = padded.shape
        slice_sizes = (
            n - dilated_size + 1
            for n, dilated_size in zip(positions, self.dilated_sizes, strict=True)
        )
        sizes, strides, zero = (batch, *slice_sizes, channels), (1, *self.strides, 1), np.int32(0)
        if isinstance(offset, Array):
            starts = zero, *offset, zero
            part = lax.dynamic_slice(padded, starts, sizes, allow_negative_indices=False)
            return lax.slice(part, (0,) * part.ndim, sizes, strides)
        starts = 0, *offset.tolist(), 0
        return lax.slice(padded, starts, list(map(operator.add, starts, sizes)), strides)

    def slice_and_pad_tap(self, x: Array, offset: np.ndarray) -> Array:
        """`slice_tap` with no padded copy of x. The window must have no input dilation."""
        axes = zip(self.count_outputs(x.shape), self.strides, self.padding, strict=True)
        padding = []
        for axis, (output_size, stride, (before, _, _)) in enumerate(axes, 1):
            indices = offset[axis - 1] - before + stride * np.arange(output_size)
            size = x.shape[axis]
            valid = indices[(indices >= 0) & (indices < size)].tolist() or [0, -1]
            x = lax.slice_in_dim(x, valid[0], valid[-1] + 1, stride, axis)
            padding.append((int((indices < 0).sum()), int((indices >= size).sum())))
        return jnp.pad(x, [(0, 0), *padding, (0, 0)])

    def map_over_taps(self, x: Array, function: Callable[..., Array], taps_per_step: int) -> Array:
        """Calls `function` on the slices of `taps_per_step` taps at a time, and concatenates.

        The calls run in `lax.map`, so `function` is compiled only once.
        """
        padded, tap_count = lax.optimization_barrier(self.pad_input(x)), len(self.offsets)

        def apply_to_taps(offsets: Array | np.ndarray) -> Array:
            return function(*(self.slice_tap(padded, offset) for offset in offsets))

        if tap_count <= taps_per_step:
            return apply_to_taps(self.offsets)
        step_count = math.ceil(tap_count / taps_per_step)
        offsets = np.resize(
            self.offsets, (step_count, math.ceil(tap_count / step_count), len(self.taps))
        )
        return lax.collapse(lax.map(apply_to_taps, offsets), 0, 2)[:tap_count]

    def transpose_window(self, x_shape: Sizes, dy_shape: Sizes) -> "Window":
        """Returns the window of the convolution that maps ∂y to ∂x with the flipped kernel."""
        axes = zip(self.dilated_sizes, self.strides, self.padding, strict=True)
        padding = tuple(
            (dilated_size - 1 - before, 0, stride - 1)
            for dilated_size, stride, (before, *_) in axes
        )
        strides = tuple(interior + 1 for _, _, interior in self.padding)
        return Window(self.taps, strides, self.dilation, padding).pad_for_output(
            dy_shape, x_shape[1:-1]
        )

    def pad_for_output(self, x_shape: Sizes, output_sizes: Sizes) -> "Window":
        """Returns this window with the trailing padding that yields `output_sizes`."""
        axes = zip(
            x_shape[1:-1], output_sizes, self.dilated_sizes, self.strides, self.padding, strict=True
        )
        padding = (
            (
                before,
                (output_size - 1) * stride
                + dilated_size
                - before
                - (input_size - 1) * (interior + 1)
                - 1,
                interior,
            )
            for input_size, output_size, dilated_size, stride, (before, _, interior) in axes
        )
        return self._replace(padding=tuple(padding))


def compute_weighted_sum(arrays: Iterable[Array], weights: Iterable[ArrayLike]) -> Array:
    """Returns Σ array·weight as a chain of adds, which XLA compiles into one vectorized loop."""
    return functools.reduce(operator.add, map(operator.mul, arrays, weights))
