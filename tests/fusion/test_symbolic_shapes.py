"""A function that exports with symbolic shapes also exports under `fuse`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxbn
from tests.support.programs import convolve_nhwc
from tests.support.reference import assert_trees_close, make_layer, sample_normal

pytestmark = pytest.mark.filterwarnings("ignore:fuse changed nothing")

PARAMS, STATE = make_layer(4)
KERNEL = sample_normal((3, 3, 4, 4), 1)
SIZES = {"b": 3, "h": 6, "w": 5, "c": 4, "4": 4}


def apply_norm(z, var=STATE.var):
    """Another library's norm."""
    return (z - STATE.mean) * (lax.rsqrt(var + 1e-5) * PARAMS.scale) + PARAMS.bias


def apply_net(x):
    return apply_norm(x @ KERNEL[0, 0])


def apply_symbolic_channels(x, vector, training):
    variables = jaxbn.Params(vector, vector), jaxbn.State(vector, vector)
    y, _ = jaxbn.batch_norm(*variables, x, training=training)
    return jnp.where(y > 0, y, 0.1 * vector * y) @ x.T


def apply_max_pool(x, window, strides=(1, 1, 1, 1)):
    return lax.reduce_window(x, -np.inf, lax.max, window, strides, "SAME")


def export_and_call(function, shapes):
    """Checks the exported function against the original, and returns its StableHLO."""
    args = [0.5 + sample_normal([SIZES[name] for name in shape]) ** 2 for shape in shapes]
    specs = jax.export.symbolic_args_specs(args, [", ".join(shape) for shape in shapes])
    exported = jax.export.export(jax.jit(jaxbn.fuse(function)))(*specs)
    assert_trees_close(exported.call(*args), jax.jit(function)(*args), 1e-4)
    return exported.mlir_module()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: apply_net(x) * w[:, None],
        lambda x, w: apply_net(x) + w.reshape(-1, 1),
        lambda x, a: apply_net(jnp.sqrt(a)[:, None] * x),
        lambda x, a: apply_net(x) / jnp.sqrt(a + 1)[:, None],
    ],
)
def test_a_norm_folds_beside_a_per_example_input(function):
    assert "stablehlo.rsqrt" not in export_and_call(function, ["b4", "b"])


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: apply_norm(x, jnp.tile(STATE.var, (x.shape[0], 1))), ["b4"]),
        (lambda x: apply_net(x) * jnp.broadcast_to(STATE.var, (x.shape[0] + 1, 4))[1:], ["b4"]),
        (lambda x: apply_net(x) / x.shape[0], ["b4"]),
        (lambda x, v: (x - v) * lax.rsqrt(v), ["bc", "c"]),
        (lambda x, v: apply_symbolic_channels(x, v, training=True), ["bc", "c"]),
        (lambda x, v: apply_symbolic_channels(x, v, training=False), ["bc", "c"]),
        (lambda x: convolve_nhwc(apply_norm(x), KERNEL, (2, 2)), ["bhw4"]),
        (lambda x: apply_max_pool(x, (1, x.shape[1], 1, 1)), ["bhw4"]),
        (lambda x: apply_max_pool(x, (2, 1, 1, 1), (2, 1, 1, 1)), ["b444"]),
        (jax.grad(lambda x: jnp.sin(apply_max_pool(x, (1, 1, 1, 2))).sum()), ["bhw4"]),
        (lambda x: jax.grad(lambda k: jnp.sin(convolve_nhwc(x, k)).sum())(KERNEL), ["b444"]),
    ],
)
def test_any_size_may_be_symbolic(function, shapes):
    export_and_call(function, shapes)
