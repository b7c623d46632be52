"""`fuse` does what it reports, and preserves effects, shardings, metadata and policies."""

import re
import typing
from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import errors, nnx
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

import jaxbn
from jaxbn._fusion.norms import ReasonCode
from jaxbn._layers import dispatch
from tests.support import reference
from tests.support.programs import convolve_nhwc
from tests.support.reference import (
    assert_trees_close,
    assert_trees_equal,
    make_layer,
    sample_normal,
)

PARAMS, STATE = make_layer(4)
X, KERNEL = sample_normal((4, 5, 5, 4), 0, 1), sample_normal((4, 4), 1, 0, 0.5)
CPU_LAYERS = "faster layers around it"


def apply_norm(x, training=True, **options):
    return jaxbn.batch_norm(PARAMS, STATE, x, training=training, **options)[0]


def get_codes(model_fn, x=X):
    (row,) = jaxbn.fuse(model_fn).explain(x).rows
    return row.codes


@jax.custom_jvp
def relu(y):
    """Has the name and the values of `jax.nn.relu`, but not its derivative."""
    return jnp.maximum(y, 0)


relu.defjvps(lambda dy, *_: dy)
apply_inference_norm = partial(apply_norm, training=False)


@pytest.mark.filterwarnings("ignore:fuse changed nothing")
@pytest.mark.parametrize(
    ("model_fn", "changes", "code"),
    [
        (
            lambda x: jax.nn.relu(apply_norm(convolve_nhwc(x, KERNEL[None, None], (2, 2)))),
            ("ReLU", CPU_LAYERS),
            None,
        ),
        (lambda x: jax.nn.relu(apply_norm(x) + jnp.sin(x)), ("residual and ReLU",), None),
        (
            lambda x: jax.jit(jax.nn.relu)(jax.jit(apply_norm)(jax.jit(jnp.dot)(x, KERNEL))),
            ("ReLU", CPU_LAYERS),
            None,
        ),
        (
            lambda x: jax.nn.relu((z := x @ KERNEL) + apply_norm(z)),
            ("residual and ReLU", CPU_LAYERS),
            None,
        ),
        (lambda x: relu(apply_norm(x)), ("activation",), None),
        (lambda x: jax.nn.silu(apply_norm(x) + x), ("residual and activation",), None),
        (lambda x: jax.nn.relu(apply_norm(x).astype("f2")), ("ReLU",), None),
        (lambda x: jax.nn.softmax(apply_norm(x)), (), "no_activation"),
        (lambda x: jax.nn.relu(apply_norm(x, mask=X > 0) + x), (), "unsupported_option"),
        (
            lambda x: jax.checkpoint(lambda x, w: apply_inference_norm(x @ w + 1.0 * w[0]))(
                x, KERNEL
            ),
            ("folded once", CPU_LAYERS),
            None,
        ),
        (
            lambda x: lax.scan(
                lambda x, _: (apply_inference_norm(x @ KERNEL), None), x, length=2, reverse=True
            ),
            ("folded once", CPU_LAYERS),
            None,
        ),
        (lambda x: apply_inference_norm(z := x @ KERNEL) + z, (CPU_LAYERS,), "multiple_users"),
        (lambda x: apply_inference_norm(x @ KERNEL + x @ KERNEL), (CPU_LAYERS,), "not_a_bias"),
        (lambda x: apply_inference_norm(x @ x[0, 0, :4]), (CPU_LAYERS,), "traced_weights"),
        (
            lambda x: apply_inference_norm(x @ KERNEL, adapt=0.1),
            (CPU_LAYERS,),
            "unsupported_option",
        ),
        (
            lambda x: apply_inference_norm(x @ KERNEL + 1e6 * KERNEL[0]),
            (CPU_LAYERS,),
            "mean_too_large",
        ),
        (
            lambda x: apply_inference_norm(x.astype("f2") @ KERNEL.astype("f2"), epsilon=1e14),
            (CPU_LAYERS,),
            "too_few_inputs",
        ),
        (
            lambda x: apply_inference_norm(
                jnp.dot(x.astype("f2"), KERNEL.astype("f2"), preferred_element_type="f4")
            ),
            (CPU_LAYERS,),
            "low_precision",
        ),
        (
            jax.vmap(lambda x: apply_inference_norm(x @ KERNEL), 1, 2),
            ("folded once", CPU_LAYERS),
            None,
        ),
        (
            jax.vmap(lambda x: jax.nn.relu(apply_norm(x, axis_name="b")), axis_name="b"),
            ("ReLU",),
            None,
        ),
        (lambda x: jax.vmap(lambda s: s * jax.nn.relu(apply_norm(x)))(x), ("ReLU",), None),
        (jax.vmap(lambda x: apply_norm(x @ KERNEL)), (CPU_LAYERS,), "transformed"),
        (
            jax.grad(lambda x: apply_inference_norm(x @ KERNEL)[0].sum()),
            (CPU_LAYERS,),
            "transformed",
        ),
        (lambda x: lax.while_loop(lambda x: x.sum() > 50, apply_norm, x), (), "control_flow"),
    ],
)
def test_explain_reports_the_changes_and_reason_codes(model_fn, changes, code):
    fused = jaxbn.fuse(model_fn)
    row = fused.explain(X).rows[0]
    assert row.changes == changes
    assert code in row.codes if code else not row.codes
    traced = jax.jit(fused).trace(X)
    assert dispatch.batch_norm_p.name not in str(traced.jaxpr)
    leaves = jax.tree.leaves(traced.lower().compile()(X)), jax.tree.leaves(jax.jit(model_fn)(X))
    for actual, expected in zip(*leaves, strict=True):
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-5)


