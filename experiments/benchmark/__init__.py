"""Benchmark jaxbn against Flax, PyTorch (if it is installed) and a memory copy, on this machine.

layer: forward plus backward of one layer, over many shapes. features: every feature through every
interface, with compile time and memory. networks: ten families of network, in training and at
inference. A family's name runs that one alone. On a GPU, it adds device time, kernel counts and
the cost of the norms.
onnx: exported networks in ONNX Runtime, against exports of the unconverted Flax model.
keras: fit and predict on Keras's applications, converted against unconverted.
With --family, it builds that family in Keras.
equinox, haiku: the families in that library, converted and fused against as written.
picture: draws the saved results of networks.
"""

import argparse
import math
import multiprocessing
import os
import platform
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import flax
import jax

from .. import InputError, _report, _training
from . import _features, _keras, _layer, _libraries, _network, _onnx, _picture

SUITES = {
    "layer": _layer,
    "features": _features,
    **dict.fromkeys(["networks", *_network.FAMILIES], _network),
    "onnx": _onnx,
    "keras": _keras,
    "equinox": _libraries,
    "haiku": _libraries,
    "picture": _picture,
}
# By default glibc unmaps large freed blocks, and the page faults change timings by up to 3x.
ALLOCATOR_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": "4000000000",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "MALLOC_TOP_PAD_": "268435456",
    "MALLOC_ARENA_MAX": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # PyTorch needs GPU memory too.
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def parse_shape(text: str) -> tuple[int, ...]:
        sizes = tuple(int(size) if size.strip().isdigit() else 0 for size in text.split(","))
        if len(sizes) < 2 or min(sizes) < 1 or math.prod(sizes[:-1]) < 2:
            raise argparse.ArgumentTypeError(
                "must be positive sizes with channels last and 2 or more values per channel, "
                f"such as 32,64; got {text}"
            )
        return sizes

    parser.add_argument("suite", nargs="?", choices=SUITES, default="layer", help="default: layer")
    parser.add_argument(
        "--shape",
        type=parse_shape,
        action="append",
        help="input shape, channels last: 32,14,14,256",
    )
    parser.add_argument(
        "--batch-size",
        type=_training.make_positive_parser(int),
        help="for networks; default: each family's own",
    )
    parser.add_argument(
        "--seconds", type=_training.make_positive_parser(float), help="timing duration per row"
    )
    parser.add_argument(
        "--feature", choices=_features.FEATURES, action="append", help="repeatable; default: all"
    )
    parser.add_argument(
        "--family", choices=_network.FAMILIES, action="append", help="repeatable; default: all"
    )
    parser.add_argument(
        "--mode",
        choices=_network.MODES,
        action="append",
        help="for networks; repeatable; default: all",
    )
    parser.add_argument(
        "--dtype",
        choices=_network.DTYPES,
        action="append",
        help="for networks; repeatable; default: all",
    )


def run_command(args: argparse.Namespace) -> _report.ExperimentOutput:
    if args.feature and args.suite != "features":
        raise InputError(f"--feature requires the `features` suite, got `{args.suite}`")
    # The allocator reads its settings when a process starts.
    spawn_context = multiprocessing.get_context("spawn")
    with (
        mock.patch.dict(os.environ, ALLOCATOR_ENVIRONMENT),
        ProcessPoolExecutor(1, spawn_context) as executor,
    ):
        return executor.submit(dispatch_suite, args).result()


def dispatch_suite(args: argparse.Namespace) -> _report.ExperimentOutput:
    """Runs `args.suite` in this process, and adds the machine description to its results.

    The output is pickled, so its figure must not use Matplotlib's unpicklable categorical axes.
    """
    if args.suite == "features":
        jax.config.update("jax_num_cpu_devices", 2)  # For the sharded rows.
    machine = (
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} {platform.machine()} cores, "
        f"JAX {jax.__version__}, Flax {flax.__version__}"
    )
    print(machine, flush=True)
    output = SUITES[args.suite].run_suite(args)
    return output._replace(results={"machine": machine, **output.results})
