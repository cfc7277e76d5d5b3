"""Appends inputs and nodes to a `meshplan.v1.Graph`, and gives them unique names.

A trace records changes of grad mode and autocast as nodes. A graph has no such nodes, so the writer
follows the changes and stores the modes in each node.
"""

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from meshplan._capture.convert.rules import Rules
from meshplan._capture.convert.sizes import SizeWriter
from meshplan._capture.tracing import diagnose, markers
from meshplan._formats.files import FORMAT_VERSION
from meshplan._model.tensor_types import as_bytes, name_of
from meshplan._torch import operators, pytree, tracing
from meshplan._torch.symbols import SYMBOLIC
from meshplan._torch.tensors import tensors_in
from meshplan.v1 import graph_pb2

_MAX_CONSTANT_BYTES = 1 << 20
_OFF = "off"  # In place of autocast's dtype, where the model has turned it off itself.


@dataclass(frozen=True)
class Value:
    """A tensor of the graph."""

    name: str


@dataclass(frozen=True)
class Unknown:
    """A Python value that `node` takes from a tensor. Only assertions may read it."""

    node: fx.Node


class Writer:
    """Builds one graph. `autocast` is the dtype of the caller's autocast, or empty if it is off.

    Once `sizes` has any, each node states its shapes.
    """

    def __init__(
        self,
        device_type: str,
        autocast: str,
        rules: Rules,
        keeps_float32: Callable[[str], bool],
        sizes: SizeWriter,
    ) -> None:
        self.sizes = sizes
        self.graph = graph_pb2.Graph(format_version=FORMAT_VERSION)
        self.no_grad = False
        self._device_type, self._rules, self._keeps_float32 = device_type, rules, keeps_float32
        self._names: set[str] = set()
        self._suffixes = Counter[str]()
        self._autocasts = [autocast]  # One for each that is open.
        self._balances = False

    def for_backward(self) -> "Writer":
        """A writer of a graph that runs in backward, outside of autocast."""
        return Writer(self._device_type, "", self._rules, self._keeps_float32, self.sizes)

    def reserve(self, names: Iterable[str]) -> None:
        self._names.update(names)

    def unique(self, stem: str) -> str:
        name = stem
        while name in self._names:
            self._suffixes[stem] += 1
            name = f"{stem}_{self._suffixes[stem]}"
        self._names.add(name)
        return name

    def add_input(
        self, name: str, kind: graph_pb2.InputKind, tensor: Tensor, **fields: Any
    ) -> Value:
        added = self.graph.inputs.add(
            name=name, kind=kind, type=self.sizes.type_of(tensor), **fields
        )
        if kind == graph_pb2.INPUT_KIND_PARAMETER or tensor.requires_grad:
            added.requires_grad = tensor.requires_grad
        return Value(name)

    def call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        """Adds a node if it computes tensors, and returns what stands for its result."""
        if isinstance(number := node.meta.get("val"), SYMBOLIC) and self.sizes.knows(number):
            return number
        if node.target is operator.getitem:
            return args[0][args[1]]
        if node.target is tracing.SET_GRAD_ENABLED:
            self.no_grad = not args[0]
        elif node.target is tracing.ENTER_AUTOCAST:
            self._autocasts.append(self._entered(*args))
        elif node.target is tracing.EXIT_AUTOCAST:
            self._autocasts.pop()
        elif node.target is markers.balancing:
            self._balances = args[0]
        else:
            return self._call_operator(node, args, kwargs)
        return None

    def add_node(
        self, node: fx.Node, op: str, overload: str, args: Any, kwargs: Any, results: Any
    ) -> tuple[graph_pb2.Node, Any]:
        """Appends a node for `node`. Returns it, and `results` with a `Value` for each tensor."""
        tensors = tensors_in(results)
        # Export does not record `inference_mode`, but the results show it.
        is_inferred = any(tensor.is_inference() for tensor in tensors)
        shapes, is_one = [tensor.shape for tensor in tensors], isinstance(results, Tensor)
        added = self._add(node, op, overload, args, kwargs, shapes, is_one)
        added.no_grad |= is_inferred
        values = map(Value, added.outputs or [added.name])
        return added, pytree.tree_map_only(Tensor, lambda _: next(values), results)

    def add_step(
        self, node: fx.Node, op: str, args: Any, shapes: Sequence[Sequence[Any]], **kwargs: Any
    ) -> list[Value]:
        """Appends one of the operators that stand for `node`. `op` has its overload, if any."""
        namespace, name, overload = [*op.split("."), ""][:3]
        added = self._add(node, f"{namespace}.{name}", overload, args, kwargs, shapes, False)
        return [Value(name) for name in added.outputs]

    def _add(
        self,
        node: fx.Node,
        op: str,
        overload: str,
        args: Any,
        kwargs: Any,
        shapes: Sequence[Sequence[Any]],
        has_its_name: bool,
    ) -> graph_pb2.Node:
        """With `has_its_name` it has one output, which is called as the node is."""
        path, autocast = diagnose.module_path(node), self._autocasts[-1]
        added: graph_pb2.Node = self.graph.nodes.add(
            name=self.unique(op.partition(".")[2]),
            op=op,
            overload=overload,
            module_path=path,
            no_grad=self.no_grad,
            autocast="" if autocast == _OFF else autocast,
            keeps_dtype=autocast == _OFF or self._keeps_float32(path),
            balances_router=self._balances,
        )
        for name, value in (*(("", arg) for arg in args), *kwargs.items()):
            self._write_argument(added.args.add(name=name), value, node)
        for shape in shapes if self.sizes.table else ():
            added.shapes.add(sizes=map(self.sizes.index, shape))
        for index in range(0 if has_its_name else len(shapes)):
            added.outputs.append(self.unique(f"{added.name}.{index}"))
        return added

    def _entered(self, device_type: str, dtype: torch.dtype | None, enabled: bool, *_: Any) -> str:
        if device_type == self._device_type:
            return name_of(dtype or torch.get_autocast_dtype(device_type)) if enabled else _OFF
        # Another device's has no effect here, but says what the model needs there. Without a GPU,
        # CUDA's is always off, so the dtype must tell whether the model has asked for that.
        is_meant = not enabled and dtype != torch.bfloat16 and not self._autocasts[-1]
        return _OFF if is_meant else self._autocasts[-1]

    def add_constant(self, tensor: Any, node: fx.Node) -> Value:
        """Adds a tensor that is no attribute of a module, such as a literal, with its elements."""
        reader = next(iter(node.users), node)
        is_plain = type(tensor) is Tensor and not (tensor.is_meta or tensor.requires_grad)
        if not is_plain or tensor.nbytes > _MAX_CONSTANT_BYTES:
            raise diagnose.refusal(
                "it reads a tensor that is neither an argument nor a small constant. Register it "
                "as a parameter or buffer, and read it as an attribute of its module",
                reader,
            )
        tensor = tensor.cpu().clone(memory_format=torch.contiguous_format)
        data = bytes(as_bytes(tensor).tolist())
        return self.add_input(
            self.unique("constant"), graph_pb2.INPUT_KIND_CONSTANT, tensor, data=data
        )

    def _call_operator(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        result, target = node.meta.get("val"), node.target
        tensors = tensors_in(result)
        schema = operators.schema(target) if isinstance(target, operators.OpOverload) else None
        if not tensors and not (schema and schema.is_mutable):
            # An assertion, or a step on the way to one. `item` comes before any arithmetic on it.
            return next((arg for arg in args if isinstance(arg, Unknown)), Unknown(node))
        if not tensors or not schema:
            raise diagnose.refusal(
                f"{target} is not supported. Use operators that return tensors, and "
                "torch.where in place of control flow",
                node,
            )
        if "c10d" in schema.name.partition("::")[0]:
            reason = "it calls torch.distributed. Leave that out: the model sees the global batch"
            raise diagnose.refusal(reason, node)
        if not all(self.sizes.knows(size) for tensor in tensors for size in tensor.shape):
            raise diagnose.refusal(diagnose.SHAPE_DEPENDENT, node)
        # Python lets numbers stand for all of an operator's tensors, as in `torch.div(7, 2)`.
        has_tensor = any(isinstance(leaf, Value) for leaf in pytree.tree_leaves((args, kwargs)))
        if args and not has_tensor and isinstance(schema.arguments[0].type, torch.TensorType):
            args = self._as_tensor(args[0], node), *args[1:]
        op = schema.name.replace("::", ".")
        added, values = self.add_node(node, op, schema.overload_name, args, kwargs, result)
        self._rules.write(node, target, added, self.sizes)  # type: ignore[arg-type]
        return values

    def _as_tensor(self, number: Any, node: fx.Node) -> Value:
        if not isinstance(number, SYMBOLIC):
            return self.add_constant(torch.tensor(number), node)
        dtype = torch.get_default_dtype() if isinstance(number, torch.SymFloat) else torch.int64
        return self.add_step(node, "aten.scalar_tensor", (number,), [()], dtype=dtype)[0]

    def _write_argument(self, argument: graph_pb2.Argument, value: Any, node: fx.Node) -> None:
        if isinstance(value, (*SYMBOLIC, sympy.Expr)):
            if (constant := self.sizes.constant(value)) is None:
                kind = "real_size" if isinstance(value, torch.SymFloat) else "size"
                setattr(argument, kind, self.sizes.index(value))
                return
            value = constant
        match value:
            case None:
                pass
            case Value():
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
                    self._write_argument(argument.list.items.add(), item, node)
            case Unknown():
                raise diagnose.refusal(diagnose.VALUE_DEPENDENT, value.node)
            case _:
                reason = (
                    f"{node.target} is given a {type(value).__name__}. Pass a tensor, or nothing"
                )
                raise diagnose.refusal(reason, node)
