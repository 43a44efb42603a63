"""Real runs of Hugging Face's Trainer and of Lightning, against a loop under `torch.autocast`."""

import copy
from functools import partial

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


def trainer_in(folder, **options):
    lightning = pytest.importorskip("lightning", reason=NOT_INSTALLED)
    quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
    return lightning.Trainer(
        accelerator="cpu", max_epochs=1, default_root_dir=folder, **quiet, **options
    )


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning(precision, tmp_path):
    lightning = pytest.importorskip("lightning", reason=NOT_INSTALLED)

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(batch).sin().sum()

        def configure_optimizers(self):
            return torch.optim.SGD(model.parameters(), lr=0.5)

    model, batches = Net(), torch.randn(3, 5, 2, 4)
    reference = with_linear_in_float32(copy.deepcopy(model))
    mixed_precision(model, policy=POLICY)
    trainer_in(tmp_path, precision=precision).fit(Task(), iter(batches))
    loss = torch.autocast("cpu")(lambda model, x: model(x).sin().sum())
    assert_close(model.state_dict(), by_a_loop(reference, loss, batches))


# The second diverges.
RATES = [0.5, 1e30, 0.1]


def assert_two_end_as_alone(ensemble, members, **tolerance):
    assert not all(param.abs().max() < 1e3 for param in ensemble[1].parameters())
    for i in (0, 2):
        assert_close(ensemble[i].state_dict(), members[i].state_dict(), **tolerance)


@pytest.mark.filterwarnings("ignore:Ensemble. member 1 overflows")
@pytest.mark.parametrize("scaled", [False, True])
def test_a_sweep_in_lightning(scaled, tmp_path):
    lightning = pytest.importorskip("lightning", reason=NOT_INSTALLED)

    class Task(lightning.LightningModule):
        def __init__(self, model, make_optimizer):
            super().__init__()
            self.model, self.make_optimizer = model, make_optimizer

        def training_step(self, batch):
            return self.model(batch).float().square().sum()

        def configure_optimizers(self):
            return self.make_optimizer()

    class Sweep(Task):
        def configure_gradient_clipping(self, optimizer, gradient_clip_val, **_):
            self.model.clip_grad_norm_(gradient_clip_val)

    def train(task):
        scaler = torch.amp.GradScaler("cpu", 2.0**8)
        precision = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        options = dict(plugins=precision if scaled else None, gradient_clip_val=0.3)
        trainer_in(tmp_path, **options).fit(task, iter(batches))

    members, batches = [Net() for _ in RATES], torch.randn(6, 5, 2, 4)
    ensemble = torchext.Ensemble(members)
    train(Sweep(ensemble, lambda: ensemble.optimizer(torch.optim.SGD, lr=RATES, momentum=0.5)))
    for member, rate in zip(members, RATES):
        train(Task(member, partial(torch.optim.SGD, member.parameters(), rate, momentum=0.5)))
    # Two steps of float16, for weights of about 1.
    assert_two_end_as_alone(ensemble, members, **dict(rtol=0, atol=2e-3) if scaled else {})


@pytest.mark.parametrize("max_grad_norm", [0.3, 0])
def test_a_sweep_in_hugging_faces_trainer(max_grad_norm, tmp_path):
    pytest.importorskip("accelerate", reason=NOT_INSTALLED)
    transformers = pytest.importorskip("transformers", reason=NOT_INSTALLED)
    sizes = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=4)
    config = transformers.LlamaConfig(vocab_size=32, **sizes)
    members = [transformers.LlamaForCausalLM(config) for _ in RATES]
    rows = [{"input_ids": x, "labels": x, "comment": "unused"} for x in torch.randint(32, (16, 6))]

    def trainer_for(model, optimizer):
        arguments = transformers.TrainingArguments(
            tmp_path,
            **dict(use_cpu=True, per_device_train_batch_size=2, gradient_accumulation_steps=2),
            **dict(num_train_epochs=1, max_grad_norm=max_grad_norm, warmup_steps=1),
            **dict(save_strategy="no", report_to="none", disable_tqdm=True),
        )
        return transformers.Trainer(
            model, arguments, train_dataset=rows, optimizers=(optimizer, None)
        )

    def clip_each(parameters, max_norm):
        trainer.accelerator.unscale_gradients()
        return ensemble.clip_grad_norm_(max_norm).nanmedian()

    ensemble = torchext.Ensemble(members)
    ensemble.register_forward_hook(lambda module, args, output: {"loss": output.loss.sum()})
    trainer = trainer_for(ensemble, ensemble.optimizer(torch.optim.SGD, lr=RATES))
    trainer.accelerator.clip_grad_norm_ = clip_each
    trainer.train()
    for member, rate in zip(members, RATES):
        trainer_for(member, torch.optim.SGD(member.parameters(), rate)).train()
    assert_two_end_as_alone(ensemble, members)
