"""Lets the tools run Haiku's layers, and name them by `module_name`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import haiku as hk

from jaxbn._layers.collection import patch_method
from jaxbn._statistics.model import ModelSpec, Role
from jaxbn._utils import hooks, paths
from jaxbn.haiku._convert import intercept_batch_norm
from jaxbn.haiku._variables import AVERAGE_MODULE_NAME


def intercept_layers(training: bool) -> list[Any]:
    """Runs Haiku's `BatchNorm` on jaxbn, and turns `hk.dropout` off."""
    return [
        hk.intercept_methods(partial(intercept_batch_norm, {})),
        patch_method(hk, "dropout", lambda _, rng, rate, x, broadcast_dims=(): x),
    ]


def refine_spec(spec: ModelSpec, model: Callable[..., object]) -> ModelSpec:
    """Moves each variable of a layer's two averages directly under that layer's path."""
    leaves, norm_paths = list(spec.leaves), list(spec.norm_paths)
    for index, leaf in enumerate(leaves):
        match = AVERAGE_MODULE_NAME.fullmatch(paths.get_parent_path(leaf.path))
        if match and leaf.role is not Role.PARAMETER:
            module_name, name = leaf.path.split("/")[-2:]
            role = leaf.role if name == "average" else Role.AUXILIARY
            leaves[index] = leaf._replace(path=f"{match[1]}/{module_name}.{name}", role=role)
            norm_paths.append(match[1])
    return spec._replace(leaves=tuple(leaves), norm_paths=tuple(dict.fromkeys(norm_paths)))


def find_statistics(find_objects: hooks.ObjectFinder) -> list[Any]:
    states = find_objects(lambda node: isinstance(node, Mapping) and bool(_get_variances(node)))
    return list(map(_get_variances, states))


def _get_variances(state: Mapping[Any, Any]) -> Any:
    """Returns the variables of each `var_ema`, by which `explain` identifies a layer."""
    matches = (AVERAGE_MODULE_NAME.fullmatch(str(name)) for name in state)
    return {
        match[1]: state[match[0]] for match in matches if match and match[0].endswith("var_ema")
    }
