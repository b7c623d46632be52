"""Trains layers on seeded data, and writes their checkpoints with the expected outputs."""

import jax
import numpy as np
from flax import serialization

from tests.support.checkpoint_layers import build_layer


def write_checkpoints(layer_names, output_directory):
    rng = np.random.default_rng(0)
    for name in layer_names:
        variables, run_inference, run_train_step = build_layer(name)
        for x in np.float32(rng.normal(5, 3, (40, 6, 7, 3))):
            variables = run_train_step(variables, x)[-1]
        x = np.float32(rng.normal(5, 3, (6, 7, 3)))
        content = {
            "variables": variables,
            "x": x,
            "y": run_inference(variables, x),
            "next": run_train_step(variables, x),
        }
        content = jax.tree.map(np.asarray, serialization.to_state_dict(content))
        (output_directory / f"{name}.msgpack").write_bytes(serialization.msgpack_serialize(content))
