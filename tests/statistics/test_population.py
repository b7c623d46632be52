"""Algorithm 2, for one layer's inputs and for whole models."""

import weakref
from functools import partial

import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxbn
from tests.support import reference
from tests.support.population import compute_population, compute_two_layer_population
from tests.support.reference import (
    assert_trees_close,
    assert_trees_equal,
    make_layer,
    sample_normal,
)

BATCHES = [sample_normal((rows, 3), rows, 10 + rows, 2) for rows in (8, 8, 5)]
KEY = jax.random.key(0)


@pytest.mark.usefixtures("strict")
def test_uneven_batches_with_a_large_mean():
    batches = [batch + 1e6 for batch in (*BATCHES, sample_normal((1, 3)), sample_normal((0, 3)))]
    assert_trees_close(jaxbn.population_statistics(iter(batches)), compute_population(batches))
    values = reference.to_float64(jnp.concatenate(batches))
    assert_trees_close(
        jaxbn.population_statistics(batches, pooled=True), (values.mean(0), values.var(0))
    )


def test_one_layer_and_a_whole_model_follow_one_rule():
    batches = [jnp.array([[0.0], [2.0]]), jnp.array([[100.0]])]
    norm = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
    for order in (batches, batches[::-1]):
        jaxbn.nnx.reestimate(norm, order)
        assert_trees_close(
            (jaxbn.population_statistics(order), nnx.state(norm, nnx.BatchStat)), (1, 2) * 2
        )
        assert_trees_close(
            jaxbn.population_statistics(order, pooled=True), (34, np.var([0, 2, 100]))
        )


def test_masks_axes_and_half_precision():
    x, masks = (
        sample_normal((2, 6, 3, 4), dtype=jnp.bfloat16),
        np.arange(48).reshape(2, 6, 4) % 5 > 1,
    )
    valid = [np.moveaxis(batch, 1, -1)[mask] for batch, mask in zip(x, masks, strict=True)]
    padded = jnp.where(masks[:, :, None], x, np.nan)
    assert_trees_close(
        jaxbn.population_statistics(zip(padded, masks, strict=True), axis=1),
        compute_population(valid),
    )
    assert_trees_close(
        jaxbn.population_statistics([padded[0]], axis=1, mask=masks[0]),
        compute_population(valid[:1]),
    )


def test_a_bad_batch_adds_nothing():
    assert_trees_close(
        jaxbn.population_statistics([BATCHES[0] * np.inf, *BATCHES]), compute_population(BATCHES)
    )


def test_a_long_stream_stays_accurate_and_holds_no_batches():
    values, alive = np.asarray(sample_normal((2000, 4, 3), 0, 1e4)), []

    def generate_batches():
        for batch in map(jnp.array, values):
            alive.append(weakref.ref(batch))
            assert sum(ref() is not None for ref in alive[-5:]) <= 2
            yield batch

    assert_trees_close(jaxbn.population_statistics(generate_batches()), compute_population(values))


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        ([], ValueError, "batches is empty"),
        ([BATCHES[:2]], TypeError, "got a list of 2 arrays. Drop any labels"),
        (BATCHES[0], TypeError, r"one array.*\[x\]"),
        ([BATCHES[0], sample_normal((4, 2))], ValueError, r"batch 1 has \(2,\) channels"),
        ([sample_normal((1, 3))] * 3, ValueError, "no variance for 3 of 3 channels.*pooled=True"),
    ],
)
def test_errors(batches, error, message):
    with pytest.raises(error, match=message):
        jaxbn.population_statistics(batches)


def test_a_model_of_functions():
    def model_fn(params, state, x):
        x, first = jaxbn.batch_norm(params, state["first"], x, training=True, renorm=jaxbn.Renorm())
        x, second = jaxbn.batch_norm(params, state["second"], x**2, training=True)
        x, frozen = jaxbn.batch_norm(params, state["frozen"], x, training=False)
        return x, {"first": first, "second": second, "frozen": frozen, "step": state["step"] + 1}

    old = make_layer(3)[1]
    state = {"first": old, "second": old, "frozen": old, "step": 7}
    # A last batch of one example has no statistics to offer.
    new = jaxbn.reestimate(model_fn, jaxbn.init(3)[0], state, [*BATCHES, BATCHES[0][:1]])
    assert_trees_close((new["first"], new["second"]), compute_two_layer_population(BATCHES))
    assert_trees_equal((new["frozen"], new["step"]), (old, 7))


