"""`to_onnx`: exports a function with jax2onnx, then folds the norms in the ONNX graph.

jax2onnx patches JAX's functions and Flax's layers while it traces. That yields ONNX's own
operators, but the patches reject some valid calls. Such a function is traced without them.
"""

import contextlib
import operator
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import primitives
from jax.interpreters.partial_eval import dce_jaxpr

from jaxbn._fusion.fuse import call_with_adapters
from jaxbn._fusion.norms import get_inlinable_body
from jaxbn._jaxpr.graph import Graph
from jaxbn._utils import exporter


def to_onnx(function: Callable[..., Any], inputs: Sequence[Any], **options: Any) -> Any:
    """`jax2onnx.to_onnx`, with the batch norms folded as by `fuse`. It needs that package.

    It returns a `ModelProto`, for `onnx.save`, or what `return_mode` selects. bfloat16 is exported
    as float32.

    A norm that cannot be folded becomes one `BatchNormalization`, preceded by a `Sub` if
    abs(mean) / std exceeds 1,000. One with `adapt`, a mask or several feature axes, or inside
    nested scans, stays as arithmetic.

    jax2onnx rejects some valid calls, such as `nn.max_pool` with a positional window, or a linen
    model converted with `adapt` or `activation`. Such a model is exported from JAX's primitives,
    so a softmax or a resize takes several nodes.

    Args:
        function: a model at inference, which closes over its weights.
        inputs: one for each argument: an array, a `jax.ShapeDtypeStruct`, a shape of float32 such
            as `("B", 224, 224, 3)`, where a name stands for any size, or a pytree of those.
        **options: for `jax2onnx.to_onnx`, such as `input_names`, `input_params` or `opset`.
    """
    import jax2onnx  # pyright: ignore[reportMissingImports]
    import onnx_ir as ir  # pyright: ignore[reportMissingImports]
    from flax import linen, nnx

    from jaxbn._interop.legalization import legalize_model

    # In a dict, an empty `inputs` does not match as the shape of a scalar.
    specs, tree = jax.tree.flatten(dict(enumerate(inputs)), _is_shape)
    if hasattr(inputs, "shape") or not all(_is_shape(s) or hasattr(s, "shape") for s in specs):
        raise TypeError(
            "inputs must be a list with an array or a shape for each argument, such as "
            f'[("B", 224, 224, 3)]. A variable size is a name, not None. Got {inputs!r:.80}'
        )

    def call_function(function: Any, *arrays: Array, **keywords: Any) -> object:
        call = partial(function, *tree.unflatten(arrays).values(), **keywords)
        return call_with_adapters(call, operator.call)

    def call_patched(function: Any, *arrays: Array, **keywords: Any) -> object:
        with contextlib.ExitStack() as stack:
            for layer_class, (restrict_patch, original) in flax_methods.items():
                stack.callback(setattr, layer_class, "__call__", layer_class.__call__)
                layer_class.__call__ = restrict_patch(layer_class.__call__, original)
            return call_function(function, *arrays, **keywords)

    flax_methods = {
        linen.BatchNorm: (_restrict_norm_patch, linen.BatchNorm.__call__),
        nnx.BatchNorm: (_restrict_norm_patch, nnx.BatchNorm.__call__),
        nnx.Dropout: (_restrict_dropout_patch, nnx.Dropout.__call__),
    }
    with exporter.inside_to_onnx(True):
        try:  # `Partial` keeps the leaves of `function` visible to jax2onnx's `state` option.
            patched = jax.tree_util.Partial(call_patched, function)
            result: Any = jax2onnx.to_onnx(patched, specs, **options)
        except Exception:
            # Both traces get the same avals, since symbolic sizes of two scopes are unequal.
            avals, keywords = _make_avals(specs), options.get("input_params") or {}
            graph = _trace_graph(partial(call_function, function, **keywords), avals)
            result = jax2onnx.to_onnx(lambda *arrays, **_: graph(*arrays), avals, **options)

    if isinstance(result, ir.Model):
        legalize_model(result)
        return result
    if not isinstance(result, str):
        legalize_model(model := ir.from_proto(result))
        return ir.to_proto(model)
    legalize_model(model := ir.external_data.load_to_model(ir.load(result)))
    data_path = Path(f"{result}.data")  # jax2onnx stores large weights there.
    ir.save(model, result, external_data=data_path.name if data_path.exists() else None)
    return result


def _is_shape(node: object) -> bool:
    is_sequence = isinstance(node, tuple | list)
    return is_sequence and all(isinstance(size, int | str | np.integer) for size in node)


def _restrict_norm_patch(patched: Any, original: Any) -> Any:
    """Returns a `__call__` that uses jax2onnx's only for inference on the last axis.

    jax2onnx's method disregards training mode, and in NNX also `axis`.
    """

    def call_norm(layer: Any, x: Array, use_running_average: Any = None, **options: Any) -> Array:
        mode = layer.use_running_average if use_running_average is None else use_running_average
        method = patched if mode is True and layer.axis in (-1, x.ndim - 1) else original
        return method(layer, x, use_running_average, **options)

    return call_norm


def _restrict_dropout_patch(patched: Any, original: Any) -> Any:
    """Returns a `__call__` that uses Flax's for a layer that is left in training mode.

    Flax's advances the layer's PRNG state, which raises. jax2onnx's would export random outputs.
    """

    def call_dropout(layer: Any, x: Array, **options: Any) -> Array:
        is_training = layer.deterministic is False and options.get("deterministic") is None
        return (original if is_training else patched)(layer, x, **options)

    return call_dropout


def _make_avals(specs: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    scope = jax.export.SymbolicScope()

    def to_aval(spec: Any) -> jax.ShapeDtypeStruct:
        sizes = ", ".join(map(str, getattr(spec, "shape", spec)))
        dtype = getattr(spec, "dtype", jnp.float32)
        return jax.ShapeDtypeStruct(jax.export.symbolic_shape(sizes, scope=scope), dtype)

    return list(map(to_aval, specs))


def _trace_graph(function: Callable[..., object], avals: Sequence[Any]) -> Graph:
    """Traces `function` to primitives, which jax2onnx can replay without calling its patches."""
    from flax import errors

    try:
        traced = jax.make_jaxpr(function)(*avals)
    except errors.TraceContextError as error:
        error.add_note("to_onnx exports a model at inference. In NNX, call model.eval() first.")
        raise
    # A scan also carries the unused PRNG keys of its dropout layers, which jax2onnx rejects.
    jaxpr, _ = dce_jaxpr(traced, True, instantiate=True)
    graph = Graph(jaxpr, get_inlinable_body)
    for node in graph.nodes:  # jax2onnx accepts a symbolic size in `jnp.pad`, but not in `lax.pad`.
        if node.primitive is primitives.pad_p and node.inputs[1].constant:
            (x, fill), edges = node.inputs, np.array(node.params["padding_config"])
            if edges.min() >= 0 and not edges[:, 2].any():
                pad = partial(
                    _pad_array, edges[:, :2].tolist(), np.asarray(fill.constant_value).item()
                )
                graph.replace_with_function(node, pad, x)
    return graph


def _pad_array(widths: list[list[int]], fill_value: float, x: Array) -> Array:
    return jnp.pad(x, widths, constant_values=fill_value)  # Looked up while it is patched.
