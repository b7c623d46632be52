"""`convert` runs unmodified Flax models on jaxbn."""

import pickle
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxbn
from tests.support import reference
from tests.support.reference import assert_trees_close, assert_trees_equal, sample_normal

KEY = jax.random.key(0)
# At a mean of 1e4, Flax's variance formula cancels, which shows whose arithmetic ran.
X = sample_normal((8, 3), 0, 1e4)
EXPECTED_Y = reference.batch_norm(*jaxbn.init(3), X).y


class Block(nn.Module):
    norm: type = nn.BatchNorm

    @nn.compact
    def __call__(self, x):
        return self.norm(use_running_average=False, name="norm")(x)


class Model(nn.Module):
    block: type = Block

    def setup(self):
        self.body, self.head = self.block(), Block()

    def encode(self, x):
        return self.body(x)

    def __call__(self, x):
        return self.head(self.encode(x))


class Outer(nn.Module):
    inner: nn.Module

    def __call__(self, x):
        return self.inner(x)


def get_update_flags(statistics):
    """Returns, for each norm, whether its running mean has changed from 0."""
    return [bool(np.any(mean)) for mean in jax.tree.leaves(statistics)[::2]]


@pytest.mark.parametrize("block", [Block, nn.remat(Block), nn.jit(Block)])
def test_linen_keeps_variables_and_converts_every_entry_point(block):
    model = Model(block)
    variables, converted = model.init(KEY, X), jaxbn.linen.convert(model)
    assert_trees_equal(converted.init(KEY, X), variables)
    assert jax.tree.structure(converted.init(KEY, X)) == jax.tree.structure(variables)

    def run_encode(model, method):
        return model.apply(variables, X, method=method, mutable="batch_stats")[0]

    assert abs(run_encode(model, "encode") - EXPECTED_Y).max() > 0.1
    assert_trees_close(
        [run_encode(converted, method) for method in ("encode", Model.encode)], [EXPECTED_Y] * 2
    )
    assert_trees_close(converted.bind(variables, mutable="batch_stats").body(X), EXPECTED_Y)
    assert abs(run_encode(model, "encode") - EXPECTED_Y).max() > 0.1


@pytest.mark.parametrize("where", ["body/*", lambda path: path == "body/norm"])
def test_linen_options_apply_only_to_selected_norms(where):
    model = Outer(jaxbn.linen.convert(Model(), frozen=True, where=where))
    variables = model.init(KEY, X)
    assert get_update_flags(model.apply(variables, X, mutable="batch_stats")[1]) == [False, True]
    assert get_update_flags(jaxbn.linen.reestimate(model, variables, [X])["batch_stats"]) == [
        False,
        True,
    ]


def make_nnx_model(norm=nnx.BatchNorm):
    return nnx.Sequential(norm(3, rngs=nnx.Rngs(0)), nnx.BatchNorm(3, rngs=nnx.Rngs(0)))


class EmptySubclass(nnx.BatchNorm):
    pass


def test_a_converted_nnx_subclass_pickles():
    layer = jaxbn.nnx.convert(EmptySubclass(3, rngs=nnx.Rngs(0)), momentum=0.5)
    copy = pickle.loads(pickle.dumps(layer))
    assert (type(copy), copy.momentum) == (type(layer), 0.5)
    assert_trees_close(copy(X), EXPECTED_Y)


def test_nnx_returns_a_copy_with_the_same_variables():
    model = make_nnx_model(EmptySubclass)
    converted = jaxbn.nnx.convert(model, frozen=True, where="layers/1")
    assert jax.tree.structure(nnx.state(converted)) == jax.tree.structure(nnx.state(model))
    assert_trees_close(converted(X), EXPECTED_Y)
    assert get_update_flags(nnx.state(converted, nnx.BatchStat)) == [True, False]
    assert get_update_flags(nnx.state(model, nnx.BatchStat)) == [False, False]
    assert not isinstance(model.layers[0], jaxbn.nnx.BatchNorm)


def test_linen_subclass_that_calls_super_is_converted():
    class Doubled(nn.BatchNorm):
        def __call__(self, x):
            return 2 * super().__call__(x)

    assert_trees_close(
        jaxbn.linen.convert(Block(Doubled), momentum=0.5).init_with_output(KEY, X)[0],
        2 * EXPECTED_Y,
    )


