"""Catches, while a model is traced, the calls and effects that `torch.export` drops or refuses."""
