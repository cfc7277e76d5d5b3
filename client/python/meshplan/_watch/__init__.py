"""The Python state that a model's code reads and writes, besides the values of its tensors.

A graph is true only while what its trace read stays as it was. `tables` finds that state, `guards`
checks it before each step, and `numbers` keeps a number that changes out of the graph.
"""