def test_ghost_batches_count_as_batches():
    def model_fn(params, state, x):
        return jaxbn.batch_norm(params, state, x, training=True, ghost_size=4)

    new = jaxbn.reestimate(model_fn, *make_layer(3), BATCHES[:1])
    assert_trees_close(new, compute_population(jnp.split(BATCHES[0], 2)))


class LinenModel(nn.Module):
    norm: type = jaxbn.linen.BatchNorm

    @nn.compact
    def __call__(self, x, train):
        x = self.norm(not train, name="first")(x)
        x = nn.Dropout(0.5, deterministic=not train)(x**2)
        return jaxbn.linen.BatchNorm(frozen=True, name="frozen")(
            self.norm(not train, name="second")(x)
        )


def make_nnx_model(norm=jaxbn.nnx.BatchNorm):
    rngs = nnx.Rngs(0)
    layers = norm(3, momentum=0.7, rngs=rngs), jnp.square, nnx.Dropout(0.5, rngs=rngs)
    frozen = jaxbn.nnx.BatchNorm(3, frozen=True, rngs=rngs)
    return nnx.Sequential(*layers, norm(3, rngs=rngs), frozen)


@pytest.mark.parametrize("container", [dict, flax.core.freeze])
def test_linen(container):
    variables = container(LinenModel().init(KEY, BATCHES[0], False))
    new = jaxbn.linen.reestimate(LinenModel(), variables, iter(BATCHES), train=False)
    assert jax.tree.structure(new) == jax.tree.structure(variables)
    statistics = new["batch_stats"]
    assert_trees_close(
        (statistics["first"], statistics["second"]), compute_two_layer_population(BATCHES)
    )
    assert_trees_equal(
        (new["params"], statistics["frozen"]), (variables["params"], jaxbn.init(3)[1])
    )


class FineTuned(nn.Module):
    @nn.compact
    def __call__(self, x):
        shared = nn.BatchNorm(name="head")
        x = nn.BatchNorm(True, name="backbone")(x)
        return shared(x, False) + shared(x, True)


def test_a_flax_layer_at_inference_among_training_ones_is_frozen():
    old = jaxbn.State(jnp.full(3, 2.0), jnp.full(3, 4.0))
    expected = old, compute_population([(x - 2) / np.sqrt(4 + 1e-5) for x in BATCHES])
    variables = FineTuned().init(KEY, BATCHES[0])
    variables["batch_stats"]["backbone"] = old._asdict()
    new = jaxbn.linen.reestimate(FineTuned(), variables, iter(BATCHES))
    assert_trees_close(new["batch_stats"], expected)
    assert jaxbn.linen.diagnose(FineTuned(), new, BATCHES).first.flags == ("frozen",)

    model = nnx.Sequential(*(nnx.BatchNorm(3, rngs=nnx.Rngs(0)) for _ in range(2)))
    nnx.update(model.layers[0], old._asdict())
    model.layers[0].eval()
    jaxbn.nnx.reestimate(model, iter(BATCHES))
    assert_trees_close(nnx.state(model, nnx.BatchStat), expected)
    model.eval()
    jaxbn.nnx.reestimate(model, BATCHES)
    assert_trees_close(nnx.state(model.layers[0], nnx.BatchStat), compute_population(BATCHES))


class LinenFineTuned(nn.Module):
    is_training: bool | None = None

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(True, name="backbone")(x)
        x = x * jax.random.bernoulli(self.make_rng("drop_path")) if train else x
        return nn.BatchNorm(not (train or self.is_training), name="head")(x)


class LinenModeAttribute(LinenFineTuned):
    def __call__(self, x):
        return super().__call__(x)


class NnxFineTuned(nnx.Module):
    def __init__(self):
        self.backbone, self.head = (nnx.BatchNorm(3, rngs=nnx.Rngs(0)) for _ in range(2))

    def __call__(self, x, training=False):
        return self.head(self.backbone(x, True), not training)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (LinenFineTuned(), {}),
        (LinenFineTuned(), {"train": False}),
        (LinenFineTuned(), {"method": lambda model, x: model(x, False)}),
        (LinenModeAttribute(is_training=False), {}),
    ],
)
def test_linens_training_flag_shows_a_frozen_backbone(model, options):
    variables = model.init(KEY, BATCHES[0])
    new = jaxbn.linen.reestimate(model, variables, BATCHES, **options)["batch_stats"]
    assert_trees_close(new, (jaxbn.init(3)[1], compute_population(BATCHES)), 1e-4)


