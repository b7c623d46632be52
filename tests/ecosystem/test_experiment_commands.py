"""The experiments and benchmarks that need PyTorch or ONNX."""

import argparse
import json
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import jaxbn
from experiments import _resnet, benchmark, pretrained
from experiments.benchmark import _equinox_builder, _families, _layer, _libraries, _network, _onnx
from experiments.benchmark._torch_process import start_torch_process
from tests.support.experiments import run_experiment


def test_onnx_benchmark_counts_nodes(monkeypatch):
    monkeypatch.setattr(
        _onnx, "NETWORKS", {"small": partial(_families.apply_resnet, stages=(1,), width=8)}
    )
    output = _onnx.run_suite(argparse.Namespace(shape=[(2, 16, 16, 3)], seconds=0.1))
    results = pickle.loads(pickle.dumps(output)).results  # As the subprocess returns it.
    (row,) = results["networks"].values()
    assert 0 < row["jaxbn, nodes"] <= row["Flax, nodes"]


def sample_resnet18_state_dict():
    model = nnx.eval_shape(lambda: _resnet.ResNet(18, nnx.Rngs(0)))
    rng, weights = np.random.default_rng(0), {}
    for layer in _resnet.list_conv_norms(model):
        conv, norm = layer.prefixes
        *window, inputs, outputs = layer.conv.kernel_shape
        weights[f"{conv}.weight"] = rng.normal(0, (9 * inputs) ** -0.5, (outputs, inputs, *window))
        weights |= {
            f"{norm}.{name}": rng.normal(size=outputs)
            for name in ("weight", "bias", "running_mean")
        }
        weights[f"{norm}.running_var"] = rng.uniform(0.5, 2, outputs)
    weights |= {"fc.weight": rng.normal(0, 0.01, (1000, 512)), "fc.bias": 99 * np.eye(1000)[7]}
    return {name: array.astype(np.float32) for name, array in weights.items()}


def test_pretrained_matches_pytorch_before_and_after_folding(tmp_path, monkeypatch):
    safetensors.numpy.save_file(sample_resnet18_state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {"7": "seven, 7"}}))
    monkeypatch.setattr(pretrained, "download_file", lambda _, file: tmp_path / file)
    results = run_experiment("pretrained", tmp_path)
    assert [prediction["label"] for prediction in results["predictions"]] == ["seven", "seven"]
    assert len(results["difference_from_pytorch"]) == 2
    assert max(results["difference_from_pytorch"].values()) < 1e-3


def test_layer_and_network_benchmarks_include_pytorch():
    """The benchmarks exit unless PyTorch's outputs match Flax's."""
    network_fn = partial(_families.apply_resnet, stages=(1,), width=4)
    family = _families.Family("Tiny", network_fn, (16, 32, 32, 3), (), {})
    args = argparse.Namespace(shape=None, batch_size=None, seconds=0.01)
    with start_torch_process() as torch:
        times = _layer.measure_layer((16, 5, 8), np.float32, "norm + ReLU", torch, args)
        for dtype in _network.DTYPES:
            results = _network.measure_network(torch, args, family, "training", dtype)
            assert _network.compute_ratios(results)["PyTorch"] > 0
    assert times["PyTorch"] > 0


def apply_every_layer(builder, x):
    x = builder.apply_conv_norm(x, 4, 3)
    y = builder.concatenate_channels(builder.apply_max_pool(x, 3), builder.apply_average_pool(x))
    return builder.apply_head(builder.apply_conv_norm(builder.apply_upsampling(y), 8, 3, 2, 8))


@pytest.mark.parametrize("library", ["keras", "equinox", "haiku"])
def test_each_library_is_timed_with_and_without_jaxbn(library, monkeypatch):
    family = _families.Family("Tiny", apply_every_layer, (2, 8, 8, 3), (), {})
    monkeypatch.setitem(_families.FAMILIES, "unet", family)
    parser = argparse.ArgumentParser()
    benchmark.add_arguments(parser)
    args = parser.parse_args([library, "--family=unet", "--batch-size=4", "--seconds=0.01"])
    rows = benchmark.dispatch_suite(args).results["networks"]
    assert len(rows) == 2
    assert all(row["Speedup"] > 0 for row in rows.values())


def test_equinox_benchmark_rejects_incorrect_loss(monkeypatch):
    def add_to_loss(loss_fn):
        return lambda *args: jax.tree.map(lambda leaf: leaf + 1, loss_fn(*args))

    monkeypatch.setattr(jaxbn, "fuse", add_to_loss)
    family = _families.Family("Tiny", partial(_families.apply_mlp, layer_count=1), (), (), {})
    args = argparse.Namespace(suite="equinox", mode=None, seconds=0.01)
    with pytest.raises(SystemExit, match="training loss disagrees"):
        _libraries.measure_network(_equinox_builder.build_network, family, jnp.eye(4), args)
