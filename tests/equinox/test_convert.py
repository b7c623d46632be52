"""`jaxbn.equinox.convert` and `BatchNorm`, against Equinox's own layer."""

import pickle
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbn
from jaxbn.equinox import BatchNorm, convert
from tests.support import reference
from tests.support.equinox_models import (
    IMAGES,
    MODES,
    apply_at_inference,
    apply_model,
    infer,
    make_layer,
    make_network,
    read_statistics,
    train,
)
from tests.support.reference import assert_trees_close, sample_normal

X, TARGET = sample_normal((8, 3), 0, 1, 2), sample_normal(IMAGES[0].shape, 9)
UNIT = jaxbn.init(3)[0]


def compute_loss(model, state, x):
    y, state = apply_model(model, state, x)
    return ((y - TARGET) ** 2).mean(), state


@eqx.filter_jit
def run_sgd_step(model, state, x, loss_fn=compute_loss):
    gradients, state = eqx.filter_grad(loss_fn, has_aux=True)(model, state, x)
    return eqx.apply_updates(model, jax.tree.map(lambda g: -0.3 * g, gradients)), state


def run_sgd(model, state, loss_fn=compute_loss):
    for x in IMAGES:
        model, state = run_sgd_step(model, state, x, loss_fn)
    return eqx.filter(model, eqx.is_array), state, infer(model, state, IMAGES[0])[0]


@pytest.mark.parametrize("mode", MODES)
def test_trains_to_the_same_weights_and_state(mode):
    model, state = make_network(mode)
    expected = run_sgd(model, state)
    for converted in (convert(model), make_network(mode, BatchNorm)[0]):
        assert type(converted.layers[1]) is BatchNorm
        actual = run_sgd(converted, state)
        assert_trees_close(actual, expected, 2e-5, floor=1)
        assert jax.tree.map(jax.typeof, actual[1])._state == (
            jax.tree.map(jax.typeof, expected[1])._state
        )
    assert_trees_close(run_sgd(converted, state, jaxbn.fuse(compute_loss)), expected, 2e-5, floor=1)


@pytest.mark.parametrize("mode", MODES)
def test_fuse_sees_an_ordinary_batch_norm_and_names_it_by_attribute_path(mode):
    model, state = make_network(mode)
    _, state = train(model, state, IMAGES[0])
    rows = jaxbn.fuse(compute_loss).explain(convert(model), state, IMAGES[0]).rows
    assert [row.scope for row in rows] == ["layers/1", "layers/4"]
    assert rows[0].done == (("ReLU",) if mode == "batch" else ())
    for variant in (model, convert(model)):
        rows = jaxbn.fuse(partial(apply_at_inference, variant, state)).explain(IMAGES[0]).rows
        assert [row.scope for row in rows] == ["layers/1", "layers/4"]
        assert [row.done for row in rows] == [("folded once",)] * 2


@pytest.mark.parametrize("mode", MODES)
def test_inference_accepts_a_state_twice_and_needs_no_vmap(mode):
    layer, state = make_layer(mode)
    state = train(layer, state, X)[1]
    expected = layer(X[0], state, inference=True)[0]
    for _ in range(2):
        y, returned = convert(layer)(X[0], state, inference=True, key=jax.random.key(0))
        assert returned is state
        assert_trees_close(y, expected)


@pytest.mark.parametrize("mode", MODES)
def test_checkpoints_load_in_both_directions(mode, tmp_path):
    model, initial_state = make_network(mode)
    converted = convert(model, where="layers/1", frozen=True)
    trained = run_sgd_step(model, initial_state, IMAGES[0])
    eqx.tree_serialise_leaves(tmp_path / "equinox.eqx", trained)
    loaded = eqx.tree_deserialise_leaves(tmp_path / "equinox.eqx", (converted, initial_state))
    eqx.tree_serialise_leaves(tmp_path / "jaxbn.eqx", loaded)
    assert eqx.tree_equal(
        eqx.tree_deserialise_leaves(tmp_path / "jaxbn.eqx", (model, initial_state)), trained
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("offset", "dtype"), [(10001, jnp.float32), (300, jnp.float16)])
def test_a_large_mean_is_exact(mode, offset, dtype):
    layer, state = make_layer(mode, 1, dtype=dtype)
    y, _ = train(convert(layer), state, (offset + jnp.arange(4.0)[:, None]).astype(dtype))
    assert y.dtype == dtype
    assert_trees_close(y[0, 0], -1.34164, 1e-3 if dtype == jnp.float16 else 1e-5)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("input_dtype", "layer_dtype"),
    [("bfloat16", "float32"), ("int32", "float32"), ("complex64",) * 2],
)
def test_dtypes_and_values_match_without_affine_parameters(mode, input_dtype, layer_dtype):
    layer, state = make_layer(mode, channelwise_affine=False, dtype=jnp.dtype(layer_dtype))
    x = (X * (3 + 1j if input_dtype == "complex64" else 3)).astype(input_dtype)
    # Equinox's "ema" mode needs x in the state's dtype.
    expected = train(layer, state, x.astype(layer_dtype) if mode == "ema" else x)
    actual = train(convert(layer), state, x)
    assert [a.dtype for a in jax.tree.leaves(actual)] == [
        a.dtype for a in jax.tree.leaves(expected)
    ]
    assert_trees_close(actual, expected, 2e-2 if input_dtype == "bfloat16" else 1e-5)


