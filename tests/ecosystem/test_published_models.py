"""Whole architectures from other libraries, with random weights. These tests take minutes.

pytest -n 0 -s tests/ecosystem/test_published_models.py prints a row for each.
"""

import collections
from functools import partial

import equinox as eqx
import flaxmodels
import haiku as hk
import jax
import keras
import numpy as np
import pytest

import jaxbn
from jaxbn._core.moments import Moments
from tests.support.reference import sample_normal
from tests.support.zoo import KEY, Net

X = sample_normal((16, 64, 64, 3), 0, 1, 2)


def perturb_params(params):
    """Adds noise to per-channel parameters, so that no γ is 0 or 1 and no β is 0."""
    leaves, treedef = jax.tree.flatten(params)
    is_vector = (
        eqx.is_inexact_array(leaf) and leaf.size == max(leaf.shape, default=0) for leaf in leaves
    )
    pairs = enumerate(zip(leaves, is_vector, strict=True))
    return treedef.unflatten(
        leaf + sample_normal(leaf.shape, seed, 0.1, 0.1) if should_perturb else leaf
        for seed, (leaf, should_perturb) in pairs
    )


def create_keras_model(name, **options):
    model = getattr(keras.applications, name)(
        weights=None, include_top=False, input_shape=X.shape[1:], **options
    )
    for layer in model.layers:
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = 0.0
    params = perturb_params([variable.value for variable in model.trainable_variables])
    train = partial(model.stateless_call, training=True)
    return Net(model.stateless_call, train, params, model.non_trainable_variables)


def create_haiku_model():
    net = hk.without_apply_rng(
        hk.transform_with_state(lambda x, is_training: hk.nets.ResNet18(10)(x, is_training))
    )
    params, state = jax.jit(partial(net.init, is_training=True))(KEY, X)
    params["res_net18/~/logits"]["w"] = sample_normal((512, 10))
    return Net(
        *(partial(net.apply, is_training=mode) for mode in (False, True)),
        perturb_params(params),
        state,
    )


def create_equinox_model(mode):
    def create_model():
        layers, widths = [], (3, 16, 32, 32, 64, 64, 128, 128)
        for i, key in enumerate(jax.random.split(KEY, 7)):
            conv = eqx.nn.Conv2d(widths[i], widths[i + 1], 3, 2 - i % 2, 1, key=key)
            layers += [
                conv,
                eqx.nn.BatchNorm(widths[i + 1], "batch", mode=mode),
                eqx.nn.Lambda(jax.nn.relu),
            ]
        return eqx.nn.Sequential(layers)

    def apply_fn(inference, params, state, x):
        model = eqx.nn.inference_mode(eqx.combine(params, static), inference)
        return jax.vmap(model, (0, None), (0, None), "batch")(x.transpose(0, 3, 1, 2), state)

    model, state = eqx.nn.make_with_state(create_model)()
    params, static = eqx.partition(model, eqx.is_array)
    return Net(partial(apply_fn, True), partial(apply_fn, False), perturb_params(params), state)


def create_flaxmodels_model():
    model = flaxmodels.ResNet18(output="logits", pretrained=None)

    def apply_fn(training, params, state, x):
        return model.apply({"params": params, **state}, x, train=training, mutable="batch_stats")

    state = dict(jax.jit(model.init)(KEY, X))
    return Net(
        partial(apply_fn, False),
        partial(apply_fn, True),
        perturb_params(state.pop("params")),
        state,
    )


# The constructor, the number of norms, and the number that fold.
MODELS = {
    "Keras ResNet50": (partial(create_keras_model, "ResNet50"), 53, 53),
    "Keras MobileNetV3Small": (partial(create_keras_model, "MobileNetV3Small"), 34, 34),
    "Keras EfficientNetB0": (partial(create_keras_model, "EfficientNetB0"), 49, 49),
    "Keras DenseNet121": (partial(create_keras_model, "DenseNet121"), 121, 59),
    "Haiku ResNet18": (create_haiku_model, 20, 20),
    "Equinox, ema": (partial(create_equinox_model, "ema"), 7, 7),
    "Equinox, batch": (partial(create_equinox_model, "batch"), 7, 7),
    "flaxmodels ResNet18": (create_flaxmodels_model, 20, 20),
}


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", MODELS)
def test_diagnose_reestimate_and_fold_published_model(name, monkeypatch):
    create_model, norm_count, fold_count = MODELS[name]
    infer, train, params, state = create_model()
    # These two expect pixel values from 0 to 255.
    x = 50 * X if name.startswith(("Keras Mobile", "Keras Efficient")) else X
    report = jaxbn.diagnose(infer, params, state, [x])
    assert (len(report.rows), report.healthy) == (norm_count, False)

    # Training mode has no factor m / (m − 1), so the comparison omits it.
    monkeypatch.setattr(Moments, "unbiased_var", property(lambda moments: moments.var))
    new_state = jaxbn.reestimate(infer, params, state, [x])
    y = jax.jit(infer)(params, jax.tree.map(np.asarray, new_state), x)[0]
    reestimation_error = compute_relative_error(
        y, jax.jit(train)(params, jax.tree.map(np.asarray, state), x)[0]
    )

    predict = jaxbn.fuse(lambda x: infer(params, new_state, x)[0])
    rewrite_counts = collections.Counter(row.done[:1] for row in predict.explain(x).rows)
    folding_error = compute_relative_error(jax.jit(predict)(x), y)
    cells = name, norm_count, rewrite_counts["folded once",]
    print("\n", *cells, f"{reestimation_error:.0e}", f"{folding_error:.0e}", "", sep=" | ")
    assert rewrite_counts["folded once",] == fold_count
    assert max(reestimation_error, folding_error) < 2e-3
