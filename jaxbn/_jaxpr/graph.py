"""A traced function as a flat list of operations, which can be edited and run."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray, Tracer
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, jaxprs_in_params, primitives

Operation = Callable[..., Sequence[Array]]
InlineRule = Callable[[JaxprEqn], Jaxpr | None]
# These give the same result while tracing as they would later. Callbacks are not among them.
_PURE_OPS = {value.name for value in vars(primitives).values() if type(value) is Primitive}
_PURE_OPS |= {"jit", "custom_jvp_call", "split", "stack", "stage", "tile", "unstack"}
_PURE_OPS -= {"axis_index", "random_bits", "rng_bit_generator", "rng_uniform"}


@dataclasses.dataclass(eq=False)
class Value:
    """An array in the program."""

    aval: ShapedArray
    captured: Any = None  # The array itself, for a literal or a closed-over value.
    source: "Node | None" = None
    users: list["Node | None"] = dataclasses.field(default_factory=list)  # None is the caller.
    constant: bool = False  # Whether it can be computed while tracing.
    stacked: bool = False  # A constant for each step of a scan: its value has one more axis.
    outer: "Value | None" = None  # The enclosing graph's value that feeds this input.

    @classmethod
    def from_array(cls, array: Any) -> "Value":
        aval = jax.typeof(array)
        return cls(aval, array, constant=not isinstance(array, Tracer) and _is_static_aval(aval))

    @property
    def only_user(self) -> "Node | None":
        return self.users[0] if len(self.users) == 1 else None

    @cached_property
    def constant_value(self) -> Array:
        """The array that a constant evaluates to."""
        if self.source is None:
            return self.captured if self.outer is None else self.outer.constant_value
        run_fn, inputs = self.source.run, self.source.inputs
        arrays = [value.constant_value for value in inputs]
        if any(value.stacked for value in inputs):
            run_fn = jax.vmap(run_fn, [0 if value.stacked else None for value in inputs])
        with jax.ensure_compile_time_eval():
            return run_fn(*arrays)[self.source.outputs.index(self)]


def derive_constants(function: Callable[..., Sequence[Any]], *constants: Any) -> list[Value]:
    """Returns the results of `function` as constants. It gets `constants` as NumPy pytrees.

    If any of them is stacked, it runs once for each step, and its results are stacked too.
    """
    step_counts = [len(v.constant_value) for v in jax.tree.leaves(constants) if v.stacked]

    def evaluate_step(step: int) -> Sequence[Any]:
        arrays = jax.tree.map(
            lambda v: np.asarray(v.constant_value)[step if v.stacked else ...], constants
        )
        with np.errstate(all="ignore"), jax.ensure_compile_time_eval():
            return function(*arrays)

    if not step_counts:
        return list(map(Value.from_array, evaluate_step(0)))
    steps = map(evaluate_step, range(step_counts[0]))
    return [
        Value(jax.typeof(stack[0]), constant=True, stacked=True, outer=Value.from_array(stack))
        for stack in map(np.stack, zip(*steps, strict=True))
    ]


def find_reachable(
    values: Iterable[Value], get_parents: Callable[[Value], Iterable[Value]]
) -> list[Value]:
    """Returns `values`, their parents, the parents of those and so on, nearest first."""
    reachable = list(dict.fromkeys(values))
    seen = set(reachable)
    for value in reachable:
        parents = [parent for parent in dict.fromkeys(get_parents(value)) if parent not in seen]
        reachable += parents
        seen.update(parents)
    return reachable


@dataclasses.dataclass(eq=False)
class Node:
    """An operation in the program."""

    equation: JaxprEqn
    scope: source_info_util.NameStack
    inputs: list[Value]
    outputs: list[Value]
    replacement: Operation | None = None

    @property
    def primitive(self) -> Primitive | None:
        """`None` once the node has been replaced or removed."""
        return None if self.replacement or not self.outputs else self.equation.primitive

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    def run(self, *arrays: Array) -> Sequence[Array]:
        """Runs it or its replacement, under the equation's name, source lines and metadata."""
        equation, scope = self.equation, source_info_util.current_name_stack() + self.scope
        context = source_info_util.user_context(equation.source_info.traceback, name_stack=scope)
        with context, equation.ctx.manager:
            return (self.replacement or partial(bind_equation, equation))(*arrays)


