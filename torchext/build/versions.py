"""The versions of torch that torchext is tested with, for errors that another may have caused."""

import contextlib
from collections.abc import Iterator

import torch

TESTED_TORCH = "2.11 to 2.16"


@contextlib.contextmanager
def naming_the_version() -> Iterator[None]:
    """Names the tested versions in the error, if a private name of torch's is missing."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        is_torchs = isinstance(error, AttributeError) or (error.name or "").split(".")[0] == "torch"
        if not is_torchs:
            raise
        raise ImportError(
            f"torchext needs something that torch {torch.__version__} lacks ({error}). It is "
            f"tested with torch {TESTED_TORCH}: install one of those, or a newer torchext."
        ) from error
