"""Figure 1 of Ioffe and Szegedy (2015): a sigmoid network with and without batch norm.

Section 4.1: binarised images, three hidden layers of 100 units, batches of 60 and SGD. Both
variants use the same initial weights, batches and learning rate. It also measures internal
covariate shift: the change in each sigmoid's input distribution between checkpoints.
"""

import argparse
import itertools
from collections import defaultdict
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxbn

from . import _images, _report, _training
from ._images import ImageDataset
from ._training import Examples

VARIANTS = {"Without batch norm": False, "With batch norm": True}
WIDTH, DEPTH, BATCH_SIZE = 100, 3, 60
CHECKPOINT_COUNT = 200
PERCENTILES = (15, 50, 85)
QUANTILES = (np.arange(20) + 0.5) / 20
PROBE_IMAGE_COUNT = 1_000  # Test images on which the sigmoids' inputs are measured.
SATURATION_MARGIN = 0.05  # Within this of 0 or 1, a sigmoid has under 20% of its maximum slope.

LAYER_METRICS = {
    "shift": ("Shift between checkpoints", 3),
    "relative_shift": ("Shift, in standard deviations", 3),
    "saturated": ("Saturated sigmoids, %", 1),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _images.add_arguments(parser, "mnist")
    _training.add_arguments(parser, "50,000, or 5,000 on digits")
    parse_positive_float = _training.make_positive_parser(float)
    parser.add_argument(
        "--depth",
        type=_training.make_positive_parser(int),
        default=DEPTH,
        help="hidden layers; default: 3",
    )
    parser.add_argument(
        "--learning-rate", type=parse_positive_float, default=0.1, help="default: 0.1"
    )
    parser.add_argument(
        "--scale",
        type=parse_positive_float,
        default=0.1,
        help="standard deviation of initial weights; default: 0.1",
    )


def binarize_dataset(images: ImageDataset) -> ImageDataset:
    def binarize_examples(examples: Examples) -> Examples:
        x = (examples.x > 0.5).reshape(len(examples.y), -1)
        return Examples(jnp.asarray(x, jnp.float32), jnp.asarray(examples.y))

    return ImageDataset(
        images.name, binarize_examples(images.train), binarize_examples(images.test)
    )


def init_network(
    data: ImageDataset, seed: int, scale: float, use_batch_norm: bool, depth: int = DEPTH
) -> tuple[Any, Any]:
    """Returns `(params, state)`, with kernels drawn from a normal of standard deviation `scale`."""
    rng = np.random.default_rng(seed)
    sizes = (data.train.x.shape[1], *[WIDTH] * depth, data.class_count)
    params, state = [], []
    for index in range(len(sizes) - 1):
        layer: dict[str, Any] = {
            "kernel": jnp.float32(rng.normal(0, scale, sizes[index : index + 2]))
        }
        if use_batch_norm and index < depth:  # β replaces the bias.
            layer["norm"], norm_state = jaxbn.init(WIDTH)
            state.append(norm_state)
        else:
            layer["bias"] = jnp.zeros(sizes[index + 1])
        params.append(layer)
    return params, state


def apply_network(params: Any, state: Any, x: Array, **options: Any) -> tuple[Array, Array, Any]:
    """Returns `(logits, sigmoid inputs of every layer, new state)`."""
    state, inputs = list(state), []
    for index, layer in enumerate(params[:-1]):
        z = x @ layer["kernel"]
        if "norm" in layer:
            z, state[index] = jaxbn.batch_norm(layer["norm"], state[index], z, **options)
        else:
            z += layer["bias"]
        inputs.append(z)
        x = jax.nn.sigmoid(z)
    return x @ params[-1]["kernel"] + params[-1]["bias"], jnp.stack(inputs), state


def compute_loss(params: Any, state: Any, batch: Examples, step: Array) -> tuple[Array, Any]:
    momentum = jaxbn.debiased_momentum(step)
    logits, _, state = apply_network(params, state, batch.x, training=True, momentum=momentum)
    return _training.compute_cross_entropy(logits, batch.y), state


@jax.jit
def evaluate_accuracy(variables: tuple[Any, Any], test: Examples) -> Array:
    return _training.compute_accuracy(apply_network(*variables, test.x, training=False)[0], test.y)


@jax.jit
def compute_sigmoid_inputs(variables: tuple[Any, Any], x: Array) -> Array:
    """Returns the training-mode sigmoid inputs, with shape `(layers, images, units)`."""
    return apply_network(*variables, x, training=True)[1]


@jax.jit
def compute_initial_gradient_norm(variables: tuple[Any, Any], batch: Examples) -> Array:
    """Returns the L2 norm of the first layer's kernel gradient at step 0."""
    gradients, _ = jax.grad(compute_loss, has_aux=True)(*variables, batch, jnp.int32(0))
    return jnp.linalg.norm(gradients[0]["kernel"])


def measure_checkpoint(variables: tuple[Any, Any], test: Examples) -> dict[str, Any]:
    """Returns the test accuracy, and statistics of the sigmoid inputs."""
    z = np.sort(compute_sigmoid_inputs(variables, test.x[:PROBE_IMAGE_COUNT]), 1)
    return {
        "accuracy": float(evaluate_accuracy(variables, test)),
        "percentiles": np.percentile(z[-1, :, 0], PERCENTILES),
        "quantiles": z[:, (QUANTILES * z.shape[1]).astype(int)],
        "saturated": 100 * (abs(z) > np.log(1 / SATURATION_MARGIN - 1)).mean((1, 2)),
    }


def compute_distribution_shift(quantiles: np.ndarray) -> dict[str, np.ndarray]:
    """Returns each layer's mean earth mover's distance between consecutive checkpoints.

    `quantiles` has shape `(checkpoints, layers, quantiles, units)`. The distance is the mean
    absolute difference of the quantiles, and `relative_shift` divides it by the standard deviation.
    """
    distance = abs(np.diff(quantiles, axis=0)).mean(2)
    std = (quantiles[1:].std(2) + quantiles[:-1].std(2)) / 2
    return {"shift": distance.mean(-1), "relative_shift": (distance / (std + 1e-12)).mean(-1)}


def find_first_step(steps: list[int], values: np.ndarray, threshold: float) -> int | None:
    """Returns the first step whose value is at least `threshold`, or `None`."""
    pairs = zip(steps, values, strict=True)
    return next((int(step) for step, value in pairs if value >= threshold), None)


create_trainer = partial(_training.Trainer, compute_loss, optax.sgd, BATCH_SIZE)


def run_command(args: argparse.Namespace) -> _report.ExperimentOutput:
    data = binarize_dataset(_images.load_dataset(args))
    steps = args.steps or (5_000 if data.name == "digits" else 50_000)
    settings = {"learning_rate": args.learning_rate, "steps": steps}
    interval = max(1, steps // CHECKPOINT_COUNT)
    checkpoint_steps = []
    trainer = create_trainer()
    records = defaultdict(lambda: defaultdict(list))
    with _training.create_progress_bar(len(VARIANTS) * args.seeds * steps) as progress:
        for (variant, use_batch_norm), seed in itertools.product(
            VARIANTS.items(), range(args.seeds)
        ):
            initial_variables = init_network(data, seed, args.scale, use_batch_norm, args.depth)
            checkpoints = trainer.iter_checkpoints(
                initial_variables,
                data.train,
                seed=seed,
                interval=interval,
                progress=progress,
                **settings,
            )
            history = {
                step: measure_checkpoint(variables, data.test)
                for step, variables in itertools.chain([(0, initial_variables)], checkpoints)
            }
            checkpoint_steps = list(history)[1:]
            curves = jax.tree.map(lambda *values: np.array(values), *history.values())
            shifts = compute_distribution_shift(curves.pop("quantiles"))
            curves = {name: values[1:] for name, values in curves.items()}  # Drop step 0.
            for name, curve in (curves | shifts).items():
                records[name][variant].append(curve)
            batch = Examples(*(array[:BATCH_SIZE] for array in data.train))
            records["first_gradient"][variant].append(
                float(compute_initial_gradient_norm(initial_variables, batch))
            )
    accuracy = records["accuracy"]

    baseline_accuracies = [curve[-1] for curve in accuracy["Without batch norm"]]
    steps_to_baseline = {
        variant: [
            find_first_step(checkpoint_steps, curve, baseline_accuracy)
            for curve, baseline_accuracy in zip(accuracy[variant], baseline_accuracies, strict=True)
        ]
        for variant in VARIANTS
    }
    rows = [
        [
            variant,
            _report.format_mean_std([curve[-1] for curve in accuracy[variant]], 2),
            "; ".join(
                "never" if step is None else f"{step:,}" for step in steps_to_baseline[variant]
            ),
            f"{np.mean(records['first_gradient'][variant]):.1e}",
        ]
        for variant in VARIANTS
    ]
    header = [
        data.name,
        "Final test accuracy, %",
        "Steps to reach the baseline's final, by seed",
        "First layer's initial gradient norm",
    ]
    _report.print_table(header, rows)
    for name, (title, decimals) in LAYER_METRICS.items():
        print()
        means = {variant: np.mean(runs, 1) for variant, runs in records[name].items()}
        _report.print_mean_std_table(
            f"{title}, by layer", range(1, args.depth + 1), means, decimals
        )
    for variant in VARIANTS:
        if not np.isfinite(records["percentiles"][variant]).all():
            print(f"{variant}, training diverged. Lower --learning-rate.")
    results = {
        "dataset": data.name,
        "scale": args.scale,
        **settings,
        "every": interval,
        "checked_at": checkpoint_steps,
        "depth": args.depth,
        **records,
        "steps_to_baseline": steps_to_baseline,
    }
    suffix = "" if args.depth == DEPTH else f"-depth-{args.depth}"
    file_stem = _report.make_file_stem("mnist", data.name) + suffix
    return _report.ExperimentOutput(file_stem, results, plot_results(results))


def plot_results(results: dict[str, Any]) -> Any:
    steps, accuracy = results["checked_at"], results["accuracy"]
    figure, (accuracy_axes, *other_axes) = _report.create_subplots(
        f"{results['depth']} sigmoid layers on {results['dataset']}",
        "(a) Test accuracy: mean and range over seeds",
        "(b) One sigmoid's input, without batch norm",
        "(c) The same, with batch norm",
        *(
            f"({letter}) {title}"
            for letter, (title, _) in zip("def", LAYER_METRICS.values(), strict=True)
        ),
        row_count=2,
    )
    _report.plot_curves(accuracy_axes, steps, accuracy, xlabel="Step", ylabel="%")
    # The y-axis limits ignore the first 10% of steps, so that the final values are legible.
    min_accuracy = min(np.min(np.array(runs)[:, len(steps) // 10 :]) for runs in accuracy.values())
    accuracy_axes.set_ylim(max(0, min_accuracy - 5), 100)
    other_axes[1].sharey(other_axes[0])
    for axes, variant, color in zip(other_axes, VARIANTS, _report.COLORS, strict=False):
        lines = np.transpose(results["percentiles"][variant][0])
        for line, percentile, style in zip(lines, PERCENTILES, (":", "-", "--"), strict=True):
            axes.plot(steps, line, style, color=color, label=f"{percentile}th percentile")
        axes.set_xlabel("Step")
        axes.margins(y=0.25)
        axes.legend(frameon=False, fontsize=7, ncols=3, loc="upper center", columnspacing=0.8)
    for axes, name in zip(other_axes[2:], LAYER_METRICS, strict=True):
        for (variant, runs), color in zip(results[name].items(), _report.COLORS, strict=False):
            for layer, curve in enumerate(np.mean(runs, 0).T, 1):
                label = f"{variant}; deeper is darker" if layer == results["depth"] else None
                axes.plot(
                    steps,
                    curve,
                    color=color,
                    alpha=layer / results["depth"],
                    linewidth=1,
                    label=label,
                )
        axes.set(xlabel="Step", yscale="linear" if name == "saturated" else "log")
    other_axes[2].legend(frameon=False, fontsize=8)
    return figure
