"""How a layer reports its input's moments while `reestimate` or `diagnose` traces a model.

In that trace, each layer leaves its state unchanged and binds `record_p` on it. `_statistics/`
interprets the primitive: it follows the state back to the model's arrays, accumulates the moments,
and returns whether the layer is frozen. No model or library has to carry any extra state.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching
from jax.typing import ArrayLike

from jaxbn._core.moments import Moments
from jaxbn._core.running import MomentsAccumulator
from jaxbn._core.types import Statistics

# Unlike a global variable, this is thread-local and part of `jit`'s cache key.
IS_COLLECTING = jax.make_user_context(False)
LAYER_SCOPE = "jaxbn_layer"  # The analysis does not look inside operations under this name.
# Tags for `checkpoint_name`, by which a library that tracks its variables' updates reports them.
TRACKED_TAG, UPDATED_TAG = "jaxbn_tracked", "jaxbn_updated"


@dataclasses.dataclass(frozen=True)
class StateCodec:
    """Converts between a library's stored variables and the statistics that they stand for.

    `variables` is a pytree whose first two leaves hold a value per channel, for the mean and the
    variance. A subclass's methods get one layer's JAX arrays while tracing, and afterwards NumPy
    arrays with any leading axes that `scan` or `vmap` stacked.
    """

    def read_state(self, variables: Any) -> Statistics:
        """Returns the statistics that inference normalizes with, in the first leaf's shape."""
        return variables

    def write_state(self, variables: Any, state: Statistics) -> Any:
        """Returns new variables that stand for `state`, and that training can continue from."""
        return state

    def get_step_count(self, variables: Any) -> int | None:
        """Returns the number of training calls so far, if the library counts them."""
        return None


@dataclasses.dataclass(frozen=True)
class LayerMetadata:
    """The static facts about one call of a layer."""

    training: bool | None  # Whether the call would update the statistics. None if unknown.
    frozen: bool = False  # Whether no call ever would.
    codec: StateCodec | None = None  # None for jaxbn's own state types.
    path: str | None = None  # By default, the common parent of the mean's and variance's paths.
    # These describe per-step statistics.
    min_count: int = 0
    table_size: int | None = None  # Of the whole table, if the call reads only one row.
    freezes_siblings: bool = False  # The norms of an LSTM share one mode.

    @property
    def updates_state(self) -> bool:
        return bool(self.training) and not self.frozen


class Observation(NamedTuple):
    """What one or more calls saw in each channel."""

    accumulator: MomentsAccumulator
    epsilon: Array
    padded: Array  # Positive if the moments may include padding.


def record_moments(
    metadata: LayerMetadata,
    variables: object,
    moments: Moments | MomentsAccumulator,
    epsilon: ArrayLike,
) -> Array:
    """Reports a call's moments, and returns whether it must normalize with stored statistics."""
    if isinstance(moments, Moments):
        moments = MomentsAccumulator(moments, *[jnp.zeros_like(moments.var)] * 2)
    zeros = jnp.zeros_like(moments.between_batch_var)
    observation = Observation(moments, jnp.full_like(zeros, epsilon), zeros)
    arrays, tree = jax.tree.flatten(lax.stop_gradient((variables, observation)))
    return record_p.bind(*arrays, metadata=metadata, tree=tree)


@contextlib.contextmanager
def enter_layer() -> Iterator[None]:
    """Marks a layer's own arithmetic, in which calls of other layer functions record nothing."""
    with IS_COLLECTING(False), jax.named_scope(LAYER_SCOPE):
        yield


def collect_with[LayerFn: Callable[..., object]](
    collect_fn: Callable[..., Array],
) -> Callable[[LayerFn], LayerFn]:
    """Decorates a layer function. While collecting, `collect_fn` computes y in its place."""

    def decorate_layer(layer_fn: Any) -> Any:
        @functools.wraps(layer_fn)
        def dispatch_call(params: object, state: object, *args: object, **options: object) -> Any:
            if IS_COLLECTING.value:
                return collect_fn(params, state, *args, **options), state
            return layer_fn(params, state, *args, **options)

        return dispatch_call

    return decorate_layer


@contextlib.contextmanager
def patch_method(cls: object, name: str, replacement_fn: Callable[..., object]) -> Iterator[None]:
    """Sends this thread's calls while collecting to `replacement_fn(original, self, ...)`."""
    original = vars(cls)[name]

    @functools.wraps(original)
    def dispatch_call(*args: object, **kwargs: object) -> object:
        if IS_COLLECTING.value:
            return replacement_fn(original, *args, **kwargs)
        return original(*args, **kwargs)

    setattr(cls, name, dispatch_call)
    try:
        yield
    finally:
        setattr(cls, name, original)


def _batching_rule(
    arrays: Sequence[Array], dims: Sequence[int | None], **params: object
) -> tuple[Array, int]:
    """Records the mapped calls one after another, since they may share their statistics."""
    stacked = jax.vmap(lambda *slices: slices, tuple(dims))(*arrays)
    return lax.map(lambda slices: record_p.bind(*slices, **params), stacked), 0


record_p = Primitive("jaxbn_record_moments")
record_p.def_abstract_eval(lambda *_, **__: ShapedArray((), jnp.bool))
batching.primitive_batchers[record_p] = _batching_rule
