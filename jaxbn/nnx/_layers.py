"""NNX's layers, which pass their variables to the logic in `_adapters/layers.py`."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from flax.typing import Dtype, Initializer, PromoteDtypeFn
from jax import Array, lax
from jax.typing import ArrayLike

from jaxbn._adapters import layers, options
from jaxbn._core import validation
from jaxbn._core.types import OnlineState, Params, State, StepState
from jaxbn._layers.online import init_online
from jaxbn._layers.recurrent import lstm, sequences
from jaxbn._layers.standard import ActivationLike


class _ViewableModule(nnx.Module):
    """A layer whose mode `nnx.view` can set."""

    def set_view(self, use_running_average: bool | None = None, frozen: bool | None = None) -> None:
        """Lets `nnx.view` set the mode.

        Args:
          use_running_average: whether to use the stored statistics.
          frozen: whether to use them in every mode, and never update them.
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average
        if frozen is not None:
            self.frozen = frozen


class BatchNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm`, with the same arguments and variables, computed by `batch_norm`.

    `use_fast_variance` is ignored: the variance is always accurate. A custom
    `promote_dtype` also receives the statistics, but only the x, scale and bias that it returns are
    used.

    Args:
        frozen: always use the running statistics, and never update them, regardless of `.train()`
            and `use_running_average`. γ and β still learn.
            `model.set_attributes(frozen=True)` freezes every layer.
        unbiased, ghost_size, renorm, adapt, activation, implementation: as in `jaxbn.batch_norm`.

    `momentum` and `renorm` may be functions of the step. The layer then counts its training calls
    in the variable `steps`.

    >>> layer = jaxbn.nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
    >>> y = layer(jnp.array([[1.0], [3.0]]))
    >>> print(layer.mean[...])
    [1.]
    """

    def __init__(
        self,
        num_features: int,
        *,
        use_running_average: bool | None = False,
        axis: int = -1,
        momentum: options.MomentumLike = 0.99,
        epsilon: float = 1e-5,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        use_bias: bool = True,
        use_scale: bool = True,
        bias_init: Initializer = nnx.initializers.zeros,
        scale_init: Initializer = nnx.initializers.ones,
        axis_name: str | None = None,
        axis_index_groups: Any = None,
        use_fast_variance: bool = True,
        promote_dtype: PromoteDtypeFn = dtypes.promote_dtype,
        rngs: nnx.Rngs,
        bias_metadata: Mapping[str, Any] = MappingProxyType({}),
        scale_metadata: Mapping[str, Any] = MappingProxyType({}),
        **jaxbn_options: Any,
    ) -> None:
        super().__init__(
            num_features,
            use_running_average=use_running_average,
            axis=axis,
            epsilon=epsilon,
            dtype=dtype,
            param_dtype=param_dtype,
            use_bias=use_bias,
            use_scale=use_scale,
            bias_init=bias_init,
            scale_init=scale_init,
            axis_name=axis_name,
            axis_index_groups=axis_index_groups,
            use_fast_variance=use_fast_variance,
            promote_dtype=promote_dtype,
            rngs=rngs,
            bias_metadata=bias_metadata,
            scale_metadata=scale_metadata,
        )
        configure_layer(self, options.EXTRA_DEFAULTS | jaxbn_options | {"momentum": momentum})

    def __call__(
        self,
        x: Any,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
        residual: ArrayLike | None = None,
        activation: ActivationLike = None,
        momentum: options.MomentumLike | None = None,
        renorm: options.RenormLike | None = None,
        adapt: ArrayLike | None = None,
    ) -> Array:
        """Normalizes x. `activation`, `momentum`, `renorm` and `adapt` override the attributes.

        Pass a value that changes between calls here: a new attribute value triggers recompilation.
        """
        overrides = {"mask": mask, "residual": residual, "activation": activation}
        overrides |= {"momentum": momentum, "renorm": renorm, "adapt": adapt}
        normalize_fn = partial(
            call_batch_norm, self, use_running_average=use_running_average, **overrides
        )
        return layers.call_through_qwix(nnx.BatchNorm, normalize_fn, jnp.asarray(x))

    def set_view(
        self,
        use_running_average: bool | None = None,
        frozen: bool | None = None,
        adapt: float | None = None,
    ) -> None:
        """Lets `nnx.view` set the mode.

        Args:
          use_running_average: whether to use the stored statistics.
          frozen: whether to use them in every mode, and never update them.
          adapt: the weight of the batch's statistics when blended with the stored ones.
        """
        _ViewableModule.set_view(self, use_running_average, frozen)  # pyright: ignore
        if adapt is not None:
            self.adapt = adapt


def call_batch_norm(
    layer: Any, x: Any, use_running_average: bool | None = None, **overrides: object
) -> Array:
    """Implements `__call__` for jaxbn's layer, and for Flax's while statistics are collected."""
    x, training = jnp.asarray(x), _resolve_training(layer, use_running_average)
    layer_options = options.get_layer_options(layer) | options.drop_unset(overrides)
    params, state = read_fields(layer, Params), read_fields(layer, State)
    shape = validation.get_feature_shape(x, layer.axis)
    if isinstance(layer.axis, Sequence) and math.prod(shape) == layer.num_features:
        params, state = jax.tree.map(lambda vector: vector.reshape(shape), (params, state))
    inputs: Any = (x, *state, *params)
    # Flax's default `promote_dtype` is skipped: it would round x to `dtype` before normalizing.
    if layer.promote_dtype is not dtypes.promote_dtype:
        x, _, _, *promoted_params = layer.promote_dtype(inputs, dtype=layer.dtype)
        params = Params(*promoted_params)
        inputs = x, params
    if layer.dtype is None:
        layer_options["dtype"] = options.get_promoted_dtype(inputs, overrides.get("residual"))
    step_count = _read_variable(layer, layers.STEPS)
    y, updates = layers.apply_batch_norm(params, state, step_count, x, training, layer_options)
    # Flax stores the statistics of several feature axes flat.
    store_updates(layer, {k: v.ravel() if v.ndim > 1 else v for k, v in updates.items()})
    return y


def configure_layer(layer: BatchNorm, new_options: Mapping[str, Any]) -> None:
    """Sets `new_options` on `layer`, and adds the step counter if an option is a schedule."""
    options.validate_options(merged_options := options.get_layer_options(layer) | dict(new_options))
    for name, value in new_options.items():
        setattr(layer, name, value)
    if options.get_schedules(merged_options) and not hasattr(layer, layers.STEPS):
        # A layer stacked by `vmap` needs one counter per instance.
        store_updates(layer, {layers.STEPS: jnp.zeros(layer.mean.shape[:-1], jnp.float32)})


class OnlineNorm(layers.OnlineOptions, _ViewableModule):
    """`jaxbn.online_norm` as a layer. Call `jaxbn.nnx.observe_gradients` after each step.

    Its other keywords are as in `BatchNorm`: `axis`, `momentum` (0.999 here), `epsilon`, `dtype`,
    `param_dtype`, `bias_init`, `scale_init`, `axis_name` and `frozen`.

    >>> layer = jaxbn.nnx.OnlineNorm(1, rngs=nnx.Rngs(0))
    >>> y = layer(jnp.array([[7.0]]))
    >>> print(layer.mean[...])
    [7.]
    """

    def __init__(
        self,
        num_features: int,
        *,
        use_running_average: bool | None = False,
        rngs: nnx.Rngs,
        **layer_options: Any,
    ) -> None:
        super().__init__(use_running_average, **layer_options)
        _, state = init_online(num_features, dtype=self.param_dtype)
        self.scale = nnx.Param(self.scale_init(rngs.params(), state.mean.shape, self.param_dtype))
        self.bias = nnx.Param(self.bias_init(rngs.params(), state.mean.shape, self.param_dtype))
        del self.scale_init, self.bias_init  # They would be part of the graphdef.
        store_updates(self, state._asdict())

    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
    ) -> Array:
        y, updates = layers.apply_online_norm(
            self,
            read_fields(self, Params),
            read_fields(self, OnlineState),
            jnp.asarray(x),
            _resolve_training(self, use_running_average),
            self.frozen,
            mask=mask,
            axis_name=self.axis_name,
        )
        store_updates(self, updates)
        return y


class LSTM(layers.LstmOptions, _ViewableModule):
    """A batch-normalized LSTM over whole sequences, which replaces `RNN(LSTMCell(...))`.

    It takes the attributes of `jaxbn.linen.LSTM` as keywords, and follows `.train()` and `.eval()`.

    >>> lstm = jaxbn.nnx.LSTM(2, 8, max_steps=5, rngs=nnx.Rngs(0))
    >>> lstm(jnp.ones((3, 5, 2)), seq_lengths=jnp.array([5, 2, 4])).shape
    (3, 5, 8)
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        max_steps: int,
        use_running_average: bool | None = False,
        rngs: nnx.Rngs,
        **layer_options: Any,
    ) -> None:
        super().__init__(hidden_features, max_steps, use_running_average, **layer_options)

        def create_gate_param(initializer: layers.Initializer, *sizes: int) -> nnx.Param:
            shape = (*sizes, hidden_features)
            return nnx.Param(layers.init_gates(initializer, rngs.params(), shape, self.param_dtype))

        self.input_kernel = create_gate_param(self.kernel_init, in_features)
        self.hidden_kernel = create_gate_param(self.recurrent_kernel_init, hidden_features)
        self.bias = create_gate_param(self.bias_init)
        del self.kernel_init, self.recurrent_kernel_init, self.bias_init  # As in `OnlineNorm`.
        self.input_norm, self.hidden_norm, self.cell_norm = (
            StepNorm(*layers.init_lstm_norm(self, name)) for name in lstm.NORM_NAMES
        )

    def __call__(
        self,
        inputs: ArrayLike,
        use_running_average: bool | None = None,
        *,
        initial_carry: sequences.InitialCarry = None,
        seq_lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
        rngs: object = None,
    ) -> Any:
        """Returns the outputs, or `((c, h), outputs)` with `return_carry`."""
        del rngs  # `Bidirectional` passes them. The default carry is zeros.
        norms = [getattr(self, name) for name in lstm.NORM_NAMES]
        result, updates = layers.apply_lstm(
            self,
            (self.input_kernel[...], self.hidden_kernel[...], self.bias[...]),
            [read_fields(norm, Params) for norm in norms],
            [read_fields(norm, StepState) for norm in norms],
            (inputs, initial_carry, seq_lengths, resets),
            _resolve_training(self, use_running_average),
            self.frozen,
            initializing=False,
            return_carry=return_carry,
            time_major=time_major,
            reverse=reverse,
            keep_order=keep_order,
        )
        for norm, norm_updates in zip(norms, updates, strict=False):
            store_updates(norm, norm_updates)
        return result

    def initialize_carry(
        self, input_shape: tuple[int, ...], rngs: object = None
    ) -> sequences.Carry:
        """Returns a zero carry at step 0. `input_shape` is (*batch, features), as in `LSTMCell`."""
        return layers.make_zero_carry(self, input_shape)


class StepNorm(nnx.Module):
    """Holds the variables of one of the LSTM's norms."""

    def __init__(self, params: Params, state: StepState) -> None:
        self.scale = nnx.Param(params.scale)
        self.bias = None if params.bias is None else nnx.Param(params.bias)
        self.mean, self.var, self.count = map(nnx.BatchStat, state)


def _resolve_training(module: Any, use_running_average: bool | None) -> bool:
    flag = module.use_running_average if use_running_average is None else use_running_average
    if flag is None and not getattr(module, "frozen", False):
        raise ValueError(
            f"No `use_running_average` argument was provided to {type(module).__name__}. "
            "Pass it to the constructor or the call, or set it with .train(), .eval() or nnx.view."
        )
    return flag is not None and not options.validate_mode("use_running_average", flag)


def read_fields[Fields: Params | State | StepState | OnlineState](
    module: nnx.Module, tuple_type: type[Fields]
) -> Fields:
    """Returns the values of the module's variables that are named as the fields of `tuple_type`."""
    return tuple_type._make(_read_variable(module, name) for name in tuple_type._fields)


def _read_variable(module: nnx.Module, name: str) -> Any:
    variable = getattr(module, name, None)
    return None if variable is None else variable.get_value()


def store_updates(module: nnx.Module, updates: layers.Updates) -> None:
    """Writes the module's statistics, and creates those that it lacks."""
    for name, value in lax.stop_gradient(updates).items():
        if hasattr(module, name):
            assign_variable(getattr(module, name), value)
        else:
            setattr(module, name, nnx.data(nnx.BatchStat(value)))


def assign_variable(variable: nnx.Variable, value: Array) -> None:
    """Sets `variable` to `value`. A `jax.Ref` is written in place, and keeps its dtype."""
    if isinstance(variable.get_raw_value(), jax.Ref):
        variable[...] = value.astype(variable.dtype)
    else:
        variable.set_value(value)


def copy_module[Module: nnx.Module](module: Module) -> Module:
    """Copies `module` and its buffers, so that donating or mutating one cannot affect the other."""

    def copy_leaf(leaf: object) -> object:
        if isinstance(leaf, jax.Ref):
            return jax.new_ref(leaf[...])
        return leaf.copy() if isinstance(leaf, Array) else leaf

    graphdef, state = nnx.split(module)
    return nnx.merge(graphdef, jax.tree.map(copy_leaf, state), copy=True)
