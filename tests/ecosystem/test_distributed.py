"""Two gloo processes on loopback, against one process in plain PyTorch."""

import os
import re
import runpy
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from ecosystem import ranks
from torch.testing import assert_close

ROOT = Path(__file__).parents[2]


def torchrun(script, *args):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }
    with subprocess.Popen(
        [*launcher, *address, script, *args],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output = process.communicate(timeout=300)[0]
        finally:
            # Unlike a kill, this lets the launcher stop its workers.
            process.terminate()
    assert process.returncode == 0, output
    return output


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(ranks.__file__, folder)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("span", ["step", "run"])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_training_matches_one_process(trained, wrapper, span):
    # Batched by hand, since a loop would round its bfloat16 sums in other places.
    model = ranks.Model(vmap=lambda func: func)
    ranks.train(model, lambda: torch.autocast("cpu", torch.bfloat16, cache_enabled=False), [0, 1])
    for results in trained:
        assert_close(results[wrapper, span], dict(model.state_dict()))


@pytest.mark.parametrize("order", ["inside", "around", "checkpoint"])
def test_each_rank_clips_its_own_examples(trained, order):
    model, expected = ranks.members()[0][:], []
    total = [torch.zeros_like(p) for p in model.parameters()]
    for shards in ranks.private_batches():
        for row in torch.cat(shards):
            grads = torch.autograd.grad(model(row).sin().sum(), list(model.parameters()))
            scale = min(1, 0.3 / torch.nn.utils.get_total_norm(grads))
            total = [x + scale * grad for x, grad in zip(total, grads)]
        expected.append(total)
    for results in trained:
        assert_close(results["ddp", "clipped", order], expected[1:])
        assert "cannot be used with fully_shard" in results["fsdp", "clipped"]


@pytest.mark.parametrize("rule", ranks.OPTIMIZERS)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_an_ensemble_matches_its_members(trained, wrapper, rule):
    expected = []
    for member, rate in zip(ranks.members(), ranks.RATES):
        optimizer = ranks.OPTIMIZERS[rule](member.parameters(), lr=rate)
        clip = partial(torch.nn.utils.clip_grad_norm_, list(member.parameters()))
        expected.append((ranks.train_clipped(member, optimizer, clip, [0, 1]), member.state_dict()))
    for results in trained:
        assert_close(results[wrapper, rule], expected)


@pytest.mark.parametrize("wrapper, refusal", [("ddp", "before select_"), ("fsdp", "are sharded")])
def test_a_wrapped_ensemble_is_steered(trained, wrapper, refusal):
    def afresh(*_):
        return (new := ranks.members()[0]), torch.optim.Adam(new.parameters(), lr=ranks.RATES[2])

    expected = []
    for member, rate, replace in zip(ranks.members(), ranks.RATES, [None, None, afresh]):
        optimizer = torch.optim.Adam(member.parameters(), lr=rate)
        expected.append(
            ranks.steer(member, optimizer, replace or (lambda *same: same), [0, 1]).state_dict()
        )
    for results in trained:
        assert_close(results[wrapper, "steered"][0], expected)
        assert refusal in results[wrapper, "steered"][1]


def test_the_sharded_ensemble_matches_members_trained_alone(monkeypatch):
    pytest.importorskip("sklearn", reason="the examples extra is not installed")
    script = ROOT / "examples" / "distributed.py"
    # Three members, so that the shards differ in size.
    output = torchrun(script, "--members=3", "--epochs=1")

    monkeypatch.syspath_prepend(script.parent)
    example = runpy.run_path(str(script))
    images, labels, test_images, test_labels = example["load_split"]()
    votes = []
    for member in map(example["new_member"], range(3)):
        optimizer = torch.optim.Adam(member.parameters(), lr=0.01)
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
        for batch in order.split(32):
            optimizer.zero_grad()
            F.cross_entropy(member(images[batch]), labels[batch]).backward()
            optimizer.step()
        votes.append(member(test_images).softmax(-1))
    expected = F.nll_loss(torch.stack(votes).mean(0).log(), test_labels).item()
    loss = float(re.search(r"3 CNNs on 2 processes: .* loss (\S+)", output)[1])
    # It is printed to four places, after 45 steps of float32 rounding.
    assert loss == pytest.approx(expected, abs=2e-4)


def test_transforms_through_a_sharded_model():
    torchrun(Path(__file__).with_name("sharded.py"))
