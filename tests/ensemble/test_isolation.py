"""Nothing that happens to one member reaches another."""

import copy
import threading
import types
import warnings

import pytest
import torch
from devices import DEVICE
from ensemble import models
from ensemble.models import assert_same_state, members_of, stacked, total
from ensemble.race import SWEEPS, Race
from oracles import OwnCheckpoint
from torch import nn, optim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torchext import Ensemble, _shortcuts, autocast, cond, vmap


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sweep", ["SGD", "AdamW", "Adafactor"])
def test_a_poisoned_member_changes_no_bit_of_another(sweep, dtype, poison, each_way):
    def odd_cnn():
        layers = nn.Conv2d(1, 5, 3), nn.BatchNorm2d(5), nn.ReLU(), nn.Conv2d(5, 3, 3), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(12, 3))

    def trained(members):
        ensemble, (cls, settings, _) = Ensemble(members), SWEEPS[sweep]
        optimizer = ensemble.optimizer(cls, **settings)
        for x in batches:
            optimizer.zero_grad()
            with autocast(DEVICE, dtype, enabled=dtype is not None):
                total(ensemble(x).float()).backward()
            ensemble.clip_grad_norm_(1.0)
            optimizer.step()
        return [member.state_dict() for member in ensemble]

    members, batches = [odd_cnn() for _ in range(3)], torch.randn(2, 4, 1, 6, 6)
    want = trained(members)
    nn.init.constant_(members[1][0].weight, poison)
    got = trained(members)
    assert got[1]["5.weight"].isnan().all()
    assert_close(got[::2], want[::2], rtol=0, atol=0)


# ---- Parameters that only some members use


class Added(models.Experts):
    def forward(self, x):
        y = self.gate(x)
        if y.mean() > 0:
            y += self.left(x)
        return y


class Picked(models.Experts):
    """Both experts run, and one is thrown away."""

    def forward(self, x):
        left, right = self.left(x), self.right(x)
        return left if self.gate(x).mean() > 0 else right


class Indexed(models.Experts):
    def forward(self, x):
        for i in range(int(self.gate(x).mean().abs() * 8)):
            x = [self.left, self.right][int(x[0, i % 4] > 0)](x).tanh()
        return x * self.gate.bias


class Silent(models.Experts):
    """A gradient of zero is still a gradient."""

    def forward(self, x):
        return self.left(x) * 0 if self.gate(x).mean() > 0 else self.right(x)


class Recomputed(models.Experts):
    def forward(self, x):
        return checkpoint(super().forward, x * self.gate.bias, use_reentrant=True)


class Hidden(models.Experts):
    def forward(self, x):
        return OwnCheckpoint.apply(super().forward, x * self.gate.bias)


class HiddenInBranches(models.Experts):
    def forward(self, x):
        return OwnCheckpoint.apply(self.left if self.route(x) else self.right, x * self.gate.bias)


ROUTED = [models.Experts, Recomputed, Hidden, Added, Picked, Indexed, Silent]


@pytest.mark.parametrize("chunk_size", [None, 1, 3])
@pytest.mark.parametrize("make", ROUTED)
def test_an_unused_parameter_stands_still(make, chunk_size, each_way, no_loop):
    Race(optim.AdamW, dict(lr=0.1, weight_decay=0.5), make, 7, chunk_size=chunk_size).run(4)


@pytest.mark.parametrize("make", [*ROUTED, HiddenInBranches])
def test_an_unused_parameter_when_members_regroup(make, may_loop):
    with _shortcuts.without_rejoining():
        Race(optim.AdamW, dict(lr=0.1, weight_decay=0.5), make, 12).run(4)


@pytest.mark.parametrize("sweep", [name for name in SWEEPS if name != "another library's"])
def test_an_unused_parameter_with_each_optimizer(sweep):
    Race(*SWEEPS[sweep][:2], models.Experts).run(8)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("one_pass", [True, False])
@pytest.mark.parametrize("count", [2, 6])
def test_use_accumulates_with_the_gradient(count, one_pass, set_to_none):
    race = Race(optim.AdamW, dict(lr=0.1, weight_decay=0.5), Silent, count)
    for xs in torch.randn(8, 2, 1, 4).double() * 3:
        for model, optimizer in race.pairs():
            losses = [total(model(x)) for x in xs]
            optimizer.zero_grad(set_to_none)
            for loss in [sum(losses)] if one_pass else losses:
                loss.backward()
            optimizer.step()
    assert_same_state(race.ensemble, race.members)


