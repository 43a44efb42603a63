"""`_C.pyi` says what the compiled module has."""

import ast
import re
from pathlib import Path

import torchext
from torchext.core.native import C

STUB = ast.parse(Path(torchext.__file__).with_name("_C.pyi").read_text())
CLASSES = {node.name: node for node in STUB.body if isinstance(node, ast.ClassDef)}

# How pybind11 spells the types that it knows by name alone.
OPAQUE = re.compile(r"Callable|Any|\b_T\b|object|ModuleType|\btype\b")
KINDS = ["Tensor", "Frame", "Level", "Seeds", "Region", "Policy", "bool", "str"]


def members(body):
    found = {}
    for node in body:
        if isinstance(node, ast.AnnAssign):
            found[node.target.id] = node
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
    return {name: node for name, node in found.items() if name == "__init__" or name[0] != "_"}


def public(namespace):
    return {name for name in vars(namespace) if not name.startswith("_")}


def functions():
    """Each function and method of the stub, with the real one."""
    for owner, body in [(C, STUB.body)] + [
        (getattr(C, name), node.body) for name, node in CLASSES.items() if name[0] != "_"
    ]:
        for name, node in members(body).items():
            if isinstance(node, ast.FunctionDef) and not node.decorator_list:
                # Those that bypass pybind11 have no signature to compare.
                yield from [(node, getattr(owner, name))] * bool(getattr(owner, name).__doc__)


def parameters_in(doc):
    """The text of each parameter in the signature that pybind11 writes into a docstring."""
    inside, depth, parts = doc[doc.index("(") + 1 : doc.index(") ->")], 0, [""]
    for character in inside:
        depth += (character in "[<") - (character in "]>")
        if character == "," and not depth:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts if part]


def test_the_names_are_the_modules():
    assert set(members(STUB.body)) == public(C)


def test_the_classes_have_their_members_and_bases():
    for name in public(C) & set(CLASSES):
        node, real = CLASSES[name], getattr(C, name)
        bases = [base.id for base in node.bases]
        own = set(members(node.body)) - {"__init__"}
        if bases == ["_Enum"]:
            assert own - {"name"} == set(real.__members__), name
        else:
            assert own == public(real), name
            assert bases == [b.__name__ for b in real.__bases__ if b.__module__ == C.__name__], name


def test_the_functions_take_what_the_stub_says():
    checked = 0
    for node, real in functions():
        declared = [*node.args.posonlyargs, *node.args.args]
        bound = [x for x in parameters_in(real.__doc__) if not x.startswith("*")]
        assert len(declared) == len(bound), node.name
        for parameter, text in zip(declared, bound):
            if parameter.arg == "self":
                continue
            # A parameter that the binding does not name cannot be passed by keyword.
            assert parameter in node.args.posonlyargs or text.startswith(parameter.arg), node.name
            annotation = ast.unparse(parameter.annotation)
            if not OPAQUE.search(annotation):
                said, has = ([kind for kind in KINDS if kind in x] for x in (annotation, text))
                assert set(said) <= set(has) or "list" in text, (node.name, parameter.arg)
                checked += bool(said)
    assert checked > 20
