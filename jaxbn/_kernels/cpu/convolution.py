"""Convolutions on CPU: layout conversion, and the choice of depthwise, direct or Winograd."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbn._core.types import get_compute_dtype
from jaxbn._kernels.cpu import depthwise, direct, strips, winograd
from jaxbn._kernels.lowering import LoweringTarget, bind_custom_lowering, bind_single_output
from jaxbn._kernels.window import Window

# The elements in a strip's temporary arrays. Each strip reads the whole kernel, so with a large
# kernel the limit grows.
MAX_TEMPORARIES, TEMPORARIES_PER_WEIGHT = 2_000_000, 8
# With fewer inputs, XLA's 1 × 1 convolution is as fast as a matmul. At inference it also saves
# memory, because the activation can overwrite its result.
MIN_INFERENCE_MATMUL_CHANNELS = 32


class ConvolutionSpec(NamedTuple):
    """A convolution or dense layer, with its CPU forward and backward passes."""

    original_op: Callable[[Array, Array], Array]
    window: Window
    # Permutations to (batch, *positions, channels), and for the kernel to (*taps, inputs, outputs).
    x_order: tuple[int, ...]
    kernel_order: tuple[int, ...]
    y_order: tuple[int, ...]
    dtype: np.dtype  # The dtype of y.
    precision: lax.PrecisionLike

    def _to_canonical_layout(
        self, x: Array, kernel: Array, min_matmul_channels: int = 1
    ) -> tuple[Array, Array]:
        """Transposes x and the kernel to the canonical layout, and casts to the compute dtype."""
        compute_dtype = get_compute_dtype(self.dtype, x.dtype)
        x, kernel = x.transpose(self.x_order), kernel.transpose(self.kernel_order)
        if kernel.shape[-2] == 1 < x.shape[-1]:  # Depthwise, with any channel multiplier.
            x = x.repeat(kernel.shape[-1] // x.shape[-1], -1)
        if (
            kernel.shape[-2] == x.shape[-1] >= min_matmul_channels
            and math.prod(self.window.taps) == 1
        ):
            kernel = kernel.reshape(kernel.shape[-2:])  # A pointwise convolution is a matmul.
        return x.astype(compute_dtype), kernel.astype(compute_dtype)

    def forward(self, target: LoweringTarget, x: Array, kernel: Array) -> Array:
        min_channels = 1 if target.is_differentiated else MIN_INFERENCE_MATMUL_CHANNELS
        y, _ = self._convolve(self.window, *self._to_canonical_layout(x, kernel, min_channels))
        return y.astype(self.dtype).transpose(np.argsort(self.y_order))

    def backward(self, x: Array, kernel: Array, dy: Array) -> Sequence[Array]:
        (x, kernel), to_original_layout = jax.vjp(self._to_canonical_layout, x, kernel)
        dy = lax.optimization_barrier(dy.transpose(self.y_order).astype(x.dtype))
        # ∂x is a convolution of ∂y. With x as cotangent, its kernel gradient is ∂kernel flipped.
        transposed = self.window.transpose_window(x.shape, dy.shape)
        convolve_dy = partial(
            self._convolve, transposed, dy, _flip_kernel(kernel, x), is_transposed=True
        )
        # Then both gradients share the copies of ∂y, which is cheaper unless x is much narrower.
        is_shared = (
            kernel.ndim > 2
            and not (_is_depthwise(x, kernel) or transposed.has_input_dilation)
            and (dy.shape[-1] <= 2 * x.shape[-1] or self.window.has_input_dilation)
        )
        if is_shared:
            dx, flipped_gradient = convolve_dy(dy=x)
            return to_original_layout((dx, _flip_kernel(flipped_gradient, dy)))
        _, dkernel = self._convolve(self.window, x, kernel, dy, returns_y=False)
        return to_original_layout((convolve_dy()[0], dkernel))

    def _convolve(
        self,
        window: Window,
        x: Array,
        kernel: Array,
        dy: Array | None = None,
        *,
        returns_y: bool = True,
        is_transposed: bool = False,
    ) -> strips.Results:
        """Returns y, and with `dy` also ∂kernel, by the fastest algorithm for these shapes."""
        batch_size = x.shape[0] if isinstance(x.shape[0], int) else 1
        output_sizes, tile_height, temporary_count = window.count_outputs(x.shape), 1, 0
        # Winograd's rounding error depends on a whole tile, even on inputs with zero weights.
        is_exact = x.dtype.itemsize > 4 or lax.Precision.HIGHEST in jax.tree.leaves(self.precision)
        if _is_depthwise(x, kernel):
            algorithm = depthwise
        elif not is_exact and (
            algorithm := winograd.choose_tile(window, x, kernel, batch_size, is_transposed)
        ):
            tile_height = algorithm.tile_sizes[0]
            temporary_count = algorithm.count_temporaries(output_sizes, kernel)
        else:
            algorithm = direct
            if kernel.ndim > 2 and (dy is not None or direct.uses_patches(window, x, kernel)):
                temporary_count = math.prod((*output_sizes, *window.taps, x.shape[-1]))

        def convolve_strip(window: Window, x: Array, dy: Array | None) -> strips.Results:
            y = algorithm.forward(window, x, kernel) if returns_y else None
            if dy is None:
                return y, None
            return y, algorithm.compute_kernel_gradient(window, x, kernel, dy).reshape(kernel.shape)

        limit = max(MAX_TEMPORARIES, TEMPORARIES_PER_WEIGHT * kernel.size)
        if batch_size * temporary_count <= limit:
            return convolve_strip(window, x, dy)
        min_strip_count = batch_size * temporary_count / limit
        strip_height = strips.choose_strip_height(output_sizes[0], min_strip_count, tile_height)
        return strips.map_over_strips(convolve_strip, window, x, dy, strip_height)


def _is_depthwise(x: Array, kernel: Array) -> bool:
    return kernel.shape[-2:] == (1, x.shape[-1])


def _flip_kernel(kernel: Array, x: Array) -> Array:
    """Reverses the kernel's spatial axes, and swaps the input and output channels of each group."""
    *taps, input_channels, _ = kernel.shape
    kernel, group_count = jnp.flip(kernel, range(len(taps))), x.shape[-1] // input_channels
    if group_count == 1:
        return kernel.mT
    by_group = kernel.reshape(*taps, input_channels, group_count, -1)
    return by_group.swapaxes(-1, -3).reshape(*taps, -1, x.shape[-1])


