import concurrent.futures
import contextlib
import copy
import ctypes
import operator
import os
import sys
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from amp.explicit import BF16, FP16, FP32, HAS_TRIPWIRE, assert_same, gradients, in_thread, linear
from device_threads import as_on_a_gpu
from devices import BACKEND, DEVICE, IS_SIMULATED, only_on_the_cpu, shares_with_numpy
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.two_tensor import TwoTensor

import torchext
from torchext import autocast
from torchext.amp import Policy, cache_info, clear_cache

GRAD_MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]

needs_tripwire = pytest.mark.skipif(
    not HAS_TRIPWIRE,
    reason="this torch cannot tell when a storage gives out a mutable pointer",
)


def warm(layer, x):
    """Until the cache holds the weights, if it keeps any with this torch."""
    layer(x), layer(x)
    assert cache_info().bytes >= 2 * layer.weight.numel() * HAS_TRIPWIRE


@pytest.mark.parametrize("mode", GRAD_MODES)
@pytest.mark.parametrize("trainable", [True, False])
@needs_tripwire
def test_weights_are_reused_until_the_outermost_region_ends(layer, x, trainable, mode):
    layer.requires_grad_(trainable)
    x = x.to(BF16)
    with mode(), autocast(DEVICE, enabled=False):
        with autocast(DEVICE, BF16):
            with autocast(DEVICE, BF16):
                warm(layer, x)
            before = cache_info()
            assert_same(layer(x), linear(layer, x))
            assert cache_info() == (before.hits + 2, before.misses, 2 * (36 + 6))
        assert cache_info().bytes == 0


@needs_tripwire
def test_weights_made_in_inference_mode(x):
    with torch.inference_mode(), autocast(DEVICE, BF16):
        layer = nn.Linear(6, 6)
        warm(layer, x)
        layer.weight.mul_(2)
        assert_same(layer(x), linear(layer, x))


def test_cache_can_be_turned_off(layer, x):
    with autocast(DEVICE, BF16, cache_enabled=False), autocast(DEVICE, BF16):
        layer(x), layer(x)
        assert cache_info() == (0, 0, 0)


# ---- Writes


def step_with(kind, **options):
    def write(layer):
        for parameter in layer.parameters():
            parameter.grad = torch.ones_like(parameter)
        kind(layer.parameters(), lr=0.25, **options).step()

    return write


def refill_storage(layer):
    if IS_SIMULATED:
        pytest.skip("the simulated device cannot resize a storage")
    storage = layer.weight.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    storage.resize_(size)
    layer.weight.data.normal_()


def write_in_a_disabled_region(layer):
    with autocast(DEVICE, enabled=False), torch.autocast(DEVICE, enabled=False):
        layer.weight.data.add_(1)


def write_in_backward(layer):
    trigger = torch.ones((), requires_grad=True)
    trigger.register_post_accumulate_grad_hook(lambda _: (layer.weight.data.add_(1), None)[1])
    trigger.backward()


WRITES = {
    "in place": lambda m: m.weight.detach().mul_(3),
    "data": lambda m: m.weight.data.add_(1),
    "view of data": lambda m: m.weight.data[2].zero_(),
    "index": lambda m: m.weight.data.__setitem__(torch.tensor([1]), 5.0),
    "out": lambda m: torch.neg(m.weight.data, out=m.weight.data),
    "foreach": lambda m: torch._foreach_add_([m.weight.data, m.bias.data], 1),
    "storage": lambda m: m.weight.untyped_storage().fill_(0),
    "refilled storage": refill_storage,
    "rebound": lambda m: setattr(m.weight, "data", m.weight.data + 1),
    "rebound to its transpose": lambda m: setattr(m.weight, "data", m.weight.data.t()),
    "swapped": lambda m: torch.utils.swap_tensors(m.weight, nn.Parameter(m.weight.detach() + 1)),
    "sgd": step_with(torch.optim.SGD),
    "foreach adam": step_with(torch.optim.Adam, foreach=True),
    "fused adamw": step_with(torch.optim.AdamW, fused=True),
    "fused sgd": step_with(torch.optim.SGD, fused=True),
    "fused adagrad": step_with(torch.optim.Adagrad, fused=True),
    "load": lambda m: m.load_state_dict(nn.Linear(6, 6).state_dict()),
    "load and assign": lambda m: m.load_state_dict(nn.Linear(6, 6).state_dict(), assign=True),
    "running statistics": lambda m: F.batch_norm(
        torch.randn(4, 6) + 9, m.bias.data, torch.ones(6), training=True
    ),
    "under vmap": lambda m: torchext.vmap(lambda row: row.add_(1))(m.weight.data),
    "through a subclass": lambda m: TwoTensor(m.weight.data, torch.ones(6, 6)).add_(1),
    "in a disabled region": write_in_a_disabled_region,
    "in backward": write_in_backward,
    "other thread": lambda m: in_thread(lambda: m.weight.detach().add_(1)),
    "other thread's region": lambda m: in_thread(
        autocast(DEVICE, BF16)(lambda: m.weight.data.add_(1))
    ),
}


