"""Lets `reestimate` and `diagnose` run Keras models, and keeps `fuse`'s tracers out of them.

The tools pass the data through a call with `training=False`, so dropout and augmentation are off. A
second trace calls the model as `fit` does, and shows which layers train.
"""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxbn._core.types import State, Statistics
from jaxbn._core.validation import is_traced
from jaxbn._layers.collection import (
    TRACKED_TAG,
    UPDATED_TAG,
    LayerMetadata,
    StateCodec,
    patch_method,
)
from jaxbn._layers.standard import collect_batch_norm
from jaxbn._statistics.model import PARAMS_PREFIX, Leaf, ModelSpec, Role
from jaxbn._utils.hooks import ObjectFinder, TraceRunner
from jaxbn.keras import _models, _private_api
from jaxbn.keras._layer import BatchNormalization, read_call_arguments

_VARIABLE_NAMES = "moving_mean", "moving_variance", "renorm_mean", "moving_stddev", "renorm_stddev"
# Part of `jit`'s cache key, so that a jitted function of the user's is traced in both modes.
_IS_TRAINING_TRACE = jax.make_user_context(False)


@dataclasses.dataclass(frozen=True)
class _Codec(StateCodec):
    """Converts a layer's values, which are in the order of `_VARIABLE_NAMES`."""

    epsilon: float

    def read_state(self, variables: Any) -> Statistics:
        return State(*variables[:2])

    def write_state(self, variables: Any, state: Statistics) -> Any:
        std = np.sqrt(state.var + self.epsilon)
        return (state.mean, state.var, state.mean, std, std)[: len(variables)]


def intercept_layers(training: bool) -> list[Any]:
    """Makes Keras's norms record their inputs, and sets the mode of each call of a model."""
    if not _models.is_jax_backend():
        return []
    requested_modes: set[bool] = set()  # Of the outermost calls that may update statistics.
    requested_mode = False
    find_norms = functools.cache(_models.find_norms)

    def require_one_mode() -> None:
        requested_modes.add(requested_mode)
        if len(requested_modes) > 1:
            raise ValueError(
                "the function calls Keras models both with and without training=True, so it is "
                "unclear which of them train. Pass each one that does to jaxbn.keras.reestimate."
            )

    def collect_moments(
        _: object, layer: Any, inputs: Array, training: Any = None, mask: Array | None = None
    ) -> Array:
        params, x, options = read_call_arguments(layer, inputs, mask)
        names = _VARIABLE_NAMES if layer.renorm else _VARIABLE_NAMES[:2]
        variables = tuple(getattr(layer, name).value for name in names)
        context = _private_api.get_call_context(layer)
        if is_traced(variables[0]):
            require_one_mode()
        norms = find_norms(context.entry_layer).items()
        metadata = LayerMetadata(
            bool(training),
            options.pop("frozen"),
            _Codec(layer.epsilon),
            next((path for path, norm in norms if norm is layer), None) or layer.name,
        )
        return collect_batch_norm(params, variables, x, options, metadata)

    def tag_update(original_fn: Callable[..., object], scope: Any, update: Any) -> object:
        old = scope.get_current_value(update[0])
        if is_traced(old) and old.ndim and keras.backend.is_float_dtype(old.dtype):
            checkpoint_name(old, UPDATED_TAG)
            require_one_mode()
        return original_fn(scope, update)

    def resolve_training(model: keras.Layer, requested_training: object) -> bool | None:
        nonlocal requested_mode
        requested_mode = bool(requested_training)
        # `fit` passes `training` only to a `call` that has that parameter.
        is_passed = "training" in inspect.signature(model.call).parameters
        return training if is_passed or not training else None

    return [
        _IS_TRAINING_TRACE(training),
        _private_api.override_training(resolve_training),
        patch_method(keras.StatelessScope, "__enter__", _tag_variables),
        patch_method(keras.StatelessScope, "add_update", tag_update),
        patch_method(keras.layers.BatchNormalization, "call", collect_moments),
        patch_method(BatchNormalization, "call", collect_moments),
    ]


def _tag_variables(original_fn: Callable[..., object], scope: Any) -> object:
    checkpoint_name(list(filter(is_traced, scope.state_mapping.values())), TRACKED_TAG)
    return original_fn(scope)


def refine_spec(spec: ModelSpec, function: Callable[..., Any]) -> ModelSpec:
    """Adds the variables' names and the layers, if `function` is a model's `stateless_call`."""
    method = function.func if isinstance(function, functools.partial) else function
    model = getattr(method, "__self__", None)
    if not isinstance(model, keras.Layer) or method.__name__ != "stateless_call":
        return spec
    _models.require_built(model)
    layers, leaves = _models.find_layers(model), {}
    for path, layer in layers.items():
        for variable in _models.get_own_state(layer):
            leaves[id(variable)] = _describe_variable(variable, layer, path or layer.name)
    params = [Leaf(f"{PARAMS_PREFIX}/{v.path}", Role.PARAMETER) for v in model.trainable_variables]
    state = [leaves.get(id(v), Leaf(v.path, Role.STATE)) for v in model.non_trainable_variables]
    if len(params) + len(state) != len(spec.leaves):
        return spec  # `stateless_call` reports the mismatch.
    return spec._replace(
        cache_key=repr(list(map(_get_attributes, layers.values()))),
        leaves=(*params, *state),
        norm_paths=tuple(path or norm.name for path, norm in _models.find_norms(model).items()),
    )


def _describe_variable(variable: Any, layer: keras.Layer, layer_path: str) -> Leaf:
    path = f"{layer_path}/{variable.name}"
    is_statistic = (
        isinstance(layer, keras.layers.BatchNormalization) and variable.name in _VARIABLE_NAMES
    )
    role = Role.POSSIBLE_STATISTIC if is_statistic else Role.STATE
    return Leaf(path, role if layer.trainable else Role.FROZEN, in_batch_stats=is_statistic)


def _get_attributes(layer: keras.Layer) -> object:
    """Returns the settings whose change, as by `layer.trainable = False`, needs a new trace."""
    attributes = ((k, v) for k, v in vars(layer).items() if isinstance(v, int | float | str))
    public = [(name, value) for name, value in attributes if not name.startswith("_")]
    return layer.trainable, getattr(layer, "extra_options", None), public


def find_statistics(find_objects: ObjectFinder) -> list[Any]:
    models = find_objects(lambda node: _models.is_jax_backend() and isinstance(node, keras.Layer))
    norms = (item for model in models for item in _models.find_norms(model).items())
    return [{path: {"var": norm.moving_variance.value}} for path, norm in norms if norm.built]


def call_with_state(call: Any, run: TraceRunner, is_dry_run: bool) -> object:
    """Returns `run(call)`, in a scope that intercepts every assignment to a variable."""
    if not _models.is_jax_backend():
        return run(call)
    if isinstance(call.func, keras.Layer):
        _models.require_built(call.func)
        # As in `predict`. Without it, Keras's augmentation layers default to training.
        call = functools.partial(call.func, *call.args, **{"training": False, **call.keywords})
    scope = copy.copy(_private_api.get_stateless_scope()) or keras.StatelessScope(
        initialize_variables=False
    )
    old_values, scope.state_mapping = scope.state_mapping, dict(scope.state_mapping)
    with scope:
        result = run(call)
    if not is_dry_run and any(v is not old_values.get(k) for k, v in scope.state_mapping.items()):
        raise ValueError(
            "the function assigns to Keras variables, such as moving statistics or a seed, which "
            "cannot hold its traced values. Pass training=False to the model, or call its "
            "stateless_call and return the new state."
        )
    return result
