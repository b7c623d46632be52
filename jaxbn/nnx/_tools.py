"""Tools for a whole model."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from flax import nnx
from jax.typing import ArrayLike

from jaxbn._adapters import flax_models, layers
from jaxbn._core.types import OnlineState, Params
from jaxbn._layers.collection import patch_method
from jaxbn._statistics.diagnosis import Diagnosis, diagnose_model
from jaxbn._statistics.estimates import estimate_statistics
from jaxbn._statistics.model import Leaf, Mode, ModelSpec, Role
from jaxbn._utils.paths import Where, join_path
from jaxbn.nnx import _layers

_TYPES_WITH_MODE = nnx.BatchNorm | _layers.OnlineNorm | _layers.LSTM
_TYPES_WITH_STATISTICS = nnx.BatchNorm | _layers.OnlineNorm | _layers.StepNorm


def reestimate(
    model: nnx.Module,
    batches: Iterable[object],
    *,
    method: Callable[..., object] | None = None,
    keep_layers: Where = None,
    include_layers: Where = None,
    allow_unshuffled: bool = False,
    **kwargs: object,
) -> None:
    """Runs Algorithm 2 for every batch norm in `model` that is not frozen, in place.

    Each batch goes through a jitted `model(batch, **kwargs)`, on a copy that has dropout off. The
    statistics are written at the end, so a batch that fails leaves the model as it was. If some
    norms are in training mode, the others count as frozen.

    Args:
        model: any module, with Flax's layers, jaxbn's, or a port's own at inference.
        batches: any iterable, shuffled as in training. One batch is held at a time.
        method: `method(model, batch, **kwargs)` to run instead, say to unpack a batch.
        keep_layers, include_layers, allow_unshuffled: as in `jaxbn.reestimate`.
        **kwargs: for the call.

    >>> layer = jaxbn.nnx.BatchNorm(1, rngs=nnx.Rngs(0))
    >>> jaxbn.nnx.reestimate(layer, [jnp.array([[1.0], [3.0]])])
    >>> print(layer.mean[...], layer.var[...])
    [2.] [2.]
    """
    spec = _describe_module(model, method, kwargs)
    updates = estimate_statistics(spec, batches, keep_layers, include_layers, allow_unshuffled)
    updated_paths = {spec.leaves[index].path for index in updates}
    nodes = dict(nnx.iter_graph(model))
    for path, new in nnx.to_flat_state(spec.replace_leaves(updates)):
        if join_path(path) in updated_paths and isinstance(new, nnx.Variable):
            _layers.assign_variable(nodes[path], new.get_raw_value())
        elif join_path(path) in updated_paths:  # An array that is an attribute.
            nnx.update(model, nnx.from_flat_state([(path, new)]))


def diagnose(
    model: nnx.Module,
    batches: Iterable[object],
    *,
    method: Callable[..., object] | None = None,
    keep_layers: Where = None,
    include_layers: Where = None,
    **kwargs: object,
) -> Diagnosis:
    """Reports how well each norm's stored statistics fit `batches`. Call it as `reestimate`.

    >>> layer = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
    >>> jaxbn.nnx.diagnose(layer, [jnp.arange(16.0)[:, None]]).rows[0].flags
    ('never updated', 'stale')
    """
    return diagnose_model(
        _describe_module(model, method, kwargs), batches, keep_layers, include_layers
    )


def norm_params(model: nnx.Module) -> Callable[[tuple[object, ...], object], bool]:
    """Returns an NNX filter for each norm's γ and β. `nnx.map_state` makes it an Optax mask.

    >>> rngs = nnx.Rngs(0)
    >>> model = nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs))
    >>> [path for path, _ in nnx.to_flat_state(nnx.state(model, jaxbn.nnx.norm_params(model)))]
    [('layers', 1, 'bias'), ('layers', 1, 'scale')]
    """
    if not (norms := _find_modules(model, _TYPES_WITH_STATISTICS)):
        raise ValueError("the model has no batch norm")
    paths = ((*path, name) for path in norms for name in Params._fields)
    return nnx.filterlib.PathIn(*paths)  # pyright: ignore[reportReturnType]


def observe_gradients(
    model: nnx.Module, gradients: nnx.State | nnx.Module, **options: ArrayLike
) -> None:
    """`jaxbn.observe_gradients`, with its options, for every `OnlineNorm` in `model`, in place.

    Args:
        model: after the step's forward pass.
        gradients: of its params, as `nnx.grad` returns them.
    """
    if not (norms := _find_modules(model, _layers.OnlineNorm)):
        raise ValueError(layers.NO_ONLINE_NORM)
    state = gradients if isinstance(gradients, Mapping) else nnx.state(gradients)
    flat_gradients = dict(nnx.to_flat_state(nnx.State(state)))
    updates = {  # Nothing is written until every layer's gradients are found.
        path: layers.observe_layer_gradients(
            path, _layers.read_fields(norm, OnlineState), flat_gradients, options
        )
        for path, norm in norms.items()
        if not norm.frozen
    }
    for path, layer_updates in updates.items():
        _layers.store_updates(norms[path], layer_updates)


def _find_modules(model: nnx.Module, module_type: Any) -> dict[tuple[Any, ...], Any]:
    return {path: m for path, m in nnx.iter_modules(model) if isinstance(m, module_type)}


def describe_state(state: nnx.State) -> list[Leaf]:
    leaves = []
    for keys, variable in nnx.to_flat_state(state):
        is_parameter, is_stat = isinstance(variable, nnx.Param), isinstance(variable, nnx.BatchStat)
        leaf = flax_models.describe_variable(join_path(keys), variable, is_parameter, is_stat)
        leaf = leaf._replace(role=Role.STATE) if isinstance(variable, nnx.Intermediate) else leaf
        leaves += [leaf] * len(jax.tree.leaves(variable))
    return leaves


def _describe_module(
    model: nnx.Module, method: Callable[..., object] | None, kwargs: dict[str, object]
) -> ModelSpec:
    """Describes a copy of the model, in which all but the batch norms are at inference."""
    flax_models.require_model(model, nnx.Module, "nnx")
    copy = nnx.with_vars(nnx.clone(model), ref=False, hijax=False)
    norms = _find_modules(copy, _TYPES_WITH_MODE).values()
    in_training = [norm for norm in norms if norm.use_running_average is False]
    training_copy = nnx.clone(copy)
    if not in_training:
        training_copy.train()
    copy.eval()
    for norm in in_training:  # Their modes show which others are frozen.
        norm.use_running_average = False
    graph, state = nnx.split(copy)
    # `train` shows which layers `eval` has put at inference, unless some are linen's.
    has_mode_flag = flax_models.find_mode_flags(model, method, kwargs)
    has_training_mode = has_mode_flag or not (in_training or _find_modules(copy, nnx.bridge.ToNNX))
    return ModelSpec(
        _call_module,
        (graph, nnx.graphdef(training_copy), method, kwargs),
        state,
        tuple(describe_state(state)),
        norm_paths=tuple(map(join_path, _find_modules(copy, _TYPES_WITH_STATISTICS))),
        training_modes=("training", "submodules") if has_training_mode else ("submodules",),
        has_lost_modes=not (has_mode_flag or in_training),
    )


def _call_module(
    settings: Any, state: nnx.State, batch: object, mode: Mode
) -> Mapping[int, Any] | None:
    graph, training_graph, method, kwargs = settings
    model = nnx.merge(training_graph if mode == "training" else graph, state, copy=True)
    if mode == "given":
        (method or type(model).__call__)(model, batch, **kwargs)
        return None
    modules = {(): model}
    if mode == "submodules":
        modules |= {p: m for p, m in nnx.iter_modules(model) if not isinstance(m, _TYPES_WITH_MODE)}
    setter, paths = flax_models.FlagSetter(mode), {id(m): path for path, m in modules.items()}

    def call_with_flags(original_fn: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        module, path = args[0], paths.get(id(args[0]))
        return setter.call_method(module, path, original_fn, original_fn, args, kwargs, True)

    classes = {cls for module in modules.values() for cls in type(module).__mro__}
    with contextlib.ExitStack() as stack, flax_models.ACTIVE_SETTER(setter):
        for cls in (cls for cls in classes if "__call__" in vars(cls)):
            stack.enter_context(patch_method(cls, "__call__", call_with_flags))
        function = method or type(model).__call__
        setter.call_method(model, (), function, function, (model, batch), kwargs, method is None)
    return setter.match_leaves(state, nnx.state(model), path_start=0)
