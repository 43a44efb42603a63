import collections
import weakref

import pytest
import torch
import torch.nn.functional as F
from devices import without_device
from expecttest import assert_expected_inline
from oracles import check_per_sample, gradient, jacobian, loop, message_of
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

from torchext import grad, grad_and_value, hessian, jacfwd, jacrev, jvp, linearize, vjp, vmap

pytestmark = pytest.mark.usefixtures("no_loop")


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def test_argnums_aux_and_value():
    def func(a, tree, scale=1):
        return (a * tree["b"][0]).sum() * scale, {"a": a + 1, "note": "hi"}

    a, b, unused = randn(3), randn(3), randn(2)
    (da, dtree), (value, aux) = grad_and_value(func, (0, -1), True)(a, {"b": [b, unused]}, scale=2)
    assert_close((da, dtree), (2 * b, {"b": [2 * a, torch.zeros_like(unused)]}))
    assert_close((value, aux["a"]), (2 * a @ b, a + 1))
    assert aux["note"] == "hi" and not value.requires_grad and not aux["a"].requires_grad


def test_one_tensor_in_two_roles():
    x = randn(3)
    assert_close(grad(lambda a, b: (a * b * x).sum(), (0, 1))(x, x), (x * x, x * x))


def test_an_output_that_ignores_the_input():
    w = randn().requires_grad_()
    assert_close(grad(lambda x: w)(randn(2)), torch.zeros(2).double())
    assert_close(jvp(lambda x: w * 2, (randn(2),), (randn(2),))[1], torch.zeros(()).double())
    assert "does not depend" in message_of(jvp, lambda x: w, (w,), (w,), strict=True)


def test_vjp_many_times_and_under_a_later_vmap():
    a, b, seeds = randn(3), randn(3), randn(4, 3)
    output, pull_back, aux = vjp(lambda x, y: ({"p": x * y, "s": x.sin()}, y), a, b, has_aux=True)
    assert_close((output, aux), ({"p": a * b, "s": a.sin()}, b))
    assert_close(
        pull_back({"s": seeds[0], "p": seeds[1]}), (seeds[0] * a.cos() + seeds[1] * b, seeds[1] * a)
    )
    assert_close(vmap(lambda v: pull_back({"p": v, "s": v * 0}))(seeds), (seeds * b, seeds * a))


@pytest.mark.parametrize(
    "transform", [jacrev, jacfwd, lambda *a, **k: jacrev(*a, **k, chunk_size=2)]
)
def test_jacobians_of_containers(transform):
    def func(a, rest):
        return {"y": a @ rest[0], "z": (a.sum() * rest[1],)}, a * 2

    a, b, c = randn(2, 3), randn(3), randn()
    got, aux = transform(func, argnums=(0, 1), has_aux=True)(a, [b, c])
    zeros = torch.zeros(3).double()
    want = {
        "y": (jacobian(lambda m: m @ b)(a), [a, zeros[:2]]),
        "z": ((c.expand(2, 3), [zeros, a.sum()]),),
    }
    assert_close((got, aux), (want, a * 2))


@pytest.mark.parametrize("transform", [jacrev, jacfwd])
def test_jacobians_of_empty_tensors(transform):
    assert transform(lambda x: x.sum().expand(2))(randn(0)).shape == (2, 0)
    assert transform(lambda x: x[:0])(randn(3)).shape == (0, 3)


def test_an_inner_derivative_does_not_mistake_the_outers_variable_for_its_own():
    one = torch.tensor(1.0)

    def forward(f):
        return lambda x: jvp(f, (x,), (one,))[1]

    for outer in (grad, forward):
        for inner in (grad, forward):
            assert outer(lambda x, inner=inner: x * inner(lambda y: x + y)(one))(one) == 1


