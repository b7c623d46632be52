"""The benchmarks, at tiny sizes. No test asserts a speed."""

import argparse
import contextlib
import json
import math
import pickle

import jax
import numpy as np
import pytest

import jaxbn
from experiments.benchmark import (
    _agreement,
    _families,
    _features,
    _layer,
    _layer_wrappers,
    _linen_builder,
    _network,
    _picture,
    _timing,
)
from tests.support.reference import sample_normal


def apply_tiny_network(builder, x):
    return builder.apply_activation(builder.apply_norm(builder.apply_dense(x, 4)))


TINY_FAMILY = _families.Family("Tiny", apply_tiny_network, (16, 4), (16, 4), {})


@pytest.fixture
def run_tiny_benchmark(monkeypatch):
    monkeypatch.setitem(_families.FAMILIES, "mlp", TINY_FAMILY)
    monkeypatch.setattr(_network, "start_torch_process", contextlib.nullcontext)
    monkeypatch.setattr(_timing, "prefault_heap", lambda: None)
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    options = {
        "suite": "mlp",
        "shape": None,
        "batch_size": None,
        "seconds": 0.01,
        "dtype": ["float32"],
    }
    return lambda modes: _network.run_suite(argparse.Namespace(mode=modes, **options)).results


def test_layer_benchmark_prints_each_library(capsys):
    args = argparse.Namespace(seconds=0.01)
    times = _layer.measure_layer((16, 5, 8), np.float32, "norm + ReLU", None, args)
    assert times.keys() == {"Copy", "Flax", "jaxbn"}
    _layer.print_timings(["16, 5, 8"], [times])
    assert "Flax / jaxbn" in capsys.readouterr().out


def test_network_benchmark_and_picture(run_tiny_benchmark, tmp_path, capsys):
    results = run_tiny_benchmark(["training", "inference"])
    row = results["networks"]["Training, float32"]["Tiny"]
    assert row.keys() >= {"Flax, ms", "Converted", "Fused", "Fused: compile", "Fused: memory"}
    errors = results["measurements"]["Training, float32"]["Tiny"]["Gradient error"]
    assert errors.keys() == {"Flax", "Converted", "Fused"}
    assert max(errors.values()) < 1e-5
    output = capsys.readouterr().out
    assert output.index("Wall time") < output.index("Tiny, inference")

    (tmp_path / "benchmark-networks.json").write_text(json.dumps(results))
    plotted = _picture.run_suite(argparse.Namespace(out=tmp_path)).results
    assert plotted["Training, float32"]["Tiny"] == {key: row[key] for key in ("Converted", "Fused")}


def test_network_benchmark_reports_the_cost_of_norms_on_gpu(run_tiny_benchmark, monkeypatch):
    # Five calls each of Flax, converted, fused and no norm.
    profiles = iter(np.repeat([[4, 4], [2, 3], [1, 0.5], [1, 1]], 5, 0).tolist())
    monkeypatch.setattr(_timing, "profile_kernels", lambda *_: next(profiles))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    results = run_tiny_benchmark(["training"])
    measurements = results["measurements"]["Training, float32"]["Tiny"]
    assert measurements["Norms, ms"] == {"Flax": 6, "Converted": 3, "Fused": -0.5}
    assert measurements["Kernels"]["No norm"] == 2
    row = results["networks"]["Training, float32"]["Tiny"]
    assert row["Converted: norms"] == 2
    assert math.isnan(row["Fused: norms"])


@pytest.mark.parametrize("dtype", _network.DTYPES)
def test_network_benchmark_rejects_incorrect_gradient(monkeypatch, dtype):
    def scale_gradient(apply_fn):
        def apply_scaled(*args):
            logits, state = apply_fn(*args)
            return logits + (logits - jax.lax.stop_gradient(logits)) / 8, state

        return apply_scaled

    monkeypatch.setattr(jaxbn, "fuse", scale_gradient)
    with pytest.raises(SystemExit, match=r"Fused's \w+ gradient disagrees"):
        _agreement.check_gradients(TINY_FAMILY, sample_normal((16, 4)), dtype)


@pytest.mark.parametrize("name", _families.FAMILIES)
def test_shallow_families_have_few_norms(name):
    family = _families.FAMILIES[name].make_shallow()
    model, x = _linen_builder.Network(family.network_fn), np.ones(family.cpu_input_shape)
    assert 3 <= len(jax.eval_shape(model.init, jax.random.key(0), x)["batch_stats"]) <= 10


@pytest.mark.parametrize(
    ("name", "parameter_count"),
    [("resnet", 25_557_032), ("mobilenet", 3_504_872), ("efficientnet", 5_279_208)],
)
def test_families_have_the_published_size(name, parameter_count):
    """EfficientNet-B0's count excludes the 9,340 biases of its gates, which this model omits."""
    family = _families.FAMILIES[name]
    model, x = _linen_builder.Network(family.network_fn), np.ones((1, 32, 32, 3))
    params = jax.eval_shape(model.init, jax.random.key(0), x)["params"]
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == parameter_count


@pytest.mark.parametrize("feature", _features.FEATURES)
def test_every_benchmark_case_traces(feature):
    interface = "function" if feature in _features.FUNCTION_ONLY else "nnx"

    def trace_output_shapes(use_jaxbn):
        function, args = _features.create_case(feature, interface, use_jaxbn, (4, 8))
        return jax.tree.leaves(jax.eval_shape(function, *args))[:2]

    if "reestimation" in feature:
        # Of the 19 intervals between 20 batches, the first two include compilation.
        assert len(_features.make_reestimation_timer(feature, interface, True, (4, 8))()) == 17
    else:
        assert trace_output_shapes(True) == trace_output_shapes(False)


def test_features_benchmark_output_can_be_returned_from_subprocess(monkeypatch):
    monkeypatch.setattr(_features, "INTERFACES", ("function",))
    args = argparse.Namespace(feature=["inference"], shape=[(4, 8)], seconds=0.01)
    output = pickle.loads(pickle.dumps(_features.run_suite(args)))
    (row,) = output.results["cells"]
    assert row["jit_ms"].keys() == {"Flax", "jaxbn"}
    assert [label.get_text() for label in output.figure.axes[0].get_yticklabels()] == ["inference"]


def test_benchmark_rejects_incorrect_result():
    with pytest.raises(SystemExit, match="disagrees with the baseline"):
        _layer_wrappers.require_agreement("this", sample_normal(9) * 1.1, sample_normal(9))
