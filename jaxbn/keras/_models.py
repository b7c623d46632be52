"""Validates a Keras model, and names its layers."""

from typing import Any

import keras

from jaxbn.keras._private_api import get_sublayers


def is_jax_backend() -> bool:
    return keras.backend.backend() == "jax"


def require_jax_backend() -> None:
    if not is_jax_backend():
        raise ValueError(
            f"jaxbn.keras needs Keras's JAX backend, got {keras.backend.backend()!r}. "
            "Set KERAS_BACKEND=jax in the environment before importing Keras."
        )


def require_model(model: object) -> None:
    require_jax_backend()
    if not isinstance(model, keras.Layer):
        raise TypeError(
            f"model must be an instance of keras.Model or keras.Layer, got {model!r:.60}. "
            "For another library, use its module, such as jaxbn.nnx."
        )


def require_built(model: keras.Layer) -> None:
    if not model.built:
        raise ValueError(
            f"model ({model.name}) is not built, so it has no variables. Call it on a batch first."
        )


def find_layers(model: keras.Layer) -> dict[str, keras.Layer]:
    """Returns every layer by its path: the layer names below `model`, such as "base/stem_bn".

    A shared layer has its first path. Keras's own `path` depends on where a layer was built.
    """
    layers: dict[str, keras.Layer] = {}
    visited_ids = set()

    def visit_layer(layer: keras.Layer, path: str) -> None:
        if id(layer) in visited_ids:
            return
        visited_ids.add(id(layer))
        while path in layers:  # Only Functional and Sequential models require unique names.
            path += "_"
        layers[path] = layer
        for sublayer in get_sublayers(layer):
            visit_layer(sublayer, f"{path}/{sublayer.name}".lstrip("/"))

    visit_layer(model, "")
    return layers


def find_norms(model: keras.Layer) -> dict[str, Any]:
    layers = find_layers(model).items()
    return {k: layer for k, layer in layers if isinstance(layer, keras.layers.BatchNormalization)}


def get_own_state(layer: keras.Layer) -> list[Any]:
    """Returns the layer's non-trainable weights, without those of its sublayers."""
    nested_ids = {id(weight) for sublayer in get_sublayers(layer) for weight in sublayer.weights}
    return [weight for weight in layer.non_trainable_weights if id(weight) not in nested_ids]
