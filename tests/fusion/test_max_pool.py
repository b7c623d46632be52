"""The GPU form of the max pool, run on any platform, against XLA's operation and its autodiff."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxbn
from jaxbn._kernels import max_pool
from tests.support.reference import assert_trees_equal, sample_normal

X = np.round(sample_normal((4, 8, 7, 3)))  # Rounding makes ties.
STEM = (1, 3, 3, 1), (1, 2, 2, 1), "SAME"


@pytest.fixture(autouse=True)
def select_cuda_branch(monkeypatch):
    def clear_caches():
        max_pool.apply_max_pool.clear_cache()
        max_pool.apply_max_pool_gradient.clear_cache()

    clear_caches()
    monkeypatch.setattr(lax, "platform_dependent", lambda *args, cuda, **_: cuda(*args))
    yield
    clear_caches()


def make_pool(*geometry):
    return lambda x: lax.reduce_window(x, -np.inf, lax.max, *geometry)


def compute_vjp(function, x):
    """∂y holds small integers, so that every order of summation gives the same ∂x."""
    y, pullback = jax.vjp(function, x)
    return y, *pullback((jnp.arange(y.size) % 7 + 1).reshape(y.shape).astype(y.dtype))


def compile_fused(pool):
    return jax.jit(partial(compute_vjp, jaxbn.fuse(pool)))


def compile_original(pool):
    return jax.jit(partial(compute_vjp, pool))


@pytest.mark.parametrize(
    ("geometry", "dtype", "is_rewritten"),
    [
        (STEM, jnp.bfloat16, True),
        (((1, 2, 2, 1), (1, 2, 2, 1), "VALID"), jnp.float32, True),
        (((1, 1, 3, 2), (1, 1, 1, 1), [(0, 0), (0, 0), (2, 1), (0, 1)]), jnp.float16, True),
        (((1, 3, 2, 1), (1, 1, 3, 1), "VALID"), jnp.float32, True),  # It skips every third column.
        (((1, 2, 1, 1), (1, 3, 3, 1), "VALID"), jnp.float32, False),
        ((*STEM[:2], "VALID", (1, 2, 1, 1)), jnp.float32, False),  # With input dilation.
    ],
)
def test_gradient_matches_xla_with_ties_nan_and_infinities(
    geometry, dtype, is_rewritten, monkeypatch
):
    x, pool = np.array(X), make_pool(*geometry)
    x[0].flat[::5], x[1, :4], x[2].flat[::9] = np.nan, -np.inf, np.inf
    x, fused = jnp.asarray(x, dtype), compile_fused(pool)
    assert ("select_and_scatter" not in fused.lower(x).as_text()) == is_rewritten
    assert_trees_equal(fused(x), compile_original(pool)(x))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert any(row.done for row in jaxbn.fuse(pool).explain(x).layers) == is_rewritten


def test_window_dilation_matches_forward_mode():
    """JAX has no reverse mode for a dilated window, so the reference transposes the Jacobian."""
    pool, x = make_pool(*STEM, None, (1, 2, 1, 1)), sample_normal((1, 8, 7, 1))
    dx = jax.jit(jax.grad(lambda x: jaxbn.fuse(pool)(x).sum()))(x)
    assert_trees_equal(dx, jax.jit(jax.jacfwd(lambda x: pool(x).sum()))(x))


def test_fuse_around_the_gradient():
    fused = jax.jit(jaxbn.fuse(partial(compute_vjp, make_pool(*STEM))))
    assert "select_and_scatter" not in fused.lower(X).as_text()
    assert_trees_equal(fused(X), compile_original(make_pool(*STEM))(X))


def test_inference_keeps_the_original_operation():
    assert "reduce_window" in jax.jit(jaxbn.fuse(make_pool(*STEM))).lower(X).as_text()


def test_symbolic_batch_size():
    shape = jax.export.symbolic_shape("batch, 8, 7, 3")
    exported = jax.export.export(compile_fused(make_pool(*STEM)))(
        jax.ShapeDtypeStruct(shape, X.dtype)
    )
    assert "select_and_scatter" not in exported.mlir_module()
    assert_trees_equal(exported.call(X), compile_original(make_pool(*STEM))(X))


@pytest.mark.parametrize("spec", [jax.P("data"), jax.P(None, "data")], ids=["batch", "height"])
def test_sharded_input(spec):
    x = jax.device_put(X, jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), spec))
    compiled = compile_fused(make_pool(*STEM)).lower(x).compile()
    assert "all-gather" not in compiled.as_text()
    assert_trees_equal(compiled(x), compile_original(make_pool(*STEM))(X))
