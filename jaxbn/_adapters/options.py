"""The layers' options, and the libraries' conventions where they differ from `batch_norm`'s."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxbn._core import validation
from jaxbn._core.types import Implementation, Renorm, Statistics, get_compute_dtype, is_integer
from jaxbn._layers.standard import DEFAULTS, ActivationLike

MomentumLike = ArrayLike | Callable[[Array], ArrayLike]
RenormLike = Renorm | Callable[[Array], Renorm]


@dataclasses.dataclass(eq=False, repr=False)
class ExtraOptions:
    """The arguments that jaxbn's `BatchNorm` adds to Flax's. `batch_norm` has all but `frozen`."""

    frozen: bool = False
    unbiased: bool = False
    ghost_size: int | None = None
    renorm: RenormLike | None = None
    activation: ActivationLike = None
    implementation: Implementation | None = None
    adapt: float | None = None


EXTRA_DEFAULTS = dataclasses.asdict(ExtraOptions())
# The layer attributes that configure the computation.
OPTION_NAMES = tuple(
    name for name in (*DEFAULTS, "frozen") if name not in ("training", "mask", "residual")
)
# The options that a single call may set.
CALL_OPTION_NAMES = ("mask", "residual", "activation", "momentum", "renorm", "adapt")


def get_layer_options(layer: object) -> dict[str, Any]:
    """Reads the options of jaxbn's layer or Flax's."""
    return {name: getattr(layer, name, EXTRA_DEFAULTS.get(name)) for name in OPTION_NAMES}


def drop_unset(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options that are not `None`, which override a layer's own."""
    return {name: value for name, value in options.items() if value is not None}


def require_known_options(options: Mapping[str, Any], names: Sequence[str]) -> None:
    if unknown := options.keys() - names:
        raise TypeError(f"{min(unknown)!r} is not an option. The options are {', '.join(names)}.")


def validate_options(options: Mapping[str, Any], excluded: Sequence[str] = ()) -> None:
    """Validates the options that do not depend on the input."""
    require_known_options(options, [name for name in OPTION_NAMES if name not in excluded])
    if not callable(momentum := options.get("momentum", 0)):
        validation.validate_scalar("momentum", momentum, 0, 1)
    if not ((renorm := options.get("renorm")) is None or callable(renorm)):
        validation.validate_renorm(renorm)
    validation.validate_epsilon(options.get("epsilon", 0))
    validation.validate_adapt(options.get("adapt"))
    validation.validate_flag("frozen", options.get("frozen", False))


def get_schedules(options: Mapping[str, Any]) -> dict[str, Callable[[Array], object]]:
    """Returns the options that are functions of the training step."""
    return {name: options[name] for name in ("momentum", "renorm") if callable(options.get(name))}


def validate_mode(name: str, value: object) -> bool:
    # The libraries' layers also accept integers, such as 0 and 1.
    return bool(value) if is_integer(value) else validation.validate_flag(name, value)


def get_promoted_dtype(*trees: object) -> np.dtype:
    """Returns Flax's default output dtype for the inputs and params in `trees`."""
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*jax.tree.leaves(trees))
    return dtype if jnp.issubdtype(dtype, jnp.inexact) else get_compute_dtype()


def promote_to_floats(x: ArrayLike) -> Array:
    return jnp.asarray(x, get_promoted_dtype(x))


def widen_state[StateType: Statistics](state: StateType) -> StateType:
    """Casts `state` to at least float32, since a moving average stalls in half precision."""
    # A complex layer of Equinox or Haiku stores a complex variance.
    state = state._replace(var=state.var.real) if jnp.iscomplexobj(state.var) else state
    return state._make(
        a if a.dtype == get_compute_dtype(a.dtype) else a.astype(get_compute_dtype(a.dtype))
        for a in state
    )
