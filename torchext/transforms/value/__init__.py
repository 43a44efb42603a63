"""What every transform handles: trees of tensors, stand-ins, and the function itself."""
