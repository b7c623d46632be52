"""Converts an Equinox model, by replacing each `BatchNorm` with jaxbn's on the same leaves."""

from typing import Any

import equinox as eqx
import jax

from jaxbn._adapters.conversion import Conversion, allocate_converted
from jaxbn._utils import paths
from jaxbn.equinox._batch_norm import BatchNorm, get_layer_options, require_mode_support


def convert[Model](model: Model, *, where: paths.Where = None, **options: Any) -> Model:
    """Returns a copy of `model` whose batch norms run on jaxbn. The same `State` serves both.

    A norm that cannot be converted is reported: with an error if `options` apply to it, and
    otherwise with a warning.

    Args:
        model: a module, or a pytree of modules.
        where: which norms get the options: a pattern of attribute paths such as `"backbone/*"`, a
            list of patterns, or a function of such a path. The default is all.
        **options: any of `batch_norm`'s options that keep the variables, such as `renorm=` or
            `adapt=`, or `frozen=True`. They override the model's own.

    >>> import equinox as eqx
    >>> layer, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(1, "batch", mode="batch")
    >>> layer, x = jaxbn.equinox.convert(layer), jnp.array([[10001.0], [10003.0]])
    >>> print(jax.vmap(layer, (0, None), (0, None), "batch")(x, state)[0].round(3).ravel())
    [-1.  1.]
    """
    if not paths.find_nodes(model, eqx.Module):
        raise TypeError(
            f"model must be an equinox.Module or a pytree of them, got {type(model).__name__}. "
            "Pass an instance, such as the first result of eqx.nn.make_with_state."
        )
    conversion = Conversion(where, options, excluded=("axis",))
    layers = paths.find_nodes(model, eqx.nn.BatchNorm)
    unconverted = [path for path, layer in layers.items() if not _is_convertible(layer)]
    conversion.check_layers("Equinox", list(layers), unconverted + _find_other_norms(model))

    def convert_node(keys: jax.tree_util.KeyPath, node: Any) -> object:
        if not _is_convertible(node):
            return node
        path = jax.tree_util.keystr(keys, simple=True, separator="/")
        layer = allocate_converted(type(node), BatchNorm)
        layer_options = dict(node.options if isinstance(node, BatchNorm) else ())
        layer_options |= conversion.get_options(path)
        vars(layer).update(vars(node), options=tuple(sorted(layer_options.items())))
        require_mode_support(get_layer_options(layer), layer.mode, path)
        return layer

    return jax.tree.map_with_path(convert_node, model, is_leaf=_is_convertible)


def _is_convertible(node: object) -> bool:
    return isinstance(node, BatchNorm) or (
        isinstance(node, eqx.nn.BatchNorm) and type(node).__call__ is eqx.nn.BatchNorm.__call__
    )


def _find_other_norms(model: object) -> list[str]:
    """Returns the paths of other modules that have a `StateIndex` named like a statistic."""
    indices = paths.find_nodes(model, eqx.nn.StateIndex | eqx.nn.BatchNorm)
    names = (path for path, node in indices.items() if isinstance(node, eqx.nn.StateIndex))
    statistics = (path for path in names if paths.is_statistic_name(path.rpartition("/")[-1]))
    return list(dict.fromkeys(map(paths.get_parent_path, statistics)))
