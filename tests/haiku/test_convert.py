"""`jaxbn.haiku.convert` and `BatchNorm`, against Haiku's own layer."""

from functools import partial

import haiku as hk
import jax
import jax.numpy as jnp
import jmp
import numpy as np
import pytest

import jaxbn
from jaxbn.haiku import BatchNorm, convert
from tests.support import reference
from tests.support.haiku_models import (
    IMAGES,
    ForkedNorm,
    make_model,
    read_statistics,
    run_layer,
    run_network,
)
from tests.support.reference import assert_trees_close, assert_trees_equal, sample_normal

X, KEY = sample_normal((8, 3), 0, 1, 2), jax.random.key(0)
UNIT = jaxbn.init(3)[0]


@pytest.fixture(scope="module")
def haiku_layer():
    return make_model(run_layer, X)


@pytest.fixture(scope="module")
def converted_layer():
    return make_model(convert(run_layer), X)


def run_sgd(model, wrap_fn=lambda loss_fn: loss_fn):
    def compute_loss(params, state, x):
        y, state = model.train(params, state, x)
        return ((y - sample_normal(y.shape, 9)) ** 2).mean(), state

    params, state = model.params, model.state
    compute_gradients = jax.jit(jax.grad(wrap_fn(compute_loss), has_aux=True))
    for x in IMAGES:
        gradients, state = compute_gradients(params, state, x)
        params = jax.tree.map(lambda p, g: p - 0.3 * g, params, gradients)
    return params, state, model.infer(params, state, IMAGES[0])[0]


def run_both_modes(forward_fn, x):
    """Returns the initial variables, a training call's results, and the inference after it."""
    train, infer, params, state = make_model(forward_fn, x)
    params = jax.tree.map(lambda array: array + sample_normal(array.shape, 1), params)
    y, new_state = train(params, state, x * x)
    return params, state, y, new_state, infer(params, new_state, x)


def assert_same_variables(actual, expected):
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    assert_trees_close(actual, expected, 3e-5, floor=1)


def test_trains_to_the_same_weights_and_state():
    expected = run_sgd(make_model(run_network, IMAGES[0]))
    converted = make_model(convert(run_network), IMAGES[0])
    assert_same_variables(run_sgd(converted), expected)
    assert_same_variables(run_sgd(converted, jaxbn.fuse), expected)
    own = make_model(partial(run_network, layer_class=BatchNorm), IMAGES[0])
    assert_same_variables(run_sgd(own), expected)


def test_explain_names_layers_as_where_does():
    for forward_fn in (run_network, convert(run_network, where="head/~/bn", epsilon=0.1)):
        _, infer, params, state = make_model(forward_fn, IMAGES[0])
        rows = jaxbn.fuse(infer).explain(params, state, IMAGES[0]).rows
        assert [row.scope for row in rows] == ["backbone/~/bn", "head/~/bn"]
    train = make_model(convert(run_network), IMAGES[0]).train
    rows = jaxbn.fuse(train).explain(params, state, IMAGES[0]).rows
    assert [row.scope for row in rows] == ["backbone/~/bn", "head/~/bn"]
    assert rows[0].done == ("ReLU",)


def test_averages_are_debiased_over_a_long_run():
    forward_fn, batches = partial(run_layer, decay_rate=0.99), sample_normal((64, 8, 3), 0, 3, 2)

    def run_steps(forward_fn):
        train, _, params, state = make_model(forward_fn, X)
        return jax.lax.scan(lambda state, x: train(params, state, x)[::-1], state, batches)

    assert_same_variables(run_steps(convert(forward_fn)), run_steps(forward_fn))


@pytest.mark.parametrize(
    "options",
    [
        {"data_format": "NCHW", "create_offset": False},
        {"axis": [0, 2], "create_scale": False},
        {"axis": [0, -2], "scale_init": hk.initializers.RandomNormal(), "eps": 0.1},
        {"axis": [0, 1, 2, 3]},
    ],
)
def test_constructor_arguments_match(options):
    forward_fn = partial(run_layer, **options)
    assert_same_variables(
        *(run_both_modes(f, IMAGES[0]) for f in (convert(forward_fn), forward_fn))
    )


