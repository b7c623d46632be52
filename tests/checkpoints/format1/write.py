"""Wrote this directory's checkpoints, with commit 1cfbbde installed. Never regenerate them."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, serialization

import jaxbn

rng = np.random.default_rng(0)
x = np.float32(rng.normal(5, 3, (6, 7, 3)))
x[:, 0] = 1  # A start token: this step has zero variance.
# Late steps have few values, and one is past `max_steps`.
lengths = np.int32([7, 2, 4, 5, 3, 3])


def save_checkpoint(name, variables, y):
    content = {"variables": serialization.to_state_dict(variables), "x": x, "y": y}
    content = serialization.msgpack_serialize(jax.tree.map(np.asarray, content))
    Path(__file__).with_name(f"{name}.msgpack").write_bytes(content)


def perturb_params(params):
    return jax.tree.map(lambda p: p + jnp.asarray(rng.normal(0, 0.2, p.shape), p.dtype), params)


params, state = jaxbn.init(3)
params = perturb_params(params)
state = jaxbn.batch_norm(params, state, x, training=True, momentum=0.5)[1]
save_checkpoint("init", (params, state), jaxbn.batch_norm(params, state, x, training=False)[0])

params, state = jaxbn.init_steps(3, 6)
params = perturb_params(params)
for t in list(range(7)) * 4:
    state = jaxbn.batch_norm_step(params, state, x[:, t], t, training=True, mask=t < lengths)[1]
y = [jaxbn.batch_norm_step(params, state, x[:, t], t, training=False)[0] for t in range(7)]
save_checkpoint("init_steps", (params, state), jnp.stack(y, 1))

for name, module, call_options in [
    ("linen_batch_norm", jaxbn.linen.BatchNorm(momentum=0.5), {}),
    ("linen_lstm", jaxbn.linen.LSTM(4, 6), {"seq_lengths": lengths}),
]:
    variables = module.init(jax.random.key(0), x, False)
    variables["params"] = perturb_params(variables["params"])
    for _ in range(4):
        variables |= module.apply(variables, x, False, mutable="batch_stats", **call_options)[1]
    save_checkpoint(name, variables, module.apply(variables, x, True))

for name, module, call_options in [
    ("nnx_batch_norm", jaxbn.nnx.BatchNorm(3, momentum=0.5, rngs=nnx.Rngs(0)), {}),
    ("nnx_lstm", jaxbn.nnx.LSTM(3, 4, max_steps=6, rngs=nnx.Rngs(0)), {"seq_lengths": lengths}),
]:
    nnx.update(module, perturb_params(nnx.state(module, nnx.Param)))
    for _ in range(4):
        module(x, **call_options)
    save_checkpoint(name, nnx.to_pure_dict(nnx.state(module)), module(x, True))
