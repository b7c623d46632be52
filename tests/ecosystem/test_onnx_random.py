"""`to_onnx` is never worse than jax2onnx alone, on random small models.

Set JAXBN_ONNX_SEEDS to the number of models per library for a longer run.
"""

import math
import os
import random
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import jax2onnx
import numpy as np
import onnx
import pytest
from flax import nnx

import jaxbn
from tests.support.exports import count_operators, run_model
from tests.support.reference import assert_trees_close, sample_normal

SEED_COUNT = int(os.environ.get("JAXBN_ONNX_SEEDS", "6"))
ACTIVATIONS = ["relu", "relu6", "gelu", "elu", "leaky_relu", "hard_swish", "silu", "softmax"]
# Only these operators may disappear: the norms' own, and those that move or compute their operands.
REMOVABLE_OPERATORS = {
    *("BatchNormalization", "Add", "Sub", "Mul", "Div", "Sqrt", "Neg", "Max", "Cast", "Identity"),
    *("Transpose", "Reshape", "Squeeze", "Unsqueeze", "Expand", "Shape", "Gather", "Concat"),
}


def sample_layer(rng, library, shape, kind):
    """Returns a layer of `library` for inputs of `shape`. Functions are looked up at each call."""
    channel_count, window_rank = shape[-1], len(shape) - 2
    rngs = {"rngs": nnx.Rngs(0)} if library is nnx else {}

    def get_sizes(*sizes):
        return sizes if library is nnx else sizes[1:]

    match kind:
        case "linear" if window_rank and rng.random() < 0.7:
            size = rng.choice([1, min(3, *shape[1:-1])])
            groups = rng.choice([1, 1, channel_count])
            return library.Conv(
                *get_sizes(channel_count, groups * rng.choice([1, 2, 4])),
                (size,) * window_rank,
                strides=rng.choice([1, 1, 2]),
                padding=rng.choice(["SAME", "VALID"]),
                feature_group_count=groups,
                use_bias=rng.random() < 0.5,
                **rngs,
            )
        case "linear":
            dense_class = nnx.Linear if library is nnx else nn.Dense
            sizes = get_sizes(channel_count, rng.choice([1, 3, 4]))
            return dense_class(*sizes, use_bias=rng.random() < 0.5, **rngs)
        case "norm":
            norm_class = rng.choice([library, jaxbn.nnx if rngs else jaxbn.linen]).BatchNorm
            options = {name: rng.random() < 0.8 for name in ("use_scale", "use_bias")}
            options |= {"epsilon": rng.choice([1e-5, 0.1]), "use_running_average": True}
            if library is nn and rng.random() < 0.25:
                options["axis"] = 1
            return norm_class(*get_sizes(channel_count), **options, **rngs)
        case "activation":
            name = rng.choice(ACTIVATIONS)
            return lambda x: getattr(jax.nn, name)(x)
    functions = [
        lambda x: x + jnp.tanh(x),
        lambda x: 2 * x - 1,
        lambda x: x.reshape(x.shape[0], math.prod(shape[1:])),
        lambda x: jnp.concatenate([x, -x], -1),
    ]
    if window_rank:
        window = (min(2, *shape[1:-1]),) * window_rank
        functions += [
            lambda x: jnp.swapaxes(x, 1, -1),
            lambda x: jnp.mean(x, 1),
            lambda x: nn.max_pool(x, window_shape=window, strides=window),
            lambda x: nn.avg_pool(x, window_shape=window, strides=window),
        ]
    return rng.choice(functions)


def sample_model(seed, library):
    """Returns `(function, x)`. Some layers add their input to their output."""
    rng = random.Random(seed)
    x = sample_normal((2, *[4] * rng.randrange(4), 3), seed)
    kinds = rng.choices(["linear", "norm", "activation", "other"], [3, 2, 3, 2], k=5)
    index = rng.randrange(len(kinds) + 1)
    kinds[index:index] = ["linear", "norm"]

    def sample_weight(path, leaf):
        values = np.random.default_rng(rng.getrandbits(32)).normal(0, 0.7, leaf.shape)
        return jnp.asarray(np.float32(values**2 + 0.3 if "var" in str(path) else values))

    functions, aval = [], x
    for kind in kinds:
        function = layer = sample_layer(rng, library, aval.shape, kind)
        if isinstance(layer, nn.Module):
            variables = jax.eval_shape(layer.init, jax.random.key(0), aval)
            function = partial(layer.apply, jax.tree.map_with_path(sample_weight, variables))
        elif isinstance(layer, nnx.Module):
            nnx.update(layer, jax.tree.map_with_path(sample_weight, nnx.state(layer)))
        input_shape, aval = aval.shape, jax.eval_shape(function, aval)
        functions.append((function, input_shape == aval.shape and rng.random() < 0.15))

    def predict(x):
        for function, is_residual in functions:
            x = x + function(x) if is_residual else function(x)
        return x

    return predict, x


@pytest.mark.parametrize("library", [nn, nnx], ids=["linen", "nnx"])
@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_export_is_valid_equal_and_no_larger(seed, library):
    predict, x = sample_model(seed + 1000 * (library is nnx), library)
    inputs = [("B", *x.shape[1:]) if seed % 3 else x]
    model = jaxbn.to_onnx(predict, inputs)
    onnx.checker.check_model(model, full_check=True)
    assert_trees_close(run_model(model, x)[0], jax.jit(predict)(x), 1e-4, floor=0.1)

    operators, baseline = map(
        count_operators, (model.graph, jax2onnx.to_onnx(predict, inputs).graph)
    )
    assert operators.total() <= baseline.total()
    assert (baseline - operators).keys() <= REMOVABLE_OPERATORS
    assert "Sqrt" not in operators
