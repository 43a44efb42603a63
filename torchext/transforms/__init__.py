"""The function transforms. Their public names are in `torchext`."""
