"""The order in which an H100 adds the per-channel sums. No GPU is needed."""

import math
import re

import jax
import jax.numpy as jnp
import pytest

from jaxbn._kernels.gpu import packed_sums
from tests.support import h100_model

pytestmark = pytest.mark.optimized


def list_serial_sum_lengths(shape):
    """Returns the number of terms in each reduction of a loop fusion, which one thread adds."""
    axes = tuple(range(len(shape) - 1))
    compiled = h100_model.compile_for_h100(
        lambda x: packed_sums.sum_pair([x, x * x], axes), jax.ShapeDtypeStruct(shape, jnp.float32)
    )
    hlo = compiled.as_text()
    computations = h100_model.parse_computations(hlo)
    return [
        math.ceil(body[op.operands[0]].bytes / op.bytes)
        for body in map(computations.get, re.findall(r"kind=kLoop, calls=(%[\w.-]+)", hlo))
        for op in body.values()
        if op.opcode == "reduce"
    ]


@pytest.mark.parametrize("shape", [(64, 24, 24, 2), (1024, 2), (8192, 4), (5003, 3), (4096, 8)])
def test_few_channels_have_no_long_serial_sum(shape):
    """On an H200, 128 serial additions gave the first shape a variance error of 2.9e-5."""
    assert max(list_serial_sum_lengths(shape)) <= packed_sums.MAX_LOOP_FUSION_ROWS
