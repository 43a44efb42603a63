"""Rewrites a function so that all it does goes through `runtime`. See Note [Rejoining].

The result is still one function with one frame, and keeps the positions of the source:

    if x > 0:             for side in rt.sides(rt.binary("gt", x, 0), lambda: (y,), ("y",)):
        y = f(x)              if side:
                                  y = rt.callee(f)(x)

`sides` yields once if the examples agree, and otherwise twice, with a region open. The lambda is
never called: its closure hands over the variables that the branch assigns, and the names after it
are those to merge. `break`, `continue` and `return` clear flags, which are merged like any
variable, and what follows them becomes a branch on those flags.
"""

import ast
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torchext.transforms.rejoining import liveness
from torchext.transforms.rejoining.liveness import Live, Names, walk_scope

RUNTIME = "torchext_rt"
_RESULT, _RUNNING = "torchext_result", "torchext_running"

_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.MatMult: "matmul", ast.Pow: "pow"},
    **{ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.LShift: "lshift"},
    **{ast.RShift: "rshift", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
    **{ast.Is: "is", ast.IsNot: "is not", ast.In: "in", ast.NotIn: "not in"},
    **{ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"},
}
_EXITS = (ast.Return, ast.Break, ast.Continue)
_YIELDS = (ast.Yield, ast.YieldFrom)


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _runtime(name: str) -> ast.Attribute:
    return ast.Attribute(_load(RUNTIME), name, ast.Load())


def _call(function: str | ast.expr, *arguments: Any) -> ast.Call:
    nodes = [x if isinstance(x, ast.AST) else ast.Constant(x) for x in arguments]
    return ast.Call(_runtime(function) if isinstance(function, str) else function, nodes, [])  # type: ignore[arg-type]


def _assign(name: str, value: Any) -> ast.Assign:
    node = value if isinstance(value, ast.expr) else ast.Constant(value)
    return ast.Assign([ast.Name(name, ast.Store())], node)


def _thunk(body: ast.expr) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), body)


def _cells(names: Iterable[str]) -> ast.Lambda:
    return _thunk(ast.Tuple([_load(name) for name in sorted(names)], ast.Load()))


def _contains(nodes: Iterable[ast.AST], kinds: Any) -> bool:
    return any(isinstance(node, kinds) for node in walk_scope(nodes))


def _exits(nodes: Iterable[ast.AST]) -> set[type]:
    """The ways in which they may leave the block that they are in."""
    found: set[type] = set()
    for node in nodes:
        if isinstance(node, _EXITS):
            found.add(type(node))
        elif isinstance(node, ast.While | ast.For):
            found |= _exits(node.body) & {ast.Return} | _exits(node.orelse)
        elif not isinstance(node, (*liveness.SCOPES, ast.expr)):
            found |= _exits(ast.iter_child_nodes(node))
    return found


