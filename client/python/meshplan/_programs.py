"""Finds meshplan's compiled programs."""

import shutil
import sysconfig


def find_program(name: str, otherwise: str = "") -> str:
    """On PATH, or beside Python's own scripts. `otherwise` ends the message of the error."""
    program = shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))
    if program is None:
        raise FileNotFoundError(f"{name} is not on PATH: add it{otherwise}")
    return program
