"""Random programs with batch norms in them, and the JAX transformations to run them under.

A program is `program_fn(weights, x) -> (loss, (y, states))`. Each array has x's shape, so any
earlier value can be a block's input or its residual.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.xla_metadata import set_xla_metadata

import jaxbn
from tests.support.reference import make_layer, sample_normal

X = sample_normal((4, 3, 3, 4), 0, 1)
MIXING_MATRIX = sample_normal((4, 4), 9, 0, 0.5)
POLICIES = jax.checkpoint_policies


def convolve_nhwc(x, kernel, strides=(1, 1), padding="SAME", **options):
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(
        x, kernel, strides, padding, dimension_numbers=layout, **options
    )


def add_metadata(program_fn):
    def wrapped_fn(*args):
        with set_xla_metadata(mark="1"), jax.named_scope("marked"):
            return program_fn(*args)

    return wrapped_fn


KERNEL_FNS = [
    *[lambda w, x, key: w] * 5,
    lambda w, x, key: (w - w.mean((0, 1, 2))) / w.std(),
    lambda w, x, key: w * jax.random.bernoulli(key, 0.8, w.shape),
    lambda w, x, key: w * 4 / x.shape[0],
    lambda w, x, key: (
        w + jax.pure_callback(np.sin, w, lax.stop_gradient(w), vmap_method="sequential")
    ),
    lambda w, x, key: w * jnp.cos(x.mean()),
]
LINEAR_OPS = [
    *[lambda x, w: convolve_nhwc(x, w[:1, :1]), lambda x, w: x @ w[0, 0]] * 3,
    lambda x, w: convolve_nhwc(x, w[:1, :1], padding=[(1, -1), (0, 0)]),
    lambda x, w: convolve_nhwc(jnp.repeat(x, 2, 1), w[:1, :1], (2, 1)),
    lambda x, w: convolve_nhwc(x, w),
    lambda x, w: convolve_nhwc(x, w[:, :, :2], feature_group_count=2),
    lambda x, w: convolve_nhwc(x, w[:, :, :1], feature_group_count=4),
    lambda x, w: convolve_nhwc(
        x[..., :2], w[:2, :, :1], feature_group_count=2, rhs_dilation=(2, 1)
    ),
    lambda x, w: lax.conv_transpose(x, w, (1, 1), "SAME", transpose_kernel=True),
    lambda x, w: jnp.einsum("bhwi,oi->bhwo", x, w[0, 0]),
    lambda x, w: jnp.einsum("oi,bhwi->bhwo", w[0, 0], x),
    lambda x, w: jnp.einsum("bhwi,io->owhb", x, w[0, 0]),  # The channels are not outputs.
    lambda x, w: jnp.einsum("bhwi,hio->bhwo", x, w[0]),
    lambda x, w: jnp.einsum("bhwi,wi->bhwi", x, w[0, :, 0]),
    lambda x, w: (x.reshape(-1, 4) @ w[0, 0]).reshape(x.shape),
    lambda x, w: x @ w[0, 0] + x @ w[1, 0, :, :1] @ w[1, 1, :1],  # LoRA
    lambda x, w: checkpoint_name(x @ w[0, 0], "product"),
    add_metadata(lambda x, w: x @ w[0, 0]),
    jax.jit(lambda x, w: x @ w[0, 0]),
    lambda x, w: jnp.tanh(x),
]
BIAS_FNS = [*[lambda z, b: z] * 2, lambda z, b: z + b, lambda z, b: b + z, lambda z, b: z + b + b]
OPTION_FNS = [
    *[lambda residual: {}] * 6,
    lambda residual: {"epsilon": 0.1, "unbiased": True},
    lambda residual: {"mask": np.arange(9).reshape(1, 3, 3, 1) % 4 > 0},
    lambda residual: {"ghost_size": 2, "renorm": jaxbn.Renorm(2, 1)},
    lambda residual: {"adapt": 0.5},
    lambda residual: {"activation": "relu"},
    lambda residual: {"activation": jnp.tanh, "residual": residual},
    lambda residual: {"residual": residual},
    lambda residual: {"implementation": "reference"},
]
NORM_FORMULAS = [  # Other libraries' inference formulas. `None` selects jaxbn's layer.
    *[None] * 6,
    lambda x, g, b, m, v: (x - m) * (lax.rsqrt(v + 1e-5) * g) + b,
    lambda x, g, b, m, v: x * (scale := g / jnp.sqrt(v + 1e-3)) + (b - m * scale),
    lambda x, g, b, m, v: (centered := x - m) / jnp.sqrt(v + 1e-5) * g + centered,
]
OUTPUT_FNS = [
    *[lambda y, residual: jax.nn.relu(y), lambda y, residual: jax.nn.relu(residual + y)] * 2,
    lambda y, residual: jax.nn.relu(
        y + jnp.sin(residual)
    ),  # The residual is computed after the norm.
    lambda y, residual: jax.nn.relu(y + residual.mean(0)),
    lambda y, residual: jax.nn.relu(y + y),
    lambda y, residual: jax.nn.relu(y) + y,
    lambda y, residual: jnp.maximum(y, 0.1),
    lambda y, residual: jax.nn.silu(y),
    lambda y, residual: jax.nn.gelu(residual + y),
    lambda y, residual: jnp.where(y >= 0, y, residual.mean((0, 1, 2)) * y),
    lambda y, residual: y * jax.nn.sigmoid(y.mean((0, 1, 2))),
    lambda y, residual: jnp.abs(gate := jnp.tanh(y)) + gate[::-1],
    lambda y, residual: lax.reduce_window(y, -np.inf, lax.max, (1, 2, 3, 1), (1,) * 4, "SAME"),
    add_metadata(lambda y, residual: jax.nn.relu(y)),
    lambda y, residual: y,
    lambda y, residual: y @ MIXING_MATRIX,
    lambda y, residual: y * X[0] + 1,
    lambda y, residual: (y.reshape(y.shape[0], -1) @ np.eye(36, k=5, dtype="f")).reshape(y.shape),
]


def scan_shared_weights(apply_block, weights, x, key):
    scan_step = lambda x, _: apply_block(weights, x, key)  # noqa: E731
    return lax.scan(scan_step, x, length=2, reverse=True)


def scan_stacked_weights(apply_block, weights, x, key):
    layers = jax.tree.map(lambda a: jnp.stack([a, 0.8 * a]), weights), jax.random.split(key)
    return lax.scan(lambda x, layer: apply_block(layer[0], x, layer[1]), x, layers, unroll=2)


def make_checkpoint_wrapper(**options):
    return lambda apply_block, *args: jax.checkpoint(apply_block, **options)(*args)


WRAPPERS = [
    *[lambda apply_block, *args: apply_block(*args)] * 4,
    lambda apply_block, *args: jax.jit(apply_block)(*args),
    make_checkpoint_wrapper(),
    make_checkpoint_wrapper(policy=POLICIES.dots_saveable),
    make_checkpoint_wrapper(policy=POLICIES.save_only_these_names("product")),
    make_checkpoint_wrapper(prevent_cse=(True, False, True)),
    scan_shared_weights,
    *[scan_stacked_weights] * 2,
    lambda apply_block, w, x, key: lax.cond(
        x.sum() > 0, apply_block, lambda w, x, k: apply_block(w, -x, k), w, x, key
    ),
    lambda apply_block, w, x, key: (
        lax.map(lambda row: apply_block(w, jnp.stack([row, -row]), key)[0][0], x),
        (),
    ),
]


def draw_program(rng, **common_options):
    """Returns a random program and its weights. Every norm also gets `common_options`."""

    def choose_item(options):
        return options[rng.integers(len(options))]

    def draw_block():
        kernel_fn, linear_op, bias_fn = map(choose_item, (KERNEL_FNS, LINEAR_OPS, BIAS_FNS))
        options, output_fn, training = map(choose_item, (OPTION_FNS, OUTPUT_FNS, [False, True]))
        formula = choose_item(NORM_FORMULAS)
        option_index, residual_index = rng.integers(3, size=2)

        def apply_block(weights, x, key):
            kernel, bias, params, state = weights
            linear_output = linear_op(x, kernel_fn(kernel, x, key))
            z = bias_fn(linear_output, bias)
            earlier_values = x, linear_output, z
            layer_options = options(earlier_values[option_index]) | common_options
            if formula:
                y = formula(z, *params, *state)
            else:
                y, state = jaxbn.batch_norm(params, state, z, training=training, **layer_options)
            return output_fn(y, earlier_values[residual_index]), state

        return partial(
            choose_item(WRAPPERS),
            partial(choose_item(WRAPPERS), apply_block) if rng.random() < 0.3 else apply_block,
        )

    count, key = rng.integers(1, 3), jax.random.key(0, impl=choose_item(["threefry2x32", "rbg"]))
    blocks = [(draw_block(), rng.integers(i + 1), rng.integers(2)) for i in range(count)]
    weights = [
        (sample_normal((3, 3, 4, 4), i, 0, 0.3), sample_normal(4, i + 5), *make_layer(4, i))
        for i in range(2)
    ]

    def program_fn(weights, x):
        values, states = [x], []
        for apply_block, input_index, weight_index in blocks:
            y, state = apply_block(weights[weight_index], values[input_index], key)
            values.append(y)
            states.append(state)
        return (jnp.sin(sum(values)) * x).sum(), (y, states)

    return program_fn, weights


def make_mesh(axis_type):
    return jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu"))


def run_sharded(axis_type, transform, program_fn, weights):
    with jax.set_mesh(make_mesh(axis_type)):
        x = jax.device_put(X, jax.P("data"))
        results = jax.jit(jax.grad(transform(partial(program_fn, weights)), has_aux=True))(x)
        return results, [str(jax.typeof(array)) for array in jax.tree.leaves(results)]


def run_per_device(transform, program_fn, weights):
    def run_shard(x):
        dx, (y, _) = jax.grad(transform(partial(program_fn, weights)), has_aux=True)(x)
        return dx, y

    specs = {"in_specs": jax.P("data"), "out_specs": jax.P("data")}
    return jax.jit(jax.shard_map(run_shard, mesh=make_mesh(jax.sharding.AxisType.Auto), **specs))(X)


def run_exported(transform, program_fn, weights):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2 * b, 3, 3, 4"), X.dtype)
    return jax.export.export(jax.jit(transform(partial(program_fn, weights))))(x).call(X)


class Model(nnx.Module):
    """Stores a program's weights, and every kind of state that NNX has."""

    def __init__(self, program_fn, weights):
        rngs = nnx.Rngs(0)
        self.program_fn, self.weights = program_fn, nnx.Param(weights)
        self.norm = jaxbn.nnx.BatchNorm(4, momentum=jaxbn.debiased_momentum, rngs=rngs)
        self.tail = nnx.Sequential(self.norm, nnx.relu, nnx.Dropout(0.2, rngs=rngs), self.norm)
        with nnx.var_defaults(ref=True):
            self.reference = nnx.BatchStat(jnp.zeros(4))
        self.calls, self.totals = jnp.zeros(()), nnx.Variable({"y": jnp.zeros(4)})

    def __call__(self, x):
        loss, (y, states) = self.program_fn(self.weights.get_value(), x)
        self.calls += 1
        self.totals["y"] += y.sum((0, 1, 2))
        self.reference[...] += lax.stop_gradient(y[0, 0, 0])
        self.states = nnx.BatchStat(states)
        return loss + (self.tail(y + x) * x).sum()


def run_in_nnx(transform, program_fn, weights):
    model = Model(program_fn, weights)
    loss = nnx.jit(transform(lambda model, x: model(x)))(model, X)
    state = nnx.state(model, nnx.Not(nnx.RngKey))
    return loss, [a[...] for a in jax.tree.leaves(state)], [str(jax.tree.structure(state))]


# Each takes a `transform`, which is `fuse` or the identity, a program and its weights.
RUNNERS = [
    lambda transform, f, w: jax.jit(jax.value_and_grad(transform(f), (0, 1), has_aux=True))(w, X),
    lambda transform, f, w: jax.jit(lambda x: jax.jvp(partial(transform(f), w), (x,), (X,)))(X),
    lambda transform, f, w: jax.jit(jax.vmap(partial(jax.grad(transform(f), 1, has_aux=True), w)))(
        jnp.stack([X, X * X])
    ),
    lambda transform, f, w: jax.jit(
        jax.grad(jax.checkpoint(transform(f), policy=POLICIES.dots_saveable), has_aux=True)
    )(w, X),
    partial(run_sharded, jax.sharding.AxisType.Auto),
    partial(run_sharded, jax.sharding.AxisType.Explicit),
    run_per_device,
    run_exported,
    run_in_nnx,
]
