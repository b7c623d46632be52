"""The layer's primitive: `vmap` turns it into an ordinary batch norm, and it never escapes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jaxbn
from jaxbn._layers import dispatch
from tests.support import reference
from tests.support.reference import assert_trees_close, make_layer, sample_normal

PARAMS, STATE = make_layer(4)
X = sample_normal((6, 5, 4), 0, 1)
MASK = np.asarray(sample_normal((6, 5, 1), 1)) > 0


def train_layer(x, mask=None, residual=None, params=PARAMS, **options):
    return jaxbn.batch_norm(
        params, STATE, x, training=True, mask=mask, residual=residual, **options
    )


@pytest.mark.parametrize(
    ("mask", "mask_axis", "has_residual"),
    [(None, None, False), (MASK, 0, True), (MASK[0], None, False)],
)
def test_vmap_over_the_named_axis_needs_no_collective(mask, mask_axis, has_residual):
    def compute_vjp(layer_fn, x):
        y, pullback, state = jax.vjp(layer_fn, x, has_aux=True)
        return y, state, pullback(jnp.sin(x))

    def apply_mapped(x):
        layer_fn = partial(train_layer, activation="relu", axis_name="batch")
        mapped_fn = jax.vmap(layer_fn, (1, mask_axis, 0), (0, None), "batch")
        return mapped_fn(x.swapaxes(0, 1), mask, x if has_residual else None)

    def apply_batched(x):
        full_mask = None if mask is None else np.broadcast_to(mask, MASK.shape)
        residual = x if has_residual else None
        return train_layer(x, full_mask, residual, activation="relu", implementation="reference")

    traced = jax.jit(partial(compute_vjp, apply_mapped)).trace(X)
    with dispatch.emit_primitive(True):
        equations = jax.make_jaxpr(apply_mapped)(X).eqns
    (call,) = (e for e in equations if e.primitive is dispatch.batch_norm_p)
    assert (call.params["config"].axes, call.params["config"].devices) == ((0, 1), None)
    # Outside `fuse`, the same call appears as its `jit`.
    bodies = [e.params.get("jaxpr") for e in jax.make_jaxpr(apply_mapped)(X).eqns]
    assert str(dict(call.params["jit_params"])["jaxpr"]) in map(str, bodies)
    expected = jax.jit(partial(compute_vjp, apply_batched))(X)
    assert_trees_close(traced.lower().compile()(X), expected)


def test_mapped_parameters_fall_back_on_the_collective():
    scales = sample_normal((6, 4), 2)

    def apply_member(x, scale):
        return train_layer(x, params=jaxbn.Params(scale, None), axis_name="batch")

    y, state = jax.jit(jax.vmap(apply_member, 0, (0, None), "batch"))(X, scales)
    expected = reference.batch_norm(jaxbn.Params(np.ones(4), None), STATE, X)
    assert_trees_close((y, state), (expected.y * scales[:, None], expected.mean, expected.var))


def test_another_vmap_inside_the_named_one_keeps_separate_statistics():
    layer_fn = jax.vmap(partial(train_layer, axis_name="batch"))
    y, _ = jax.jit(jax.vmap(layer_fn, 0, (0, None), "batch"))(X)
    assert_trees_close(y[:, 2], reference.batch_norm(PARAMS, STATE, X[:, 2]).y)


def test_the_primitive_evaluates_and_lowers_as_the_layer():
    with dispatch.emit_primitive(True):
        assert dispatch.batch_norm_p.name in str(jax.make_jaxpr(train_layer)(X))
        eager, jitted = train_layer(X), jax.jit(train_layer)(X)
    expected = reference.batch_norm(PARAMS, STATE, X)
    assert_trees_close((eager, jitted), (expected.y, expected.mean, expected.var) * 2)


@pytest.mark.filterwarnings("ignore:fuse changed nothing")
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        lambda f: lambda x: lax.while_loop(lambda x: x.sum() > 50, f, x),
        lambda f: lambda x: lax.cond(x.sum() > 0, f, jnp.sin, x),
        lambda f: jax.custom_gradient(lambda x: (f(x), jnp.sin)),
        lambda f: jax.shard_map(
            f,
            mesh=jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,)),
            in_specs=jax.P("batch"),
            out_specs=jax.P("batch"),
        ),
    ],
)
def test_the_jaxpr_of_a_fused_function_has_no_layer_primitive(transform):
    jaxpr = jax.make_jaxpr(jaxbn.fuse(transform(lambda x: train_layer(x)[0])))(X)
    assert dispatch.LAYER_JIT_NAME in str(jaxpr)
    assert dispatch.batch_norm_p.name not in str(jaxpr)


@pytest.mark.filterwarnings("ignore:fuse changed nothing")
def test_checkify_sees_the_operations_inside_a_fused_norm():
    state = STATE._replace(var=-jnp.ones(4))
    fused = jaxbn.fuse(lambda x: jaxbn.batch_norm(PARAMS, state, x, training=False)[0])
    error, _ = jax.jit(checkify.checkify(fused, checkify.nan_checks))(X)
    assert "sqrt" in error.get()
