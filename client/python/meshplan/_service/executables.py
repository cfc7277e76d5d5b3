"""Finds meshplan's compiled programs, such as meshplan-server."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import NoReturn

_PACKAGE = Path(__file__).resolve().parents[1]
_BUNDLED = _PACKAGE / "programs/bin"  # Where a wheel has them.


def find_program(name: str, otherwise: str = "") -> str:
    """The one that was installed with this package, or else one on PATH or beside Python's scripts.

    `otherwise` ends the message of the error.
    """
    # A conda package is in PREFIX/lib/python3.11/site-packages.
    beside = [
        prefix / "bin"
        for prefix in _PACKAGE.parents[3:4]
        if _PACKAGE.parent.name == "site-packages"
    ]
    folders = [_BUNDLED, *beside, *os.get_exec_path(), sysconfig.get_path("scripts")]
    program = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    if program is None:
        raise FileNotFoundError(f"{name} is not on PATH: add it{otherwise}")
    return program


def run_bundled() -> NoReturn:
    """A wheel's scripts call this, and become the program of their name."""
    program = _BUNDLED / Path(sys.argv[0]).name
    os.execv(program, [str(program), *sys.argv[1:]])
