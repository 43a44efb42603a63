"""Plain Python in which the examples take different paths, and then carry on as one batch.

Note [Rejoining]
A mapped function first runs as it is. If its examples disagree, it runs again *converted*:
rewritten so that each branch, loop, call and assignment goes through this package. Callees are
converted as they are called.

At a condition that differs, each side runs in its own region (see Note [Regions]). What the first
side did to Python's state is undone before the second runs, and at the join the two states are
merged: tensors by `where`, containers and objects by structure, numbers into a `Varying`, and
anything else into an `Either`. Those two exist only while converted code runs.

That is exact only if every change that a side makes is seen. So whatever could make one unseen is a
*doubt*, which abandons the run, and the batch is regrouped instead.

    source, syntax, liveness            find a function's source, and rewrite it
    run, logs                           what one converted run has made and changed
    varying, merging, branches          values that differ, joins, and the forks that lead to them
    numbers, trust, calls, builtins     calls
    layers, gradients                   calls to layers with a rate that differs, and to autograd
    access, operators                   attributes, subscripts and operators
    runtime, entry                      what converted code sees, and what `vmap` does
"""
