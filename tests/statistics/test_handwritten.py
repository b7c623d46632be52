"""`reestimate` and `diagnose` on norms that no adapter knows."""

import gc
import weakref
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jaxbn
from tests.support.population import compute_population, compute_two_layer_population
from tests.support.reference import assert_trees_close, assert_trees_equal, sample_normal
from tests.support.zoo import NORM_FORMULAS

KEY = jax.random.key(0)
BATCHES = [sample_normal((16, 3), seed, 10, 2) for seed in range(2)]
INITIAL = tuple(jaxbn.init(3)[1])
PARAMS = {"kernel": jnp.eye(3), "scale": jnp.ones(3), "bias": jnp.zeros(3)}
reestimate_all = partial(jaxbn.reestimate, include_layers="*")


def apply_norm(x, state):
    return NORM_FORMULAS[0](x, *state)


def apply_hidden_norm(params, state, x):
    """A norm that shows what it is: it follows a matmul, and has a learned γ and β."""
    return apply_norm(x @ params["kernel"], state) * params["scale"] + params["bias"]


@pytest.mark.parametrize("index", [0, 1, 2, 3, 4, 5, 7])
def test_any_formula_is_reestimated_even_from_damaged_statistics(index):
    state = {"a": jnp.full(3, np.nan), "b": -jnp.ones(3), "range": jnp.ones(3), "step": 7}

    def model_fn(_, state, x):
        return NORM_FORMULAS[index](x, state["a"], state["b"]) / state["range"].max()

    new = reestimate_all(model_fn, None, state, BATCHES)
    assert_trees_close((new["a"], new["b"]), compute_population(BATCHES))
    assert_trees_equal((new["range"], new["step"]), (state["range"], 7))
    assert not new["a"].committed


@pytest.mark.parametrize(
    "normalizer_fn",
    [
        lambda x, mean, var, _: jax.nn.standardize(x, mean=mean, variance=var, epsilon=0),
        lambda x, mean, var, _: (x - mean) / jnp.sqrt(var + 1e-5),
        lambda x, mean, var, position: (x - mean) / jnp.sqrt(var + 1e-8) + position,
        lambda x, mean, var, _: (x - mean) / jnp.maximum(jnp.sqrt(var), 1e-7),
    ],
)
def test_an_input_normalizer_is_named_and_left_unchanged(normalizer_fn):
    def model_fn(params, state, x):
        x = normalizer_fn(x, *state["inputs"], params["bias"])
        return apply_hidden_norm(params, state["bn"], x)

    state = {"inputs": (jnp.ones(3), jnp.full(3, 4.0)), "bn": INITIAL}
    with pytest.warns(UserWarning, match="left inputs unchanged.*include_layers"):
        new = jaxbn.reestimate(model_fn, PARAMS, state, BATCHES)
    assert_trees_close(new["bn"], compute_population([(x - 1) / 2 for x in BATCHES]))
    assert_trees_equal(new["inputs"], state["inputs"])
    report = jaxbn.diagnose(model_fn, PARAMS, new, BATCHES)
    assert report.healthy
    assert {row.path: row.flags for row in report.rows} == {
        "bn": (),
        "inputs": ("input normalizer",),
    }


class LinenNormalizer(nn.Module):
    @nn.compact
    def __call__(self, x):
        mean = self.variable("obs_stats", "mean", jnp.ones, 3).value
        var = self.variable("obs_stats", "var", jnp.full, 3, 4.0).value
        return jax.nn.standardize(x, mean=mean, variance=var)


class NnxPort(nnx.Module):
    def __init__(self, wrap_fn):
        self.mean, self.var = wrap_fn(jnp.zeros(3)), wrap_fn(jnp.ones(3))

    def __call__(self, x):
        return apply_norm(x, (self.mean[...], self.var[...]))


