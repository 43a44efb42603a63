"""Rewrites expressions, and the statements that are not control flow."""

import ast
from typing import Any

from torchext.control.convert import analysis
from torchext.control.convert.nodes import Names, assign, at, cells, load, thunk

_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.MatMult: "matmul", ast.Pow: "pow"},
    **{ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.LShift: "lshift"},
    **{ast.RShift: "rshift", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
    **{ast.Is: "is", ast.IsNot: "is not", ast.In: "in", ast.NotIn: "not in"},
    **{ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"},
}
_SCOPE_BOUND = (ast.NamedExpr, ast.Yield, ast.YieldFrom)


def _is_load(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", ast.Load()), ast.Load)


class Expressions(ast.NodeTransformer):
    def __init__(self, function: ast.FunctionDef, names: Names) -> None:
        positional = [*function.args.posonlyargs, *function.args.args]
        self._self = positional[0].arg if positional else None
        self._declared = analysis.declared(function.body)
        self._names, self._call = names, names.call

    def visit(self, node: ast.AST) -> Any:
        # An inner function is converted when it is called.
        if isinstance(node, ast.Lambda):
            return at(node, self._call("new", node))
        if isinstance(node, ast.FunctionDef) and not node.decorator_list:
            return [node, at(node, ast.Expr(self._call("new", load(node.name))))]
        if isinstance(node, analysis.SCOPES):
            return node
        result = super().visit(node)
        return at(node, result) if isinstance(result, ast.AST) else result

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        return self.generic_visit(ast.Module(body, [])).body  # type: ignore[attr-defined]

    def test(self, node: ast.expr) -> ast.expr:
        """Rewrites a condition: an expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and self._can_defer(node):
            name = "all_of" if isinstance(node.op, ast.And) else "any_of"
            first, *rest = map(self.test, node.values)
            return at(node, self._call(name, first, *map(thunk, rest)))
        return self.visit(node)

    def items_of(self, node: ast.expr) -> ast.expr:
        """Rewrites the iterable of a `for`, where a `range` may have per-example bounds."""
        match node:
            case ast.Call(ast.Name("range") as function, arguments, []):
                return at(node, self._call("loop_range", function, *map(self.visit, arguments)))
        return self.visit(node)

    def _can_defer(self, node: ast.expr) -> bool:
        """Whether the operands of `node` would mean the same inside lambdas."""
        return not any(isinstance(x, _SCOPE_BOUND) for x in analysis.walk_scope([node]))

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if isinstance(node.ctx, ast.Load) or node.id not in self._declared:
            return node
        owner = "globals_of" if self._declared[node.id] is ast.Global else "Nonlocal"
        place = self._call(owner, cells([node.id]))
        return ast.Subscript(place, ast.Constant(self._names.mangled(node.id)), node.ctx)

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        owner, name = self.visit(node.value), self._names.mangled(node.attr)
        if isinstance(node.ctx, ast.Load):
            return self._call("attribute", owner, name)
        return ast.Subscript(self._call("Attributes", owner), ast.Constant(name), node.ctx)

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        owner, key = self.visit(node.value), self.visit(node.slice)
        if isinstance(node.ctx, ast.Load):
            return self._call("item", owner, key)
        return ast.Subscript(self._call("Items", owner), key, node.ctx)

    def visit_Slice(self, node: ast.Slice) -> ast.expr:
        bounds = node.lower, node.upper, node.step
        return self._call("slice", *(x and self.visit(x) for x in bounds))

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if isinstance(node.func, ast.Name) and node.func.id == "super":
            # A bare `super()` reads its caller's frame, which may now be a lambda's.
            if node.args or not self._self:
                return node
            return ast.Call(node.func, [load("__class__"), load(self._self)], [])
        self.generic_visit(node)
        node.func = at(node.func, self._call("callee", node.func))
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        operands = self.visit(node.left), self.visit(node.right)
        return self._call("binary", _OPERATORS[type(node.op)], *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        if isinstance(node.op, ast.Not):
            return self._call("not_", self.test(node.operand))
        if isinstance(node.operand, ast.Constant):
            return node
        return self._call("unary", _OPERATORS[type(node.op)], self.visit(node.operand))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        names = tuple(_OPERATORS[type(op)] for op in node.ops)
        can_defer = self._can_defer(node)
        left, *rest = map(self.visit, [node.left, *node.comparators])
        if len(rest) == 1:
            return self._call("binary", names[0], left, rest[0])
        if can_defer:
            return self._call("compare_chain", names, left, *map(thunk, rest))
        left, *rest = (self._call("concretize", x) for x in (left, *rest))
        return ast.Compare(left, node.ops, [*rest])

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if not self._can_defer(node):
            return self.generic_visit(node)
        first, *rest = map(self.visit, node.values)
        return self._call("short_circuit", isinstance(node.op, ast.Or), first, *map(thunk, rest))

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not self._can_defer(node):
            return self.generic_visit(node)
        sides = thunk(self.visit(node.body)), thunk(self.visit(node.orelse))
        return self._call("if_exp", self.test(node.test), *sides)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        return self._call("join_strings", *map(self.visit, node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        spec = self.visit(node.format_spec) if node.format_spec else ""
        return self._call("format_field", self.visit(node.value), node.conversion, spec)

    def _allocates(self, node: ast.expr) -> ast.AST:
        self.generic_visit(node)
        return self._call("new", node) if _is_load(node) else node

    visit_List = visit_Dict = visit_Set = _allocates
    visit_ListComp = visit_DictComp = visit_SetComp = visit_GeneratorExp = _allocates

    def _iterates(self, node: ast.comprehension | ast.For) -> ast.AST:
        self.generic_visit(node)
        node.iter = self._call("iterable", node.iter)
        return node

    visit_comprehension = visit_For = _iterates

    def _unpacks(self, node: Any) -> ast.AST:
        self.generic_visit(node)
        if _is_load(node):
            node.value = self._call("iterable", node.value)
        return node

    visit_Starred = visit_YieldFrom = _unpacks

    def visit_Assign(self, node: ast.Assign) -> Any:
        self.generic_visit(node)
        if len(node.targets) == 1 and isinstance(node.targets[0], ast.Tuple | ast.List):
            node.value = self._call("iterable", node.value)
            for target in node.targets[0].elts:
                if isinstance(target, ast.Starred) and isinstance(target.value, ast.Name):
                    made = ast.Expr(self._call("new", load(target.value.id)))
                    return [node, at(node, made)]
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if node.value:
            return self.visit_Assign(at(node, ast.Assign([node.target], node.value)))
        return ast.Pass() if isinstance(node.target, ast.Name) else node

    def visit_Global(self, node: ast.AST) -> ast.stmt:
        return ast.Pass()  # Declarations are hoisted to the top of each function.

    visit_Nonlocal = visit_Global

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        target, steps = self.visit(node.target), []
        if isinstance(target, ast.Name):
            old: ast.expr = load(target.id)
        else:
            owner, key = self._names.fresh("owner"), self._names.fresh("key")
            steps = [assign(owner, target.value), assign(key, target.slice)]
            target.value, target.slice = load(owner), load(key)
            old = ast.Subscript(load(owner), load(key), ast.Load())
        new = self._call("in_place", _OPERATORS[type(node.op)], old, self.visit(node.value))
        return [at(node, x) for x in [*steps, ast.Assign([target], new)]]

    def visit_withitem(self, node: ast.withitem) -> ast.AST:
        self.generic_visit(node)
        node.context_expr = self._call("context_manager", node.context_expr)
        return node

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        self.generic_visit(node)
        node.body.insert(0, ast.Expr(self._call("note_caught")))
        return node

    def visit_Match(self, node: ast.Match) -> ast.AST:
        node.subject = self._call("concretize", self.visit(node.subject))
        for case in node.cases:
            case.guard = case.guard and self.visit(case.guard)
            case.body = self.block(case.body)
        return node
