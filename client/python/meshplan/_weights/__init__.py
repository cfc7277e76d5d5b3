"""Where the values of a model's tensors come from and go to. It knows no plans and no ranks."""
