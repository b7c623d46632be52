"""linen's layers, which pass their variables to the logic in `_adapters/layers.py`."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxbn._adapters import layers, options
from jaxbn._core import validation
from jaxbn._core.types import (
    OnlineState,
    Params,
    State,
    Statistics,
    StepState,
    get_compute_dtype,
    init,
)
from jaxbn._layers.online import init_online
from jaxbn._layers.recurrent import lstm, sequences
from jaxbn._layers.standard import ActivationLike
from jaxbn._utils.paths import join_path

COLLECTION = "batch_stats"
# The active conversions, outermost last. Unlike a global, this is part of `nn.jit`'s cache key.
# Each layer clears it, so that layers of equal shape reuse one `jit` trace.
CONVERSIONS = jax.make_user_context(())


class BatchNorm(options.ExtraOptions, nn.BatchNorm):
    """`flax.linen.BatchNorm`, with the same arguments and variables, computed by `batch_norm`.

    `use_fast_variance` and `force_float32_reductions` are accepted. The result is accurate
    either way.

    Attributes:
        frozen: always use the running statistics, and never update them. γ and β still learn.
        unbiased, ghost_size, renorm, adapt, activation, implementation: as in `jaxbn.batch_norm`.

    `momentum` and `renorm` may be functions of the step. The layer then counts its training calls
    in `batch_stats/steps`.

    >>> layer = jaxbn.linen.BatchNorm(use_running_average=False, momentum=0.5)
    >>> x = jnp.array([[1.0], [3.0]])
    >>> y, updates = layer.apply(layer.init(jax.random.key(0), x), x, mutable="batch_stats")
    >>> print(updates["batch_stats"]["mean"])
    [1.]
    """

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
        residual: ArrayLike | None = None,
        activation: ActivationLike = None,
        momentum: options.MomentumLike | None = None,
        renorm: options.RenormLike | None = None,
        adapt: ArrayLike | None = None,
    ) -> Array:
        """Normalizes x. `activation`, `momentum`, `renorm` and `adapt` override the attributes."""
        overrides = {"mask": mask, "residual": residual, "activation": activation}
        overrides |= {"momentum": momentum, "renorm": renorm, "adapt": adapt}
        normalize_fn = functools.partial(
            call_batch_norm, self, use_running_average=use_running_average, **overrides
        )
        return layers.call_through_qwix(nn.BatchNorm, normalize_fn, jnp.asarray(x))


def call_batch_norm(
    module: nn.BatchNorm, x: ArrayLike, use_running_average: bool | None = None, **overrides: object
) -> Array:
    """Implements `__call__` for jaxbn's `BatchNorm`, and for Flax's in a converted model."""
    x = jnp.asarray(x)
    layer_options = options.get_layer_options(module)
    layer_options |= options.drop_unset(get_conversion_options(module.path))
    layer_options |= options.drop_unset(overrides)
    training = _resolve_training(module, use_running_average, layer_options["frozen"])

    shape, dtype = validation.get_feature_shape(x, layer_options["axis"]), module.param_dtype
    state_dtype = get_compute_dtype() if module.force_float32_reductions else dtype
    state = _declare_state(module, State, lambda: init(shape, dtype=state_dtype)[1])
    params = Params(
        module.param("scale", module.scale_init, shape, dtype) if module.use_scale else None,
        module.param("bias", module.bias_init, shape, dtype) if module.use_bias else None,
    )
    if module.is_initializing():
        if options.get_schedules(layer_options):
            module.variable(COLLECTION, layers.STEPS, jnp.zeros, (), jnp.float32)
        # `init` runs on a dummy batch, outside any named axis, and on any back end.
        layer_options |= dict.fromkeys(("axis_name", "ghost_size", "implementation", "adapt"))
    if layer_options["dtype"] is None:
        layer_options["dtype"] = options.get_promoted_dtype(x, params, overrides.get("residual"))
    step_count = nn.meta.unbox(module.get_variable(COLLECTION, layers.STEPS))
    with CONVERSIONS(()):
        y, updates = layers.apply_batch_norm(params, state, step_count, x, training, layer_options)
    _store_updates(module, updates)
    return y


class OnlineNorm(layers.OnlineOptions, nn.Module):
    """`jaxbn.online_norm` as a layer. Call `jaxbn.linen.observe_gradients` after each step.

    Its attributes are as in `BatchNorm`.

    >>> layer, x = jaxbn.linen.OnlineNorm(use_running_average=False), jnp.array([[7.0]])
    >>> y, updates = layer.apply(layer.init(jax.random.key(0), x), x, mutable="batch_stats")
    >>> print(updates["batch_stats"]["mean"])
    [7.]
    """

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
    ) -> Array:
        x = jnp.asarray(x)
        shape, dtype = validation.get_feature_shape(x, self.axis), self.param_dtype
        state = _declare_state(self, OnlineState, lambda: init_online(shape, dtype=dtype)[1])
        params = Params(
            self.param("scale", self.scale_init, shape, dtype),
            self.param("bias", self.bias_init, shape, dtype),
        )
        mode = _resolve_mode(self, use_running_average)
        axis_name = None if self.is_initializing() else self.axis_name
        with CONVERSIONS(()):
            y, updates = layers.apply_online_norm(
                self, params, state, x, *mode, mask=mask, axis_name=axis_name
            )
        _store_updates(self, updates)
        return y


class LSTM(layers.LstmOptions, nn.Module):
    """A batch-normalized LSTM over whole sequences, which replaces `RNN(LSTMCell(features))`.

    It is called as Flax's `RNN` is, and takes its mode as `BatchNorm` does. Outputs past a
    sequence's length are 0, and the carry is the one at its last step. Passing that carry back
    continues each sequence at its step. A plain `(c, h)` starts at step 0. Where `resets`, of
    shape (*batch, time), is true, a sequence starts from zeros at step 0 before it reads its input.

    Each step's statistics are updated as in `jaxbn.batch_norm_step`, once per call, and non-finite
    batches are skipped. The steps that share the last set are weighted by their counts, and
    together advance its moving average by at most five updates per call.

    Attributes:
        features: the size of the hidden state.
        max_steps: the number of steps with their own statistics. Later steps use the last set.
        use_running_average: set it here or in the call.
        momentum, min_count, epsilon, axis_name: as in `jaxbn.batch_norm_step`.
        frozen: always use the running statistics, and never update them.

    The other attributes are those of Flax's `RNN` and `LSTMCell`.

    >>> lstm = jaxbn.linen.LSTM(8, max_steps=5, use_running_average=False)
    >>> x, lengths = jnp.ones((3, 5, 2)), jnp.array([5, 2, 4])
    >>> variables = lstm.init(jax.random.key(0), x)
    >>> y, updates = lstm.apply(variables, x, seq_lengths=lengths, mutable="batch_stats")
    >>> print(y.shape, updates["batch_stats"]["cell_norm"]["count"])
    (3, 5, 8) [3. 3. 2. 2. 0.]
    """

    @nn.compact
    def __call__(
        self,
        inputs: ArrayLike,
        use_running_average: bool | None = None,
        *,
        initial_carry: sequences.InitialCarry = None,
        init_key: Array | None = None,
        seq_lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
    ) -> Any:
        """Returns the outputs, or `((c, h), outputs)` with `return_carry`."""
        del init_key  # `Bidirectional` passes one. The default carry is zeros.

        def create_gate_param(name: str, initializer: layers.Initializer, *sizes: int) -> Array:
            init_fn = functools.partial(layers.init_gates, initializer)
            return self.param(name, init_fn, (*sizes, self.features), self.param_dtype)

        norms = [StepNorm(name=name) for name in lstm.NORM_NAMES]
        params, states = zip(*(norm(self) for norm in norms), strict=True)
        gate_params = (
            create_gate_param("input_kernel", self.kernel_init, *jnp.shape(inputs)[-1:]),
            create_gate_param("hidden_kernel", self.recurrent_kernel_init, self.features),
            create_gate_param("bias", self.bias_init),
        )
        mode = _resolve_mode(self, use_running_average)
        with CONVERSIONS(()):
            result, updates = layers.apply_lstm(
                self,
                gate_params,
                params,
                states,
                (inputs, initial_carry, seq_lengths, resets),
                *mode,
                initializing=self.is_initializing(),
                return_carry=return_carry,
                time_major=time_major,
                reverse=reverse,
                keep_order=keep_order,
            )
        for norm, norm_updates in zip(norms, updates, strict=False):
            _store_updates(norm, norm_updates)
        return result

    @nn.nowrap
    def initialize_carry(self, rng: Array | None, input_shape: tuple[int, ...]) -> sequences.Carry:
        """Returns a zero carry at step 0. `input_shape` is (*batch, features), as in `LSTMCell`."""
        return layers.make_zero_carry(self, input_shape)


class StepNorm(nn.Module):
    """Holds the variables of one of the LSTM's norms."""

    @nn.compact
    def __call__(self, layer: LSTM) -> tuple[Params, StepState]:
        params, state = layers.init_lstm_norm(layer, str(self.name))
        param_values = (
            None if value is None else self.param(name, lambda _, value=value: value)
            for name, value in params._asdict().items()
        )
        return Params(*param_values), _declare_state(self, StepState, lambda: state)