@pytest.mark.parametrize("shape", [(3,), (8, 3)], ids=["per_channel", "conditional"])
def test_scale_and_offset_arguments_match(shape):
    def forward_fn(x, is_training):
        layer = hk.BatchNorm(False, False, 0.9)
        return layer(x, is_training, scale=sample_normal(shape), offset=2.0)

    expected = run_both_modes(lambda x, is_training: jax.nn.relu(forward_fn(x, is_training)), X)
    assert_same_variables(run_both_modes(convert(forward_fn, activation="relu"), X), expected)


def test_local_statistics_need_no_state():
    net = hk.transform(convert(lambda x: hk.BatchNorm(False, False, 0.9)(x, False, True)))
    assert_trees_close(net.apply({}, None, X), reference.batch_norm(*jaxbn.init(3), X).y)


def run_in_scan(x, is_training):
    layer = hk.BatchNorm(True, True, 0.9)
    return hk.scan(lambda x, _: (jnp.sin(layer(x, is_training)), None), x, None, length=3)[0]


def run_in_vmap(x, is_training):
    forward_fn = partial(run_layer, is_training=is_training, cross_replica_axis="shards")
    return hk.vmap(forward_fn, axis_name="shards", split_rng=False)(x.reshape(2, 4, 3))


def run_in_remat(x, is_training):
    return hk.remat(partial(run_layer, is_training=is_training))(x)


def run_in_lift(x, is_training):
    inner = hk.transform_with_state(run_layer)
    init_fn, updater = hk.lift_with_state(inner.init, name="lifted")
    y, state = inner.apply(*init_fn(None, x, True), None, x, is_training)
    updater.update(state)
    return y


@pytest.mark.parametrize("forward_fn", [run_in_scan, run_in_vmap, run_in_remat, run_in_lift])
def test_haiku_transformations_reach_the_converted_layer(forward_fn):
    # The option shows that the layer is converted.
    def run_with_relu(x, is_training):
        def add_relu(method, args, kwargs, context):
            is_norm = context.orig_class is hk.BatchNorm and context.method_name == "__call__"
            return jax.nn.relu(method(*args, **kwargs)) if is_norm else method(*args, **kwargs)

        with hk.intercept_methods(add_relu):
            return forward_fn(x, is_training)

    actual = run_both_modes(convert(forward_fn, activation="relu"), X)
    assert_same_variables(actual, run_both_modes(run_with_relu, X))


def test_cross_replica_groups_match_under_pmap():
    groups = {"cross_replica_axis": "devices", "cross_replica_axis_index_groups": [[0, 2], [1, 3]]}
    forward_fn = partial(run_layer, **groups)
    converted = make_model(convert(forward_fn), X)  # Its `init` needs no named axis.
    haiku_train = partial(hk.transform_with_state(forward_fn).apply, is_training=True)

    def run_on_devices(step_fn):
        return jax.pmap(step_fn, axis_name="devices")(X.reshape(4, 2, 3))

    actual = run_on_devices(partial(converted.train, converted.params, converted.state))
    expected = run_on_devices(partial(haiku_train, converted.params, converted.state, None))
    assert_trees_close(actual, expected, 1e-4)


@pytest.mark.parametrize(("offset", "dtype"), [(10001, jnp.float32), (300, jnp.float16)])
def test_a_large_mean_is_exact(offset, dtype):
    x = (offset + jnp.arange(4.0)[:, None]).astype(dtype)
    train, infer, params, state = make_model(convert(run_layer), x)
    y, state = train(params, state, x)
    assert y.dtype == params["bn"]["scale"].dtype == dtype
    assert_trees_close(read_statistics(state), (offset + 1.5, 1.25))
    assert_trees_close((y[0, 0], infer(params, state, x)[0][0, 0]), (-1.34164,) * 2, 1e-3)