@partial(jax.jit, static_argnums=0)
def apply_convolution(spec: ConvolutionSpec, x: Array, kernel: Array) -> Array:
    """Runs the fastest algorithm on CPU, and `spec.original_op` on other platforms."""

    def convolve_on_cpu(x: Array, kernel: Array) -> Array:
        functions = spec.original_op, spec.forward, spec.backward
        y = bind_single_output(*functions, x, kernel, batch_axes=(spec.x_order[0], spec.y_order[0]))
        # A `jax.checkpoint` policy cannot see inside the primitive, so expose a `dot_general` with
        # 1, which XLA removes. Policies treat a convolution like a `dot_general` with batch
        # dimensions.
        batch_axes = () if kernel.ndim == 2 else (0,)
        one = np.ones((1,) * len(batch_axes), y.dtype)
        return lax.dot_general(y[None], one, (((), ()), (batch_axes, batch_axes)), spec.precision)[
            0
        ]

    return lax.platform_dependent(x, kernel, cpu=convolve_on_cpu, default=spec.original_op)


@partial(jax.jit, static_argnums=0)
def apply_kernel_gradient(spec: ConvolutionSpec, x: Array, dy: Array) -> Array:
    """Returns ∂kernel of `spec`. Here `spec.original_op` is autodiff's convolution of x with ∂y."""

    def forward(_: LoweringTarget, x: Array, dy: Array) -> Sequence[Array]:
        kernel = jnp.zeros_like(jax.eval_shape(spec.original_op, x, dy))
        return spec.backward(x, kernel, dy)[1:]

    def convolve_on_cpu(x: Array, dy: Array) -> Array:
        return bind_custom_lowering(lambda *a: [spec.original_op(*a)], x, dy, forward=forward)[0]

    return lax.platform_dependent(x, dy, cpu=convolve_on_cpu, default=spec.original_op)
