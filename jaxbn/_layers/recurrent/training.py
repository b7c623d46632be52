"""The LSTM's training pass, which uses each time step's batch statistics, and its JVP rule.

W·v − mean(W·v) = W·(v − mean(v)), so x and h are centered before the matmul, where they have fewer
features than the four gates.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbn._core.devices import reshard_like
from jaxbn._core.moments import Moments, apply_mask
from jaxbn._core.running import MomentsAccumulator
from jaxbn._core.types import State, StepState
from jaxbn._layers.recurrent import lstm, tables
from jaxbn._layers.recurrent.lstm import (
    CELL,
    LstmConfig,
    Pair,
    Sequences,
    States,
    Weights,
    apply_kernel,
)
from jaxbn._layers.recurrent.steps import compute_variance_gate, make_perturbation


class StepInputs(NamedTuple):
    """The inputs of one time step, or of all steps stacked along axis 0."""

    projected_x: Array  # W_x·x, centered.
    active: Array | None
    keep_carry: Array | None
    # A step with one active sequence has no batch statistics, so it uses the running ones.
    inverse_count: Array  # 1 / m for m active sequences, but 0 if m < 2.
    fallback: list[State] | None  # Each norm's running statistics if m = 1, and otherwise 0.


class StepResiduals(NamedTuple):
    """The intermediates of one time step that the JVP rule and the state update need."""

    previous_c: Array
    centered_h: Array
    mean_h: Array
    projected_h: Array
    centered_c: Array
    mean_c: Array
    variances: list[Array]


def run_training(
    config: LstmConfig, weights: Weights, states: States, sequences: Sequences, initial_carry: Pair
) -> tuple[Array, Array, MomentsAccumulator]:
    """Returns `c` and `h` after every step, and the moments for each row of the states.

    The moments hold the channels of the three norms, concatenated along the last axis.
    """
    x, steps, active, keep_carry = sequences
    sequence_counts = apply_mask(jnp.ones_like(x[..., :1]), active)
    count = _sum_over_batch(config, sequence_counts, 1)
    inverse_count, fallback = apply_mask(1 / jnp.maximum(count, 1), count >= 2), None
    if active is not None:
        batch_axes = range(1, x.ndim - 1)
        max_step = apply_mask(steps, active).max(batch_axes, keepdims=True)[..., 0]
        trusted_rows = tables.find_trusted_rows(states[0], config.min_count)
        fallback = [tables.gather_step_statistics(s, trusted_rows, max_step) for s in states]
        fallback = jax.tree.map(lambda leaf: apply_mask(leaf.astype(x.dtype), count == 1), fallback)

    # A second centring pass removes the rounding error of `mean_x`, which grows with abs(x).
    step_inputs = StepInputs(x, active, keep_carry, inverse_count, fallback)
    mean_x = lax.stop_gradient(_sum_over_batch(config, x, 1) * inverse_count)
    x, _ = _subtract_batch_mean(config, step_inputs, x - mean_x, 1)
    step_inputs = step_inputs._replace(projected_x=apply_kernel(x, weights.input_kernel))
    (c, h), residuals = _scan_with_custom_jvp(config, weights, initial_carry, step_inputs)

    kernels = weights.input_kernel, weights.hidden_kernel
    means = *map(apply_kernel, (mean_x, residuals.mean_h), kernels), residuals.mean_c
    statistics = State(*(jnp.concatenate(arrays, -1) for arrays in (means, residuals.variances)))
    aligned_axes = [axis for axis in range(1, x.ndim) if steps.shape[axis] == 1]
    sequence_counts = apply_mask(sequence_counts, count >= 2).sum(aligned_axes, keepdims=True)
    statistics = lax.stop_gradient(statistics)
    return c, h, _accumulate_by_row(config, states[0], statistics, count, steps, sequence_counts)


def _accumulate_by_row(
    config: LstmConfig,
    state: StepState,
    statistics: State,
    batch_size: Array,
    steps: Array,
    sequence_counts: Array,
) -> MomentsAccumulator:
    """Averages the per-step batch `statistics` into the rows of `state`.

    Each batch is weighted by its number of sequences at that row's time step. A row therefore holds
    the statistics that training used for its step, even if resets mix steps within one batch.
    """
    rows = tables.get_row_index(state, steps)[..., 0]
    rows, sequence_counts = (
        reshard_like(a, like=a, replicated_axes=tuple(range(a.ndim)))
        for a in (rows, sequence_counts)
    )

    def sum_by_row(*parts: Array) -> Array:
        values = apply_mask(sequence_counts * jnp.concatenate(parts, -1), sequence_counts > 0)
        total = jnp.zeros((len(state.count), values.shape[-1]), values.dtype).at[rows].add(values)
        return total if config.devices is None else lax.psum(total, config.devices.axis_name)

    sums = sum_by_row(jnp.ones_like(batch_size), 1 - 1 / jnp.maximum(batch_size, 1), *statistics)
    count, degrees_of_freedom, sums = jnp.split(sums, [1, 2], -1)
    mean, var = jnp.split(sums / jnp.maximum(count, 1), 2, -1)
    between_batch_sum = sum_by_row((statistics.mean - mean[rows]) ** 2)
    zero = jnp.zeros_like(mean)
    moments = Moments(zero + count, zero + degrees_of_freedom, mean, zero, var)
    return MomentsAccumulator(moments, zero, between_batch_sum / jnp.maximum(count, 1))


def _sum_over_batch(config: LstmConfig, values: Array, batch_axis: int = 0) -> Array:
    """Sums over the sequences on all devices. `batch_axis` is the first batch axis."""
    total = values.sum(range(batch_axis, values.ndim - 1), keepdims=True)
    return total if config.devices is None else lax.psum(total, config.devices.axis_name)


def _subtract_batch_mean(
    config: LstmConfig, inputs: StepInputs, values: Array, batch_axis: int = 0
) -> Pair:
    """Returns `(values - mean, mean)` over the active sequences. Inactive ones become 0."""
    total = _sum_over_batch(config, apply_mask(values, inputs.active), batch_axis)
    mean = total * inputs.inverse_count
    return apply_mask(values - mean, inputs.active), mean


def _apply_training_cell(
    config: LstmConfig,
    inputs: StepInputs,
    perturbation: Array,
    residuals: StepResiduals | None,
    weights: Weights,
    *cell_inputs: Array,
) -> tuple[Pair, Any]:
    """Applies the cell with batch statistics. Returns `((c, h), (centered_c, mean_c, variances))`.

    The JVP rule passes the forward pass's `residuals`, to avoid recomputing those intermediates.
    """
    cell_residuals, variances = [], []

    def normalize_values(norm_index: int, values: Array) -> Array:
        if norm_index == CELL:
            values, mean = _subtract_batch_mean(config, inputs, values)
            values = _reuse_primal(residuals.centered_c, values) if residuals else values
            cell_residuals.extend((values, mean))
        var = _sum_over_batch(config, jnp.square(values)) * inputs.inverse_count
        var = var if inputs.fallback is None else var + inputs.fallback[norm_index].var
        var = _reuse_primal(residuals.variances[norm_index], var) if residuals else var
        variances.append(var)
        effective_scale = lstm.compute_effective_scale(weights, norm_index, var)
        y = values * effective_scale
        if inputs.fallback is not None:
            y -= inputs.fallback[norm_index].mean * effective_scale
        if norm_index == CELL:
            y += perturbation * (weights.scales[CELL] * compute_variance_gate(var, weights.epsilon))
        return y

    return lstm.apply_cell(weights, normalize_values, *cell_inputs), (*cell_residuals, variances)


def _scan_steps(
    config: LstmConfig, weights: Weights, initial_carry: Pair, step_inputs: StepInputs
) -> tuple[Pair, StepResiduals]:
    perturbation = make_perturbation(initial_carry[0], config.devices)

    def advance_step(carry: Pair, inputs: StepInputs) -> tuple[Pair, tuple[Pair, StepResiduals]]:
        c, h = (apply_mask(part, inputs.keep_carry) for part in carry)
        h, mean_h = _subtract_batch_mean(config, inputs, h)
        projected_h = apply_kernel(h, weights.hidden_kernel)
        carry, norm_residuals = _apply_training_cell(
            config, inputs, perturbation, None, weights, inputs.projected_x, projected_h, c
        )
        return carry, (carry, StepResiduals(c, h, mean_h, projected_h, *norm_residuals))

    return lax.scan(advance_step, initial_carry, step_inputs, unroll=config.unroll)[1]


_scan_with_custom_jvp = jax.custom_jvp(_scan_steps, nondiff_argnums=(0,))
# `_reuse_primal(saved, recomputed)` has the value of `saved` and the tangent of `recomputed`.
_reuse_primal = jax.custom_jvp(lambda saved, _: saved)
_reuse_primal.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


@_scan_with_custom_jvp.defjvp
def _scan_jvp_rule(config: LstmConfig, primals: Any, tangents: Any) -> Any:
    """Equals autodiff's JVP, but hoists the matmul with W_h's tangent out of the loop."""
    weights, initial_carry, step_inputs = primals
    dweights, dinitial_carry, dstep_inputs = tangents
    outputs, residuals = _scan_steps(config, *primals)
    perturbation = make_perturbation(initial_carry[0], config.devices)

    @partial(jax.checkpoint, prevent_cse=False)  # The gates are faster to recompute than to store.
    def advance_step(
        dcarry: Pair, scan_inputs: tuple[StepInputs, StepResiduals, Array, Array]
    ) -> tuple[Pair, Pair]:
        inputs, saved, dprojected_x, dkernel_term = scan_inputs
        dc, dh = (apply_mask(part, inputs.keep_carry) for part in dcarry)
        dh, _ = _subtract_batch_mean(config, inputs, dh)
        dprojected_h = apply_kernel(dh, weights.hidden_kernel) + dkernel_term
        cell_primals = weights, inputs.projected_x, saved.projected_h, saved.previous_c
        cell_fn = partial(_apply_training_cell, config, inputs, perturbation, saved)
        _, (dcarry, _) = jax.jvp(cell_fn, cell_primals, (dweights, dprojected_x, dprojected_h, dc))
        return dcarry, dcarry

    dkernel_terms = apply_kernel(residuals.centered_h, dweights.hidden_kernel)
    scan_inputs = step_inputs, residuals, dstep_inputs.projected_x, dkernel_terms
    doutputs = lax.scan(advance_step, dinitial_carry, scan_inputs, unroll=config.unroll)[1]
    return (outputs, residuals), (doutputs, jax.tree.map(jnp.zeros_like, residuals))
