"""The files of deploy/ against the programs, as far as that needs no other tool."""

import re
import subprocess
import tomllib

import pytest
import yaml

from tests.deploy.peers import DEPLOY
from tests.examples import ROOT


def output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("helm/templates/server.yaml", "meshplan-server"),
        ("helm/templates/gpu-workers.yaml", "meshplan-worker"),
        ("compose/compose.yaml", "meshplan-server"),
        ("systemd/meshplan.service", "meshplan-server"),
        ("systemd/server.flags", "meshplan-server"),
    ],
)
def test_its_flags_exist(file, command):
    text = re.sub(r".*pg_isready.*", "", (DEPLOY / file).read_text())
    used = set(re.findall(r"--(\w+)", text)) - {"flagfile", "fromenv"}  # Abseil's own.
    assert used
    assert used <= set(re.findall(r"--(\w+) \(", output(command, "--help")))


@pytest.mark.parametrize(
    "file", ["helm/Chart.yaml", "compose/compose.yaml", "launchers/kubernetes.yaml"]
)
def test_its_image_has_the_servers_version(file):
    version = re.search(r"(?:appVersion: |image: meshplan:)(\S+)", (DEPLOY / file).read_text())[1]
    assert version in output("meshplan-server", "--version").split()


def test_the_packages_agree_with_the_server_the_client_and_the_environment():
    whole, client = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "client/python")
    )
    recipe = yaml.safe_load((DEPLOY / "conda/recipe.yaml").read_text())
    [version] = {each["version"] for each in (whole, client, recipe["package"])}
    for program in ("meshplan-server", "meshplan"):
        assert version in output(program, "--version").split()

    def versions(specs):
        """By the name on conda-forge, the first number in the spec."""
        found = (re.match(r"([\w-]+)\D*([\d.]*\d)?", spec).groups() for spec in specs)
        return {"pytorch" if name == "torch" else name: number for name, number in found}

    host, run = (versions(recipe["requirements"][part]) for part in ("host", "run"))
    needed = run.keys() - {"python"}
    assert (
        versions(whole["dependencies"]).keys() == versions(client["dependencies"]).keys() == needed
    )
    listed = yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    environment = versions(spec for spec in listed if isinstance(spec, str))  # Without pip's.
    for name, number in (run | host).items():
        assert environment.get(name) == number, name


def test_the_range_of_transformers_is_the_one_that_is_tested():
    oldest, newest = (
        int(re.search(r"transformers==5\.(\d+)\.\*", (ROOT / f"tests/cuda/{x}.yml").read_text())[1])
        for x in ("oldest", "newest")
    )
    for folder in ROOT, ROOT / "client/python":
        project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        specs = project["optional-dependencies"]["huggingface"]
        assert f"transformers>=5.{oldest},<5.{newest + 1}" in specs
    assert f"transformers 5.{oldest} to 5.{newest}" in (ROOT / "docs/install.md").read_text()


def test_the_kubernetes_job_has_shared_memory_for_nccl():
    job, _ = yaml.safe_load_all((DEPLOY / "launchers/kubernetes.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    for container in pod["containers"]:
        (mount,) = (x for x in container["volumeMounts"] if x["mountPath"] == "/dev/shm")
        assert volumes[mount["name"]]["emptyDir"] == {"medium": "Memory"}
