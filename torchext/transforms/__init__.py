"""The function transforms, one module each, built on `batching/` and `autograd/`."""
