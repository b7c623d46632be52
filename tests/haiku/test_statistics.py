"""`jaxbn.reestimate` and `jaxbn.diagnose` on Haiku models."""

from functools import partial

import haiku as hk
import jax
import jax.numpy as jnp
import jmp
import numpy as np
import pytest

import jaxbn
from jaxbn.haiku import convert
from tests.support.haiku_models import (
    IMAGES,
    ForkedNorm,
    make_model,
    read_statistics,
    run_layer,
    run_network,
)
from tests.support.reference import assert_trees_close, assert_trees_equal, sample_normal

X, IMAGE_BATCH = sample_normal((16, 3), 0, 3, 2), IMAGES[0]
BACKBONE, HEAD = "backbone/~/bn", "head/~/bn"


@pytest.fixture(scope="module")
def haiku_layer():
    return make_model(run_layer, X)


def compute_moments(x):
    values = np.asarray(x, np.float64).reshape(-1, x.shape[-1])
    return values.mean(0), values.var(0, ddof=1)


def compute_network_moments(params, frozen_statistics=None):
    """Returns the moments at both norms of `run_network`. The first one may be frozen."""
    hidden = np.asarray(IMAGE_BATCH) @ params["backbone/conv2_d"]["w"][0, 0]
    mean, var = frozen_statistics or (hidden.mean((0, 1, 2)), hidden.var((0, 1, 2)))
    normalized = ((hidden - mean) / np.sqrt(var + 1e-5)).clip(0)
    return compute_moments(hidden), compute_moments(normalized @ params["head/conv2_d"]["w"][0, 0])


def select_layer(state, path):
    return {name: values for name, values in state.items() if name.startswith(path)}


@pytest.mark.parametrize("forward_fn", [run_network, convert(run_network)], ids=["haiku", "jaxbn"])
@pytest.mark.parametrize("mode", ["train", "infer"])
def test_reestimate_matches_algorithm_2(forward_fn, mode):
    model = make_model(forward_fn, 5 * IMAGE_BATCH)
    arguments = getattr(model, mode), model.params
    new = jaxbn.reestimate(*arguments, model.state, [IMAGE_BATCH])
    assert jax.tree.map(jax.typeof, new) == jax.tree.map(jax.typeof, model.state)
    actual = read_statistics(new, BACKBONE), read_statistics(new, HEAD)
    assert_trees_close(actual, compute_network_moments(model.params), floor=1)
    report = jaxbn.diagnose(*arguments, model.state, [IMAGE_BATCH])
    assert ({row.path for row in report.rows}, report.healthy) == ({BACKBONE, HEAD}, False)
    assert jaxbn.diagnose(*arguments, new, [IMAGE_BATCH]).healthy


@pytest.mark.parametrize("history", ["initial", "nan", "imported"])
def test_the_next_step_is_an_ordinary_moving_average_step(history, haiku_layer):
    train, infer, params, state = haiku_layer
    if history == "nan":
        _, state = train(params, state, X * jnp.nan)
    elif history == "imported":  # `hidden` stays 0.
        state = {name: values | {"counter": jnp.int32(1000)} for name, values in state.items()}
    state = jaxbn.reestimate(infer, params, state, [X])
    (mean, var), x = compute_moments(X), X * X
    expected = 0.9 * mean + 0.1 * x.mean(0), 0.9 * var + 0.1 * x.var(0)
    assert_trees_close(read_statistics(train(params, state, x)[1]), expected)


@pytest.mark.parametrize("source", ["training", "option", "keep_layers"])
def test_a_frozen_layer_keeps_its_state(source):
    forward_fn = partial(run_network, is_backbone_frozen=True)
    train, infer, params, state = make_model(forward_fn, 3 * IMAGE_BATCH)
    _, state = train(params, state, IMAGE_BATCH)
    apply_fn, keep_layers = (infer, "backbone/*") if source == "keep_layers" else (train, None)
    if source == "option":
        apply_fn = make_model(convert(run_network, where=BACKBONE, frozen=True), IMAGE_BATCH).infer
    new = jaxbn.reestimate(apply_fn, params, state, [IMAGE_BATCH], keep_layers=keep_layers)
    assert_trees_equal(select_layer(new, BACKBONE), select_layer(state, BACKBONE))
    expected = compute_network_moments(params, read_statistics(state, BACKBONE))[1]
    assert_trees_close(read_statistics(new, HEAD), expected, floor=1)
    with pytest.raises(ValueError, match=f"{BACKBONE} has trained for 0 steps and {HEAD} for 1"):
        jaxbn.reestimate(infer, params, state, [IMAGE_BATCH])


