"""`reestimate` and `diagnose` for a model that is a function of its params and state."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxbn._core.types import Statistics
from jaxbn._statistics.advice import STACKED_STATE_HINT
from jaxbn._statistics.diagnosis import Diagnosis, diagnose_model
from jaxbn._statistics.estimates import estimate_statistics
from jaxbn._statistics.model import PARAMS_PREFIX, Leaf, Mode, ModelSpec, Role
from jaxbn._utils import hooks, paths
from jaxbn._utils.cache_keys import make_weak_function


def reestimate[Tree](
    model: Callable[[Any, Tree, Any], Any],
    params: Any,
    state: Tree,
    batches: Iterable[Any],
    *,
    keep_layers: paths.Where = None,
    include_layers: paths.Where = None,
    mask: Callable[[Any], Any] | None = None,
    allow_unshuffled: bool = False,
) -> Tree:
    """Returns `state` with the population statistics of `batches`, for any JAX model.

    This is Algorithm 2 of Ioffe and Szegedy (2015), for every batch norm that is not frozen.

    If any layer is in training mode, those in inference mode count as frozen. `model` must call
    hand-written norms in inference mode.

    A batch counts in a channel if it has at least two values there, all finite. `renorm`, an
    unbound `axis_name` and a `ghost_size` that does not divide the batch are ignored.

    The mean of N shuffled examples has a variance of at most σ² / N. Batches are unshuffled if
    their means significantly exceed that, and their variance is over 2% of σ². This is tested at
    each norm, and on about 64 values of each example in the batch's largest array.

    Args:
        model: `model(params, state, batch)`, such as Keras's `stateless_call`. It is jitted.
        params: its weights, which stay as they are.
        state: any pytree that holds its statistics.
        batches: any iterable, shuffled as in training. One batch is held at a time.
        keep_layers: layers to treat as frozen, by the paths that `diagnose` prints: a pattern
            such as `"backbone/*"`, a list of patterns, or a function of a path.
        include_layers: hand-written norms to treat as batch norms, in the same form. One that has
            both γ and β, and normalizes a hidden activation, is detected automatically.
        mask: `mask(batch)` is false for padding. Hand-written norms exclude it if their input's
            non-channel shape matches. `lambda batch: True` includes every position.
        allow_unshuffled: continue even if the batch means differ significantly.

    >>> def model(params, state, x):
    ...     return jaxbn.batch_norm(params, state, 2 * x, training=True)
    >>> print(*jaxbn.reestimate(model, *jaxbn.init(1), [jnp.array([[0.0], [1.0]])]))
    [1.] [2.]
    """
    spec = _describe_function(model, params, state, mask)
    updates = estimate_statistics(spec, batches, keep_layers, include_layers, allow_unshuffled)
    return spec.replace_leaves(updates)[1]


def diagnose(
    model: Callable[[Any, Any, Any], Any],
    params: Any,
    state: Any,
    batches: Iterable[Any],
    *,
    keep_layers: paths.Where = None,
    include_layers: paths.Where = None,
    mask: Callable[[Any], Any] | None = None,
) -> Diagnosis:
    """Reports how well each norm's stored statistics fit `batches`. See `reestimate`.

    >>> def model(params, state, x):
    ...     return jaxbn.batch_norm(params, state, x, training=False)
    >>> jaxbn.diagnose(model, *jaxbn.init(1), [jnp.arange(16.0)[:, None]]).rows[0].flags
    ('never updated', 'stale')
    """
    spec = _describe_function(model, params, state, mask)
    return diagnose_model(spec, batches, keep_layers, include_layers)


def _describe_function(
    model: Callable[..., Any], params: Any, state: Any, mask_fn: Callable[[Any], Any] | None
) -> ModelSpec:
    """Describes the model by its pytrees, and lets each adapter add library-specific metadata."""
    if not callable(model):
        raise TypeError(
            f"model must be a function of params, state and a batch, got {type(model).__name__}. "
            "For a Flax model, use jaxbn.linen or jaxbn.nnx."
        )
    if not (mask_fn is None or callable(mask_fn)):
        raise TypeError(f"mask must be a function of a batch, got {type(mask_fn).__name__}")
    leaves = [
        Leaf(f"{PARAMS_PREFIX}/{path}", Role.PARAMETER)
        for path, _ in paths.flatten_with_paths(params)
    ]
    for path, leaf in paths.flatten_with_paths(state):
        is_candidate = np.ndim(leaf) and paths.is_statistic_name(path)
        role = Role.POSSIBLE_STATISTIC if is_candidate else Role.STATE
        leaves.append(Leaf(path, role, in_batch_stats="batch_stats" in path.split("/")))
    spec = ModelSpec(
        _call_model,
        make_weak_function(model),
        (params, state),
        tuple(leaves),
        norm_paths=tuple(paths.find_nodes(state, Statistics)),
        mask_fn=make_weak_function(mask_fn),
    )
    for refine_spec in hooks.find_hooks("refine_spec"):
        spec = refine_spec(spec, model)
    return spec


def _call_model(model: Callable[..., Any], variables: Any, batch: object, mode: Mode) -> None:
    """A function has no mode to set, so it is called as it is."""
    try:
        model(*variables, batch)
    except (AttributeError, TypeError, ValueError) as error:
        error.add_note("The model was called as model(params, state, batch).")
        shapes = [leaf.shape for leaf in jax.tree.leaves(variables) if isinstance(leaf, jax.Array)]
        if len({shape[:1] for shape in shapes}) == 1 and max(map(len, shapes)) > 1:
            error.add_note(
                f"Every array has a leading axis of {shapes[0][0]}. {STACKED_STATE_HINT}"
            )
        raise
