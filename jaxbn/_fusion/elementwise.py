"""Finds the elementwise operations that follow a value, and traces them into an `Activation`."""

import dataclasses
import functools
from typing import Any

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, jaxpr_as_fun
from jax.extend.core import primitives as p
from jax.interpreters.partial_eval import dce_jaxpr

from jaxbn._core.activations import Activation, Elementwise, ParameterizedElementwise
from jaxbn._jaxpr import vectors
from jaxbn._jaxpr.graph import Graph, Node, Value, bind_equation, iterate_equations

_ELEMENTWISE_OPS = {
    *(*vectors.ARITHMETIC_OPS, *vectors.ROOT_OPS, *vectors.COPY_OPS, p.jit_p, p.custom_jvp_call_p),
    *(p.abs_p, p.clamp_p, p.integer_pow_p, p.min_p, p.sign_p, p.square_p, p.select_n_p),
    *(p.eq_p, p.ge_p, p.gt_p, p.le_p, p.lt_p, p.ne_p, p.and_p, p.not_p, p.or_p),
    *(p.erf_p, p.erfc_p, p.exp_p, p.expm1_p, p.log_p, p.log1p_p, p.logistic_p, p.tanh_p),
    *(p.cos_p, p.sin_p, p.broadcast_in_dim_p),
}


def find_elementwise_nodes(graph: Graph, y: Value, channel_count: int) -> list[Node]:
    """Returns the longest sequence of elementwise operations after `y` that has a single result.

    Their other inputs have at most `channel_count` elements, like the slopes of a PReLU.
    """
    assert y.source is not None
    internal_values, dependent_values, nodes, longest_sequence = {y}, set(y.source.outputs), [], []
    pending_users = set(y.users)
    for node in graph.nodes[graph.nodes.index(y.source) + 1 :]:
        if not pending_users or None in pending_users:  # The sequence cannot grow.
            break
        if node in pending_users:
            external_inputs = [
                _strip_broadcast(value) for value in node.inputs if value not in internal_values
            ]
            if not _is_elementwise(node, y) or any(
                value in dependent_values or not _is_at_most(value.aval.size, channel_count)
                for value in external_inputs
            ):
                break
            (result,) = node.outputs
            nodes.append(node)
            internal_values.add(result)
            pending_users.remove(node)
            if (
                not pending_users
                and result.aval.dtype in vectors.FLOAT_DTYPES
                and not result.aval.weak_type
            ):
                longest_sequence = nodes.copy()
            pending_users.update(result.users)
        if dependent_values.intersection(node.inputs):
            dependent_values.update(node.outputs)
    return longest_sequence


def _is_at_most(size: int, limit: int) -> bool:
    """Whether `size <= limit` for every value of a symbolic size or limit."""
    return size in (1, limit) or (isinstance(size, int) and isinstance(limit, int) and size < limit)


def _is_elementwise(node: Node, y: Value) -> bool:
    is_supported = all(
        nested.primitive in _ELEMENTWISE_OPS for nested in iterate_equations(node.equation)
    )
    shapes = [value.aval.shape for value in node.outputs]
    return is_supported and node.primitive not in (None, p.jit_p) and shapes == [y.aval.shape]


def _strip_broadcast(value: Value) -> Value:
    """Returns the input of the broadcast that produces `value`, or else `value`."""
    node = value.source
    return node.inputs[0] if node and node.primitive is p.broadcast_in_dim_p else value


def trace_activation(y: Value, nodes: list[Node]) -> tuple[Activation | None, tuple[Value, ...]]:
    """Returns `nodes` as an `Activation` of `y`, or `None`, and its other arguments."""
    internal_values = {y, *(node.outputs[0] for node in nodes)}
    external_inputs = dict.fromkeys(
        value for node in nodes for value in node.inputs if value not in internal_values
    )
    broadcasts = [
        value.source
        for value in external_inputs
        if value.source and _strip_broadcast(value) is not value
    ]
    sources = dict.fromkeys(map(_strip_broadcast, external_inputs))
    scalars = {
        v: v.captured for v in sources if v.constant and v.captured is not None and not v.aval.ndim
    }
    args = tuple(value for value in sources if value not in scalars)

    def evaluate_nodes(*arrays: Array) -> Array:
        values = scalars | dict(zip((y, *args), arrays, strict=True))
        for node in (*broadcasts, *nodes):
            (values[node.outputs[0]],) = node.run(*map(values.__getitem__, node.inputs))
        return values[nodes[-1].outputs[0]]

    avals = [value.aval for value in (y, *args)]
    identity_jaxpr = jaxpr = jax.make_jaxpr(evaluate_nodes)(*avals)
    if any(
        e.primitive is p.custom_jvp_call_p
        for node in nodes
        for e in iterate_equations(node.equation)
    ):
        identity_jaxpr = _trace_with_vjp(evaluate_nodes, *avals)
    if identity_jaxpr.consts:  # A custom derivative closes over arrays, which `text` omits.
        return None, ()
    function = _TracedActivation(f"{nodes[0].equation.ctx} {identity_jaxpr}", jaxpr)
    return Activation("activation", function, function, function), args


def is_call_to(node: Node, name: str, function: Elementwise) -> bool:
    """Whether `node` has the values and derivative of `function`. `maximum(y, 0)` is not ReLU."""
    if node.primitive is not p.custom_jvp_call_p or len(node.inputs) != 1:
        return False
    if node.params["call_jaxpr"].debug_info.func_name != name:
        return False
    aval = node.inputs[0].aval
    jaxpr = _trace_with_vjp(lambda y: bind_equation(node.equation, y)[0], aval)
    return str(jaxpr) == _format_with_vjp(function, aval)


def _trace_with_vjp(function: ParameterizedElementwise, *avals: ShapedArray) -> Jaxpr:
    """Traces `function` and its VJP. Two functions are equal if these jaxprs print the same."""

    def compute_vjp(*arrays: Array) -> object:
        y, pullback = jax.vjp(function, *arrays)
        return y, pullback(y)

    # `vmap` leaves dead broadcasts in a derivative, which must not affect the comparison.
    return dce_jaxpr(jax.make_jaxpr(compute_vjp)(*avals), True, instantiate=True)[0]


_format_with_vjp = functools.lru_cache(maxsize=256)(lambda *args: str(_trace_with_vjp(*args)))


@dataclasses.dataclass(frozen=True)
class _TracedActivation:
    """A traced activation. Equality compares `text`, so that identical layers compile once."""

    text: str
    jaxpr: Jaxpr = dataclasses.field(compare=False)

    def __call__(self, y: Array, *args: Array) -> Array:
        """Rounds `y` to its traced dtype first, so non-differentiable points do not move."""
        aval: Any = self.jaxpr.in_avals[0]
        (result,) = jaxpr_as_fun(self.jaxpr)(y.reshape(aval.shape).astype(aval.dtype), *args)
        return lax.reshape(result, y.shape)
