"""On a CPU, keeps each bfloat16 `max` and `min` out of the fusion that XLA miscompiles."""

from jax import Array, lax
from jax.extend.core import primitives

from jaxbn._fusion.norms import is_layer_call
from jaxbn._jaxpr.graph import Graph, iterate_equations
from jaxbn._kernels.cpu import bfloat16


def isolate_clamps(graph: Graph) -> None:
    for node in list(graph.nodes):
        # A norm may contain its activation.
        if bfloat16.is_affected(*(value.aval.dtype for value in node.outputs[:1])) and any(
            is_layer_call(nested) or nested.primitive in (primitives.max_p, primitives.min_p)
            for nested in iterate_equations(node.equation)
        ):
            graph.splice_after(node, _end_fusion_on_cpu)


def _end_fusion_on_cpu(y: Array) -> Array:
    return lax.platform_dependent(y, cpu=bfloat16.end_fusion, default=lambda y: y)
