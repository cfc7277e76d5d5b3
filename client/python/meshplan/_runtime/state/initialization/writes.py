"""Reads the user's code for statements that have written a model's tensors.

It follows the model's constructors, the callers of `apply` up to where they are now, and what
those call. Nothing is run: an expression stands for every object that it may have been. So in

    for layer in self.layers:
        layer.bias.data.zero_()

`layer` is all the layers at once, and all their biases count as written.
"""

import ast
import dataclasses
import inspect
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from meshplan._runtime.state.initialization import initializers, sources
from meshplan._torch.huggingface.weights import INIT_WEIGHTS
from meshplan._torch.modules import CHILDREN, MEMBERS, PARAMETERS, RESET_METHODS

Objects = list[Any]

# These return at once on the meta device, so the tensor's version does not count them.
_UNCOUNTED = {"trunc_normal_", "orthogonal_", "dirac_", "sparse_"}
_NOT_WRITES = {"requires_grad_", "share_memory_", "detach_", "clip_grad_norm_", "clip_grad_value_"}
_CASTS = {"to", "type", "float", "double", "half", "bfloat16", "cpu", "cuda", "contiguous"}
_VIEWS = {"detach", "view", "view_as", "reshape", "flatten", "t", "transpose", "diagonal"}
_VIEWS |= {"narrow", "select", "chunk", "split", "unbind", "squeeze", "unsqueeze"}
_MEMBER_METHODS = {"modules", "children", "parameters", "buffers"}
_SETTERS = {"register_parameter", "register_buffer", "add_module"}
_MAX_DEPTH = 8


@dataclass(frozen=True)
class Write:
    place: str
    is_counted: bool  # Whether it has raised the tensor's version.
    constructor: type | None  # The class whose construction it is part of.


class Writes:
    """What the code does to the model, besides the steps that can be run again."""

    def __init__(self, model: nn.Module) -> None:
        self.by_tensor = defaultdict[int, list[Write]](list)  # By `id`.
        self.borrowed = set[tuple[nn.Module, str]]()  # Places that were tied to another's tensor.
        # Layers that were put in a finished module, with the class whose constructor did it.
        self.attached: dict[nn.Module, type | None] = {}
        # By a module, those to which code has applied its `_init_weights`.
        self.visited = defaultdict[object, set[nn.Module]](set)
        self.called = set[str]()  # The names of the functions that its modules were given to.
        self.modules = set(model.modules())
        self.followed = set[object]()
        self.repeated = {
            call.statement for x in self.modules for call in initializers.constructor_calls(x)
        }
        frames = list(sources.callers())
        self.running = {frame.f_code for frame in frames}

        instances = defaultdict(list)
        for module in model.modules():
            for constructor in sources.constructors(type(module)):
                instances[constructor].append(module)
        for (kind, function), own in instances.items():
            code, names = function.__code__, sources.visible_names(function)
            bound = dict.fromkeys(code.co_varnames[:1], own)
            _Scope(self, code, names, bound, _within(own), _Builder(kind, own)).read()
        for frame in frames:
            _Caller(self, frame, list(model.modules())).read()


@dataclass(frozen=True)
class _Data:
    """A tensor's `.data`, which has a version of its own."""

    tensor: Tensor


@dataclass(frozen=True)
class _Builder:
    """The class whose constructor is running, and its instances."""

    kind: type
    instances: Objects

    def defines(self, module: nn.Module) -> bool:
        """Whether it makes the module's tensors, as opposed to replacing those of another class."""
        resets = [name for name in RESET_METHODS if hasattr(self.kind, name)]
        return module in self.instances and all(name in vars(self.kind) for name in resets)


