"""Learning from one example at a time, from scratch: online normalization and baselines.

A ReLU network and a deep sigmoid one train for one epoch of SGD with cosine decay. A method uses
the best of a few learning rates, chosen on held-out training images. In the drifting stream, the
contrast falls and the brightness rises linearly, and the test images have the final values.
"""

import argparse
import itertools
from functools import partial
from typing import Any, NamedTuple

import flax.core
import flax.linen as nn
import jax
import numpy as np
import optax
from jax import Array

import jaxbn

from . import _images, _report, _training
from ._training import Examples


class Variant(NamedTuple):
    norm: str | None
    batch_size: int


class RunMetrics(NamedTuple):
    validation_error: float
    test_error: float
    training_loss: float
    inference_loss: float


VARIANTS = {
    "Batch norm, 32": Variant("batch", 32),
    "None, 1": Variant(None, 1),
    "LayerNorm, 1": Variant("layer", 1),
    "Blend alone, 1": Variant("batch", 1),
    "Online, 1": Variant("online", 1),
    "Batch norm, 2": Variant("batch", 2),
    "LayerNorm, 2": Variant("layer", 2),
    "Online, 2": Variant("online", 2),
}
# The activation, the depth, and whether the inputs drift.
TASKS = {
    "3 ReLU layers": ("relu", 3, False),
    "6 sigmoid layers": ("sigmoid", 6, False),
    "3 ReLU layers, drifting": ("relu", 3, True),
}
WIDTH = 100
LEARNING_RATES = (0.001, 0.003, 0.01)  # Multiplied by the batch size.
MIN_STREAM_LENGTH = 8_000  # A small data set is repeated to this length.
RECENT_EXAMPLE_COUNT = 2_048  # Training and inference losses use the end of the stream.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _images.add_arguments(parser, "digits")
    _training.add_arguments(parser, "one epoch at batch 1, or 8,000 if that is more")


class Network(nn.Module):
    class_count: int
    activation: str
    depth: int
    norm: str | None

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        for _ in range(self.depth):
            x = nn.Dense(WIDTH, use_bias=self.norm in (None, "layer"))(x)
            match self.norm:
                case "batch":
                    x = jaxbn.linen.BatchNorm(not train)(x)
                case "online":
                    x = jaxbn.linen.OnlineNorm(not train)(x)
                case "layer":
                    x = nn.LayerNorm()(x)
            x = getattr(nn, self.activation)(x)
        return nn.Dense(self.class_count)(x)


def apply_drift(x: np.ndarray, drift_fraction: np.ndarray | float) -> np.ndarray:
    """Interpolates from `x` at `drift_fraction=0` to `x / 3 + 1` at `drift_fraction=1`."""
    return np.asarray(x * (1 - 2 / 3 * drift_fraction) + drift_fraction, np.float32)


def create_trainer(model: Network, batch_size: int, steps: int) -> _training.Trainer:
    def loss_fn(params: Any, state: Any, batch: Examples, _: Array) -> tuple[Array, Any]:
        logits, state = model.apply(
            {"params": params, **state}, batch.x, True, mutable=["batch_stats"]
        )
        return _training.compute_cross_entropy(logits, batch.y), state

    def optimizer_fn(rate: float) -> optax.GradientTransformation:
        return optax.sgd(optax.cosine_decay_schedule(rate, steps))

    observe_fn = jaxbn.linen.observe_gradients if model.norm == "online" else None
    return _training.Trainer(loss_fn, optimizer_fn, batch_size, observe_fn, shuffle=False)


def compute_mode_losses(
    model: Network, batch_size: int, variables: Any, data: Examples
) -> tuple[Array, Array]:
    """Returns `(training loss, inference loss)`. Each batch starts from the stored statistics."""
    x, y = (array[len(array) % batch_size :] for array in data)
    apply_training = jax.vmap(lambda x: model.apply(variables, x, True, mutable="batch_stats")[0])
    training_logits = apply_training(x.reshape(-1, batch_size, x.shape[-1])).reshape(len(y), -1)
    inference_logits: Any = model.apply(variables, x)
    return (
        _training.compute_cross_entropy(training_logits, y),
        _training.compute_cross_entropy(inference_logits, y),
    )


