"""Network architectures, written once against `LayerBuilder` for both Flax and PyTorch."""

import abc
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

Tensor = Any
Stages = tuple[tuple[int, ...], ...]


class LayerBuilder(abc.ABC):
    """Each call applies a new layer. Padding preserves the spatial size, divided by the stride."""

    @abc.abstractmethod
    def apply_conv(
        self, x: Tensor, width: int, kernel_size: int = 1, stride: int = 1, groups: int = 1
    ) -> Tensor: ...
    @abc.abstractmethod
    def apply_dense(self, x: Tensor, width: int) -> Tensor: ...
    @abc.abstractmethod
    def apply_norm(self, x: Tensor) -> Tensor: ...
    @abc.abstractmethod
    def apply_activation(self, x: Tensor, name: str = "relu") -> Tensor: ...
    @abc.abstractmethod
    def apply_max_pool(self, x: Tensor, kernel_size: int) -> Tensor: ...
    @abc.abstractmethod
    def apply_average_pool(self, x: Tensor) -> Tensor: ...
    @abc.abstractmethod
    def apply_upsampling(self, x: Tensor) -> Tensor: ...
    @abc.abstractmethod
    def apply_global_pool(self, x: Tensor, keepdims: bool = False) -> Tensor: ...
    @abc.abstractmethod
    def concatenate_channels(self, *tensors: Tensor) -> Tensor: ...
    @abc.abstractmethod
    def count_channels(self, x: Tensor) -> int: ...

    def apply_conv_norm(
        self, x: Tensor, *conv_args: int, activation: str | None = "relu"
    ) -> Tensor:
        """Applies a convolution, a batch norm and an optional activation."""
        x = self.apply_norm(self.apply_conv(x, *conv_args))
        return self.apply_activation(x, activation) if activation else x

    def apply_stem(self, x: Tensor, width: int) -> Tensor:
        return self.apply_max_pool(self.apply_conv_norm(x, width, 7, 2), 3)

    def apply_head(self, x: Tensor) -> Tensor:
        return self.apply_dense(self.apply_global_pool(x), 1000)


def apply_resnet(
    builder: LayerBuilder,
    x: Tensor,
    stages: tuple[int, ...] = (3, 4, 6, 3),
    width: int = 64,
    groups: int = 1,
) -> Tensor:
    """Bottlenecks (He et al., 2016), or with groups, ResNeXt's (Xie et al., 2017)."""
    x = builder.apply_stem(x, width)
    for stage, block_count in enumerate(stages):
        inner_width, output_width = width * min(groups, 2) << stage, 4 * width << stage
        for block in range(block_count):
            stride = 2 if stage and not block else 1
            y = builder.apply_conv_norm(x, inner_width)
            y = builder.apply_conv_norm(y, inner_width, 3, stride, groups)
            y = builder.apply_conv_norm(y, output_width, activation=None)
            if block == 0:
                x = builder.apply_conv_norm(x, output_width, 1, stride, activation=None)
            x = builder.apply_activation(y + x)
    return builder.apply_head(x)


