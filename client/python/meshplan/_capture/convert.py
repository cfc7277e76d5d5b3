"""Writes an exported program as a flat `meshplan.v1.Graph`."""

import operator
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree

from meshplan._capture import diagnose
from meshplan._capture.export import PREFIX, Exported
from meshplan._capture.rules import Rules
from meshplan._files import FORMAT_VERSION
from meshplan._tensor_types import as_bytes, name_of, type_of
from meshplan.v1 import graph_pb2

_MAX_CONSTANT_BYTES = 1 << 20


def convert(exported: Exported, rules: Rules, pads: Mapping[str, float]) -> graph_pb2.Graph:
    writer, graph = _Writer(exported.device_type, rules), exported.program.graph
    inputs = writer.add_inputs(exported, pads)
    values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in graph.nodes:
        if node.op == "call_function":
            values[node] = writer.call(node, *fx.node.map_arg((node.args, node.kwargs), values.get))
    writer.graph.outputs.extend(values[x].name for x in exported.results)
    writer.graph.output_names.extend(exported.outputs)
    rules.check_all_used()
    return writer.graph


@dataclass(frozen=True)
class _Value:
    """A tensor of the graph."""

    name: str


@dataclass(frozen=True)
class _Number:
    """A Python value that `node` takes from a tensor. Only assertions may read it."""

    node: fx.Node


