"""Layers and tools for `flax.linen`."""

from jaxbn.linen._convert import convert
from jaxbn.linen._layers import LSTM, BatchNorm, OnlineNorm
from jaxbn.linen._tools import diagnose, norm_params, observe_gradients, reestimate

__all__ = [
    "LSTM",
    "BatchNorm",
    "OnlineNorm",
    "convert",
    "diagnose",
    "norm_params",
    "observe_gradients",
    "reestimate",
]
