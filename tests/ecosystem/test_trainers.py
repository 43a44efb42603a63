"""Real runs of Hugging Face's Trainer and of Lightning, against a loop under `torch.autocast`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchext
from torchext.amp import Policy, mixed_precision

NOT_INSTALLED = "the test extra is not installed"
# Low precision apart from the linear layers, as `with_linear_in_float32` arranges by hand.
POLICY = Policy().move("linear", "float32")


def with_linear_in_float32(model):
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.forward = torch.autocast("cpu", enabled=False)(
                lambda x, module=module: F.linear(x.float(), module.weight, module.bias)
            )
    return model


def by_a_loop(model, loss, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for batch in batches:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("bf16, reentrant", [(False, False), (True, True)])
def test_hugging_face(bf16, reentrant, tmp_path):
    pytest.importorskip("accelerate", reason=NOT_INSTALLED)
    transformers = pytest.importorskip("transformers", reason=NOT_INSTALLED)
    sizes = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=4)
    config = transformers.LlamaConfig(vocab_size=32, use_cache=False, **sizes)
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(32, (6,))
    reference = with_linear_in_float32(copy.deepcopy(model))
    # The Trainer drops a column that `forward` does not name.
    rows = [{"input_ids": tokens, "labels": tokens, "comment": "unused"}] * 3
    arguments = transformers.TrainingArguments(
        tmp_path,
        **dict(use_cpu=True, bf16=bf16, per_device_train_batch_size=1, num_train_epochs=1),
        **dict(optim="sgd", learning_rate=0.5, lr_scheduler_type="constant", max_grad_norm=0),
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": reentrant},
        **dict(report_to="none", disable_tqdm=True),
    )
    trainer = transformers.Trainer(
        mixed_precision(model, policy=POLICY), arguments, train_dataset=rows
    )
    trainer.train()

    @torch.autocast("cpu")
    def loss(model, tokens):
        return model(tokens[None], labels=tokens[None]).loss

    want = by_a_loop(reference, loss, [tokens] * 3)
    assert_close(model.state_dict(), want)
    assert trainer.predict(rows).predictions.dtype == "float32"
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-3")
    assert_close(saved.state_dict(), want)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3))

    def forward(self, x):
        return checkpoint(self.body, x, use_reentrant=False)


def fit(model, make_optimizer, batches, folder, **options):
    lightning = pytest.importorskip("lightning", reason=NOT_INSTALLED)

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(batch).sin().sum()

        def configure_optimizers(self):
            return make_optimizer()

    quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, default_root_dir=folder, **quiet, **options
    )
    trainer.fit(Task(), batches)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning(precision, tmp_path):
    model, batches = Net(), torch.randn(3, 5, 2, 4)
    reference = with_linear_in_float32(copy.deepcopy(model))
    mixed_precision(model, policy=POLICY)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    fit(model, lambda: optimizer, iter(batches), tmp_path, precision=precision)
    loss = torch.autocast("cpu")(lambda model, x: model(x).sin().sum())
    assert_close(model.state_dict(), by_a_loop(reference, loss, batches))


def test_a_sweep_in_lightning(tmp_path):
    members, batches = [Net().double() for _ in range(2)], torch.randn(3, 5, 2, 4).double()
    ensemble, untrained = torchext.Ensemble(members), copy.deepcopy(members[1].state_dict())
    fit(ensemble, lambda: ensemble.optimizer(torch.optim.SGD, lr=[0.5, 0]), iter(batches), tmp_path)
    trained = by_a_loop(members[0], lambda model, x: model(x).sin().sum(), batches)
    assert_close([member.state_dict() for member in ensemble], [trained, untrained])
