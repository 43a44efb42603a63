"""Imports and includes run one way."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import torchext
from torchext.build import fingerprint

PACKAGE = Path(torchext.__file__).parent
CSRC = fingerprint.source_root()

# A part may use itself, and those on the lines above its own.
PYTHON_PARTS = [
    {"_errors"},
    {"_call_site", "_compat", "_higher_order", "_operators"},
    {"build"},
    {"_native"},
    {"_compiler", "_shortcuts"},
    {"_scopes", "lazy"},
    {"transforms/value", "autograd_fallback"},
    {"amp", "transforms/rejoining", "transforms/factors"},
    {"transforms/batching"},
    {"transforms/autograd"},
    {"transforms"},
    {"transforms/hooks", "rules", "debug", "ensemble"},
    # Code that Dynamo traces reaches up to `compiling`, by a plain `import` that runs nowhere else.
    {"_callbacks", "compiling"},
]
NATIVE_PARTS = [
    {"core"},
    {"transforms/value", "autocast", "fallback"},
    {"transforms/ops"},
    {"transforms/autograd", "transforms", "rules"},
    {"transforms/vmap", "transforms/functionalize"},
    {"transforms/dispatch"},
    {"bindings"},
]


def imports():
    """Each module of the package, with those that it imports at any depth of its code."""
    paths = {p.relative_to(PACKAGE).with_suffix("").as_posix(): p for p in PACKAGE.rglob("*.py")}
    del paths["__init__"]
    found = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "torchext":
                for alias in node.names:
                    target = "/".join([*node.module.split(".")[1:], alias.name])
                    outer = target.rpartition("/")[0]
                    choices = target, f"{target}/__init__", outer, f"{outer}/__init__"
                    if target != "_C":
                        found[name].add(next(each for each in choices if each in paths))
    return found


def includes():
    """Each unit, which is a header and its source, with the others that either includes."""
    found = {}
    for path in (p for p in CSRC.rglob("*") if p.suffix in (".h", ".cpp")):
        unit = path.relative_to(CSRC).with_suffix("").as_posix()
        used = set(re.findall(r'^#include "(.*)\.h"', path.read_text(), re.MULTILINE))
        found.setdefault(unit, set()).update(used - {unit})
    return found


GRAPHS = pytest.mark.parametrize(
    "graph, parts", [(imports, PYTHON_PARTS), (includes, NATIVE_PARTS)], ids=["Python", "C++"]
)


@GRAPHS
def test_nothing_uses_itself_by_any_route(graph, parts):
    order = list(graphlib.TopologicalSorter(graph()).static_order())
    assert any(name.startswith("transforms/value/") for name in order)


@GRAPHS
def test_parts_use_only_lower_parts(graph, parts):
    rank = {part: i for i, line in enumerate(parts) for part in line}

    def part_of(name):
        return name.rpartition("/")[0] or name

    pairs = {(part_of(a), part_of(b)) for a, used in graph().items() for b in used}
    assert {(a, b) for a, b in pairs if a != b and rank[a] <= rank[b]} == set()


def test_rules_see_one_call_and_no_level():
    used = set().union(*(used for unit, used in includes().items() if unit.startswith("rules/")))
    assert {unit for unit in used if unit.startswith("transforms/")} == {"transforms/ops/call"}
    reads_the_stack = re.compile(r"current_frame|debug\.stack|\.level\b")
    rules = (PACKAGE / "rules").glob("*.py")
    assert [path.name for path in rules if reads_the_stack.search(path.read_text())] == []


def test_every_cited_note_is_written_once():
    paths = [*CSRC.rglob("*.h"), *CSRC.rglob("*.cpp"), *PACKAGE.rglob("*.py")]
    text = "".join(path.read_text() for path in paths)
    written = re.findall(r"^(?://|#|\"\"\")? ?Note \[([^]]+)\]$", text, re.MULTILINE)
    assert sorted(written) == sorted(set(re.findall(r"Note \[([^]\n]+)\]", text)))