def test_flax_input_normalizers_are_left_unchanged():
    model = nn.Sequential([LinenNormalizer(), nn.BatchNorm(True)])
    variables = model.init(KEY, BATCHES[0])
    with pytest.warns(UserWarning, match="left layers_0 unchanged"):
        new = jaxbn.linen.reestimate(model, variables, BATCHES)
    assert_trees_equal(new["obs_stats"], variables["obs_stats"])
    assert_trees_close(new["batch_stats"], compute_population([(x - 1) / 2 for x in BATCHES]))

    model = nnx.Sequential(NnxPort(nnx.Variable), nnx.BatchNorm(3, rngs=nnx.Rngs(0)))
    jaxbn.nnx.reestimate(model, BATCHES, keep_layers="layers/0")  # That silences the warning.
    assert_trees_close(nnx.state(model.layers[0]), INITIAL)


def test_an_input_normalizer_among_batch_statistics_is_left_unchanged():
    model = nn.Sequential([LinenPort(), nn.BatchNorm(True)])
    with pytest.warns(UserWarning, match="left layers_0 unchanged"):
        new = jaxbn.linen.reestimate(model, model.init(KEY, BATCHES[0]), BATCHES)
    assert_trees_close(new["batch_stats"], (INITIAL, compute_population(BATCHES)), 1e-4)

    model = nnx.Sequential(NnxPort(nnx.BatchStat), nnx.BatchNorm(3, rngs=nnx.Rngs(0)))
    with pytest.warns(UserWarning, match="left layers/0 unchanged"):
        jaxbn.nnx.reestimate(model, BATCHES)
    assert_trees_close(nnx.state(model.layers[0]), INITIAL)


@pytest.mark.parametrize("collection", ["batch_stats", "obs_stats"])
@pytest.mark.parametrize(
    "affine_fn",
    [
        lambda y, params: y + params["bias"],
        lambda y, params: y * params["scale"],
        lambda y, params: 2 * y + params["bias"] + params["scale"],
        lambda y, params: y * np.float32([1, 2, 3]) + params["bias"],
    ],
)
def test_a_hidden_normalizer_without_a_learned_scale_and_bias_is_not_written(affine_fn, collection):
    def model_fn(params, state, x):
        return affine_fn(apply_norm(x @ params["kernel"], state[collection]), params)

    with pytest.raises(ValueError, match=f"statistics in {collection}.*include_layers"):
        jaxbn.reestimate(model_fn, PARAMS, {collection: INITIAL}, BATCHES)


def test_an_input_norm_in_batch_stats_with_a_scale_and_bias_is_written():
    def model_fn(params, state, x):
        return apply_norm(x, state["batch_stats"]) * params["scale"] + params["bias"]

    new = jaxbn.reestimate(model_fn, PARAMS, {"batch_stats": INITIAL}, BATCHES)
    assert_trees_close(new, compute_population(BATCHES))


def test_a_hidden_norm_without_scale_or_bias_is_written_only_on_request():
    def model_fn(params, state, x):
        return apply_norm(x @ params["kernel"], state["bn"])

    with pytest.raises(ValueError, match=r"statistics in bn\..*include_layers"):
        jaxbn.reestimate(model_fn, PARAMS, {"bn": INITIAL}, BATCHES)
    assert jaxbn.diagnose(model_fn, PARAMS, {"bn": INITIAL}, BATCHES).rows[0].flags == (
        "not examined",
    )
    new = jaxbn.reestimate(model_fn, PARAMS, {"bn": INITIAL}, BATCHES, include_layers="bn")
    assert_trees_close(new, compute_population(BATCHES))
    with pytest.raises(ValueError, match="include_layers='nb' selects no batch norm"):
        jaxbn.reestimate(model_fn, PARAMS, {"bn": INITIAL}, BATCHES, include_layers="nb")
    with pytest.raises(
        ValueError, match=r"nothing to re-estimate except the layer.*include_layers"
    ):
        jaxbn.reestimate(lambda _, state, x: apply_norm(x, state), None, INITIAL, BATCHES)


