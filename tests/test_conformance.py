"""The same tests on every adapter, against each library's own layer and float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbn
from tests.support.adapters import CHANNEL_COUNT, MOMENTUM, NETWORK_BUILDERS
from tests.support.population import compute_population, compute_two_layer_population
from tests.support.reference import (
    assert_trees_close,
    assert_trees_equal,
    sample_normal,
    to_float64,
)

BATCHES = [sample_normal((16, CHANNEL_COUNT), seed, 3, 2) for seed in range(3)]
X, TARGET = sample_normal((16, CHANNEL_COUNT), 8, 1), sample_normal((16, 2 * CHANNEL_COUNT), 9)
VARIANTS = {"own": None, "converted": {}, "frozen": {"frozen": True, "where": "backbone"}}

pytestmark = pytest.mark.parametrize("library", NETWORK_BUILDERS)


@functools.cache
def get_network(library, variant):
    return NETWORK_BUILDERS[library](VARIANTS[variant])


@functools.cache
def compile_step(library, variant, fused=False):
    """Returns a jitted SGD step, from `(params, state, x)` to `(params, state, y)`."""

    def loss_fn(params, state, x):
        y, state = get_network(library, variant).apply_fn(params, state, x, True)
        return jnp.mean((y - TARGET) ** 2), (state, y)

    def run_step(params, state, x):
        gradients, aux = jax.grad(jaxbn.fuse(loss_fn) if fused else loss_fn, has_aux=True)(
            params, state, x
        )
        return jax.tree.map(lambda p, g: p - 0.05 * g, params, gradients), *aux

    return jax.jit(run_step)


@functools.cache
def compile_inference(library, variant):
    apply_fn = get_network(library, variant).apply_fn
    return jax.jit(lambda params, state: apply_fn(params, state, X, False)[0])


def train_network(library, variant, fused=False):
    _, params, state, *_ = get_network(library, variant)
    for x in BATCHES:
        params, state, _ = compile_step(library, variant, fused)(params, state, x)
    return params, state


def standardize_values(x, statistics):
    return (to_float64(x) - statistics[0]) / np.sqrt(statistics[1] + 1e-5)


def describe_leaves(tree):
    return [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)]


def test_a_converted_model_trains_to_the_librarys_variables(library):
    actual, expected = train_network(library, "converted"), train_network(library, "own")
    assert describe_leaves(actual) == describe_leaves(expected)
    assert_trees_close(actual, expected, 1e-4, floor=1)
    # Each model runs on the other's variables.
    swapped = [
        compile_inference(library, variant)(
            *jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(other))
        )
        for variant, like, other in (("converted", actual, expected), ("own", expected, actual))
    ]
    assert_trees_close(*swapped, 1e-4)


def test_a_converted_model_is_accurate_far_from_zero(library):
    _, params, state, *_ = get_network(library, "converted")
    x = to_float64(BATCHES[0] + 1e4)
    _, _, y = compile_step(library, "converted")(params, state, np.float32(x))
    assert_trees_close(y[:, :CHANNEL_COUNT], standardize_values(x, (x.mean(0), x.var(0))), 1e-3)


def test_a_converted_models_statistics_survive_a_bad_batch(library):
    params, state = train_network(library, "converted")
    _, new_state, y = compile_step(library, "converted")(params, state, BATCHES[0] * np.nan)
    infer_fn = compile_inference(library, "converted")
    assert_trees_close(infer_fn(params, new_state), infer_fn(params, state))
    assert library == "equinox-ema" or np.isnan(y).all()


@pytest.mark.parametrize("variant", ["own", "converted"])
def test_reestimate_runs_algorithm_2_and_training_continues_from_it(library, variant):
    _, params, initial, reestimate_fn, diagnose_fn = get_network(library, variant)
    assert not diagnose_fn(initial, BATCHES).healthy
    state = reestimate_fn(initial, BATCHES)
    assert describe_leaves(state) == describe_leaves(initial)
    assert diagnose_fn(state, BATCHES).healthy

    backbone, head = compute_two_layer_population(BATCHES)
    hidden, infer_fn = standardize_values(X, backbone), compile_inference(library, variant)
    assert_trees_close(
        infer_fn(params, state), np.hstack([hidden, standardize_values(hidden**2, head)]), 1e-4
    )

    _, state, _ = compile_step(library, variant)(params, state, X)
    batch = to_float64(X).mean(0), to_float64(X).var(0)
    averaged = MOMENTUM * np.array(backbone) + (1 - MOMENTUM) * np.array(batch)
    assert_trees_close(
        infer_fn(params, state)[:, :CHANNEL_COUNT], standardize_values(X, averaged), 1e-4
    )


def test_reestimate_repairs_a_state_that_a_bad_batch_destroyed(library):
    _, params, initial, reestimate_fn, diagnose_fn = get_network(library, "own")
    _, damaged, _ = compile_step(library, "own")(params, initial, BATCHES[0] * np.nan)
    assert "not finite" in diagnose_fn(damaged, BATCHES).first.flags
    _, state, _ = compile_step(library, "own")(params, reestimate_fn(damaged, BATCHES), X)
    assert np.isfinite(compile_inference(library, "own")(params, state)).all()


def test_a_frozen_layer_is_kept_by_training_and_by_reestimate(library):
    _, params, initial, *_ = get_network(library, "frozen")
    pretrained = get_network(library, "converted").reestimate_fn(initial, BATCHES)
    infer_fn, shifted = compile_inference(library, "frozen"), [x + 5 for x in BATCHES]
    expected = infer_fn(params, pretrained)[:, :CHANNEL_COUNT]
    squares = [standardize_values(x, compute_population(BATCHES)) ** 2 for x in shifted]
    head = standardize_values(expected**2, compute_population(squares))

    _, trained, _ = compile_step(library, "frozen")(params, pretrained, shifted[0])
    assert_trees_equal(infer_fn(params, trained)[:, :CHANNEL_COUNT], expected)
    for state in (
        get_network(library, "frozen").reestimate_fn(trained, shifted),
        get_network(library, "converted").reestimate_fn(trained, shifted, keep_layers="backbone"),
    ):
        assert_trees_close(infer_fn(params, state), np.hstack([expected, head]), 1e-4)


def test_fuse_folds_the_librarys_layer_and_all_tools_use_one_path(library):
    apply_fn, params, initial, reestimate_fn, diagnose_fn = get_network(library, "own")
    state = reestimate_fn(initial, BATCHES)
    predict_fn = jaxbn.fuse(lambda x: apply_fn(params, state, x, False)[0])
    assert_trees_close(jax.jit(predict_fn)(X), compile_inference(library, "own")(params, state))
    assert predict_fn.explain(X).rows[0].done == ("folded once",)
    assert sorted(row.path for row in diagnose_fn(state, BATCHES).rows) == ["backbone", "head"]
    assert [row.scope for row in predict_fn.explain(X).rows] == ["backbone", "head"]


@pytest.mark.filterwarnings("ignore:fuse changed nothing")
def test_a_fused_training_step_equals_the_librarys(library):
    fused = train_network(library, "converted", fused=True)
    assert_trees_close(fused, train_network(library, "own"), 1e-4, floor=1)
