"""bfloat16 ReLUs before a reduction, which XLA miscompiles on a CPU before JAX 0.12.2."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, jet

import jaxbn
from jaxbn._kernels.cpu import bfloat16
from tests.support.programs import convolve_nhwc
from tests.support.reference import assert_trees_close, make_layer, sample_normal

PARAMS, STATE = make_layer(64)
X = sample_normal((4, 8, 8, 64), dtype=jnp.bfloat16)
KERNEL = sample_normal((3, 3, 64, 64), 1, 0, 0.04, jnp.bfloat16)


@pytest.fixture
def affected_xla(monkeypatch):
    """Enables the workaround on any version of JAX."""
    monkeypatch.setattr(bfloat16, "IS_XLA_AFFECTED", True)
    jax.clear_caches()
    yield
    jax.clear_caches()


def apply_norm(x, training=False):
    return jaxbn.batch_norm(PARAMS, STATE, x, training=training)[0]


def apply_blocks(x, norm_fn=apply_norm):
    for _ in range(2):
        x = jax.nn.relu(norm_fn(convolve_nhwc(x, KERNEL.astype(x.dtype))))
    return x.mean((1, 2))


def apply_parallel_branches(x):
    return (jax.nn.relu(apply_norm(x, True)) + jax.nn.relu(apply_norm(x * x, True))).mean((1, 2))


def export_fused(model_fn):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, h, w, 64"), X.dtype)
    return jax.export.export(jax.jit(jaxbn.fuse(model_fn)))(spec).call


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("model_fn", "transform"),
    [
        (apply_blocks, jax.jit),
        (apply_blocks, export_fused),
        (jax.vmap(lambda x: apply_blocks(x[None])), jaxbn.fuse),
        (lambda x: apply_blocks(x, norm_fn=lambda z: z), jaxbn.fuse),
        (apply_parallel_branches, jaxbn.fuse),
    ],
    ids=["layer", "export", "vmap", "no norm", "parallel"],
)
def test_relus_before_a_mean_are_finite(model_fn, transform):
    assert_trees_close(jax.jit(transform(model_fn))(X), jax.jit(model_fn)(np.float32(X)), 3e-2)


def test_the_workaround_applies_only_to_bfloat16_on_a_cpu(affected_xla):
    def count_selects(x, platform):
        traced = jax.jit(jaxbn.fuse(apply_blocks)).trace(x)
        return traced.lower(lowering_platforms=(platform,)).as_text().count("stablehlo.select")

    assert count_selects(X, "cpu") >= 2
    assert count_selects(X, "cuda") == count_selects(np.float32(X), "cpu") == 0


def test_the_workaround_supports_jet_checkify_and_grad(affected_xla):
    x = jnp.asarray(X[0, 0])
    assert "select_n" in str(jax.make_jaxpr(apply_norm)(x))
    expected = jax.jvp(apply_norm, (np.float32(x),), (np.float32(x),))
    y, (dy,) = jet.jet(apply_norm, (x,), ((x,),))
    assert_trees_close((y, dy), expected, 2e-2)
    assert_trees_close(jax.jvp(apply_norm, (x,), (x,)), expected, 2e-2)
    assert checkify.checkify(apply_norm, checkify.float_checks)(x)[0].get() is None