class LinenSubclass(nn.BatchNorm):
    @nn.compact
    def __call__(self, x):
        return x - self.variable("batch_stats", "mean", jnp.zeros, 3).value


class NnxSubclass(nnx.BatchNorm):
    def __call__(self, x):
        return 2 * super().__call__(x)


class CustomNorm(nn.Module):
    """A hand-written norm whose variable names do not identify it as one."""

    use_running_average: bool = False

    @nn.compact
    def __call__(self, x):
        m = self.variable("batch_stats", "m", jnp.zeros, x.shape[-1])
        if not self.is_initializing():
            m.value = x.mean(0)
        return x - m.value


def make_linen_bridge(use_running_average, name):
    return nnx.bridge.to_linen(nnx.BatchNorm, 3, use_running_average=use_running_average, name=name)


def make_nnx_bridge(features, rngs):
    return nnx.bridge.ToNNX(nn.Sequential([nn.BatchNorm(False)]), rngs).lazy_init(
        jnp.ones((2, features))
    )


@pytest.mark.parametrize("norm", [LinenSubclass, CustomNorm, make_linen_bridge])
def test_linen_reports_unconvertible_norms(norm):
    model = Model(partial(Block, norm))
    variables = model.init(KEY, X)

    def apply_converted(**options):
        return jaxbn.linen.convert(model, **options).apply(variables, X, mutable=True)[1]

    for where in (None, "body/*"):
        with pytest.raises(ValueError, match="cannot take effect in body/norm"):
            apply_converted(frozen=True, where=where)
    with pytest.warns(UserWarning, match="does not run body/norm"):
        apply_converted()
    with pytest.warns(UserWarning, match="does not run body/norm"):
        assert_trees_equal(
            apply_converted(frozen=True, where="head/*")["batch_stats"]["head"], jaxbn.init(3)[1]
        )


@pytest.mark.parametrize("norm", [NnxSubclass, make_nnx_bridge])
def test_nnx_reports_unconvertible_norms(norm):
    with pytest.raises(ValueError, match="cannot take effect in layers/0"):
        jaxbn.nnx.convert(make_nnx_model(norm), frozen=True)
    for options in ({}, {"frozen": True, "where": "layers/1"}):
        with pytest.warns(UserWarning, match="does not run layers/0"):
            converted = jaxbn.nnx.convert(make_nnx_model(norm), **options)
        assert type(converted.layers[0]) is type(make_nnx_model(norm).layers[0])


