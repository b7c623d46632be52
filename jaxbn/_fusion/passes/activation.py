"""Fuses the activation after a norm, and any cast and residual before it, into the layer."""

from functools import partial

from jax.extend.core import primitives

from jaxbn._core.activations import RELU
from jaxbn._fusion import elementwise
from jaxbn._fusion.norms import (
    NormSite,
    UnsupportedPatternError,
    describe_users,
    require_same_settings,
)
from jaxbn._jaxpr.graph import Graph, Node, Value
from jaxbn._jaxpr.vectors import FLOAT_DTYPES
from jaxbn._layers import dispatch


def fuse_activation(graph: Graph, norm: NormSite) -> str:
    y, nodes, residual = norm.y, [], None
    if (cast := y.only_user) and _is_cast(cast):
        (y,), nodes = cast.outputs, [cast]
    if (add := y.only_user) and (residual := _get_residual(add, y)):
        if norm.operands.mask is not None or norm.operands.residual is not None:
            raise UnsupportedPatternError(
                "unsupported_option",
                "a residual follows the norm, which requires mask=None and residual=None",
            )
        (y,), nodes = add.outputs, [*nodes, add]

    if (relu := y.only_user) and elementwise.is_call_to(relu, "relu", RELU.function):
        activation, args, activation_nodes = RELU, (), [relu]
    else:
        if any(y.aval.sharding.spec):
            raise UnsupportedPatternError(
                "explicit_sharding",
                f"the norm's output has explicit sharding {y.aval.sharding.spec}, "
                "which supports only jax.nn.relu",
            )
        activation_nodes = elementwise.find_elementwise_nodes(
            graph, y, norm.operands.running.mean.aval.size
        )
        activation, args = (
            elementwise.trace_activation(y, activation_nodes) if activation_nodes else (None, ())
        )
    if activation is None:
        raise UnsupportedPatternError(
            "no_activation",
            f"the norm's output goes to {describe_users(y)}, not to one elementwise function",
        )
    nodes += activation_nodes
    for node in nodes:
        require_same_settings(node, norm.node)
    if not all(graph.move_after(norm.node, until=value) for value in (*args, residual) if value):
        raise UnsupportedPatternError(
            "dependency_order",
            f"{'the residual' if residual else 'an argument of the activation'} depends on the "
            "norm's new state, or follows a side effect that does",
        )

    _, *new_state = norm.node.outputs
    norm.node.outputs = [*nodes[-1].outputs, *new_state]
    norm.config = norm.config._replace(activation=activation, dtype=norm.y.aval.dtype)
    norm.operands = norm.operands._replace(
        residual=residual or norm.operands.residual, activation_args=args
    )
    graph.remove(nodes)
    norm.replace_with_function(graph, partial(dispatch.apply_layer, norm.config), norm.operands)
    return f"residual and {activation.name}" if residual else activation.name


def _is_cast(node: Node) -> bool:
    """Whether `node` converts between floating-point dtypes, and changes nothing else."""
    if node.primitive is not primitives.convert_element_type_p:
        return False
    source, target = node.inputs[0].aval, node.outputs[0].aval
    are_floats = source.dtype in FLOAT_DTYPES and target.dtype in FLOAT_DTYPES
    return are_floats and target == source.update(dtype=target.dtype)


def _get_residual(node: Node, y: Value) -> Value | None:
    """Returns the value that `node` adds to `y`, if it has the same abstract value as `y`."""
    if node.primitive is not primitives.add_p:
        return None
    (addend,) = (value for value in node.inputs if value is not y)
    return addend if addend.aval == y.aval == node.outputs[0].aval else None
