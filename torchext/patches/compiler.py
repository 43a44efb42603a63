"""`torch.compile` around our transforms and regions. Each waits for the compiler's import."""

import sys
from typing import Any

import torch

from torchext._torch.patching import Patch
from torchext.amp.policy import Policy
from torchext.amp.region import autocast
from torchext.core.compiler import is_in_transform
from torchext.core.native import C
from torchext.patches.probes import in_vmap, rows


@Patch(
    "transform",
    reason="Compiled code would get wrappers, so inside a transform it runs eagerly",
    probe=lambda: in_vmap(torch.compile(lambda _: torch.compiler.is_compiling())) is False,
).installs("torch._dynamo.eval_frame:DynamoStance.stance")
def _make_the_stance_depend_on_the_thread() -> None:
    sys.modules["torch._dynamo.eval_frame"].DynamoStance.stance = property(
        _stance, lambda self, stance: vars(self).update(stance=stance)
    )


def _stance(holder: Any) -> str:
    return "force_eager" if is_in_transform() else vars(holder)["stance"]


def _recompiles_for_a_policy() -> bool:
    graphs: list[Any] = []
    square = torch.compile(lambda x: x @ x, backend=lambda graph, _: graphs.append(graph) or graph)  # type: ignore[func-returns-value]
    for policy in (Policy(), Policy().move("mm", "float32")):
        autocast("cpu", policy=policy)(square)(rows())
    return len(graphs) == 2


policies = Patch(
    "autocast region",
    reason="Compiled code holds a policy's casts, so it must not be reused under another",
    probe=_recompiles_for_a_policy,
)


@policies.replaces("torch._dynamo.output_graph:OutputGraph.init_ambient_guards")
def _add_guards(graph: Any) -> None:
    from torch._dynamo.source import GlobalStateSource

    def AUTOCAST_POLICY(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(
            lambda _: C.digest_of_policies() == digest,
            ["torchext's autocast policy is unchanged"],
            guard.user_stack,
        )

    _add_guards.original(graph)
    # Code from outside every region needs none: a tensor's guard sees our dispatch key.
    if digest := C.digest_of_policies():
        graph.guards.add(GlobalStateSource().make_guard(AUTOCAST_POLICY))


@policies.replaces("torch._functorch._aot_autograd.autograd_cache:AOTAutogradCacheDetails.__init__")
def _describe(details: Any, *args: Any, **kwargs: Any) -> None:
    # All of its attributes go into the key of the cache on disk.
    _describe.original(details, *args, **kwargs)
    if digest := C.digest_of_policies():
        details.torchext_policies = digest