@pytest.mark.parametrize("write", WRITES)
def test_never_stale(layer, x, write):
    old = linear(layer, x).detach()
    with autocast(DEVICE, BF16):
        warm(layer, x)
        WRITES[write](layer)
        got = layer(x)
    assert_same(got, linear(layer, x))
    assert not torch.equal(got, old)


@shares_with_numpy
def test_write_that_fails_half_way(lib, layer, x):
    def kernel(t):
        t.numpy()[:] = 1
        raise KeyError

    lib.define("spoil(Tensor(a!) t) -> ()")
    lib.impl("spoil", kernel, BACKEND)
    with autocast(DEVICE, BF16):
        warm(layer, x)
        with pytest.raises(KeyError):
            torch.ops.amp_test.spoil(layer.weight.data)
        assert_same(layer(x), linear(layer, x))


@needs_tripwire
def test_a_pointer_taken_before_the_first_cast_needs_clear_cache(layer, x):
    pointer = layer.weight.data_ptr()
    with autocast(DEVICE, BF16):
        warm(layer, x)
        ctypes.memset(pointer, 0, layer.weight.nbytes)
        assert not torch.equal(layer(x), linear(layer, x))
        clear_cache()
        assert cache_info() == (0, 0, 0)
        assert_same(layer(x), linear(layer, x))


def lent_to_numpy():
    tensor = torch.zeros(6, 6)
    return tensor, tensor.numpy()


def borrowed(convert):
    array = np.zeros((6, 6), np.float32)
    return convert(array), array


def shared_between_processes():
    tensor = torch.zeros(6, 6).share_memory_()
    # What another process does, unseen by this one.
    return tensor, np.from_dlpack(tensor)


@pytest.mark.parametrize("mode", GRAD_MODES)
@pytest.mark.parametrize(
    "make",
    [
        lent_to_numpy,
        lambda: borrowed(torch.from_numpy),
        lambda: borrowed(torch.from_dlpack),
        shared_between_processes,
    ],
    ids=["numpy", "from_numpy", "from_dlpack", "shared"],
)
@shares_with_numpy
def test_memory_that_others_refill_is_not_cached(layer, make, mode):
    x, array = make()
    with mode(), autocast(DEVICE, BF16):
        for step in range(4):
            array[:] = step
            assert_same(layer(x), linear(layer, x))
        assert cache_info().bytes == 2 * (36 + 6) * HAS_TRIPWIRE


@needs_tripwire
@pytest.mark.parametrize("lend", [torch.Tensor.numpy, np.from_dlpack])
@shares_with_numpy
def test_memory_that_is_lent_after_its_first_cast(layer, x, lend):
    with autocast(DEVICE, BF16):
        warm(layer, x)
        array = lend(layer.weight.detach())
        for step in range(4):
            array[:] = step
            assert_same(layer(x), linear(layer, x))


class Address:
    """An array on a tensor's memory, which only a DLPack capsule keeps."""

    def __init__(self, tensor):
        self.capsule, self.span = torch.utils.dlpack.to_dlpack(tensor), tensor.nbytes
        self.pointer = tensor.data_ptr()

    def fill(self, value):
        ctypes.memset(self.pointer, value, self.span)


EXPORTS = {
    "detached": lambda w: np.from_dlpack(w.detach()),
    "a row": lambda w: np.from_dlpack(w.data[1]),
    "frozen": lambda w: np.from_dlpack(w.requires_grad_(False)),
    "capsule": Address,
}
USES = {
    "weight": F.linear,
    "transposed": lambda x, w: x @ w.T,
    "self": lambda x, w: w @ x.T,
}


@pytest.mark.parametrize("mode", GRAD_MODES)
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("export", EXPORTS)
@shares_with_numpy
def test_memory_that_was_exported_before_its_first_cast(layer, x, export, use, mode):
    array, results = EXPORTS[export](layer.weight), []
    with mode(), autocast(DEVICE, BF16):
        for step in range(60, 64):
            results += [USES[use](x.requires_grad_(), layer.weight) for _ in range(2)]
            array.fill(step)
            got = USES[use](x, layer.weight)
            assert_same(got, USES[use](x.to(BF16), layer.weight.to(BF16)))
            assert not torch.equal(got, results[-1])