def test_a_reason_names_the_channel_the_value_and_the_limit():
    state = jaxbn.State(jnp.float32([0, 0, 4200, 0]), jnp.ones(4))
    fused = jaxbn.fuse(lambda x: jaxbn.batch_norm(PARAMS, state, x @ KERNEL, training=False)[0])
    (row,) = fused.explain(X).rows
    reason = dict(zip(row.codes, row.reasons, strict=True))["mean_too_large"]
    assert re.findall(r"\d[\d,.]*\b", reason) == ["4,200.0", "2", "1,000"]


def test_the_manual_lists_every_reason_code():
    manual = (Path(__file__).parents[2] / "docs" / "fuse.md").read_text("utf-8")
    codes = typing.get_args(ReasonCode.__value__)
    assert codes
    assert [code for code in codes if f"`{code}`" not in manual] == []


@pytest.mark.parametrize(("backend", "around"), [("cpu", (CPU_LAYERS,)), ("gpu", ())])
def test_explain_reports_cpu_layers_only_on_a_cpu(monkeypatch, backend, around):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    (row,) = jaxbn.fuse(lambda x: jax.nn.relu(apply_norm(x @ KERNEL))).explain(X).rows
    assert (row.around, row.codes) == (around, ())


def test_an_outer_fuse_folds_what_an_inner_one_could_not():
    inner = jax.jit(jaxbn.fuse(apply_inference_norm))
    with pytest.warns(UserWarning, match="no_linear_op"):
        actual = export_and_call(lambda x: inner(x @ KERNEL))
    assert_trees_close(actual, apply_inference_norm(X @ KERNEL))


def test_a_residual_that_depends_on_the_new_state_is_not_fused():
    def model_fn(x):
        y, state = jaxbn.batch_norm(PARAMS, STATE, x, training=True)
        return jax.nn.relu(y + x * state.var)

    assert get_codes(model_fn) == ("dependency_order",)
    with pytest.warns(UserWarning, match="dependency_order"):
        assert_trees_close(jax.jit(jaxbn.fuse(model_fn))(X), model_fn(X))


