"""Rewrites expressions, and the statements that are not control flow.

A kind of node that has no method here is refused, so that new syntax cannot run unconverted.
"""

import ast
import contextlib
from collections.abc import Callable, Iterator, Set
from typing import Any

from torchext.control.convert import analysis, lowering
from torchext.control.convert.nodes import (
    Names,
    Unconvertible,
    assign,
    at,
    call,
    cells,
    delete,
    expression,
    load,
    member,
    store,
)

_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.MatMult: "matmul", ast.Pow: "pow"},
    **{ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.LShift: "lshift"},
    **{ast.RShift: "rshift", ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
    **{ast.Is: "is_", ast.IsNot: "is_not", ast.In: "in_", ast.NotIn: "not_in"},
    **{ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"},
}
ConvertBody = Callable[[ast.FunctionDef, Names, str | None], list[ast.stmt]]


def _is_load(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", ast.Load()), ast.Load)


class Expressions(ast.NodeTransformer):
    def __init__(
        self,
        function: ast.FunctionDef,
        names: Names,
        local: Set[str],
        receiver: str | None,
        convert_body: ConvertBody,
    ) -> None:
        self._names, self._call, self._convert_body = names, names.call, convert_body
        self._locals, self._declared = local, analysis.declared(function.body)
        positional = [x.arg for x in (*function.args.posonlyargs, *function.args.args)]
        self._outer_receiver, self._receiver = receiver, [*positional, ""][0]
        # After a join, reading a variable that only some examples have assigned raises nothing.
        self._checks_reads = bool(analysis.used(function) & {"NameError", "UnboundLocalError"})
        self._is_guarded = False
        self._definitions: list[ast.stmt] = []

    def visit(self, node: ast.AST) -> Any:
        if self._names.is_of_back_end(node):
            return node
        if (method := getattr(Expressions, f"visit_{type(node).__name__}", None)) is None:
            raise Unconvertible(f"it has syntax of the kind {type(node).__name__}")
        result = method(self, node)
        return (
            at(node, result) if isinstance(result, ast.AST) and hasattr(node, "lineno") else result
        )

    def statement(self, node: ast.stmt) -> list[ast.stmt]:
        before = self.before_assigning(analysis.assigned([node]))
        result = self.visit(node)
        steps = result if isinstance(result, list) else [result]
        return [at(node, x) for x in (*self.take_definitions(), *before, *steps)]

    def take_definitions(self) -> list[ast.stmt]:
        """The functions of the comprehensions that have been visited, to go before their use."""
        definitions, self._definitions = self._definitions, []
        return definitions

    def before_assigning(self, names: Set[str]) -> list[ast.stmt]:
        return [ast.Expr(self._will_assign(x)) for x in sorted(names & self._declared.keys())]

    def _will_assign(self, name: str, *value: ast.expr) -> ast.expr:
        return self._call("will_assign", cells([name]), self._names.mangled(name), *value)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """For the inside of a `try` or a `with`."""
        outer, self._is_guarded = self._is_guarded, True
        yield
        self._is_guarded = outer

    def test(self, node: ast.expr) -> ast.expr:
        """Rewrites a condition: an expression of which only the truth matters."""
        if not isinstance(node, ast.BoolOp):
            return self.visit(node)
        first, *rest = node.values
        others = at(node, ast.BoolOp(node.op, rest)) if len(rest) > 1 else rest[0]
        is_or = isinstance(node.op, ast.Or)
        sides = [lambda: self._call("to_bool", self.test(others)), lambda: is_or]
        return at(node, self._choice(self.test(first), rest, *(sides[::-1] if is_or else sides)))

    def items_of(self, node: ast.expr) -> ast.expr:
        """Rewrites the iterable of a `for`, where a `range` may have per-example bounds."""
        match node:
            case ast.Call(ast.Name("range") as function, arguments, []):
                return at(node, self._call("loop_range", function, *map(self.visit, arguments)))
        return self.visit(node)

    # ---- Branches

    def _choice(
        self, test: ast.expr, inside: list[ast.expr], body: Callable[[], Any], orelse: Any
    ) -> ast.expr:
        """`body() if test else orelse()`, where those two are made from the nodes `inside`."""
        names = analysis.assigned(inside) & self._locals
        state = (cells(names), self._names.listed(names)) if names else ()
        with self._names.temporary("branch") as branch:
            start = ast.NamedExpr(store(branch), self._call("if_stmt", test, *state))
            tests = member(load(branch), "taken"), call(member(load(branch), "orelse"))
            sides = [
                ast.IfExp(is_open, expression(side()), ast.Constant(None))
                for is_open, side in zip(tests, (body, orelse))
            ]
        return call(member(start, "pick"), *sides)

    def _short_circuit(
        self, first: ast.expr, is_or: bool, inside: list[ast.expr], rest: Callable[[], Any]
    ) -> ast.expr:
        with self._names.temporary("value") as value:
            sides = [rest, lambda: load(value)]
            test = ast.NamedExpr(store(value), first)
            return self._choice(test, inside, *(sides[::-1] if is_or else sides))

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        sides = lambda: self.visit(node.body), lambda: self.visit(node.orelse)
        return self._choice(self.test(node.test), [node.body, node.orelse], *sides)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        first, *rest = node.values
        others = at(node, ast.BoolOp(node.op, rest)) if len(rest) > 1 else rest[0]
        is_or = isinstance(node.op, ast.Or)
        return self._short_circuit(self.visit(first), is_or, rest, lambda: self.visit(others))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        (op, *ops), (right, *rest) = node.ops, node.comparators
        name, left = _OPERATORS[type(op)], self.visit(node.left)
        if not ops:
            return self._call(name, left, self.visit(right))
        with self._names.temporary("middle") as middle:
            first = self._call(name, left, ast.NamedExpr(store(middle), self.visit(right)))
            others = at(node, ast.Compare(load(middle), ops, rest))
            return self._short_circuit(first, False, rest, lambda: self.visit(others))

    # ---- Variables, attributes and subscripts

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_checked = self._checks_reads and _is_load(node) and node.id in self._locals
        return self._call("if_bound", node) if is_checked else node

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        name, value = node.target.id, self.visit(node.value)
        node.value = self._will_assign(name, value) if name in self._declared else value
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        owner, name = self.visit(node.value), self._names.mangled(node.attr)
        if _is_load(node):
            return self._call("attribute", owner, name)
        return ast.Subscript(self._call("Attributes", owner), ast.Constant(name), node.ctx)

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        owner, key = self.visit(node.value), self.visit(node.slice)
        if _is_load(node):
            return self._call("item", owner, key)
        return ast.Subscript(self._call("Items", owner), key, node.ctx)

    def visit_Slice(self, node: ast.Slice) -> ast.expr:
        bounds = node.lower, node.upper, node.step
        return self._call("slice", *(x and self.visit(x) for x in bounds))

    # ---- Calls and operators

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if isinstance(node.func, ast.Name) and node.func.id == "super" and not node.args:
            # It reads its caller's frame, which may now be a comprehension's.
            node.args = [load("__class__"), load(x)] if (x := self._outer_receiver) else []
            return node
        is_ours = self._names.is_of_back_end(node.func)
        self.generic_visit(node)
        node.func = node.func if is_ours else at(node.func, self._call("callee", node.func))
        return node

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        self.generic_visit(node)
        node.value = node.value if node.arg else self._call("mapping", node.value)
        return node

    def visit_Starred(self, node: ast.Starred | ast.YieldFrom) -> ast.expr:
        node.value = self.visit(node.value)
        node.value = self._call("iterable", node.value) if _is_load(node) else node.value
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        return self._call(_OPERATORS[type(node.op)], self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        if isinstance(node.op, ast.Not):
            return self._call("not_", self.test(node.operand))
        if isinstance(node.operand, ast.Constant):
            return node
        return self._call(_OPERATORS[type(node.op)], self.visit(node.operand))

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        return self._call("join_strings", *map(self.visit, node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        value = self.visit(node.value)
        spec = self.visit(node.format_spec) if node.format_spec else ""
        return self._call("format_field", value, node.conversion, spec)

    def visit_Yield(self, node: ast.Yield) -> ast.expr:
        node.value = node.value and self.visit(node.value)
        return self._suspends(node)

    def visit_YieldFrom(self, node: ast.YieldFrom) -> ast.expr:
        return self._suspends(self.visit_Starred(node))

    def _suspends(self, node: ast.expr) -> ast.expr:
        """A generator's clean-up is due for every example that has started it."""
        return self._call("resumed", self._call("open_side"), node) if self._is_guarded else node

    # ---- New objects

    def visit_Tuple(self, node: ast.Tuple | ast.List) -> ast.expr:
        node.elts = list(map(self.visit, node.elts))
        return node

    def visit_List(self, node: ast.List) -> ast.expr:
        return (
            self._call("new", self.visit_Tuple(node)) if _is_load(node) else self.visit_Tuple(node)
        )

    def visit_Set(self, node: ast.Set) -> ast.expr:
        return self._call("set_of", self.visit_Tuple(ast.Tuple(node.elts, ast.Load())))

    def visit_Dict(self, node: ast.Dict) -> ast.expr:
        for i, (key, value) in enumerate(zip(node.keys, node.values)):
            if key and not isinstance(key, ast.Constant):
                node.keys[i] = self._call("as_key", self.visit(key))
            node.values[i] = self.visit(value) if key else self._call("mapping", self.visit(value))
        return self._call("new", node)

    def _comprehends(self, node: lowering.Comprehension) -> ast.expr:
        items = self.items_of(node.generators[0].iter)
        outer = sorted(analysis.assigned([node]))
        function = lowering.as_function(node, self._names)
        function.body[:0] = [self._declared.get(name, ast.Nonlocal)([name]) for name in outer]
        receiver = self._receiver if self._outer_receiver is None else self._outer_receiver
        function.body = self._convert_body(function, self._names, receiver)
        self._definitions.append(function)
        if isinstance(node, ast.GeneratorExp):
            return self._call("new", call(load(function.name), self._call("started", items)))
        return call(load(function.name), items)

    visit_ListComp = visit_DictComp = visit_SetComp = visit_GeneratorExp = _comprehends

    def _visit_defaults(self, node: ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        """The function's body is converted when it is called."""
        node.args.defaults = list(map(self.visit, node.args.defaults))
        node.args.kw_defaults = [x and self.visit(x) for x in node.args.kw_defaults]

    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        self._visit_defaults(node)
        return self._call("new", node)

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.stmt:
        decorators = [at(x, self._call("callee", self.visit(x))) for x in node.decorator_list]
        last = node.decorator_list[-1] if decorators else node
        node.decorator_list = [*decorators, at(last, self._names.of_back_end("new"))]
        self._visit_defaults(node)
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> list[ast.stmt]:
        return [ast.Expr(self._call("unconverted", f"the class {node.name} is defined")), node]

    # ---- Statements

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        is_display = isinstance(node.value, ast.Tuple)
        self.generic_visit(node)
        if not isinstance(target := node.targets[0], ast.Tuple | ast.List):
            return [node]
        node.value = node.value if is_display else self._call("iterable", node.value)
        starred = [x.value for x in target.elts if isinstance(x, ast.Starred)]
        lists = [load(x.id) for x in starred if isinstance(x, ast.Name)]
        return [node, *(ast.Expr(self._call("new", x)) for x in lists)]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        return ast.Pass() if isinstance(node.target, ast.Name) else node

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        name, target = "i" + _OPERATORS[type(node.op)].rstrip("_"), self.visit(node.target)
        if isinstance(target, ast.Name):
            old = self.visit(load(target.id))
            return [ast.Assign([target], self._call(name, old, self.visit(node.value)))]
        with self._names.temporary("place") as place, self._names.temporary("key") as key:
            target.value.args.append(ast.Constant(name in ("iadd", "isub")))
            steps = assign(place, target.value), assign(key, target.slice)
            old, new = (ast.Subscript(load(place), load(key), x) for x in (ast.Load(), ast.Store()))
            update = ast.Assign([new], self._call(name, old, self.visit(node.value)))
        return [*steps, update, delete(place, key)]

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        node.msg = node.msg and self._call("of_first", self.visit(node.msg))
        return node

    def visit_Raise(self, node: ast.Raise) -> ast.stmt:
        parts = (x and self._call("as_exception", self.visit(x)) for x in (node.exc, node.cause))
        return ast.Raise(*parts)

    def visit_withitem(self, node: ast.withitem) -> ast.AST:
        self.generic_visit(node)
        node.context_expr = at(node.context_expr, self._call("context_manager", node.context_expr))
        return node

    def visit_Global(self, node: ast.AST) -> ast.stmt:
        return ast.Pass()  # Declarations are hoisted to the top of the function.

    def _unchanged(self, node: ast.AST) -> ast.AST:
        return node

    visit_Nonlocal = visit_Global
    visit_Expr = visit_Return = visit_Delete = ast.NodeTransformer.generic_visit
    visit_Constant = visit_Pass = visit_Import = visit_ImportFrom = visit_TypeAlias = _unchanged
