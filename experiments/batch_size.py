"""Small batches: test error against the normalization batch size, at a gradient batch size of 64.

Three ReLU layers of 100 units train with Adam. `ghost_size` sets the normalization batch size.
"""

import argparse
from typing import Any

import flax.core
import flax.linen as nn
import jax
import numpy as np
import optax
from jax import Array

import jaxbn

from . import _images, _report, _training
from ._training import Examples

GHOST_SIZES, BATCH_SIZE, LEARNING_RATE = (32, 16, 8, 4, 2), 64, 1e-3
WIDTH, DEPTH = 100, 3
VARIANTS = (
    "Plain",
    "Plain, then Algorithm 2",
    "Renormalized",
    "Renormalized, then frozen",
    "GroupNorm",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _images.add_arguments(parser, "digits")
    _training.add_arguments(parser, "8,000, or 1,000 on digits")


class Network(nn.Module):
    class_count: int
    norm: str  # "standard", "renorm", "frozen" or "group"
    ghost_size: int | None = None

    @nn.compact
    def __call__(self, x: Array, train: bool = False, **options: Any) -> Array:
        x = x.reshape(len(x), -1)
        for _ in range(DEPTH):
            x = nn.Dense(WIDTH, use_bias=False)(x)
            if self.norm == "group":
                x = nn.relu(nn.GroupNorm(5)(x))
            else:
                norm = jaxbn.linen.BatchNorm(
                    not train, ghost_size=self.ghost_size, frozen=self.norm == "frozen"
                )
                x = norm(x, activation="relu", **options)
        return nn.Dense(self.class_count)(x)


def run_command(args: argparse.Namespace) -> _report.ExperimentOutput:
    data = _images.load_dataset(args)
    steps = args.steps or (1_000 if data.name == "digits" else 8_000)
    # The last quarter of training either continues renormalization or freezes the statistics.
    freeze_step = steps - steps // 4
    warmup_options: Any = {
        "start": steps // 20,
        "d_end": steps // 4 + 1,
        "r_end": 2 * steps // 5 + 1,
    }

    trainers: dict[Any, _training.Trainer] = {}

    def get_trainer(model: Network) -> _training.Trainer:
        def loss_fn(params: Any, state: Any, batch: Examples, step: Array) -> tuple[Array, Any]:
            renorm = jaxbn.renorm_warmup(step, **warmup_options) if model.norm == "renorm" else None
            options = {"renorm": renorm, "momentum": jaxbn.debiased_momentum(step)}
            variables = {"params": params, **state}
            logits, state = model.apply(
                variables, batch.x, True, mutable=["batch_stats"], **options
            )
            return _training.compute_cross_entropy(logits, batch.y), state

        return trainers.setdefault(model, _training.Trainer(loss_fn, optax.adam, BATCH_SIZE))

    def init_variables(model: Network, seed: int) -> tuple[Any, Any]:
        state, params = flax.core.pop(model.init(jax.random.key(seed), data.train.x[:1]), "params")
        return params, state

    def compute_test_error(model: Network, variables: tuple[Any, Any]) -> float:
        logits: Any = model.apply({"params": variables[0], **variables[1]}, data.test.x)
        return 100 - float(_training.compute_accuracy(logits, data.test.y))

    def measure_ghost_size(ghost_size: int, seed: int, **options: Any) -> list[float]:
        """Returns the test error of each batch norm variant, in the order of `VARIANTS`."""
        options |= {"seed": seed, "data": data.train}
        standard_model, renorm_model = (
            Network(data.class_count, norm, ghost_size) for norm in ("standard", "renorm")
        )
        params, state = get_trainer(standard_model).train_variables(
            init_variables(standard_model, seed), steps=steps, **options
        )
        batches = _training.iter_batches(
            data.train.x[: len(data.train.x) // ghost_size * ghost_size], 16 * BATCH_SIZE
        )
        population_variables = jaxbn.linen.reestimate(
            standard_model, {"params": params, **state}, batches
        )
        checkpoints = dict(
            get_trainer(renorm_model).iter_checkpoints(
                init_variables(renorm_model, seed), steps=steps, interval=freeze_step, **options
            )
        )
        frozen_trainer = get_trainer(Network(data.class_count, "frozen"))
        frozen_variables = frozen_trainer.train_variables(
            checkpoints[freeze_step], steps=max(1, steps - freeze_step), **options
        )
        results = (
            (params, state),
            (params, population_variables),
            checkpoints[steps],
            frozen_variables,
        )
        return [compute_test_error(standard_model, variables) for variables in results]

    runs, group_model = [], Network(data.class_count, "group")
    total_steps = args.seeds * (steps + len(GHOST_SIZES) * (3 * steps - freeze_step))
    with _training.create_progress_bar(total_steps) as progress:
        options = {"learning_rate": LEARNING_RATE, "progress": progress}
        for seed in range(args.seeds):
            group_variables = get_trainer(group_model).train_variables(
                init_variables(group_model, seed), data.train, seed=seed, steps=steps, **options
            )
            group_error = compute_test_error(group_model, group_variables)
            runs.append(
                [
                    [*measure_ghost_size(ghost_size, seed, **options), group_error]
                    for ghost_size in GHOST_SIZES
                ]
            )

    errors: dict[str, Any] = dict(zip(VARIANTS, np.moveaxis(np.array(runs), -1, 0), strict=True))
    _report.print_mean_std_table("Test error, %, by batch", GHOST_SIZES, errors)
    figure, (axes,) = _report.create_subplots(
        f"Small batches on {data.name}", "", width=6, height=4
    )
    axes.set(xscale="log", yscale="log")
    _report.plot_curves(
        axes, GHOST_SIZES, errors, "o", xlabel="Normalization batch", ylabel="Test error, %"
    )
    axes.invert_xaxis()
    axes.set_xticks(GHOST_SIZES, map(str, GHOST_SIZES))
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("{x:g}")
    results = {"dataset": data.name, "steps": steps, "sizes": GHOST_SIZES, "error": errors}
    return _report.ExperimentOutput(
        _report.make_file_stem("batch-size", data.name), results, figure
    )
