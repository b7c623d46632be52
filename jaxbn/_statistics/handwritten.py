"""Makes norms that no adapter knows report their moments, as jaxbn's layers do.

The arithmetic shows where stored statistics meet the data. It cannot show whether they are a batch
norm's, so each match comes with the evidence on which `layers.py` decides. An inference pass reads
no mask, so this also finds the arrays that may mark padding in a norm's input.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import primitives as p

from jaxbn._core.types import Params, State
from jaxbn._jaxpr import vectors
from jaxbn._jaxpr.dataflow import Dataflow
from jaxbn._jaxpr.graph import Graph, Node, Value
from jaxbn._jaxpr.matching import BatchNormMatch, match_batch_norms
from jaxbn._layers import collection, standard
from jaxbn._statistics.model import Leaf, Role

Shape = tuple[int, ...]
_LINEAR_OPS = (p.dot_general_p, p.conv_general_dilated_p)
_REDUCTION_OPS = (p.reduce_sum_p, p.reduce_max_p, p.reduce_min_p, *_LINEAR_OPS)


class HandwrittenNorm(NamedTuple):
    """The evidence about one match."""

    statistics: list[Value]  # The inputs of the traced model that hold its mean and variance.
    position_shape: Shape  # Of x, with 1 for each feature axis.
    is_hidden: bool  # Whether x depends on a parameter, a matmul or a convolution.
    is_batch_norm: bool  # Whether there is clear evidence that it is no other kind of normalizer.
    is_frozen: bool  # Whether its γ and β are in the state, where training does not change them.
    record_node: Node | None  # None unless it is exactly (x − mean) / √(var + ε), then affine.


def instrument_norms(
    dataflow: Dataflow, leaves: Mapping[Value, Leaf], claimed: set[Value], mask: Value | None
) -> Iterator[HandwrittenNorm]:
    """Edits the graphs in place. The `claimed` variables belong to layers that are known."""
    data = dataflow.find_dependents(set(dataflow.root.inputs) - leaves.keys())
    parameters = {value for value, leaf in leaves.items() if leaf.role is Role.PARAMETER}
    products = {n.outputs[0] for n in dataflow.iterate_nodes() if n.primitive in _LINEAR_OPS}
    hidden = dataflow.find_dependents(parameters | products)

    def get_variable(value: Value) -> Value:
        return dataflow.find_source(value).value

    for graph in dataflow.graphs:
        for match in match_batch_norms(graph, lambda value: value not in data):
            statistics = list(map(get_variable, match.statistics))
            if not (leaves.keys() - claimed).issuperset(statistics):
                continue
            # A constant is a γ or β only if the model closes over all of its params.
            affine = {v for v in match.affine_params if not parameters or get_variable(v) in leaves}
            scalings = (node for node in match.nodes if node.primitive in (p.mul_p, p.div_p))
            factors = (value for node in scalings for value in node.inputs if value not in data)
            scales = affine & set().union(*map(vectors.find_origins, factors))
            # Another normalizer may have an offset, be hidden, or be stored in `batch_stats`.
            is_batch_norm = bool(scales and affine - scales) and (
                match.x in hidden or leaves[statistics[0]].in_batch_stats
            )
            is_frozen = bool(parameters and affine) and parameters.isdisjoint(
                map(get_variable, affine)
            )
            shape = tuple(n if i in match.axes else 1 for i, n in enumerate(match.x.aval.shape))
            node = _instrument_match(dataflow, graph, match, shape, mask)
            yield HandwrittenNorm(
                statistics, shape, match.x in hidden, is_batch_norm, is_frozen, node
            )


def find_statistic_like_values(dataflow: Dataflow) -> set[Value]:
    """Finds values that reach a square root unreduced, or are averaged with a sum over data."""
    nodes = list(dataflow.iterate_nodes())
    radicands = [node.inputs[0] for node in nodes if node.primitive in vectors.ROOT_OPS]
    averaged = [
        chain.origin
        for node in nodes
        if node.primitive in (p.add_p, p.sub_p)
        for old, new in (node.inputs, node.inputs[::-1])
        if new.aval.shape == old.aval.shape and (chain := vectors.trace_chain(old))
        if any(v.source and v.source.primitive is p.reduce_sum_p for v in vectors.find_origins(new))
    ]

    def is_opaque(node: Node) -> bool:
        is_layer = collection.LAYER_SCOPE in str(node.scope)
        return is_layer or node.primitive in _REDUCTION_OPS or node in dataflow.bodies

    return dataflow.find_ancestors(radicands + averaged, is_opaque)


def _find_epsilon(
    dataflow: Dataflow, match: BatchNormMatch, mean_chain: vectors.Chain
) -> float | None:
    """Returns ε, or None unless storing a batch's mean and variance would normalize that batch."""
    indices, chains = match.indices.ravel(), (mean_chain, match.variance)
    scalars = {v for c in chains for v in vectors.find_origins(c.end) if v is not c.origin}
    if match.x.aval.sharding.mesh.manual_axes or not (
        np.array_equal(mean_chain.compute_indices().ravel(), indices)
        and np.unique(indices).size == indices.size
        and mean_chain.origin.aval.shape == match.variance.origin.aval.shape
        and all(dataflow.find_source(value).value.constant for value in scalars)
    ):
        return None
    rng = np.random.default_rng(0)

    @functools.cache
    def sample_weight(value: Value) -> np.ndarray:
        if not value.aval.ndim and (source := dataflow.find_source(value).value).constant:
            return np.asarray(source.constant_value).flat[0]
        return rng.uniform(0.5, 2, value.aval.shape)

    def evaluate_at(value: Value, substitutions: dict[Value, np.ndarray]) -> np.ndarray:
        return vectors.evaluate_vector(value, sample_weight, substitutions)

    epsilon = float(evaluate_at(match.variance.end, {match.variance.origin: np.zeros(())}).flat[0])
    mean, var = (sample_weight(chain.origin).flat[match.indices] for chain in chains)
    neutral = {mean_chain.end: np.zeros(()), match.variance.end: np.ones(())}
    for x_hat in (-1, 1):
        actual = evaluate_at(match.y, {match.x: mean + x_hat * np.sqrt(var + epsilon)})
        expected = evaluate_at(match.y, neutral | {match.x: np.full_like(mean, x_hat)})
        if not np.allclose(actual, expected, rtol=1e-3, atol=1e-3):
            return None
    return epsilon


