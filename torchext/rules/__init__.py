"""Batching rules for rarer operators, one file for each family. `registry` says how to add one."""

# Importing them registers them.
from torchext.rules import (  # noqa: F401
    attention,
    cuda,
    derivatives,
    embedding,
    grouped,
    linalg,
    losses,
    normalization,
    optimizers,
    random,
    recurrent,
    searching,
    selection,
    signal,
    sparse,
    spatial,
    strided,
    transformer,
)
