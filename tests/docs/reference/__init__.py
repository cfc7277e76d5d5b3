"""The pages of the manual that are generated from the code. `./dev lint --fix` writes them."""

from tests.docs.reference import api, commands, presets, python
from tests.examples import ROOT

RENDERERS = {
    ROOT / "docs/api.md": api.render,
    ROOT / "docs/commands.md": commands.render,
    ROOT / "docs/presets.md": presets.render,
    ROOT / "docs/python.md": python.render,
}
