"""A converted Keras model trains as the original does, on jaxbn's arithmetic and fused."""

from functools import partial

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from keras import layers

import jaxbn
from tests.support import keras_models as models
from tests.support.keras_models import IMAGES, SEQUENCES, TARGETS, VECTORS, train_model
from tests.support.reference import assert_trees_close, assert_trees_equal

CLIPPING = {"rmin": 0.9, "rmax": 1.5, "dmax": 0.5}
RENORM = {"renorm": True, "renorm_momentum": 0.8}


def assert_trains_as_keras(build_fn, *data, tolerance=2e-5, **compile_arguments):
    model = jaxbn.keras.convert(build_fn())
    expected = train_model(build_fn(), *data, **compile_arguments)
    assert_trees_close(train_model(model, *data, **compile_arguments), expected, tolerance, 0.1)
    return model


@pytest.mark.parametrize(
    ("build_fn", "data"),
    [
        (models.build_nested, (IMAGES,)),
        (partial(models.build_nested, is_base_trainable=False), (IMAGES,)),
        (models.build_masked, (SEQUENCES, SEQUENCES[::-1])),
        (partial(models.build_sequential, models.DoubledNorm), ()),
        (partial(models.build_sequential, **RENORM, renorm_clipping=CLIPPING), ()),
    ],
    ids=["nested", "frozen base", "mask", "norm subclass", "renorm"],
)
def test_fit_evaluate_and_predict_match_keras(build_fn, data):
    assert_trains_as_keras(build_fn, *data)


def test_norm_created_after_convert_is_converted():
    model = assert_trains_as_keras(models.SubclassedModel)
    assert isinstance(model.norm, jaxbn.keras.BatchNormalization)


@pytest.mark.parametrize("arguments", [{"steps_per_execution": 3}, {"run_eagerly": True}], ids=str)
def test_compile_arguments(arguments):
    assert_trains_as_keras(models.build_sequential, **arguments)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 5e-3), ("bfloat16", 4e-2)])
def test_mixed_precision(dtype, tolerance):
    build_fn = partial(models.build_nested, dtype=f"mixed_{dtype}")
    model = assert_trains_as_keras(build_fn, IMAGES, tolerance=tolerance)
    norm = model.get_layer("head_bn")
    assert norm(np.ones((2, 1, 1, 4), np.float32)).dtype == dtype
    assert norm.moving_variance.value.dtype == jnp.float32


def test_data_parallel_training_matches_one_device():
    expected = train_model(models.build_nested(), IMAGES)
    with keras.distribution.DataParallel(devices=keras.distribution.list_devices("cpu")).scope():
        model = jaxbn.keras.convert(models.build_nested())
        actual = train_model(model, IMAGES)
    assert len(model.get_layer("head_bn").moving_mean.value.sharding.device_set) == 4
    assert_trees_close(actual, expected, 2e-5, 0.1)


def test_model_that_has_already_run_is_fused(monkeypatch):
    model, reports = models.build_nested(), []
    train_model(model, IMAGES)
    call_rewritten = jaxbn._fusion.fuse.call_rewritten

    def record_report(*args):
        result, report = call_rewritten(*args)
        reports.append(report)
        return result, report

    monkeypatch.setattr(jaxbn._fusion.fuse, "call_rewritten", record_report)
    assert jaxbn.keras.convert(model) is model
    model.fit(IMAGES, TARGETS, 8, verbose=0)
    model.evaluate(IMAGES, TARGETS, 8, verbose=0)
    model.predict(IMAGES, 8, verbose=0)
    assert len(reports) == 3
    assert [len(report.rows) for report in reports] == [2, 2, 2]
    assert reports[0].rows[1].done  # The residual and the ReLU.