def test_ordinary_autograd_sees_through_derivatives():
    w, x = randn(3).requires_grad_(), randn(3)
    for first in (
        grad(lambda t: (t * w).sin().sum()),
        lambda t: jacfwd(lambda u: (u * w).sin().sum())(t),
    ):
        assert_close(
            torch.autograd.grad(first(x).sum(), w)[0], (x * w).cos() - x * w * (x * w).sin()
        )
    with forward_ad.dual_level():
        slope = grad(lambda t: t.sin().sum())(forward_ad.make_dual(x, torch.ones_like(x)))
        assert_close(forward_ad.unpack_dual(slope).tangent, -x.sin())


def test_dual_tensors_inside_vmap():
    def push(x, v):
        return forward_ad.unpack_dual(forward_ad.make_dual(x, v).sin()).tangent

    x, v = randn(3), randn(4, 3)
    with forward_ad.dual_level():
        assert_close(vmap(push, (None, 0))(x, v), x.cos() * v)


class TestGradModes:
    def test_no_grad_inside_stops_the_gradient(self):
        def func(x):
            with torch.no_grad():
                square = x * x
            return x * square

        x = randn()
        assert_close((grad(func)(x), grad(grad(func))(x)), (x * x, x * 0))

    @pytest.mark.parametrize("outside", [torch.no_grad, torch.inference_mode])
    def test_a_mode_outside_stops_only_what_is_outside(self, outside):
        w = randn(3).requires_grad_()
        with outside():
            x = randn(2, 3)
            first = vmap(grad(lambda t: (t * w).sin().sum()))(x)
            second = vmap(hessian(lambda t: (t * w).sin().sum()))(x)
        assert not first.requires_grad and not second.requires_grad
        assert_close(first, (x * w.detach()).cos() * w)
        assert_close(second, torch.diag_embed(-(x * w.detach()).sin() * w * w))

    def test_no_grad_between_two_levels(self):
        def middle(x):
            with torch.no_grad():
                slope = grad(torch.sin)(x)
            return slope * x

        x = randn()
        assert_close(grad(middle)(x), x.cos())

    def test_data_and_detach_cut_every_level(self):
        x = randn()
        for cut in (lambda t: t.data, torch.detach, lambda t: (t * 1).detach_()):
            assert_close(grad(grad(lambda t, cut=cut: cut(t) * t * t))(x), 2 * x)


def test_activations_are_freed_during_backward():
    class Marker:
        pass

    markers, alive_at_the_end = [], []

    def pack(tensor):
        marker = Marker()
        markers.append(weakref.ref(marker))
        return marker, tensor.detach()

    def func(x):
        x = x * 1
        x.register_hook(lambda _: alive_at_the_end.append(sum(m() is not None for m in markers)))
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[1]):
            return x.sin().sin().sin().sum()

    grad(func)(randn(3))
    assert (len(markers), alive_at_the_end) == (3, [0])


def test_writes_inside_a_derivative():
    def func(x):
        table = torch.zeros(2, 3, dtype=x.dtype)
        table[0] = x.sin()
        row = table[1]
        row.add_(table[0]).mul_(x)
        return table.square().sum()

    x = randn(3)
    for second in (hessian(func), jacrev(jacrev(func)), jacfwd(jacfwd(func)), jacrev(jacfwd(func))):
        assert_close(second(x), jacobian(gradient(func))(x))


def test_an_output_that_is_a_view_of_a_tensor_written_later():
    def func(x):
        y = x * x
        first, _ = y[0], y.unbind()
        y.mul_(x.sum())
        return first

    x = randn(3)
    assert_close(grad(func)(x), gradient(func)(x))
    assert_close(jacrev(jacrev(func))(x), jacobian(gradient(func))(x))


def test_writes_to_a_tensor_whose_tangent_is_known_to_be_zero():
    def in_place(x):
        return ((x * 2).mul_(2).sin() + (x * 2).add_(1).square() + x.sgn().mul_(x).sin()).sum()

    def plain(x):
        return ((x * 4).sin() + (x * 2 + 1).square() + x.abs().sin()).sum()

    x = randn(3)
    assert_close(jacfwd(jacfwd(in_place))(x), jacobian(gradient(plain))(x))


