"""Finds a function's source, checks that the function was compiled from it, and converts it."""

import __future__

import ast
import copy
import functools
import inspect
import linecache
import sys
import warnings
import weakref
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from torchext.control.convert import analysis, statements
from torchext.control.convert.nodes import Names, at, definition

# By the id of a code object, which is quicker to hash than the object. None if it has no source.
_converted: dict[int, CodeType | None] = {}
# The ids of the inner functions of converted ones, which are compiled from source that was checked.
_checked: set[int] = set()
FRAME_GETTERS = frozenset(["_getframe", "currentframe"])


class Unconvertible(Exception):
    """A function cannot be converted. The message says why."""


class _Located(NamedTuple):
    node: ast.FunctionDef | ast.Lambda
    class_name: str


def converted(function: FunctionType, back_end: CellType) -> FunctionType | None:
    """The converted function, with the same globals and closure; None if there can be none."""
    original = function.__code__
    if id(original) not in _converted:
        try:
            _converted[id(original)] = _convert(function)[1]
        except Unconvertible:
            _converted[id(original)] = None
        weakref.finalize(original, _converted.pop, id(original), None).atexit = False
    if (code := _converted[id(original)]) is None:
        return None
    cells = dict(zip(original.co_freevars, function.__closure__ or ()))
    closure = tuple([cells.get(name, back_end) for name in code.co_freevars])
    result = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def converted_source(function: FunctionType) -> str:
    """The source of the converted function. Raises `Unconvertible` if there is none."""
    tree = _convert(function)[0]
    tree.name = function.__name__.replace("<lambda>", "lambda_")
    why = statements.obstacle(tree)
    return (f"# Its statements are not converted, as {why}.\n" if why else "") + ast.unparse(tree)


def _convert(function: FunctionType) -> tuple[ast.FunctionDef, CodeType]:
    code, namespace = function.__code__, function.__globals__
    # Some of Python's own modules, such as `collections.abc`, are frozen but have their file too.
    is_frozen = code.co_filename.startswith("<frozen ")
    path = namespace.get("__file__", "") if is_frozen else code.co_filename
    flags = code.co_flags & __future__.annotations.compiler_flag
    if not (text := "".join(linecache.getlines(path, namespace))):
        raise Unconvertible("it has no source file")
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise Unconvertible("it is asynchronous")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python gave them when it first compiled the file.
            definitions, codes = _parsed(text, code.co_filename, flags, "@pytest_ar" in namespace)
            written = code if id(code) in _checked else codes.get(_unnamed(code))
            if not (found := written and _locate(written, definitions)):
                raise Unconvertible("its file does not hold the code that it runs")
            return _compile(found, code, flags)
    except (SyntaxError, RecursionError) as error:
        # The file is no longer Python, or the rewritten function is nested too deeply.
        raise Unconvertible(f"its source does not compile ({error})") from None


def _inner_codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _inner_codes(constant)


@functools.lru_cache(maxsize=16)
def _parsed(
    text: str, filename: str, flags: int, under_pytest: bool
) -> tuple[list[_Located], dict[CodeType, CodeType]]:
    """The file's functions, and the code objects that they compile to."""
    definitions: list[_Located] = []

    def collect(node: ast.AST, class_name: str) -> None:
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            definitions.append(_Located(node, class_name))
        for child in ast.iter_child_nodes(node):
            collect(child, node.name if isinstance(node, ast.ClassDef) else class_name)

    tree = ast.parse(text, filename)
    collect(tree, "_")
    if under_pytest:
        # pytest rewrites a test module's assertions, so the code objects must be made likewise.
        tree = ast.parse(text, filename)
        sys.modules["_pytest.assertion.rewrite"].rewrite_asserts(tree, text.encode(), filename)
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    module = compile(tree, filename, "exec", flags, dont_inherit=True)
    return definitions, {_unnamed(code): code for code in _inner_codes(module)}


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
        spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if c or d]
        start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        return bool(spans) and all(start <= first and last <= end for first, last in spans)

    # The last is the innermost.
    return next((each for each in reversed(definitions) if matches(each.node)), None)


def _inspects_frame(node: ast.AST) -> bool:
    match node:
        case ast.Name(name):
            return name in ("locals", "globals", "eval", "exec", *FRAME_GETTERS)
        case ast.Attribute(attr=name):
            return name in FRAME_GETTERS
        case ast.Call(ast.Name(name), []):
            return name in ("vars", "dir")
    return False


def _compile(found: _Located, original: CodeType, flags: int) -> tuple[ast.FunctionDef, CodeType]:
    node, owner = copy.deepcopy(found.node), found.class_name
    body = node.body if isinstance(node.body, list) else [at(node.body, ast.Return(node.body))]
    inside = list(analysis.walk_scope(body))
    if any(map(_inspects_frame, inside)):
        raise Unconvertible("it uses `locals`, `eval` or the like")
    unseen = (x for x in inside if isinstance(x, (ast.NamedExpr, ast.alias, *analysis.SCOPES)))
    if names := analysis.declared(body).keys() & analysis.assigned(unseen):
        raise Unconvertible(f"it binds the outer name {min(names)} other than by assignment")
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    function = at(node, definition("function", body))
    function.args = copy.copy(node.args)
    function.args.defaults, function.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    own = Names(function, owner, [*original.co_freevars, owner])
    function.body = statements.Statements(function, own).body_of(function)
    # Compiled inside a function for its free variables, and inside a class for name mangling.
    free = [*original.co_freevars, own.back_end]
    shell: Any = ast.parse(
        f"def shell({', '.join(free)}):\n"
        f" {'pass' if owner in free else f'global {owner}'}\n"
        f" class {owner}: pass"
    )
    shell.body[0].body[1].body = [function]
    ast.fix_missing_locations(shell)
    module = compile(shell, original.co_filename, "exec", flags, dont_inherit=True)
    _, _, code, *inner = _inner_codes(module)
    for each in inner:
        _checked.add(id(each))
        weakref.finalize(each, _checked.discard, id(each)).atexit = False
    function.args = node.args  # With its defaults, for `converted_source`.
    return function, code.replace(co_name=original.co_name, co_qualname=original.co_qualname)
