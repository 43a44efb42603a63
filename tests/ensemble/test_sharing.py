"""`share_frozen=True`, against members that each have their own base."""

import copy
import io

import pytest
import torch
from ensemble import models
from ensemble.models import assert_same_state, members_of, stacked
from ensemble.race import COMMON, Race
from ensemble.test_module import check_against_loop, rows, saved_and_loaded
from torch import nn, optim
from torch.testing import assert_close

from torchext import Ensemble
from torchext._torch import versions


class Adapted(models.Layer):
    """Its base's weight is that of every other, and its bias is not."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(4, 4).requires_grad_(False)
        self.base.weight.copy_(torch.arange(16).view(4, 4).cos())

    def forward(self, x):
        return self.base(self.base(x).tanh() + self.linear(x))


def copies_of_the_base(ensemble):
    weight = ensemble.base.weight
    assert weight.shape == (len(ensemble), 4, 4)
    return weight.untyped_storage().nbytes() // weight[0].nbytes


def shared(count=3):
    members = members_of(Adapted, count)
    return Ensemble(members, share_frozen=True), members


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_training_and_steering(chunk_size, each_way, no_loop):
    race = Race(optim.AdamW, COMMON, Adapted, share_frozen=True, chunk_size=chunk_size)
    for indices in ([1], [0, 0, 0, 0]):
        race.run(2)
        race.select(indices)
        race.replace(0)
    race.run(2)
    assert copies_of_the_base(race.ensemble) == 1


KEEPING = {
    "deepcopy": copy.deepcopy,
    "pickle": saved_and_loaded,
    "to": lambda x: x.to(torch.complex128).to(torch.float64),
    "apply": lambda x: x.apply(lambda m: [p.data.mul_(2) for p in m.parameters(False)]),
}


@pytest.mark.filterwarnings("ignore:.*[Cc]omplex")
@pytest.mark.parametrize("name", KEEPING)
def test_what_keeps_it_shared(name):
    ensemble, members = shared()
    ensemble, *members = map(KEEPING[name], (ensemble, *members))
    check_against_loop(ensemble, members)
    assert copies_of_the_base(ensemble) == 1


@pytest.mark.parametrize("change", ["unfreeze", "reset", "replace", "load"])
def test_members_that_come_to_differ_get_their_own(change):
    ensemble, members = shared()
    if change == "unfreeze":
        for model in (ensemble, *members):
            model.requires_grad_()
    elif change == "reset":
        for models_ in ([ensemble], members):
            torch.manual_seed(1)
            for model in models_:
                model.base.reset_parameters()
    else:
        members[1].base.weight.neg_()
        if change == "replace":
            ensemble[1] = members[1]
        else:
            ensemble.load_state_dict(Ensemble(members).state_dict())
    check_against_loop(ensemble, members)
    assert copies_of_the_base(ensemble) == 3


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("source_shares", [False, True])
@pytest.mark.parametrize("target_shares", [False, True])
def test_the_state_dict_has_one_format(source_shares, target_shares, assign):
    members = members_of(Adapted)
    for member in members:
        member.base.weight.mul_(2)
    source = nn.Sequential(Ensemble(members, share_frozen=source_shares))
    target = nn.Sequential(Ensemble(members_of(Adapted), share_frozen=target_shares))
    torch.save(source.state_dict(), file := io.BytesIO())
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=assign)
    check_against_loop(target[0], members)
    is_shared = source_shares if assign else target_shares
    assert copies_of_the_base(target[0]) == (1 if is_shared else 3)


def test_the_members_are_left_alone():
    ensemble, members = shared()
    before = members[0].base.weight.clone()
    ensemble.load_state_dict({key: value * 2 for key, value in ensemble.state_dict().items()})
    assert_close(members[0].base.weight, before)


def test_every_parameter_may_be_shared():
    members, x = [nn.Linear(4, 4).double().requires_grad_(False)] * 3, rows()
    ensemble = Ensemble(members, share_frozen=True)
    assert_close(ensemble(x), stacked([member(x) for member in members]))
    assert_same_state(ensemble, members)


def test_compiled():
    ensemble, members = shared()
    ensemble.compile(backend="aot_eager", fullgraph=versions.FITS_DYNAMO)
    check_against_loop(ensemble, members)
