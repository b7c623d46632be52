"""After training, inference on the training data agrees with training mode."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxbn

BATCH_SIZE, SEQUENCE_LENGTH, TRAIN_STEPS = 32, 20, 100


class Network(nn.Module):
    @nn.compact
    def __call__(self, x, lengths, resets, train):
        forward, backward, top = (
            jaxbn.linen.LSTM(6, n, not train) for n in (14, SEQUENCE_LENGTH, SEQUENCE_LENGTH)
        )
        x = nn.Bidirectional(forward, backward)(x, seq_lengths=lengths)
        return nn.Dense(1)(top(x, seq_lengths=lengths, resets=resets))[..., 0]


@jax.jit
def train_and_evaluate(batches):
    """Returns each batch's loss in training mode and at inference, before that batch's update."""
    learning_rate = optax.linear_schedule(0.01, 0, 30, transition_begin=40)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(learning_rate))

    def compute_loss(params, state, batch, train):
        *inputs, target, loss_mask = batch
        y, state = Network().apply(
            state | {"params": params}, *inputs, train, mutable="batch_stats"
        )
        return ((y - target) ** 2).mean(where=loss_mask), state

    def run_train_step(carry, batch):
        params, state, optimizer_state = carry
        inference_loss, _ = compute_loss(params, state, batch, False)
        (training_loss, state), gradients = jax.value_and_grad(compute_loss, has_aux=True)(
            params, state, batch, True
        )
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        return (optax.apply_updates(params, updates), state, optimizer_state), (
            training_loss,
            inference_loss,
        )

    state = Network().init(jax.random.key(0), *(part[0] for part in batches[:3]), False)
    params = state.pop("params")
    return jax.lax.scan(run_train_step, (params, state, optimizer.init(params)), batches)[1]


@pytest.mark.parametrize("dataset", ["prompt", "blank border", "ragged", "sparse", "resets"])
def test_lstm_inference_loss_matches_training_loss(dataset):
    """A bidirectional LSTM under a third LSTM learns to output the previous input."""
    rng, times = np.random.default_rng(0), np.arange(SEQUENCE_LENGTH)[:, None]
    x = rng.normal(size=(TRAIN_STEPS, BATCH_SIZE, SEQUENCE_LENGTH, 3))
    lengths, resets = np.full(x.shape[:2], SEQUENCE_LENGTH), np.zeros(x.shape[:3], bool)
    first_scored_step = 0
    match dataset:
        case "prompt":
            x[:, :, :8] = x[0, 0, :8]
        case "blank border":
            x *= times >= rng.binomial(12, 0.5, (TRAIN_STEPS, BATCH_SIZE, 1, 1))
            # Earlier steps have too few distinct sequences to estimate statistics from.
            first_scored_step = 6
        case "ragged":
            lengths = np.minimum(SEQUENCE_LENGTH, 2 + rng.geometric(0.15, lengths.shape))
        case "sparse":
            x = 4.0 * (x > 1.5)
        case "resets":
            resets = rng.random(resets.shape) < 0.1
    target = np.roll(x[..., 0], 1, -1) * ((times[:, 0] > 0) & ~resets)
    loss_mask = (times[:, 0] < lengths[..., None]) & (times[:, 0] >= first_scored_step)
    training_loss, inference_loss = train_and_evaluate((x, lengths, resets, target, loss_mask))
    loss_reduction = training_loss[0] - training_loss[-20:].mean()
    assert loss_reduction > 0.4 * training_loss[0]
    assert inference_loss[-20:].mean() - training_loss[-20:].mean() < 0.05 * loss_reduction
    assert (inference_loss[1:10] < 1.1 * training_loss[1:10]).all()


class ValueNetwork(nn.Module):
    @nn.compact
    def __call__(self, position, train=False):
        x = jax.nn.one_hot(position, 5)
        for _ in range(2):
            x = nn.relu(jaxbn.linen.OnlineNorm(not train)(nn.Dense(16)(x)))
        return nn.Dense(1)(x)[..., 0]


def test_streaming_td_learning_converges_for_every_seed():
    """TD(0) on a 5-state random walk with reward 1 at the right end. Targets use inference."""

    def run_train_step(carry, move):
        variables, position = carry
        next_position = position + move
        is_terminal = (next_position < 0) | (next_position > 4)
        target = jnp.where(
            is_terminal, next_position > 4, ValueNetwork().apply(variables, next_position)
        )

        def compute_loss(params):
            value, state = ValueNetwork().apply(
                variables | {"params": params}, position, True, mutable="batch_stats"
            )
            return (value - target) ** 2 / 2, state

        gradients, state = jax.grad(compute_loss, has_aux=True)(variables["params"])
        params = jax.tree.map(lambda p, g: p - 0.003 * g, variables["params"], gradients)
        variables = {"params": params, **jaxbn.linen.observe_gradients(state, gradients)}
        return (variables, jnp.where(is_terminal, 2, next_position)), target

    def run_agent(key, moves):
        (variables, _), targets = jax.lax.scan(
            run_train_step, (ValueNetwork().init(key, 2), 2), moves
        )
        return ValueNetwork().apply(variables, np.arange(5)), targets

    moves = np.random.default_rng(0).choice([-1, 1], (8, 5000))
    values, targets = jax.jit(jax.vmap(run_agent))(jax.random.split(jax.random.key(0), 8), moves)
    assert abs(targets).max() < 20
    assert abs(values - np.arange(1, 6) / 6).mean(1).max() < 0.15