def test_a_mixed_precision_policy_applies_and_the_average_does_not_stall():
    policy = jmp.get_policy("params=float32,compute=bfloat16,output=bfloat16")

    def forward_fn(x, is_training):
        with hk.mixed_precision.push_policy(hk.BatchNorm, policy):
            return run_layer(x, is_training, decay_rate=0.999)

    x = jnp.array([[9.0], [11.0]])
    train, _, params, state = make_model(convert(forward_fn), x)
    state, y = jax.lax.scan(lambda state, _: train(params, state, x)[::-1], state, length=1000)
    assert (params["bn"]["scale"].dtype, y.dtype) == (jnp.float32, jnp.bfloat16)
    assert_trees_close(read_statistics(state), (10, 1), 1e-4)


def test_a_bad_batch_leaves_its_channel_unchanged(haiku_layer, converted_layer):
    train, _, params, state = haiku_layer
    _, state = train(params, state, X)
    y, new = converted_layer.train(params, state, (2 * X).at[0, 1].set(jnp.inf))
    assert np.isnan(y[:, 1]).all()
    expected = np.array(read_statistics(train(params, state, 2 * X)[1]))
    expected[:, 1] = np.array(read_statistics(state))[:, 1]
    assert_trees_close(np.array(read_statistics(new)), expected)
    assert np.isfinite(read_statistics(train(params, new, X)[1])).all()


def test_a_nan_state_recovers(haiku_layer, converted_layer):
    train, _, params, state = haiku_layer
    _, state = converted_layer.train(params, train(params, state, X * jnp.nan)[1], X)
    assert_trees_close(read_statistics(state), (X.mean(0), X.var(0)))


