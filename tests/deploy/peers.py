"""What a deployment finds at its site: credentials, a database and callers."""

import json
import shutil
import tempfile
from pathlib import Path

from tests.examples import EXAMPLES, ROOT
from tests.servers import certify

DEPLOY = ROOT / "deploy"
TOKEN = "a-token-for-the-tests"
PASSWORD = "with a space, @, / and :"


def conda():
    return next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])))


def tls_secret(host):
    """The files of a TLS Secret."""
    with tempfile.TemporaryDirectory() as folder:
        certificate, key = certify(Path(folder), "research", f"DNS:{host}")
        return {"tls.crt": certificate.read_text(), "tls.key": key.read_text()}


def start_postgresql(sandbox, env, is_ready):
    """Does with `env` what the official image does."""
    user, data = env["POSTGRES_USER"], sandbox.files()
    password = sandbox.files(password=env["POSTGRES_PASSWORD"]) / "password"
    login = [f"--username={user}", f"--pwfile={password}", "--auth-host=scram-sha-256"]
    sandbox.run("initdb", "--no-sync", *login, data)
    sandbox.run("postgres", "--single", "-D", data, "postgres", input=f"CREATE DATABASE {user}")
    process = sandbox.start("postgres", "-D", data, "-k", "/tmp", "-F")
    sandbox.wait_for(*is_ready)
    return process


def caller(sandbox, server, certificate):
    """The variables of a client with a token."""
    authority = sandbox.files(ca=certificate["tls.crt"]) / "ca"
    return {"MESHPLAN_SERVER": server, "MESHPLAN_TLS_CA": str(authority), "MESHPLAN_TOKEN": TOKEN}


def plan(sandbox, env, *options):
    """The result of `meshplan plan` for a small graph."""
    graph = json.loads((EXAMPLES / "plan.json").read_text())["graph"]
    file = sandbox.files(**{"graph.json": json.dumps(graph)}) / "graph.json"
    return sandbox.attempt("meshplan", "plan", file, "--cluster=cpu:1x2", *options, env=env)


def assert_plans(sandbox, env):
    result = plan(sandbox, env)
    assert result.stdout.startswith("Plan for 2 x cpu"), result.stderr
