"""Where the values of a model's tensors come from and go to: loading, checkpoints and exports."""
