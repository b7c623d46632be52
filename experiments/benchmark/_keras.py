"""Keras's `fit` and `predict`, with and without `jaxbn.keras.convert`."""

import argparse
import importlib
import itertools
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import jaxbn

from .. import InputError, _report
from . import _network, _timing

APPLICATIONS = ("MobileNetV2", "ResNet50")
BATCH_COUNT, CLASS_COUNT = 4, 10


def build_application(keras: Any, name: str, input_shape: tuple[int, ...]) -> Any:
    constructor = getattr(keras.applications, name)
    return constructor(weights=None, input_shape=input_shape, classes=CLASS_COUNT)


def run_suite(args: argparse.Namespace) -> _report.ExperimentOutput:
    os.environ["KERAS_BACKEND"] = "jax"
    try:
        keras = importlib.import_module("keras")
    except ModuleNotFoundError as error:
        raise InputError(f"{error}. Install it: pip install keras") from None
    networks = {}
    if args.family:
        from ._keras_builder import build_network

        for family in _network.select_families(args):
            shape = _network.select_shape(args, family)
            networks[family.title] = partial(build_network, family.network_fn), shape
    else:
        shape, *_ = args.shape or [(16, 96, 96, 3)]
        if len(shape) != 4:
            raise InputError(f"--shape must be batch,height,width,channels, got {shape}")
        shape = (args.batch_size or shape[0], *shape[1:])
        networks = {name: (partial(build_application, keras, name), shape) for name in APPLICATIONS}
    rows = {}
    for (name, (build_model, shape)), dtype in itertools.product(
        networks.items(), args.dtype or ["float32"]
    ):
        keras.config.set_dtype_policy("mixed_bfloat16" if dtype == "bfloat16" else dtype)
        for method, row in measure_model(keras, build_model, shape, args.seconds or 20).items():
            rows[f"{name}, {method}, {dtype}"] = row
            print(f"{name}, {method}, {dtype}, input {shape}: {row}", flush=True)
    return _network.report_speedups("keras", rows)


def measure_model(
    keras: Any, build_model: Callable[..., Any], shape: tuple[int, ...], seconds: float
) -> dict[str, dict[str, float]]:
    """Returns a row for `fit` and one for `predict`. Exits unless the first losses agree."""
    batch_size, rng = shape[0], np.random.default_rng(0)
    x = rng.normal(size=(BATCH_COUNT * batch_size, *shape[1:])).astype(np.float32)
    models = {}
    for variant in ("Keras", "jaxbn"):
        keras.utils.set_random_seed(0)
        model = build_model(shape[1:])
        models[variant] = jaxbn.keras.convert(model) if variant == "jaxbn" else model
        model.compile(keras.optimizers.SGD(1e-3), "sparse_categorical_crossentropy")
    *label_shape, class_count = models["Keras"].output_shape[1:]
    y = rng.integers(class_count, size=(len(x), *label_shape), dtype=np.int32)

    def call_fit(model: Any, example_count: int) -> float:
        history = model.fit(x[:example_count], y[:example_count], batch_size, verbose=0)
        return history.history["loss"][0]

    def call_predict(model: Any, example_count: int) -> object:
        return model.predict(x[:example_count], batch_size, verbose=0)

    rows = {}
    for method, call_fn in (("fit", call_fit), ("predict", call_predict)):
        first_calls = {k: _time_call(partial(call_fn, m, batch_size)) for k, m in models.items()}
        (expected, _), (actual, _) = first_calls.values()
        if method == "fit" and not np.isclose(actual, expected, rtol=1e-2):
            raise SystemExit(f"error: the first loss is {actual}, but {expected} in Keras")
        timers = {k: _timing.make_timer(call_fn, m, len(x)) for k, m in models.items()}
        times = _timing.compare_timers(timers, seconds)
        rows[method] = {f"{k}, ms per batch": round(t / BATCH_COUNT, 1) for k, t in times.items()}
        rows[method]["Speedup"] = round(times["Keras"] / times["jaxbn"], 2)
        rows[method] |= {f"{k}, first call, s": round(s, 1) for k, (_, s) in first_calls.items()}
    return rows


def _time_call(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(), time.perf_counter() - start
