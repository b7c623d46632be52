"""Builds the network families in Haiku, with its own convolutions and `BatchNorm`."""

from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
from jax import Array

import jaxbn.haiku

from ._linen_builder import LinenBuilder


class _HaikuBuilder(LinenBuilder):
    """The layers without parameters are plain functions, which it shares with linen."""

    def apply_conv(
        self, x: Array, width: int, kernel_size: int = 1, stride: int = 1, groups: int = 1
    ) -> Array:
        options = {"with_bias": False, "feature_group_count": groups, "name": "conv"}
        data_format = "channels_last"
        return hk.ConvND(
            x.ndim - 2, width, kernel_size, stride, data_format=data_format, **options
        )(x)

    def apply_dense(self, x: Array, width: int) -> Array:
        return hk.Linear(width)(x)

    def apply_norm(self, x: Array) -> Array:
        return hk.BatchNorm(True, True, 0.9)(x, self.training)


def build_network(
    network_fn: Callable[..., Array], x: Array, is_converted: bool
) -> tuple[Callable[..., Any], Any, Any]:
    """Returns `apply_fn(params, state, x, training)`, the parameters and the state."""

    def forward_fn(x: Array, training: bool) -> Array:
        return network_fn(_HaikuBuilder(training, x.dtype, has_norm=True), x)

    network = hk.transform_with_state(
        jaxbn.haiku.convert(forward_fn) if is_converted else forward_fn
    )
    params, state = network.init(jax.random.key(0), x[:1], True)
    return hk.without_apply_rng(network).apply, params, state
