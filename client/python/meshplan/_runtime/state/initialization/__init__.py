"""Gives a model on the meta device the values that building it on a real device would give.

No rank has room for the whole model, so each computes only its own part. These modules know nothing
about plans or ranks: they fill the slices that they are given.
"""