class _Expressions(ast.NodeTransformer):
    """Rewrites expressions, and the statements that do not steer."""

    def __init__(self, function: ast.FunctionDef, class_name: str) -> None:
        self._prefix = "_" + class_name.lstrip("_")
        positional = [*function.args.posonlyargs, *function.args.args]
        self._self = positional[0].arg if positional else None
        self._declared = {
            name: type(node)
            for node in walk_scope(function.body)
            if isinstance(node, ast.Global | ast.Nonlocal)
            for name in node.names
        }
        self._numbers = itertools.count()

    def temporary(self) -> str:
        return f"torchext_{next(self._numbers)}"

    def mangled(self, name: str) -> str:
        private = name.startswith("__") and not name.endswith("__") and self._prefix != "_"
        return self._prefix + name if private else name

    def visit(self, node: ast.AST) -> Any:
        # An inner function is converted when it is called.
        if isinstance(node, ast.Lambda):
            return ast.copy_location(_call("new", node), node)
        if isinstance(node, ast.FunctionDef) and not node.decorator_list:
            return [node, ast.copy_location(ast.Expr(_call("new", _load(node.name))), node)]
        if isinstance(node, liveness.SCOPES):
            return node
        result = super().visit(node)
        return ast.copy_location(result, node) if isinstance(result, ast.AST) else result

    def test(self, node: ast.expr) -> ast.expr:
        """For an expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and self._can_wait(node):
            name = "all_of" if isinstance(node.op, ast.And) else "any_of"
            first, *rest = map(self.test, node.values)
            return ast.copy_location(_call(name, first, *map(_thunk, rest)), node)
        return self.visit(node)

    def items_of(self, node: ast.expr) -> ast.expr:
        """For the iterable of a `for`."""
        match node:
            case ast.Call(ast.Name("range") as function, arguments, []):
                return ast.copy_location(
                    _call("steps", function, *map(self.visit, arguments)), node
                )
        return self.visit(node)

    def _can_wait(self, node: ast.expr) -> bool:
        """Whether its parts would mean the same inside lambdas."""
        return not _contains([node], (ast.NamedExpr, *_YIELDS))

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if isinstance(node.ctx, ast.Load) or node.id not in self._declared:
            return node
        owner = "globals_of" if self._declared[node.id] is ast.Global else "cell_of"
        place = _call(owner, _cells([node.id]))
        return ast.Subscript(place, ast.Constant(self.mangled(node.id)), node.ctx)

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        owner, name = self.visit(node.value), self.mangled(node.attr)
        if isinstance(node.ctx, ast.Load):
            return _call("attribute", owner, name)
        return ast.Subscript(_call("Attributes", owner), ast.Constant(name), node.ctx)

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        owner, key = self.visit(node.value), self.visit(node.slice)
        if isinstance(node.ctx, ast.Load):
            return _call("item", owner, key)
        return ast.Subscript(_call("Items", owner), key, node.ctx)

    def visit_Slice(self, node: ast.Slice) -> ast.expr:
        return _call("slice", *(x and self.visit(x) for x in (node.lower, node.upper, node.step)))

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if isinstance(node.func, ast.Name) and node.func.id == "super":
            # With no arguments it reads its caller's frame, which may now be a lambda's.
            explicit = node.args or not self._self
            return (
                node if explicit else _call(node.func, _load("__class__"), _load(self._self or ""))
            )
        self.generic_visit(node)
        node.func = ast.copy_location(_call("callee", node.func), node.func)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        operands = self.visit(node.left), self.visit(node.right)
        return _call("binary", _OPERATORS[type(node.op)], *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        if isinstance(node.op, ast.Not):
            return _call("negated", self.test(node.operand))
        if isinstance(node.operand, ast.Constant):
            return node
        return _call("unary", _OPERATORS[type(node.op)], self.visit(node.operand))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        names = tuple(_OPERATORS[type(op)] for op in node.ops)
        can_wait = self._can_wait(node)
        left, *rest = map(self.visit, [node.left, *node.comparators])
        if len(rest) == 1:
            return _call("binary", names[0], left, rest[0])
        if can_wait:
            return _call("chain", names, left, *map(_thunk, rest))
        return ast.Compare(_call("only", left), node.ops, [_call("only", x) for x in rest])

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if not self._can_wait(node):
            return self.generic_visit(node)
        first, *rest = map(self.visit, node.values)
        return _call("first_that_is", isinstance(node.op, ast.Or), first, *map(_thunk, rest))

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not self._can_wait(node):
            return self.generic_visit(node)
        sides = _thunk(self.visit(node.body)), _thunk(self.visit(node.orelse))
        return _call("choose", self.test(node.test), *sides)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        return _call("joined", *map(self.visit, node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        spec = self.visit(node.format_spec) if node.format_spec else ""
        return _call("formatted", self.visit(node.value), node.conversion, spec)

    def _made(self, node: ast.expr) -> ast.AST:
        made = self.generic_visit(node)
        return (
            _call("new", made) if isinstance(getattr(node, "ctx", ast.Load()), ast.Load) else made
        )

    visit_List = visit_Dict = visit_Set = _made
    visit_ListComp = visit_DictComp = visit_SetComp = visit_GeneratorExp = _made

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        node.iter = _call("iterable", node.iter)
        return node

    def _unpacks(self, node: Any) -> ast.AST:
        self.generic_visit(node)
        if isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            node.value = _call("iterable", node.value)
        return node

    visit_Starred = visit_YieldFrom = _unpacks

    def visit_Assign(self, node: ast.Assign) -> Any:
        self.generic_visit(node)
        if len(node.targets) == 1 and isinstance(node.targets[0], ast.Tuple | ast.List):
            node.value = _call("iterable", node.value)
            for target in node.targets[0].elts:
                if isinstance(target, ast.Starred) and isinstance(target.value, ast.Name):
                    made = ast.Expr(_call("new", _load(target.value.id)))
                    return [node, ast.copy_location(made, node)]
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        return self.visit_Assign(ast.Assign([node.target], node.value)) if node.value else node

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        target, steps = self.visit(node.target), []
        if isinstance(target, ast.Name):
            old: ast.expr = _load(target.id)
        else:
            owner, key = self.temporary(), self.temporary()
            steps = [_assign(owner, target.value), _assign(key, target.slice)]
            target.value, target.slice = _load(owner), _load(key)
            old = ast.Subscript(_load(owner), _load(key), ast.Load())
        new = _call("in_place", _OPERATORS[type(node.op)], old, self.visit(node.value))
        return [ast.copy_location(x, node) for x in [*steps, ast.Assign([target], new)]]

    def visit_withitem(self, node: ast.withitem) -> ast.AST:
        self.generic_visit(node)
        node.context_expr = _call("manager", node.context_expr)
        return node

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        self.generic_visit(node)
        node.body.insert(0, ast.Expr(_call("caught")))
        return node

    # The rest are met only in a function whose statements cannot fork.

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        node.iter = _call("iterable", node.iter)
        return node

    def visit_Match(self, node: ast.Match) -> ast.AST:
        node.subject = _call("only", self.visit(node.subject))
        for case in node.cases:
            case.guard = case.guard and self.visit(case.guard)
            case.body = self.generic_visit(ast.Module(case.body, [])).body  # type: ignore[attr-defined]
        return node


class _Flags(NamedTuple):
    """A loop's variables, which are true for the examples that have not left it, or this round."""

    looping: str
    in_round: str


