from typing import Any

from flax import nnx
from jax import lax

from jaxbn._adapters.options import widen_state
from jaxbn._core import folding
from jaxbn._core.types import Params, State
from jaxbn.nnx._layers import BatchNorm, OnlineNorm, assign_variable, copy_module, read_fields


def fold_into[Layer: (nnx.Linear, nnx.LinearGeneral, nnx.Conv, nnx.ConvTranspose)](
    layer: Layer, norm: nnx.BatchNorm
) -> Layer:
    """Returns a copy of `layer` that computes `norm(layer(x))` with the running statistics.

    It supports Flax's unmodified layer classes. `jaxbn.fuse` folds any traced computation.

    >>> rngs = nnx.Rngs(0)
    >>> conv, norm = nnx.Conv(3, 8, 3, use_bias=False, rngs=rngs), jaxbn.nnx.BatchNorm(8, rngs=rngs)
    >>> jaxbn.nnx.fold_into(conv, norm).bias.shape
    (8,)
    """
    _require_standard_layer(
        "layer", layer, nnx.Linear, nnx.LinearGeneral, nnx.Conv, nnx.ConvTranspose
    )
    if isinstance(norm, OnlineNorm):
        raise TypeError(
            "norm is an OnlineNorm, which clips outliers at inference, and a folded kernel cannot. "
            "Use jaxbn.fuse, which folds the norm and keeps the clipping, or call jaxbn.fold_into "
            "with jaxbn.State(norm.mean[...], norm.var[...]) to fold without it."
        )
    _require_standard_layer("norm", norm, BatchNorm, nnx.BatchNorm)
    if adapt := getattr(norm, "adapt", None):
        raise ValueError(
            f"norm has adapt={adapt}, so it adapts to each batch, which a folded kernel cannot. "
            "Set norm.adapt = None."
        )
    if (activation := getattr(norm, "activation", None)) is not None:
        raise ValueError(
            f"norm has activation={activation!r}, which a folded kernel cannot represent. "
            "Set norm.activation = None, and apply it after the folded layer."
        )
    if norm.axis != -1:
        raise ValueError(
            f"norm must normalize the layer's features, got axis={norm.axis}. "
            "If that is the last axis, set norm.axis = -1."
        )
    folded: Any = copy_module(layer)
    axis = -2 if getattr(layer, "transpose_kernel", False) else -1
    kernel, bias = folding.fold_into(
        layer.kernel[...],
        None if layer.bias is None else layer.bias[...],
        read_fields(norm, Params),
        widen_state(read_fields(norm, State)),
        axis=axis,
        epsilon=norm.epsilon,
    )
    assign_variable(folded.kernel, kernel)
    if folded.bias is None:  # The new bias is sharded like the kernel's output axis.
        spec = layer.kernel.get_metadata().get("out_sharding")
        axis_names = (*spec, *[None] * kernel.ndim)[: kernel.ndim] if spec else None
        metadata: dict[str, Any] = {"out_sharding": (axis_names[axis],)} if axis_names else {}
        folded.bias, folded.use_bias = nnx.data(nnx.Param(bias, **metadata)), True
    else:
        assign_variable(folded.bias, bias)
    return folded


def _require_standard_layer(argument_name: str, module: object, *layer_types: type) -> None:
    """Raises unless `module` is one of `layer_types`, with the default `__call__` and matmul."""
    layer_type = next(
        (layer_type for layer_type in layer_types if isinstance(module, layer_type)), None
    )
    if layer_type is None:
        expected = " or ".join(dict.fromkeys(layer_type.__name__ for layer_type in layer_types))
        raise TypeError(f"{argument_name} must be an NNX {expected}, got {type(module).__name__}")
    matmul_fns = (
        getattr(module, attribute, None)
        for attribute in ("dot_general", "conv_general_dilated", "dot_general_cls")
    )
    has_custom_matmul = any(
        fn not in (None, lax.dot_general, lax.conv_general_dilated) for fn in matmul_fns
    )
    if has_custom_matmul or type(module).__call__ is not layer_type.__call__:
        raise TypeError(
            f"{argument_name} is a {type(module).__name__} that computes in a way of its own (a "
            "custom __call__, dot_general or convolution), so folding could change the result. "
            "Use jaxbn.fuse, which folds only exact matches in the traced computation."
        )
