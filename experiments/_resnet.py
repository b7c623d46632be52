"""ResNet-18 and ResNet-50 (He et al., 2016) in NNX, laid out as in torchvision and timm."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

import jaxbn

BLOCK_COUNTS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}


class ConvNorm(nnx.Module):
    """A convolution and its batch norm. `prefixes` locates both in a PyTorch state dict.

    `spec` is `(in_features, out_features, kernel_size, stride)`.
    """

    def __init__(
        self, prefixes: tuple[str, str], spec: tuple[int, int, int, int], rngs: nnx.Rngs
    ) -> None:
        in_features, out_features, kernel_size, stride = spec
        self.prefixes = prefixes
        self.conv = nnx.Conv(
            in_features,
            out_features,
            (kernel_size, kernel_size),
            stride,
            padding=kernel_size // 2,
            use_bias=False,
            rngs=rngs,
        )
        self.norm = jaxbn.nnx.BatchNorm(out_features, momentum=0.9, rngs=rngs)

    def __call__(self, x: Array, residual: Array | None = None, relu: bool = True) -> Array:
        x = self.norm(self.conv(x))
        x = x if residual is None else x + residual
        return nnx.relu(x) if relu else x


class ResidualBlock(nnx.Module):
    def __init__(self, prefix: str, specs: list[Any], rngs: nnx.Rngs) -> None:
        self.layers = nnx.List(
            ConvNorm((f"{prefix}.conv{i}", f"{prefix}.bn{i}"), spec, rngs)
            for i, spec in enumerate(specs, 1)
        )
        in_features = specs[0][0]
        out_features = specs[-1][1]
        stride = max(spec[3] for spec in specs)
        prefixes = f"{prefix}.downsample.0", f"{prefix}.downsample.1"
        changes_shape = in_features != out_features or stride > 1
        self.projection = (
            ConvNorm(prefixes, (in_features, out_features, 1, stride), rngs)
            if changes_shape
            else None
        )

    def __call__(self, x: Array) -> Array:
        residual = x if self.projection is None else self.projection(x, relu=False)
        *inner_layers, last_layer = self.layers
        for layer in inner_layers:
            x = layer(x)
        return last_layer(x, residual)


class ResNet(nnx.Module):
    def __init__(self, depth: int, rngs: nnx.Rngs) -> None:
        self.stem = ConvNorm(("conv1", "bn1"), (3, 64, 7, 2), rngs)
        self.blocks = nnx.List()
        in_features = 64
        for stage, block_count in enumerate(BLOCK_COUNTS[depth]):
            for index in range(block_count):
                width, stride = 64 << stage, 2 if stage and not index else 1
                specs = [(in_features, width, 3, stride), (width, width, 3, 1)]
                if depth == 50:
                    specs = [
                        (in_features, width, 1, 1),
                        (width, width, 3, stride),
                        (width, 4 * width, 1, 1),
                    ]
                self.blocks.append(ResidualBlock(f"layer{stage + 1}.{index}", specs, rngs))
                in_features = specs[-1][1]
        self.head = nnx.Linear(in_features, 1000, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        padding: Any = ((1, 1), (1, 1))
        x = nnx.max_pool(self.stem(x), (3, 3), (2, 2), padding)
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((1, 2)))


def list_conv_norms(model: ResNet) -> list[ConvNorm]:
    return [module for _, module in nnx.iter_modules(model) if isinstance(module, ConvNorm)]


def from_torch(weights: Mapping[str, np.ndarray]) -> ResNet:
    """Builds a ResNet in inference mode from a PyTorch state dict."""
    depth = 50 if "layer1.0.conv3.weight" in weights else 18
    model = nnx.eval_shape(lambda: ResNet(depth, nnx.Rngs(0)))
    for layer in list_conv_norms(model):
        conv_prefix, norm_prefix = layer.prefixes
        layer.conv.kernel.set_value(
            jnp.asarray(weights[f"{conv_prefix}.weight"].transpose(2, 3, 1, 0))
        )
        params, state = jaxbn.from_torch(weights, norm_prefix)
        nnx.update(layer.norm, params._asdict() | state._asdict())
    nnx.update(
        model.head,
        {"kernel": jnp.asarray(weights["fc.weight"].T), "bias": jnp.asarray(weights["fc.bias"])},
    )
    model.eval()
    return model
