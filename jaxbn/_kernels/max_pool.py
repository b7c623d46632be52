"""Max pooling from shifted slices of x, with a gradient that gathers where XLA's scatters.

`window` spans every axis of x. `original_op` serves other platforms and unsupported windows.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxbn._kernels.lowering import LoweringTarget, bind_single_output
from jaxbn._kernels.window import Sizes, Window


@partial(jax.jit, static_argnums=(0, 1))
def apply_max_pool(original_op: Callable[[Array], Array], window: Window, x: Array) -> Array:
    """Returns the maximum of each window."""

    def compute_cpu_maxima(_: LoweringTarget, x: Array) -> Array:
        return functools.reduce(jnp.maximum, _slice_taps(window, x, materialize=True))[0, ..., 0]

    def compute_gpu_maxima(target: LoweringTarget, x: Array) -> Array:
        return _pool_with_argmax(window, x)[0] if target.is_differentiated else original_op(x)

    on_cpu = partial(
        bind_single_output, original_op, compute_cpu_maxima, partial(_compute_cpu_gradient, window)
    )
    on_gpu = partial(
        bind_single_output, original_op, compute_gpu_maxima, partial(_compute_gpu_gradient, window)
    )
    return lax.platform_dependent(
        x,
        cpu=on_cpu,
        cuda=on_gpu if is_supported_on_gpu(window) else original_op,
        default=original_op,
    )


@partial(jax.jit, static_argnums=(0, 1))
def apply_max_pool_gradient(
    original_op: Callable[[Array, Array], Array], window: Window, dy: Array, x: Array
) -> Array:
    """Returns the pool's ∂x. `original_op` is the scatter that autodiff emits for it."""
    return lax.platform_dependent(
        dy,
        x,
        cpu=lambda dy, x: _compute_cpu_gradient(window, x, dy)[0],
        cuda=lambda dy, x: (
            _compute_gpu_gradient(window, x, dy)[0]
            if is_supported_on_gpu(window)
            else original_op(dy, x)
        ),
        default=original_op,
    )


def is_supported_on_gpu(window: Window) -> bool:
    """Bounds the number of phases in `_compute_gpu_gradient`, each of which adds compile time."""
    return not window.has_input_dilation and math.prod(window.strides) <= math.prod(window.taps)


def _slice_taps(window: Window, x: Array, materialize: bool) -> list[Array]:
    """Returns the values that each tap reads, with a unit axis at each end."""
    padded = window.pad_input(x[None, ..., None], -jnp.inf)
    padded = lax.optimization_barrier(padded) if materialize else padded
    return [window.slice_tap(padded, offset) for offset in window.offsets]


def _find_argmax(taps: Sequence[Array], dtype: DTypeLike) -> Array:
    """Returns the index of each window's first maximum. With NaN, it selects XLA's tap."""
    maximum, argmax = taps[0], jnp.zeros(taps[0].shape, dtype)
    for tap, values in enumerate(taps[1:], 1):
        is_still_maximum = maximum >= values
        maximum = jnp.where(is_still_maximum, maximum, values)
        argmax = jnp.where(is_still_maximum, argmax, tap)
    return argmax


def _compute_cpu_gradient(window: Window, x: Array, dy: Array) -> Sequence[Array]:
    """Sums ∂y over the transposed window, wherever a tap is its window's argmax."""
    argmax = _find_argmax(_slice_taps(window, x, materialize=True), jnp.int32)
    dy = dy[None, ..., None]
    transposed = window.transpose_window((1, *x.shape, 1), dy.shape)
    dy, argmax = (
        lax.optimization_barrier(transposed.pad_input(lax.optimization_barrier(array)))
        for array in (dy, argmax)
    )
    parts = (
        jnp.where(transposed.slice_tap(argmax, offset) == tap, transposed.slice_tap(dy, offset), 0)
        for tap, offset in enumerate(transposed.offsets[::-1])
    )
    return [lax.optimization_barrier(functools.reduce(lax.add, parts)[0, ..., 0])]


def _pool_with_argmax(window: Window, x: Array) -> tuple[Array, Array]:
    """Returns y and the int8 argmax from one kernel, which XLA shares between the two passes."""
    taps = _slice_taps(window, x, materialize=False)
    y, argmax = functools.reduce(jnp.maximum, taps), _find_argmax(taps, jnp.int8)
    return lax.optimization_barrier((y[0, ..., 0], argmax[0, ..., 0]))


def _compute_gpu_gradient(window: Window, x: Array, dy: Array) -> Sequence[Array]:
    """Computes ∂x for each phase (an index modulo the strides) from the taps that reach it."""
    _, argmax = _pool_with_argmax(window, x)
    dy, zero = lax.optimization_barrier(dy), dy.dtype.type(0)
    phase_shape = [-(-size // stride) for size, stride in zip(x.shape, window.strides, strict=True)]
    phases = {
        phase: jnp.zeros(phase_shape, dy.dtype)
        for phase in itertools.product(*map(range, window.strides))
    }
    for tap, offset in enumerate(window.offsets):
        shifts, phase = divmod(offset - [before for before, _, _ in window.padding], window.strides)
        axes = zip(shifts.tolist(), phase_shape, dy.shape, strict=True)
        padding = [(shift, size - shift - dy_size, 0) for shift, size, dy_size in axes]
        phases[tuple(phase.tolist())] += lax.pad(jnp.where(argmax == tap, dy, zero), zero, padding)

    def interleave_phases(prefix: Sizes) -> Array:
        if (axis := len(prefix)) == x.ndim:
            return phases[prefix]
        parts = [interleave_phases((*prefix, index)) for index in range(window.strides[axis])]
        return jnp.stack(parts, axis + 1) if len(parts) > 1 else parts[0]

    padded_shape = [size * stride for size, stride in zip(phase_shape, window.strides, strict=True)]
    dx = lax.optimization_barrier(interleave_phases(())).reshape(padded_shape)
    return [lax.slice(dx, (0,) * x.ndim, x.shape)]
