"""Schedules, Batch Renormalization and ghost batches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbn
from tests.support.reference import (
    assert_matches_reference,
    assert_trees_close,
    assert_trees_equal,
    make_layer,
    sample_normal,
)

pytestmark = pytest.mark.usefixtures("strict")


def train_with_schedule(batches, schedule):
    params, state = jaxbn.init(batches.shape[-1])

    def update_state(state, inputs):
        index, x = inputs
        return jaxbn.batch_norm(params, state, x, training=True, momentum=schedule(index))[::-1]

    return jax.lax.scan(update_state, state, (jnp.arange(len(batches)), batches))[0]


def test_inference_is_correct_early_with_debiased_momentum():
    x = jnp.array([[4.9], [5.1]])
    state = train_with_schedule(jnp.tile(x, (100, 1, 1)), jaxbn.debiased_momentum)
    y, _ = jaxbn.batch_norm(jaxbn.init(1)[0], state, x, training=False)
    assert_trees_close(y.ravel(), np.array([-1, 1]), 1e-3)


@pytest.mark.parametrize("momentum", [0.0, 0.9, 0.99999, 1.0, None])
def test_momentum_schedules_match_weighted_averages(momentum):
    batches = sample_normal((50, 4, 2), 0, 5)
    if momentum is None:
        state, weights = train_with_schedule(batches, jaxbn.cumulative_momentum), None
    else:
        state = train_with_schedule(batches, lambda step: jaxbn.debiased_momentum(step, momentum))
        weights = momentum ** np.arange(50)[::-1]
    values = np.asarray(batches, np.float64)
    assert_trees_close(
        state, [np.average(statistic, 0, weights) for statistic in (values.mean(1), values.var(1))]
    )


def test_debiased_momentum_converges_to_batch_norm_default():
    assert_trees_close(jaxbn.debiased_momentum(10**6), 0.99)


def test_renorm_warmup_with_zero_length_ramp_switches_to_limits_at_start():
    options = {"limits": jaxbn.Renorm(2, 4), "start": 10, "r_end": 10, "d_end": 10}
    assert_trees_close(jaxbn.renorm_warmup(9, **options), (1, 0))
    assert_trees_close(jaxbn.renorm_warmup(10, **options), (2, 4))


def test_renormalization_without_clipping_equals_inference():
    state, x = jaxbn.State(jnp.array([0.02]), jnp.array([0.001])), jnp.array([[0.07], [0.13]])
    y, _ = jaxbn.batch_norm(jaxbn.init(1)[0], state, x, training=True, renorm=jaxbn.Renorm(3, 5))
    assert_trees_close(y.ravel(), np.array([1.573, 3.461]), 2e-4)


@pytest.mark.parametrize(
    "x",
    [sample_normal((6, 4), 0, 20, 9), sample_normal((6, 4), 0, -9, 0.1), np.full((6, 4), 3, "f")],
)
def test_renormalization_clips_and_survives_a_constant_channel(x):
    assert_matches_reference(*make_layer(4), x, renorm=jaxbn.Renorm(3, 5))


def test_renorm_warmup_starts_as_batch_norm_and_accepts_traced_step():
    (params, state), x = make_layer(4), sample_normal((6, 4), 0, 20, 9)

    def compute_output(renorm):
        return jaxbn.batch_norm(params, state, x, training=True, renorm=renorm)[0]

    scheduled = jax.jit(lambda step: compute_output(jaxbn.renorm_warmup(step)))
    assert_trees_close(scheduled(5_000), compute_output(None))
    assert_trees_close(scheduled(22_500), compute_output(jaxbn.Renorm(2, 4.375)))
    assert_trees_close(scheduled(10**6), compute_output(jaxbn.Renorm(3, 5)))
    with pytest.raises(ValueError, match="must be >= start"):
        jaxbn.renorm_warmup(0, r_end=100)


@pytest.mark.parametrize(
    ("shape", "axis", "ghost_size"),
    [((12, 3), -1, 4), ((128, 3), -1, 64), ((6, 3, 5), 1, 1), ((8, 2, 2, 3), -1, 8)],
)
def test_ghost_batches(shape, axis, ghost_size):
    assert_matches_reference(
        *make_layer(3),
        sample_normal(shape, 0, 1e3),
        axis=axis,
        ghost_size=ghost_size,
        unbiased=True,
        momentum=0.5,
    )


def test_ghost_batches_update_once_with_the_average_of_the_groups():
    x = jnp.array([[0.0], [2.0], [10.0], [16.0]])
    _, state = jaxbn.batch_norm(*jaxbn.init(1), x, training=True, ghost_size=2, momentum=0.5)
    assert_trees_close(state, (3.5, 3.0))


def test_ghost_batches_and_renorm_with_fully_masked_groups():
    mask = np.array([1, 1, 1, 1, 0, 0, 0, 0, 1, 0, 0, 0, 1, 1, 0, 1], bool)[:, None]
    x = jnp.where(mask, sample_normal((16, 3)), np.nan)
    assert_matches_reference(
        *make_layer(3), x, mask=mask, ghost_size=4, renorm=jaxbn.Renorm(2, 1), activation="relu"
    )


def test_non_finite_ghost_batch_leaves_state_unchanged():
    (params, state), x = make_layer(1), sample_normal((8, 1)).at[5].set(np.inf)
    y, new = jaxbn.batch_norm(params, state, x, training=True, ghost_size=4)
    assert_trees_equal(new, state)
    assert_trees_equal(np.isnan(y.ravel()), np.arange(8) >= 4)


@pytest.mark.parametrize(("batch_size", "adapt"), [(1, 0.25), (6, 0.0), (6, 0.7), (6, 1.0)])
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_adapt_blends_batch_statistics_and_leaves_state_unchanged(
    batch_size, adapt, implementation
):
    params, state = make_layer(3)
    state = state._replace(mean=state.mean + 1e5)
    results = assert_matches_reference(
        params,
        state,
        sample_normal((batch_size, 3), 0, 1e5, 3),
        training=False,
        adapt=adapt,
        implementation=implementation,
    )
    assert_trees_equal((results["mean"], results["var"]), state)


def test_out_of_range_traced_adapt_produces_nan_output():
    (params, state), x = make_layer(3), sample_normal((4, 3))
    adapted = jax.jit(lambda a: jaxbn.batch_norm(params, state, x, training=False, adapt=a)[0])
    assert np.isfinite(adapted(0.5)).all()
    assert all(np.isnan(adapted(adapt)).all() for adapt in (1.5, -0.5, np.nan))