@pytest.mark.parametrize("method", ["train_step", "test_step", "predict_step"])
def test_each_step_of_a_converted_model_has_no_depthwise_convolution_on_a_cpu(method):
    features = [layers.DepthwiseConv2D(3), layers.BatchNormalization(), layers.Flatten()]
    model = keras.Sequential([keras.Input(IMAGES.shape[1:]), *features])
    model.compile("sgd", "mse")
    data = IMAGES, np.zeros((len(IMAGES), model.output_shape[1]), np.float32)
    model.train_on_batch(*data)  # Builds the optimizer and the metrics.
    variables = [model.trainable_variables, model.non_trainable_variables]
    variables += [model.optimizer.variables] * (method == "train_step")
    variables += [model.metrics_variables] * (method != "predict_step")
    state = tuple([variable.value for variable in group] for group in variables)

    def count_convolutions():
        lowered = jax.jit(partial(getattr(model, method))).trace(state, data)
        return lowered.lower(lowering_platforms=("cpu",)).as_text().count("stablehlo.convolution")

    assert count_convolutions() > 0
    jaxbn.keras.convert(model)
    assert count_convolutions() == 0


def test_model_without_a_norm_converts_without_a_warning():
    def build_model():
        keras.utils.set_random_seed(0)
        return keras.Sequential([keras.Input((3,)), layers.Dense(2)])

    assert_trains_as_keras(build_model)


@pytest.mark.parametrize(
    "arguments",
    [{"axis": 1}, {"center": False, "scale": False}, RENORM, RENORM | {"scale": False}],
    ids=str,
)
def test_layer_matches_keras(arguments):
    def run_steps(layer):
        outputs = [layer(x, training=True) for x in (IMAGES, IMAGES / 2)]
        return outputs, layer(IMAGES), layer.get_weights()

    actual, expected = (
        run_steps(module.BatchNormalization(momentum=0.7, **arguments))
        for module in (jaxbn.keras, layers)
    )
    assert_trees_close(actual, expected)


def test_mean_far_from_zero():
    layer = jaxbn.keras.convert(layers.BatchNormalization(momentum=0.0, epsilon=1e-5))
    y = layer(1e6 + np.float32([[1], [2], [3], [4]]), training=True)
    assert_trees_close((y[0, 0], layer.moving_variance.numpy()), (-1.34164, 1.25))


@pytest.mark.parametrize("renorm", [False, True])
def test_state_survives_a_bad_batch(renorm):
    layer = jaxbn.keras.BatchNormalization(renorm=renorm)
    layer.build((None, 2))
    old = layer.get_weights()
    layer(np.float32([[1, 2], [2, 3]]), training=True, mask=np.zeros(2, bool))
    assert_trees_equal(layer.get_weights(), old)
    y = layer(np.float32([[1, 2], [np.inf, 6]]), training=True)
    assert np.isnan(y[:, 0]).all()
    assert np.isfinite(y[:, 1]).all()
    for new_array, old_array in zip(layer.get_weights()[2:], old[2:], strict=True):
        assert new_array[0] == old_array[0]
        assert new_array[1] > old_array[1]


def test_where_selects_the_layers_that_get_options():
    model = jaxbn.keras.convert(models.build_nested(), where="base/*", frozen=True, epsilon=0.5)
    stem, head = model.get_layer("base").get_layer("stem_bn"), model.get_layer("head_bn")
    train_model(model, IMAGES)
    assert (stem.epsilon, head.epsilon) == (0.5, 1e-3)
    assert not stem.moving_mean.numpy().any()
    assert stem.beta.numpy().all()
    assert head.moving_mean.numpy().all()


