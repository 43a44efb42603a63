"""`Ensemble` against a loop over its members."""

import copy
import inspect
import io
import pickle
import types

import pytest
import torch
from devices import DEVICE, only_on_the_cpu
from ensemble import models
from ensemble.models import assert_same_state, members_of, stacked, total
from torch import nn
from torch.testing import assert_close

import torchext
from torchext import Ensemble, _shortcuts

KINDS = {
    "batch norm": models.normed,
    "cnn": models.cnn,
    "tied": models.tied,
    "frozen": models.frozen,
    "parametrized": models.parametrized,
    "hooks for weights": models.with_hooks_for_weights,
    "assigned buffers": models.Averaging,
    "plain attributes": models.Remembering,
    "containers": models.Filling,
    "a shared container": models.Sharing,
    "an object": models.Annealing,
    "branching": models.Branching,
    "checkpointed": models.Checkpointed,
    "running numbers": models.Running,
    "numbers of its own": models.Tempered,
    "hooks on parameters": models.masked,
    "a layer alone": lambda: nn.BatchNorm1d(4),
    "lstm": lambda: nn.LSTM(4, 3),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0),
}


def rows(*shape):
    return torch.randn(*shape, 5, 4, dtype=torch.float64)


def check_against_loop(ensemble, members):
    for training in (True, True, False):
        x = rows()
        got = ensemble.train(training)(x)
        want = stacked([member.train(training)(x) for member in members])
        assert_close(got, want)
        total(got).backward(), total(want).backward()
    assert_same_state(ensemble, members)
    for name, param in ensemble.named_parameters():
        grads = [member.get_parameter(name).grad for member in members]
        assert_close(param.grad, torch.stack(grads) if param.requires_grad else None)
    x = rows()
    for twin, member in zip(ensemble, members, strict=True):
        assert type(twin).__name__ == type(member).__name__
        assert_close(twin(x), member(x))


@pytest.mark.parametrize("kind", KINDS)
def test_outputs_gradients_and_state(kind, each_way, no_loop):
    members = members_of(KINDS[kind], 5)
    check_against_loop(Ensemble(members), members)


@pytest.mark.parametrize("count, chunk_size", [(1, None), (3, 1), (80, 32)])
@pytest.mark.parametrize(
    "kind",
    [
        "assigned buffers",
        "plain attributes",
        "containers",
        "branching",
        "running numbers",
        "numbers of its own",
    ],
)
def test_sizes(kind, count, chunk_size, no_loop):
    members = members_of(KINDS[kind], count)
    check_against_loop(Ensemble(members, chunk_size=chunk_size), members)


@pytest.mark.parametrize("count", [3, 24])
def test_members_that_regroup(count, may_loop):
    members = members_of(models.Branching, count)
    with _shortcuts.without_rejoining():
        check_against_loop(Ensemble(members), members)


def test_the_members_are_left_alone():
    members = members_of(models.normed)
    before = copy.deepcopy([member.state_dict() for member in members])
    ensemble = Ensemble(nn.ModuleList(members))
    total(ensemble(rows())).backward()
    ensemble.optimizer(torch.optim.SGD, lr=1.0).step()
    ensemble.eval().float()
    assert_close([member.state_dict() for member in members], before)
    assert all(m.training and m[0].weight.grad is None for m in members)


def test_a_member_is_a_copy():
    members = members_of(models.tied)
    ensemble = Ensemble(members)
    last = ensemble[-1]
    assert last[0].weight is last[2].weight and last[0] is last[3]
    assert_close(last.state_dict(), members[2].state_dict())
    assert last[0].bias.untyped_storage().nbytes() == 4 * 8
    nn.init.zeros_(last[0].weight)
    assert_same_state(ensemble, members)
    assert_close(ensemble[torch.tensor(1)].state_dict(), members[1].state_dict())


def test_one_module_many_times():
    model = models.mlp().double()
    ensemble = Ensemble([model] * 3)
    check_against_loop(ensemble, [copy.deepcopy(model) for _ in range(3)])


class Pair(models.Layer):
    def forward(self, x, other=None, *, negate=False):
        y = self.linear(x) + (0 if other is None else other["shift"])
        return -y if negate else y


