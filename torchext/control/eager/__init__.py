"""Plain Python in which the examples take different paths, and then carry on as one batch.

Note [Rejoining]
A mapped function first runs as it is. If its examples disagree, it runs again *converted*:
rewritten so that each branch, loop, call and assignment goes through this package. Callees are
converted as they are called.

At a condition that differs, each side runs in its own subset (see Note [Subsets]). What the first
side did to Python's state is undone before the second runs, and at the join the two states are
merged: tensors by `where`, containers and objects by structure, numbers into a `PerExampleScalar`,
and anything else, such as tensors of two shapes, into a `PerExampleChoice`. Whatever needs such a
value itself runs once for each case that occurs, in a fork of its own. So does an operator whose
result differs in shape. Per-example values exist only while converted code runs.

That is exact only if every change that a side makes is seen, and no other code meets such a value.
So the user's Python never runs unconverted where that could matter, whoever calls it. Where it
would have to, the run is abandoned and the batch is regrouped. `tests/watching.py` checks this.

    run, changes, aliases, viewers  what one converted run has made and changed
    per_example, merging            values that differ, and the joins that make them
    branches, loops                 the forks that lead to those joins
    containers, iteration           lists and dicts whose members differ, and iterators
    calls, trust, foreign           calls to Python and to C
    overloads, py_builtins          what converted code calls in place of a builtin
    numbers, layers, autograd, rng  calls to torch
    skipped                         gradients for the examples that a branch has left out
    access, operators               attributes, subscripts and operators
    outside, cost                   what a run leaves in older objects, and whether it has paid
    runtime, entry                  the names that converted code uses, and how `vmap` starts a run
"""
