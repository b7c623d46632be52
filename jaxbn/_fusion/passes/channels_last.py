"""Computes a channels-first norm with its channels last, as the convolutions beside it are.

XLA then cancels the transposes between them, which it would otherwise repeat in every loop.
"""

import dataclasses
from functools import partial

import jax
import numpy as np
from jax import Array, lax

from jaxbn._core.activations import RELU, ParameterizedElementwise
from jaxbn._core.types import Operands, State, StaticConfig
from jaxbn._fusion.norms import NormSite
from jaxbn._jaxpr.graph import Graph
from jaxbn._layers import dispatch


def move_channels_last(graph: Graph, norm: NormSite) -> None:
    """Rewrites a training norm whose channels lie between its batch and its positions."""
    axes = norm.config.axes
    if norm.config.training and 0 in axes and axes != tuple(range(len(axes))):
        norm.replace_with_function(graph, partial(_apply_transposed, norm.config), norm.operands)


def _apply_transposed(config: StaticConfig, operands: Operands) -> tuple[Array, State | None]:
    order = (*config.axes, *(axis for axis in range(operands.x.ndim) if axis not in config.axes))
    config = config._replace(axes=tuple(range(len(config.axes))))
    if (activation := config.activation) not in (None, RELU):
        names = "function", "reference_fn", "output_gradient_fn"
        functions = {name: _Transposed(getattr(activation, name), order) for name in names}
        config = config._replace(activation=activation._replace(**functions))
    arrays = {"x": operands.x, "mask": operands.mask, "residual": operands.residual}
    arrays = jax.tree.map(lambda array: array.transpose(order), arrays)
    y, state = dispatch.apply_layer(config, operands._replace(**arrays))
    return y.transpose(np.argsort(order)), state


@dataclasses.dataclass(frozen=True)
class _Transposed:
    """Adapts a function that is traced for one layout. It compares by value, for `jit`'s cache."""

    function: ParameterizedElementwise
    order: tuple[int, ...]

    def __call__(self, y: Array, *args: Array) -> Array:
        merged = lax.collapse(y, 0, y.ndim - len(self.order) + 1)  # Merges any ghost batches.
        result = self.function(merged.transpose(np.argsort(self.order)), *args)
        return result.transpose(self.order).reshape(y.shape)
