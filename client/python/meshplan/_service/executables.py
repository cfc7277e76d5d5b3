"""Finds meshplan's compiled programs, such as meshplan-server."""

import os
import shutil
import sysconfig
from pathlib import Path


def find_program(name: str, otherwise: str = "") -> str:
    """The one that was installed with this package, or else one on PATH or beside Python's scripts.

    `otherwise` ends the message of the error.
    """
    folders = [_own_scripts(), *os.get_exec_path(), sysconfig.get_path("scripts")]
    program = shutil.which(name, path=os.pathsep.join(folders))
    if program is None:
        raise FileNotFoundError(f"{name} is not on PATH: add it{otherwise}")
    return program


def _own_scripts() -> str:
    packages = Path(__file__).resolve().parents[2]
    # PREFIX/lib/python3.11/site-packages, or else the folder of `pip install --target`.
    prefix = packages.parents[2] if packages.match("lib*/python*/site-packages") else packages
    return str(prefix / "bin")
