"""Algorithm 2 in float64 NumPy."""

import numpy as np

import jaxbn
from tests.support import reference


def compute_population(batches):
    """Returns the mean and variance. A batch of one value has no variance, and is left out."""
    batches = [reference.to_float64(batch) for batch in batches]
    batches = [batch.reshape(-1, batch.shape[-1]) for batch in batches]
    batches = [batch for batch in batches if len(batch) > 1]
    squares = sum(len(batch) * batch.var(0) for batch in batches)
    return np.concatenate(batches).mean(0), squares / sum(len(batch) - 1 for batch in batches)


def normalize_batch(batch):
    return reference.batch_norm(*jaxbn.init(batch.shape[-1]), batch).y


def compute_two_layer_population(batches):
    """Returns the statistics of norm → square → norm, where the first uses each batch's own."""
    squares = [normalize_batch(batch) ** 2 for batch in batches]
    return compute_population(batches), compute_population(squares)
