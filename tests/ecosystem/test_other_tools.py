"""End-to-end workflows with third-party models and tools: jax-resnet, flaxmodels and qwix."""

from functools import partial

import flax.linen as nn
import flaxmodels
import jax
import jax_resnet
import numpy as np
import optax
import pytest
import qwix

import jaxbn
from tests.support.exports import run_through_onnx
from tests.support.reference import assert_trees_close, sample_normal

KEY, BATCHES = jax.random.key(0), list(sample_normal((3, 8, 16, 16, 3), 0, 1))


def test_fine_tune_reestimate_and_export_jax_resnet():
    flax_model = jax_resnet.ResNet(
        jax_resnet.ResNetBottleneckBlock, stage_sizes=[1, 1], hidden_sizes=[4, 8], n_classes=5
    )
    variables = jax.jit(flax_model.init)(KEY, BATCHES[0])
    frozen_model = jaxbn.linen.convert(flax_model, frozen=True)

    @jaxbn.fuse
    def loss_fn(params, x):
        logits, updates = frozen_model.apply(
            variables | {"params": params}, x, mutable="batch_stats"
        )
        return optax.softmax_cross_entropy_with_integer_labels(
            logits, np.arange(8) % 5
        ).mean(), updates

    step, params, losses = (
        jax.jit(jax.value_and_grad(loss_fn, has_aux=True)),
        variables["params"],
        [],
    )
    for _ in range(5):
        (loss, updates), gradients = step(params, BATCHES[0])
        params = jax.tree.map(lambda param, gradient: param - 0.02 * gradient, params, gradients)
        losses.append(loss)
    assert losses[-1] < losses[0]
    assert_trees_close(updates["batch_stats"], variables["batch_stats"], 0)

    variables |= {"params": params}
    assert not jaxbn.linen.diagnose(flax_model, variables, BATCHES)
    variables = jaxbn.linen.reestimate(flax_model, variables, BATCHES)
    assert jaxbn.linen.diagnose(flax_model, variables, BATCHES)

    x, predict = BATCHES[1], jaxbn.fuse(partial(frozen_model.apply, variables))
    expected = jax.jit(flax_model.apply)(variables, x)
    assert {row.done for row in predict.explain(x).rows} == {("folded once",)}
    assert_trees_close(jax.export.export(jax.jit(predict))(x).call(x), expected)
    y, operations = run_through_onnx(partial(frozen_model.apply, variables), x)
    assert_trees_close(y, expected)
    assert not operations.keys() & {"BatchNormalization", "Sqrt"}


def test_qwix_quantization_matches_flax_batch_norm():
    class Net(nn.Module):
        norm: type

        @nn.compact
        def __call__(self, x, train):
            x = nn.Dense(8, use_bias=False)(x)
            return nn.Dense(4)(nn.relu(self.norm(not train, momentum=0.0)(x)))

    def run_quantized_model(norm):
        rule = qwix.QuantizationRule(weight_qtype="int8", act_qtype="int8")
        model, x = (
            qwix.quantize_model(Net(norm), qwix.OdmlQatProvider([rule])),
            sample_normal((32, 3)),
        )
        variables = dict(model.init(KEY, x, True))
        variables["params"]["Dense_0"]["kernel"] *= np.geomspace(0.1, 10, 8)
        variables |= model.apply(variables, x, True, mutable=True)[1]
        return model.apply(variables, x, False), variables

    assert_trees_close(
        run_quantized_model(jaxbn.linen.BatchNorm), run_quantized_model(nn.BatchNorm), 1e-4, floor=1
    )


def test_flaxmodels_custom_norm_folds_but_cannot_be_frozen():
    model = flaxmodels.ResNet18(output="logits", pretrained=None, normalize=False)
    x = sample_normal((256, 8, 8, 3))
    variables = jax.tree.map(
        lambda a: np.ones(a.shape, a.dtype), jax.eval_shape(model.init, KEY, x)
    )
    with pytest.raises(ValueError, match="cannot take effect in BatchNorm_0"):
        jax.eval_shape(jaxbn.linen.convert(model, frozen=True).init, KEY, x)
    rows = jaxbn.fuse(partial(model.apply, variables, train=False)).explain(x).rows
    assert [row.done for row in rows] == [("folded once",)] * 20
