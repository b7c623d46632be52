"""jaxbn's Keras layer, and how it is saved."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import keras
from jax import Array

from jaxbn._adapters import layers
from jaxbn._adapters import options as conventions
from jaxbn._core import schedules
from jaxbn._core.types import Params, Renorm, State, init
from jaxbn._layers import standard
from jaxbn.keras._models import require_jax_backend
from jaxbn.keras._private_api import add_counter
from jaxbn.keras._renorm import apply_renorm

_EXTRA_NAMES = (*conventions.EXTRA_DEFAULTS, "axis_name", "axis_index_groups")
_VARIABLE_NAMES = {"mean": "moving_mean", "var": "moving_variance"}

_CONSTRUCTOR_OPTIONS = "axis", "dtype"


@keras.saving.register_keras_serializable("jaxbn")
class BatchNormalization(keras.layers.BatchNormalization):
    """`keras.layers.BatchNormalization`, with the same variables, computed by `batch_norm`.

    It takes Keras's arguments, and these keywords:

    Args:
        frozen: always use the moving statistics, and never update them. γ and β still learn.
        unbiased, ghost_size, adapt, implementation, axis_name, axis_index_groups: as in
            `jaxbn.batch_norm`.
        activation: a function, or the name of one of Keras's.
        renorm: `True` for Keras's rule and variables, or a `jaxbn.Renorm` for jaxbn's.
        synchronized: has no effect. Under `keras.distribution`, statistics span all devices.

    `momentum` and `renorm` may be functions of the step. The layer then counts its training calls
    in one more weight, `steps`.

    >>> layer = jaxbn.keras.BatchNormalization(momentum=0.5)
    >>> print(layer(jnp.array([[10001.0], [10003.0]]), training=True).round(2).ravel())
    [-1.  1.]
    >>> print(layer.moving_mean.numpy())
    [5001.]
    """

    # `convert` changes a layer's class without calling `__init__`, so these are the defaults.
    extra_options: Mapping[str, Any] = {}  # The options that Keras's layer cannot represent.
    has_unsaved_options = False  # Whether `convert` has set options that no config contains.
    steps: Any = None

    def __init__(self, axis: int = -1, momentum: Any = 0.99, *args: Any, **kwargs: Any) -> None:
        require_jax_backend()
        options = {name: kwargs.pop(name) for name in _EXTRA_NAMES if name in kwargs}
        if isinstance(options.get("renorm"), bool):
            kwargs["renorm"] = options.pop("renorm")
        if callable(momentum):
            options["momentum"], momentum = momentum, 0.99
        synchronized = kwargs.pop("synchronized", False)
        super().__init__(axis, momentum, *args, **kwargs)
        self.synchronized = synchronized
        validate_layer_options(self, options)
        configure_layer(self, options)

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        super().build(input_shape)
        _update_counter(self)

    def call(self, inputs: Array, training: bool | None = None, mask: Array | None = None) -> Array:
        params, x, options = read_call_arguments(self, inputs, mask)
        if not training and options["adapt"] is None:
            options["mask"] = None  # It would prevent folding, and only statistics need it.
        arrays = (getattr(self, name).value for name in _VARIABLE_NAMES.values())
        state = conventions.widen_state(State(*arrays))
        if self.renorm and training and not options["frozen"]:
            del options["frozen"]
            return apply_renorm(self, params, state, x, options)
        step_count = None if self.steps is None else self.steps.value
        y, updates = layers.apply_batch_norm(params, state, step_count, x, bool(training), options)
        for name, value in updates.items():
            getattr(self, _VARIABLE_NAMES.get(name, name)).assign(value)
        return y

    def get_config(self) -> dict[str, Any]:
        if self.__class__ is not type(self):  # A converted subclass is saved as the original.
            return super().get_config()
        self.has_unsaved_options = False
        return super().get_config() | dict(self.extra_options)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        config = dict(config)
        for name in ("momentum", "renorm", "activation"):
            if isinstance(config.get(name), dict):
                config[name] = keras.saving.deserialize_keras_object(config[name])
        if isinstance(config.get("renorm"), list | tuple):
            config["renorm"] = Renorm(*config["renorm"])
        return super().from_config(config)

    def __reduce__(self) -> tuple[Any, ...]:
        # Keras's loader is a class method, and `pickle` cannot import a converted layer's class.
        load_fn, arguments = super().__reduce__()
        return getattr(keras.Layer, load_fn.__name__), arguments

    def load_own_variables(self, store: Any) -> None:
        # Weights that were saved without a schedule have no step count.
        counter = {} if self.steps is None else {str(len(self.weights) - 1): 0.0}
        super().load_own_variables({**counter, **store})

    def save_assets(self, directory: str) -> None:
        """Keras calls this when it saves a whole model, after it has built the model's config."""
        if self.has_unsaved_options:
            warnings.warn(
                f"The saved config omits the options {dict(self.extra_options)} of {self.name}, "
                "because your own class creates that layer. Call convert again after loading, "
                "or create a jaxbn.keras.BatchNormalization with those options.",
                stacklevel=2,
            )


