"""Watches the Python state that a model's code reads and writes, besides its tensors' values.

A graph freezes whatever Python values the trace saw. These modules record which those were, so that
a later step can tell whether the graph is still true.
"""
