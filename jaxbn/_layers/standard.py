"""`batch_norm`: the layer's entry point, where its arguments are validated."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxbn._core import validation
from jaxbn._core.activations import RELU, Activation, Elementwise
from jaxbn._core.devices import is_axis_bound, resolve_device_group
from jaxbn._core.moments import Moments
from jaxbn._core.types import (
    Axis,
    Implementation,
    Operands,
    Params,
    Renorm,
    State,
    StaticConfig,
    get_compute_dtype,
    get_running_state,
)
from jaxbn._layers import collection, dispatch
from jaxbn._utils import exporter

ActivationLike = Literal["relu"] | Elementwise | None


def _collect_moments(params: Params, state: State, x: ArrayLike, **options: Any) -> Array:
    metadata = collection.LayerMetadata(
        validation.validate_flag("training", options.get("training"))
    )
    return collect_batch_norm(params, validation.validate_state(state), x, options, metadata)


@collection.collect_with(_collect_moments)
def batch_norm(
    params: Params,
    state: State,
    x: ArrayLike,
    *,
    training: bool,
    axis: Axis = -1,
    momentum: ArrayLike = 0.99,
    epsilon: ArrayLike = 1e-5,
    unbiased: bool = False,
    dtype: DTypeLike | None = None,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: Sequence[Sequence[int]] | None = None,
    ghost_size: int | None = None,
    renorm: Renorm | None = None,
    adapt: ArrayLike | None = None,
    activation: ActivationLike = None,
    residual: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, State]:
    """Batch Normalization: y = γ·(x − μ) / √(σ² + ε) + β in each channel.

    In training, μ and σ² are the batch's, and the state moves toward them:
    running = momentum·running + (1 − momentum)·batch. A channel keeps its state if it has
    no values, or one that is not finite. At inference, μ and σ² are the state's.

    Args:
        params: γ and β, from `init`.
        state: the running statistics, from `init` or the previous call.
        x: floating-point values of any rank.
        training: a Python bool.
        axis: the feature axis or axes. Statistics are taken over all the others.
        momentum: the weight of the old running statistics in the update. May be traced.
        epsilon: added to the variance.
        unbiased: multiply the variance that enters the state by m / (m − 1), as PyTorch does.
        dtype: of the output; x's by default. Statistics are at least float32.
        mask: true, or not 0, for the values that count. It broadcasts against x, or has x's shape
            without the feature axes. Other values are normalized too, or give 0 if not finite.
        axis_name: a `shard_map`, `pmap` or `vmap` axis to share the statistics over.
        axis_index_groups: share them only within these groups of that axis.
        ghost_size: normalize each run of this many examples along axis 0 on its own.
        renorm: use Batch Renormalization with these limits, which may be traced.
        adapt: at inference, blend the batch's statistics into the state's with this weight, and
            store nothing. 1 is the batch alone. May be traced.
        activation: `"relu"` or an elementwise function: y = activation(norm(x) + residual).
        residual: added before the activation.
        implementation: for training and `adapt`: `"xla"`, the default, or `"reference"` for the
            unoptimized definition.

    Returns:
        y and the new state. Inference returns the state it was given.

    >>> params, state = jaxbn.init(1)
    >>> x = jnp.array([[10001.0], [10003.0]])
    >>> y, state = jaxbn.batch_norm(params, state, x, training=True, momentum=0.5)
    >>> print(y.round(3).ravel(), state.mean, state.var)
    [-1.  1.] [5001.] [1.]
    """
    call = validate_call(
        params,
        state,
        x,
        training=training,
        axis=axis,
        momentum=momentum,
        epsilon=epsilon,
        unbiased=unbiased,
        dtype=dtype,
        mask=mask,
        axis_name=axis_name,
        axis_index_groups=axis_index_groups,
        ghost_size=ghost_size,
        renorm=renorm,
        adapt=adapt,
        activation=activation,
        residual=residual,
        implementation=implementation,
    )
    if call.config.training:
        call.require_two_values()
    y, new_state = call.apply()
    return y, new_state or state


# The signature above is the one list of options and their defaults.
DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(batch_norm).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
}


class LayerCall(NamedTuple):
    """A call's validated arguments."""

    config: StaticConfig
    operands: Operands
    dtype: np.dtype
    # An activation that may close over tracers, so it runs outside the jitted layer, before y is
    # rounded to `dtype`.
    activation: Elementwise | None

    def apply(self) -> tuple[Array, State | None]:
        """Returns y and, in training, the new state."""
        y, state = dispatch.apply_layer(self.config, self.operands)
        return self.apply_activation(y), state

    def require_two_values(self) -> None:
        x = self.operands.x
        if validation.has_one_value(x, self.config.axes, self.config.devices):
            raise ValueError(
                f"x of shape {x.shape} has one value per channel, so it has no batch statistics. "
                "Use a larger batch, axis_name to share statistics, jaxbn.online_norm to learn "
                "from single examples, or training=False with adapt below 1."
            )

    def apply_activation(self, y: Array) -> Array:
        if self.activation is None:
            return y
        if self.operands.mask is not None:
            # Huge padding can overflow the activation's slope, and 0·∞ would reach the gradients.
            value, pullback = jax.vjp(self.activation, jax.lax.stop_gradient(y))
            is_finite = jnp.isfinite(value) & jnp.isfinite(pullback(jnp.ones_like(value))[0])
            y = jnp.where(self.operands.mask | is_finite, y, 0)
        return self.activation(y).astype(self.dtype)


