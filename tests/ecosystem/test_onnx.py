"""`to_onnx`, and jax2onnx called directly."""

import pickle
import subprocess
import sys
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import jax2onnx
import keras
import numpy as np
import onnx
import onnx_ir
import onnxruntime
import pytest
from flax import nnx
from flax.errors import TraceContextError
from jax import lax

import jaxbn
from experiments.benchmark import _families, _linen_builder
from tests.support import zoo
from tests.support.exports import count_operators, run_model, run_through_onnx
from tests.support.reference import assert_trees_close, make_layer, sample_normal

X = sample_normal((5, 16, 16, 3), 0, 1)
NORM_OPERATORS = {"BatchNormalization", "Sqrt"}


@pytest.mark.parametrize(
    "network",
    [
        partial(_families.apply_resnet, stages=(1, 1), width=8),
        partial(_families.apply_efficientnet, stages=[(6, 16, 2, 3, 2)]),
        partial(_families.apply_densenet, stages=(2, 1), growth_rate=16),
    ],
)
def test_no_more_nodes_than_flaxs_own_export(network):
    model = _linen_builder.Network(network)
    variables = _linen_builder.sample_variables(model, X)
    expected, baseline_operators = run_through_onnx(
        partial(model.apply, variables), X, jax2onnx.to_onnx, True
    )
    y, operators = run_through_onnx(
        partial(jaxbn.linen.convert(model).apply, variables), X, optimized=True
    )
    assert_trees_close(y, expected)
    assert operators.total() <= baseline_operators.total()


@pytest.mark.parametrize("name", zoo.NETS)
def test_norms_of_other_libraries_are_folded(name):
    infer, _, params, state = zoo.NETS[name]()
    x = sample_normal((32, 6, 6, 3), 0, 2, 3)
    state = jaxbn.reestimate(infer, params, state, [x])
    y, operators = run_through_onnx(lambda x: infer(params, state, x)[0], x)
    assert_trees_close(y, infer(params, state, x)[0])
    assert not operators.keys() & NORM_OPERATORS


def apply_norm(x, **options):
    return jaxbn.batch_norm(
        *make_layer(x.shape[options.get("axis", -1)]), x, training=False, **options
    )[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: apply_norm(jnp.pad(x, [(0, 0), (1, 2), (0, 0), (0, 0)]), activation="relu"),
        lambda x: apply_norm(x, axis=1, residual=x, epsilon=0.1),
        lambda x: apply_norm(x[:, 0, 0]),
        lambda x: jax.nn.relu6(9 * apply_norm(x, adapt=0.5)),
        lambda x: nn.max_pool(apply_norm(x), (3, 3), (2, 2), [(1, 1), (1, 1)]),
        lambda x: nn.avg_pool(x, (3, 2), (2, 2), "SAME", count_include_pad=False),
        lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 1), "VALID"),
        lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID"),
    ],
)
def test_unfolded_norms_pools_and_padding_are_equal(function):
    assert_trees_close(run_through_onnx(function, X)[0], function(X))


def test_a_chain_of_residuals():
    model = _linen_builder.Network(partial(_families.apply_resnet, stages=(3, 2), width=8))
    predict = partial(model.apply, _linen_builder.sample_variables(model, X))
    assert_trees_close(run_through_onnx(predict, X)[0], jax.jit(predict)(X))


def test_a_function_that_is_fused_already():
    model = _linen_builder.Network(partial(_families.apply_resnet, stages=(1,), width=8))
    predict = jax.jit(jaxbn.fuse(partial(model.apply, _linen_builder.sample_variables(model, X))))
    assert_trees_close(predict(X), run_through_onnx(predict, X)[0])


def test_a_huge_mean_is_still_subtracted_first():
    params, state = make_layer(3)[0], jaxbn.State(jnp.full(3, 12345678.0), jnp.zeros(3))
    x = jnp.full((2, 3), 12345678.0)
    y, _ = run_through_onnx(lambda x: jaxbn.batch_norm(params, state, x, training=False)[0], x)
    assert_trees_close(y[0], params.bias)


