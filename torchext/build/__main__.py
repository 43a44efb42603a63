"""`python -m torchext.build` builds ahead of time and prints the binary's path."""

from torchext.build import ensure_built

print(ensure_built())