def test_spectral_norm_variables_are_ignored():
    class Critic(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.BatchNorm(False)(nn.SpectralNorm(nn.Dense(3))(x, update_stats=False))

    model, x = jaxbn.linen.convert(Critic(), momentum=0.5), sample_normal((8, 3))
    assert jaxbn.linen.diagnose(model, jaxbn.linen.reestimate(model, model.init(KEY, x), [x]), [x])
    rngs = nnx.Rngs(0)
    spectral = nnx.SpectralNorm(nnx.Linear(3, 3, rngs=rngs), rngs=rngs)
    model = jaxbn.nnx.convert(nnx.Sequential(spectral, nnx.BatchNorm(3, rngs=rngs)), momentum=0.5)
    jaxbn.nnx.reestimate(model, [x])
    assert jaxbn.nnx.diagnose(model, [x])


JitBlock = nn.jit(Block)


class Compact(nn.Module):
    @nn.compact
    def __call__(self, x):
        return JitBlock(name="b")(JitBlock(name="a")(x) + 1)


class InSetup(nn.Module):
    def setup(self):
        self.a, self.b = JitBlock(), JitBlock()

    def __call__(self, x):
        return self.b(self.a(x) + 1)


class InFields(nn.Module):
    a: nn.Module = JitBlock()
    b: nn.Module = JitBlock()

    def __call__(self, x):
        return self.b(self.a(x) + 1)


@pytest.mark.parametrize(
    "model",
    [Compact(), InSetup(), InFields(), Outer(nn.remat(Compact)()), Outer(nn.jit(InFields)())],
)
def test_where_distinguishes_instances_of_one_jitted_class(model):
    variables = model.init(KEY, X)
    for where, expected in (("*a/norm", [False, True]), ("*b/norm", [True, False])):
        converted = jaxbn.linen.convert(model, frozen=True, where=where)
        assert get_update_flags(converted.apply(variables, X, mutable="batch_stats")[1]) == expected
        assert (
            get_update_flags(
                jaxbn.linen.reestimate(model, variables, [X], keep_layers=where)["batch_stats"]
            )
            == expected
        )


def test_converting_a_bound_module_raises_with_a_hint():
    class InCompact(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jaxbn.linen.convert(Block())(x)

    class ConvertsBoundField(Outer):
        def setup(self):
            self.other = jaxbn.linen.convert(self.inner)

    class ConvertsInSetup(nn.Module):
        def setup(self):
            self.inner = jaxbn.linen.convert(Block())

        def __call__(self, x):
            return self.inner(x)

    for convert_bound_module in (
        lambda: InCompact().init(KEY, X),
        lambda: ConvertsBoundField(Block()).init(KEY, X),
        lambda: jaxbn.linen.convert(Block().bind(Block().init(KEY, X))),
    ):
        with pytest.raises(ValueError, match=r"bound already.*where="):
            convert_bound_module()
    assert_trees_close(
        ConvertsInSetup().apply(Outer(Block()).init(KEY, X), X, mutable=True)[0], EXPECTED_Y
    )


def test_model_interceptor_runs_after_conversion():
    def force_inference(method, args, kwargs, context):
        if isinstance(context.module, nn.BatchNorm) and context.method_name == "__call__":
            return 2 * method(*args, use_running_average=True)
        return method(*args, **kwargs)

    class InterceptingModel(nn.Module):
        @nn.compact
        def __call__(self, x):
            with nn.intercept_methods(force_inference):
                return nn.BatchNorm()(x)

    variables = InterceptingModel().init(KEY, X)
    y, updates = jaxbn.linen.convert(InterceptingModel(), activation=jnp.negative).apply(
        variables, X, mutable=True
    )
    assert_trees_close(y, -InterceptingModel().apply(variables, X))
    assert_trees_equal(updates, variables)


def test_invalid_arguments_raise():
    with pytest.raises(TypeError, match="'freeze' is not an option"):
        jaxbn.linen.convert(Model(), freeze=True)
    with pytest.raises(ValueError, match="adapt must be between"):
        jaxbn.nnx.convert(make_nnx_model(), adapt=2)
    with pytest.raises(ValueError, match=r"selects no batch norm.*layers/0, layers/1"):
        jaxbn.nnx.convert(make_nnx_model(), frozen=True, where="layer/*")
    with pytest.raises(ValueError, match=r"selects no batch norm.*body/norm"):
        jaxbn.linen.convert(Model(), frozen=True, where="body").apply(Model().init(KEY, X), X)


def test_norm_params_is_a_valid_optax_mask():
    model = nn.Sequential([nn.Dense(3), nn.LayerNorm(), nn.BatchNorm(True)])
    variables = model.init(KEY, X)
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(3, 3, rngs=rngs), nnx.LayerNorm(3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)
    )
    params = nnx.state(model, nnx.Param)
    masks = jaxbn.linen.norm_params(variables), nnx.map_state(jaxbn.nnx.norm_params(model), params)
    assert [jax.tree.leaves(mask) for mask in masks] == [[False] * 4 + [True] * 2] * 2
    optimizer = nnx.Optimizer(
        model, optax.chain(optax.sgd(1), optax.transforms.freeze(masks[1])), wrt=nnx.Param
    )
    optimizer.update(model, jax.tree.map(jnp.ones_like, params))
    assert_trees_equal([layer.scale[0] for layer in model.layers[1:]], list(np.float32([0, 1])))


def get_renorm_limits(step):
    return jaxbn.renorm_warmup(step, start=2, r_end=2, d_end=2)


def compute_scheduled_reference(batches):
    params, state = jaxbn.init(3)
    for step, x in enumerate(batches):
        options = {"renorm": jaxbn.Renorm() if step >= 2 else None, "momentum": step / (step + 1)}
        state = reference.batch_norm(params, state, x, **options)
        yield state.y


SCHEDULES = {"renorm": get_renorm_limits, "momentum": jaxbn.cumulative_momentum}
BATCHES = sample_normal((4, 8, 3), 0, 2, 3)


def test_linen_counts_its_own_steps_under_vmapped_critics():
    critics = nn.vmap(Block, {"params": 0, "batch_stats": 0}, {"params": True}, None, axis_size=2)()
    model = jaxbn.linen.convert(critics, **SCHEDULES)
    assert "steps" not in critics.init(KEY, X)["batch_stats"]["norm"]
    target = variables = model.init(KEY, X)
    apply = jax.jit(lambda variables, x: model.apply(variables, x, mutable="batch_stats"))
    for x, expected in zip(BATCHES, compute_scheduled_reference(BATCHES), strict=True):
        y, updates = apply(variables, x)
        assert_trees_close(y[1], expected)
        variables = variables | updates
        target = optax.incremental_update(variables, target, 0.5)
    assert_trees_equal(variables["batch_stats"]["norm"]["steps"], np.float32([4, 4]))
    assert jax.tree.map(jax.typeof, target) == jax.tree.map(jax.typeof, variables)
    assert np.isfinite(apply(target, BATCHES[0])[0]).all()
    # A checkpoint without `steps` starts the schedule at step 0.
    assert_trees_equal(
        apply(critics.init(KEY, X), X)[1]["batch_stats"]["norm"]["steps"], np.float32([1, 1])
    )


def test_nnx_counts_its_own_steps_under_vmapped_critics():
    critics = nnx.vmap(lambda: nnx.BatchNorm(3, rngs=nnx.Rngs(0)), in_axes=(), axis_size=2)()
    model = jaxbn.nnx.convert(critics, **SCHEDULES)
    apply = nnx.jit(nnx.vmap(lambda model, x: model(x), in_axes=(0, None)))
    for x, expected in zip(BATCHES, compute_scheduled_reference(BATCHES), strict=True):
        assert_trees_close(apply(model, x)[1], expected)
    apply(nnx.view(model, use_running_average=True), X)
    assert_trees_equal(model.steps[...], np.float32([4, 4]))


def test_frozen_applies_to_online_norm_and_lstm():
    x = X[None].repeat(2, 0)
    model = nn.Sequential([jaxbn.linen.OnlineNorm(False), jaxbn.linen.LSTM(2, 3, False)])
    variables = jax.jit(model.init)(KEY, x)
    _, updates = jaxbn.linen.convert(model, frozen=True).apply(variables, x, mutable="batch_stats")
    assert_trees_equal(updates, variables["batch_stats"])
    assert_trees_equal(jaxbn.linen.observe_gradients(updates, variables["params"]), updates)
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        jaxbn.nnx.OnlineNorm(3, rngs=rngs), jaxbn.nnx.LSTM(3, 2, max_steps=3, rngs=rngs)
    )
    assert [layer.frozen for layer in jaxbn.nnx.convert(model, frozen=True).layers] == [True, True]


