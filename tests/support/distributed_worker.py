"""One of the two processes that `test_devices.py` starts."""

import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxbn

address, directory, process_index = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize(address, 2, process_index, coordinator_bind_address=address)
mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
inputs = np.load(directory / "in.npz")
x, dy, mask = (
    jax.make_array_from_process_local_data(
        NamedSharding(mesh, P("data")), np.split(inputs[name], 2)[process_index]
    )
    for name in ("x", "dy", "mask")
)
params, state = jaxbn.init(3)


def apply_layer(params, x, mask, axis_name=None):
    return jaxbn.batch_norm(params, state, x, training=True, mask=mask, axis_name=axis_name)


def run_step(forward, x, dy, mask):
    y, pullback, new_state = jax.vjp(lambda p, x: forward(p, x, mask), params, x, has_aux=True)
    return y, new_state, pullback(dy)


specs = {"in_specs": (P(), P("data"), P("data")), "out_specs": (P("data"), P())}
mapped = jax.shard_map(partial(apply_layer, axis_name="data"), mesh=mesh, **specs)
for mode, forward in {"jit": apply_layer, "shard_map": mapped}.items():
    results = jax.tree.leaves(jax.jit(partial(run_step, forward))(x, dy, mask))
    np.savez(
        directory / f"{mode}{process_index}.npz", *(array.addressable_data(0) for array in results)
    )
