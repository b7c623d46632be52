"""A norm as the passes see it: a call of jaxbn's layer, or a match of another library's."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, primitives
from jax.sharding import Sharding

from jaxbn._core.types import Operands, Params, State, StaticConfig, get_compute_dtype
from jaxbn._jaxpr import vectors
from jaxbn._jaxpr.graph import Graph, Node, Value, derive_constants, iterate_equations
from jaxbn._jaxpr.matching import BatchNormMatch
from jaxbn._layers import dispatch

# These are public and stable: docs/fuse.md lists them.
type ReasonCode = Literal[
    "channel_layout",
    "checkpoint_policy",
    "compiler_settings",
    "control_flow",
    "dependency_order",
    "dot_algorithm",
    "explicit_sharding",
    "low_precision",
    "mean_too_large",
    "multiple_users",
    "no_activation",
    "no_linear_op",
    "not_a_bias",
    "out_of_range",
    "padding",
    "too_few_inputs",
    "traced_weights",
    "transformed",
    "unsupported_dtype",
    "unsupported_option",
    "unsupported_shape",
    "weights_cancel",
]


class UnsupportedPatternError(ValueError):
    """A precondition of a rewrite does not hold, so the graph stays unchanged."""

    def __init__(self, code: ReasonCode, message: str) -> None:
        super().__init__(message)
        self.code: ReasonCode = code


@dataclasses.dataclass
class NormSite:
    """One call of a batch norm in a graph."""

    node: Node  # It produces `y`.
    config: StaticConfig
    operands: Any  # `Operands` whose leaves are `Value`s.
    # The operations before `node`, if the norm is another library's.
    inner_nodes: list[Node] = dataclasses.field(default_factory=list)

    def replace_with_function(
        self, graph: Graph, function: Callable[..., object], *inputs: object
    ) -> None:
        """Replaces all of the norm's operations with `function(*inputs)`."""
        graph.replace_with_function(self.node, function, *inputs)
        graph.remove(self.inner_nodes)

    @property
    def y(self) -> Value:
        return self.node.outputs[0]


def is_layer_call(equation: JaxprEqn) -> bool:
    """Whether `equation` is jaxbn's layer: its primitive, or its possibly transformed `jit`."""
    return equation.primitive is dispatch.batch_norm_p or (
        equation.primitive is primitives.jit_p
        and equation.params["name"] == dispatch.LAYER_JIT_NAME
    )


def get_inlinable_body(equation: JaxprEqn) -> Jaxpr | None:
    """Returns the body of a `jit` that sets no shardings or layouts and is not jaxbn's layer."""
    if (
        equation.primitive is not primitives.jit_p
        or is_layer_call(equation)
        or has_layouts(equation)
    ):
        return None
    shardings = (*equation.params["in_shardings"], *equation.params["out_shardings"])
    return None if any(isinstance(s, Sharding) for s in shardings) else equation.params["jaxpr"]


def has_layouts(jit: JaxprEqn) -> bool:
    layouts = (*jit.params["in_layouts"], *jit.params["out_layouts"])
    return any(layout is not None for layout in layouts)


def read_layer_call(node: Node) -> NormSite:
    """Returns the configuration and operands of a call traced under `dispatch.emit_primitive`."""
    if node.equation.primitive is not dispatch.batch_norm_p:
        raise UnsupportedPatternError(
            "transformed", "vmap or a derivative has transformed the norm. Apply fuse inside it"
        )
    return NormSite(node, node.params["config"], node.params["operand_tree"].unflatten(node.inputs))


def describe_users(value: Value) -> str:
    """Returns the names of the operations that consume `value`, for an error message."""
    names = (user.equation.primitive.name if user else "the caller" for user in value.users)
    return " and ".join(names) or "no operation"


