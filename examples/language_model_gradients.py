"""Per-sample gradients of an unmodified, pretrained language model, checked against a loop.

    python examples/language_model_gradients.py

Needs `transformers`. The first run downloads DistilGPT-2, about 350 MB.
"""

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchext

MODEL = "distilbert/distilgpt2"
SENTENCES = [
    "The cat sat on the mat.",
    "Colorless green ideas sleep furiously, or so they say.",
    "Good morning!",
]


def sentence_loss(
    params: dict[str, Tensor], model: nn.Module, tokens: Tensor, mask: Tensor
) -> Tensor:
    # The model wants a batch, so give it a batch of one. It does not score the label -100.
    inputs = {
        "input_ids": tokens[None],
        "attention_mask": mask[None],
        "labels": tokens.masked_fill(mask == 0, -100)[None],
    }
    return torchext.functional_call(model, params, (), inputs).loss


def norm(tensors: list[Tensor]) -> float:
    return torch.stack([tensor.square().sum() for tensor in tensors]).sum().sqrt().item()


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    tokens, masks = batch["input_ids"], batch["attention_mask"]
    params = {name: param.detach() for name, param in model.named_parameters()}

    per_sample = torchext.vmap(torchext.grad(sentence_loss), in_dims=(None, None, 0, 0))
    report = torchext.explain(per_sample)(params, model, tokens, masks)
    print(report)

    print("\ngradient norm  relative error  sentence")
    for i, sentence in enumerate(SENTENCES):
        loss = sentence_loss(dict(model.named_parameters()), model, tokens[i], masks[i])
        expected = torch.autograd.grad(loss, list(model.parameters()))
        got = [report.result[name][i] for name in params]
        error = norm([a - b for a, b in zip(got, expected)]) / norm(list(expected))
        print(f"{norm(got):13.3f}  {error:14.1e}  {sentence}")
        # Batched kernels add float32 numbers in another order.
        assert error < 1e-4, "the gradient differs from the loop's"


if __name__ == "__main__":
    main()
