"""Runs a plan on `torch.distributed`.

Each part uses only those after it:

    apply, planned_model  what users call
    dispatch/             finds the program for the model as it is at each step
    step/                 runs a program's stages and micro-batches
    state/                first values, checkpoints and exports
    data/                 reads a step's arguments, and cuts data sets into batches
    program/              checks a program, and builds callable code from it
    parameters/           stores each rank's part of the model's tensors

A plan is untrusted. In `program/`, `validate` checks its structure, `operators` decides what it may
call, and `graphs` lets none of its text become an identifier in generated code.
"""
