"""Per-step statistics and the batch-normalized LSTM."""

import collections
import pickle
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization

import jaxbn
from jaxbn._layers.recurrent.steps import make_perturbation
from tests.support import reference
from tests.support.reference import assert_trees_close, assert_trees_equal, sample_normal

KEY, LENGTHS = jax.random.key(0), np.array([5, 2, 4, 5, 0, 3])
X, VALID = sample_normal((6, 5, 3), 0, 1), np.arange(5) < LENGTHS[:, None]
PARAMS = jaxbn.init(3)[0]


def get_perturbation(shape):
    """Returns the perturbation that training adds to x̂, after checking its range."""
    values = reference.to_float64(jax.jit(make_perturbation)(np.zeros(shape), None))
    assert abs(values).max() <= 1e-3
    assert len(np.unique(values)) == values.size
    return values


@partial(jax.jit, static_argnames=("training", "min_count"))
def scan_steps(state, x, valid, **options):
    def apply_step(state, inputs):
        t, x, mask = inputs
        return jaxbn.batch_norm_step(PARAMS, state, x, t, mask=mask, **options)[::-1]

    return jax.lax.scan(apply_step, state, (jnp.arange(x.shape[1]), x.swapaxes(0, 1), valid.T))


@pytest.mark.usefixtures("strict")
def test_each_step_has_its_own_statistics():
    x = np.where(VALID[..., None], X, np.nan)
    state, y = jax.device_get(scan_steps(jaxbn.init_steps(3, 7)[1], x, VALID, training=True))
    assert_trees_equal(state.count, np.float32([5, 5, 4, 3, 2, 0, 0]))
    for t in range(5):
        values = reference.to_float64(X)[VALID[:, t], t]
        assert_trees_close((state.mean[t], state.var[t]), (values.mean(0), values.var(0, ddof=1)))
        expected = (values - values.mean(0)) / np.sqrt(values.var(0) + 1e-5)
        assert_trees_close(y[t][VALID[:, t]], expected + get_perturbation((6, 3))[VALID[:, t]])


def test_average_is_count_weighted_and_then_exponential():
    state, means = jaxbn.init_steps(3, 1)[1], []
    for mean, batch_size in [(10, 2), (20, 6), (0, 2)]:
        x = jnp.full((batch_size, 3), float(mean))
        state = jaxbn.batch_norm_step(PARAMS, state, x, 4, training=True, momentum=0.5)[1]
        means.append(state.mean[0, 0])
    assert_trees_close(means, [10, 17.5, 8.75])


@pytest.mark.parametrize(
    ("min_count", "trusted_rows"), [(4, [0, 1, 2, 2, 2]), (2, range(5)), (99, [0, 1, 1, 1, 1])]
)
def test_steps_below_min_count_use_the_last_trusted_row(min_count, trusted_rows):
    state, _ = jax.device_get(scan_steps(jaxbn.init_steps(3, 7)[1], X, VALID, training=True))
    x = np.asarray(sample_normal((1, 10, 3), 1))
    new_state, y = jax.device_get(
        scan_steps(state, x, np.ones((1, 10), bool), training=False, min_count=min_count)
    )
    assert_trees_equal(new_state, state)
    rows = np.array([*trusted_rows, *[trusted_rows[-1]] * 5])
    assert_trees_close(y[:, 0], (x[0] - state.mean[rows]) / np.sqrt(state.var[rows] + 1e-5))


def test_non_finite_batch_or_single_sequence_does_not_update_its_row():
    valid = np.arange(5) < np.array([5, 4, 4, 4, 4, 4])[:, None]
    x = np.array(X)
    x[0, 1, 2] = np.inf
    state, y = jax.device_get(scan_steps(jaxbn.init_steps(3, 7)[1], x, valid, training=True))
    assert_trees_equal(state.count, np.float32([6, 0, 6, 6, 0, 0, 0]))
    assert_trees_close(
        y[4, 0],
        (x[0, 4] - state.mean[3]) / np.sqrt(state.var[3] + 1e-5) + get_perturbation((6, 3))[0],
    )


