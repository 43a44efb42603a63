"""PyTorch's modules, and calls that reach the shortcuts, as samples with the input first."""

import functools

import torch
import torch.nn.functional as F
from devices import DEVICE
from torch.utils import _pytree as pytree

import torchext
from sweeps import batching, samples


def _channels_last(x, w):
    return F.conv2d(x.movedim(1, -1).contiguous().movedim(-1, 1), w)


def _slopes(x, w):
    """Differentiating this takes a convolution's double backward."""
    return torchext.grad(lambda x, w: F.conv2d(x, w).sin().sum(), (0, 1))(x, w)


def _tangent(x, w, b):
    return torchext.jvp(lambda x: F.linear(x * b, w).tanh(), (x,), (x.cos(),))


def _tied(x, table):
    return F.linear(F.embedding(torch.tensor([4, 0, 4], device=x.device), table) * x, table)


def _experts(x, w):
    ends = torch.tensor([1, 5], dtype=torch.int32, device=x.device)
    # The kernel's backward refuses a gradient whose rows are not contiguous.
    return torch._grouped_mm(x, w, ends).contiguous()


def _lstm(x, *weights):
    state = [x.new_zeros(1, 2, 3)] * 2
    return torch.lstm(x, state, weights, False, 1, 0.0, True, False, False)


def _attention(query, key, value, mask=None):
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)


# In these the poison decides which path its example takes, and so who shares a path with the
# others. They keep to operators whose rounding does not depend on the number of examples.


def _branch(x, w):
    if (x * w).square().sum() < 1e4:
        return x * w
    return x / w


def _loop(x, w):
    x = x * w
    for _ in range(12):
        if x.abs().max().item() < 0.1:
            break
        x = x * w.clamp(-0.5, 0.5)
    return x


def _cond(x, w):
    return torchext.cond((x * w).isfinite().all(), torch.mul, torch.div, (x, w))


# The function, and the shapes of one example's arguments.
CONVOLUTIONS = {
    "odd inputs": (F.conv2d, [(2, 3, 5, 5), (4, 3, 3, 3), (4,)]),
    "odd outputs": (F.conv2d, [(2, 4, 5, 5), (5, 4, 3, 3), (5,)]),
    "even channels": (F.conv2d, [(2, 8, 4, 4), (16, 8, 3, 3), (16,)]),
    "first layer": (F.conv2d, [(2, 1, 8, 8), (16, 1, 3, 3), (16,)]),
    "odd groups": (functools.partial(F.conv2d, groups=2), [(2, 4, 4, 4), (6, 2, 3, 3)]),
    "depthwise": (functools.partial(F.conv2d, groups=4), [(2, 4, 4, 4), (4, 1, 3, 3)]),
    "channels last": (_channels_last, [(2, 5, 4, 4), (3, 5, 1, 1)]),
    "1d": (F.conv1d, [(2, 3, 7), (2, 3, 3)]),
    "3d": (F.conv3d, [(2, 3, 3, 3, 3), (2, 3, 2, 2, 2)]),
    "transposed, odd inputs": (F.conv_transpose2d, [(2, 3, 3, 3), (3, 2, 2, 2)]),
    "transposed, odd outputs": (F.conv_transpose2d, [(2, 2, 3, 3), (2, 3, 2, 2)]),
    "double backward": (_slopes, [(2, 3, 4, 4), (4, 3, 2, 2)]),
    # A double backward makes channels of the images.
    "double backward, odd images": (_slopes, [(3, 2, 4, 4), (4, 2, 2, 2)]),
}
CALLS = {
    **{f"convolution, {name}": call for name, call in CONVOLUTIONS.items()},
    "max pooling": (lambda x: F.max_pool2d(x, 2), [(2, 16, 8, 8)]),
    "linear, few rows": (F.linear, [(2, 23), (17, 23), (17,)]),
    "linear, no bias": (F.linear, [(2, 1, 23), (17, 23)]),
    "linear, one row": (F.linear, [(23,), (17, 23), (17,)]),
    "tangent": (_tangent, [(2, 5), (3, 5), (5,)]),
    "tied embedding": (_tied, [(3, 7), (5, 7)]),
    "experts": (_experts, [(5, 8), (2, 8, 16)]),
    "lstm": (_lstm, [(4, 2, 5), (12, 5), (12, 3)]),
    "attention, causal": (_attention, [(1, 2, 5, 7)] * 3),
    "attention, masked": (_attention, [(1, 2, 5, 7)] * 3 + [(5, 5)]),
    "branch": (_branch, [(5,), (5,)]),
    "loop": (_loop, [(5,), (5,)]),
    "cond": (_cond, [(5,), (5,)]),
}


def _sample(name, op, draws, differentiable):
    leaves, spec = pytree.tree_flatten((tuple(draws[0]), {}))
    return samples.Sample(name, op, leaves, spec, draws, differentiable, lambda result: result)


def _of_call(name, dtype):
    op, shapes = CALLS[name]
    torch.manual_seed(0)
    draws = [[torch.randn(shape).to(DEVICE, dtype) for shape in shapes] for _ in range(3)]
    yield _sample(name, op, draws, list(range(len(shapes))))


def _of_members(members, versions):
    flat = [pytree.tree_flatten((v.forward_input.args, v.forward_input.kwargs)) for v in versions]
    leaves, spec = flat[0]
    varied = [i for i, x in enumerate(leaves) if samples.is_tensor(x) and x.is_floating_point()]
    states = [dict([*each.named_parameters(), *each.named_buffers()]) for each in members]

    def op(*tensors):
        given = dict(zip(varied, tensors))
        args, kwargs = pytree.tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], spec)
        state = dict(zip(states[0], tensors[len(varied) :]))
        return torchext.functional_call(members[0], state, args, kwargs)

    draws = [
        [x.detach() for x in (*(inputs[i] for i in varied), *state.values())]
        for (inputs, _), state in zip(flat, states)
    ]
    weights = [len(varied) + i for i, x in enumerate(states[0].values()) if x.requires_grad]
    return _sample(type(members[0]).__name__, op, draws, [0] * bool(varied) + weights)


def _of_module(info, dtype):
    for training in (True, False) if info.train_and_eval_differ else (False,):
        for versions in batching.module_samples(info, training, None, dtype):
            members = [batching.build(info, versions[0], training, i, dtype) for i in range(3)]
            sample = _of_members(members, versions)
            if sample.differentiable and not samples.draws_numbers(sample):
                yield sample


@functools.cache
def entries():
    """By name, a function from a dtype to the samples."""
    calls = {name: functools.partial(_of_call, name) for name in CALLS}
    modules = batching.modules().items()
    return calls | {name: functools.partial(_of_module, info) for name, info in modules}
