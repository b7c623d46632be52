"""What each layer computes from its variables, in linen, NNX and, for batch norm, Keras.

Each function returns y and the new values of the variables that it updates, by name.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import initializers
from jax.typing import ArrayLike, DTypeLike

from jaxbn._adapters.options import get_promoted_dtype, get_schedules, widen_state
from jaxbn._core import validation
from jaxbn._core.devices import is_axis_bound, resolve_device_group
from jaxbn._core.types import Axis, OnlineState, Params, State, StepState, get_compute_dtype
from jaxbn._layers import collection, online, standard
from jaxbn._layers.collection import IS_COLLECTING, LayerMetadata
from jaxbn._layers.recurrent import lstm, sequences, steps, tables
from jaxbn._utils.paths import join_path

type Updates = dict[str, Array]
type Initializer = Callable[..., Any]
NO_ONLINE_NORM = "observe_gradients needs a model with an OnlineNorm, but this model has none"
STEPS = "steps"  # A variable that exists only with a schedule.
_LECUN_NORMAL, _ORTHOGONAL = initializers.lecun_normal(), initializers.orthogonal()


def apply_batch_norm(
    params: Params,
    state: State,
    step_count: Array | None,
    x: Array,
    training: bool,
    options: dict[str, Any],
) -> tuple[Array, Updates]:
    state, options = widen_state(state), dict(options)
    frozen = validation.validate_flag("frozen", options.pop("frozen"))
    metadata = LayerMetadata(training, frozen)
    training = training and not frozen and not IS_COLLECTING.value
    x, updates = _cast_to_float(x, options["dtype"]), {}
    if options["axis_name"] is None:
        options["axis_index_groups"] = None
    for name, schedule in get_schedules(options).items():
        # The count is a float, so that a target network can average it.
        step = jnp.asarray(0 if step_count is None else step_count, jnp.float32)
        options[name] = schedule(step) if training else standard.DEFAULTS[name]
        updates[STEPS] = step + 1
    if options["ghost_size"] and training:
        # Flax programs push a dummy batch of one through a model in training mode.
        devices = resolve_device_group(options["axis_name"], options["axis_index_groups"])
        axes = validation.get_reduction_axes(options["axis"], x.ndim)
        if validation.has_one_value(x, axes, devices):
            options["ghost_size"] = None

    if IS_COLLECTING.value:
        return standard.collect_batch_norm(params, state, x, options, metadata), {}
    y, new_state = standard.validate_call(params, state, x, training=training, **options).apply()
    return y, {} if new_state is None else new_state._asdict() | updates


def _cast_to_float(x: Array, dtype: DTypeLike) -> Array:
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(get_compute_dtype(dtype))


def call_through_qwix(flax_class: type, normalize_fn: Callable[[Array], Array], x: Array) -> Array:
    """Calls `normalize_fn(x)`, through `flax_class.__call__` if qwix has patched that method."""
    method: Any = flax_class.__call__
    return method(normalize_fn, x) if method.__module__.startswith("qwix.") else normalize_fn(x)


def resolve_frozen(options: Mapping[str, Any], name: str, layer: Any) -> bool:
    """Returns whether an `OnlineNorm` or `LSTM` is frozen. Raises for any other option."""
    if unsupported := options.keys() - {"frozen"}:
        raise ValueError(
            f"{min(unsupported)} cannot take effect in {name or 'the layer'}: convert can only "
            f"freeze an {type(layer).__name__}. Exclude it with where=."
        )
    return options.get("frozen", layer.frozen)


@dataclasses.dataclass(eq=False, repr=False)
class OnlineOptions:
    """The arguments of `OnlineNorm`."""

    use_running_average: bool | None = None
    axis: Axis = -1
    momentum: float = 0.999
    epsilon: float = 1e-5
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    bias_init: Initializer = initializers.zeros
    scale_init: Initializer = initializers.ones
    axis_name: str | None = None
    frozen: bool = False


def apply_online_norm(
    layer: OnlineOptions,
    params: Params,
    state: OnlineState,
    x: Array,
    training: bool,
    frozen: bool,
    **options: Any,
) -> tuple[Array, Updates]:
    options |= {name: getattr(layer, name) for name in ("axis", "momentum", "epsilon")}
    options["dtype"] = get_promoted_dtype(x, params) if layer.dtype is None else layer.dtype
    state, x = widen_state(state), _cast_to_float(x, options["dtype"])
    frozen = validation.validate_flag("frozen", frozen)
    if IS_COLLECTING.value:
        y = online.collect_online_norm(params, state, x, frozen, training=training, **options)
        return y, {}
    y, state = online.online_norm(params, state, x, training=training and not frozen, **options)
    return y, state._asdict() if training and not frozen else {}


def observe_layer_gradients(
    path: tuple[Any, ...],
    state: OnlineState,
    gradients: Mapping[tuple[Any, ...], Any],
    options: Mapping[str, ArrayLike],
) -> Updates:
    """Observes the `gradients` of the `OnlineNorm` at `path`, unless that layer did not train."""
    if any((*path, name) not in gradients for name in Params._fields):
        raise ValueError(
            f"gradients has no scale and bias at {join_path(path)!r}. Differentiate with "
            "respect to all params, including those that the optimizer does not update."
        )
    dparams = Params(*(gradients[(*path, name)][...] for name in Params._fields))
    state = widen_state(state)
    return online.observe_gradients_if(state, dparams, state.unobserved > 0, **options)._asdict()


@dataclasses.dataclass(eq=False, repr=False)
class LstmOptions:
    """The arguments of `LSTM`."""

    features: int
    max_steps: int
    use_running_average: bool | None = None
    momentum: float = tables.MOMENTUM
    min_count: int = tables.MIN_COUNT
    epsilon: float = 1e-5
    axis_name: str | None = None
    frozen: bool = False
    time_major: bool = False
    return_carry: bool = False
    reverse: bool = False
    keep_order: bool = False
    unroll: int = 1
    kernel_init: Initializer = _LECUN_NORMAL
    recurrent_kernel_init: Initializer = _ORTHOGONAL
    bias_init: Initializer = initializers.zeros
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32

    @property
    def num_feature_axes(self) -> NoReturn:
        """Makes Flax's `RNN`, which first asks its cell for this, raise a clear error."""
        raise TypeError(
            "jaxbn's LSTM is not a cell. It takes the place of RNN(LSTMCell(...)), "
            "so call it on whole sequences."
        )


