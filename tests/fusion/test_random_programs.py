"""`fuse(f)` rewrites `f` and equals it, on random programs. JAXBN_PROGRAMS sets their count."""

import os

import jax
import numpy as np
import pytest

import jaxbn
from jaxbn._jaxpr.graph import Node
from tests.support import programs
from tests.support.reference import assert_trees_close

PROGRAM_COUNT = int(os.environ.get("JAXBN_PROGRAMS", len(programs.RUNNERS)))
MAX_ATTEMPTS = 20


@pytest.fixture
def replaced_nodes(monkeypatch):
    """Records each operation that a pass has replaced, when `fuse` evaluates the replacement."""
    nodes, original_run = [], Node.run

    def record_node(node, *arrays):
        if node.replacement:
            nodes.append(node)
        return original_run(node, *arrays)

    monkeypatch.setattr(Node, "run", record_node)
    return nodes


@pytest.mark.filterwarnings("ignore:fuse changed nothing")
@pytest.mark.parametrize("seed", range(PROGRAM_COUNT))
def test_a_rewritten_program_equals_the_original(seed, replaced_nodes):
    rng, runner = np.random.default_rng(seed), programs.RUNNERS[seed % len(programs.RUNNERS)]
    common_options = {"axis_name": "data"} if runner is programs.run_per_device else {}
    for _ in range(MAX_ATTEMPTS):  # Checks programs until `fuse` has rewritten one.
        program_fn, weights = programs.draw_program(rng, **common_options)
        try:
            expected_leaves = jax.tree.leaves(runner(lambda f: f, program_fn, weights))
        except Exception:  # JAX itself rejects some programs under some transformations.
            continue
        actual_leaves = jax.tree.leaves(runner(jaxbn.fuse, program_fn, weights))
        for actual, expected in zip(actual_leaves, expected_leaves, strict=True):
            if isinstance(expected, str):
                assert actual == expected
            else:
                assert actual.dtype == expected.dtype
                assert_trees_close(actual, expected, 2e-4, floor=10)
        if replaced_nodes:
            break
    assert replaced_nodes
    if seed % 50 == 49:
        jax.clear_caches()