def test_overwriting_a_saved_view_is_noticed():
    def func(x):
        y = x * 1
        product = y.t() @ x
        y.mul_(2)
        return product.sum()

    assert "modified by an inplace operation" in message_of(grad(func), torch.ones(2, 2))


def test_tangents_follow_their_keys():
    def table(**values):
        return collections.defaultdict(list, {k: torch.tensor(v) for k, v in values.items()})

    primals, tangents = table(a=0.0, b=0.0, c=0.0), table(c=3.0, b=2.0, a=1.0)
    assert jvp(lambda d: d["a"] * 1, (primals,), (tangents,))[1] == 1
    assert vjp(lambda d: d, primals)[1](tangents)[0] == tangents


def test_bad_functions_and_tangents():
    x = torch.ones(2)
    assert_expected_inline(
        message_of(jvp, torch.sin, (x,), (x.long(),)),
        """ValueError: jvp: tangents[0] is an int64 tensor of shape [2], but must be a float32 tensor of shape [2], like primals[0]""",
    )
    assert_expected_inline(
        message_of(vjp(torch.sin, x)[1], x * 1j),
        """ValueError: vjp: cotangents is a complex64 tensor of shape [2], but must be a float32 tensor of shape [2], like output""",
    )
    assert_expected_inline(
        message_of(vjp, x.sin(), x),
        """TypeError: vjp: func must be callable, not Tensor. Write vjp(f, x), and not vjp(f(x), x).""",
    )
    assert_expected_inline(
        message_of(jvp, x.sin(), (x,), (x,)),
        """TypeError: jvp: func must be callable, not Tensor. Write jvp(f, (x,), (v,)), and not jvp(f(x), ...).""",
    )
    assert_expected_inline(
        message_of(jacfwd(lambda a, b: b), {}, x),
        """ValueError: jacfwd: the arguments at argnums=0 hold no tensor""",
    )


def test_overwriting_a_saved_tensor_is_noticed():
    outside = torch.ones(3)

    def func(x):
        y = x * outside
        outside.add_(1)
        return y.sum()

    assert "modified by an inplace operation" in message_of(grad(func), torch.ones(3))


@pytest.mark.parametrize(
    "transform", [jacrev, jacfwd, lambda net: grad(lambda x: net(x).sin().sum())]
)
def test_batch_norm_updates_its_statistics_once(transform):
    net, twin, x = nn.BatchNorm1d(2).double(), nn.BatchNorm1d(2).double(), randn(4, 2)
    transform(net)(x)
    twin(x)
    assert_close(net.state_dict(), twin.state_dict())


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_a_constant_sparse_matrix(convert):
    dense, x = randn(3, 3).triu(), randn(3, 2)
    want = gradient(lambda t: (dense @ t).cos().sum())(x)
    sparse = convert(dense)
    assert_close(grad(lambda t: (sparse @ t).cos().sum())(x), want)
    assert_close(grad(lambda t: (convert(dense) @ t).cos().sum())(x), want)


def test_values_can_be_read_under_a_derivative(capsys):
    def func(x):
        print(x.detach())
        assert x.detach().cpu().numpy().tolist() == x.tolist() == [1.0, 2.0]
        return x.sum() * x[1].item()

    assert_close(grad(func)(torch.tensor([1.0, 2.0])), torch.full((2,), 2.0))
    assert without_device(capsys.readouterr().out) == "tensor([1., 2.])\n"