def test_only_outputs_that_reach_the_loss_count_and_so_does_a_penalty():
    class TwoHeads(models.Experts):
        def forward(self, x):
            left, right = self.left(x), self.right(x)
            return (left, right) if self.gate(x).mean() > 0 else (right, left)

    race = Race(optim.AdamW, dict(lr=0.1, weight_decay=0.5), TwoHeads, 6)
    for x in torch.randn(4, 1, 4).double() * 3:
        for model, optimizer in race.pairs():
            optimizer.zero_grad()
            (total(model(x)[0]) + model.left.bias.square().sum()).backward()
            optimizer.step()
    assert_same_state(race.ensemble, race.members)


@pytest.mark.parametrize("chunk_size", [None, 1, 2])
def test_a_gradient_of_zero_in_another_librarys_checkpoint_is_still_one(chunk_size):
    class Dead(models.Experts):
        def forward(self, x):
            block = lambda x: self.left(x) * self.route(x)  # noqa: E731
            return OwnCheckpoint.apply(block, x * self.gate.bias)

    Race(optim.AdamW, dict(lr=0.1, weight_decay=0.5), Dead, 7, chunk_size=chunk_size).run(3)


@pytest.mark.parametrize("chunk_size", [None, 3])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_use_in_another_librarys_checkpoint_accumulates(set_to_none, chunk_size):
    race = Race(optim.AdamW, dict(lr=0.1, weight_decay=0.5), Hidden, 6, chunk_size=chunk_size)
    for xs in torch.randn(4, 2, 1, 4).double() * 9:
        for model, optimizer in race.pairs():
            optimizer.zero_grad(set_to_none)
            for x in xs:
                total(model(x)).backward()
            optimizer.step()
    assert_same_state(race.ensemble, race.members)


def test_a_member_that_is_an_ensemble_trains_as_one_model():
    def pair():
        return Ensemble(members_of(models.Experts, 2))

    Race(optim.AdamW, dict(lr=0.1, weight_decay=0.5), pair, 6).run(4)


@pytest.mark.parametrize("branch", ["if", "cond"])
def test_an_unused_parameter_when_compiled(branch):
    """Alone, a compiled `cond` gives zeros for what the other branch uses, and `if` gives None."""

    class Gated(models.Experts):
        def forward(self, x):
            return cond(self.route(x), lambda x: self.left(x), lambda x: self.right(x), (x,))

    make = Gated if branch == "cond" else models.Experts
    race, x = Race(optim.AdamW, dict(lr=0.1, weight_decay=0.5), make, 5), torch.randn(1, 4).double()
    for model, optimizer in race.pairs():
        total(torch.compile(model, backend="aot_eager")(x)).backward()
        optimizer.step()
    torch.compiler.reset()
    assert_same_state(race.ensemble, race.members)


def test_use_is_seen_under_vmap():
    race = Race(optim.AdamW, dict(lr=0.1, weight_decay=0.5), models.Experts, 6)
    for model, optimizer in race.pairs():
        total(
            vmap(lambda t, model=model: model(torch.ones(4).double()) * t)(torch.arange(3))
        ).backward()
        optimizer.step()
    assert_same_state(race.ensemble, race.members)


def test_use_is_seen_through_a_write_to_the_output():
    race = Race(optim.AdamW, dict(lr=0.1, weight_decay=0.5), models.Experts, 6)
    for model, optimizer in race.pairs():
        model.register_forward_hook(lambda module, args, y: y.div_(2))
        total(model.train()(torch.arange(4.0).double().view(1, 1, 4))).backward()
        optimizer.step()
    assert_same_state(race.ensemble, race.members)


@pytest.mark.parametrize("make", [models.Experts, models.Tempered])
def test_a_checkpoint_around_members_that_part(make):
    race = Race(optim.AdamW, dict(lr=0.1, weight_decay=0.5), make, 6)
    for x in torch.randn(3, 5, 4).double():
        for model, optimizer in race.pairs():
            optimizer.zero_grad()
            checkpoint(lambda x, model=model: total(model(x)), x, use_reentrant=False).backward()
            optimizer.step()
    assert_same_state(race.ensemble, race.members)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_in_members_that_run_alone(reentrant, may_loop):
    class Short(models.Layer):
        def __init__(self):
            super().__init__()
            self.length = int(torch.randint(1, 5, ()))

        def forward(self, x):
            block = lambda x: (x * self.linear.bias.norm()).tanh()  # noqa: E731
            return checkpoint(block, self.linear(x[: self.length]), use_reentrant=reentrant).sum()

    Race(optim.SGD, dict(lr=0.1), Short).run(2)


