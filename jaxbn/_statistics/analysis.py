"""Finds the calls of batch norm in a traced model, and the variables that hold their state."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from jaxbn._jaxpr.dataflow import Dataflow
from jaxbn._jaxpr.graph import Node, Value, iterate_equations
from jaxbn._jaxpr.vectors import FLOAT_DTYPES, ROOT_OPS
from jaxbn._layers.collection import LAYER_SCOPE, TRACKED_TAG, UPDATED_TAG, LayerMetadata, record_p
from jaxbn._statistics import handwritten
from jaxbn._statistics.model import Leaf


class CallSite(NamedTuple):
    """One call of a layer whose state is among the model's variables."""

    node: Node
    metadata: LayerMetadata
    variables: Any  # The layer's state, with a leaf index in place of each array.
    mean_index: int  # The leaf index of the mean, which identifies the layer.
    observation: Any  # An `Observation`, with a `Value` in place of each array.
    reverse: bool  # Whether a scan runs the layers of this stack from last to first.


class JaxprAnalysis:
    """A traced model, edited so that hand-written norms bind `record_p` as the others do."""

    def __init__(self, jaxpr: Jaxpr, out_tree: Any, leaves: Mapping[int, Leaf]) -> None:
        """The jaxpr's first inputs are the `leaves`. It returns a mask, and new variables."""
        self.dataflow = dataflow = Dataflow(jaxpr, _should_enter)
        self._leaf_indices = dict(zip(dataflow.root.inputs, leaves, strict=False))
        mask, new_variables = out_tree.unflatten(dataflow.root.outputs)
        library_sites, unresolved = self._find_sites()
        suspicious = handwritten.find_statistic_like_values(dataflow)
        suspicious |= dataflow.find_ancestors(unresolved)
        # The variables that are used as statistics are, whether or not a layer is found for them.
        self.statistic_like_indices = {
            index
            for value, index in self._leaf_indices.items()
            if value in suspicious and value.aval.ndim and value.aval.dtype in FLOAT_DTYPES
        }
        claimed = set(jax.tree.leaves([site.variables for site in library_sites.values()]))
        norms = handwritten.instrument_norms(
            dataflow,
            {value: leaves[index] for value, index in self._leaf_indices.items()},
            {value for value, index in self._leaf_indices.items() if index in claimed},
            mask,
        )
        self.handwritten_norms = list(norms)
        self.sites, _ = self._find_sites()
        self.calls: dict[int, list[CallSite]] = {}  # By `mean_index`, in the order that they run.
        for site in self.sites.values():
            self.calls.setdefault(site.mean_index, []).append(site)
        self.unmasked_norms = self._find_unmasked_norms(mask)
        self.updates = self._find_updates(new_variables or {})

    def get_leaf_index(self, value: Value) -> Any:
        """Returns the index of the variable whose elements `value` holds, or else None."""
        return self._leaf_indices.get(self.dataflow.find_source(value).value)

    def find_tagged_leaves(self, tag: str) -> set[int]:
        """Returns the indices of the variables that an adapter gave this `checkpoint_name`."""
        nodes = (node for node in self.dataflow.iterate_nodes() if node.params.get("name") == tag)
        return {self.get_leaf_index(node.inputs[0]) for node in nodes} - {None}

    def _find_sites(self) -> tuple[dict[Node, CallSite], list[Value]]:
        """Also returns the statistics that cannot be followed back to variables of their own."""
        sites, unresolved = {}, []
        for node in self.dataflow.iterate_nodes():
            if node.primitive is not record_p:
                continue
            state, observation = node.params["tree"].unflatten(node.inputs)
            values, tree = jax.tree.flatten(state)
            mean, var = map(self.dataflow.find_source, values[:2])
            indices = list(map(self.get_leaf_index, values))
            if (
                len(set(indices) - {None}) == len(indices)
                and mean.indexing == var.indexing
                and mean.value.aval.shape == var.value.aval.shape
            ):
                metadata, variables = node.params["metadata"], tree.unflatten(indices)
                sites[node] = CallSite(
                    node, metadata, variables, indices[0], observation, mean.reverse
                )
            else:
                unresolved += values[:2]
        return sites, unresolved

    def _find_updates(self, new_variables: Mapping[int, Value]) -> dict[int, bool]:
        """Returns whether this call updates each variable, for those that it shows."""
        updates = dict.fromkeys(self.find_tagged_leaves(TRACKED_TAG), False)
        updates |= dict.fromkeys(self.find_tagged_leaves(UPDATED_TAG), True)
        updates |= {i: self.get_leaf_index(value) != i for i, value in new_variables.items()}
        for index, sites in self.calls.items():
            # A library's layer reports its mode, which is exact through any control flow.
            is_training = any(site.metadata.updates_state for site in sites)
            if is_training or (index in updates and sites[0].metadata.training is not None):
                updates |= dict.fromkeys(jax.tree.leaves(sites[0].variables), is_training)
        return updates

    def _find_unmasked_norms(self, mask: Value | None) -> dict[handwritten.Shape, set[int]]:
        """Groups by position shape the hand-written norms that the user's mask does not cover."""
        shapes: dict[handwritten.Shape, set[int]] = {}
        for norm in self.handwritten_norms:
            if norm.record_node in self.sites:
                site = self.sites[norm.record_node]
                shapes.setdefault(norm.position_shape, set()).add(site.mean_index)
        if mask is None:
            return shapes
        if not shapes:
            raise ValueError(
                "mask applies only to hand-written norms, and the model has none. A library's "
                "layer gets its mask from the model."
            )
        unmasked = {
            shape: mean_indices
            for shape, mean_indices in shapes.items()
            if mask.aval.ndim and not handwritten.has_positions(mask, shape)
        }
        if unmasked == shapes:
            raise ValueError(
                f"mask returned shape {mask.aval.shape}, but must have one value for each position "
                f"of a norm's input: {' or '.join(map(str, shapes))}"
            )
        return unmasked


def _should_enter(equation: JaxprEqn) -> bool:
    """Whether the equation's body may hold a batch norm, or a part of a hand-written one."""
    nested = {inner.primitive for inner in iterate_equations(equation)}
    if record_p in nested:
        return True
    is_candidate = equation.primitive.name == "jit" or not nested.isdisjoint(ROOT_OPS)
    return is_candidate and LAYER_SCOPE not in str(equation.source_info.name_stack)
