"""A traced function as a tree of graphs, one for each body of its control flow.

It answers where a value comes from, across loops and branches, without unrolling any.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.extend.core import primitives as p

from jaxbn._jaxpr.graph import Graph, Node, Value, find_reachable, split_scan_inputs
from jaxbn._jaxpr.vectors import COPY_OPS

_CALL_OPS = (p.jit_p, p.remat_p, p.custom_jvp_call_p, p.custom_vjp_call_p)
# By name, since JAX exports only some of these primitives.
_IDENTITY_OPS = {
    *(primitive.name for primitive in COPY_OPS),
    *("name", "pvary", "reshard", "sharding_constraint", "device_put", "stage"),
}
_INDEXING_OPS = {"slice", "dynamic_slice", "gather", "transpose", "rev", "split", "unstack"}
_DATA_MOVEMENT_OPS = {*_IDENTITY_OPS, *_INDEXING_OPS, "reshape", "squeeze", "broadcast_in_dim"}


class Link(NamedTuple):
    """The value that a body's input, or an unchanged result, is taken from."""

    value: Value
    scan: Node | None = None  # Set if each step of this scan takes one slice of `value`.
    partition_spec: Any = ()  # Not empty if each device of a `shard_map` takes one block of it.


class Source(NamedTuple):
    """The input or constant whose elements a value holds, after any casts."""

    value: Value
    indexing: tuple[object, ...]  # Equal for two values that select the same elements.
    reverse: bool = False  # Whether a scan takes its slices from last to first.


class Dataflow:
    """Calls are inlined, which drops their custom derivatives."""

    def __init__(self, jaxpr: Jaxpr, should_enter: Callable[[JaxprEqn], bool]) -> None:
        """`should_enter` tells whether to look inside an equation that has a body."""
        self._should_enter = should_enter
        self.bodies: dict[Node, list[Graph]] = {}
        self.links: dict[Value, Link] = {}
        self.root = self._build_graph(jaxpr)

    def iterate_nodes(self, graph: Graph | None = None) -> Iterator[Node]:
        """Yields the nodes of all graphs, in the order that they run."""
        for node in (graph or self.root).nodes:
            yield node
            for body in self.bodies.get(node, ()):
                yield from self.iterate_nodes(body)

    @property
    def graphs(self) -> list[Graph]:
        return [self.root, *(body for bodies in self.bodies.values() for body in bodies)]

    def find_source(self, value: Value) -> Source:
        """Follows `value` back through casts, reshapes, indexing and control flow."""
        indexing, reverse = [], False
        while True:
            if (link := self.links.get(value)) is not None:
                reverse |= bool(link.scan and link.scan.params["reverse"])
                value = link.value
            elif (node := value.source) is not None and is_data_movement(node):
                if node.equation.primitive.name in _INDEXING_OPS:
                    indexing.append((node.primitive, node.params, node.outputs.index(value)))
                value = node.inputs[0]
            else:
                return Source(value, tuple(indexing), reverse)

    def find_ancestors(
        self, values: list[Value], should_stop: Callable[[Node], bool] = lambda _: False
    ) -> set[Value]:
        """Returns `values` and all that they are computed from, up to nodes that `should_stop`."""

        def get_parents(value: Value) -> list[Value]:
            if value in self.links:
                return [self.links[value].value]
            return value.source.inputs if value.source and not should_stop(value.source) else []

        return set(find_reachable(values, get_parents))

    def find_dependents(self, values: set[Value]) -> set[Value]:
        """Returns `values`, every loop's changing carry, and all that is computed from those."""
        dependents = set(values)
        for node in self.iterate_nodes():
            is_dependent = node in self.bodies or not dependents.isdisjoint(node.inputs)
            body_inputs = [value for body in self.bodies.get(node, ()) for value in body.inputs]
            for value in body_inputs + node.outputs:
                link = self.links.get(value)
                if link.value in dependents if link else is_dependent:
                    dependents.add(value)
        return dependents

    def _build_graph(self, jaxpr: Jaxpr) -> Graph:
        graph = Graph(jaxpr, self._get_call_body)
        for node in graph.nodes:
            jaxprs = list(jaxprs_in_params(node.params))
            if jaxprs and self._should_enter(node.equation):
                if node.primitive is p.while_p:
                    jaxprs = [node.params["body_jaxpr"], node.params["cond_jaxpr"]]
                self.bodies[node] = [self._build_graph(body) for body in jaxprs]
                self._link_inputs(node, self.bodies[node])
        return graph

    def _get_call_body(self, equation: JaxprEqn) -> Jaxpr | None:
        is_call = equation.primitive in _CALL_OPS and self._should_enter(equation)
        return next(iter(jaxprs_in_params(equation.params))) if is_call else None

    def _link_inputs(self, node: Node, bodies: list[Graph]) -> None:
        body, links = bodies[0], self.links
        match node.equation.primitive.name:
            case "cond":
                for branch in bodies:
                    links.update(zip(branch.inputs, map(Link, node.inputs[1:]), strict=True))
                for result, *outputs in zip(
                    node.outputs, *(b.outputs for b in bodies), strict=True
                ):
                    self._link_forwarded(result, outputs, node.inputs[1:])
            case "shard_map":
                triples = zip(body.inputs, node.inputs, node.params["in_specs"], strict=True)
                links.update((inner, Link(outer, None, spec)) for inner, outer, spec in triples)
            case "scan":
                pairs = list(zip(body.inputs, node.inputs, strict=True))
                constants, carry, scanned = split_scan_inputs(node.equation, pairs)
                links.update((inner, Link(outer, node)) for inner, outer in scanned)
                self._link_loop(node, body, constants, carry)
                for result, output in list(zip(node.outputs, body.outputs, strict=True))[
                    len(carry) :
                ]:
                    self._link_forwarded(result, [output], [outer for _, outer in scanned])
            case "while":
                pairs = list(zip(body.inputs, node.inputs[-len(body.inputs) :], strict=True))
                constant_count = node.params["body_nconsts"]
                self._link_loop(node, body, pairs[:constant_count], pairs[constant_count:])
                outer_values = node.inputs[: -len(body.inputs)] + body.inputs[constant_count:]
                links.update(zip(bodies[1].inputs, map(Link, outer_values), strict=True))

    def _link_forwarded(self, result: Value, outputs: list[Value], inputs: list[Value]) -> None:
        """Links `result` to one of the node's `inputs`, if each body returns that unchanged."""
        sources = list(map(self.find_source, outputs))
        for value in inputs:
            if value.aval == result.aval and all(
                source.value is self.find_source(value).value and not source.indexing
                for source in sources
            ):
                self.links[result] = Link(value)

    def _link_loop(
        self,
        node: Node,
        body: Graph,
        constants: list[tuple[Value, Value]],
        carry: list[tuple[Value, Value]],
    ) -> None:
        """Links a loop's constants, and each part of its carry that the body returns unchanged."""
        self.links.update((inner, Link(outer)) for inner, outer in constants)
        for (inner, outer), updated, result in zip(carry, body.outputs, node.outputs, strict=False):
            if self.find_source(updated) == Source(inner, ()):
                self.links[inner] = self.links[result] = Link(outer)


def is_data_movement(node: Node) -> bool:
    """Whether each element of the node's results is an element of its first input."""
    name = node.equation.primitive.name
    return name in _DATA_MOVEMENT_OPS and not (name == "device_put" and len(node.inputs) > 1)


def is_identity(node: Node) -> bool:
    """Whether the node only changes the dtype, sharding or name of its input."""
    return node.equation.primitive.name in _IDENTITY_OPS
