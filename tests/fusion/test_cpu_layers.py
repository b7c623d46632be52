"""Convolutions, pools and activations under `fuse`, against XLA's operations and their autodiff."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxbn
from jaxbn._kernels.cpu import convolution, winograd
from tests.support.programs import convolve_nhwc
from tests.support.reference import (
    assert_trees_close,
    assert_trees_equal,
    make_layer,
    sample_normal,
)


def compute_vjp(apply_block, *args):
    y, pullback = jax.vjp(apply_block, *args)
    return y, pullback(sample_normal(y.shape, 2, dtype=y.dtype))


def check_convolution(layout, shape, kernel, dtype="float32", **options):
    """Checks the fused outputs and gradients, and returns the StableHLO for a CPU."""
    input_layout, kernel_layout = layout.split(",")
    axis, outputs = input_layout.index("C"), kernel[kernel_layout.index("O")]
    options = {"window_strides": (1,) * (len(shape) - 2), "padding": "SAME"} | options
    groups = shape[axis] // kernel[kernel_layout.index("I")]
    options |= {
        "dimension_numbers": (input_layout, kernel_layout, input_layout),
        "feature_group_count": groups,
    }

    def apply_block(x, kernel):
        z = lax.conv_general_dilated(x, kernel, **options)
        return jaxbn.batch_norm(*make_layer(outputs), z, training=True, axis=axis, dtype=float)[0]

    args = (
        sample_normal(shape, dtype=jnp.dtype(dtype)),
        sample_normal(kernel, 1, dtype=jnp.dtype(dtype)),
    )
    fused = jax.jit(partial(compute_vjp, jaxbn.fuse(apply_block))).trace(*args)
    assert fused.lower(lowering_platforms=("cuda",)).as_text().count("stablehlo.convolution") == 3
    expected = jax.jit(partial(compute_vjp, apply_block))(*(np.float32(a) for a in args))
    assert_trees_close(
        fused.lower().compile()(*args), expected, 2e-5 if dtype == "float32" else 2e-2
    )
    return fused.lower().as_text()


INPUT_DILATION = {"lhs_dilation": (2, 1), "padding": [(1, 1), (0, 2)]}
NEGATIVE_PADDING = {"rhs_dilation": (2, 1), "padding": [(3, -1), (0, 4)]}


@pytest.mark.parametrize(
    ("layout", "shape", "kernel", "options"),
    [
        ("NHWC,HWIO", (4, 7, 6, 3), (3, 3, 1, 3), {"dtype": "bfloat16"}),
        ("NHWC,HWIO", (1, 9, 8, 3), (3, 2, 1, 6), {"window_strides": (2, 3), "padding": "VALID"}),
        ("NCHW,OIHW", (5, 3, 8, 8), (3, 1, 2, 3), NEGATIVE_PADDING),
        ("NWHC,OHWI", (2, 5, 4, 2), (2, 3, 2, 1), INPUT_DILATION),
        ("NWC,WIO", (3, 100, 2), (89, 1, 2), {"window_strides": (4,)}),
        ("NCHW,OIHW", (2, 6, 5, 4), (3, 6, 1, 1), {"window_strides": (2, 3)}),
        ("NHWC,HWIO", (2, 5, 4, 3), (1, 1, 3, 5), INPUT_DILATION),
    ],
)
def test_depthwise_and_pointwise_convolutions_are_replaced(layout, shape, kernel, options):
    assert "stablehlo.convolution" not in check_convolution(layout, shape, kernel, **options)


@pytest.mark.parametrize(
    ("layout", "shape", "kernel", "options"),
    [
        ("NHWC,HWIO", (2, 8, 7, 3), (3, 2, 3, 4), {"window_strides": (3, 2)} | NEGATIVE_PADDING),
        ("NCHW,OIHW", (2, 6, 5, 4), (9, 2, 3, 2), INPUT_DILATION),
        ("NWC,WIO", (2, 9, 128), (3, 128, 2), {"window_strides": (2,)}),
        ("NDHWC,DHWIO", (2, 4, 3, 3, 4), (2, 1, 3, 2, 2), {"dtype": "bfloat16"}),
    ],
)
def test_full_and_grouped_convolutions(layout, shape, kernel, options):
    check_convolution(layout, shape, kernel, **options)


@pytest.fixture
def force_tile(monkeypatch):
    """Returns a function that selects Winograd's algorithm with a given tile, for any size."""

    def select_tile(tile_sizes):
        monkeypatch.setattr(
            winograd.Winograd, "estimate_cost", lambda self, *_: self.tile_sizes != tile_sizes
        )

    return select_tile


