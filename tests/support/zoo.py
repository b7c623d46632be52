"""Small networks from other libraries, behind one interface. Each has two norms."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax import lax

from tests.support.reference import sample_normal

KEY, X = jax.random.key(0), sample_normal((2, 6, 6, 3))


class Net(NamedTuple):
    infer: Callable  # (params, state, x) -> (y, state)
    train: Callable  # The same.
    params: Any
    state: Any


def perturb_params(params):
    leaves, tree = jax.tree.flatten(params)
    return tree.unflatten(
        jax.device_put(np.add(a, sample_normal(a.shape, i, 0, 0.3)))
        if eqx.is_inexact_array(a)
        else a
        for i, a in enumerate(leaves)
    )


def build_keras_net():
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input(X.shape[1:]),
            layers.Normalization(mean=0.5, variance=2.0),
            *(layers.Conv2D(4, 3), layers.BatchNormalization(), layers.ReLU()),
            *(layers.DepthwiseConv2D(3), layers.BatchNormalization(scale=False)),
        ]
    )
    params = perturb_params([variable.value for variable in model.trainable_variables])
    train = partial(model.stateless_call, training=True)
    return Net(model.stateless_call, train, params, model.non_trainable_variables)


def build_haiku_net():
    def forward(x, training):
        x = hk.BatchNorm(True, True, 0.9, name="first")(hk.Conv2D(4, 3)(x), training)
        return hk.BatchNorm(True, True, 0.9, name="second")(hk.Linear(4)(jax.nn.relu(x)), training)

    net = hk.without_apply_rng(hk.transform_with_state(forward))
    params, state = jax.jit(net.init, static_argnums=2)(KEY, X, True)
    modes = (partial(net.apply, training=training) for training in (False, True))
    return Net(*modes, perturb_params(params), state)


def build_equinox_net(mode):
    def make_model():
        norm = partial(eqx.nn.BatchNorm, 4, "batch", mode=mode)
        first, second = eqx.nn.Conv2d(3, 4, 3, key=KEY), eqx.nn.Conv2d(4, 4, 1, key=KEY)
        return eqx.nn.Sequential([first, norm(), eqx.nn.Lambda(jax.nn.relu), second, norm()])

    def apply(inference, model, state, x):
        model = eqx.nn.inference_mode(model, inference)
        return jax.vmap(model, (0, None), (0, None), "batch")(jnp.moveaxis(x, -1, 1), state)

    model, state = eqx.nn.make_with_state(make_model)()
    return Net(partial(apply, True), partial(apply, False), perturb_params(model), state)


NETS = {
    "keras": build_keras_net,
    "haiku": build_haiku_net,
    "equinox-ema": partial(build_equinox_net, "ema"),
    "equinox-batch": partial(build_equinox_net, "batch"),
}


GAMMA, BETA = jnp.array([2.0, 0, -1]), jnp.array([1.0, 2, 3])
NORM_FORMULAS = [
    lambda x, m, v: (x - m) / jnp.sqrt(v + 1e-5),
    lambda x, m, v: GAMMA * (x - m) / (v + 1e-5) ** 0.5 + BETA,
    lambda x, m, v: (-m + x) * (GAMMA / jnp.sqrt(1e-5 + v)),
    lambda x, m, v: x * (g := GAMMA * lax.rsqrt(v + 1e-5)) + (BETA - m * g),
    lambda x, m, v: x * (v + 1e-5) ** -0.5 - m / jnp.sqrt(v + 1e-5),
    lambda x, m, v: ((x.T - m[:, None]) * lax.rsqrt(jnp.maximum(v, 0) + 1e-5)[:, None]).T,
    lambda x, m, v: (
        (x - jnp.broadcast_to(m / 3, x.shape)) * lax.rsqrt(jnp.broadcast_to(v / 3 + 1e-5, x.shape))
    ),
    lambda x, m, v: jax.nn.standardize(x, mean=m, variance=v, axis=0),
]
