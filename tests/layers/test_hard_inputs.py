"""Numerically difficult inputs: large means, constant channels, non-finite values, masks."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxbn
from tests.support import reference
from tests.support.reference import (
    assert_matches_reference,
    assert_trees_close,
    assert_trees_equal,
    make_layer,
    sample_normal,
)

pytestmark = [pytest.mark.optimized, pytest.mark.usefixtures("strict")]
PARAMS, INITIAL_STATE = jaxbn.init(1)


def make_column(*values, dtype=jnp.float32):
    return jax.device_put(np.array(values, dtype)[:, None])


def train_layer(x, state=INITIAL_STATE, **options):
    return jaxbn.batch_norm(PARAMS, state, x, training=True, **options)


run_jitted_step = jax.jit(reference.run_train_step, static_argnames=("training", "activation"))


def get_first_rows(results):
    return {name: np.asarray(value)[:3] for name, value in results.items()}


@pytest.fixture(params=["one device", "sharded"])
def put_on_devices(request):
    """Puts x on one device or shards it. Sharded inputs use a different reduction."""
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu"))
    sharded = NamedSharding(mesh, PartitionSpec("data"))
    return lambda x: jax.device_put(x, sharded if request.param == "sharded" else None)


def test_mean_far_from_zero(put_on_devices):
    y, state = train_layer(put_on_devices(make_column(10001, 10002, 10003, 10004)), momentum=0)
    assert_trees_close((y[0], state.var), (-1.341635, 1.25), 1e-6)


@pytest.mark.parametrize(("mean", "std"), [(1e4, 1), (-1e7, 2), (1e15, 1e9), (1, 1e-6)])
def test_mean_far_from_zero_with_gradients(put_on_devices, mean, std):
    assert_matches_reference(
        *make_layer(3), put_on_devices(sample_normal((400, 3), 0, mean, std)), momentum=0.0
    )


@pytest.mark.parametrize("batch_size", [100, 100_004])
@pytest.mark.parametrize("masked", [False, True])
def test_constant_channels_give_exactly_zero(put_on_devices, batch_size, masked):
    values = np.float32([1e10, 0.1, -12345678, 0, 1e-20, 3.3e20, -3e38, 999.9])
    mask = np.arange(batch_size) % 7 > 1 if masked else None
    x = put_on_devices(np.tile(values, (batch_size, 1)))
    y, state = jaxbn.batch_norm(*jaxbn.init(8), x, training=True, momentum=0, mask=mask)
    assert not np.asarray(y).any()
    assert_trees_equal(state, (values, np.zeros(8, np.float32)))


@pytest.mark.parametrize(("value", "batch_size"), [(1e10, 1000), (1.23e8, 2000), (1.7e9, 100_000)])
def test_a_channel_that_is_one_ulp_from_constant(put_on_devices, value, batch_size):
    x = np.full((batch_size, 1), value, np.float32)
    x[-1] = np.nextafter(x[-1], np.float32(np.inf))
    assert_trees_close(
        train_layer(put_on_devices(x))[0], reference.batch_norm(PARAMS, INITIAL_STATE, x).y, 1e-4
    )


def test_gradient_does_not_underflow_at_huge_std():
    x, dy = sample_normal((32, 1), 0, 0, 1e16), sample_normal((32, 1), 1)
    expected = reference.batch_norm(PARAMS, INITIAL_STATE, x, dy).dx * 1e16
    assert_trees_close(
        reference.run_train_step(PARAMS, INITIAL_STATE, x, dy)["dx"] * 1e16, expected
    )
    assert_trees_close(jaxbn.backward(PARAMS, x, dy)[0] * 1e16, expected)


def test_a_constant_channel_has_the_right_gradient(put_on_devices):
    assert_matches_reference(*make_layer(2), put_on_devices(np.full((100, 2), 1e10, np.float32)))


def test_a_constant_channel_stays_exact_through_the_moving_average_and_inference():
    x, state = make_column(12345678, 12345678), INITIAL_STATE
    for step in range(30):
        _, state = train_layer(x, state, momentum=jaxbn.debiased_momentum(step))
    assert_trees_equal(state, (x[0], jnp.zeros(1)))
    assert not jaxbn.batch_norm(PARAMS, state, x, training=False)[0].any()


@pytest.mark.parametrize("kind", ["first outlier", "leading outliers", "sorted", "corner pixel"])
def test_accuracy_is_independent_of_value_order(kind):
    x = np.array(sample_normal((64, 24, 24, 2), 0, 1e3))
    if kind == "sorted":
        x = np.sort(x.reshape(-1, 2), 0).reshape(x.shape)
    else:
        outlier_indices = {
            "first outlier": (0, 0, 0),
            "leading outliers": np.s_[:2],
            "corner pixel": np.s_[:, 0, 0],
        }
        x[outlier_indices[kind]] = 1e6
    (params, state), dy = make_layer(2), sample_normal(x.shape, 1)
    results = reference.run_train_step(params, state, x, dy, momentum=0.0)
    expected = reference.batch_norm(params, state, x, dy, momentum=0.0)
    assert_trees_close(results, {name: getattr(expected, name) for name in results}, 2e-5)


def test_variance_is_accurate_for_millions_of_values():
    x = sample_normal((3_000_000, 2), 0, 100)
    assert_trees_close(
        train_layer(x[:, :1], momentum=0)[1].var, reference.to_float64(x[:, 0]).var(), 2e-6
    )


def test_half_precision():
    y, state = train_layer(make_column(300, 301, 302, 303, dtype=jnp.float16), momentum=0)
    assert y.dtype == jnp.float16
    assert_trees_close(y[0], -1.342, 1e-3)
    assert_trees_equal(state, (np.float32([301.5]), np.float32([1.25])))


def test_half_precision_squares_do_not_overflow():
    assert_trees_close(
        train_layer(make_column(-60000, 60000, dtype=jnp.float16))[0].ravel(), np.array([-1, 1])
    )


def test_inference_does_not_round_the_statistics():
    state = jaxbn.State(jnp.array([100.2]), jnp.array([0.01]))
    y, _ = jaxbn.batch_norm(PARAMS, state, make_column(100, dtype=jnp.bfloat16), training=False)
    assert_trees_close(y, -2.0, 1e-2)


@pytest.mark.usefixtures("x64")
def test_state_dtype_is_unchanged_by_scan_over_float64():
    batches = sample_normal((3, 4, 1), dtype=jnp.float64)
    state, y = jax.lax.scan(lambda state, x: train_layer(x, state)[::-1], INITIAL_STATE, batches)
    assert (state.mean.dtype, state.var.dtype, y.dtype) == (jnp.float32, jnp.float32, jnp.float64)


@pytest.mark.parametrize("padding_value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("training", [True, False])
def test_non_finite_padding_is_ignored(padding_value, training):
    (params, state), x, dy = (
        make_layer(1),
        make_column(1, 2, 3, padding_value),
        make_column(1, -2, 0.5, 0),
    )
    mask = np.array([1, 1, 1, 0])
    padded = jax.device_get(run_jitted_step(params, state, x, dy, training=training, mask=mask))
    assert padded["y"][3] == padded["dx"][3] == 0
    unpadded = run_jitted_step(params, state, x[:3], dy[:3], training=training)
    assert_trees_close(get_first_rows(padded), unpadded)


@jax.custom_vjp
def compute_cube(y):
    return y**3


compute_cube.defvjp(lambda y: (y**3, y), lambda y, dy: (3 * y**2 * dy,))


@pytest.mark.parametrize("padding_value", [np.nan, 1e20, 3e38])
@pytest.mark.parametrize("activation", ["relu", jax.nn.gelu, compute_cube])
def test_extreme_padding_is_ignored_with_residual_and_activation(padding_value, activation):
    x, dy, mask = make_column(1, 2, 3, padding_value), make_column(1, -2, 0.5, 0), np.arange(4) < 3
    run_step = partial(run_jitted_step, PARAMS, INITIAL_STATE, activation=activation)
    padded = jax.device_get(run_step(x, dy, residual=x, mask=mask))
    assert_trees_close(get_first_rows(padded), run_step(x[:3], dy[:3], residual=x[:3]))
    assert padded["dx"][3] == padded["dresidual"][3] == 0


def test_finite_input_produces_no_intermediate_nan():
    with jax.debug_nans(True), jax.disable_jit():
        for step, momentum in [(0, 0.0), (3, 1.0)]:
            state = train_layer(
                make_column(1, 3), momentum=jaxbn.debiased_momentum(step, momentum)
            )[1]
            assert_trees_close(state.mean, 2 / (step + 1))


def test_huge_finite_padding_stays_out_of_the_statistics():
    x, dy = make_column(1, 2, 3, 3e38), make_column(1, -2, 0.5, 0)
    run_step = partial(run_jitted_step, PARAMS, INITIAL_STATE, training=True)
    padded = run_step(x, dy, mask=np.int32([1, 1, 1, 0]))
    assert_trees_close(get_first_rows(padded), run_step(x[:3], dy[:3]))


@pytest.mark.parametrize("valid", [np.s_[-3:], np.s_[:, -1], np.s_[70, 2:]])
def test_few_valid_values_with_a_large_mean(put_on_devices, valid):
    mask = np.zeros((100, 5, 1), bool)
    mask[valid] = True
    x = np.where(mask, sample_normal((100, 5, 2), 0, 1e6), np.nan).astype(np.float32)
    (params, state), dy = make_layer(2), sample_normal(x.shape, 99, 0.5)
    results = run_jitted_step(params, state, put_on_devices(x), dy, mask=mask)
    expected = reference.batch_norm(params, state, x, dy, mask=mask)
    assert_trees_close(results, {name: getattr(expected, name) for name in results})


def test_no_valid_value_uses_the_running_statistics():
    (params, state), x = make_layer(2), sample_normal((4, 2))
    results = assert_matches_reference(params, state, x, mask=np.zeros((4, 1), bool))
    assert_trees_equal((results["mean"], results["var"]), state)
    assert_trees_close(results["y"], jaxbn.batch_norm(params, state, x, training=False)[0])


def test_one_valid_value_is_blended_into_the_running_statistics():
    y, state = train_layer(make_column(50, np.nan), mask=np.array([True, False]), unbiased=True)
    assert_trees_close((y[0], *state), (9.7567, 0.5, 25.74))


@pytest.mark.parametrize(
    ("valid", "options"),
    [
        ([0, 0, 1, 0], {"momentum": 0.7, "renorm": jaxbn.Renorm(1.1, 0.1)}),
        ([1, 0, 0, 1], {"momentum": 0.7, "ghost_size": 2}),
        ([1, 0, 1, 1], {"ghost_size": 2}),
    ],
)
def test_gradients_with_one_valid_value_match_reference(valid, options):
    assert_matches_reference(
        *make_layer(2), sample_normal((4, 2), 0, 3), mask=np.array(valid, bool)[:, None], **options
    )


@pytest.mark.parametrize("renorm", [None, jaxbn.Renorm()])
def test_invalid_state_is_reset_from_the_batch(renorm):
    state = jaxbn.State(jnp.array([np.nan, 0, np.inf, 5, 0]), jnp.array([np.inf, -1, 1, np.nan, 1]))
    x, params = make_column(1, 3).repeat(5, 1), jaxbn.init(5)[0]
    y, new = jaxbn.batch_norm(params, state, x, training=True, renorm=renorm)
    assert_trees_close((y[:, :4], new.mean[:4], new.var), (x[:, :4] - 2, 2, 1))
    assert_trees_close(new.mean[4], 0.02)
    assert_trees_equal(jaxbn.batch_norm(params, state, x, training=True, momentum=1)[1], state)
    for valid in ([0, 0], [1, 0]):
        assert np.isfinite(
            jaxbn.batch_norm(params, state, x, training=True, mask=np.array(valid))[0]
        ).all()
    assert_trees_close(
        jaxbn.batch_norm(params, state, x, training=False, adapt=0.5)[0][:, :4], x[:, :4] - 2
    )


@pytest.mark.parametrize(("mean", "momentum", "start"), [(1e6, 0.99, 0), (-1e4, 0.9999, -9990)])
def test_moving_average_converges_despite_rounding(mean, momentum, start):
    batches = sample_normal((1, 8, 1), 0, mean) + jnp.zeros((60_000 if start else 5_000, 1, 1))
    initial_state = jaxbn.State(jnp.float32([start]), jnp.ones(1))
    state, _ = jax.lax.scan(
        lambda s, x: (train_layer(x, s, momentum=momentum)[1], None), initial_state, batches
    )
    assert abs(state.mean[0] - reference.to_float64(batches[0]).mean()) <= np.spacing(
        np.float32(abs(mean))
    )


def test_a_large_variance_does_not_overflow_in_the_sum(put_on_devices):
    x = sample_normal((100_000, 1), 0, 0, 1e17)
    assert_trees_close(
        train_layer(put_on_devices(x), momentum=0)[1].var, reference.to_float64(x).var()
    )
    batches = np.split(np.asarray(x), 100)
    assert_trees_close(
        jaxbn.population_statistics(batches).var,
        np.var(reference.to_float64(batches), 1, ddof=1).mean(),
    )


def test_numeric_mask_matches_under_jit():
    def compute_mean(mask):
        return train_layer(make_column(0, 4, 9), mask=mask, momentum=0)[1].mean

    assert_trees_close(
        [f(jnp.array([0.25, 0.75, 0])) for f in (compute_mean, jax.jit(compute_mean))], [2, 2]
    )


@pytest.mark.parametrize("ghost_size", [None, 4])
def test_empty_batch_leaves_state_unchanged(ghost_size):
    (params, state), x = make_layer(2), jnp.zeros((0, 2))
    results = reference.run_train_step(params, state, x, x, ghost_size=ghost_size)
    assert_trees_equal((results["mean"], results["var"]), state)
    assert_trees_equal(results["dscale"], jnp.zeros(2))


@pytest.mark.parametrize("invalid_value", [np.inf, -np.inf, np.nan, 1e30])
@pytest.mark.parametrize(("row", "activation"), [(0, None), (63, "relu")])
def test_non_finite_moments_produce_nan_output_and_unchanged_state(invalid_value, row, activation):
    (params, state), x = jax.device_get(make_layer(2)), np.array(sample_normal((64, 2)))
    x[row, 0] = invalid_value
    y, new = jax.device_get(
        jaxbn.batch_norm(params, state, x, training=True, activation=activation)
    )
    assert np.isnan(y[:, 0]).all()
    assert np.isfinite(y[:, 1]).all()
    for before, after in zip(state, new, strict=True):
        assert after[0] == before[0]
        assert after[1] != before[1]


@pytest.mark.parametrize("momentum", [1.5, -0.5, np.nan])
def test_out_of_range_traced_momentum_leaves_state_unchanged(momentum):
    assert_trees_equal(
        jax.jit(lambda m: train_layer(make_column(1, 2), momentum=m)[1])(momentum), INITIAL_STATE
    )


@pytest.mark.parametrize(("shape", "axis"), [((2, 5, 3), -1), ((2, 3, 5), 1)])
def test_a_mask_without_the_feature_axis_masks_positions(shape, axis):
    (params, state), x = make_layer(3), sample_normal(shape)
    mask = np.arange(10).reshape(2, 5) % 3 > 0
    y, _ = jaxbn.batch_norm(params, state, x, training=True, axis=axis, mask=mask)
    assert_trees_close(
        y, reference.batch_norm(params, state, x, axis=axis, mask=np.expand_dims(mask, axis)).y
    )


def test_pytorch_conventions():
    assert_trees_close(
        train_layer(make_column(1, 2, 3, 4), momentum=1 - 0.1, unbiased=True)[1], (0.25, 1.066667)
    )
