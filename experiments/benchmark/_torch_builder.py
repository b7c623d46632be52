"""Builds the network families in channels-last PyTorch, with the linen model's weights."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch  # pyright: ignore[reportMissingImports]
from torch.nn import functional  # pyright: ignore[reportMissingImports]

from ._families import LayerBuilder, Tensor


class _TorchBuilder(LayerBuilder):
    def __init__(self, layers: dict[str, Any], training: bool) -> None:
        self.layers, self.training, self.layer_counts = layers, training, collections.Counter()

    def get_next_layer(self, layer_type: str) -> Any:
        """Returns the next `layer_type`'s weights. linen numbers layers in call order."""
        self.layer_counts[layer_type] += 1
        return self.layers[f"{layer_type}_{self.layer_counts[layer_type] - 1}"]

    def apply_conv(
        self, x: Tensor, width: int, kernel_size: int = 1, stride: int = 1, groups: int = 1
    ) -> Tensor:
        convolve = functional.conv2d if x.ndim == 4 else functional.conv1d
        return convolve(
            x,
            self.get_next_layer("Conv")["kernel"].to(x.dtype),
            None,
            stride,
            kernel_size // 2,
            1,
            groups,
        )

    def apply_dense(self, x: Tensor, width: int) -> Tensor:
        layer = self.get_next_layer("Dense")
        return functional.linear(x, layer["kernel"].to(x.dtype), layer["bias"].to(x.dtype))

    def apply_norm(self, x: Tensor) -> Tensor:
        arrays = map(self.get_next_layer("BatchNorm").get, ("mean", "var", "scale", "bias"))
        return functional.batch_norm(x, *arrays, training=self.training)

    def apply_activation(self, x: Tensor, name: str = "relu") -> Tensor:
        return getattr(functional, name)(x)

    def apply_max_pool(self, x: Tensor, kernel_size: int) -> Tensor:
        padding = [(kernel_size - 1 - (n - 1) % 2) // 2 for n in x.shape[2:]]  # As Flax's "SAME".
        return functional.max_pool2d(x, kernel_size, 2, padding, ceil_mode=True)

    def apply_average_pool(self, x: Tensor) -> Tensor:
        return functional.avg_pool2d(x, 2)

    def apply_upsampling(self, x: Tensor) -> Tensor:
        return functional.interpolate(x, scale_factor=2)

    def apply_global_pool(self, x: Tensor, keepdims: bool = False) -> Tensor:
        return x.mean((2, 3), keepdim=keepdims)

    def concatenate_channels(self, *tensors: Tensor) -> Tensor:
        return torch.cat(tensors, 1)

    def count_channels(self, x: Tensor) -> int:
        return x.shape[1]


def make_network_step(
    network_fn: Callable[[LayerBuilder, Tensor], Tensor],
    variables: Any,
    images: np.ndarray,
    dtype: str,
    training: bool,
    device: str,
) -> Callable[[], Tensor]:
    """Returns a function that computes the logits and, if `training`, the loss gradients."""
    x = torch.tensor(images).to(device, getattr(torch, dtype)).movedim(-1, 1)

    def convert_weight(array: np.ndarray) -> Tensor:
        values = torch.tensor(array, device=device)
        if array.ndim == 1:
            return values
        values = values.movedim(-1, 0).contiguous().movedim(-1, 1)
        return values if training else values.to(x.dtype)

    params, state = (
        jax.tree.map(convert_weight, variables[key]) for key in ("params", "batch_stats")
    )
    layers = {name: params[name] | state.get(name, {}) for name in params}
    trainable = [leaf.requires_grad_(training) for leaf in jax.tree.leaves(params)]

    def run_step() -> Tensor:
        logits = network_fn(_TorchBuilder(layers, training), x).movedim(1, -1)
        if training:
            flat_logits = logits.flatten(0, -2).float()
            labels = torch.arange(len(flat_logits), device=device) % flat_logits.shape[1]
            torch.autograd.grad(functional.cross_entropy(flat_logits, labels), trainable)
        return logits

    return run_step
