"""Haiku's `BatchNorm`, with its variables and update rule, computed by jaxbn's layer."""

from collections.abc import Mapping, Sequence
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxbn._adapters import debiased
from jaxbn._adapters import options as conventions
from jaxbn._core import validation
from jaxbn._core.devices import is_axis_bound
from jaxbn._core.types import Params, State, get_compute_dtype, init
from jaxbn._layers import standard
from jaxbn._layers.collection import IS_COLLECTING, LayerMetadata
from jaxbn.haiku._variables import HaikuCodec, Variables, load_pair, store_variables

# The active conversions, outermost last. Unlike a global, this is part of `jit`'s cache key.
CONVERSIONS = jax.make_user_context(())


class BatchNorm(hk.BatchNorm):
    """`haiku.BatchNorm`, with the same arguments, params and state, computed by `batch_norm`.

    Args:
        **options: `frozen`, to use the running statistics in every mode, and `unbiased`,
            `ghost_size`, `renorm`, `adapt`, `activation`, `dtype` and `implementation`, as in
            `jaxbn.batch_norm`. `renorm` may be a function of the step, and so may `momentum`,
            which then takes the place of `decay_rate`.

    >>> import haiku as hk
    >>> net = hk.transform_with_state(lambda x: jaxbn.haiku.BatchNorm(True, True, 0.9)(x, True))
    >>> x = jnp.array([[10001.0], [10003.0]])
    >>> y, state = net.apply(*net.init(jax.random.key(0), x), None, x)
    >>> print(y.round(3).ravel(), state["batch_norm/~/var_ema"]["average"])
    [-1.  1.] [[1.]]
    """

    def __init__(
        self,
        create_scale: bool,
        create_offset: bool,
        decay_rate: float,
        eps: float = 1e-5,
        scale_init: hk.initializers.Initializer | None = None,
        offset_init: hk.initializers.Initializer | None = None,
        axis: Sequence[int] | None = None,
        cross_replica_axis: str | Sequence[str] | None = None,
        cross_replica_axis_index_groups: Sequence[Sequence[int]] | None = None,
        data_format: str = "channels_last",
        name: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            *(create_scale, create_offset, decay_rate, eps, scale_init, offset_init, axis),
            *(cross_replica_axis, cross_replica_axis_index_groups, data_format, name),
        )
        conventions.validate_options(options, excluded=("axis",))
        self.options = options

    def __call__(
        self,
        inputs: Array,
        is_training: bool,
        test_local_stats: bool = False,
        scale: Array | None = None,
        offset: Array | None = None,
        **overrides: Any,
    ) -> Array:
        """`overrides` are `mask`, `residual`, `activation`, `momentum`, `renorm` and `adapt`."""
        conventions.require_known_options(overrides, conventions.CALL_OPTION_NAMES)
        return call_batch_norm(
            self, inputs, is_training, test_local_stats, scale, offset, **overrides
        )


def call_batch_norm(
    layer: hk.BatchNorm,
    inputs: ArrayLike,
    is_training: bool,
    test_local_stats: bool = False,
    scale: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    **overrides: Any,
) -> Array:
    """Implements `__call__` for jaxbn's `BatchNorm`, and for Haiku's in a converted function."""
    x, options = conventions.promote_to_floats(inputs), _get_options(layer, overrides)
    is_training = conventions.validate_mode("is_training", is_training)
    # `init` creates a frozen layer's state too.
    frozen = options.pop("frozen") and not hk.running_init()
    if layer.axis is None:
        options["axis"] = (layer.channel_index,) if x.ndim else ()
    else:  # Haiku's `axis` lists the reduction axes, and jaxbn's lists the others.
        options["axis"] = validation.get_reduction_axes(tuple(layer.axis), x.ndim)
    axes = validation.get_feature_axes(options["axis"], x.ndim)
    shape = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
    params = _resolve_affine(layer, x, shape, (scale, offset), options)

    with CONVERSIONS(()):  # Layers of equal shape then share one `jit` trace.
        if test_local_stats and not (is_training or frozen):  # This reads and writes no state.
            _, unit = init(validation.get_feature_shape(x, axes))
            options = debiased.drop_schedules(options) | {"training": True}
            return standard.validate_call(params, unit, x, **options).apply()[0]
        if IS_COLLECTING.value:
            average, hidden = (load_pair(layer, name, shape) for name in ("average", "hidden"))
            variables = Variables(average, hidden, load_pair(layer, "counter", ()))
            metadata = LayerMetadata(is_training, frozen, HaikuCodec())
            options = debiased.drop_schedules(options)
            return standard.collect_batch_norm(params, variables, x, options, metadata)
        if is_training and not frozen:
            return _train_layer(layer, params, x, shape, options)
        average = _to_feature_shape(load_pair(layer, "average", shape), x, options)
        return debiased.apply_inference(params, average, x, options)


