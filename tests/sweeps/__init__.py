"""Sweeps over PyTorch's own samples. The tests run them, and `python -m sweeps` prints them."""

import devices

# Before torch's samples are imported, which ask what the machine has.
devices.select()
