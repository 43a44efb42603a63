"""Per-example gradients as a value, and the statistics that need not build them.

Note [Factors]
A shared weight's gradient for one example is a sum over the few rows that the example has, of the
outer product of the layer's input and its output gradient. During a backward pass under `vmap`, the
operator that would compute it gives a `Deferred` tensor instead, which holds those factors.

A `Term` is one use of a weight. A `Block` is a weight's gradients for some of the examples:
`Factored`, a sum of terms, or `Built`, a dense tensor. `ParamGrads` has a whole batch's blocks.

A factor is copied before anything writes to it. A `Deferred` that is built is rounded as in a loop.
A statistic is not: it takes the factors as they are, and accumulates in at least float32, so it is
no further from the exact value. An example whose factors overflow, underflow or nearly cancel is
built, a few at a time. Everything here is immutable, and must be called with autocast off.
"""