@pytest.mark.parametrize("method", [None, lambda model, x: model(x, False)])
def test_nnxs_training_flag_shows_a_frozen_backbone(method):
    model = NnxFineTuned()
    jaxbn.nnx.reestimate(model, BATCHES, method=method)
    expected = jaxbn.init(3)[1], compute_population(BATCHES)
    assert_trees_close(nnx.state(model, nnx.BatchStat), expected, 1e-4)


def test_a_model_that_cannot_be_traced_in_training_mode_needs_keep_layers():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            return nn.BatchNorm(not train)(jax.lax.pmean(x, "data") if train else x)

    variables = Model().init(KEY, BATCHES[0])
    with pytest.raises(ValueError, match=r"failed in training mode.*keep_layers=\[\]"):
        jaxbn.linen.reestimate(Model(), variables, BATCHES)
    new = jaxbn.linen.reestimate(Model(), variables, BATCHES, keep_layers=[])
    assert_trees_close(new["batch_stats"], compute_population(BATCHES))


def test_linen_layers_under_scan_with_a_method_that_unpacks():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return jaxbn.linen.BatchNorm(True, name="norm")(x) ** 2, None

    axes = {"params": 0, "batch_stats": 0}
    model = nn.scan(Block, variable_axes=axes, split_rngs={"params": True}, length=2)()
    batches = [{"image": batch} for batch in BATCHES]
    variables = model.init(KEY, BATCHES[0], None)
    new = jaxbn.linen.reestimate(model, variables, batches, method=lambda m, b: m(b["image"], None))
    assert_trees_close(
        new["batch_stats"]["norm"], list(np.swapaxes(compute_two_layer_population(BATCHES), 0, 1))
    )


def test_nnx_changes_only_the_statistics():
    model = make_nnx_model()
    before = nnx.graphdef(model), nnx.clone(nnx.state(model, nnx.Not(nnx.BatchStat)))
    jaxbn.nnx.reestimate(model, [(x, None) for x in BATCHES], method=lambda m, batch: m(batch[0]))
    first, _, _, second, frozen = model.layers
    assert_trees_close(
        [(norm.mean[...], norm.var[...]) for norm in (first, second)],
        compute_two_layer_population(BATCHES),
    )
    assert not frozen.mean[...].any()
    assert nnx.graphdef(model) == before[0]
    assert jax.tree.all(
        jax.tree.map(
            lambda a, b: (a == b).all(), nnx.state(model, nnx.Not(nnx.BatchStat)), before[1]
        )
    )


def test_nnx_is_untouched_when_a_batch_fails():
    model = make_nnx_model()
    with pytest.raises(ValueError, match="has shape"):
        jaxbn.nnx.reestimate(model, [*BATCHES, sample_normal((4, 2))])
    assert nnx.graphdef(model) == nnx.graphdef(make_nnx_model())
    assert_trees_equal(nnx.state(model, nnx.BatchStat), nnx.state(make_nnx_model(), nnx.BatchStat))


def test_data_parallel_and_ghost_layers_with_a_short_last_batch():
    norm = jaxbn.nnx.BatchNorm(3, axis_name="data", ghost_size=4, rngs=nnx.Rngs(0))
    jaxbn.nnx.reestimate(norm, BATCHES[1:])
    assert_trees_close(
        (norm.mean[...], norm.var[...]), compute_population([*jnp.split(BATCHES[1], 2), BATCHES[2]])
    )


def test_labelled_batches_get_a_hint():
    with pytest.raises((TypeError, ValueError), match="unpack it: method="):
        jaxbn.nnx.reestimate(make_nnx_model(), [(x, x[:, 0]) for x in BATCHES])


@pytest.mark.parametrize("container", [tuple, list])
@pytest.mark.parametrize("has_dense", [False, True])
def test_a_pair_of_equal_shapes_is_not_stacked(container, has_dense):
    rngs, batches = nnx.Rngs(0), [container((x, 100 * x)) for x in BATCHES[:2]]
    dense = nnx.Linear(3, 3, kernel_init=lambda *_: jnp.eye(3), rngs=rngs)
    model = nnx.Sequential(*[dense] * has_dense, norm := nnx.BatchNorm(3, rngs=rngs))
    linen = nn.BatchNorm(False)
    for tool in (
        partial(jaxbn.nnx.reestimate, model),
        partial(jaxbn.nnx.diagnose, model),
        partial(jaxbn.linen.reestimate, linen, linen.init(KEY, BATCHES[0])),
        partial(jaxbn.reestimate, partial(jaxbn.batch_norm, training=True), *jaxbn.init(3)),
    ):
        with pytest.raises(ValueError, match=r"stacks them into one input.*method="):
            tool(batches)
    assert not norm.mean[...].any()
    jaxbn.nnx.reestimate(model, batches, method=lambda model, batch: model(batch[0]))
    assert_trees_close(nnx.state(norm, nnx.BatchStat), compute_population(BATCHES[:2]))


