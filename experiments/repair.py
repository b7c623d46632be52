"""Inject common faults into a small trained network, and repair them as `diagnose` advises.

The network uses Flax's `BatchNorm`, and is never converted.
"""

import argparse
import collections
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax
from jax import Array

import jaxbn

from . import _images, _report, _training
from ._training import Examples

BATCH_SIZE = 64
CONV_FEATURES = (16, 32, 64)
CALIBRATION_EXAMPLE_COUNT = 1280  # The training images passed to `diagnose` and `reestimate`.
PreprocessFn = Callable[[np.ndarray], np.ndarray]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _images.add_arguments(parser, "digits")
    _training.add_arguments(parser, "2,000, or 750 on digits")


class Network(nn.Module):
    class_count: int

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        for features in CONV_FEATURES:
            x = nn.Conv(features, (3, 3), 2, use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(not train, momentum=0.9)(x))
        return nn.Dense(self.class_count)(x.reshape(len(x), -1))


class Case(NamedTuple):
    variables: dict[str, Any]
    preprocess_fn: PreprocessFn  # The preprocessing that this case applies.
    expected_preprocess_fn: PreprocessFn  # The same input, preprocessed as in training.
    is_sorted_by_class: bool = False  # Whether the loader sorts the images by label.


def create_cases(
    checkpoints: list[dict[str, Any]], standardize_fn: PreprocessFn
) -> dict[str, Case]:
    """Returns a healthy case and one case per fault, by name."""
    first, last = checkpoints[0], checkpoints[-1]
    average = jax.tree.map(
        lambda *leaves: sum(leaves) / len(leaves),
        *(checkpoint["params"] for checkpoint in checkpoints),
    )

    def reduce_contrast(x: np.ndarray) -> np.ndarray:
        return standardize_fn(0.4 + 0.3 * x)

    stale = last | {"batch_stats": first["batch_stats"]}
    return {
        "Nothing": Case(last, standardize_fn, standardize_fn),
        "Stale statistics": Case(stale, standardize_fn, standardize_fn),
        "Averaged weights": Case(last | {"params": average}, standardize_fn, standardize_fn),
        "Shifted inputs": Case(last, reduce_contrast, reduce_contrast),
        "Wrong preprocessing": Case(last, np.asarray, standardize_fn),
        "Stale, and a sorted loader": Case(
            stale, standardize_fn, standardize_fn, is_sorted_by_class=True
        ),
    }


def repair_case(model: nn.Module, case: Case, data: Examples) -> tuple[Case, list[str]]:
    """Applies each report's remedy until none applies. Returns the new case and the diagnoses."""
    diagnoses = []
    while True:
        indices = (
            np.argsort(data.y, kind="stable") if case.is_sorted_by_class else np.arange(len(data.y))
        )
        batches = list(_training.iter_batches(case.preprocess_fn(data.x[indices]), BATCH_SIZE))
        report = jaxbn.linen.diagnose(model, case.variables, batches)
        if "shuffle" in report.advice and case.is_sorted_by_class:
            case, cause = case._replace(is_sorted_by_class=False), "batches differ"
        elif (
            "check preprocessing" in report.advice
            and case.preprocess_fn is not case.expected_preprocess_fn
        ):
            case = case._replace(preprocess_fn=case.expected_preprocess_fn)
            cause = "first norm is off"
        elif "reestimate" in report.advice and "stale" not in diagnoses:
            variables = jaxbn.linen.reestimate(model, case.variables, batches)
            case, cause = case._replace(variables=variables), "stale"
        else:
            return case, diagnoses or ["healthy" if report else report.rows[0].flags[0]]
        diagnoses.append(cause)


def run_command(args: argparse.Namespace) -> _report.ExperimentOutput:
    data = _images.load_dataset(args)
    steps = args.steps or (750 if data.name == "digits" else 2_000)
    model, mean, std = Network(data.class_count), data.train.x.mean(), data.train.x.std()
    indices = _training.sample_epoch_indices(
        len(data.train.y), min(CALIBRATION_EXAMPLE_COUNT, len(data.train.y)), 0
    )
    calibration_data = Examples(data.train.x[indices], data.train.y[indices])
    predict = jax.jit(model.apply)

    def standardize_images(x: np.ndarray) -> np.ndarray:
        return (x - mean) / std

    def loss_fn(params: Any, state: Any, batch: Examples, _: Array) -> tuple[Array, Any]:
        logits, state = model.apply(
            {"params": params, **state}, batch.x, True, mutable="batch_stats"
        )
        return _training.compute_cross_entropy(logits, batch.y), state

    def evaluate_accuracy(case: Case) -> float:
        logits: Any = predict(case.variables, case.preprocess_fn(data.test.x))
        return float(_training.compute_accuracy(logits, data.test.y))

    trainer = _training.Trainer(loss_fn, partial(optax.adamw, weight_decay=0.5), BATCH_SIZE)
    train = data.train._replace(x=standardize_images(data.train.x))
    before, after, diagnoses = (collections.defaultdict(list) for _ in range(3))
    with _training.create_progress_bar(args.seeds * steps) as progress:
        for seed in range(args.seeds):
            state = dict(jax.jit(model.init)(jax.random.key(seed), train.x[:1]))
            options = {"learning_rate": 1e-2, "steps": steps, "interval": max(1, steps // 10)}
            trained_variables = trainer.iter_checkpoints(
                (state.pop("params"), state), train, seed=seed, progress=progress, **options
            )
            checkpoints = [{"params": params, **state} for _, (params, state) in trained_variables]
            for name, case in create_cases(checkpoints, standardize_images).items():
                repaired_case, causes = repair_case(model, case, calibration_data)
                before[name].append(evaluate_accuracy(case))
                after[name].append(evaluate_accuracy(repaired_case))
                diagnoses[name].append(", then ".join(causes))

    table = [
        [
            name,
            "; ".join(dict.fromkeys(diagnoses[name])),
            *(_report.format_mean_std(scores[name]) for scores in (before, after)),
        ]
        for name in before
    ]
    _report.print_table([f"Fault, on {data.name}", "Diagnosis", "Before, %", "After, %"], table)
    results = {
        "dataset": data.name,
        "steps": steps,
        "before": before,
        "after": after,
        "said": diagnoses,
    }
    return _report.ExperimentOutput(
        _report.make_file_stem("repair", data.name), results, plot_results(results)
    )


def plot_results(results: dict[str, Any]) -> Any:
    figure, (axes,) = _report.create_subplots(
        f"Repairs on {results['dataset']}", "", width=7.5, height=4
    )
    positions = np.arange(len(results["before"]))
    for offset, stage in ((-0.2, "before"), (0.2, "after")):
        scores = np.array(list(results[stage].values()))
        axes.barh(positions + offset, scores.mean(1), 0.4, xerr=scores.std(1), label=stage.title())
    axes.set_yticks(
        positions, [f"{name}\n({diagnoses[0]})" for name, diagnoses in results["said"].items()]
    )
    axes.set(xlabel="Test accuracy, %", xlim=(0, 100), ylim=(len(positions) - 0.5, -0.5))
    figure.legend(frameon=False, loc="outside lower center", ncols=2)
    return figure
