"""torch's operators as statements of C++. Each function takes views: the results, then the rest.

A number among the arguments is a view too, unless it is a default, or decides which code is best.
What is not here is decomposed, or else left unfused.
"""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchext.control.fused.program import C_TYPES, Unfusable, View
from torchext.control.fused.source import element, loops

aten = torch.ops.aten

Lower = Callable[..., str]
# By an operator's name, for all its overloads, or by that of one.
LOWERINGS: dict[str, Lower] = {}
# The exponents that need no call of `pow`.
POWERS: dict[float, str] = {1: "{0}", 2: "{0} * {0}", 3: "{0} * {0} * {0}", 0.5: "sqrt({0})"}
POWERS |= {-0.5: "1 / sqrt({0})", -1: "1 / {0}", -2: "1 / ({0} * {0})", 0: "1"}


def lowers(names: str) -> Callable[[Lower], Lower]:
    def register(function: Lower) -> Lower:
        LOWERINGS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _operand(value: Any, shape: tuple[int, ...], cast: torch.dtype | None) -> str:
    if type(value) is View:
        return element(value.over(shape), cast)
    text = str(float(value)).replace("inf", "INFINITY").replace("nan", "NAN")
    return f"{C_TYPES[cast]}({text})" if cast else text


def formula(out: View, text: str, *inputs: Any, cast: Any = True) -> str:
    """`text` has `{0}` for the first input, cast to `cast` or the result's dtype, which is `T`."""
    dtype = out.dtype if cast is True else cast
    value = text.format(*(_operand(x, out.shape, dtype) for x in inputs))
    return loops(out.shape, f"using T = {C_TYPES[dtype or out.dtype]}; {element(out)} = {value};")


def copy(out: View, source: Any) -> str:
    return formula(out, "{0}", source)


# ---- Pointwise


def _pointwise(real: str, integer: str, out: View, *inputs: Any) -> str:
    return formula(out, real if out.dtype.is_floating_point else integer, *inputs)


def _compare(text: str, out: View, *inputs: View) -> str:
    def like(x: View) -> Any:
        zero = torch.zeros([1] * bool(x.shape), dtype=x.dtype, device="cpu")
        return zero.item() if x.is_number else zero

    return formula(out, text, *inputs, cast=torch.result_type(*map(like, (*inputs, *inputs)[:2])))


