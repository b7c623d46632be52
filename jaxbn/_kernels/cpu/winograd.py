"""Winograd's 3 × 3 convolution: 36 multiplications for a tile of 4 × 4 outputs, in place of 144.

For a tile d of x and the kernel g, those outputs are Aᵀ·[(G·g·Gᵀ) ⊙ (Bᵀ·d·B)]·A (Lavin and Gray,
2016). Summed over the input channels, each elementwise multiplication is a matmul.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbn._kernels.barriers import make_dependent_zero
from jaxbn._kernels.cpu.direct import multiply_transposed
from jaxbn._kernels.window import Sizes, Window, compute_weighted_sum

# Interpolation points, besides infinity. They halve the rounding error of the usual 0, ±1 and ±2.
POINTS = (0, 1, -1, 2, -0.5)
TILE_SIZES = (2, 3, 4)  # With larger tiles, the rounding error would approach 1e-5.
# In multiply-adds of a matmul: the time to transform an activation or a weight, and to start.
ACTIVATION_COST, WEIGHT_COST, LAUNCH_COST = 35, 18, 10_000_000


@functools.cache
def make_matrices(tile_size: int) -> tuple[np.ndarray, ...]:
    """Returns Bᵀ, G and A. G and A evaluate a polynomial at `POINTS`, and B interpolates."""
    evaluate, g, a = (
        np.vstack([np.vander(POINTS[: tile_size + 1], size, increasing=True), np.eye(size)[-1]])
        for size in (tile_size + 2, 3, tile_size)
    )
    return tuple(matrix.astype(np.float32) for matrix in (np.linalg.inv(evaluate).T, g, a))


class Winograd(NamedTuple):
    """The algorithm for one size of tile. Its two passes have the signatures of `direct`'s."""

    tile_sizes: Sizes
    is_transposed: bool  # Whether `kernel.mT` is what is stored. XLA's transposing copy is slow.

    def forward(self, window: Window, x: Array, kernel: Array) -> Array:
        bt, g, a = zip(*map(make_matrices, self.tile_sizes), strict=True)
        stored = kernel.mT if self.is_transposed else kernel
        weights = (np.kron(*g) + make_dependent_zero(x)) @ stored.reshape(9, -1)
        weights = weights.reshape(-1, *stored.shape[2:])
        tiles = self._transform_tiles(bt, window.pad_input(x))
        products = tiles @ (weights.mT if self.is_transposed else weights)
        return self._transform_products(a, products, window.count_outputs(x.shape))

    def compute_kernel_gradient(self, window: Window, x: Array, kernel: Array, dy: Array) -> Array:
        """Returns Gᵀ·[Σ (Bᵀ·d·B) ⊙ (A·∂y·Aᵀ)]·G, summed over the tiles."""
        bt, g, a = zip(*map(make_matrices, self.tile_sizes), strict=True)
        factors = self._transform_tiles(bt, window.pad_input(x)), self._transform_tiles(a, dy)
        products = multiply_transposed(*(factors[::-1] if self.is_transposed else factors))
        gradient = (np.kron(*g).T @ lax.collapse(products, 1)).reshape(3, 3, *products.shape[1:])
        return gradient.mT if self.is_transposed else gradient

    def count_temporaries(self, output_sizes: Sizes, kernel: Array) -> int:
        """Returns the number of elements in one example's transformed inputs and outputs."""
        return self._count_multiplications(output_sizes) * sum(kernel.shape[2:])

    def estimate_cost(self, batch_size: int, output_sizes: Sizes, kernel: Array) -> int:
        """Returns the time of `forward`, in multiply-adds of a matmul."""
        matrix_size = math.prod(kernel.shape[2:])
        return (
            batch_size * self._count_multiplications(output_sizes) * matrix_size
            + batch_size * self.count_temporaries(output_sizes, kernel) * ACTIVATION_COST
            + self._count_multiplications(self.tile_sizes) * matrix_size * WEIGHT_COST
            + LAUNCH_COST
        )

    def _count_multiplications(self, output_sizes: Sizes) -> int:
        pairs = zip(output_sizes, self.tile_sizes, strict=True)
        return math.prod(math.ceil(size / tile_size) * (tile_size + 2) for size, tile_size in pairs)

    def _transform_tiles(self, matrices: Sequence[np.ndarray], x: Array) -> Array:
        """Applies a matrix along each axis of each tile. Returns (products, tiles, channels)."""
        axes = list(zip(matrices, self.tile_sizes, x.shape[1:3], strict=True))
        padding = [(0, (matrix.shape[1] - size) % step) for matrix, step, size in axes]
        x = lax.optimization_barrier(jnp.pad(x, [(0, 0), *padding, (0, 0)]))
        for index, (matrix, step, _) in enumerate(axes):
            axis, width = 2 * index + 1, matrix.shape[1]  # Each pass adds a leading axis.
            length = x.shape[axis] - width + 1
            parts = [lax.slice_in_dim(x, i, i + length, step, axis) for i in range(width)]
            x = _multiply_along_new_axis(matrix, parts, index)
        return x.reshape(x.shape[0] * x.shape[1], -1, x.shape[-1])

    def _transform_products(self, a: Sequence[np.ndarray], products: Array, sizes: Sizes) -> Array:
        """Applies Aᵀ to the rows as a matmul, and to the columns in a loop that joins the tiles."""
        (tile_height, tile_width), channels = self.tile_sizes, products.shape[-1]
        row_count, column_count = (
            math.ceil(sizes[0] / tile_height),
            math.ceil(sizes[1] / tile_width),
        )
        rows = lax.optimization_barrier(a[0].T @ products.reshape(tile_height + 2, -1))
        rows = rows.reshape(tile_height, tile_width + 2, -1, column_count, channels)
        y = _multiply_along_new_axis(a[1].T, jnp.unstack(jnp.moveaxis(rows, 0, 2)), 3)
        y = y.reshape(-1, row_count * tile_height, column_count * tile_width, channels)
        return y[:, : sizes[0], : sizes[1]]


def choose_tile(
    window: Window, x: Array, kernel: Array, batch_size: int, is_transposed: bool
) -> Winograd | None:
    """Returns the algorithm with the fastest tile, or `None` if the direct form is faster."""
    is_supported = (
        (window.taps, window.strides, window.dilation) == ((3, 3), (1, 1), (1, 1))
        and not window.has_input_dilation
        and kernel.shape[2] == x.shape[-1]
    )
    if not is_supported:
        return None
    output_sizes = window.count_outputs(x.shape)
    costs: dict[Winograd | None, int] = {None: batch_size * math.prod(output_sizes) * kernel.size}
    for tile_sizes in itertools.product(TILE_SIZES, repeat=2):
        algorithm = Winograd(tile_sizes, is_transposed)
        costs[algorithm] = algorithm.estimate_cost(batch_size, output_sizes, kernel)
    return min(costs, key=costs.__getitem__)


def _multiply_along_new_axis(matrix: np.ndarray, parts: Sequence[Array], axis: int) -> Array:
    """Returns `matrix @ parts` with the rows at `axis`, as one vectorized loop."""
    parts = [lax.expand_dims(part, [axis]) for part in parts]
    other_axes = [i for i in range(parts[0].ndim) if i != axis]
    columns = (np.expand_dims(column, other_axes) for column in matrix.T)
    return lax.optimization_barrier(compute_weighted_sum(parts, columns))
