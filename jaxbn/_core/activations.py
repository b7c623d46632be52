"""Activations that the layer fuses into its passes over x: ReLU, and any that `fuse` matches."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

Elementwise = Callable[[Array], Array]
ParameterizedElementwise = Callable[..., Array]  # Takes y and `Operands.activation_args`.


class Activation(NamedTuple):
    """One activation in three forms whose values and derivatives agree, even at kinks."""

    name: str  # The label in `explain` reports.
    function: ParameterizedElementwise  # The original function.
    reference_fn: ParameterizedElementwise  # Has no custom derivative.
    output_gradient_fn: ParameterizedElementwise  # For when y is too expensive to recompute.
    # True if each output is either its input or 0. The derivative is then cheap, and y may be
    # rounded to the output dtype before the activation.
    is_gate: bool = False

    def __repr__(self) -> str:
        return self.name


def _apply_reference_relu(y: Array) -> Array:
    return jnp.where(y > 0, y, lax.stop_gradient(jnp.maximum(y, 0)))


@jax.custom_jvp
def _apply_relu_saving_output(y: Array) -> Array:
    """ReLU whose gradient reads the output, which the next layer already saves as a residual."""
    return jnp.maximum(y, 0)


# XLA would rewrite `out > 0` in terms of the input, and then save the input too.
_apply_relu_saving_output.defjvps(lambda dy, out, _: jnp.where((out != 0) & ~jnp.isnan(out), dy, 0))

RELU = Activation(
    "ReLU", jax.nn.relu, _apply_reference_relu, _apply_relu_saving_output, is_gate=True
)
