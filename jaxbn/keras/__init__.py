"""The layer and tools for Keras 3, on its JAX backend."""

try:
    import keras  # noqa: F401
except ModuleNotFoundError as error:
    # Keras imports TensorFlow unless it is given another backend.
    error.add_note("jaxbn.keras needs Keras 3, with KERAS_BACKEND=jax in the environment.")
    raise

from jaxbn.keras._convert import convert
from jaxbn.keras._layer import BatchNormalization
from jaxbn.keras._tools import ReestimateCallback, diagnose, reestimate

__all__ = ["BatchNormalization", "ReestimateCallback", "convert", "diagnose", "reestimate"]