def test_uses_of_a_weight_that_has_an_alias_still_save_one_copy(layer, x):
    state = layer.state_dict()
    with autocast(DEVICE, BF16):
        outputs = [layer(x.requires_grad_()) for _ in range(4)]
    assert len({y.grad_fn._saved_mat2.data_ptr() for y in outputs}) == 1
    assert state["weight"].data_ptr() == layer.weight.data_ptr()


@needs_tripwire
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("transform", [lambda f: f, torchext.vmap], ids=["plain", "vmap"])
def test_a_weight_that_nothing_else_holds_is_kept(layer, use, transform):
    x = torch.randn(2, 3, 6).to(BF16)
    with torch.no_grad(), autocast(DEVICE, BF16):
        for _ in range(3):
            transform(lambda x: USES[use](x.view(-1, 6), layer.weight))(x)
        assert cache_info().hits > 0


def test_a_replayed_graph(layer, x, monkeypatch):
    class Base:
        """Writes through a pointer that it took long before, as torch's `_CUDAGraph` does."""

        pointer = layer.weight.data_ptr()

        def replay(self):
            ctypes.memset(self.pointer, 0, 4 * 36)

    class Graph(Base):
        def replay(self):
            super().replay()

    replay = Graph().replay
    for name in ("_XPUGraph", "_acceleratorGraph"):
        monkeypatch.delattr(torch._C, name, raising=False)
    monkeypatch.setattr(torch._C, "_CUDAGraph", Base)
    torchext.patches.amp.drop_casts_at_replays()
    with autocast(DEVICE, BF16):
        warm(layer, x)
        replay()
        assert_same(layer(x), linear(layer, x))


def as_compiled_code_does(tensor):
    if DEVICE == "cpu" or IS_SIMULATED:
        return ctypes.memset(tensor.data_ptr(), 0, tensor.nbytes)
    memset = ctypes.CDLL("libcuda.so.1").cuMemsetD8_v2
    return memset(ctypes.c_uint64(tensor.data_ptr()), 0, ctypes.c_size_t(tensor.nbytes))


@needs_tripwire
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda m: as_compiled_code_does(m.weight),
        pytest.param(lambda m: m.weight.data.apply_(abs), marks=only_on_the_cpu("as is apply_")),
        lambda m: in_thread(torch.inference_mode()(lambda: m.weight.data.add_(1))),
        lambda m: in_thread(torch.inference_mode()(lambda: WRITES["fused sgd"](m))),
    ],
    ids=["pointer", "apply_", "other thread's data", "other thread's fused step"],
)
def test_writes_that_no_version_counts(x, write, mode):
    with mode(), autocast(DEVICE, BF16):
        layer = nn.Linear(6, 6)
        old = linear(layer, x)
        warm(layer, x)
        write(layer)
        assert_same(layer(x), linear(layer, x))
        assert not torch.equal(layer(x), old)


@needs_tripwire
def test_reading_a_weight_does_not_stop_its_caching():
    table, ids = nn.Embedding(6, 6), torch.arange(3)
    with autocast(DEVICE, BF16):
        for _ in range(4):
            F.linear(table(ids), table.weight).sum().backward()
            table.weight.norm()
        assert cache_info().hits >= 2


def test_caching_resumes_after_a_counted_write(layer, x):
    with autocast(DEVICE, BF16):
        warm(layer, x.to(BF16))
        WRITES["other thread"](layer)
        warm(layer, x.to(BF16))


@pytest.mark.parametrize("run", [operator.call, in_thread], ids=["here", "other thread"])
def test_copy_on_write_clones_of_a_cached_weight(layer, x, run):
    with torch.no_grad(), autocast(DEVICE, BF16):
        warm(layer, x)
        old, clone = layer.weight.clone(), run(lambda: torch._lazy_clone(layer.weight))
        layer(x), layer(x)
        layer.weight.add_(1)
        assert_same((layer(x), clone), (linear(layer, x), old))
    # The cache has left nothing on the storage.
    assert_same(torch._lazy_clone(layer.bias), layer.bias)


