"""Gets batches to a step: cuts up data sets, and checks and assembles a step's arguments."""
