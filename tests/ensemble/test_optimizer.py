"""An ensemble's optimizer and clipping, against members that each have their own."""

import copy
import importlib
import io

import pytest
import torch
from devices import DEVICE
from ensemble import models
from ensemble.models import assert_same_state, members_of, total
from ensemble.race import BETAS, COMMON, RATES, SWEEPS, Race
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from torchext import Ensemble, _shortcuts, autocast


@pytest.mark.parametrize("shortcut", ["if_it_pays", "never"])
@pytest.mark.parametrize("sweep", SWEEPS)
def test_each_member_trains_as_it_would_alone(sweep, shortcut):
    cls, settings, steps_together = SWEEPS[sweep]
    with _shortcuts.taken(shortcut, "stacked_step"):
        race = Race(cls, settings)
        # RAdam changes its rule at the sixth step.
        race.run(7)
    apart = any("members" in state for state in race.together.state.values())
    assert apart == (shortcut == "never" or not steps_together)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_the_same_gradients_give_the_same_bits(dtype):
    race = Race(optim.AdamW, BETAS, dtype=torch.float32)
    # After the optimizers were made, as a trainer may do it.
    for model in (race.ensemble, *race.members):
        for param in model.parameters():
            param.data = param.data.to(dtype)
    for _ in range(3):
        for name, param in race.ensemble.named_parameters():
            param.grad = torch.randn_like(param)
            for member, grad in zip(race.members, param.grad):
                member.get_parameter(name).grad = grad.clone()
        for each in (race.together, *race.apart):
            each.step()
    assert_same_state(race.ensemble, race.members, rtol=0, atol=0)


@pytest.mark.parametrize("make", [models.frozen, models.tied, models.Remembering])
def test_kinds_of_parameter(make, each_way):
    Race(optim.AdamW, COMMON, make).run(3)


def test_many_members():
    Race(optim.Adam, dict(lr=torch.logspace(-4, -1, 100).tolist()), count=100).run(2)


def test_settings_from_an_array():
    optimizer = Ensemble(members_of(models.mlp)).optimizer(optim.SGD, lr=torch.arange(3.0))
    assert [group["lr"] for group in optimizer.param_groups] == [0, 1, 2]


SCHEDULES = {
    "cosine": lambda o, rate: lr_scheduler.CosineAnnealingLR(o, 6, eta_min=0.005),
    "one cycle": lambda o, rate: lr_scheduler.OneCycleLR(o, rate, total_steps=7),
    "warm-up from zero": lambda o, rate: lr_scheduler.LambdaLR(o, lambda step: step / 4),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SCHEDULES)
def test_schedulers(name, each_way):
    race = Race(optim.AdamW, COMMON)
    race.schedule(SCHEDULES[name])
    race.run(6)


def test_members_part_when_their_settings_do():
    race = Race(optim.NAdam, COMMON)
    race.run(2)
    race.together.param_groups[1]["betas"] = race.apart[1].param_groups[0]["betas"] = (0.5, 0.9)
    race.run(2)


@pytest.mark.parametrize("sweep", ["AdamW", "Adagrad sums", "another library's"])
@pytest.mark.parametrize("way", ["state dict", "deepcopy"])
def test_resuming(sweep, way, each_way):
    cls, settings, _ = SWEEPS[sweep]
    race = Race(cls, settings)
    race.run(2)
    if way == "deepcopy":
        race.ensemble, race.together = copy.deepcopy((race.ensemble, race.together))
    else:
        torch.save((race.ensemble.state_dict(), race.together.state_dict()), file := io.BytesIO())
        weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        race.ensemble = Ensemble(members_of(models.mlp))
        race.together = race.ensemble.optimizer(cls, lr=1.0)
        race.ensemble.load_state_dict(weights), race.together.load_state_dict(state)
    race.run(2)


def test_some_of_the_parameters():
    members = [models.mlp() for _ in range(3)]
    ensemble, x = Ensemble(members), torch.randn(5, 4)
    matrices = [p for p in ensemble.parameters() if p.dim() == 3]
    optimizer = ensemble.optimizer(optim.Adafactor, params=matrices, lr=RATES)

    def closure():
        (loss := total(ensemble(x))).backward()
        return loss

    assert_close(optimizer.step(closure), sum(total(member(x)) for member in members))
    for member, rate in zip(members, RATES):
        total(member(x)).backward()
        optim.Adafactor([member[0].weight, member[2].weight], lr=rate).step()
    assert_same_state(ensemble, members)


def test_a_step_invalidates_a_graph(each_way):
    ensemble = Ensemble(members_of(models.mlp))
    loss = total(ensemble(torch.randn(5, 4).double()))
    loss.backward(retain_graph=True)
    ensemble.optimizer(optim.SGD, lr=RATES).step()
    with pytest.raises(RuntimeError, match=r"modified (by an )?inplace"):
        loss.backward()


def test_grad_scaler(each_way):
    race, x = Race(optim.SGD, COMMON, dtype=torch.float32), torch.randn(5, 4)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**18, backoff_factor=2.0**-12)
    for overflows in (True, False):
        race.together.zero_grad()
        with autocast(DEVICE, torch.float16):
            loss = total(race.ensemble(x).float())
        scaler.scale(loss).backward()
        scaler.unscale_(race.together)
        assert race.ensemble.clip_grad_norm_(1.0).isfinite().all() != overflows
        scaler.step(race.together), scaler.update()
        if overflows:
            assert_same_state(race.ensemble, race.members)
    for member, optimizer in zip(race.members, race.apart):
        total(member(x)).backward()
        nn.utils.clip_grad_norm_(member.parameters(), 1.0)
        optimizer.step()
    # The members ran in float32: a step of 0.1 at most, with float16's error.
    assert_same_state(race.ensemble, race.members, rtol=0, atol=2e-4)