def validate_call(params: Params, state: State, x: ArrayLike, **options: Any) -> LayerCall:
    """Validates `batch_norm`'s arguments, and splits them into static options and operands."""
    if unknown := options.keys() - DEFAULTS.keys():
        raise TypeError(
            f"{min(unknown)!r} is not an option. The options are {', '.join(DEFAULTS)}."
        )
    args = SimpleNamespace(**DEFAULTS | options)
    training = validation.validate_flag("training", args.training)
    params, state, x = (
        validation.validate_params(params),
        validation.validate_state(state),
        validation.validate_floats("x", x),
    )
    validation.validate_channel_shapes(x, args.axis, params=params, state=state)
    validation.validate_epsilon(args.epsilon)
    mask, residual = (
        validation.validate_mask(args.mask, x, args.axis),
        validation.validate_residual(args.residual, x),
    )
    dtype = validation.resolve_output_dtype(args.dtype, x, params, state, residual)
    if args.renorm is not None:
        validation.validate_renorm(args.renorm, dtype)
    if args.ghost_size is not None:
        validation.validate_positive_int("ghost_size", args.ghost_size)
    if args.axis_name is None and args.axis_index_groups is not None:
        raise ValueError("axis_index_groups needs an axis_name, got None")
    if args.implementation not in (None, *get_args(Implementation)):
        raise ValueError(
            f"implementation must be None or one of {get_args(Implementation)}, "
            f"got {args.implementation!r}"
        )
    fused_activation, activation = _split_activation(args.activation)
    update_rate = validation.get_update_rate(args.momentum)
    adapt = validation.validate_adapt(args.adapt)

    config = StaticConfig(
        training,
        validation.get_reduction_axes(args.axis, x.ndim),
        dtype if activation is None else get_compute_dtype(dtype, x.dtype),
        unbiased=validation.validate_flag("unbiased", args.unbiased),
        activation=fused_activation,
    )
    operands = Operands(params, state, x, args.epsilon, adapt, mask, residual)
    if training or (adapt is not None and is_axis_bound(args.axis_name)):
        config = config._replace(
            devices=resolve_device_group(args.axis_name, args.axis_index_groups)
        )
    if training or (adapt is not None and not exporter.is_exporting()):
        config = config._replace(implementation=args.implementation or "xla")
    if training:
        validation.validate_state_precision(state)
        validation.validate_ghost_size(args.ghost_size, x, config.axes)
        config = config._replace(ghost_size=args.ghost_size and int(args.ghost_size))
        operands = operands._replace(batch_weight=update_rate, renorm=args.renorm)
    call = LayerCall(config, operands, dtype, activation)
    if not training and not validation.is_traced(adapt) and adapt == 1:
        call.require_two_values()
    return call


def collect_batch_norm(
    params: Params,
    variables: Any,
    x: ArrayLike,
    options: dict[str, Any],
    metadata: collection.LayerMetadata,
    inference_fn: Callable[[], Array] | None = None,
) -> Array:
    """Records the moments of x. Returns y from those or, if the layer is frozen, from its state.

    Args:
        variables: the state, or what `metadata.codec` reads it from.
        options: `batch_norm`'s.
        inference_fn: computes a frozen layer's y, if that differs from `batch_norm`'s.
    """
    with collection.enter_layer():
        state = get_running_state(
            metadata.codec.read_state(variables) if metadata.codec else variables
        )
        if metadata.codec:  # A library may store its statistics in x's rank, or in half precision.
            shape = validation.get_feature_shape(jnp.asarray(x), options.get("axis", -1))
            state = State(*(a.reshape(shape).astype(get_compute_dtype(a.dtype)) for a in state))
        batch_y, moments = measure_batch(params, state, x, options)
        call = validate_call(params, state, x, **{**options, "training": False})
        stored_y = inference_fn() if inference_fn else call.apply()[0]
        is_frozen = collection.record_moments(metadata, variables, moments, call.operands.epsilon)
        return jnp.where(is_frozen, stored_y, batch_y)


def measure_batch(
    params: Params, state: State, x: ArrayLike, options: dict[str, Any]
) -> tuple[Array, Moments]:
    """Returns y from the batch's own statistics, and those statistics."""
    call = validate_call(params, state, x, **get_collection_options(x, options))
    y, moments = dispatch.normalize_with_moments_jitted(call.config, call.operands)
    assert moments is not None
    return call.apply_activation(y), moments


def get_collection_options(x: ArrayLike, options: dict[str, Any]) -> dict[str, Any]:
    """Returns the options that a layer runs with while its statistics are being collected."""
    # Renormalization and the blend would pull toward the statistics that are being replaced.
    options = options | {"training": True, "renorm": None, "momentum": 1.0}
    # A data-parallel model may run without its named axis here, and the last batch may be short.
    if not is_axis_bound(options.get("axis_name")):
        options |= {"axis_name": None, "axis_index_groups": None}
    if options.get("ghost_size") and np.shape(x)[0] % options["ghost_size"]:
        options["ghost_size"] = None
    return options


def _split_activation(activation: ActivationLike) -> tuple[Activation | None, Elementwise | None]:
    """Returns `(activation to fuse into the layer, function to apply after it)`."""
    if activation is RELU.function or (isinstance(activation, str) and activation == "relu"):
        # jax2onnx emits a single `Relu` for `jax.nn.relu`, and five nodes for the reference form.
        return RELU._replace(reference_fn=jax.nn.relu) if exporter.is_exporting() else RELU, None
    if activation is None or callable(activation):
        return None, activation
    raise ValueError(f"activation must be None, 'relu' or a function, got {activation!r}")
