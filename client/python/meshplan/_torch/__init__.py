"""The names of PyTorch that are private, or that differ between its supported versions."""