def test_an_nnx_model_with_causal_padding():
    rngs, x = nnx.Rngs(0), X[:, 0]
    conv = nnx.Conv(3, 4, 3, padding="CAUSAL", rngs=rngs)
    model = jaxbn.nnx.convert(nnx.Sequential(conv, nnx.BatchNorm(4, rngs=rngs)), activation="relu")
    jaxbn.nnx.reestimate(model, [x])
    model.eval()
    y, operators = run_through_onnx(model, x)
    assert_trees_close(y, model(x))
    assert "Sub" not in operators


MODEL = nn.Sequential([nn.Conv(4, (1, 1)), nn.BatchNorm(True)])


def test_options_are_kept_and_jax2onnx_alone_is_equal_or_raises():
    variables = _linen_builder.sample_variables(MODEL, X)

    def predict(x, **options):
        return jaxbn.linen.convert(MODEL, **options).apply(variables, x)

    predict_adapted = partial(predict, adapt=0.25, activation="relu")
    with pytest.raises(ValueError, match=r"without activation.*jaxbn.to_onnx"):
        run_through_onnx(predict_adapted, X, jax2onnx.to_onnx)
    z = nn.Conv(4, (1, 1)).apply({"params": variables["params"]["layers_0"]}, X)
    params, state = (variables[name]["layers_1"] for name in ("params", "batch_stats"))
    layer = jaxbn.Params(**params), jaxbn.State(**state)
    expected, _ = jaxbn.batch_norm(*layer, z, training=False, adapt=0.25, activation="relu")
    assert_trees_close(
        (predict_adapted(X), run_through_onnx(predict_adapted, X)[0]), (expected, expected)
    )

    with pytest.warns(UserWarning, match="jaxbn.to_onnx"):
        y, _ = run_through_onnx(jaxbn.fuse(partial(predict, frozen=True)), X, jax2onnx.to_onnx)
    assert_trees_close(y, MODEL.apply(variables, X))
    assert_trees_close(run_through_onnx(apply_norm, X, jax2onnx.to_onnx)[0], apply_norm(X))


