"""The operators `torch.ops.meshplan`, which graphs and programs may hold beside ATen's.

Importing this registers them.
"""

import inspect

import torch

from meshplan._operators import (
    checked_attention,
    definitions,
    fused_attention,
    masked_attention,
    recurrences,
    scored_attention,
    split_attention,
)

NAMESPACE = "meshplan"
# These are no registered operators: the node says what each does.
COLLECTIVE, WITH_BACKWARD = "meshplan.collective", "meshplan.with_backward"
FOR_CHUNKS, COMPILED = "meshplan.for_chunks", "meshplan.compiled"
LATER_ROUNDS, TILED = "meshplan.later_rounds", "meshplan.tiled"
GATHERED_FP8 = "meshplan.gathered_fp8"
OPAQUE_CALL = "opaque.call"  # Its arguments are the call's number, and a list of tensors.
COUNT, MASKED_ATTENTION = "meshplan.count", "meshplan.masked_attention"
GATED_DELTA_RULE, LINEAR_RECURRENCE = "meshplan.gated_delta_rule", "meshplan.linear_recurrence"
STATE_SPACE = "meshplan.state_space"
RECURRENCES = GATED_DELTA_RULE, LINEAR_RECURRENCE, STATE_SPACE


_library = torch.library.Library(NAMESPACE, "DEF")
for _module in definitions, fused_attention, recurrences, split_attention:
    for _name, _function in inspect.getmembers(_module, inspect.isfunction):
        if _function.__module__ != _module.__name__ or _name.startswith("_"):
            continue
        _library.define(torch.library.infer_schema(_function, mutates_args=(), op_name=_name))
        _library.impl(_name, _function, "CompositeImplicitAutograd")
masked_attention.register(_library)
checked_attention.register(_library)
scored_attention.register(_library)
