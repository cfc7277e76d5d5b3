"""The Helm chart on a real control plane, and its pods' command lines with the real programs."""

import json
import re
import signal
import urllib.parse

import pytest

from tests.deploy.peers import (
    DEPLOY,
    PASSWORD,
    TOKEN,
    assert_plans,
    caller,
    plan,
    start_postgresql,
    tls_secret,
)
from tests.deploy.sandbox import stop
from tests.examples import ROOT
from tests.servers import wait_for

pytestmark = pytest.mark.full

CHART = DEPLOY / "helm"


def probes(sandbox, pod):
    """The kinds of a pod's probes that succeed."""

    def succeeds(port, service):
        proto = [f"-import-path={ROOT}/server/rpc", "-proto=health.proto"]
        call = [f"127.0.0.1:{port}", "grpc.health.v1.Health/Check"]
        request = json.dumps({"service": service})
        result = sandbox.attempt("grpcurl", "-plaintext", *proto, "-d", request, *call)
        return '"SERVING"' in result.stdout

    (container,) = pod["spec"]["containers"]
    kinds = ("startup", "liveness", "readiness")
    return [kind for kind in kinds if succeeds(**container[f"{kind}Probe"]["grpc"])]


def serve(sandbox, namespace, pod):
    command, options = namespace.container(pod, sandbox)
    process = sandbox.serve(*command, **options)
    wait_for(lambda: probes(sandbox, pod) == ["startup", "liveness", "readiness"])
    return process


def test_it_lints(sandbox):
    sandbox.run("helm", "lint", "--strict", CHART, "--set=security.insecure=true")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("server.replicas=2", "more than one replica needs PostgreSQL"),
        ("postgresql.bundled.enabled=true", "needs postgresql.bundled.passwordSecret"),
        ("postgresql.bundled.enabled=true,postgresql.urlSecret=a", "not both"),
        ("security.insecure=false", "or else security.insecure"),
        ("security.insecure=false,security.tlsSecret=a", "or else security.insecure"),
        ("security.insecure=false,security.tokensSecret=a", "or else security.insecure"),
        ("security.clientCaSecret=a", "need security.tlsSecret"),
        ("gpuWorkers.replicas=1,gpuWorkers.tlsSecret=a", "gpuWorkers.serverTlsSecret"),
        ("server.replica=1", "'replica' not allowed"),
        ("server.workerMemory=8Gi", "/server/workerMemory"),
    ],
)
def test_bad_values_are_refused(sandbox, values, message):
    settings = ["--set=security.insecure=true", f"--set={values}"]
    result = sandbox.attempt("helm", "template", "meshplan", CHART, *settings)
    assert result.returncode != 0
    assert message in result.stderr


def test_the_smallest_release_plans_and_can_grow(cluster, sandbox):
    namespace = cluster.namespace("small")
    values = {"security": {"insecure": True}}
    namespace.install(values)
    (pod,) = namespace.pods("meshplan", 1)
    assert pod["spec"]["terminationGracePeriodSeconds"] > 25
    server = serve(sandbox, namespace, pod)
    assert_plans(sandbox, {"MESHPLAN_SERVER": "127.0.0.1:50051"})
    assert stop(server) == 0

    namespace.install(values | {"server": {"replicas": 3}, "postgresql": {"urlSecret": "database"}})
    assert namespace.get("deployment", "meshplan")["spec"]["replicas"] == 3
    assert "deletionTimestamp" not in namespace.get("pvc", "meshplan")["metadata"]


