"""Recurrent networks: LSTMs without batch norm, with shared statistics and with per-step ones.

By default it classifies images read pixel by pixel. With --text it predicts each next character,
and then generates lines, one character per call. With --prompt, all lines have the same prefix,
and the held-out loss is that of the first character after it.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import flax.core
import flax.linen as nn
import jax
import numpy as np
import optax
from jax import Array
from tqdm import tqdm

import jaxbn

from . import InputError, _images, _report, _text, _training
from ._training import Examples

LEARNING_RATE = 5e-3
MODES = "Training mode", "Moving averages", "Algorithm 2"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, help="a file with one sequence per line")
    parser.add_argument(
        "--prompt",
        type=_training.make_positive_parser(int),
        help="length of a token prefix common to all lines",
    )
    parser.add_argument(
        "--batch", type=_training.make_positive_parser(int), default=64, help="default: 64"
    )
    _images.add_arguments(parser, "digits")
    _training.add_arguments(parser, "400, or 3,000 on text")


class Network(nn.Module):
    class_count: int
    features: int
    max_steps: int | None  # None selects Flax's LSTM, without normalization.
    step_bias_count: int = 0  # The number of time steps with a learned bias on the logits.

    def setup(self) -> None:
        self.embed, self.head = nn.Embed(self.class_count, 16), nn.Dense(self.class_count)
        self.lstm: Any = (
            nn.RNN(nn.OptimizedLSTMCell(self.features))
            if self.max_steps is None
            else jaxbn.linen.LSTM(self.features, self.max_steps)
        )
        if self.step_bias_count:
            self.step_bias = self.param(
                "by_step", nn.initializers.zeros, (self.step_bias_count, self.class_count)
            )

    def __call__(self, batch: Examples, train: bool = False) -> Array:
        """Returns logits per example, or per time step if `batch.y` has a time axis."""
        mode = {} if self.max_steps is None else {"use_running_average": not train}
        if batch.y.ndim == 1:
            return self.head(self.lstm(batch.x.reshape(len(batch.x), -1, 1), **mode)[:, -1])
        lengths = batch.y.shape[1] - (batch.y[:, ::-1] >= 0).argmax(1)
        logits = self.head(self.lstm(self.embed(batch.x), seq_lengths=lengths, **mode))
        return logits + self.step_bias if self.step_bias_count else logits

    def predict_next_token(self, carry: jaxbn.Carry, tokens: Array) -> tuple[jaxbn.Carry, Array]:
        bias = self.step_bias[carry.step[:, 0]] if self.step_bias_count else 0
        carry, h = self.lstm(
            self.embed(tokens[:, None]), True, initial_carry=carry, return_carry=True
        )
        return carry, self.head(h[:, 0]) + bias


def generate_lines(
    model: Network, variables: Any, alphabet: str, line_count: int = 20
) -> list[str]:
    """Samples lines up to the end token 0, or `model.max_steps` characters."""

    def sample_token(
        scan_carry: tuple[jaxbn.Carry, Array], key: Array
    ) -> tuple[tuple[jaxbn.Carry, Array], Array]:
        carry, logits = cast(Any, model.apply(variables, *scan_carry, method="predict_next_token"))
        tokens = jax.random.categorical(key, logits)
        return (carry, tokens), tokens

    carry = jaxbn.linen.LSTM(model.features, 1).initialize_carry(None, (line_count, 1))
    keys = jax.random.split(jax.random.key(0), cast(int, model.max_steps))
    _, tokens = jax.lax.scan(sample_token, (carry, jax.numpy.zeros(line_count, int)), keys)
    return [
        "".join(alphabet[cast(int, token_id) - 1] for token_id in itertools.takewhile(bool, line))
        for line in tokens.T.tolist()
    ]


def create_optimizer(learning_rate: float) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(learning_rate))


def prepend_prompt(data: Examples, length: int) -> Examples:
    """Prepends the same `length` tokens to every line, with `PADDING` as their labels."""
    prompt = np.broadcast_to(np.arange(length) % 2 + 1, (len(data.x), length))
    return Examples(
        np.hstack([prompt, data.x]), np.hstack([np.full_like(prompt, _text.PADDING), data.y])
    )


class TrainingRun(NamedTuple):
    loss_by_step: dict[int, float]  # The held-out loss at inference, by step.
    final_losses: list[float]  # The final held-out loss in each of `MODES`.
    variables: Any


def train_seeds(
    model: Network,
    data: Examples,
    held_out: Examples,
    args: argparse.Namespace,
    steps: int,
    progress: tqdm,
) -> Iterator[TrainingRun]:
    """Trains and evaluates `model` once per seed."""

    def loss_fn(params: Any, state: Any, batch: Examples, _: Array) -> Any:
        logits, state = model.apply({"params": params, **state}, batch, True, mutable="batch_stats")
        return _training.compute_cross_entropy(logits, batch.y), state

    # Training mode needs full batches, so all modes drop the same remainder.
    batch_size = min(args.batch, len(held_out.y))
    batches = Examples(
        *(
            array[len(array) % batch_size :].reshape(-1, batch_size, *array.shape[1:])
            for array in held_out
        )
    )

    @partial(jax.jit, static_argnums=1)
    def evaluate_loss(variables: Any, training: bool) -> Array:
        logits = jax.lax.map(
            lambda batch: model.apply(variables, batch, training, mutable="batch_stats")[0], batches
        )
        # With a prompt, only the first prediction after it is scored.
        scored_positions = np.s_[:, :, args.prompt] if args.prompt else np.s_[:]
        return _training.compute_cross_entropy(
            logits[scored_positions], batches.y[scored_positions]
        )

    trainer, init = _training.Trainer(loss_fn, create_optimizer, args.batch), jax.jit(model.init)
    options = {"learning_rate": LEARNING_RATE, "steps": steps, "interval": max(1, steps // 20)}
    for seed in range(args.seeds):
        variables, loss_by_step = init(jax.random.key(seed), Examples(data.x[:1], data.y[:1])), {}
        state, params = flax.core.pop(variables, "params")
        initial_variables = params, state
        for step, (params, state) in trainer.iter_checkpoints(
            initial_variables, data, seed=seed, progress=progress, **options
        ):
            variables = {"params": params, **state}
            loss_by_step[step] = float(evaluate_loss(variables, False))
        final_losses = [float(evaluate_loss(variables, True)), loss_by_step[steps]]
        if model.max_steps is not None:
            batch_iterators = (_training.iter_batches(array, 1000) for array in data)
            variables = jaxbn.linen.reestimate(model, variables, map(Examples, *batch_iterators))
        yield TrainingRun(
            loss_by_step, [*final_losses, float(evaluate_loss(variables, False))], variables
        )


def create_variants(
    network_fn: Callable[..., Network], length: int, include_step_bias: bool
) -> dict[str, Network]:
    variants = {
        "Plain LSTM": network_fn(None),
        "Shared statistics": network_fn(1),
        "Per-step statistics": network_fn(length),
    }
    if include_step_bias:  # Subtracting the per-step mean hides the time step's index.
        variants["Per-step, with a bias for each step"] = network_fn(length, length)
    return variants


def run_command(args: argparse.Namespace) -> _report.ExperimentOutput:
    alphabet = ""
    if args.text:
        name, (data, held_out, alphabet) = args.text.stem, _text.load_text_dataset(args.text)
    else:
        name, data, held_out = _images.load_dataset(args)
    if args.prompt:
        if not args.text:
            raise InputError("--prompt requires --text, because it prepends tokens to each line")
        name = f"{name}-prompt"
        data, held_out = prepend_prompt(data, args.prompt), prepend_prompt(held_out, args.prompt)
    steps, features = args.steps or (3_000 if args.text else 400), 64 if args.text else 32
    class_count = int(max(data.y.max(), held_out.y.max())) + 1
    variants = create_variants(
        partial(Network, class_count, features), data.x[0].size, bool(args.text) and not args.prompt
    )
    with _training.create_progress_bar(len(variants) * args.seeds * steps) as progress:
        runs = {
            variant: list(train_seeds(model, data, held_out, args, steps, progress))
            for variant, model in variants.items()
        }

    losses = {
        variant: np.array([[*run.loss_by_step.values()] for run in runs[variant]])
        for variant in variants
    }
    final_losses = {
        variant: np.array([run.final_losses for run in runs[variant]]) for variant in variants
    }
    _report.print_mean_std_table(f"Held-out loss on {name}", MODES, final_losses, 3)
    per_step_run = runs["Per-step statistics"][0]
    results = {
        "dataset": name,
        "checked_at": list(per_step_run.loss_by_step),
        "loss": losses,
        "modes": MODES,
        "final_loss": final_losses,
        "cell_statistics": per_step_run.variables["batch_stats"]["lstm"]["cell_norm"],
    }
    if args.text and not args.prompt:
        *_, last_variant = variants
        results["generated"] = generate_lines(
            variants[last_variant], runs[last_variant][0].variables, alphabet
        )
        print("\nGenerated:", ", ".join(results["generated"]))
    return _report.ExperimentOutput(
        _report.make_file_stem("recurrent", name), results, plot_results(results)
    )


def plot_results(results: dict[str, Any]) -> Any:
    figure, (loss_axes, *statistic_axes) = _report.create_subplots(
        f"LSTMs on {results['dataset']}",
        "Held-out loss, with moving averages",
        "Mean of 8 cells",
        "Variance of 8 cells",
    )
    _report.plot_curves(
        loss_axes, results["checked_at"], results["loss"], xlabel="Step", ylabel="Nats"
    )
    low, high = loss_axes.get_ylim()
    loss_axes.set_ylim(low, high + 0.3 * (high - low))  # Space for the legend.
    statistics = results["cell_statistics"]
    observed_steps = np.flatnonzero(statistics["count"])
    for axes, name in zip(statistic_axes, ("mean", "var"), strict=True):
        axes.plot(
            observed_steps,
            statistics[name][observed_steps, :8],
            color=_report.COLORS[2],
            linewidth=1,
        )
        axes.set_xlabel("Time step")
    return figure