def test_a_model_that_is_unpickled_in_a_new_process(tmp_path):
    saved = (
        jaxbn.linen.convert(nn.BatchNorm(True), activation="relu"),
        _linen_builder.sample_variables(nn.BatchNorm(True), X),
    )
    (tmp_path / "model").write_bytes(pickle.dumps(saved))
    script = """
import pickle, jaxbn
model, variables = pickle.load(open("model", "rb"))
graph = jaxbn.to_onnx(lambda x: model.apply(variables, x), [("B", 3)]).graph
assert [node.op_type for node in graph.node] == ["BatchNormalization", "Relu"], graph
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def bind_variables(model, x):
    return partial(model.apply, _linen_builder.sample_variables(model, x))


def export_and_compare(function, x, tolerance=1e-5):
    """Asserts that ONNX Runtime's output equals JAX's, and returns the operator counts."""
    y, operators = run_through_onnx(function, x)
    assert_trees_close(y, function(x), tolerance)
    return operators


def make_nnx_norm(channel_count, **options):
    layer = nnx.BatchNorm(channel_count, use_running_average=True, rngs=nnx.Rngs(0), **options)
    params, state = make_layer(channel_count)
    layer.scale[...], layer.bias[...], layer.mean[...], layer.var[...] = *params, *state
    return layer


def make_keras_model(*layers, x=X):
    model = keras.Sequential([keras.Input(x.shape[1:]), *layers])
    for index, variable in enumerate(model.weights):
        if variable.ndim == 1:
            variable.assign(np.random.default_rng(index).uniform(0.5, 1.5, variable.shape))
    return model


def flatten_examples(x):
    return x.reshape(x.shape[0], -1)


@pytest.mark.parametrize(
    ("layers", "x"),
    [
        ([nn.Conv(4, (1, 3, 3)), nn.BatchNorm(True)], X[:, None]),
        ([nn.ConvTranspose(4, (3, 3), (2, 2)), nn.BatchNorm(True)], X),
        ([nn.Dense(1), nn.BatchNorm(True), nn.BatchNorm(True)], X),
        ([nn.Dense(1), jaxbn.linen.BatchNorm(True)], X[:, 0, 0]),
        ([nn.BatchNorm(True), flatten_examples, nn.Dense(2)], X),
        ([nn.BatchNorm(True), nn.Conv(6, (3, 3), padding="VALID", feature_group_count=3)], X),
    ],
)
def test_norm_is_folded_backward_or_forward(layers, x):
    assert (
        not export_and_compare(bind_variables(nn.Sequential(layers), x), x).keys() & NORM_OPERATORS
    )


@pytest.mark.parametrize(
    "layers",
    [
        [nn.BatchNorm(True), nn.Conv(4, (3, 3), padding="SAME")],
        [nn.BatchNorm(True), nn.Conv(4, (3, 3), padding=[(0, 1), (0, 0)])],
        [nn.Dense(16), nn.BatchNorm(True, axis=1)],
        [nn.BatchNorm(True, axis=2), nn.Dense(16)],
    ],
)
def test_norm_stays_at_zero_padding_or_on_another_axis(layers):
    operators = export_and_compare(bind_variables(nn.Sequential(layers), X), X)
    assert (operators["BatchNormalization"], operators["Sqrt"]) == (1, 0)


def test_linear_op_with_a_second_user_keeps_its_weights():
    def predict(x):
        z = x @ sample_normal((3, 3), 1)
        return apply_norm(z) + z

    assert export_and_compare(predict, X[:, 0, 0])["BatchNormalization"] == 1


@pytest.mark.parametrize("index", range(len(zoo.NORM_FORMULAS)))
def test_handwritten_norm_is_folded(index):
    kernel, (mean, var) = sample_normal((3, 3), 1), make_layer(3)[1]

    def predict(x):
        return zoo.NORM_FORMULAS[index](x @ kernel, mean, var)

    assert not export_and_compare(predict, X[:, 0, 0]).keys() & {"Pow", *NORM_OPERATORS}


@pytest.mark.parametrize("has_linear_op", [False, True])
def test_a_huge_mean_is_subtracted_first_in_flax(has_linear_op):
    layer, x = make_nnx_norm(3), jnp.full((2, 3), 12345678.0)
    layer.mean[...], layer.var[...] = x[0], jnp.zeros(3)
    linear = nnx.Linear(3, 3, kernel_init=lambda *_: jnp.eye(3), rngs=nnx.Rngs(0))
    model = nnx.Sequential(linear, layer, linear) if has_linear_op else layer
    assert_trees_close(run_through_onnx(model, x)[0][0], layer.bias[...])


@pytest.mark.parametrize(
    ("make_model", "tolerance"),
    [
        (lambda: make_nnx_norm(3, dtype=jnp.float16), 2e-3),
        (lambda: make_keras_model(keras.layers.BatchNormalization(dtype="mixed_float16")), 2e-3),
        (lambda: jax.vmap(make_nnx_norm(3)), 1e-5),
        (lambda: jax.vmap(apply_norm), 1e-5),
    ],
)
def test_norm_that_stays_is_one_operator(make_model, tolerance):
    operators = export_and_compare(make_model(), X, tolerance)
    assert operators["BatchNormalization"] == 1
    assert operators.keys() <= {"BatchNormalization", "Cast", "Transpose"}


@pytest.mark.parametrize(("channel_count", "norm_count"), [(3, 1), (16, 0)])
def test_float16_kernel_is_folded_only_with_enough_inputs(channel_count, norm_count):
    x = sample_normal((5, channel_count))
    model = nn.Sequential([nn.Dense(4, dtype="float16"), nn.BatchNorm(True, dtype="float16")])
    assert export_and_compare(bind_variables(model, x), x, 3e-3)["BatchNormalization"] == norm_count


def test_nnx_axis_and_training_mode_are_kept():
    x = sample_normal((5, 4, 5, 6))
    export_and_compare(bind_variables(nn.BatchNorm(True, axis=1), x), x)
    layer = make_nnx_norm(16, axis=1)
    export_and_compare(layer, sample_normal((5, 16, 2, 16)))
    predict = bind_variables(nn.BatchNorm(False), x)
    export_and_compare(lambda x: predict(x, mutable="batch_stats")[0], x)


def test_activations_and_resize_are_single_operators():
    predict_features = bind_variables(MODEL, X)

    def predict(x):
        x = jax.nn.elu(jax.nn.leaky_relu(jax.nn.hard_swish(jax.nn.gelu(predict_features(x)))))
        return jax.nn.softmax(jax.image.resize(x, (len(X), 32, 32, 4), "bilinear"))

    model = jaxbn.to_onnx(predict, [X])
    assert_trees_close(run_model(model, X)[0], predict(X))
    operators = count_operators(model.graph)
    del operators["Transpose"], operators["Reshape"]
    expected = "Conv", "Gelu", "HardSwish", "LeakyRelu", "Elu", "Resize", "Softmax"
    assert operators == dict.fromkeys(expected, 1)


@pytest.mark.parametrize("dropout_rate", [None, 0.5])
@pytest.mark.parametrize("norm_class", [nnx.BatchNorm, jaxbn.nnx.BatchNorm])
def test_scanned_blocks_are_folded(norm_class, dropout_rate):
    @nnx.vmap
    def make_blocks(key):
        rngs = nnx.Rngs(key)
        dropout = [nnx.Dropout(dropout_rate, rngs=rngs)] if dropout_rate else []
        norm = norm_class(3, rngs=rngs)
        norm.mean[...], norm.var[...] = jax.random.uniform(key, (2, 3), minval=0.5)
        return nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), norm, jnp.tanh, *dropout)

    class Stack(nnx.Module):
        def __init__(self):
            self.blocks = make_blocks(jax.random.split(jax.random.key(0), 3))

        def __call__(self, x):
            axes = {"in_axes": (nnx.Carry, 0), "out_axes": nnx.Carry}
            return nnx.scan(lambda x, block: block(x), **axes)(x, self.blocks)

    (model := Stack()).eval()
    operators = export_and_compare(model, X[:, 0, 0])
    assert operators["Loop"] == 1
    assert not operators.keys() & NORM_OPERATORS


def test_pytree_inputs_and_input_params():
    def predict(batch, offset, *, scale):
        return {"y": apply_norm(batch["a"]) * scale - batch["b"] + offset}

    x, options = X[:, 0, 0], {"input_params": {"scale": 3.0}, "input_names": ["a", "b", "offset"]}
    model = jaxbn.to_onnx(predict, [{"a": ("B", 3), "b": ("B", 3)}, ()], **options)
    onnx.checker.check_model(model, full_check=True)
    expected = predict({"a": x, "b": 2 * x}, 1.0, scale=3.0)
    assert_trees_close(run_model(model, x, 2 * x, np.float32(1)), expected)


@pytest.mark.parametrize("export_mode", ["standard", "web"])
def test_return_modes(export_mode, tmp_path):
    x = sample_normal((2, 600))  # The kernel exceeds jax2onnx's 1 MB limit for inline weights.
    predict = bind_variables(nn.Sequential([nn.Dense(600), nn.BatchNorm(True)]), x)
    export = partial(jaxbn.to_onnx, predict, [x], export_mode=export_mode)
    path = export(return_mode="file", output_path=tmp_path / "models" / "model.onnx")
    assert_trees_close(run_model(path, x)[0], predict(x))
    sizes = {file.name: file.stat().st_size for file in (tmp_path / "models").iterdir()}
    assert ("model.onnx.data" in sizes) == (export_mode == "standard")
    assert sum(sizes.values()) < 1.1 * 4 * 600**2
    for model in (onnx.load(path), onnx_ir.to_proto(export(return_mode="ir"))):
        assert count_operators(model.graph) == {"Gemm": 1}


def test_an_overridable_weight_is_not_folded():
    def predict(kernel, x):
        return apply_norm(x @ kernel)

    x, kernel = X[:, 0, 0], jnp.asarray(sample_normal((3, 3)))
    state = [jax2onnx.StateInput(kernel, "kernel")]
    model = jaxbn.to_onnx(jax.tree_util.Partial(predict, kernel), [x], state=state)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feeds = {session.get_inputs()[0].name: np.asarray(x), "kernel": np.asarray(2 * kernel)}
    assert_trees_close(session.run(None, feeds)[0], predict(2 * kernel, x))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("mixed_bfloat16", 3e-2)])
@pytest.mark.parametrize("is_converted", [False, True])
def test_keras_model_with_pools(dtype, tolerance, is_converted):
    layers = keras.layers
    model = make_keras_model(
        *(layers.Conv2D(4, 3, dtype=dtype), layers.BatchNormalization(dtype=dtype)),
        *(layers.MaxPooling2D(3, 2, "same", dtype=dtype), layers.AveragePooling2D(2, dtype=dtype)),
    )
    model = jaxbn.keras.convert(model) if is_converted else model
    operators = export_and_compare(model, X, tolerance)
    assert (operators["Conv"], operators["MaxPool"], operators["AveragePool"]) == (1, 1, 1)
    assert not operators.keys() & NORM_OPERATORS


def test_keras_model_with_augmentation_keeps_no_tracer():
    model = make_keras_model(keras.layers.RandomFlip(), keras.layers.BatchNormalization())
    expected, arrays = model(X, training=False), [variable.value for variable in model.variables]
    assert_trees_close(run_through_onnx(model, X)[0], expected)
    with pytest.raises(ValueError, match="training=False"):
        jaxbn.to_onnx(lambda x: model(x, training=True), [X])
    with pytest.raises(ZeroDivisionError):
        jaxbn.to_onnx(lambda x: (model(x, training=True), 1 // 0), [X])
    assert all(v.value is array for v, array in zip(model.variables, arrays, strict=True))
    assert_trees_close(model.predict(X, verbose=0), expected)


@pytest.mark.parametrize(
    "name", ["gelu", "hard_swish", "hard_sigmoid", "silu", "softplus", "elu", "leaky_relu", "relu6"]
)
def test_scale_computed_by_an_activation_is_folded(name):
    kernel, (params, state) = sample_normal((3, 3), 1), make_layer(3)

    def predict(x):
        scale = getattr(jax.nn, name)(params.scale)
        return (x @ kernel - state.mean) * scale / jnp.sqrt(state.var)

    assert export_and_compare(predict, X[:, 0, 0]) == {"Gemm": 1}


def test_nested_scans_use_each_steps_statistics():
    kernels, (params, state) = sample_normal((2, 2, 3, 3), 1), make_layer((2, 2, 3))

    def apply_block(x, weights):
        kernel, *layer = weights
        return jnp.tanh(jaxbn.batch_norm(*layer, x @ kernel, training=False)[0]), None

    def predict(x):
        return lax.scan(
            lambda x, weights: lax.scan(apply_block, x, weights), x, (kernels, params, state)
        )[0]

    export_and_compare(predict, X[:, 0, 0])


def test_a_call_that_jax2onnx_rejects_keeps_its_symbolic_batch_size():
    predict_features = bind_variables(MODEL, X)

    def predict(x):
        x = jnp.pad(predict_features(x), [(0, 0), (1, 1), (0, 0), (0, 0)])
        x = nn.max_pool(x, (2, 2), (2, 2))  # jax2onnx rejects a positional window.
        return x * x.mean(-1, keepdims=True)

    assert not export_and_compare(predict, X).keys() & NORM_OPERATORS


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)])
def test_nnx_dropout_in_training_mode_is_refused(wrap):
    rngs, x = nnx.Rngs(0), sample_normal((5, 3))
    norm = jaxbn.nnx.BatchNorm(3, frozen=True, rngs=rngs)
    model = nnx.Sequential(norm, nnx.Dropout(0.5, rngs=rngs))
    with pytest.raises(TraceContextError, match=r"model\.eval\(\)"):
        jaxbn.to_onnx(wrap(model), [x])
    model.eval()
    export_and_compare(wrap(model), x)


@pytest.mark.parametrize("inputs", [[(None, 3)], ("B", 3), np.ones((2, 3), np.float32)])
def test_malformed_inputs_are_refused(inputs):
    with pytest.raises(TypeError, match="inputs must be a list"):
        jaxbn.to_onnx(apply_norm, inputs)
