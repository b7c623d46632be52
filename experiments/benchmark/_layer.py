"""One layer, forward plus backward, over many shapes."""

import argparse
import statistics
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from .. import _report
from . import _layer_wrappers, _timing
from ._torch_process import TorchProcess, start_torch_process

CPU_SHAPES = [
    *[(256, 1024), (4096, 1024), (128, 32, 32, 16)],
    *[(32, 56, 56, 64), (32, 14, 14, 256), (32, 7, 7, 2048)],
    *[
        (60, 100),
        (5003, 300),
        (48, 211, 96),
        (5, 75, 75, 40),
        (2, 16, 40, 40, 24),
        (320, 14, 14, 256),
    ],
]
GPU_SHAPES = [
    *[(256, 112, 112, 64), (256, 56, 56, 256), (256, 56, 56, 64), (256, 28, 28, 128)],
    *[(256, 14, 14, 1024), (256, 14, 14, 256), (256, 7, 7, 512), (32, 28, 28, 128)],
    *[(4096, 1024), (256, 1024)],
    *[(128, 112, 112, 32), (128, 56, 56, 144), (128, 28, 28, 40), (96, 17, 17, 192)],
    *[(64, 35, 35, 96), (256, 7, 7, 2048), (8, 100, 152, 256), (48, 211, 512)],
    *[(16384, 512), (1000, 2048)],
]


def run_suite(args: argparse.Namespace) -> _report.ExperimentOutput:
    on_cpu = jax.default_backend() == "cpu"
    shapes = args.shape or (CPU_SHAPES if on_cpu else GPU_SHAPES)
    workloads = ["norm" if on_cpu else "norm + residual + ReLU", "norm + ReLU"]
    dtype = jnp.float32 if on_cpu else jnp.bfloat16
    times = {}
    with start_torch_process() as torch:
        for workload in workloads:
            times[workload] = [
                measure_layer(shape, dtype, workload, torch, args)
                for shape in tqdm(shapes, unit="shape", leave=False)
            ]

    names = [", ".join(map(str, shape)) for shape in shapes]
    figure, subplots = _report.create_subplots(
        "Forward plus backward",
        *(f"Batch {workload}, {jnp.dtype(dtype)}" for workload in workloads),
        width=6.5,
        height=1.5 + 0.33 * len(shapes),
    )
    for axes, (workload, rows) in zip(subplots, times.items(), strict=True):
        print(f"\nBatch {workload}, {jnp.dtype(dtype)}, milliseconds")
        print_timings(names, rows)
        libraries = [name for name in ("PyTorch", "jaxbn") if name in rows[0]]
        speedups = [{name: row["Flax"] / row[name] for name in libraries} for row in rows]
        _report.plot_ratio_bars(axes, names, speedups, "Speed relative to Flax")
    return _report.ExperimentOutput("benchmark", {"shapes": shapes, "milliseconds": times}, figure)


def measure_layer(
    shape: tuple[int, ...],
    dtype: Any,
    workload: str,
    torch: TorchProcess | None,
    args: argparse.Namespace,
) -> dict[str, float]:
    """Returns each library's median milliseconds, after checking that their results agree."""
    relu, input_names = "ReLU" in workload, ["x", "residual"] if "residual" in workload else ["x"]
    inputs = {
        key: _layer_wrappers.sample_input(shape, dtype, seed)
        for seed, key in enumerate(input_names)
    }
    x, dy = inputs["x"], _layer_wrappers.sample_input(shape, dtype, 9)
    layers = {
        "Flax": _layer_wrappers.create_batch_norm("linen", False, x, relu=relu),
        "jaxbn": _layer_wrappers.create_batch_norm("function", True, x, relu=relu),
    }
    timers, results = {"Copy": _timing.make_timer(jax.jit(jnp.negative), x, device_time=True)}, {}
    for name, (apply_fn, *variables) in layers.items():
        step = jax.jit(_layer_wrappers.make_vjp_step(apply_fn))
        results[name] = step(*variables, inputs, dy)[:2]
        timers[name] = _timing.make_timer(step, *variables, inputs, dy, device_time=True)
    if torch:
        arrays = {
            key: np.asarray(value, np.float32) for key, value in (inputs | {"dy": dy}).items()
        }
        results["PyTorch"] = torch.prepare_case("layer", arrays, relu)
        timers["PyTorch"] = partial(torch.time_steps, device_time=True)
    for name, result in results.items():
        _layer_wrappers.require_agreement(name, result, results["Flax"])
    return _timing.compare_timers(timers, args.seconds or 3)


def print_timings(names: list[str], rows: list[dict[str, float]]) -> None:
    ratios = {
        f"{baseline} / jaxbn": [row[baseline] / row["jaxbn"] for row in rows]
        for baseline in ("Flax", "PyTorch")
        if baseline in rows[0]
    }
    # The lower bound reads x twice and dy once, and writes y and dx: the traffic of 2.5 copies.
    ratios["jaxbn / floor"] = [row["jaxbn"] / (2.5 * row["Copy"]) for row in rows]
    table = [
        [
            name,
            *(f"{time:.3g}" for time in row.values()),
            *(f"{values[i]:.2f}" for values in ratios.values()),
        ]
        for i, (name, row) in enumerate(zip(names, rows, strict=True))
    ]
    means = (f"{statistics.geometric_mean(values):.2f}" for values in ratios.values())
    table.append(["Geometric mean", *[""] * len(rows[0]), *means])
    _report.print_table(["Shape", *rows[0], *ratios], table)