def bind_equation(equation: JaxprEqn, *arrays: Array) -> Sequence[Array]:
    primitive = equation.primitive
    results = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


class Graph:
    """A program's operations in order. Each is inlined if `inline_fn` returns its body."""

    def __init__(
        self,
        jaxpr: Jaxpr,
        inline_fn: InlineRule,
        outer: Sequence[Value | None] = (),
    ) -> None:
        """`outer` gives the values that the inputs will get, or `None` for any that vary."""
        self.nodes: list[Node] = []
        self.inputs = [Value(cast(ShapedArray, var.aval)) for var in jaxpr.invars]
        for value, outer_value in zip(self.inputs, outer, strict=False):
            value.outer = outer_value
            if outer_value is not None and outer_value.constant and outer_value.aval.size:
                value.constant = True
                value.stacked = outer_value.stacked or outer_value.aval.ndim > value.aval.ndim
        self.outputs = self._add_equations(
            jaxpr, self.inputs, inline_fn, source_info_util.NameStack()
        )
        for value in self.outputs:
            value.users.append(None)

    def remove_dead_nodes(self) -> None:
        """Keeps the operations whose results or effects are used."""
        for node in reversed(self.nodes):
            if not (node.equation.effects or any(value.users for value in node.outputs)):
                self.remove([node])
        self.nodes = [node for node in self.nodes if node.outputs or node.equation.effects]

    def _add_equations(
        self,
        jaxpr: Jaxpr,
        inputs: list[Value],
        inline_fn: InlineRule,
        scope: source_info_util.NameStack,
    ) -> list[Value]:
        consts = map(Value.from_array, jaxpr.consts)
        values = dict(zip(jaxpr.all_invars, (*consts, *inputs), strict=True))

        def read_value(atom: Any) -> Value:
            return (
                Value(cast(ShapedArray, atom.aval), atom.val, constant=True)
                if isinstance(atom, Literal)
                else values[atom]
            )

        for equation in jaxpr.eqns:
            operands = list(map(read_value, equation.invars))
            inner = scope + equation.source_info.name_stack
            if (body := inline_fn(equation)) is not None:
                inner = inner.extend(f"jit({equation.params.get('name', '')})")
                results = self._add_equations(body, operands, inline_fn, inner)
            else:
                results = self._add_node(Node(equation, inner, [], []), operands)
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read_value, jaxpr.outvars))

    def _add_node(self, node: Node, inputs: list[Value]) -> list[Value]:
        known = all(value.constant for value in inputs) and _is_foldable(node.equation)
        stacked = any(value.stacked for value in inputs)
        types = (cast(ShapedArray, var.aval) for var in node.equation.outvars)
        outputs = [Value(t, constant=known and _is_static_aval(t), stacked=stacked) for t in types]
        self.replace(node, None, inputs, outputs)
        self.nodes.append(node)
        # NNX's checkpoint returns every variable, which would make them all look changed.
        if node.primitive is primitives.remat_p:
            body = node.params["jaxpr"]
            same = dict(zip(map(id, body.invars), inputs, strict=True))
            return [same.get(id(var), new) for var, new in zip(body.outvars, outputs, strict=True)]
        return outputs

    def add_stacked_inputs(self) -> list[Value]:
        """Appends to the inputs any stacked constants that a rewrite has brought in."""
        used = dict.fromkeys(value for node in self.nodes for value in node.inputs)
        inputs = set(self.inputs)
        new = [v for v in used if v.outer is not None and v not in inputs]
        self.inputs += new
        return new

    def replace(
        self, node: Node, function: Operation | None, inputs: list[Value], outputs: list[Value]
    ) -> None:
        """Makes `node` compute `outputs` as `function(*inputs)`, or by its equation."""
        for value in node.inputs:
            value.users.remove(node)
        node.replacement, node.inputs, node.outputs = function, inputs, outputs
        for value in inputs:
            value.users.append(node)
        for value in outputs:
            value.source = node

    def replace_with_function(
        self, node: Node, function: Callable[..., object], *inputs: object
    ) -> None:
        """Like `replace`, for a function that takes and returns pytrees."""
        values, tree = jax.tree.flatten(inputs)

        def call_flat(*arrays: Array) -> list[Array]:
            return jax.tree.leaves(function(*tree.unflatten(arrays)))

        self.replace(node, call_flat, values, node.outputs)

    def splice_after(
        self, node: Node, function: Callable[..., Array], *others: Value
    ) -> list[Node]:
        """Makes the users of the node's first result get `function(result, *others)`.

        Returns the nodes that it inserts, one for each equation of `function`.
        """
        result, position, count = node.outputs[0], self.nodes.index(node) + 1, len(self.nodes)
        self.replace(node, node.replacement, node.inputs, [Value(result.aval), *node.outputs[1:]])
        inputs = [node.outputs[0], *others]
        with node.equation.ctx.manager:
            jaxpr = jax.make_jaxpr(function)(*(value.aval for value in inputs))
        (output,) = self._add_equations(jaxpr, inputs, lambda _: None, node.scope)
        assert output.source is not None
        self.replace(output.source, None, output.source.inputs, [result])
        added = self.nodes[count:]
        self.nodes[position:] = added + self.nodes[position:count]
        return added

    def remove(self, nodes: Sequence[Node]) -> None:
        """Disconnects `nodes`. They stay in `self.nodes` until `remove_dead_nodes` runs."""
        for node in nodes:
            self.replace(node, None, [], [])

    def move_after(self, node: Node, until: Value) -> bool:
        """Moves `node` after `until` is computed, with its dependents. Returns whether it could."""
        start = self.nodes.index(node)
        end = -1 if until.source is None else self.nodes.index(until.source)
        span, moved = self.nodes[start : end + 1], {node}
        for other in span:
            if any(value.source in moved for value in other.inputs):
                moved.add(other)
        if until.source in moved or any(other.equation.effects for other in moved if other != node):
            return False
        if span:
            self.nodes[start : end + 1] = sorted(span, key=moved.__contains__)
        return True

    def __call__(self, *arrays: Array) -> list[Array]:
        values = dict(zip(self.inputs, arrays, strict=True))

        def read_value(value: Value) -> Array:
            return values[value] if value.captured is None else value.captured

        for node in self.nodes:
            values.update(zip(node.outputs, node.run(*map(read_value, node.inputs)), strict=True))
        # A literal is not an array yet.
        return [
            read_value(v) if v.captured is None else jnp.asarray(v.captured) for v in self.outputs
        ]


