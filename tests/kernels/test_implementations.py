"""The same tests for each value of `implementation`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbn
from jaxbn._kernels import lowering
from jaxbn._layers import dispatch
from tests.support import reference
from tests.support.reference import (
    assert_matches_reference,
    assert_trees_close,
    assert_trees_equal,
    make_layer,
    sample_normal,
)

pytestmark = pytest.mark.optimized


@pytest.fixture(params=["xla", "reference"])
def implementation(request):
    return request.param


@pytest.mark.parametrize(
    ("shape", "dtype", "activation", "residual"),
    [
        ((256, 64), "float32", None, False),
        ((3, 8), "float32", "relu", False),
        ((7, 11, 24), "bfloat16", None, True),
        ((520, 48), "float16", "relu", False),
        ((2, 501, 96), "float32", "relu", True),
        ((2600, 32), "bfloat16", "relu", True),
    ],
)
def test_shapes_dtypes_and_fusions(implementation, shape, dtype, activation, residual):
    x = sample_normal(shape, 0, 3, 2, jnp.dtype(dtype))
    options = {"activation": activation, "residual": x[::-1] - 3 if residual else None}
    tolerance = max(2e-5, float(jnp.finfo(x.dtype).eps))
    assert_matches_reference(
        *make_layer(shape[-1]), x, tolerance, implementation, momentum=0.5, **options
    )


@pytest.mark.parametrize("activation", [None, "relu"])
def test_ill_conditioned_and_non_finite_channels(implementation, activation):
    x = np.array(sample_normal((300, 8)))
    x[:, 0] += 1e6
    x[:, 1:3] = 1e10, -3e38
    x[:, 3] = np.sort(x[:, 3]) + 1e4
    x[0, 4] = 1e6
    x[7, 5:7] = np.inf, 1e30
    (params, state), dy = make_layer(8), sample_normal(x.shape, 1)
    # With a negative bias, ReLU would zero the constant channels.
    params = params._replace(bias=abs(params.bias) + 0.1)
    options = {"momentum": 0.0, "activation": activation}
    actual = reference.run_train_step(
        params, state, x, dy, implementation=implementation, **options
    )
    with np.errstate(invalid="ignore"):
        expected = reference.batch_norm(params, state, x, dy, **options)
    for channel in (0, 1, 2, 3, 4, 7):
        assert np.mean(expected.y[:, channel] != 0) > 0.5
        assert_trees_close(
            {k: v[..., channel] for k, v in actual.items()},
            {k: getattr(expected, k)[..., channel] for k in actual},
            3e-5,
        )
    assert_trees_equal(actual["y"][0, 1:3], params.bias[1:3])
    assert np.isnan(actual["y"][:, 5:7]).all()
    assert_trees_equal((actual["mean"][5:7], actual["var"][5:7]), (state.mean[5:7], state.var[5:7]))


@pytest.mark.parametrize("training", [True, False])
def test_relu_derivative_matches_jax_at_zero_and_nan(implementation, training):
    def sum_output(residual):
        params = jaxbn.Params(jnp.zeros(8), None)
        options = {"activation": "relu", "residual": residual, "implementation": implementation}
        return jaxbn.batch_norm(
            params, make_layer(8)[1], sample_normal((4, 8)), training=training, **options
        )[0].sum()

    residual = jnp.array([np.nan, 0, 1, -1])[:, None].repeat(8, 1)
    assert_trees_equal(
        jax.grad(sum_output)(residual), jax.grad(lambda r: jax.nn.relu(r).sum())(residual)
    )


def test_gradients_of_the_new_state_and_of_epsilon(implementation):
    x, (_, state) = sample_normal((16, 8), 0, 2), make_layer(8)

    def jaxbn_fn(x, epsilon):
        options = {"momentum": 0.0, "epsilon": epsilon, "implementation": implementation}
        y, new = jaxbn.batch_norm(jaxbn.Params(None, None), state, x, training=True, **options)
        return jnp.sin(y).sum() + (new.mean * new.var).sum()

    def reference_fn(x, epsilon):
        y = (x - x.mean(0)) / jnp.sqrt(x.var(0) + epsilon)
        return jnp.sin(y).sum() + (x.mean(0) * x.var(0)).sum()

    assert_trees_close(*(jax.grad(f, (0, 1))(x, 0.5) for f in (jaxbn_fn, reference_fn)))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((20, 3), "float32"),
        ((101, 3), "float32"),
        ((1001, 3), "bfloat16"),
        ((41, 128, 3), "float32"),
    ],
)
def test_packed_gpu_sums_match_reference_on_any_platform(monkeypatch, shape, dtype):
    class CudaTarget(lowering.LoweringTarget):
        def __new__(cls, _, *fields):
            return super().__new__(cls, "cuda", *fields)

    monkeypatch.setattr(lowering, "LoweringTarget", CudaTarget)
    dispatch.run_layer_jitted.clear_cache()
    x = sample_normal(shape, 0, 100, dtype=jnp.dtype(dtype))
    assert "ui64" in jax.jit(reference.run_train_step).lower(*make_layer(3), x, x).as_text()
    assert_matches_reference(
        *make_layer(3), x, max(2e-5, float(jnp.finfo(x.dtype).eps)), activation="relu", momentum=0.0
    )
    dispatch.run_layer_jitted.clear_cache()