@dataclass
class _Scope:
    """One call of a function. `made` are the model's modules that it may have constructed."""

    found: Writes
    code: CodeType
    names: Mapping[str, Any]
    bound: dict[str, Objects]
    made: Objects
    builder: _Builder | None
    depth: int = 0

    @property
    def _kind(self) -> type | None:
        return None if self.builder is None else self.builder.kind

    def read(self) -> None:
        body = sources.statements(self.code)
        if body is None:
            self._guess()
        self._read_all(body or ())

    def _guess(self) -> None:
        """Without its source, all that is known of code is the names that it uses."""
        used = set(self.code.co_names)
        in_place = {name for name in used if _is_write(name) and hasattr(Tensor, name)}
        if used & _UNCOUNTED or ("data" in used and in_place):
            reach = _within([*self.made, *(x for each in self.bound.values() for x in each)])
            parameters = [x for module in reach for x in module.parameters(recurse=False)]
            self._write(parameters, self.code.co_firstlineno, is_counted=False)

    def _read_all(self, nodes: Iterable[ast.AST]) -> Objects:
        return list({id(x): x for node in nodes for x in self._value(node)}.values())

    def _value(self, node: ast.AST) -> Objects:
        match node:
            case ast.stmt() if node in self.found.repeated:
                pass
            case ast.Name(name):
                return self.bound.get(name, self._known(name))
            case ast.Attribute(owner, name):
                return _attributes(self._value(owner), name)
            case ast.Subscript(owner, index):
                key = index.value if isinstance(index, ast.Constant) else None
                return _items(self._value(owner), key)
            case ast.Call():
                return self._call(node)
            case ast.Assign(targets, value):
                self._assign(targets, value)
            case ast.AnnAssign(target, _, value) | ast.NamedExpr(target, value) if value:
                return self._assign([target], value)
            case ast.AugAssign(target):
                self._write(self._value(target), node.lineno)
            case ast.For(target, source) | ast.comprehension(target, source):
                self._bind(target, _items(self._value(source), None))
                self._read_all(getattr(node, "body", ()))
            case ast.ListComp(element, loops) | ast.GeneratorExp(element, loops):
                self._read_all(loops)
                return [self._value(element)]
            case ast.Tuple(elements) | ast.List(elements):
                return [self._read_all(elements)]
            case ast.If(ast.Call(ast.Name("isinstance"), [ast.Name(name), kinds]), body, orelse):
                self._read_narrowed(name, kinds, body)
                self._read_all(orelse)
            case ast.FunctionDef(name):
                self.bound[name] = self._known(name) or [node]
            case ast.Lambda():
                return [node]
            case ast.ClassDef():
                pass
            case ast.IfExp() | ast.BoolOp() | ast.keyword() | ast.Starred():
                return self._read_all(ast.iter_child_nodes(node))
            case _:
                self._read_all(ast.iter_child_nodes(node))
        return []

    def _known(self, name: str) -> Objects:
        return [self.names[name]] if name in self.names else []

    def _bind(self, target: ast.AST, objects: Objects, keeps_known: bool = False) -> None:
        for name in (node.id for node in ast.walk(target) if isinstance(node, ast.Name)):
            self.bound[name] = objects + (self._known(name) if keeps_known else [])

    def _read_narrowed(self, name: str, kinds: ast.expr, body: list[ast.stmt]) -> None:
        """Reads code that runs only if the variable is an instance of those classes."""
        listed = kinds.elts if isinstance(kinds, ast.Tuple) else [kinds]
        classes = tuple(x for x in self._read_all(listed) if isinstance(x, type))
        before = self.bound.get(name, self._known(name))
        if len(classes) == len(listed):
            self.bound[name] = [x for x in before if set(type(x).__mro__).intersection(classes)]
        self._read_all(body)
        self.bound[name] = before

    def _assign(self, targets: Sequence[ast.expr], value: ast.expr) -> Objects:
        # What the value constructs ends up in its target, which says which modules those are.
        known = self._modules(self._read_all(targets))
        is_local = any(isinstance(target, ast.Name) for target in targets)
        made = _within(known) + (self.made if is_local else [])
        objects = dataclasses.replace(_plain(self), made=made)._value(value)
        for target in targets:
            match target:
                case ast.Attribute(owner, name):
                    self._set(self._value(owner), name, objects, value)
                case ast.Subscript(owner):
                    self._write(self._value(owner), target.lineno)
                case _:
                    self._bind(target, objects, keeps_known=True)
        return objects

    def _set(self, owners: Objects, name: str, objects: Objects, value: ast.expr) -> None:
        given = {id(x) for x in _tensors(objects)}
        if name == "data":  # Its own data in another dtype is no new value.
            changed = [x for x in _tensors(owners) if id(x) not in given]
            self._write(changed, value.lineno, is_counted=False)
        for owner in self._modules(owners):
            is_own = self.builder is not None and owner in self.builder.instances
            for member in _attributes([owner], name):
                if isinstance(member, nn.Module):
                    is_new = isinstance(value, ast.Call) and type(member) in self._callees(value)
                    if is_new and not is_own and not any(True for _ in member.children()):
                        self.found.attached[member] = self._kind
                elif id(member) in given:
                    self.found.borrowed.add((owner, name))
                elif not (self.builder and self.builder.defines(owner)):
                    self._write([member], value.lineno, is_counted=False)

    def _callees(self, call: ast.Call) -> Objects:
        return [x for x in self._value(call.func) if isinstance(x, type)]

    def _call(self, call: ast.Call) -> Objects:
        if isinstance(call.func, ast.Attribute):
            name, receivers = call.func.attr, self._value(call.func.value)
            callees = _attributes(receivers, name)
        else:
            name, receivers = getattr(call.func, "id", ""), []
            callees = self._value(call.func)
        args = [self._value(each) for each in call.args]
        keywords = {each.arg: self._value(each) for each in call.keywords}
        every = [x for each in (*args, *keywords.values()) for x in each]
        modules = self._modules(receivers)
        if modules or self._modules(every):
            self.found.called.add(name)

        if _is_write(name):
            first = args[0] if args else keywords.get("tensor", [])
            written = receivers if _tensors(receivers) else first
            self._write(written, call.lineno, is_counted=name not in _UNCOUNTED)
            if _tensors(written):
                return written
        if name in _CASTS or name in _VIEWS:
            return receivers
        if modules and (members := name.removeprefix("named_")) in _MEMBER_METHODS:
            return [[x for module in modules for x in getattr(nn.Module, members)(module)]]
        if name in ("values", "items", "enumerate", "zip", "list", "tuple", "reversed", "dict"):
            return receivers + every
        match name, call.args:
            case "setattr", [_, ast.Constant(str(key)), value]:
                self._set(args[0], key, args[2], value)
            case _, [ast.Constant(str(key)), value, *_] if name in _SETTERS:
                self._set(modules, key, args[1], value)
            case "getattr", [_, ast.Constant(str(key)), *_]:
                return _attributes(args[0], key)
            case "get_submodule" | "get_parameter" | "get_buffer", [ast.Constant(str(path))]:
                for key in path.split("."):
                    modules = _attributes(modules, key)
                return modules
            case "partial", _:
                return every
        if name.endswith("apply"):
            for function in every:
                self._follow(function, [_within(self._modules(receivers + every))], {})
            return receivers
        for function in callees:
            self._follow(function, args, keywords)
        if kinds := tuple(x for x in callees if isinstance(x, type)):
            made = [x for x in self.made if type(x) in kinds]
            return made + (_tensors(every) if nn.Parameter in kinds else [])
        return self.made + self._modules(every)

    def _follow(self, function: Any, args: list[Objects], keywords: Mapping[Any, Objects]) -> None:
        if isinstance(function, MethodType):
            if function.__name__ == INIT_WEIGHTS and len(args) == 1 and not keywords:
                self.found.visited[function.__self__].update(self._modules(args[0]))
                return
            if function.__name__ in initializers.RESETS and not args and not keywords:
                return
            function, args = function.__func__, [[function.__self__], *args]
        if isinstance(function, FunctionType):
            function = inspect.unwrap(function)
        if isinstance(function, ast.FunctionDef | ast.Lambda):
            key: object = function
            scope = dataclasses.replace(_plain(self), bound=dict(self.bound))
            parameters: Sequence[str] = [each.arg for each in function.args.args]
            body = function.body if isinstance(function.body, list) else [function.body]
        elif isinstance(function, FunctionType) and sources.is_users(function.__globals__):
            key = code = function.__code__
            names = sources.visible_names(function)
            scope = dataclasses.replace(_plain(self), code=code, names=names, bound={})
            parameters, body = code.co_varnames[: code.co_argcount], None
        else:
            return
        scope.bound |= {**dict(zip(parameters, args, strict=False)), **keywords}
        given = [x for each in (*args, *keywords.values(), self.made) for x in each]
        parts = frozenset(map(id, self._modules(given) + _tensors(given)))
        # An installed package can reach the model only through what it is given.
        is_idle = key in self.found.running or (sources.is_installed(scope.code) and not parts)
        if not is_idle and self.depth < _MAX_DEPTH and (key, parts) not in self.found.followed:
            self.found.followed.add((key, parts))
            scope.depth += 1
            scope.read() if body is None else scope._read_all(body)

    def _write(self, objects: Objects, line: int, is_counted: bool = True) -> None:
        place = f"{self.code.co_filename}:{line}"
        for each in objects:
            for tensor in _tensors([each]):
                write = Write(place, is_counted and not isinstance(each, _Data), self._kind)
                self.found.by_tensor[id(tensor)].append(write)

    def _modules(self, objects: Objects) -> Objects:
        """Those that are the model's."""
        return [x for x in objects if isinstance(x, nn.Module) and x in self.found.modules]


