"""The state of a Haiku `BatchNorm`, which its `mean_ema` and `var_ema` submodules own."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import haiku as hk
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbn._adapters import debiased
from jaxbn._core.types import State, get_compute_dtype
from jaxbn._layers.collection import StateCodec
from jaxbn._statistics.advice import STACKED_STATE_HINT

# Matches the name of an average's module, and captures the name of its layer.
AVERAGE_MODULE_NAME = re.compile(r"(.*)/~/(?:mean|var)_ema")


class Variables(NamedTuple):
    """Each field pairs the variable of that name in `mean_ema` with that in `var_ema`."""

    average: State
    hidden: State
    counter: State


def load_pair(
    layer: hk.BatchNorm, name: str, shape: tuple[int, ...], *dtype_and_init: Any
) -> State:
    """Returns the variable `name` of both averages, which must have the size of `shape`."""
    stored = _map_averages(layer, lambda _: jnp.asarray(hk.get_state(name, shape, *dtype_and_init)))
    if stored.mean.size != math.prod(shape):
        raise ValueError(
            f"the state of {layer.module_name} has shape {stored.mean.shape}, but its inputs need "
            f"{shape}. {STACKED_STATE_HINT}"
        )
    return stored


def store_variables(layer: hk.BatchNorm, variables: Variables) -> None:
    def store_fields(index: int) -> None:
        for name, pair in variables._asdict().items():
            hk.set_state(name, pair[index])

    _map_averages(layer, store_fields)


def _map_averages(layer: hk.BatchNorm, function: Callable[[int], Any]) -> State:
    """Runs `function(0)` as a method of `mean_ema`, and `function(1)` as one of `var_ema`."""

    def run_as_method(index: int, average: hk.ExponentialMovingAverage) -> Array:
        def replace_call(method: Any, args: tuple, kwargs: dict, context: hk.MethodContext) -> Any:
            # The model's own interceptors may call other methods meanwhile.
            is_own_call = context.module is average and context.method_name == "__call__"
            return function(index) if is_own_call else method(*args, **kwargs)

        with _preserve_precision(), hk.intercept_methods(replace_call):
            return average(0.0)

    return State(run_as_method(0, layer.mean_ema), run_as_method(1, layer.var_ema))


def _preserve_precision() -> contextlib.AbstractContextManager[None]:
    """Stops a mixed-precision policy from rounding the state to half precision as it is read."""
    if (policy := hk.mixed_precision.current_policy()) is None:
        return contextlib.nullcontext()
    dtype = get_compute_dtype(policy.compute_dtype)
    policy = dataclasses.replace(policy, compute_dtype=dtype, output_dtype=dtype)
    return hk.mixed_precision.push_policy(hk.ExponentialMovingAverage, policy)


@dataclasses.dataclass(frozen=True)
class HaikuCodec(StateCodec):
    def read_state(self, variables: Variables) -> State:
        return variables.average

    def write_state(self, variables: Variables, state: Any) -> Any:
        """At `CONVERGED_COUNT` there is no bias to correct, so `hidden` equals `average`."""
        counters = (np.maximum(counter, debiased.CONVERGED_COUNT) for counter in variables.counter)
        return Variables(state, state, State._make(counters))

    def get_step_count(self, variables: Variables) -> int:
        return int(variables.counter.mean.max())
