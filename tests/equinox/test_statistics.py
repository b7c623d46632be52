"""`jaxbn.reestimate` and `jaxbn.diagnose` on Equinox models."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbn
from jaxbn.equinox import convert
from tests.support.equinox_models import (
    IMAGES,
    MODES,
    apply_at_inference,
    apply_model,
    build_network,
    make_layer,
    make_network,
    read_statistics,
    train,
)
from tests.support.reference import assert_trees_close, assert_trees_equal, sample_normal

X, PATHS = IMAGES[0], {"layers/1", "layers/4"}


def compute_moments(x):
    """Returns Algorithm 2's result for one batch, with the channels on axis 1."""
    values = np.moveaxis(np.asarray(x, np.float64), 1, 0).reshape(x.shape[1], -1)
    return values.mean(1), values.var(1, ddof=1)


def compute_network_moments(model, frozen_statistics=None):
    """Returns the moments at both norms of `build_network`. The first one may be frozen."""
    hidden = np.asarray(jax.vmap(model.layers[0])(X))
    mean, var = frozen_statistics or (hidden.mean((0, 2, 3)), hidden.var((0, 2, 3)))
    normalized = (hidden - mean[:, None, None]) / np.sqrt(var[:, None, None] + 1e-5)
    return compute_moments(hidden), compute_moments(jax.vmap(model.layers[3])(normalized.clip(0)))


def read_network_statistics(model, state):
    return tuple(read_statistics(model.layers[index], state) for index in (1, 4))


def get_paths(report, flag=None):
    return {row.path for row in report.rows if flag is None or flag in row.flags}


def freeze_first_norm(model):
    return eqx.tree_at(lambda model: model.layers[1].inference, model, True)


