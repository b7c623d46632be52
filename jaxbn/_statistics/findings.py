"""Compares one norm's stored statistics with those of its inputs."""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxbn._core.types import OnlineState, Statistics, StepState
from jaxbn._layers.collection import Observation
from jaxbn._layers.online import is_observed
from jaxbn._layers.recurrent.tables import is_trusted
from jaxbn._statistics.collect import LayerStatistics
from jaxbn._statistics.layers import format_member_path
from jaxbn._statistics.shuffling import ShufflingTest

MAX_DISTANCE = 0.25  # In standard deviations, beyond the sampling noise.
WORST_CHANNEL_FACTOR = 8  # One channel may be this many times further off.
# The weights move while an average lags, so a pull toward 0 and 1 leaves up to this distance.
MAX_LAG_RESIDUAL = 0.6
MIN_VALUE_COUNT = 8  # With fewer, batch norm loses accuracy: see docs/experiments.md.


class Finding(NamedTuple):
    """One norm. A distance is the root mean square gap between inference's x̂ and the batch's."""

    path: str
    distance: float = math.nan  # Over all channels. NaN if nothing was measured.
    worst_channel: float = math.nan
    values: float = math.nan  # Per channel and batch.
    dead_channels: int = 0
    flags: tuple[str, ...] = ()
    off: bool = False  # Whether the distance is too large, which is "stale" unless it is frozen.
    lags: bool = False  # Whether a pull toward the initial 0 and 1 explains that distance.


def compute_findings(layer: LayerStatistics, shuffling: ShufflingTest) -> list[Finding]:
    """Returns a finding for the layer, or for each member of its stack in the order they run."""
    members = list(np.ndindex(layer.frozen.shape))[:: -1 if layer.site.reverse else 1]
    return [_compute_finding(layer, member, shuffling) for member in members]


def are_batches_unshuffled(observed: Observation, shuffling: ShufflingTest) -> bool:
    """Whether the batches' means are further apart than shuffling would leave them."""
    if shuffling.inputs_are_sorted:
        return True
    moments, batch_count = observed.accumulator.moments, shuffling.batch_count
    # Where a layer is called more than once in a batch, its calls may differ by design.
    call_counts = np.asarray(moments.count - moments.degrees_of_freedom)
    once = (moments.degrees_of_freedom > 0) & np.isin(call_counts, (batch_count - 1, batch_count))
    if not once.any():
        return False
    between, within = (
        observed.accumulator.between_batch_var[once],
        (moments.var + observed.epsilon)[once],
    )
    value_count = float(np.min(moments.count[once] / call_counts[once]))
    is_obvious = value_count >= MIN_VALUE_COUNT and np.mean(between > within) > 0.5
    return bool(is_obvious) or shuffling.exceeds_chance(between, within, value_count)


def _compute_finding(
    layer: LayerStatistics, member: tuple[int, ...], shuffling: ShufflingTest
) -> Finding:
    path, frozen = format_member_path(layer.path or "the layer", member), layer.frozen[member]
    stored, observed = jax.tree.map(lambda array: array[member], (layer.stored, layer.observed))
    moments, has_rejected = observed.accumulator.moments, observed.accumulator.rejected_count.any()
    measured, dead = _classify_channels(stored, observed, layer.site.metadata.min_count)
    distances = _compute_distances(stored, observed)[measured]
    distance = worst = limit = value_count = math.nan
    if distances.size:
        distance, worst = math.hypot(*distances) / math.sqrt(distances.size), float(distances.max())
        limit = MAX_DISTANCE + 2 * math.sqrt(np.mean(1 / moments.count[measured]))
    if moments.count.any():
        call_counts = np.maximum(moments.count - moments.degrees_of_freedom, 1)
        value_count = float((moments.count / call_counts).max())
    off = math.isfinite(worst) and max(distance, worst / WORST_CHANNEL_FACTOR) > limit
    is_online = isinstance(stored, OnlineState)
    flags = {
        "not finite": not np.isfinite(np.asarray([stored.mean, stored.var], complex)).all(),
        "negative": (stored.var.real < 0).any(),
        "inputs not finite": has_rejected,
        "never updated": not stored.mean.any()
        and ((stored.var == 1).all() or not stored.var.any()),
        "stale": off and not frozen,
        "padding": observed.padded.any() and not frozen,
        "not observed": is_online and stored.unobserved > 0 and not (frozen or is_observed(stored)),
        "steps differ": not frozen and _compute_step_spread(stored, observed) > MAX_DISTANCE,
        "batches differ": value_count > 0
        and not frozen
        and are_batches_unshuffled(observed, shuffling),
        "few values": value_count < MIN_VALUE_COUNT and not (frozen or is_online),
        "constant input": dead.all(),
        "dead channels": dead.any(),
        "frozen": frozen,
        "not reached": math.isnan(value_count) and not has_rejected,
    }
    raised = tuple(flag for flag, is_raised in flags.items() if is_raised)
    lags = off and _compute_lag_residual(stored, observed, measured) < min(
        MAX_LAG_RESIDUAL, 0.9 * distance
    )
    return Finding(path, distance, worst, value_count, int(dead.sum()), raised, off, lags)


