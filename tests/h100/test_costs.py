"""Bytes moved and kernel counts of programs compiled for an H100. No GPU is needed."""

import jax
import jax.numpy as jnp
import pytest

import jaxbn
from experiments.benchmark import _layer_wrappers
from experiments.benchmark._families import FAMILIES
from experiments.benchmark._variants import iter_variants
from tests.support import h100_model
from tests.support.reference import make_layer

pytestmark = pytest.mark.optimized


@pytest.mark.parametrize(
    ("shape", "workload", "max_passes", "max_kernels"),
    [
        ((256, 56, 56, 64), "Norm", 8.03, 10),
        ((256, 14, 14, 256), "ReLU outside", 8.05, 9),
        ((256, 14, 14, 256), "ReLU fused", 8.05, 9),
        ((256, 14, 14, 256), "Residual and ReLU", 11.05, 9),
        ((256, 1024), "ReLU fused", 9.3, 6),
    ],
)
def test_layer_cost_is_within_budget(shape, workload, max_passes, max_kernels):
    x = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    has_activation = workload in ("ReLU fused", "Residual and ReLU")
    apply_fn, *variables = _layer_wrappers.create_batch_norm(
        "function", True, x, relu=has_activation
    )

    def forward_fn(*args, **inputs):
        y, state = apply_fn(*args, **inputs)
        return jax.nn.relu(y) if workload == "ReLU outside" else y, state

    inputs = {"x": x, "residual": x} if "Residual" in workload else {"x": x}
    cost = h100_model.estimate_cost(
        _layer_wrappers.make_vjp_step(forward_fn), *variables, inputs, x
    )
    assert cost.bytes <= max_passes * 2 * jax.ShapeDtypeStruct(shape, bool).size
    assert len(cost.kernels) <= max_kernels


@pytest.mark.parametrize(
    ("training", "max_passes", "max_kernels"), [(True, 12.8, 15), (False, 2.3, 3)]
)
def test_fused_block_cost_is_within_budget(training, max_passes, max_kernels):
    x, y = (jax.ShapeDtypeStruct((256, 28, 28, width), jnp.bfloat16) for width in (128, 512))

    @jaxbn.fuse
    def apply_block(params, state, kernel, x, residual):
        z = jax.lax.conv_general_dilated(
            x, kernel.astype(x.dtype), (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
        )
        z, state = jaxbn.batch_norm(params, state, z, training=training)
        return jax.nn.relu(z + residual), state

    def run_step(dy, *args):
        y, pullback, state = jax.vjp(apply_block, *args, has_aux=True)
        return y, state, pullback(dy)

    weights = *make_layer(512), jnp.ones((1, 1, 128, 512))
    if training:
        cost = h100_model.estimate_cost(run_step, y, *weights, x, y)
    else:  # Folding requires weights that are closed over as constants.
        cost = h100_model.estimate_cost(
            lambda x, residual: apply_block(*weights, x, residual)[0], x, y
        )
    assert cost.bytes <= max_passes * 2 * y.size
    assert len(cost.kernels) <= max_kernels


@pytest.mark.parametrize(("size", "padding"), [(3, "SAME"), (2, "VALID")])
def test_max_pool_cost_is_within_budget(size, padding):
    """XLA's own gradient takes 10 passes over x, in 4 kernels."""

    @jaxbn.fuse
    def apply_pool(x):
        return jax.lax.reduce_window(
            x, -jnp.inf, jax.lax.max, (1, size, size, 1), (1, 2, 2, 1), padding
        )

    def run_step(x, dy):
        y, pullback = jax.vjp(apply_pool, x)
        y, dy = jax.lax.optimization_barrier((y, dy))
        return y, pullback(dy)

    x, dy = (jax.ShapeDtypeStruct((256, side, side, 64), jnp.bfloat16) for side in (112, 56))
    cost = h100_model.estimate_cost(run_step, x, dy)
    assert cost.bytes <= 2.8 * 2 * x.size
    assert len(cost.kernels) <= 2


def test_fused_resnet_cost_is_within_budget():
    """Flax's step moves 101.4 GB in 911 kernels."""
    family = FAMILIES["resnet"]
    x = jax.ShapeDtypeStruct(family.gpu_input_shape, jnp.float32)
    create_step = dict(iter_variants(family, x, "bfloat16", training=True))["Fused"]
    step_fn, args = create_step()
    cost = h100_model.estimate_cost(step_fn, *args)
    assert cost.bytes <= 89e9
    assert len(cost.kernels) <= 800
