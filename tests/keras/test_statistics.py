"""`reestimate` and `diagnose` touch exactly the statistics that `fit` updates."""

import itertools
from functools import partial

import jax
import keras
import numpy as np
import pytest
from keras import layers

import jaxbn
from tests.support import keras_models as models
from tests.support.keras_models import IMAGES, IS_VALID, SEQUENCES, TARGETS, VECTORS
from tests.support.reference import assert_trees_close, assert_trees_equal

BATCHES = np.split(VECTORS, 4)


def compute_statistics(*batches):
    """Algorithm 2 in float64, for batches of equal size with channels last."""
    rows = np.float64(batches).reshape(len(batches), -1, np.shape(batches)[-1])
    return rows.mean((0, 1)), rows.var(1, ddof=1).mean(0)


def get_statistics(norm):
    return norm.moving_mean.numpy(), norm.moving_variance.numpy()


def get_values(model):
    variables = model.trainable_variables, model.non_trainable_variables
    return jax.tree.map(lambda variable: variable.value, variables)


def build_single_norm(**norm_arguments):
    norm = layers.BatchNormalization(name="bn", **norm_arguments)
    return keras.Sequential([keras.Input((3,)), norm])


def find_changed_indices(old_state, new_state):
    pairs = enumerate(zip(old_state, new_state, strict=True))
    return [i for i, (old, new) in pairs if old.dtype == np.float32 and (old != new).any()]


@pytest.mark.parametrize("is_converted", [False, True])
def test_inference_matches_training_mode_afterwards(is_converted):
    model = jaxbn.keras.convert(models.build_nested()) if is_converted else models.build_nested()
    report = jaxbn.keras.diagnose(model, IMAGES)
    assert {row.path for row in report.rows} == {"base/stem_bn", "head_bn"}
    assert not report.healthy
    jaxbn.keras.reestimate(model, IMAGES, TARGETS)
    assert jaxbn.keras.diagnose(model, IMAGES).healthy
    assert_trees_close(model(IMAGES), model(IMAGES, training=True), 2e-3)


def test_keep_layers_takes_the_paths_of_diagnose():
    model = models.build_nested()
    old = get_values(model)[1]
    jaxbn.keras.reestimate(model, IMAGES, keep_layers="base/*")
    assert find_changed_indices(old, get_values(model)[1]) == [2, 3]


class TwoNormModel(keras.Model):
    def __init__(self, mode_fn=lambda training: training, **first_arguments):
        super().__init__()
        self.first = layers.BatchNormalization(name="first", **first_arguments)
        self.second = layers.BatchNormalization(name="second")
        self.mode_fn = mode_fn

    def call(self, x, training=False):
        return self.second(self.first(x, training=self.mode_fn(training)) ** 3, training=training)


class ModelWithoutMode(TwoNormModel):
    """`fit` cannot pass `training`, so only the second norm trains."""

    def call(self, x):
        return self.second(self.first(x) ** 3, training=True)


def build_with_frozen_affine():
    model = TwoNormModel()
    model(VECTORS)
    model.first.gamma.trainable = model.first.beta.trainable = False
    return model


MODEL_BUILDERS = {
    "training=False": partial(TwoNormModel, lambda _: False),
    "trainable=False": partial(TwoNormModel, trainable=False, center=False, scale=False),
    "tiny epsilon": partial(TwoNormModel, center=False, scale=False, epsilon=1e-7),
    "frozen affine": build_with_frozen_affine,
    "no training parameter": ModelWithoutMode,
    "frozen option": lambda: jaxbn.keras.convert(TwoNormModel(), where="first", frozen=True),
}


