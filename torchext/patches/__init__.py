"""Every patch of torch or CPython, with its reason and a probe. See `_torch/patching.py`.

None changes a result for code that does not use torchext. `tracing` is imported with `compiling/`,
since it needs Dynamo.
"""

from torchext.patches import (  # noqa: F401
    amp,
    autograd,
    compiler,
    generators,
    higher_order,
    modules,
    sharding,
    tensors,
)