def test_a_model_may_concatenate_a_pair():
    norm, pair = nnx.BatchNorm(3, rngs=nnx.Rngs(0)), tuple(BATCHES[:2])
    jaxbn.nnx.reestimate(norm, [pair], method=lambda model, views: model(jnp.concatenate(views)))
    assert_trees_close(nnx.state(norm, nnx.BatchStat), compute_population([np.concatenate(pair)]))


def test_flaxs_own_layers_are_taken_as_they_are():
    model = make_nnx_model(nnx.BatchNorm)
    jaxbn.nnx.reestimate(model, BATCHES)
    assert_trees_close(
        [(model.layers[i].mean[...], model.layers[i].var[...]) for i in (0, 3)],
        compute_two_layer_population(BATCHES),
    )
    assert type(model.layers[0]) is nnx.BatchNorm
    model = LinenModel(nn.BatchNorm)
    new = jaxbn.linen.reestimate(model, model.init(KEY, BATCHES[0], False), BATCHES, train=False)
    assert_trees_close(
        [new["batch_stats"][name] for name in ("first", "second")],
        compute_two_layer_population(BATCHES),
    )


@pytest.mark.parametrize(
    ("model", "batches", "message"),
    [
        (lambda: make_nnx_model().layers[-1], BATCHES, "is frozen. Unfreeze"),
        (lambda: nnx.Linear(3, 3, rngs=nnx.Rngs(0)), BATCHES, "has no batch norm"),
        (make_nnx_model, [BATCHES[0] * np.nan], "finite inputs to layers/0, layers/3.*diverged"),
        (make_nnx_model, [np.ones((8, 3), np.float32)], "never vary.*dummy batch"),
        (make_nnx_model, [BATCHES[0][:1]] * 2, "two values per channel to layers/0, layers/3"),
    ],
)
def test_errors_name_the_real_cause(model, batches, message):
    with pytest.raises(ValueError, match=message):
        jaxbn.nnx.reestimate(model(), batches)


def test_repeated_calls_trace_once():
    traces, model = [], make_nnx_model()
    linen = nn.Sequential([lambda x: count_traces(x), nn.BatchNorm(True)])  # A list has no hash.

    def count_traces(x):
        traces.append(1)
        return x

    def call_model(model, x, factor):
        return model(count_traces(factor * x))

    def apply_layer(params, state, x):
        return jaxbn.batch_norm(params, state, count_traces(x), training=True)

    variables = linen.init(KEY, BATCHES[0])
    traces.clear()
    for factor in (2, 2, 3):
        jaxbn.nnx.reestimate(model, BATCHES[:2], method=call_model, factor=factor)
        jaxbn.linen.reestimate(linen, variables, BATCHES[:2])
        jaxbn.reestimate(apply_layer, *make_layer(3), BATCHES[:2])
        assert_trees_close(model.layers[0].mean[...], factor * compute_population(BATCHES[:2])[0])
    assert len(traces) == 4


def test_partitioned_statistics_keep_their_boxes():
    layer = jaxbn.linen.BatchNorm(False)
    variables = layer.init(KEY, BATCHES[0])
    boxed = jax.tree.map(lambda a: nn.Partitioned(a, ("model",)), variables["batch_stats"])
    variables |= {"batch_stats": boxed}
    _, updates = layer.apply(variables, BATCHES[0], mutable="batch_stats")
    new = jaxbn.linen.reestimate(layer, variables, BATCHES)["batch_stats"]
    assert (
        jax.tree.structure(new)
        == jax.tree.structure(updates["batch_stats"])
        == jax.tree.structure(boxed)
    )
    assert_trees_close(new, compute_population(BATCHES))


def test_nnx_references_and_views():
    with nnx.var_defaults(ref=True):
        norm, dense = (
            jaxbn.nnx.BatchNorm(3, momentum=0, rngs=nnx.Rngs(0)),
            nnx.Linear(3, 3, rngs=nnx.Rngs(0)),
        )
        jax.jit(lambda norm, x: norm(x))(norm, BATCHES[0])
        nnx.view(norm, frozen=True)(BATCHES[1])
        assert_trees_close(norm.mean[...], BATCHES[0].mean(0))
        jaxbn.nnx.reestimate(norm, BATCHES)
        assert_trees_close((norm.mean[...], norm.var[...]), compute_population(BATCHES))
        assert_trees_close(
            jaxbn.nnx.fold_into(dense, norm)(BATCHES[0]), norm(dense(BATCHES[0]), True)
        )
        assert isinstance(norm.mean.get_raw_value(), jax.Ref)