@pytest.mark.parametrize(
    "options",
    [
        {"ghost_size": 4, "unbiased": True},
        {"renorm": jaxbn.Renorm(2, 1)},
        {"adapt": 0.5, "activation": jnp.tanh},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_match_the_function(options):
    layer, (params, state) = jaxbn.keras.BatchNormalization(**options), jaxbn.init(3)
    for training in (True, False):
        y, state = jaxbn.batch_norm(
            params, state, VECTORS, training=training, epsilon=1e-3, **options
        )
        assert_trees_close((layer(VECTORS, training=training), layer.get_weights()[2:]), (y, state))


def test_schedule_counts_steps_in_a_weight():
    model = keras.Sequential([keras.Input((3,)), layers.BatchNormalization(), layers.Dense(2)])
    train_model(jaxbn.keras.convert(model, momentum=jaxbn.cumulative_momentum))
    *_, mean, _, steps = model.layers[0].get_weights()
    assert_trees_close((mean, steps), (VECTORS.mean(0), 4))
    assert len(jaxbn.keras.convert(model, momentum=0.9).layers[0].weights) == 4


def test_synchronized_is_accepted():
    layer = jaxbn.keras.BatchNormalization(synchronized=True)
    assert_trees_close(
        layer(VECTORS, training=True), layers.BatchNormalization()(VECTORS, training=True)
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"where": "bsae/*"}, ValueError, "selects no batch norm. The model has bn, renormed"),
        ({"momentum": 1.5}, ValueError, "momentum must be between 0 and 1, got 1.5"),
        ({"momentun": 0.5}, TypeError, "'momentun' is not an option"),
        ({"axis": 1}, TypeError, "cannot change axis"),
        ({"renorm": True}, TypeError, "renorm must be a jaxbn.Renorm"),
        ({"implementation": "cuda"}, ValueError, "implementation must be"),
        ({"activation": "rleu"}, ValueError, "rleu"),
        ({"ghost_size": 2}, ValueError, "ghost_size=2 cannot take effect in renormed"),
    ],
)
def test_invalid_options_leave_the_model_unchanged(options, error, message):
    model = models.build_sequential()
    model.add(layers.BatchNormalization(renorm=True, name="renormed"))
    with pytest.raises(error, match=message):
        jaxbn.keras.convert(model, **options)
    assert type(model.get_layer("bn")) is layers.BatchNormalization


def test_invalid_models_are_rejected(monkeypatch):
    with pytest.raises(TypeError, match=r"instance of keras\.Model"):
        jaxbn.keras.convert(keras.Sequential)
    with pytest.raises(ValueError, match="Call the model on a batch before convert"):
        jaxbn.keras.convert(models.SubclassedModel(), frozen=True)
    with pytest.raises(ValueError, match=r"mask.shape=\(32, 3\)"):
        jaxbn.keras.BatchNormalization()(VECTORS, mask=VECTORS > 0)
    model = models.build_sequential()
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    for function in (partial(jaxbn.keras.convert, model), jaxbn.keras.BatchNormalization):
        with pytest.raises(ValueError, match=r"got 'torch'\. Set KERAS_BACKEND=jax"):
            function()


def test_layers_with_their_own_arithmetic_are_reported():
    class IdentityNorm(layers.BatchNormalization):
        def call(self, inputs):
            return inputs

    model = keras.Sequential([keras.Input((3,)), models.HandwrittenNorm(name="own")])
    with pytest.warns(UserWarning, match="does not run own"):
        jaxbn.keras.convert(model)
    with pytest.raises(ValueError, match=r"does not run own.*where="):
        jaxbn.keras.convert(model, frozen=True)
    with pytest.warns(UserWarning, match="does not run own"):
        jaxbn.keras.convert(IdentityNorm(name="own"))(VECTORS)
    with pytest.raises(ValueError, match="does not run own"):
        jaxbn.keras.convert(IdentityNorm(name="own"), frozen=True)(VECTORS)


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [({"ghost_size": 3}, TARGETS, "ghost_size=3 does not divide"), ({}, VECTORS, "shapes")],
    ids=["in the model", "in the loss"],
)
def test_error_in_fit_leaves_the_model_unchanged(options, y, message):
    model = jaxbn.keras.convert(models.build_sequential(gamma_regularizer="l2"), **options)
    model.compile("sgd", "mse")
    model.evaluate(VECTORS, TARGETS, verbose=0)  # Builds the loss, so `fit` fails in its step.
    expected = model.losses, model.get_weights()
    with pytest.raises((TypeError, ValueError), match=message):
        model.fit(VECTORS, y, verbose=0)
    assert_trees_equal((model.losses, model.get_weights()), expected)


def test_custom_training_step_under_shard_map():
    model = jaxbn.keras.convert(models.build_sequential(), axis_name="d")
    variables = model.trainable_variables, model.non_trainable_variables
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    step = jax.shard_map(
        lambda x: model.stateless_call(*variables, x, training=True),
        mesh=mesh,
        in_specs=jax.P("d"),
        out_specs=(jax.P("d"), jax.P()),
    )
    expected = models.build_sequential().stateless_call(*variables, VECTORS, training=True)
    assert_trees_close(jax.jit(step)(VECTORS), expected)
