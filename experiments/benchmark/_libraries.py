"""The network families in Equinox or Haiku: as written, against converted and fused."""

import argparse
import importlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxbn

from .. import InputError, _report
from . import _layer_wrappers, _network, _timing
from ._families import Family
from ._variants import compute_loss


def run_suite(args: argparse.Namespace) -> _report.ExperimentOutput:
    try:
        builder = importlib.import_module(f"._{args.suite}_builder", __package__)
    except ModuleNotFoundError as error:
        raise InputError(f"{error}. Install it: pip install equinox dm-haiku") from None
    rows = {}
    families, dtypes = _network.select_families(args), args.dtype or ["float32"]
    for family, dtype in itertools.product(families, dtypes):
        x = _layer_wrappers.sample_input(_network.select_shape(args, family), jnp.dtype(dtype), 0)
        for mode, row in measure_network(builder.build_network, family, x, args).items():
            rows[f"{family.title}, {mode}, {dtype}"] = row
            print(f"{family.title}, {mode}, {dtype}, input {x.shape}: {row}", flush=True)
    return _network.report_speedups(args.suite, rows)


def measure_network(
    build_network: Callable[..., Any], family: Family, x: Array, args: argparse.Namespace
) -> dict[str, dict[str, float]]:
    """Returns a row for each mode. Exits unless the two variants' losses agree."""
    programs: dict[str, dict[str, Callable[[], Any]]] = {"training": {}, "inference": {}}
    for name in (args.suite.title(), "jaxbn"):
        apply_fn, params, state = build_network(family.network_fn, x, name == "jaxbn")
        transform = jaxbn.fuse if name == "jaxbn" else lambda function: function
        loss_fn = transform(partial(_apply_with_loss, apply_fn))
        step = jax.jit(jax.value_and_grad(partial(loss_fn, True), has_aux=True))
        programs["training"][name] = partial(step, params, state, x)
        (_, trained_state), _ = step(params, state, x)  # A fresh state has no variance.
        # As in deployment, the weights are closed over.
        predict = jax.jit(partial(loss_fn, False, params, trained_state))
        programs["inference"][name] = partial(predict, x)

    rows = {}
    for mode in args.mode or programs:
        expected, actual = (jax.tree.leaves(program())[0] for program in programs[mode].values())
        tolerance = 0.05 * (x.dtype == jnp.bfloat16)
        _layer_wrappers.require_agreement(f"jaxbn's {mode} loss", actual, expected, tolerance)
        timers = {name: _timing.make_timer(program) for name, program in programs[mode].items()}
        times = _timing.compare_timers(timers, args.seconds or 3)
        rows[mode] = {f"{name}, ms": round(time, 1) for name, time in times.items()}
        rows[mode]["Speedup"] = round(times[args.suite.title()] / times["jaxbn"], 2)
    return rows


def _apply_with_loss(
    apply_fn: Callable[..., Any], training: bool, params: Any, state: Any, x: Array
) -> tuple[Array, Any]:
    logits, state = apply_fn(params, state, x, training)
    return compute_loss(logits), state if training else None
