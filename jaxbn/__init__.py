"""Batch Normalization for JAX. `jaxbn.linen` and `jaxbn.nnx` hold the Flax layers."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxbn._core.folding import fold, fold_into
from jaxbn._core.schedules import cumulative_momentum, debiased_momentum, renorm_warmup
from jaxbn._core.types import OnlineState, Params, Renorm, State, StepState, init
from jaxbn._fusion.fuse import fuse
from jaxbn._fusion.report import FusionReport
from jaxbn._interop.onnx import to_onnx
from jaxbn._interop.torch import from_torch
from jaxbn._layers.online import init_online, observe_gradients, online_norm
from jaxbn._layers.recurrent.sequences import Carry
from jaxbn._layers.recurrent.steps import batch_norm_step, init_steps
from jaxbn._layers.standard import batch_norm
from jaxbn._statistics.diagnosis import Diagnosis
from jaxbn._statistics.functional import diagnose, reestimate
from jaxbn._statistics.population import population_statistics
from jaxbn._verify.backward import backward
from jaxbn._verify.gradient_check import GradientReport, check_gradients

if TYPE_CHECKING:
    from jaxbn import equinox as equinox
    from jaxbn import haiku as haiku
    from jaxbn import keras as keras
    from jaxbn import linen as linen
    from jaxbn import nnx as nnx

__version__ = "0.4.0"

__all__ = [
    "Carry",
    "Diagnosis",
    "FusionReport",
    "GradientReport",
    "OnlineState",
    "Params",
    "Renorm",
    "State",
    "StepState",
    "backward",
    "batch_norm",
    "batch_norm_step",
    "check_gradients",
    "cumulative_momentum",
    "debiased_momentum",
    "diagnose",
    "fold",
    "fold_into",
    "from_torch",
    "fuse",
    "init",
    "init_online",
    "init_steps",
    "observe_gradients",
    "online_norm",
    "population_statistics",
    "reestimate",
    "renorm_warmup",
    "to_onnx",
]


def __getattr__(name: str) -> ModuleType:
    # Flax is slow to import, so the layers load on first use.
    if name in ("linen", "nnx", "keras", "equinox", "haiku"):
        return importlib.import_module(f"jaxbn.{name}")
    raise AttributeError(f"module 'jaxbn' has no attribute {name!r}")