def test_statistics_among_the_params_or_with_a_fixed_scale_are_frozen():
    def model_fn(params, state, x):
        x = apply_norm(apply_norm(x, params["first"]), state["second"]) * state["scale"]
        return apply_hidden_norm(params, state["third"], x)

    pair = jnp.ones(3), jnp.ones(3)
    state = {"second": pair, "scale": jnp.ones(3), "third": INITIAL}
    new = jaxbn.reestimate(model_fn, PARAMS | {"first": pair}, state, BATCHES)
    assert_trees_equal(new["second"], pair)
    assert_trees_close(new["third"], compute_population([x - 2 for x in BATCHES]), 1e-4)


@jax.custom_vjp
def apply_norm_with_custom_vjp(x, state):
    return apply_norm(x, state)


apply_norm_with_custom_vjp.defvjp(lambda *args: (apply_norm(*args), None), lambda _, dy: (dy, None))


@pytest.mark.parametrize(
    ("norm_fn", "reverse"),
    [
        (apply_norm, False),
        (jax.jit(apply_norm), True),
        (jax.checkpoint(apply_norm), False),
        (apply_norm_with_custom_vjp, True),
    ],
)
def test_layers_stacked_by_scan(norm_fn, reverse):
    def model_fn(_, state, x):
        return lax.scan(lambda x, s: (norm_fn(x, s) ** 2, None), x, state["bn"], reverse=reverse)

    state = {"bn": (jnp.zeros((2, 3)), jnp.ones((2, 3)))}
    expected = compute_two_layer_population(BATCHES)[:: -1 if reverse else 1]
    assert_trees_close(
        reestimate_all(model_fn, None, state, BATCHES), list(np.swapaxes(expected, 0, 1))
    )
    report = jaxbn.diagnose(model_fn, None, state, BATCHES, include_layers="bn")
    assert report.first.path == f"bn[{int(reverse)}]"


@pytest.mark.parametrize(
    "layer_fn",
    [
        lambda x, mean, var: x * lax.rsqrt(var + 1e-5),
        lambda x, mean, var: apply_norm(x, (mean, jnp.maximum(var, 50))),
        lambda x, mean, var: apply_norm(x, (-mean, var)),
        lambda x, mean, var: apply_norm(x, (mean / 3, var / 3)),
        lambda x, mean, var: apply_norm(x, (mean[::-1], var)),
        lambda x, mean, var: (x - mean) / (jnp.sqrt(var) + 1e-3),
        lambda x, mean, var: apply_norm(x, (mean, jnp.where(x.sum() > 0, var, x.var(0)))),
        lambda x, mean, var: (apply_norm(x, (x.mean(0), x.var(0))), 0.9 * mean + 0.1 * x.mean(0)),
    ],
)
def test_statistics_that_are_used_in_another_way_are_named(layer_fn):
    def model_fn(params, state, x):
        return layer_fn(apply_hidden_norm(params, state["bn"], x), *state["other"])

    state = {"bn": INITIAL, "other": INITIAL}
    with pytest.raises(ValueError, match="cannot re-estimate the statistics in other"):
        reestimate_all(model_fn, PARAMS, state, BATCHES)
    new = jaxbn.reestimate(model_fn, PARAMS, state, BATCHES, keep_layers="other")
    assert_trees_close(new, (compute_population(BATCHES), INITIAL))


def test_unused_statistics_beside_a_norm_are_named_individually():
    def model_fn(params, state, x):
        return apply_hidden_norm(params, (state["net"]["mean"], state["net"]["var"]), x)

    state = {"net": dict.fromkeys(("mean", "var", "aux_mean", "aux_var"), jnp.ones(3))}
    with pytest.raises(ValueError, match="statistics in net/aux_mean, net/aux_var"):
        jaxbn.reestimate(model_fn, PARAMS, state, BATCHES)
    new = jaxbn.reestimate(model_fn, PARAMS, state, BATCHES, keep_layers="*/aux_*")["net"]
    assert_trees_close(
        (new["mean"], new["var"], new["aux_mean"]), (*compute_population(BATCHES), 1)
    )


