"""Builds the network families in Equinox, which runs one example at a time, channels first."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

import jaxbn.equinox

from ._families import LayerBuilder
from ._linen_builder import apply_named_activation


@dataclasses.dataclass
class _EquinoxBuilder(LayerBuilder):
    """Calls `layers` in order. On the first pass there is no `state`, and it creates them."""

    layers: list[Any]
    state: Any = None
    index: int = -1

    def get_next_layer(self, create_layer: Callable[[Array], Any]) -> Any:
        self.index += 1
        if self.state is None:
            with jax.ensure_compile_time_eval():
                self.layers.append(create_layer(jax.random.key(self.index)))
        return self.layers[self.index]

    def apply_conv(
        self, x: Array, width: int, kernel_size: int = 1, stride: int = 1, groups: int = 1
    ) -> Array:
        args = x.ndim - 1, len(x), width, kernel_size, stride, kernel_size // 2, 1, groups, False
        return self.get_next_layer(lambda key: eqx.nn.Conv(*args, dtype=x.dtype, key=key))(x)

    def apply_dense(self, x: Array, width: int) -> Array:
        return self.get_next_layer(
            lambda key: eqx.nn.Linear(len(x), width, True, x.dtype, key=key)
        )(x)

    def apply_norm(self, x: Array) -> Array:
        norm = self.get_next_layer(lambda _: eqx.nn.BatchNorm(len(x), "batch", mode="batch"))
        if self.state is None:
            return x
        y, self.state = norm(x, self.state)
        return y.astype(x.dtype)

    def apply_activation(self, x: Array, name: str = "relu") -> Array:
        return apply_named_activation(x, name)

    def apply_max_pool(self, x: Array, kernel_size: int) -> Array:
        return eqx.nn.MaxPool2d(kernel_size, 2, (kernel_size - 1) // 2)(x)

    def apply_average_pool(self, x: Array) -> Array:
        return eqx.nn.AvgPool2d(2, 2)(x)

    def apply_upsampling(self, x: Array) -> Array:
        return x.repeat(2, 1).repeat(2, 2)

    def apply_global_pool(self, x: Array, keepdims: bool = False) -> Array:
        return x.mean((1, 2), keepdims=keepdims)

    def concatenate_channels(self, *tensors: Array) -> Array:
        return jnp.concatenate(tensors)

    def count_channels(self, x: Array) -> int:
        return len(x)


def build_network(
    network_fn: Callable[..., Array], x: Array, is_converted: bool
) -> tuple[Callable[..., Any], Any, Any]:
    """Returns `apply_fn(params, state, x, training)`, the parameters and the state."""

    def create_layers() -> list[Any]:
        builder = _EquinoxBuilder([])
        jax.eval_shape(lambda x: network_fn(builder, jnp.moveaxis(x[0], -1, 0)), x)
        return builder.layers

    layers, state = eqx.nn.make_with_state(create_layers)()
    layers = jaxbn.equinox.convert(layers) if is_converted else layers
    params, static = eqx.partition(layers, eqx.is_inexact_array)

    def apply_fn(params: Any, state: Any, x: Array, training: bool) -> tuple[Array, Any]:
        layers = eqx.nn.inference_mode(eqx.combine(params, static), not training)

        def apply_to_example(x: Array, state: Any) -> tuple[Array, Any]:
            builder = _EquinoxBuilder(layers, state)
            return network_fn(builder, x), builder.state

        apply_to_batch = jax.vmap(apply_to_example, (0, None), (0, None), "batch")
        y, state = apply_to_batch(jnp.moveaxis(x, -1, 1), state)
        return jnp.moveaxis(y, 1, -1), state

    return apply_fn, params, state
