"""The description of a model that each adapter gives to `reestimate` and `diagnose`."""

import enum
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

PARAMS_PREFIX = "params:"  # It starts a parameter's path, which no state has.
# How a model is called: as the user asked, as a training step would call it, or with the mode flags
# of its submodules set for training.
type Mode = Literal["given", "training", "submodules"]


class Role(enum.Enum):
    """What a model's library says about one of its arrays."""

    PARAMETER = enum.auto()
    STATE = enum.auto()
    POSSIBLE_STATISTIC = enum.auto()  # State whose name or collection suggests a batch norm's.
    AUXILIARY = enum.auto()  # State that must be written together with its layer's statistics.
    FROZEN = enum.auto()  # State that training does not update.


class Leaf(NamedTuple):
    """One leaf of a model's variables."""

    path: str
    role: Role
    in_batch_stats: bool = False  # Whether it is stored where Flax keeps batch norm statistics.


class ModelSpec(NamedTuple):
    """A model of any library."""

    # `apply_fn(settings, variables, batch, mode)` calls the model. It returns, by leaf index, the
    # new value of each variable that it is certain to have treated as training would.
    apply_fn: Callable[[Any, Any, Any, Mode], Mapping[int, Any] | None]
    settings: object  # Its arrays are traced. Its other leaves key the compilation cache.
    variables: Any
    leaves: tuple[Leaf, ...]  # One for each leaf of `variables`.
    norm_paths: tuple[str, ...] = ()  # The layers that are known to exist, called or not.
    training_modes: tuple[Mode, ...] = ()  # Those that may show which layers train.
    has_lost_modes: bool = False  # Whether `eval` has overwritten each layer's own mode.
    cache_key: object = None  # Anything else whose change needs a new trace.
    mask_fn: Callable[[Any], Any] | None = None  # Of a batch, for hand-written norms.

    def replace_leaves(self, updates: Mapping[int, np.ndarray]) -> Any:
        """Returns `variables` with new arrays at these leaf indices, placed as the old ones."""
        arrays, tree = jax.tree.flatten(self.variables)
        for index, new in updates.items():
            old = arrays[index]
            sharding = old.sharding if getattr(old, "committed", False) else None
            arrays[index] = new if isinstance(old, np.ndarray) else jax.device_put(new, sharding)
        return tree.unflatten(arrays)
