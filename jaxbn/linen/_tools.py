"""Tools for a whole model."""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax.linen.module import InterceptorContext
from jax.typing import ArrayLike

from jaxbn._adapters import flax_models, layers, private_api
from jaxbn._core.types import OnlineState, Params, State, Statistics
from jaxbn._statistics.diagnosis import Diagnosis, diagnose_model
from jaxbn._statistics.estimates import estimate_statistics
from jaxbn._statistics.model import Leaf, Mode, ModelSpec, Role
from jaxbn._utils.paths import Where, get_dict_path, join_path
from jaxbn.linen._layers import COLLECTION, LSTM, OnlineNorm

_NO_STATISTICS = (
    f"variables has no statistics under {COLLECTION!r}. Either the model has no batch norm, or "
    "this is not the whole dict of collections, as init or apply returns it."
)


def reestimate[Tree: Mapping[str, Any]](
    model: nn.Module,
    variables: Tree,
    batches: Iterable[object],
    *,
    keep_layers: Where = None,
    include_layers: Where = None,
    allow_unshuffled: bool = False,
    **kwargs: Any,
) -> Tree:
    """Runs Algorithm 2 for every batch norm that is not frozen, and returns new variables.

    Each batch goes through a jitted `model.apply(variables, batch, **kwargs)`, with Flax's dropout
    off. If some norms are in training mode, the others count as frozen. If the model has a `train`,
    `training` or `is_training` flag, so do those that it would not update with that flag set.

    Args:
        model: any module, with Flax's layers, jaxbn's, or a port's own at inference.
        variables: its variables. Only `batch_stats` differs in the result.
        batches: any iterable, shuffled as in training. One batch is held at a time.
        keep_layers, include_layers, allow_unshuffled: as in `jaxbn.reestimate`.
        **kwargs: for `apply`, such as `train=True`, or a `method` that unpacks a batch.

    >>> layer, x = jaxbn.linen.BatchNorm(use_running_average=True), jnp.array([[1.0], [3.0]])
    >>> variables = jaxbn.linen.reestimate(layer, layer.init(jax.random.key(0), x), [x])
    >>> print(*variables["batch_stats"].values())
    [2.] [2.]
    """
    spec = _describe_module(model, variables, kwargs)
    updates = estimate_statistics(spec, batches, keep_layers, include_layers, allow_unshuffled)
    return spec.replace_leaves(updates)


def diagnose(
    model: nn.Module,
    variables: Mapping[str, Any],
    batches: Iterable[object],
    *,
    keep_layers: Where = None,
    include_layers: Where = None,
    **kwargs: Any,
) -> Diagnosis:
    """Reports how well each norm's stored statistics fit `batches`. Call it as `reestimate`.

    >>> layer, x = jaxbn.linen.BatchNorm(use_running_average=True), jnp.arange(16.0)[:, None]
    >>> jaxbn.linen.diagnose(layer, layer.init(jax.random.key(0), x), [x]).rows[0].flags
    ('never updated', 'stale')
    """
    return diagnose_model(
        _describe_module(model, variables, kwargs), batches, keep_layers, include_layers
    )


def norm_params(variables: Mapping[str, Any]) -> Any:
    """Returns an Optax mask, shaped like `variables["params"]`: true for each norm's γ and β.

    >>> layer = jaxbn.linen.BatchNorm(use_running_average=True)
    >>> jaxbn.linen.norm_params(layer.init(jax.random.key(0), jnp.ones((1, 2))))
    {'bias': True, 'scale': True}
    """
    if not (norms := find_norms(variables)):
        raise ValueError(_NO_STATISTICS)
    param_paths = {(*path, name) for path in norms for name in Params._fields}
    return jax.tree.map_with_path(
        lambda path, _: tuple(key.key for key in path) in param_paths,
        variables["params"],
        is_leaf=lambda node: not isinstance(node, Mapping),
    )


def observe_gradients[Tree: Mapping[str, Any]](
    variables: Tree, gradients: Mapping[str, Any], **options: ArrayLike
) -> Tree:
    """`jaxbn.observe_gradients`, with its options, for every `OnlineNorm` in a model.

    Args:
        variables: anything that holds the step's new `batch_stats`, such as `apply`'s updates.
        gradients: of `variables["params"]`.

    Returns:
        `variables`, with new `batch_stats`.
    """
    if not (states := find_norms(variables, OnlineState)):
        raise ValueError(layers.NO_ONLINE_NORM if find_norms(variables) else _NO_STATISTICS)
    flat_gradients, new_arrays = _flatten_arrays(gradients), {}
    for path, state in states.items():
        updates = layers.observe_layer_gradients(path, state, flat_gradients, options)
        new_arrays |= {(COLLECTION, *path, name): array for name, array in updates.items()}
    return jax.tree.map_with_path(lambda k, old: new_arrays.get(get_dict_path(k), old), variables)


