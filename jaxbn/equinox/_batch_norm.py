"""Equinox's `BatchNorm`, with its variables and update rules, computed by jaxbn's layer."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxbn._adapters import debiased
from jaxbn._adapters import options as conventions
from jaxbn._core import validation
from jaxbn._core.devices import is_axis_bound
from jaxbn._core.types import Params, State
from jaxbn._layers import dispatch, standard
from jaxbn._layers.collection import IS_COLLECTING, LayerMetadata, StateCodec
from jaxbn._statistics.advice import STACKED_STATE_HINT
from jaxbn.equinox import _examples


class BatchNorm(eqx.nn.BatchNorm):
    """`equinox.nn.BatchNorm`, with the same arguments, leaves and state, computed by `batch_norm`.

    Args:
        momentum: a number or, with `mode="batch"`, a function of the step.
        **options: `frozen`, to use the running statistics in every mode, and `unbiased`,
            `ghost_size`, `renorm`, `adapt`, `activation` and `implementation`, as in
            `jaxbn.batch_norm`.

    >>> import equinox as eqx
    >>> layer, state = eqx.nn.make_with_state(jaxbn.equinox.BatchNorm)(1, "batch", mode="batch")
    >>> x = jnp.array([[10001.0], [10003.0]])
    >>> y, state = jax.vmap(layer, (0, None), (0, None), "batch")(x, state)
    >>> print(y.round(3).ravel())
    [-1.  1.]
    """

    # Static, so that the leaves, and with them the checkpoints, are Equinox's.
    options: tuple[tuple[str, Any], ...] = eqx.field(static=True)

    def __init__(
        self,
        input_size: int,
        axis_name: Hashable | Sequence[Hashable],
        eps: float = 1e-5,
        channelwise_affine: bool = True,
        momentum: Any = 0.99,
        inference: bool = False,
        dtype: DTypeLike | None = None,
        mode: Literal["ema", "batch", "legacy"] = "legacy",
        **options: Any,
    ) -> None:
        if callable(momentum):
            options["momentum"], momentum = momentum, 0.99
        super().__init__(
            input_size, axis_name, eps, channelwise_affine, momentum, inference, dtype, mode
        )
        self.options = tuple(sorted(options.items()))
        conventions.validate_options(get_layer_options(self), excluded=("axis",))
        require_mode_support(get_layer_options(self), self.mode)

    def __call__(
        self,
        x: Array,
        state: eqx.nn.State,
        *,
        key: Array | None = None,
        inference: bool | None = None,
        **overrides: Any,
    ) -> tuple[Array, eqx.nn.State]:
        """Normalizes one example, whose channels are on axis 0. Returns y and the new state.

        `overrides` are `mask`, `residual`, `activation`, `momentum`, `renorm` and `adapt`.
        """
        conventions.require_known_options(overrides, conventions.CALL_OPTION_NAMES)
        return call_batch_norm(self, x, state, inference=inference, **overrides)


def get_layer_options(layer: eqx.nn.BatchNorm) -> dict[str, Any]:
    """Returns `batch_norm`'s options and `frozen`, for jaxbn's layer or Equinox's."""
    own = {"momentum": layer.momentum, "epsilon": layer.eps, "axis_name": layer.axis_name}
    extra = layer.options if isinstance(layer, BatchNorm) else ()
    return conventions.EXTRA_DEFAULTS | own | dict(extra)


def require_mode_support(options: Mapping[str, Any], mode: str, path: str = "") -> None:
    names = [name for name in ("ghost_size", "renorm") if options[name] is not None]
    if mode == "ema" and (names := [*names, *conventions.get_schedules(options)]):
        raise ValueError(
            f"{names[0]}={options[names[0]]!r} needs mode='batch', but {path or 'the layer'} has "
            "mode='ema', which normalizes with the running statistics and counts no steps."
        )


class _Variables(NamedTuple):
    mean: Array
    var: Array
    progress: Array  # The step counter in "batch" mode, and the first-time flag in "ema" mode.


@dataclasses.dataclass(frozen=True)
class _Codec(StateCodec):
    decay: float | None  # That of the bias correction. None in "ema" mode, which has none.

    def read_state(self, variables: _Variables) -> State:
        stored = State(variables.mean, variables.var)
        if self.decay is None:
            return conventions.widen_state(stored)
        return debiased.compute_average(stored, variables.progress, self.decay)

    def write_state(self, variables: _Variables, state: Any) -> Any:
        if self.decay is None:
            return (*state, np.zeros_like(variables.progress))
        count = np.maximum(variables.progress, debiased.CONVERGED_COUNT)
        return (*debiased.compute_hidden(state, count, self.decay), count)

    def get_step_count(self, variables: _Variables) -> int | None:
        return None if self.decay is None else int(variables.progress.max())


