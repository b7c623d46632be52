"""Runs a function through ONNX and ONNX Runtime. It needs the `ecosystem` extra."""

import collections
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import jaxbn


def count_operators(graph):
    """Returns the node count by operator type, with the bodies of loops and branches."""
    counts = collections.Counter(node.op_type for node in graph.node)
    bodies = (attribute.g for node in graph.node for attribute in node.attribute)
    return sum(map(count_operators, bodies), counts)


def run_model(model, *arrays, optimized_path=""):
    """Returns the outputs of ONNX Runtime for a `ModelProto` or the path of a saved one."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = optimized_path, 3
    source = model if isinstance(model, str) else model.SerializeToString()
    session = onnxruntime.InferenceSession(source, options)
    names = [model_input.name for model_input in session.get_inputs()]
    return session.run(None, dict(zip(names, map(np.asarray, arrays), strict=True)))


def run_through_onnx(function, x, export=jaxbn.to_onnx, optimized=False):
    """Exports with a symbolic batch size, and returns `(output, node count by operator type)`.

    With `optimized=True`, the counts are those of the graph that ONNX Runtime has optimized.
    A model from `jaxbn.to_onnx` must also pass ONNX's full check.
    """
    model = export(function, [("B", *x.shape[1:])])
    if export is jaxbn.to_onnx:
        onnx.checker.check_model(model, full_check=True)
    with tempfile.TemporaryDirectory() as directory:
        path = str(Path(directory, "optimized.onnx"))
        (y,) = run_model(model, x, optimized_path=path)
        return y, count_operators((onnx.load(path) if optimized else model).graph)
