"""jaxbn's linen and NNX `BatchNorm`, compared with Flax's."""

import dataclasses
import inspect
import subprocess
import sys
from functools import partial

import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxbn
from tests.support import reference
from tests.support.reference import assert_trees_close, assert_trees_equal, sample_normal

KEY, X = jax.random.key(0), sample_normal((8, 5, 3), 0, 2, 3)
RANDOM_INITIALIZERS = {
    "scale_init": nn.initializers.normal(1),
    "bias_init": nn.initializers.normal(1),
}


def run_linen_layer(layer_class, x, state=None, call_options=None, **options):
    layer = layer_class(**{"use_running_average": False} | options)
    variables = layer.init(KEY, x)
    variables |= {"batch_stats": state._asdict()} if state else {}
    y, updates = layer.apply(variables, x, mutable="batch_stats", **call_options or {})
    return y, jaxbn.State(**updates["batch_stats"])


def run_nnx_layer(layer_class, x, state=None, call_options=None, **options):
    layer = layer_class(x.shape[options.get("axis", -1)], rngs=nnx.Rngs(0), **options)
    if state:
        layer.mean.set_value(state.mean)
        layer.var.set_value(state.var)
    return layer(x, **call_options or {}), jaxbn.State(layer.mean[...], layer.var[...])


JAXBN_RUNNERS = [
    partial(run_linen_layer, jaxbn.linen.BatchNorm),
    partial(run_nnx_layer, jaxbn.nnx.BatchNorm),
]
FLAX_RUNNERS = [partial(run_linen_layer, nn.BatchNorm), partial(run_nnx_layer, nnx.BatchNorm)]
for_linen_and_nnx = pytest.mark.parametrize("run_layer", JAXBN_RUNNERS, ids=["linen", "nnx"])


def test_importing_jaxbn_does_not_import_flax():
    code = "import sys, jaxbn; sys.exit('flax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_signatures_include_every_flax_argument_and_default():
    pairs = [(nnx.BatchNorm, jaxbn.nnx.BatchNorm), (nn.BatchNorm, jaxbn.linen.BatchNorm)]
    for flax_class, jaxbn_class in pairs:
        for method in ("__init__", "__call__"):
            expected, actual = (
                inspect.signature(getattr(c, method)).parameters for c in (flax_class, jaxbn_class)
            )
            for name, parameter in expected.items():
                assert actual[name].default == parameter.default
                assert actual[name].kind == parameter.kind


@pytest.mark.parametrize("api_index", [0, 1], ids=["linen", "nnx"])
@pytest.mark.parametrize(
    ("x", "options"),
    [
        (X, {"momentum": 0.5, "epsilon": 0.1, **RANDOM_INITIALIZERS}),
        (X, {"axis": 1, "use_scale": False, "use_bias": False}),
        (X, {"use_running_average": True, **RANDOM_INITIALIZERS}),
        (X, {"call_options": {"mask": X[..., :1] > 1}}),
        (X.astype(jnp.int32), {}),
        (X.astype(jnp.bfloat16), {}),
        (X.astype(jnp.bfloat16), {"param_dtype": jnp.bfloat16}),
        (X.astype(jnp.float16), {"dtype": jnp.float16, "use_fast_variance": False}),
    ],
)
def test_matches_flax_on_well_conditioned_input(api_index, x, options):
    actual, expected = JAXBN_RUNNERS[api_index](x, **options), FLAX_RUNNERS[api_index](x, **options)
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    assert_trees_close(actual, expected, 4 * max(float(jnp.finfo(expected[0].dtype).eps), 1e-6))


def test_tuples_of_axes():
    assert_trees_close(JAXBN_RUNNERS[0](X, axis=(1, 2)), FLAX_RUNNERS[0](X, axis=(1, 2)))
    layer = jaxbn.nnx.BatchNorm(15, axis=(1, 2), rngs=nnx.Rngs(0))
    y, state = FLAX_RUNNERS[0](X, axis=(1, 2))
    assert_trees_close((layer(X), layer.var[...]), (y, state.var.ravel()))


@for_linen_and_nnx
def test_complex_input_matches_flax(run_layer):
    x = X + 1j * X[::-1]
    assert_trees_close(run_layer(x), FLAX_RUNNERS[0](x))


@for_linen_and_nnx
@pytest.mark.parametrize(
    "options",
    [
        {"unbiased": True, "ghost_size": 4, "renorm": jaxbn.Renorm(2, 1), "activation": "relu"},
        {"call_options": {"residual": X[::-1], "activation": jnp.tanh, "momentum": 0.5}},
        {
            "call_options": {
                "renorm": jaxbn.Renorm(2, 1),
                "mask": np.arange(40).reshape(8, 5) % 3 > 0,
            }
        },
    ],
)
def test_extra_options_match_batch_norm_bitwise(run_layer, options):
    flat_options = {k: v for k, v in options.items() if k != "call_options"} | options.get(
        "call_options", {}
    )
    assert_trees_equal(
        run_layer(X, **options), jaxbn.batch_norm(*jaxbn.init(3), X, training=True, **flat_options)
    )


