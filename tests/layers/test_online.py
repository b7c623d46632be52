"""Online normalization, against its formulas in float64."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxbn
from tests.support import reference
from tests.support.reference import (
    assert_trees_close,
    assert_trees_equal,
    make_layer,
    sample_normal,
)

PARAMS, INITIAL_STATE = make_layer(3)[0], jaxbn.init_online(3)[1]


@partial(jax.jit, static_argnames=("axis", "axis_name"))
def run_train_step(state, x, dy, **options):
    def apply_fn(params, x):
        return jaxbn.online_norm(params, state, x, training=True, **options)

    y, pullback, new_state = jax.vjp(apply_fn, PARAMS, x, has_aux=True)
    return y, new_state, *pullback(dy)


def compute_reference_steps(batches, gradients, masks, momentum):
    """Yields `(y, dx)` for each step. Both averages are explicit weighted sums over past steps."""
    (scale, bias), batch_moments, sums, weights = (
        map(reference.to_float64, PARAMS),
        [],
        [],
        np.zeros(0),
    )
    for x, dy, mask in zip(map(reference.to_float64, batches), gradients, masks, strict=True):
        batch_moments.append((x[mask].mean(0), x[mask].var(0)))
        effective_count = (
            masks[: len(batch_moments)].sum(1) @ momentum ** np.arange(len(batch_moments))[::-1]
        )
        batch_weight = max(mask.sum() / effective_count, 1 - momentum)
        weights = np.append(weights * (1 - batch_weight), batch_weight)
        means, variances = np.swapaxes(batch_moments, 0, 1)
        mean = np.average(means, 0, weights)
        sigma = np.sqrt(np.average(variances + (means - mean) ** 2, 0, weights) + 1e-5)
        x_hat = (x - mean) / sigma
        sums.append(((dy * x_hat).sum(0), dy.sum(0)))
        if (
            mask.sum() / batch_weight > 16
            or (effective_count - mask.sum()) / momentum * (1 - momentum) > mask.sum() / 2
        ):
            dscale, dbias = np.average(sums[:-1], 0, 0.99 ** np.arange(len(sums) - 1)[::-1])
        else:  # During warm-up, the exact gradient of the blended statistics.
            dscale, dbias = np.array(sums[-1]) * batch_weight
        terms = mask[:, None] * (dbias + x_hat * dscale) / mask.sum()
        yield scale * x_hat + bias, scale / sigma * (dy - terms)


@pytest.mark.parametrize(("batch_size", "mean", "std"), [(1, 0, 1), (1, 300, 100), (5, -1, 1e-2)])
def test_output_and_gradient_match_reference_from_the_first_step(batch_size, mean, std, strict):
    batches, gradients = (
        np.asarray(sample_normal((20, batch_size, 3), *args)) for args in [(0, mean, std), (1, 0.5)]
    )
    masks, state = (
        (np.arange(20)[:, None] + np.arange(batch_size)) % 4 < (3 if batch_size > 1 else 4),
        INITIAL_STATE,
    )
    reference_steps = compute_reference_steps(batches, gradients, masks, 0.9)
    for x, dy, mask, expected in zip(batches, gradients, masks, reference_steps, strict=True):
        y, state, dparams, dx = run_train_step(state, x, dy, mask=mask[:, None], momentum=0.9)
        state = jaxbn.observe_gradients(state, dparams)
        assert_trees_close((y, dx), expected, 2e-4, floor=0.1)


@pytest.mark.parametrize("axis", [-1, 1])
def test_observing_the_current_gradients_reproduces_batch_norm(axis):
    # 18 values per channel end the warm-up in one step.
    x, dy = sample_normal((6, 3, 3), 0, 5, 2), sample_normal((6, 3, 3), 1, 1)
    expected = reference.batch_norm(PARAMS, jaxbn.init(3)[1], x, dy, axis=axis)
    state = jaxbn.observe_gradients(INITIAL_STATE, jaxbn.Params(expected.dscale, expected.dbias))
    y, _, dparams, dx = run_train_step(state, x, dy, axis=axis)
    assert_trees_close((y, dparams, dx), (expected.y, expected.dscale, expected.dbias, expected.dx))


def test_init_online_has_params_in_dtype_and_an_empty_float32_state():
    params, state = jaxbn.init_online(2, dtype=jnp.bfloat16)
    assert_trees_equal(params, (jnp.ones(2, jnp.bfloat16), jnp.zeros(2, jnp.bfloat16)))
    expected = dict.fromkeys(["mean", "filled", "dscale", "dbias"], np.zeros(2, np.float32))
    expected |= {"var": np.ones(2, np.float32), "loss_scale": np.float32(1)}
    expected |= dict.fromkeys(["observed", "unobserved"], np.float32(0))
    assert_trees_equal(state._asdict(), expected)


def test_epsilon_applies_in_training_and_inference():
    x = sample_normal((8, 3))
    expected = reference.batch_norm(PARAMS, jaxbn.init(3)[1], x, epsilon=0.5).y
    y, state, *_ = run_train_step(INITIAL_STATE, x, x, epsilon=0.5)
    assert_trees_close(y, expected)
    assert_trees_close(
        jaxbn.online_norm(PARAMS, state, x, training=False, epsilon=0.5)[0], expected
    )


def test_observe_gradients_averages_per_call_with_the_given_momentum():
    state, x = INITIAL_STATE, sample_normal((8, 3))
    for call_count, gradient in [(1, 3.0), (2, 12.0)]:
        for _ in range(call_count):
            state = run_train_step(state, x, x)[1]
        dparams = jaxbn.Params(jnp.full(3, gradient), jnp.full(3, -gradient))
        state = jaxbn.observe_gradients(state, dparams, momentum=0.5)
    expected = np.average([3 / 1, 12 / 2], weights=[0.5, 1])
    assert_trees_close((state.dscale, state.dbias), (expected, -expected))


def make_trained_state():
    state = INITIAL_STATE
    for seed in range(3):
        _, state, dparams, _ = run_train_step(
            state, sample_normal((8, 3), seed), sample_normal((8, 3), 9)
        )
        state = jaxbn.observe_gradients(state, dparams)
    return state


def test_non_finite_or_fully_masked_input_does_not_update_state():
    state = make_trained_state()
    y, new_state, dparams, _ = run_train_step(state, jnp.array([[np.inf, 5, 5]]), jnp.ones((1, 3)))
    assert np.isnan(y[0, 0])
    assert_trees_equal(jaxbn.observe_gradients(new_state, dparams), state)
    assert_trees_equal(
        run_train_step(state, jnp.ones((1, 3)), jnp.ones((1, 3)), mask=np.zeros((1, 1), bool))[1],
        state,
    )


def test_loss_scale_scales_the_gradient_averages():
    state, x, dy = make_trained_state(), sample_normal((8, 3), 5), sample_normal((8, 3), 6)
    unscaled, scaled = (jaxbn.observe_gradients(state, PARAMS, loss_scale=s) for s in (1, 1024))
    assert_trees_close(
        run_train_step(scaled, x, 1024 * dy)[3] / 1024, run_train_step(unscaled, x, dy)[3]
    )


def test_stale_averages_use_the_exact_gradient_and_are_diagnosed():
    def get_flags(state):
        model = partial(jaxbn.online_norm, training=True)
        return jaxbn.diagnose(model, PARAMS, state, [sample_normal((64, 3))]).rows[0].flags

    state, x, dy = make_trained_state(), sample_normal((1, 3), 5), sample_normal((1, 3), 6)
    assert "not observed" not in get_flags(INITIAL_STATE) + get_flags(state) + get_flags(
        run_train_step(state, x, dy)[1]
    )
    assert "not observed" in get_flags(run_train_step(INITIAL_STATE, x, dy)[1])
    for batch in np.asarray(sample_normal((150, 1, 3))):
        state = run_train_step(state, batch, dy)[1]
    assert "not observed" in get_flags(state)
    effective_count = 0.999 ** np.arange(154) @ np.array([1] * 151 + [8] * 3)
    assert_trees_close(
        run_train_step(state, x, dy)[3],
        reference.batch_norm(PARAMS, state, x, dy, momentum=1 - 1 / effective_count).dx,
    )
    assert "callback" not in run_train_step.lower(state, x, dy).as_text()


@pytest.mark.parametrize(("batch_size", "step_count"), [(1, 1), (1, 2), (1, 87), (8, 1), (8, 30)])
def test_inference_clips_outliers_to_the_training_bound(batch_size, step_count):
    """In training, the first feature is always 0 and the second has a tiny variance."""
    state, (scale, bias) = INITIAL_STATE, PARAMS
    for batch in np.asarray(sample_normal((step_count, batch_size, 3))) * np.float32([0, 1e-2, 1]):
        state = run_train_step(state, batch, batch)[1]
    x = np.tile(np.array(state.mean), (batch_size, 1))
    x[0] = 100, -100, 1e4
    inferred = jaxbn.online_norm(PARAMS, state, x[:1], training=False)[0]
    # One outlier in the next batch reaches √(n + rows − 1).
    training_x_hat = (run_train_step(state, x, x)[0][:1] - bias) / scale
    n = batch_size * (1 - 0.999**step_count) / 0.001
    assert_trees_close(
        (inferred - bias) / scale, training_x_hat * np.sqrt(n / (0.999 * n + batch_size - 1)), 1e-3
    )


def test_clipping_precedes_the_cast_and_propagates_non_finite_values():
    state = run_train_step(INITIAL_STATE, jnp.zeros((1, 3)), jnp.zeros((1, 3)))[1]
    x = jnp.float16([[1000, np.inf, np.nan]])
    y = jaxbn.online_norm(jaxbn.Params(None, None), state, x, training=False)[0]
    assert_trees_equal(y, jnp.float16([[1, np.inf, np.nan]]))


@pytest.mark.parametrize("make_state", [lambda: INITIAL_STATE, make_trained_state])
def test_sharded_training_matches_one_device(make_state):
    state, x, dy = make_state(), sample_normal((8, 3)), sample_normal((8, 3), 1)
    mesh = jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))
    batch_spec = jax.P("data")
    mapped_step = jax.shard_map(
        partial(run_train_step, axis_name="data"),
        mesh=mesh,
        in_specs=(jax.P(), batch_spec, batch_spec),
        out_specs=(batch_spec, jax.P(), jax.P(), batch_spec),
    )
    expected = run_train_step(state, x, dy)
    with jax.set_mesh(mesh):
        sharded = jax.device_put((x, dy), batch_spec)
        assert_trees_close(jax.jit(mapped_step)(state, *sharded), expected)
        assert_trees_close(run_train_step(state, *sharded), expected)


def test_inference_matches_batch_norm_and_folds():
    state, x, kernel = make_trained_state(), sample_normal((2, 3)), sample_normal((3, 3))
    expected = reference.batch_norm(PARAMS, state, x @ kernel, training=False).y
    fused = jaxbn.fuse(lambda x: jaxbn.online_norm(PARAMS, state, x @ kernel, training=False)[0])
    assert fused.explain(x).rows[0].done == ("folded once",)
    folded, bias = jaxbn.fold_into(kernel, None, PARAMS, jaxbn.State(state.mean, state.var))
    assert_trees_close((jax.jit(fused)(x), x @ folded + bias), (expected, expected))


def test_linen_and_nnx_layers_match_the_function():
    batches, dy = sample_normal((4, 1, 3), 0, 7), sample_normal((1, 3), 1)
    linen = nn.Sequential([jaxbn.linen.OnlineNorm(False)])
    variables = linen.init(jax.random.key(0), batches[0]) | {
        "params": {"layers_0": PARAMS._asdict()}
    }
    model, state = nnx.Sequential(jaxbn.nnx.OnlineNorm(3, rngs=nnx.Rngs(0))), INITIAL_STATE
    nnx.update(model.layers[0], PARAMS._asdict())

    def compute_loss(params, x):
        y, updates = linen.apply(variables | {"params": params}, x, mutable="batch_stats")
        return (y * dy).sum(), updates

    for x in batches:
        state = jaxbn.observe_gradients(*run_train_step(state, x, dy)[1:3])
        gradients, updates = jax.grad(compute_loss, has_aux=True)(variables["params"], x)
        variables |= jaxbn.linen.observe_gradients(updates, gradients)
        jaxbn.nnx.observe_gradients(model, nnx.grad(lambda m, x: (m(x) * dy).sum())(model, x))
    assert_trees_close(variables["batch_stats"], state._asdict())
    assert_trees_close(nnx.state(model, nnx.BatchStat), state._asdict())
    assert jaxbn.nnx.diagnose(model, list(batches))
    with pytest.raises(ValueError, match="no scale and bias at 'layers_0'"):
        jaxbn.linen.observe_gradients(variables, {"params": gradients})


@pytest.mark.parametrize("layer_module", [jaxbn.linen, jaxbn.nnx], ids=["linen", "nnx"])
def test_flax_layers_forward_every_option(layer_module):
    options = {"axis": 0, "momentum": 0.25, "epsilon": 0.5, "axis_name": "data"}
    x = sample_normal((2, 3, 4), 0, 7)  # (device, channel, batch)
    mask = np.array([[True, True, False, True]])
    params, state = jaxbn.init_online(3)
    state = state._replace(filled=jnp.full(3, -20.0))  # Momentum has no effect on an empty state.

    def apply_function(x):
        return jaxbn.online_norm(params, state, x, training=True, mask=mask, **options)

    def apply_layer(x):
        if layer_module is jaxbn.linen:
            variables = {"params": params._asdict(), "batch_stats": state._asdict()}
            layer = jaxbn.linen.OnlineNorm(False, **options)
            y, updates = layer.apply(variables, x, mask=mask, mutable="batch_stats")
            return y, jaxbn.OnlineState(**updates["batch_stats"])
        layer = jaxbn.nnx.OnlineNorm(3, rngs=nnx.Rngs(0), **options)
        nnx.update(layer, state._asdict())
        y = layer(x, mask=mask)
        return y, jaxbn.OnlineState(**nnx.to_pure_dict(nnx.state(layer, nnx.BatchStat)))

    actual, expected = (jax.vmap(fn, axis_name="data")(x) for fn in (apply_layer, apply_function))
    assert_trees_close(actual, expected)


def test_invalid_arguments_raise():
    with pytest.raises(TypeError, match=r"OnlineState, got State.*init_online"):
        jaxbn.online_norm(*jaxbn.init(3), sample_normal((1, 3)), training=True)
    with pytest.raises(ValueError, match="must have a scale and a bias"):
        jaxbn.online_norm(
            PARAMS._replace(bias=None), INITIAL_STATE, sample_normal((1, 3)), training=True
        )
    with pytest.raises(ValueError, match="this layer's own params"):
        jaxbn.observe_gradients(INITIAL_STATE, jaxbn.init(4)[0])
