"""Syntax that means the same as some plainer Python, which is then converted like any other."""

import ast
from typing import Any

from torchext.control.convert import analysis
from torchext.control.convert.nodes import (
    Names,
    Unconvertible,
    assign,
    at,
    definition,
    delete,
    load,
    store,
)

Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


class Lowering(ast.NodeTransformer):
    """Leaves no `match`, no `with` of several items, and no unpacking but a flat assignment."""

    def __init__(self, names: Names) -> None:
        self._names = names

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        return self.generic_visit(ast.Module(body, [])).body  # type: ignore[attr-defined]

    def visit(self, node: ast.AST) -> Any:
        return node if isinstance(node, (*analysis.SCOPES, ast.expr)) else super().visit(node)

    def _bound_first(self, target: ast.expr, body: list[ast.stmt]) -> ast.Name:
        """A variable to stand for `target`, which `body` then starts by assigning."""
        item = self._names.fresh("item")
        body[:0] = at(target, ast.Assign([target], load(item))), at(target, delete(item))
        return store(item)

    def visit_For(self, node: ast.For) -> ast.AST:
        if not isinstance(node.target, ast.Name):
            node.target = self._bound_first(node.target, node.body)
        return self.generic_visit(node)

    def visit_With(self, node: ast.With) -> ast.AST:
        first, *rest = node.items
        node.items, node.body = (
            [first],
            [at(node, ast.With(rest, node.body))] if rest else node.body,
        )
        if _unpacks(first.optional_vars):
            first.optional_vars = self._bound_first(first.optional_vars, node.body)  # type: ignore[arg-type]
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> Any:
        first: Any = node.targets[0]
        if len(node.targets) > 1 and any(map(_unpacks, node.targets)):
            parts = [self._names.fresh("value")] * len(node.targets)
            start, targets = assign(parts[0], node.value), node.targets
        elif _unpacks(first) and any(_unpacks(_unstarred(x)) for x in first.elts):
            parts = [self._names.fresh("part") for _ in first.elts]
            flat: list[Any] = [
                ast.Starred(store(name), ast.Store()) if isinstance(x, ast.Starred) else store(name)
                for name, x in zip(parts, first.elts)
            ]
            start = ast.Assign([ast.Tuple(flat, ast.Store())], node.value)
            targets = list(map(_unstarred, first.elts))
        else:
            return node
        rest = [ast.Assign([target], load(name)) for target, name in zip(targets, parts)]
        return self.block([at(node, x) for x in (start, *rest, delete(*dict.fromkeys(parts)))])

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if node.value:
            return self.visit(at(node, ast.Assign([node.target], node.value)))
        # With parentheses around it, a name does not become local.
        return (
            at(node, ast.Pass()) if isinstance(node.target, ast.Name) and not node.simple else node
        )

    def visit_Match(self, node: ast.Match) -> list[ast.stmt]:
        subject, chain = self._names.fresh("subject"), list[ast.stmt]()
        for case in reversed(node.cases):
            # A case binds its names only once the whole of its pattern has matched.
            captures: dict[str, str] = {}
            tests = [self._test(case.pattern, load(subject), captures)]
            tests += [_binding(name, load(held)) for name, held in captures.items()]
            test = _all([*tests, case.guard] if case.guard else tests)
            chain = [at(case.pattern, ast.If(at(case.pattern, test), case.body, chain))]
        return self.block([at(node, assign(subject, node.subject)), *chain])

    def _test(self, pattern: Any, subject: ast.expr, captures: dict[str, str]) -> ast.expr:
        def capture(name: str | None) -> list[ast.expr]:
            if name and name not in captures:
                captures[name] = self._names.fresh("capture")
            return [_binding(captures[name], subject)] if name else []

        def by_parts(helper: str, patterns: list[Any], *arguments: Any) -> ast.expr:
            """The back end's `helper` returns a subject for each pattern, or else None."""
            parts = self._names.fresh("parts")
            found = ast.NamedExpr(store(parts), self._names.call(helper, subject, *arguments))
            each = (ast.Subscript(load(parts), ast.Constant(i), ast.Load()) for i in range(1 << 30))
            tests = [self._test(x, part, captures) for x, part in zip(patterns, each)]
            return _all([ast.Compare(found, [ast.IsNot()], [ast.Constant(None)]), *tests])

        match pattern:
            case ast.MatchValue(value):
                return ast.Compare(subject, [ast.Eq()], [value])
            case ast.MatchSingleton(value):
                return ast.Compare(subject, [ast.Is()], [ast.Constant(value)])
            case ast.MatchAs(None, name) | ast.MatchStar(name):
                return _all(capture(name))
            case ast.MatchAs(inner, name):
                return _all([self._test(inner, subject, captures), *capture(name)])
            case ast.MatchOr(patterns):
                return ast.BoolOp(ast.Or(), [self._test(x, subject, captures) for x in patterns])
            case ast.MatchSequence(patterns):
                stars = [i for i, x in enumerate(patterns) if isinstance(x, ast.MatchStar)]
                is_used = tuple(not _is_wildcard(x) for x in patterns)
                return by_parts("match_sequence", patterns, is_used, stars[0] if stars else None)
            case ast.MatchMapping(keys, patterns, rest):
                patterns = [*patterns, ast.MatchAs(None, rest)]
                return by_parts("match_mapping", patterns, ast.Tuple(keys, ast.Load()), bool(rest))
            case ast.MatchClass(kind, patterns, keywords, others):
                return by_parts("match_class", patterns + others, kind, len(patterns), (*keywords,))
        raise Unconvertible(f"it has a pattern of the kind {type(pattern).__name__}")


