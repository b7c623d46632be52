"""Runs an analyzed model on one batch, and adds each layer's moments to one flat table."""

import collections
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbn._core.devices import reshard_like
from jaxbn._core.moments import Moments
from jaxbn._core.running import MomentsAccumulator
from jaxbn._jaxpr.dataflow import is_identity
from jaxbn._jaxpr.graph import Graph, Node, Value, split_scan_inputs
from jaxbn._layers.collection import Observation, record_p
from jaxbn._layers.recurrent.tables import merge_accumulators
from jaxbn._statistics.analysis import CallSite, JaxprAnalysis
from jaxbn._statistics.handwritten import find_possible_masks, has_padding


class TableEntry(NamedTuple):
    """One layer's range of the table, which has a slot for each element of its stored mean."""

    offset: int
    size: int
    frozen: tuple[bool, ...]  # For each member of its stack.
    call_modes: tuple[bool, ...]  # Whether each of its calls trains, in a training step.


class Interpreter:
    """Evaluates the graphs, with the table as an extra carry of all control flow."""

    def __init__(self, analysis: JaxprAnalysis, entries: Mapping[int, TableEntry]) -> None:
        self._analysis, self._dataflow, self._entries = analysis, analysis.dataflow, entries
        self._arrays: dict[Value, Array] = {}
        self._scan_steps: dict[Node, Array] = {}
        self._manual_axes: tuple[Any, ...] = ()  # Those for which JAX tracks replication.

    def run_graph(
        self, graph: Graph, arrays: Sequence[Array], table: Observation
    ) -> tuple[list[Array], Observation]:
        self._arrays.update(zip(graph.inputs, arrays, strict=True))
        recorded: list[tuple[CallSite, Array]] = []
        for node in graph.nodes:
            inputs = list(map(self._get_array, node.inputs))
            if node.primitive is record_p:
                outputs = [self._record_call(node, recorded)]
            elif any(map(self._has_calls, self._dataflow.bodies.get(node, ()))):
                outputs, table = self._run_control_flow(node, inputs, table)
            else:
                outputs = node.run(*inputs)
            self._arrays.update(zip(node.outputs, outputs, strict=True))
        outputs = [jnp.asarray(self._get_array(value)) for value in graph.outputs]
        return outputs, self._flag_padding(graph, self._add_observations(table, recorded))

    def _get_array(self, value: Value) -> Array:
        return self._arrays[value] if value.captured is None else value.captured

    def _has_calls(self, graph: Graph) -> bool:
        return any(node.primitive is record_p for node in self._dataflow.iterate_nodes(graph))

    def _record_call(self, node: Node, recorded: list[tuple[CallSite, Array]]) -> Array:
        """Appends the call and its table indices to `recorded`. Returns whether it is frozen."""
        metadata, site = node.params["metadata"], self._analysis.sites.get(node)
        if site is None:  # Its state is not the caller's, so it runs as written.
            return jnp.asarray(metadata.frozen or not metadata.training)
        entry, calls = self._entries[site.mean_index], self._analysis.calls[site.mean_index]
        modes = [bool(call.metadata.training) for call in calls]
        if len(entry.call_modes) == len(calls) and len(set(entry.call_modes)) > 1:
            modes = entry.call_modes
        # If only some calls train, the others use the stored statistics and add nothing.
        is_excluded = metadata.frozen or (any(modes) and not modes[calls.index(site)])
        if is_excluded and not all(entry.frozen):
            return jnp.asarray(True)
        indices = self._compute_indices(node.inputs[0]).ravel()
        recorded.append((site, entry.offset + indices))
        if len(set(entry.frozen)) == 1:
            return jnp.asarray(entry.frozen[0])
        return jnp.asarray(entry.frozen)[indices[0] // (entry.size // len(entry.frozen))]

    def _compute_indices(self, value: Value) -> Array:
        """Returns, for each element of `value`, its flat index in the variable that it is from."""
        if (link := self._dataflow.links.get(value)) is not None:
            indices = self._compute_indices(link.value)
            if link.scan:
                return indices[self._scan_steps[link.scan]]
            for axis, names in enumerate(link.partition_spec):
                if names:
                    size = value.aval.shape[axis]
                    start = lax.axis_index(names) * size
                    indices = lax.dynamic_slice_in_dim(indices, start, size, axis)
            return indices
        if (node := value.source) is None:
            return jnp.arange(value.aval.size, dtype=jnp.int32).reshape(value.aval.shape)
        indices = self._compute_indices(node.inputs[0])
        if is_identity(node):
            return indices
        if node.equation.primitive.name == "reshape":
            return lax.reshape(indices, value.aval.shape, node.params["dimensions"])
        params = node.params | {
            key: None for key in ("fill_value", "sharding") if key in node.params
        }
        results = node.equation.primitive.bind(
            indices, *map(self._get_array, node.inputs[1:]), **params
        )
        return results[node.outputs.index(value)] if isinstance(results, list) else results

    def _add_observations(
        self, table: Observation, recorded: list[tuple[CallSite, Array]]
    ) -> Observation:
        """Updates all layers at once, except that a shared layer's calls take a round each."""
        rounds, call_counts = collections.defaultdict(list), collections.Counter()
        for site, indices in recorded:
            observation = jax.tree.map(self._get_array, site.observation)
            flat = jax.tree.map(_flatten_like, observation, table)
            rounds[call_counts[site.mean_index]].append(
                (indices, self._drop_replicas(indices, flat))
            )
            call_counts[site.mean_index] += 1
        for calls in rounds.values():
            table = _scatter_observation(
                table, *jax.tree.map(lambda *a: jnp.concatenate(a), *calls)
            )
        return table

    def _flag_padding(self, graph: Graph, table: Observation) -> Observation:
        """Marks the hand-written norms for which `graph` has computed a mask with padding."""
        for shape, mean_indices in self._analysis.unmasked_norms.items():
            if not (masks := find_possible_masks(self._dataflow, graph, shape)):
                continue
            slots = np.zeros(table.padded.shape, table.padded.dtype)
            for entry in map(self._entries.__getitem__, mean_indices):
                slots[entry.offset : entry.offset + entry.size] = 1
            flags = jnp.where(has_padding(list(map(self._get_array, masks))), slots, 0)
            table = table._replace(padded=jnp.maximum(table.padded, flags))
        return table

    def _drop_replicas(self, indices: Array, observation: Observation) -> Observation:
        """Empties the observation on all but the first of the devices that hold a copy of it."""
        arrays = jax.tree.leaves((indices, observation))
        varying = set().union(*(jax.typeof(a).manual_axis_type.varying for a in arrays))
        if not (replicated := tuple(a for a in self._manual_axes if a not in varying)):
            return observation
        is_first = lax.axis_index(replicated) == 0
        return jax.tree.map(lambda array: jnp.where(is_first, array, 0), observation)

    def _run_control_flow(self, node: Node, inputs: list[Array], table: Observation) -> Any:
        """Returns the node's outputs and the new table."""
        name = node.equation.primitive.name
        if name == "while" and self._has_calls(self._dataflow.bodies[node][1]):
            name = "the condition of while"
        run_fns = {
            "scan": self._run_scan,
            "while": self._run_while,
            "cond": self._run_cond,
            "shard_map": self._run_shard_map,
        }
        if name not in run_fns:
            raise ValueError(
                f"the model calls a batch norm inside {name}, where its statistics cannot be "
                "collected. Pass a function that calls that layer outside it."
            )
        return run_fns[name](node, inputs, table)

    def _run_scan(self, node: Node, inputs: list[Array], table: Observation) -> Any:
        (body,), params = self._dataflow.bodies[node], node.params
        constants, carry, scanned = split_scan_inputs(node.equation, inputs)
        first, stride = (params["length"] - 1, -1) if params["reverse"] else (0, 1)

        def run_step(state: Any, slices: list[Array]) -> Any:
            step, carry, table = state
            self._scan_steps[node] = step
            outputs, table = self.run_graph(body, [*constants, *carry, *slices], table)
            return (step + stride, outputs[: len(carry)], table), outputs[len(carry) :]

        (_, carry, table), stacked = lax.scan(
            run_step, (jnp.int32(first), carry, table), scanned, params["length"], params["reverse"]
        )
        return [*carry, *stacked], table

    def _run_while(self, node: Node, inputs: list[Array], table: Observation) -> Any:
        body, condition = self._dataflow.bodies[node]
        body_start = node.params["cond_nconsts"]
        carry_start = body_start + node.params["body_nconsts"]
        return lax.while_loop(
            lambda state: condition(*inputs[:body_start], *state[0])[0].any(),
            lambda state: self.run_graph(body, inputs[body_start:carry_start] + state[0], state[1]),
            (inputs[carry_start:], table),
        )

    def _run_cond(self, node: Node, inputs: list[Array], table: Observation) -> Any:
        branches = [partial(self.run_graph, body) for body in self._dataflow.bodies[node]]
        return lax.switch(inputs[0], branches, inputs[1:], table)

    def _run_shard_map(self, node: Node, inputs: list[Array], table: Observation) -> Any:
        """Fills an empty table on each device, and merges those into `table`."""
        (body,), params, outer_axes = self._dataflow.bodies[node], node.params, self._manual_axes
        axes = tuple(
            name for name in params["mesh"].axis_names if name in params["newly_manual_axes"]
        )

        def run_shard(*arrays: Array) -> Any:
            self._manual_axes = outer_axes + axes if params["check_vma"] else ()
            empty = jax.tree.map(lambda array: jnp.zeros(array.shape, array.dtype), table)
            outputs, own = self.run_graph(
                body, arrays, lax.pcast(empty, self._manual_axes, to="varying")
            )
            self._manual_axes = outer_axes
            return tuple(outputs), jax.tree.map(lambda array: array[None], own)

        outputs, tables = jax.shard_map(
            run_shard,
            mesh=params["mesh"],
            in_specs=params["in_specs"],
            out_specs=(tuple(params["out_specs"]), jax.P(axes)),
            axis_names=set(axes),
            check_vma=params["check_vma"],
        )(*inputs)
        tables = jax.tree.map(_replicate_array, tables)
        return outputs, lax.scan(lambda a, b: (_merge_observations(a, b), None), table, tables)[0]


def make_empty_table(size: int, dtype: np.dtype) -> Observation:
    """Returns a table in NumPy, whose means have `dtype`."""
    mean, zeros = np.zeros(size, dtype), np.zeros(size, np.finfo(dtype).dtype)
    columns: Any = (zeros, zeros, mean, mean, zeros)
    return Observation(MomentsAccumulator(Moments(*columns), *columns[:2]), *columns[:2])


def slice_table(
    table: Observation, entry: TableEntry, shape: tuple[int, ...], dtype: np.dtype
) -> Observation:
    """Returns one layer's range. The table is complex if any layer is, but this one may not be."""
    part = jax.tree.map(lambda column: column[entry.offset :][: entry.size].reshape(shape), table)
    return part if dtype.kind == "c" else jax.tree.map(np.real, part)


def _replicate_array(array: Array) -> Array:
    return reshard_like(array, like=array, replicated_axes=tuple(range(array.ndim)))


def _flatten_like(array: Array, column: Array) -> Array:
    return _replicate_array(array).ravel().astype(column.dtype)


def _scatter_observation(table: Observation, indices: Array, new: Observation) -> Observation:
    merged = _merge_observations(jax.tree.map(lambda column: column[indices], table), new)
    return jax.tree.map(lambda column, values: column.at[indices].set(values), table, merged)


def _merge_observations(old: Observation, new: Observation) -> Observation:
    merged = merge_accumulators(old.accumulator, new.accumulator)
    rejected_count = merged.rejected_count + new.accumulator.rejected_count
    return Observation(
        merged._replace(rejected_count=rejected_count),
        jnp.maximum(old.epsilon, new.epsilon),
        jnp.maximum(old.padded, new.padded),
    )
