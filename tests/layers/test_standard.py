"""`init` and `batch_norm` against the reference, over shapes, dtypes and options."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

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
TOLERANCE = {"float16": 2e-3, "bfloat16": 1e-2, "float32": 2e-5, "float64": 1e-11}


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((60, 7), -1),
        ((1009, 3), -1),
        ((5, 40), 0),
        ((4, 3, 9), 1),
        ((8, 5, 5, 4), -1),
        ((1, 4, 7, 3), 1),
        ((2, 3, 4, 5, 2), -1),
        ((6, 3, 4, 2), (3, 1)),
    ],
)
def test_any_rank_and_axis(shape, axis):
    channels = tuple(shape[a] for a in sorted(a % len(shape) for a in np.atleast_1d(axis)))
    assert_matches_reference(
        *make_layer(channels), sample_normal(shape, 0, 3, 2), axis=axis, momentum=0.7
    )


@given(st.data())
def test_random_cases(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=3)))
    shape = (data.draw(st.sampled_from([4, 12, 44])), *shape)
    axis = data.draw(st.integers(1, len(shape) - 1))
    dtype = data.draw(st.sampled_from(list(TOLERANCE)))
    mean = data.draw(st.sampled_from([0, -30, 1e3] + ([1e6] if dtype[-2:] != "16" else [])))
    seed = data.draw(st.integers(0, 1000))
    options = {
        "training": data.draw(st.sampled_from([True, True, True, False])),
        "unbiased": data.draw(st.booleans()),
        "momentum": data.draw(st.sampled_from([0.0, 0.3, 0.99, 1.0])),
        "ghost_size": data.draw(st.sampled_from([None, None, 4])),
        "renorm": data.draw(st.sampled_from([None, None, jaxbn.Renorm(1.5, 0.5)])),
        "activation": data.draw(st.sampled_from([None, "relu"])),
        # Two close values amplify rounding by 1 / √ε, in any implementation.
        "epsilon": 1e-2,
    }
    with jax.enable_x64(dtype == "float64"):
        x = np.array(sample_normal(shape, seed, mean, 4, jnp.dtype(dtype)))
        if data.draw(st.booleans()):
            mask_shape = [size if data.draw(st.booleans()) else 1 for size in shape]
            options["mask"] = np.random.default_rng(seed).random(mask_shape) < 0.7
            x = np.where(options["mask"] | (x > mean), x, np.nan).astype(x.dtype)
        if data.draw(st.booleans()):
            options["residual"] = sample_normal(shape, seed + 1, dtype=x.dtype)
        params, state = make_layer(shape[axis], dtype=np.promote_types(x.dtype, np.float32))
        is_enabled = data.draw(st.tuples(st.booleans(), st.booleans()))
        params = jaxbn.Params(
            *(p if enabled else None for p, enabled in zip(params, is_enabled, strict=True))
        )
        state = state._replace(mean=np.asarray(state.mean) + mean)
        results = assert_matches_reference(params, state, x, TOLERANCE[dtype], axis=axis, **options)
        assert results["y"].dtype == results["dx"].dtype == x.dtype
        assert results["mean"].dtype == results["var"].dtype == state.mean.dtype


def test_init():
    params, state = jaxbn.init((2, 3), use_scale=False, dtype=jnp.bfloat16)
    assert params.scale is None
    assert_trees_equal(params.bias, jnp.zeros((2, 3), jnp.bfloat16))
    assert_trees_equal(state, (jnp.zeros((2, 3)), jnp.ones((2, 3))))


def test_init_without_bias():
    params, _ = jaxbn.init(2, use_bias=False)
    assert params.bias is None
    assert_trees_equal(params.scale, jnp.ones(2))


def test_training_output_ignores_the_running_statistics():
    (params, state), x = make_layer(3), sample_normal((8, 3))
    initial_state = jaxbn.init(3)[1]
    assert_trees_equal(
        *(jaxbn.batch_norm(params, s, x, training=True)[0] for s in (state, initial_state))
    )


@pytest.mark.parametrize("shape", [(3,), (1, 3), (0, 3)])
def test_inference_needs_no_batch_and_returns_the_state(shape):
    (params, state), x = make_layer(3), sample_normal(shape)
    y, new_state = jaxbn.batch_norm(
        params, state, x, training=False, ghost_size=4, axis_name="unbound"
    )
    assert new_state is state
    assert_trees_close(y, reference.batch_norm(params, state, x, training=False).y)


def test_dtype_sets_output_without_intermediate_rounding():
    (params, state), x = make_layer(3), sample_normal((8, 3), dtype=jnp.bfloat16)
    y, _ = jaxbn.batch_norm(params, state, x, training=True, dtype=jnp.float32)
    assert y.dtype == jnp.float32
    assert_trees_close(y, reference.batch_norm(params, state, x).y)


def test_complex_input_has_a_real_variance():
    x = np.asarray(sample_normal((9, 2), 0, 5)) + 1j * np.asarray(sample_normal((9, 2), 1, -2, 3))
    y, state = jaxbn.batch_norm(*jaxbn.init(2), x, training=True, momentum=0.0)
    assert_trees_close(y, (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5))
    assert_trees_close(state, (x.mean(0), x.var(0)))
    assert (state.mean.dtype, state.var.dtype) == (jnp.complex64, jnp.float32)

    def reference_fn(x):
        return (x - x.mean(0)) / jnp.sqrt(x.var(0) + 1e-5).astype(x.dtype)

    def jaxbn_fn(x):
        return jaxbn.batch_norm(*jaxbn.init(2), x, training=True)[0]

    with jax.numpy_rank_promotion("allow"):
        assert_trees_close(
            *(jax.jit(lambda x, f=f: jax.vjp(f, x)[1](y**2))(x) for f in (jaxbn_fn, reference_fn))
        )


@pytest.mark.parametrize("relu", ["relu", jax.nn.relu, lambda v: jnp.maximum(v, 0)])
@pytest.mark.parametrize("residual", [False, True])
def test_activation_and_residual(relu, residual):
    residual = sample_normal((6, 5, 4), 3) if residual else None
    assert_matches_reference(
        *make_layer(4), sample_normal((6, 5, 4)), activation=relu, residual=residual
    )


def test_an_activation_may_have_learned_parameters():
    (params, state), x = make_layer(3), sample_normal((8, 3))

    def loss_fn(slope):
        leaky = lambda v: jax.nn.leaky_relu(v, slope)  # noqa: E731
        return jaxbn.batch_norm(params, state, x, training=True, activation=leaky)[0].sum()

    assert_trees_close(
        jax.jit(jax.grad(loss_fn))(0.1), reference.batch_norm(params, state, x).y.clip(max=0).sum()
    )


def test_the_compiled_step_needs_no_full_size_temporary():
    x = jax.ShapeDtypeStruct((32, 14, 14, 64), jnp.float32)
    compiled = jax.jit(reference.run_train_step).lower(*make_layer(64), x, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.6 * 4 * x.size