@pytest.mark.parametrize("std", [0, 1e-3, 1])
def test_variance_gate_applies_in_training_and_inference(std):
    x, options = 1 + std * X[:, 0], {"unbiased": False}
    y, state = jaxbn.batch_norm_step(
        PARAMS, jaxbn.init_steps(3, 2)[1], x, 0, training=True, **options
    )
    mean, var = reference.to_float64(x).mean(0), reference.to_float64(x).var(0)
    variance_gate = np.minimum(1, var / 1e-5)
    assert_trees_close(
        y, variance_gate * ((x - mean) / np.sqrt(var + 1e-5) + get_perturbation((6, 3))), 1e-4
    )
    # The shift simulates a weight update after the statistics were stored.
    y_shifted = jaxbn.batch_norm_step(PARAMS, state, x + 0.1, 0, training=False)[0]
    assert_trees_close(y_shifted, variance_gate * (x + 0.1 - mean) / np.sqrt(var + 1e-5), 1e-4)


def test_step_past_max_steps_is_weighted_by_its_active_fraction():
    state = jaxbn.StepState(jnp.zeros((2, 3)), jnp.ones((2, 3)), jnp.full(2, 1e4))
    mask = np.arange(6)[:, None] < 2
    new_state = jaxbn.batch_norm_step(PARAMS, state, X[:, 0], 7, training=True, mask=mask)[1]
    assert_trees_close(new_state.mean[1], (1 - 0.9 ** (2 / 6)) * X[:2, 0].mean(0))


def test_invalid_arguments_raise():
    steps = jaxbn.init_steps(3, 5)[1]
    with pytest.raises(TypeError, match=r"StepState, got State.*init_steps"):
        jaxbn.batch_norm_step(*jaxbn.init(3), X[:, 0], 0, training=True)
    with pytest.raises(ValueError, match="step must be at least 0"):
        jaxbn.batch_norm_step(PARAMS, steps, X[:, 0], -1, training=True)
    with pytest.raises(ValueError, match="one value per channel"):
        jaxbn.batch_norm_step(PARAMS, steps, X[:1, 0], 0, training=True)
    with pytest.raises(ValueError, match=r"one sequence.*larger batch"):
        LSTM.apply(VARIABLES, X[:1], False, mutable="batch_stats")
    with pytest.raises(ValueError, match=r"resets must have the shape.*\(6, 5\), got \(6,\)"):
        LSTM.apply(VARIABLES, X, True, resets=LENGTHS)
    with pytest.raises(ValueError, match="seq_lengths must be from 0 to the 5"):
        LSTM.apply(VARIABLES, X, True, seq_lengths=LENGTHS + 1)


LSTM = jaxbn.linen.LSTM(4, max_steps=8, min_count=3, bias_init=nn.initializers.normal(1))
VARIABLES = jax.jit(lambda: LSTM.init(KEY, X[:1], False))()


def run_reference_lstm(params, x, lengths, resets):
    """Returns the carry, the outputs, and the batch moments used for each (norm, step)."""
    params = jax.tree.map(reference.to_float64, params)
    x, (c, h), steps = reference.to_float64(x), np.zeros((2, len(x), 4)), np.zeros(len(x), int)
    outputs, batch_moments = np.zeros((*x.shape[:2], 4)), collections.defaultdict(list)

    def normalize_values(name, v, perturbation=0):
        for step in steps[active]:
            batch_moments[name, step].append((v.mean(0), v.var(0), 1 - 1 / len(v)))
        x_hat = np.minimum(1, v.var(0) / 1e-5) * (
            (v - v.mean(0)) / np.sqrt(v.var(0) + 1e-5) + perturbation
        )
        return params[name]["scale"] * x_hat + params[name].get("bias", 0)

    for t in range(x.shape[1]):
        active = lengths > t
        c[active & resets[:, t]] = h[active & resets[:, t]] = steps[active & resets[:, t]] = 0
        gates = (
            normalize_values("input_norm", x[active, t] @ params["input_kernel"]) + params["bias"]
        )
        gates += normalize_values("hidden_norm", h[active] @ params["hidden_kernel"])
        i, f, g, o = np.split(gates, 4, -1)
        c[active] = c[active] / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
        outputs[active, t] = h[active] = np.tanh(
            normalize_values("cell_norm", c[active], PERTURBATION[active])
        ) / (1 + np.exp(-o))
        steps += active
    return (c, h, steps[:, None]), outputs, batch_moments


