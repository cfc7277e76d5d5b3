"""Adds the API's generated modules to a build of the client alone."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import google.rpc
from setuptools import setup
from setuptools.command.build_py import build_py

PROTOS = Path(__file__).resolve().parents[2] / "proto"
PACKAGES = Path(google.rpc.__path__[0]).parents[1]
# googleapis-common-protos has this one under another name.
OPERATIONS = f"{PACKAGES}/google/longrunning/operations_proto.proto"
PATHS = [PROTOS, f"google/longrunning/operations.proto={OPERATIONS}", PACKAGES]


def protoc() -> list[str]:
    """With gRPC's plugin: from grpcio-tools, or else from a conda environment's libgrpc."""
    if importlib.util.find_spec("grpc_tools"):
        return [sys.executable, "-m", "grpc_tools.protoc"]
    folder = f"{sys.base_prefix}/bin"
    if plugin := shutil.which("grpc_python_plugin", path=folder):
        return [f"{folder}/protoc", f"--plugin=protoc-gen-grpc_python={plugin}"]
    sys.exit("meshplan-client needs grpcio-tools to build: install it")


class BuildWithProtos(build_py):
    def run(self) -> None:
        super().run()
        command = [*protoc(), *(f"--proto_path={path}" for path in PATHS)]
        out, protos = self.build_lib, sorted(PROTOS.glob("meshplan/v1/*.proto"))
        subprocess.run([*command, f"--python_out={out}", f"--pyi_out={out}", *protos], check=True)
        service = PROTOS / "meshplan/v1/planner.proto"
        subprocess.run([*command, f"--grpc_python_out={out}", service], check=True)
        Path(out, "meshplan/v1/__init__.py").touch()


setup(cmdclass={"build_py": BuildWithProtos})
