"""Folds each norm of an ONNX graph into a linear op, or emits it as one `BatchNormalization`.

A norm is a `BatchNormalization`, or a chain of per-channel arithmetic around a `Mul` or `Div`
whose constant derives from a square root. The accuracy limits are those of `fuse`.
"""

import contextlib
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir  # pyright: ignore[reportMissingImports]

from jaxbn._core.types import Params, State
from jaxbn._fusion.linear_ops import MIN_INPUT_CHANNELS
from jaxbn._fusion.norms import UnsupportedPatternError
from jaxbn._fusion.passes.fold_backward import MAX_MEAN_TO_STD, compute_kernel_and_shift
from jaxbn._fusion.passes.fold_forward import reshape_channel_indices
from jaxbn._interop.onnx_graph import (
    evaluate_constants,
    get_body,
    get_constant,
    get_only_user,
    get_op_type,
    get_shape,
    insert_node,
    replace_node,
)
from jaxbn._interop.onnx_linear_ops import read_linear_op


class Norm(NamedTuple):
    """y = (x − mean) / std · scale + bias, along `axis`."""

    nodes: list[Any]
    x: Any
    axis: int
    vectors: np.ndarray  # mean, std, scale and bias, stacked, in float64.

    @property
    def y(self) -> Any:
        return self.nodes[-1].outputs[0]

    @property
    def has_huge_mean(self) -> bool:
        return bool(np.any(abs(self.vectors[0]) > MAX_MEAN_TO_STD * self.vectors[1]))


def rewrite_norm(node: ir.Node) -> None:
    """Rewrites the norm that `node` is, or whose scaling it applies. Other nodes stay unchanged."""
    with np.errstate(all="ignore"):
        norm = _read_operator(node) or _match_arithmetic(node)
        if norm and np.isfinite(norm.vectors).all() and norm.vectors[1].all():
            if norm.x.dtype == norm.y.dtype and (_fold_backward(norm) or _fold_forward(norm)):
                _replace_chain(norm.nodes, norm.x)
            elif get_op_type(node) != "BatchNormalization" or norm.has_huge_mean:
                _emit_operator(norm)


def rewrite_stacked_norms(loop: Any, opset: int) -> None:
    """Rewrites the norms of a scan over stacked layers, in one copy of its body per step."""
    body, step_count = get_body(loop), get_constant(loop.inputs[0])
    is_stacked = any(get_constant(use.node.inputs[0]) is not None for use in body.inputs[0].uses())
    has_norm = any(node.op_type in ("BatchNormalization", "Sqrt", "Pow") for node in body)
    if not (step_count and is_stacked and has_norm):
        return
    copies = [body.clone(allow_outer_scope_values=True) for _ in range(step_count.item())]
    for step, copy in enumerate(copies):
        copy.inputs[0].meta["constant"] = np.array(step)
        for rewrite_node in (partial(evaluate_constants, opset=opset), rewrite_norm):
            for node in list(copy):
                rewrite_node(node)
    if len({tuple(node.op_type for node in copy) for copy in copies}) > 1:
        return  # An accuracy limit applies to some steps only.
    for nodes in list(zip(*copies, strict=True)):
        if nodes[0].op_type == "Constant":
            stacked = np.stack([get_constant(node.outputs[0]) for node in nodes])
            replace_node(nodes[0], insert_node(nodes[0], "Gather", stacked, copies[0].inputs[0]))
    for value in (copies[0].inputs[0], *(node.outputs[0] for node in copies[0])):
        value.meta.clear()  # These hold the constants of step 0.
    loop.attributes["body"] = ir.AttrGraph("body", copies[0])


def _read_operator(node: Any) -> Norm | None:
    if get_op_type(node) != "BatchNormalization" or len(node.outputs) > 1:
        return None
    scale, bias, mean, var = arrays = list(map(get_constant, node.inputs[1:]))
    if any(array is None for array in arrays):
        return None
    std = np.sqrt(np.float64(var) + node.attributes.get_float("epsilon", 1e-5))
    return Norm([node], node.inputs[0], 1, np.stack([mean, std, scale, bias]))


