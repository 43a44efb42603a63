"""Compiled code holds a policy's casts, so it must not be reused under another policy.

The compiler may be imported only after a region has begun. So the hook is on an object of torch's
that every compilation makes first, and it hooks the compiler when one does so inside a region.
"""

import functools
from typing import Any

from torch._guards import GuardsContext

from torchext._native import C


def install() -> None:
    initialize = GuardsContext.__init__

    @functools.wraps(initialize)
    def __init__(context: GuardsContext) -> None:
        initialize(context)
        if C.current_region() is not None:
            _hook_the_compiler()

    GuardsContext.__init__ = __init__  # type: ignore[method-assign,assignment]


@functools.cache
def _hook_the_compiler() -> None:
    from torch._dynamo.output_graph import OutputGraph
    from torch._dynamo.source import GlobalStateSource
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCacheDetails

    add_guards, describe = OutputGraph.init_ambient_guards, AOTAutogradCacheDetails.__init__

    def init_ambient_guards(graph: OutputGraph) -> None:
        add_guards(graph)
        # Code from outside every region needs none: a tensor's guard sees our dispatch key.
        if digest := C.digest_of_policies():
            graph.guards.add(GlobalStateSource().make_guard(_guard_on(digest)))

    def __init__(details: Any, *args: Any, **kwargs: Any) -> None:
        """All of its attributes go into the key of the cache on disk."""
        describe(details, *args, **kwargs)
        if digest := C.digest_of_policies():
            details.torchext_policies = digest

    OutputGraph.init_ambient_guards = init_ambient_guards  # type: ignore[method-assign,assignment]
    AOTAutogradCacheDetails.__init__ = __init__  # type: ignore[method-assign,assignment]


def _guard_on(digest: str) -> Any:
    def AUTOCAST_POLICY(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(
            lambda _: C.digest_of_policies() == digest,
            ["torchext's autocast policy is unchanged"],
            guard.user_stack,
        )

    return AUTOCAST_POLICY
