"""Finds a function's source, checks that the function was compiled from it, and converts it."""

import __future__

import ast
import contextlib
import copy
import functools
import inspect
import linecache
import re
import sys
import warnings
import weakref
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from torchext.control.convert import analysis, statements
from torchext.control.convert.nodes import BACK_END, Names, Unconvertible, at, definition, load

# The ids of the inner functions of converted ones, which are compiled from source that was checked.
_checked: set[int] = set()


class _Located(NamedTuple):
    node: ast.FunctionDef | ast.Lambda
    # Of the innermost class around it, or empty.
    class_name: str


class Converter:
    """Converts functions for one back end, and remembers the results."""

    def __init__(self, back_end: Any) -> None:
        self._back_end = back_end
        # By the id of a code object, which is quicker to hash than the object. A string says why
        # there is none.
        self._codes: dict[int, CodeType | str] = {}
        # By the id of converted code: what that was made from.
        self._made: dict[int, weakref.ref[CodeType]] = {}

    def has_made(self, code: CodeType) -> bool:
        return id(code) in self._made

    def loop_at(self, frame: FrameType, line: int, back_end: Any) -> CodeType | None:
        """A loop of `frame`'s, as a function for `back_end` with only free variables."""
        code = frame.f_code
        if not (self.has_made(code) and (original := self._made[id(code)]())):
            return None
        # Its source may have changed since.
        with contextlib.suppress(Unconvertible), _converting():
            found = _find(original, frame.f_globals)
            whole, names = _rewritten(found, readable=False)
            ast.fix_missing_locations(whole)
            free = tuple({*code.co_varnames, *code.co_cellvars, *code.co_freevars})
            own = (loop for name, loop in names.loops.items() if name in free)
            if len(there := [steps for start, steps in own if start.lineno == line]) != 1:
                return None
            steps = there[0]
            assigned = [x for x in analysis.assigned(steps) if names.mangled(x) in free]
            tree = at(steps[0], definition(".function", [ast.Nonlocal(assigned), *steps]))
            for node in ast.walk(tree) if code.co_argcount else ():
                match node:
                    case ast.Call(ast.Name("super"), []):
                        node.args = [load("__class__"), load(code.co_varnames[0])]
            return _assembled(tree, found.class_name, free, original, back_end)
        return None

    def converted(self, function: FunctionType) -> FunctionType:
        """With the same globals and closure. Raises `Unconvertible` if there can be none."""
        original = function.__code__
        if (code := self._codes.get(id(original))) is None:
            try:
                with _converting():
                    code = _compiled(function, self._back_end)
                self._made[id(code)] = weakref.ref(original)
                when_freed(code, self._made.pop, id(code), None)
            except Unconvertible as reason:
                code = str(reason)
            self._codes[id(original)] = code
            when_freed(original, self._codes.pop, id(original), None)
        if isinstance(code, str):
            raise Unconvertible(code)
        defaults, closure = function.__defaults__, function.__closure__
        result = FunctionType(code, function.__globals__, function.__name__, defaults, closure)
        result.__kwdefaults__, result.__qualname__ = function.__kwdefaults__, function.__qualname__
        return result


def is_inner(code: CodeType) -> bool:
    """Whether converted code has defined the function."""
    return id(code) in _checked


def when_freed(code: CodeType, *call: Any) -> None:
    weakref.finalize(code, *call).atexit = False


def converted_source(function: FunctionType) -> str:
    """The source of the converted function. Raises `Unconvertible` if there is none."""
    with _converting():
        found = _find(function.__code__, function.__globals__)
        tree = _rewritten(found, readable=True)[0]
        tree.name, tree.args = function.__name__.replace("<lambda>", "lambda_"), found.node.args
        return ast.unparse(ast.fix_missing_locations(tree))


def appends_to_outside(function: FunctionType) -> bool:
    """Whether its own source appends to something that is not one of its variables."""
    codes = function.__code__, *_inner_codes(function.__code__)
    if not any(name in code.co_names for code in codes for name in analysis.APPENDS):
        return False
    try:
        with _converting():
            return analysis.appends_to_outside(_find(function.__code__, function.__globals__).node)
    except Unconvertible:
        return False


@contextlib.contextmanager
def _converting() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python gave them when it first compiled the file.
            yield
    except (SyntaxError, RecursionError) as error:
        # The file is no longer Python, or the rewritten function is nested too deeply.
        raise Unconvertible(f"its source does not compile ({error})") from None


def _future_flags(code: CodeType) -> int:
    return code.co_flags & __future__.annotations.compiler_flag


def _find(code: CodeType, namespace: dict[str, Any]) -> _Located:
    # Some of Python's own modules, such as `collections.abc`, are frozen but have their file too.
    is_frozen = code.co_filename.startswith("<frozen ")
    path = namespace.get("__file__", "") if is_frozen else code.co_filename
    if not (text := "".join(linecache.getlines(path, namespace))):
        raise Unconvertible("it has no source file")
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise Unconvertible("it is asynchronous")
    file = _parsed(text, code.co_filename, _future_flags(code), "@pytest_ar" in namespace)
    written = code if id(code) in _checked else file.original_of(code)
    if not (found := written and _locate(written, file.definitions)):
        raise Unconvertible("its file does not hold the code that it runs")
    return found


