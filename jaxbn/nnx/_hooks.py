"""Lets `reestimate` and `diagnose` run NNX's layers, and passes modules into `fuse`'s trace.

A module is writable only in the trace that created it, so `fuse` operates on copies, as Flax's own
transforms do.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType
from typing import Any

import jax
from flax import errors, nnx

from jaxbn._layers.collection import patch_method
from jaxbn._utils.hooks import ObjectFinder, TraceRunner
from jaxbn.nnx._layers import call_batch_norm

_CONTEXT_TAG = "jaxbn.fuse"


def intercept_layers(training: bool) -> list[Any]:
    """Runs Flax's `BatchNorm` on jaxbn, and turns dropout off whatever its call asks."""

    def skip_dropout(original: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        return original(*args, **kwargs | {"deterministic": True})

    return [
        patch_method(nnx.BatchNorm, "__call__", lambda _, *a, **k: call_batch_norm(*a, **k)),
        patch_method(nnx.Dropout, "__call__", skip_dropout),
        patch_method(nnx.MultiHeadAttention, "__call__", skip_dropout),
    ]


def find_statistics(find_objects: ObjectFinder) -> list[Any]:
    models = find_objects(lambda node: isinstance(node, nnx.Module | nnx.State))
    return [model if isinstance(model, nnx.State) else nnx.state(model) for model in models]


def call_with_state(call: partial[Any], run: TraceRunner, is_dry_run: bool) -> object:
    """Returns `run(call)`, and keeps its updates to the callable, its `self` and its arguments."""
    method = call.func.__func__ if isinstance(call.func, MethodType) else None
    model = call.func.__self__ if isinstance(call.func, MethodType) else call.func

    def call_model(model: Any, *arguments: Any) -> object:
        function = MethodType(method, model) if method else model
        keywords = zip(call.keywords, arguments[len(call.args) :], strict=True)
        return function(*arguments[: len(call.args)], **dict(keywords))

    arguments = *call.args, *call.keywords.values()
    if not _is_graph_node(model):
        return _call_on_copies(partial(call_model, model), arguments, run)
    if not isinstance(model, nnx.Module) or _is_writable(model):
        return _call_on_copies(call_model, (model, *arguments), run)

    # `jit` closes over the model, and `nnx.remat` would write to it even if no value changed.
    model_copy = nnx.merge(*_copy_containers(nnx.split(model)))
    result = _call_on_copies(call_model, (model_copy, *arguments), run)
    if not (is_dry_run or _is_identical(nnx.split(model), nnx.split(model_copy))):
        raise errors.TraceContextError(
            f"{type(model).__name__} updates its variables, but jit closes over it. To predict, "
            "call model.eval() first. To train, pass it as an argument of nnx.jit."
        )
    return result


def _call_on_copies(
    function: Callable[..., object], arguments: Sequence[Any], run: TraceRunner
) -> object:
    """Traces `function(*arguments)` on copies of their modules, then updates the originals."""
    originals = _find_writable_nodes(arguments)

    def call_in_trace() -> object:
        copies = _merge_nodes(input_state, is_inner=True)
        inner_arguments = [_replace_nodes(argument, originals, copies) for argument in arguments]
        result = function(*inner_arguments)
        for argument, inner in zip(arguments, inner_arguments, strict=True):
            if inner is not argument and not _is_identical(
                inner, _replace_nodes(argument, originals, copies), _is_graph_node
            ):
                raise ValueError(
                    f"The fused function modified a {type(argument).__name__} argument that "
                    "contains an NNX module, so the update would be lost. Return the new value."
                )
        result_nodes = _find_writable_nodes(result)
        placeholders.extend(object() for _ in result_nodes)
        output_state = _split_nodes([*result_nodes, *copies])
        return _replace_nodes(result, result_nodes, placeholders), output_state

    placeholders: list[object] = []  # They stand for the modules in the result.
    with nnx.update_context(_CONTEXT_TAG):
        input_state = _split_nodes(originals)
        result, output_state = run(call_in_trace)
        return _replace_nodes(result, placeholders, _merge_nodes(output_state, is_inner=False))


def _split_nodes(nodes: list[Any]) -> Any:
    with nnx.split_context(_CONTEXT_TAG) as context:
        return context.flatten(nodes)


def _merge_nodes(state: Any, is_inner: bool) -> list[Any]:
    """Inverts `_split_nodes`: returns copies inside the trace, and updated originals outside."""
    with nnx.merge_context(_CONTEXT_TAG, is_inner) as context:
        return context.unflatten(*_copy_containers(state))


def _copy_containers(tree: Any) -> Any:
    """Returns new variables and containers around the same arrays and references."""
    return jax.tree.map(lambda leaf: leaf, tree)


def _replace_nodes(tree: Any, old_nodes: Sequence[Any], new_nodes: Sequence[Any]) -> Any:
    """Returns a copy of `tree` with `old_nodes` replaced, or `tree` itself if it has none."""
    replacements = dict(zip(map(id, old_nodes), new_nodes, strict=False))
    leaves, structure = jax.tree.flatten(tree, _is_graph_node)
    if replacements.keys().isdisjoint(map(id, leaves)):
        return tree
    return structure.unflatten(replacements.get(id(leaf), leaf) for leaf in leaves)


def _is_identical(a: Any, b: Any, is_leaf: Callable[[Any], bool] | None = None) -> bool:
    """Whether two pytrees have equal structures and the same leaf objects."""
    (a_leaves, a_tree), (b_leaves, b_tree) = (jax.tree.flatten(tree, is_leaf) for tree in (a, b))
    return a_tree == b_tree and all(map(operator.is_, a_leaves, b_leaves))


def _is_graph_node(node: object) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def _find_writable_nodes(tree: Any) -> list[Any]:
    """Returns the modules and variables in `tree` that belong entirely to the current trace."""
    nodes = filter(_is_graph_node, jax.tree.leaves(tree, _is_graph_node))
    return [node for node in nodes if all(_is_writable(part) for _, part in nnx.iter_graph(node))]


def _is_writable(node: Any) -> bool:
    """Whether the current trace may modify `node`. Flax has no public query, so this tries to."""
    try:
        if isinstance(node, nnx.Variable):
            if node.hijax:  # JAX itself tracks these variables.
                return False
            node.set_raw_value(node.get_raw_value())
        elif isinstance(node, nnx.Pytree):
            nnx.Pytree.__setattr__(node, "jaxbn_probe", None)
            nnx.Pytree.__delattr__(node, "jaxbn_probe")
    except errors.TraceContextError:
        return False
    return True
