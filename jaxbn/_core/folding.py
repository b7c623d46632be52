"""Inference as a fixed affine map, alone or folded into the preceding linear layer."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxbn._core import validation
from jaxbn._core.types import Axis, OnlineState, Params, State, get_compute_dtype


def fold(params: Params, state: State, *, epsilon: ArrayLike = 1e-5) -> tuple[Array, Array]:
    """Returns `(gain, shift)`, in at least float32, such that inference is `x * gain + shift`.

    gain = γ / √(var + ε) and shift = β − gain·mean. This form loses precision to cancellation
    when abs(mean) / std is large; `batch_norm` avoids that by subtracting the mean first.

    >>> params, _ = jaxbn.init(1)
    >>> print(*jaxbn.fold(params, jaxbn.State(jnp.array([6.0]), jnp.array([4.0])), epsilon=0))
    [0.5] [-3.]
    """
    return _compute_effective_affine(*_validate_layer(params, state, epsilon), epsilon)


def fold_into(
    kernel: ArrayLike,
    bias: ArrayLike | None,
    params: Params,
    state: State,
    *,
    axis: Axis = -1,
    epsilon: ArrayLike = 1e-5,
) -> tuple[Array, Array]:
    """Returns the `(kernel, bias)` equivalent to a dense layer or convolution, then batch norm.

    Args:
        kernel: the preceding layer's kernel, which may be grouped or depthwise.
        bias: the preceding layer's bias, or `None`. The result always has a bias.
        params: the batch norm's γ and β.
        state: its running statistics.
        axis: the kernel's output-feature axis or axes. The default is the last, as in Flax.
        epsilon: the batch norm's ε.

    >>> params, _ = jaxbn.init(1)
    >>> state = jaxbn.State(jnp.array([6.0]), jnp.array([4.0]))
    >>> print(*jaxbn.fold_into(jnp.array([[8.0]]), None, params, state, epsilon=0))
    [[4.]] [-3.]
    """
    kernel = validation.validate_floats("kernel", kernel)
    params, state = _validate_layer(params, state, epsilon)
    if validation.get_feature_shape(kernel, axis) != state.mean.shape:
        raise ValueError(
            f"kernel of shape {kernel.shape} must have {state.mean.shape} channels "
            f"on axis={axis}. Set axis to its output-feature axis: 0 for PyTorch's layout. "
            "For a stack of layers, as from scan, vmap this function."
        )
    bias = (
        jnp.zeros_like(state.mean, kernel.dtype)
        if bias is None
        else validation.validate_floats("bias", bias)
    )
    if bias.shape != state.mean.shape:
        raise ValueError(f"bias has shape {bias.shape}, but must have {state.mean.shape}")
    scaled_kernel, folded_bias = fold_without_rounding(kernel, bias, params, state, axis, epsilon)
    if kernel.dtype == jnp.float16:  # The other dtypes have at least float32's range.
        _check_float16_range("kernel", is_representable(scaled_kernel, kernel.dtype))
    if bias.dtype == jnp.float16:
        _check_float16_range("bias", jnp.isfinite(folded_bias.astype(bias.dtype)).all())
    return scaled_kernel.astype(kernel.dtype), folded_bias.astype(bias.dtype)


def fold_without_rounding(
    kernel: Array, bias: Array, params: Params, state: State, axis: Axis, epsilon: ArrayLike
) -> tuple[Array, Array]:
    """`fold_into` without validation or the final downcast. Also accepts NumPy arrays."""
    # Subtracting the bias from the mean before scaling makes a large bias cancel exactly.
    compute_dtype = get_compute_dtype(kernel.dtype, bias.dtype, state.mean.dtype)
    shifted_state = state._replace(
        mean=state.mean.astype(compute_dtype) - bias.astype(compute_dtype)
    )
    effective_scale, folded_bias = _compute_effective_affine(params, shifted_state, epsilon)
    effective_scale = effective_scale.__array_namespace__().expand_dims(
        effective_scale, validation.get_reduction_axes(axis, kernel.ndim)
    )
    return kernel.astype(effective_scale.dtype) * effective_scale, folded_bias


def _compute_effective_affine(
    params: Params, state: State, epsilon: ArrayLike
) -> tuple[Array, Array]:
    compute_dtype = get_compute_dtype(*(array.dtype for array in jax.tree.leaves((params, state))))
    (scale, bias), (mean, var) = jax.tree.map(
        lambda array: array.astype(compute_dtype), (params, state)
    )
    xp = var.__array_namespace__()
    effective_scale = (1 if scale is None else scale) / xp.sqrt(
        var + xp.asarray(epsilon, compute_dtype)
    )
    return effective_scale, (0 if bias is None else bias) - effective_scale * mean


def is_representable(values: Array | np.ndarray, dtype: DTypeLike) -> Array:
    """Whether the L1 error of casting `values` to `dtype` is within its relative precision.

    Overflow fails the check. A few values may underflow, as in channels that are always zero.
    """
    cast_error = abs(values.astype(dtype).astype(values.dtype) - values).sum()
    return cast_error <= float(jnp.finfo(dtype).eps) * abs(values).sum()


def _check_float16_range(name: str, is_in_range: Array) -> None:
    def raise_if_out_of_range(is_in_range: Array) -> None:
        if not np.all(is_in_range):
            raise ValueError(
                f"the folded {name} is out of float16's range (6e-05 to 65504) after scaling by "
                f"γ / √(var + ε). Cast {name} to float32 or bfloat16, or do not fold this norm."
            )

    jax.debug.callback(raise_if_out_of_range, is_in_range) if validation.is_traced(
        is_in_range
    ) else raise_if_out_of_range(is_in_range)


def _validate_layer(params: Params, state: State, epsilon: ArrayLike) -> tuple[Params, State]:
    if isinstance(state, OnlineState):
        raise TypeError(
            "state is an OnlineState, and online_norm clips outliers at inference, which an affine "
            "map cannot. Use jaxbn.fuse, which folds the norm and keeps the clipping, or pass "
            "jaxbn.State(state.mean, state.var) to fold without it."
        )
    layer = validation.validate_params(params), validation.validate_state(state)
    validation.validate_epsilon(epsilon)
    if len({array.shape for array in jax.tree.leaves(layer)}) > 1:
        shapes = jax.tree.map(jnp.shape, layer)
        raise ValueError(f"params and state must have one shape, got {shapes[0]} and {shapes[1]}")
    return layer
