"""Small Equinox models, and the `vmap` that runs them on a batch."""

import equinox as eqx
import jax

from tests.support.reference import sample_normal

MODES = ["batch", "ema"]
IMAGES = [sample_normal((4, 3, 4, 4), seed, 1, 2) for seed in range(3)]


def make_layer(mode="batch", channel_count=3, layer_class=eqx.nn.BatchNorm, **options):
    options = {"axis_name": "batch", "momentum": 0.9} | options
    return eqx.nn.make_with_state(layer_class)(channel_count, mode=mode, **options)


def build_network(mode="batch", layer_class=eqx.nn.BatchNorm, seed=0):
    """Returns a `Sequential` with norms at "layers/1" and "layers/4"."""
    keys = jax.random.split(jax.random.key(seed))
    return eqx.nn.Sequential(
        [
            eqx.nn.Conv2d(3, 3, 1, use_bias=False, key=keys[0]),
            layer_class(3, "batch", momentum=0.9, mode=mode),
            eqx.nn.Lambda(jax.nn.relu),
            eqx.nn.Conv2d(3, 3, 1, use_bias=False, key=keys[1]),
            layer_class(3, "batch", momentum=0.9, mode=mode),
        ]
    )


make_network = eqx.nn.make_with_state(build_network)


def apply_model(model, state, x):
    return jax.vmap(model, (0, None), (0, None), "batch")(x, state)


def apply_at_inference(model, state, x):
    """As most programs do, this gives the `vmap` no `axis_name`."""
    return jax.vmap(eqx.nn.inference_mode(model), (0, None), (0, None))(x, state)


train, infer = eqx.filter_jit(apply_model), eqx.filter_jit(apply_at_inference)


def read_statistics(layer, state):
    """Returns the mean and variance that Equinox's inference uses."""
    if layer.mode == "ema":
        return state.get(layer.ema_state_index)
    count = float(state.get(layer.batch_counter))
    correction = 1 - layer.momentum**count if count else 1
    return tuple(array / correction for array in state.get(layer.batch_state_index))
