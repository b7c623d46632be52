"""Algorithm 2's result for every layer, or the reason that storing it would do harm."""

import warnings
from collections.abc import Iterable

import jax
import numpy as np

from jaxbn._core.types import OnlineState, Statistics, StepState, get_compute_dtype
from jaxbn._statistics.advice import ADVICE
from jaxbn._statistics.collect import LayerStatistics, ModelStatistics, collect_statistics
from jaxbn._statistics.findings import are_batches_unshuffled
from jaxbn._statistics.model import ModelSpec
from jaxbn._statistics.shuffling import ShufflingTest
from jaxbn._utils.paths import Where, format_paths


def estimate_statistics(
    spec: ModelSpec,
    batches: Iterable[object],
    keep_layers: Where,
    include_layers: Where,
    allow_unshuffled: bool,
) -> dict[int, np.ndarray]:
    """Returns new arrays by leaf index. It raises unless each layer that trains gets some."""
    statistics = collect_statistics(spec, batches, keep_layers, include_layers)
    trainable = [layer for layer in statistics.layers if not layer.frozen.all()]
    _require_known_layers(statistics, trainable, keep_layers)
    _require_valid_batches(trainable, statistics.shuffling, allow_unshuffled)
    updates = {}
    for layer in trainable:
        new_variables = layer.codec.write_state(layer.variables, _merge_estimate(layer))
        trees = layer.site.variables, layer.variables, new_variables
        for index, old, new in zip(*map(jax.tree.leaves, trees), strict=True):
            # The frozen members of a stack keep their own counters too.
            if layer.frozen.any() and old.ndim >= layer.frozen.ndim:
                new = np.where(_get_trainable_mask(layer, old.ndim), new, old)
            updates[index] = _cast_for_storage(np.asarray(new), old, layer, spec.leaves[index].path)
    if names := _format_skipped(statistics, "input normalizer"):
        message = f"reestimate left {names} unchanged. {ADVICE['include input normalizer']}"
        warnings.warn(message, stacklevel=3)
    return updates


def _format_skipped(statistics: ModelStatistics, flag: str) -> str:
    return format_paths([path for path, flags in statistics.skipped.items() if flags == (flag,)])


def _require_known_layers(
    statistics: ModelStatistics, trainable: list[LayerStatistics], keep_layers: Where
) -> None:
    """Raises if it is in doubt which variables are statistics that training updates."""
    if names := _format_skipped(statistics, "not examined"):
        raise ValueError(
            f"cannot re-estimate the statistics in {names}. {ADVICE['identify layers']}"
        )
    if names := _format_skipped(statistics, "not reached"):
        raise ValueError(f"the batches bring no values to {names}. {ADVICE['reach all layers']}")
    if not trainable and (names := _format_skipped(statistics, "input normalizer")):
        raise ValueError(
            f"found nothing to re-estimate except {names}. {ADVICE['include input normalizer']}"
        )
    if not trainable:
        raise ValueError(
            "every batch norm is frozen. Unfreeze those that you want re-estimated: a layer is "
            "frozen if keep_layers selects it, or if training would not update its statistics. "
            "If a flag with an unconventional name sets their mode, pass its training value."
        )
    evidence = statistics.evidence
    undecided = [layer.path for layer in trainable if layer.site.mean_index in evidence.undecided]
    if undecided and keep_layers is None:
        raise ValueError(
            f"cannot tell whether training updates {format_paths(undecided)}: the model calls it "
            "at inference, outside the submodules that have a mode flag. Call the model as "
            "training does, or pass the frozen layers as keep_layers, or [] if there are none."
        )
    counts = {layer.path: layer.codec.get_step_count(layer.variables) for layer in trainable}
    counts = {path: count for path, count in counts.items() if count is not None}
    if len(set(counts.values())) > 1 and not evidence.is_mode_known:
        first, last = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
        raise ValueError(
            f"{first} has trained for {counts[first]} steps and {last} for {counts[last]}, so "
            "some layers may be frozen, which a call at inference does not show. Call the model "
            "as training does, or pass the frozen layers as keep_layers."
        )


