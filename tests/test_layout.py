"""Imports and includes run one way."""

import ast
import functools
import graphlib
import re
import sys
from pathlib import Path

import pytest
import torch

import torchext
from torchext.build import fingerprint
from torchext.control.eager import trust

PACKAGE = Path(torchext.__file__).parent
CSRC = fingerprint.source_root()

# A part may use itself, and those on the lines above its own.
PYTHON_PARTS = [
    {"_context", "build", "control/convert"},
    {"_torch"},
    {"core"},
    {"_shortcuts", "_tensordict", "amp", "autograd_fallback"},
    {"lazy", "control/eager"},
    {"control/fused"},
    {"transforms"},
    {"rules"},
    {"gradients/factors"},
    {"gradients"},
    {"ensemble"},
    {"compiling", "debug"},
    {"patches"},
    {"_callbacks"},
    {"__init__"},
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


@functools.cache
def modules():
    paths = PACKAGE.rglob("*.py")
    return {
        p.relative_to(PACKAGE).with_suffix("").as_posix(): ast.parse(p.read_text()) for p in paths
    }


def imported_by(tree):
    """Dotted names, from statements at any depth of its code. The last part may be no module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports():
    """Each module of the package, with those that it imports."""
    found = {name: set() for name in modules()}
    for name, tree in modules().items():
        for package, *path in (each.split(".") for each in imported_by(tree)):
            if package == "torchext" and path != ["_C"]:
                target, outer = "/".join(path), "/".join(path[:-1])
                choices = target, f"{target}/__init__", outer, f"{outer}/__init__", "__init__"
                found[name].add(next(each for each in choices if each in found))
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
    assert any(name.startswith("core/") for name in order)


@GRAPHS
def test_parts_use_only_lower_parts(graph, parts):
    rank = {part: i for i, line in enumerate(parts) for part in line}

    def part_of(name):
        if name == "transforms/call":
            return "transforms/ops"  # The manual shows it at this path.
        return name if name in rank or "/" not in name else part_of(name.rpartition("/")[0])

    pairs = {(part_of(a), part_of(b)) for a, used in graph().items() for b in used}
    assert {(a, b) for a, b in pairs if a != b and rank[a] <= rank[b]} == set()


def test_no_module_of_ours_is_reached_by_its_name_in_a_string():
    for name, tree in modules().items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Call | ast.Subscript) and re.match(
                r"\S*(import_module|__import__|sys\.modules)", text := ast.unparse(node)
            ):
                assert "'torchext" not in text, name


def test_the_modules_that_are_converted_exist():
    names = {name.removeprefix("torchext.").replace(".", "/") for name in trust._CONVERTED}
    assert names - modules().keys() == set()


def test_the_converter_needs_only_python():
    trees = [tree for name, tree in modules().items() if name.startswith("control/convert/")]
    others = {x for tree in trees for x in imported_by(tree) if ".control.convert" not in x}
    assert others and {x.partition(".")[0] for x in others} <= sys.stdlib_module_names


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@functools.cache
def our_own_names():
    """Private ones that the package defines, and that torch's main classes lack."""
    names = {"_fields", "_getframe", "_make", "_replace"}  # Python's.
    for node in (node for tree in modules().values() for node in ast.walk(tree)):
        match node:
            case ast.FunctionDef(name=name) | ast.Name(name, ast.Store()):
                names.add(name)
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                names.add(name)
    return names - torchs_names() - {"_C"}


@functools.cache
def torchs_names():
    module = torch.nn.RNN(1, 1)
    instances = (
        module,
        module.weight_hh_l0,
        torch.ops.aten.mm.default,
        torch.optim.SGD([torch.ones(1)]),
    )
    return {name for each in instances for name in dir(each) if is_private(name)} - {"_name"}


def torchs_private_names_in(tree):
    for path in (name.split(".") for name in imported_by(tree)):
        yield from filter(is_private, path if path[0] == "torch" else ())
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name("self")):
                pass
            case ast.Attribute(attr=name) if is_private(name) and name not in our_own_names():
                yield name
            case ast.Constant(str(name)) if name in torchs_names() or re.match(
                r"torch[\w.]*:_", name
            ):
                yield name


def test_torchs_private_names_have_one_home():
    found = {name: set(torchs_private_names_in(tree)) for name, tree in modules().items()}
    assert sum(map(bool, found.values())) <= 25
    # A rule is about operators, and an ensemble overrides a module's private methods.
    strays = {
        name: {x for x in names if not hasattr(torch.ops.aten, x)}
        for name, names in found.items()
        if not name.startswith(("_torch/", "patches/", "ensemble/module"))
    }
    assert {name: names for name, names in strays.items() if names} == {}


def test_rules_see_one_call_and_no_level():
    used = set().union(*(used for unit, used in includes().items() if unit.startswith("rules/")))
    assert {unit for unit in used if unit.startswith("transforms/")} == {"transforms/call"}
    reads_the_stack = re.compile(r"current_frame|debug\.stack|\.level\b")
    rules = (PACKAGE / "rules").glob("*.py")
    assert [path.name for path in rules if reads_the_stack.search(path.read_text())] == []


def test_every_cited_note_is_written_once():
    paths = [*CSRC.rglob("*.h"), *CSRC.rglob("*.cpp"), *PACKAGE.rglob("*.py")]
    text = "".join(path.read_text() for path in paths)
    written = re.findall(r"^(?://|#|\"\"\")? ?Note \[([^]]+)\]$", text, re.MULTILINE)
    assert sorted(written) == sorted(set(re.findall(r"Note \[([^]\n]+)\]", text)))
