"""Graphs, plans and clusters as protobuf messages and as files. Nothing here imports torch."""