@pytest.mark.parametrize("name", MODEL_BUILDERS)
def test_every_entry_point_writes_the_layers_that_fit_updates(name):
    model = MODEL_BUILDERS[name]()
    model(VECTORS)
    params, state = jax.device_get(get_values(model))

    def call_wrapped(params, state, batch):
        return model.stateless_call(params, state, batch[0], training=False)

    new_states = [
        jaxbn.reestimate(model.stateless_call, params, state, [VECTORS]),
        jaxbn.reestimate(jax.jit(call_wrapped), params, state, [(VECTORS, TARGETS)]),
    ]
    jaxbn.keras.reestimate(model, VECTORS)
    new_states.append(jax.device_get(get_values(model)[1]))
    model.compile("sgd", "mse")
    model.train_on_batch(VECTORS / 2, VECTORS)
    expected = find_changed_indices(new_states[-1], get_values(model)[1])
    assert expected
    for new_state in new_states:
        assert find_changed_indices(state, new_state) == expected
        assert_trees_close(new_state, new_states[0])


@pytest.mark.parametrize("norm_class", [layers.BatchNormalization, models.HandwrittenNorm])
def test_model_in_which_no_norm_trains_is_rejected(norm_class):
    class AugmentedModel(keras.Model):
        def __init__(self):
            super().__init__()
            self.augmentation, self.norm = layers.RandomBrightness(0.5), norm_class()

        def call(self, x):
            return self.norm(self.augmentation(x))

    model = AugmentedModel()
    model(IMAGES)
    with pytest.raises(ValueError, match="every batch norm is frozen"):
        jaxbn.keras.reestimate(model, IMAGES)
    assert "frozen" in jaxbn.keras.diagnose(model, IMAGES).rows[0].flags


@pytest.mark.parametrize("wrap_fn", [lambda function: function, jax.jit])
def test_handwritten_norm_at_inference_is_kept_through_a_wrapper(wrap_fn):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(3, kernel_initializer="identity")
            self.backbone, self.head = models.HandwrittenNorm(), models.HandwrittenNorm()

        def call(self, x, training=False):
            x = self.dense(x)
            return self.backbone(x, training=False) + self.head(x, training=training)

    model = Model()
    model(BATCHES[0])
    params, state = get_values(model)
    apply_fn = wrap_fn(lambda p, s, x: model.stateless_call(p, s, x, training=False))
    new_state = jaxbn.reestimate(apply_fn, params, state, BATCHES)
    assert_trees_equal(new_state[:2], state[:2])
    assert_trees_close(new_state[2:], compute_statistics(*BATCHES))


def test_shared_layer_counts_only_the_calls_that_train():
    class SharedModel(TwoNormModel):
        def call(self, x, training=False):
            target = self.first(x + 100, training=False)
            return self.second(target - self.first(x, training=training), training=training)

    model = SharedModel()
    model(VECTORS)
    jaxbn.keras.reestimate(model, VECTORS)
    assert_trees_close(get_statistics(model.first), compute_statistics(VECTORS))


def test_freezing_a_layer_takes_effect_in_the_next_call():
    model = TwoNormModel(center=False, scale=False)
    model(VECTORS)
    jaxbn.keras.reestimate(model, VECTORS)
    old = get_values(model)[1]
    model.first.trainable = False
    jaxbn.keras.reestimate(model, 2 * VECTORS)
    assert find_changed_indices(old, get_values(model)[1]) == [2, 3]


def test_augmentation_and_dropout_are_off():
    norm, random_layers = (
        layers.BatchNormalization(),
        [layers.RandomBrightness(0.5), layers.Dropout(0.5)],
    )
    model = keras.Sequential([keras.Input(IMAGES.shape[1:]), *random_layers, norm])
    call = model.stateless_call
    for function in (call, lambda *args: call(*args), partial(call, training=True)):
        *_, mean, var = jaxbn.reestimate(function, *get_values(model), [IMAGES])
        assert_trees_close((mean, var), compute_statistics(IMAGES))


@pytest.mark.parametrize("norm_class", [layers.BatchNormalization, models.HandwrittenNorm])
def test_function_that_calls_models_in_both_modes_is_rejected(norm_class):
    student, teacher = (
        keras.Sequential([keras.Input((3,)), layers.Dense(3), norm_class()]) for _ in range(2)
    )
    params, state = zip(get_values(student), get_values(teacher), strict=True)

    def call_both(params, state, x):
        student.stateless_call(params[0], state[0], x, training=True)
        teacher.stateless_call(params[1], state[1], x, training=False)

    with pytest.raises(ValueError, match=r"jaxbn\.keras\.reestimate"):
        jaxbn.reestimate(call_both, params, state, [VECTORS])


