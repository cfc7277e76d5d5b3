"""Writes the program that `torch.export` gives as a `meshplan.v1.Graph`."""
