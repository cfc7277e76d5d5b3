"""The internals of transformers: its private names, and public ones that it does not document.

transformers is optional. A function here imports it only when it is given one of its models.
"""
