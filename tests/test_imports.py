"""Imports between the library's packages go one way, and no modules import each other."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# Each package may import only from earlier rows.
PACKAGE_ORDER = [
    ["_utils"],
    ["_core"],
    ["_kernels"],
    ["_layers"],
    ["_verify", "_jaxpr"],
    ["_fusion", "_statistics"],
    ["_interop", "_adapters"],
    ["linen", "nnx", "keras", "equinox", "haiku"],
    ["__init__", "__main__"],
]
LEVELS = {package: level for level, row in enumerate(PACKAGE_ORDER) for package in row}


def find_imported_files(path):
    """Yields the project's files that `path` imports, at any depth of nesting."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            base = path.parents[node.level - 1] if node.level else ROOT
            module = base.joinpath(*(node.module or "").split("."))
            for alias in node.names:
                candidates = (module / alias.name, module)
                files = (f for c in candidates for f in (c.with_suffix(".py"), c / "__init__.py"))
                yield from [file for file in files if file.exists()][:1]


def get_package(path):
    return path.relative_to(ROOT / "jaxbn").parts[0].removesuffix(".py")


def test_each_package_imports_only_from_earlier_ones():
    edges = {
        (get_package(path), get_package(imported))
        for path in (ROOT / "jaxbn").rglob("*.py")
        for imported in find_imported_files(path)
    }
    assert ("_layers", "_core") in edges
    assert not {(a, b) for a, b in edges if a != b and LEVELS[a] <= LEVELS[b]}


@pytest.mark.parametrize("directory", ["jaxbn", "experiments"])
def test_there_is_no_import_cycle(directory):
    graph = {path: set(find_imported_files(path)) for path in (ROOT / directory).rglob("*.py")}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 10
