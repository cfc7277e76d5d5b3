"""`meshplan serve`: becomes meshplan-server."""

import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from meshplan._service.executables import find_program


def serve(flags: Sequence[str]) -> NoReturn:
    """Flags may be spelt with hyphens, as the other commands' are."""
    program = find_program("meshplan-server")
    spelt = [re.sub(r"(?<=^--)[\w-]+", lambda name: name[0].replace("-", "_"), f) for f in flags]
    os.execv(program, [program, "--log_level=info", f"--python={sys.executable}", *spelt])