def test_in_dims():
    members, xs, shifts = members_of(Pair), rows(3), rows(3)
    own = stacked([m(x, {"shift": s}, negate=True) for m, x, s in zip(members, xs, shifts)])
    assert_close(Ensemble(members, 0)(xs, {"shift": shifts, "tag": "a"}, negate=True), own)
    assert_close(Ensemble(members, 0)(x=xs, other={"shift": shifts}, negate=True), own)
    assert_close(
        Ensemble(members, -1)(xs.movedim(0, -1), None),
        stacked([m(x) for m, x in zip(members, xs)]),
    )
    mixed = stacked([m(xs[0], {"shift": s}) for m, s in zip(members, shifts)])
    assert_close(Ensemble(members, (None, {"shift": 0}))(xs[0], {"shift": shifts}), mixed)
    keyword = stacked([m(x, {"shift": shifts[0]}) for m, x in zip(members, xs)])
    assert_close(Ensemble(members, (0,))(xs, other={"shift": shifts[0]}), keyword)


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_dropout(chunk_size):
    members, x = [nn.Dropout() for _ in range(3)], torch.ones(1000)
    ensemble = Ensemble(members, chunk_size=chunk_size)
    masks = ensemble(x)
    assert len(masks.unique(dim=0)) == 3 and (masks.mean(1) - 1).abs().max() < 0.15
    assert len(Ensemble(members, randomness="same", chunk_size=chunk_size)(x).unique(dim=0)) == 1
    assert_close(ensemble.eval()(x), x.expand(3, -1))
    ensemble.train().p = 1.0
    assert ensemble(x).count_nonzero() == 0 and ensemble[0].p == 1.0


def test_numbers_that_differ_in_more_than_eight_values(no_loop):
    class Attending(nn.Module):
        def __init__(self, rate):
            super().__init__()
            self.rate = rate

        def forward(self, x):
            attended = nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=self.rate)
            dropped = nn.functional.dropout(x.abs(), self.rate)
            return nn.functional.leaky_relu(x, self.rate) * (1 - self.rate), dropped, attended

    members, x = [Attending(i / 12) for i in range(12)], torch.randn(1, 100, 50)
    scaled, dropped, attended = Ensemble(members)(x)
    assert_close(scaled, stacked([member(x)[0] for member in members]))
    assert_close(dropped.eq(0).float().mean((1, 2, 3)), torch.arange(12) / 12, rtol=0, atol=0.05)
    assert_close(attended[0], members[0](x)[2])


