"""How `vmap` runs a function: on the whole batch, in chunks, or in groups that agree."""
