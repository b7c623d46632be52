"""Lets the tools run Equinox's layers, and name them by attribute paths such as "layers/1"."""

import collections
import re
from collections.abc import Callable
from typing import Any

import equinox as eqx

from jaxbn._layers.collection import patch_method
from jaxbn._statistics.model import Leaf, ModelSpec, Role
from jaxbn._utils.hooks import ObjectFinder, find_referenced_objects
from jaxbn._utils.paths import find_nodes, get_parent_path, join_path
from jaxbn.equinox._batch_norm import call_batch_norm

_AUXILIARY_FIELDS = ("ema_first_time_index", "batch_counter")


def intercept_layers(training: bool) -> list[Any]:
    """Runs Equinox's `BatchNorm` on jaxbn, and turns dropout off."""
    return [
        patch_method(eqx.nn.BatchNorm, "__call__", lambda _, *a, **k: call_batch_norm(*a, **k)),
        patch_method(eqx.nn.Dropout, "__call__", lambda _, layer, x, **options: x),
    ]


def refine_spec(spec: ModelSpec, model: Callable[..., object]) -> ModelSpec:
    """Names the entries of each `State`, and marks the layers that the model has at inference."""
    params, state = spec.variables
    modules = [value for value in find_referenced_objects(model) if isinstance(value, eqx.Module)]
    entries = {  # Keyed by their paths in `spec.leaves`.
        _join_nonempty(prefix, str(position)): entry
        for prefix, node in find_nodes(state, eqx.nn.State).items()
        for position, entry in enumerate(_describe_entries(node, [params, *modules], prefix))
    }
    # If every layer is at inference, the flags show only the model's mode.
    has_training_layer = any(False in flags for _, flags in entries.values())

    def refine_leaf(leaf: Leaf) -> Leaf:
        key = leaf.path
        while key and key not in entries:
            key = get_parent_path(key)
        if not key:
            return leaf
        path, flags = entries[key]
        role = Role.AUXILIARY if path.endswith(_AUXILIARY_FIELDS) else leaf.role
        role = Role.FROZEN if has_training_layer and flags == {True} else role
        return leaf._replace(path=_join_nonempty(path, leaf.path[len(key) + 1 :]), role=role)

    leaves = tuple(map(refine_leaf, spec.leaves))
    norm_paths = [refine_leaf(Leaf(path, Role.STATE)).path for path in spec.norm_paths]
    norm_paths += [get_parent_path(leaf.path) for leaf in leaves if leaf.role is Role.AUXILIARY]
    return spec._replace(leaves=leaves, norm_paths=tuple(dict.fromkeys(norm_paths)))


def find_statistics(find_objects: ObjectFinder) -> list[Any]:
    """A `State` has the statistics, and the modules have their paths."""
    models = find_objects(lambda node: isinstance(node, eqx.Module | eqx.nn.State))
    return [
        {path: {"value": value}}
        for state in find_nodes(models, eqx.nn.State).values()
        for (path, _), value in zip(
            _describe_entries(state, models), state.tree_flatten()[0], strict=True
        )
    ]


def _describe_entries(
    state: eqx.nn.State, models: list[Any], prefix: str = ""
) -> list[tuple[str, set[bool]]]:
    """Returns each entry's path, and its layer's `inference` flags in all copies in `models`.

    The statistics of a `BatchNorm` have that layer's path, and other entries their `StateIndex`'s.
    `prefix` is the path of `state` in its pytree.
    """
    owners = collections.defaultdict(list)
    # The whole model has the most indices, so its paths take precedence over a submodule's.
    for model in sorted(models, key=lambda model: -len(find_nodes(model, eqx.nn.StateIndex))):
        layers = find_nodes(model, eqx.nn.BatchNorm)
        for path, index in find_nodes(model, eqx.nn.StateIndex).items():
            owners[index.marker].append((path, layers.get(get_parent_path(path))))

    entries = []
    for position, marker in enumerate(state.tree_flatten()[1]):
        # Two models of one class have equal markers, so a `State` prefers the one at its path.
        at_prefix = [owner for owner in owners[marker] if owner[0].startswith(f"{prefix}/")]
        matches = at_prefix or owners[marker]
        path = matches[0][0] if matches else _parse_marker(marker) or str(position)
        path = path if at_prefix else _join_nonempty(prefix, path)
        # `eqx.partition` may have replaced a flag by None.
        flags = {
            layer.inference for _, layer in matches if layer and isinstance(layer.inference, bool)
        }
        entries.append((re.sub(r"(^|/)(ema|batch)_state_index$", "", path), flags))
    return entries


def _parse_marker(marker: object) -> str:
    """Returns the path that `make_with_state` stored in a marker, as in "Net.layers[1].index"."""
    parts = re.findall(r"\.(\w+)|\['?(.*?)'?\]", marker) if isinstance(marker, str) else []
    return join_path(attribute or key for attribute, key in parts)


def _join_nonempty(*parts: str) -> str:
    return join_path(filter(None, parts))
