import json

import pytest

from tests.deploy.peers import (
    DEPLOY,
    PASSWORD,
    TOKEN,
    assert_plans,
    caller,
    start_postgresql,
    tls_secret,
)
from tests.deploy.sandbox import stop

pytestmark = pytest.mark.full

CONFIG = [
    "docker-compose",
    f"--file={DEPLOY}/compose/compose.yaml",
    "--env-file=/dev/null",
    "config",
]


def test_it_needs_a_password(sandbox):
    assert "POSTGRES_PASSWORD" in sandbox.attempt(*CONFIG).stderr


def test_its_services_plan(sandbox):
    own = tls_secret("localhost")
    secrets = sandbox.files(**own, tokens=f"research {TOKEN}\n")
    env = {"POSTGRES_PASSWORD": PASSWORD, "MESHPLAN_SECRETS": str(secrets)}
    services = json.loads(sandbox.run(*CONFIG, "--format=json", env=env))["services"]
    server, database = services["server"], services["postgresql"]
    sandbox.run("test", "-f", "{context}/{dockerfile}".format(**server["build"]))
    sandbox.resolve(*services)

    start_postgresql(sandbox, database["environment"], database["healthcheck"]["test"][1:])
    is_healthy = server["healthcheck"]["test"][1:]
    assert sandbox.attempt(*is_healthy).returncode == 1
    mounts = {path: sandbox.files() for path in server["tmpfs"]}
    mounts |= {volume["target"]: volume["source"] for volume in server["volumes"]}
    process = sandbox.serve(*server["command"], env=server["environment"], mounts=mounts)
    sandbox.wait_for(*is_healthy)

    (port,) = server["ports"]
    assert port["host_ip"] == "127.0.0.1"
    assert_plans(sandbox, caller(sandbox, f"localhost:{port['target']}", own))
    assert stop(process) == 0
