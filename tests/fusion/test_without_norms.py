"""`fuse` rewrites convolutions, dense layers and max pools that have no norm beside them."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxbn
from jaxbn._kernels.cpu import convolution
from tests.support.programs import convolve_nhwc
from tests.support.reference import assert_trees_close, sample_normal

X = sample_normal((4, 3, 6, 5))
KERNELS = sample_normal((3, 1, 3, 3), 1), sample_normal((3, 3, 1, 1), 2)
STACKED_KERNELS = jax.tree.map(lambda kernel: np.stack([kernel, -kernel] * 2), KERNELS)


def apply_to_example(kernels, x):
    """A depthwise and a pointwise convolution and a max pool, channels first as in Equinox."""
    for kernel in kernels:
        group_count = 3 // kernel.shape[1]
        x = lax.conv_general_dilated(x[None], kernel, (1, 1), "SAME", None, None, None, group_count)
        x = jnp.tanh(x[0] / 4)
    return lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2), (1, 1, 1), "SAME")


apply_to_batch = jax.vmap(apply_to_example, (None, 0))


def make_gradient_fn(function):
    return jax.value_and_grad(lambda *args: jnp.sin(function(*args)).sum(), (0, 1))


def apply_in_scan(kernels, x):
    return lax.scan(lambda x, _: (apply_to_batch(kernels, x), None), x, length=2)[0]


def apply_in_cond(kernels, x):
    return lax.cond(x.sum() != 0, apply_to_batch, lambda _, x: x, kernels, x)


STEPS = {
    "fuse(vmap)": lambda fuse: make_gradient_fn(fuse(apply_to_batch)),
    "vmap(fuse)": lambda fuse: make_gradient_fn(jax.vmap(fuse(apply_to_example), (None, 0), 2)),
    "fuse(grad)": lambda fuse: fuse(make_gradient_fn(apply_to_batch)),
    "scan": lambda fuse: make_gradient_fn(fuse(apply_in_scan)),
    "cond": lambda fuse: make_gradient_fn(fuse(apply_in_cond)),
    "checkpoint": lambda fuse: make_gradient_fn(fuse(jax.checkpoint(apply_to_batch))),
    "per-example gradients": lambda fuse: jax.vmap(
        make_gradient_fn(fuse(apply_to_example)), (None, 0)
    ),
    "ensemble": lambda fuse: make_gradient_fn(jax.vmap(fuse(apply_to_batch), (0, None))),
}


def count_operations(traced, platform):
    """Returns the numbers of XLA's convolutions and of its max pool gradients."""
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    return text.count("stablehlo.convolution"), text.count("stablehlo.select_and_scatter")


@pytest.mark.parametrize("name", STEPS)
def test_a_training_step_is_rewritten_for_each_platform(name, monkeypatch):
    monkeypatch.setattr(convolution, "MIN_INFERENCE_MATMUL_CHANNELS", 1)
    args = STACKED_KERNELS if name == "ensemble" else KERNELS, X
    fused, unfused = (jax.jit(STEPS[name](f)).trace(*args) for f in (jaxbn.fuse, lambda f: f))
    convolution_count, scatter_count = count_operations(unfused, "cuda")
    assert min(convolution_count, scatter_count) > 0
    assert count_operations(fused, "cpu") == (0, 0)
    assert "stablehlo.reduce_window" not in fused.lower(lowering_platforms=("cpu",)).as_text()
    assert count_operations(fused, "cuda") == (convolution_count, 0)
    assert count_operations(fused, "tpu") == (convolution_count, scatter_count)
    assert_trees_close(fused.lower().compile()(*args), unfused.lower().compile()(*args), 2e-5)


def test_vmap_extends_the_batch_and_does_not_copy_the_kernel():
    convolve = jaxbn.fuse(lambda kernel, x: lax.conv(x[None], kernel, (1, 1), "SAME"))
    step = jax.jit(make_gradient_fn(jax.vmap(convolve, (None, 0))))
    text = step.lower(sample_normal((2, 3, 3, 3)), X).as_text()
    assert re.findall(r"feature_group_count = (\d+)", text) == ["1"] * 2  # y and ∂x.


def test_vmap_over_an_explicitly_sharded_axis():
    kernel = sample_normal((5, 2))
    with jax.set_mesh(jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))):
        step = jax.jit(make_gradient_fn(jax.vmap(jaxbn.fuse(jnp.matmul), (0, None))))
        actual = step(jax.device_put(X, jax.P("data")), kernel)
    assert_trees_close(actual, jax.jit(make_gradient_fn(jnp.matmul))(X, kernel), 2e-5)


def test_explain_lists_the_layers():
    report = jaxbn.fuse(lambda *args: apply_in_scan(*args) @ X[0, 0].T).explain(KERNELS, X)
    assert not report.rows
    assert [row.kind for row in report.layers if row.done] == [
        *("convolution", "convolution", "max pool", "dense layer")
    ]
    assert "2 convolutions, 1 max pool, 1 dense layer" in str(report)


@pytest.mark.parametrize(("backend", "expected"), [("gpu", ["max pool"]), ("tpu", [])])
def test_explain_lists_only_the_layers_of_its_platform(monkeypatch, backend, expected):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    report = jaxbn.fuse(apply_in_scan).explain(KERNELS, X)
    assert [row.kind for row in report.layers] == expected
    assert str(report).endswith("Rewritten: 1 max pool") == bool(expected)


@pytest.mark.parametrize(
    ("transform", "code"),
    [
        (lambda f: partial(lax.while_loop, lambda x: x.sum() > 1e3, f), "control_flow"),
        (
            partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable),
            "checkpoint_policy",
        ),
    ],
)
def test_the_warning_lists_the_reason_for_each_layer(transform, code):
    fused = jaxbn.fuse(transform(partial(apply_to_batch, KERNELS)))
    assert [row.codes for row in fused.explain(X).layers] == [(code,)] * 3
    with pytest.warns(UserWarning, match=code) as records:
        jax.eval_shape(fused, X)
    assert "Flax" not in str(records[0].message)


@pytest.mark.parametrize(
    ("kernel_shape", "options"),
    [
        ((3, 2, 4, 5), {"strides": (2, 1), "rhs_dilation": (1, 2)}),
        ((2, 2, 1, 8), {"strides": (1, 3), "padding": "VALID", "feature_group_count": 4}),
        (
            (2, 1, 2, 6),
            {"lhs_dilation": (2, 1), "padding": [(1, -1)] * 2, "feature_group_count": 2},
        ),
    ],
)
def test_fuse_around_grad_rewrites_the_kernel_gradient(kernel_shape, options):
    step = make_gradient_fn(partial(convolve_nhwc, **options))
    args = sample_normal((2, 7, 8, 4)), sample_normal(kernel_shape, 1)
    traced = jax.jit(jaxbn.fuse(step)).trace(*args)
    assert not re.search(r"batch_group_count = [2-9]", traced.lower().as_text())
    assert_trees_close(traced.lower().compile()(*args), jax.jit(step)(*args), 2e-5)


def test_a_dense_layer_with_fewer_rows_than_input_channels_is_not_rewritten():
    fused, kernel = jaxbn.fuse(jnp.matmul), sample_normal((8, 3))
    counts = [len(fused.explain(sample_normal((1, rows, 8)), kernel).layers) for rows in (7, 8)]
    assert counts == [0, 1]
