"""`fuse` returns pytrees and keeps updates to Flax modules. Any other update raises."""

import dataclasses
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import errors, nnx

import jaxbn
from tests.support.reference import assert_trees_close, make_layer, sample_normal

PARAMS, STATE = make_layer(4)
X = sample_normal((4, 5, 5, 4), 0, 1)


def apply_norm(x, state=STATE):
    y, state = jaxbn.batch_norm(PARAMS, state, x, training=True)
    return jax.nn.relu(y), state


def assert_matches_unfused(run_model):
    """Asserts that `run_model(jaxbn.fuse)` equals `run_model` of the identity."""
    actual, expected = run_model(jaxbn.fuse), run_model(lambda f: f)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert_trees_close(actual, expected, floor=1)


@dataclasses.dataclass
class Box:
    """An object that is not a pytree."""

    value: object


def test_a_result_is_a_pytree_whose_other_leaves_pass_through():
    box = Box("static")

    def step_fn(transform, x):
        result = transform(lambda: {"y": apply_norm(x), "x": x, "other": (box, "name", 3, None)})()
        assert result.pop("other") == (box, "name", 3, None)
        return result

    assert_matches_unfused(lambda transform: jax.jit(partial(step_fn, transform))(X))


@pytest.mark.parametrize(
    "store",
    [
        lambda states, box, y: states.update(y=y),
        lambda states, box, y: setattr(box, "value", y),
        lambda states, box, y: Box(y),
    ],
)
def test_an_array_outside_the_result_raises_when_used(store):
    def step_fn(x):
        states, box = {"y": x}, Box(x)
        result = jaxbn.fuse(lambda states: (y := apply_norm(x)[0], store(states, box, y)))(states)[
            1
        ]
        return states["y"] + (result or box).value

    with pytest.raises(jax.errors.UnexpectedTracerError):
        jax.jit(step_fn)(X)


def test_fuse_does_not_traverse_the_callable():
    class Trainer:
        def __getattribute__(self, name):
            assert name != "__dict__"
            return object.__getattribute__(self, name)

        def predict_batch(self, x):
            return apply_norm(x)

    assert jaxbn.fuse(Trainer().predict_batch).explain(X).rows[0].done == ("ReLU",)


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.conv, self.norm = nnx.Conv(4, 4, (1, 1), rngs=rngs), jaxbn.nnx.BatchNorm(4, rngs=rngs)
        self.tail = nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), self.norm)
        self.calls, self.totals = jnp.zeros(()), nnx.Variable({"n": jnp.zeros(())})

    def __call__(self, x):
        self.calls += 1
        self.totals["n"] += 1
        return self.tail(nnx.relu(self.norm(self.conv(x)))) * x

    def record_output(self, x):
        self.sow(nnx.Intermediate, "y", y := self(x))
        return y


def get_arrays(model):
    state = nnx.state(model, nnx.Not(nnx.RngKey))
    return jax.tree.map(lambda a: a[...], nnx.to_pure_dict(state))


def call_in_both_modes(model, x):
    y = model(x)
    model.eval()
    model.extra = nnx.Param(y.sum())
    return y + model(x)


def call_returned_submodule(transform, model, x):
    y, submodule = transform(lambda model: (model(x), model.norm))(model)
    assert submodule is model.norm
    return submodule(y)


NNX_STEPS = [
    lambda transform, model, x: transform(model)(x),
    lambda transform, model, x: transform(model.__call__)(x),
    lambda transform, model, x: transform(lambda models: models["net"][0](x))(
        models={"net": [model]}
    ),
    lambda transform, model, x: transform(partial(call_in_both_modes, model))(x),
    lambda transform, model, x: transform(lambda a, b: a(x) + b(x))(model, model.norm),
    lambda transform, model, x: transform(nnx.remat(Net.__call__))(model, x),
    lambda transform, model, x: nnx.grad(transform(lambda model: model(x).sum()))(model),
    lambda transform, model, x: nnx.capture(transform(Net.record_output), nnx.Intermediate)(
        model, x
    ),
    lambda transform, model, x: transform(lambda m: (m(x), nnx.BatchStat(x * x)))(model)[1][...],
    call_returned_submodule,
]


@pytest.mark.parametrize("step_fn", NNX_STEPS)
def test_nnx_updates_match_the_unfused_call(step_fn):
    def run_model(transform):
        model = Net()
        result = nnx.jit(partial(step_fn, transform))(model, X)
        return result, get_arrays(model), model.norm.use_running_average

    assert_matches_unfused(run_model)


@pytest.mark.parametrize("closed_over", [True, False])
def test_reference_updates_match_the_unfused_call(closed_over):
    def run_model(transform):
        with nnx.var_defaults(ref=True):
            model = nnx.Sequential(jaxbn.nnx.BatchNorm(4, rngs=nnx.Rngs(0)), nnx.relu)
        if closed_over:
            return jax.jit(transform(model))(X), get_arrays(model)
        return jax.jit(transform(lambda model, x: model(x)))(model, X), get_arrays(model)

    assert_matches_unfused(run_model)
    assert run_model(jaxbn.fuse)[1]["layers"][0]["mean"].all()


@pytest.mark.filterwarnings("ignore:fuse changed nothing")
def test_hijax_variables_are_read():
    with nnx.var_defaults(hijax=True):
        model = nnx.BatchNorm(4, use_running_average=True, rngs=nnx.Rngs(0))
    assert_matches_unfused(
        lambda transform: jax.jit(transform(lambda model, x: model(x)))(model, X)
    )


def test_a_model_that_jit_closes_over_cannot_change_and_can_be_explained():
    model = Net()
    with pytest.raises(errors.TraceContextError, match=r"model.eval\(\)"):
        jax.jit(jaxbn.fuse(model))(X)
    assert jaxbn.fuse(model).explain(X).rows[0].changes == (
        "ReLU",
        "faster layers around it",
    )
    assert_trees_close(get_arrays(model), get_arrays(Net()))


def test_an_update_to_a_module_in_a_closure_raises():
    with pytest.raises(errors.TraceContextError):
        nnx.jit(lambda model: jaxbn.fuse(lambda: model(X))())(Net())


def test_an_update_to_a_container_of_modules_raises():
    def step_fn(model):
        jaxbn.fuse(lambda state: state.update(y=state["model"](X)))({"model": model, "y": X})

    with pytest.raises(ValueError, match="dict argument"):
        nnx.jit(step_fn)(Net())


def test_an_exception_leaves_the_arguments_unchanged():
    def step_fn(model, x):
        models = [model]
        with pytest.raises(ZeroDivisionError):
            jaxbn.fuse(lambda models: models[0](x) + 1 / 0)(models)
        assert models[0] is model

    nnx.jit(step_fn)(Net(), X)


def test_updates_inside_a_linen_method_match_the_unfused_call():
    class Model(nn.Module):
        transform: object

        @nn.compact
        def __call__(self, x):
            return self.transform(lambda x: nn.relu(jaxbn.linen.BatchNorm(False)(nn.Dense(4)(x))))(
                x
            )

    def run_model(transform):
        variables = jax.jit(Model(transform).init)(jax.random.key(0), X)
        return variables, jax.jit(partial(Model(transform).apply, mutable=True))(variables, X)

    assert_matches_unfused(run_model)