def test_a_statistic_that_overflows_a_float16_state_is_not_stored():
    layer, state = make_layer("ema", dtype=jnp.float16)
    _, state = train(convert(layer), state, (X * 1000).astype(jnp.float16))
    assert np.isfinite(read_statistics(layer, state)).all()


@pytest.mark.parametrize("mode", MODES)
def test_a_bad_batch_leaves_its_channel_unchanged(mode):
    layer, state = make_layer(mode)
    _, state = train(layer, state, X)
    y, new = train(convert(layer), state, (2 * X).at[0, 1].set(jnp.inf))
    assert not np.isfinite(y[:, 1]).all()
    expected = np.array(read_statistics(layer, train(layer, state, 2 * X)[1]))
    expected[:, 1] = np.array(read_statistics(layer, state))[:, 1]
    assert_trees_close(np.array(read_statistics(layer, new)), expected)


def test_ema_mode_starts_from_the_first_valid_batch():
    layer, initial_state = make_layer("ema")
    _, state = train(convert(layer), initial_state, X * jnp.nan)
    assert_trees_close(train(convert(layer), state, X), train(layer, initial_state, X))


@pytest.mark.parametrize("mode", MODES)
def test_a_nan_state_recovers(mode):
    layer, state = make_layer(mode)
    _, state = train(convert(layer), train(layer, state, X * jnp.nan)[1], X)
    assert_trees_close(read_statistics(layer, state), (X.mean(0), X.var(0)))


