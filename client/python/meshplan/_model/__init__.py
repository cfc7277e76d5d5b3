"""Names and describes the tensors of a PyTorch model and of its arguments.

Capture and the runtime both use these modules, so they agree on what each tensor is called.
"""
