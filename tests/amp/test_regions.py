# expecttest keeps each message on one line.
import contextlib
import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from amp.explicit import BF16, FP16, FP32, HAS_TRIPWIRE, assert_same, gradients, in_thread, linear
from devices import BACKEND, DEVICE, OTHER_DEVICE
from expecttest import assert_expected_inline
from oracles import gradient, loop, parameters_of
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torchext
from torchext import autocast
from torchext.amp import Policy, bind, keep_float32


def state():
    return (
        [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")],
        torch.is_autocast_cache_enabled(),
        str(torch._C._dispatch_tls_local_include_set()),
        str(torch._C._dispatch_tls_local_exclude_set()),
    )


def test_nesting(layer, x):
    def check(dtype):
        assert_same(layer(x), linear(layer, x, dtype))
        assert torch.is_autocast_enabled(DEVICE) == (dtype != FP32)

    with autocast(DEVICE, FP16):
        for inner, dtype in [
            (autocast(DEVICE), FP16),
            (autocast(DEVICE, BF16), BF16),
            (autocast(DEVICE, enabled=False), FP32),
            (autocast(OTHER_DEVICE, BF16), FP16),
            (autocast(OTHER_DEVICE, enabled=False), FP16),
            (torch.autocast(DEVICE, enabled=False), FP32),
            (torch.autocast(DEVICE, BF16), BF16),
        ]:
            with inner:
                check(dtype)
            check(FP16)
    with autocast(OTHER_DEVICE):
        check(FP32)
    with autocast("cuda"), autocast("cpu"):
        assert [*map(torch.get_autocast_dtype, ("cuda", "cpu"))] == [FP16, BF16]
    with torch.autocast(DEVICE, BF16), autocast(DEVICE, enabled=False):
        check(FP32)


def test_one_object_is_reentrant_and_restores_after_an_exception(layer, x):
    before = state()
    region = autocast(DEVICE, FP16, cache_enabled=False)

    @region
    def dive(depth):
        assert layer(x).dtype == FP16
        if depth == 0:
            raise KeyError
        with region:
            dive(depth - 1)

    with pytest.raises(KeyError):
        dive(2)
    assert state() == before


def test_a_region_belongs_to_its_thread(layer, x):
    region = autocast(DEVICE, BF16, policy=Policy().move("tanh", "lower_precision"))
    with region:
        assert in_thread(lambda: layer(x).dtype) == FP32
        assert in_thread(autocast(DEVICE, BF16)(lambda: x.tanh().dtype)) == FP32
        assert in_thread(region(lambda: x.tanh().dtype)) == BF16
        with pytest.raises(RuntimeError, match="not entered on this thread"):
            in_thread(lambda: region.__exit__(None, None, None))
        assert x.tanh().dtype == BF16


def test_bad_arguments():
    messages = []
    for args, kwargs in [
        (["hpu"], {}),
        ([torch.device("cpu")], {}),
        (["cpu", torch.float64], {}),
        (["cpu", "bfloat16"], {}),
        (["cpu"], {"enabled": "yes"}),
        (["cpu"], {"cache_enabled": 0}),
        (["cpu"], {"policy": {}}),
    ]:
        with pytest.raises((ValueError, TypeError)) as caught:
            autocast(*args, **kwargs)
        messages.append(str(caught.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
autocast: device_type must be one of "cpu", "cuda", "xpu", "mps", not 'hpu'
autocast: device_type must be one of "cpu", "cuda", "xpu", "mps", not device(type='cpu')
autocast: dtype must be torch.bfloat16, torch.float16 or torch.float32, not torch.float64. To cast nothing, pass enabled=False.
autocast: dtype must be torch.bfloat16, torch.float16 or torch.float32, not 'bfloat16'. To cast nothing, pass enabled=False.
autocast: enabled must be True or False, not 'yes'
autocast: cache_enabled must be True, False or None, not 0
autocast: policy must be a torchext.amp.Policy, not {}""",
    )


@pytest.mark.filterwarnings("ignore:Dynamo")
@pytest.mark.parametrize("region_inside", [True, False])
def test_compile(layer, x, region_inside):
    head = keep_float32(nn.Linear(6, 2))
    want = head(linear(layer, x).float())

    def model(x):
        with autocast(DEVICE, BF16) if region_inside else contextlib.nullcontext():
            return head(layer(x))

    torch.compiler.reset()
    with contextlib.nullcontext() if region_inside else autocast(DEVICE, BF16):
        assert_same(torch.compile(model, backend="aot_eager")(x), want)
    assert not torch.is_autocast_enabled(DEVICE)


# ---- Backward


@pytest.mark.parametrize("way", ["keep_float32", "policy", "disabled", "solve"])
def test_backward_inside_a_region_keeps_the_forwards_precision(layer, x, way):
    def solve(x):
        return torch.linalg.solve(layer.weight, x.t())

    function = solve if way == "solve" else layer
    want = gradients(function(x), [layer.weight])
    if way == "keep_float32":
        keep_float32(layer)
    with autocast(
        DEVICE, BF16, policy=Policy().move("linear", "float32") if way == "policy" else None
    ):
        with autocast(DEVICE, BF16, enabled=way != "disabled"):
            y = function(x)
        assert_same(gradients(y, [layer.weight]), want)


SELECTIVE = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])


@pytest.mark.parametrize("backward_inside", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": SELECTIVE},
    ],
    ids=["reentrant", "non-reentrant", "selective"],
)
def test_checkpoints_that_share_a_warm_weight(layer, x, options, backward_inside):
    x.requires_grad_()
    explicit = linear(layer, linear(layer, x, FP16).sigmoid(), FP16).sigmoid()
    want = gradients(explicit, [x, layer.weight])
    with contextlib.ExitStack() as region:
        region.enter_context(autocast(DEVICE, FP16))
        layer(x), layer(x)
        y = x
        for _ in range(2):
            y = checkpoint(lambda t: layer(t).sigmoid(), y, **options)
        if not backward_inside:
            region.close()
        y.float().sin().sum().backward()
    assert_same((x.grad, layer.weight.grad), want)


@pytest.mark.parametrize("backward_inside", [True, False])
@pytest.mark.parametrize("cast_inputs", [None, FP32])
def test_custom_fwd_and_bwd(x, cast_inputs, backward_inside):
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type=DEVICE, cast_inputs=cast_inputs)
        def forward(ctx, t):
            seen.append((t @ t.t()).dtype)
            return t.clone()

        @staticmethod
        @torch.amp.custom_bwd(device_type=DEVICE)
        def backward(ctx, grad):
            seen.append((x @ x.t()).dtype)
            return grad

    with contextlib.ExitStack() as region:
        region.enter_context(autocast(DEVICE, FP16))
        y = Probe.apply(x.to(FP16).requires_grad_())
        if not backward_inside:
            region.close()
        y.sum().backward()
    assert seen == [cast_inputs or FP16] * 2


def test_register_autocast_is_honoured(lib, x):
    lib.define("halve(Tensor x) -> Tensor")
    lib.impl("halve", lambda x: x / 2, BACKEND)
    torch.library.register_autocast("amp_test::halve", DEVICE, FP16, lib=lib)
    with autocast(DEVICE, BF16):
        got = torch.ops.amp_test.halve(x)
    assert_same(got, x.to(FP16) / 2)


def test_another_autocast_kernel_does_not_get_torchs_cache(lib, x):
    lib.define("ask(Tensor x) -> bool")
    lib.impl("ask", lambda x: torch.is_autocast_cache_enabled(), f"Autocast{BACKEND}")
    with autocast(DEVICE, BF16):
        assert not torch.ops.amp_test.ask(x)
        assert torch.is_autocast_cache_enabled()


def test_grad_scaler_skips_overflowing_steps_and_takes_the_rest(layer, x):
    def train(module, forward):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**18)
        for _ in range(8):
            optimizer.zero_grad()
            scaler.scale(forward().float().square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale()

    x = 4 * x
    start, twin = layer.weight.clone(), copy.deepcopy(layer)
    want = train(twin, lambda: linear(twin, x, FP16))
    with autocast(DEVICE, FP16):
        assert train(layer, lambda: layer(x)) == want < 2.0**18
    assert_same(layer.state_dict(), twin.state_dict())
    assert not torch.equal(layer.weight, start)


# ---- Modules that read the switches

# Their inner precision is torch's choice, so they are held to float32 within a few roundings.
ROUNDINGS = {BF16: 4e-2, FP16: 5e-3}


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("given", ["float32", "low", "packed"])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(kind, given, dtype):
    rnn = kind(4, 5, num_layers=2, bidirectional=True)
    x = torch.randn(3, 2, 4).to(dtype)

    def run(x):
        return rnn(pack_padded_sequence(x, [3, 2]))[0].data if given == "packed" else rnn(x)[0]

    want = run(x.float())
    with autocast(DEVICE, dtype):
        got = run(x.float() if given == "float32" else x)
    assert_close(got.float(), want, rtol=0, atol=ROUNDINGS[dtype])
    assert not torch.equal(got.float(), want)
    weights = list(rnn.parameters())
    tolerance = dict.fromkeys(["rtol", "atol"], 2 * ROUNDINGS[dtype])
    assert_close(gradients(got, weights), gradients(want, weights), **tolerance)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_lstm(reentrant):
    rnn, x = nn.LSTM(4, 4), torch.randn(3, 2, 4, requires_grad=True)
    low = copy.deepcopy(rnn).to(BF16)
    (want,) = gradients(low(x.to(BF16))[0], [x])
    with autocast(DEVICE, BF16):
        y = checkpoint(bind(lambda t: rnn(t)[0]), x, use_reentrant=reentrant)
    y.float().sin().sum().backward()
    assert_same(x.grad, want)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("low_input", [True, False])
@pytest.mark.parametrize("kind", ["attention", "layer", "padded encoder"])
def test_attention_fast_paths(kind, low_input, dtype):
    block = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True).eval()
    encoder = nn.TransformerEncoder(block, 2).eval()
    padding = torch.tensor([[False, False, False], [False, False, True]])
    run = {
        "attention": lambda x: block.self_attn(x, x, x)[0],
        "layer": block,
        "padded encoder": lambda x: encoder(x, src_key_padding_mask=padding)[~padding],
    }[kind]
    x = torch.randn(2, 3, 8).to(dtype)
    with torch.no_grad():
        want = run(x.float())
        with autocast(DEVICE, dtype):
            got = run(x if low_input else x.float())
    assert_close(got.float(), want, rtol=0, atol=2 * ROUNDINGS[dtype])
    assert not torch.equal(got.float(), want)


def test_scaled_dot_product_attention():
    q, k, v, mask = torch.randn(4, 1, 2, 4, 4)
    with autocast(DEVICE, BF16):
        got = F.scaled_dot_product_attention(q, k, v, mask)
    assert_same(got, F.scaled_dot_product_attention(*(t.to(BF16) for t in (q, k, v, mask))))


# ---- Transforms


def both_orders(transform, function):
    region = autocast(DEVICE, BF16)
    return [region(transform(function)), transform(region(function))]


def whole_numbers(*shape):
    """Small enough that bfloat16 sums them exactly, in whatever order."""
    return torch.randint(-2, 3, shape).float()


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(4,), (3, 4), (3,)]),
        (torch.matmul, [(2, 4), (4,)]),
        (F.conv1d, [(1, 2, 4), (3, 2, 2)]),
        (lambda a, b: F.mse_loss(a @ b, b), [(4, 4), (4, 4)]),
        (lambda a, b: torch.cat([a @ b, b]), [(4, 4), (4, 4)]),
    ],
    ids=["linear", "matmul", "conv1d", "mse_loss", "cat"],
)
@pytest.mark.parametrize("all_mapped", [True, False])
def test_vmap_in_either_order_is_the_loop(function, shapes, all_mapped):
    dims = tuple(0 if all_mapped or i == 0 else None for i in range(len(shapes)))
    args = [whole_numbers(*([3] if d == 0 else []), *shape) for d, shape in zip(dims, shapes)]
    with torch.autocast(DEVICE, BF16):
        rows = [function(*(a[i] if d == 0 else a for a, d in zip(args, dims))) for i in range(3)]
    for mapped in both_orders(lambda f: torchext.vmap(f, dims), function):
        assert_same(mapped(*args), torch.stack(rows))


def test_derivatives_in_either_order_are_those_of_explicit_casts():
    w, rows, tangent = whole_numbers(3, 4), whole_numbers(5, 4), whole_numbers(3, 4)
    head = keep_float32(nn.Linear(3, 1))

    def loss(w, row):
        return head(F.linear(row, w)).sum()

    def explicit(w, row):
        return head(F.linear(row.to(BF16), w.to(BF16)).float()).sum()

    w_leaf = w.clone().requires_grad_()
    want = torch.stack([torch.autograd.grad(explicit(w_leaf, row), w_leaf)[0] for row in rows])
    for each in both_orders(torchext.grad, loss):
        assert_same(each(w, rows[0]), want[0])
    for each in both_orders(lambda f: torchext.vmap(torchext.grad(f), (None, 0)), loss):
        assert_same(each(w, rows), want)
    for forward in both_orders(
        lambda f: lambda: torchext.jvp(f, (w,), (tangent,))[1], lambda w: F.linear(rows, w)
    ):
        assert_same(forward(), F.linear(rows.to(BF16), tangent.to(BF16)))


def test_backward_after_vmap_reaches_a_cached_weight():
    w, rows = whole_numbers(3, 4).requires_grad_(), whole_numbers(5, 4)
    with autocast(DEVICE, BF16):
        total = sum(torchext.vmap(lambda row: F.linear(row, w))(rows).sum() for _ in range(3))
    total.backward()
    assert_same(w.grad, 3 * rows.sum(0).expand(3, 4))
    assert (torchext.amp.cache_info().hits > 0) == HAS_TRIPWIRE


@pytest.mark.parametrize(
    "make",
    [lambda: nn.Linear(3, 2), lambda: nn.Linear(3, 1 << 16), lambda: nn.LSTM(3, 2)],
    ids=["linear", "large linear", "lstm"],
)
def test_a_derivative_in_a_region_keeps_a_float32_forwards_precision(make):
    model, x = torchext.amp.keep_float32(make()), torch.randn(2, 1, 3)

    def loss(params, x):
        output = torchext.functional_call(model, params, (x,))
        return (output[0] if isinstance(output, tuple) else output).sin().sum()

    expected = loop(gradient(loss), (None, 0))(parameters_of(model), x)
    with torchext.autocast(DEVICE, BF16):
        got = torchext.vmap(torchext.grad(loss), (None, 0))(parameters_of(model), x)
    torch.testing.assert_close(got, expected)


def test_arguments_that_torch_takes():
    x = torch.ones(2, 2)
    with autocast(f"{DEVICE}:0", BF16):
        assert (x @ x).dtype == BF16
        with autocast("hpu", enabled=False):
            assert (x @ x).dtype == BF16
        with autocast(DEVICE, FP32):
            assert (x @ x).dtype == FP32
    with FakeTensorMode(), autocast("cuda:1", FP32):
        half = torch.empty(2, 2, dtype=FP16, device="cuda")
        assert (half @ half).dtype == FP32
