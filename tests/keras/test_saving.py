"""Checkpoints go both ways between Keras and jaxbn."""

import pickle
import subprocess
import sys

import keras
import numpy as np
import pytest

import jaxbn
from tests.support import keras_models as models
from tests.support.keras_models import IMAGES, VECTORS
from tests.support.reference import assert_trees_close, assert_trees_equal


def run_training_call(model, x=VECTORS):
    return model(x, training=True), model(x), model.get_weights()


def save_and_load(model, directory):
    model.save(directory / "model.keras")
    return keras.saving.load_model(directory / "model.keras")


def test_file_without_extra_options_loads_without_jaxbn(tmp_path):
    model = jaxbn.keras.convert(models.build_nested(), momentum=0.25)
    inputs = keras.Input(IMAGES.shape[1:])
    model = keras.Sequential([inputs, model, jaxbn.keras.BatchNormalization(renorm=True)])
    model(IMAGES, training=True)
    model.save(tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", IMAGES)
    script = (
        "import sys; sys.modules['jaxbn'] = None; import keras, numpy as np;"
        "model = keras.saving.load_model('model.keras');"
        "assert model.layers[0].get_layer('head_bn').momentum == 0.25;"
        "np.save('y.npy', model.predict(np.load('x.npy'), verbose=0))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=300)
    assert_trees_close(np.load(tmp_path / "y.npy"), model(IMAGES))


@pytest.mark.parametrize(
    "options",
    [
        {"renorm": jaxbn.Renorm(2, 1), "ghost_size": 4, "activation": "gelu"},
        {"momentum": jaxbn.debiased_momentum, "renorm": jaxbn.renorm_warmup},
    ],
    ids=["values", "schedules"],
)
def test_options_survive_saving_pickling_and_cloning(options, tmp_path):
    model = jaxbn.keras.convert(models.build_sequential(), **options)
    run_training_call(model)
    copies = [save_and_load(model, tmp_path), pickle.loads(pickle.dumps(model))]
    copies.append(keras.models.clone_model(model))
    copies[-1].set_weights(model.get_weights())
    expected = run_training_call(model)
    for copy in copies:
        assert dict(copy.get_layer("bn").extra_options) == options
        assert_trees_equal(run_training_call(copy), expected)


@pytest.mark.parametrize("norm_class", [keras.layers.BatchNormalization, models.DoubledNorm])
def test_converted_layer_can_be_pickled_alone(norm_class):
    layer = jaxbn.keras.convert(norm_class())
    layer(VECTORS, training=True)
    assert_trees_close(pickle.loads(pickle.dumps(layer))(VECTORS), layer(VECTORS))


def test_clone_keeps_jaxbn_layers():
    clone = keras.models.clone_model(jaxbn.keras.convert(models.build_sequential()))
    assert isinstance(clone.get_layer("bn"), jaxbn.keras.BatchNormalization)


def test_synchronized_layer_reloads(tmp_path):
    model = models.build_sequential(jaxbn.keras.BatchNormalization, synchronized=True)
    assert save_and_load(model, tmp_path).get_layer("bn").synchronized


def test_converted_subclass_is_saved_as_the_original(tmp_path):
    model = jaxbn.keras.convert(models.build_sequential(models.DoubledNorm))
    loaded = save_and_load(model, tmp_path)
    assert type(loaded.get_layer("bn")) is models.DoubledNorm
    assert_trees_close(run_training_call(loaded), run_training_call(model))


def test_options_that_no_config_contains_are_reported(tmp_path):
    subclassed = models.SubclassedModel()
    subclassed(VECTORS)
    for model in (subclassed, models.build_sequential(models.DoubledNorm)):
        jaxbn.keras.convert(model, frozen=True)
        with pytest.warns(UserWarning, match="omits the options {'frozen': True} of bn"):
            loaded = save_and_load(model, tmp_path)
        assert_trees_equal(loaded.get_weights(), model.get_weights())


def test_weight_files_load_in_both_directions(tmp_path):
    path, original = tmp_path / "model.weights.h5", models.build_sequential()
    *_, expected = run_training_call(original)
    original.save_weights(path)
    scheduled = jaxbn.keras.convert(models.build_sequential(), momentum=jaxbn.debiased_momentum)
    scheduled.load_weights(path)
    assert_trees_equal(scheduled.get_weights(), [*expected[:5], np.float32(0), *expected[5:]])

    converted = jaxbn.keras.convert(models.build_sequential(), ghost_size=4)
    *_, expected = run_training_call(converted)
    converted.save_weights(path)
    original.load_weights(path)
    assert_trees_equal(original.get_weights(), expected)
