"""Workloads for `clipped_grad` and `per_example`."""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from harness import Contest
from torch import Tensor, nn
from workloads import Pooled, mlp, workload

import torchext


def _ghost_clipping(model: nn.Module, x: Tensor, y: Tensor) -> Any:
    from opacus.grad_sample import GradSampleModuleFastGradientClipping
    from opacus.optimizers import DPOptimizerFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

    twin = copy.deepcopy(model)
    wrapped = GradSampleModuleFastGradientClipping(twin, loss_reduction="sum", max_grad_norm=1.0)
    optimizer = DPOptimizerFastGradientClipping(
        torch.optim.SGD(twin.parameters()),
        noise_multiplier=0.0,
        max_grad_norm=1.0,
        expected_batch_size=len(x),
        loss_reduction="sum",
    )
    loss = DPLossFastGradientClipping(
        wrapped, optimizer, nn.CrossEntropyLoss(reduction="sum"), "sum"
    )

    def step() -> Any:
        optimizer.zero_grad(set_to_none=True)
        loss(wrapped(x), y).backward()
        return {name: p.grad for name, p in twin.named_parameters()}

    return step


def clipping(model: nn.Module, x: Tensor, peer: str, target: float | None) -> Contest:
    params = {name: p.detach() for name, p in model.named_parameters()}
    y = torch.randint(10, (len(x),))

    def loss(params: Any, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(torchext.functional_call(model, params, (x[None],)), y[None])

    def materialized() -> Any:
        grads = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(params, x, y)
        norms = torch.stack([g.flatten(1).norm(dim=1) for g in grads.values()]).norm(dim=0)
        return {name: torch.tensordot(1 / norms.clamp(min=1), g, 1) for name, g in grads.items()}

    def plain() -> Any:
        return torch.autograd.grad(F.cross_entropy(model(x), y), list(model.parameters()))

    clipped = torchext.clipped_grad(loss, 1.0, (None, 0, 0))
    peers = {"torch.func": materialized, "plain gradient": plain}
    rival = peers[peer] if peer in peers else _ghost_clipping(model, x, y)
    unchecked = ("torchext",) if rival is plain else ()
    return Contest(lambda: clipped(params, x, y), rival, target, peer, unchecked=unchecked)


def _register_mlp(peer: str, target: float | None) -> None:
    @workload(f"Clipping, MLP 784-512-512-10, batch 128, against {peer}")
    def build(scale: int = 1) -> Contest:
        return clipping(mlp(784, 512, 512, 10), torch.randn(128 * scale, 784), peer, target)


_register_mlp("torch.func", 20)
_register_mlp("Opacus", 1)
_register_mlp("plain gradient", None)


class Block(nn.Module):
    """A Transformer layer made of modules that Opacus has hooks for."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed = mlp(width, 4 * width, width)
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = self.first(
            x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        )
        return self.second(x + self.feed(x))


def _register_transformer(peer: str, target: float | None) -> None:
    @workload(f"Clipping, 2 Transformer layers of 128, 64 x 32 tokens, against {peer}")
    def build(scale: int = 1) -> Contest:
        body = nn.Sequential(nn.Embedding(2000, 128), Block(128), Block(128))
        return clipping(Pooled(body, 128), torch.randint(2000, (64 * scale, 32)), peer, target)


_register_transformer("Opacus", 1)
_register_transformer("plain gradient", None)


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*_normed(width, width, 1), nn.ReLU(), *_normed(width, width, 1))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.body(x))


def _normed(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.GroupNorm(8, outputs)]


def _resnet() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, width, stride in ((3, 32, 1), (32, 64, 2), (64, 128, 2), (128, 256, 2)):
        layers += [*_normed(inputs, width, stride), nn.ReLU(), Residual(width)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))


@workload("Clipping, GroupNorm ResNet 32-64-128-256, 32 images of 32x32, against Opacus")
def resnet(scale: int = 1) -> Contest:
    model, x = _resnet(), torch.randn(32 * scale, 3, 32, 32)
    contest = clipping(model, x, "Opacus", 1)
    # One ReLU that rounds to the other side of zero moves a gradient by this much.
    contest.tolerance = 1e-2
    return contest


class Llama(nn.Module):
    """Classifies rows of tokens that are padded with zeros."""

    def __init__(self) -> None:
        from transformers import LlamaConfig, LlamaModel

        super().__init__()
        sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4}
        self.body = LlamaModel(LlamaConfig(vocab_size=8000, num_hidden_layers=2, **sizes))
        self.head = nn.Linear(256, 10)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = tokens != 0
        hidden = self.body(tokens, attention_mask=mask.long(), use_cache=False).last_hidden_state
        return self.head((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def _register_llama(peer: str, target: float) -> None:
    @workload(f"Clipping, Llama of 2 layers of 256, 32 rows padded to 32, against {peer}")
    def build(scale: int = 1) -> Contest:
        lengths = torch.randint(8, 32, (32 * scale, 1))
        lengths[0] = 32
        tokens = torch.randint(1, 8000, (32 * scale, 32)) * (torch.arange(32) < lengths)
        return clipping(Llama(), tokens, peer, target)


_register_llama("plain gradient", 1 / 1.6)
_register_llama("Opacus", 1)


def _language_model_step(dtype: torch.dtype, way: str, peer: str, scale: int) -> Contest:
    """A whole step's gradients. Each row's loss is its mean over the tokens."""
    from opacus.grad_sample import GradSampleModuleFastGradientClipping
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=8000, num_hidden_layers=2, use_cache=False, **sizes)
    )
    tokens = torch.randint(8000, (64 * scale, 17))
    region = torch.autocast(tokens.device.type, torch.bfloat16, enabled=dtype is torch.bfloat16)

    def losses(call: Any, tokens: Tensor) -> Tensor:
        with region:
            logits = call(tokens[:, :-1].contiguous()).logits.flatten(0, 1)
            return (
                F.cross_entropy(logits, tokens[:, 1:].flatten(), reduction="none")
                .view(-1, 16)
                .mean(1)
            )

    def gradients(model: nn.Module) -> Any:
        found = {name: p.grad for name, p in model.named_parameters()}
        model.zero_grad()
        return found

    def step(model: nn.Module) -> Any:
        losses(model, tokens).mean().backward()
        return gradients(model)

    def loss(params: Any, row: Tensor) -> Tensor:
        return losses(partial(torchext.functional_call, model, params), row[None])[0]

    def by_opacus() -> Any:
        (each := losses(ghost, tokens)).sum().backward(retain_graph=True)
        twin.zero_grad()
        weights = ghost.get_clipping_coef()
        ghost.disable_hooks()
        (each * weights).sum().backward()
        ghost.enable_hooks()
        return gradients(twin)

    params, twin = {name: p.detach() for name, p in model.named_parameters()}, copy.deepcopy(model)
    ours = {
        "per_example": partial(step, torchext.per_example(copy.deepcopy(model), 1.0)),
        "clipped_grad": partial(torchext.clipped_grad(loss, 1.0, (None, 0)), params, tokens),
    }[way]
    if peer == "plain step":
        target = 1 / (2.1 if dtype is torch.bfloat16 else 1.25)
        return Contest(ours, partial(step, model), target, peer, unchecked=("torchext",))
    ghost = GradSampleModuleFastGradientClipping(twin, loss_reduction="sum", max_grad_norm=1.0)
    # Opacus rounds its norms and its sum to bfloat16.
    return Contest(ours, by_opacus, 1, peer, tolerance=1e-2 if dtype is torch.bfloat16 else 1e-3)


for _dtype in (torch.float32, torch.bfloat16):
    for _way, _peer in (
        ("per_example", "plain step"),
        ("clipped_grad", "plain step"),
        ("per_example", "Opacus"),
    ):
        _title = f"`{_way}` in {str(_dtype)[6:]}, Llama of 2 layers of 512, 64 x 16 tokens"
        workload(f"{_title}, against {_peer}")(partial(_language_model_step, _dtype, _way, _peer))
