"""Rewrites `if`, `while` and `for` as calls on functions, and the exits from them as flags."""

import ast
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torchext.control.convert import analysis
from torchext.control.convert.analysis import EXITS, Live, exits, walk_scope
from torchext.control.convert.expressions import Expressions
from torchext.control.convert.nodes import Names, assign, at, cells, definition, load, thunk


class _Flags(NamedTuple):
    """The names of a loop's flags: true until it exits, and until this iteration does."""

    looping: str
    iterating: str


class Statements:
    def __init__(self, function: ast.FunctionDef, names: Names) -> None:
        self._names, self._call = names, names.call
        self._expressions = Expressions(function, names)
        self._declared = analysis.declared(function.body)
        self._parameters = {x.arg for x in ast.walk(function.args) if isinstance(x, ast.arg)}
        self._locals = (analysis.assigned(function.body) | self._parameters) - self._declared.keys()
        self._running, self._result = names.fresh("running"), names.fresh("result")
        self._loops: list[_Flags] = []

    def body_of(self, function: ast.FunctionDef) -> list[ast.stmt]:
        body, inside = function.body, ast.walk(ast.Module(function.body, []))
        shared = self._locals & {y for x in inside if isinstance(x, ast.Nonlocal) for y in x.names}
        start: list[Any] = [ast.Expr(self._call("new_cells", cells(shared)))] if shared else []
        if function.args.kwarg:
            start.append(ast.Expr(self._call("new", load(function.args.kwarg.arg))))
        body = self._expressions.block(body) if obstacle(function) else self._body(body)
        # A bare annotation makes a variable local, though only inner functions assign it.
        unassigned = sorted(self._locals - analysis.assigned(body) - self._parameters)
        targets = (ast.Name(x, ast.Store()) for x in unassigned)
        local = [ast.AnnAssign(target, load("object"), None, 1) for target in targets]
        return [*self._declarations(self._declared), *local, *start, *body]

    def _body(self, body: list[ast.stmt]) -> list[ast.stmt]:
        live = Live(frozenset(), always=analysis.captured(body))
        if not isinstance(body[-1], ast.Return):
            body = [*body, at(body[-1], ast.Return())]
        *rest, last = body
        if not exits(rest):
            live = live._replace(after=analysis.used(last))
            return [*self._block(rest, live), self._expressions.visit(last)]
        start = assign(self._running, True), assign(self._result, self._names.of_back_end("DEAD"))
        return [*start, *self._block(body, live), ast.Return(load(self._result))]

    def _block(self, nodes: Sequence[ast.stmt], live: Live) -> list[ast.stmt]:
        lives = [live]
        for node in reversed(nodes[1:]):
            lives.append(live._replace(after=analysis.live_in([node], lives[-1])))
        done: list[ast.stmt] = []
        for i, (node, own) in enumerate(zip(nodes, reversed(lives))):
            rest = list(nodes[i + 1 :])
            if not rest or not exits([node]):
                done += self._statement(node, own)
                continue
            if isinstance(node, ast.If) and not node.orelse and isinstance(node.body[-1], EXITS):
                # One `if`, where a flag would need a second.
                return done + self._statement(at(node, ast.If(node.test, node.body, rest)), live)
            return done + self._statement(node, own) + self._unless_exited(rest, live)
        return done

    def _unless_exited(self, nodes: Sequence[ast.stmt], live: Live) -> list[ast.stmt]:
        flag = self._loops[-1].iterating if self._loops else self._running
        return self._statement(at(nodes[0], ast.If(load(flag), list(nodes), [])), live)

    def _cleared_by(self, kinds: Iterable[type]) -> set[str]:
        flags: set[str] = set()
        for kind in kinds:
            if kind is ast.Return:
                flags.update([self._running], *self._loops)
            else:
                flags.update(self._loops[-1] if kind is ast.Break else [self._loops[-1].iterating])
        return flags

    def _state(self, nodes: list[Any], live: Live, flags: set[str]) -> list[Any]:
        """Builds the arguments `state` and `live` of a call to the back end."""
        names = analysis.assigned(nodes) & self._locals
        flags = flags | {self._result} if self._running in flags else flags
        return [cells(names | flags), self._listed(names & frozenset().union(*live) | flags)]

    def _listed(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(map(self._names.mangled, names)))

    def _declarations(self, names: Iterable[str]) -> list[Any]:
        outer = sorted(x for x in names if self._declared.get(x) is not ast.Global)
        in_module = sorted(set(names).difference(outer))
        return [kind(x) for kind, x in ((ast.Global, in_module), (ast.Nonlocal, outer)) if x]

    def _define(self, into: list[Any], stem: str, body: list[Any], *arguments: str) -> Any:
        """Appends a function that shares the outer one's variables. Returns its name, or None."""
        if all(isinstance(node, ast.Pass) for node in body):
            return None
        flags = {self._running, self._result}.union(*self._loops)
        shared = analysis.assigned(body) & {*self._locals, *self._declared, *flags}
        name = self._names.fresh(stem)
        into.append(definition(name, self._declarations(shared) + body, *arguments))
        return load(name)

    def _statement(self, node: ast.stmt, live: Live) -> list[ast.stmt]:
        result = self._rewrite(node, live)
        return [at(node, x) for x in (result if isinstance(result, list) else [result])]

    def _rewrite(self, node: ast.stmt, live: Live) -> Any:
        visit = self._expressions.visit
        match node:
            case ast.If():
                return self._branch(node, live)
            case ast.While() | ast.For():
                return self._loop(node, live)
            case ast.Assert(ast.Constant(), message):
                node.msg = message and self._call("of_first", visit(message))
                return node
            case ast.Assert(test, message):
                check = ast.If(test, [], [at(node, ast.Assert(ast.Constant(False), message))])
                return ast.If(load("__debug__"), self._statement(at(node, check), live), [])
            case ast.Return() | ast.Break() | ast.Continue():
                steps = [assign(flag, False) for flag in sorted(self._cleared_by([type(node)]))]
                if isinstance(node, ast.Return):
                    steps.insert(0, assign(self._result, node.value and visit(node.value)))
                return steps
            case ast.With() | ast.Try():
                return self._guarded(node, live)
        return visit(node)

    def _branch(self, node: ast.If, live: Live) -> list[ast.stmt]:
        exit_kinds = exits([node])
        # Under a loop's flag, whatever skips the branch has left by `break` or `continue`.
        is_flag = isinstance(node.test, ast.Name) and any(node.test.id in x for x in self._loops)
        may_jump = is_flag or exit_kinds - {ast.Return}
        joined = live if may_jump else Live(live.after, always=live.always)
        state = self._state([*node.body, *node.orelse], joined, self._cleared_by(exit_kinds))
        steps: list[ast.stmt] = []
        body = self._define(steps, "if_body", self._block(node.body, live))
        orelse = self._define(steps, "else_body", self._block(node.orelse, live))
        call = self._call("if_stmt", self._expressions.test(node.test), body, orelse, *state)
        return [*steps, ast.Expr(at(node.test, call))]

    def _loop(self, node: ast.While | ast.For, live: Live) -> list[ast.stmt]:
        expressions, exit_kinds = self._expressions, exits(node.body)
        looping = self._names.fresh("looping") if exit_kinds - {ast.Continue} else ""
        iterating = self._names.fresh("iterating") if ast.Continue in exit_kinds else looping
        inside = analysis.loop_liveness(node, live)
        joined = Live(live.after | analysis.live_in(node.orelse, live), always=live.always)
        cleared = self._cleared_by(exit_kinds & {ast.Return})
        cleared |= {looping} if looping and node.orelse else set()
        head = node.test if isinstance(node, ast.While) else node.target
        state = *self._state([head, *node.body], joined, cleared), self._listed(inside.after)

        flags = sorted({looping, iterating} - {""})
        steps: list[ast.stmt] = [assign(flag, True) for flag in flags]
        body: list[ast.stmt] = [assign(flag, True) for flag in flags]
        if isinstance(node, ast.While):
            test = at(head, ast.Return(expressions.test(node.test)))
            kind, header, item = "while_stmt", self._define(steps, "loop_test", [test]), []
        else:
            kind, header = "for_stmt", expressions.items_of(node.iter)
            value: ast.expr = load(*(item := [self._names.fresh("item")]))
            if isinstance(node.target, ast.Tuple | ast.List):
                value = self._call("iterable", value)
            body.append(at(head, ast.Assign([expressions.visit(node.target)], value)))
        self._loops.append(_Flags(looping, iterating))
        body += self._block(node.body, inside)
        function = self._define(steps, "loop_body", body, *item)
        self._loops.pop()
        guard = thunk(load(looping)) if looping else None
        steps.append(ast.Expr(at(head, self._call(kind, guard, header, function, *state))))
        if looping and node.orelse:
            return steps + self._statement(at(node, ast.If(load(looping), node.orelse, [])), live)
        return steps + self._block(node.orelse, live)

    def _guarded(self, node: ast.With | ast.Try, live: Live) -> ast.stmt:
        # Any statement inside may be the last to run.
        later = [*node.handlers, *node.orelse, *node.finalbody] if isinstance(node, ast.Try) else []
        inside = live._replace(always=frozenset().union(analysis.used(*later), *live))
        cleared = sorted(self._cleared_by(exits([node])))
        if isinstance(node, ast.With):
            node.items = [self._expressions.visit(item) for item in node.items]
        else:
            rewrite = self._unless_exited if node.orelse and exits(node.body) else self._block
            node.orelse = rewrite(node.orelse, inside)
            node.finalbody = self._block(node.finalbody, inside)
            for handler in node.handlers:
                handler.body = self._block(handler.body, inside)
                handler.body.insert(0, ast.Expr(self._call("note_caught")))
        node.body = self._block(node.body, inside)
        if not cleared:
            return node
        # An exception from `__exit__` or `finally` cancels a `return` or `break` that is under way.
        cancel = ast.ExceptHandler(None, None, [*(assign(x, True) for x in cleared), ast.Raise()])
        return ast.Try([node], [cancel], [], [])


def obstacle(function: ast.FunctionDef) -> str | None:
    """Why only the function's expressions can be converted, or None if its statements can too."""
    for node in walk_scope(function.body):
        match node:
            case ast.Yield() | ast.YieldFrom():
                return "it is a generator"
            case ast.Match() | ast.TryStar():
                return "it has a `match` or an `except*`"
            # After a join, a variable that only some examples have assigned raises neither.
            case ast.Name("NameError" | "UnboundLocalError" as name):
                return f"it mentions {name}"
            case ast.Try(finalbody=block) if exits(block):
                return "it leaves a `finally` by `return`, `break` or `continue`"
    return None