@jax.jit
def run_train_step(x, lengths=None, resets=None):
    def compute_loss(params):
        options = {"seq_lengths": lengths, "resets": resets, "return_carry": True}
        variables = VARIABLES | {"params": params}
        (carry, y), updates = LSTM.apply(variables, x, False, mutable="batch_stats", **options)
        return jnp.sin(10 * y).sum() + carry[0].sum(), (carry, y[:, :5], updates)

    return jax.grad(compute_loss, has_aux=True)(VARIABLES["params"])


PERTURBATION, NO_RESETS, RESETS = (
    get_perturbation((6, 4)),
    np.zeros((6, 5), bool),
    np.asarray(X[..., 0] > 1.3),
)


@pytest.mark.parametrize(
    ("x", "resets"),
    [
        (X, NO_RESETS),
        (X.at[:4, :3].set(0), NO_RESETS),
        (X.at[:, :2].set(1), NO_RESETS),
        (X, RESETS),
    ],
    ids=["distinct", "duplicates", "common prefix", "resets"],
)
def test_lstm_outputs_statistics_and_gradient_match_reference(x, resets):
    gradients, (carry, y, updates) = jax.device_get(run_train_step(x, LENGTHS, resets))
    params = VARIABLES["params"]
    *expected, batch_moments = run_reference_lstm(params, x, LENGTHS, resets)
    assert_trees_close((carry, y), expected, 1e-4)
    assert_trees_close(params["cell_norm"]["scale"], 0.1)
    for (name, step), batches in batch_moments.items():
        row = {key: value[step] for key, value in updates["batch_stats"][name].items()}
        mean, var, degrees_of_freedom = map(sum, zip(*batches, strict=True))
        expected = {
            "count": len(batches),
            "mean": mean / len(batches),
            "var": var / degrees_of_freedom,
        }
        assert_trees_close(row, expected, 1e-4, floor=1e-3)

    direction = jax.tree.map(lambda p: reference.to_float64(sample_normal(p.shape, p.size)), params)

    def compute_loss(step_size):
        shifted_params = jax.tree.map(
            lambda p, d: reference.to_float64(p) + step_size * d, params, direction
        )
        (c, *_), y, _ = run_reference_lstm(shifted_params, x, LENGTHS, resets)
        return np.sin(10 * y).sum() + c.sum()

    directional_derivative = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradients, direction)))
    assert_trees_close(
        directional_derivative, (compute_loss(1e-7) - compute_loss(-1e-7)) / 2e-7, 1e-3
    )


def test_extra_non_finite_padding_does_not_change_results():
    padded = np.pad(
        np.where(VALID[..., None], X, np.inf), [(0, 0), (0, 6), (0, 0)], constant_values=np.nan
    )
    resets = np.pad(RESETS | ~VALID, [(0, 0), (0, 6)], constant_values=True)
    assert_trees_close(run_train_step(padded, LENGTHS, resets), run_train_step(X, LENGTHS, RESETS))


@pytest.mark.parametrize("prefix_ids", [[0] * 37, [1] + [0] * 36, [0, 1] * 18 + [2]])
def test_gradient_is_bounded_over_a_long_common_prefix(prefix_ids):
    x, prefixes = np.array(sample_normal((37, 120, 3))), np.array(sample_normal((3, 100, 3), 1))
    prefixes[0] = 0
    x[:, :100] = prefixes[prefix_ids]
    gradients = jax.device_get(run_train_step(x)[0])
    assert max(abs(gradient).max() for gradient in jax.tree.leaves(gradients)) < 1e5


def test_exports_for_any_batch_and_length():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, time, 3"), jnp.float32)
    exported = jax.export.export(jax.jit(lambda x: LSTM.apply(VARIABLES, x, True)))(x)
    assert_trees_close(exported.call(X), LSTM.apply(VARIABLES, X, True))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint32])
