"""`backward` matches the reference, and `check_gradients` passes jaxbn's own gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbn
from jaxbn import __main__ as command
from tests.support import reference
from tests.support.reference import assert_trees_close, make_layer, sample_normal

(PARAMS, STATE), X = make_layer(4), sample_normal((30, 4), 0, 3, 2)
MASK = np.random.default_rng(0).random((6, 4, 5)) < np.array([0.7, 1, 0, 0.2])[:, None]
CASES = {
    "dense": (X, {}),
    "two examples": (X[:2], {}),
    "large mean": (sample_normal((8, 5, 4), 0, 1e6), {}),
    "constant": (jnp.full(X.shape, 1e10, jnp.float32), {}),
    "tiny variance": (X * 1e-8, {}),
    "huge variance": (X * 1e8, {}),
    "masked": (jnp.where(MASK, sample_normal((6, 4, 5)), np.nan), {"axis": 1, "mask": MASK}),
    "finite padding": (sample_normal((6, 4, 5)), {"axis": 1, "mask": MASK}),
    "one valid value": (X, {"mask": np.arange(30)[:, None] == 3, "momentum": 0.6}),
    "one valid value, default momentum": (X, {"mask": np.arange(30)[:, None] == 3}),
    "renormalized": (X, {"renorm": jaxbn.Renorm(1.5, 1.0), "epsilon": 0.1}),
}


@pytest.mark.usefixtures("strict")
@pytest.mark.parametrize("case", CASES)
def test_backward_matches_reference(case):
    x, options = CASES[case]
    dy = sample_normal(x.shape, 1, 0.5)
    expected = reference.batch_norm(PARAMS, STATE, x, dy, **options)
    actual = jaxbn.backward(PARAMS, x, dy, state=STATE, **options)
    # With two values per channel, the terms of ∂x cancel to nearly 0.
    assert_trees_close(actual, (expected.dx, expected.dscale, expected.dbias), floor=len(x) == 2)


@pytest.mark.parametrize("case", CASES)
def test_check_gradients_passes_batch_norm(case):
    x, options = CASES[case]
    report = jaxbn.check_gradients(PARAMS, x, state=STATE, **options)
    assert report.passed, report
    assert len(report.rows) == 10


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float64])
def test_other_dtypes_with_tuple_axis(dtype):
    with jax.enable_x64(dtype == jnp.float64):
        params = make_layer((2, 3), dtype=dtype)[0]._replace(bias=None)
        report = jaxbn.check_gradients(
            params, sample_normal((9, 2, 4, 3), dtype=dtype), axis=(1, 3)
        )
    assert report, report
    assert {row.quantity for row in report.rows} == {"y", "dx", "dscale"}


def test_check_gradients_passes_dy_to_backward():
    dy, cotangents = sample_normal(X.shape, 1), []

    def backward(params, x, dy):
        cotangents.append(dy)
        return jaxbn.backward(params, x, dy)

    assert jaxbn.check_gradients(PARAMS, X, dy=dy, backward=backward)
    assert any(np.array_equal(cotangent, dy) for cotangent in cotangents)


def test_finite_differences_catch_a_fault_in_autodiff(monkeypatch):
    sqrt = jnp.sqrt
    monkeypatch.setattr(jnp, "sqrt", lambda value: jax.lax.stop_gradient(sqrt(value)))
    # No other test has this shape, so the reference is traced again, and for this test alone.
    report = jaxbn.check_gradients(
        PARAMS, X[:3], forward=lambda params, x: x, backward=lambda params, x, dy: (dy, params)
    )
    assert ("finite differences", "dx") in [row[:2] for row in report.rows if not row.passed]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"forward": lambda p, x: (x, STATE)}, TypeError, "forward must return y alone"),
        ({"backward": lambda p, x, dy: dy}, TypeError, "backward must return"),
        ({"backward": lambda p, x, dy: (dy.T, p)}, ValueError, "dx of shape"),
        ({"renorm": jaxbn.Renorm()}, ValueError, "needs state="),
        ({"dy": jnp.ones(4)}, ValueError, "dy has shape"),
    ],
)
def test_check_gradients_rejects_invalid_argument(options, error, message):
    with pytest.raises(error, match=message):
        jaxbn.check_gradients(PARAMS, X, **options)


def test_command_reports_and_sets_its_exit_status(monkeypatch, capsys):
    assert command.main() == 0
    assert capsys.readouterr().out.count("PASSED") == 5
    failed = jaxbn.check_gradients(PARAMS, X, forward=lambda params, x: x)
    monkeypatch.setattr(command, "run_gradient_checks", lambda: [failed])
    assert command.main() == 1
    assert "MISMATCH" in capsys.readouterr().out
