"""Runs a graph again in backward, in place of saving its activations."""

import functools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.utils import checkpoint as torch_checkpoint

from meshplan._apply import operators
from meshplan._apply.graphs import Call
from meshplan.v1 import graph_pb2

_aten = torch.ops.aten
# The kernels whose results a kept node keeps.
_KEPT_KERNELS = {
    _aten.dot,
    _aten.mv,
    _aten.addmv,
    _aten.mm,
    _aten.addmm,
    _aten.bmm,
    _aten.baddbmm,
    _aten.convolution,
    _aten._grouped_mm,
    _aten.mkldnn_rnn_layer,
    _aten._scaled_dot_product_flash_attention_for_cpu,
    _aten._scaled_dot_product_flash_attention,
    _aten._scaled_dot_product_efficient_attention,
    _aten._scaled_dot_product_cudnn_attention,
}
# Normalizations update these, and their schemas do not say so.
_STATISTICS = {"running_mean", "running_var"}


class Checkpoint:
    """A graph as a checkpoint region. It is called like the graph's module."""

    def __init__(self, module: fx.GraphModule, graph: graph_pb2.Graph, selective: bool) -> None:
        self._module, self._selective = module, selective
        self._written = _written_inputs(graph)

    def __call__(self, call: Call, *inputs: Tensor) -> Any:
        # What the graph writes, such as a batch norm's statistics, must advance once. So the
        # region saves copies to recompute from, and only the first run gets the originals.
        originals = {index: inputs[index] for index in self._written}
        saved = [x.clone() if index in originals else x for index, x in enumerate(inputs)]

        def run(*given: Tensor) -> Any:
            return self._module(call, *(originals.pop(i, x) for i, x in enumerate(given)))

        def keeps(_: Any, kernel: OpOverload, /, *_args: Any, **_kwargs: Any) -> bool:
            return call.in_kept_node and kernel.overloadpacket in _KEPT_KERNELS

        selective = functools.partial(torch_checkpoint.create_selective_checkpoint_contexts, keeps)
        return torch_checkpoint.checkpoint(
            run,
            *saved,
            use_reentrant=False,
            preserve_rng_state=False,  # `call.randomness` does it.
            early_stop=True,
            context_fn=selective if self._selective else torch_checkpoint.noop_context_fn,
        )


def _written_inputs(graph: graph_pb2.Graph) -> set[int]:
    """The indices of the inputs that a node may write, directly or through a view."""
    bases = defaultdict(set, {value.name: {index} for index, value in enumerate(graph.inputs)})
    written: set[int] = set()
    for node in graph.nodes:
        if not node.op.startswith("aten."):  # Collectives and custom operators write nothing.
            continue
        op = operators.resolve(node, custom_ops=())
        given = operators.arguments_by_name(op, node)
        for formal in op._schema.arguments:
            read = bases[given[formal.name].value] if formal.name in given else set()
            if formal.is_write or formal.name in _STATISTICS:
                written |= read
            if formal.alias_info is not None:
                for output in node.outputs or [node.name]:
                    bases[output] |= read
    return written
