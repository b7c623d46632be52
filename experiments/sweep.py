"""Sensitivity to learning rate and initial weight scale: the `mnist` network on a grid."""

import argparse
import itertools
from typing import Any

import numpy as np

from . import _images, _report, _training, mnist

LEARNING_RATES = (0.01, 0.1, 1.0, 10.0, 100.0)
SCALES = (0.001, 0.01, 0.1, 1.0, 10.0)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _images.add_arguments(parser, "mnist")
    _training.add_arguments(parser, "3,000, or 1,000 on digits")


def run_command(args: argparse.Namespace) -> _report.ExperimentOutput:
    data, trainer = mnist.binarize_dataset(_images.load_dataset(args)), mnist.create_trainer()
    steps = args.steps or (1_000 if data.name == "digits" else 3_000)
    grid = list(itertools.product(range(args.seeds), SCALES, LEARNING_RATES))
    accuracy = {}
    with _training.create_progress_bar(len(mnist.VARIANTS) * len(grid) * steps) as progress:
        for variant, use_batch_norm in mnist.VARIANTS.items():
            scores = []
            for seed, scale, learning_rate in grid:
                initial_variables = mnist.init_network(data, seed, scale, use_batch_norm)
                options = {
                    "seed": seed,
                    "learning_rate": learning_rate,
                    "steps": steps,
                    "progress": progress,
                }
                scores.append(
                    mnist.evaluate_accuracy(
                        trainer.train_variables(initial_variables, data.train, **options), data.test
                    )
                )
            accuracy[variant] = np.reshape(scores, (args.seeds, len(SCALES), len(LEARNING_RATES)))

    for variant, values in accuracy.items():
        print(f"\n{variant}: test accuracy, %, after {steps:,} steps")
        rows = {f"scale {scale:g}": values[:, index] for index, scale in enumerate(SCALES)}
        _report.print_mean_std_table(
            "Learning rate", [f"{learning_rate:g}" for learning_rate in LEARNING_RATES], rows
        )
    results = {
        "dataset": data.name,
        "steps": steps,
        "scales": SCALES,
        "learning_rates": LEARNING_RATES,
        "accuracy": accuracy,
    }
    return _report.ExperimentOutput(
        _report.make_file_stem("sweep", data.name), results, plot_results(results)
    )


def plot_results(results: dict[str, Any]) -> Any:
    title = f"Mean test accuracy, %, on {results['dataset']} after {results['steps']:,} steps"
    figure, subplots = _report.create_subplots(title, *mnist.VARIANTS, height=4)
    for axes, values in zip(subplots, results["accuracy"].values(), strict=True):
        mean = values.mean(0)
        axes.imshow(mean, vmin=0, vmax=100, origin="lower")
        for (y, x), value in np.ndenumerate(mean):
            color = "black" if value > 60 else "white"
            axes.text(x, y, f"{value:.0f}", ha="center", va="center", color=color)
        axes.set_xticks(
            range(len(LEARNING_RATES)), [f"{learning_rate:g}" for learning_rate in LEARNING_RATES]
        )
        axes.set_yticks(range(len(SCALES)), [f"{scale:g}" for scale in SCALES])
        axes.set(xlabel="Learning rate", ylabel="Standard deviation of the initial weights")
    return figure
