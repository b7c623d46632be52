"""Avoids a bfloat16 miscompilation in XLA's CPU compiler, which JAX 0.12.2 does not have.

XLA fuses a reduction with the elementwise operations and convolutions before it. That fusion
returns NaN if two bfloat16 `max` or `min` operations in it share a constant, as two ReLUs do.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

IS_XLA_AFFECTED = jax.__version_info__ < (0, 12, 2)


def is_affected(*dtypes: np.dtype) -> bool:
    return IS_XLA_AFFECTED and jnp.dtype("bfloat16") in dtypes


def end_fusion(y: Array) -> Array:
    """Returns `y` through a `select`, which that fusion cannot contain.

    Unlike an optimization barrier, `select` is supported by `jet` and by exporters.
    """
    return lax.select(y == y, y, -y)