@pytest.mark.parametrize(
    "options",
    [
        {"ghost_size": 4, "unbiased": True, "momentum": 0.5},
        {"renorm": jaxbn.Renorm(2, 1), "activation": "relu"},
        {"training": False, "adapt": 0.3},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_match_the_reference(options, haiku_layer):
    train, _, params, state = haiku_layer
    for _ in range(150):
        _, state = train(params, state, 3 * X)
    layer_options = {name: value for name, value in options.items() if name != "training"}
    model = make_model(partial(run_layer, layer_class=BatchNorm, **layer_options), X[:1])
    y, new = (model.train if options.get("training", True) else model.infer)(params, state, X)
    old = jaxbn.State(*read_statistics(state))
    expected = reference.batch_norm(UNIT, old, X, **{"momentum": 0.9} | options)
    assert_trees_close((y, read_statistics(new)), (expected.y, expected.mean, expected.var))


def test_schedules_follow_the_counter_and_renorm_skips_the_first_step(haiku_layer):
    schedules = {"momentum": jaxbn.cumulative_momentum, "renorm": lambda step: jaxbn.Renorm()}
    train, _, params, state = make_model(convert(run_layer, **schedules), X)
    y, state = train(params, state, X)
    assert_trees_close(y, haiku_layer.train(params, haiku_layer.state, X)[0])
    for factor in (2, 6):
        _, state = train(params, state, factor * X)
    assert_trees_close(read_statistics(state), (3 * X.mean(0), 41 / 3 * X.var(0)))


def test_a_call_takes_a_mask_and_a_residual():
    valid = np.arange(8)[:, None] < 5

    def forward_fn(x, is_training):
        return BatchNorm(True, True, 0.9)(x, is_training, mask=valid, residual=2 * x)

    train, _, params, state = make_model(forward_fn, X)
    expected = reference.batch_norm(*jaxbn.init(3), X, mask=valid, residual=2 * X)
    assert_trees_close(train(params, state, X)[0], expected.y)


def test_where_freezes_one_layer_and_the_outer_conversion_wins():
    forward_fn = convert(convert(run_network, frozen=True), where="head/*", frozen=False)
    expected = run_both_modes(partial(run_network, is_backbone_frozen=True), IMAGES[0])
    assert_same_variables(run_both_modes(forward_fn, IMAGES[0]), expected)


def test_multi_transform_converts_each_function():
    def make_functions():
        layer = hk.BatchNorm(False, False, 0.9)
        return partial(layer, is_training=True), (lambda x: layer(x, True),)

    net = hk.multi_transform_with_state(convert(make_functions, activation="relu"))
    y, _ = net.apply[0](*net.init(KEY, X), None, X)
    assert_trees_close(y, reference.batch_norm(*jaxbn.init(3), X, activation="relu").y)


def test_the_models_own_interceptors_and_overrides_still_run():
    """This fails if `replace_method` stops working."""

    class DoubledNorm(hk.BatchNorm):
        def __call__(self, x, is_training):
            return 2 * super().__call__(x, is_training)

    def negate_input(method, args, kwargs, context):
        is_norm = context.orig_class is hk.BatchNorm and context.method_name == "__call__"
        return method(-args[0], *args[1:], **kwargs) if is_norm else method(*args, **kwargs)

    def forward_fn(x, is_training):
        with hk.intercept_methods(negate_input):
            return run_layer(x, is_training, DoubledNorm)

    train, _, params, state = make_model(convert(forward_fn, activation="relu"), X)
    expected = 2 * reference.batch_norm(*jaxbn.init(3), -X, activation="relu").y
    assert_trees_close(train(params, state, X)[0], expected)


def test_a_summary_lists_the_converted_layer():
    net = hk.transform_with_state(convert(partial(run_layer, is_training=True)))
    assert "scale: f32[1,3]" in hk.experimental.tabulate(net)(X)


class UndebiasedNorm(hk.BatchNorm):
    def __init__(self, **options):
        super().__init__(**options)
        self.mean_ema.zero_debias = self.var_ema.zero_debias = False


@pytest.mark.parametrize("layer_class", [ForkedNorm, UndebiasedNorm])
def test_layers_that_cannot_be_converted_are_named(layer_class):
    forward_fn = partial(run_layer, layer_class=layer_class)
    with pytest.warns(UserWarning, match=r"jaxbn does not run bn\."):
        actual = run_both_modes(convert(forward_fn), X)
    assert_trees_equal(actual, run_both_modes(forward_fn, X))
    with pytest.raises(ValueError, match=r"cannot take effect in bn\..*jaxbn\.haiku\."):
        make_model(convert(forward_fn, frozen=True), X)


def test_where_may_select_a_layer_that_only_training_calls():
    def forward_fn(x, is_training):
        return run_layer(x, True) if is_training else x

    _, infer, params, state = make_model(convert(forward_fn, where="bn", unbiased=True), X)
    assert_trees_equal(infer(params, state, X)[0], X)


def run_with_two_scales(x, is_training):
    return BatchNorm(True, True, 0.9)(x, is_training, scale=x)


@pytest.mark.parametrize(
    ("error_type", "pattern", "make_forward_fn"),
    [
        (TypeError, "before the transform", lambda: convert(hk.transform_with_state(run_layer))),
        (TypeError, "'axis' is not an option", lambda: convert(run_layer, axis=1)),
        (ValueError, "decay_rate must be", lambda: convert(partial(run_layer, decay_rate=2))),
        (ValueError, "selects no batch norm.*has bn", lambda: convert(run_layer, where="head")),
        (ValueError, "inside hk.lift", lambda: convert(run_in_lift, where="lifted/*")),
        (ValueError, "scale must be None", lambda: run_with_two_scales),
    ],
)
def test_bad_input_is_named(error_type, pattern, make_forward_fn):
    with pytest.raises(error_type, match=pattern):
        make_model(make_forward_fn(), X)
