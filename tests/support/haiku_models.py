"""Small Haiku models, behind one interface."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import haiku as hk
import jax

from tests.support.reference import sample_normal

IMAGES = [sample_normal((4, 4, 4, 3), seed, 1, 2) for seed in range(3)]


class Model(NamedTuple):
    train: Callable  # (params, state, x) -> (y, state)
    infer: Callable
    params: Any
    state: Any


def make_model(forward_fn, x):
    """`forward_fn` takes x and `is_training`."""
    net = hk.without_apply_rng(hk.transform_with_state(forward_fn))
    train, infer = (jax.jit(partial(net.apply, is_training=flag)) for flag in (True, False))
    return Model(train, infer, *jax.jit(partial(net.init, is_training=True))(jax.random.key(0), x))


def run_layer(x, is_training, layer_class=hk.BatchNorm, **options):
    options = {"create_scale": True, "create_offset": True, "decay_rate": 0.9} | options
    return layer_class(name="bn", **options)(x, is_training)


class Block(hk.Module):
    def __init__(self, layer_class, name):
        super().__init__(name)
        self.norm = layer_class(True, True, 0.9, name="bn")

    def __call__(self, x, is_training):
        return self.norm(hk.Conv2D(3, 1, with_bias=False)(x), is_training)


def run_network(x, is_training, layer_class=hk.BatchNorm, is_backbone_frozen=False):
    """Has norms at "backbone/~/bn" and "head/~/bn"."""
    is_backbone_training = is_training and (hk.running_init() or not is_backbone_frozen)
    x = jax.nn.relu(Block(layer_class, "backbone")(x, is_backbone_training))
    return Block(layer_class, "head")(x, is_training)


def read_statistics(state, path="bn"):
    return tuple(state[f"{path}/~/{name}_ema"]["average"].squeeze() for name in ("mean", "var"))


class ForkedNorm(hk.BatchNorm):
    """Has Haiku's variables, and its own arithmetic."""

    def __call__(self, x, is_training):
        if is_training:
            self.mean_ema(x.mean(0, keepdims=True))
            self.var_ema(x.var(0, keepdims=True))
        scale = hk.get_parameter("scale", (1, x.shape[-1]), init=jax.numpy.ones)
        return (x - self.mean_ema.average) * jax.lax.rsqrt(self.var_ema.average + 1e-5) * scale