@pytest.mark.parametrize(
    "make_linear_layer",
    [
        partial(nn.ConvTranspose, 4, (3, 3), transpose_kernel=True),
        partial(nn.Einsum, (4, 4), "bhwi,oi->bhwo"),
        partial(nn.DenseGeneral, (2, 3)),
        partial(nn.Conv, 4, (3,)),  # With two batch axes, which Flax merges and splits again.
    ],
)
def test_a_linen_model_exports_with_no_norm_left(make_linear_layer):
    linear_layer = make_linear_layer(bias_init=nn.initializers.normal(1))
    axis = (-2, -1) if isinstance(linear_layer, nn.DenseGeneral) else -1
    model = nn.Sequential([linear_layer, jaxbn.linen.BatchNorm(True, axis, epsilon=1e-3), nn.relu])
    variables = jax.jit(model.init)(jax.random.key(0), X)
    variables["batch_stats"] = jax.tree.map(
        lambda a: np.square(sample_normal(a.shape)) / 100, variables["batch_stats"]
    )
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 5, 5, 4"), jnp.float32)
    exported = jax.export.export(jax.jit(jaxbn.fuse(partial(model.apply, variables))))(x)
    assert not re.search(r"stablehlo\.(r?sqrt|subtract)", exported.mlir_module())
    assert_trees_close(exported.call(X), jax.jit(model.apply)(variables, X))


def test_effects_and_static_arguments_are_preserved():
    callback_values = []

    def model_fn(x, training):
        jax.debug.callback(callback_values.append, x.sum())
        return apply_norm(x @ KERNEL, training)

    assert_trees_close(
        jax.jit(jaxbn.fuse(model_fn), static_argnames="training")(X, True), apply_norm(X @ KERNEL)
    )
    jax.effects_barrier()
    assert_trees_close(callback_values, [X.sum()])
    assert_trees_equal(jaxbn.fuse(model_fn)(X, False), apply_norm(X @ KERNEL, False))


@pytest.mark.parametrize("parallelism", ["explicit", "shard_map"])
def test_sharded_gradients_match_a_single_device(parallelism):
    def loss_fn(kernel, x, **options):
        y = jax.nn.relu(apply_norm(convolve_nhwc(x, kernel[None, None], (2, 1)), **options))
        return jnp.sin(y).sum()

    mesh = jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P()}
    mapped = jax.shard_map(
        lambda *args: lax.psum(jaxbn.fuse(loss_fn)(*args, axis_name="data"), "data"),
        mesh=mesh,
        **specs,
    )
    with jax.set_mesh(mesh):
        gradient_fn = jax.jit(
            jax.grad(mapped if parallelism == "shard_map" else jaxbn.fuse(loss_fn))
        )
        actual = gradient_fn(KERNEL, jax.device_put(X, jax.P("data")))
    assert_trees_close(actual, jax.jit(jax.grad(loss_fn))(KERNEL, X), 1e-4)


def test_a_deep_constant_expression_is_evaluated():
    def model_fn(x):
        kernel = KERNEL / 4
        for _ in range(12):
            kernel = 1.5 * kernel - 0.5 * kernel @ kernel.T @ kernel
        return apply_inference_norm(x @ kernel)

    assert_trees_close(jax.jit(jaxbn.fuse(model_fn))(X), model_fn(X))


def export_and_call(model_fn):
    exported = jax.export.export(jax.jit(jaxbn.fuse(model_fn)))(X)
    assert "sqrt" not in exported.mlir_module()
    return exported.call(X)


@pytest.mark.parametrize("transform", [lambda f: f, jax.checkpoint])
def test_scanned_layers_fold_at_trace_time(transform):
    layers = [(sample_normal((4, 4), i), *make_layer(4, i)) for i in range(3)]
    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *layers)

    def apply_block(x, weights):
        kernel, params, state = weights
        return jaxbn.batch_norm(params, state, x @ (kernel + KERNEL), training=False)[0], None

    expected = X
    for kernel, *norm_weights in layers[::-1]:
        expected = reference.batch_norm(
            *norm_weights, expected @ (kernel + KERNEL), training=False
        ).y
    assert_trees_close(
        export_and_call(lambda x: lax.scan(transform(apply_block), x, stacked, reverse=True)[0]),
        expected,
    )


