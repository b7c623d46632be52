"""The layer's parameters and statistics, and the validated arguments of one call."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxbn._core.activations import Activation
from jaxbn._core.devices import DeviceGroup

Axis = int | Sequence[int]


class Params(NamedTuple):
    """The learned γ and β, one entry per channel. `None` disables either."""

    scale: Array | None
    bias: Array | None


class State(NamedTuple):
    """The running mean and variance, one entry per channel."""

    mean: Array
    var: Array


class StepState(NamedTuple):
    """Running statistics for each time step, and the number of values that reached each step."""

    mean: Array  # (max_steps, channels)
    var: Array  # (max_steps, channels)
    count: Array  # (max_steps,)  # pyright: ignore[reportIncompatibleMethodOverride]


class OnlineState(NamedTuple):
    """Running statistics, and the moving averages that replace the batch's gradient sums."""

    mean: Array
    var: Array
    # −n, where `mean` and `var` summarize n values. If positive, the fraction of their weight that
    # comes from data rather than from the initial values.
    filled: Array
    dscale: Array  # The average ∂γ.
    dbias: Array  # The average ∂β.
    observed: Array  # 1 − momentum^steps: the bias correction of `dscale` and `dbias`.
    unobserved: Array  # The number of training calls since they were last updated.
    loss_scale: Array


Statistics = State | StepState | OnlineState


def get_running_state(state: Statistics) -> State:
    return State(state.mean, state.var)


class Renorm(NamedTuple):
    """Batch Renormalization's limits: r stays in [1 / r_max, r_max] and d in ±d_max."""

    r_max: ArrayLike = 3.0
    d_max: ArrayLike = 5.0


def init(
    num_features: int | Sequence[int],
    *,
    use_scale: bool = True,
    use_bias: bool = True,
    dtype: DTypeLike = jnp.float32,
) -> tuple[Params, State]:
    """Returns the initial `(params, state)`: γ = 1, β = 0, running mean 0, running variance 1.

    Args:
        num_features: the number of channels, or their shape if `axis` will be a tuple.
        use_scale: whether to learn γ.
        use_bias: whether to learn β.
        dtype: the dtype of γ and β. The state is at least float32, and its variance is real.

    >>> params, state = jaxbn.init(2, use_bias=False)
    >>> params
    Params(scale=Array([1., 1.], dtype=float32), bias=None)
    """
    shape = tuple(num_features) if isinstance(num_features, Sequence) else (num_features,)
    if not all(is_integer(size) for size in shape):
        raise TypeError(f"num_features must be an int or a tuple of ints, got {num_features!r}")
    if any(size < 1 for size in shape):
        raise ValueError(f"num_features must be positive, got {num_features!r}")
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"dtype must be a floating-point type, got {jnp.dtype(dtype)}")
    params = Params(
        jnp.ones(shape, dtype) if use_scale else None,
        jnp.zeros(shape, dtype) if use_bias else None,
    )
    mean = jnp.zeros(shape, get_compute_dtype(dtype))
    return params, State(mean, jnp.ones(shape, mean.real.dtype))


def is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def get_compute_dtype(*dtypes: DTypeLike) -> np.dtype:
    """Returns the promotion of float32 and the inexact types in `dtypes`."""
    inexact = [jnp.dtype(dtype) for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]
    # NumPy's promotion is used because JAX's raises under strict dtype promotion.
    return np.result_type(np.float32, *(dtype for dtype in inexact if dtype.itemsize > 2))


Implementation = Literal["xla", "reference"]


class Operands(NamedTuple):
    """The array arguments, any of which may be traced."""

    params: Params
    running: State
    x: Array
    epsilon: Array
    # The weight of the batch against the running statistics: 1 − momentum in training, and `adapt`
    # at inference. None for inference without `adapt`, which needs no moments of the batch.
    batch_weight: Array | None = None
    mask: Array | None = None
    residual: Array | None = None
    renorm: Renorm | None = None
    activation_args: tuple[Array, ...] = ()  # Such as a PReLU's slopes.


class StaticConfig(NamedTuple):
    """The options that are fixed at compile time."""

    training: bool
    axes: tuple[int, ...]  # The reduction axes.
    dtype: np.dtype  # The dtype of y.
    devices: DeviceGroup | None = None
    ghost_size: int | None = None
    unbiased: bool = False
    activation: Activation | None = None
    implementation: Implementation = "reference"