class _PortableBatchNormalization(BatchNormalization):
    """The layer's class while it has no extra options. Keras saves it as Keras's own layer."""


_PortableBatchNormalization.__module__ = "keras.layers"
_PortableBatchNormalization.__name__ = "BatchNormalization"
for _schedule in (
    schedules.cumulative_momentum,
    schedules.debiased_momentum,
    schedules.renorm_warmup,
):
    keras.saving.register_keras_serializable("jaxbn")(_schedule)


def read_call_arguments(
    layer: Any, inputs: Array, mask: Array | None
) -> tuple[Params, Array, dict[str, Any]]:
    """Returns the params, x and options for one call of jaxbn's layer or Keras's."""
    x = conventions.promote_to_floats(jnp.asarray(inputs))
    if mask is not None and mask.ndim != x.ndim - 1:
        raise ValueError(
            f"mask must have one dimension less than the inputs, got mask.shape={mask.shape} "
            f"and inputs.shape={x.shape}"
        )
    options = dict.fromkeys(_EXTRA_NAMES) | conventions.EXTRA_DEFAULTS
    options |= {name: getattr(layer, name) for name in ("axis", "momentum", "epsilon")}
    options |= {"dtype": layer.compute_dtype, "mask": None if mask is None else mask[..., None]}
    options |= getattr(layer, "extra_options", {})
    options["frozen"] = options["frozen"] or not layer.trainable
    options["activation"] = _resolve_activation(options["activation"])
    params = (
        None if variable is None else variable.value for variable in (layer.gamma, layer.beta)
    )
    return Params(*params), x, options


def _resolve_activation(activation: Any) -> Any:
    return activation if activation in (None, "relu") else keras.activations.get(activation)


def validate_layer_options(layer: Any, options: Mapping[str, Any]) -> None:
    """Validates options for `layer` now. A failure inside `fit` would be harder to trace."""
    if fixed := options.keys() & set(_CONSTRUCTOR_OPTIONS):
        raise TypeError(f"convert cannot change {min(fixed)}. Pass it to the layer's constructor.")
    conventions.validate_options(options, excluded=_CONSTRUCTOR_OPTIONS)
    static = {k: options[k] for k in ("ghost_size", "unbiased", "implementation") if k in options}
    activation = _resolve_activation(options.get("activation"))
    standard.validate_call(
        *init(1), jnp.ones((1, 1)), training=False, activation=activation, **static
    )
    conflicts = [name for name in ("renorm", "ghost_size", "unbiased") if options.get(name)]
    if layer.renorm and (conflicts := conflicts or list(conventions.get_schedules(options))):
        raise ValueError(
            f"{conflicts[0]}={options[conflicts[0]]!r} cannot take effect in {layer.name}, which "
            "has Keras's renorm=True. Create the layer with renorm=jaxbn.Renorm() instead."
        )


def configure_layer(layer: BatchNormalization, options: Mapping[str, Any]) -> None:
    """Applies validated `options`, and gives the layer the class that it must be saved as."""
    options = {**layer.extra_options, **options}
    for name in ("momentum", "epsilon"):
        if name in options and not callable(options[name]):
            setattr(layer, name, float(options.pop(name)))
    layer.extra_options = {k: v for k, v in options.items() if v is not None and v is not False}
    if type(layer) in (BatchNormalization, _PortableBatchNormalization):
        is_portable = not (layer.extra_options or layer.synchronized)
        layer.__class__ = _PortableBatchNormalization if is_portable else BatchNormalization
    if layer.built:
        _update_counter(layer)


def _update_counter(layer: BatchNormalization) -> None:
    """Creates or removes the `steps` weight, which exists only with a schedule."""
    has_schedule = bool(conventions.get_schedules(layer.extra_options))
    if has_schedule and layer.steps is None:
        layer.steps = add_counter(layer, layers.STEPS)
    elif not has_schedule and layer.steps is not None:
        del layer.steps