def _match_arithmetic(scaling: Any) -> Norm | None:
    x = _get_data_input(scaling) if get_op_type(scaling) in ("Mul", "Div") else None
    operand = x and next((v for v in scaling.inputs if v is not x and "variance" in v.meta), None)
    if not (x and operand and (shape := get_shape(x))):
        return None
    array = np.array(operand.meta["constant"], ndmin=len(shape))
    ranks = [
        (np.ptp(array, a).any(), array.shape[a] > 1, n == 1, a > 0) for a, n in enumerate(shape)
    ]
    axis = ranks.index(max(ranks))
    if array.shape[axis] != shape[axis] or _get_vector(scaling, axis) is None:
        return None

    nodes = [scaling]
    while get_only_user(x) and _get_vector(x.producer(), axis) is not None:
        nodes.insert(0, x.producer())
        x = _get_data_input(nodes[0])
    while _get_vector(user := get_only_user(nodes[-1].outputs[0]), axis) is not None:
        nodes.append(user)

    variance = np.float64(operand.meta["variance"])
    std = root = np.sqrt(variance.ravel() if variance.size == shape[axis] else variance.min())
    mean, gain, bias = np.zeros(shape[axis]), np.ones(shape[axis]), np.zeros(shape[axis])
    for index, node in enumerate(nodes):
        vector, is_before_scaling = _get_vector(node, axis), index < nodes.index(scaling)
        if node.op_type in ("Add", "Sub") and is_before_scaling:
            mean, std = mean - vector / gain, root / abs(gain)  # Both in the units of x.
        elif node.op_type in ("Add", "Sub"):
            bias = bias + vector
        else:
            gain, bias = gain * vector, bias * vector
    return Norm(nodes, x, axis, np.stack(np.broadcast_arrays(mean, std, gain * std, bias)))


def _get_data_input(node: Any) -> Any:
    """Returns the node's only input that is not constant, if it is a floating-point one."""
    data = [value for value in node.inputs if value and get_constant(value, True) is None]
    is_float = len(data) == 1 and data[0].dtype and data[0].dtype.is_floating_point()
    return data[0] if is_float else None


def _get_vector(node: Any, axis: int) -> Any:
    """Returns the per-channel term that `node` adds, or factor that it multiplies by, or `None`."""
    op_type = get_op_type(node)
    x = op_type in ("Add", "Sub", "Mul", "Div", "Cast", "Identity") and _get_data_input(node)
    if not x or (op_type in ("Sub", "Div") and x is not node.inputs[0]):
        return None
    shape, y = get_shape(x), node.outputs[0]
    if not shape or shape != get_shape(y) or not (y.dtype and y.dtype.is_floating_point()):
        return None
    operand = next((get_constant(value, True) for value in node.inputs if value is not x), 1)
    array = np.moveaxis(np.array(operand, np.float64, ndmin=len(shape)), axis, -1)
    vector = array[(0,) * (len(shape) - 1)]
    if not (array == vector).all():
        return None
    return -vector if op_type == "Sub" else 1 / vector if op_type == "Div" else vector


def _move_vectors(node: Any, axis: int, vectors: np.ndarray, is_forward: bool) -> Any:
    """Returns `(axis, vectors)` on the other side of a layout op, or `None` for any other node."""
    match get_op_type(node):
        case "Identity":
            return axis, vectors
        case "Transpose" if permutation := node.attributes.get_ints("perm"):
            return list(permutation).index(axis) if is_forward else permutation[axis], vectors
        case "Reshape" | "Squeeze" | "Unsqueeze":
            shapes = get_shape(node.inputs[0]), get_shape(node.outputs[0])
            source, target = shapes if is_forward else shapes[::-1]
            with contextlib.suppress(UnsupportedPatternError):
                indices = np.arange(vectors.shape[1])
                axis, indices = reshape_channel_indices(indices, source[axis + 1 :], target)
                return (axis, vectors[:, indices]) if source else None


