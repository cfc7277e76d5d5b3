"""Stores each rank's part of the model's tensors, in the objects that the user's model holds."""
