"""Replaces max pools, and on a CPU also convolutions and dense layers, with faster forms."""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

from jax import Array
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive, primitives

from jaxbn._fusion.linear_ops import DOT_ALGORITHM_TYPES
from jaxbn._fusion.norms import UnsupportedPatternError
from jaxbn._fusion.report import RowKind
from jaxbn._jaxpr import vectors
from jaxbn._jaxpr.graph import Graph, Node
from jaxbn._kernels.cpu.convolution import (
    ConvolutionSpec,
    Window,
    apply_convolution,
    apply_kernel_gradient,
)
from jaxbn._kernels.max_pool import apply_max_pool, apply_max_pool_gradient, is_supported_on_gpu

MAX_POOL_WINDOW_SIZE = 25  # Each element of the window adds compile time.
_LAYER_KINDS: dict[Primitive, RowKind] = {
    primitives.conv_general_dilated_p: "convolution",
    primitives.dot_general_p: "dense layer",
    primitives.reduce_window_max_p: "max pool",
    primitives.select_and_scatter_add_p: "max pool",  # Its gradient.
}


def get_layer_kind(equation: JaxprEqn, platform: str) -> RowKind | None:
    """Returns the kind of layer that `equation` is, if `_kernels` implements it on `platform`."""
    kind = _LAYER_KINDS.get(equation.primitive)
    avals: list[Any] = [var.aval for var in (*equation.invars, *equation.outvars)]
    if kind is None or not all(aval.dtype in vectors.FLOAT_DTYPES for aval in avals):
        return None
    if kind == "max pool":
        window_size = math.prod(equation.params["window_dimensions"])
        is_supported = (
            isinstance(window_size, int)
            and window_size <= MAX_POOL_WINDOW_SIZE
            and equation.params.get("select_prim", primitives.ge_p) is primitives.ge_p
        )
    elif kind == "dense layer":
        is_supported = _is_dense(equation) and avals[0].ndim > 2 and _has_enough_rows(avals[0])
    else:
        is_supported = avals[0].ndim > 2
    if is_supported and platform != "cpu":
        is_gpu_pool = platform == "gpu" and kind == "max pool"
        is_supported = is_gpu_pool and is_supported_on_gpu(_make_pool_window(equation.params))
    return kind if is_supported else None


def replace_layer(graph: Graph, node: Node) -> str:
    require_supported_shapes(node)
    if "window_dimensions" in node.params:
        is_gradient = node.primitive is primitives.select_and_scatter_add_p
        layer_fn = partial(
            apply_max_pool_gradient if is_gradient else apply_max_pool,
            _get_original_op(node),
            _make_pool_window(node.params),
        )
    elif _is_kernel_gradient(node):
        _require_static_sizes(node, node.inputs[0].aval.shape)
        layer_fn = partial(apply_kernel_gradient, _make_kernel_gradient_spec(node))
    else:
        layer_fn = partial(apply_convolution, make_convolution_spec(node))
    graph.replace_with_function(node, layer_fn, *node.inputs)
    return "rewritten"


def _is_dense(equation: JaxprEqn) -> bool:
    params = equation.params
    x, kernel = (cast(ShapedArray, var.aval) for var in equation.invars)
    (contracting, _), (batch, _) = params["dimension_numbers"]
    is_dense = contracting == (x.ndim - 1,) and not batch and kernel.ndim == 2
    return is_dense and x.ndim > 1 and not isinstance(params["precision"], DOT_ALGORITHM_TYPES)


def _has_enough_rows(x: ShapedArray) -> bool:
    """Whether a dense layer's input outweighs a transposed copy of its kernel, or is symbolic."""
    return not isinstance(x.size, int) or math.prod(x.shape[:-1]) >= x.shape[-1]


def _is_kernel_gradient(node: Node) -> bool:
    """Whether `node` convolves x with ∂y, as it does in `fuse(grad(f))`.

    Any convolution without feature groups has that form, so a wrong answer only costs time.
    """
    params = node.params
    if node.primitive is not primitives.conv_general_dilated_p or params["feature_group_count"] > 1:
        return False
    _, rhs_spec, out_spec = params["dimension_numbers"]
    tap_count = math.prod(node.inputs[1].aval.shape[axis] for axis in rhs_spec[2:])
    position_count = math.prod(node.outputs[0].aval.shape[axis] for axis in out_spec[2:])
    is_transposed = "transpose(" in str(node.scope)
    return params["batch_group_count"] > 1 or (is_transposed and tap_count > position_count)


