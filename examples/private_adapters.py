"""Trains adapters on DistilGPT-2 with differential privacy, in Hugging Face's Trainer.

It needs transformers, accelerate, peft and opacus, and downloads the model. The sentences are made
up. The noise comes from torch's ordinary generator, and real data needs a secret one.
"""

import itertools
import tempfile
from typing import Any

import torch
from opacus.accountants import RDPAccountant
from opacus.data_loader import DPDataLoader
from opacus.optimizers import DPOptimizerFastGradientClipping
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import torchext

MODEL = "distilbert/distilgpt2"
BATCH, MAX_NORM, NOISE_MULTIPLIER, DELTA = 32, 1.0, 1.0, 1e-4
SENTENCES = [
    f"Bed {bed}: {sign} since {day}."
    for bed, sign, day in itertools.product(
        range(1, 41),
        ["fever", "a dry cough", "no appetite", "pain in the left knee"],
        ["Monday", "Tuesday", "Friday", "last night"],
    )
]


class PoissonTrainer(Trainer):
    """The accountant assumes that each sentence joins each batch independently."""

    def get_train_dataloader(self) -> Any:
        rate = BATCH / len(self.train_dataset)
        return DPDataLoader(self.train_dataset, sample_rate=rate, collate_fn=self.data_collator)


class Clearing(TrainerCallback):
    """The Trainer clears the model's gradients, and Opacus wants its optimizer's cleared."""

    def on_step_end(self, *_: Any, optimizer: Any, **__: Any) -> None:
        optimizer.zero_grad()


def main() -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    rows = [dict(tokenizer(SENTENCES[i])) for i in torch.randperm(len(SENTENCES))]
    held_out, rows = rows[:32], rows[32:]
    config = LoraConfig(r=8, fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), config)

    torchext.per_example(model, max_norm=MAX_NORM)
    optimizer = DPOptimizerFastGradientClipping(
        torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.005),
        noise_multiplier=NOISE_MULTIPLIER,
        max_grad_norm=MAX_NORM,
        expected_batch_size=BATCH,
    )
    accountant = RDPAccountant()
    optimizer.attach_step_hook(accountant.get_optimizer_hook_fn(BATCH / len(rows)))

    with tempfile.TemporaryDirectory() as folder:
        trainer = PoissonTrainer(
            model,
            TrainingArguments(folder, num_train_epochs=2, max_grad_norm=0, save_strategy="no"),
            DataCollatorForLanguageModeling(tokenizer, mlm=False),
            train_dataset=rows,
            eval_dataset=held_out,
            optimizers=(optimizer, None),
            callbacks=[Clearing],
        )
        # Or it would divide each loss by the whole batch's count of tokens.
        trainer.model_accepts_loss_kwargs = False
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after, epsilon = trainer.evaluate()["eval_loss"], accountant.get_epsilon(DELTA)
    print(
        f"held-out loss from {before:.2f} to {after:.2f} at epsilon {epsilon:.2f} (delta {DELTA})"
    )


if __name__ == "__main__":
    main()
