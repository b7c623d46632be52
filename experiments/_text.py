"""Loads a text file with one sequence per line as a next-character prediction task."""

import unicodedata
from pathlib import Path

import charset_normalizer
import numpy as np

from . import InputError
from ._training import Examples

PADDING = -1
MIN_LINE_COUNT = 10


def load_text_dataset(path: Path) -> tuple[Examples, Examples, str]:
    """Returns `(training examples, held-out examples, alphabet)`.

    `alphabet[i]` has token ID `i + 1`. `y` holds a line's token IDs, then the end token 0, then
    `PADDING`. `x` is `y` delayed by one time step.
    """
    decoded = charset_normalizer.from_bytes(path.expanduser().read_bytes()).best()
    if decoded is None:
        raise InputError(f"{path} is not text. Save it as UTF-8, with one sequence per line.")
    text = unicodedata.normalize("NFC", str(decoded))
    # Deduplicate before the split, so that no held-out line is also in the training set.
    lines = list(dict.fromkeys(filter(None, map(str.strip, text.splitlines()))))
    if len(lines) < MIN_LINE_COUNT:
        raise InputError(f"{path} needs {MIN_LINE_COUNT} or more different lines, got {len(lines)}")

    token_ids = {
        character: token_id for token_id, character in enumerate(dict.fromkeys("".join(lines)), 1)
    }
    y = np.full((len(lines), max(map(len, lines)) + 1), PADDING, np.int32)
    for row_index, line in zip(
        np.random.default_rng(0).permutation(len(lines)), lines, strict=True
    ):
        y[row_index, : len(line) + 1] = [*map(token_ids.__getitem__, line), 0]
    x = np.pad(y[:, :-1], [(0, 0), (1, 0)]).clip(0)
    held_out_count = len(lines) // 10
    return (
        Examples(x[held_out_count:], y[held_out_count:]),
        Examples(x[:held_out_count], y[:held_out_count]),
        "".join(token_ids),
    )