def iterate_equations(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yields this equation, and every one that is nested in it."""
    yield equation
    for jaxpr in jaxprs_in_params(equation.params):
        for inner in jaxpr.eqns:
            yield from iterate_equations(inner)


def split_scan_inputs[Item](
    scan: JaxprEqn, inputs: Sequence[Item]
) -> tuple[list[Item], list[Item], list[Item]]:
    """Splits a scan's inputs into its constants, its carry, and what it scans over."""

    def count_same_rank(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(var.aval.ndim == aval.ndim for var, aval in zip(outer, inner, strict=True))

    end = count_same_rank(scan.invars, scan.params["jaxpr"].in_avals)
    start = end - count_same_rank(scan.outvars, scan.params["jaxpr"].out_avals)
    return list(inputs[:start]), list(inputs[start:end]), list(inputs[end:])


def _is_foldable(equation: JaxprEqn) -> bool:
    """Whether running the equation while tracing gives what running it later would."""
    return not equation.effects and all(
        each.primitive.name in _PURE_OPS and all(_is_static_aval(var.aval) for var in each.outvars)
        for each in iterate_equations(equation)
    )


def _is_static_aval(aval: Any) -> bool:
    """Whether it is an array of a known size, and the same on every device."""
    known = isinstance(aval, ShapedArray) and all(isinstance(size, int) for size in aval.shape)
    return known and not aval.manual_axis_type.varying
