"""Reads and replaces the constant kernel and bias of an ONNX convolution or matmul."""

from typing import Any, NamedTuple

import numpy as np

from jaxbn._interop.onnx_graph import (
    get_constant,
    get_op_type,
    get_shape,
    insert_node,
    replace_node,
    to_value,
)


class LinearOp(NamedTuple):
    node: Any
    kernel_index: int
    kernel: np.ndarray  # (output features, input features, *window).
    bias: np.ndarray
    is_transposed: bool  # Whether the node stores the input features first.
    x_axis: int | None  # The input's feature axis. `None` if the op reads zero padding too.
    y_axis: int

    def set_weights(self, kernel: np.ndarray, bias: np.ndarray) -> None:
        node, bias = self.node, bias.astype(kernel.dtype)
        kernel = kernel.swapaxes(0, 1) if self.is_transposed else kernel
        node.replace_input_with(self.kernel_index, to_value(node, kernel))
        if node.op_type in (
            "MatMul",
            "Einsum",
        ):  # These take no bias, so the node becomes an `Add`.
            y = insert_node(node, node.op_type, *node.inputs, **node.attributes)
            y.dtype, y.shape = node.outputs[0].dtype, node.outputs[0].shape
            replace_node(node, y, "Add")
            bias = bias.reshape(-1, *[1] * (len(y.shape) - 1 - self.y_axis))
        node.attributes.pop("beta", None)
        node.resize_inputs(2 if node.op_type == "Add" else 3)
        node.replace_input_with(len(node.inputs) - 1, to_value(node, bias))


def read_linear_op(node: Any) -> LinearOp | None:
    """Returns `None` unless `node` is a linear op with constant weights in a supported layout."""
    op_type = get_op_type(node)
    if op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum") or len(node.inputs) < 2:
        return None
    index = int(op_type not in ("MatMul", "Einsum") or get_constant(node.inputs[0]) is None)
    kernel = get_constant(node.inputs[index])
    bias = get_constant(node.inputs[2]) if any(node.inputs[2:]) else np.zeros(())
    if kernel is None or bias is None or bias.size != np.atleast_1d(bias).shape[-1]:
        return None
    options = {name: attribute.value for name, attribute in node.attributes.items()}
    read_axes = _read_convolution_axes if op_type.startswith("Conv") else _read_matmul_axes
    if not (axes := read_axes(node, options, index, kernel)):
        return None
    kernel, bias = kernel.swapaxes(0, 1) if axes[0] else kernel, bias * options.get("beta", 1)
    return LinearOp(node, index, kernel, np.broadcast_to(bias.ravel(), len(kernel)), *axes)


def _read_convolution_axes(node: Any, options: Any, _: int, kernel: np.ndarray) -> Any:
    """Returns `(is_transposed, x_axis, y_axis)`, or `None` for an unsupported layout."""
    if node.op_type == "ConvTranspose":
        return (True, None, 1) if options.get("group", 1) == 1 else None
    is_same = options.get("auto_pad", "").startswith("SAME") and kernel[0, 0].size > 1
    return False, None if is_same or any(options.get("pads", ())) else 1, 1


def _read_matmul_axes(node: Any, options: Any, index: int, kernel: np.ndarray) -> Any:
    """Returns `(is_transposed, x_axis, y_axis)`, or `None` for an unsupported layout."""
    default = "oi,ib->ob" if index == 0 else "bi,oi->bo" if options.get("transB") else "bi,io->bo"
    *terms, y_term = options.get("equation", default).replace("->", ",").split(",")
    x_rank, y_rank = (len(get_shape(value)) for value in (node.inputs[1 - index], node.outputs[0]))
    gemm_options = options.get("alpha", 1), options.get("transA", 0)
    if not (len(terms) == len(terms[index]) == kernel.ndim == 2 and gemm_options == (1, 0)):
        return None
    x_term, is_transposed = terms[1 - index], terms[index][0] in terms[1 - index]
    i, o = terms[index] if is_transposed else terms[index][::-1]
    counts = x_term.count(i), x_term.count(o), y_term.count(i), y_term.count(o)
    if counts != (1, 0, 0, 1) or "." in x_term.lstrip(".") + y_term.lstrip(".") or not y_rank:
        return None
    # The terms are aligned with the trailing axes.
    x_axis, y_axis = x_rank - len(x_term) + x_term.find(i), y_rank - len(y_term) + y_term.find(o)
    return is_transposed, x_axis, y_axis
