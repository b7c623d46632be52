"""Rebuilds a checkpoint, loop, branch or sharded `jit` around a rewritten body."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Jaxpr, primitives
from jax.sharding import Sharding

from jaxbn._fusion.norms import has_layouts
from jaxbn._jaxpr.graph import Graph, Node, Operation, Value, split_scan_inputs

# Rewrites a body, given its jaxpr and the enclosing graph's values that feed its inputs.
RewriteBodyFn = Callable[[Jaxpr, Sequence[Value | None]], Graph]
# The function that replaces an operation, and the extra inputs that it takes.
RebuildResult = tuple[Operation, list[Value]]


def _rebuild_checkpoint(node: Node, rewrite_fn: RewriteBodyFn) -> RebuildResult | None:
    if node.params["differentiated"]:
        return None
    body, prevent_cse = rewrite_fn(node.params["jaxpr"], node.inputs), node.params["prevent_cse"]
    extra_inputs = body.add_stacked_inputs()
    if isinstance(prevent_cse, tuple):
        prevent_cse += (False,) * len(extra_inputs)
    return jax.checkpoint(body, policy=node.params["policy"], prevent_cse=prevent_cse), extra_inputs


def _rebuild_cond(node: Node, rewrite_fn: RewriteBodyFn) -> RebuildResult | None:
    if node.params.get("branches_platforms"):
        return None
    _, *operands = _get_unstacked_inputs(node)
    branches = [rewrite_fn(branch, operands) for branch in node.params["branches"]]
    return lambda index, *arrays: lax.switch(index, branches, *arrays), []


def _rebuild_jit(node: Node, rewrite_fn: RewriteBodyFn) -> RebuildResult | None:
    if has_layouts(node.equation):
        return None
    shardings: dict[str, Any] = {
        name: [s if isinstance(s, Sharding) else None for s in node.params[name]]
        for name in ("in_shardings", "out_shardings")
    }
    return jax.jit(rewrite_fn(node.params["jaxpr"], _get_unstacked_inputs(node)), **shardings), []


def _rebuild_scan(node: Node, rewrite_fn: RewriteBodyFn) -> RebuildResult:
    constants, carry, scanned = split_scan_inputs(node.equation, _get_unstacked_inputs(node))
    body = rewrite_fn(node.params["jaxpr"], [*constants, *[None] * len(carry), *scanned])

    def run_scan(*arrays: Array) -> Sequence[Array]:
        constants, carry, scanned = split_scan_inputs(node.equation, arrays)

        def run_step(carry: list[Array], slices: list[Array]) -> tuple[list[Array], list[Array]]:
            results = body(*constants, *carry, *slices)
            return results[: len(carry)], results[len(carry) :]

        options = {name: node.params[name] for name in ("reverse", "unroll")}
        length = None if scanned else node.params["length"]  # A symbolic one cannot be passed.
        carry, stacked = lax.scan(run_step, carry, scanned, length, **options)
        return [*carry, *stacked]

    return run_scan, [value.outer for value in body.add_stacked_inputs() if value.outer]


def _get_unstacked_inputs(node: Node) -> list[Value | None]:
    """Returns the node's inputs, with `None` for those that an outer scan varies."""
    return [None if value.stacked else value for value in node.inputs]


REBUILD_RULES = {
    primitives.remat_p: _rebuild_checkpoint,
    primitives.cond_p: _rebuild_cond,
    primitives.jit_p: _rebuild_jit,
    primitives.scan_p: _rebuild_scan,
}
