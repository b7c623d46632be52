"""Keras models with PyTorch's data loader, ONNX export, a published network and the benchmark."""

import argparse

import jax
import keras
import numpy as np
import onnxruntime
import pytest
import torch
from jax.flatten_util import ravel_pytree

import jaxbn
from experiments.benchmark import _keras
from tests.support import keras_models as models
from tests.support.keras_models import IMAGES, TARGETS, VECTORS
from tests.support.reference import assert_trees_close


def test_reestimate_reads_a_torch_data_loader():
    dataset = torch.utils.data.TensorDataset(torch.tensor(VECTORS), torch.tensor(TARGETS))
    model = keras.Sequential([keras.Input((3,)), keras.layers.BatchNormalization()])
    jaxbn.keras.reestimate(model, torch.utils.data.DataLoader(dataset, batch_size=8))
    expected = VECTORS.mean(0), VECTORS.reshape(4, 8, 3).var(1, ddof=1).mean(0)
    assert_trees_close(model.get_weights()[2:], expected)


@pytest.mark.parametrize("is_converted", [False, True])
def test_model_with_augmentation_exports_as_it_predicts(is_converted):
    inputs = keras.Input(IMAGES.shape[1:])
    model = keras.Sequential([inputs, keras.layers.RandomFlip(), models.build_nested()])
    jaxbn.keras.reestimate(jaxbn.keras.convert(model) if is_converted else model, IMAGES)
    exported = jaxbn.to_onnx(model, [("B", *IMAGES.shape[1:])])
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    (y,) = session.run(None, {session.get_inputs()[0].name: IMAGES})
    assert_trees_close(y, model.predict(IMAGES, verbose=0), 1e-4)


def test_converted_mobilenet_has_the_gradients_of_keras():
    keras.utils.set_random_seed(0)
    model = keras.applications.MobileNetV3Small((64, 64, 3), weights=None, include_top=False)
    x = np.random.default_rng(0).uniform(0, 255, (4, 64, 64, 3)).astype(np.float32)

    def run_step(model):
        def compute_loss(params):
            y, state = model.stateless_call(params, model.non_trainable_variables, x, training=True)
            return (y[0] ** 2).mean(), state

        params = [variable.value for variable in model.trainable_variables]
        (loss, state), gradients = jax.jit(jax.value_and_grad(compute_loss, has_aux=True))(params)
        return loss, ravel_pytree(state)[0], ravel_pytree(gradients)[0]

    expected = run_step(model)
    assert_trees_close(run_step(jaxbn.keras.convert(model)), expected, 1e-3)


def test_benchmark_times_fit_and_predict(monkeypatch):
    def build_application(keras, name, input_shape):
        hidden = keras.layers.DepthwiseConv2D(3), keras.layers.BatchNormalization()
        head = keras.layers.Flatten(), keras.layers.Dense(_keras.CLASS_COUNT, "softmax")
        return keras.Sequential([keras.Input(input_shape), *hidden, *head])

    monkeypatch.setattr(_keras, "APPLICATIONS", ["Tiny"])
    monkeypatch.setattr(_keras, "build_application", build_application)
    args = argparse.Namespace(
        shape=[(4, 5, 5, 3)], batch_size=None, family=None, dtype=None, seconds=0.01
    )
    rows = _keras.run_suite(args).results["networks"]
    assert list(rows) == ["Tiny, fit, float32", "Tiny, predict, float32"]
    assert all(row["Speedup"] > 0 for row in rows.values())

    monkeypatch.setattr(jaxbn.keras, "convert", lambda m, f=jaxbn.keras.convert: f(m, epsilon=9.0))
    with pytest.raises(SystemExit, match="the first loss is"):
        _keras.run_suite(args)