def test_other_options_raise_for_online_norm_and_lstm():
    model = nn.Sequential([nn.BatchNorm(False), jaxbn.linen.OnlineNorm(False)])
    with pytest.raises(ValueError, match="adapt cannot take effect in layers_1"):
        jax.eval_shape(jaxbn.linen.convert(model, adapt=0.5).init, KEY, X)
    jax.eval_shape(jaxbn.linen.convert(model, adapt=0.5, where="layers_0").init, KEY, X)
    model = nnx.Sequential(
        nnx.eval_shape(lambda: jaxbn.nnx.LSTM(3, 2, max_steps=3, rngs=nnx.Rngs(0)))
    )
    with pytest.raises(ValueError, match="axis_name cannot take effect in layers/0"):
        jaxbn.nnx.convert(model, axis_name="data")


def test_converted_model_pickles_and_validates_where_when_nested():
    model = pickle.loads(pickle.dumps(jaxbn.linen.convert(Model(), frozen=True, where="head/*")))
    assert get_update_flags(model.apply(model.init(KEY, X), X, mutable="batch_stats")[1]) == [
        True,
        False,
    ]
    with pytest.raises(ValueError, match="selects no batch norm"):
        Outer(jaxbn.linen.convert(Model(), frozen=True, where="typo")).init(KEY, X)


def test_layers_of_equal_shape_reuse_one_trace():
    def count_functions(depth):
        model = jaxbn.linen.convert(nn.Sequential([nn.BatchNorm(False) for _ in range(depth)]))
        apply = jax.jit(lambda variables: model.apply(variables, X, mutable=True))
        return apply.lower(jax.eval_shape(model.init, KEY, X)).as_text().count("func.func")

    assert count_functions(5) == count_functions(2)
