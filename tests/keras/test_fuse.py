"""`fuse` on a Keras model never leaves a tracer in it."""

import jax
import keras
import numpy as np
import pytest
from keras import layers

import jaxbn
from tests.support import keras_models as models
from tests.support.keras_models import IMAGES
from tests.support.reference import assert_trees_close, assert_trees_equal


@pytest.fixture(scope="module")
def augmented_model():
    inputs = keras.Input(IMAGES.shape[1:])
    return keras.Sequential([inputs, layers.RandomFlip(), models.build_nested()])


def get_values(model):
    return [variable.numpy() for variable in model.variables]


def test_model_passed_directly_runs_as_in_predict(augmented_model):
    old = get_values(augmented_model)
    y = jax.jit(jaxbn.fuse(augmented_model))(IMAGES)
    assert_trees_equal(get_values(augmented_model), old)
    assert_trees_close(y, augmented_model.predict(IMAGES, verbose=0))


def test_assignment_outside_a_stateless_scope_raises(augmented_model):
    old, fused = get_values(augmented_model), jaxbn.fuse(lambda x: augmented_model(x))
    assert len(fused.explain(IMAGES).rows) == 2
    with pytest.raises(ValueError, match="assigns to Keras variables"):
        jax.jit(fused)(IMAGES)
    assert_trees_equal(get_values(augmented_model), old)


def test_enclosing_stateless_scope_supplies_the_weights():
    layer = layers.Conv2D(1, 1, use_bias=False)
    model = keras.Sequential([keras.Input(IMAGES.shape[1:]), layer, layers.BatchNormalization()])

    def predict_with_kernel(kernel, x):
        with keras.StatelessScope([(layer.kernel, kernel)]):
            return jaxbn.fuse(model)(x)

    y = jax.jit(predict_with_kernel)(np.ones((1, 1, 3, 1), np.float32), IMAGES)
    assert_trees_close(y, IMAGES.sum(-1, keepdims=True) / np.sqrt(1.001))


@pytest.mark.parametrize("is_converted", [False, True])
def test_explain_uses_the_paths_of_where(is_converted):
    model = jaxbn.keras.convert(models.build_nested()) if is_converted else models.build_nested()
    variables = model.trainable_variables, model.non_trainable_variables
    arrays = jax.tree.map(lambda variable: variable.value, variables)
    reports = [
        jaxbn.fuse(model).explain(IMAGES),
        jaxbn.fuse(lambda x: model.stateless_call(*variables, x)[0]).explain(IMAGES),
        jaxbn.fuse(model.stateless_call).explain(*arrays, IMAGES),
    ]
    for report in reports:
        assert [row.scope for row in report.rows] == ["base/stem_bn", "head_bn"]


def test_unbuilt_model_is_rejected():
    with pytest.raises(ValueError, match="is not built"):
        jaxbn.fuse(layers.Dense(2)).explain(IMAGES)
