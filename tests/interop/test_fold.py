"""`fold` and `fold_into`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxbn
from tests.support import reference
from tests.support.reference import (
    assert_trees_close,
    make_layer,
    sample_normal,
)

DEGENERATE_LAYER = (
    jaxbn.Params(jnp.array([-2.0, 0, 1e-8, 1]), sample_normal(4)),
    jaxbn.State(sample_normal(4, 1), jnp.array([1, 2, 1e-42, 0])),
)


@pytest.mark.usefixtures("strict")
@pytest.mark.parametrize("params", [DEGENERATE_LAYER[0], jaxbn.Params(None, None)])
def test_fold_matches_inference(params):
    effective_scale, effective_bias = jaxbn.fold(params, DEGENERATE_LAYER[1], epsilon=1e-3)
    x = np.asarray(sample_normal((5, 4)))
    expected = reference.batch_norm(params, DEGENERATE_LAYER[1], x, training=False, epsilon=1e-3).y
    assert_trees_close(x * np.asarray(effective_scale) + np.asarray(effective_bias), expected)


@pytest.mark.parametrize("use_bias", [False, True])
@pytest.mark.parametrize(
    "create_layer",
    [
        lambda **options: nnx.Linear(4, 4, **options),
        lambda **options: nnx.Conv(4, 4, (3, 3), **options),
        lambda **options: nnx.Conv(4, 4, (3, 3), feature_group_count=2, **options),
        lambda **options: nnx.Conv(4, 4, (3, 3), feature_group_count=4, **options),
        lambda **options: nnx.ConvTranspose(4, 4, (3, 3), transpose_kernel=True, **options),
    ],
    ids=["dense", "convolution", "grouped", "depthwise", "transposed"],
)
def test_fold_into_nnx_layer_matches_inference(create_layer, use_bias):
    linear_layer = create_layer(
        use_bias=use_bias, bias_init=nnx.initializers.normal(1), rngs=nnx.Rngs(0)
    )
    norm, x = jaxbn.nnx.BatchNorm(4, epsilon=0.01, rngs=nnx.Rngs(0)), sample_normal((2, 5, 5, 4))
    for name, value in (DEGENERATE_LAYER[0]._asdict() | DEGENERATE_LAYER[1]._asdict()).items():
        getattr(norm, name).set_value(value)
    folded = jaxbn.nnx.fold_into(linear_layer, norm)
    assert_trees_close(
        folded(x),
        reference.batch_norm(*DEGENERATE_LAYER, linear_layer(x), training=False, epsilon=0.01).y,
    )


def test_fold_into_supports_other_axes_and_dtypes():
    kernel, x, (params, state) = sample_normal((3, 5)), sample_normal((6, 5)), make_layer(3)
    folded, bias = jaxbn.fold_into(kernel, None, params, state, axis=0)
    assert_trees_close(
        x @ folded.T + bias, reference.batch_norm(params, state, x @ kernel.T, training=False).y
    )
    assert (
        jaxbn.fold_into(kernel.T.astype(jnp.bfloat16), None, params, state)[0].dtype == jnp.bfloat16
    )
    with pytest.raises(ValueError, match="output-feature axis"):
        jaxbn.fold_into(kernel, None, params, state)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.vmap])
@pytest.mark.parametrize(("weight", "scale", "mean"), [(8, 30, 0), (1e-3, 1e-7, 0), (1, 1, 1e3)])
def test_fold_into_raises_outside_float16_range(transform, weight, scale, mean):
    def fold_kernel(kernel):
        params, state = jaxbn.Params(jnp.full(2, scale, float), None), jnp.full(2, mean, float)
        return jaxbn.fold_into(kernel, None, params, jaxbn.State(state, jnp.zeros(2)))

    with pytest.raises(Exception, match="out of float16's range"):
        jax.block_until_ready(transform(fold_kernel)(jnp.full((3, 3, 2), weight, jnp.float16)))
    jax.effects_barrier()
    assert np.isfinite(transform(fold_kernel)(jnp.full((3, 3, 2), weight, jnp.float32))[0]).all()


def test_fold_into_rejects_stacked_layers():
    with pytest.raises(ValueError, match="vmap this function"):
        jaxbn.fold_into(sample_normal((4, 4, 4)), None, *make_layer((4, 4)))


def test_fold_into_rejects_norm_with_activation():
    norm = jaxbn.nnx.BatchNorm(4, activation="relu", rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="activation='relu'"):
        jaxbn.nnx.fold_into(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), norm)


def test_fold_into_rejects_layer_with_custom_computation():
    class WeightStandardizedConv(nnx.Conv):
        def __call__(self, x):
            return super().__call__(x) / self.kernel[...].std()

    rngs = nnx.Rngs(0)
    custom_dot_layer = nnx.Linear(4, 4, dot_general=lambda *args, **options: 0, rngs=rngs)
    for linear_layer in (
        nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs),
        WeightStandardizedConv(4, 4, 3, rngs=rngs),
        custom_dot_layer,
    ):
        with pytest.raises(TypeError, match=r"a way of its own.*jaxbn.fuse"):
            jaxbn.nnx.fold_into(linear_layer, nnx.BatchNorm(4, rngs=rngs))


def test_folded_bias_has_sharding_of_kernel_output_axis():
    mesh = jax.make_mesh(
        (4,), ("model",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")
    )
    kernel_init = nnx.with_partitioning(nnx.initializers.ones, (None, "model"))
    with jax.set_mesh(mesh):
        linear_layer = nnx.Linear(4, 4, use_bias=False, kernel_init=kernel_init, rngs=nnx.Rngs(0))
        folded = jaxbn.nnx.fold_into(linear_layer, nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
    assert jax.tree.leaves(nnx.get_partition_spec(nnx.state(folded))) == [
        jax.P("model"),
        jax.P(None, "model"),
    ]
    assert folded.bias[...].sharding.spec == jax.P("model")


def test_folding_an_online_norm_raises_because_it_would_drop_the_clipping():
    (params, state), rngs = jaxbn.init_online(4), nnx.Rngs(0)
    message = r"clips outliers.*jaxbn\.fuse.*jaxbn\.State\("
    with pytest.raises(TypeError, match=message):
        jaxbn.fold(params, state)
    with pytest.raises(TypeError, match=message):
        jaxbn.fold_into(jnp.eye(4), None, params, state)
    with pytest.raises(TypeError, match=message):
        jaxbn.nnx.fold_into(nnx.Linear(4, 4, rngs=rngs), jaxbn.nnx.OnlineNorm(4, rngs=rngs))