def test_dropout_is_off_and_no_mask_is_asked_for(haiku_layer):
    def forward_fn(x, is_training):
        y = run_layer(hk.dropout(rng=jax.random.key(0), rate=0.5, x=x), is_training)
        return jnp.where(x[:, :1] > 3, y, 0)

    train, _, params, state = make_model(forward_fn, X)
    new = jaxbn.reestimate(train, params, state, [X])
    assert_trees_close(read_statistics(new), compute_moments(X))


def test_a_policy_and_haiku_transformations_are_followed():
    def forward_fn(x, is_training):
        layer = hk.BatchNorm(False, False, 0.9, name="bn")
        with hk.mixed_precision.push_policy(hk.BatchNorm, jmp.get_policy("bfloat16")):
            step_fn = hk.remat(lambda _, x: (None, layer(x, is_training, scale=x)))
            return hk.scan(step_fn, None, jnp.stack([x, 3 * x]))

    x = X.astype(jnp.bfloat16).astype(jnp.float32).round()
    train, _, params, state = make_model(convert(forward_fn), x)
    mean, var = compute_moments(x)
    new = jaxbn.reestimate(train, params, state, [x])
    assert_trees_close(read_statistics(new), (2 * mean, 5 * var))


@pytest.mark.parametrize("map_fn", [jax.vmap, jax.pmap])
def test_each_member_of_a_stack_gets_its_own_statistics(map_fn, haiku_layer):
    train, _, *variables = haiku_layer
    params, states = jax.tree.map(lambda array: jnp.stack([array] * 2), variables)

    def apply_members(params, states, x):
        return map_fn(train)(params, states, jnp.stack([x, 2 * x]))

    new = jaxbn.reestimate(apply_members, params, states, [X])
    expected = np.stack([compute_moments(X), compute_moments(2 * X)], 1)
    assert_trees_close(np.array(read_statistics(new)), expected)
    new = jaxbn.reestimate(apply_members, params, states, [X], keep_layers="bn[0]")
    assert_trees_equal(*(jax.tree.map(lambda array: array[0], tree) for tree in (new, states)))
    for unmapped_params in (params, variables[0]):
        with pytest.raises(ValueError, match="replicated for pmap, take one copy"):
            jaxbn.reestimate(train, unmapped_params, states, [X])


def test_replicas_that_share_statistics_remain_equal():
    model = make_model(convert(partial(run_layer, cross_replica_axis="devices")), X)
    params, states = jax.tree.map(lambda array: jnp.stack([array] * 2), model[2:])
    apply_fn = jax.pmap(model.train, axis_name="devices")
    new = jaxbn.reestimate(apply_fn, params, states, [X.reshape(2, 8, 3)])
    assert_trees_close(np.array(read_statistics(new)), np.stack([compute_moments(X)] * 2, 1))


def test_a_layer_that_is_not_called_or_has_its_own_arithmetic_is_named():
    def forward_fn(x, is_training):
        x = run_layer(hk.Linear(3)(x), is_training)
        if is_training:
            hk.BatchNorm(True, True, 0.9, name="auxiliary")(x, True)
        return ForkedNorm(False, False, 0.9, name="fork")(x, is_training)

    _, infer, params, state = make_model(forward_fn, X)
    reestimate = partial(jaxbn.reestimate, infer, params, state, [X])
    with pytest.raises(ValueError, match=r"cannot re-estimate the statistics in fork\."):
        reestimate(keep_layers="auxiliary")
    with pytest.raises(ValueError, match=r"no values to auxiliary\."):
        reestimate(keep_layers="fork")
    new = reestimate(keep_layers=["auxiliary", "fork"])
    assert_trees_equal(select_layer(new, "fork"), select_layer(state, "fork"))


def test_a_module_around_the_functional_layer_is_supported():
    def forward_fn(x, is_training):
        params, initial_state = jaxbn.init(3)
        old = hk.get_state("statistics", (), init=lambda *_: initial_state)
        y, new = jaxbn.batch_norm(params, old, x, training=is_training)
        hk.set_state("statistics", new)
        return y

    train, _, params, state = make_model(forward_fn, X)
    assert_trees_close(jaxbn.reestimate(train, params, state, [X]), compute_moments(X))
