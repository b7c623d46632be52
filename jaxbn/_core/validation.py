"""Argument validation. Each error names the parameter, the value received and the fix."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike, DTypeLike

from jaxbn._core.devices import DeviceGroup
from jaxbn._core.types import Axis, OnlineState, Params, Renorm, State, StepState, is_integer


def is_traced(value: object) -> bool:
    return isinstance(value, Tracer)


def validate_floats(name: str, value: ArrayLike | None) -> Array:
    array = _convert_to_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        raise TypeError(
            f"{name} must hold floating-point values, got {array.dtype}. "
            f"Convert it first: {name}.astype(jnp.float32)."
        )
    return array


def validate_flag(name: str, value: object) -> bool:
    if isinstance(value, bool):
        return value
    if is_traced(value):
        raise TypeError(
            f"{name} must be a Python bool, got a traced value. "
            f"Mark it as static: jax.jit(f, static_argnames={name!r})."
        )
    if np.asarray(value).shape != () or np.asarray(value).dtype != bool:
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def validate_scalar(name: str, value: Any, low: float, high: float = math.inf) -> None:
    """Requires a real scalar in [`low`, `high`]. The range of a traced value is not checked."""
    if not isinstance(value, int | float):
        array = _convert_to_array(name, value)
        if array.ndim or jnp.iscomplexobj(array):
            raise TypeError(f"{name} must be one real number, got {jax.typeof(array).str_short()}")
    if not is_traced(value) and not low <= float(value) <= high:
        expected = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise ValueError(f"{name} must be {expected}, got {value}")


def validate_epsilon(value: Any) -> None:
    validate_scalar("epsilon", value, 0)
    if not is_traced(value) and math.isinf(value):
        raise ValueError(f"epsilon must be finite, got {value}")


def get_update_rate(momentum: Any) -> Array:
    """Returns 1 − momentum, or 0 for a traced `momentum` outside [0, 1], which cannot raise."""
    validate_scalar("momentum", momentum, 0, 1)
    rate = 1.0 - momentum
    return jnp.where((rate >= 0) & (rate <= 1), rate, 0) if is_traced(rate) else rate


def validate_adapt(adapt: Any) -> Array | None:
    """Returns `adapt`, or NaN for a traced value outside [0, 1], which cannot raise."""
    if adapt is None:
        return None
    validate_scalar("adapt", adapt, 0, 1)
    return adapt + 0 / jnp.where((adapt >= 0) & (adapt <= 1), 1, 0) if is_traced(adapt) else adapt


def validate_positive_int(name: str, value: Any) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} must be a Python int, got {value!r}")
    validate_scalar(name, value, 1)
    return int(value)


def validate_renorm(limits: object, dtype: DTypeLike = jnp.float32) -> None:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"renorm clips real values only, got dtype {dtype}. Pass renorm=None.")
    if not isinstance(limits, Renorm):
        raise TypeError(f"renorm must be a jaxbn.Renorm(r_max, d_max), got {limits!r}")
    validate_scalar("r_max", limits.r_max, 1)
    validate_scalar("d_max", limits.d_max, 0)


def resolve_output_dtype(dtype: DTypeLike | None, x: Array, *others: object) -> np.dtype:
    dtype = jax.dtypes.canonicalize_dtype(x.dtype if dtype is None else dtype)
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"dtype must be a floating-point type, got {dtype}")
    if dtype.kind != "c" and any(a.dtype.kind == "c" for a in jax.tree.leaves((x, others))):
        raise TypeError(f"dtype must be complex when x, params or residual is complex, got {dtype}")
    return dtype


def get_feature_axes(axis: Axis, ndim: int) -> tuple[int, ...]:
    """Returns `axis` as a sorted tuple of non-negative axes."""
    axes = tuple(axis) if isinstance(axis, Sequence) else (axis,)
    if not all(is_integer(a) for a in axes):
        raise TypeError(f"axis must be an int or a tuple of ints, got {axis!r}")
    if not all(-ndim <= a < ndim for a in axes):
        raise ValueError(f"axis={axis} is out of range for an array with {ndim} dimensions")
    return tuple(sorted({int(a) % ndim for a in axes}))


def get_reduction_axes(axis: Axis, ndim: int) -> tuple[int, ...]:
    """Returns the axes that statistics are reduced over: all but the feature axes."""
    feature_axes = get_feature_axes(axis, ndim)
    return tuple(a for a in range(ndim) if a not in feature_axes)


def get_feature_shape(x: Array, axis: Axis) -> tuple[int, ...]:
    return tuple(x.shape[a] for a in get_feature_axes(axis, x.ndim))


def has_one_value(x: Array, axes: tuple[int, ...], devices: DeviceGroup | None = None) -> bool:
    """Whether reducing x over `axes` and `devices` covers exactly one value per channel."""
    return math.prod(x.shape[a] for a in axes) * (devices.size if devices else 1) == 1


def validate_ghost_size(size: int | None, x: Array, axes: tuple[int, ...]) -> None:
    if size is None:
        return
    if 0 not in axes:
        raise ValueError(
            f"ghost_size={size} splits axis 0, which is a feature axis of x of shape {x.shape}. "
            "Move the batch to axis 0, or omit ghost_size."
        )
    if x.shape[0] % size != 0:
        raise ValueError(
            f"ghost_size={size} does not divide the batch of {x.shape[0]} examples. "
            "Choose a divisor, or pad the batch and mask the padding."
        )
    if size == 1 and has_one_value(x, axes[1:]):
        raise ValueError(
            f"ghost_size=1 leaves one value per channel in x of shape {x.shape}. Use 2 or more."
        )


def validate_params(value: object) -> Params:
    return _validate_container("params", value, Params)


def validate_state[Container: Params | State | StepState | OnlineState](
    value: object, container_type: type[Container] = State
) -> Container:
    return _validate_container("state", value, container_type)


def validate_state_precision(state: State) -> None:
    mean, var = state
    if min(mean.dtype.itemsize, var.dtype.itemsize) < 4:
        raise TypeError(
            f"state must be at least float32 to train, got {mean.dtype} and "
            f"{var.dtype}: at lower precision, updates are lost to rounding. "
            "Convert it: jax.tree.map(jnp.float32, state)."
        )


def validate_channel_shapes(x: Array, axis: Axis, **trees: Params | State) -> None:
    """Requires each array of the params or state to have one entry per channel of x."""
    expected = get_feature_shape(x, axis)
    for name, tree in trees.items():
        for field, array in tree._asdict().items():
            if array is not None and array.shape != expected:
                matching_axes = [a for a, size in enumerate(x.shape) if (size,) == array.shape]
                hint = (
                    f"Did you mean axis={matching_axes[0]}?"
                    if matching_axes
                    else "Check axis or num_features."
                )
                raise ValueError(
                    f"{name}.{field} has shape {array.shape}, but x of shape {x.shape} with "
                    f"axis={axis} needs {expected}. {hint}"
                )


def validate_mask(value: ArrayLike | None, x: Array, axis: Axis) -> Array | None:
    """Returns the mask as booleans of x's rank. As in Flax, any nonzero number is true."""
    if value is None:
        return None
    array = _convert_to_array("mask", value)
    feature_axes = get_feature_axes(axis, x.ndim)
    position_shape = tuple(size for a, size in enumerate(x.shape) if a not in feature_axes)
    candidate_shapes = []
    if _can_broadcast(array.shape, x.shape):
        candidate_shapes.append((1,) * (x.ndim - array.ndim) + array.shape)
    if array.shape == position_shape:
        candidate_shapes.append(
            tuple(1 if a in feature_axes else size for a, size in enumerate(x.shape))
        )
    if not candidate_shapes:
        raise ValueError(
            f"mask has shape {array.shape}, but must broadcast against x's shape {x.shape}, "
            f"or be {position_shape} to mask positions"
        )
    if candidate_shapes[0] != candidate_shapes[-1]:
        raise ValueError(
            f"mask of shape {array.shape} is ambiguous for x of shape {x.shape}. Reshape it to "
            f"{candidate_shapes[0]} to broadcast it, or to {candidate_shapes[1]} to mask positions."
        )
    return array.astype(bool).reshape(candidate_shapes[0])


