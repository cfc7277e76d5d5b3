"""Each way to install, used where there is no checkout and no active environment."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.peers import conda
from tests.examples import EXAMPLES, ROOT

pytestmark = pytest.mark.full

SYSTEM = "/usr/bin:/bin"
ENVIRONMENT = Path(sys.prefix).resolve()
PYTHON = ENVIRONMENT / "bin/python"
OFFLINE = ["--no-build-isolation", "--no-index", "--no-cache-dir"]
CHANNEL = ["--override-channels", "--channel=conda-forge"]


def run(*command, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(command, env=inherited | variables, check=True)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The checkout as it is now, committed."""
    folder = tmp_path_factory.mktemp("repository")
    git = ["git", f"--git-dir={folder}/.git", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    run("git", "init", "--quiet", folder)
    run(*git, f"--work-tree={ROOT}", "add", "--all")
    run(*git, "commit", "--quiet", "--no-gpg-sign", "--message=All")
    run(*git, f"--work-tree={folder}", "reset", "--quiet", "--hard")
    return folder


@pytest.fixture
def pip(tmp_path_factory):
    """Runs `pip install`, whose builds find in ccache what the checkout has compiled."""
    folder = str(tmp_path_factory.mktemp("pip"))

    def install(python, *arguments, **variables):
        run(python, "-m", "pip", "install", *arguments, TMPDIR=folder, **variables)

    return install


def assert_plans_and_trains(sandbox, prefix, python, **variables):
    """With the programs of `prefix`, and nothing else in sight but the libraries of `python`."""
    work = sandbox.files()
    shutil.copy(Path(__file__).with_name("user.py"), work)
    sandbox.path, sandbox.environment = SYSTEM, variables
    sandbox.visible = [sandbox.folder, python.resolve().parents[1]]
    plan = ["plan", "user.py:example", "--cluster=cpu:1x2", "--mesh=2", "--output=plan.pb"]
    assert sandbox.run(prefix / "bin/meshplan", *plan, cwd=work).startswith("Plan for 2 x cpu")
    torchrun = [python, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    assert f"trained with {prefix}/" in sandbox.run(*torchrun, "user.py", cwd=work)


def assert_is_whole(sandbox, prefix, python, **variables):
    assert_plans_and_trains(sandbox, prefix, python, **variables)
    chain = shutil.copy(EXAMPLES / "chain.json", sandbox.files())
    assert sandbox.run(prefix / "bin/meshplan", "solve", "chain", chain).startswith("time 21")
    sandbox.serve(prefix / "bin/meshplan-server", "--workers=1")


@pytest.fixture
def venv(sandbox):
    """It has the environment's packages, and leaves the environment as it is."""
    run(PYTHON, "-m", "venv", "--system-site-packages", "--without-pip", sandbox.folder / "venv")
    return sandbox.folder / "venv"


@pytest.fixture
def plain_venv(sandbox):
    run(PYTHON, "-m", "venv", sandbox.folder / "plain")
    return sandbox.folder / "plain"


def assert_alone_plans_the_demo_and_trains(pip, sandbox, prefix, source):
    """`source` is a URL. All else that the empty environment `prefix` gets is from PyPI."""
    python = prefix / "bin/python"
    pip(python, f"meshplan[huggingface] @ {source}")
    assert_is_whole(sandbox, prefix, python)
    config = shutil.copy(EXAMPLES / "llama3-8b.json", sandbox.files())
    demo = f"--hf-config={config}", "--batch=64", "--seq=4096", "--cluster=h100-80gb:8x8"
    assert sandbox.run(prefix / "bin/meshplan", "plan", *demo).startswith("Plan for 64 x h100")


def test_the_wheel_alone_plans_the_demo_and_trains(pip, sandbox, plain_venv):
    run(ROOT / "dev", "wheel")
    [wheel] = (ROOT / "build/dist").glob("meshplan-*.whl")
    assert_alone_plans_the_demo_and_trains(pip, sandbox, plain_venv, wheel.as_uri())


def test_an_install_from_a_git_url_plans_the_demo_and_trains(repository, pip, sandbox, plain_venv):
    url = f"git+file://localhost{repository}"  # After a name, pip 24.0 takes none without a host.
    assert_alone_plans_the_demo_and_trains(pip, sandbox, plain_venv, url)


def test_pip_installs_into_a_target(repository, pip, sandbox):
    target = sandbox.folder / "target"
    pip(PYTHON, *OFFLINE, "--no-deps", f"--target={target}", f"git+file://{repository}")
    assert_is_whole(sandbox, target, PYTHON, PYTHONPATH=str(target))


def test_the_conda_package_installs(repository, tools, sandbox):
    channel, prefix = sandbox.folder / "channel", sandbox.folder / "environment"
    build = [tools / "bin/rattler-build", "build", f"--recipe={repository}/deploy/conda"]
    run(*build, "--channel=conda-forge", f"--output-dir={channel}", PATH=f"{tools}/bin:{SYSTEM}")
    run(
        conda(),
        "create",
        "--yes",
        f"--prefix={prefix}",
        f"--channel={channel}",
        *CHANNEL,
        "meshplan",
    )
    shutil.rmtree(channel)
    assert_is_whole(sandbox, prefix, prefix / "bin/python")
    shutil.rmtree(prefix)


def assert_the_client_works(repository, pip, sandbox, prefix):
    # Of the machine's programs, it gets only git and what git needs to clone.
    path = sandbox.files()
    for name in ("git", "git-upload-pack"):
        (path / name).symlink_to(shutil.which(name))
    python = prefix / "bin/python"
    pip(python, *OFFLINE, f"git+file://{repository}#subdirectory=client/python", PATH=str(path))
    assert not (prefix / "bin/meshplan-server").exists()
    sandbox.serve("meshplan-server", "--workers=1")
    assert_plans_and_trains(sandbox, prefix, python, MESHPLAN_SERVER="127.0.0.1:50051")


def test_the_client_alone_needs_no_compiler(repository, pip, sandbox, venv):
    assert_the_client_works(repository, pip, sandbox, venv)
