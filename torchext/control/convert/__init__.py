"""Rewrites a function so that all it does goes through a back end. It knows nothing of torch.

A back end is a namespace, which converted code has as `rt`. `control/eager/runtime.py` is one.

    if x > 0:            branch = rt.if_stmt(rt.gt(x, 0), lambda: (y,), ('y',))
        y = f(x)         if branch.taken:
    else:                    y = rt.callee(f)(x)
        y = x            if branch.orelse():
                             y = x
                         branch.join()

    while x > 1:         loop = rt.Loop(None, lambda: (x,), ('x',), ('x',))
        x = x / 2        while loop.resumes() and loop.keeps(rt.gt(x, 1)):
                             x = rt.truediv(x, 2)
                         loop.join()

So a back end may run both sides of a branch, and yet every statement stays in its own frame:
scopes, generators and the depth of recursion are Python's own.

The lambda is never called: its closure has the cells of the variables that the statement assigns.
Next come the names of those that are read after it and, for a loop, those that a later iteration
reads. `break`, `continue` and `return` become flags, which are ordinary variables, and what follows
them runs only while the flag is true. A loop's first argument, unless None, names its flag.

    source          finds a function's source, and compiles the result
    lowering        `match`, comprehensions and other syntax, in terms of plainer Python
    statements      control flow, with the liveness that `analysis` computes
    expressions     expressions, and all other statements
"""
