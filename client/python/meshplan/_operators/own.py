"""The operators `torch.ops.meshplan`, which graphs and programs may hold beside ATen's.

Importing this registers them.
"""

import torch

from meshplan._operators.definitions import causal_attention, routed_linear

NAMESPACE = "meshplan"
# These are no registered operators: the node says what each does.
COLLECTIVE, WITH_BACKWARD = "meshplan.collective", "meshplan.with_backward"
OPAQUE_CALL = "opaque.call"  # Its arguments are the call's number, and a list of tensors.


_library = torch.library.Library(NAMESPACE, "DEF")
for _function in (routed_linear, causal_attention):
    _library.define(
        torch.library.infer_schema(_function, mutates_args=(), op_name=_function.__name__)
    )
    _library.impl(_function.__name__, _function, "CompositeImplicitAutograd")
