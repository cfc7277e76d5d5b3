"""Builds the wheel of the whole product: the client, with the programs and their libraries."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent


class BuildWithPrograms(build_py):
    def run(self) -> None:
        folder = Path(self.build_lib).resolve()
        shutil.rmtree(folder, ignore_errors=True)
        # The path of pip's isolated build would hide the conda environment's packages.
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        subprocess.run([ROOT / "dev", "bundle", folder], env=variables, check=True)


(ROOT / "build").mkdir(exist_ok=True)
setup(
    cmdclass={"build_py": BuildWithPrograms},
    options={
        "bdist_wheel": {"plat_name": f"manylinux_2_34_{platform.machine()}"},
        "egg_info": {"egg_base": "build"},
    },
)
