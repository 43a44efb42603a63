"""Each patch is declared once, has a probe that needs it, and is in the manual."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import torchext
from torchext._torch import patching, versions

if versions.FITS_DYNAMO:
    import torchext.compiling
    import torchext.patches.tracing

ROOT = Path(__file__).parents[1]

# A patch cannot be taken back, so each probe runs in a fork of a process that has installed none.
PROBING = """
import json, os, sys, numpy, torch, torch._dynamo, torch.distributed.fsdp, torchext
from torchext._torch import patching, versions
from torchext.patches.probes import passes

torch.set_num_threads(1)
install, patching.install = patching.install, lambda when: None
if versions.FITS_DYNAMO:
    import torchext.compiling, torchext.patches.tracing

def probe(patch, is_installed):
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    if not is_installed:
        patch.steps.clear()
    for when in {when for each in patching.declared for when in each.when}:
        install(when)
    os._exit(not passes(patch.probe))

print(json.dumps({x.targets[0]: [probe(x, True), probe(x, False)] for x in patching.declared}))
"""


def run(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_each_probe_passes_with_its_patch_and_fails_without():
    found = json.loads(run(PROBING))
    if not torchext.patches.amp._replayable():
        del found["torch._C:_CUDAGraph.replay"]  # This build of torch has no graph to replay.
    assert len(found) > 20
    assert {name: pair for name, pair in found.items() if pair != [True, False]} == {}


def test_nothing_is_patched_twice():
    targets = [target for patch in patching.declared for target in patch.targets]
    assert len(targets) == len(set(targets))


@pytest.mark.skipif(not versions.FITS_DYNAMO, reason="The patches of this Dynamo are not declared")
def test_the_manual_has_the_table():
    def row(patch):
        targets = ", ".join(f"`{name}`" for name in patch.names())
        return f"| {targets} | {' or '.join(patch.when)} | {patch.reason} |"

    section = (ROOT / "docs/architecture.md").read_text().partition("## Patches")[2]
    rows = re.findall(r"^\| `.*", section.partition("\ntorchext also")[0], re.MULTILINE)
    assert sorted(rows) == sorted(map(row, patching.declared))


def test_a_patch_waits_for_its_module_and_imports_none():
    run("""
import sys, torch, torchext
torchext.autocast("cpu")(torchext.vmap(torch.neg))(torch.ones(2))
assert "torch._dynamo" not in sys.modules and "torch.distributed.fsdp" not in sys.modules
from torch.distributed.fsdp import FSDPModule
assert hasattr(FSDPModule, "_call_impl")
""")


def test_another_thread_compiles_while_this_one_is_in_a_transform():
    run("""
import torch, torchext
from concurrent.futures import ThreadPoolExecutor
is_compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
def func(x):
    assert ThreadPoolExecutor(1).submit(lambda: is_compiled(torch.zeros(())).item()).result() == 1
    return is_compiled(x)
assert torchext.vmap(func)(torch.zeros(2)).tolist() == [0, 0]
""")
