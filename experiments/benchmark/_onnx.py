"""`jaxbn.to_onnx` against jax2onnx's export of the unconverted Flax model, in ONNX Runtime."""

import argparse
import importlib
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import jaxbn

from .. import InputError, _report
from . import _layer_wrappers, _timing
from ._families import FAMILIES
from ._linen_builder import Network, sample_variables

NETWORKS = {
    FAMILIES[name].title: FAMILIES[name].network_fn
    for name in ("resnet", "efficientnet", "densenet")
}


def run_suite(args: argparse.Namespace) -> _report.ExperimentOutput:
    try:
        jax2onnx, onnx, runtime = map(importlib.import_module, ("jax2onnx", "onnx", "onnxruntime"))
    except ModuleNotFoundError as error:
        raise InputError(f"{error}. Install it: pip install jax2onnx onnxruntime") from None
    shape, *_ = args.shape or [(4, 224, 224, 3)]
    x, rows = np.asarray(_layer_wrappers.sample_input(shape, np.float32, 0)), {}

    def create_session(model: Any) -> tuple[partial[Any], int]:
        """Returns a function that runs `model` on `x`, and the optimized graph's node count."""
        del model.graph.value_info[:]  # jax2onnx leaves wrong shapes there for Flax's ResNets.
        options = runtime.SessionOptions()
        options.log_severity_level = 3
        # A spinning thread would take a core from the next timed session.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        with tempfile.TemporaryDirectory() as directory:
            options.optimized_model_filepath = path = str(Path(directory, "model.onnx"))
            session = runtime.InferenceSession(model.SerializeToString(), options)
            node_count = len(onnx.load(path).graph.node)
        return partial(session.run, None, {session.get_inputs()[0].name: x}), node_count

    for name, network_fn in NETWORKS.items():
        predict = partial(Network(network_fn).apply, sample_variables(Network(network_fn), x))
        exporters = {"Flax": jax2onnx.to_onnx, "jaxbn": jaxbn.to_onnx}
        sessions = {
            key: create_session(export_fn(predict, [("B", *shape[1:])]))
            for key, export_fn in exporters.items()
        }
        _layer_wrappers.require_agreement(name, sessions["jaxbn"][0](), sessions["Flax"][0]())
        timers = {key: _timing.make_timer(run_fn) for key, (run_fn, _) in sessions.items()}
        times = _timing.compare_timers(timers, args.seconds or 10)
        rows[name] = {f"{key}, nodes": node_count for key, (_, node_count) in sessions.items()}
        rows[name] |= {f"{key}, ms": round(time, 1) for key, time in times.items()}

    header = [", ".join(map(str, shape)), *next(iter(rows.values()))]
    _report.print_table(header, [[name, *row.values()] for name, row in rows.items()])
    figure, (axes,) = _report.create_subplots("In ONNX Runtime", "", width=6, height=3)
    speedups = [row["Flax, ms"] / max(row["jaxbn, ms"], 0.1) for row in rows.values()]
    axes.barh(range(len(rows)), speedups, tick_label=list(rows))
    axes.set(xlabel="Speed relative to Flax's export")
    return _report.ExperimentOutput("benchmark-onnx", {"networks": rows}, figure)
