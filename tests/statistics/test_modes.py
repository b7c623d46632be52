"""Each conventional way to select a Flax model's mode shows which of its layers are frozen."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxbn

X = np.random.default_rng(0).normal(3, 2, (16, 4)).astype("float32")
KEY = jax.random.key(0)


def apply_norms(x, inference):
    """Both norms get `x`. The backbone is at inference in every mode."""
    return nn.BatchNorm(True, name="backbone")(x) + nn.BatchNorm(inference, name="head")(x)


def assert_only_head_is_written(backbone_mean, head_mean):
    np.testing.assert_array_equal(backbone_mean, np.zeros_like(backbone_mean))
    expected = np.broadcast_to(X.mean(0, dtype="float64"), head_mean.shape)
    np.testing.assert_allclose(head_mean, expected, rtol=1e-5)


def reestimate_linen(model, **kwargs):
    variables = jaxbn.linen.reestimate(model, model.init(KEY, X), [X], **kwargs)
    return variables["batch_stats"]


class Train(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        return apply_norms(x, not train)


class Deterministic(nn.Module):
    @nn.compact
    def __call__(self, x, deterministic=True):
        return apply_norms(x, deterministic)


class MergedParameter(nn.Module):
    use_running_average: bool | None = True

    @nn.compact
    def __call__(self, x, use_running_average=None):
        return apply_norms(x, nn.merge_param("mode", self.use_running_average, use_running_average))


class Keywords(nn.Module):
    @nn.compact
    def __call__(self, x, **options):
        return apply_norms(x, not options.get("training"))


class BackboneFlag(nn.Module):
    @nn.compact
    def __call__(self, x, train=False, use_running_average=True):
        backbone = nn.BatchNorm(use_running_average, name="backbone")
        return backbone(x) + nn.BatchNorm(not train, name="head")(x)


class BackboneMethod(nn.Module):
    def setup(self):
        self.backbone, self.head = nn.BatchNorm(), nn.BatchNorm()

    def encode_inputs(self, x, train):
        return self.backbone(x, not train)

    def __call__(self, x, train=False):
        return self.encode_inputs(x, train=False) + self.head(x, not train)


@pytest.mark.parametrize(
    ("model", "kwargs"),
    [
        (Deterministic(), {}),
        (Deterministic(), {"method": lambda model, x: model(x, True)}),
        (MergedParameter(), {}),
        (Keywords(), {"training": False}),
        (BackboneFlag(), {}),
        (BackboneMethod(), {}),
    ],
)
def test_linen_flags_show_a_frozen_backbone(model, kwargs):
    state = reestimate_linen(model, **kwargs)
    assert_only_head_is_written(state["backbone"]["mean"], state["head"]["mean"])


def test_a_linear_probe_has_nothing_to_reestimate():
    class Probe(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            return nn.Dense(1)(Train()(x, train=False))

    with pytest.raises(ValueError, match="every batch norm is frozen"):
        reestimate_linen(Probe())


def test_a_flag_that_the_call_does_not_reach_freezes_nothing():
    state = reestimate_linen(
        BackboneMethod(), method=lambda m, x: m.backbone(m.head(x, True), True)
    )
    assert not np.array_equal(state["backbone"]["var"], np.ones(4))
    np.testing.assert_allclose(state["head"]["mean"], X.mean(0), rtol=1e-5)


class Handwritten(nn.Module):
    """A port's norm, which has no training mode."""

    @nn.compact
    def __call__(self, x):
        mean = self.variable("batch_stats", "mean", jnp.zeros, 4).value
        var = self.variable("batch_stats", "var", jnp.ones, 4).value
        return (x - mean) / jnp.sqrt(var + 1e-5)


@pytest.mark.parametrize("control_flow", ["scan", "cond"])
@pytest.mark.parametrize("is_handwritten", [False, True])
def test_state_that_control_flow_returns_unchanged_is_frozen(control_flow, is_handwritten):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            name = "backbone"
            backbone = Handwritten(name=name) if is_handwritten else nn.BatchNorm(True, name=name)
            return x, backbone(x) + nn.BatchNorm(not train, name="head")(x)

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            block_class = nn.remat(Block, static_argnums=2)
            if control_flow == "cond":
                block = block_class(name="block")
                return nn.cond(x[0, 0] > 0, *[lambda module: module(x, train)] * 2, block)
            axes = {"params": 0, "batch_stats": 0}
            scanned_class = nn.scan(
                block_class, axes, split_rngs={"params": True}, in_axes=nn.broadcast, length=2
            )
            return scanned_class(name="block")(x, train)

    state = reestimate_linen(Model())["block"]
    assert_only_head_is_written(state["backbone"]["mean"], state["head"]["mean"])


class NnxModel(nnx.Module):
    def __init__(self):
        self.backbone, self.head = (nnx.BatchNorm(4, rngs=nnx.Rngs(0)) for _ in range(2))

    def __call__(self, x):
        return self.backbone(x, use_running_average=True) + self.head(x)


