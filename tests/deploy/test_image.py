"""The images' install steps, which need no container engine."""

import os
import shutil
import subprocess

import pytest

from tests.deploy.peers import DEPLOY, assert_plans
from tests.deploy.sandbox import stop
from tests.examples import EXAMPLES, ROOT

needs_micromamba = pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")


def packages(kind):
    return subprocess.check_output([DEPLOY / "image/packages.sh", kind], text=True).split()


def copy_context(folder):
    """What .dockerignore lets into the build."""
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if line.startswith("!"):
            subprocess.run(["cp", "-r", "--parents", line[1:], folder], cwd=ROOT, check=True)
    shutil.rmtree(folder / "client/python/meshplan/v1", ignore_errors=True)


def test_packages_come_from_their_sections_of_the_environment():
    cpu, gpu, build = (
        {each.split("=")[0].removesuffix(">") for each in packages(kind)}
        for kind in ("cpu", "gpu", "build")
    )
    assert {"libtorch", "libgrpc", "libpq", "prometheus-cpp"} <= gpu < cpu
    assert {"pytorch", "grpcio", "rich"} <= cpu - gpu
    assert {"cxx-compiler", "cmake", "ninja"} <= build - cpu
    assert not {"pytest", "pip"} & (cpu | build)


def test_the_install_leaves_an_existing_folder_alone(tmp_path):
    command = [DEPLOY / "image/install.sh", "cpu", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.split()[-1]) == (1, "exists")


@pytest.mark.full
@needs_micromamba
def test_the_gpu_environment_solves(tmp_path):
    options = ["--dry-run", "--yes", "--override-channels", "--channel=conda-forge"]
    command = ["micromamba", "create", *options, "--prefix", tmp_path / "gpu"]
    env = os.environ | {"CONDA_OVERRIDE_CUDA": "12.9"}
    subprocess.run(command + packages("gpu") + packages("build"), env=env, check=True)


@pytest.mark.full
@needs_micromamba
def test_the_cpu_install_works_without_sources_or_compilers(sandbox):
    source, prefix = sandbox.files(), sandbox.folder / "meshplan"
    copy_context(source)
    outside = {"PATH": f"{os.path.dirname(shutil.which('micromamba'))}:/usr/bin:/bin"}
    env = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "CONDA_PREFIX")} | outside
    subprocess.run([source / "deploy/image/install.sh", "cpu", prefix], env=env, check=True)
    shutil.rmtree(source)
    assert not [*prefix.glob("bin/*c++"), *prefix.glob("bin/cmake")]

    files = sandbox.files()
    shutil.copy(DEPLOY / "launchers/train.py", files)
    shutil.copy(EXAMPLES / "chain.json", files)
    sandbox.path, sandbox.visible, sandbox.environment = f"{prefix}/bin", [sandbox.folder], {}
    server = sandbox.serve("meshplan-server")
    assert_plans(sandbox, {"MESHPLAN_SERVER": "127.0.0.1:50051"})
    assert stop(server) == 0
    sandbox.run("meshplan", "solve", "chain", "chain.json", cwd=files)
    sandbox.run("meshplan", "plan", "train.py:example", "--cluster=cpu:1x2", "-oplan.pb", cwd=files)
    assert "loss" in sandbox.run("torchrun", "--nproc-per-node=2", "train.py", "plan.pb", cwd=files)
    shutil.rmtree(prefix)
