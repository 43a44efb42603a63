"""The function transforms, one module each. Their public names are in `torchext`.

They are built on `value/`, `batching/` and `autograd/`, and `hooks/` is built on them.
"""
