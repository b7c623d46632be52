"""The ways to run one Flax network: as written, converted, fused, and without its norms."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxbn

from .. import _training
from ._families import Family
from ._linen_builder import Network, sample_variables

NO_NORM = "No norm"
# A function whose first result is the logits, and its arguments.
Step = tuple[Callable[..., Any], tuple[Any, ...]]


def iter_variants(
    family: Family, x: Any, dtype: str, training: bool
) -> Iterator[tuple[str, Callable[[], Step]]]:
    """Yields `(name, create_step)` for each way to run one Flax model."""
    model = Network(family.network_fn, training, jnp.dtype(dtype))

    def create_step(model: Any, transform: Callable[..., Any] = lambda f: f) -> Step:
        variables = sample_variables(model, x)
        if training:
            apply_fn = transform(
                lambda variables, x: model.apply(variables, x, mutable="batch_stats")
            )
            return partial(_compute_gradients, apply_fn), (variables, x)
        # As in deployment, the weights are closed over.
        return transform(lambda x: [model.apply(variables, x)]), (x,)

    yield "Flax", partial(create_step, model)
    yield "Converted", partial(create_step, jaxbn.linen.convert(model))
    yield "Fused", partial(create_step, jaxbn.linen.convert(model), jaxbn.fuse)
    yield NO_NORM, partial(create_step, model.clone(has_norm=False))


def compute_loss(logits: Array) -> Array:
    flat_logits = logits.reshape(-1, logits.shape[-1]).astype(jnp.float32)
    labels = jnp.arange(len(flat_logits)) % flat_logits.shape[1]
    return _training.compute_cross_entropy(flat_logits, labels)


def _compute_gradients(apply_fn: Callable[..., Any], variables: Any, x: Array) -> Any:
    def loss_fn(params: Any) -> tuple[Array, Any]:
        logits, state = apply_fn(variables | {"params": params}, x)
        return compute_loss(logits), (logits, state)

    gradients, (logits, state) = jax.grad(loss_fn, has_aux=True)(variables["params"])
    return logits, gradients, state