def require_same_settings(node: Node, norm_node: Node) -> None:
    """Raises unless the two operations can merge without losing a compiler setting."""
    if node.equation.ctx != norm_node.equation.ctx:
        raise UnsupportedPatternError(
            "compiler_settings",
            f"{node.equation.primitive.name} and the norm differ in XLA metadata, compute_on or "
            "mesh. Call both in the same context",
        )


def expand_layer_calls(graph: Graph) -> None:
    """Replaces each `batch_norm_p` in `graph`, at any depth, with the `jit` that it wraps."""
    for node in graph.nodes:
        node.equation = _expand_equation(node.equation)


def _expand_equation(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive is dispatch.batch_norm_p:
        params = dict(equation.params["jit_params"])
        return equation.replace(primitive=primitives.jit_p, params=params)
    if all(nested.primitive is not dispatch.batch_norm_p for nested in iterate_equations(equation)):
        return equation
    return equation.replace(params={k: _expand_param(v) for k, v in equation.params.items()})


def _expand_param(param: object) -> object:
    if isinstance(param, Jaxpr):
        return param.replace(eqns=list(map(_expand_equation, param.eqns)))
    return tuple(map(_expand_param, param)) if type(param) is tuple else param


def is_weight(value: Value) -> bool:
    """Whether `value` may be a parameter or statistic: a constant, or a vector argument."""
    return value.constant or (not value.source and sum(n != 1 for n in value.aval.shape) <= 1)


def to_norm_site(match: BatchNormMatch) -> NormSite:
    """Returns the inference call of jaxbn's layer that is equivalent to `match`."""
    *inner_nodes, last_node = match.nodes
    for node in inner_nodes:
        require_same_settings(node, last_node)
        if node.outputs[0].only_user is None:
            raise UnsupportedPatternError(
                "multiple_users",
                f"the result of {node.equation.primitive.name} inside the norm has "
                f"{len(node.outputs[0].users)} users, and the limit is 1",
            )
    weights = {id(value): value for value in match.non_data_inputs}
    if traced_weights := [value for value in weights.values() if not value.constant]:
        scale = bias = mean = var = epsilon = traced_weights[0]  # No pass reads these.
    else:
        scale, bias, mean, var, epsilon = derive_constants(
            partial(_extract_variables, match), weights
        )
    operands = Operands(Params(scale, bias), State(mean, var), match.x, epsilon)  # pyright: ignore
    return NormSite(
        last_node, StaticConfig(False, match.axes, match.y.aval.dtype), operands, inner_nodes
    )


def _extract_variables(match: BatchNormMatch, weights: dict[int, np.ndarray]) -> list[np.ndarray]:
    """Returns γ, β, μ, σ² + ε and an ε of 0. Two evaluations of the norm give γ and β."""

    def evaluate_value(value: Value, x: np.ndarray | None = None) -> np.ndarray:
        inputs = {} if x is None else {match.x: x}
        return vectors.evaluate_vector(value, lambda origin: weights[id(origin)], inputs)

    shape = match.indices.shape
    var = evaluate_value(match.variance.end)
    mean = np.zeros_like(var) if match.mean is None else evaluate_value(match.mean.end)
    if not (
        evaluate_value(match.y, np.zeros(shape)).shape == shape
        and var.size == mean.size == match.indices.size
    ):
        raise UnsupportedPatternError(
            "channel_layout",
            f"the norm's scale, bias or statistics do not have the per-channel shape {shape}",
        )
    mean, var = mean.reshape(shape), var.reshape(shape)
    # The graph may compute −μ.
    mean = min(mean, -mean, key=lambda m: abs(evaluate_value(match.y, m)).sum())
    bias = evaluate_value(match.y, mean)
    scale = evaluate_value(match.y, mean + np.sqrt(var)) - bias
    dtype = get_compute_dtype(match.y.aval.dtype, match.x.aval.dtype)
    variables = [array.squeeze(match.axes).astype(dtype) for array in (scale, bias, mean, var)]
    return [*variables, np.zeros((), dtype)]
