"""Builds, matches and formats layer paths, such as "backbone/block1/bn"."""

import fnmatch
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

Where = str | Sequence[str] | Callable[[str], bool] | None
MAX_LISTED_PATHS = 8
_STATISTIC_NAME = re.compile(
    r"(\b|_)(means?|mu|var|vars|variances?|std|stddev)(\b|_)", re.IGNORECASE
)


def join_path(parts: Iterable[object]) -> str:
    return "/".join(map(str, parts))


def get_dict_path(key_path: Iterable[Any]) -> tuple[str, ...]:
    """Returns the dictionary keys in a pytree's key path, without those of boxes and variables."""
    return tuple(str(key.key) for key in key_path if isinstance(key, jax.tree_util.DictKey))


def flatten_with_paths(tree: object, node_type: Any = ()) -> list[tuple[str, Any]]:
    """Returns each leaf of `tree` with its path. An instance of `node_type` counts as a leaf."""
    pairs = jax.tree.leaves_with_path(tree, lambda node: isinstance(node, node_type))
    return [(jax.tree_util.keystr(keys, simple=True, separator="/"), leaf) for keys, leaf in pairs]


def find_nodes(tree: object, node_type: Any) -> dict[str, Any]:
    """Returns the outermost instances of `node_type` in `tree`, keyed by path."""
    pairs = flatten_with_paths(tree, node_type)
    return {path: node for path, node in pairs if isinstance(node, node_type)}


def get_parent_path(path: str) -> str:
    return path.rpartition("/")[0]


def get_common_parent(a: str, b: str) -> str:
    pairs = zip(a.split("/"), b.split("/"), strict=False)
    common_parts = (part for part, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    return join_path(common_parts).removesuffix("/~")  # Haiku adds "~" for `__init__`.


def is_selected(where: Where, path: str) -> bool:
    """Returns whether `where` selects the layer at `path`. `None` selects every layer."""
    if where is None:
        return True
    if callable(where):
        try:
            return bool(where(path))
        except Exception as error:  # A layer is callable too, and is a likely mistake.
            error.add_note(
                f"This {type(where).__name__} selects layers, so it was called with the path "
                f'{path!r}. To select a submodel, pass a pattern of paths, such as "base/*".'
            )
            raise
    patterns = [where] if isinstance(where, str) else where
    if not isinstance(patterns, Iterable) or not all(
        isinstance(pattern, str) for pattern in patterns
    ):
        raise TypeError(
            "where and keep_layers take a glob pattern, a list of patterns or a function that "
            f"selects layers by name, as in {path!r}, but got {where!r}"
        )
    return any(path == pattern or fnmatch.fnmatchcase(path, pattern) for pattern in patterns)


def require_selection(argument_name: str, where: Where, paths: Sequence[str]) -> None:
    """Raises `ValueError` if a pattern in `where` matches none of `paths`, as a typo would."""
    for pattern in where if isinstance(where, list | tuple) else [where]:
        if pattern is not None and not any(is_selected(pattern, path) for path in paths):
            raise ValueError(
                f"{argument_name}={pattern!r} selects no batch norm. "
                f"The model has {format_paths(paths) or 'none'}."
            )


def format_paths(
    paths: Sequence[str],
) -> str:
    """Joins the first `MAX_LISTED_PATHS` paths with commas, for an error message."""
    listed = ", ".join(path or "the layer" for path in paths[:MAX_LISTED_PATHS])
    hidden_count = len(paths) - MAX_LISTED_PATHS
    return f"{listed} and {hidden_count} more" if hidden_count > 0 else listed


def is_statistic_name(path: str) -> bool:
    """Returns whether the last two path parts name a statistic, as "var_ema/average" does."""
    return bool(_STATISTIC_NAME.search("/".join(path.split("/")[-2:])))