def _train_layer(
    layer: hk.BatchNorm, params: Params, x: Array, shape: tuple[int, ...], options: dict[str, Any]
) -> Array:
    """Normalizes with the batch's statistics, and updates their bias-corrected average."""
    # In half precision, a moving average stalls, so the state is at least float32.
    hidden = load_pair(layer, "hidden", shape, get_compute_dtype(x.dtype), jnp.zeros)
    counter = load_pair(layer, "counter", (), jnp.int32, jnp.zeros)
    hidden, decay = _to_feature_shape(hidden, x, options), layer.mean_ema.decay
    y, *statistics = debiased.apply_training(params, hidden, counter.mean, decay, x, options)
    average, hidden = jax.tree.map(lambda array: array.reshape(shape), statistics)
    store_variables(layer, Variables(average, hidden, State._make(n + 1 for n in counter)))
    return y


def _to_feature_shape(state: State, x: Array, options: Mapping[str, Any]) -> State:
    shape = validation.get_feature_shape(x, options["axis"])
    return conventions.widen_state(State._make(array.reshape(shape) for array in state))


def _get_options(layer: hk.BatchNorm, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `batch_norm`'s options and `frozen`. The outermost conversion wins."""
    validation.validate_scalar("decay_rate", layer.mean_ema.decay, 0, 1)
    options = conventions.EXTRA_DEFAULTS | {
        "momentum": layer.mean_ema.decay,
        "epsilon": layer.eps,
        "axis_name": layer.cross_replica_axis or None,
        "axis_index_groups": layer.cross_replica_axis_index_groups,
    }
    options |= layer.options if isinstance(layer, BatchNorm) else {}
    for conversion in CONVERSIONS.value:
        options |= conversion.get_options(layer.module_name)
    options |= conventions.drop_unset(overrides)
    if hk.running_init():  # It runs on a dummy batch, often outside any named axis.
        options["ghost_size"] = None
        options["axis_name"] = options["axis_name"] if is_axis_bound(options["axis_name"]) else None
    return options | ({"axis_index_groups": None} if options["axis_name"] is None else {})


def _resolve_affine(
    layer: hk.BatchNorm,
    x: Array,
    shape: tuple[int, ...],
    arguments: Sequence[Any],
    options: dict[str, Any],
) -> Params:
    """Returns the per-channel γ and β, and sets `options["dtype"]`. `shape` is the state's.

    A `scale` or `offset` that varies within a channel becomes part of `options["activation"]`.
    """
    # Haiku matches `axis` against non-negative axes only when it shapes its parameters.
    is_reduced = [layer.axis is None or axis in layer.axis for axis in range(x.ndim)]
    parameter_shape = [a if r else b for r, a, b in zip(is_reduced, shape, x.shape, strict=True)]
    arrays = []
    for name, value in zip(("scale", "offset"), arguments, strict=True):
        if getattr(layer, f"create_{name}"):
            if value is not None:
                raise ValueError(
                    f"{name} must be None if create_{name}=True, got shape {jnp.shape(value)}. "
                    f"Omit it, or pass create_{name}=False."
                )
            value = hk.get_parameter(name, parameter_shape, x.dtype, getattr(layer, f"{name}_init"))
        arrays.append(value)
    if options.get("dtype") is None:
        options["dtype"] = conventions.get_promoted_dtype(x, arrays, options.get("residual"))
    params = jax.tree.map(conventions.promote_to_floats, Params(*arrays))
    if jnp.broadcast_shapes(shape, *(array.shape for array in jax.tree.leaves(params))) == shape:
        feature_shape = validation.get_feature_shape(x, options["axis"])
        return jax.tree.map(lambda a: jnp.broadcast_to(a, shape).reshape(feature_shape), params)

    activation, residual = options["activation"], options.pop("residual", None)

    def apply_affine(y: Array) -> Array:
        y = y if params.scale is None else y * params.scale.astype(y.dtype)
        y = sum((a.astype(y.dtype) for a in jax.tree.leaves((params.bias, residual))), y)
        return y if activation is None else (jax.nn.relu if activation == "relu" else activation)(y)

    options["activation"] = apply_affine
    return Params(None, None)
