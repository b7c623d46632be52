"""`check_gradients` fails the usual mistakes and passes correct code, whatever its inputs."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbn
from tests.support.reference import make_layer, sample_normal

INITIAL, GENERIC = jaxbn.init(4)[0], make_layer(4)[0]
X, BFLOAT16_X = sample_normal((30, 4), 0, 3, 2), sample_normal((512, 4), dtype=jnp.bfloat16)
MASK = (np.arange(512) % 100 > 0)[:, None]
STANDARDIZED_X = np.float32((-1) ** np.arange(30)[:, None] * np.ones(4))
# Each of these hides at least one mistake.
INPUTS = {
    "initial params, standardized x": (INITIAL, STANDARDIZED_X, {}),
    "zero scale, zero dy": (INITIAL._replace(scale=jnp.zeros(4)), X, {"dy": jnp.zeros((30, 4))}),
    "constant channels, dy of ones": (INITIAL, jnp.zeros((30, 4)), {"dy": jnp.ones((30, 4))}),
    "two rows": (INITIAL, 100 * STANDARDIZED_X[:2], {}),
    "tiny epsilon": (GENERIC, X, {"epsilon": 1e-12}),
    "masked bfloat16": (INITIAL, BFLOAT16_X, {"mask": MASK}),
}
FORWARD_MISTAKES = [
    "bias before scale",
    "m - 1 in the variance",
    "no gradient through the mean",
    "no gradient through the variance",
    "epsilon outside the root",
    "no epsilon",
    "running statistics",
    "absolute scale",
]
BACKWARD_MISTAKES = [
    "no scale",
    "dscale from y",
    "m - 1",
    "no mean term",
    "no variance term",
    "sign of the variance term",
    "no division by the std",
    "x is not centered",
    "epsilon outside the root",
    "no epsilon",
    "running statistics",
    "mean for sum",
    "wrong axis",
    "nan",
]


@jax.jit  # `enabled` is traced, so that all mistakes share one program per shape.
def apply_forward(enabled, mask, epsilon, params, x):
    def choose(mistake, wrong, right):
        return jnp.where(enabled[FORWARD_MISTAKES.index(mistake)], wrong, right)

    values, weights = x.astype(jnp.float32), jnp.ones((len(x), 1)) * mask
    m = weights.sum()
    mean = choose("running statistics", 0, (weights * values).sum(0) / m)
    mean = choose("no gradient through the mean", jax.lax.stop_gradient(mean), mean)
    var = (weights * (values - mean) ** 2).sum(0) / choose("m - 1 in the variance", m - 1, m)
    var = choose("running statistics", 1, var)
    var = choose("no gradient through the variance", jax.lax.stop_gradient(var), var)
    outer_epsilon = choose("epsilon outside the root", epsilon, 0)
    std = jnp.sqrt(var + choose("no epsilon", 0, epsilon - outer_epsilon)) + outer_epsilon
    scale = choose("absolute scale", jnp.where(params.scale < 0, -1, 1), 1) * params.scale
    bias = choose("bias before scale", scale, 1) * params.bias
    return ((values - mean) / std * scale + bias).astype(x.dtype)


def make_forward(mistake=None, mask=True, epsilon=1e-5, dy=None):
    return partial(apply_forward, np.array(FORWARD_MISTAKES) == mistake, mask, epsilon)


def make_backward(mistake=None, mask=True, epsilon=1e-5, dy=None):
    @np.errstate(all="ignore")
    def backward(params, x, dy):
        dtype, weights = x.dtype, np.ones((len(x), 1), np.float32) * mask
        scale, bias, x, dy = (np.asarray(array, np.float32) for array in (*params, x, dy))
        m = weights.sum()
        mean = (weights * x).sum(0) / m
        var = (weights * (x - mean) ** 2).sum(0) / m
        mean, var = (0, 1) if mistake == "running statistics" else (mean, var)
        std = {
            "epsilon outside the root": np.sqrt(var) + epsilon,
            "no epsilon": np.sqrt(var),
        }.get(mistake, np.sqrt(var + epsilon))
        x_hat = (x if mistake == "x is not centered" else x - mean) / std
        dscale, dbias = (dy * x_hat).sum(0), dy.sum(0)
        mean_term = {"no mean term": 0, "wrong axis": dy.sum(1, keepdims=True)}.get(mistake, dbias)
        sign = {"no variance term": 0, "sign of the variance term": -1}.get(mistake, 1)
        dx = dy - weights * (mean_term + sign * x_hat * dscale) / (m - (mistake == "m - 1"))
        dx *= {"no scale": 1 / std, "no division by the std": scale, "nan": np.nan}.get(
            mistake, scale / std
        )
        if mistake == "dscale from y":
            dscale = (dy * (scale * x_hat + bias)).sum(0)
        divisor = m if mistake == "mean for sum" else 1
        return dx.astype(dtype), jaxbn.Params(dscale / divisor, dbias / divisor)

    return backward


def check_functions(params, x, options, forward_mistake=None, backward_mistake=None):
    return jaxbn.check_gradients(
        params,
        x,
        forward=make_forward(forward_mistake, **options),
        backward=make_backward(backward_mistake, **options),
        **options,
    )


def get_failed_routes(report):
    return {row.route for row in report.rows if not row.passed}


@pytest.mark.parametrize("case", INPUTS)
def test_every_mistake_fails(case):
    # The routes are independent, so one call checks a mistake of each.
    for index, backward_mistake in enumerate(BACKWARD_MISTAKES):
        forward_mistake = FORWARD_MISTAKES[index] if index < len(FORWARD_MISTAKES) else None
        report = check_functions(*INPUTS[case], forward_mistake, backward_mistake)
        expected = {"your backward"} | ({"jax.grad of your forward"} if forward_mistake else set())
        assert get_failed_routes(report) == expected, (forward_mistake, backward_mistake, report)


@pytest.mark.parametrize("case", INPUTS)
def test_correct_code_passes(case):
    params, x, options = INPUTS[case]

    @jax.jit
    def apply_flax(params, x):
        layer = nn.BatchNorm(False, epsilon=options.get("epsilon", 1e-5), dtype=x.dtype)
        variables = {"params": params._asdict(), "batch_stats": jaxbn.init(4)[1]._asdict()}
        return layer.apply(variables, x, mask=options.get("mask"), mutable="batch_stats")[0]

    for report in (
        check_functions(params, x, options),
        jaxbn.check_gradients(params, x, **options),
        jaxbn.check_gradients(params, x, forward=apply_flax, **options),
    ):
        assert report.passed, report
        assert not report.notes


def test_m_minus_one_fails_in_a_large_batch():
    params, x = jaxbn.init(1)[0], sample_normal((65536, 1))
    assert check_functions(params, x, {})
    report = check_functions(params, x, {}, "m - 1 in the variance", "m - 1")
    assert get_failed_routes(report) == {"your backward", "jax.grad of your forward"}
    assert {row.point for row in report.rows if not row.passed} == {"a small batch"}


def test_report_names_the_point_that_failed():
    report = check_functions(INITIAL, X, {}, "no epsilon", "no scale")
    points = {row[:2]: row.point for row in report.rows if not row.passed}
    assert points["jax.grad of your forward", "y"] == "a variance near epsilon"
    assert points["your backward", "dx"] == "generic inputs"
    assert "MISMATCH at generic inputs" in str(report)
    assert str(report).endswith("FAILED")


def reshape_to_30_rows(params, x, dy):
    return make_backward()(params, np.reshape(x, (30, 4)), dy)


def divide_by_30(params, x, dy):
    x, dy = np.asarray(x), np.asarray(dy)
    std = np.sqrt(x.var(0) + 1e-5)
    x_hat = (x - x.mean(0)) / std
    dscale, dbias = (dy * x_hat).sum(0), dy.sum(0)
    return np.asarray(params.scale) / std * (dy - (dbias + x_hat * dscale) / 30), (dscale, dbias)


def round_to_bfloat16(params, x, dy):
    dx, dparams = make_backward(mask=MASK)(params, x, dy)
    return dx.astype(jnp.bfloat16).astype(x.dtype), dparams


@pytest.mark.parametrize(
    ("backward", "x", "options", "point"),
    [
        (reshape_to_30_rows, X, {}, "a small batch"),
        (divide_by_30, X, {}, "a small batch"),
        (round_to_bfloat16, BFLOAT16_X, {"mask": MASK}, "float32 inputs"),
    ],
)
def test_code_for_one_shape_or_dtype_passes(backward, x, options, point):
    report = jaxbn.check_gradients(INITIAL, x, backward=backward, **options)
    assert report.passed, report
    assert f"not checked at {point}" in str(report)


@pytest.mark.parametrize("mistake", [None, "no mean term"])
@pytest.mark.parametrize("ignored", ["x", "params", "params and x"])
def test_a_backward_that_closes_over_its_inputs(ignored, mistake):
    def backward(params, x, dy):
        params, x = GENERIC if "params" in ignored else params, X if "x" in ignored else x
        return make_backward(mistake)(params, x, dy)

    report = jaxbn.check_gradients(GENERIC, X, dy=jnp.zeros_like(X), backward=backward)
    assert report.passed == (mistake is None), report
    assert f"ignores {ignored}," in str(report)


@pytest.mark.parametrize("mistake", [None, "no scale"])
def test_a_forward_that_stores_values(mistake):
    stored = {"running_mean": 0}

    def forward(params, x):
        stored.update(inputs=(params, x), running_mean=stored["running_mean"] + x.mean(0))
        return make_forward()(params, x)

    def backward(params, x, dy):
        return make_backward(mistake)(*stored["inputs"], dy)

    report = jaxbn.check_gradients(INITIAL, X, forward=forward, backward=backward)
    assert get_failed_routes(report) == ({"your backward"} if mistake else set()), report
    assert not report.notes
