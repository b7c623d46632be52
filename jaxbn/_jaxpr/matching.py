"""Recognizes any library's batch norm at inference, where it is written in elementwise operations.

A stored vector that goes through a square root and then scales the data is a variance. The mean
is subtracted before that, as in (x − mean)·gain + β, or after it, as in x·gain + (β − mean·gain).
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jax.extend.core import primitives as p

from jaxbn._jaxpr.graph import Graph, Node, Value
from jaxbn._jaxpr.vectors import (
    COPY_OPS,
    LAYOUT_OPS,
    ROOT_OPS,
    Chain,
    apply_layout_op,
    find_origins,
    get_varying_shape,
    is_vector_op,
    trace_chain,
)

IsWeight = Callable[[Value], bool]  # Distinguishes the model's weights from the data.
_SCALE_OPS, _SHIFT_OPS = (p.mul_p, p.div_p), (p.add_p, p.sub_p)


class BatchNormMatch(NamedTuple):
    """One call of a batch norm, found by its arithmetic."""

    x: Value
    nodes: list[Node]  # A chain of operations, each with one operand per channel.
    sqrt_node: Node
    variance: Chain  # From the stored variance to the input of `sqrt_node`, so it includes ε.
    mean: Chain | None  # From the stored mean to the term that shifts x, which may be negated.
    indices: np.ndarray  # Of the stored variance, shaped to broadcast against x.

    @property
    def y(self) -> Value:
        return self.nodes[-1].outputs[0]

    @property
    def statistics(self) -> list[Value]:
        return [chain.origin for chain in (self.mean, self.variance) if chain]

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, size in enumerate(self.indices.shape) if size == 1)

    @property
    def non_data_inputs(self) -> set[Value]:
        """Its inputs besides x: the statistics, γ, β and scalars."""
        data = {self.x, *(node.outputs[0] for node in self.nodes)}
        inputs = (value for node in self.nodes for value in node.inputs if value not in data)
        return {origin for value in inputs for origin in find_origins(value)}

    @property
    def affine_params(self) -> set[Value]:
        """Its γ and β, where it has them."""
        return {value for value in self.non_data_inputs if value.aval.ndim} - set(self.statistics)


def find_variance_chains(graph: Graph) -> Iterator[tuple[Node, Chain]]:
    """Finds each square root of a stored vector, with the operations that lead to it."""
    for node in graph.nodes:
        if node.primitive in ROOT_OPS and is_vector_op(node):
            base, *exponent = node.inputs
            is_sqrt = all(
                isinstance(v.captured, float | np.ndarray) and np.all(abs(v.captured) == 0.5)
                for v in exponent
            )
            if is_sqrt and (chain := trace_chain(base)):
                yield node, chain


def match_batch_norms(graph: Graph, is_weight: IsWeight) -> list[BatchNormMatch]:
    """Returns the batch norms in `graph`, in execution order. Their statistics are weights."""

    def is_static_weight(value: Value) -> bool:
        """An array with a symbolic size is data, such as a weight for each example."""
        return isinstance(value.aval.size, int) and is_weight(value)

    def is_weight_derived(value: Value) -> bool:
        return all(not each.aval.ndim or is_static_weight(each) for each in find_origins(value))

    norms = []
    for sqrt_node, variance in find_variance_chains(graph):
        if is_static_weight(variance.origin):
            scalings = _find_scaling_nodes(
                sqrt_node.outputs[0], variance.compute_indices(), is_weight_derived
            )
            norms += [
                _extend_match(*each, sqrt_node, variance, is_weight_derived) for each in scalings
            ]
    order = {node: index for index, node in enumerate(graph.nodes)}
    starts = {norm.nodes[0] for norm in norms}
    for norm in norms:  # End each match where a directly following norm starts.
        ends = [i for i, node in enumerate(norm.nodes) if i and node in starts]
        del norm.nodes[min(ends, default=len(norm.nodes)) :]
    return sorted(norms, key=lambda norm: order[norm.nodes[0]])


def _find_scaling_nodes(
    factor: Value, indices: np.ndarray, is_weight_derived: IsWeight
) -> Iterator[tuple[Node, np.ndarray]]:
    """Finds each operation that scales data by a multiple of `factor`, and its channel indices."""
    for node in filter(None, dict.fromkeys(factor.users)):
        if not is_vector_op(node) or node.primitive in _SHIFT_OPS:
            continue
        if all(map(is_weight_derived, node.inputs)):
            output_indices = (
                apply_layout_op(node, indices) if node.primitive in LAYOUT_OPS else indices
            )
            yield from _find_scaling_nodes(node.outputs[0], output_indices, is_weight_derived)
        elif node.primitive in _SCALE_OPS and _find_data_input(node, is_weight_derived):
            yield node, indices


def _extend_match(
    scaling: Node,
    indices: np.ndarray,
    sqrt_node: Node,
    variance: Chain,
    is_weight_derived: IsWeight,
) -> BatchNormMatch:
    """Extends the operation that scales the data to a whole norm, and finds its mean."""

    def get_data_input(node: Node | None) -> Value | None:
        return None if node is None else _find_data_input(node, is_weight_derived)

    def get_weight_input(node: Node) -> Value:
        return next(value for value in node.inputs if value is not get_data_input(node))

    def is_per_channel(node: Node) -> bool:
        shapes = (get_varying_shape(v) for v in node.inputs if v is not get_data_input(node))
        return np.broadcast_shapes(indices.shape, *shapes) == indices.shape

    nodes = [scaling]
    while (
        (after := nodes[-1].outputs[0].only_user)
        and get_data_input(after)
        and is_per_channel(after)
    ):
        nodes.append(after)
    scales = {
        each
        for node in nodes
        if node.primitive in _SCALE_OPS
        for each in find_origins(get_weight_input(node))
    }
    shifts = (get_weight_input(node) for node in nodes if node.primitive in _SHIFT_OPS)
    means = (mean for shift in shifts for mean in _find_scaled_terms(shift, variance.origin))
    mean = next((each for each in means if each.origin not in scales), None)

    preceding, x = [], get_data_input(scaling)
    while mean is None and x and (node := x.source) and get_data_input(node):
        preceding, x = [node, *preceding], get_data_input(node)
        if node.primitive in _SHIFT_OPS:
            chain = trace_chain(get_weight_input(node))
            negated = chain and any(each.primitive is p.neg_p for each in chain.nodes)
            if chain and (node.primitive is p.sub_p or negated):
                mean, nodes = chain, preceding + nodes
            break
    x = get_data_input(nodes[0])
    assert x is not None
    return BatchNormMatch(x, nodes, sqrt_node, variance, mean, indices)


def _find_data_input(node: Node, is_weight_derived: IsWeight) -> Value | None:
    """Returns the node's data input, if the node only scales, shifts or casts it."""
    if not is_vector_op(node) or node.primitive not in (*_SCALE_OPS, *_SHIFT_OPS, *COPY_OPS):
        return None
    data = [value for value in node.inputs if not is_weight_derived(value)]
    if len(data) != 1 or data[0].aval.shape != node.outputs[0].aval.shape:
        return None
    is_divisor = node.primitive is p.div_p and data[0] is not node.inputs[0]
    return None if is_divisor or node.primitive is p.stop_gradient_p else data[0]


def _find_scaled_terms(shift: Value, variance: Value, scaled: bool = False) -> Iterator[Chain]:
    """Yields the stored vectors in `shift` that are scaled by a function of the variance."""
    if chain := trace_chain(shift):
        yield from [chain] * scaled
    elif (node := shift.source) and is_vector_op(node):
        scaled |= node.primitive in _SCALE_OPS and variance in find_origins(shift)
        for value in node.inputs:
            yield from _find_scaled_terms(value, variance, scaled)
