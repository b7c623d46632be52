"""Covariate shift: a small convolutional network tested on low-contrast and noisy images.

It compares the moving averages, Algorithm 2 on the training data, and Algorithm 2 on the shifted
test images without their labels. `adapt=` uses the statistics of one test batch at a time.
"""

import argparse
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array

import jaxbn

from . import _images, _report, _training
from ._training import Examples

SHIFTS = {"Contrast": (1.0, 0.7, 0.5, 0.3, 0.1), "Noise": (0.0, 0.1, 0.2, 0.3, 0.5)}
# Schneider et al. (2020) weight the training statistics as this many images.
PRIOR_EXAMPLE_COUNT = 4
ADAPT_BY_BATCH_SIZE = {
    batch_size: batch_size / (batch_size + PRIOR_EXAMPLE_COUNT) for batch_size in (1, 8, 64)
}
VARIANTS = (
    "Moving averages",
    "Algorithm 2, training data",
    "Algorithm 2, shifted images",
    *(
        f"adapt={batch_weight:.2f}, batches of {batch_size}"
        for batch_size, batch_weight in ADAPT_BY_BATCH_SIZE.items()
    ),
)
BATCH_SIZE = 64
CONV_FEATURES = (16, 32)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _images.add_arguments(parser, "digits")
    _training.add_arguments(parser, "2,000, or 750 on digits")


def create_network(images: _images.ImageDataset, seed: int) -> nnx.Module:
    rngs, layers, (height, width, channels) = nnx.Rngs(seed), [], images.train.x.shape[1:]
    for features in CONV_FEATURES:
        layers.append(nnx.Conv(channels, features, (3, 3), 2, use_bias=False, rngs=rngs))
        layers.append(jaxbn.nnx.BatchNorm(features, activation="relu", rngs=rngs))
        height, width, channels = (height + 1) // 2, (width + 1) // 2, features
    head = nnx.Linear(height * width * channels, images.class_count, rngs=rngs)
    return nnx.Sequential(*layers, _flatten_examples, head)


def _flatten_examples(x: Array) -> Array:
    return x.reshape(len(x), -1)


def apply_shift(x: np.ndarray, shift_type: str, level: float) -> np.ndarray:
    if shift_type == "Contrast":
        return x.mean() + level * (x - x.mean())
    return x + level * np.random.default_rng(0).standard_normal(x.shape, np.float32)


@nnx.jit
def evaluate_accuracy(model: Any, x: Any, y: Any) -> Array:
    return _training.compute_accuracy(nnx.view(model, use_running_average=True)(x), y)


@partial(nnx.jit, static_argnums=3)
def evaluate_adapted_accuracy(model: Any, x: Any, y: Any, batch_size: int) -> Array:
    """Returns the accuracy with `adapt` on batches of `batch_size`, dropping the remainder."""
    view = nnx.view(model, use_running_average=True, adapt=ADAPT_BY_BATCH_SIZE[batch_size])
    example_count = len(x) // batch_size * batch_size
    logits = jax.vmap(lambda batch: view(batch))(
        x[:example_count].reshape(-1, batch_size, *x.shape[1:])
    )
    return _training.compute_accuracy(logits.reshape(example_count, -1), y[:example_count])


def reestimate_copy(model: nnx.Module, x: np.ndarray) -> nnx.Module:
    model = nnx.clone(model)
    jaxbn.nnx.reestimate(model, _training.iter_batches(x, 500))
    return model


def run_command(args: argparse.Namespace) -> _report.ExperimentOutput:
    data = _images.load_dataset(args)
    steps = args.steps or (750 if data.name == "digits" else 2_000)
    graphdef = nnx.graphdef(create_network(data, 0))

    def loss_fn(params: Any, state: Any, batch: Examples, _: jax.Array) -> tuple[Array, Any]:
        model: Any = nnx.merge(graphdef, params, state, copy=True)
        loss = _training.compute_cross_entropy(model(batch.x), batch.y)
        return loss, nnx.state(model, nnx.BatchStat)

    trainer = _training.Trainer(loss_fn, optax.adam, BATCH_SIZE)
    accuracy = {shift_type: {variant: [] for variant in VARIANTS} for shift_type in SHIFTS}
    with _training.create_progress_bar(args.seeds * steps) as progress:
        for seed in range(args.seeds):
            initial_variables: Any = nnx.state(create_network(data, seed), nnx.Param, nnx.BatchStat)
            options = {"seed": seed, "learning_rate": 3e-3, "steps": steps, "progress": progress}
            model = nnx.merge(
                graphdef, *trainer.train_variables(initial_variables, data.train, **options)
            )
            reestimated_model = reestimate_copy(model, data.train.x)
            for shift_type, levels in SHIFTS.items():
                scores = [
                    [
                        evaluate_accuracy(variant_model, x, data.test.y)
                        for variant_model in (model, reestimated_model, reestimate_copy(model, x))
                    ]
                    + [
                        evaluate_adapted_accuracy(model, x, data.test.y, batch_size)
                        for batch_size in ADAPT_BY_BATCH_SIZE
                    ]
                    for x in (apply_shift(data.test.x, shift_type, level) for level in levels)
                ]
                for variant, curve in zip(VARIANTS, np.transpose(scores), strict=True):
                    accuracy[shift_type][variant].append(curve)

    figure, subplots = _report.create_subplots(
        f"Test accuracy under shift, on {data.name}", *SHIFTS, width=4.6
    )
    for axes, (shift_type, levels), label in zip(
        subplots, SHIFTS.items(), ("Factor", "Standard deviation"), strict=True
    ):
        _report.print_mean_std_table(f"{shift_type}: accuracy, %", levels, accuracy[shift_type])
        print()
        limits = {"xlim": (levels[0], levels[-1]), "ylim": (0, 100)}
        _report.plot_curves(
            axes, levels, accuracy[shift_type], "o", xlabel=label, ylabel="%", **limits
        )
    results = {"dataset": data.name, "steps": steps, "levels": SHIFTS, "accuracy": accuracy}
    return _report.ExperimentOutput(_report.make_file_stem("shift", data.name), results, figure)
