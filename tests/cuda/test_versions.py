"""Runs tests of values on the CPU under this PyTorch, which need not be the server's."""

import os
import subprocess
import sys

import pytest

from tests.examples import ROOT
from tests.marks import mostly_full

pytestmark = pytest.mark.usefixtures("cuda")  # Otherwise it is the server's, and has run them.

QUICK = "tests/compatibility/test_pytorch.py"
# This environment has PEFT's newest version, which tests/job merges adapters with.
SUITES = [QUICK, "tests/capture", "tests/compatibility", "tests/job", "tests/model"]


def run_without_a_gpu(*arguments):
    """In a new process, since this one may have the null GPU, whose kernels do nothing."""
    env = {k: x for k, x in os.environ.items() if k not in ("LD_PRELOAD", "LD_LIBRARY_PATH")}
    command = [sys.executable, "-m", "pytest", "-q", *arguments]
    subprocess.run(command, env=env | {"CUDA_VISIBLE_DEVICES": ""}, cwd=ROOT, check=True)


@pytest.mark.parametrize("suite", mostly_full(SUITES, QUICK))
def test_the_client_trains_as_plain_pytorch(suite):
    run_without_a_gpu(suite)


@pytest.mark.full
def test_real_models_give_the_same_graphs():
    run_without_a_gpu(QUICK, "-m", "full")
