"""Liveness analysis. A join merges only the variables that are assigned, and live after it."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

Variables = frozenset[str]

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
EXITS = (ast.Return, ast.Break, ast.Continue)
APPENDS = ("append", "extend")
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Live(NamedTuple):
    """The variables that are live on each exit from a statement."""

    after: Variables
    on_break: Variables = frozenset()
    on_continue: Variables = frozenset()
    # Live throughout: read by a closure, or by a handler that any statement may jump to.
    always: Variables = frozenset()


def walk_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Like `ast.walk`, but not into the bodies of the functions and classes that it finds."""
    for node in nodes:
        yield node
        yield from walk_scope(_children_in_scope(node))


def _children_in_scope(node: ast.AST) -> Iterable[ast.AST]:
    """The defaults, decorators and bases of a definition are evaluated where it stands."""
    if not isinstance(node, SCOPES):
        return ast.iter_child_nodes(node)
    body = node.body if isinstance(node.body, list) else [node.body]
    inner = [*body, *getattr(node, "type_params", ())]
    return (child for child in ast.iter_child_nodes(node) if child not in inner)


def declared(body: Iterable[ast.AST]) -> dict[str, type]:
    """The names in `global` and `nonlocal` statements, each with the type of its statement."""
    statements = (x for x in walk_scope(body) if isinstance(x, ast.Global | ast.Nonlocal))
    return {name: type(node) for node in statements for name in node.names}


def exits(nodes: Iterable[ast.AST]) -> set[type]:
    """Which of `Return`, `Break` and `Continue` may jump out of the block that holds `nodes`."""
    found: set[type] = set()
    for node in nodes:
        if isinstance(node, EXITS):
            found.add(type(node))
        elif isinstance(node, ast.While | ast.For):
            found |= exits(node.body) & {ast.Return} | exits(node.orelse)
        elif not isinstance(node, (*SCOPES, ast.expr)):
            found |= exits(ast.iter_child_nodes(node))
    return found


def used(*nodes: ast.AST | None) -> Variables:
    found: set[str] = set()
    for each in (each for node in nodes if node for each in ast.walk(node)):
        if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Store):
            found.add(each.id)
        elif isinstance(each, ast.AugAssign) and isinstance(each.target, ast.Name):
            found.add(each.target.id)
        elif isinstance(each, ast.Nonlocal):
            found.update(each.names)
    return frozenset(found)


def assigned(nodes: Iterable[ast.AST]) -> Variables:
    found: set[str] = set()
    for node in nodes:
        if isinstance(node, _COMPREHENSIONS):
            found |= {x.target.id for x in walk_scope([node]) if isinstance(x, ast.NamedExpr)}
            continue
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            found.add(node.id)
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        elif isinstance(name := getattr(node, "name", None), str):
            found.add(name)
        found |= assigned(_children_in_scope(node))
    return frozenset(found)


def captured(body: Sequence[ast.AST]) -> Variables:
    """The variables that inner functions and generators may read at any later time."""
    return used(*(x for x in walk_scope(body) if isinstance(x, (*SCOPES, ast.GeneratorExp))))


def assigned_by_inner(body: Sequence[ast.AST]) -> Variables:
    """The variables that inner functions and comprehensions may assign."""
    inside = [x for node in body for x in ast.walk(node)]
    declared = (name for x in inside if isinstance(x, ast.Nonlocal) for name in x.names)
    return assigned(x for x in inside if isinstance(x, _COMPREHENSIONS)).union(declared)


def inspects_frame(body: Sequence[ast.AST]) -> bool:
    """Whether it may read any of its variables without naming them."""
    return bool(used(*body) & {"locals", "vars", "dir", "eval", "exec"})


def appends_to_outside(function: ast.AST) -> bool:
    inside = list(ast.walk(function))
    own = {x.id for x in inside if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
    for node in (x for x in inside if isinstance(x, ast.Attribute) and x.attr in APPENDS):
        root: ast.expr = node
        while isinstance(root, ast.Attribute | ast.Subscript):
            root = root.value
        if isinstance(root, ast.Name) and root.id not in own:
            return True
    return False


def _certainly_assigned(target: ast.expr) -> Variables:
    if isinstance(target, ast.Tuple | ast.List):
        return frozenset().union(*map(_certainly_assigned, target.elts))
    return frozenset([target.id] if isinstance(target, ast.Name) else [])


def live_in(block: Sequence[ast.stmt], live: Live) -> Variables:
    """The variables that are live at the start of `block`."""
    names = live.after
    for node in reversed(block):
        names = _live_in_statement(node, live._replace(after=names))
    return names


def _live_in_statement(node: ast.stmt, live: Live) -> Variables:
    match node:
        case ast.Assign(targets):
            return live.after.difference(*map(_certainly_assigned, targets)) | used(node)
        case ast.If(test, body, orelse):
            return used(test) | live_in(body, live) | live_in(orelse, live)
        case ast.While() | ast.For():
            return loop_liveness(node, live).after | used(getattr(node, "iter", None))
        case ast.Return() | ast.Raise():
            return used(node)
        case ast.Break():
            return live.on_break
        case ast.Continue():
            return live.on_continue
        case ast.With() | ast.Try() | ast.TryStar():
            return live.after | live.on_break | live.on_continue | used(node)
    return live.after | used(node)


def loop_liveness(node: ast.While | ast.For, live: Live) -> Live:
    """The liveness at the exits of a loop's body."""
    from_body = live_in(node.body, Live(frozenset(), on_break=live.after))
    if isinstance(node, ast.For):
        head = from_body - _certainly_assigned(node.target) | used(node.target)
    else:
        head = from_body | used(node.test)
    head |= live_in(node.orelse, live)
    return Live(head, live.after, head, live.always)
