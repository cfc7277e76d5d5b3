"""Runs `torch.export` on a model, and explains why when it fails."""