LENGTHS = np.arange(32) % 5 + 2
VALID = np.arange(6) < LENGTHS[:, None]
SEQUENCES = np.asarray(sample_normal((32, 6, 3), 0, 3)) * VALID[..., None]


@pytest.mark.parametrize(
    ("extra_input", "use_fn"),
    [
        (VALID, lambda y, mask: y),
        (np.float32(VALID), lambda y, mask: y),
        (np.int32(VALID), lambda y, mask: y * mask[..., None]),
        (LENGTHS, lambda y, lengths: y * (jnp.arange(6) < lengths[:, None])[..., None]),
    ],
)
def test_padding_is_counted_or_left_out_only_on_request(extra_input, use_fn):
    def model_fn(params, state, batch):
        return use_fn(apply_hidden_norm(params, state["bn"], batch[0]), batch[1])

    args = model_fn, PARAMS, {"bn": INITIAL}, [(SEQUENCES, extra_input)]
    with pytest.raises(ValueError, match="bring padding to bn"):
        jaxbn.reestimate(*args)
    assert jaxbn.diagnose(*args).advice == ("pass mask",)
    masked = jaxbn.reestimate(*args, mask=lambda batch: (batch[0] != 0).any(-1))
    assert_trees_close(masked, compute_population([SEQUENCES[VALID]]))


def test_a_mask_must_fit_a_norm_and_covers_only_that_one():
    def model_fn(params, state, batch):
        return [apply_hidden_norm(params, state[key], x) for key, (x, _) in batch.items()]

    batch = {"long": (SEQUENCES, VALID), "short": (SEQUENCES[:, :4], VALID[:, :4])}
    reestimate = partial(jaxbn.reestimate, model_fn, PARAMS, dict.fromkeys(batch, INITIAL), [batch])
    with pytest.raises(ValueError, match=r"\(32, 6, 1\) or \(32, 4, 1\)"):
        reestimate(mask=lambda _: VALID.T)
    with pytest.raises(ValueError, match=r"padding to short\. .*keep_layers"):
        reestimate(mask=lambda _: VALID)
    assert_trees_close(reestimate(mask=lambda _: True)["long"], compute_population([SEQUENCES]))


def test_labels_and_token_ids_are_not_taken_for_masks():
    def model_fn(params, state, batch):
        return apply_hidden_norm(params, state, batch[0])

    labels, tokens = np.float32(np.arange(16) % 2), np.arange(192).reshape(32, 6) % 7
    for x, other in ((BATCHES[0], labels), (SEQUENCES, tokens)):
        new = jaxbn.reestimate(model_fn, PARAMS, INITIAL, [(x, other)])
        assert_trees_close(new, compute_population([x]))


class LinenPort(nn.Module):
    collection: str = "batch_stats"
    names: tuple = ("mean", "var")

    @nn.compact
    def __call__(self, x):
        pairs = zip(self.names, (jnp.zeros, jnp.ones), strict=True)
        return apply_norm(x, [self.variable(self.collection, *pair, 3).value for pair in pairs])


class Subclass(nn.BatchNorm):
    def __call__(self, x):
        return super().__call__(x, True)


@pytest.mark.parametrize(
    ("port", "include_layers"),
    [
        (LinenPort(), "layers_0"),
        (nn.jit(LinenPort)("moving", ("a", "b")), "layers_0"),
        (Subclass(), None),
        (nnx.bridge.to_linen(nnx.BatchNorm, 3, use_running_average=True), None),
        (nnx.bridge.to_linen(jaxbn.nnx.BatchNorm, 3, use_running_average=True), None),
    ],
)
def test_linen_reestimates_a_port_beside_flaxs_layer(port, include_layers):
    model = nn.Sequential([port, jnp.square, nn.BatchNorm(True)])
    variables = model.init(KEY, BATCHES[0])
    report = jaxbn.linen.diagnose(model, variables, BATCHES, include_layers=include_layers)
    assert [(row.path, row.off) for row in report.rows] == [("layers_0", True), ("layers_2", True)]
    new = jaxbn.linen.reestimate(model, variables, BATCHES, include_layers=include_layers)
    statistics = new["batch_stats"] | new.get("moving", {})
    assert_trees_close(statistics, compute_two_layer_population(BATCHES))


