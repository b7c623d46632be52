"""These fail when Keras changes an internal that `jaxbn/keras/_private_api.py` relies on."""

import subprocess
import sys

import jax.numpy as jnp
import keras
import pytest

from jaxbn._layers.collection import IS_COLLECTING
from jaxbn.keras import _private_api
from tests.support import keras_models as models


def test_sublayers_omit_the_internal_functional_model():
    model = models.build_sequential()
    assert _private_api.get_sublayers(model)[1:] == model.layers


def test_counter_joins_a_built_layer_which_stays_locked():
    layer = models.build_sequential().layers[0]
    assert _private_api.add_counter(layer, "steps") is layer.non_trainable_weights[0]
    with pytest.raises(ValueError, match="already built"):
        layer.add_weight(())


def test_masks_are_those_of_keras():
    assert _private_api.get_mask(keras.layers.Masking()(jnp.eye(2, 1))).tolist() == [True, False]
    _private_api.set_mask(x := jnp.eye(2, 1)[None], jnp.array([[True, False]]))
    assert keras.layers.GlobalAveragePooling1D()(x).item() == 1


def test_stateless_scope_is_found():
    with keras.StatelessScope() as scope:
        assert _private_api.get_stateless_scope() is scope
    assert _private_api.get_stateless_scope() is None


def test_override_reaches_nested_layers():
    calls = []

    class RecordingLayer(keras.Layer):
        def call(self, x, training=None):
            context = _private_api.get_call_context(self)
            calls.append((training, context.entry_layer))
            return x

    model = keras.Sequential([RecordingLayer()])
    with IS_COLLECTING(True), _private_api.override_training(lambda _, mode: mode is False):
        model(jnp.ones((1, 1)), training=False)
    assert calls[-1] == (True, model)


def test_importing_jaxbn_does_not_import_keras():
    script = "import sys, jaxbn; assert 'keras' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
