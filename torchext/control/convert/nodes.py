"""Making the nodes of converted code, and the names in it."""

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
    """A function whose closure has these variables."""
    return thunk(ast.Tuple([load(name) for name in sorted(names)], ast.Load()))


def at(source: ast.AST, node: N) -> N:
    """Tracebacks and messages show the user's own line."""
    return ast.copy_location(node, source)


class Names:
    """For one function. `class_name` is that of the class around it, which mangles its names."""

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
        """Of a function of the back end. An argument that is no node is a constant."""
        return ast.Call(self.of_back_end(name), list(map(expression, arguments)), [])