def _require_valid_batches(
    trainable: list[LayerStatistics], shuffling: ShufflingTest, allow_unshuffled: bool
) -> None:
    is_any_varying = any(layer.observed.accumulator.moments.var.any() for layer in trainable)

    def find_faults(layer: LayerStatistics) -> list[tuple[object, str]]:
        """Returns whether each error applies, with its message, in the order of precedence."""
        moments, rejected_count, _ = layer.observed.accumulator
        missing = np.asarray(moments.degrees_of_freedom == 0)
        if isinstance(layer.stored, StepState):  # A step with few values reads an earlier row.
            missing = missing.all(-2, keepdims=True)
        missing = missing & _get_trainable_mask(layer, missing.ndim)
        return [
            (
                not (moments.count + rejected_count).any(),
                "the batches bring no values to {}. " + ADVICE["reach all layers"],
            ),
            (
                (missing & (rejected_count > 0)).any(),
                "no batch gave finite inputs to {}. Either the weights have diverged, and you need "
                "an earlier checkpoint, or the batches hold NaN or infinity.",
            ),
            (
                (missing & (moments.count > 0)).any(),
                "no batch gave two values per channel to {}, and a variance needs two. "
                "Use larger batches, or name those layers in keep_layers.",
            ),
            (
                not is_any_varying,
                "the inputs of {} never vary within a batch, so every variance would be 0. "
                "Pass real data, not a dummy batch.",
            ),
            (
                layer.observed.padded.any(),
                "the batches seem to bring padding to {}. " + ADVICE["pass mask"],
            ),
            (
                not allow_unshuffled and are_batches_unshuffled(layer.observed, shuffling),
                "the batches are not shuffled: their means differ, which would make the variances "
                "in {} too small. Shuffle the examples. If training had such batches too, pass "
                "allow_unshuffled=True.",
            ),
        ]

    for faults in zip(*map(find_faults, trainable), strict=True):  # One error, for each layer.
        pairs = zip(trainable, faults, strict=True)
        if names := [layer.path for layer, (applies, _) in pairs if applies]:
            raise ValueError(faults[0][1].format(format_paths(names)))


def _get_trainable_mask(layer: LayerStatistics, ndim: int) -> np.ndarray:
    """Returns whether each member of the stack trains, with trailing axes up to rank `ndim`."""
    return ~np.expand_dims(layer.frozen, tuple(range(layer.frozen.ndim, ndim)))


def _merge_estimate(layer: LayerStatistics) -> Statistics:
    """Returns the stored state, with Algorithm 2's estimate in each channel that has one."""
    old, accumulator = layer.stored, layer.observed.accumulator
    known = (accumulator.moments.degrees_of_freedom > 0) & _get_trainable_mask(layer, old.mean.ndim)
    pairs = zip(accumulator.estimate, (old.mean, old.var), strict=True)
    mean, var = (
        np.where(known, new, stored.astype(get_compute_dtype(stored.dtype)))
        for new, stored in pairs
    )
    fields = {"mean": mean, "var": var}
    if isinstance(old, StepState):
        count = np.where(known, accumulator.moments.count, 0).min(-1)
        fields["count"] = np.where(known.any((-2, -1))[..., None], count, old.count)
    elif isinstance(old, OnlineState):
        fields["filled"] = np.where(known, -accumulator.moments.count, old.filled)
    return old._replace(**fields)


def _cast_for_storage(
    new: np.ndarray, old: np.ndarray, layer: LayerStatistics, path: str
) -> np.ndarray:
    """A variable keeps its dtype, except that jaxbn's own state is widened, as in training."""
    if layer.site.metadata.codec is None:
        return new.astype(
            get_compute_dtype(old.dtype, np.complex64 if np.iscomplexobj(new) else old.dtype)
        )
    if old.dtype == np.float16 and (largest := abs(new).max()) > np.finfo(np.float16).max:
        raise ValueError(
            f"the new {path} reaches {largest:.3g}, which does not fit in float16. "
            "Store it as float32."
        )
    return new.astype(old.dtype)