def test_an_nnx_model_with_remat_exports():
    class Model(nnx.Sequential):
        @nnx.remat
        def __call__(self, x):
            return super().__call__(x)

    model = Model(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), jaxbn.nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
    with pytest.raises(errors.TraceContextError, match=r"model.eval\(\)"):
        export_and_call(model)
    model.eval()
    assert_trees_close(export_and_call(model), model(X))


def test_fuse_warns_if_it_finds_no_norm():
    layer = nn.BatchNorm(False)
    fused = jaxbn.fuse(
        partial(layer.apply, jax.jit(layer.init)(jax.random.key(0), X), mutable=True)
    )
    with pytest.warns(UserWarning, match="convert"):
        jax.eval_shape(fused, X)


@pytest.mark.parametrize("setting", ["guard", "folding"])
def test_fuse_supports_transfer_guards_and_eager_constant_folding(setting):
    model_fn = jaxbn.fuse(lambda x: apply_inference_norm(x @ KERNEL))
    original_setting = jax.config.eager_constant_folding
    try:
        jax.config.update("eager_constant_folding", setting == "folding")
        with jax.transfer_guard_host_to_device("disallow" if setting == "guard" else "allow"):
            assert "sqrt" not in str(jax.make_jaxpr(model_fn)(X))
            assert setting == "folding" or jaxbn.fuse(jnp.negative)(X).shape == X.shape
    finally:
        jax.config.update("eager_constant_folding", original_setting)


@pytest.mark.parametrize("training", [True, False])
def test_a_matmul_keeps_its_metadata_and_name_scope(training):
    def model_fn(x):
        with set_xla_metadata(tag="yes"), jax.named_scope("projection"):
            z = x @ KERNEL
        return jax.nn.relu(apply_norm(z, training))

    assert jaxbn.fuse(model_fn).explain(X).rows[0].done
    lines = re.findall(r".* dot\(.*", jax.jit(jaxbn.fuse(model_fn)).lower(X).as_text("hlo"))
    assert {'tag="yes"' in line for line in lines} == {True}
    assert "projection" in jax.jit(jaxbn.fuse(model_fn)).lower(X).as_text(debug_info=True)


def test_a_matmul_keeps_its_out_sharding():
    def model_fn(x):
        return jax.nn.relu(
            apply_norm(jnp.einsum("bhwi,io->bhwo", x, KERNEL, out_sharding=jax.P("d")))
        )

    with jax.set_mesh(jax.make_mesh((4,), ("d",), devices=jax.devices("cpu"))):
        actual, expected = (jax.jit(f)(np.asarray(X)) for f in (jaxbn.fuse(model_fn), model_fn))
    assert actual.sharding == expected.sharding
    assert_trees_close(actual, expected)


@pytest.mark.parametrize("is_checkpoint_inside", [True, False])
@pytest.mark.parametrize(
    "linear_op", [jnp.matmul, lambda x, kernel: convolve_nhwc(x, kernel[None, None])]
)
def test_a_checkpoint_policy_still_saves_the_linear_op(is_checkpoint_inside, linear_op):
    def count_linear_ops(transform):
        def apply_block(kernel, x):
            return jnp.sin(jax.nn.relu(apply_norm(linear_op(x, kernel)))).sum()

        checkpoint = partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable)
        gradient_fn = jax.value_and_grad(
            transform(checkpoint(apply_block))
            if is_checkpoint_inside
            else checkpoint(transform(apply_block))
        )
        text = jax.jit(gradient_fn).lower(KERNEL, X).compile().as_text()
        return len(re.findall(r" (dot|convolution)\(", text))

    assert count_linear_ops(jaxbn.fuse) == count_linear_ops(lambda f: f) == 2


def test_a_fold_in_a_scan_keeps_each_arguments_prevent_cse():
    @partial(jax.checkpoint, prevent_cse=(True, False))
    def apply_block(x, kernel):
        return apply_inference_norm(x @ kernel), None

    def model_fn(x):
        return lax.scan(apply_block, x, jnp.stack([KERNEL, -KERNEL]))[0]

    assert "prevent_cse=(False, False, False, False, True, False, False" in str(
        jax.make_jaxpr(jaxbn.fuse(model_fn))(X)
    )
    assert_trees_close(export_and_call(model_fn), model_fn(X))


