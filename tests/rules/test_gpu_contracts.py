"""Operators that only a GPU has, given CPU kernels that behave as the real ones do."""

import pytest
import torch
import torch.nn.functional as F
from devices import only_on_the_cpu
from oracles import check_map, jacobian, parameters_of
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from torchext import functional_call, grad, jacfwd, jacrev, jvp, stack_module_state, vmap

pytestmark = [pytest.mark.usefixtures("no_loop"), only_on_the_cpu("a GPU has the real kernels")]
aten = torch.ops.aten


@pytest.fixture
def give():
    with torch.library._scoped_library("aten", "IMPL") as library:
        yield lambda name, kernel: library.impl(name, kernel, "CPU")


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize("name", ["_cudnn_rnn", "miopen_rnn"])
def test_each_row_of_a_jacobian_gets_its_own_reserve(name, give, may_loop):
    def forward(x, weights, stride, buffer, h, *_):
        return x.sin(), h.clone(), x.new_empty(0), x.cos(), weights[0].clone()

    def backward(x, weights, stride, buffer, h, c, y, cotangent, *rest):
        gradient = rest[-2] * cotangent
        rest[-2].zero_()
        return gradient, torch.zeros_like(h), x.new_empty(0), [weights[0] * 0]

    def layer(x):
        state = ([randn(1)], 1, *[None] * (name == "_cudnn_rnn"), randn(1), None)
        sizes = (1, 1, 0, 1) if name == "_cudnn_rnn" else (1, 1, 1)
        return getattr(aten, name)(x, *state, *sizes, False, 0.0, True, False, [], None)[0]

    give(name, lambda x, w, stride, *rest: forward(x, w, stride, None, rest[name == "_cudnn_rnn"]))
    give(f"{name}_backward", backward)
    assert_close(jacrev(layer)(x := randn(3)), x.cos().diag())


def test_an_rnn_does_not_repack_wrappers(monkeypatch):
    members, x = [nn.GRU(3, 4).double() for _ in range(2)], randn(5, 2, 3)
    params, want = stack_module_state(members)[0], torch.stack([m(x)[0] for m in members])

    def run(params):
        return functional_call(members[0], params, (x,))[0]

    own = parameters_of(members[0])
    tangent = jvp(run, (own,), (own,))
    # `flatten_parameters` goes on to read pointers if the weights pass for a GPU's.
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda _: True), raising=False)
    monkeypatch.setattr(torch.backends.cudnn.m, "is_acceptable", lambda _: True)
    assert_close((vmap(run)(params), jvp(run, (own,), (own,))), (want, tangent))


@pytest.mark.parametrize(
    "name", ["cudnn_batch_norm", "miopen_batch_norm", "_batch_norm_with_update"]
)
def test_higher_derivatives_of_batch_norm(name, give):
    def forward(*arguments):
        reserve = [torch.empty(0, dtype=torch.uint8)] * (name == "cudnn_batch_norm")
        return *torch.native_batch_norm(*arguments), *reserve

    def backward(x, cotangent, *rest):
        return aten.native_batch_norm_backward(cotangent, x, *rest[:5], True, rest[5], [True] * 3)

    if not name.startswith("_"):
        give(name, forward)
        give(f"{name}_backward", backward)
    w, x = randn(2), randn(4, 2)

    def fused(x):
        mode = (
            (torch.zeros(2).double(), torch.ones(2).double())
            if name.startswith("_")
            else (None, None, True)
        )
        return getattr(aten, name)(x, w, w, *mode, 0.1, 1e-5)[0].sin().sum()

    def plain(x):
        return ((x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt() * w + w).sin().sum()

    for derive in (lambda f: jacrev(jacrev(jacrev(f))), lambda f: jacrev(jacfwd(f))):
        assert_close(derive(fused)(x), derive(plain)(x))
    if not name.startswith("_"):
        assert_close(vmap(grad(fused))(torch.stack([x, -x]))[0], jacobian(plain)(x))


@pytest.mark.parametrize("name", ["miopen_convolution", "miopen_depthwise_convolution"])
def test_convolutions(name, give):
    give(
        name,
        lambda x, w, b, pad, stride, gap, groups, *_: F.conv2d(x, w, b, stride, pad, gap, groups),
    )
    check_map(
        lambda x, w: getattr(aten, name)(x, w, None, [1, 0], [2, 1], [1, 2], 2, False, False),
        randn(3, 1, 2, 5, 5),
        randn(3, 4, 1, 2, 2),
    )


@pytest.mark.parametrize(("mask_dim", "copies"), [(None, 1), (0, 32)])
def test_a_mask_is_not_copied_for_every_head(mask_dim, copies):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is aten._scaled_dot_product_efficient_attention.default:
                seen.append(args[3].untyped_storage().nbytes())
            return op(*args, **(kwargs or {}))

    def attend(q, mask):
        return aten._scaled_dot_product_efficient_attention(
            q, q, q, mask.expand(1, 12, -1, -1), False
        )[0]

    with FakeTensorMode():
        q = torch.empty(32, 1, 12, 64, 8, device="cuda")
        mask = torch.empty(*[32] * (mask_dim == 0), 64, 64, device="cuda")
        with Watch():
            vmap(attend, (0, mask_dim))(q, mask)
    assert seen == [copies * 64 * 64 * 4]
