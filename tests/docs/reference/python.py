"""The Python package's public names, from their signatures and docstrings."""

import functools
import inspect
import re

import meshplan
from meshplan._formats.analysis import Analysis, MetaInfo
from meshplan._runtime.planned_model import PlannedModel
from tests.docs.reference.markdown import section

INTRODUCTION = """# Python reference

`./dev lint --fix` writes this page from the docstrings, so change those and not this text.
[planning.md](planning.md#from-python) and [training.md](training.md) have examples.
"""
RETURNED = [Analysis, MetaInfo, PlannedModel]  # Callers get these, and never make them.


def render():
    public = [getattr(meshplan, name) for name in dir(meshplan)]
    ordered = sorted(public + RETURNED, key=lambda x: (inspect.isclass(x), x.__name__))
    return "\n".join([INTRODUCTION, *(part for each in ordered for part in _parts(each))])


def _parts(public):
    name, is_class = public.__name__, inspect.isclass(public)
    is_called = public not in RETURNED and not (is_class and issubclass(public, Exception))
    yield section(f"## {name}", is_called and _call(f"meshplan.{name}", public), _about(public))
    for key in vars(public) if is_class else ():
        member = getattr(public, key, None)
        if key.startswith("_"):
            continue
        if isinstance(member, property | functools.cached_property):
            yield section(f"### {name}.{key}", _about(member))
        elif inspect.isroutine(member):
            yield section(f"### {name}.{key}", _call(key, member), _about(member))


def _call(name, function):
    signature = inspect.signature(function)
    parameters = [
        x.replace(annotation=x.empty) for x in signature.parameters.values() if x.name != "self"
    ]
    return f"`{name}{inspect.Signature(parameters)}`"


def _about(public):
    """The docstring, with its arguments and attributes as a list."""
    assert public.__doc__, f"{public} needs a docstring"
    text = re.sub(r"^(Args|Attributes):\n", "", inspect.getdoc(public), flags=re.M)
    return re.sub(r"^    (\w+): ", r"- `\1`: ", text, flags=re.M).replace("\n        ", "\n  ")