def test_flax_precision_flags_do_not_reduce_accuracy():
    x = jnp.array([[300], [301], [302], [303]], jnp.float16)
    y, state = JAXBN_RUNNERS[0](
        x, force_float32_reductions=False, param_dtype=jnp.float16, momentum=0
    )
    assert_trees_close(y[0], -1.342, 1e-3)
    assert_trees_equal(state, (np.float32([301.5]), np.float32([1.25])))
    for run_layer in JAXBN_RUNNERS:
        assert_trees_close(
            run_layer(x.astype(float) + 1e4, use_fast_variance=True, dtype=jnp.bfloat16)[0][0],
            -1.342,
            1e-2,
        )


@for_linen_and_nnx
def test_half_precision_statistics_are_widened(run_layer):
    state = jax.tree.map(
        jnp.bfloat16, jaxbn.State([8.0], [1.0]), is_leaf=lambda v: isinstance(v, list)
    )
    _, state = run_layer(jnp.array([[9.0], [11.0]]), state)
    assert state.mean.dtype == state.var.dtype == jnp.float32
    assert_trees_close(state.mean, 8.02)


@for_linen_and_nnx
def test_inference_does_not_round_the_statistics(run_layer):
    state = jaxbn.State(jnp.array([100.2]), jnp.array([0.01]))
    y, _ = run_layer(jnp.array([[100.0]]), state, dtype=jnp.bfloat16, use_running_average=True)
    assert_trees_close(y, -2.0, 1e-2)


@for_linen_and_nnx
@pytest.mark.parametrize("options", [{}, {"ghost_size": 4}])
def test_a_batch_of_one_is_blended_and_stored(run_layer, options):
    assert_trees_close(run_layer(jnp.array([[50.0]]), **options), (9.7567, 0.5, 25.74))


@for_linen_and_nnx
@pytest.mark.parametrize("adapt", [None, 0.25, 1])
def test_frozen_layer_does_not_update_statistics(run_layer, adapt):
    state = reference.make_layer(3)[1]
    y, new_state = run_layer(X, state, frozen=True, adapt=adapt)
    assert_trees_equal(new_state, state)
    assert_trees_close(
        y, reference.batch_norm(jaxbn.init(3)[0], state, X, training=False, adapt=adapt).y
    )


@for_linen_and_nnx
def test_adapt_in_the_call_overrides_the_attribute(run_layer):
    y, _ = run_layer(X, use_running_average=True, adapt=1, call_options={"adapt": 0.25})
    assert_trees_close(y, reference.batch_norm(*jaxbn.init(3), X, training=False, adapt=0.25).y)


def test_nnx_view_sets_adapt_and_fold_into_rejects_it():
    norm = nnx.view(jaxbn.nnx.BatchNorm(3, rngs=nnx.Rngs(0)), use_running_average=True, adapt=0.25)
    expected = reference.batch_norm(*jaxbn.init(3), X, training=False, adapt=0.25).y
    assert_trees_close(norm(X), expected)
    with pytest.raises(ValueError, match=r"adapt=0\.25"):
        jaxbn.nnx.fold_into(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), norm)


def test_linen_modes():
    layer = jaxbn.linen.BatchNorm(axis_name="unbound", ghost_size=3)
    variables = layer.init(KEY, X, False)
    assert_trees_equal(variables["batch_stats"], jaxbn.init(3)[1])
    with pytest.raises(ValueError, match="use_running_average"):
        layer.apply(variables, X)
    with pytest.raises(ValueError, match="use_running_average"):
        dataclasses.replace(layer, use_running_average=True).apply(variables, X, True)
    with pytest.raises(TypeError, match="use_running_average must be a Python bool"):
        jax.jit(layer.apply)(variables, X, True)


def test_linen_partitioned_parameters():
    boxed = nn.with_partitioning(nn.initializers.ones, (None,))
    assert_trees_close(JAXBN_RUNNERS[0](X, scale_init=boxed), FLAX_RUNNERS[0](X))


def test_nnx_modes_and_freezing():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*(jaxbn.nnx.BatchNorm(3, frozen=f, rngs=rngs) for f in (False, True)))
    trainable, frozen = model.layers
    model.eval()
    nnx.view(model, use_running_average=True)(X)
    assert not trainable.mean[...].any()
    trainable(X, use_running_average=False)
    assert trainable.mean[...].all()
    model.train()
    gradients = nnx.grad(lambda model: (model(X + 1) ** 2).sum())(model)
    assert not frozen.mean[...].any()
    assert gradients.layers[1].scale[...].all()
    assert "use_running_average" in nnx.view_info(model)


def test_nnx_promote_dtype_metadata_and_graph():
    def cast_to_float16(arrays, dtype):
        return tuple(array.astype(jnp.float16) for array in arrays)

    def make_layer():
        ones = lambda key, shape, dtype: jnp.ones(shape, dtype)  # noqa: E731
        options = {
            "promote_dtype": cast_to_float16,
            "scale_init": ones,
            "bias_metadata": {"tag": "b"},
        }
        return jaxbn.nnx.BatchNorm(3, rngs=nnx.Rngs(0), **options)

    assert make_layer()(X).dtype == jnp.float16
    assert make_layer().bias.tag == "b"
    assert nnx.graphdef(make_layer()) == nnx.graphdef(make_layer())


