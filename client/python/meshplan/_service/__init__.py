"""The gRPC client of a meshplan server. Nothing here imports torch."""
