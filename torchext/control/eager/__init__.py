"""Plain Python in which the examples take different paths, and then carry on as one batch.

Note [Rejoining]
A mapped function first runs as it is. If its examples disagree, it runs again *converted*:
rewritten so that each branch, loop, call and assignment goes through this package. Callees are
converted as they are called.

At a condition that differs, each side runs in its own subset (see Note [Subsets]). What the first
side did to Python's state is undone before the second runs, and at the join the two states are
merged: tensors by `where`, containers and objects by structure, numbers into a `PerExampleScalar`,
and anything else into a `PerExampleChoice`. Those two exist only while converted code runs.

That is exact only if every change that a side makes is seen. So whatever could make one unseen
abandons the run, and the batch is regrouped instead.

    run, logs                   what one converted run has made and changed
    per_example, merging        values that differ, and the joins that make them
    branches, loops             the forks that lead to those joins
    calls, trust, overloads     calls, and what converted code calls in place of a builtin
    numbers, layers, autograd   calls to torch
    access, operators           attributes, subscripts and operators
    runtime, entry              the names that converted code uses, and how `vmap` starts a run
"""
