"""`fuse`: traces a function, rewrites its jaxpr, and evaluates the rewritten graph."""

import functools
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, cast

import jax
from jax import Array, lax
from jax.core import Tracer

from jaxbn._fusion.report import FusionReport, FusionRow
from jaxbn._fusion.rewrite import RewriteContext, rewrite_jaxpr
from jaxbn._layers import dispatch
from jaxbn._layers.collection import IS_COLLECTING
from jaxbn._utils import exporter, hooks, paths


class FusedFunction[**Arguments, Result](Protocol):
    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result: ...

    def explain(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> FusionReport:
        """Reports how a jitted call with these arguments rewrites each layer. It only traces."""
        ...


def fuse[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> FusedFunction[Arguments, Result]:
    """Returns `function` with each batch norm and its neighboring layers in their fastest form.

    It supports jaxbn's layers, and at inference any library's. On a CPU it also rewrites
    convolutions, dense layers and max pools, with or without a norm. As under `jax.jit`, `function`
    returns its results in a pytree. It may also update Flax modules that it receives.

    Use it inside `jit` and `grad`: `jax.jit(jax.grad(jaxbn.fuse(loss)))`. Results are equal up to
    rounding, and an operation with no provably equivalent form stays unchanged. It warns if nothing
    changes. Outside `jit`, it calls `function` directly.

    >>> params, state = jaxbn.init(3)
    >>> kernel = jnp.ones((32, 3))
    >>> model = jaxbn.fuse(lambda x: jaxbn.batch_norm(params, state, x @ kernel, training=False)[0])
    >>> model.explain(jnp.ones((4, 32)))
    1. (4, 3): folded once
    """
    if not callable(function):
        raise TypeError(
            f"function must be callable, got {type(function).__name__}. "
            "For a linen model, fuse a function that calls its apply."
        )

    @functools.wraps(function, updated=())
    def fused_fn(*args: Any, **kwargs: Any) -> Any:
        result, report = call_fused(partial(function, *args, **kwargs))
        if report is not None and not any(row.done for row in report.rows + report.layers):
            warnings.warn(f"fuse changed nothing in this function.\n{report}", stacklevel=2)
        elif exporter.is_jax2onnx_running() and not exporter.inside_to_onnx.value:
            warnings.warn(f"fuse can fold nothing here. {exporter.JAX2ONNX_HINT}", stacklevel=2)
        return result

    def explain(*args: Any, **kwargs: Any) -> FusionReport:
        leaves, tree = jax.tree.flatten((args, kwargs))
        reports = []

        def trace_call(arrays: dict[int, Array]) -> None:
            args, kwargs = tree.unflatten(arrays.get(i, leaf) for i, leaf in enumerate(leaves))
            call = partial(function, *args, **kwargs)
            context = RewriteContext(
                platform=jax.default_backend(),
                is_dry_run=True,
                layer_paths=_find_layer_paths(call),
            )
            reports.append(call_rewritten(call, context)[1])

        jax.eval_shape(trace_call, {i: a for i, a in enumerate(leaves) if hasattr(a, "shape")})
        return reports[0]

    cast(Any, fused_fn).explain = explain
    return cast(FusedFunction[Arguments, Result], fused_fn)


def call_fused(call: partial[Any]) -> tuple[Any, FusionReport | None]:
    """Returns `call()` and, if it could be rewritten, the report."""
    # With `eager_constant_folding`, `iota` is concrete even under `jit`.
    is_jitted = cast(Any, jax.config).eager_constant_folding or isinstance(lax.iota(int, 1), Tracer)
    # `reestimate` and `diagnose` must see each norm, and `to_onnx` does its own folding.
    if not is_jitted or IS_COLLECTING.value or exporter.is_exporting():
        return call(), None
    return call_rewritten(call, RewriteContext())


def call_rewritten(call: partial[Any], context: RewriteContext) -> tuple[Any, FusionReport]:
    """Evaluates `call()` with its jaxpr rewritten. Returns its result and the report.

    The trace closes over the arguments, so concrete weights stay concrete. Leaves of the result
    that are not traced arrays pass through.
    """
    rows: list[FusionRow] = []

    def trace_and_evaluate(function: Callable[[], object]) -> object:
        flat_results = []

        def call_and_flatten_outputs() -> list[Array]:
            leaves, tree = jax.tree.flatten(function())
            flat_results.append((leaves, tree))
            return list(filter(_is_traced_array, leaves))

        with dispatch.emit_primitive(True):
            jaxpr = jax.make_jaxpr(call_and_flatten_outputs)()
        with jax.transfer_guard("allow"):  # Folding reads the weights while tracing.
            graph, rows[:] = rewrite_jaxpr(jaxpr, context)
        ((leaves, tree),), outputs = flat_results, iter(graph())
        return tree.unflatten(next(outputs) if _is_traced_array(leaf) else leaf for leaf in leaves)

    result = call_with_adapters(call, trace_and_evaluate, context.is_dry_run)
    return result, FusionReport.from_rows(rows)


def call_with_adapters(call: partial[Any], run: hooks.TraceRunner, is_dry_run: bool = False) -> Any:
    """Returns `run(call)`, with each library's state kept free of the tracers of `run`."""
    for call_with_state in hooks.find_hooks("call_with_state"):
        run = partial(call_with_state, run=run, is_dry_run=is_dry_run)
    return run(call)


def _find_layer_paths(call: partial[Any]) -> dict[int, str]:
    """Maps the `id` of each array of a model to its layer's path, as `where=` spells it.

    A model is the callable, its `self`, a variable that it names, or part of an argument.
    """
    referenced, layer_paths = hooks.find_referenced_objects(call.func), {}

    def find_objects(predicate_fn: Callable[[Any], bool]) -> list[Any]:
        arguments = jax.tree.leaves((call.args, call.keywords), predicate_fn)
        return list(filter(predicate_fn, arguments + referenced))

    for find_statistics in hooks.find_hooks("find_statistics"):
        for keys, array in jax.tree.leaves_with_path(find_statistics(find_objects)):
            layer_paths.setdefault(id(array), paths.join_path(paths.get_dict_path(keys)[:-1]))
    return layer_paths


def _is_traced_array(leaf: object) -> bool:
    return isinstance(leaf, Tracer) and isinstance(leaf, Array)  # A traced `Ref` is no `Array`.