@pytest.mark.parametrize(
    ("tile_sizes", "size", "outputs", "padding"),
    [
        ((4, 4), (9, 6), 3, "SAME"),
        ((2, 3), (7, 6), 4, [(0, 2), (-1, 1)]),
        ((3, 4), (5, 11), 11, "VALID"),  # With this many outputs, the gradients share nothing.
    ],
)
def test_winograd_matches_direct_convolution(force_tile, tile_sizes, size, outputs, padding):
    force_tile(tile_sizes)
    text = check_convolution(
        "NHWC,HWIO", (2, *size, 5), (3, 3, 5, outputs), padding=padding, precision="default"
    )
    assert "stablehlo.convolution" not in text


@pytest.mark.parametrize(
    ("layout", "shape", "kernel", "options"),
    [
        ("NHWC,HWIO", (1, 19, 5, 4), (3, 3, 4, 3), {"precision": "default"}),
        ("NCHW,OIHW", (2, 6, 23, 4), (9, 2, 3, 2), {"window_strides": (2, 1)} | NEGATIVE_PADDING),
        ("NWHC,OHWI", (2, 11, 7, 2), (3, 3, 2, 2), {"window_strides": (2, 2)} | INPUT_DILATION),
    ],
)
def test_strips_match_the_whole_convolution(
    monkeypatch, force_tile, layout, shape, kernel, options
):
    force_tile((4, 4))
    monkeypatch.setattr(convolution, "MAX_TEMPORARIES", 400)
    monkeypatch.setattr(convolution, "TEMPORARIES_PER_WEIGHT", 0)
    assert "stablehlo.while" in check_convolution(layout, shape, kernel, **options)