def require_supported_shapes(node: Node) -> None:
    """Raises if an operand is empty, explicitly sharded, or symbolic outside its batch axis."""
    avals = [value.aval for value in (*node.inputs, *node.outputs)]
    x, *others, _ = avals
    if taps := node.params.get("window_dimensions"):  # A pool's batch is any axis that it skips.
        axes = zip(x.shape, taps, node.params["window_strides"], strict=True)
        sizes = [size for size, tap_count, stride in axes if (tap_count, stride) != (1, 1)]
    else:
        batch = getattr(node.params["dimension_numbers"], "lhs_spec", [0])[0]
        sizes = [*x.shape[:batch], *x.shape[batch + 1 :], *(aval.size for aval in others)]
    _require_static_sizes(node, sizes)
    if any(any(aval.sharding.spec) for aval in avals) or node.params.get("out_sharding"):
        raise UnsupportedPatternError(
            "explicit_sharding",
            f"{node.equation.primitive.name} has explicit shardings "
            f"{[aval.sharding.spec for aval in avals]}, and only automatic ones are supported",
        )


def _require_static_sizes(node: Node, sizes: Sequence[object]) -> None:
    is_empty = any(value.aval.size == 0 for value in (*node.inputs, *node.outputs))
    if is_empty or not all(isinstance(size, int) for size in sizes):
        raise UnsupportedPatternError(
            "unsupported_shape",
            f"{node.equation.primitive.name} has inputs of shapes "
            f"{[value.aval.shape for value in node.inputs]}. "
            "None may be empty, and only the batch size may be symbolic",
        )


@dataclasses.dataclass(frozen=True)
class _OriginalOp:
    """A primitive with its parameters. It compares by value, so that `jit` traces it once."""

    primitive: Primitive
    params: tuple[tuple[str, Any], ...]

    def __call__(self, *arrays: Array) -> Array:
        return self.primitive.bind(*arrays, **dict(self.params))


def _get_original_op(node: Node) -> _OriginalOp:
    return _OriginalOp(node.equation.primitive, tuple(node.params.items()))


def make_convolution_spec(node: Node) -> ConvolutionSpec:
    params, x, y = node.params, node.inputs[0].aval, node.outputs[0].aval
    if node.primitive is primitives.dot_general_p:
        ones, identity_order = (1,) * (x.ndim - 2), tuple(range(x.ndim))
        (_, (inputs,)), _ = params["dimension_numbers"]
        window = Window(ones, ones, ones, ((0, 0, 0),) * len(ones))
        axis_orders = identity_order, (inputs, 1 - inputs), identity_order
    else:
        dimension_numbers = params["dimension_numbers"]
        batch, channels, *positions = dimension_numbers.lhs_spec
        outputs, inputs, *taps = dimension_numbers.rhs_spec
        y_batch, y_channels, *y_positions = dimension_numbers.out_spec
        sizes = [node.inputs[1].aval.shape[axis] for axis in taps]
        window = _make_window(params, sizes, params["rhs_dilation"], params["lhs_dilation"])
        axis_orders = (
            (batch, *positions, channels),
            (*taps, inputs, outputs),
            (y_batch, *y_positions, y_channels),
        )
    return ConvolutionSpec(
        _get_original_op(node), window, *axis_orders, y.dtype, params["precision"]
    )


def _make_kernel_gradient_spec(node: Node) -> ConvolutionSpec:
    """Returns the spec of the convolution whose ∂kernel `node` computes from x and ∂y."""
    spec, x = make_convolution_spec(node), node.inputs[0].aval
    (x_channels, *x_positions, x_batch), window = spec.x_order, spec.window
    *dy_positions, dy_batch, dy_channels = spec.kernel_order
    inputs, *taps, outputs = spec.y_order
    tap_counts = tuple(node.outputs[0].aval.shape[axis] for axis in taps)
    x_order = x_batch, *x_positions, x_channels
    swapped = Window(tap_counts, window.dilation, window.strides, window.padding)
    return spec._replace(
        window=swapped.pad_for_output(tuple(x.shape[axis] for axis in x_order), window.taps),
        x_order=x_order,
        kernel_order=(*taps, inputs, outputs),
        y_order=(dy_batch, *dy_positions, dy_channels),
    )


def _make_pool_window(params: dict[str, Any]) -> Window:
    taps, names = params["window_dimensions"], ("window_dilation", "base_dilation")
    return _make_window(params, taps, *(params.get(name, (1,) * len(taps)) for name in names))


def _make_window(params: dict[str, Any], taps: Any, dilation: Any, base_dilation: Any) -> Window:
    padding = (
        (*edges, step - 1) for edges, step in zip(params["padding"], base_dilation, strict=True)
    )
    return Window(tuple(taps), tuple(params["window_strides"]), tuple(dilation), tuple(padding))
