"""The worker builds against a PyTorch for CUDA, and measures on its GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import meshplan
from meshplan.v1 import analysis_pb2
from tests import zoo
from tests.examples import ROOT
from tests.servers import Server


def build():
    folder, environment = Path(sys.prefix) / "worker", os.environ["CONDA_PREFIX"]
    options = [f"-DMESHPLAN_TORCH={torch.__path__[0]}", "-DBUILD_TESTING=OFF"]
    # The generators of Protobuf's code are the server's, and none of these programs wants a GPU.
    plain = {name: value for name, value in os.environ.items() if not name.startswith("LD_")}
    plain["PATH"] = f"{environment}/bin:{plain['PATH']}"
    for command in (
        ["cmake", "--preset", "release", "-B", folder, *options],
        ["ninja", "-C", folder, "-j", str(os.cpu_count()), "meshplan-worker"],
    ):
        subprocess.run(command, cwd=ROOT, env=plain, check=True)
    return folder / "bin/meshplan-worker"


@pytest.mark.full
@pytest.mark.skipif(torch.__version__ >= "2.14", reason="the worker builds up to LibTorch 2.13")
def test_it_finds_that_cuda_saves_what_the_fake_device_does(cuda, start_server):
    with Server("--name=h100-80gb", "--device=cuda", program=build()) as worker:
        server = start_server("--remote_workers", worker.address)
        with meshplan.Client(server.address) as client:
            for name in ("llama", "bert", "unet"):
                graph = meshplan.capture(*zoo.build(name))
                simulated, measured = (client.analyze(graph, "h100-80gb", x) for x in (False, True))
                assert {node.origin for node in measured.nodes} == {analysis_pb2.ORIGIN_MEASURED}
                assert torch.__version__.partition("+")[0] in measured.proto.measured_on[0]
                saved_bytes = simulated.totals.saved_bytes
                assert measured.totals.saved_bytes == pytest.approx(saved_bytes, rel=1e-3)