class _Writer:
    def __init__(self, device_type: str, rules: Rules) -> None:
        self.graph = graph_pb2.Graph(format_version=FORMAT_VERSION, torch_version=torch.__version__)
        self._device_type, self._rules = device_type, rules
        self._names: set[str] = set()
        self._suffixes = Counter[str]()
        self._no_grad = False
        # One for each open `autocast`. The first is the caller's, which export does not record.
        self._autocasts = [self._autocast(None, torch.is_autocast_enabled(device_type))]

    def add_inputs(self, exported: Exported, pads: Mapping[str, float]) -> list[_Value]:
        """Returns a value for each placeholder of the program."""
        program = exported.program
        specs = program.graph_signature.input_specs
        targets = {spec.target for spec in specs}
        # Reserved first, since `apply` finds the model's tensors by these names.
        self._names.update(name for held in exported.state for name in held.names)

        state: dict[str | None, _Value] = {}
        for held in exported.state:
            names = [PREFIX + name for name in held.names]
            if held.kind != graph_pb2.INPUT_KIND_CONSTANT or not targets.isdisjoint(names):
                value = self._add_input(
                    held.names[0], held.kind, held.tensor, aliases=held.names[1:]
                )
                state |= dict.fromkeys(names, value)

        batch = []
        for place, leaf in exported.arguments.items():
            if isinstance(leaf, Tensor):
                name = self._unique(f"arg{place}" if place[:1].isdigit() else place)
                fields = {"argument": place, "pad": pads.get(place)}
                batch.append(self._add_input(name, graph_pb2.INPUT_KIND_USER, leaf, **fields))
            else:
                self.graph.fixed_arguments.add(argument=place, value=repr(leaf))

        placeholders = program.graph.find_nodes(op="placeholder")
        for spec, node in zip(specs, placeholders, strict=True):
            if spec.target is not None and spec.target not in state:
                state[spec.target] = self._add_constant(program.constants[spec.target], node)
        given = iter(batch)
        return [next(given) if spec.target is None else state[spec.target] for spec in specs]

    def _add_input(
        self, name: str, kind: graph_pb2.InputKind, tensor: Tensor, **fields: Any
    ) -> _Value:
        added = self.graph.inputs.add(name=name, kind=kind, type=type_of(tensor), **fields)
        if kind == graph_pb2.INPUT_KIND_PARAMETER or tensor.requires_grad:
            added.requires_grad = tensor.requires_grad
        return _Value(name)

    def _add_constant(self, tensor: Any, node: fx.Node) -> _Value:
        """Adds a tensor that is no attribute of a module, such as a literal, with its elements."""
        reader = next(iter(node.users), node)
        if isinstance(tensor, FakeTensor):
            reason = "it reads a tensor that export lost track of. Use .detach() in place of .data"
            raise diagnose.refusal(reason, reader)
        is_plain = type(tensor) is Tensor and not (tensor.is_meta or tensor.requires_grad)
        if not is_plain or tensor.nbytes > _MAX_CONSTANT_BYTES:
            raise diagnose.refusal(
                "it reads a tensor that is neither an argument nor a small constant. Register it "
                "as a parameter or buffer, and read it as an attribute of its module",
                reader,
            )
        tensor = tensor.cpu().clone(memory_format=torch.contiguous_format)
        data = bytes(as_bytes(tensor).tolist())
        return self._add_input(
            self._unique("constant"), graph_pb2.INPUT_KIND_CONSTANT, tensor, data=data
        )

    def call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        """Adds a node if it computes tensors, and returns what stands for its result."""
        if node.target is operator.getitem:
            return args[0][args[1]]
        if node.target is torch._C._set_grad_enabled:
            self._no_grad = not args[0]
        elif node.target is torch.amp.autocast_mode._enter_autocast:
            device_type, dtype, enabled, *_ = args
            applies = device_type == self._device_type
            self._autocasts.append(
                self._autocast(dtype, enabled) if applies else self._autocasts[-1]
            )
        elif node.target is torch.amp.autocast_mode._exit_autocast:
            self._autocasts.pop()
        else:
            return self._call_operator(node, args, kwargs)
        return None

    def _autocast(self, dtype: torch.dtype | None, enabled: bool) -> str:
        return name_of(dtype or torch.get_autocast_dtype(self._device_type)) if enabled else ""

    def _call_operator(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        result = node.meta.get("val")
        tensors = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]
        schema = node.target._schema if isinstance(node.target, torch._ops.OpOverload) else None
        if not tensors and not (schema and schema.is_mutable):
            # An assertion, or a step on the way to one. `item` comes before any arithmetic on it.
            return next((arg for arg in args if isinstance(arg, _Number)), _Number(node))
        if not tensors or not schema:
            raise diagnose.refusal(
                f"{node.target} is not supported. Use operators that return tensors, and "
                "torch.where in place of control flow",
                node,
            )
        if not all(isinstance(size, int) for tensor in tensors for size in tensor.shape):
            raise diagnose.refusal(diagnose.SHAPE_DEPENDENT, node)
        if not any(isinstance(leaf, _Value) for leaf in pytree.tree_leaves((args, kwargs))):
            args = self._with_first_as_tensor(node, args)
        return self._add_node(node, node.target, args, kwargs)

    def _with_first_as_tensor(self, node: fx.Node, args: Any) -> Any:
        """Python lets numbers stand for all of an operator's tensors, as in `torch.div(7, 2)`."""
        formals = node.target._schema.arguments  # type: ignore[union-attr]
        if not args or not isinstance(formals[0].type, torch.TensorType):
            return args
        return self._add_constant(torch.tensor(args[0]), node), *args[1:]

    def _add_node(self, node: fx.Node, target: Any, args: Any, kwargs: Any) -> Any:
        schema = target._schema
        op = schema.name.replace("::", ".")
        path, _ = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", None))
        # Export does not record `inference_mode`, but the results show it.
        inferred = pytree.tree_any_only(Tensor, Tensor.is_inference, node.meta["val"])
        added = self.graph.nodes.add(
            name=self._unique(op.partition(".")[2]),
            op=op,
            overload=schema.overload_name,
            module_path=path[len(PREFIX) :],
            no_grad=self._no_grad or inferred,
            autocast=self._autocasts[-1],
        )
        for name, value in (*(("", arg) for arg in args), *kwargs.items()):
            _write_argument(added.args.add(name=name), value, node)
        self._rules.write(node, target, added)
        if isinstance(node.meta["val"], Tensor):
            return _Value(added.name)

        def add_output(_: Tensor) -> _Value:
            added.outputs.append(self._unique(f"{added.name}.{len(added.outputs)}"))
            return _Value(added.outputs[-1])

        return pytree.tree_map_only(Tensor, add_output, node.meta["val"])

    def _unique(self, stem: str) -> str:
        name = stem
        while name in self._names:
            self._suffixes[stem] += 1
            name = f"{stem}_{self._suffixes[stem]}"
        self._names.add(name)
        return name


def _write_argument(argument: graph_pb2.Argument, value: Any, node: fx.Node) -> None:
    match value:
        case None:
            pass
        case _Value():
            argument.value = value.name
        case bool():
            argument.boolean = value
        case int():
            argument.integer = value
        case float():
            argument.real = value
        case str():
            argument.text = value
        case torch.dtype():
            argument.dtype = name_of(value)
        case torch.device():
            argument.device = value.type
        case torch.layout():
            argument.layout = name_of(value)
        case torch.memory_format():
            argument.memory_format = name_of(value)
        case list() | tuple():
            argument.list.SetInParent()
            for item in value:
                _write_argument(argument.list.items.add(), item, node)
        case _Number():
            raise diagnose.refusal(diagnose.VALUE_DEPENDENT, value.node)
        case _:
            reason = f"{node.target} is given a {type(value).__name__}. Pass a tensor, or nothing"
            raise diagnose.refusal(reason, node)