def make_bridged_linen_norm():
    bridge = nnx.bridge.ToNNX(nn.Sequential([nn.BatchNorm(True)]), nnx.Rngs(0))
    return bridge.lazy_init(BATCHES[0])


@pytest.mark.parametrize(
    ("make_port", "include_layers"),
    [
        (partial(NnxPort, nnx.BatchStat), "layers/0"),
        (partial(NnxPort, partial(nnx.Variable, ref=True)), "layers/0"),
        (partial(NnxPort, jnp.asarray), "layers/0"),
        (make_bridged_linen_norm, None),
    ],
)
def test_nnx_reestimates_a_port_beside_flaxs_layer(make_port, include_layers):
    model = nnx.Sequential(make_port(), jnp.square, nnx.BatchNorm(3, rngs=nnx.Rngs(0)))
    model.eval()
    jaxbn.nnx.reestimate(model, BATCHES, include_layers=include_layers)
    state = nnx.state(model, nnx.Not(nnx.Any(nnx.Param, nnx.RngState)))
    assert_trees_close(
        [a[...] for a in jax.tree.leaves(state)], compute_two_layer_population(BATCHES)
    )
    assert jaxbn.nnx.diagnose(model, BATCHES, include_layers=include_layers).healthy


def test_a_collection_that_repeats_the_paths_is_unchanged():
    model = nn.Sequential([LinenPort()])
    variables = model.init(KEY, BATCHES[0])
    variables["averages"] = jax.tree.map(jnp.copy, variables["batch_stats"])
    new = jaxbn.linen.reestimate(model, variables, BATCHES, include_layers="*")
    assert_trees_close(
        (new["batch_stats"], new["averages"]), (compute_population(BATCHES), INITIAL)
    )


def test_statistics_keep_their_dtype_unless_they_overflow_it():
    state = jnp.zeros(3, jnp.float16), jnp.ones(3, jnp.float16)
    assert jaxbn.reestimate(apply_hidden_norm, PARAMS, state, BATCHES)[1].dtype == jnp.float16
    with pytest.raises(ValueError, match="does not fit in float16"):
        jaxbn.reestimate(apply_hidden_norm, PARAMS, state, [300 * BATCHES[0]])


@pytest.mark.parametrize("layer", [nn.BatchNorm(True), LinenPort()])
def test_explicitly_sharded_batches(layer):
    x = sample_normal((8, 5, 3))
    variables, mesh = layer.init(KEY, x[0]), jax.make_mesh((4,), ("d",), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        batches = [jax.device_put(x, jax.P("d"))]
        new = jaxbn.linen.reestimate(layer, jax.device_get(variables), batches, include_layers="*")
    assert_trees_close(new["batch_stats"], compute_population([x]))


@pytest.mark.parametrize("as_method", [False, True])
def test_a_model_is_traced_once_and_not_kept_alive(as_method):
    class Net:
        def __call__(self, params, state, x):
            traces.append(x.shape)
            return apply_hidden_norm(params, state, x @ self.kernel)

    net, traces = Net(), []
    net.kernel = sample_normal((3, 3))
    kernel = weakref.ref(net.kernel)
    for _ in range(2):
        jaxbn.reestimate(net.__call__ if as_method else net, PARAMS, INITIAL, BATCHES[:1])
    assert len(traces) == 1
    del net
    for _ in range(2):  # The traces refer to one another.
        gc.collect()
    assert kernel() is None
