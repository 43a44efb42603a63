"""Rewrites `if`, `while` and `for` for a back end to steer, and the exits from them as flags."""

import ast
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torchext.control.convert import analysis
from torchext.control.convert.analysis import EXITS, Live, exits
from torchext.control.convert.expressions import Expressions
from torchext.control.convert.lowering import Lowering
from torchext.control.convert.nodes import (
    Names,
    Unconvertible,
    assign,
    at,
    call,
    cells,
    load,
    member,
    store,
)


class _Loop(NamedTuple):
    """The names of a loop's object, and of flags that hold until it or this iteration exits."""

    name: str
    looping: str
    iterating: str
    # What is known of the flags, for the examples that go on.
    resets: list[tuple[str, Any]]


def converted_body(function: ast.FunctionDef, names: Names, receiver: str | None) -> list[ast.stmt]:
    """`receiver` is what a bare `super()` means, if that is not the function's first argument."""
    function.body = Lowering(names).block(function.body)
    return _Statements(function, names, receiver).body_of(function)


class _Statements:
    def __init__(self, function: ast.FunctionDef, names: Names, receiver: str | None) -> None:
        self._names, self._call = names, names.call
        self._declared = analysis.declared(function.body)
        self._parameters = {x.arg for x in ast.walk(function.args) if isinstance(x, ast.arg)}
        self._locals = (analysis.assigned(function.body) | self._parameters) - self._declared.keys()
        self._expressions = Expressions(function, names, self._locals, receiver, converted_body)
        self._running, self._result = names.fresh("running"), names.fresh("result")
        self._loops: list[_Loop] = []

    def body_of(self, function: ast.FunctionDef) -> list[ast.stmt]:
        body, shared = function.body, self._locals & analysis.assigned_by_inner(function.body)
        start: list[Any] = [ast.Expr(self._call("new_cells", cells(shared)))] if shared else []
        if function.args.kwarg:
            start.append(ast.Expr(self._call("new", load(function.args.kwarg.arg))))
        always = self._locals if analysis.inspects_frame(body) else analysis.captured(body)
        body = self._body(body, Live(frozenset(), always=frozenset(always)))
        # A bare annotation makes a variable local, though only inner functions assign it.
        unassigned = sorted(self._locals - analysis.assigned(body) - self._parameters)
        local = [ast.AnnAssign(store(x), load("object"), None, 1) for x in unassigned]
        declarations = [kind([name]) for name, kind in self._declared.items()]
        return [*declarations, *local, *start, *body]

    def _body(self, body: list[ast.stmt], live: Live) -> list[ast.stmt]:
        if not isinstance(body[-1], ast.Return):
            body = [*body, at(body[-1], ast.Return())]
        *rest, last = body
        if not exits(rest):
            steps = self._block(rest, live._replace(after=analysis.used(last)))
            return steps + self._expressions.statement(last)
        start = assign(self._running, True), assign(self._result, self._names.of_back_end("DEAD"))
        return [*start, *self._block(body, live), ast.Return(load(self._result))]

    def _block(self, nodes: Sequence[ast.stmt], live: Live, is_loop: bool = False) -> list[Any]:
        """`is_loop` says that `nodes` is the whole body of a loop."""
        lives = [live]
        for node in reversed(nodes[1:]):
            lives.append(live._replace(after=analysis.live_in([node], lives[-1])))
        done: list[ast.stmt] = []
        for i, (node, own) in enumerate(zip(nodes, reversed(lives))):
            rest, exit_kinds = list(nodes[i + 1 :]), exits([node])
            if not (rest and exit_kinds):
                done += self._statement(node, own)
            elif is_loop:
                done += self._statement(node, own) + self._narrowing(node, exit_kinds)
            elif isinstance(node, ast.If) and not node.orelse and isinstance(node.body[-1], EXITS):
                # One `if`, where a flag would need a second.
                return done + self._statement(at(node, ast.If(node.test, node.body, rest)), live)
            else:
                return done + self._statement(node, own) + self._unless_exited(rest, live)
        return done

    def _narrowing(self, node: ast.stmt, exit_kinds: set[type]) -> list[ast.stmt]:
        """In a loop's own body, the examples that have left simply wait for the loop's end."""
        loop = self._loops[-1]
        method = "goes_on" if ast.Continue in exit_kinds else "keeps"
        stays = call(member(load(loop.name), method), load(loop.iterating))
        check = ast.If(ast.UnaryOp(ast.Not(), stays), [ast.Continue()], [])
        return [at(node, x) for x in (check, *(assign(*pair) for pair in loop.resets))]

    def _unless_exited(self, nodes: Sequence[ast.stmt], live: Live) -> list[ast.stmt]:
        flag = self._loops[-1].iterating if self._loops else self._running
        return self._statement(at(nodes[0], ast.If(load(flag), list(nodes), [])), live)

    def _cleared_by(self, kinds: Iterable[type]) -> set[str]:
        flags: set[str] = set()
        for kind in kinds:
            left = self._loops if kind is ast.Return else self._loops[-1:]
            flags.update(loop.iterating for loop in left)
            flags.update(loop.looping for loop in left if kind is not ast.Continue)
            flags.update([self._running] if kind is ast.Return else [])
        return flags

    def _state(self, nodes: list[Any], live: Live, flags: set[str]) -> tuple[set[str], set[str]]:
        """The variables that `nodes` assign, and those of them that are live."""
        names = analysis.assigned(nodes) & self._locals
        flags = flags | {self._result} if self._running in flags else flags
        return {*names, *flags}, {*names & frozenset().union(*live), *flags}

    def _statement(self, node: ast.stmt, live: Live) -> list[ast.stmt]:
        return [at(node, x) for x in self._rewrite(node, live)]

    def _rewrite(self, node: ast.stmt, live: Live) -> list[Any]:
        match node:
            case ast.If(test, [ast.Break() | ast.Continue() as jump], []):
                # The flags are all that it changes, so it needs no branch.
                stays = self._call("not_", self._expressions.test(test))
                flags: list[Any] = list(map(store, sorted(self._cleared_by([type(jump)]))))
                return [*self._expressions.take_definitions(), ast.Assign(flags, at(test, stays))]
            case ast.If():
                return self._branch(node, live)
            case ast.While() | ast.For():
                return self._loop(node, live)
            case ast.Assert(test, message) if not isinstance(test, ast.Constant):
                check = ast.If(test, [], [at(node, ast.Assert(ast.Constant(False), message))])
                return [ast.If(load("__debug__"), self._statement(at(node, check), live), [])]
            case ast.Return() | ast.Break() | ast.Continue():
                steps = [assign(flag, False) for flag in sorted(self._cleared_by([type(node)]))]
                if isinstance(node, ast.Return):
                    result = at(node, assign(self._result, node.value))
                    return self._expressions.statement(result) + steps
                return steps
            case ast.With() | ast.Try() | ast.TryStar():
                return self._guarded(node, live)
        return self._expressions.statement(node)

    def _branch(self, node: ast.If, live: Live) -> list[ast.stmt]:
        exit_kinds = exits([node])
        # Under a loop's flag, whatever skips the branch has left by `break` or `continue`.
        is_flag = isinstance(node.test, ast.Name) and any(node.test.id in x for x in self._loops)
        may_jump = is_flag or exit_kinds - {ast.Return}
        joined = live if may_jump else Live(live.after, always=live.always)
        names, read = self._state([*node.body, *node.orelse], joined, self._cleared_by(exit_kinds))
        test = self._expressions.test(node.test)
        steps = self._expressions.take_definitions()
        state = (cells(names), self._names.listed(read)) if names else ()
        with self._names.temporary("branch") as branch:
            steps.append(assign(branch, at(node.test, self._call("if_stmt", test, *state))))
            if node.body:
                steps.append(
                    ast.If(member(load(branch), "taken"), self._block(node.body, live), [])
                )
            if node.orelse:
                switch = call(member(load(branch), "orelse"))
                steps.append(ast.If(switch, self._block(node.orelse, live), []))
        return [*steps, ast.Expr(at(node.test, call(member(load(branch), "join"))))]

    def _loop(self, node: ast.While | ast.For, live: Live) -> list[ast.stmt]:
        expressions, exit_kinds = self._expressions, exits(node.body)
        looping = self._names.fresh("looping") if exit_kinds - {ast.Continue} else ""
        iterating = self._names.fresh("iterating") if ast.Continue in exit_kinds else looping
        inside = analysis.loop_liveness(node, live)
        joined = Live(live.after | analysis.live_in(node.orelse, live), always=live.always)
        outer_flags = self._cleared_by(exit_kinds & {ast.Return})
        head = node.test if isinstance(node, ast.While) else node.target
        names, read = self._state([head, *node.body], joined, outer_flags)
        own_flags = {looping, iterating} - {""}
        read |= {looping} if looping and node.orelse else set()
        carried = names & inside.after | own_flags & {looping}

        resets: list[tuple[str, Any]] = [(flag, True) for flag in sorted(own_flags | outer_flags)]
        resets += [(self._result, self._names.of_back_end("DEAD"))] if outer_flags else []
        loop = _Loop(self._names.fresh("loop"), looping, iterating, resets)
        body: list[Any] = [assign(*pair) for pair in resets]
        header: ast.stmt
        if isinstance(node, ast.While):
            keeps = at(head, call(member(load(loop.name), "keeps"), expressions.test(node.test)))
            test = ast.BoolOp(ast.And(), [call(member(load(loop.name), "resumes")), keeps])
            header = ast.While(test, body, [])
        else:
            items = call(member(load(loop.name), "over"), expressions.items_of(node.iter))
            header = ast.For(node.target, at(node.iter, items), body, [])
            if analysis.assigned([head]) & self._declared.keys():
                header.target = store(item := self._names.fresh("item"))
                body += expressions.statement(at(head, ast.Assign([head], load(item))))
        steps = expressions.take_definitions()
        self._loops.append(loop)
        body += self._block(node.body, inside, is_loop=True)
        self._loops.pop()

        lists = map(self._names.listed, (read, carried))
        steps += [assign(flag, True) for flag in sorted(own_flags)]
        start = at(head, self._call("Loop", looping or None, cells(names | own_flags), *lists))
        steps.append(assign(loop.name, start))
        steps += [header, ast.Expr(at(head, call(member(load(loop.name), "join"))))]
        if isinstance(head, ast.Constant) and head.value and ast.Break not in exit_kinds:
            # Only `return` leaves it, which spares a back end the code after it.
            steps += [assign(flag, False) for flag in sorted(outer_flags)]
        self._names.loops[loop.name] = start, steps
        if looping and node.orelse:
            return steps + self._statement(at(node, ast.If(load(looping), node.orelse, [])), live)
        return steps + self._block(node.orelse, live)

    def _guarded(self, node: ast.With | ast.Try | ast.TryStar, live: Live) -> list[ast.stmt]:
        expressions, cleared = self._expressions, sorted(self._cleared_by(exits([node])))
        later: list[Any] = []
        if isinstance(node, ast.With):
            bound = analysis.assigned(node.items)
            node.items = list(map(expressions.visit, node.items))
        elif exits(node.finalbody):
            raise Unconvertible("it leaves a `finally` by `return`, `break` or `continue`")
        else:
            later = [*node.handlers, *node.orelse, *node.finalbody]
            bound = frozenset(x.name for x in node.handlers if x.name)
        # Any statement inside may be the last to run.
        inside = live._replace(always=frozenset().union(analysis.used(*later), *live))
        for handler in getattr(node, "handlers", ()):
            handler.type = handler.type and expressions.visit(handler.type)
        steps = expressions.take_definitions() + expressions.before_assigning(bound)
        with expressions.guarded(), self._names.temporary("side") as side:
            if not isinstance(node, ast.With):
                rewrite = self._unless_exited if node.orelse and exits(node.body) else self._block
                node.orelse = rewrite(node.orelse, inside)
                node.finalbody = self._block(node.finalbody, inside)
                steps += [assign(side, self._call("open_side"))] if node.handlers else []
                for handler in node.handlers:
                    noted = ast.Expr(at(handler, self._call("note_caught", load(side))))
                    handler.body = [noted, *self._block(handler.body, inside)]
            node.body = self._block(node.body, inside)
        if not cleared:
            return [*steps, node]
        # An exception from `__exit__` or `finally` cancels a `return` or `break` that is under way.
        cancel = ast.ExceptHandler(None, None, [*(assign(x, True) for x in cleared), ast.Raise()])
        return [*steps, ast.Try([node], [cancel], [], [])]
