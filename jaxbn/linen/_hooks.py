"""Lets `reestimate` and `diagnose` run linen's layers, and `fuse` run inside a module's method."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import flax.linen as nn
from flax.core.tracers import current_trace
from flax.linen.module import InterceptorContext

from jaxbn._utils.hooks import ObjectFinder, TraceRunner
from jaxbn.linen._convert import intercept_method


def intercept_layers(training: bool) -> list[Any]:
    """Runs Flax's `BatchNorm` on jaxbn, and turns dropout off."""
    return [
        nn.intercept_methods(partial(intercept_method, set())),
        nn.intercept_methods(_skip_dropout),
    ]


def _skip_dropout(
    method: Callable[..., object], args: tuple, kwargs: dict, context: InterceptorContext
) -> object:
    if isinstance(context.module, nn.Dropout) and context.method_name == "__call__":
        return args[0] if args else kwargs["inputs"]
    if isinstance(context.module, nn.MultiHeadDotProductAttention):
        object.__setattr__(context.module, "dropout_rate", 0.0)  # On the copy that `apply` made.
    return method(*args, **kwargs)


def find_statistics(find_objects: ObjectFinder) -> list[Any]:
    trees = find_objects(lambda node: isinstance(node, Mapping) and "batch_stats" in node)
    return [variables["batch_stats"] for variables in trees]


def call_with_state(call: Callable[[], object], run: TraceRunner, is_dry_run: bool) -> object:
    """Returns `run(call)`, and keeps its writes to the variables of an enclosing `apply`."""
    outer_trace, root_scopes = current_trace(), {}

    def record_scope(
        method: Callable[..., object], args: tuple, kwargs: dict, context: InterceptorContext
    ) -> object:
        scope = context.module.scope
        if scope is not None and scope.root.trace_level == outer_trace:
            root_scopes[id(scope.root)] = scope.root
        return method(*args, **kwargs)

    def call_and_read_variables() -> object:
        with nn.intercept_methods(record_scope):
            return call(), [scope.mutable_variables() for scope in root_scopes.values()]

    result, new_variables = run(call_and_read_variables)
    for scope, variables in zip(root_scopes.values(), new_variables, strict=True):
        _update_variables(scope.mutable_variables(), variables)
    return result


def _update_variables(variables: dict[str, Any], new_variables: dict[str, Any]) -> None:
    """Copies the values of `new_variables`, but keeps each nested dict: child scopes alias them."""
    for name, value in new_variables.items():
        if isinstance(value, dict):
            _update_variables(variables[name], value)
        else:
            variables[name] = value
