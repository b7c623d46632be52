"""`bind_custom_lowering`, tested with custom passes that add offsets to identify themselves."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxbn._kernels.lowering import LoweringTarget, bind_custom_lowering
from tests.support.reference import assert_trees_close, sample_normal

X, W = sample_normal(4), sample_normal(4, 1)


def reference_fn(x, w):
    return jnp.sin(x) * w, jnp.cos(x)


def apply_with_offsets(x, w, targets=None):
    """The custom forward pass adds 10 to the output, and the custom backward pass 100 to ∂x."""

    def forward(target, x, w):
        if targets is not None:
            targets.append(target)
        return jnp.sin(x) * w + 10, jnp.cos(x)

    def backward(target, args, saved, cotangents):
        return cotangents[0] * saved[0] * args[1] + 100, None

    return bind_custom_lowering(
        reference_fn, x, w, forward=forward, backward=backward, saved_outputs=slice(1, 2)
    )[0]


def test_jit_uses_custom_forward_and_eager_uses_reference():
    assert_trees_close(jax.jit(apply_with_offsets)(X, W), np.sin(X) * W + 10)
    assert_trees_close(apply_with_offsets(X, W), np.sin(X) * W)


def test_reverse_mode_uses_custom_backward_and_saved_outputs():
    dx, dw = jax.jit(jax.grad(lambda *args: apply_with_offsets(*args).sum(), (0, 1)))(X, W)
    assert_trees_close((dx, dw), (np.cos(X) * W + 100, 0))


def test_forward_mode_and_hessian_use_reference():
    assert_trees_close(jax.jit(jax.jacfwd(apply_with_offsets, 1))(X, W), np.diag(np.sin(X)))
    assert_trees_close(
        jax.jit(jax.hessian(lambda x: apply_with_offsets(x, W).sum()))(X), np.diag(-np.sin(X) * W)
    )


def test_vmap():
    mapped = jax.jit(jax.vmap(lambda x: apply_with_offsets(x, W), 1))
    assert_trees_close(mapped(jnp.stack([X, W], 1)), np.sin([X, W]) * W + 10)


def test_target_has_lowering_platform_and_shard_count():
    targets = []
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))

    def record_target(x):
        return apply_with_offsets(x, x, targets)

    for platform in ("cuda", "tpu"):
        jax.jit(record_target).trace(X).lower(lowering_platforms=(platform,))
    sharded = jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))
    jax.jit(record_target).lower(sharded)
    jax.jit(
        jax.shard_map(record_target, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    ).lower(sharded)
    assert targets == [
        LoweringTarget("cuda", 1),
        LoweringTarget("other", 1),
        LoweringTarget("cpu", 4),
        LoweringTarget("cpu", 1),
    ]


def test_none_argument_gets_no_cotangent():
    def sum_product(x, w):
        def backward(target, args, saved, dy):
            return dy[0] * args[2], dy[0], dy[0] * args[0]

        return bind_custom_lowering(lambda x, _, w: [x * w], x, None, w, backward=backward)[0].sum()

    assert_trees_close(jax.jit(jax.grad(sum_product, (0, 1)))(X, W), (W, X))
