"""Every feature through every interface, jitted and eager, on tiny, odd and larger inputs."""

import argparse
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from tqdm import tqdm

import jaxbn

from .. import _report
from . import _layer_wrappers, _timing

SHAPES = [(12, 10), (36, 19, 19, 45), (360, 19, 19, 45)]
LIBRARIES = ("Flax", "jaxbn")
INTERFACES = ("function", "linen", "nnx")
FEATURES = (
    *("training", "inference", "mask", "channels-first", "bfloat16", "fusion", "ensemble"),
    *("sharded", "ghost", "renorm", "adapt", "online", "reestimation", "any-reestimation"),
    *("lstm", "masked-lstm", "reset-lstm", "own-cell"),
)
# Flax lacks these, so the baseline is its BatchNorm, LayerNorm, moving average or standard LSTM.
NOT_IN_FLAX = ("ghost", "renorm", *FEATURES[FEATURES.index("online") :])
FUNCTION_ONLY = ("any-reestimation", "own-cell")
Case = tuple[Callable[..., Any], tuple[Any, ...]]


def create_case(feature: str, interface: str, use_jaxbn: bool, shape: tuple[int, ...]) -> Case:
    """Returns the function to time, and its arguments."""
    if "lstm" in feature:
        return create_lstm_case(interface, use_jaxbn, shape, feature)
    if feature == "own-cell":
        return create_cell_case(use_jaxbn, shape)
    dtype = jnp.bfloat16 if feature == "bfloat16" else jnp.float32
    x, dy = (_layer_wrappers.sample_input(shape, dtype, seed) for seed in (0, 1))
    options: dict[str, Any] = {"training": feature != "inference", "relu": feature == "fusion"}
    if feature == "channels-first":
        x, dy, options["axis"] = jnp.moveaxis(x, -1, 1), jnp.moveaxis(dy, -1, 1), 1
    if use_jaxbn and feature == "ghost":
        options["ghost_size"] = math.gcd(len(x), 12) if len(x) > 12 else len(x)
    if use_jaxbn and feature == "renorm":
        options["renorm"] = jaxbn.Renorm()
    if use_jaxbn and feature == "adapt":
        options |= {"training": False, "adapt": 1.0}
    create_layer = (
        _layer_wrappers.create_online_norm
        if feature == "online"
        else _layer_wrappers.create_batch_norm
    )
    apply_fn, params, state = create_layer(interface, use_jaxbn, x, **options)
    inputs = {"x": x, "residual": x[::-1]} if feature == "fusion" else {"x": x}

    match feature:
        case "inference" | "adapt":
            return lambda *args: apply_fn(*args)[0], (params, state, x)
        case "mask":
            mask = jnp.asarray(np.random.default_rng(2).random((*shape[:-1], 1)) < 0.8)

            def run_masked_step(mask: Array, *args: Any) -> Any:
                return _layer_wrappers.make_vjp_step(partial(apply_fn, mask=mask))(*args)

            return run_masked_step, (mask, params, state, inputs, dy)
        case "online" if use_jaxbn:
            graphdef = nnx.graphdef(jaxbn.nnx.OnlineNorm(shape[-1], rngs=nnx.Rngs(0)))
            step_fn = partial(run_online_step, interface, graphdef, apply_fn)
            return step_fn, (params, state, inputs, dy)
        case "ensemble":
            ensemble_args = jax.tree.map(
                lambda array: jnp.stack([array] * 3), (params, state, inputs, dy)
            )
            return jax.vmap(_layer_wrappers.make_vjp_step(apply_fn)), ensemble_args
        case "sharded":
            devices = jax.devices()[: math.gcd(len(x), jax.device_count())]
            sharding = jax.NamedSharding(jax.sharding.Mesh(devices, "data"), jax.P("data"))
            inputs, dy = jax.device_put((inputs, dy), sharding)
            params, state = jax.device_put((params, state), sharding.update(spec=jax.P()))
    return _layer_wrappers.make_vjp_step(apply_fn), (params, state, inputs, dy)


def run_online_step(interface: str, graphdef: Any, apply_fn: Callable[..., Any], *args: Any) -> Any:
    """Runs the forward and backward passes, then `observe_gradients`."""
    y, dx, dparams, _, state = _layer_wrappers.make_vjp_step(apply_fn)(*args)
    if interface == "function":
        return y, dx, dparams, jaxbn.observe_gradients(state, dparams)
    if interface == "linen":
        return y, dx, dparams, jaxbn.linen.observe_gradients(state, dparams)
    layer = nnx.merge(graphdef, args[0], state, copy=True)
    jaxbn.nnx.observe_gradients(layer, dparams)
    return y, dx, dparams, nnx.state(layer, nnx.BatchStat)


