"""Per-sample gradients of DistilGPT-2. The first run downloads it, about 350 MB."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from harness import Contest, Run
from torch import Tensor
from workloads import both, stacked, with_opacus, workload


@workload("Per-sample gradients, DistilGPT-2, 4 x 32 tokens")
def distilgpt2(scale: int = 1) -> Contest:
    from transformers import AutoModelForCausalLM

    # Opacus works only in training mode.
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **no_dropout)
    params = {name: p.detach() for name, p in model.named_parameters()}
    tokens = torch.randint(model.config.vocab_size, (4 * scale, 33))

    def summed_loss(call: Any, tokens: Tensor) -> Tensor:
        # Opacus needs every layer's input to have the batch, the positions too.
        positions = torch.arange(32).expand(len(tokens), -1)
        logits = call(input_ids=tokens[:, :-1], position_ids=positions, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="sum") / 32

    def prepare(fx: Any) -> Run:
        def loss(params: Any, row: Tensor) -> Tensor:
            return summed_loss(
                lambda **given: fx.functional_call(model, params, (), given), row[None]
            )

        return partial(fx.vmap(fx.grad(loss), (None, 0)), params, tokens)

    others = {
        "loop": lambda: stacked(model, (summed_loss(model, row[None]) for row in tokens)),
        "Opacus": with_opacus(model, partial(summed_loss, tokens=tokens)),
    }
    return both(prepare, None, others=others)