class _Caller(_Scope):
    """A running function. Its variables say which of the things that it built are the model's."""

    def __init__(self, found: Writes, frame: FrameType, modules: Objects) -> None:
        super().__init__(found, frame.f_code, frame.f_globals | frame.f_locals, {}, [], None)
        now = inspect.getframeinfo(frame, 0).positions
        self._line, self._all = (now and now.end_lineno) or frame.f_lineno, modules

    def _guess(self) -> None:
        self.made = self._all
        super()._guess()

    def _value(self, node: ast.AST) -> Objects:
        if not isinstance(node, ast.stmt):
            return super()._value(node)
        if node.lineno > self._line or isinstance(node, ast.FunctionDef):  # The frame has those.
            return []
        # The statement that is running may have built the model in an argument.
        if self._line <= (node.end_lineno or 0) and (value := getattr(node, "value", None)):
            return dataclasses.replace(_plain(self), made=self._all)._value(value)
        return super()._value(node)


def _plain(scope: _Scope) -> _Scope:
    return _Scope(*(getattr(scope, each.name) for each in dataclasses.fields(_Scope)))


def _is_write(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__") and name not in _NOT_WRITES


def _tensors(objects: Objects) -> Objects:
    unwrapped = (x.tensor if isinstance(x, _Data) else x for x in objects)
    return [x for x in unwrapped if isinstance(x, Tensor)]


def _within(objects: Objects) -> Objects:
    modules = (x for x in objects if isinstance(x, nn.Module))
    seen = set[nn.Module]()
    return [inner for module in modules for _, inner in module.named_modules(seen)]


def _attributes(owners: Objects, name: str) -> Objects:
    """It runs no property, since those are the user's code."""
    found: Objects = []
    for owner in owners:
        if isinstance(owner, Tensor | _Data):
            found += {"data": map(_Data, _tensors([owner])), "T": [owner]}.get(name, ())
            continue
        member = inspect.getattr_static(owner, name, None)
        if isinstance(owner, nn.Module):
            for table in MEMBERS:
                member = getattr(owner, table).get(name, member)
        if isinstance(member, FunctionType) and hasattr(type(owner), name):
            member = MethodType(member, owner)
        if member is not None:
            found.append(member.__func__ if isinstance(member, staticmethod) else member)
    return found


def _items(owners: Objects, key: object) -> Objects:
    """What indexing gives, or iterating if `key` is None. A part of a tensor counts as all."""
    found: Objects = []
    for owner in owners:
        if isinstance(owner, nn.Module):
            members = getattr(owner, CHILDREN) | getattr(owner, PARAMETERS)
            found += [members[str(key)]] if str(key) in members else members.values()
        elif isinstance(owner, list | tuple | dict):
            items = owner.values() if isinstance(owner, dict) else owner
            found += [x for x in items if isinstance(x, nn.Module | Tensor | _Data)]
        elif isinstance(owner, Tensor | _Data):
            found.append(owner)
    return found
