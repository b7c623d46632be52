"""Statistics are collected through each of JAX's transformations, and no loop is unrolled."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxbn
from jaxbn._statistics.interpreter import Interpreter
from tests.support.population import compute_population, compute_two_layer_population
from tests.support.reference import assert_trees_close, assert_trees_equal, sample_normal

PARAMS, STATE = jaxbn.init(3)
X = sample_normal((4, 8, 3), 0, 10, 2) + np.arange(4)[:, None, None]  # Four groups of 8 examples.
reestimate = partial(jaxbn.reestimate, include_layers="*", allow_unshuffled=True)


def apply_layer(state, x, **options):
    return jaxbn.batch_norm(PARAMS, state, x, training=False, **options)[0]


def apply_handwritten(state, x):
    return (x - state.mean) * lax.rsqrt(state.var + 1e-5)


def stack_states(count):
    return jax.tree.map(lambda array: jnp.stack([array] * count), STATE)


def run_while_loop(norm_fn, state, x):
    def run_step(carry):
        return carry[0] + 1, norm_fn(carry[2], x[carry[0]]), carry[2]

    return lax.while_loop(lambda carry: carry[0] < 4, run_step, (0, x[0], state))


def run_cond(norm_fn, state, x):
    def run_step(group):
        return lax.cond(group.mean() > 0, norm_fn, lambda s, x: norm_fn(s, -x), state, group)

    return lax.map(run_step, x * jnp.array([1, -1, 1, -1])[:, None, None])


@pytest.mark.parametrize("norm_fn", [apply_layer, apply_handwritten])
@pytest.mark.parametrize(
    "run_fn",
    [
        lambda norm_fn, state, x: [norm_fn(state, group) for group in x],
        lambda norm_fn, state, x: lax.scan(lambda s, group: (s, norm_fn(s, group)), state, x),
        run_while_loop,
        run_cond,
    ],
)
def test_each_call_of_a_shared_layer_counts_as_a_batch(run_fn, norm_fn):
    new = reestimate(lambda _, state, x: run_fn(norm_fn, state, x), None, STATE, [X])
    assert_trees_close(new, compute_population(X))


def test_vmap_over_groups_and_over_an_ensemble():
    def apply_to_groups(_, state, x):
        return jax.vmap(apply_layer, (None, 0))(state, x)

    assert_trees_close(reestimate(apply_to_groups, None, STATE, [X]), compute_population(X))
    new = reestimate(
        lambda _, state, x: jax.vmap(apply_layer)(state, x), None, stack_states(4), [X]
    )
    assert_trees_close(new, list(np.swapaxes([compute_population([x]) for x in X], 0, 1)))


def test_a_model_that_differentiates_itself():
    def compute_forces(_, state, x):
        return jax.grad(lambda x: jnp.sin(apply_layer(state, x)).sum())(x)

    assert_trees_close(reestimate(compute_forces, None, STATE, [X[0]]), compute_population(X[:1]))


@pytest.mark.parametrize("norm_fn", [apply_layer, apply_handwritten])
def test_a_stack_of_layers_inside_a_loop_over_time(norm_fn):
    def model_fn(_, state, x):
        return lax.map(lambda x: lax.scan(lambda x, s: (norm_fn(s, x) ** 2, None), x, state)[0], x)

    expected = np.swapaxes(compute_two_layer_population(X), 0, 1)
    assert_trees_close(reestimate(model_fn, None, stack_states(2), [X]), list(expected))
    new = reestimate(model_fn, None, stack_states(2), [X], keep_layers="[0]")
    squares = compute_population(X**2 / (1 + 1e-5))
    assert_trees_close(new, list(np.swapaxes([STATE, squares], 0, 1)))


@pytest.mark.parametrize("norm_fn", [apply_layer, apply_handwritten])
def test_a_loops_body_is_interpreted_once(norm_fn, monkeypatch):
    graphs, run_graph = [], Interpreter.run_graph
    monkeypatch.setattr(Interpreter, "run_graph", lambda *a: graphs.append(a[1]) or run_graph(*a))
    x = sample_normal((500, 4, 3))
    new = reestimate(lambda _, state, x: lax.map(partial(norm_fn, state), x), None, STATE, [x])
    assert len(graphs) == 2
    assert_trees_close(new, compute_population(x), 1e-4)


@pytest.mark.parametrize(("axis_name", "batches"), [("data", [X.reshape(-1, 3)]), (None, X)])
def test_shard_map(axis_name, batches):
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P(), jax.P("data")), out_specs=jax.P("data"))
    def model_fn(params, state, x):
        return jaxbn.batch_norm(params, state, x, training=True, axis_name=axis_name)[0]

    assert_trees_close(reestimate(model_fn, PARAMS, STATE, [X]), compute_population(batches))
    assert jaxbn.diagnose(model_fn, PARAMS, STATE, [X]).rows[0].values == len(batches[0])


def test_pmap_with_a_replicated_state():
    model_fn = jax.pmap(lambda _, state, x: apply_layer(state, x, axis_name="data"), "data")
    new = reestimate(model_fn, None, stack_states(4), [X])
    assert_trees_close(new, [np.stack([a] * 4) for a in compute_population([X.reshape(-1, 3)])])


def test_state_that_the_model_closes_over_is_used_as_it_is():
    constant = jaxbn.State(jnp.full(3, 2.0), jnp.full(3, 4.0))
    new = reestimate(lambda _, s, x: apply_layer(s, apply_layer(constant, x)), None, STATE, [X])
    assert_trees_close(new, compute_population([(X - 2) / 2]))


def test_state_that_the_model_computes_is_named():
    def model_fn(_, state, x):
        doubled = jaxbn.State(2 * state["other"].mean, state["other"].var)
        return apply_layer(state["bn"], apply_layer(doubled, x))

    state = {"bn": STATE, "other": STATE}
    with pytest.raises(ValueError, match="statistics in other"):
        reestimate(model_fn, None, state, [X])
    assert_trees_equal(reestimate(model_fn, None, state, [X], keep_layers="other")["other"], STATE)


def test_a_norm_in_a_loops_condition_is_an_error():
    def model_fn(_, state, x):
        return lax.while_loop(lambda x: apply_layer(state, x).sum() > 1e9, jnp.sin, x)

    with pytest.raises(ValueError, match="inside the condition of while"):
        reestimate(model_fn, None, STATE, [X])