FACTOR = 1


def scale_input(x):
    return x * FACTOR


def test_a_new_function_or_a_changed_argument_is_traced_again(monkeypatch):
    class Settings:
        pass

    def call_with_settings(model, x, settings):
        return model(x * settings.factor)

    settings, linen = Settings(), nn.BatchNorm(True)
    for factor in (1, 100):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        settings.factor, expected = factor, factor * BATCHES[0].mean(0)
        for options in (
            {"method": lambda m, x: m(scale_input(x))},
            {"method": call_with_settings, "settings": settings},
        ):
            new = jaxbn.linen.reestimate(linen, linen.init(KEY, BATCHES[0]), BATCHES[:1], **options)
            assert_trees_close(new["batch_stats"]["mean"], expected)


def test_a_model_of_functions_at_inference_and_a_layer_called_both_ways():
    def apply_at_inference(params, state, x):
        x, first = jaxbn.batch_norm(params, state[0], x, training=False)
        x, second = jaxbn.batch_norm(params, state[1], x**2, training=False)
        return x, [first, second]

    def apply_in_both_modes(params, state, x):
        _, state = jaxbn.batch_norm(params, state, x + 100, training=False)
        _, state = jaxbn.batch_norm(params, state, x, training=True)
        return jaxbn.batch_norm(params, state, x - 50, training=False)

    params, old = jaxbn.init(3)
    assert_trees_close(
        jaxbn.reestimate(apply_at_inference, params, [old, old], BATCHES),
        compute_two_layer_population(BATCHES),
    )
    kept, new = jaxbn.reestimate(apply_at_inference, params, [old, old], BATCHES, keep_layers="0")
    assert_trees_equal(kept, old)
    assert_trees_close(new, compute_population([x**2 / (1 + 1e-5) for x in BATCHES]))
    assert_trees_close(
        jaxbn.reestimate(apply_in_both_modes, params, old, BATCHES), compute_population(BATCHES)
    )


def test_a_layer_that_never_runs_is_named_unless_it_is_kept():
    model = make_nnx_model()
    model.spare = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"no values to spare.*keep_layers"):
        jaxbn.nnx.reestimate(model, BATCHES)
    assert not model.layers[0].mean[...].any()
    with pytest.raises(ValueError, match=r"keep_layers='spar' selects no batch norm"):
        jaxbn.nnx.reestimate(model, BATCHES, keep_layers=["spare", "spar"])
    jaxbn.nnx.reestimate(model, BATCHES, keep_layers="spare")
    assert_trees_close(model.layers[0].mean[...], compute_population(BATCHES)[0])


def test_dropout_is_off_whatever_the_call_says():
    class Nnx(nnx.Module):
        def __init__(self, rngs):
            self.drop, self.norm = nnx.Dropout(0.5, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)

        def __call__(self, x, train=True):
            return self.norm(self.drop(x, deterministic=not train))

    class Linen(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.BatchNorm(False)(nn.jit(nn.Dropout)(0.5, deterministic=False)(x))

    model, x, rngs = Nnx(nnx.Rngs(0)), BATCHES[0], {"dropout": KEY}
    jaxbn.nnx.reestimate(model, BATCHES)
    assert_trees_close(nnx.state(model, nnx.BatchStat), compute_population(BATCHES))
    assert model.drop.rate == 0.5
    variables = jaxbn.linen.reestimate(Linen(), Linen().init(KEY, x), BATCHES, rngs=rngs)
    assert_trees_close(variables["batch_stats"], compute_population(BATCHES))
    trained = (
        m.apply(variables, x, rngs=rngs, mutable=True)[0]
        for m in (jaxbn.linen.convert(Linen()), Linen())
    )
    assert_trees_close(*trained, 1e-4)


def test_a_fused_model_is_reestimated_without_a_warning():
    batches = [sample_normal((16, 3), seed, 10, 2) for seed in range(2)]
    fused = jaxbn.fuse(partial(jaxbn.batch_norm, training=True))
    state = jaxbn.reestimate(fused, *jaxbn.init(3), batches)
    assert_trees_close(tuple(state), compute_population(batches))