def test_renorm_training_continues_from_the_new_statistics():
    model = build_single_norm(renorm=True)
    jaxbn.keras.reestimate(model, VECTORS)
    model.compile(keras.optimizers.SGD(0.0), "mse")
    loss = model.train_on_batch(VECTORS, model(VECTORS))
    assert loss < 1e-10  # r and d make a training call equal inference.
    assert_trees_close(get_statistics(model.layers[0]), compute_statistics(VECTORS), 1e-3)


def test_keras_mask_excludes_padding():
    model = models.build_masked()
    jaxbn.keras.reestimate(model, SEQUENCES)
    expected = compute_statistics(SEQUENCES[IS_VALID])
    assert_trees_close(get_statistics(model.get_layer("bn")), expected)


class FunctionalNorm(layers.BatchNormalization):
    def call(self, x, training=False):
        params = jaxbn.Params(self.gamma.value, self.beta.value)
        state = jaxbn.State(self.moving_mean.value, self.moving_variance.value)
        y, state = jaxbn.batch_norm(params, state, x, training=bool(training))
        self.moving_mean.assign(state.mean)
        self.moving_variance.assign(state.var)
        return y


@pytest.mark.parametrize("norm_class", [FunctionalNorm, models.HandwrittenNorm, models.DoubledNorm])
def test_layers_of_the_user(norm_class):
    scaler, norm = layers.Normalization(), norm_class(name="own")
    scaler.adapt(2 * VECTORS)
    hidden = keras.Sequential([keras.Input((3,)), scaler, layers.Dense(3)])
    model = keras.Sequential([keras.Input((3,)), hidden, norm])
    old = get_values(model)[1]
    assert [row.path for row in jaxbn.keras.diagnose(model, VECTORS).rows] == ["own"]
    jaxbn.keras.reestimate(model, VECTORS)
    assert_trees_close(norm.get_weights()[-2:], compute_statistics(hidden(VECTORS)))
    assert_trees_equal(get_values(model)[1][:-2], old[:-2])


class Dataset(keras.utils.PyDataset):
    def __init__(self, batch_count=4, **arguments):
        super().__init__(**arguments)
        self.batch_count = batch_count

    @property
    def num_batches(self):
        return self.batch_count

    def __getitem__(self, index):
        return BATCHES[index % 4], TARGETS[:8]


@pytest.fixture(scope="module")
def single_norm_model():
    return build_single_norm()


@pytest.mark.parametrize(
    ("data_fn", "steps"),
    [
        (Dataset, None),
        (partial(Dataset, workers=2), None),
        (partial(Dataset, None), 4),
        (lambda: ((x,) for x in BATCHES), None),
        (lambda: ((x, TARGETS[:8]) for x in itertools.cycle(BATCHES)), 4),
    ],
    ids=["dataset", "workers", "infinite dataset", "generator", "infinite generator"],
)
def test_datasets_and_generators(single_norm_model, data_fn, steps):
    norm = single_norm_model.layers[0]
    norm.moving_mean.assign(np.zeros(3))
    jaxbn.keras.reestimate(single_norm_model, data_fn(), steps=steps)
    assert_trees_close(get_statistics(norm), compute_statistics(*BATCHES))


def test_arrays_are_shuffled_with_a_fixed_seed(single_norm_model):
    x, results = np.sort(VECTORS, 0), []
    for data in (x, (x, TARGETS)):
        jaxbn.keras.reestimate(single_norm_model, data, batch_size=8)
        results.append(get_statistics(single_norm_model.layers[0]))
    assert_trees_equal(*results)
    assert_trees_close(results[0], compute_statistics(x), 0.15)


