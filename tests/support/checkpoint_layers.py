"""Every layer that stores variables, behind one interface for the checkpoint tests."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import jaxbn

SCHEDULES = {
    "momentum": jaxbn.debiased_momentum,
    "renorm": partial(jaxbn.renorm_warmup, start=10, r_end=80, d_end=80),
}


class Layer(NamedTuple):
    initial_variables: Any  # (params, state)
    infer: Callable  # (variables, x) -> y
    # (variables, x) -> (y, dx, new variables). Much of the state affects only these.
    train: Callable


def wrap_functions(initial_variables, apply_fn, observe_fn=None):
    """`apply_fn(params, state, x, training=...)` returns `(y, new_state)`."""

    @jax.jit
    def run_train_step(variables, x):
        def compute_loss(params, x):
            y, state = apply_fn(params, variables[1], x, training=True)
            return ((y - jnp.sin(x)) ** 2).mean(), (y, state)

        (dparams, dx), (y, state) = jax.grad(compute_loss, (0, 1), has_aux=True)(variables[0], x)
        params = jax.tree.map(lambda p, dp: p - 0.02 * dp, variables[0], dparams)
        return y, dx, (params, observe_fn(params, state, dparams) if observe_fn else state)

    def run_inference(variables, x):
        return apply_fn(*variables, x, training=False)[0]

    return Layer(initial_variables, run_inference, run_train_step)


def observe_online_state(_, state, dparams):
    return jaxbn.observe_gradients(state, dparams, loss_scale=2.0)


def scan_batch_norm_step(params, state, x, training):
    def apply_step(state, inputs):
        return jaxbn.batch_norm_step(params, state, *inputs, training=training)[::-1]

    state, y = jax.lax.scan(apply_step, state, (x.swapaxes(0, 1), jnp.arange(x.shape[1])))
    return y.swapaxes(0, 1), state


def wrap_linen(module):
    def apply_fn(params, state, x, training):
        return module.apply({"params": params, **state}, x, not training, mutable="batch_stats")

    def observe_fn(_, state, dparams):
        return jaxbn.linen.observe_gradients(state, dparams, loss_scale=2.0)

    state = module.init(jax.random.key(0), jnp.ones((2, 3)), False)
    params, is_online = state.pop("params"), isinstance(module, jaxbn.linen.OnlineNorm)
    return wrap_functions((params, state), apply_fn, observe_fn if is_online else None)


def wrap_nnx(module):
    def clone_with(params, state):
        clone = nnx.clone(module)
        nnx.update(clone, params)
        nnx.update(clone, state)
        return clone

    def get_arrays(module, variable_type=nnx.BatchStat):
        return nnx.to_pure_dict(nnx.state(module, variable_type))

    def apply_fn(params, state, x, training):
        clone = clone_with(params, state)
        return clone(x, not training), get_arrays(clone)

    def observe_fn(params, state, dparams):
        clone = clone_with(params, state)
        jaxbn.nnx.observe_gradients(clone, dparams, loss_scale=2.0)
        return get_arrays(clone)

    variables = get_arrays(module, nnx.Param), get_arrays(module)
    is_online = isinstance(module, jaxbn.nnx.OnlineNorm)
    return wrap_functions(variables, apply_fn, observe_fn if is_online else None)


FORMAT_2 = {
    "init_online": lambda: wrap_functions(
        jaxbn.init_online(3), jaxbn.online_norm, observe_online_state
    ),
    "linen_online_norm": lambda: wrap_linen(jaxbn.linen.OnlineNorm()),
    "linen_schedule": lambda: wrap_linen(jaxbn.linen.BatchNorm(**SCHEDULES)),
    "nnx_online_norm": lambda: wrap_nnx(jaxbn.nnx.OnlineNorm(3, rngs=nnx.Rngs(0))),
    "nnx_schedule": lambda: wrap_nnx(jaxbn.nnx.BatchNorm(3, **SCHEDULES, rngs=nnx.Rngs(0))),
}
FORMAT_3 = FORMAT_2 | {
    "init": lambda: wrap_functions(jaxbn.init(3), jaxbn.batch_norm),
    "init_without_scale": lambda: wrap_functions(jaxbn.init(3, use_scale=False), jaxbn.batch_norm),
    "init_steps": lambda: wrap_functions(jaxbn.init_steps(3, 6), scan_batch_norm_step),
    "linen_batch_norm": lambda: wrap_linen(jaxbn.linen.BatchNorm()),
    "linen_lstm": lambda: wrap_linen(jaxbn.linen.LSTM(3, 6)),
    "nnx_batch_norm": lambda: wrap_nnx(jaxbn.nnx.BatchNorm(3, rngs=nnx.Rngs(0))),
    "nnx_lstm": lambda: wrap_nnx(jaxbn.nnx.LSTM(3, 3, max_steps=6, rngs=nnx.Rngs(0))),
}


@cache
def build_layer(name):
    """Cached, so that the tests of different formats reuse one compiled training step."""
    return FORMAT_3[name]()