def test_a_members_own_train_is_used():
    class FrozenStatistics(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[1].eval()
            return self

    members = members_of(lambda: FrozenStatistics(*models.normed()))
    check_against_loop(Ensemble(members), members)


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize(
    "kind",
    [
        "tied",
        "assigned buffers",
        "plain attributes",
        "lstm",
        "running numbers",
        "numbers of its own",
    ],
)
def test_copies(kind, duplicate):
    members, x = members_of(KINDS[kind]), rows()
    ensemble = Ensemble(members)
    for module in (ensemble, *members):
        module(x)
    twin = duplicate(ensemble)
    for param in ensemble.parameters():
        nn.init.zeros_(param)
    check_against_loop(twin, members)


@pytest.mark.parametrize("assign", [False, True])
def test_as_a_submodule(assign):
    members = members_of(models.normed)
    source, target = (nn.Sequential(Ensemble(x)) for x in (members, members_of(models.normed)))
    assert list(source.state_dict()) == [f"0.{key}" for key in members[0].state_dict()]
    target.load_state_dict(source.state_dict(), assign=assign)
    x = rows().float()
    assert_close(target.float().eval()(x), stacked([m.float().eval()(x) for m in members]))


def test_hooks():
    members, x, seen = members_of(models.mlp), rows(), []
    for member in members:
        member.register_forward_pre_hook(lambda module, args: (args[0] * 2,))
        member[0].register_forward_hook(lambda module, args, y: y + module.bias)
    ensemble = Ensemble(members)
    ensemble.register_forward_hook(lambda module, args, y: y.mean(0))
    ensemble.register_full_backward_hook(lambda module, _, grads: seen.append(grads[0].shape))
    ensemble.register_load_state_dict_pre_hook(lambda module, *_: seen.append(module))
    output = ensemble(x.requires_grad_())
    assert_close(output, stacked([member(x) for member in members]).mean(0))
    output.sum().backward()
    ensemble.load_state_dict(ensemble.state_dict())
    assert seen == [x.shape, ensemble]


def test_buffers_keep_their_identity_unless_assigned():
    ensemble = Ensemble(members_of(models.normed), chunk_size=2)
    before = list(ensemble.buffers())
    ensemble(rows())
    assert all(a is b for a, b in zip(before, ensemble.buffers(), strict=True))


def test_an_error_leaves_the_ensemble_usable():
    members = members_of(models.Remembering)
    ensemble = Ensemble(members)
    with pytest.raises(RuntimeError, match=r"cannot be multiplied|Expected size"):
        ensemble(rows()[:, :3])
    check_against_loop(ensemble, members)


def test_an_object_with_members_tensors_does_not_depend_on_chunks(each_way):
    class Gaussian(models.Layer):
        def forward(self, x):
            self.posterior = torch.distributions.Normal(self.linear(x), 1.0)
            return self.posterior.log_prob(x), types.SimpleNamespace(loc=self.posterior.loc)

    members, x = members_of(Gaussian), rows()
    densities, posterior = Ensemble(members)(x)
    assert_close(densities, stacked([member(x)[0] for member in members]))
    with pytest.raises(RuntimeError, match="vmap"):
        posterior.loc + 1


@pytest.mark.parametrize("make", [models.normed, lambda: nn.Linear(4, 2)])
def test_an_ensemble_of_ensembles(make, no_loop):
    groups, x = [members_of(make, 2) for _ in range(3)], rows()
    nested = Ensemble(map(Ensemble, groups))
    assert_close(nested(x), stacked([stacked([m(x) for m in group]) for group in groups]))
    assert_close(nested[2][1].state_dict(), groups[2][1].state_dict())


def test_inside_transforms(each_way, no_loop):
    members, xs = members_of(models.mlp), rows(2)
    ensemble = Ensemble(members)
    params = {name: p.detach() for name, p in ensemble.named_parameters()}
    gradient = torchext.grad(lambda own, x: total(torchext.functional_call(ensemble, own, x)))
    got = torchext.vmap(gradient, (None, 0))(params, xs)

    def by_autograd(member, x):
        return dict(zip(params, torch.autograd.grad(total(member(x)), list(member.parameters()))))

    assert_close(got, stacked([stacked([by_autograd(m, x) for m in members]) for x in xs]))


def test_compiled():
    members, x = members_of(models.Averaging), rows()
    ensemble = Ensemble(members)
    compiled = torch.compile(ensemble, backend="eager")
    for _ in range(2):
        assert_close(compiled(x), stacked([member(x) for member in members]))
    assert_same_state(ensemble, members)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype, each_way, no_loop):
    members, x = [models.cnn().eval() for _ in range(3)], torch.randn(5, 4)
    ensemble = Ensemble(members)
    with torchext.autocast(DEVICE, dtype):
        got = ensemble(x)
    with torch.autocast(DEVICE, dtype):
        want = stacked([member(x) for member in members])
    # Batched kernels round in other places: allow two steps of the largest value.
    assert_close(got, want, rtol=0, atol=2 * torch.finfo(dtype).eps * want.abs().max().item())
    got.sum().backward()
    assert {p.grad.dtype for p in ensemble.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    "layer, shape, runs",
    [
        (lambda: nn.Conv2d(1, 32, 1), (2, 1, 16, 16), 1),
        (lambda: nn.Conv2d(1, 32, 1), (6, 1, 64, 64), 2),
        (lambda: nn.Linear(2, 256), (8192, 2), 4),
        (lambda: nn.TransformerEncoderLayer(2, 1, 512, dropout=0.0), (2, 2048, 2), 4),
    ],
)
@only_on_the_cpu("the chunks are for its caches")
def test_large_members_run_a_few_at_a_time(layer, shape, runs):
    members, x, calls = [layer() for _ in range(4)], torch.randn(shape), []
    want = stacked([member(x) for member in members])
    for member in members:
        member.register_forward_hook(lambda *_: calls.append(None))
    assert_close(Ensemble(members)(x), want)
    assert len(calls) == runs


def test_forward_has_the_members_signature():
    ensemble = Ensemble(members_of(Pair))
    for each in (ensemble, copy.deepcopy(ensemble), torchext.amp.mixed_precision(ensemble)):
        assert str(inspect.signature(each.forward)) == "(x, other=None, *, negate=False)"
