"""Imports run one way."""

import ast
import graphlib
from pathlib import Path

import torchext

PACKAGE = Path(torchext.__file__).parent
# A part may import those on the lines above its own.
PARTS = [
    {"_errors"},
    {"_call_site", "_compat", "_operators"},
    {"build"},
    {"_native"},
    {"_compiler"},
    {"_scopes", "lazy"},
    {"transforms", "amp", "autograd_fallback"},
    {"rules", "debug"},
    {"_callbacks"},
]


def imports():
    """Each module of the package, with those that it imports at any depth of its code."""
    paths = {
        ".".join(p.relative_to(PACKAGE).with_suffix("").parts): p for p in PACKAGE.rglob("*.py")
    }
    del paths["__init__"]
    found = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "torchext":
                for alias in node.names:
                    dotted = f"{node.module}.{alias.name}".removeprefix("torchext.")
                    outer = dotted.rpartition(".")[0]
                    choices = dotted, f"{dotted}.__init__", outer, f"{outer}.__init__"
                    found[name].add(next(each for each in choices if each in paths))
    return found


def test_no_module_imports_itself_by_any_route():
    assert "transforms.vmap" in graphlib.TopologicalSorter(imports()).static_order()


def test_parts_import_only_lower_parts():
    rank = {part: i for i, parts in enumerate(PARTS) for part in parts}
    pairs = {(a.split(".")[0], b.split(".")[0]) for a, used in imports().items() for b in used}
    assert {(a, b) for a, b in pairs if a != b and rank[a] <= rank[b]} == set()
