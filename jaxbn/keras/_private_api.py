"""Every use of Keras's internals, for which it has no public API.

tests/keras/test_private_api.py fails when Keras changes what they rely on.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.backend import common

from jaxbn._layers.collection import patch_method

get_mask, set_mask = common.get_keras_mask, common.set_keras_mask
get_stateless_scope = common.get_stateless_scope


def get_sublayers(layer: Any) -> list[keras.Layer]:
    """Returns the layer's direct children. Only a `Model` has a public list of them."""
    return layer._layers


def add_counter(layer: Any, name: str) -> Any:
    """Adds a float32 scalar to a layer that is built, and so is locked against new variables."""
    layer._tracker.unlock()
    counter = layer.add_weight((), "zeros", "float32", trainable=False, autocast=False, name=name)
    layer._tracker.lock()
    return counter


def keep_variables_attached(model: Any) -> None:
    """Stops `fit` from emptying the variables, which loses the weights if its first step raises.

    A jitted step donates the arrays, so they take no memory while it runs.
    """
    model._purge_model_variables = lambda **_: None


def clear_pending_losses(model: Any) -> None:
    """Drops the traced losses that `compute_loss_and_updates` leaves in the model if it raises."""
    model._losses_override.clear()


def get_call_context(layer: Any) -> Any:
    """Returns the state of the running outermost call, whose layer is its `entry_layer`."""
    return layer._get_call_context()


def override_training(
    resolve_fn: Callable[[keras.Layer, object], bool | None],
) -> contextlib.AbstractContextManager[None]:
    """While collecting, gives each outermost call the mode `resolve_fn(layer, training)`."""

    def resolve_argument(
        original_fn: Callable[..., None],
        layer: keras.Layer,
        name: str,
        call_spec: Any,
        context: Any,
        kwargs: dict[str, Any],
    ) -> None:
        if name == "training" and context.entry_layer is layer:
            arguments = call_spec.user_arguments_dict
            arguments[name] = resolve_fn(layer, arguments.get(name))
        original_fn(layer, name, call_spec, context, kwargs)

    return patch_method(keras.Layer, "_resolve_and_populate_arg", resolve_argument)


def iterate_epoch(x: object, batch_size: int | None, steps: int | None) -> Iterator[Any]:
    """Yields the batches of one epoch of `fit`, shuffled with a fixed seed if `x` is arrays."""
    from keras.src.backend.jax.trainer import JAXEpochIterator
    from keras.src.trainers.data_adapters.array_data_adapter import can_convert_arrays

    epoch = JAXEpochIterator(x, None, None, batch_size, steps, shuffle=can_convert_arrays(x))
    try:
        with epoch.catch_stop_iteration():
            for *_, iterator in epoch:
                yield next(iterator)
    except GeneratorExit:
        epoch.reset()  # Stops a `PyDataset`'s workers.
        raise
