"""Where `fuse` changes the arithmetic, it is as accurate as the original function."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbn
from tests.support import reference
from tests.support.programs import convolve_nhwc
from tests.support.reference import (
    assert_trees_close,
    assert_trees_equal,
    make_layer,
    sample_normal,
    to_float64,
)

pytestmark = pytest.mark.filterwarnings("ignore:fuse changed nothing")
PARAMS = make_layer(4)[0]


def make_fitted_layer(x, kernel):
    """Returns `(params, state, y)`: a layer with the statistics of `x @ kernel`, and exact `y`."""
    z = to_float64(x) @ to_float64(kernel)
    state = jaxbn.State(jnp.float32(z.mean(0)), jnp.float32(z.var(0)))
    params = jaxbn.Params(jnp.ones(z.shape[1]), None)
    return params, state, reference.batch_norm(params, state, z, training=False).y


@pytest.mark.parametrize(("copies", "training"), [(3, True), (3, False), (64, False)])
def test_duplicated_inputs_are_as_accurate_as_unfused(copies, training):
    x = sample_normal((4096, 1), dtype=jnp.bfloat16).repeat(copies, 1)
    kernel = sample_normal((copies, 64), 1, dtype=jnp.bfloat16)
    params, state, exact = make_fitted_layer(x, kernel)

    def model_fn(x):
        return jaxbn.batch_norm(params, state, x @ kernel, training=training)[0]

    fused_error, unfused_error = (
        abs(to_float64(jax.jit(f)(x)) - exact).max() for f in (jaxbn.fuse(model_fn), model_fn)
    )
    assert fused_error <= 1.5 * unfused_error


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_wide_half_precision_layer_folds_and_stays_accurate(dtype):
    x, kernel = (
        abs(sample_normal((512, 64), dtype=jnp.dtype(dtype))),
        sample_normal((64, 64), 1, dtype=jnp.dtype(dtype)),
    )
    params, state, exact = make_fitted_layer(x, kernel)

    def model_fn(x):
        return jaxbn.batch_norm(params, state, x @ kernel, training=False)[0]

    assert jaxbn.fuse(model_fn).explain(x).rows[0].done == ("folded once",)
    assert np.std(to_float64(jax.jit(jaxbn.fuse(model_fn))(x)) - exact) < jnp.finfo(dtype).eps


@pytest.mark.parametrize(("precision", "should_fold"), [("highest", True), ("default", False)])
def test_float32_is_low_precision_at_an_accelerators_default(monkeypatch, precision, should_fold):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")

    def model_fn(x):
        z = jnp.matmul(x, sample_normal((3, 4)), precision=precision)
        return jaxbn.batch_norm(*make_layer(4), z, training=False)[0]

    assert bool(jaxbn.fuse(model_fn).explain(sample_normal((8, 3))).rows[0].done) == should_fold


@pytest.mark.parametrize("closed_over", [True, False])
@pytest.mark.parametrize(
    ("dtype", "value"), [("float32", 12345678), ("float32", 7), ("bfloat16", 1), ("float16", 0.25)]
)
def test_a_constant_channel_outputs_beta(dtype, value, closed_over):
    x, kernel = np.full((8192, 16), value, jnp.dtype(dtype)), np.eye(16, 4, dtype=jnp.dtype(dtype))
    state = jaxbn.State(np.full(4, value, np.float32), np.zeros(4, np.float32))

    def model_fn(kernel, state, x):
        return jaxbn.batch_norm(PARAMS, state, x @ kernel, training=False)[0]

    fused = jaxbn.fuse(model_fn)
    y = (
        jax.jit(partial(fused, kernel, state))(x)
        if closed_over
        else jax.jit(fused)(kernel, state, x)
    )
    assert_trees_equal(np.asarray(y)[7], np.asarray(PARAMS.bias).astype(x.dtype))


@pytest.mark.parametrize(("scale", "dtype"), [(3, "float32"), (3e3, "float16"), (1e-9, "float16")])
def test_a_fold_stays_within_the_range_of_float16(scale, dtype):
    x = jnp.full((2, 16), 13 if dtype == "float32" else 1e-3 / scale**0.5, jnp.float16)
    kernel, state = jnp.ones((16, 4), jnp.float16), jaxbn.State(jnp.zeros(4), jnp.zeros(4))

    def model_fn(x):
        params = jaxbn.Params(jnp.full(4, scale, float), None)
        return jaxbn.batch_norm(params, state, x @ kernel, training=False, dtype=dtype)[0]

    assert_trees_close(jax.jit(jaxbn.fuse(model_fn))(x), model_fn(x), 1e-3)


def test_a_channel_whose_weights_cancel_is_not_folded_in_bfloat16():
    kernel, state = jnp.ones((16, 4), jnp.bfloat16), jaxbn.State(jnp.zeros(4), jnp.ones(4))
    state = state._replace(var=state.var.at[1].set(1e-3))
    fused = jaxbn.fuse(lambda x: jaxbn.batch_norm(PARAMS, state, x @ kernel, training=False)[0])
    assert "weights_cancel" in fused.explain(kernel.T).rows[0].codes


def test_a_half_precision_cast_after_the_matmul_tightens_the_mean_limit():
    def model_fn(x):
        z, state = (x @ jnp.eye(4)).astype(jnp.bfloat16), jaxbn.State(jnp.ones(4), jnp.zeros(4))
        return jaxbn.batch_norm(PARAMS, state, z, training=False)[0]

    assert_trees_equal(
        jax.jit(jaxbn.fuse(model_fn))(jnp.ones((2, 4)))[0], PARAMS.bias.astype(jnp.bfloat16)
    )


@pytest.mark.optimized
def test_a_bfloat16_block_before_global_pooling():
    (params, state), x = make_layer(64), sample_normal((2, 7, 7, 64), dtype=jnp.bfloat16)
    kernel = sample_normal((3, 3, 64, 64), 1, 0, 0.04, jnp.bfloat16)

    def apply_block(x):
        z = convolve_nhwc(jax.nn.relu(x), kernel.astype(x.dtype))
        return jax.nn.relu(jaxbn.batch_norm(params, state, z, training=False)[0]).mean((1, 2))

    assert_trees_close(
        jax.jit(jaxbn.fuse(apply_block))(x), jax.jit(apply_block)(np.float32(x)), 2e-2
    )