def _apply_third_party_norm(params: Any, state: Any, x: Array) -> Array:
    """An inference-mode batch norm that does not use jaxbn."""
    return (x - state["mean"]) * jax.lax.rsqrt(state["var"] + 1e-5) * params.scale + params.bias


def make_reestimation_timer(
    feature: str, interface: str, use_jaxbn: bool, shape: tuple[int, ...]
) -> _timing.Timer:
    """Times each batch after compilation. The Flax baseline updates its moving average."""
    x = _layer_wrappers.sample_input(shape, jnp.float32, 0)
    apply_fn, params, state = _layer_wrappers.create_batch_norm(interface, use_jaxbn, x)
    if not use_jaxbn:
        return _timing.make_timer(jax.jit(lambda *args: apply_fn(*args)[1]), params, state, x)

    def time_batches() -> list[float]:
        timestamps_ms = []

        def iter_batches() -> Iterator[Array]:
            for _ in range(20):
                timestamps_ms.append(1e3 * time.perf_counter())
                yield x

        if feature == "any-reestimation":
            jaxbn.reestimate(
                _apply_third_party_norm, params, state._asdict(), iter_batches(), include_layers="*"
            )
        elif interface == "function":
            jaxbn.reestimate(apply_fn, params, state, iter_batches())
        elif interface == "linen":
            jaxbn.linen.reestimate(
                jaxbn.linen.BatchNorm(True), {"params": params, **state}, iter_batches()
            )
        else:
            jaxbn.nnx.reestimate(jaxbn.nnx.BatchNorm(shape[-1], rngs=nnx.Rngs(0)), iter_batches())
        return np.diff(timestamps_ms[2:]).tolist()

    return time_batches


