"""Applies the passes to each layer in a jaxpr, including those inside loops and checkpoints."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Sequence

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxbn._fusion.control_flow import REBUILD_RULES
from jaxbn._fusion.norms import (
    NormSite,
    UnsupportedPatternError,
    expand_layer_calls,
    get_inlinable_body,
    is_layer_call,
    is_weight,
    read_layer_call,
    to_norm_site,
)
from jaxbn._fusion.passes import (
    activation,
    bfloat16_clamps,
    channels_last,
    cpu_layers,
    fold_backward,
    fold_forward,
)
from jaxbn._fusion.report import FusionRow
from jaxbn._jaxpr.graph import Graph, Node, Value, find_reachable, iterate_equations
from jaxbn._jaxpr.matching import match_batch_norms
from jaxbn._jaxpr.vectors import ROOT_OPS
from jaxbn._layers import dispatch

_FOLD_PASSES = {
    "no fold: ": fold_backward.fold_backward,
    "no forward fold: ": fold_forward.fold_forward,
}


@dataclasses.dataclass(frozen=True)
class RewriteContext:
    # Selects the layers to replace. "cpu" selects all, and each then dispatches at lowering time.
    platform: str = "cpu"
    is_dry_run: bool = False  # Set by `explain`, which discards the rewritten program.
    layer_paths: dict[int, str] = dataclasses.field(default_factory=dict)  # By an array's `id`.
    has_checkpoint_policy: bool = False  # Whether an enclosing checkpoint may save matmuls.


def rewrite_jaxpr(
    jaxpr: Jaxpr, context: RewriteContext, outer_inputs: Sequence[Value | None] = ()
) -> tuple[Graph, list[FusionRow]]:
    """Returns the rewritten graph, and one row for each norm or other layer in execution order."""
    graph = Graph(jaxpr, get_inlinable_body, outer_inputs)
    graph.remove_dead_nodes()
    matches = {match.nodes[-1]: match for match in match_batch_norms(graph, is_weight)}
    rows: dict[Node, list[FusionRow]] = {}
    norms: list[NormSite] = []
    layers: list[Node] = []
    for node in list(graph.nodes):
        if (match := matches.get(node)) or is_layer_call(node.equation):
            row = FusionRow(_format_scope(node), node.outputs[0].aval.shape)
            try:
                norms.append(to_norm_site(match) if match else read_layer_call(node))
                variance = match.variance.end if match else norms[-1].operands.running.var
                row = row._replace(scope=_get_layer_path(variance, context, default=row.scope))
            except UnsupportedPatternError as error:
                row = _add_reason(row, error)
            rows[node] = [row]
        elif kind := cpu_layers.get_layer_kind(node.equation, context.platform):
            rows[node] = [FusionRow(_format_scope(node), node.outputs[0].aval.shape, kind=kind)]
            layers.append(node)
        elif _has_candidate_in_body(node.equation, context):
            rows[node] = _rewrite_bodies(graph, node, context)

    def apply_pass(prefix: str, node: Node, pass_fn: Callable[..., str], *args: object) -> None:
        """Adds to the node's row what `pass_fn` changed, or the reason for no change."""
        (row,) = rows[node]
        try:
            rows[node] = [row._replace(done=(pass_fn(graph, *args),))]
        except UnsupportedPatternError as error:
            rows[node] = [_add_reason(row, error, prefix)]

    # Folding comes first, or another library's norm could match as part of an activation.
    for prefix, fold_fn in _FOLD_PASSES.items():
        for norm in norms:
            if not (norm.config.training or rows[norm.node][0].done):
                apply_pass(prefix, norm.node, fold_fn, norm)
    for norm in norms:  # At inference, XLA or cuDNN fuses the activation.
        if norm.config.training and norm.config.activation is None:
            apply_pass("no activation: ", norm.node, activation.fuse_activation, norm)
    if any(rows[node][0].kind == "convolution" for node in layers):
        for norm in norms:
            channels_last.move_channels_last(graph, norm)
    for node in layers:
        apply_pass("", node, _replace_layer, node, context)
    bfloat16_clamps.isolate_clamps(graph)
    graph.remove_dead_nodes()
    if not dispatch.emit_primitive.value:  # An enclosing `fuse` still needs them.
        expand_layer_calls(graph)
    return graph, [row for node_rows in rows.values() for row in node_rows]


def _replace_layer(graph: Graph, node: Node, context: RewriteContext) -> str:
    if context.has_checkpoint_policy:
        raise UnsupportedPatternError(
            "checkpoint_policy",
            "an enclosing jax.checkpoint has a policy, which may save the original matmul",
        )
    return cpu_layers.replace_layer(graph, node)


def _add_reason(row: FusionRow, error: UnsupportedPatternError, prefix: str = "") -> FusionRow:
    """Returns `row` with `error` appended, unless an earlier pass failed in the same way."""
    if any(reason.endswith(str(error)) for reason in row.reasons):
        return row
    return row._replace(reasons=(*row.reasons, f"{prefix}{error}"), codes=(*row.codes, error.code))


def _has_candidate_in_body(equation: JaxprEqn, context: RewriteContext) -> bool:
    """Whether a jaxpr nested in `equation` may contain a layer to rewrite."""
    # The default branch of a layer that an inner `fuse` has replaced holds the original operation.
    includes_layers = not equation.params.get("branches_platforms")
    return any(
        is_layer_call(nested)
        or nested.primitive in ROOT_OPS
        or (includes_layers and cpu_layers.get_layer_kind(nested, context.platform))
        for nested in itertools.islice(iterate_equations(equation), 1, None)
    )


def _format_scope(node: Node) -> str:
    return re.sub(r"jit\(.*?\)/?", "", str(node.scope)).rstrip("/")


def _get_layer_path(statistic: Value, context: RewriteContext, default: str) -> str:
    """Returns the path of the layer that stores `statistic`, or `default` if it is unknown."""

    def get_parents(value: Value) -> list[Value]:
        return [value.outer] if value.outer else value.source.inputs if value.source else []

    for value in find_reachable([statistic], get_parents) if context.layer_paths else ():
        if value.aval.ndim and id(value.captured) in context.layer_paths:
            return context.layer_paths[id(value.captured)]
    return default


def _rewrite_bodies(graph: Graph, node: Node, context: RewriteContext) -> list[FusionRow]:
    """Rewrites the jaxprs nested in `node`, and returns the rows of their layers."""
    rows: list[FusionRow] = []
    if node.params.get("policy") not in (None, jax.checkpoint_policies.nothing_saveable):
        context = dataclasses.replace(context, has_checkpoint_policy=True)

    def rewrite_body(jaxpr: Jaxpr, outer_inputs: Sequence[Value | None]) -> Graph:
        body, body_rows = rewrite_jaxpr(jaxpr, context, outer_inputs)
        rows.extend(body_rows)
        return body

    rebuild = REBUILD_RULES.get(node.equation.primitive)
    if not (rebuilt := rebuild and rebuild(node, rewrite_body)):
        for body in jaxprs_in_params(node.equation.params):
            rewrite_body(body, ())  # Only to list its layers.
        name = node.equation.primitive.name
        error = UnsupportedPatternError(
            "control_flow", f"the layer is inside {name}. Apply fuse inside its body"
        )
        return [_add_reason(FusionRow(row.scope, row.shape, kind=row.kind), error) for row in rows]
    if any(row.done for row in rows):
        function, extra_inputs = rebuilt
        graph.replace(node, function, node.inputs + extra_inputs, node.outputs)
    return rows