def get_conversion_options(path: tuple[str, ...]) -> dict[str, Any]:
    """Returns the options that the active conversions set for a layer. The outermost wins."""
    layer_options = {}
    for conversion, prefix, root_path in CONVERSIONS.value:
        is_inside = path[: len(root_path)] == root_path
        relative_path = prefix + path[len(root_path) :] if is_inside else path
        layer_options |= conversion.get_options(join_path(relative_path))
    return layer_options


def _resolve_mode(module: Any, use_running_average: bool | None) -> tuple[bool, bool]:
    """Returns whether an `OnlineNorm` or `LSTM` is called to train, and whether it is frozen."""
    conversion_options = get_conversion_options(module.path)
    frozen = layers.resolve_frozen(conversion_options, join_path(module.path), module)
    return _resolve_training(module, use_running_average, frozen), frozen


def _resolve_training(module: Any, argument: bool | None, frozen: bool) -> bool:
    """Returns whether to train, from `use_running_average`. Only a frozen layer may omit it."""
    if frozen and module.use_running_average is None and argument is None:
        return False
    flag = nn.merge_param("use_running_average", module.use_running_average, argument)
    return not options.validate_mode("use_running_average", flag)


def _declare_state[StateType: Statistics](
    module: nn.Module, state_type: type[StateType], init_fn: Callable[[], StateType]
) -> StateType:
    """Returns the module's statistics, which `init_fn` creates if they do not exist."""
    init_fn = functools.cache(init_fn)
    return state_type._make(
        module.variable(COLLECTION, name, lambda name=name: getattr(init_fn(), name)).value
        for name in state_type._fields
    )


def _store_updates(module: nn.Module, updates: layers.Updates) -> None:
    """Writes the module's statistics, and preserves any `Partitioned` box."""
    for name, value in () if module.is_initializing() else updates.items():
        old = module.get_variable(COLLECTION, name)
        is_boxed = isinstance(old, nn.meta.AxisMetadata)
        module.put_variable(COLLECTION, name, old.replace_boxed(value) if is_boxed else value)
