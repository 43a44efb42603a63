"""Builders for the AST nodes of converted code, and fresh names for its variables."""

import ast
import itertools
from collections.abc import Iterable
from typing import Any, TypeVar

N = TypeVar("N", bound=ast.AST)


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def assign(name: str, value: Any) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], expression(value))


def expression(value: Any) -> ast.expr:
    return value if isinstance(value, ast.expr) else ast.Constant(value)


def definition(name: str, body: list[Any], *parameters: str) -> ast.FunctionDef:
    # Parsed, since its fields differ between versions of Python.
    function: Any = ast.parse(f"def {name}({', '.join(parameters)}): pass").body[0]
    function.body = body
    return function


def thunk(body: ast.expr) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), body)


def cells(names: Iterable[str]) -> ast.Lambda:
    """A lambda whose closure exposes the cells of these variables."""
    return thunk(ast.Tuple([load(name) for name in sorted(names)], ast.Load()))


def at(source: ast.AST, node: N) -> N:
    """Gives `node` the location of `source`, so that tracebacks show the user's own line."""
    return ast.copy_location(node, source)


class Names:
    """The names in one function. `class_name` is the enclosing class's, for name mangling."""

    def __init__(self, function: ast.AST, class_name: str, taken: Iterable[str]) -> None:
        fields = (value for node in ast.walk(function) for _, value in ast.iter_fields(node))
        lists = (value if isinstance(value, list) else [value] for value in fields)
        self._taken = {x for each in lists for x in each if isinstance(x, str)}.union(taken)
        self._prefix = "_" + class_name.lstrip("_")
        self.back_end = self.fresh("rt")

    def fresh(self, stem: str) -> str:
        numbered = (f"{stem}_{i}" for i in itertools.count(2))
        name = next(x for x in itertools.chain([stem], numbered) if x not in self._taken)
        self._taken.add(name)
        return name

    def mangled(self, name: str) -> str:
        private = name.startswith("__") and not name.endswith("__") and self._prefix != "_"
        return self._prefix + name if private else name

    def of_back_end(self, name: str) -> ast.Attribute:
        return ast.Attribute(load(self.back_end), name, ast.Load())

    def call(self, name: str, *arguments: Any) -> ast.Call:
        """A call of the back end's function `name`. An argument that is no node is a constant."""
        return ast.Call(self.of_back_end(name), list(map(expression, arguments)), [])
