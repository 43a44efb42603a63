"""Rewrites a function so that all it does goes through a back end. It knows nothing of torch.

A back end is a namespace, which converted code has as `rt`. `control/eager/runtime.py` is one.

    if x > 0:             def if_body():
        y = f(x)              nonlocal y
                              y = rt.callee(f)(x)
                          rt.if_stmt(rt.binary('gt', x, 0), if_body, None, lambda: (y,), ('y',))

| Statement | Call |
|---|---|
| `if` | `if_stmt(test, body, orelse, state, live)` |
| `while` | `while_stmt(guard, test, body, state, live, carried)` |
| `for` | `for_stmt(guard, items, body, state, live, carried)` |

An empty block is None. `state` is never called: its closure has the cells of the variables that
the statement assigns. `live` names those that are read after it, and `carried` those that a later
iteration reads. `break`, `continue` and `return` become flags, which are ordinary variables, and
what follows them becomes an `if` on the flag. A loop's `guard`, unless None, returns its flag.

    source          finds a function's source, and compiles the result
    statements      control flow, with the liveness that `analysis` computes
    expressions     expressions, and all other statements
"""
