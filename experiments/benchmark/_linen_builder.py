"""Builds the network families in linen, with Flax's `BatchNorm`."""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._families import LayerBuilder


class Network(nn.Module):
    network_fn: Callable[[LayerBuilder, Array], Array]
    training: bool = False
    dtype: Any = jnp.float32
    has_norm: bool = True

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return self.network_fn(
            LinenBuilder(self.training, self.dtype, self.has_norm), x.astype(self.dtype)
        )


@dataclasses.dataclass
class LinenBuilder(LayerBuilder):
    training: bool
    dtype: Any
    has_norm: bool

    def apply_conv(
        self, x: Array, width: int, kernel_size: int = 1, stride: int = 1, groups: int = 1
    ) -> Array:
        options = {"feature_group_count": groups, "use_bias": False, "dtype": self.dtype}
        return nn.Conv(width, (kernel_size,) * (x.ndim - 2), stride, kernel_size // 2, **options)(x)

    def apply_dense(self, x: Array, width: int) -> Array:
        return nn.Dense(width, dtype=self.dtype)(x)

    def apply_norm(self, x: Array) -> Array:
        return nn.BatchNorm(not self.training, dtype=self.dtype)(x) if self.has_norm else x

    def apply_activation(self, x: Array, name: str = "relu") -> Array:
        return apply_named_activation(x, name)

    def apply_max_pool(self, x: Array, kernel_size: int) -> Array:
        return nn.max_pool(
            x, window_shape=(kernel_size, kernel_size), strides=(2, 2), padding="SAME"
        )

    def apply_average_pool(self, x: Array) -> Array:
        return nn.avg_pool(x, window_shape=(2, 2), strides=(2, 2))

    def apply_upsampling(self, x: Array) -> Array:
        return x.repeat(2, 1).repeat(2, 2)

    def apply_global_pool(self, x: Array, keepdims: bool = False) -> Array:
        return x.mean((1, 2), keepdims=keepdims)

    def concatenate_channels(self, *tensors: Array) -> Array:
        return jnp.concatenate(tensors, -1)

    def count_channels(self, x: Array) -> int:
        return x.shape[-1]


def apply_named_activation(x: Array, name: str) -> Array:
    # PyTorch's GELU is the exact one.
    return jax.nn.gelu(x, approximate=False) if name == "gelu" else getattr(jax.nn, name)(x)


def sample_variables(model: nn.Module, x: Any) -> Any:
    """Samples with NumPy, to avoid compilation. No statistic keeps its initial value of 0 or 1."""

    def sample_leaf(path: Any, aval: Any) -> Array:
        rng = np.random.default_rng(zlib.crc32(str(path).encode()))
        values = rng.standard_normal(aval.shape, np.float32)
        if aval.ndim > 1:
            return jnp.asarray(values / np.float32(np.prod(aval.shape[:-1]) ** 0.5))
        is_positive = path[-1].key in ("var", "scale")
        return jnp.asarray(1 + np.tanh(values) / 5 if is_positive else values / 5)

    return jax.tree.map_with_path(sample_leaf, jax.eval_shape(model.init, jax.random.key(0), x))