class _Statements:
    """Rewrites the statements that steer."""

    def __init__(self, expressions: _Expressions, local_names: Names) -> None:
        self._expressions = expressions
        self._locals = local_names
        self._loops: list[_Flags] = []

    def block(self, nodes: Sequence[ast.stmt], live: Live) -> list[ast.stmt]:
        lives = [live]
        for node in reversed(nodes[1:]):
            lives.append(live._replace(after=liveness.before([node], lives[-1])))
        done: list[ast.stmt] = []
        for i, (node, own) in enumerate(zip(nodes, reversed(lives))):
            rest = nodes[i + 1 :]
            if not rest or not _exits([node]):
                done += self._statement(node, own)
                continue
            if isinstance(node, ast.If) and not node.orelse and isinstance(node.body[-1], _EXITS):
                # One fork, where a flag would need a second.
                merged = ast.copy_location(ast.If(node.test, node.body, list(rest)), node)
                return done + self._statement(merged, live)
            done += self._statement(node, own)
            return done + self._unless_left(rest, live)
        return done

    def _unless_left(self, nodes: Sequence[ast.stmt], live: Live) -> list[ast.stmt]:
        flag = self._loops[-1].in_round if self._loops else _RUNNING
        return self._statement(
            ast.copy_location(ast.If(_load(flag), list(nodes), []), nodes[0]), live
        )

    def _cleared_by(self, exits: Iterable[type]) -> set[str]:
        flags: set[str] = set()
        for kind in exits:
            if kind is ast.Return:
                flags.update([_RUNNING], *self._loops)
            else:
                flags.update(self._loops[-1] if kind is ast.Break else [self._loops[-1].in_round])
        return flags

    def _variables(self, nodes: list[Any], live: Live, flags: set[str]) -> list[Any]:
        """The arguments that give the runtime what `nodes` assign, and say which of it to merge."""
        names = liveness.assigned(nodes) & self._locals
        flags = flags | {_RESULT} if _RUNNING in flags else flags
        merged = names & frozenset().union(*live) | flags
        return [_cells(names | flags), tuple(sorted(map(self._expressions.mangled, merged)))]

    def _statement(self, node: ast.stmt, live: Live) -> list[ast.stmt]:
        result = self._rewrite(node, live)
        return [
            ast.copy_location(x, node) for x in (result if isinstance(result, list) else [result])
        ]

    def _rewrite(self, node: ast.stmt, live: Live) -> Any:
        visit = self._expressions.visit
        match node:
            case ast.If():
                return self._branch(node, live)
            case ast.While() | ast.For():
                return self._loop(node, live)
            case ast.Assert(test, message):
                failure = ast.copy_location(ast.Assert(ast.Constant(False), message), node)
                if isinstance(test, ast.Constant):
                    node.msg = message and _call("first", visit(message))
                    return node
                check = ast.If(test, [ast.Pass()], [failure])
                return ast.If(
                    _load("__debug__"), self._statement(ast.copy_location(check, node), live), []
                )
            case ast.Return() | ast.Break() | ast.Continue():
                steps = [_assign(flag, False) for flag in sorted(self._cleared_by([type(node)]))]
                if isinstance(node, ast.Return):
                    steps.insert(0, _assign(_RESULT, node.value and visit(node.value)))
                return steps
            case ast.With() | ast.Try():
                return self._guarded(node, live)
        return visit(node)

    def _branch(self, node: ast.If, live: Live) -> ast.stmt:
        exits, side = _exits([node]), self._expressions.temporary()
        # Under a loop's flag, the examples that skip the branch have left by `break` or `continue`.
        is_flag = isinstance(node.test, ast.Name) and any(node.test.id in x for x in self._loops)
        joined = live if is_flag or exits - {ast.Return} else Live(live.after, always=live.always)
        variables = self._variables([*node.body, *node.orelse], joined, self._cleared_by(exits))
        sides = ast.copy_location(
            _call("sides", self._expressions.test(node.test), *variables), node.test
        )
        body = ast.If(_load(side), self.block(node.body, live), self.block(node.orelse, live))
        return ast.For(ast.Name(side, ast.Store()), sides, [body], [])

    def _loop(self, node: ast.While | ast.For, live: Live) -> list[ast.stmt]:
        expressions = self._expressions
        loop, looping, exits = expressions.temporary(), expressions.temporary(), _exits(node.body)
        flags = _Flags(looping, expressions.temporary() if ast.Continue in exits else looping)
        inside = liveness.in_loop(node, live)
        joined = Live(live.after | liveness.before(node.orelse, live), always=live.always)
        cleared = self._cleared_by(exits & {ast.Return}) | ({looping} if node.orelse else set())
        head = node.test if isinstance(node, ast.While) else node.target
        rounds = self._variables([head, *node.body], joined, cleared)
        rounds.append(tuple(sorted(map(expressions.mangled, inside.after))))

        def ask(question: str, *arguments: Any) -> ast.expr:
            method = ast.Attribute(_load(loop), question, ast.Load())
            return ast.copy_location(_call(method, *arguments), head)

        body: list[ast.stmt] = [_assign(flag, True) for flag in sorted(set(flags))]
        if isinstance(node, ast.While):
            goes_on = ask("keeps", expressions.test(node.test))
        else:
            rounds.append(expressions.items_of(node.iter))
            goes_on = ask("advances")
            item: ast.expr = ask("take")
            if isinstance(node.target, ast.Tuple | ast.List):
                item = _call("iterable", item)
            body.append(ast.copy_location(ast.Assign([expressions.visit(node.target)], item), head))
        self._loops.append(flags)
        body += self.block(node.body, inside)
        self._loops.pop()
        round_ = ast.If(ast.BoolOp(ast.And(), [ask("keeps", _load(looping)), goes_on]), body, [])
        steps = [
            _assign(looping, True),
            ast.For(ast.Name(loop, ast.Store()), _call("rounds", *rounds), [round_], []),
        ]
        if node.orelse:
            steps += self._statement(
                ast.copy_location(ast.If(_load(looping), node.orelse, []), node), live
            )
        return steps

    def _guarded(self, node: ast.With | ast.Try, live: Live) -> ast.stmt:
        # Any statement inside may be the last to run.
        later = [*node.handlers, *node.orelse, *node.finalbody] if isinstance(node, ast.Try) else []
        inside = live._replace(always=frozenset().union(liveness.used(*later), *live))
        cleared = sorted(self._cleared_by(_exits([node])))
        if isinstance(node, ast.With):
            node.items = [self._expressions.visit(item) for item in node.items]
        else:
            rewrite = self._unless_left if node.orelse and _exits(node.body) else self.block
            node.orelse = rewrite(node.orelse, inside)
            node.finalbody = self.block(node.finalbody, inside)
            for handler in node.handlers:
                handler.body = [ast.Expr(_call("caught")), *self.block(handler.body, inside)]
        node.body = self.block(node.body, inside)
        if not cleared:
            return node
        # An exception from `__exit__` or `finally` cancels a `return` or `break` that is under way.
        cancel = ast.ExceptHandler(None, None, [*(_assign(x, True) for x in cleared), ast.Raise()])
        return ast.Try([node], [cancel], [], [])


