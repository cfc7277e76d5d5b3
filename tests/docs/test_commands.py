"""The manual's commands, as a reader would paste them, with models of two layers."""

import json
import re
import shlex
import shutil
import subprocess

import pytest

from tests.docs.manual import PAGES, examples
from tests.examples import EXAMPLES, HIDDEN, ROOT, ROWS, WIDTH

# An example that has these words is only parsed here.
ELSEWHERE = {
    "README.md": {"./dev test": "it runs this test"},
    "deploy.md": {"": "tests/deploy runs what needs no container engine"},
    "devices.md": {"gpu": "it needs a GPU", "./dev cuda": "tests/cuda runs under it"},
    "install.md": {"": "tests/deploy/test_packages.py"},
    "schedulers.md": {
        "deploy/": "tests/schedulers/test_launchers.py",
        "cmake": "tests/client/test_cpp.py",
    },
}
ADDRESS = "127.0.0.1:50051"
# `verify` needs real weights, and the launcher's own example is on the meta device.
SMALL_EXAMPLE = """
def small_example():
    return Classifier(), (), collate(list(dataset()[:BATCH]))
"""


def shell(script, folder):
    command = ["bash", "-euo", "pipefail", "-c", script]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
    return done.stdout


def runnable(name):
    skipped = ELSEWHERE.get(name, {})
    return [text for text in examples(name, "sh") if not any(words in text for words in skipped)]


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """With what other pages take as given: the files that planning.md's first commands write."""
    folder = tmp_path_factory.mktemp("checkout")
    config = shutil.copytree(EXAMPLES, folder / "docs/examples") / "llama3-8b.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 2}))
    script = (ROOT / "deploy/launchers/train.py").read_text()
    for name in ("train.py", "my_model.py"):
        (folder / name).write_text(script + SMALL_EXAMPLE)
    shell(runnable("planning.md")[0], folder)
    return folder


@pytest.fixture
def follow(checkout, start_server, tmp_path):
    """Runs examples in turn, and returns what each printed."""
    folder = shutil.copytree(checkout, tmp_path / "checkout")

    def follow(texts):
        address, printed = None, []
        for text in texts:
            script = text.replace("./dev run ", "")
            if script.startswith(("meshplan-server", "meshplan serve")):
                # The manual's port may be taken.
                words = shlex.split(script.replace(ADDRESS, "127.0.0.1:0"))
                flags = words[2:] if words[1] == "serve" else words[1:]
                address = start_server(*flags, cwd=folder).address
            else:
                assert address or ADDRESS not in script
                printed.append(shell(script.replace(ADDRESS, address or ""), folder))
        return printed

    return follow


SLOW = "meshplan verify"
GUIDES = [x.name for x in PAGES[1:] if runnable(x.name) and x.name != "tutorial.md"]


@pytest.mark.parametrize("name", GUIDES)
def test_a_pages_commands_succeed(follow, name):
    assert all(follow(text for text in runnable(name) if SLOW not in text))


@pytest.mark.full
def test_verifying_a_plan(follow):
    [printed] = follow(text for text in runnable("planning.md") if SLOW in text)
    assert printed


def figure(label, printed):
    """The tutorial's plans give times in ms and sizes in MiB."""
    return float(re.search(rf"{label} +([\d.]+) (?:ms|MiB)", printed)[1])


@pytest.mark.full
def test_the_tutorial_keeps_its_budget_and_ends_with_a_trained_model(follow, tmp_path):
    _, free, tight, trained = follow(runnable("tutorial.md"))
    assert figure("Peak memory", tight) <= 4 < figure("Peak memory", free)
    assert figure("Step time", tight) > figure("Step time", free)
    first, *_, last = map(float, re.findall(r"step \d+: loss (\S+)", trained))
    assert first > 5 and last < 1
    assert (tmp_path / "checkout/counter/model.safetensors").exists()


def test_the_readmes_commands(follow):
    report, calls = follow(runnable("README.md"))
    assert "Plan for 64 x h100-80gb" in report and report.endswith("plan.html\n")
    analyzed, end = json.JSONDecoder().raw_decode(calls)
    hidden, active, _, _ = analyzed["analysis"]["nodes"]
    assert int(hidden["fwd_flop"]) == 2 * ROWS * WIDTH * HIDDEN
    assert int(active["saved_size"]) == 4 * ROWS * HIDDEN
    assert "elementwise_cost" in active
    plan = json.loads(calls[end:])["plan"]
    assert 0 < int(plan["peak_bytes"]) <= 2**30 and plan["blocks"]


def test_the_demo():
    assert shell("./dev demo", ROOT).startswith("Plan for 64 x h100-80gb in 8 nodes")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_transcripts_are_true_and_the_other_examples_parse(page):
    for text in examples(page.name, "console"):
        command, printed = text.removeprefix("$ ").split("\n", 1)
        assert shell(command, ROOT) == printed
    for text in examples(page.name, "sh"):
        subprocess.run(["bash", "-n"], input=text, text=True, check=True)
