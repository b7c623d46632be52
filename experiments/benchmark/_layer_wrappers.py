"""Wraps jaxbn's and Flax's layers in one pure signature, and builds the step that is timed."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

import jaxbn


class FunctionalLayer(NamedTuple):
    apply_fn: Callable[..., tuple[Array, Any]]  # (params, state, x, **options) -> (y, new state)
    params: Any
    state: Any


def create_batch_norm(
    interface: str,
    use_jaxbn: bool,
    x: Array,
    training: bool = True,
    relu: bool = False,
    **options: Any,
) -> FunctionalLayer:
    """Flax has no functional interface, so linen is the baseline for `interface="function"`."""
    channels, options = x.shape[options.get("axis", -1)], options | {"dtype": x.dtype}
    if use_jaxbn and relu:
        options["activation"] = "relu"
    if use_jaxbn and interface == "function":

        def apply_function(
            params: Any, state: Any, x: Array, **call_options: Any
        ) -> tuple[Array, Any]:
            return jaxbn.batch_norm(params, state, x, training=training, **options, **call_options)

        return FunctionalLayer(apply_function, *jaxbn.init(channels))
    options["use_running_average"] = not training
    if interface == "nnx":
        layer_class = jaxbn.nnx.BatchNorm if use_jaxbn else nnx.BatchNorm
        layer = wrap_nnx_module(layer_class(channels, rngs=nnx.Rngs(0), **options))
    else:
        layer = wrap_linen_module(
            (jaxbn.linen.BatchNorm if use_jaxbn else nn.BatchNorm)(**options), x
        )
    if use_jaxbn:
        return layer

    def apply_unfused(
        params: Any, state: Any, x: Array, residual: Any = None, **call_options: Any
    ) -> Any:
        y, state = layer.apply_fn(params, state, x, **call_options)
        y = y if residual is None else y + residual
        return jax.nn.relu(y) if relu else y, state

    return layer._replace(apply_fn=apply_unfused)


def create_online_norm(interface: str, use_jaxbn: bool, x: Array, **_: object) -> FunctionalLayer:
    """Flax has no online normalization, so `LayerNorm` is the baseline."""
    channels, rngs = x.shape[-1], nnx.Rngs(0)
    if use_jaxbn and interface == "function":
        return FunctionalLayer(
            partial(jaxbn.online_norm, training=True), *jaxbn.init_online(channels)
        )
    if interface == "nnx":
        return wrap_nnx_module(
            (jaxbn.nnx.OnlineNorm if use_jaxbn else nnx.LayerNorm)(channels, rngs=rngs)
        )
    return wrap_linen_module(jaxbn.linen.OnlineNorm(False) if use_jaxbn else nn.LayerNorm(), x)


def wrap_linen_module(module: nn.Module, x: Array) -> FunctionalLayer:
    def apply_fn(params: Any, state: Any, x: Array, **call_options: Any) -> Any:
        return module.apply({"params": params, **state}, x, mutable=["batch_stats"], **call_options)

    state, params = flax.core.pop(module.init(jax.random.key(0), x), "params")
    return FunctionalLayer(apply_fn, params, state)


def wrap_nnx_module(module: nnx.Module) -> FunctionalLayer:
    graphdef, params, state = nnx.split(module, nnx.Param, ...)

    def apply_fn(params: Any, state: Any, x: Array, **call_options: Any) -> tuple[Array, Any]:
        module_copy: Any = nnx.merge(graphdef, params, state, copy=True)
        return module_copy(x, **call_options), nnx.state(module_copy, nnx.BatchStat)

    return FunctionalLayer(apply_fn, params, state)


def make_vjp_step(apply_fn: Callable[..., tuple[Array, Any]]) -> Callable[..., Any]:
    """Returns a function from `(params, state, inputs, dy)` to `(y, *gradients, new state)`."""

    def run_step(params: Any, state: Any, inputs: dict[str, Array], dy: Array) -> Any:
        y, pullback, state = jax.vjp(
            lambda params, inputs: apply_fn(params, state, **inputs), params, inputs, has_aux=True
        )
        # As in a network, `dy` depends on `y`, while XLA may still fuse the saved residuals.
        y, dy = lax.optimization_barrier((y, dy))
        dparams, dinputs = pullback(dy)
        return y, dinputs["x"], dparams, dinputs.get("residual"), state

    return run_step


def sample_input(shape: tuple[int, ...], dtype: Any, seed: int) -> Array:
    return jnp.asarray(
        2 * np.random.default_rng(seed).standard_normal(shape, np.float32) + 1, dtype
    )


def compute_relative_error(actual: Any, expected: Any) -> float:
    """Uses the L2 norm, not the maximum, because a rounding difference can flip a ReLU."""
    actual, expected = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def require_agreement(name: str, actual: Any, expected: Any, extra_tolerance: float = 0) -> None:
    """Exits unless `actual` matches `expected`, so that no incorrect result is timed."""
    leaf_pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    for actual_leaf, expected_leaf in leaf_pairs:
        tolerance = (1e-2 if expected_leaf.dtype == np.float32 else 1e-1) + extra_tolerance
        error = compute_relative_error(actual_leaf, expected_leaf)
        if not error <= tolerance:
            raise SystemExit(
                f"error: {name} disagrees with the baseline on shape {expected_leaf.shape}: "
                f"the relative error is {error:.2g}, above {tolerance:.2g}"
            )
