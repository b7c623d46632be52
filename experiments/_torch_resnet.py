"""A PyTorch ResNet whose structure comes from the state dict: the reference for `_resnet`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch  # pyright: ignore[reportMissingImports]
from torch.nn import functional  # pyright: ignore[reportMissingImports]


def compute_logits(weights: Mapping[str, np.ndarray], images: np.ndarray) -> np.ndarray:
    tensors = {name: torch.tensor(array) for name, array in weights.items()}

    def apply_conv_norm(x: Any, conv_prefix: str, norm_prefix: str, stride: int) -> Any:
        kernel = tensors[f"{conv_prefix}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        mean, var, scale, bias = (
            tensors[f"{norm_prefix}.{key}"]
            for key in ("running_mean", "running_var", "weight", "bias")
        )
        return functional.batch_norm(x, mean, var, scale, bias)

    x = apply_conv_norm(torch.tensor(images).permute(0, 3, 1, 2), "conv1", "bn1", 2)
    x = functional.max_pool2d(x.relu(), 3, 2, 1)
    for block in sorted(name[:8] for name in tensors if name.endswith(".conv1.weight")):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        depth, shortcut = 3 if f"{block}.conv3.weight" in tensors else 2, x
        if f"{block}.downsample.0.weight" in tensors:
            shortcut = apply_conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        for i in range(1, depth + 1):
            x = apply_conv_norm(
                x, f"{block}.conv{i}", f"{block}.bn{i}", stride if i == depth - 1 else 1
            )
            x = (x + shortcut if i == depth else x).relu()
    return functional.linear(x.mean((2, 3)), tensors["fc.weight"], tensors["fc.bias"]).numpy()