@pytest.mark.parametrize(
    ("shape", "taps", "groups"),
    [((1, 512, 512, 64), 3, 1), ((2, 256, 256, 32), 7, 1), ((1, 64, 64, 64, 16), 3, 2)],
)
def test_temporaries_stay_proportional_to_the_input(shape, taps, groups):
    x = jax.ShapeDtypeStruct(shape, jnp.float32)
    kernel_shape = (*[taps] * (x.ndim - 2), shape[-1] // groups, shape[-1])
    layer = nn.Conv(shape[-1], kernel_shape[:-2], feature_group_count=groups, use_bias=False)
    fused = jaxbn.fuse(lambda x, kernel: layer.apply({"params": {"kernel": kernel}}, x))
    step = jax.jit(lambda x, kernel, dy: jax.vjp(fused, x, kernel)[1](dy))
    with jax.default_matmul_precision("default"):
        program = step.lower(x, jax.ShapeDtypeStruct(kernel_shape, x.dtype), x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * x.size * x.dtype.itemsize


@pytest.mark.optimized
def test_a_strided_depthwise_block_stores_its_input_once_at_inference():
    def apply_block(x, expansion, kernel):
        hidden = jax.nn.relu6(convolve_nhwc(x, expansion) + 1)
        return convolve_nhwc(hidden, kernel, (2, 2), feature_group_count=96)

    shapes = (8, 64, 64, 16), (1, 1, 16, 96), (3, 3, 1, 96)
    args = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    program = jax.jit(jaxbn.fuse(apply_block)).lower(*args).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1.25 * 8 * 64 * 64 * 96 * 4


@pytest.mark.parametrize("mean", [0, 10])
def test_winograd_is_within_1e_5_of_float64(mean):
    x = np.maximum(sample_normal((2, 16, 16, 256), dtype=np.float32) + mean, 0)
    kernel = np.asarray(sample_normal((3, 3, 256, 128), 1))
    fused = jax.jit(jaxbn.fuse(partial(convolve_nhwc, padding="VALID", precision="default")))
    assert "stablehlo.convolution" not in fused.lower(x, kernel).as_text()
    windows = np.lib.stride_tricks.sliding_window_view(np.float64(x), (3, 3), (1, 2))
    expected = np.einsum("nhwcij,ijck->nhwk", windows, np.float64(kernel), optimize=True)
    assert abs(np.asarray(fused(x, kernel)) - expected).max() < 1e-5 * abs(expected).max()


def test_winograd_confines_nan_to_its_own_tiles_and_example():
    x, kernel = sample_normal((2, 16, 16, 128)), sample_normal((3, 3, 128, 128), 1)
    x = jnp.asarray(x).at[0, 5, 6, 0].set(np.nan)
    fused = jax.jit(jaxbn.fuse(partial(convolve_nhwc, kernel=kernel, precision="default")))
    assert "stablehlo.convolution" not in fused.lower(x).as_text()
    is_nan = np.isnan(fused(x))
    assert is_nan[0, 4:7, 5:8].all()
    assert is_nan.sum() == is_nan[0, 4:8, 4:8].sum()


@pytest.mark.parametrize(
    ("shape", "uses_winograd"),
    [((8, 28, 28, 128), True), ((1, 7, 7, 512), False), ((8, 64, 64, 8), False)],
)
def test_winograd_is_chosen_by_shape(shape, uses_winograd):
    x, kernel = (jax.ShapeDtypeStruct(s, "float32") for s in (shape, (3, 3, shape[-1], shape[-1])))
    fused = jax.jit(jaxbn.fuse(partial(convolve_nhwc, precision="default")))
    assert ("stablehlo.convolution" not in fused.lower(x, kernel).as_text()) == uses_winograd


def test_vmap_counts_toward_the_batch_size():
    convolve = partial(convolve_nhwc, kernel=sample_normal((3, 3, 64, 64)), precision="default")
    x, fused = jax.ShapeDtypeStruct((16, 1, 8, 8, 64), jnp.float32), jaxbn.fuse(convolve)
    assert "stablehlo.convolution" not in jax.jit(jax.vmap(fused)).lower(x).as_text()


@pytest.mark.parametrize(("precision", "dtype"), [("highest", "float32"), ("default", "float64")])
def test_a_causal_kernel_ignores_later_rows_at_full_precision(x64, precision, dtype):
    x, kernel = (np.array(sample_normal(s), dtype) for s in [(1, 16, 16, 128), (3, 3, 128, 128)])
    kernel[2] = 0
    shifted = x + np.where(np.arange(16)[:, None, None] >= 7, 1e4, 0).astype(dtype)
    convolve = partial(convolve_nhwc, kernel=kernel, precision=precision)
    fused = jax.jit(jaxbn.fuse(convolve))
    assert_trees_equal(fused(shifted)[:, :7], fused(x)[:, :7])


def test_a_convolution_after_its_norm_is_replaced_at_inference():
    kernel = sample_normal((3, 3, 1, 4), 1)

    def apply_block(x):
        y, _ = jaxbn.batch_norm(*make_layer(4), x, training=False)
        return convolve_nhwc(y, kernel, padding="VALID", feature_group_count=4)

    x, fused = sample_normal((2, 5, 5, 4)), jaxbn.fuse(apply_block)
    assert fused.explain(x).rows[0].done[0] == "folded forward"
    assert "stablehlo.convolution" not in jax.jit(fused).lower(x).as_text()
    assert_trees_close(jax.jit(fused)(x), apply_block(x))


def test_a_gradient_exports_for_any_batch_size():
    kernels = (
        sample_normal((3, 3, 1, 4), 1),
        sample_normal((1, 1, 4, 4), 2),
        sample_normal((3, 3, 2, 4), 3),
    )

    def apply_block(kernels, x):
        for kernel in kernels:
            x = convolve_nhwc(x, kernel, (2, 1), feature_group_count=4 // kernel.shape[2])
        y, _ = jaxbn.batch_norm(*make_layer(4), x, training=False)
        return jnp.sin(lax.reduce_window(y, -np.inf, lax.max, (1, 1, 2, 1), (1,) * 4, "SAME")).sum()

    x, shape = sample_normal((3, 9, 4, 4)), jax.export.symbolic_shape("batch, 9, 4, 4")
    gradient = jax.jit(jax.grad(jaxbn.fuse(apply_block)))
    exported = jax.export.export(gradient)(kernels, jax.ShapeDtypeStruct(shape, x.dtype))
    assert "select_and_scatter" not in exported.mlir_module()
    assert_trees_close(exported.call(kernels, x), jax.jit(jax.grad(apply_block))(kernels, x))


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [((1, 3, 3, 1), (1, 2, 2, 1), "SAME"), ((1, 1, 2, 3), (1, 1, 3, 1), "VALID")],
)
def test_max_pool_gradient_selects_the_first_of_tied_maxima(window, strides, padding):
    def apply_block(x):
        y, _ = jaxbn.batch_norm(*jaxbn.init(4), x, training=False, epsilon=0)
        return lax.reduce_window(y, -np.inf, lax.max, window, strides, padding)

    x, fused = (
        np.round(sample_normal((2, 7, 6, 4))),
        jax.jit(partial(compute_vjp, jaxbn.fuse(apply_block))),
    )
    assert "select_and_scatter" not in fused.lower(x).as_text()
    assert_trees_close(fused(x), jax.jit(partial(compute_vjp, apply_block))(x), 1e-6)


@jax.custom_jvp
def apply_straight_through_sign(y):
    return jnp.sign(y)


apply_straight_through_sign.defjvps(lambda dy, *_: dy)
ACTIVATIONS = {
    "silu": lambda y, slope: jax.nn.silu(y),
    "relu6": lambda y, slope: jax.nn.relu6(y),
    "gelu": lambda y, slope: jax.nn.gelu(y),
    "hard_swish": lambda y, slope: jax.nn.hard_swish(y),
    "leaky": lambda y, slope: jax.nn.leaky_relu(y, 0.1),
    "prelu": lambda y, slope: jnp.where(y >= 0, y, slope * y),
    "maximum": lambda y, slope: jnp.maximum(y, 0),
    "custom": lambda y, slope: apply_straight_through_sign(y),
}


@pytest.mark.parametrize(
    ("name", "residual", "dtype"),
    [
        (name, index % 3 == 2, ("float32", "bfloat16")[index % 2])
        for index, name in enumerate(ACTIVATIONS)
    ],
)
def test_an_activation_keeps_its_derivative_at_non_differentiable_points(name, residual, dtype):
    x = np.float32([[-1], [0], [1], [0]]).repeat(4, 1)  # x̂ is 0 in two rows, so y is β there.
    params, state = jaxbn.Params(jnp.ones(4), jnp.float32([0, 6, 3, -3])), jaxbn.init(4)[1]

    def apply_block(x, params, slope, residual_input):
        y = jaxbn.batch_norm(params, state, x, training=True)[0].astype(dtype)
        return ACTIVATIONS[name](y + residual_input if residual else y, slope)

    args = x, params, sample_normal(4, 1, dtype=jnp.dtype(dtype)), jnp.zeros(x.shape, dtype)
    fused = jaxbn.fuse(apply_block)
    assert fused.explain(*args).rows[0].done == ("residual and " * residual + "activation",)
    actual, expected = (jax.jit(partial(compute_vjp, f))(*args) for f in (fused, apply_block))
    assert_trees_close(actual, expected, 1e-5 if dtype == "float32" else 2e-2)


def test_an_activation_whose_derivative_closes_over_an_array_is_not_fused():
    activation_fn, slope = jax.custom_jvp(lambda y: y + 0), sample_normal((6, 4), 1)
    activation_fn.defjvps(lambda dy, *_: slope * dy)
    fused = jaxbn.fuse(
        lambda x: activation_fn(jaxbn.batch_norm(*make_layer(4), x, training=True)[0])
    )
    assert fused.explain(slope).rows[0].codes == ("no_activation",)


def test_another_librarys_norm_may_follow_an_activation():
    (scale, bias), (mean, var) = make_layer(4, 1)

    def apply_block(x):
        y = jax.nn.silu(jaxbn.batch_norm(*make_layer(4), x, training=True)[0])
        return ((y - mean) * (scale * lax.rsqrt(var + 1e-5)) + bias) @ sample_normal((4, 3), 1)

    x, fused = sample_normal((6, 4)), jaxbn.fuse(apply_block)
    assert [row.done for row in fused.explain(x).rows] == [("activation",), ("folded forward",)]
    assert_trees_close(jax.jit(partial(compute_vjp, fused))(x), compute_vjp(apply_block, x))


def test_activations_with_different_derivatives_are_traced_separately():
    def compute_bias_gradient(slope):
        activation_fn = jax.custom_jvp(lambda y: y + 0)
        activation_fn.defjvps(lambda dy, *_: slope * dy)

        def apply_block(params):
            y, _ = jaxbn.batch_norm(params, make_layer(1)[1], sample_normal((4, 1)), training=True)
            return activation_fn(y).sum()

        return jax.jit(jax.grad(jaxbn.fuse(apply_block)))(make_layer(1)[0]).bias[0]

    assert_trees_equal(
        [compute_bias_gradient(2.0), compute_bias_gradient(3.0)], [np.float32(8), np.float32(12)]
    )


def test_activations_with_zero_derivatives_keep_their_own_values():
    def apply_constant_activation(value):
        activation_fn = jax.custom_jvp(lambda y: y * 0 + value)
        activation_fn.defjvps(lambda dy, *_: jnp.zeros_like(dy))
        fused = jaxbn.fuse(
            lambda x: activation_fn(jaxbn.batch_norm(*make_layer(1), x, training=True)[0])
        )
        return jax.jit(fused)(sample_normal((4, 1)))[0, 0]

    assert [apply_constant_activation(2.0), apply_constant_activation(3.0)] == [2, 3]
