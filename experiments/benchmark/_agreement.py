"""Checks each variant of a network against Flax in float32, so that no wrong result is timed."""

import collections
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from ._families import Family
from ._layer_wrappers import compute_relative_error, require_agreement
from ._linen_builder import Network, sample_variables
from ._variants import NO_NORM, iter_variants


def check_logits(family: Family, x: Array, training: bool, logits: dict[str, Any]) -> None:
    """Exits if a variant's error exceeds twice Flax's own, which can be 10% in bfloat16."""
    model = Network(family.network_fn, training)
    apply_fn = partial(model.apply, mutable="batch_stats")
    expected = _run_reference(apply_fn, (sample_variables(model, x), x))[0]
    extra_tolerance = 2 * compute_relative_error(logits["Flax"], expected)
    unchecked = {NO_NORM}
    if np.isnan(extra_tolerance):
        print(f"{family.title}: the Flax model returns NaN. It is timed anyway.")
        extra_tolerance, unchecked = 0, {NO_NORM, "Flax", "Converted"}
    for name in logits.keys() - unchecked:
        require_agreement(name, logits[name], expected, extra_tolerance)


def check_gradients(family: Family, x: Array, dtype: str) -> dict[str, float]:
    """Returns each variant's largest relative gradient error. Exits if it is over twice Flax's.

    It runs a few blocks only. At random weights, depth amplifies rounding errors until Flax's own
    bfloat16 gradient has an error above 100%, and any result would pass.
    """
    family = family.make_shallow()
    create_reference = dict(iter_variants(family, x, "float32", True))["Flax"]
    expected = _group_gradients(_run_reference(*create_reference())[1])
    errors: dict[str, float] = {}
    for name, create_step in iter_variants(family, x, dtype, True):
        if name == NO_NORM:
            continue
        function, inputs = create_step()
        actual = _group_gradients(jax.jit(function)(*inputs)[1])
        errors[name] = max(compute_relative_error(actual[key], expected[key]) for key in expected)
        for key in expected:
            require_agreement(
                f"{name}'s {key} gradient", actual[key], expected[key], 2 * errors["Flax"]
            )
    return errors


def _run_reference(function: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
    """Runs `function` without TF32 matmuls. It runs once, so autotuning would only cost time."""
    with jax.default_matmul_precision("highest"):
        return jax.jit(function, compiler_options={"xla_gpu_autotune_level": 0})(*inputs)


def _group_gradients(gradients: Any) -> dict[str, np.ndarray]:
    """Concatenates the kernels, the scales and the biases. One layer's gradient may be zero."""
    groups = collections.defaultdict(list)
    for path, leaf in jax.tree.leaves_with_path(gradients):
        groups[path[-1].key].append(np.asarray(leaf).ravel())
    return {key: np.concatenate(leaves) for key, leaves in groups.items()}
