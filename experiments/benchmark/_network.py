"""Whole networks, in training and at inference, where a layer's isolated speedup may not hold."""

import argparse
import itertools
import math
import statistics
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import InputError, _report
from . import _agreement, _layer_wrappers, _timing
from ._families import FAMILIES, Family
from ._linen_builder import Network, sample_variables
from ._torch_process import TorchProcess, start_torch_process
from ._variants import NO_NORM, iter_variants

MODES, DTYPES = ("training", "inference"), ("float32", "bfloat16")
JAXBN_VARIANTS = ("Converted", "Fused")
WALL_TIME, DEVICE_TIME, NORM_TIME = "Wall time, ms", "Device time, ms", "Norms, ms"
KERNEL_COUNT, MEMORY, COMPILE_TIME = "Kernels", "Memory, MB", "Compile time, s"
GRADIENT_ERROR = "Gradient error"
Measurements = dict[str, dict[str, float]]  # By metric, then by variant.


def measure_network(
    torch: TorchProcess | None, args: argparse.Namespace, family: Family, mode: str, dtype: str
) -> Measurements:
    """Checks, compiles and times each variant of `family`, and prints its progress."""
    on_cpu, training = jax.default_backend() == "cpu", mode == "training"
    shape = select_shape(args, family)
    print(f"\n{family.title}, {mode}, {dtype}, input {shape}", flush=True)
    x = _layer_wrappers.sample_input(shape, jnp.float32, 0)
    results: Measurements = {COMPILE_TIME: {}, MEMORY: {}}
    if training:
        results[GRADIENT_ERROR] = _agreement.check_gradients(family, x, dtype)
        print("The gradients agree.", flush=True)

    timers, profilers, logits = {}, {}, {}
    for name, create_step in iter_variants(family, x, dtype, training):
        if name == NO_NORM and on_cpu:  # On a CPU, the norms cost less than the timing noise.
            continue
        jax.clear_caches()
        function, inputs = create_step()
        program, seconds, results[MEMORY][name] = _timing.compile_program(function, *inputs)
        results[COMPILE_TIME][name] = seconds
        print(f"{name}: compiled in {seconds:.1f} s", flush=True)
        timers[name] = _timing.make_timer(program, *inputs)
        profilers[name] = partial(_timing.profile_kernels, program, *inputs)
        logits[name] = program(*inputs)[0]
    if torch:
        weights = jax.tree.map(np.asarray, sample_variables(Network(family.network_fn), x))
        case = family.network_fn, weights, np.asarray(x), dtype, training
        logits["PyTorch"] = torch.prepare_case("network", *case)
        timers["PyTorch"], profilers["PyTorch"] = torch.time_steps, torch.profile_kernels
    _agreement.check_logits(family, x, training, logits)

    results[WALL_TIME] = _timing.compare_timers(timers, args.seconds or 3)
    if jax.default_backend() == "gpu":
        profiles = {name: [profile() for _ in range(5)] for name, profile in profilers.items()}
        results |= summarize_profiles(profiles)
    return results


def summarize_profiles(profiles: dict[str, list[list[float]]]) -> Measurements:
    """`profiles` holds each kernel's milliseconds, for several calls of each variant."""
    times = {name: statistics.median(map(sum, calls)) for name, calls in profiles.items()}
    return {
        DEVICE_TIME: times,
        NORM_TIME: {name: times[name] - times[NO_NORM] for name in ("Flax", *JAXBN_VARIANTS)},
        KERNEL_COUNT: {name: len(calls[-1]) for name, calls in profiles.items()},
    }


def compute_ratios(results: Measurements) -> dict[str, float]:
    """Returns Flax's milliseconds, and each variant's ratios to Flax."""
    times = results[WALL_TIME]
    row = {"Flax, ms": times["Flax"]}
    row |= {name: times["Flax"] / time for name, time in times.items() if name != "Flax"}
    if costs := results.get(NORM_TIME):
        for name in JAXBN_VARIANTS:
            is_defined = min(costs["Flax"], costs[name]) > 0
            row[f"{name}: norms"] = costs["Flax"] / costs[name] if is_defined else math.nan
    else:  # On a GPU, later variants reuse Flax's autotuning, so compile times do not compare.
        for name in JAXBN_VARIANTS:
            row[f"{name}: compile"] = results[COMPILE_TIME][name] / results[COMPILE_TIME]["Flax"]
    return row | {"Fused: memory": results[MEMORY]["Fused"] / results[MEMORY]["Flax"]}