def test_step_accepts_any_integer_dtype(dtype):
    def run_step(step):
        _, state = jaxbn.batch_norm_step(
            PARAMS, jaxbn.init_steps(3, 300)[1], X, step, training=True
        )
        return state, jaxbn.batch_norm_step(PARAMS, state, X, step + step // 10, training=False)[0]

    assert_trees_equal(run_step(dtype(100)), run_step(100))


def test_inference_on_one_sequence_equals_its_result_in_a_batch():
    variables = VARIABLES | run_train_step(X, LENGTHS, NO_RESETS)[1][2]
    batched = LSTM.apply(variables, X, True, seq_lengths=LENGTHS)
    assert_trees_close(LSTM.apply(variables, X[2, :4], True), batched[2, :4])
    assert np.isfinite(LSTM.apply(variables, sample_normal((1, 20, 3)), True)).all()


def test_reverse_keep_order_and_time_major():
    def run_inference(x, **options):
        return LSTM.apply(VARIABLES, x, True, **options)

    y = run_inference(X, seq_lengths=LENGTHS, reverse=True, keep_order=True)
    assert_trees_close(y[2, :4], run_inference(X[2, 3::-1])[::-1])
    assert_trees_close(
        run_inference(X.swapaxes(0, 1), time_major=True).swapaxes(0, 1), run_inference(X)
    )


def test_bidirectional_and_half_precision():
    bidirectional = nn.Bidirectional(
        *(jaxbn.linen.LSTM(4, 5, False, dtype=jnp.bfloat16) for _ in range(2))
    )
    y, _ = jax.eval_shape(lambda: bidirectional.init_with_output(KEY, X, seq_lengths=LENGTHS))
    assert (y.shape, y.dtype) == ((6, 5, 8), jnp.bfloat16)
    bidirectional = nnx.Bidirectional(
        *(jaxbn.nnx.LSTM(3, 4, max_steps=5, rngs=nnx.Rngs(0)) for _ in range(2))
    )
    assert nnx.eval_shape(
        lambda bidirectional: bidirectional(X, seq_lengths=LENGTHS), bidirectional
    ).shape == (6, 5, 8)


def test_nnx_equals_linen_and_both_reestimate():
    lstm = jaxbn.nnx.LSTM(3, 4, max_steps=8, min_count=3, rngs=nnx.Rngs(0))
    nnx.update(lstm, VARIABLES["params"])
    _, (_, y, updates) = run_train_step(X, LENGTHS, NO_RESETS)
    assert_trees_close(lstm(X, seq_lengths=LENGTHS), y)
    assert_trees_close(nnx.state(lstm, nnx.BatchStat), updates)

    lstm(9 * np.asarray(X), seq_lengths=LENGTHS)
    jaxbn.nnx.reestimate(lstm, [X], seq_lengths=LENGTHS)
    assert_trees_close(nnx.state(lstm, nnx.BatchStat), updates)
    options = {"seq_lengths": LENGTHS, "use_running_average": True}
    assert_trees_close(
        jaxbn.linen.reestimate(LSTM, VARIABLES, [X], **options)["batch_stats"], updates
    )


@pytest.mark.parametrize("via_constructor", [True, False])
def test_nnx_forwards_resets_and_rnn_flags_as_linen_does(via_constructor):
    flags = dict.fromkeys(["time_major", "reverse", "keep_order", "return_carry"], True)
    constructor_flags, call_flags = (flags, {}) if via_constructor else ({}, flags)
    lstm = jaxbn.nnx.LSTM(3, 4, max_steps=8, min_count=3, rngs=nnx.Rngs(0), **constructor_flags)
    nnx.update(lstm, VARIABLES["params"])
    x, options = X.swapaxes(0, 1), {"seq_lengths": LENGTHS, "resets": RESETS.T}
    expected = LSTM.apply(VARIABLES, x, True, **options, **flags)
    assert_trees_close(lstm(x, True, **options, **call_flags), expected)


def test_lstm_across_devices():
    x, lengths = sample_normal((8, 5, 3)).at[::2, :2].set(0), np.arange(8) % 6
    mesh = jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))

    def apply_lstm(params, x, lengths, axis_name=None):
        lstm, variables = LSTM.clone(axis_name=axis_name), VARIABLES | {"params": params}
        options = {"seq_lengths": lengths, "resets": x[..., 0] > 0.5}
        return lstm.apply(variables, x, False, mutable="batch_stats", **options)

    def compute_vjp(apply_lstm, x, lengths):
        y, pullback, state = jax.vjp(
            lambda p: apply_lstm(p, x, lengths), VARIABLES["params"], has_aux=True
        )
        return y, state, pullback(y)

    batch_spec = jax.P("data")
    specs = {"in_specs": (jax.P(), batch_spec, batch_spec), "out_specs": (batch_spec, jax.P())}
    mapped = jax.shard_map(lambda *args: apply_lstm(*args, "data"), mesh=mesh, **specs)
    compute_vjp = jax.jit(compute_vjp, static_argnums=0)
    expected = compute_vjp(apply_lstm, x, lengths)
    with jax.set_mesh(mesh):
        for apply_fn in (mapped, apply_lstm):
            assert_trees_close(
                compute_vjp(apply_fn, *jax.device_put((x, lengths), batch_spec)), expected, 1e-3
            )