@pytest.mark.parametrize(
    ("mode", "apply_fn", "is_converted"),
    [
        ("batch", apply_at_inference, False),
        ("batch", apply_model, True),
        ("ema", apply_at_inference, True),
        ("ema", apply_model, False),
    ],
)
def test_reestimate_matches_algorithm_2(mode, apply_fn, is_converted):
    model, state = make_network(mode)
    variant = convert(model) if is_converted else model
    new = jaxbn.reestimate(apply_fn, variant, state, [X])
    assert_trees_close(read_network_statistics(model, new), compute_network_moments(model), floor=1)
    assert get_paths(jaxbn.diagnose(apply_fn, variant, state, [X]), "stale") == PATHS
    assert jaxbn.diagnose(apply_fn, variant, new, [X]).healthy


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("history", [[], [5 * X], [X * jnp.nan]], ids=["initial", "stale", "nan"])
def test_the_next_step_is_an_ordinary_moving_average_step(mode, history):
    layer, state = make_layer(mode)
    for x in history:
        _, state = train(layer, state, x)
    state = jaxbn.reestimate(apply_at_inference, layer, state, [X])
    (mean, var), x = compute_moments(X), 3 * IMAGES[1]
    expected = 0.9 * mean + 0.1 * x.mean((0, 2, 3)), 0.9 * var + 0.1 * x.var((0, 2, 3))
    for variant in (layer, convert(layer)):
        assert_trees_close(read_statistics(layer, train(variant, state, x)[1]), expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("source", ["inference", "training", "closure", "option", "keep_layers"])
def test_a_frozen_layer_keeps_its_state(mode, source):
    model, state = make_network(mode)
    _, state = train(model, state, 3 * X)
    frozen = freeze_first_norm(model)
    arrays, static = eqx.partition(frozen, eqx.is_array)
    apply_fn, params = {
        "inference": (apply_at_inference, frozen),
        "training": (apply_model, frozen),
        "closure": (lambda p, s, x: apply_at_inference(eqx.combine(p, static), s, x), arrays),
        "option": (apply_at_inference, convert(model, where="layers/1", frozen=True)),
        "keep_layers": (apply_at_inference, model),
    }[source]
    keep_layers = "layers/1" if source == "keep_layers" else None
    new = jaxbn.reestimate(apply_fn, params, state, [X], keep_layers=keep_layers)
    assert_trees_equal(new.substate(model.layers[1]), state.substate(model.layers[1]))
    expected = compute_network_moments(model, read_statistics(model.layers[1], state))[1]
    assert_trees_close(read_statistics(model.layers[4], new), expected, floor=1)


def test_a_model_that_is_wholly_at_inference_has_no_frozen_layer():
    model, state = make_network()
    report = jaxbn.diagnose(apply_model, eqx.nn.inference_mode(model), state, [X])
    assert (get_paths(report), get_paths(report, "frozen")) == (PATHS, set())


def test_unequal_counters_need_evidence_of_which_layers_train():
    model, state = make_network()
    _, state = train(freeze_first_norm(model), state, X)
    with pytest.raises(ValueError, match="layers/1 has trained for 0 steps and layers/4 for 1"):
        jaxbn.reestimate(apply_at_inference, eqx.nn.inference_mode(model), state, [X])
    new = jaxbn.reestimate(apply_model, model, state, [X])
    assert new.get(model.layers[1].batch_counter) == new.get(model.layers[4].batch_counter)


class Classifier(eqx.Module):
    backbone: eqx.nn.Sequential

    def __call__(self, x, state):
        return self.backbone(x, state)


def test_paths_follow_the_model_after_surgery_and_without_make_with_state():
    model, state = make_network()
    direct = Classifier(build_network())
    for classifier, its_state in ((Classifier(model), state), (direct, eqx.nn.State(direct))):
        report = jaxbn.diagnose(apply_at_inference, classifier, its_state, [X])
        rows = jaxbn.fuse(apply_at_inference).explain(classifier, its_state, X).rows
        assert get_paths(report) == {row.scope for row in rows} == {f"backbone/{p}" for p in PATHS}


def test_two_models_with_equal_markers_have_their_own_paths_and_modes():
    layer, state = make_layer()
    models = {"critic": eqx.nn.inference_mode(layer), "generator": layer}

    def apply_both(models, states, x):
        return [apply_at_inference(models[name], states[name], x) for name in models]

    report = jaxbn.diagnose(apply_both, models, dict.fromkeys(models, state), [X])
    assert (get_paths(report), get_paths(report, "frozen")) == (set(models), {"critic"})


def test_dropout_is_off_and_no_mask_is_asked_for():
    layer, state = make_layer()
    model = eqx.nn.Sequential([eqx.nn.Dropout(0.5), layer])

    def apply_with_mask(model, state, x):
        return jnp.where(x[:, :1] > 1, apply_model(model, state, x)[0], 0)

    new = jaxbn.reestimate(apply_with_mask, model, state, [X])
    assert_trees_close(read_statistics(layer, new), compute_moments(X))


def test_ghost_batches_give_the_variance_within_them():
    layer, state = make_layer()
    new = jaxbn.reestimate(apply_model, convert(layer, ghost_size=2), state, [X])
    expected = np.mean([compute_moments(X[:2]), compute_moments(X[2:])], 0)
    assert_trees_close(np.array(read_statistics(layer, new)), expected)


def apply_members(apply_fn, layers, states, x):
    return eqx.filter_vmap(apply_fn)(layers, states, jnp.stack([x, 2 * x]))


def apply_members_inside(layers, states, x):
    def apply_to_example(x):
        return eqx.filter_vmap(lambda layer, *args: layer(*args, inference=True)[0])(
            layers, jnp.stack([x, 2 * x]), states
        )

    return jax.vmap(apply_to_example)(x)


def apply_members_in_scan(layers, states, x):
    arrays, static = eqx.partition((layers, states), eqx.is_array)

    def apply_to_example(x):
        def apply_member(x, member):
            layer, state = eqx.combine(member, static)
            return 2 * x, layer(x, state, inference=True)[0]

        return jax.lax.scan(apply_member, x, arrays)

    return jax.vmap(apply_to_example)(x)


def apply_members_in_pmap(layers, states, x):
    return eqx.filter_pmap(apply_model)(layers, states, jnp.stack([x, 2 * x]))


@pytest.mark.parametrize(
    ("mode", "apply_fn"),
    [
        ("batch", partial(apply_members, apply_model)),
        ("ema", partial(apply_members, apply_at_inference)),
        ("batch", apply_members_inside),
        ("batch", apply_members_in_scan),
        ("batch", apply_members_in_pmap),
    ],
)
def test_each_member_of_a_stack_gets_its_own_statistics(mode, apply_fn):
    layers, states = eqx.filter_vmap(lambda _: make_layer(mode))(jnp.arange(2))
    new = jaxbn.reestimate(apply_fn, layers, states, [X])
    for index in range(2):
        member = jax.tree.map(lambda array, index=index: array[index], new)
        assert_trees_close(read_statistics(layers, member), compute_moments((index + 1) * X))
    new = jaxbn.reestimate(apply_fn, layers, states, [X], keep_layers="[0]")
    assert_trees_equal(*(jax.tree.map(lambda array: array[0], tree) for tree in (new, states)))


def test_a_data_parallel_model_runs_inside_shard_map():
    layer, state = make_layer(axis_name=("device", "batch"), inference=True)
    mesh = jax.make_mesh((2,), ("device",), (jax.sharding.AxisType.Auto,))

    def apply_on_devices(layer, state, x):
        return jax.shard_map(
            lambda state, x: apply_model(layer, state, x)[0],
            mesh=mesh,
            in_specs=(jax.P(), jax.P("device")),
            out_specs=jax.P("device"),
        )(state, x)

    new = jaxbn.reestimate(apply_on_devices, layer, state, [X])
    assert_trees_close(read_statistics(layer, new), compute_moments(X))


def test_replicated_state_gets_the_cause_and_the_fix():
    layer, state = make_layer()
    replicated = jax.tree.map(lambda array: jnp.stack([array] * 2), state)
    with pytest.raises(ValueError, match="replicated for pmap, take one copy"):
        jaxbn.reestimate(apply_at_inference, layer, replicated, [X])
    networks = eqx.filter_vmap(lambda _: make_network())(jnp.arange(2))
    with pytest.raises(TypeError, match=r"leading axis of 2.*replicated for pmap"):
        jaxbn.reestimate(apply_at_inference, *networks, [X])


def test_a_model_that_is_not_mapped_over_a_batch_is_rejected():
    def apply_in_loop(layer, state, x):
        return jax.lax.map(lambda example: layer(example, state, inference=True)[0], x)

    for _ in range(2):  # The second call reuses the trace.
        with pytest.raises(ValueError, match="outside vmap"):
            jaxbn.reestimate(apply_in_loop, *make_layer(), [X])


class ForkedNorm(eqx.nn.BatchNorm):
    def __call__(self, x, state, *, key=None):
        mean, var = state.get(self.ema_state_index)
        return self.weight * (x - mean) / jnp.sqrt(var + self.eps), state


def test_a_layer_that_is_not_called_or_has_its_own_arithmetic_is_named():
    def build_model():
        linear = eqx.nn.Linear(3, 3, key=jax.random.key(0))
        norms = [cls(3, "batch", mode="ema") for cls in (eqx.nn.BatchNorm, ForkedNorm)]
        return eqx.nn.Sequential([linear, *norms])

    model, state = eqx.nn.make_with_state(build_model)()
    batches = [sample_normal((8, 3))]
    with pytest.raises(ValueError, match="cannot re-estimate the statistics in layers/2"):
        jaxbn.reestimate(apply_at_inference, model, state, batches)
    with pytest.raises(ValueError, match="no values to layers/2"):
        jaxbn.reestimate(lambda m, s, x: apply_at_inference(m[:2], s, x), model, state, batches)
    new = jaxbn.reestimate(apply_at_inference, model, state, batches, keep_layers="layers/2")
    assert_trees_equal(new.substate(model.layers[2]), state.substate(model.layers[2]))


class FunctionalNorm(eqx.Module):
    """Calls `jaxbn.batch_norm` on a `jaxbn.State` that it stores whole."""

    params: jaxbn.Params
    index: eqx.nn.StateIndex

    def __init__(self):
        self.params, statistics = jaxbn.init(3)
        self.index = eqx.nn.StateIndex(statistics)

    def __call__(self, x, state):
        old = state.get(self.index)
        y, new = jaxbn.batch_norm(self.params, old, x, training=True, axis=0, axis_name="batch")
        return y, state.set(self.index, new)


def test_a_module_around_the_functional_layer_is_supported():
    model, state = eqx.nn.make_with_state(FunctionalNorm)()
    new = jaxbn.reestimate(apply_model, model, state, [X])
    assert_trees_close(new.get(model.index), compute_moments(X))
    assert get_paths(jaxbn.diagnose(apply_model, model, new, [X])) == {"index"}
