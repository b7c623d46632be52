"""Optimization barriers that stop XLA:CPU from recomputing an array in each consumer's loop."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbn._kernels.lowering import LoweringTarget, bind_custom_lowering


def materialize_vectors(target: LoweringTarget, vectors: Sequence[Array]) -> Sequence[Array]:
    """On CPU, puts equal-shape per-channel vectors behind one optimization barrier.

    Stacking them yields a single kernel, which compiles faster than one per vector.
    """
    if target.platform != "cpu":
        return vectors
    return list(lax.optimization_barrier(jnp.stack(vectors)))


def materialize_vectors_at_lowering(*vectors: Array) -> Sequence[Array]:
    """`materialize_vectors` for use while tracing, when the lowering target is not yet known."""
    return bind_custom_lowering(
        lambda *vectors: vectors,
        *vectors,
        forward=lambda target, *vectors: materialize_vectors(target, vectors),
        backward=lambda target, args, saved, cotangents: cotangents,
    )


def materialize_gradient(x: Array, axes: tuple[int, ...]) -> Array:
    """Returns x. If x is a single example, its gradient passes through an optimization barrier.

    XLA would otherwise recompute that gradient for every weight of the preceding layer.
    """
    return _apply_tangent_barrier(x) if all(x.shape[axis] == 1 for axis in axes) else x


_apply_tangent_barrier = jax.custom_jvp(lambda x: x)
_apply_tangent_barrier.defjvp(lambda x, dx: (*x, lax.optimization_barrier(*dx)))


def make_dependent_zero(x: Array) -> Array:
    """Returns a scalar 0 that is computed from x, so that its users are scheduled after x.

    XLA:CPU runs each operation as early as it can, which would keep all such results in memory.
    """
    return jnp.copysign(0.0, x[(0,) * x.ndim])