def test_program_size_is_independent_of_sequence_length():
    programs = [
        run_train_step.lower(jnp.ones((6, steps, 3)), LENGTHS).as_text() for steps in (10, 1000)
    ]
    assert programs[0].count("\n") == programs[1].count("\n")


@partial(jax.jit, static_argnames="training")
def run_chunk(variables, x, lengths, carry, training=False, **options):
    options |= {"seq_lengths": lengths, "initial_carry": carry, "return_carry": True}
    (carry, y), updates = LSTM.apply(variables, x, not training, mutable="batch_stats", **options)
    return variables | updates, carry, y


# A start token, and steps past `max_steps`.
LONG, LONG_LENGTHS = np.array(sample_normal((6, 12, 3), 3)), np.array([12, 2, 12, 5, 0, 9])
LONG[:, 0] = 1
ZERO_CARRY = LSTM.initialize_carry(None, (6, 3))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("chunk_size", [1, 4])
def test_chunks_equal_the_whole_sequence(chunk_size, training):
    trained = run_chunk(VARIABLES, LONG[::-1], LONG_LENGTHS, ZERO_CARRY, True)[0]
    variables, carry, outputs = trained, ZERO_CARRY, []
    for start in range(0, 12, chunk_size):
        lengths = np.clip(LONG_LENGTHS - start, 0, chunk_size)
        variables, carry, y = run_chunk(
            variables, LONG[:, start : start + chunk_size], lengths, carry, training
        )
        outputs.append(y)
    unchunked = run_chunk(trained, LONG, LONG_LENGTHS, ZERO_CARRY, training)
    assert_trees_close((carry, np.concatenate(outputs, 1)), unchunked[1:], 1e-4)
    # The last row is excluded: it pools the late steps, and counts each chunk as one batch.
    assert_trees_close(
        *(
            jax.tree.map(lambda a: np.asarray(a)[:7], v["batch_stats"])
            for v in (variables, unchunked[0])
        ),
        1e-4,
    )
    assert_trees_equal(carry.step[:, 0], np.int32(LONG_LENGTHS))


def test_last_row_update_is_weighted_by_count():
    converged_stats = jax.tree.map(
        lambda a: a + 1e4 if a.ndim == 1 else a, VARIABLES["batch_stats"]
    )
    variables = VARIABLES | {"batch_stats": converged_stats}
    projected = LONG @ np.asarray(VARIABLES["params"]["input_kernel"])
    for lengths, weight in [(LONG_LENGTHS, 2), (np.array([8, 8, 1, 1, 1, 1]), 1 / 3)]:
        late = projected[:, 7:][np.arange(7, 12) < lengths[:, None]]
        new_state = run_chunk(variables, LONG, lengths, ZERO_CARRY, True)[0]["batch_stats"][
            "input_norm"
        ]
        assert_trees_close(new_state["mean"][7], (1 - 0.9**weight) * late.mean(0))


def test_single_active_sequence_uses_the_running_statistics():
    variables = run_chunk(VARIABLES, LONG[::-1], LONG_LENGTHS, ZERO_CARRY, True)[0]
    lengths = np.int64([12, 0, 0, 0, 0, 0])
    new_state, _, y = run_chunk(variables, LONG, lengths, ZERO_CARRY, True)
    assert_trees_close(y, run_chunk(variables, LONG, lengths, ZERO_CARRY)[2], 1e-2)
    assert_trees_equal(new_state, variables)