def create_lstm_case(interface: str, use_jaxbn: bool, shape: tuple[int, ...], feature: str) -> Case:
    """`shape[0]` is the number of time steps, to show how cost grows with sequence length."""
    step_count, features = shape[0], shape[-1]
    x, dy = (
        _layer_wrappers.sample_input((24, step_count, features), jnp.float32, seed)
        for seed in (0, 1)
    )
    if interface == "linen":
        baseline_lstm = nn.RNN(nn.OptimizedLSTMCell(features))
        layer = _layer_wrappers.wrap_linen_module(
            jaxbn.linen.LSTM(features, step_count, False) if use_jaxbn else baseline_lstm, x
        )
    else:
        options: dict[str, Any] = {"rngs": nnx.Rngs(0)}
        baseline_lstm = nnx.RNN(nnx.OptimizedLSTMCell(features, features, **options))
        layer = _layer_wrappers.wrap_nnx_module(
            jaxbn.nnx.LSTM(features, features, max_steps=step_count, **options)
            if use_jaxbn
            else baseline_lstm
        )

    def run_step(options: dict[str, Array], *args: Any) -> Any:
        return _layer_wrappers.make_vjp_step(partial(layer.apply_fn, **options))(*args)

    rng, options = np.random.default_rng(2), {}
    if feature == "masked-lstm":
        options["seq_lengths"] = rng.integers(step_count // 2, step_count + 1, len(x))
    if feature == "reset-lstm" and use_jaxbn:
        options["resets"] = rng.random(x.shape[:2]) < 0.05
    return run_step, (jax.device_put(options), *layer[1:], {"x": x}, dy)


def create_cell_case(use_jaxbn: bool, shape: tuple[int, ...]) -> Case:
    """A tanh recurrent cell that calls `batch_norm_step`, or Flax's layer as the baseline."""
    step_count, features = shape[0], shape[-1]
    x, dy = (
        _layer_wrappers.sample_input((step_count, 24, features), jnp.float32, seed)
        for seed in (0, 1)
    )
    flax_norm, *variables = _layer_wrappers.create_batch_norm("linen", False, x[0])
    params, state = jaxbn.init_steps(features, step_count) if use_jaxbn else variables

    def apply_fn(params: Any, state: Any, x: Array) -> tuple[Array, Any]:
        def apply_cell(carry: Any, scan_inputs: Any) -> Any:
            (h, state), (step, x), (kernel, norm_params) = carry, scan_inputs, params
            if use_jaxbn:
                z, state = jaxbn.batch_norm_step(
                    norm_params, state, x + h @ kernel, step, training=True
                )
            else:
                z, state = flax_norm(norm_params, state, x + h @ kernel)
            return (jnp.tanh(z), state), jnp.tanh(z)

        (_, state), y = jax.lax.scan(
            apply_cell, (jnp.zeros_like(x[0]), state), (jnp.arange(step_count), x)
        )
        return y, state

    arguments = (0.5 * jnp.eye(features), params), state, {"x": x}, dy
    return _layer_wrappers.make_vjp_step(apply_fn), arguments


def measure_feature(
    feature: str, interface: str, shape: tuple[int, ...], seconds: float
) -> dict[str, Any]:
    """Returns `{metric: {library: value}}` for run time, compile time and memory."""
    if "reestimation" in feature:
        timers = {
            library: make_reestimation_timer(feature, interface, library == "jaxbn", shape)
            for library in LIBRARIES
        }
        return {"jit_ms": _timing.compare_timers(timers, seconds)}
    metrics: dict[str, Any] = {"compile_s": {}, "memory_mb": {}}
    eager, jitted, results = {}, {}, {}
    for name in LIBRARIES:
        function, args = create_case(feature, interface, name == "jaxbn", shape)
        # Eagerly, a `scan` compiles on every call.
        if "lstm" not in feature and "cell" not in feature:
            eager[name] = _timing.make_timer(function, *args)
        jax.clear_caches()
        program, metrics["compile_s"][name], metrics["memory_mb"][name] = _timing.compile_program(
            function, *args
        )
        jitted[name] = _timing.make_timer(program, *args)
        results[name] = jax.tree.leaves(program(*args))[:2]
    if feature not in NOT_IN_FLAX:
        _layer_wrappers.require_agreement(f"{feature} through {interface}", *results.values())
    timings = {"jit_ms": jitted, "eager_ms": eager}
    return metrics | {
        key: _timing.compare_timers(timers, seconds) for key, timers in timings.items() if timers
    }


def run_suite(args: argparse.Namespace) -> _report.ExperimentOutput:
    features, shapes = args.feature or FEATURES, args.shape or SHAPES
    cases = [
        case
        for case in itertools.product(features, INTERFACES, shapes)
        if ("lstm" not in case[0] if case[1] == "function" else case[0] not in FUNCTION_ONLY)
    ]
    rows = [
        dict(
            zip(("feature", "interface", "shape"), case, strict=True),
            **measure_feature(*case, args.seconds or 0.5),
        )
        for case in tqdm(cases, unit="case", leave=False)
    ]

    def compute_ratios(key: str, **filters: Any) -> list[float]:
        matching_rows = (row for row in rows if key in row and filters.items() <= row.items())
        return [row[key]["Flax"] / row[key]["jaxbn"] for row in matching_rows]

    def format_range(values: list[float]) -> str:
        bounds = (
            dict.fromkeys(f"{bound:.2f}" for bound in (min(values), max(values))) if values else ()
        )
        return " to ".join(bounds)

    labels = [feature + "*" * (feature in NOT_IN_FLAX) for feature in features]
    header = [
        "Feature",
        *(", ".join(map(str, shape)) for shape in shapes),
        "Eager",
        "Compile",
        "Memory",
    ]
    table = [
        [
            label,
            *(
                format_range(compute_ratios("jit_ms", feature=feature, shape=shape))
                for shape in shapes
            ),
            *(
                format_range(compute_ratios(key, feature=feature))
                for key in ("eager_ms", "compile_s", "memory_mb")
            ),
        ]
        for label, feature in zip(labels, features, strict=True)
    ]
    print("Flax's cost over jaxbn's, from the lowest to the highest interface. Above 1 is a gain.")
    _report.print_table(header, table)
    print("* Flax has no such feature, so the baseline is its closest standard layer.")

    figure, subplots = _report.create_subplots(
        "Speed relative to Flax", "Jitted", "Eager", height=4.5
    )
    for axes, key in zip(subplots, ("jit_ms", "eager_ms"), strict=True):
        means = [
            statistics.geometric_mean(compute_ratios(key, feature=feature) or [math.nan])
            for feature in features
        ]
        axes.barh(
            range(len(labels)), np.nan_to_num(means), tick_label=labels, color=_report.COLORS[1]
        )
        axes.axvline(1, color="black", linewidth=1)
        axes.invert_yaxis()
    return _report.ExperimentOutput("benchmark-features", {"cells": rows}, figure)
