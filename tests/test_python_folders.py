"""No folder of the Python client is too large or too deep to read at one sitting.

Which folder may import which is checked by `lint-imports`, with the contracts in pyproject.toml.
"""

import ast
import graphlib

import pytest

from tests.examples import ROOT

SOURCES = ROOT / "client/python"
FOLDERS = sorted(x.parent for x in SOURCES.glob("meshplan/**/__init__.py") if x.parent.name != "v1")
MAX_MODULES = 15
MAX_DEPTH = 5  # Modules in the longest chain of imports that stays inside one folder.


def imports_within(folder, root):
    """For each module of a folder, the folder's other modules that it imports."""
    package = ".".join(folder.relative_to(root).parts)
    files = {f"{package}.{x.stem}".removesuffix(".__init__"): x for x in folder.glob("*.py")}

    def imported(file):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (each.name for each in node.names)
            elif isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{each.name}" for each in node.names)
                yield from (name if name in files else node.module for name in names)

    return {
        name: (files.keys() - {name}).intersection(imported(file)) for name, file in files.items()
    }


def longest_chain(imports):
    """Raises CycleError for a cycle."""
    chains = {}
    for name in graphlib.TopologicalSorter(imports).static_order():
        chains[name] = [name, *max((chains[x] for x in imports[name]), key=len, default=[])]
    return max(chains.values(), key=len)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: str(folder.relative_to(SOURCES)))
def test_a_folder_is_small_and_shallow(folder):
    imports = imports_within(folder, SOURCES)
    assert len(imports) <= MAX_MODULES
    assert len(chain := longest_chain(imports)) <= MAX_DEPTH, " -> ".join(chain)


def test_every_form_of_import_lengthens_a_chain(tmp_path):
    sources = {
        "__init__": "from package import a",
        "a": "import os\nimport package.b",
        "b": "def f():\n    from package.c import g",
        "c": "from other import a",
    }
    (folder := tmp_path / "package").mkdir()
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(source)
    chain = longest_chain(imports_within(folder, tmp_path))
    assert chain == ["package", "package.a", "package.b", "package.c"]
