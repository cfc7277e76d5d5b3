"""Runs a step: every micro-batch, forward and backward, through this rank's stages."""
