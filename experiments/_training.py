"""The shared training loop: minibatch steps inside a jitted `scan`."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from tqdm import tqdm


class Examples(NamedTuple):
    x: Any
    y: Any


# loss_fn(params, state, batch, step) -> (loss, new state)
LossFn = Callable[[Any, Any, Examples, Array], tuple[Array, Any]]


def add_arguments(parser: argparse.ArgumentParser, default_steps_help: str) -> None:
    parser.add_argument(
        "--steps", type=make_positive_parser(int), help=f"default: {default_steps_help}"
    )
    parser.add_argument(
        "--seeds", type=make_positive_parser(int), default=3, help="runs per variant; default: 3"
    )


def make_positive_parser(number_type: Callable[[str], Any]) -> Callable[[str], Any]:
    """Returns an `argparse` type that accepts only finite, positive values of `number_type`."""

    def parse_positive(text: str) -> Any:
        text = text.replace(",", "") if number_type is int else text  # `--help` shows "8,000".
        if not 0 < number_type(text) < np.inf:
            raise argparse.ArgumentTypeError(f"must be positive, got {text}")
        return number_type(text)

    return parse_positive


class Trainer:
    """A training loop that compiles once for all seeds and learning rates."""

    def __init__(
        self,
        loss_fn: LossFn,
        optimizer_fn: Callable[[Any], optax.GradientTransformation],
        batch_size: int,
        observe_fn: Callable[[Any, Any], Any] | None = None,
        shuffle: bool = True,
    ) -> None:
        """`observe_fn(state, gradients)` returns the updated state after each step."""
        self.optimizer_fn, self.batch_size, self.shuffle = optimizer_fn, batch_size, shuffle

        @jax.jit
        def run_steps(
            carry: Any, data: Examples, indices: Array, step_indices: Array, learning_rate: float
        ) -> Any:
            def train_step(carry: Any, scan_inputs: Any) -> tuple[Any, None]:
                (params, state, optimizer_state), (indices, step_index) = carry, scan_inputs
                batch = Examples(data.x[indices], data.y[indices])
                gradients, state = jax.grad(loss_fn, has_aux=True)(params, state, batch, step_index)
                state = observe_fn(state, gradients) if observe_fn else state
                updates, optimizer_state = optimizer_fn(learning_rate).update(
                    gradients, optimizer_state, params
                )
                return (optax.apply_updates(params, updates), state, optimizer_state), None

            return jax.lax.scan(train_step, carry, (indices, step_indices))[0]

        self._run_steps = run_steps

    def iter_checkpoints(
        self,
        variables: tuple[Any, Any],
        data: Examples,
        *,
        seed: int,
        learning_rate: float,
        steps: int,
        interval: int,
        progress: tqdm,
    ) -> Iterator[tuple[int, tuple[Any, Any]]]:
        """Trains `(params, state)`, and yields `(step, (params, state))` every `interval` steps."""
        carry = *variables, self.optimizer_fn(learning_rate).init(variables[0])
        index_count = steps * self.batch_size
        indices = (
            sample_epoch_indices(len(data.y), index_count, seed)
            if self.shuffle
            else np.arange(index_count) % len(data.y)
        )
        indices = indices.reshape(steps, self.batch_size)
        data = jax.device_put(data)
        for start in range(0, steps, interval):
            step_indices = np.arange(start, min(start + interval, steps))
            carry = jax.block_until_ready(
                self._run_steps(carry, data, indices[step_indices], step_indices, learning_rate)
            )
            progress.update(len(step_indices))
            yield start + len(step_indices), carry[:2]

    def train_variables(
        self, variables: tuple[Any, Any], data: Examples, **options: Any
    ) -> tuple[Any, Any]:
        """Returns the last `(params, state)` of `iter_checkpoints`."""
        *_, (_, variables) = self.iter_checkpoints(variables, data, interval=250, **options)
        return variables


def sample_epoch_indices(example_count: int, length: int, seed: int) -> np.ndarray:
    """Returns `length` example indices, concatenated from independently shuffled epochs."""
    rng = np.random.default_rng(seed)
    epochs = [rng.permutation(example_count) for _ in range(length // example_count + 1)]
    return np.concatenate(epochs)[:length]


def create_progress_bar(steps: int) -> tqdm:
    return tqdm(total=steps, unit="step", unit_scale=True, leave=False, mininterval=0.5)


def compute_cross_entropy(logits: Array, labels: Array) -> Array:
    """Returns the mean cross-entropy. Negative labels are padding, and are excluded."""
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
    return losses.mean(where=labels >= 0)


def compute_accuracy(logits: Array, labels: Array) -> Array:
    """Returns the top-1 accuracy in percent."""
    return 100 * (logits.argmax(-1) == labels).mean()


def iter_batches(x: Any, batch_size: int) -> Iterator[Any]:
    return (x[start : start + batch_size] for start in range(0, len(x), batch_size))