class NnxDeterministic(NnxModel):
    def __call__(self, x, deterministic=True):
        return self.backbone(x, True) + self.head(x, deterministic)


class NnxAttribute(NnxModel):
    def __init__(self):
        super().__init__()
        self.training = False

    def __call__(self, x):
        return self.backbone(x, True) + self.head(x, not self.training)


class NnxOptionalFlag(NnxModel):
    def __init__(self):
        super().__init__()
        self.backbone.eval()

    def __call__(self, x, use_running_average=None):
        return self.backbone(x, use_running_average) + self.head(x, use_running_average)


@pytest.mark.parametrize("model_class", [NnxModel, NnxDeterministic, NnxAttribute, NnxOptionalFlag])
def test_nnx_flags_show_a_frozen_backbone(model_class):
    model = model_class()
    if model_class is NnxModel:
        model.eval()
    jaxbn.nnx.reestimate(model, [X])
    assert_only_head_is_written(model.backbone.mean[...], model.head.mean[...])
    assert model.head.use_running_average == (model_class is NnxModel)


class Predictor(nn.Module):
    """Has no mode flag of its own."""

    model_class: type

    @nn.compact
    def __call__(self, x):
        return self.model_class(name="a")(x) + self.model_class(name="b")(x)


class TrainAttribute(nn.Module):
    train: bool = False

    @nn.compact
    def __call__(self, x):
        return Train(name="frozen")(x, False) + nn.BatchNorm(not self.train, name="head")(x)


@pytest.mark.parametrize("model_class", [Train, nn.jit(Train), MergedParameter, BackboneMethod])
def test_linen_submodule_flags_show_a_frozen_backbone(model_class):
    for state in reestimate_linen(Predictor(model_class)).values():
        assert_only_head_is_written(state["backbone"]["mean"], state["head"]["mean"])


def test_a_flag_below_a_submodules_flag_keeps_its_value():
    state = reestimate_linen(Predictor(TrainAttribute))["a"]
    assert_only_head_is_written(state["frozen"]["head"]["mean"], state["head"]["mean"])


@pytest.mark.parametrize("model_class", [NnxDeterministic, NnxAttribute])
@pytest.mark.parametrize("is_eval", [False, True])
def test_nnx_submodule_flags_show_a_frozen_backbone(model_class, is_eval):
    model = nnx.Sequential(inner := model_class())
    model.set_attributes(use_running_average=is_eval)
    jaxbn.nnx.reestimate(model, [X])
    assert_only_head_is_written(inner.backbone.mean[...], inner.head.mean[...])


def test_a_layer_outside_every_flag_needs_keep_layers():
    model = nn.Sequential([nn.BatchNorm(True), Train()])
    with pytest.raises(ValueError, match=r"whether training updates layers_0:.*keep_layers"):
        reestimate_linen(model)
    state = reestimate_linen(model, keep_layers=[])
    assert_only_head_is_written(state["layers_1"]["backbone"]["mean"], state["layers_0"]["mean"])
    state = reestimate_linen(model, keep_layers="layers_0")
    assert_only_head_is_written(state["layers_0"]["mean"], state["layers_1"]["head"]["mean"])


def test_a_submodule_flag_that_trains_no_layer_freezes_nothing():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, deterministic=True):
            return nn.Dropout(0.5)(apply_norms(x, True), deterministic)

    state = reestimate_linen(Predictor(Block))
    np.testing.assert_allclose(state["a"]["backbone"]["mean"], X.mean(0), rtol=1e-5)


def test_a_normalizer_at_the_root_is_named_by_its_mean():
    def apply_model(params, state, x):
        x = (x - state["mean"]) / jnp.sqrt(state["var"] + 1e-8)
        return jaxbn.batch_norm(params, state["bn"], x, training=True)

    params, state = jaxbn.init(4)
    report = jaxbn.diagnose(apply_model, params, {"bn": state, **state._asdict()}, [X])
    assert {row.path: row.flags for row in report.rows}["mean"] == ("input normalizer",)


def make_nnx_pair():
    return nnx.Sequential(*(nnx.BatchNorm(4, rngs=nnx.Rngs(0)) for _ in range(2)))


def test_diagnose_asks_for_frozen_layers_after_eval_has_overwritten_the_modes():
    model = make_nnx_pair()
    for norm in model.layers:
        norm.mean[...] = jnp.full(4, -5.0)
    assert "keep frozen" not in jaxbn.nnx.diagnose(model, [X]).advice
    model.eval()
    assert "keep frozen" in jaxbn.nnx.diagnose(model, [X]).advice


def test_inputs_and_labels_are_not_read_as_two_batches():
    with pytest.raises(TypeError, match=r"looks like \(x, y\)"):
        jaxbn.nnx.reestimate(make_nnx_pair(), (X, np.arange(len(X))))


def test_a_layer_in_place_of_a_path_pattern_gets_a_hint():
    model = make_nnx_pair()
    with pytest.raises(Exception, match="pass a pattern of paths"):
        jaxbn.nnx.reestimate(model, [X], keep_layers=model.layers[0])