def test_per_sample_gradients_of_an_mlp_and_a_cnn():
    mlp = nn.Sequential(nn.Flatten(), nn.Linear(32, 5), nn.LayerNorm(5), nn.GELU(), nn.Linear(5, 3))
    cnn = nn.Sequential(
        *(
            nn.Conv2d(2, 4, 3, padding=1),
            nn.GroupNorm(2, 4),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
        ),
        *(nn.Conv2d(4, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    )
    for net in (mlp.double(), cnn.double()):
        check_per_sample(
            net,
            lambda call, x, y: F.cross_entropy(call(x[None]), y[None]),
            randn(5, 2, 4, 4),
            torch.randint(3, (5,)),
        )


def attention(x):
    return F.scaled_dot_product_attention(
        x.view(1, 1, 2, 2), x.view(1, 1, 2, 2).cos(), x.view(1, 1, 2, 2)
    )


def plain_attention(x):
    m = x.view(2, 2)
    return ((m @ m.cos().T / 2**0.5).softmax(-1) @ m).view(1, 1, 2, 2)


def standardized(x):
    return (x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt()


# Each with the same thing written from operators whose derivatives are beyond doubt.
TRICKY = {
    "layer_norm": (lambda x: F.layer_norm(x, (4,)), standardized),
    "batch_norm": (
        lambda x: F.batch_norm(x[:, None], None, None, training=True)[:, 0],
        standardized,
    ),
    "attention": (attention, plain_attention),
    "slogdet": (
        lambda x: x.view(2, 2).slogdet()[1],
        lambda x: (x[0] * x[3] - x[1] * x[2]).abs().log(),
    ),
    "silu": (F.silu, lambda x: x * x.sigmoid()),
}


@pytest.mark.parametrize(("func", "plain"), TRICKY.values(), ids=TRICKY)
def test_three_orders_of_derivatives(func, plain):
    x = randn(4)
    want = jacobian(jacobian(jacobian(lambda t: plain(t).sin().sum())))(x)
    for a, b, c in [
        (jacrev,) * 3,
        (jacfwd,) * 3,
        (jacrev, jacfwd, jacrev),
        (jacfwd, jacrev, jacrev),
    ]:
        assert_close(a(b(c(lambda t: func(t).sin().sum())))(x), want)


@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.parametrize("rank_lost", [0, 1, 2])
def test_the_hessian_of_det_at_identity_and_singular_matrices(size, rank_lost):
    def expansion(m):
        if len(m) == 1:
            return m[0, 0]
        minors = (torch.cat([m[1:, :j], m[1:, j + 1 :]], 1) for j in range(len(m)))
        return sum((-1) ** j * m[0, j] * expansion(minor) for j, minor in enumerate(minors))

    a, v = torch.diag((torch.arange(size) >= rank_lost).double()), randn(size, size)
    want = gradient(lambda m: (gradient(expansion)(m) * v).sum())(a)
    assert_close((hessian(torch.linalg.det)(a) * v).sum((2, 3)), want)


def test_an_lstm_has_tangents():
    net, x = nn.LSTM(2, 2), torch.randn(3, 2)
    with torch.backends.mkldnn.flags(enabled=False):
        want = jacobian(lambda t: net(t)[0])(x)
    assert_close(jacfwd(lambda t: net(t)[0])(x), want)


def test_vmap_of_hessian():
    net, x = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)).double(), randn(3, 2)
    assert_close(
        vmap(hessian(lambda p: net(p)[0]))(x), loop(jacobian(gradient(lambda p: net(p)[0])))(x)
    )


def test_errors_name_the_argument():
    def loss(params, x):
        return x

    x = torch.ones(2)
    assert_expected_inline(
        message_of(grad(loss), {"steps": torch.tensor(1)}, x),
        """TypeError: grad: params['steps'] is an int64 tensor of shape [], but only floating-point and complex tensors have derivatives. Convert it, or pass it in an argument that is not differentiated.""",
    )
    assert_expected_inline(
        message_of(grad(loss), x, x),
        """TypeError: grad: func must return one real number, as a floating-point tensor with no dimensions, but its output is a float32 tensor of shape [2]. Reduce it with .sum(), return extras with has_aux=True, or use jacrev or vjp.""",
    )
    assert_expected_inline(
        message_of(grad(loss, has_aux=True), x, x),
        """TypeError: grad: with has_aux=True, func must return a pair (output, aux), but its result is a float32 tensor of shape [2]""",
    )
    assert_expected_inline(
        message_of(grad(loss, 2), x, x),
        """ValueError: grad: argnums=2 is out of range for a call with 2 positional arguments. Pass what is to be differentiated by position.""",
    )
    assert_expected_inline(
        message_of(grad(loss, (0, -2)), x, x),
        """ValueError: grad: argnums=(0, -2) names an argument twice""",
    )
    assert_expected_inline(
        message_of(grad, loss, [0]),
        """TypeError: grad: argnums must be an int or a non-empty tuple of ints, not [0]""",
    )
    assert_expected_inline(
        message_of(vjp(torch.sin, x)[1], x[:1]),
        """ValueError: vjp: cotangents is a float32 tensor of shape [1], but must be a float32 tensor of shape [2], like output""",
    )
    assert_expected_inline(
        message_of(vjp, lambda t: (t, t.argmax()), x),
        """TypeError: vjp: output[1] is an int64 tensor of shape [], but only floating-point and complex tensors have derivatives. Return it beside the output, with has_aux=True.""",
    )
    assert_expected_inline(
        message_of(jvp, torch.sin, x, x),
        """TypeError: jvp: primals must be a non-empty tuple of func's arguments: jvp(func, (x,), (v,))""",
    )
    assert_expected_inline(
        message_of(jvp, torch.add, (x, x), (x,)),
        """ValueError: jvp: tangents must have the structure of the primals. Expected tangents[0], tangents[1], but got tangents[0].""",
    )
    assert_expected_inline(
        message_of(jacrev(torch.sin), x * 1j),
        """TypeError: jacrev: args[0] is complex, and a complex function has no single Jacobian. Use torch.view_as_real, or vjp and jvp.""",
    )


def test_the_callers_tensors_are_not_the_derivatives():
    one = torch.ones(1)
    assert jvp(lambda a, b: a.mul_(2) + b, (one * 1, one * 1), (one, one))[1] == 3 and one == 1
    output, pull_back = vjp(torch.exp, torch.zeros(1))
    output.mul_(2)
    assert pull_back(one) == (1,)


def test_linearize():
    runs = []

    def func(x, p):
        runs.append(1)
        y = (p["w"] @ x).sin()
        return {"y": y if y.sum() > 0 else -y, "constant": torch.ones(2, dtype=x.dtype)}

    primals, xs, ws = (randn(3), {"w": randn(4, 3)}), randn(5, 3), {"w": randn(5, 4, 3)}
    want = func(*primals), loop(lambda *tangents: jvp(func, primals, tangents)[1])(xs, ws)
    runs.clear()
    output, push = linearize(func, *primals)
    primals[0].zero_()
    assert_close((output, vmap(push)(xs, ws)), want)
    assert len(runs) == 1


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_linearize_has_derivatives_by_the_primal_and_the_tangent(dtype):
    def func(x):
        return x.sin() * x.conj().sum()

    def pushed(x, tangent):
        return linearize(func, x)[1](tangent)

    x, tangent = (torch.randn(3, dtype=dtype, requires_grad=True) for _ in range(2))
    assert_close(pushed(x, tangent), jvp(func, (x,), (tangent,))[1])
    assert torch.autograd.gradcheck(pushed, (x, tangent))
    if not dtype.is_complex:
        want = jacobian(lambda x: jvp(func, (x,), (tangent,))[1])(x)
        assert_close(vmap(jacrev(pushed), (0, None))(x[None], tangent)[0], want)


def test_linearize_keeps_its_draws():
    output, push = linearize(F.dropout, x := torch.ones(50))
    assert_close((push(x), push(2 * x)), (output, 2 * output))


def test_linearize_refuses_a_backward_that_it_cannot_transpose():
    class Opaque(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, g: g * 2))

    class Plain(Opaque):
        backward = staticmethod(lambda ctx, g: g * 3)

    x = randn(3)
    assert_close(vmap(lambda x: linearize(Plain.apply, x)[1](x))(x), 3 * x)
    for func in (Opaque.apply, lambda x: Opaque.apply(x).sin() + x):
        for around in (lambda f: f, vmap):
            with pytest.raises(NotImplementedError, match="cannot be transposed"):
                around(lambda x, func=func: linearize(func, x)[0])(x)
    assert "tangents" in message_of(linearize(torch.sin, randn(3))[1], randn(4))