class Network(nn.Module):
    norm: type

    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(nn.tanh(self.norm(False, momentum=0.9)(nn.Dense(6)(x))))


def make_nnx_network(norm, seed=0):
    rngs = nnx.Rngs(seed)
    first, middle = nnx.Linear(3, 6, rngs=rngs), norm(6, momentum=0.9, rngs=rngs)
    return nnx.Sequential(first, middle, nnx.tanh, nnx.Linear(6, 1, rngs=rngs))


def run_training(apply_fn, params, stats):
    optimizer = optax.sgd(0.05, 0.9)

    def compute_loss(params, stats, x):
        y, stats = apply_fn(params, stats, x)
        return ((y[:, 0] - x.prod(-1)) ** 2).mean(), stats

    def run_train_step(carry, x):
        params, stats, optimizer_state = carry
        (value, stats), gradients = jax.value_and_grad(compute_loss, has_aux=True)(params, stats, x)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        return (optax.apply_updates(params, updates), stats, optimizer_state), value

    carry, losses = jax.lax.scan(
        run_train_step, (params, stats, optimizer.init(params)), sample_normal((100, 32, 3))
    )
    return carry[:2], losses


def test_linen_trains_as_flax_does_and_checkpoints_load_both_ways():
    def train_network(norm):
        def apply_fn(params, stats, x):
            return Network(norm).apply({"params": params, **stats}, x, mutable=["batch_stats"])

        variables = Network(norm).init(KEY, X[:, 0])
        return run_training(apply_fn, variables.pop("params"), variables)

    jaxbn_result, flax_result = train_network(jaxbn.linen.BatchNorm), train_network(nn.BatchNorm)
    # The gradient of a bias before a norm is only rounding error, so it needs an absolute floor.
    assert_trees_close(jaxbn_result, flax_result, 1e-4, floor=0.01)
    for source, target in [(jaxbn_result[0], flax_result[0]), (flax_result[0], jaxbn_result[0])]:
        assert_trees_equal(
            flax.serialization.from_bytes(target, flax.serialization.to_bytes(source)), source
        )


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_nnx_trains_as_flax_does_and_checkpoints_load_both_ways(tmp_path):
    import orbax.checkpoint as ocp

    def train_network(norm):
        graph, params, stats = nnx.split(make_nnx_network(norm), nnx.Param, ...)

        def apply_fn(params, stats, x):
            model = nnx.merge(graph, params, stats, copy=True)
            return model(x), nnx.state(model, nnx.BatchStat)

        variables, losses = run_training(apply_fn, params, stats)
        return nnx.merge(graph, *variables), losses

    (jaxbn_model, losses), (flax_model, expected) = (
        train_network(jaxbn.nnx.BatchNorm),
        train_network(nnx.BatchNorm),
    )
    assert_trees_close(losses, expected, 1e-4)
    with ocp.StandardCheckpointer() as checkpointer:
        for name, saved, norm in [
            ("a", jaxbn_model, nnx.BatchNorm),
            ("b", flax_model, jaxbn.nnx.BatchNorm),
        ]:
            checkpointer.save(tmp_path / name, nnx.state(saved))
            checkpointer.wait_until_finished()
            loaded = make_nnx_network(norm, seed=1)
            nnx.update(loaded, checkpointer.restore(tmp_path / name, nnx.state(loaded)))
            assert_trees_equal(nnx.state(loaded), nnx.state(saved))


def test_axis_name_pools_statistics():
    x = X[:4, :1]
    expected = FLAX_RUNNERS[0](x)
    for run_layer in JAXBN_RUNNERS:
        actual = jax.vmap(
            partial(run_layer, axis_name="data"), out_axes=(0, None), axis_name="data"
        )(x)
        assert_trees_close(actual, expected)


def test_frozen_layer_trains_with_batch_size_one():
    model, x = make_nnx_network(jaxbn.nnx.BatchNorm), sample_normal((400, 3), 0, 50, 10)
    target = (x[:, :1] - 50) / 10
    jaxbn.nnx.reestimate(model, jnp.split(x, 4))
    model.set_attributes(frozen=True)
    statistics = nnx.clone(nnx.state(model, nnx.BatchStat))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)

    def compute_loss(model, x, target):
        return ((model(x) - target) ** 2).mean()

    @nnx.jit
    def run_train_step(model, optimizer, x, target):
        optimizer.update(model, nnx.grad(compute_loss)(model, x, target))

    initial_loss = compute_loss(model, x, target)
    for example, label in zip(np.asarray(x), np.asarray(target), strict=True):
        run_train_step(model, optimizer, example[None], label[None])
    assert compute_loss(model, x, target) < initial_loss / 5
    assert_trees_equal(nnx.state(model, nnx.BatchStat), statistics)
