"""`fuse` folds any library's norms at inference, backward or forward."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax

import jaxbn
from tests.support import zoo
from tests.support.programs import convolve_nhwc
from tests.support.reference import assert_trees_close, make_layer, sample_normal
from tests.support.zoo import NORM_FORMULAS

PARAMS, STATE = make_layer(4)
X, KERNEL = sample_normal((4, 5, 5, 4), 0, 1), sample_normal((3, 3, 4, 4), 1, 0, 0.5)


def compute_gradient(model_fn, x):
    """Returns `(dx, y)`, from one compiled program."""

    def compute_loss(x):
        y = model_fn(x)
        return jnp.sin(y).sum(), y

    return jax.jit(jax.grad(compute_loss, has_aux=True))(x)


def assert_folds(model_fn, x, *done):
    """Checks the report, outputs and gradients. Returns the MLIR of a symbolic-batch export."""
    fused = jaxbn.fuse(model_fn)
    assert tuple(row.done[0] for row in fused.explain(x).rows) == done
    shape = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("b"), *x.shape[1:]), x.dtype)
    exported = jax.export.export(jax.jit(fused))(shape)
    dx, y = compute_gradient(model_fn, x)
    assert_trees_close(exported.call(x), y, 2e-5)
    assert_trees_close(compute_gradient(fused, x)[0], dx, 1e-4)
    return exported.mlir_module()


@pytest.mark.parametrize("name", zoo.NETS)
def test_norms_of_other_libraries_fold(name):
    infer_fn, _, params, state = zoo.NETS[name]()
    x = sample_normal((32, 6, 6, 3), 0, 2, 3)
    state = jaxbn.reestimate(infer_fn, params, state, [x])
    done = ["folded forward"] * (name == "keras") + ["folded once"] * 2
    assert "sqrt" not in assert_folds(lambda x: infer_fn(params, state, x)[0], x[:3], *done)


@pytest.mark.parametrize("formula", NORM_FORMULAS)
def test_equivalent_formulas_fold(formula):
    mean, var = (array[:3] for array in STATE)
    kernel = KERNEL[0, 0, :, :3]
    assert "sqrt" not in assert_folds(
        lambda x: formula(x @ kernel, mean, var), X[0, 0], "folded once"
    )


def apply_jaxbn_norm(x, **options):
    return jaxbn.batch_norm(PARAMS, STATE, x, training=False, **options)[0]


def apply_inline_norm(x):
    return (x - STATE.mean) * lax.rsqrt(STATE.var + 1e-5) * PARAMS.scale + PARAMS.bias


@pytest.mark.parametrize("norm_fn", [apply_jaxbn_norm, apply_inline_norm])
@pytest.mark.parametrize(
    "linear_op",
    [
        lambda y: y @ KERNEL[0, 0] + 1,
        lambda y: jnp.einsum("oi,bhwi->obhw", KERNEL[0, 0], y),
        lambda y: convolve_nhwc(y, KERNEL, (2, 1), "VALID", rhs_dilation=(2, 1)),
        lambda y: convolve_nhwc(y, KERNEL[:, :, :1], padding="VALID", feature_group_count=4),
        lambda y: convolve_nhwc(y, KERNEL[:, :, :2], padding="VALID", feature_group_count=2),
        lambda y: y.reshape(y.shape[0], -1) @ sample_normal((100, 2)),
        lambda y: jnp.moveaxis(y, -1, 1).reshape(y.shape[0], -1) @ sample_normal((100, 2)),
    ],
)
def test_a_norm_folds_into_the_following_linear_op(norm_fn, linear_op):
    assert "sqrt" not in assert_folds(lambda x: linear_op(norm_fn(x)), X, "folded forward")


@pytest.mark.parametrize("norm_fn", [apply_jaxbn_norm, apply_inline_norm])
def test_norms_on_both_sides_fold_into_one_matmul(norm_fn):
    assert_folds(lambda x: norm_fn(norm_fn(x) @ KERNEL[0, 0]), X, "folded forward", "folded once")


def test_scanned_layers_fold_in_both_directions():
    stack = jax.tree.map(lambda a: jnp.stack([a, 2 * a]), (KERNEL[0, 0], STATE))

    def apply_block(x, weights):
        kernel, (mean, var) = weights
        x = NORM_FORMULAS[0](x, mean, var) @ kernel
        return jnp.tanh(NORM_FORMULAS[0](x, mean, var)), None

    assert_folds(lambda x: lax.scan(apply_block, x, stack)[0], X, "folded forward", "folded once")


@pytest.mark.filterwarnings("ignore:fuse changed nothing")
@pytest.mark.parametrize(
    ("model_fn", "code"),
    [
        (lambda x: convolve_nhwc(apply_inline_norm(x), KERNEL), "padding"),
        (lambda x: jax.nn.relu(apply_inline_norm(x)) @ KERNEL[0, 0], "no_linear_op"),
        (lambda x: (y := apply_inline_norm(x)) @ KERNEL[0, 0] + y, "no_linear_op"),
        (lambda x: apply_jaxbn_norm(x, activation="relu") @ KERNEL[0, 0], "unsupported_option"),
        (
            lambda x: jnp.einsum("bhwc,wo->bhoc", apply_inline_norm(x), sample_normal((5, 2))),
            "channel_layout",
        ),
        (lambda x: apply_jaxbn_norm(x).reshape(-1, 2) @ KERNEL[0, 0, :2], "channel_layout"),
        (
            lambda x: apply_jaxbn_norm(x.astype("bfloat16")) @ KERNEL[0, 0].astype("bfloat16"),
            "low_precision",
        ),
        (
            lambda x: NORM_FORMULAS[0](x + 1e6, STATE.mean * 1e6, STATE.var) @ KERNEL[0, 0],
            "mean_too_large",
        ),
        (
            lambda x: (c := x @ KERNEL[0, 0] - STATE.mean) * lax.rsqrt(STATE.var + 1) * c,
            "multiple_users",
        ),
        (lambda x: lax.while_loop(lambda x: x.sum() > 1e9, apply_inline_norm, x), "control_flow"),
    ],
)
def test_an_unfolded_norm_has_a_reason_code(model_fn, code):
    assert code in jaxbn.fuse(model_fn).explain(X).rows[0].codes
    assert_trees_close(jax.jit(jaxbn.fuse(model_fn))(X), model_fn(X))


def test_other_square_roots_do_not_match():
    def model_fn(x):
        x = jax.nn.standardize(x @ KERNEL[0, 0]) / jnp.sqrt(4.0)
        return x @ (KERNEL[0, 0] / jnp.linalg.norm(KERNEL[0, 0], axis=0))

    assert not jaxbn.fuse(model_fn).explain(X).rows


@pytest.mark.parametrize("converted", [False, True])
def test_explain_reports_layer_paths(converted):
    model = nn.Sequential([nn.Sequential([nn.Dense(4), nn.BatchNorm(True)]) for _ in range(2)])
    variables = model.init(jax.random.key(0), X)
    model = jaxbn.linen.convert(model) if converted else model
    partial_report, argument_report = (
        jaxbn.fuse(partial(model.apply, variables)).explain(X),
        jaxbn.fuse(model.apply).explain(variables, X),
    )
    assert [row.scope for row in partial_report.rows] == ["layers_0/layers_1", "layers_1/layers_1"]
    assert [row.scope for row in argument_report.rows] == [row.scope for row in partial_report.rows]
    assert {row.done for row in partial_report.rows} == {("folded once",)}
    assert {row.codes[0] for row in argument_report.rows} == {"traced_weights"}
    closure_report = jaxbn.fuse(lambda x: model.apply(variables, x)).explain(X)
    assert closure_report.rows == partial_report.rows

    model = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
    model.eval()
    model = jaxbn.nnx.convert(model) if converted else model
    assert jaxbn.fuse(model).explain(X).rows[0][:3:2] == ("layers/1", ("folded once",))