def test_a_release_with_everything_measures_on_its_workers(cluster, sandbox):
    namespace = cluster.namespace("large")
    own, front = tls_secret("meshplan.large.svc"), tls_secret("front")
    pool = tls_secret("*.meshplan-gpu.large.svc")
    placement = {
        "nodeSelector": {"pool": "planning"},
        "tolerations": [{"key": "dedicated", "operator": "Exists"}],
        "podAnnotations": {"team": "research"},
    }
    workers = {
        "replicas": 2,
        "tlsSecret": namespace.secret("pool", pool | {"ca.crt": front["tls.crt"]}),
        "serverTlsSecret": namespace.secret("front", front | {"ca.crt": pool["tls.crt"]}),
        "device": "cpu",
        "flags": ["--name=h100-80gb"],  # So that the server's own workers cannot stand in.
    }
    password = namespace.secret("password", {"password": PASSWORD})
    namespace.install(
        {
            "imagePullSecrets": ["pull"],
            "security": {
                "tlsSecret": namespace.secret("tls", own),
                "tokensSecret": namespace.secret("tokens", {"tokens": f"research {TOKEN}\n"}),
            },
            "server": {"replicas": 2, "metrics": True, "flags": ["--time_limit=30s"]} | placement,
            "postgresql": {"bundled": {"enabled": True, "passwordSecret": password}},
            "gpuWorkers": workers | placement,
        }
    )
    assert namespace.get("service", "meshplan")["spec"]["clusterIP"] == "None"
    wait_for(lambda: namespace.get("pdb", "meshplan")["status"]["expectedPods"] == 2)
    sandbox.resolve("meshplan.large.svc", "meshplan-postgresql.large.svc")

    (pod,) = namespace.pods("meshplan-postgresql", 1)
    is_ready = pod["spec"]["containers"][0]["readinessProbe"]["exec"]["command"]
    database = start_postgresql(sandbox, namespace.container(pod, sandbox)[1]["env"], is_ready)

    # Pods share one address here, so one of each kind runs.
    pods = namespace.pods("meshplan-gpu", 2)
    serve(sandbox, namespace, pods[1])
    pod = namespace.pods("meshplan", 2)[0]
    names = [f"{each['metadata']['name']}.meshplan-gpu.large.svc:50052" for each in pods]
    assert f"--remote_workers={','.join(names)}" in pod["spec"]["containers"][0]["args"]
    server = serve(sandbox, namespace, pod)

    env = caller(sandbox, "dns:///meshplan.large.svc:50051", own)
    assert_plans(sandbox, env)
    assert plan(sandbox, env | {"MESHPLAN_TOKEN": TOKEN[::-1]}).returncode != 0
    model = f"{DEPLOY}/launchers/train.py:example"
    analysis = sandbox.run("meshplan", "analyze", model, "--device=h100-80gb", "--measure", env=env)
    assert re.search(r"Nodes: \d+ measured", analysis)
    fetch = "import urllib.request as r; print(r.urlopen('http://127.0.0.1:9090/metrics').read())"
    assert "meshplan_" in sandbox.run("python", "-c", fetch)

    stop(database, signal.SIGINT)
    wait_for(lambda: probes(sandbox, pod) == ["startup", "liveness"])
    assert stop(server) == 0


def test_a_release_with_its_own_database_and_client_certificates(cluster, sandbox):
    namespace = cluster.namespace("own")
    own, client = tls_secret("meshplan.own.svc"), tls_secret("client")
    url = f"postgresql://planner:{urllib.parse.quote(PASSWORD, safe='')}@database/planner"
    security = {
        "tlsSecret": namespace.secret("tls", own),
        "clientCaSecret": namespace.secret("clients", {"ca.crt": client["tls.crt"]}),
    }
    database = {"urlSecret": namespace.secret("database", {"url": url})}
    namespace.install({"security": security, "postgresql": database})
    sandbox.resolve("meshplan.own.svc", "database")
    login = {"POSTGRES_USER": "planner", "POSTGRES_PASSWORD": PASSWORD}
    start_postgresql(sandbox, login, ["pg_isready", "--host=database"])
    serve(sandbox, namespace, *namespace.pods("meshplan", 1))

    files = sandbox.files(**client, ca=own["tls.crt"])
    env = {
        "MESHPLAN_SERVER": "dns:///meshplan.own.svc:50051",
        "MESHPLAN_TLS_CA": f"{files}/ca",
        "MESHPLAN_TLS_CERT": f"{files}/tls.crt",
        "MESHPLAN_TLS_KEY": f"{files}/tls.key",
    }
    assert_plans(sandbox, env)
    assert "table" in sandbox.run("psql", url, r"--command=\dt")