def print_measurements(results: Measurements) -> None:
    def format_value(value: float) -> str:
        return np.format_float_positional(value, 4, fractional=False, trim="-")

    names = list(results[WALL_TIME])
    table = [
        [metric, *(format_value(values[name]) if name in values else "" for name in names)]
        for metric, values in results.items()
    ]
    _report.print_table(["", *names], table)
    print(flush=True)


def select_shape(args: argparse.Namespace, family: Family) -> tuple[int, ...]:
    on_cpu = jax.default_backend() == "cpu"
    (shape,) = args.shape or [family.cpu_input_shape if on_cpu else family.gpu_input_shape]
    return (args.batch_size or shape[0], *shape[1:])


def select_families(args: argparse.Namespace) -> list[Family]:
    names = [args.suite] if args.suite in FAMILIES else args.family or FAMILIES
    families = [FAMILIES[name] for name in names]
    if args.shape and [len(shape) for shape in args.shape] != [
        len(family.cpu_input_shape) for family in families
    ]:
        example = ",".join(map(str, families[0].cpu_input_shape))
        raise InputError(f"--shape takes one family and one shape of its rank, such as {example}")
    return families


def run_suite(args: argparse.Namespace) -> _report.ExperimentOutput:
    """Prints each family's measurements, then a table of ratios for each mode and dtype."""
    families = select_families(args)
    configurations = list(itertools.product(args.mode or MODES, args.dtype or DTYPES))
    names = [f"{mode.capitalize()}, {dtype}" for mode, dtype in configurations]
    figure, subplots = _report.create_subplots("", *names, height=1.5 + 0.35 * len(families))
    measurements, ratios = {name: {} for name in names}, {}
    _timing.prefault_heap()
    with start_torch_process() as torch:
        for configuration, name, axes in zip(configurations, names, subplots, strict=True):
            for family in families:
                results = measure_network(torch, args, family, *configuration)
                measurements[name][family.title] = results
                print_measurements(results)
            ratios[name] = _report_ratios(name, measurements[name], axes)
    output = {"networks": ratios, "measurements": measurements}
    return _report.ExperimentOutput(f"benchmark-{args.suite}", output, figure)


def _report_ratios(
    title: str, measurements: dict[str, Measurements], axes: Any
) -> dict[str, dict[str, float]]:
    """Prints, plots and returns a row of ratios for each family, and their geometric mean."""
    rows = {family: compute_ratios(results) for family, results in measurements.items()}
    columns = list(next(iter(rows.values())))
    speedups = [{key: row[key] for key in columns[1:] if ":" not in key} for row in rows.values()]
    _report.plot_ratio_bars(axes, list(rows), speedups, "Speed relative to Flax")
    rows["Geometric mean"] = {
        key: statistics.geometric_mean(row[key] for row in rows.values()) for key in columns
    }
    print("Speed is Flax's time over the variant's. Compile time and memory are the inverse ratio.")
    table = [[key, *(f"{value:.2f}" for value in row.values())] for key, row in rows.items()]
    _report.print_table([title, *columns], table)
    return rows


def report_speedups(library: str, rows: dict[str, dict[str, float]]) -> _report.ExperimentOutput:
    """Prints and plots another library's rows, each of which has a "Speedup"."""
    header = ["", *next(iter(rows.values()))]
    _report.print_table(header, [[name, *row.values()] for name, row in rows.items()])
    figure, (axes,) = _report.create_subplots("", "", width=6, height=1 + 0.4 * len(rows))
    ratios = [{"jaxbn": row["Speedup"]} for row in rows.values()]
    _report.plot_ratio_bars(axes, list(rows), ratios, f"Speed relative to {library.title()}")
    return _report.ExperimentOutput(f"benchmark-{library}", {"networks": rows}, figure)