def validate_residual(value: ArrayLike | None, x: Array) -> Array | None:
    if value is None:
        return None
    array = validate_floats("residual", value)
    if not _can_broadcast(array.shape, x.shape):
        raise ValueError(
            f"residual has shape {array.shape}, but must broadcast to x's shape {x.shape}"
        )
    return array if array.shape == x.shape else jnp.broadcast_to(array, x.shape)


def _can_broadcast(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(
        size in (1, target_size) for size, target_size in pairs
    )


def _convert_to_array(name: str, value: object) -> Array:
    if isinstance(value, Array):
        return value
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError):
        hint = ". batch_norm returns (y, state): unpack it." if type(value) is tuple else ""
        raise TypeError(f"{name} must be numeric, got {type(value).__name__}{hint}") from None


def _validate_container[Container: Params | State | StepState | OnlineState](
    name: str, value: object, container_type: type[Container]
) -> Container:
    if not isinstance(value, container_type):
        is_swapped = isinstance(value, State if container_type is Params else Params)
        init_name = {StepState: "init_steps", OnlineState: "init_online"}.get(
            container_type, "init"
        )
        hint = (
            "The order is params, then state."
            if is_swapped
            else f"Create it with jaxbn.{init_name}."
        )
        if isinstance(value, Mapping):
            hint = f"Convert it: jaxbn.{container_type.__name__}(**{name})."
        raise TypeError(
            f"{name} must be a jaxbn.{container_type.__name__}, got {type(value).__name__}. {hint}"
        )
    return container_type._make(
        None
        if array is None and container_type is Params
        else validate_floats(f"{name}.{field}", array)
        for field, array in zip(container_type._fields, value, strict=True)
    )
