"""A whole model's findings, worst first, and what to do about them."""

import dataclasses
import statistics
from collections.abc import Iterable
from typing import Literal

import numpy as np

from jaxbn._statistics.advice import ADVICE
from jaxbn._statistics.collect import collect_statistics
from jaxbn._statistics.findings import Finding, compute_findings
from jaxbn._statistics.model import ModelSpec
from jaxbn._utils.paths import Where

MAX_PRINTED_ROWS = 10

# Each flag that is a fault, worst first, with the codes of its advice.
_FAULTS = {
    "not finite": ["reestimate"],
    "negative": ["reestimate"],
    "inputs not finite": ["check inputs"],
    "never updated": ["save statistics", "reestimate"],
    "stale": ["reestimate"],
    "batches differ": ["shuffle"],
    "padding": ["pass mask"],
    "steps differ": ["raise max_steps"],
    "not observed": ["observe gradients"],
    "few values": ["use small-batch method"],
    "constant input": ["check constant input"],
    "not examined": ["identify layers"],
    "not reached": ["reach all layers"],
}
# Training fitted the later layers to whatever a frozen one does, so it has fewer faults.
_FROZEN_FAULTS = {
    "not finite": ["restore frozen"],
    "negative": ["restore frozen"],
    "inputs not finite": ["check inputs"],
    "never updated": ["unfreeze untrained"],
}
_NOTES = ("dead channels", "input normalizer", "frozen")
_DAMAGE = {"not finite", "negative"}


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` found, worst layer first. It prints as a table, and is true if healthy.

    Attributes:
        rows: a finding for each layer.
        first: the finding of the norm that runs first.
        advice: the stable codes of the steps that `remedy` describes, likeliest cause first.
    """

    rows: tuple[Finding, ...]
    first: Finding | None = None
    advice: tuple[str, ...] = ()

    @property
    def healthy(self) -> bool:
        return not any(map(_get_faults, self.rows))

    @property
    def remedy(self) -> str:
        sentences = []
        if self.healthy and any(row.off for row in self.rows):
            sentences.append(
                "Only frozen layers differ from the data's statistics. If the later layers were "
                "fine-tuned on inputs like these, no repair is needed."
            )
        elif self.healthy:
            sentences.append("The stored statistics fit the data.")
        fields = self.first._asdict() if self.first else {}
        return " ".join([*sentences, *(ADVICE[code].format(**fields) for code in self.advice)])

    def __bool__(self) -> bool:
        return self.healthy

    def __repr__(self) -> str:
        shown, hidden = self.rows[:MAX_PRINTED_ROWS], self.rows[MAX_PRINTED_ROWS:]
        width = max(len("layer"), *(len(row.path) for row in shown))
        lines = [
            "Distance of the stored statistics from the data's, in standard deviations",
            f"  {'layer':<{width}}  distance  worst channel    values  flags",
        ]
        for row in shown:
            numbers = f"{row.distance:8.3g}  {row.worst_channel:13.3g}  {row.values:8.0f}"
            flags = (f"{row.dead_channels} {f}" if f == "dead channels" else f for f in row.flags)
            cells = "", row.path.ljust(width), numbers.replace("nan", "  -"), ", ".join(flags)
            lines.append("  ".join(cells).rstrip())
        if hidden:
            counts = {f: sum(f in row.flags for row in hidden) for f in (*_FAULTS, *_NOTES)}
            summary = "".join(f", {count} {flag}" for flag, count in counts.items() if count)
            lines.append(f"  and {len(hidden)} more in .rows{summary}")
        return "\n".join([*lines, self.remedy])


def diagnose_model(
    spec: ModelSpec, batches: Iterable[object], keep_layers: Where, include_layers: Where
) -> Diagnosis:
    layers, skipped, evidence, shuffling = collect_statistics(
        spec, batches, keep_layers, include_layers
    )
    rows = [row for layer in layers for row in compute_findings(layer, shuffling)]
    measured = [row for row in rows if row.values > 0]
    rows += [Finding(path or "the layer", flags=flags) for path, flags in skipped.items()]
    rows.sort(key=lambda row: (_get_severity_rank(row), -np.nan_to_num(row.distance)))
    advice = _select_advice(rows, measured, evidence.is_mode_known or keep_layers is not None)
    return Diagnosis(tuple(rows), measured[0] if measured else None, tuple(advice))


def _get_faults(row: Finding) -> dict[str, list[str]]:
    """Returns the advice for each of the row's flags that is a fault."""
    if "frozen" not in row.flags:
        return {flag: _FAULTS[flag] for flag in row.flags if flag in _FAULTS}
    flags = (flag for flag in row.flags if row.off or flag != "never updated")
    return {flag: _FROZEN_FAULTS[flag] for flag in flags if flag in _FROZEN_FAULTS}


def _get_severity_rank(row: Finding) -> int:
    """Returns a key that sorts damage first, then wrong statistics, other faults and the rest."""
    groups = [_DAMAGE, {"stale", "never updated"}, _FAULTS.keys()]
    return next(
        (i for i, flags in enumerate(groups) if _get_faults(row).keys() & flags), len(groups)
    )


def _select_advice(rows: list[Finding], measured: list[Finding], is_mode_known: bool) -> list[str]:
    """`measured` has the rows of the layers that got values, in the order that they run."""
    faults = list(map(_get_faults, rows))
    codes = list(dict.fromkeys(c for flag in _FAULTS for f in faults for c in f.get(flag, ())))
    for code in ("pass mask", "shuffle"):  # No distance can be trusted then.
        if code in codes:
            return [code]
    if "reestimate" in codes and len(measured) > 1 and not is_mode_known:
        codes.insert(codes.index("reestimate") + 1, "keep frozen")
    if measured and (rank := _rank_preprocessing(*measured)):
        codes.insert(0 if rank == "first" else len(codes), "check preprocessing")
    if any("input normalizer" in row.flags for row in rows):
        codes.append("include input normalizer")
    return codes


def _rank_preprocessing(first: Finding, *later: Finding) -> Literal["first", "last"] | None:
    """Returns where wrong preprocessing ranks among the causes, or None if nothing suggests it.

    It shows mostly in the first norm, which normalizes it away. A lag shows in every layer.
    """
    if {*_DAMAGE, "never updated"}.intersection(first.flags):
        return None
    is_later_stale = any("stale" in row.flags for row in later)
    if "frozen" in first.flags:  # It was fitted to other data, so a small distance clears nothing.
        return "first" if first.off or is_later_stale else None
    if first.lags:
        return "last" if later and not is_later_stale else None
    # Skip connections carry a large error past the first norm, so a distance of 2 is enough.
    is_dominant = first.distance > 2 * min(statistics.median([r.distance for r in later] or [0]), 1)
    return ("first" if is_dominant else "last") if first.off else None
