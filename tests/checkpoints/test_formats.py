"""Checkpoints of every format load completely, and reproduce the outputs stored with them."""

from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from flax import nnx, serialization

import jaxbn
from tests.support.checkpoint_layers import FORMAT_2, FORMAT_3, build_layer
from tests.support.reference import assert_trees_close, assert_trees_equal


def read_checkpoint(name, directory):
    return serialization.msgpack_restore(
        (Path(__file__).parent / directory / f"{name}.msgpack").read_bytes()
    )


def restore_checkpoint(name, template, directory="format1"):
    """Returns `(variables, x, y)`, after asserting that every stored array loads unchanged."""
    saved = read_checkpoint(name, directory)
    variables = serialization.from_state_dict(template, saved["variables"])
    assert jax.tree.map(jax.typeof, variables) == jax.tree.map(jax.typeof, template)
    assert_trees_equal(serialization.to_state_dict(variables), saved["variables"])
    return variables, saved["x"], saved["y"]


def test_format_1_init():
    layer, x, y = restore_checkpoint("init", jaxbn.init(3))
    assert_trees_close(jaxbn.batch_norm(*layer, x, training=False)[0], y, 1e-6)


def test_format_1_init_steps():
    layer, x, y = restore_checkpoint("init_steps", jaxbn.init_steps(3, 6))
    for t in range(7):
        assert_trees_close(
            jaxbn.batch_norm_step(*layer, x[:, t], t, training=False)[0], y[:, t], 1e-6
        )


@pytest.mark.parametrize("name", ["batch_norm", "lstm"])
def test_format_1_linen(name):
    module = jaxbn.linen.LSTM(4, 6) if name == "lstm" else jaxbn.linen.BatchNorm()
    template = module.init(jax.random.key(0), jnp.ones((2, 2, 3)), True)
    variables, x, y = restore_checkpoint(f"linen_{name}", template)
    assert_trees_close(module.apply(variables, x, True), y)


@pytest.mark.parametrize("name", ["batch_norm", "lstm"])
def test_format_1_nnx(name):
    module = jaxbn.nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    if name == "lstm":
        module = jaxbn.nnx.LSTM(3, 4, max_steps=6, rngs=nnx.Rngs(0))
    variables, x, y = restore_checkpoint(f"nnx_{name}", nnx.to_pure_dict(nnx.state(module)))
    nnx.update(module, jax.tree.map(jnp.asarray, variables))
    assert_trees_close(module(x, True), y)


@pytest.mark.parametrize("name", FORMAT_2)
def test_format_2_infers_and_resumes_training(name):
    template, run_inference, run_train_step = build_layer(name)
    variables, x, y = restore_checkpoint(name, template, "format2")
    assert_trees_close(run_inference(variables, x), y)

    def migrate_leaf(path, leaf):
        """Training converts format 2's `filled`, a fraction, to minus the number of values."""
        return -leaf * x[..., 0].size / 0.001 if path[-1].key == "filled" else leaf

    expected = jax.tree.map_with_path(migrate_leaf, read_checkpoint(name, "format2")["next"])
    assert_trees_close(serialization.to_state_dict(run_train_step(variables, x)), expected, 1e-4)


@pytest.mark.parametrize("name", FORMAT_3)
def test_format_3_infers_and_resumes_training(name):
    template, run_inference, run_train_step = build_layer(name)
    variables, x, y = restore_checkpoint(name, template, "format3")
    assert_trees_close(run_inference(variables, x), y)
    expected = read_checkpoint(name, "format3")["next"]
    assert_trees_close(serialization.to_state_dict(run_train_step(variables, x)), expected, 1e-4)
