"""Channels-first norms beside convolutions, which `fuse` computes with their channels last."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxbn
from tests.support.reference import assert_trees_close, make_layer, sample_normal

X, KERNEL = sample_normal((4, 2, 5, 6)), sample_normal((3, 2, 1, 1), 1)
SLOPE = sample_normal((1, 3, 1, 1), 2)


def apply_block(options, activation_fn, x, kernel, slope):
    z = lax.conv(x, kernel, (1, 1), "SAME")
    y, state = jaxbn.batch_norm(*make_layer(3), z, training=True, axis=1, **options)
    return activation_fn(y, z, slope), state


def compute_vjp(function):
    y, pullback, state = jax.vjp(function, X, KERNEL, SLOPE, has_aux=True)
    return y, state, pullback(sample_normal(y.shape, 3))


@pytest.mark.parametrize(
    ("options", "activation_fn"),
    [
        ({}, lambda y, z, slope: jnp.where(y > 0, y, slope * y)),
        ({"ghost_size": 2}, lambda y, z, slope: jax.nn.silu(y + z)),
        ({"mask": np.arange(5).reshape(1, 1, 5, 1) < 3}, lambda y, z, slope: jax.nn.relu(y)),
        ({"activation": jnp.tanh}, lambda y, z, slope: y),
    ],
    ids=["prelu", "ghost batches and residual", "mask", "activation option"],
)
def test_channels_first_norm_matches_unfused(options, activation_fn):
    block = partial(apply_block, options, activation_fn)
    fused = jax.jit(partial(compute_vjp, jaxbn.fuse(block)))
    assert re.search(r"subtract .*x5x6x3xf32", fused.lower().as_text())  # x − μ, channels last.
    assert_trees_close(fused(), jax.jit(partial(compute_vjp, block))(), 2e-5)


def test_a_norm_without_a_convolution_keeps_its_layout():
    def apply_norm(x):
        return jax.nn.relu(jaxbn.batch_norm(*make_layer(2), x, training=True, axis=1)[0])

    assert "transpose" not in jax.jit(jaxbn.fuse(apply_norm)).lower(X).as_text()
