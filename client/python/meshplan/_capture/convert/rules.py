"""Gives the node of a custom operator its rule: what it returns, saves and computes.

The server cannot run an operator that it does not have. So the operator runs here on fake tensors,
and the user's `OpRule` overrides what that shows.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.flop_counter import FlopCounterMode

from meshplan._capture.convert.sizes import SizeWriter
from meshplan._capture.tracing import diagnose, folding
from meshplan._errors import InvalidRequest, require_type
from meshplan._formats.op_rule import OpRule
from meshplan._model.tensor_types import can_have_gradient, empty_as, type_of
from meshplan._operators import own
from meshplan._operators.names import operator_name
from meshplan._torch import pytree
from meshplan._torch.operators import NEWER_THAN_SERVER, OpOverload, schema
from meshplan._torch.tensors import storage_id, tensors_in
from meshplan._torch.tracing import FakeTensor, FakeTensorMode
from meshplan.v1 import graph_pb2

Rule = OpRule | Callable[..., OpRule]


class Rules:
    """The `rules` that the user has given to `capture`, by operator."""

    def __init__(self, given: Mapping[Any, Rule]) -> None:
        require_type("rules", given, Mapping, "a mapping")
        self._given = {operator_name("a key of rules", op): rule for op, rule in given.items()}
        self._unused = set(self._given)

    def check_all_used(self) -> None:
        if self._unused:
            raise InvalidRequest(f"rules has {min(self._unused)}, which the model does not call")

    def write(
        self, node: fx.Node, op: OpOverload, message: graph_pb2.Node, sizes: SizeWriter
    ) -> None:
        is_built_in = op.namespace in ("aten", own.NAMESPACE)
        is_built_in = is_built_in and message.op not in NEWER_THAN_SERVER
        if is_built_in and message.op not in self._given:
            return
        self._unused.discard(message.op)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
        if sizes.table:
            args, kwargs = _largest((args, kwargs), sizes)
        rule = self._given.get(message.op, OpRule())
        rule = rule(*args, **kwargs) if callable(rule) else rule
        if not isinstance(rule, OpRule):
            raise InvalidRequest(f"the rule of {message.op} is a {type(rule).__name__}, no OpRule")

        fields = {k: v for k, v in dataclasses.asdict(rule).items() if v is not None}
        if not is_built_in or fields.keys() - {"sharding"}:
            if any(formal.alias_info for formal in schema(op).arguments):
                reason = f"{message.op} writes or returns an operand. Make it return new tensors"
                raise diagnose.refusal(reason, node)
            fields = _observe(op, args, kwargs) | fields
            for output, result in zip(fields["outputs"], folding.tensors_of(node), strict=True):
                output.sizes.extend(sizes.type_of(result).sizes)
        try:
            message.rule.CopyFrom(graph_pb2.OpRule(**fields))
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"the rule of {message.op} has a bad field: {error}") from None


def _largest(call: Any, sizes: SizeWriter) -> Any:
    """The arguments as they are for the largest batch."""
    mode = FakeTensorMode()

    def enlarge(x: Any) -> Any:
        if isinstance(x, Tensor):
            return FakeTensor(mode, sizes.largest(x), x.device)
        if isinstance(x, torch.SymFloat):
            return sizes.table[sizes.index(x)].value
        return sizes.bound(x) if isinstance(x, torch.SymInt) else x

    return pytree.tree_map(enlarge, call)


def _observe(op: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    """The fields of a rule, from one call in which all that can have a gradient needs one."""
    operands: list[Tensor] = []
    saved: list[Tensor] = []

    def stand_in(like: Tensor) -> Tensor:
        operands.append(empty_as(like).requires_grad_(can_have_gradient(like)))
        return operands[-1]

    def pack(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    with FakeTensorMode(allow_non_fake_inputs=True), FlopCounterMode(display=False) as counter:
        args, kwargs = pytree.tree_map_only(Tensor, stand_in, (args, kwargs))
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            outputs = tensors_in(op(*args, **kwargs))
        fwd_flop = counter.get_total_flops()
        roots = [output for output in outputs if output.requires_grad]
        try:
            torch.autograd.backward(roots, [torch.empty_like(root) for root in roots])
            bwd_flop = counter.get_total_flops() - fwd_flop
        except Exception:  # It has no backward, or none that runs without data.
            bwd_flop = 2 * fwd_flop

    storages = {storage_id(x): x.untyped_storage().nbytes() for x in saved}

    def take_saved(tensors: list[Tensor]) -> list[int]:
        keys = (storage_id(tensor) for tensor in tensors)
        return [index for index, key in enumerate(keys) if storages.pop(key, None) is not None]

    return {
        "outputs": [type_of(output) for output in outputs],
        "saved_operands": take_saved(operands),
        "saved_outputs": take_saved(outputs),
        "saved_bytes": sum(storages.values()),
        "fwd_flop": fwd_flop,
        "bwd_flop": bwd_flop,
        "is_matmul": fwd_flop > 0,  # The counter knows only products.
    }