@pytest.mark.parametrize("training", [True, False])
def test_resets_equal_restarting_the_carry_between_chunks(training):
    variables, full_lengths = (
        run_chunk(VARIABLES, LONG, np.full(6, 12), ZERO_CARRY, True)[0],
        np.full(6, 4),
    )
    _, carry, first = run_chunk(variables, LONG[:, :4], full_lengths, ZERO_CARRY, training)
    assert_trees_equal(serialization.from_bytes(ZERO_CARRY, serialization.to_bytes(carry)), carry)
    is_reset = np.arange(6)[:, None] < 3
    reset_carry = jax.tree.map(
        lambda a: jnp.where(is_reset, 0, a), pickle.loads(pickle.dumps(carry))
    )
    restarted = run_chunk(variables, LONG[:, :4], full_lengths, reset_carry, training)
    resets = is_reset & (np.arange(4) == 0)
    assert_trees_close(
        run_chunk(variables, LONG[:, :4], full_lengths, carry, training, resets=resets), restarted
    )
    assert_trees_equal(restarted[1].step, np.int32(np.where(is_reset, 4, 8)))
    if not training:
        continued = run_chunk(variables, LONG[:, :4], full_lengths, carry)[2]
        assert_trees_close(restarted[2], np.where(is_reset[..., None], first, continued))
        pair, carry_at_step_0 = tuple(carry), jaxbn.Carry(*carry, ZERO_CARRY.step)
        assert_trees_close(
            *(
                run_chunk(variables, LONG[:, :4], full_lengths, initial_carry)[2]
                for initial_carry in (pair, carry_at_step_0)
            )
        )


@pytest.mark.usefixtures("x64")
def test_jvp_and_vjp_match_finite_differences():
    """Two sequences have a common prefix, the initial states are equal, and one is longest."""
    variables = jax.tree.map(reference.to_float64, VARIABLES)
    x = np.array(sample_normal((6, 6, 3), dtype=float))
    x[1, :3] = x[0, :3]
    point = x, np.zeros((2, 4)), variables["params"]

    @jax.jit
    def compute_loss(x, w, params):
        carry = jnp.zeros((6, 4)), sample_normal((6, 2), dtype=float) @ w
        lengths = np.array([6, 4, 4, 3, 4, 2])
        _, _, y = run_chunk(variables | {"params": params}, x, lengths, carry, True)
        return jnp.sin(9 * y).sum()

    gradients, compute_jvp = (
        jax.jit(jax.grad(compute_loss, (0, 1, 2)))(*point),
        jax.jit(partial(jax.jvp, compute_loss)),
    )
    for argument_index in range(3):
        direction = tuple(
            jax.tree.map(
                lambda a, is_selected=i == argument_index: (
                    is_selected * np.asarray(sample_normal(a.shape, 5, dtype=float))
                ),
                part,
            )
            for i, part in enumerate(point)
        )
        forward_value, backward_value = (
            compute_loss(*jax.tree.map(lambda a, d, h=h: a + h * d, point, direction))
            for h in (1e-9, -1e-9)
        )
        reverse = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradients, direction)))
        assert_trees_close(
            (reverse, compute_jvp(point, direction)[1]),
            [(forward_value - backward_value) / 2e-9] * 2,
            1e-4,
        )


@pytest.mark.usefixtures("x64")
def test_second_derivatives_match_finite_differences():
    variables = jax.tree.map(reference.to_float64, VARIABLES)
    x = sample_normal((3, 3, 3), dtype=float)

    @jax.jit
    def compute_gradient_and_jvp(step_size):
        def compute_loss(params):
            return jnp.sin(
                9 * LSTM.apply(variables | {"params": params}, x, False, mutable=True)[0]
            ).sum()

        def compute_gradient(step_size):
            return jax.grad(compute_loss)(
                jax.tree.map(
                    lambda p: p + step_size * sample_normal(p.shape, dtype=float),
                    variables["params"],
                )
            )

        return jax.jvp(compute_gradient, (step_size,), (1.0,))

    (forward_value, _), (backward_value, _), (_, directional_derivative) = jax.device_get(
        [compute_gradient_and_jvp(step_size) for step_size in (1e-7, -1e-7, 0.0)]
    )
    assert_trees_close(
        directional_derivative,
        jax.tree.map(lambda a, b: (a - b) / 2e-7, forward_value, backward_value),
        1e-4,
    )


