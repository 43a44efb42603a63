"""`per_example` in real trainers, with Opacus's optimizer, against clipping in a loop over rows."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from torchext import per_example

NOT_INSTALLED = "the test extra is not installed"
RATE, BOUND = 0.5, 0.05

pytestmark = pytest.mark.usefixtures("no_loop")


def trained(model):
    return [p for p in model.parameters() if p.requires_grad]


def without_noise(model, size):
    optimizers = pytest.importorskip("opacus.optimizers", reason=NOT_INSTALLED)
    settings = {"noise_multiplier": 0.0, "max_grad_norm": BOUND, "expected_batch_size": size}
    plain = torch.optim.SGD(trained(model), lr=RATE)
    return optimizers.DPOptimizerFastGradientClipping(plain, **settings)


def by_a_loop(model, loss, rows, steps):
    for _ in range(steps):
        each = [torch.autograd.grad(loss(model, row), trained(model)) for row in rows]
        for grads in each:
            norm = nn.utils.get_total_norm(grads)
            assert norm > BOUND
            for parameter, grad in zip(trained(model), grads):
                parameter.detach().sub_(RATE * BOUND / norm * grad / len(rows))
    return trained(model)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("adapted", [False, True])
def test_hugging_face(adapted, reentrant, tmp_path):
    pytest.importorskip("accelerate", reason=NOT_INSTALLED)
    transformers = pytest.importorskip("transformers", reason=NOT_INSTALLED)
    peft = pytest.importorskip("peft", reason=NOT_INSTALLED)
    sizes = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=4)
    config = transformers.LlamaConfig(
        vocab_size=32, **sizes, tie_word_embeddings=True, initializer_range=0.3
    )
    model = transformers.LlamaForCausalLM(config)
    if adapted:
        model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))
    masks = (torch.arange(6) < torch.tensor([[6], [3], [5], [2]])).long()
    rows = [
        {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
        for ids, mask in zip(torch.randint(32, (4, 6)), masks)
    ]

    def loss(model, row):
        return model(**{name: x[None] for name, x in row.items()}).loss

    want = by_a_loop(copy.deepcopy(model), loss, rows, 2)
    arguments = transformers.TrainingArguments(
        tmp_path,
        **dict(use_cpu=True, per_device_train_batch_size=4, num_train_epochs=2, max_grad_norm=0),
        gradient_checkpointing=reentrant is not None,
        gradient_checkpointing_kwargs={"use_reentrant": reentrant},
        **dict(lr_scheduler_type="constant", report_to="none", disable_tqdm=True),
    )
    optimizers = without_noise(model, 4), None
    trainer = transformers.Trainer(
        per_example(model, BOUND), arguments, train_dataset=rows, optimizers=optimizers
    )

    class Clearing(transformers.TrainerCallback):
        def on_step_end(self, *_, optimizer, **__):
            optimizer.zero_grad()

    trainer.add_callback(Clearing)
    trainer.model_accepts_loss_kwargs = False
    trainer.train()
    assert_close(trained(model), want)


def test_lightning():
    lightning = pytest.importorskip("lightning", reason=NOT_INSTALLED)
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3))
    rows = list(zip(torch.randn(5, 2, 4), torch.randint(3, (5,))))
    want = by_a_loop(
        copy.deepcopy(model),
        lambda net, row: F.cross_entropy(net(row[0][None])[0], row[1]),
        rows,
        3,
    )

    class Private(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = per_example(model, BOUND)

        def training_step(self, batch):
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return without_noise(self.model, 5)

    trainer = lightning.Trainer(max_epochs=3, barebones=True, accelerator="cpu")
    trainer.fit(Private(), torch.utils.data.DataLoader(rows, 5))
    assert_close(trained(model), want)
