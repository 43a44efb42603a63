"""Sweeps over PyTorch's own samples. The tests run them, and `python -m sweeps` prints them."""