@pytest.mark.parametrize("distinct_count", [0, 1])
def test_custom_cell_gradient_is_bounded_over_a_common_prefix(distinct_count):
    x = np.array(sample_normal((120, 8, 3)))
    x[:100, distinct_count:] = 0
    params, state = jaxbn.init_steps(3, 1)
    assert abs(compute_cell_gradient(sample_normal((3, 3)), params, state, x)).max() < 1e3


@jax.jit
@jax.grad
def compute_cell_gradient(kernel, params, state, x):
    def apply_cell(h, x):
        y, _ = jaxbn.batch_norm_step(params, state, h @ kernel + x, 0, training=True)
        return jnp.tanh(y), None

    return (jax.lax.scan(apply_cell, jnp.zeros((8, 3)), x)[0] * x[-1]).sum()


def test_invalid_row_is_reinitialized_from_the_batch():
    state = jaxbn.StepState(jnp.full((1, 3), np.nan), jnp.full((1, 3), -1.0), jnp.full(1, 999.0))
    new_state = jaxbn.batch_norm_step(PARAMS, state, X[:, 0], 0, training=True)[1]
    assert_trees_close(
        (new_state.mean[0], new_state.var[0]), (X[:, 0].mean(0), X[:, 0].var(0, ddof=1))
    )


def test_a_custom_cell_is_reestimated():
    def apply_fn(_, state, x):
        return scan_steps(state, x, VALID, training=True)[::-1]

    initial_state = jaxbn.init_steps(3, 7)[1]
    assert_trees_close(
        jaxbn.reestimate(apply_fn, None, initial_state, [X]), apply_fn(None, initial_state, X)[1]
    )


def test_eager_calls_compile_once_and_the_module_pickles(caplog):
    lstm = jaxbn.nnx.LSTM(3, 4, max_steps=5, use_running_average=True, rngs=nnx.Rngs(0))
    y = lstm(X)
    with jax.log_compiles():
        assert_trees_equal(pickle.loads(pickle.dumps(lstm))(X), y)
    assert "Compiling" not in caplog.text


def test_partitioned_initializers():
    names, init = (None, "model"), nn.initializers.lecun_normal()
    lstm = jaxbn.linen.LSTM(4, 5, True, kernel_init=nn.with_partitioning(init, names))
    assert jax.eval_shape(lstm.init, KEY, X)["params"]["input_kernel"].names == names
    with jax.set_mesh(
        jax.make_mesh((4,), ("model",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    ):
        lstm = jaxbn.nnx.LSTM(
            3, 4, max_steps=5, kernel_init=nnx.with_partitioning(init, names), rngs=nnx.Rngs(0)
        )
    assert lstm.input_kernel[...].sharding.spec == jax.P(*names)


def test_nan_in_the_carry_of_an_empty_sequence_is_ignored():
    @jax.jit
    @jax.value_and_grad
    def compute_loss(params, fill_value):
        c = jnp.where(LENGTHS[:, None] > 0, sample_normal((6, 4)), fill_value)
        return run_chunk(VARIABLES | {"params": params}, X, LENGTHS, (c, c), True)[2].std()

    assert_trees_equal(
        compute_loss(VARIABLES["params"], np.nan), compute_loss(VARIABLES["params"], 0.0)
    )


def test_using_the_lstm_as_a_cell_raises():
    with pytest.raises(TypeError, match="LSTM is not a cell"):
        nn.RNN(LSTM).init(KEY, X)
    with pytest.raises(TypeError, match="LSTM is not a cell"):
        nnx.RNN(jaxbn.nnx.LSTM(3, 4, max_steps=5, rngs=nnx.Rngs(0)))(X)
    with pytest.raises(ValueError, match="one step needs a time axis"):
        LSTM.apply(VARIABLES, X[:, 0], True, initial_carry=ZERO_CARRY)


def test_default_momentum_tracks_a_drifting_mean():
    def update_state(state, mean):
        return jaxbn.batch_norm_step(PARAMS, state, mean + X[:, 0], 0, training=True)[1], None

    state, _ = jax.lax.scan(update_state, jaxbn.init_steps(3, 1)[1], jnp.arange(-300, 1) / 50)
    # Momentum 0.9 lags by 9 steps, where 0.99 would lag by 99.
    assert_trees_close(state.mean[0], X[:, 0].mean(0) - 9 / 50)
