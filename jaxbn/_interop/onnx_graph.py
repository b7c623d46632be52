"""Queries and edits of an ONNX graph, and the evaluation of its constant nodes."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir  # pyright: ignore[reportMissingImports]
from onnx.reference import ReferenceEvaluator  # pyright: ignore[reportMissingImports]

ELEMENTWISE_OPS = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Pow", "Sqrt", "Reciprocal", "Abs", "Exp", "Max", "Min"),
    *("Cast", "Identity", "Equal", "Greater", "Less", "Where", "Clip", "Relu", "LeakyRelu", "Elu"),
    *("Gelu", "HardSigmoid", "HardSwish", "Sigmoid", "Softplus", "Swish", "Tanh"),
}
_CONSTANT_OPS = {
    *("Constant", "Concat", "Expand", "Gather", "Reshape", "Slice", "Squeeze", "Transpose"),
    *("Unsqueeze", "CastLike", "ReduceMean", "ReduceSum", "ReduceSumSquare", *ELEMENTWISE_OPS),
}


def get_op_type(node: ir.Node | None) -> str | None:
    """Returns the node's operator if it is one of ONNX's own, and otherwise `None`."""
    return node.op_type if node is not None and not node.domain else None


def get_body(loop: Any) -> Any:
    return loop.attributes["body"].as_graph()


def get_shape(value: ir.Value) -> tuple[Any, ...]:
    """Returns the shape, with NaN for each symbolic size, which products of sizes propagate."""
    return tuple(size if isinstance(size, int) else math.nan for size in value.shape or ())


def get_only_user(value: ir.Value) -> Any:
    """Returns the node that reads the elements of `value`, or `None` unless there is one."""
    users = [use.node for use in value.uses() if get_op_type(use.node) != "Shape"]
    return users[0] if len(users) == 1 and not value.is_graph_output() else None


def get_constant(value: ir.Value | None, allow_broadcast: bool = False) -> Any:
    """Returns the array that `value` always equals, or `None`. An input's default does not count.

    With `allow_broadcast`, it also returns an array that `Expand` broadcasts to a symbolic shape.
    """
    if value is None:
        return None
    if value.const_value is not None and not value.is_graph_input():
        return value.const_value.numpy()
    return (
        value.meta.get("constant") if allow_broadcast or "is_symbolic" not in value.meta else None
    )


def evaluate_constants(node: Any, opset: int) -> None:
    """Records the node's result in `meta`, if it is constant, and any variance it derives from."""
    op_type, output = get_op_type(node), node.outputs[0]
    inputs: list[Any] = [value for value in node.inputs if value is not None]
    arrays = [get_constant(value, op_type in ELEMENTWISE_OPS) for value in inputs]
    if op_type == "Expand" and arrays[0] is not None and arrays[1] is None:
        output.meta.update(constant=arrays[0], is_symbolic=True)
    elif op_type in _CONSTANT_OPS and all(array is not None for array in arrays):
        feeds = {value.name: array for value, array in zip(inputs, arrays, strict=True)}
        evaluator: Any = ReferenceEvaluator(ir.to_proto(node), opsets={"": opset})
        with np.errstate(all="ignore"):
            output.meta["constant"] = np.asarray(evaluator.run(None, feeds)[0])
        for value in inputs:
            output.meta.update({key: item for key, item in value.meta.items() if key != "constant"})
        if op_type == "Sqrt" or (op_type == "Pow" and np.all(abs(arrays[1]) == 0.5)):
            output.meta["variance"] = arrays[0]
    elif op_type == "Loop":  # jax2onnx carries constants and stacked weights through unchanged.
        body = get_body(node)
        for outer, inner, result in zip(
            node.inputs[2:], body.inputs[2:], body.outputs[1:], strict=False
        ):
            if (
                get_op_type(result.producer()) == "Identity"
                and result.producer().inputs[0] is inner
            ):
                inner.meta["constant"] = get_constant(outer)
    if op_type == "Expand" and "variance" in inputs[0].meta:
        output.meta["variance"] = inputs[0].meta["variance"]


def insert_node(before: Any, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
    """Inserts a node ahead of `before`, and returns its output. An input may be a NumPy array."""
    node = ir.node(op_type, [to_value(before, value) for value in inputs], attributes)
    before.graph.insert_before(before, node)
    return node.outputs[0]


def to_value(before: ir.Node, array: Any) -> ir.Value:
    """Returns `array` if it is a value, or else a new `Constant` ahead of `before`."""
    if isinstance(array, ir.Value):
        return array
    value = insert_node(before, "Constant", value=ir.tensor(np.array(array, order="C")))
    value.meta["constant"] = array
    return value


def replace_node(node: ir.Node, value: ir.Value, op_type: str = "Identity") -> None:
    """Turns `node` into a unary operator of `value`. Its output keeps its name and its users."""
    node.op_type = op_type
    node.attributes.clear()
    node.resize_inputs(1)
    node.replace_input_with(0, value)
