"""What `torch.compile` does with our transforms and regions. It is imported only there.

Note [Compiling]
Dynamo knows nothing of levels or wrappers. It traces the user's function alone, on one example,
into a subgraph. That guards the Python values that the function reads, and makes inputs of the
tensors that it captures. The outer graph gets one node, which applies the real transform to the
subgraph. AOTAutograd runs that node, and so records the aten operators that our rules give.

What one example looks like is found by starting the transform on fake tensors, so no transform has
code of its own here. Whatever fails on the way is a graph break, and runs eagerly.

    values          between Dynamo's variables and real containers of fake tensors
    transforms      a transform as a node, and an `autograd.Function` inside one
    modules         `functional_call` inside one
    regions         autocast as a pair of nodes
    effects         what a branch, a loop or a checkpoint may not do
    control         `cond` and `while_loop` as nodes, which run `primitives`

All that it uses of Dynamo's internals is in `_torch/dynamo.py` and `patches/tracing.py`.
"""

from torchext.compiling import control, modules, regions, transforms  # noqa: F401
