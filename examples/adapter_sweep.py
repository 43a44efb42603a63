"""Trains LoRA adapters with four learning rates on one copy of a pretrained language model.

    python examples/adapter_sweep.py

Needs `transformers` and `peft`. The first run downloads DistilGPT-2, about 350 MB.
"""

import copy

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchext

MODEL = "distilbert/distilgpt2"
RATES = [1e-4, 1e-3, 1e-2, 10.0]
TEXT = "The secret of a good sweep is that every member trains as it would alone."


def train(model: nn.Module, optimizer: torch.optim.Optimizer, tokens: Tensor) -> Tensor:
    for _ in range(12):
        losses = model(tokens, labels=tokens).loss
        optimizer.zero_grad()
        losses.sum().backward()
        optimizer.step()
    return losses.detach()


def main() -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(TEXT, return_tensors="pt")["input_ids"]
    config = LoraConfig(r=8, fan_in_fan_out=True, task_type="CAUSAL_LM")
    # Without dropout, so that a member can be compared with a run of its own.
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), config).eval()

    ensemble = torchext.Ensemble([model] * len(RATES), share_frozen=True)
    held = [sum(p.untyped_storage().nbytes() for p in x.parameters()) for x in (ensemble, model)]
    print(f"{len(RATES)} members hold {held[0] / 1e6:.0f} MB, and one alone {held[1] / 1e6:.0f} MB")
    losses = train(ensemble, ensemble.optimizer(torch.optim.AdamW, lr=RATES), tokens)

    options = dict(do_sample=False, min_new_tokens=10, max_new_tokens=10, pad_token_id=0)
    written = ensemble.map(lambda member: member.generate(tokens[:, :4], **options)[0])()
    for rate, loss, text in zip(RATES, losses, tokenizer.batch_decode(written)):
        print(f"rate {rate:<7g} loss {loss:7.3f}  {text!r}")

    best = int(losses.nan_to_num(torch.inf).argmin())
    alone = copy.deepcopy(model)
    loss = train(alone, torch.optim.AdamW(alone.parameters(), lr=RATES[best]), tokens)
    print(f"The best, trained alone, has loss {loss:.3f}")
    # Batched kernels add float32 numbers in another order, and Adam magnifies that.
    assert abs(loss - losses[best]) < 0.01, "the member differs from a run of its own"


if __name__ == "__main__":
    main()
