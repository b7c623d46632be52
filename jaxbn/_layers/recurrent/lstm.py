"""The batch-normalized LSTM of Cooijmans et al. (2016): its cell and inference loop.

i, f, g, o = BN(W_x·x) + BN(W_h·h) + b
c = σ(f)·c + σ(i)·tanh(g)
h = σ(o)·tanh(BN(c))
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbn._core.devices import DeviceGroup
from jaxbn._core.moments import apply_mask, replace_inf_with_nan
from jaxbn._core.types import StepState
from jaxbn._layers.recurrent import tables
from jaxbn._layers.recurrent.steps import compute_variance_gate

NORM_NAMES = ("input_norm", "hidden_norm", "cell_norm")
INPUT, HIDDEN, CELL = range(3)
Pair = tuple[Array, Array]
States = tuple[StepState, ...]  # One per norm, in the order of `NORM_NAMES`.
Normalizer = Callable[[int, Array], Array]  # Maps (norm index, input) to γ·x̂.


class LstmConfig(NamedTuple):
    """The LSTM's static options."""

    training: bool
    dtype: np.dtype  # The dtype of the matmuls and the outputs.
    min_count: int
    devices: DeviceGroup | None
    unroll: int
    time_major: bool
    reverse: bool
    keep_order: bool


class Weights(NamedTuple):
    input_kernel: Array
    hidden_kernel: Array
    gate_bias: Array  # The single β of the input norm and the hidden norm.
    cell_bias: Array
    scales: tuple[Array, ...]  # Each norm's γ.
    epsilon: Array


class Sequences(NamedTuple):
    """Time-major inputs, of shape (time, *batch, features or 1).

    The cell also runs on the padding of a sequence that has ended, but those results are masked.
    """

    x: Array
    steps: Array  # Time steps. The batch axes have size 1 if no resets or carry offset them.
    active: Array | None  # False in the padding.
    keep_carry: Array | None  # False where a sequence is reset.


def apply_cell(
    weights: Weights, normalize_fn: Normalizer, projected_x: Array, projected_h: Array, c: Array
) -> Pair:
    """Returns the next `(c, h)`, given `projected_x` = W_x·x and `projected_h` = W_h·h."""
    gates = normalize_fn(INPUT, projected_x) + normalize_fn(HIDDEN, projected_h) + weights.gate_bias
    # As σ(x) = (1 + tanh(x / 2)) / 2, one tanh computes all four gates.
    slope = np.repeat([0.5, 0.5, 1, 0.5], c.shape[-1]).astype(c.dtype)[(None,) * (c.ndim - 1)]
    i, f, g, o = jnp.split(jnp.tanh(gates * slope) * slope + (1 - slope), 4, -1)
    c = f * c + i * g
    return c, o * jnp.tanh(normalize_fn(CELL, c) + weights.cell_bias)


def apply_kernel(values: Array, kernel: Array) -> Array:
    """Returns `values @ kernel`, computed in `kernel.dtype` and cast to `values.dtype`."""
    return (values.astype(kernel.dtype) @ kernel).astype(values.dtype)


def compute_effective_scale(weights: Weights, norm_index: int, var: Array) -> Array:
    """Returns the factor that multiplies x − μ: γ · variance_gate / √(σ² + ε)."""
    scale, epsilon = weights.scales[norm_index], weights.epsilon
    variance_gate = compute_variance_gate(var, epsilon)
    return scale * variance_gate * lax.rsqrt(replace_inf_with_nan(var) + epsilon)


def run_inference(
    config: LstmConfig, weights: Weights, states: States, sequences: Sequences, initial_carry: Pair
) -> Pair:
    """Returns `(c, h)` after every step, normalizing with the running statistics."""
    trusted_rows = [tables.find_trusted_rows(state, config.min_count) for state in states]

    def advance_step(carry: Pair, step_inputs: Sequences) -> tuple[Pair, Pair]:
        def normalize_values(norm_index: int, values: Array) -> Array:
            mean, var = tables.gather_step_statistics(
                states[norm_index], trusted_rows[norm_index], step_inputs.steps[..., 0]
            )
            return (values - mean) * compute_effective_scale(weights, norm_index, var)

        c, h = (apply_mask(part, step_inputs.keep_carry) for part in carry)
        carry = apply_cell(
            weights, normalize_values, step_inputs.x, apply_kernel(h, weights.hidden_kernel), c
        )
        return carry, carry

    projected = sequences._replace(x=apply_kernel(sequences.x, weights.input_kernel))
    return lax.scan(advance_step, initial_carry, projected, unroll=config.unroll)[1]
