"""What the derivatives share: recording a graph, and deriving one mode from the other."""