def apply_lstm(
    layer: Any,
    gates: Sequence[Array],
    params: Sequence[Any],
    states: Sequence[StepState],
    arguments: tuple[Any, ...],
    training: bool,
    frozen: bool,
    initializing: bool,
    **overrides: bool | None,
) -> tuple[Any, list[Updates]]:
    """Returns what Flax's `RNN` would, and each norm's updates. `arguments` make an `Inputs`."""
    flags = {k: bool(getattr(layer, k) if flag is None else flag) for k, flag in overrides.items()}
    return_carry, frozen = flags.pop("return_carry"), validation.validate_flag("frozen", frozen)
    scales, cell_bias = tuple(norm.scale for norm in params), params[lstm.CELL].bias
    weights = lstm.Weights(*gates, cell_bias=cell_bias, scales=scales, epsilon=layer.epsilon)
    inputs = sequences.validate_inputs(weights, flags["time_major"], *arguments)
    validation.validate_scalar("momentum", layer.momentum, 0, 1)
    validation.validate_epsilon(layer.epsilon)
    dtype = jnp.dtype(layer.dtype or get_promoted_dtype(inputs.x, (gates, params)))
    min_count = validation.validate_positive_int("min_count", layer.min_count)
    states, updates = tuple(map(widen_state, states)), []
    needs_batch = not (initializing or IS_COLLECTING.value)

    def run_lstm(training: bool, axis_name: str | None) -> sequences.LstmResult:
        devices = resolve_device_group(axis_name, None)
        config = lstm.LstmConfig(training, dtype, min_count, devices, layer.unroll, **flags)
        if training and needs_batch:
            sequences.require_two_sequences(config, inputs.x)
        return sequences.run_lstm(config, weights, states, inputs, layer.momentum)

    if IS_COLLECTING.value:
        metadata = LayerMetadata(training, frozen, min_count=min_count, freezes_siblings=True)
        with collection.enter_layer():
            result = run_lstm(True, layer.axis_name if is_axis_bound(layer.axis_name) else None)
            is_frozen, *_ = (
                collection.record_moments(metadata, state, moments, layer.epsilon)
                for state, moments in zip(states, result.row_moments, strict=True)
            )
            stored_result = run_lstm(False, None)._replace(row_moments=result.row_moments)
            result = jax.tree.map(partial(jnp.where, is_frozen), stored_result, result)
    elif training and not frozen:
        result = run_lstm(True, None if initializing else layer.axis_name)
        updates = [state._asdict() for state in result.states]
    else:
        result = run_lstm(False, None)
    return (result.carry, result.outputs) if return_carry else result.outputs, updates


def init_lstm_norm(layer: LstmOptions, name: str) -> tuple[Params, StepState]:
    # The gates have one bias between them, so only the cell's norm needs a β.
    width, use_bias = (layer.features, True) if name == "cell_norm" else (4 * layer.features, False)
    return steps.init_steps(width, layer.max_steps, use_bias=use_bias, dtype=layer.param_dtype)


def make_zero_carry(layer: LstmOptions, input_shape: tuple[int, ...]) -> sequences.Carry:
    dtype = get_compute_dtype(layer.dtype or layer.param_dtype, layer.param_dtype)
    zeros = jnp.zeros((*input_shape[:-1], layer.features), dtype)
    return sequences.Carry(zeros, zeros, jnp.zeros((*input_shape[:-1], 1), jnp.int32))


def init_gates(initializer: Initializer, key: Array, shape: tuple[int, ...], dtype: Any) -> Any:
    """Initializes the four gates separately, as Flax's `LSTMCell` does. `shape` is one gate's."""

    def concatenate_gates(*gates: Array) -> Array:
        return jnp.concatenate(gates, -1).astype(dtype)

    gates = [initializer(key, shape, get_compute_dtype(dtype)) for key in jax.random.split(key, 4)]
    # `with_partitioning` boxes each: as a pytree in linen, and around `raw_value` in NNX.
    if hasattr(gates[0], "raw_value"):
        joined = concatenate_gates(*(gate.raw_value for gate in gates))
        return dataclasses.replace(gates[0], raw_value=joined)
    return jax.tree.map(concatenate_gates, *gates)