def _fold_backward(norm: Norm) -> bool:
    """Folds `norm` into the linear op before it, if accuracy allows. Returns whether it did."""
    value, axis, vectors, bias_nodes = norm.x, norm.axis, norm.vectors.copy(), []
    while get_only_user(value):
        node = value.producer()
        if get_op_type(node) == "Add" and (bias := _get_vector(node, axis)) is not None:
            vectors[0] -= bias
            value = _get_data_input(node)
            bias_nodes.append((node, value))
        elif moved := _move_vectors(node, axis, vectors, is_forward=False):
            (axis, vectors), value = moved, node.inputs[0]
        else:
            break
    op = read_linear_op(value.producer()) if get_only_user(value) else None
    if op is None or op.y_axis != axis:
        return False
    is_16_bit, (mean, std, scale, bias) = op.kernel.itemsize == 2, vectors
    if is_16_bit and op.kernel.shape[1] < MIN_INPUT_CHANNELS:
        return False
    try:
        kernel, bias = compute_kernel_and_shift(
            (0,), is_16_bit, op.kernel, op.bias, Params(scale, bias), State(mean, std**2), 0.0
        )
    except UnsupportedPatternError:
        return False
    for node, data in bias_nodes:
        replace_node(node, data)
    op.set_weights(kernel, bias)
    return True


def _fold_forward(norm: Norm) -> bool:
    """Folds `norm` into the linear op after it, if accuracy allows. Returns whether it did."""
    value, axis, vectors = norm.y, norm.axis, norm.vectors
    while moved := _move_vectors(node := get_only_user(value), axis, vectors, is_forward=True):
        (axis, vectors), value = moved, node.outputs[0]
    op = read_linear_op(node)
    if op is None or op.x_axis != axis or op.kernel.itemsize == 2 or norm.has_huge_mean:
        return False
    # Each output channel reads the input channels of its own group.
    grouped = vectors.reshape(4, -1, op.kernel.shape[1], *[1] * (op.kernel.ndim - 2))
    mean, std, scale, bias = grouped.repeat(len(op.kernel) // grouped.shape[1], 1)
    kernel = (op.kernel * (scale / std)).astype(op.kernel.dtype)
    shift = (op.kernel * (bias - mean * scale / std)).reshape(len(kernel), -1).sum(1)
    if is_finite := bool(np.isfinite(kernel).all()):
        op.set_weights(kernel, op.bias + shift)
    return is_finite


def _emit_operator(norm: Norm) -> None:
    """Replaces `norm` with one `BatchNormalization`, unless that takes more nodes."""
    first, x, y_dtype = norm.nodes[0], norm.x, norm.y.dtype
    order = [*range(len(get_shape(x)) or 2)]
    order.insert(1, order.pop(norm.axis))
    needs_transpose, needs_cast = norm.axis != 1, x.dtype != y_dtype
    # The `Sqrt` is removed too, which offsets the `BatchNormalization` node.
    if len(order) != len(get_shape(x)) or 2 * needs_transpose + needs_cast > len(norm.nodes):
        return
    dtype = max(x.dtype, y_dtype, key=lambda dtype: dtype.itemsize)
    mean, std, scale, bias = norm.vectors.astype(np.promote_types(dtype.numpy(), np.float32))
    if needs_transpose:
        x = insert_node(first, "Transpose", x, perm=order)
    if dtype != norm.x.dtype:
        x = insert_node(first, "Cast", x, to=int(dtype))
    if norm.has_huge_mean:  # ONNX Runtime would scale x before it subtracts the mean.
        offset = mean.astype(dtype.numpy())
        x = insert_node(first, "Sub", x, offset.reshape(-1, *[1] * (len(order) - 2)))
        mean = mean - offset
    y = insert_node(first, "BatchNormalization", x, scale, bias, mean, std**2, epsilon=0.0)
    if dtype != y_dtype:
        y = insert_node(first, "Cast", y, to=int(y_dtype))
    if needs_transpose:
        y = insert_node(first, "Transpose", y, perm=np.argsort(order).tolist())
    y.dtype, y.shape = y_dtype, norm.y.shape
    _replace_chain(norm.nodes, y)


def _replace_chain(nodes: list[Any], value: Any) -> None:
    """Makes each of `nodes` an `Identity`, so that the last one returns `value`."""
    for node in nodes:
        replace_node(node, value)
        node.outputs[0].dtype, value = value.dtype, node.outputs[0]
