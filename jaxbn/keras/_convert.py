"""Converts a Keras model in place: each norm gets jaxbn's class, and each model fused methods."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import jax
import keras

from jaxbn._adapters.conversion import Conversion, report_unconverted
from jaxbn._fusion.fuse import call_fused
from jaxbn._layers.dispatch import emit_primitive
from jaxbn._utils import paths
from jaxbn.keras import _models, _private_api
from jaxbn.keras._layer import BatchNormalization, configure_layer, validate_layer_options


def convert[Model: keras.Layer](
    model: Model, *, where: paths.Where = None, **options: Any
) -> Model:
    """Runs the batch norms of `model` on jaxbn, and fuses `fit`, `evaluate` and `predict`.

    It changes `model` in place and returns it. The weights stay as they are. A norm that cannot be
    converted is reported: with an error if `options` apply to it, and otherwise with a warning.

    Args:
        model: any model or layer, compiled or not.
        where: which norms get the options: a pattern such as `"backbone/*"`, a list of
            patterns, or a function of such a path. The default is all.
        **options: `momentum`, `epsilon` and the keywords that `BatchNormalization` adds to
            Keras's, such as `frozen=True` or `adapt=`. They override the model's own.

    >>> import keras
    >>> layer = jaxbn.keras.convert(keras.layers.BatchNormalization())
    >>> print(layer(jnp.array([[10001.0], [10003.0]]), training=True).round(2).ravel())
    [-1.  1.]
    """
    _models.require_model(model)
    conversion = Conversion(where, options)
    layers, norms = _models.find_layers(model), _models.find_norms(model)
    if options and (unbuilt := [layer.name for layer in layers.values() if _can_add_layers(layer)]):
        raise ValueError(
            f"the options cannot reach layers that the build method of {unbuilt[0]} may create. "
            "Call the model on a batch before convert."
        )
    unconverted = [path for path, layer in layers.items() if _has_own_statistics(layer)]
    selected = [norm for path, norm in norms.items() if conversion.get_options(path)]
    for norm in selected:
        validate_layer_options(norm, options)
    conversion.check_layers("Keras", list(norms), unconverted)

    _convert_norms(model)
    for norm in selected:
        configure_layer(norm, options)
        norm.has_unsaved_options = bool(norm.extra_options)
    for layer in layers.values():
        if isinstance(layer, keras.Model):
            # A custom `train_step` may call either, also on a nested model.
            for name in ("compute_loss_and_updates", "stateless_call"):
                setattr(layer, name, MethodType(_make_fused_method(name), layer))
            layer.train_function = layer.test_function = layer.predict_function = None
            _private_api.keep_variables_attached(layer)
    return model


def _can_add_layers(layer: keras.Layer) -> bool:
    package = type(layer).build.__module__.partition(".")[0]
    return not layer.built and package not in ("keras", "jaxbn")


def _has_own_statistics(layer: keras.Layer) -> bool:
    """Whether a layer of the user's, which is no `BatchNormalization`, looks like a batch norm."""
    is_known = isinstance(layer, keras.layers.BatchNormalization | keras.layers.Normalization)
    names = (variable.name for variable in _models.get_own_state(layer) if variable.shape)
    return not is_known and any(map(paths.is_statistic_name, names))


def _convert_norms(model: keras.Layer) -> None:
    for norm in _models.find_norms(model).values():
        if not isinstance(norm, BatchNormalization):
            norm.__class__ = _make_converted_class(type(norm))
            configure_layer(norm, {})


@functools.cache
def _make_converted_class(base: Any) -> type:
    """Returns a class in which `base`'s calls of `super().call` reach jaxbn's layer."""
    if base is keras.layers.BatchNormalization:
        return BatchNormalization

    class Marker(BatchNormalization):
        def call(self, *args: Any, **kwargs: Any) -> jax.Array:
            self.has_called_jaxbn = True
            return super().call(*args, **kwargs)

    @functools.wraps(base.call)
    def call(self: Any, *args: Any, **kwargs: Any) -> object:
        self.has_called_jaxbn = False
        outputs = super(converted_class, self).call(*args, **kwargs)
        if not self.has_called_jaxbn:
            report_unconverted("Keras", {self.name: self.extra_options})
        return outputs

    # Keras saves and clones a layer by its `__class__`, which must be one that it can find again.
    namespace = {"call": call, "__class__": property(lambda _: base)}
    converted_class: Any = type(base.__name__, (base, Marker), namespace)
    return converted_class


@functools.cache
def _make_fused_method(name: str) -> Callable[..., object]:
    """Returns a method that is `fuse` of the model's own, but never warns that nothing changed."""

    @functools.wraps(getattr(keras.Model, name))
    def call_method(model: keras.Model, *args: object, **kwargs: object) -> object:
        _convert_norms(model)  # `build` or `add` may have created some since `convert`.
        call = functools.partial(getattr(type(model), name), model, *args, **kwargs)
        if emit_primitive.value:  # An enclosing `fuse` must see the original operations.
            return call()
        try:
            (outputs, masks), _ = call_fused(functools.partial(_return_masks, call))
        except Exception:
            _private_api.clear_pending_losses(model)
            raise
        for output, mask in zip(jax.tree.leaves(outputs), masks, strict=True):
            if mask is not None:
                _private_api.set_mask(output, mask)
        return outputs

    return call_method


def _return_masks(call: Callable[[], object]) -> tuple[object, list[Any]]:
    """Keras attaches a mask to an array's identity, and `fuse` returns new arrays."""
    outputs = call()
    return outputs, list(map(_private_api.get_mask, jax.tree.leaves(outputs)))