def run_command(args: argparse.Namespace) -> _report.ExperimentOutput:
    data = _images.load_dataset(args)
    train, test = (Examples(split.x.reshape(len(split.y), -1), split.y) for split in data[1:])
    validation_count = len(train.y) // 12
    validation, train = (
        Examples(train.x[split], train.y[split])
        for split in np.s_[:validation_count, validation_count:]
    )
    stream_length = args.steps or max(len(train.y), MIN_STREAM_LENGTH)

    def create_stream(seed: int, has_drift: bool) -> Examples:
        indices = _training.sample_epoch_indices(len(train.y), stream_length, seed)
        drift_fraction = np.linspace(0, has_drift, stream_length, dtype=np.float32)[:, None]
        return jax.device_put(
            Examples(apply_drift(train.x[indices], drift_fraction), train.y[indices])
        )

    def select_learning_rate(
        model: Network, batch_size: int, has_drift: bool
    ) -> tuple[float, list[RunMetrics]]:
        """Returns the best learning rate for seed 0, and each seed's metrics at that rate."""
        steps = max(1, stream_length // batch_size)
        trainer = create_trainer(model, batch_size, steps)
        apply = jax.jit(model.apply)
        init = jax.jit(model.init)
        compute_losses = jax.jit(partial(compute_mode_losses, model, batch_size))

        def train_and_evaluate(seed: int, rate: float) -> RunMetrics:
            state, params = flax.core.pop(init(jax.random.key(seed), train.x[:1]), "params")
            options = {
                "seed": seed,
                "learning_rate": rate * batch_size,
                "steps": steps,
                "progress": progress,
            }
            examples = create_stream(seed, has_drift)
            params, state = trainer.train_variables((params, state), examples, **options)
            variables = {"params": params, **state}
            errors = (
                100
                - float(_training.compute_accuracy(apply(variables, apply_drift(x, has_drift)), y))
                for x, y in (validation, test)
            )
            recent = Examples(*(array[-RECENT_EXAMPLE_COUNT:] for array in examples))
            return RunMetrics(*errors, *map(float, compute_losses(variables, recent)))

        trials = {rate: train_and_evaluate(0, rate) for rate in LEARNING_RATES}
        best_rate = min(LEARNING_RATES, key=lambda rate: trials[rate].validation_error)
        return best_rate * batch_size, [
            trials[best_rate],
            *(train_and_evaluate(seed, best_rate) for seed in range(1, args.seeds)),
        ]

    learning_rates = {variant: [] for variant in VARIANTS}
    metrics = {variant: [] for variant in VARIANTS}
    total_steps = (
        len(TASKS)
        * (len(LEARNING_RATES) + args.seeds - 1)
        * sum(stream_length // variant.batch_size for variant in VARIANTS.values())
    )
    with _training.create_progress_bar(total_steps) as progress:
        for (activation, depth, has_drift), (name, variant) in itertools.product(
            TASKS.values(), VARIANTS.items()
        ):
            rate, metrics_by_seed = select_learning_rate(
                Network(data.class_count, activation, depth, variant.norm),
                variant.batch_size,
                has_drift,
            )
            learning_rates[name].append(rate)
            metrics[name].append(metrics_by_seed)

    errors, training_losses, inference_losses = (
        {
            variant: [[getattr(run, field) for run in task] for task in metrics[variant]]
            for variant in VARIANTS
        }
        for field in ("test_error", "training_loss", "inference_loss")
    )
    _report.print_mean_std_table(
        "Test error, %",
        list(TASKS),
        {variant: np.transpose(values) for variant, values in errors.items()},
    )
    rows = [
        [
            name,
            *(
                " / ".join(_report.format_mean_std(loss, 2) for loss in pair)
                for pair in zip(training_losses[name], inference_losses[name], strict=True)
            ),
        ]
        for name, variant in VARIANTS.items()
        if variant.norm in ("batch", "online")
    ]
    _report.print_table(["Loss in training mode / at inference", *TASKS], rows)
    figure, subplots = _report.create_subplots(f"One example at a time, on {data.name}", *TASKS)
    for task, axes in enumerate(subplots):
        runs = np.array([errors[variant][task] for variant in VARIANTS])
        error_bars = abs(np.array([runs.min(1), runs.max(1)]) - runs.mean(1))
        bars = axes.barh(list(VARIANTS), runs.mean(1), xerr=error_bars, color=_report.COLORS[1])
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
        axes.set(xlabel="Test error, %", xlim=(0, 1.15 * runs.max() + 1))
        axes.invert_yaxis()
        axes.label_outer()
    results = {
        "dataset": data.name,
        "examples": stream_length,
        "tasks": list(TASKS),
        "learning_rate": learning_rates,
        "error": errors,
        "training_mode_loss": training_losses,
        "inference_loss": inference_losses,
    }
    return _report.ExperimentOutput(_report.make_file_stem("online", data.name), results, figure)
