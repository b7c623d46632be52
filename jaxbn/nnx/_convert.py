"""Converts an NNX model, by replacing the class of each Flax `BatchNorm` with jaxbn's."""

import inspect
from typing import Any

from flax import nnx

from jaxbn._adapters import flax_models
from jaxbn._adapters.conversion import Conversion, make_converted_class
from jaxbn._adapters.layers import resolve_frozen
from jaxbn._adapters.options import EXTRA_DEFAULTS
from jaxbn._utils import paths
from jaxbn.nnx._layers import LSTM, BatchNorm, OnlineNorm, StepNorm, configure_layer, copy_module
from jaxbn.nnx._tools import describe_state


def convert[Model: nnx.Module](model: Model, *, where: paths.Where = None, **options: Any) -> Model:
    """Returns a copy of `model`, with the same variables, whose batch norms run on jaxbn.

    A norm that cannot be converted is reported: with an error if `options` apply to it, and
    otherwise with a warning.

    Args:
        model: any module.
        where: which norms get the options: a pattern such as `"backbone/*"`, a list of
            patterns, or a function of such a path. The default is all.
        **options: any of `BatchNorm`'s options that keep its variables, such as `frozen=True`,
            `renorm=` or `adapt=`. They override the model's own.

    >>> layer = jaxbn.nnx.convert(nnx.BatchNorm(1, rngs=nnx.Rngs(0)))
    >>> print(layer(jnp.array([[10001.0], [10003.0]])).round(3).ravel())
    [-1.  1.]
    """
    flax_models.require_model(model, nnx.Module, "nnx")
    conversion, converted = Conversion(where, options), copy_module(model)
    modules: dict[str, Any] = {paths.join_path(p): m for p, m in nnx.iter_modules(converted)}
    flax_method = vars(nnx.BatchNorm)["__call__"]
    for module in modules.values():
        if inspect.getattr_static(type(module), "__call__", None) is flax_method:
            object.__setattr__(module, "__class__", make_converted_class(type(module), BatchNorm))
            configure_layer(module, EXTRA_DEFAULTS)
    layers = {p: m for p, m in modules.items() if isinstance(m, BatchNorm | OnlineNorm | LSTM)}
    unconverted = [
        path
        for path in flax_models.find_layer_paths(describe_state(nnx.state(converted)))
        if path not in layers and not isinstance(modules.get(path), StepNorm)
    ]
    conversion.check_layers("Flax", list(layers), unconverted)
    for path, layer in layers.items():
        if isinstance(layer, BatchNorm):
            configure_layer(layer, conversion.get_options(path))
        else:
            layer.frozen = resolve_frozen(conversion.get_options(path), path, layer)
    return converted
