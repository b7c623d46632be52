"""One network in each library, behind one interface, for the conformance suite.

It computes `hidden = backbone(x @ kernel)` and `head(hidden²)`, and concatenates the two. The
kernel starts as the identity. Both norms are the library's own, with ε = 1e-5 and momentum 0.9.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import keras
from flax import nnx

import jaxbn

CHANNEL_COUNT, MOMENTUM = 3, 0.9
KEY, EXAMPLES = jax.random.key(0), jnp.ones((2, CHANNEL_COUNT))


class Network(NamedTuple):
    apply_fn: Callable  # (params, state, x, training) -> (y, state)
    params: Any
    state: Any
    reestimate_fn: Callable  # (state, batches, **options) -> state
    diagnose_fn: Callable  # (state, batches, **options) -> Diagnosis


def init_identity(*_):
    return jnp.eye(CHANNEL_COUNT)


def run_layers(x, kernel, backbone_fn, head_fn):
    hidden = backbone_fn(x @ kernel)
    return jnp.concatenate([hidden, head_fn(hidden**2)], -1)


def make_functional_network(apply_fn, params, state):
    """Gives the tools an inference call, which tells them the least about the layers."""
    infer_fn = partial(apply_fn, training=False)
    tools = (partial(tool, infer_fn, params) for tool in (jaxbn.reestimate, jaxbn.diagnose))
    return Network(apply_fn, params, state, *tools)


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        norms = (nn.BatchNorm(not train, momentum=MOMENTUM, name=n) for n in ("backbone", "head"))
        return run_layers(x, self.param("kernel", init_identity), *norms)


def build_linen_network(options):
    model = LinenModel() if options is None else jaxbn.linen.convert(LinenModel(), **options)
    state = model.init(KEY, EXAMPLES)
    params = {"params": state.pop("params")}

    def apply_fn(params, state, x, training):
        return model.apply(params | state, x, training, mutable="batch_stats")

    def reestimate_fn(state, batches, **options):
        variables = jaxbn.linen.reestimate(model, params | state, batches, **options)
        return {"batch_stats": variables["batch_stats"]}

    def diagnose_fn(state, batches, **options):
        return jaxbn.linen.diagnose(model, params | state, batches, **options)

    return Network(apply_fn, params, state, reestimate_fn, diagnose_fn)


class NnxModel(nnx.Module):
    def __init__(self):
        self.kernel = nnx.Param(init_identity())
        make_norm = partial(nnx.BatchNorm, CHANNEL_COUNT, momentum=MOMENTUM, rngs=nnx.Rngs(0))
        self.backbone, self.head = make_norm(), make_norm()

    def __call__(self, x):
        return run_layers(x, self.kernel[...], self.backbone, self.head)


def build_nnx_network(options):
    model = NnxModel() if options is None else jaxbn.nnx.convert(NnxModel(), **options)
    graph, params, state = nnx.split(model, nnx.Param, ...)
    merge_model = partial(nnx.merge, graph, copy=True)

    def apply_fn(params, state, x, training):
        model = nnx.view(merge_model(params, state), use_running_average=not training)
        return model(x), nnx.state(model, nnx.BatchStat)

    def reestimate_fn(state, batches, **options):
        jaxbn.nnx.reestimate(model := merge_model(params, state), batches, **options)
        return nnx.state(model, nnx.BatchStat)

    def diagnose_fn(state, batches, **options):
        return jaxbn.nnx.diagnose(merge_model(params, state), batches, **options)

    return Network(apply_fn, params, state, reestimate_fn, diagnose_fn)


def build_keras_network(options):
    make_norm = partial(keras.layers.BatchNormalization, momentum=MOMENTUM, epsilon=1e-5)
    x = keras.Input((CHANNEL_COUNT,))
    dense = keras.layers.Dense(CHANNEL_COUNT, use_bias=False, kernel_initializer="identity")
    hidden = make_norm(name="backbone")(dense(x))
    model = keras.Model(x, keras.ops.concatenate([hidden, make_norm(name="head")(hidden**2)], -1))
    model = model if options is None else jaxbn.keras.convert(model, **options)

    def get_state():
        return [variable.value for variable in model.non_trainable_variables]

    def load_state(state):
        for variable, value in zip(model.non_trainable_variables, state, strict=True):
            variable.assign(value)
        return model

    def apply_fn(params, state, x, training):
        return model.stateless_call(params, state, x, training=training)

    def reestimate_fn(state, batches, **options):
        jaxbn.keras.reestimate(load_state(state), ((x,) for x in batches), **options)
        return get_state()

    def diagnose_fn(state, batches, **options):
        return jaxbn.keras.diagnose(load_state(state), ((x,) for x in batches), **options)

    params = [variable.value for variable in model.trainable_variables]
    return Network(apply_fn, params, get_state(), reestimate_fn, diagnose_fn)


class EquinoxModel(eqx.Module):
    kernel: jax.Array
    backbone: eqx.nn.BatchNorm
    head: eqx.nn.BatchNorm

    def __init__(self, mode):
        make_norm = partial(eqx.nn.BatchNorm, CHANNEL_COUNT, "batch", momentum=MOMENTUM, mode=mode)
        self.kernel, self.backbone, self.head = init_identity(), make_norm(), make_norm()

    def __call__(self, x, state):
        hidden, state = self.backbone(x @ self.kernel, state)
        y, state = self.head(hidden**2, state)
        return jnp.concatenate([hidden, y]), state


def build_equinox_network(mode, options):
    model, state = eqx.nn.make_with_state(EquinoxModel)(mode)
    model = model if options is None else jaxbn.equinox.convert(model, **options)
    params, static = eqx.partition(model, eqx.is_array)

    def apply_fn(params, state, x, training):
        model = eqx.nn.inference_mode(eqx.combine(params, static), not training)
        # A `State` can be used only once.
        return jax.vmap(model, (0, None), (0, None), "batch")(x, jax.tree.map(jnp.asarray, state))

    return make_functional_network(apply_fn, params, state)


def run_haiku_model(x, training):
    norms = (hk.BatchNorm(True, True, MOMENTUM, name=name) for name in ("backbone", "head"))
    kernel = hk.get_parameter("kernel", (CHANNEL_COUNT,) * 2, init=init_identity)
    return run_layers(x, kernel, *(partial(norm, is_training=training) for norm in norms))


def build_haiku_network(options):
    forward_fn = (
        run_haiku_model if options is None else jaxbn.haiku.convert(run_haiku_model, **options)
    )
    network = hk.without_apply_rng(hk.transform_with_state(forward_fn))
    return make_functional_network(network.apply, *network.init(KEY, EXAMPLES, True))


# Each takes `convert`'s options, or None for the library's own layers.
NETWORK_BUILDERS = {
    "linen": build_linen_network,
    "nnx": build_nnx_network,
    "keras": build_keras_network,
    "equinox-batch": partial(build_equinox_network, "batch"),
    "equinox-ema": partial(build_equinox_network, "ema"),
    "haiku": build_haiku_network,
}
