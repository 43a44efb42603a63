"""`vmap(fuse=True)`: one example's whole program as a kernel, in which each runs its own loops.

Note [Fusing]
This is a second back end for `control/convert/`. At every call it runs the converted function once,
on tensors with no values, and records what it does: both sides of a branch, and a loop's body once.
The kernel is looked up by that record. Captured tensors and Python's numbers are its arguments, so
nothing can go stale, and there are no guards.

The recording changes nothing outside itself: whatever would, or is not known not to, raises
`Unfusable` first. So it can be repeated, and the batch can then run as it would without `fuse`.
What a loop carries is learnt by such repeats, and kept in a `Plan` for the next call.

A join copies each side's value into one new buffer. A write to any of those would no longer reach
its aliases, and so is refused.

A function that is refused runs on the eager back end, which offers each loop to `parts`.

    program                 the record: buffers, views of them, and steps
    recording, operators    torch's operators as steps, and those as statements of C++
    signatures              what a schema says of an operator, and the layouts of its results
    numbers                 Python's numbers, where they differ between the examples
    flow                    branches, loops and their joins
    runtime, calls          the names that converted code uses, and what it may call
    py_builtins             builtins and solvers that may branch, in Python
    source, prelude         the C++, which holds no text of the user's
    cpu, cuda               compiling and launching it
    entry                   recording until a plan settles, and running the record
    parts, stand_ins        one loop of a function that runs eagerly
"""