@pytest.mark.parametrize("norm_type", [2.0, 1.0, float("inf")])
@pytest.mark.parametrize("make", [models.frozen, models.tied, models.Remembering])
def test_clipping(make, norm_type):
    members, x, limits = members_of(make), torch.randn(5, 4).double(), [0.1, 1e9, 1]
    ensemble = Ensemble(members)
    assert ensemble.clip_grad_norm_(1.0).tolist() == [0, 0, 0]
    for model in (ensemble, *members):
        total(model(x)).backward()
    norms = ensemble.clip_grad_norm_(limits, norm_type)
    for i, (member, limit) in enumerate(zip(members, limits)):
        assert_close(norms[i], nn.utils.clip_grad_norm_(member.parameters(), limit, norm_type))
        for ours, theirs in zip(ensemble.parameters(), member.parameters()):
            assert_close(None if ours.grad is None else ours.grad[i], theirs.grad)


@pytest.mark.parametrize("form", ["one", "vector", "list"])
@pytest.mark.parametrize("sweep", ["SGD", "AdamW", "foreach", "fused", "Adafactor", "ASGD"])
def test_a_rate_in_a_tensor_is_read_at_each_step(sweep, form, each_way):
    cls, settings, _ = SWEEPS[sweep]
    rates = torch.tensor(0.1 if form == "one" else RATES, dtype=torch.float64)
    race = Race(cls, settings | {"lr": rates})
    if form == "list":
        race.together = race.ensemble.optimizer(cls, **settings | {"lr": list(rates)})
    for _ in range(3):
        race.run(1)
        for optimizer, rate in zip(race.apart, rates.mul_(0.3).expand(3).tolist()):
            optimizer.param_groups[0]["lr"] = rate


def test_a_scheduler_gives_each_its_own_rate_and_leaves_the_tensor_alone():
    race = Race(optim.AdamW, dict(lr=(rate := torch.tensor(0.5, dtype=torch.float64))))
    race.schedule(SCHEDULES["one cycle"])
    race.run(4)
    assert rate == 0.5


@pytest.mark.parametrize("sweep", ["AdamW", "Adafactor"])
def test_global_hooks_run_once_for_a_step(sweep):
    race, seen = Race(*SWEEPS[sweep][:2]), []
    with register_optimizer_step_pre_hook(lambda optimizer, *_: seen.append(optimizer)):
        race.run(1)
    assert seen == [race.together, *race.apart]


@pytest.fixture
def capturable_anywhere(monkeypatch):
    for name in "adam adamax nadam radam rmsprop adadelta".split():  # noqa: SIM905
        module = importlib.import_module(f"torch.optim.{name}")
        monkeypatch.setattr(module, "_get_capturable_supported_devices", lambda **_: [DEVICE])
        # A capturable rule computes its corrections in the dtype of its count.
        monkeypatch.setattr(module, "_get_scalar_dtype", lambda **_: torch.float64)


class HostTraffic(TorchDispatchMode):
    """What a CUDA graph could not hold, were these tensors on a GPU."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op._opname in ("_local_scalar_dense", "lift_fresh", "nonzero", "equal"):
            self.found.append(op._opname)
        return op(*args, **(kwargs or {}))


@pytest.mark.usefixtures("capturable_anywhere")
@pytest.mark.parametrize("in_a_tensor", [False, True])
@pytest.mark.parametrize(
    "sweep", ["SGD", "Adam", "AdamW", "fused", "Adamax", "NAdam", "RAdam", "RMSprop", "Adadelta"]
)
def test_a_whole_step_stays_on_the_device(sweep, in_a_tensor, each_way):
    cls, settings, _ = SWEEPS[sweep]
    settings = settings | ({} if sweep == "SGD" else {"capturable": True})
    if in_a_tensor:
        settings["lr"] = torch.tensor(RATES, dtype=torch.float64)
    race, x = Race(cls, settings), torch.randn(5, 4).double()
    race.run(7)
    with HostTraffic() as traffic:
        race.together.zero_grad()
        total(race.ensemble(x)).backward()
        race.ensemble.clip_grad_norm_([1.0, 2.0, 3.0])
        race.together.step()
    # Members that step apart run torch's own code, which reads a rate that it is given as `alpha`.
    is_apart = any("members" in state for state in race.together.state.values())
    assert not traffic.found or (is_apart and in_a_tensor)
    with HostTraffic() as traffic:
        torch.tensor([1.0]).item()
    assert traffic.found == ["lift_fresh", "_local_scalar_dense"]


def test_a_vector_of_rates_outlasts_loading_and_selecting():
    race = Race(optim.AdamW, dict(lr=(rates := torch.tensor(RATES, dtype=torch.float64))))
    race.run(1)
    race.together.load_state_dict(race.together.state_dict())
    race.select([2, 0, 2, 1])
    rates[2] *= 2
    for optimizer in race.apart[::2]:
        optimizer.param_groups[0]["lr"] *= 2
    race.run(1)
    race.together.load_state_dict(race.together.state_dict())
    before = copy.deepcopy(race.ensemble.state_dict())
    rates.zero_()
    race.together.step()
    assert_close(race.ensemble.state_dict(), before)