def _can_fork(function: ast.FunctionDef) -> bool:
    """A generator would yield inside a region, and the others have exits that flags cannot copy.

    After a join, a variable that only some examples have assigned raises no `NameError`.
    """
    return not any(
        isinstance(node, (*_YIELDS, ast.Match, ast.TryStar))
        or (isinstance(node, ast.Name) and node.id in ("NameError", "UnboundLocalError"))
        or (isinstance(node, ast.Try) and node.finalbody and _exits(node.finalbody))
        for node in walk_scope(function.body)
    )


def rewrite(function: ast.FunctionDef, class_name: str) -> None:
    """In place. `class_name` is that of the class around it, by which private names are mangled."""
    expressions, body = _Expressions(function, class_name), function.body
    declarations = [x for x in walk_scope(body) if isinstance(x, ast.Global | ast.Nonlocal)]
    parameters = {x.arg for x in ast.walk(function.args) if isinstance(x, ast.arg)}
    declared = {name for node in declarations for name in node.names}
    local_names = (liveness.assigned(body) | parameters) - declared
    inner = [x for x in ast.walk(ast.Module(body, [])) if isinstance(x, ast.Nonlocal)]
    shared = local_names & {name for node in inner for name in node.names}
    start: list[ast.stmt] = [ast.Expr(_call("new_cells", _cells(shared)))] if shared else []
    if function.args.kwarg:
        start.append(ast.Expr(_call("new", _load(function.args.kwarg.arg))))
    if _can_fork(function):
        live = Live(frozenset(), always=liveness.captured(body))
        start += [_assign(_RUNNING, True), _assign(_RESULT, _runtime("NOTHING"))]
        ending = (
            [] if isinstance(body[-1], ast.Return) else [ast.copy_location(ast.Return(), body[-1])]
        )
        body = _Statements(expressions, local_names).block([*body, *ending], live)
        body.append(ast.Return(_load(_RESULT)))
    else:
        body = expressions.generic_visit(ast.Module(body, [])).body  # type: ignore[attr-defined]
    function.body = start + body