def _instrument_match(
    dataflow: Dataflow,
    graph: Graph,
    match: BatchNormMatch,
    position_shape: Shape,
    mask: Value | None,
) -> Node | None:
    """Makes y use the batch's moments unless the layer is frozen. Returns the `record_p` node."""
    if match.mean is None or (epsilon := _find_epsilon(dataflow, match, match.mean)) is None:
        return None
    weights, mean_end = list(match.non_data_inputs), match.mean.end
    features = tuple(axis for axis in range(match.x.aval.ndim) if axis not in match.axes)
    indices = match.indices.squeeze(match.axes)
    has_mask = mask is not None and has_positions(mask, position_shape)

    def select_output(stored_y: Array, x: Array, *arrays: Array) -> Array:
        values = dict(zip([*weights, mask], arrays, strict=False))
        state = State(*(values[origin].ravel()[indices] for origin in match.statistics))
        options = {"training": True, "axis": features, "epsilon": epsilon}
        options["mask"] = values[mask].reshape(position_shape) if has_mask else None
        with collection.enter_layer():
            unit = State(jnp.zeros(indices.shape), jnp.ones(indices.shape))
            values[match.x], moments = standard.measure_batch(Params(None, None), unit, x, options)
            # On x̂, a mean of 0 and a variance of 1 leave only γ and β.
            for end, number in ((mean_end, 0), (match.variance.end, 1)):
                values[end] = jnp.full(end.aval.shape, number, end.aval.dtype)
            batch_y = _replay_value(match.y, values)
            metadata = collection.LayerMetadata(training=None, codec=collection.StateCodec())
            is_frozen = collection.record_moments(metadata, state, moments, epsilon)
            return jnp.where(is_frozen, stored_y, batch_y)

    inputs = match.x, *weights, *([mask] if mask and has_mask else [])
    nodes = graph.splice_after(match.nodes[-1], select_output, *inputs)
    return next(node for node in nodes if node.primitive is collection.record_p)


def _replay_value(value: Value, arrays: dict[Value | None, Array]) -> Array:
    """Computes `value` again, from the values that `arrays` gives."""
    if value not in arrays:
        assert value.source is not None
        (arrays[value],) = value.source.run(
            *(_replay_value(v, arrays) for v in value.source.inputs)
        )
    return arrays[value]


def has_positions(value: Value, position_shape: Shape) -> bool:
    """Whether `value` has one element for each position."""
    return _squeeze_shape(getattr(value.aval, "shape", ())) == _squeeze_shape(position_shape)


def find_possible_masks(dataflow: Dataflow, graph: Graph, position_shape: Shape) -> list[Value]:
    """Finds the values in `graph` that would be masks if they held only 0 and 1."""
    convolutions = (n for n in graph.nodes if n.primitive is p.conv_general_dilated_p)
    images = {dataflow.find_source(node.inputs[0]).value for node in convolutions}

    def is_possible_mask(value: Value) -> bool:
        if value.constant or not has_positions(value, position_shape):
            return False
        is_label = len(_squeeze_shape(position_shape)) < 2 and not value.users
        is_number = jnp.issubdtype(value.aval.dtype, jnp.number) and not is_label
        is_image = dataflow.find_source(value).value in images
        return value.aval.dtype == jnp.bool or (is_number and not is_image)

    outputs = (value for node in graph.nodes for value in node.outputs)
    return list(filter(is_possible_mask, (*graph.inputs, *outputs)))


def has_padding(masks: Sequence[Array]) -> Array:
    """Whether any of the arrays holds both 0 and 1, and nothing else."""
    numbers = [mask.astype(jnp.complex64 if jnp.iscomplexobj(mask) else float) for mask in masks]
    flags = [((a == 0) | (a == 1)).all() & (a == 0).any() & (a == 1).any() for a in numbers]
    return jnp.stack(flags).any()


def _squeeze_shape(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