@pytest.fixture
def two_ranks(tmp_path, monkeypatch):
    if not (dist.is_available() and dist.is_gloo_available()):
        pytest.skip("this build of torch has no gloo")
    monkeypatch.setitem(
        os.environ, "GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo"
    )

    def join(rank):
        store = dist.FileStore(str(tmp_path / "store"), 2)
        group = dist.ProcessGroup(store, rank, 2)
        gloo = dist.ProcessGroup.BackendType.GLOO
        group._set_default_backend(gloo)
        group._register_backend(torch.device(DEVICE), gloo, dist.ProcessGroupGloo(store, rank, 2))
        return group

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return list(pool.map(join, range(2)))


@pytest.mark.parametrize("used_while_waiting", [True, False])
@pytest.mark.parametrize(
    "collective",
    [
        lambda group, t: group.allreduce([t]),
        lambda group, t: group.broadcast(t, 1),
        lambda group, t: group.allgather([[torch.empty(6, 6), t]], [t.clone()]),
    ],
    ids=["all_reduce", "broadcast", "all_gather"],
)
@only_on_the_cpu("its ranks are threads that talk by Gloo")
def test_collectives(two_ranks, layer, x, collective, used_while_waiting):
    old = linear(layer, x)
    with autocast(DEVICE, BF16):
        warm(layer, x)
        work = collective(two_ranks[0], layer.weight.data)
        if used_while_waiting:
            layer(x), layer(x)
        in_thread(lambda: collective(two_ranks[1], torch.ones(6, 6)).wait())
        work.wait()
        got = layer(x)
    assert_same(got, linear(layer, x))
    assert not torch.equal(got, old)


def test_a_result_never_aliases_a_cached_cast(lib, layer, x):
    lib.define("same(Tensor(a) t) -> Tensor(a)")
    lib.impl("same", lambda t: t.view_as(t), "CompositeImplicitAutograd")
    policy = Policy().move("amp_test::same", "lower_precision")
    with torch.no_grad(), autocast(DEVICE, BF16, policy=policy):
        warm(layer, x)
        torch.ops.amp_test.same(layer.weight).zero_()
        assert_same(layer(x), linear(layer, x))


# ---- Threads


def test_threads_share_weights_in_different_dtypes(layer, x):
    start = threading.Barrier(4)

    def work(dtype):
        want = linear(layer, x, dtype)
        start.wait()
        for _ in range(20):
            with autocast(DEVICE, dtype):
                for _ in range(10):
                    assert torch.equal(layer(x), want)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [BF16, FP16] * 2))
    assert (cache_info().hits > 0) == HAS_TRIPWIRE
    assert cache_info().bytes == 0


def test_a_cast_overtaken_by_a_write_is_not_kept():
    # Large, so that a write can land while the other thread is casting.
    weight, one = torch.zeros(1 << 20, 1), torch.ones(1, 1)
    stop = threading.Event()

    @autocast(DEVICE, BF16)
    def read():
        while not stop.is_set():
            torch.mm(weight, one)

    with autocast(DEVICE, BF16), concurrent.futures.ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read)
        try:
            for value in range(1, 20):
                weight.data[0] = value - 0.5
                stop.wait(0.0005)
                weight.data[0] = value
                stop.wait(0.002)
                assert torch.mm(weight, one)[0].item() == value
        finally:
            stop.set()
        reader.result()


# ---- Autograd


def test_gradients_of_many_uses_are_summed_in_float32():
    # bfloat16 cannot count past 256 in ones.
    w = torch.ones(1, 1, requires_grad=True)
    with autocast(DEVICE, BF16):
        uses = [torch.ones(1, 1, dtype=BF16) @ w for _ in range(300)]
    torch.cat(uses).sum().backward()
    assert w.grad.item() == 300


@pytest.mark.parametrize("trainable", [True, False])
def test_uses_save_one_copy(layer, x, trainable):
    layer.requires_grad_(trainable)
    with autocast(DEVICE, BF16):
        outputs = [layer(x.requires_grad_()) for _ in range(4)]
    assert len({y.grad_fn._saved_mat2.data_ptr() for y in outputs}) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_cast_made_without_grad_serves_training(layer, x, mode):
    inputs = [x.requires_grad_(), *layer.parameters()]
    with autocast(DEVICE, BF16):
        with mode():
            warm(layer, x)
        y = layer(x)
    assert_same(gradients(y, inputs), gradients(linear(layer, x), inputs))


def test_second_derivatives_and_tangents(layer, x):
    def penalty(y):
        (first,) = torch.autograd.grad(y.float().square().sum(), layer.weight, create_graph=True)
        return gradients(first, [layer.weight])

    with autocast(DEVICE, BF16):
        warm(layer, x)
        y = layer(x)
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(layer.weight.detach(), torch.eye(6))
            assert_same(forward_ad.unpack_dual(F.linear(x, dual)).tangent, x.to(BF16))
    assert_same(penalty(y), penalty(linear(layer, x)))