def _inner_codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _inner_codes(constant)


class _File:
    """A file's functions, and the code objects that they compile to."""

    def __init__(self, text: str, filename: str, flags: int, under_pytest: bool) -> None:
        self._filename, self._flags = filename, flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        self._tree = ast.parse(text, filename)
        self.definitions = list(_definitions(self._tree.body, ""))
        if under_pytest:
            # pytest rewrites a test module's assertions, so the code objects must be made likewise.
            self._tree = ast.parse(text, filename)
            rewrite = sys.modules["_pytest.assertion.rewrite"].rewrite_asserts
            rewrite(self._tree, text.encode(), filename)
        self._codes = self._compile(self._tree.body)

    def _compile(self, body: list[ast.stmt]) -> dict[CodeType, CodeType]:
        module = compile(ast.Module(body, []), self._filename, "exec", self._flags, True)
        return {_unnamed(code): code for code in _inner_codes(module)}

    def original_of(self, code: CodeType) -> CodeType | None:
        if found := self._codes.get(_unnamed(code)):
            return found
        # A notebook compiles each statement by itself, and Python's code depends on the imports
        # that it has seen.
        around = [x for x in self._tree.body if (x.end_lineno or 0) >= code.co_firstlineno]
        return self._compile(around[:1]).get(_unnamed(code))


_parsed = functools.lru_cache(maxsize=64)(_File)


def _definitions(nodes: Iterable[ast.AST], class_name: str) -> Iterator[_Located]:
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            yield _Located(node, class_name)
        owner = node.name if isinstance(node, ast.ClassDef) else class_name
        yield from _definitions(ast.iter_child_nodes(node), owner)


def _unnamed(code: CodeType) -> CodeType:
    """`code` without its names, as some decorators rename their wrapper's code."""
    return code.replace(co_name="", co_qualname="")


def _locate(code: CodeType, definitions: list[_Located]) -> _Located | None:
    def matches(node: Any) -> bool:
        first_line = min(x.lineno for x in [node, *getattr(node, "decorator_list", ())])
        if (getattr(node, "name", "<lambda>"), first_line) != (code.co_name, code.co_firstlineno):
            return False
        if isinstance(node, ast.FunctionDef):
            return True
        # A line may have several lambdas. The right one spans all of the code's instructions.
        body = node.body
        whole = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
        # Python 3.12 places a `return` on the whole lambda.
        spans = {((a, c), (b, d)) for a, b, c, d in code.co_positions() if c or d} - {whole}
        start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        return bool(spans) and all(start <= first and last <= end for first, last in spans)

    # The last is the innermost.
    return next((each for each in reversed(definitions) if matches(each.node)), None)


def _rewritten(found: _Located, readable: bool) -> tuple[ast.FunctionDef, Names]:
    node = copy.deepcopy(found.node)
    body = node.body if isinstance(node.body, list) else [at(node.body, ast.Return(node.body))]
    function = at(node, definition(".function", body))
    function.args = node.args
    function.args.defaults, function.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    for argument in ast.walk(function.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    names = Names(function, found.class_name, readable)
    function.body = statements.converted_body(function, names, None)
    return function, names


def _compiled(function: FunctionType, back_end: Any) -> CodeType:
    found = _find(original := function.__code__, function.__globals__)
    tree, free = _rewritten(found, readable=False)[0], original.co_freevars
    # Never run, but it keeps every free variable, and so the closure fits.
    tree.body.append(
        ast.If(ast.Constant(False), [*(ast.Expr(load(x)) for x in free), ast.Pass()], [])
    )
    code = _assembled(tree, found.class_name, free, original, back_end)
    if code.co_freevars != free:
        raise Unconvertible("its closure is not that of its source")
    return code


def _assembled(
    tree: ast.FunctionDef, owner: str, free: tuple[str, ...], original: CodeType, back_end: Any
) -> CodeType:
    """Compiles inside a function for the free variables, and inside a class for name mangling."""
    inside: list[Any] = [tree]
    if owner:
        declaration = "pass" if owner in free else f"global {owner}"
        inside = ast.parse(f"{declaration}\nclass {owner}: 0").body
        inside[1].body = [tree]  # type: ignore[attr-defined]
    shell = ast.fix_missing_locations(ast.Module([definition(".shell", inside, *free)], []))
    module = compile(shell, original.co_filename, "exec", _future_flags(original), True)
    code = next(x for x in _inner_codes(module) if x.co_name == tree.name)

    def finished(inner: CodeType) -> CodeType:
        """With the back end among its constants, and the name that it had."""
        name = inner.co_qualname.replace(code.co_qualname, original.co_qualname, 1)
        name = re.sub(r"\.\.comprehension\w*\.<locals>", "", name)
        swaps = {BACK_END: back_end, inner.co_qualname: name}
        constants = tuple(
            finished(x) if type(x) is CodeType else swaps.get(x, x) if type(x) is str else x
            for x in inner.co_consts
        )
        own = "<comprehension>" if inner.co_name.startswith(".comprehension") else inner.co_name
        return inner.replace(co_consts=constants, co_name=own, co_qualname=name)

    result = finished(code).replace(co_name=original.co_name)
    for each in _inner_codes(result):
        _checked.add(id(each))
        when_freed(each, _checked.discard, id(each))
    return result