def _unpacks(target: ast.AST | None) -> bool:
    return isinstance(target, ast.Tuple | ast.List)


def _unstarred(target: ast.expr) -> ast.expr:
    return target.value if isinstance(target, ast.Starred) else target


def _is_wildcard(pattern: ast.pattern) -> bool:
    return isinstance(pattern, ast.MatchAs | ast.MatchStar) and pattern.name is None


def _binding(name: str, value: ast.expr) -> ast.expr:
    """Assigns, and is true."""
    return ast.Tuple([ast.NamedExpr(store(name), value)], ast.Load())


def _all(tests: list[ast.expr]) -> ast.expr:
    return ast.BoolOp(ast.And(), tests) if len(tests) > 1 else [*tests, ast.Constant(True)][0]


def as_function(node: Comprehension, names: Names) -> ast.FunctionDef:
    """A function of the comprehension's first iterable, which alone is evaluated outside it."""
    if any(each.is_async for each in node.generators):
        raise Unconvertible("it has an asynchronous comprehension")
    items, made = names.fresh("items"), names.fresh("made")
    step: ast.stmt
    match node:
        case ast.GeneratorExp(element):
            empty, step = None, ast.Expr(ast.Yield(element))
        case ast.DictComp(key, value):
            empty, step = ast.Dict([], []), ast.Expr(names.call("put", load(made), key, value))
        case ast.ListComp(element) | ast.SetComp(element):
            empty = ast.List([], ast.Load())  # type: ignore[assignment]
            step = ast.Expr(names.call("append", load(made), element))
    for each in reversed(node.generators):
        for test in reversed(each.ifs):
            step = at(test, ast.If(test, [at(node, step)], []))
        source = load(items) if each is node.generators[0] else each.iter
        step = at(each.iter, ast.For(each.target, source, [at(node, step)], []))
    result = names.call("set_of", load(made)) if isinstance(node, ast.SetComp) else load(made)
    body = [assign(made, empty), step, ast.Return(result)] if empty else [step]
    function = definition(names.fresh("comprehension"), body, items)
    return ast.fix_missing_locations(at(node, function))
