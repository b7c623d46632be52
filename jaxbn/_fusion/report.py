"""The report of `explain`: the passes applied to each layer, and why others were skipped."""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple

from jaxbn._fusion.norms import ReasonCode

type RowKind = Literal["norm", "convolution", "dense layer", "max pool"]
_AROUND = ("faster layers around it",)


class FusionRow(NamedTuple):
    scope: str  # The layer's path in its model, or else its name stack.
    shape: tuple[int, ...]
    done: tuple[str, ...] = ()  # The rewrites of the layer itself.
    reasons: tuple[str, ...] = ()  # The messages for the skipped passes.
    around: tuple[str, ...] = ()  # The rewrites of a norm's neighboring layers.
    codes: tuple[ReasonCode, ...] = ()  # One for each of `reasons`.
    kind: RowKind = "norm"

    @property
    def changes(self) -> tuple[str, ...]:
        return self.done + self.around


@dataclasses.dataclass(frozen=True, repr=False)
class FusionReport:
    """One row for each norm, and for each other layer with a faster form, in execution order."""

    rows: tuple[FusionRow, ...]  # The norms.
    layers: tuple[FusionRow, ...]  # The convolutions, dense layers and max pools.

    @classmethod
    def from_rows(cls, rows: Iterable[FusionRow]) -> "FusionReport":
        """Notes each rewritten layer in `around` of the next norm, or else of the last one."""
        norms, layers, next_norm_indices = [], [], set()
        for row in rows:
            (norms if row.kind == "norm" else layers).append(row)
            if row.kind != "norm" and row.done:
                next_norm_indices.add(len(norms))
        for index in {min(index, len(norms) - 1) for index in next_norm_indices if norms}:
            norms[index] = norms[index]._replace(around=_AROUND)
        return cls(tuple(norms), tuple(layers))

    def __repr__(self) -> str:
        lines = [_format_row(f"{number}.", row) for number, row in enumerate(self.rows, 1)] or [
            "No batch norm was found. In training, only jaxbn's layer counts: "
            "use convert, from jaxbn's module for the model's library."
        ]
        if counts := Counter(row.kind for row in self.layers if row.done):
            totals = (f"{count} {kind}{'s' * (count > 1)}" for kind, count in counts.items())
            lines.append(f"Rewritten: {', '.join(totals)}")
        lines += [_format_row(row.kind, row) for row in self.layers if not row.done]
        return "\n".join(lines)


def _format_row(label: str, row: FusionRow) -> str:
    name = " ".join(filter(None, (label, row.scope, str(row.shape))))
    reasons = map("\n    {} [{}]".format, row.reasons, row.codes)
    return f"{name}: {'; '.join(row.changes) or 'left alone'}{''.join(reasons)}"
