"""Chooses the program for each step, and gets a new one from a server if the model has changed."""