# ---- Memory


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_one_pass_of_inference_holds_no_copy(x, mode):
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(4)))
    with mode(), autocast(DEVICE, BF16):
        model(x)
        assert cache_info() == (0, 9, 0)


def test_the_cache_does_not_keep_its_source_alive(x):
    with torch.no_grad(), autocast(DEVICE, BF16):
        layer = nn.Linear(6, 6)
        warm(layer, x.to(BF16))
        source = StorageWeakRef(layer.weight.untyped_storage())
        del layer
        assert source.expired()
        assert cache_info().bytes == 0


@needs_tripwire
def test_short_lived_tensors_do_not_pile_up(lib):
    # Seen from a kernel, because `cache_info` tidies up before it counts.
    casts = []
    lib.define("note(Tensor t) -> ()")
    lib.impl("note", lambda t: casts.append(StorageWeakRef(t.untyped_storage())), BACKEND)
    with autocast(DEVICE, BF16, policy=Policy().move("amp_test::note", "lower_precision")):
        for _ in range(100):
            activation = torch.randn(4)
            torch.ops.amp_test.note(activation), torch.ops.amp_test.note(activation)
        assert 1 <= sum(not cast.expired() for cast in casts) <= 4


@needs_tripwire
def test_overlapping_views_hold_no_more_than_their_source():
    series, w = torch.randn(64, 6), torch.randn(6, 6).to(BF16)
    with autocast(DEVICE, BF16):
        for start in [*range(32)] * 2:
            series[start : start + 32] @ w
        assert 0 < cache_info().bytes <= series.nbytes


# ---- Any interleaving

ACTIONS = st.one_of(
    st.tuples(st.just("forward"), st.sampled_from(GRAD_MODES), st.integers(1, 3)),
    st.tuples(st.just("write"), st.sampled_from(sorted(WRITES))),
    st.tuples(
        st.just("enter"), st.sampled_from([BF16, FP16, FP32]), st.sampled_from([None, False])
    ),
    st.tuples(st.sampled_from(["leave", "freeze"])),
)


@seed(0)
@settings(max_examples=120, deadline=None, database=None)
@given(st.lists(ACTIONS, min_size=8, max_size=30))
def test_any_interleaving_matches_explicit_casts(actions):
    torch.manual_seed(0)
    layer, x = nn.Linear(6, 6), torch.randn(3, 6, requires_grad=True)

    def forward(mode, repeats, dtype):
        twin = copy.deepcopy(layer)
        with mode():
            got = sum(layer(x).float() for _ in range(repeats))
            want = sum(linear(twin, x, dtype).float() for _ in range(repeats))
        assert_same(got, want)
        assert got.requires_grad == want.requires_grad
        if got.requires_grad:
            ours, theirs = ([p for p in m.parameters() if p.requires_grad] for m in (layer, twin))
            assert_same(gradients(got, [x, *ours]), gradients(want, [x, *theirs]))

    with contextlib.ExitStack() as everything:
        everything.enter_context(autocast(DEVICE, BF16))
        opened = [(BF16, None)]
        for kind, *details in actions:
            if kind == "forward":
                forward(*details, opened[-1][0])
            elif kind == "write":
                WRITES[details[0]](layer)
            elif kind == "freeze":
                layer.weight.requires_grad_(not layer.weight.requires_grad)
            elif kind == "enter":
                dtype, cache = details
                region = everything.enter_context(contextlib.ExitStack())
                region.enter_context(autocast(DEVICE, dtype, dtype != FP32, cache))
                opened.append((dtype, region))
            elif len(opened) > 1:
                opened.pop()[1].close()


@pytest.mark.parametrize("enabled", [False, True])
@needs_tripwire
def test_cache_enabled_follows_a_backward_pass_to_another_thread(enabled):
    weight = torch.randn(64, 64)

    def cast_twice(_):
        with torchext.autocast(DEVICE, BF16):
            weight @ weight, weight @ weight
            hits.append(torchext.amp.cache_info().hits)

    def run():
        with torchext.autocast(DEVICE, BF16, cache_enabled=enabled):
            root = torch.ones((), requires_grad=True).clone()
            root.register_hook(cast_twice)
            root.backward()

    hits = []
    torchext.amp.clear_cache()
    as_on_a_gpu(run)
    assert bool(hits[0]) == enabled