@pytest.mark.parametrize(
    "structure_fn", [list, tuple, lambda pair: dict(zip("ab", pair, strict=True))]
)
def test_multiple_inputs(structure_fn):
    a, b, norm = (
        keras.Input((3,), name="a"),
        keras.Input((2,), name="b"),
        layers.BatchNormalization(),
    )
    model = keras.Model(structure_fn([a, b]), norm(layers.Concatenate()([a, b])))
    jaxbn.keras.reestimate(model, structure_fn([VECTORS, TARGETS]))
    assert_trees_close(get_statistics(norm), compute_statistics(np.hstack([VECTORS, TARGETS])))


def test_data_parallel_model():
    with keras.distribution.DataParallel(devices=keras.distribution.list_devices("cpu")).scope():
        model = build_single_norm()
        jaxbn.keras.reestimate(model, VECTORS)
    assert len(model.layers[0].moving_mean.value.sharding.device_set) == 4
    assert_trees_close(get_statistics(model.layers[0]), compute_statistics(VECTORS))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": VECTORS, "y": 8}, TypeError, "Did you mean batch_size=8"),
        ({"x": VECTORS, "batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"x": VECTORS, "steps": -1}, ValueError, "steps must be at least 1"),
        ({"x": BATCHES}, ValueError, "x has 4 arrays, but the model has 1 inputs"),
        ({"x": tuple(BATCHES)}, ValueError, "x has 4 arrays"),
        ({"x": Dataset(None)}, ValueError, "infinite PyDataset"),
        ({"x": VECTORS * np.nan}, ValueError, "no batch gave finite inputs to bn"),
        ({"x": VECTORS, "keep_layers": "nb"}, ValueError, "The model has bn"),
        ({"x": TARGETS}, ValueError, "shape"),
    ],
)
def test_errors_leave_the_model_unchanged(single_norm_model, arguments, error, message):
    old = single_norm_model(VECTORS)
    with pytest.raises(error, match=message):
        jaxbn.keras.reestimate(single_norm_model, **arguments)
    assert_trees_equal(single_norm_model(VECTORS), old)


def test_unbuilt_model_is_rejected():
    with pytest.raises(ValueError, match="is not built"):
        jaxbn.keras.diagnose(TwoNormModel(), VECTORS)


def test_callback_fits_ema_weights_in_validation_and_after_training():
    model = jaxbn.keras.convert(models.build_sequential(momentum=0.99))
    model.compile(keras.optimizers.SGD(0.2, use_ema=True, ema_momentum=0.7), "mse")
    callbacks = [jaxbn.keras.ReestimateCallback(VECTORS), keras.callbacks.SwapEMAWeights()]
    validation = {"validation_data": (VECTORS, TARGETS), "callbacks": callbacks}
    history = model.fit(VECTORS, TARGETS, 8, epochs=2, verbose=0, **validation).history
    expected = compute_statistics(model.layers[0](VECTORS))
    assert_trees_close(get_statistics(model.get_layer("bn")), expected)
    assert_trees_close(history["val_loss"][-1], np.mean((model(VECTORS) - TARGETS) ** 2))

    model.compile(keras.optimizers.SGD(0.2, use_ema=True, ema_momentum=0.7), "mse")
    model.fit(VECTORS, TARGETS, 8, verbose=0, callbacks=callbacks[:1])
    expected = compute_statistics(model.layers[0](VECTORS))
    assert_trees_close(get_statistics(model.get_layer("bn")), expected)


def test_callback_reports_bad_arguments_before_training():
    with pytest.raises(ValueError, match="would exhaust it"):
        jaxbn.keras.ReestimateCallback((x,) for x in BATCHES)
    model = models.build_sequential()
    old = model.get_weights()
    with pytest.raises(ValueError, match="keep_layers='nb' selects no batch norm"):
        models.train_model(
            model, callbacks=[jaxbn.keras.ReestimateCallback(VECTORS, keep_layers="nb")]
        )
    assert_trees_equal(model.get_weights(), old)
