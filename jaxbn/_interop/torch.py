"""Reads PyTorch's batch norm weights, without importing PyTorch."""

import difflib
import reprlib
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbn._core.types import Params, State, get_compute_dtype, init
from jaxbn._utils.tensors import convert_tensor

ENTRY_NAMES = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


def from_torch(
    state_dict: Mapping[str, Any],
    prefix: str = "",
    *,
    use_bias: bool = True,
    track_running_stats: bool = True,
    allow_damaged: bool = False,
) -> tuple[Params, State]:
    """Copies one `torch.nn.BatchNorm*d` out of a state dict of tensors or arrays.

    Half precision is upcast to float32. A layer with `affine=False` has `Params(None, None)`.

    Args:
        state_dict: from `model.state_dict()`, `torch.load` or safetensors.
        prefix: the layer's name, such as `"layer1.0.bn1"`. Empty for the layer's own state dict.
        use_bias: pass `False` for a layer that has a weight and no bias.
        track_running_stats: pass `False` for a batch norm that has no running statistics, whose
            keys are the same as a LayerNorm's. Its state is the initial one: use `adapt=1`.
        allow_damaged: load statistics that are negative or not finite, to re-estimate them.

    >>> weights = {"bn.running_mean": np.array([3.0]), "bn.running_var": np.array([4.0])}
    >>> params, state = jaxbn.from_torch(weights, "bn")
    >>> print(params, *state)
    Params(scale=None, bias=None) [3.] [4.]
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"state_dict must be a mapping, got {type(state_dict).__name__}. "
            "For a model, pass model.state_dict()."
        )
    key_prefix = prefix.removesuffix(".") + "." if prefix else ""

    entry_names = {
        str(key).removeprefix(key_prefix) for key in state_dict if str(key).startswith(key_prefix)
    }
    # Pruning, weight norm and parametrizations store γ under other keys.
    unknown_keys = sorted(key_prefix + name for name in entry_names if name not in ENTRY_NAMES)
    if unknown_keys and key_prefix + "running_mean" in state_dict:
        raise ValueError(
            f"state_dict has keys that are not a batch norm's: {unknown_keys}. Make pruning or a "
            "parametrization permanent first, as with torch.nn.utils.prune.remove, or delete "
            "the keys if they are unused."
        )

    def read_array(name: str, hint: str = "") -> Array:
        if key_prefix + name not in state_dict:
            closest_keys = difflib.get_close_matches(
                key_prefix + name, map(str, state_dict), n=5, cutoff=0
            )
            raise ValueError(
                f"state_dict has no {key_prefix + name!r}. The closest keys: {closest_keys}.{hint}"
            )
        array = np.asarray(convert_tensor(state_dict[key_prefix + name]))
        # Copy, because PyTorch updates its tensors in place.
        values = jnp.asarray(np.array(array, get_compute_dtype(array.dtype)))
        is_statistic = name.startswith("running")
        is_invalid = ~jnp.isfinite(values) | ((values < 0) if name == "running_var" else False)
        if is_invalid.any() and not (is_statistic and allow_damaged):
            hint = "Pass allow_damaged=True to load it anyway, then re-estimate the statistics."
            hint = hint if is_statistic else "Training diverged: use an earlier checkpoint."
            raise ValueError(
                f"{key_prefix + name!r} is {values[is_invalid][0]} in {int(is_invalid.sum())} of "
                f"{values.size} channels. {hint}"
            )
        return values

    # The keys do not distinguish an untracked batch norm from a LayerNorm, GroupNorm or PReLU.
    has_only_params = (
        entry_names in ({"weight", "bias"}, {"weight"})
        and np.ndim(state_dict[key_prefix + "weight"]) == 1
    )
    if track_running_stats:
        hint = (
            " A LayerNorm, GroupNorm or PReLU has these keys, so check prefix. For a batch norm "
            "without running statistics, pass track_running_stats=False."
        )
        mean = read_array("running_mean", hint if has_only_params else "")
        state = State(mean, read_array("running_var"))
    elif has_only_params:
        _, state = init(len(read_array("weight")))
    else:
        raise ValueError(
            "track_running_stats=False requires only a 1-D weight and an optional bias under "
            f"prefix={prefix!r}, got the keys {reprlib.repr(sorted(entry_names))}. Check prefix, "
            "or omit track_running_stats if the layer has running statistics."
        )
    params = Params(None, None)
    if key_prefix + "weight" in state_dict or key_prefix + "bias" in state_dict:
        has_bias = use_bias or key_prefix + "bias" in state_dict
        hint = " If the layer has no bias, pass use_bias=False."
        params = Params(read_array("weight"), read_array("bias", hint) if has_bias else None)
    shapes = [array.shape for array in (*params, *state) if array is not None]
    if len(set(shapes)) > 1:
        raise ValueError(f"the arrays under {prefix!r} must have one shape, got {shapes}")
    return params, state