def _classify_channels(
    stored: Statistics, observed: Observation, min_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns which statistics were measured, and which channels are constant."""
    moments = observed.accumulator.moments
    measured = np.asarray(moments.count >= 2)
    constant = np.asarray(moments.unbiased_var <= 1e-4 * observed.epsilon)
    if not isinstance(stored, StepState):
        return measured, measured & constant
    # Inference never reads a step that too few values have reached.
    measured &= np.asarray(is_trusted(stored.count, min_count))[:, None]
    measured &= np.asarray(moments.degrees_of_freedom > 0)
    return measured, measured.any(0) & (constant | ~measured).all(0)


@np.errstate(all="ignore")
def _compute_distances(stored: Statistics, observed: Observation) -> np.ndarray:
    moments, epsilon = observed.accumulator.moments, np.asarray(observed.epsilon, float)
    var, stored_var = np.asarray(moments.unbiased_var, float), np.asarray(stored.var.real, float)
    mean_gap = abs(np.asarray(moments.mean, complex) - np.asarray(stored.mean, complex))
    std, stored_std = np.sqrt(var + epsilon), np.sqrt(stored_var + epsilon)
    distances = np.hypot(mean_gap, std - stored_std) / stored_std
    if isinstance(stored, StepState):  # The variance gate damps a step that barely varies.
        distances *= (np.fmax(var, stored_var) / epsilon.clip(1e-20)).clip(max=1)
    return np.where(np.isfinite(distances), distances, np.inf)


@np.errstate(all="ignore")
def _compute_lag_residual(stored: Statistics, observed: Observation, measured: np.ndarray) -> float:
    """Returns the least distance from any weighted average of the data's statistics and 0 and 1."""
    moments, residuals = observed.accumulator.moments, []
    for weight in np.concatenate([np.linspace(0, 0.9, 19), 1 - np.geomspace(0.05, 1e-5, 24)]):
        mean, var = weight * moments.mean, weight * moments.unbiased_var + (1 - weight)
        average = moments._replace(mean=mean, var=var, degrees_of_freedom=0 * var)
        lagging = observed._replace(accumulator=observed.accumulator._replace(moments=average))
        residuals.append(np.sqrt(np.mean(_compute_distances(stored, lagging)[measured] ** 2)))
    return float(min(residuals))


def _compute_step_spread(stored: Statistics, observed: Observation) -> float:
    """Returns, in standard deviations, the spread beyond chance of steps that share a row."""
    moments = observed.accumulator.moments
    has_variance = moments.degrees_of_freedom > 0
    if not isinstance(stored, StepState) or not has_variance.any():
        return 0
    var = (moments.unbiased_var + observed.epsilon).clip(1e-20)
    # The mean of m values has a relative variance of 1 / m.
    mean_count = moments.count - moments.degrees_of_freedom
    excess = moments.count * observed.accumulator.between_batch_var / var - mean_count
    return math.sqrt(max(0, np.nansum(excess[has_variance]) / moments.count.sum()))