@pytest.mark.filterwarnings("ignore:fuse changed nothing")
@pytest.mark.parametrize(
    "make_kernel",
    [
        lambda key: KERNEL * jax.random.bernoulli(key, 0.5, (4, 4)),
        lambda key: jax.pure_callback(np.sin, KERNEL, KERNEL),
        lambda key: KERNEL * lax.axis_index("member"),
        lambda key: lax.all_gather(KERNEL, "member").sum(0),
    ],
)
def test_weights_that_are_not_trace_time_constants_are_not_folded(make_kernel):
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 3)

    def model_fn(x):
        return lax.scan(lambda x, key: (apply_inference_norm(x @ make_kernel(key)), None), x, keys)[
            0
        ]

    assert_trees_close(
        *(jax.jit(jax.vmap(f, axis_name="member"))(X) for f in (jaxbn.fuse(model_fn), model_fn))
    )


def add_ordered_effect(model_fn):
    """Returns `function` preceded by an ordered side effect."""

    def wrapped_fn(*args):
        jax.debug.callback(lambda *_: None, *args, ordered=True)
        return model_fn(*args)

    return wrapped_fn


def call_with_metadata(model_fn, x):
    with set_xla_metadata(tag="yes"):
        return model_fn(x)


def add_residual_after_effect(x):
    y, state = jaxbn.batch_norm(PARAMS, STATE, x, training=True)
    add_ordered_effect(jnp.sum)(state.mean)
    return jax.nn.relu(y + add_ordered_effect(jnp.sin)(x))


@pytest.mark.parametrize(
    ("model_fn", "code"),
    [
        (lambda x: apply_inference_norm(x @ KERNEL, mask=X > 0), "unsupported_option"),
        (lambda x: apply_inference_norm(x @ KERNEL, dtype=jnp.complex64), "unsupported_dtype"),
        (
            lambda x: apply_inference_norm(jnp.dot(x, KERNEL, precision="F32_F32_F32")),
            "dot_algorithm",
        ),
        (lambda x: call_with_metadata(jax.nn.relu, apply_norm(x)), "compiler_settings"),
        (lambda x: jax.nn.relu(apply_norm(x) + x[:1]), "no_activation"),
        (add_residual_after_effect, "dependency_order"),
    ],
)
def test_unsupported_patterns_stay_unchanged(monkeypatch, model_fn, code):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    (row,) = jaxbn.fuse(model_fn).explain(X).rows
    assert code in row.codes
    assert not row.done


def test_sharded_weights_are_not_folded():
    with jax.set_mesh(jax.make_mesh((4,), ("d",), devices=jax.devices("cpu"))):
        kernel = jax.device_put(KERNEL, jax.P(None, "d"))
        assert "explicit_sharding" in get_codes(
            lambda x: apply_inference_norm(x @ kernel), np.asarray(X)
        )


def test_a_fold_keeps_the_layers_own_residual_and_activation():
    def model_fn(x):
        return apply_inference_norm(x @ KERNEL, residual=x, activation="relu")

    assert_trees_close(export_and_call(model_fn), model_fn(X))


def test_precision_unrolling_and_a_jits_shardings_are_kept():
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    rows = jax.NamedSharding(mesh, jax.P("d"))

    @partial(jax.jit, out_shardings=rows)
    def model_fn(x):
        def scan_step(x, _):
            return apply_norm(jnp.matmul(x, KERNEL, precision="high")), None

        return lax.scan(scan_step, x, length=6, unroll=3)[0]

    text = str(jax.make_jaxpr(jaxbn.fuse(model_fn))(X))
    assert "unroll=3" in text
    assert set(re.findall(r"Precision\.(\w+)", text)) == {"HIGH"}
    assert jax.jit(jaxbn.fuse(model_fn))(X).sharding.is_equivalent_to(rows, X.ndim)
