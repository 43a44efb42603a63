"""`vmap(grad)` traced and compiled as one graph, beside torch.func under `torch.compile`."""

from functools import partial

import torch
from harness import Contest
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from workloads import encoder, gradients_by, mlp, workload

import torchext


def compiled(model: nn.Module, x: Tensor) -> Contest:
    args = {k: p.detach() for k, p in model.named_parameters()}, x, torch.randint(10, (len(x),))
    eager = gradients_by(torchext, model)
    ours = torch.compile(make_fx(eager)(*args), fullgraph=True)
    peer = torch.compile(gradients_by(torch.func, model))
    others = {"torchext, not compiled": partial(eager, *args)}
    return Contest(partial(ours, *args), partial(peer, *args), others=others)


@workload("Compiled: MLP 16-32-32-32-10, batch 16", optional=True)
def compiled_mlp(scale: int = 1) -> Contest:
    return compiled(mlp(16, 32, 32, 32, 10), torch.randn(16 * scale, 16))


@workload("Compiled: 2 Transformer layers, batch 64", optional=True)
def compiled_transformer(scale: int = 1) -> Contest:
    return compiled(encoder(64, 4, 2), torch.randn(64 * scale, 32, 64))
