"""The layer under each JAX transformation, against autodiff of Algorithm 1."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.experimental import checkify, jet

import jaxbn
from tests.support import reference
from tests.support.reference import (
    assert_trees_close,
    assert_trees_equal,
    make_layer,
    sample_normal,
)

(PARAMS, STATE), X, V = make_layer(3), sample_normal((8, 3), 0, 2), sample_normal((8, 3), 1)


def jaxbn_fn(params, x):
    return jaxbn.batch_norm(params, STATE, x, training=True)[0]


def reference_fn(params, x):
    return params.scale * (x - x.mean(0)) / jnp.sqrt(x.var(0) + 1e-5) + params.bias


def make_loss(f):
    return lambda params, x: (jnp.sin(f(params, x)) * V).sum()


def make_jvp(f):
    return lambda params, x: jax.jvp(f, (params, x), (PARAMS, V))[1]


def make_scan(f):
    return lambda params, x: lax.scan(lambda x, _: (jnp.tanh(f(params, x)), None), x, length=2)[0]


def make_grad(f):
    return jax.grad(f, (0, 1))


def make_linearized(f):
    return lambda params, x: jax.linearize(f, params, x)[1]


def make_ensemble(f, in_axes):
    def apply_vmapped(*args):
        stacked = [
            arg
            if axis is None
            else jax.tree.map(lambda a, axis=axis: jnp.stack([a, a * a], axis), arg)
            for arg, axis in zip(args, in_axes, strict=True)
        ]
        return jax.vmap(f, in_axes)(*stacked)

    return apply_vmapped


TRANSFORMS = {
    "jvp": make_jvp,
    "jvp of jvp": lambda f: make_jvp(make_jvp(f)),
    "grad of jvp": lambda f: make_grad(make_jvp(make_loss(f))),
    "grad of grad": lambda f: make_grad(lambda p, x: (make_grad(make_loss(f))(p, x)[1] ** 2).sum()),
    "hessian": lambda f: jax.hessian(make_loss(f), 1),
    "jacfwd": lambda f: jax.jacfwd(f, (0, 1)),
    "jacrev": lambda f: jax.jacrev(f, (0, 1)),
    "linearize": lambda f: lambda p, x: make_linearized(f)(p, x)(PARAMS, V),
    "transpose": lambda f: lambda p, x: jax.linear_transpose(make_linearized(f)(p, x), p, x)(V),
    "transpose twice": lambda f: lambda p, x: jax.linear_transpose(jax.vjp(f, p, x)[1], V)((p, x)),
    "checkpoint": lambda f: make_grad(make_loss(jax.checkpoint(f))),
    "second derivative of scan": lambda f: make_jvp(make_grad(make_loss(make_scan(f)))),
    "vmap of grad": lambda f: make_ensemble(make_grad(make_loss(f)), (None, 1)),
    "grad of vmap": lambda f: make_grad(make_loss(make_ensemble(f, (0, None)))),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformation_matches_reference(name):
    assert_trees_close(
        *(jax.jit(TRANSFORMS[name](f))(PARAMS, X) for f in (jaxbn_fn, reference_fn)), 3e-5
    )


def test_eager_and_with_jit_disabled():
    expected = jax.jit(make_grad(make_loss(reference_fn)))(PARAMS, X)
    assert_trees_close(make_grad(make_loss(jaxbn_fn))(PARAMS, X), expected)
    with jax.disable_jit():
        assert_trees_close(make_grad(make_loss(jaxbn_fn))(PARAMS, X), expected)


def test_leaks_no_tracer():
    with jax.checking_leaks():
        x = sample_normal((11, 3))
        assert_trees_close(
            *(
                jax.jit(jax.grad(lambda x, f=f: f(PARAMS, x)[0, 0]))(x)
                for f in (jaxbn_fn, reference_fn)
            )
        )


def test_second_derivative_in_half_precision():
    x = X.astype(jnp.bfloat16)
    hessians = [
        jax.hessian(make_loss(lambda p, x, f=f: f(p, x).astype(float)), 0)
        for f in (jaxbn_fn, reference_fn)
    ]
    assert_trees_close(
        jax.jit(hessians[0])(PARAMS, x), jax.jit(hessians[1])(PARAMS, x.astype(float)), 3e-2
    )


def test_the_new_state_is_differentiable():
    def sum_new_state(x):
        return sum(jaxbn.batch_norm(PARAMS, STATE, x, training=True, momentum=0.0)[1]).sum()

    assert_trees_close(
        *(jax.jit(jax.grad(f))(X) for f in (sum_new_state, lambda x: (x.mean(0) + x.var(0)).sum()))
    )


def test_inference_is_differentiable_in_the_state():
    def reference_fn(state):
        return PARAMS.scale * (X - state.mean) / jnp.sqrt(state.var + 1e-5) + PARAMS.bias

    def jaxbn_fn(state):
        return jaxbn.batch_norm(PARAMS, state, X, training=False)[0]

    assert_trees_close(*(jax.vjp(f, STATE)[1](V) for f in (jaxbn_fn, reference_fn)))


def test_per_example_gradients_in_inference():
    def sum_output(params, x):
        return jaxbn.batch_norm(params, STATE, x, training=False)[0].sum()

    gradients = jax.vmap(jax.grad(sum_output), (None, 0))(PARAMS, X)
    assert_trees_close(gradients.scale, (X - STATE.mean) / np.sqrt(STATE.var + 1e-5))


def test_scan_with_traced_momentum_and_epsilon():
    batches, momenta = sample_normal((4, 8, 3)), np.float32([0.0, 0.5, 0.9, 0.25])

    @jax.jit
    def run_scan(epsilon):
        def update_state(state, inputs):
            options = {"momentum": inputs[1], "epsilon": epsilon}
            return jaxbn.batch_norm(PARAMS, state, inputs[0], training=True, **options)[::-1]

        return lax.scan(update_state, STATE, (batches, momenta))

    (state, y), expected = run_scan(0.1), STATE
    for x, momentum in zip(batches, momenta, strict=True):
        expected = reference.batch_norm(PARAMS, expected, x, momentum=momentum, epsilon=0.1)
    assert_trees_close((state, y[-1]), (expected.mean, expected.var, expected.y))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("options", [{}, {"mask": np.arange(8) > 1, "ghost_size": 4}])
def test_lowers_for_accelerators(platform, options):
    x = X.astype(jnp.bfloat16)
    step = jax.jit(
        lambda x: reference.run_train_step(PARAMS, STATE, x, x, activation="relu", **options)
    )
    exported = export.export(step, platforms=[platform])(x)
    assert re.search(r"stablehlo.reduce.*f32", exported.mlir_module())  # Sums are in float32.
    assert "custom_call" not in exported.mlir_module()


@pytest.mark.parametrize("training", [True, False])
def test_exports_for_any_batch_size(training):
    x = jax.ShapeDtypeStruct(export.symbolic_shape("batch, 3"), jnp.float32)
    step = jax.jit(lambda x: reference.run_train_step(PARAMS, STATE, x, x**2, training))
    exported = export.export(step, platforms=["cpu", "cuda"])(x)
    for batch_size in (5, 70):
        x = sample_normal((batch_size, 3))
        results = exported.call(x)
        expected = reference.batch_norm(PARAMS, STATE, x, x**2, training=training)
        assert_trees_close(results, {name: getattr(expected, name) for name in results})


def apply_inference(x, **options):
    return jaxbn.batch_norm(PARAMS, STATE, x, training=False, **options)[0]


def apply_reference_training(x, **options):
    options |= {"implementation": "reference"}
    return jaxbn.batch_norm(PARAMS, STATE, x, training=True, **options)[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "mask": np.arange(8) > 1,
            "adapt": 0.3,
            "activation": "relu",
            "implementation": "reference",
        },
    ],
)
@pytest.mark.parametrize("layer", [apply_inference, apply_reference_training])
def test_jet_works_without_custom_primitives(layer, options):
    def apply_layer(x):
        return layer(x, **options)

    assert " = jaxbn_" not in str(jax.make_jaxpr(apply_layer)(X))
    _, (first, second) = jax.jit(lambda: jet.jet(apply_layer, (X,), ((V, 0 * V),)))()

    def compute_tangent(x):
        return jax.jvp(apply_layer, (x,), (V,))[1]

    assert_trees_close(
        (first, second), jax.jit(lambda: jax.jvp(compute_tangent, (X,), (V,)))(), 1e-4
    )


def test_inference_can_be_transposed():
    def linear_fn(x):
        zero_mean_state = STATE._replace(mean=jnp.zeros(3))
        return jaxbn.batch_norm(PARAMS._replace(bias=None), zero_mean_state, x, training=False)[0]

    assert_trees_close(
        jax.linear_transpose(linear_fn, X)(V), V * PARAMS.scale / np.sqrt(STATE.var + 1e-5)
    )


@pytest.mark.parametrize("training", [True, False])
def test_checkify_reports_nan_only_for_nan_input(training):
    def compute_output(x):
        return jaxbn.batch_norm(PARAMS, STATE, x, training=training)[0]

    checked = jax.jit(checkify.checkify(compute_output, checkify.float_checks))
    assert checked(X)[0].get() is None
    assert "nan generated" in checked(X.at[2, 1].set(np.nan))[0].get()


def test_debug_infs_does_not_raise_on_finite_input():
    options = {"mask": np.arange(8) > 3, "ghost_size": 4}
    params, steps = jaxbn.init_steps(3, 2)
    with jax.debug_infs(True), jax.debug_nans(True), jax.disable_jit():
        results = reference.run_train_step(PARAMS, STATE, X, V, **options)
        steps = jaxbn.batch_norm_step(params, steps, jnp.ones((4, 3)), 0, training=True)[1]
        assert not jaxbn.batch_norm_step(params, steps, X, 0, training=False)[0].any()
    assert_trees_close(
        results["dx"],
        reference.batch_norm(
            PARAMS, STATE, X, V, **options | {"mask": options["mask"][:, None]}
        ).dx,
    )


@pytest.mark.usefixtures("strict")
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "options", [{}, {"activation": "relu"}, {"mask": np.arange(64) % 3 > 0}, {"ghost_size": 32}]
)
def test_vjp_saves_only_x_and_per_channel_vectors(dtype, options):
    (params, state), x = make_layer(8), sample_normal((64, 8), dtype=dtype)
    _, pullback = jax.vjp(
        lambda p, x: jaxbn.batch_norm(p, state, x, training=True, **options)[0], params, x
    )
    large_residuals = {id(leaf): leaf for leaf in jax.tree.leaves(pullback) if leaf.size > len(x)}
    assert_trees_equal([leaf.reshape(x.shape) for leaf in large_residuals.values()], [x])