def find_norms[StateType: Statistics](
    variables: object, state_type: type[StateType] = State
) -> dict[tuple[str, ...], StateType]:
    """Returns the state of each norm that has all the fields of `state_type`, by module path."""
    arrays = _flatten_arrays(variables.get(COLLECTION) if isinstance(variables, Mapping) else None)
    return {
        path: state_type._make(arrays[*path, name] for name in state_type._fields)
        for path in dict.fromkeys(keys[:-1] for keys in arrays)
        if all((*path, name) in arrays for name in state_type._fields)
    }


def _flatten_arrays(tree: object) -> dict[tuple[str, ...], Any]:
    return {get_dict_path(keys): array for keys, array in jax.tree.leaves_with_path(tree)}


def describe_variables(variables: Mapping[str, Any]) -> list[Leaf]:
    entries = [(get_dict_path(keys), leaf) for keys, leaf in jax.tree.leaves_with_path(variables)]
    # Another collection may repeat these paths, as one of weight averages does.
    counts = collections.Counter(keys[1:] for keys, _ in entries if keys[0] != "params")

    def describe_leaf(keys: tuple[str, ...], leaf: object) -> Leaf:
        is_parameter, in_batch_stats = keys[0] == "params", keys[0] == COLLECTION
        if counts[keys[1:]] > 1 and not (is_parameter or in_batch_stats):
            return Leaf(join_path(keys), Role.STATE)
        if keys[0] == "intermediates":
            return Leaf(join_path(keys[1:]), Role.STATE)
        path = join_path(keys[1:])
        return flax_models.describe_variable(path, leaf, is_parameter, in_batch_stats)

    return [describe_leaf(*entry) for entry in entries]


def _describe_module(
    model: nn.Module, variables: Mapping[str, Any], kwargs: dict[str, Any]
) -> ModelSpec:
    flax_models.require_model(model, nn.Module, "linen")
    if not isinstance(variables, Mapping) or not variables.keys() - {"params"}:
        raise ValueError(_NO_STATISTICS)
    method = kwargs.get("method") or "__call__"
    function = getattr(model, method) if isinstance(method, str) else method
    has_flags = flax_models.find_mode_flags(model, function, kwargs)
    return ModelSpec(
        _apply_module,
        (model, kwargs),
        variables,
        tuple(describe_variables(variables)),
        norm_paths=tuple(map(join_path, find_norms(variables))),
        training_modes=("training",) if has_flags else ("submodules",),
    )


def _apply_module(
    settings: Any, variables: Any, batch: object, mode: Mode
) -> Mapping[int, Any] | None:
    model, kwargs = settings[0], settings[1] | {"mutable": True}
    if mode == "given":
        model.apply(variables, batch, **kwargs)
        return None
    # The trace is never run, and `make_rng` falls back on "params", so any key works.
    rngs, setter = kwargs.get("rngs"), flax_models.FlagSetter(mode)
    kwargs["rngs"] = {"params": jax.random.key(0), **(rngs if isinstance(rngs, Mapping) else {})}

    def set_flags(
        method: Callable[..., object], args: tuple, kwargs: dict, context: InterceptorContext
    ) -> object:
        module = context.module
        is_norm = isinstance(module, nn.BatchNorm | OnlineNorm | LSTM)
        if module.scope is None or (module.path and (mode == "training" or is_norm)):
            # A norm's own `jit` then reuses the trace of the call that the user asked for.
            with flax_models.ACTIVE_SETTER(None if is_norm else flax_models.ACTIVE_SETTER.value):
                return method(*args, **kwargs)
        if mode == "submodules":
            private_api.separate_jit_caches(module.scope)
        return setter.call_method(
            module,
            module.path,
            method,
            context.orig_method,
            args,
            kwargs,
            context.method_name == "__call__",
        )

    with nn.intercept_methods(set_flags), flax_models.ACTIVE_SETTER(setter):
        _, updated = model.apply(variables, batch, **kwargs)
    return setter.match_leaves(variables, updated, path_start=1)
