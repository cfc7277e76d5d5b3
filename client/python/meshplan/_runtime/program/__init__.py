"""Checks a plan's program, and builds its segments as functions that PyTorch can run."""