def call_batch_norm(
    layer: Any,
    x: ArrayLike,
    state: eqx.nn.State,
    *,
    key: Array | None = None,
    inference: bool | None = None,
    **overrides: Any,
) -> tuple[Array, eqx.nn.State]:
    """Implements `__call__` for jaxbn's layer, and for Equinox's while statistics are collected."""
    options = get_layer_options(layer) | conventions.drop_unset(overrides)
    require_mode_support(options, layer.mode)
    inference = layer.inference if inference is None else inference
    is_training = not conventions.validate_mode("inference", inference)
    if layer.mode == "ema":
        codec, indices = _Codec(None), (layer.ema_state_index, layer.ema_first_time_index)
    else:
        codec, indices = _Codec(layer.momentum), (layer.batch_state_index, layer.batch_counter)
    metadata = LayerMetadata(is_training, options.pop("frozen"), codec)
    variables = _Variables._make(map(jnp.asarray, (*state.get(indices[0]), state.get(indices[1]))))
    params, x = Params(layer.weight, layer.bias), conventions.promote_to_floats(x)
    if (shape := variables.mean.shape) != x.shape[:1]:
        hint = STACKED_STATE_HINT if len(shape) > 1 else "Map the batch with jax.vmap."
        raise ValueError(
            f"x must be one example with its channels on axis 0, but it has shape {x.shape}, and "
            f"the layer's statistics have shape {shape}. {hint}"
        )
    if options.get("dtype") is None:
        statistics = None if metadata.updates_state and layer.mode == "batch" else variables[:2]
        options["dtype"] = conventions.get_promoted_dtype(
            x, params, statistics, options.get("residual")
        )
    options["axis"], axis_name = 0, options["axis_name"]

    if IS_COLLECTING.value:
        options = debiased.drop_schedules(options)
        return _examples.collect_example(params, variables, x, options, metadata), state
    if not metadata.updates_state:
        return _apply_inference(params, codec.read_state(variables), x, options), state
    if not is_axis_bound(axis_name):
        raise NameError(  # The exception type that Equinox documents.
            f"axis_name={axis_name!r} is unbound. In training, call the model inside "
            "jax.vmap(model, in_axes=(0, None), out_axes=(0, None), axis_name=...)."
        )
    train_fn = _train_ema if layer.mode == "ema" else _train_batch
    y, new = train_fn(codec, params, variables, x, options)
    # A `State` cannot change its dtypes, so a value that overflows its dtype is not stored.
    statistics = tuple(
        jnp.where(jnp.isfinite(array.astype(old.dtype)), array.astype(old.dtype), old)
        for array, old in zip(new[:2], variables[:2], strict=True)
    )
    return y, state.set(indices[0], statistics).set(indices[1], new.progress)


def _apply_inference(params: Params, stored: State, x: Array, options: dict[str, Any]) -> Array:
    if options["adapt"] is None or not is_axis_bound(options["axis_name"]):
        return debiased.apply_inference(params, stored, x, options)
    y = debiased.apply_inference(params, stored, *_examples.gather_batch(x, options))
    return _examples.select_example(y, options["axis_name"])


def _train_batch(
    codec: _Codec, params: Params, variables: _Variables, x: Array, options: dict[str, Any]
) -> tuple[Array, _Variables]:
    """Normalizes with the batch's statistics, and updates their bias-corrected average."""
    arguments = params, State(variables.mean, variables.var), variables.progress, codec.decay
    # The layer's own batching rule covers the usual case, and lets `fuse` see the whole batch.
    if options["ghost_size"] is None and len(jax.tree.leaves(options["axis_name"])) == 1:
        y, _, hidden = debiased.apply_training(*arguments, x, options)
    else:
        y, _, hidden = debiased.apply_training(*arguments, *_examples.gather_batch(x, options))
        y = _examples.select_example(y, options["axis_name"])
    return y, _Variables(hidden.mean, hidden.var, variables.progress + 1)


def _train_ema(
    codec: _Codec, params: Params, variables: _Variables, x: Array, options: dict[str, Any]
) -> tuple[Array, _Variables]:
    """Updates the running statistics, then normalizes with them. The first batch replaces them."""
    old, is_first = codec.read_state(variables), variables.progress
    validation.validate_scalar("momentum", options["momentum"], 0, 1)
    update_options = {"training": True, "momentum": jnp.where(is_first, 0, options["momentum"])}
    # The layer replaces a negative variance by the batch's, so one that remains saw no valid batch.
    marked = State(old.mean, jnp.where(is_first, -1, old.var))
    batch, batch_options = _examples.gather_batch(x, options | update_options)
    config, operands, *_ = standard.validate_call(params, marked, batch, **batch_options)
    _, moments = dispatch.normalize_with_moments_jitted(config, operands)
    new = dispatch.compute_new_state(config, operands, moments)
    assert new is not None
    is_unset = new.var < 0
    new = new._replace(var=jnp.where(is_unset, 1, new.var))
    y = debiased.apply_inference(params, new, x, options | {"adapt": None})
    return y, _Variables(*new, is_first & is_unset.any())
