"""Each injected fault is found, in the right layer, and a healthy model gets a clean report."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxbn
from tests.support.reference import assert_trees_close, assert_trees_equal, sample_normal

KEY, BATCHES = jax.random.key(0), list(sample_normal((8, 16, 4, 4, 3), 0, 2))
UNSEEN = list(sample_normal((4, 16, 4, 4, 3), 1, 2))


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(6, (3, 3))(x)
        for i in range(5):
            x = nn.relu(
                x + nn.BatchNorm(True, name=f"norm{i}")(nn.Conv(6, (3, 3), name=f"conv{i}")(x))
            )
        return x


@pytest.fixture(scope="module")
def healthy():
    return jaxbn.linen.reestimate(ResNet(), jax.jit(ResNet().init)(KEY, BATCHES[0]), BATCHES)


def test_a_healthy_model_gets_a_clean_report(healthy):
    report = jaxbn.linen.diagnose(ResNet(), healthy, UNSEEN)
    assert report
    assert [row.flags for row in report.rows] == [()] * 5
    assert not report.advice


@pytest.mark.parametrize(
    ("corrupt_fn", "flag", "advice"),
    [
        (lambda s, k: s.update(mean=s["mean"] + 2 * s["var"] ** 0.5), "stale", "reestimate"),
        (lambda s, k: s.update(var=s["var"] * 9), "stale", "reestimate"),
        (lambda s, k: s.update(mean=s["mean"].at[1].set(np.nan)), "not finite", "reestimate"),
        (lambda s, k: s.update(var=s["var"].at[1].set(-1)), "negative", "reestimate"),
        (lambda s, k: s.update(jaxbn.init(6)[1]._asdict()), "never updated", "save statistics"),
        (lambda s, k: k.update(kernel=k["kernel"] * 0), "constant input", "check constant input"),
        (lambda s, k: k.update(kernel=k["kernel"] * np.nan), "inputs not finite", "check inputs"),
    ],
)
def test_a_fault_in_the_middle_comes_first(healthy, corrupt_fn, flag, advice):
    variables = jax.tree.map(lambda array: array, healthy)
    corrupt_fn(variables["batch_stats"]["norm2"], variables["params"]["conv2"])
    report = jaxbn.linen.diagnose(ResNet(), variables, UNSEEN)
    assert not report
    assert report.rows[0].path == "norm2"
    assert flag in report.rows[0].flags
    assert advice in report.advice
    assert report.remedy == str(report).splitlines()[-1]
    if "input" not in flag:
        assert not any(row.flags for row in report.rows[1:])
        assert jaxbn.linen.diagnose(
            ResNet(), jaxbn.linen.reestimate(ResNet(), variables, BATCHES), UNSEEN
        )


def test_dead_channels_are_a_note(healthy):
    variables = jax.tree.map(lambda array: array, healthy)
    conv = variables["params"]["conv2"]
    conv["kernel"] = conv["kernel"].at[..., :2].set(0)
    variables = jaxbn.linen.reestimate(ResNet(), variables, BATCHES)
    report = jaxbn.linen.diagnose(ResNet(), variables, UNSEEN)
    assert report.healthy
    assert [(r.path, r.dead_channels) for r in report.rows if r.flags] == [("norm2", 2)]


def test_a_norm_that_was_frozen_before_it_ever_trained_is_a_fault(healthy):
    variables = jax.tree.map(lambda array: array, healthy)
    variables["batch_stats"]["norm4"] = jaxbn.init(6)[1]._asdict()
    model = jaxbn.linen.convert(ResNet(), frozen=True, where="norm4")
    report = jaxbn.linen.diagnose(model, variables, UNSEEN)
    assert (report.healthy, report.advice) == (False, ("unfreeze untrained",))
    assert report.rows[0].flags == ("never updated", "frozen")


@pytest.mark.parametrize("step_count", [5, 100])
def test_lagging_averages_are_not_blamed_on_preprocessing(healthy, step_count):
    weight = 1 - 0.99**step_count
    lagging = {
        name: {"mean": weight * state["mean"], "var": weight * state["var"] + 1 - weight}
        for name, state in healthy["batch_stats"].items()
    }
    report = jaxbn.linen.diagnose(ResNet(), healthy | {"batch_stats": lagging}, BATCHES)
    assert report.first.off
    assert report.advice == ("reestimate", "keep frozen")
    model = jaxbn.linen.convert(ResNet(), frozen=True, where="norm4")
    report = jaxbn.linen.diagnose(model, healthy | {"batch_stats": lagging}, BATCHES)
    assert report.advice == ("reestimate",)


@pytest.mark.parametrize(("scale", "offset"), [(255, 0), (1 / 255, 0), (4, 5)])
def test_wrong_preprocessing_is_the_first_advice(healthy, scale, offset):
    report = jaxbn.linen.diagnose(ResNet(), healthy, [scale * x + offset for x in UNSEEN])
    assert report.advice[0] == "check preprocessing"


def test_nnx_distances_few_values_and_notes():
    rngs, x = nnx.Rngs(0), sample_normal((400, 3), 0, 5, 2)
    model = nnx.Sequential(*(nnx.BatchNorm(3, rngs=rngs) for _ in range(2)))
    jaxbn.nnx.reestimate(model, [x])
    model.spare = nnx.clone(model.layers[0])
    model = jaxbn.nnx.convert(model, frozen=True, where="layers/1")
    before = nnx.clone(nnx.state(model))

    report = jaxbn.nnx.diagnose(model, [x])
    assert not report
    assert jaxbn.nnx.diagnose(model, [x], keep_layers="spare")
    assert {row.path: row.flags for row in report.rows} == {
        "layers/0": (),
        "layers/1": ("frozen",),
        "spare": ("not reached",),
    }
    assert_trees_close(
        jaxbn.nnx.diagnose(model, [x + 3 * x.std(0, ddof=1)]).rows[0].distance, 3, 1e-4
    )
    for size in (1, 4):
        rows = {row.path: row for row in jaxbn.nnx.diagnose(model, jnp.split(x, 400 // size)).rows}
        assert (rows["layers/0"].flags, rows["layers/0"].values) == (("few values",), size)
    assert_trees_equal(nnx.state(model), before)


def test_each_scanned_layer_has_a_row():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _=None):
            return nn.BatchNorm(True, name="norm")(x) ** 2, None

    model = nn.scan(
        Block, {"params": 0, "batch_stats": 0}, split_rngs={"params": True}, length=12
    )()
    variables = jaxbn.linen.reestimate(model, model.init(KEY, BATCHES[0]), BATCHES)
    statistics = variables["batch_stats"]["norm"]
    statistics["mean"] = statistics["mean"].at[1].add(30)
    report = jaxbn.linen.diagnose(model, variables, BATCHES)
    assert [row.path for row in report.rows if row.flags] == ["norm[1]"]
    assert "and 2 more" in str(report)


def test_an_lstm():
    lstm, x = (
        jaxbn.nnx.LSTM(3, 4, max_steps=5, rngs=nnx.Rngs(0)),
        sample_normal((64, 4, 3)).at[:, 0].set(1),
    )
    assert "never updated" in jaxbn.nnx.diagnose(lstm, [x]).rows[0].flags
    jaxbn.nnx.reestimate(lstm, [x])
    assert jaxbn.nnx.diagnose(lstm, [x])
    assert jaxbn.nnx.diagnose(lstm, [x + 3]).rows[0].path == "input_norm"


@pytest.mark.parametrize(("drift", "flags"), [(0, ()), (0.5, ("steps differ",))])
def test_steps_that_share_statistics_must_have_similar_means(drift, flags):
    lstm = jaxbn.nnx.LSTM(3, 4, max_steps=5, rngs=nnx.Rngs(0))
    x = sample_normal((8, 30, 3)) + drift * np.arange(30.0)[:, None]
    jaxbn.nnx.reestimate(lstm, [x])
    assert {row.path: row.flags for row in jaxbn.nnx.diagnose(lstm, [x]).rows}[
        "input_norm"
    ] == flags


@pytest.mark.parametrize(("min_count", "healthy"), [(4, False), (16, True)])
def test_only_the_steps_that_an_lstm_reads_count(min_count, healthy):
    lstm = jaxbn.nnx.LSTM(3, 4, max_steps=5, min_count=min_count, rngs=nnx.Rngs(0))
    x, lengths = sample_normal((64, 4, 3)), np.where(np.arange(64) < 12, 4, 3)
    jaxbn.nnx.reestimate(lstm, [x], seq_lengths=lengths)
    lstm.input_norm.mean[3] += 50
    assert jaxbn.nnx.diagnose(lstm, [x], seq_lengths=lengths).healthy == healthy


def test_unshuffled_batches_are_named_even_after_reestimate():
    layer = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    classes = [sample_normal((32, 3), label, 3 * label) for label in range(4)]
    with pytest.raises(ValueError, match=r"not shuffled.*allow_unshuffled"):
        jaxbn.nnx.reestimate(layer, classes)
    jaxbn.nnx.reestimate(layer, classes, allow_unshuffled=True)
    report = jaxbn.nnx.diagnose(layer, classes)
    assert report.rows[0].flags == ("batches differ",)
    assert report.advice == ("shuffle",)
    shuffled = list(np.stack(classes, 1).reshape(4, 32, 3))
    jaxbn.nnx.reestimate(layer, shuffled)
    assert jaxbn.nnx.diagnose(layer, shuffled).healthy


def test_a_report_that_checked_nothing_is_not_healthy(healthy):
    report = jaxbn.linen.diagnose(ResNet(), healthy, UNSEEN, method=lambda model, x: x)
    assert not report.healthy
    assert report.advice == ("reach all layers",)


def test_frozen_layers_are_notes_unless_they_are_damaged(healthy):
    variables, frozen = jax.tree.map(lambda a: a, healthy), "norm[34]"
    for name in ("norm3", "norm4"):
        variables["batch_stats"][name]["mean"] += 5
    assert "keep frozen" in jaxbn.linen.diagnose(ResNet(), variables, UNSEEN).advice
    report = jaxbn.linen.diagnose(ResNet(), variables, UNSEEN, keep_layers=frozen)
    assert report.healthy
    assert [(row.flags, row.distance > 1) for row in report.rows[:2]] == [(("frozen",), True)] * 2
    assert not report.advice
    variables["batch_stats"]["norm4"]["var"] *= -1
    model = jaxbn.linen.convert(ResNet(), frozen=True, where=frozen)
    assert jaxbn.linen.diagnose(model, variables, UNSEEN).advice == ("restore frozen",)


@pytest.mark.parametrize("wrap", [lambda model: model, nn.jit, nn.remat])
def test_the_norm_that_runs_first_is_reported_apart(wrap):
    class Backwards(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.BatchNorm(True, name="a")(nn.BatchNorm(True, name="z")(x) ** 2)

    model = wrap(Backwards)()
    variables = jaxbn.linen.reestimate(model, model.init(KEY, BATCHES[0]), BATCHES)
    report = jaxbn.linen.diagnose(model, variables, [x / 4 for x in UNSEEN])
    assert (report.first.path, report.advice[0]) == ("z", "check preprocessing")
    assert "z, are 1.7" in report.remedy
    variables["batch_stats"]["a"]["mean"] += 5
    assert "check preprocessing" not in jaxbn.linen.diagnose(model, variables, UNSEEN).advice


def sample_correlated(rng, examples, steps):
    """Each example has its own offset over all its steps."""
    return np.float32(
        rng.normal(size=(examples, 1, 3)) + 0.1 * rng.normal(size=(examples, steps, 3))
    )


@pytest.mark.parametrize(
    "batch",
    [
        lambda rng, i: sample_correlated(rng, 8, 50),
        lambda rng, i: sample_correlated(rng, 8, 50).swapaxes(0, 1),  # Time first.
        lambda rng, i: sample_correlated(rng, 8, 4 + i % 2),
        lambda rng, i: {
            "x": sample_correlated(rng, 8, 50).reshape(-1, 3),
            "graph": np.arange(8) + 8 * i,
        },
        lambda rng, i: np.float32(rng.standard_cauchy((32, 3)) * (rng.random((32, 3)) < 0.1)),
    ],
)
def test_shuffled_batches_raise_no_false_alarm(batch):
    def call_model(model, batch):
        return model(batch["x"] if isinstance(batch, dict) else batch)

    for seed, count in enumerate((2, 5, 40, 200)):
        rng, layer = np.random.default_rng(seed), nnx.BatchNorm(3, rngs=nnx.Rngs(0))
        report = jaxbn.nnx.diagnose(layer, [batch(rng, i) for i in range(count)], method=call_model)
        assert "batches differ" not in report.rows[0].flags


def test_a_drift_too_small_to_matter_is_no_fault():
    batches = [sample_normal((4096, 3), i, 0.01 * i) for i in range(20)]
    report = jaxbn.nnx.diagnose(nnx.BatchNorm(3, rngs=nnx.Rngs(0)), batches)
    assert "batches differ" not in report.rows[0].flags


def test_a_shared_layer_whose_calls_differ_raises_no_false_alarm():
    layer = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    jaxbn.nnx.reestimate(layer, BATCHES, method=lambda model, x: model(x) + model(x + 10))
    assert_trees_close(layer.mean[...], np.mean(BATCHES, (0, 1, 2, 3)) + 5)


def test_sorted_batches_are_seen_at_a_norm_where_the_inputs_hide_it():
    batches = [sample_normal((64, 3), i, 0, 1 + i // 10) for i in range(30)]  # Every mean is 0.
    layer = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    report = jaxbn.nnx.diagnose(layer, batches, method=lambda model, x: model(abs(x)))
    assert "batches differ" in report.rows[0].flags


def test_statistics_that_it_cannot_examine_are_named():
    class Whitening(nnx.Module):
        def __init__(self):
            self.mean, self.root = nnx.BatchStat(jnp.zeros(3)), nnx.BatchStat(jnp.eye(3))

        def __call__(self, x):
            return (x - self.mean[...]) @ self.root[...]

    model = nnx.Sequential(Whitening(), nnx.BatchNorm(3, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match=r"cannot re-estimate the statistics in layers/0"):
        jaxbn.nnx.reestimate(model, BATCHES)
    jaxbn.nnx.reestimate(model, BATCHES, keep_layers="layers/0")
    report = jaxbn.nnx.diagnose(model, BATCHES)
    assert not report.healthy
    assert (report.rows[0].path, report.rows[0].flags) == ("layers/0", ("not examined",))
    assert jaxbn.nnx.diagnose(model, BATCHES, keep_layers="layers/0").healthy


def apply_norm(params, state, x):
    return jaxbn.batch_norm(params, state, x, training=True)


@pytest.mark.parametrize(("shift", "expected"), [(1.5, ()), (3, ("stale",))])
def test_one_distant_channel_among_many_is_stale(shift, expected):
    x = np.random.default_rng(0).normal(size=(1024, 256)).astype("float32")
    params, state = jaxbn.init(256)
    state = state._replace(mean=x.mean(0) + shift * (np.arange(256) == 0), var=x.var(0))
    (row,) = jaxbn.diagnose(apply_norm, params, state, [x]).rows
    assert row.distance < 0.25
    assert row.flags == expected


def test_a_function_rejects_unshuffled_batches_by_default():
    batches = [np.arange(16, dtype="float32")[:, None] + offset for offset in (0, 100)]
    with pytest.raises(ValueError, match="not shuffled"):
        jaxbn.reestimate(apply_norm, *jaxbn.init(1), batches)
    state = jaxbn.reestimate(apply_norm, *jaxbn.init(1), batches, allow_unshuffled=True)
    np.testing.assert_allclose(np.ravel(state), [57.5, np.arange(16).var(ddof=1)], rtol=1e-6)
