"""Builds the network families with Keras's functional API."""

from collections.abc import Callable
from typing import Any

import keras
from keras import layers

from ._families import LayerBuilder, Tensor


class _KerasBuilder(LayerBuilder):
    def apply_conv(
        self, x: Tensor, width: int, kernel_size: int = 1, stride: int = 1, groups: int = 1
    ) -> Tensor:
        layer_class = layers.Conv2D if x.ndim == 4 else layers.Conv1D
        return layer_class(width, kernel_size, stride, "same", groups=groups, use_bias=False)(x)

    def apply_dense(self, x: Tensor, width: int) -> Tensor:
        return layers.Dense(width)(x)

    def apply_norm(self, x: Tensor) -> Tensor:
        return layers.BatchNormalization()(x)

    def apply_activation(self, x: Tensor, name: str = "relu") -> Tensor:
        return layers.Activation(name)(x)

    def apply_max_pool(self, x: Tensor, kernel_size: int) -> Tensor:
        return layers.MaxPooling2D(kernel_size, 2, "same")(x)

    def apply_average_pool(self, x: Tensor) -> Tensor:
        return layers.AveragePooling2D(2)(x)

    def apply_upsampling(self, x: Tensor) -> Tensor:
        return layers.UpSampling2D()(x)

    def apply_global_pool(self, x: Tensor, keepdims: bool = False) -> Tensor:
        return layers.GlobalAveragePooling2D(keepdims=keepdims)(x)

    def concatenate_channels(self, *tensors: Tensor) -> Tensor:
        return layers.Concatenate()(list(tensors))

    def count_channels(self, x: Tensor) -> int:
        return x.shape[-1]


def build_network(network_fn: Callable[..., Tensor], input_shape: tuple[int, ...]) -> Any:
    """Returns a model whose output is probabilities, as in Keras's applications."""
    x = keras.Input(input_shape)
    return keras.Model(x, layers.Softmax(dtype="float32")(network_fn(_KerasBuilder(), x)))
