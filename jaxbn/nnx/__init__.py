"""Layers and tools for `flax.nnx`."""

from jaxbn.nnx._convert import convert
from jaxbn.nnx._fold import fold_into
from jaxbn.nnx._layers import LSTM, BatchNorm, OnlineNorm
from jaxbn.nnx._tools import diagnose, norm_params, observe_gradients, reestimate

__all__ = [
    "LSTM",
    "BatchNorm",
    "OnlineNorm",
    "convert",
    "diagnose",
    "fold_into",
    "norm_params",
    "observe_gradients",
    "reestimate",
]
