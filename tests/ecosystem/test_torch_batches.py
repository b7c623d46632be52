"""Batches as PyTorch's loaders yield them."""

from collections import UserDict

import numpy as np
import pytest
import torch
from flax import nnx

import jaxbn
from tests.support.population import compute_population
from tests.support.reference import assert_trees_close, sample_normal

BATCHES = [sample_normal((rows, 3), rows, 10, 2) for rows in (8, 8, 5)]


def test_batches_from_a_torch_loader():
    batches = [
        UserDict(
            image=torch.tensor(np.array(x), requires_grad=True),
            file=[f"{i}-{j}.png" for j in range(len(x))],
        )
        for i, x in enumerate(BATCHES)
    ]
    model = nnx.Sequential(nnx.BatchNorm(3, rngs=nnx.Rngs(0)))
    jaxbn.nnx.reestimate(model, batches, method=lambda m, batch: m(batch["image"]))
    assert_trees_close(
        (model.layers[0].mean[...], model.layers[0].var[...]), compute_population(BATCHES)
    )
    assert_trees_close(
        jaxbn.population_statistics(batch["image"] for batch in batches),
        compute_population(BATCHES),
    )
    with pytest.raises(TypeError, match="reads a str in a batch"):
        jaxbn.nnx.reestimate(
            model, batches, method=lambda m, b: m(b["image"] * (b["file"][0] == "a"))
        )