def apply_inverted_residuals(
    builder: LayerBuilder, x: Tensor, stages: Stages, activation: str, use_squeeze_excitation: bool
) -> Tensor:
    """MobileNetV2 (Sandler et al., 2018) and EfficientNet (Tan and Le, 2019)."""
    x = builder.apply_conv_norm(x, 32, 3, 2, activation=activation)
    for expansion, width, block_count, kernel_size, first_stride in stages:
        for block in range(block_count):
            y, stride = x, 1 if block else first_stride
            expanded_width = expansion * builder.count_channels(x)
            if expansion > 1:
                y = builder.apply_conv_norm(y, expanded_width, activation=activation)
            y = builder.apply_conv_norm(
                y, expanded_width, kernel_size, stride, expanded_width, activation=activation
            )
            if use_squeeze_excitation:
                gate = builder.apply_global_pool(y, keepdims=True)
                gate = builder.apply_conv(gate, builder.count_channels(x) // 4)
                gate = builder.apply_activation(gate, activation)
                gate = builder.apply_conv(gate, expanded_width)
                y = y * builder.apply_activation(gate, "sigmoid")
            y = builder.apply_conv_norm(y, width, activation=None)
            x = x + y if block else y
    return builder.apply_head(builder.apply_conv_norm(x, 1280, activation=activation))


# Expansion, width, blocks, kernel size and the first block's stride.
MOBILENET_STAGES = (
    (1, 16, 1, 3, 1),
    (6, 24, 2, 3, 2),
    (6, 32, 3, 3, 2),
    (6, 64, 4, 3, 2),
    (6, 96, 3, 3, 1),
)
EFFICIENTNET_STAGES = (
    (1, 16, 1, 3, 1),
    (6, 24, 2, 3, 2),
    (6, 40, 2, 5, 2),
    (6, 80, 3, 3, 2),
    (6, 112, 3, 5, 1),
)


def apply_mobilenet(
    builder: LayerBuilder,
    x: Tensor,
    stages: Stages = (*MOBILENET_STAGES, (6, 160, 3, 3, 2), (6, 320, 1, 3, 1)),
) -> Tensor:
    return apply_inverted_residuals(builder, x, stages, "relu6", False)


def apply_efficientnet(
    builder: LayerBuilder,
    x: Tensor,
    stages: Stages = (*EFFICIENTNET_STAGES, (6, 192, 4, 5, 2), (6, 320, 1, 3, 1)),
) -> Tensor:
    return apply_inverted_residuals(builder, x, stages, "silu", True)


def apply_wide_resnet(builder: LayerBuilder, x: Tensor, block_count: int = 6) -> Tensor:
    """WRN-16-4 (Zagoruyko and Komodakis, 2016), whose norms come before their convolutions."""
    x = builder.apply_conv(x, 16, 3)
    blocks = (64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1)
    for width, stride in blocks[:block_count]:
        y = builder.apply_activation(builder.apply_norm(x))
        if builder.count_channels(x) != width:
            x = builder.apply_conv(y, width, 1, stride)
        x = x + builder.apply_conv(builder.apply_conv_norm(y, width, 3, stride), width, 3)
    return builder.apply_head(builder.apply_activation(builder.apply_norm(x)))


def apply_densenet(
    builder: LayerBuilder, x: Tensor, stages: tuple[int, ...] = (4, 6, 8, 6), growth_rate: int = 32
) -> Tensor:
    """DenseNet-BC (Huang et al., 2017)."""
    x = builder.apply_stem(x, 2 * growth_rate)
    for stage, block_count in enumerate(stages):
        if stage:
            x = builder.apply_activation(builder.apply_norm(x))
            x = builder.apply_average_pool(builder.apply_conv(x, builder.count_channels(x) // 2))
        for _ in range(block_count):
            y = builder.apply_activation(builder.apply_norm(x))
            y = builder.apply_conv_norm(y, 4 * growth_rate)
            x = builder.concatenate_channels(x, builder.apply_conv(y, growth_rate, 3))
    return builder.apply_head(builder.apply_activation(builder.apply_norm(x)))


def apply_unet(builder: LayerBuilder, x: Tensor, max_width: int = 256) -> Tensor:
    """Ronneberger et al. (2015), from 32 channels to `max_width`."""

    def apply_level(x: Tensor, width: int) -> Tensor:
        x = builder.apply_conv_norm(builder.apply_conv_norm(x, width, 3), width, 3)
        if width == max_width:
            return x
        upsampled = builder.apply_upsampling(apply_level(builder.apply_max_pool(x, 2), 2 * width))
        x = builder.concatenate_channels(x, upsampled)
        return builder.apply_conv_norm(builder.apply_conv_norm(x, width, 3), width, 3)

    return builder.apply_conv(apply_level(x, 32), 8)


def apply_mlp(builder: LayerBuilder, x: Tensor, layer_count: int = 8) -> Tensor:
    for _ in range(layer_count):
        x = builder.apply_activation(builder.apply_norm(builder.apply_dense(x, 512)), "gelu")
    return builder.apply_dense(x, 10)


def apply_detector(builder: LayerBuilder, x: Tensor, stage_count: int = 4) -> Tensor:
    """A backbone of cross-stage blocks (Wang et al., 2020) with SiLU, as in YOLOv5s."""

    def apply_silu_conv(x: Tensor, *conv_args: int) -> Tensor:
        return builder.apply_conv_norm(x, *conv_args, activation="silu")

    x = apply_silu_conv(x, 32, 3, 2)
    for width, block_count in [(64, 1), (128, 2), (256, 3), (512, 1)][:stage_count]:
        x = apply_silu_conv(x, width, 3, 2)
        y = apply_silu_conv(x, width // 2)
        for _ in range(block_count):
            y = y + apply_silu_conv(apply_silu_conv(y, width // 2), width // 2, 3)
        x = apply_silu_conv(builder.concatenate_channels(y, apply_silu_conv(x, width // 2)), width)
    return builder.apply_conv(x, 255)


def apply_speech_network(builder: LayerBuilder, x: Tensor, block_count: int = 4) -> Tensor:
    """Long separable convolutions over time, as in QuartzNet (Kriman et al., 2020)."""

    def apply_separable_conv(x: Tensor, width: int, kernel_size: int, stride: int = 1) -> Tensor:
        channels = builder.count_channels(x)
        x = builder.apply_conv(x, channels, kernel_size, stride, channels)
        return builder.apply_conv_norm(x, width, activation=None)

    x = builder.apply_activation(apply_separable_conv(x, 256, 33, 2), "leaky_relu")
    for width, kernel_size in [(256, 33), (256, 39), (512, 51), (512, 87)][:block_count]:
        y = builder.apply_activation(apply_separable_conv(x, width, kernel_size), "leaky_relu")
        y = apply_separable_conv(y, width, kernel_size)
        shortcut = builder.apply_conv_norm(x, width, activation=None)
        x = builder.apply_activation(y + shortcut, "leaky_relu")
    return builder.apply_conv(x, 29)


class Family(NamedTuple):
    title: str
    network_fn: Callable[[LayerBuilder, Tensor], Tensor]
    cpu_input_shape: tuple[int, ...]  # Channels last.
    gpu_input_shape: tuple[int, ...]
    shallow_options: dict[str, Any]  # The arguments of `network_fn` that leave only a few blocks.

    def make_shallow(self) -> "Family":
        return self._replace(network_fn=partial(self.network_fn, **self.shallow_options))


apply_resnext = partial(apply_resnet, stages=(2, 2, 2, 2), groups=32)
IMAGENET_SHAPE = (256, 224, 224, 3)
FAMILIES = {
    "resnet": Family("ResNet-50", apply_resnet, (8, 224, 224, 3), IMAGENET_SHAPE, {"stages": (2,)}),
    "resnext": Family(
        "ResNeXt-26", apply_resnext, (4, 96, 96, 3), IMAGENET_SHAPE, {"stages": (2,)}
    ),
    "mobilenet": Family(
        "MobileNetV2",
        apply_mobilenet,
        (8, 160, 160, 3),
        IMAGENET_SHAPE,
        {"stages": MOBILENET_STAGES[:2]},
    ),
    "efficientnet": Family(
        "EfficientNet-B0",
        apply_efficientnet,
        (8, 160, 160, 3),
        IMAGENET_SHAPE,
        {"stages": EFFICIENTNET_STAGES[:2]},
    ),
    "wide-resnet": Family(
        "Wide ResNet", apply_wide_resnet, (32, 32, 32, 3), (512, 32, 32, 3), {"block_count": 3}
    ),
    "densenet": Family(
        "DenseNet", apply_densenet, (8, 160, 160, 3), IMAGENET_SHAPE, {"stages": (2, 1)}
    ),
    "unet": Family("U-Net", apply_unet, (4, 96, 96, 3), (32, 256, 256, 3), {"max_width": 64}),
    "mlp": Family("MLP", apply_mlp, (1024, 256), (16384, 256), {"layer_count": 3}),
    # These two were held out from jaxbn's performance tuning.
    "detector": Family(
        "Detector*", apply_detector, (4, 256, 256, 3), (32, 640, 640, 3), {"stage_count": 1}
    ),
    "speech": Family(
        "Speech*", apply_speech_network, (8, 400, 64), (64, 1600, 64), {"block_count": 2}
    ),
}
