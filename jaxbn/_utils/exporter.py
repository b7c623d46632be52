"""Detects tracing by `jax2onnx.to_onnx`, which patches JAX's functions and Flax's layers."""

import jax
import jax.numpy as jnp

JAX2ONNX_HINT = (
    "Call jaxbn.to_onnx in place of jax2onnx.to_onnx, with the same function and inputs."
)
# Set by `jaxbn.to_onnx`. It is part of `jit`'s cache key.
inside_to_onnx = jax.make_user_context(False)


def is_jax2onnx_running() -> bool:
    return jnp.sqrt.__module__.startswith("jax2onnx")


def is_exporting() -> bool:
    """Whether the current trace is for ONNX, with or without jax2onnx's patches."""
    return inside_to_onnx.value or is_jax2onnx_running()
