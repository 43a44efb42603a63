"""Builders for the AST nodes of converted code, and fresh names for its variables."""

import ast
import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

N = TypeVar("N", bound=ast.AST)

# A constant that stands for the back end, until the code has been compiled.
BACK_END = "<torchext's back end>"


class Unconvertible(Exception):
    """A function cannot be converted. The message says why."""


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def store(name: str) -> ast.Name:
    return ast.Name(name, ast.Store())


def assign(name: str, value: Any) -> ast.Assign:
    return ast.Assign([store(name)], expression(value))


def delete(*names: str) -> ast.Delete:
    return ast.Delete([ast.Name(name, ast.Del()) for name in names])


def expression(value: Any) -> ast.expr:
    return value if isinstance(value, ast.expr) else ast.Constant(value)


def member(owner: ast.expr, name: str) -> ast.Attribute:
    return ast.Attribute(owner, name, ast.Load())


def call(function: ast.expr, *arguments: Any) -> ast.Call:
    """An argument that is no node is a constant."""
    return ast.Call(function, list(map(expression, arguments)), [])


def definition(name: str, body: list[Any], *parameters: str) -> ast.FunctionDef:
    # Parsed, since its fields differ between versions of Python.
    function: Any = ast.parse("def f(): pass").body[0]
    function.name, function.body, function.args.args = name, body, list(map(ast.arg, parameters))
    return function


def cells(names: Iterable[str]) -> ast.Lambda:
    """A lambda whose closure exposes the cells of these variables."""
    variables = ast.Tuple([load(name) for name in sorted(names)], ast.Load())
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), variables)


def at(source: ast.AST, node: N) -> N:
    """Gives `node` the location of `source`, so that tracebacks show the user's own line."""
    return ast.copy_location(node, source)


class Names:
    """The names in one function. `class_name` is the enclosing class's, for name mangling.

    Unless the result is for a person to read, ours start with a dot, as Python's own do.
    """

    def __init__(self, function: ast.AST, class_name: str, readable: bool) -> None:
        fields = (value for node in ast.walk(function) for _, value in ast.iter_fields(node))
        lists = (value if isinstance(value, list) else [value] for value in fields)
        self._taken = {x for each in lists for x in each if isinstance(x, str)}
        self._prefix, self._dot = "_" + class_name.lstrip("_"), "" if readable else "."
        self._back_end = load(self.fresh("rt")) if readable else ast.Constant(BACK_END)
        # By a loop's variable: the call that starts it, and all the statements that it has become.
        self.loops: dict[str, tuple[ast.expr, list[ast.stmt]]] = {}

    def fresh(self, stem: str) -> str:
        stem = self._dot + stem
        numbered = (f"{stem}_{i}" for i in itertools.count(2))
        name = next(x for x in itertools.chain([stem], numbered) if x not in self._taken)
        self._taken.add(name)
        return name

    @contextlib.contextmanager
    def temporary(self, stem: str) -> Iterator[str]:
        """A fresh name that later code may have again."""
        yield (name := self.fresh(stem))
        self._taken.remove(name)

    def mangled(self, name: str) -> str:
        private = name.startswith("__") and not name.endswith("__") and self._prefix != "_"
        return self._prefix + name if private else name

    def listed(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(map(self.mangled, names)))

    def of_back_end(self, name: str) -> ast.Attribute:
        return member(self._back_end, name)

    def is_of_back_end(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Attribute) and node.value is self._back_end

    def call(self, name: str, *arguments: Any) -> ast.Call:
        """A call of the back end's function `name`."""
        return call(self.of_back_end(name), *arguments)