_IN_MATH_H = (
    "sin cos tan asin acos atan sinh cosh asinh acosh atanh log log2 log10 log1p expm1 exp2"
)
_FORMULAS: dict[str, Any] = {
    **{name: f"{name}({{0}})" for name in f"{_IN_MATH_H} sqrt erf erfc lgamma".split()},
    **{name: f"{name}({{0}}, {{1}})" for name in ("atan2", "hypot", "copysign")},
    **{name: (f"{name}({{0}})", "{0}") for name in ("floor", "ceil", "trunc")},
    **{"exp": "exp_of({0})", "tanh": "tanh_of({0})", "sigmoid": "sigmoid({0})"},
    **{"mul": "{0} * {1}", "neg": "-{0}", "reciprocal": "1 / {0}", "rsqrt": "1 / sqrt({0})"},
    **{"abs": "magnitude({0})", "sign": "sign_of({0})", "sgn": "sign_of({0})"},
    **{"maximum": "larger({0}, {1})", "minimum": "smaller({0}, {1})", "relu": "larger({0}, T(0))"},
    **{"clamp_min": "larger({0}, {1})", "clamp_max": "smaller({0}, {1})"},
    **{"bitwise_and": "{0} & {1}", "bitwise_or": "{0} | {1}", "bitwise_xor": "{0} ^ {1}"},
    **{"logical_and": "{0} && {1}", "logical_or": "{0} || {1}", "logical_xor": "{0} != {1}"},
    "logical_not": "!{0}",
    "__lshift__": "Bits({1}) < 8 * sizeof(T) ? Bits({0}) << {1} : 0",
    "__rshift__": "Int({0}) >> (Bits({1}) < 64 ? {1} : 63)",
    "round.default": ("rint({0})", "{0}"),
    "remainder": ("real_modulo({0}, {1})", "modulo({0}, {1}, bad)"),
    "fmod": ("fmod({0}, {1})", "left_over({0}, {1}, bad)"),
    "floor_divide": ("real_floored({0}, {1})", "floored({0}, {1}, bad)"),
    "where.self": "{0} ? {1} : {2}",
    "masked_fill": "{1} ? {2} : {0}",
    "tanh_backward": "{0} * (1 - {1} * {1})",
    "sigmoid_backward": "{0} * (1 - {1}) * {1}",
    "threshold_backward": "{1} <= {2} ? T(0) : {0}",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
for _name, _text in _FORMULAS.items():
    _real, _integer = (_text, _text) if type(_text) is str else _text
    LOWERINGS[_name] = partial(_pointwise, _real, _integer)
for _name, _text in _COMPARISONS.items():
    LOWERINGS[_name] = partial(_compare, f"{{0}} {_text} {{1}}")
LOWERINGS["isnan"] = partial(_compare, "{0} != {0}")
LOWERINGS["isinf"] = partial(_compare, "fabs(double({0})) == INFINITY")


def _scaled(sign: str, out: View, a: View, b: View, alpha: Any = None) -> str:
    if alpha is None:
        return formula(out, f"{{0}} {sign} {{1}}", a, b)
    return formula(out, f"{{0}} {sign} {{2}} * {{1}}", a, b, alpha)


LOWERINGS["add"], LOWERINGS["sub"] = partial(_scaled, "+"), partial(_scaled, "-")
LOWERINGS["rsub"] = lambda out, a, b, alpha=None: _scaled("-", out, b, a, alpha)
LOWERINGS["bitwise_not"] = lambda out, x: formula(
    out, "!{0}" if x.dtype is torch.bool else "~{0}", x
)


@lowers("div")
def _divide(out: View, a: View, b: View, rounding_mode: str | None = None) -> str:
    true = "over_constant({0}, {1})" if b.is_number else "{0} / {1}"
    texts = {"trunc": ("trunc({0} / {1})", "truncated({0}, {1}, bad)"), None: (true, "")}
    real, integer = (texts | {"floor": _FORMULAS["floor_divide"]})[rounding_mode]
    return _pointwise(real, integer, out, a, b)


@lowers("pow")
def _power(out: View, base: View, exponent: Any) -> str:
    if type(exponent) is not View:
        return formula(out, POWERS[exponent], base)
    return _pointwise("pow({0}, {1})", "power({0}, {1}, bad)", out, base, exponent)


@lowers("clamp")
def _clamp(out: View, x: View, low: Any = None, high: Any = None) -> str:
    text = "{0}" if low is None else "larger({0}, {1})"
    return formula(out, text if high is None else f"smaller({text}, {{2}})", x, low or 0, high or 0)


# ---- Making and moving

lowers("clone _to_copy")(lambda out, x, *_, **__: copy(out, x))
lowers("copy_ fill_ fill full_like")(lambda out, _, value, *__, **___: copy(out, value))
lowers("new_full")(lambda out, _, size, value, **__: copy(out, value))
lowers("zero_ zeros_like new_zeros empty_like new_empty new_empty_strided")(
    lambda out, *_, **__: copy(out, 0)
)
lowers("ones_like new_ones")(lambda out, *_, **__: copy(out, 1))


@lowers("cat")
def _cat(out: View, parts: tuple[View, ...], dim: int = 0) -> str:
    dim, start, lines = dim % len(out.shape), 0, []
    for part in (x for x in parts if math.prod(x.shape)):
        lines.append(copy(out.narrow(dim, start, part.shape[dim]), part))
        start += part.shape[dim]
    return " ".join(lines)


@lowers("stack")
def _stack(out: View, parts: tuple[View, ...], dim: int = 0) -> str:
    dim %= len(out.shape)
    return " ".join(copy(out.narrow(dim, i, 1).without(dim), x) for i, x in enumerate(parts))


@lowers("flip")
def _flip(out: View, x: View, dims: tuple[int, ...]) -> str:
    chosen = [d % len(x.shape) for d in dims] if x.shape else []
    offset = x.offset + sum((x.shape[d] - 1) * x.strides[d] for d in chosen)
    strides = tuple(-n if d in chosen else n for d, n in enumerate(x.strides))
    return copy(out, x._replace(offset=offset, strides=strides))


@lowers("select_backward")
def _select_backward(out: View, grad: View, _: Any, dim: int, index: int) -> str:
    dim %= len(out.shape)
    return copy(out, 0) + copy(out.narrow(dim, index % out.shape[dim], 1).without(dim), grad)


@lowers("slice_backward")
def _slice_backward(out: View, grad: View, _: Any, dim: int, *bounds: int) -> str:
    dim %= len(out.shape)
    kept = range(out.shape[dim])[slice(*bounds)]
    part = out.narrow(dim, kept.start, len(kept))
    strides = tuple(n * kept.step if d == dim else n for d, n in enumerate(out.strides))
    return copy(out, 0) + copy(part._replace(strides=strides), grad)


# ---- Indexing


def _indexed(x: View, indices: dict[int, View], dims: Any, shape: Any, check: str) -> str:
    """`x`'s element over `shape`, by `indices` in their dimensions. `dims` places its others."""
    if any(
        x.shape[d] == 0 or index.dtype in (torch.bool, torch.uint8) for d, index in indices.items()
    ):
        raise Unfusable("a mask selects a number of elements that differs")
    more = "".join(
        f" + {check}({element(index)}, {x.shape[d]}, bad) * {x.strides[d]}"
        for d, index in indices.items()
    )
    rest = functools.reduce(View.without, sorted(indices, reverse=True), x)
    return element(rest.along(dims, shape), more=more)


def _subscripted(x: View, given: tuple[View | None, ...]) -> tuple[str, tuple[int, ...]]:
    """The element of `x[given]`, and the shape of that."""
    indices = {d: index for d, index in enumerate(given) if index is not None}
    common = tuple(torch.broadcast_shapes(*(index.shape for index in indices.values())))
    others = [size for d, size in enumerate(x.shape) if d not in indices]
    # Indices that are side by side leave their dimensions in place. Any others put them first.
    first = min(indices) if max(indices) - min(indices) < len(indices) else 0
    shape, own = (*others[:first], *common, *others[first:]), range(first, first + len(common))
    indices = {d: index.over(common).along(own, shape) for d, index in indices.items()}
    dims = [d for d in range(len(shape)) if d not in own]
    return _indexed(x, indices, dims, shape, "wrapped"), shape


@lowers("index.Tensor")
def _index(out: View, x: View, indices: tuple[View | None, ...]) -> str:
    return loops(out.shape, f"{element(out)} = {_subscripted(x, indices)[0]};")


@lowers("index_put_")
def _index_put(out: View, _: View, indices: Any, values: View, accumulate: bool = False) -> str:
    first = indices[0]
    if len(indices) == 1 and first.dtype is torch.bool and not (values.shape or accumulate):
        return formula(
            out, "{1} ? {2} : {0}", out, first.along(range(len(first.shape)), out.shape), values
        )
    place, shape = _subscripted(out, indices)
    while len(values.shape) > len(shape):
        values = values.without(0)
    return loops(shape, f"{place} {'+=' if accumulate else '='} {element(values.over(shape))};")


def _along(x: View, dim: int, index: View, shape: tuple[int, ...]) -> str:
    if not x.shape:
        raise Unfusable("a tensor with no dimensions is indexed")
    dims = [d for d in range(len(shape)) if d != dim % len(shape)]
    return _indexed(x, {dim % len(shape): index.over(shape)}, dims, shape, "checked")


@lowers("gather")
def _gather(out: View, x: View, dim: int, index: View, **_: Any) -> str:
    return loops(out.shape, f"{element(out)} = {_along(x, dim, index, out.shape)};")


@lowers("index_select")
def _index_select(out: View, x: View, dim: int, index: View) -> str:
    return _gather(out, x, dim, index.along([dim % max(len(x.shape), 1)], out.shape))


def _scatter(sign: str, out: View, x: View, dim: int, index: View, source: View) -> str:
    shape = index.shape or (1,)
    value = element(source.over(shape), out.dtype)
    return copy(out, x) + loops(shape, f"{_along(out, dim, index, shape)} {sign} {value};")


lowers("scatter.src scatter.value")(partial(_scatter, "="))
lowers("scatter_add")(partial(_scatter, "+="))
lowers("embedding")(lambda out, table, ids, *_: _embedding(out, table, ids))


def _embedding(out: View, table: View, ids: View) -> str:
    index = {0: ids.along(range(len(ids.shape)), out.shape)}
    place = _indexed(table, index, [len(ids.shape)], out.shape, "checked")
    return loops(out.shape, f"{element(out)} = {place};")


# ---- Reductions and products


def _reduced_dims(x: View, dim: Any) -> list[int]:
    dims = (dim,) if isinstance(dim, int) else dim or range(len(x.shape))
    return sorted({d % len(x.shape) for d in dims}) if x.shape else []


def _beside(out: View, shape: Any, dims: list[int]) -> View:
    """A reduction's result, over the `shape` that it has reduced."""
    kept = [d for d in range(len(shape)) if d not in dims]
    return out.along(range(len(shape)) if len(out.shape) == len(shape) else kept, shape)


def _total_type(out: View, count: int) -> str:
    """Terms that are added in order lose more than in torch's own sums."""
    return "double" if out.dtype is torch.float32 and count > 64 else C_TYPES[out.dtype]


def _accumulate(out: View, shape: Any, dims: list[int], start: str, step: str, end: str) -> str:
    """The three update, or give, the `total` of type `T`."""
    inner, count = loops(shape, f"total = {step};", dims), math.prod(shape[d] for d in dims)
    is_sum = step.startswith(("total +", "mad(")) and out.dtype.is_floating_point
    if is_sum and sum(shape[d] > 1 for d in dims) == 1 and count > 7:
        inner = f"SUMMING(total) {inner}"
    body = f"using T = {_total_type(out, count)}; T total = {start}; {inner}"
    kept = [d for d in range(len(shape)) if d not in dims]
    return loops(shape, f"{body} {element(_beside(out, shape, dims))} = {end};", kept)


def _reduce(
    start: str, step: str, end: str, out: View, x: View, dim: Any = None, *_: Any, **__: Any
) -> str:
    dims = _reduced_dims(x, dim)
    first = x._replace(strides=tuple(0 if d in dims else n for d, n in enumerate(x.strides)))
    count = math.prod(x.shape[d] for d in dims)
    texts = start.format(element(first)), step.format(element(x, out.dtype)), end.format(count)
    return _accumulate(out, x.shape, dims, *texts)


lowers("sum")(partial(_reduce, "0", "total + {0}", "total"))
lowers("mean")(partial(_reduce, "0", "total + {0}", "total / {0}"))
lowers("prod")(partial(_reduce, "1", "total * {0}", "total"))
lowers("amax max.default")(partial(_reduce, "{0}", "larger<T>(total, {0})", "total"))
lowers("amin min.default")(partial(_reduce, "{0}", "smaller<T>(total, {0})", "total"))
lowers("any.default any.dim")(partial(_reduce, "0", "total || {0}", "total"))
lowers("all.default all.dim")(partial(_reduce, "1", "total && {0}", "total"))
_NORMS = {
    2: ("0", "total + {0} * {0}", "sqrt(total)"),
    1: ("0", "total + magnitude({0})", "total"),
    math.inf: ("0", "larger<T>(total, magnitude({0}))", "total"),
}


@lowers("linalg_vector_norm")
def _norm(out: View, x: View, order: float = 2, dim: Any = None, *_: Any, **__: Any) -> str:
    if order not in _NORMS:
        raise Unfusable(f"it takes a norm of order {order}")
    return _reduce(*_NORMS[order], out, x, dim)


def _extreme(sign: str, value: View | None, out: View, x: View, dim: Any = None, *_: Any) -> str:
    """The place of the first extreme, or of the first NaN, and perhaps its `value`."""
    dims, here = _reduced_dims(x, dim), element(x)
    better = f"n == 0 || (best == best && !({here} {sign}= best))"
    search = loops(x.shape, f"if ({better}) best = {here}, place = n; ++n;", dims)
    body = f"{C_TYPES[x.dtype]} best = 0; Int place = 0, n = 0; {search}"
    for result, name in ((out, "place"), (value, "best")):
        body += f" {element(_beside(result, x.shape, dims))} = {name};" if result else ""
    return loops(x.shape, body, [d for d in range(len(x.shape)) if d not in dims])


LOWERINGS["argmax"], LOWERINGS["argmin"] = (
    partial(_extreme, "<", None),
    partial(_extreme, ">", None),
)
LOWERINGS["max.dim"], LOWERINGS["min.dim"] = partial(_extreme, "<"), partial(_extreme, ">")


def _scan(sign: str, start: int, out: View, x: View, dim: int, **_: Any) -> str:
    dims = _reduced_dims(x, dim)
    inner = loops(x.shape, f"{element(out)} = total {sign}= {element(x, out.dtype)};", dims)
    kind = _total_type(out, math.prod(x.shape[d] for d in dims))
    others = [d for d in range(len(x.shape)) if d not in dims]
    return loops(x.shape, f"{kind} total = {start}; {inner}", others)


LOWERINGS["cumsum"], LOWERINGS["cumprod"] = partial(_scan, "+", 0), partial(_scan, "*", 1)


@lowers("mm bmm mv dot")
def _product(out: View, a: View, b: View) -> str:
    shape, rank = (*out.shape, a.shape[-1]), len(out.shape)
    left = a.along([*range(len(a.shape) - 1), rank], shape)
    right = b.along([*range(len(b.shape) - 2), rank, rank - 1], shape)
    step = f"mad(T({element(left)}), T({element(right)}), total)"
    if not (rank and out.shape[-1] > 3 and max(left.strides[-2], right.strides[-2]) == 1):
        return _accumulate(out, shape, [rank], "0", step, "total")
    # A row of totals at a time, which needs no sum across a vector.
    width, last = out.shape[-1], [rank - 1]
    row = f"row[i{rank - 1}]"
    adds = loops(shape, f"{row} = {step.replace('total', row)};", last)
    body = f"using T = {_total_type(out, shape[-1])}; T row[{width}] = {{}}; "
    body += loops(shape, f"VECTORS {adds}", [rank])
    return loops(shape, body + loops(shape, f"{element(out)} = {row};", last), range(rank - 1))


@lowers("addmm addmv baddbmm")
def _added(out: View, bias: View, a: View, b: View, beta: Any = 1, alpha: Any = 1) -> str:
    text = "({2} == 0 ? T(0) : {2} * {1}) + {3} * {0}"
    return _product(out, a, b) + formula(out, text, out, bias, beta, alpha)


# ---- Random numbers


def _draw(text: str, defaults: tuple[Any, ...], out: View, _: Any, *given: Any, **__: Any) -> str:
    cast = out.dtype if out.dtype.is_floating_point else torch.float64
    return formula(out, text, *given, *defaults[len(given) :], cast=cast)


_UNIFORM = "unless({1} < {0}, {0} + ({1} - {0}) * uniform<T>(draws), bad)"
lowers("rand rand_like uniform_")(partial(_draw, _UNIFORM, (0, 1)))
_NORMAL = "unless({1} < 0, {0} + {1} * normal(draws), bad)"
lowers("randn randn_like normal_")(partial(_draw, _NORMAL, (0, 1)))
_BERNOULLI = "unless(!(0 <= {0} && {0} <= 1), uniform<T>(draws) < {0}, bad)"
lowers("bernoulli_ bernoulli.p")(partial(_draw, _BERNOULLI, (0.5,)))
_EXPONENTIAL = "unless(!({0} > 0), -log1p(-uniform<double>(draws)) / {0}, bad)"
lowers("exponential_")(partial(_draw, _EXPONENTIAL, (1,)))
lowers("bernoulli.default")(lambda out, p, **_: _draw(_BERNOULLI, (), out, None, p))
lowers("normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor")(
    lambda out, *given, **_: _draw(_NORMAL, (0, 1), out, None, *given)
)
lowers("normal.float_float")(lambda out, a, b, *_, **__: _draw(_NORMAL, (), out, None, a, b))


@lowers("randint.low")
def _randint(out: View, low: Any, high: View, *_: Any, **__: Any) -> str:
    text = "{0} + Int(random_bits(draws) % (unless({1} <= {0}, Bits({1} - {0} - 1), bad) + 1))"
    return formula(out, text, low, high, cast=torch.int64)


lowers("randint.default")(lambda out, high, *_, **__: _randint(out, 0, high))


# ---- Where torch has no decomposition, or one into prims


def _variance(x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    total = (x - x.mean(dim, True)).square().sum(dim, keepdim)
    return total / max(x.numel() / total.numel() - (1 if correction is None else correction), 0)


def _by_scatter(scatter: Any, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """torch's decompositions would accept a negative index."""
    source = source.movedim(dim, -1)
    return scatter(
        x, dim, index.long().expand(source.shape).movedim(-1, dim), source.movedim(-1, dim)
    )


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.var.correction: _variance,
    aten.std.correction: lambda *args, **kwargs: _variance(*args, **kwargs).sqrt(),
    aten.index_copy.default: partial(_by_scatter, torch.scatter),
    aten.index_add.default: lambda x, dim, index, source, alpha=1: _by_scatter(
        torch.scatter_add, x, dim, index, source * alpha
    ),
    aten.is_same_size.default: lambda a, b: a.shape == b.shape,
    torch.ops.prims.copy_to.default: aten.copy_.default,
    aten.index_put.default: lambda x, *rest: aten.index_put_.default(x.clone(), *rest),
}
