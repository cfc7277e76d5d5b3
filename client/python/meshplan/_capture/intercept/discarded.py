"""`Discarded`: a placeholder for a tensor that forward stores on a module, but a step does not.

Without it, code that reads the attribute after a step would silently get a stale tensor.
"""

import functools
from typing import Any, NoReturn

from meshplan._errors import InvalidRequest
from meshplan._torch import pytree

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
_OTHER_USES = (
    *("abs", "neg", "invert", "lt", "le", "gt", "ge", "bool", "int", "float", "index"),
    *("len", "iter", "getitem", "setitem", "call", "array"),
)


class Discarded:
    """Any use of it raises. It may be copied and pickled with the model that holds it."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __repr__(self) -> str:
        return f"<{self._path}, which a step does not keep>"

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Python and PyTorch look for optional methods.
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        next(x for x in leaves if isinstance(x, cls))._refuse()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise InvalidRequest(
            f"forward leaves a tensor in {self._path}, which a step does not keep. Return it and "
            "name it in outputs=, or leave it detached in a module's attribute. Either may have "
            "1 MiB. For its gradient, use Tensor.register_hook"
        )


@functools.cache
def discarded(path: str) -> Discarded:
    """One object for each path, so that guards find it unchanged after any trace."""
    return Discarded(path)


for _name in *_ARITHMETIC, *(f"r{x}" for x in _ARITHMETIC), *_OTHER_USES:
    setattr(Discarded, f"__{_name}__", Discarded._refuse)