def test_a_number_that_differs_is_not_taken_for_one_outside_a_call():
    class Hooked(models.Tempered):
        def forward(self, x):
            (y := self.linear(x)).register_hook(
                lambda grad: grad * grad.new_tensor(self.temperature)
            )
            return y

    with pytest.raises(RuntimeError, match="used outside their call"):
        Ensemble(members_of(Hooked, 4))(torch.ones(4).double()).sum().backward()


# ---- GradScaler


def with_a_scaler(model, optimizer, batches, init_scale=2.0**16, weight=1.0, clip=None):
    scaler = torch.amp.GradScaler(DEVICE, init_scale)
    for x in batches:
        optimizer.zero_grad()
        with autocast(DEVICE, torch.float16):
            losses = (model(x).float() - x).square().mean((-1, -2)) * weight
        scaler.scale(losses.sum()).backward()
        if clip:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_value_(model.parameters(), clip)
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale()


@pytest.mark.parametrize("sweep", ["SGD", "AdamW", "fused", "Adafactor"])
def test_a_member_skips_only_its_own_steps(sweep, each_way):
    race = Race(*SWEEPS[sweep][:2], dtype=torch.float32)
    scalers = [torch.amp.GradScaler(DEVICE, 64.0) for _ in race.pairs()]
    for overflowing in (1, None, 0, 0, None, None):
        x, weights = torch.randn(5, 4), torch.ones(3, 1, 1)
        if overflowing is not None:
            weights[overflowing] = 1e38
        for (model, optimizer), scaler, weight in zip(race.pairs(), scalers, (weights, *weights)):
            optimizer.zero_grad()
            scaler.scale((model(x).sin() * weight).sum()).backward()
            scaler.unscale_(optimizer)
            # It turns an infinity into a number.
            nn.utils.clip_grad_value_(model.parameters(), 5.0)
            scaler.step(optimizer)
            scaler.update()
    # Adam divides by gradients that are little more than float32's rounding.
    assert_same_state(race.ensemble, race.members, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("weight", [1.0, 1e-4])
def test_a_diverged_member_does_not_take_the_scale_with_it(weight):
    members, batches = [models.mlp() for _ in range(3)], torch.randn(60, 16, 4)
    rates = [0.05 / weight, 1e4 / weight, 0.02 / weight]
    ensemble = Ensemble(members)
    with pytest.warns(UserWarning, match="member 1 overflows at every scale") as caught:
        optimizer = ensemble.optimizer(optim.SGD, lr=rates)
        scale = with_a_scaler(ensemble, optimizer, batches, weight=weight)
    assert len(caught) == 1
    for i in (0, 2):
        optimizer = optim.SGD(members[i].parameters(), rates[i])
        assert scale == with_a_scaler(members[i], optimizer, batches, weight=weight)
        # Two steps of float16, for weights of about 1.
        assert_close(ensemble[i].state_dict(), members[i].state_dict(), rtol=0, atol=2e-3)


def test_a_member_with_large_gradients_gets_the_scale_that_it_needs():
    members, batches = [models.mlp() for _ in range(2)], torch.randn(30, 16, 4)
    ensemble, weights, rates = Ensemble(members), torch.tensor([1.0, 1e3]), [0.05, 5e-5]
    with warnings.catch_warnings(action="error"):
        optimizer = ensemble.optimizer(optim.SGD, lr=rates)
        scale = with_a_scaler(ensemble, optimizer, batches, weight=weights)
    scales = [
        with_a_scaler(member, optim.SGD(member.parameters(), rate), batches, weight=weight)
        for member, rate, weight in zip(members, rates, weights)
    ]
    assert scale == scales[1] < scales[0] / 100
    # Two steps of float16, for weights of about 1.
    assert_same_state(ensemble, members, rtol=0, atol=2e-3)


def test_a_scaler_with_other_optimizers_is_as_it_was():
    Ensemble([models.mlp()]).optimizer(optim.SGD)
    model, before = (model := models.mlp()), copy.deepcopy(model.state_dict())
    optimizer = optim.SGD(model.parameters())
    assert with_a_scaler(model, optimizer, torch.randn(2, 16, 4), 2.0**40) == 2.0**38
    assert_close(model.state_dict(), before)


# ---- What the members share


class Preparing(models.Experts):
    """Changes its inputs, and an object of its own."""

    def __init__(self):
        super().__init__()
        self.schedule = types.SimpleNamespace(steps=0, seen={})

    def forward(self, x, batch, state):
        x /= 4
        batch["shift"].add_(1)
        state.position += 1
        self.schedule.steps += 1
        self.schedule.seen[len(self.schedule.seen)] = True
        y = super().forward(x) + batch["shift"] * batch.pop("scale") * state.position
        return y * self.schedule.steps * len(self.schedule.seen)


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("chunk_size", [1, 2])
def test_chunks_change_no_value(chunk_size, needs_gradient, each_way):
    class Straight(Preparing):
        def route(self, x):
            return True

    members, x = members_of(Straight, 5), torch.randn(5, 4).double().requires_grad_(needs_gradient)

    def call(model):
        inputs = x.clone(), {"shift": torch.ones(4), "scale": 2}, types.SimpleNamespace(position=0)
        return model(*inputs), (inputs[0].detach(), inputs[1], inputs[2].position)

    ensemble = Ensemble(members, chunk_size=chunk_size)
    for _ in range(2):
        (got, after), (want, afters) = call(ensemble), zip(*map(call, members))
        assert_close((got, after), (stacked(want), afters[0]))
    if needs_gradient:
        assert_close(*(torch.autograd.grad(total(y), x) for y in (got, want)))


@pytest.mark.parametrize("count", [3, 12])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_groups_do_not_repeat_a_write_to_the_input(count, mode, may_loop):
    class Scaling(models.Experts):
        def forward(self, x):
            x /= 4
            return super().forward(x)

    members, x = members_of(Scaling, count), torch.randn(1, 4).double() * 9
    with _shortcuts.without_rejoining(), mode():
        got = Ensemble(members)(given := x.clone())
    assert_close((got, given), (stacked([m(x.clone()) for m in members]), x / 4))


@pytest.mark.parametrize("rows", [5, 300_000])
@pytest.mark.parametrize("write", [lambda x: x.data.div_(4), lambda x: x.clamp_(-9, 9)])
def test_chunks_and_writes_that_are_hard_to_see(write, rows):
    members, x = members_of(lambda: nn.Linear(4, 2)), torch.randn(rows, 4).double()
    ensemble = Ensemble(members, chunk_size=1)
    got = ensemble.map(lambda member, x: (write(x), member(x))[1])(x.clone())
    assert_close(got, stacked([member(write(x.clone())) for member in members]))
    got.sum().backward()


def test_inputs_that_share_memory(each_way):
    def scaled(member, x, first):
        return member(x.div_(4)) + first

    members, x = members_of(lambda: nn.Linear(4, 2)), torch.randn(5, 4).double()
    want = stacked([scaled(member, y := x.clone(), y[:, :1]) for member in members])
    assert_close(Ensemble(members).map(scaled)(y := x.clone(), y[:, :1]), want)
    with pytest.raises(RuntimeError, match="each would repeat a write"):
        Ensemble(members, chunk_size=1).map(scaled)(y := x.clone(), y[:, :1])


def test_chunks_in_inference_mode():
    members = [nn.Sequential(nn.ELU(inplace=True), nn.Linear(4, 4)) for _ in range(3)]
    ensemble = Ensemble(members, chunk_size=1)
    with torch.inference_mode():
        x = torch.randn(5, 4)
        assert_close(ensemble(x.clone()), stacked([m(x.clone()) for m in members]))


def test_chunks_and_a_tensor_inside_an_object():
    class Counting(models.Layer):
        def forward(self, x, state):
            return self.linear(x) * state.count.add_(1)

    member, x = Counting(), torch.ones(4)
    member.state = types.SimpleNamespace(count=torch.zeros(()))
    ensemble, state = Ensemble([member] * 2, chunk_size=1), copy.deepcopy(member.state)
    assert_close(ensemble(x, state), member.linear(x).expand(2, -1))
    assert state.count == 1
    with pytest.raises(RuntimeError, match="each would repeat a write"):
        ensemble.map(lambda member: member(x, member.state))()


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_a_log_among_the_inputs_gets_every_members_entry(chunk_size):
    class Logging(models.Layer):
        def forward(self, x, log):
            log.append(self.linear(x).sum().item())
            return x

    members, x, got, want = members_of(Logging, 4), torch.ones(4).double(), [0.0], [0.0]
    Ensemble(members, chunk_size=chunk_size)(x, got)
    for member in members:
        member(x, want)
    assert_close(got, want)


def test_threads():
    members, x, results = members_of(models.normed), torch.randn(5, 4).double(), []
    ensemble = Ensemble(members).eval()
    want = stacked([member.eval()(x) for member in members]), ensemble.state_dict()

    def serve():
        results.extend((ensemble(x), ensemble.state_dict()) for _ in range(50))

    threads = [threading.Thread(target=serve) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(results, [want] * 200)