@pytest.mark.parametrize(
    "options",
    [
        {"ghost_size": 4, "unbiased": True},
        {"renorm": jaxbn.Renorm(2, 1), "activation": "relu"},
        {"momentum": 0.5, "epsilon": 0.1, "implementation": "reference"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_training_options_match_the_reference(options):
    layer, state = make_layer()
    _, state = train(layer, state.set(layer.batch_counter, jnp.array(1000)), 3 * X)
    old = jaxbn.State(*read_statistics(layer, state))
    y, state = train(convert(layer, **options), state, X)
    options = {k: v for k, v in ({"momentum": 0.9} | options).items() if k != "implementation"}
    expected = reference.batch_norm(UNIT, old, X, **options)
    assert_trees_close(
        (y, read_statistics(layer, state)), (expected.y, expected.mean, expected.var)
    )


def test_adapt_blends_the_whole_batch_at_inference():
    layer, state = make_layer(inference=True)
    expected = reference.batch_norm(*jaxbn.init(3), X, training=False, adapt=0.3).y
    assert_trees_close(train(convert(layer, adapt=0.3), state, X), (expected, state))


@pytest.mark.parametrize("ghost_size", [None, 4])
def test_a_call_takes_a_mask_and_a_residual(ghost_size):
    layer, state = make_layer(layer_class=BatchNorm, ghost_size=ghost_size)
    x, valid = sample_normal((8, 3, 5)), np.arange(5) < np.arange(8)[:, None] % 3 + 2

    def call_layer(x, mask):
        return layer(x, state, mask=mask, residual=2 * x, activation="relu")[0]

    options = {"mask": valid[:, None], "residual": 2 * x, "ghost_size": ghost_size}
    expected = reference.batch_norm(*jaxbn.init(3), x, axis=1, activation="relu", **options)
    assert_trees_close(jax.jit(jax.vmap(call_layer, axis_name="batch"))(x, valid), expected.y)


def test_a_schedule_follows_the_counter_and_equinox_reads_its_result():
    layer, state = make_layer()
    scheduled = convert(layer, momentum=jaxbn.cumulative_momentum)
    for factor in (1, 2, 6):
        _, state = train(scheduled, state, factor * X)
    assert_trees_close(read_statistics(layer, state), (3 * X.mean(0), 41 / 3 * X.var(0)))


def test_where_freezes_one_layer_and_conversions_accumulate():
    model, state = make_network()
    converted = convert(convert(model, where="layers/1", frozen=True), unbiased=False)
    frozen = eqx.tree_at(lambda model: model.layers[1].inference, model, True)
    expected = train(frozen, state, IMAGES[0])
    assert_trees_close(train(eqx.nn.inference_mode(converted, False), state, IMAGES[0]), expected)


@pytest.mark.parametrize("outer_map", [jax.vmap, jax.pmap])
def test_statistics_are_shared_over_two_named_axes(outer_map):
    layer, state = make_layer(axis_name=("device", "batch"))

    def run_on_shards(layer):
        mapped = outer_map(partial(apply_model, layer), axis_name="device", in_axes=(None, 0))
        return (jax.jit(mapped) if outer_map is jax.vmap else mapped)(state, X.reshape(2, 4, 3))

    assert_trees_close(run_on_shards(convert(layer)), run_on_shards(layer))


def test_an_ensemble_trains_under_strict_promotion(strict):
    layers, states = eqx.filter_vmap(lambda _: make_layer())(jnp.arange(2))
    run_members = eqx.filter_jit(eqx.filter_vmap(apply_model))
    x = jnp.stack([X, X * X])
    actual = run_members(convert(layers), states, x)
    with jax.numpy_dtype_promotion("standard"):
        assert_trees_close(actual, run_members(layers, states, x))


class TaggedNorm(eqx.nn.BatchNorm):
    tag: str

    def __init__(self, channel_count, **options):
        super().__init__(channel_count, **options)
        self.tag = "stem"


class DoubledNorm(eqx.nn.BatchNorm):
    def __call__(self, x, state, **options):
        return super().__call__(2 * x, state, **options)


class HandwrittenNorm(eqx.Module):
    running_mean: eqx.nn.StateIndex


def test_a_subclass_keeps_its_fields_and_can_be_pickled():
    layer, state = make_layer(layer_class=TaggedNorm)
    converted = pickle.loads(pickle.dumps(convert(layer, activation="relu")))
    assert isinstance(converted, TaggedNorm)
    assert jax.tree.leaves(converted)[-1] == "stem"
    assert_trees_close(train(converted, state, X)[0], jax.nn.relu(train(layer, state, X)[0]))


def test_layers_that_cannot_be_converted_are_named():
    model = {
        "doubled": make_layer(layer_class=DoubledNorm)[0],
        "handwritten": HandwrittenNorm(eqx.nn.StateIndex(jnp.zeros(3))),
        "plain": make_layer()[0],
    }
    with pytest.warns(UserWarning, match="jaxbn does not run doubled, handwritten"):
        assert type(convert(model, where="plain", frozen=True)["doubled"]) is DoubledNorm
    with pytest.raises(ValueError, match=r"cannot take effect in doubled\..*jaxbn\.equinox\."):
        convert(model, where="d*", frozen=True)


@pytest.mark.parametrize(
    ("error_type", "pattern", "call_fn"),
    [
        (TypeError, "model must be an equinox.Module", lambda *_: convert(eqx.nn.BatchNorm)),
        (TypeError, "'axis' is not an option", lambda layer, _: convert(layer, axis=1)),
        (
            ValueError,
            "momentum must be between",
            lambda *_: make_layer("ema", 3, BatchNorm, momentum=2),
        ),
        (ValueError, "selects no batch norm", lambda layer, _: convert(layer, where="bn")),
        (
            ValueError,
            "ghost_size=2 needs mode='batch', but layers/1 has mode='ema'",
            lambda *_: convert(make_network("ema")[0], ghost_size=2),
        ),
        (TypeError, "'masks' is not an option", lambda layer, state: layer(X[0], state, masks=1)),
        (NameError, "axis_name='batch' is unbound", lambda layer, state: layer(X[0], state)),
        (ValueError, r"one example.*\(8, 3\)", lambda layer, state: layer(X, state)),
    ],
)
def test_bad_input_is_named(error_type, pattern, call_fn):
    with pytest.raises(error_type, match=pattern):
        call_fn(*make_layer(layer_class=BatchNorm))
