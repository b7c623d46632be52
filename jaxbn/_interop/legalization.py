"""Makes jax2onnx's model valid and loadable, folds its norms, and removes the unused nodes."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir  # pyright: ignore[reportMissingImports]
from onnx_ir.passes import common as passes  # pyright: ignore[reportMissingImports]

from jaxbn._interop.onnx_graph import (
    ELEMENTWISE_OPS,
    evaluate_constants,
    get_body,
    get_constant,
    get_op_type,
    insert_node,
    replace_node,
)
from jaxbn._interop.onnx_norms import rewrite_norm, rewrite_stacked_norms

# Shape inference cannot derive the sizes of these results, and jax2onnx annotates them correctly.
_DYNAMIC_SHAPE_OPS = {"Reshape", "Expand", "Resize", "Slice", "Tile", "Loop", "If"}


def legalize_model(model: ir.Model) -> None:
    """Edits `model` in place."""

    def list_nodes() -> list[Any]:
        graphs = model.graph, *model.functions.values()
        return [node for graph in graphs for node in ir.traversal.RecursiveGraphIterator(graph)]

    for node in list_nodes():
        _widen_bfloat16(node)
        _clear_sizes(node)
        _legalize_pooling(node)
    opset = model.opset_imports[""]
    infer_shapes = passes.ShapeInferencePass(check_type=False, strict_mode=False)
    infer_shapes(model)
    for loop in (node for node in list_nodes() if get_op_type(node) == "Loop"):
        # A carry keeps its shape in JAX, but not in ONNX, whose shape inference stops there.
        for inner, outer in zip(get_body(loop).inputs[2:], loop.inputs[2:], strict=True):
            inner.shape = outer.shape or inner.shape
        infer_shapes(model)
    for node in list_nodes():
        evaluate_constants(node, opset)
        _simplify_elementwise(node)
    for node in list_nodes():
        rewrite_norm(node)
    for loop in (node for node in list_nodes()[::-1] if get_op_type(node) == "Loop"):
        rewrite_stacked_norms(loop, opset)
    remove_unused = passes.IdentityEliminationPass(), passes.RemoveUnusedNodesPass()
    ir.passes.Sequential(*remove_unused)(model)
    for node in list_nodes():
        _cancel_transposes(node)
    lift_constants = passes.LiftConstantsToInitializersPass(size_limit=0)
    ir.passes.Sequential(*remove_unused, passes.NameFixPass(), lift_constants)(model)


def _widen_bfloat16(node: Any) -> None:
    """Replaces bfloat16 with float32. ONNX Runtime has almost no bfloat16 kernels for a CPU."""
    bfloat16, float32 = ir.DataType.BFLOAT16, ir.DataType.FLOAT
    for value in (*node.graph.inputs, *filter(None, node.inputs), *node.outputs):
        if value.const_value is not None and value.const_value.dtype == bfloat16:
            value.const_value = ir.tensor(np.float32(value.const_value.numpy()), name=value.name)
        if value.dtype == bfloat16:
            value.dtype = float32
    for name, attribute in list(node.attributes.items()):
        if name in ("to", "dtype") and attribute.value == bfloat16:
            node.attributes[name] = ir.AttrInt64(name, float32)
        elif getattr(attribute.value, "dtype", None) == bfloat16:
            array = np.asarray(attribute.value.numpy(), np.float32)
            node.attributes[name] = ir.AttrTensor(name, ir.tensor(array))


def _clear_sizes(node: Any) -> None:
    """Keeps each result's rank alone: jax2onnx leaves wrong sizes where it removes transposes."""
    for value in node.outputs:
        if value.shape and node.op_type not in _DYNAMIC_SHAPE_OPS and not value.is_graph_output():
            value.shape = ir.Shape([None] * len(value.shape))


def _legalize_pooling(squeeze: Any) -> None:
    """Replaces jax2onnx's form of `lax.reduce_window` with `MaxPool` or `AveragePool`.

    That form prepends two axes and pools over all the others, and ONNX Runtime takes at most 3.
    """
    nodes = [squeeze]
    for op_types in (["Squeeze"], ["MaxPool", "Conv"], ["Unsqueeze"], ["Unsqueeze"]):
        if get_op_type(nodes[-1]) not in op_types:
            return
        x = nodes[-1].inputs[0]
        nodes.append(x.producer())
    pool, kernel = nodes[1], get_constant(nodes[1].inputs[-1])
    axes = [np.ravel(get_constant(node.inputs[-1])).tolist() for node in (squeeze, *nodes[2:4])]
    if axes != [[0, 1], [1], [0]] or not (pool.op_type == "MaxPool" or np.all(kernel == 1)):
        return
    window = np.array(pool.attributes.get_ints("kernel_shape") or kernel.shape[2:])
    strides = np.array(pool.attributes.get_ints("strides", [1] * len(window)))
    pads = np.reshape(pool.attributes.get_ints("pads", [0, 0] * len(window)), (2, -1))
    unpooled = np.flatnonzero((window == 1) & (strides == 1) & ~pads.any(0)).tolist()
    if (
        not (len(unpooled) >= 2 and 3 <= len(window) <= 5 and np.all(pads < window))
        or "dilations" in pool.attributes
    ):
        return
    pooled = [axis for axis in range(len(window)) if axis not in (unpooled[0], unpooled[-1])]
    order = [unpooled[0], unpooled[-1], *pooled]
    sizes = {"kernel_shape": window, "strides": strides, "pads": pads}
    options = {name: array[..., pooled].ravel().tolist() for name, array in sizes.items()}
    y = insert_node(squeeze, "Transpose", x, perm=order)
    if pool.op_type == "MaxPool":
        y = insert_node(squeeze, "MaxPool", y, **options)
    else:
        y = insert_node(squeeze, "AveragePool", y, count_include_pad=1, **options)
        y = insert_node(squeeze, "Mul", y, np.array(math.prod(window), kernel.dtype))
    replace_node(squeeze, insert_node(squeeze, "Transpose", y, perm=np.argsort(order).tolist()))


def _simplify_elementwise(node: Any) -> None:
    """Removes a `Cast` to the same dtype, and writes `Max(x, 0)` as `Relu`, which runtimes fuse."""
    op_type, dtype = get_op_type(node), node.outputs[0].dtype
    if op_type == "Cast" and node.inputs[0].dtype == node.attributes.get_int("to"):
        replace_node(node, node.inputs[0])
    is_binary_max = op_type == "Max" and len(node.inputs) == 2 and dtype == ir.DataType.FLOAT
    if is_binary_max and np.array_equal(get_constant(node.inputs[1]), 0):
        replace_node(node, node.inputs[0], "Relu")


def _cancel_transposes(transpose: Any) -> None:
    """Removes two inverse transposes that have only elementwise operations of one array between."""
    if get_op_type(transpose) != "Transpose":
        return
    nodes, value = [transpose], transpose.inputs[0]
    while (
        get_op_type(node := value.producer()) in ELEMENTWISE_OPS
        and (len(value.uses()) == 1 and not value.is_graph_output())
        and all(getattr(get_constant(other), "shape", None) == () for other in node.inputs[1:])
    ):
        nodes.append(node)
        value = node.inputs[0]
    order = node.attributes.get_ints("perm") if get_op_type(node) == "Transpose" else None
    if order and np.array_equal(np.argsort(order), transpose.attributes.get_ints("perm")):
        nodes[-1].replace_input_with(0, node.inputs[0])
        for elementwise in nodes[1:]:
            elementwise.outputs[0].shape = node.inputs[0].shape
        replace_node(transpose, transpose.inputs[0])
