"""Who may call, what they see of each other, and how they share the queue."""

import json
import subprocess

import grpc
import pytest
from google.longrunning import operations_pb2
from google.rpc import error_details_pb2
from grpc import StatusCode

from meshplan.v1 import catalog_pb2 as catalog
from meshplan.v1 import planner_pb2
from tests.examples import analyze_request, numbered, plan_request
from tests.servers import Caller, certify, detail, failure, refusal, wait_for

ANN, ANN_TOO, BOB = "ann-0123456789abcdef", "ann-fedcba9876543210", "bob+0123456789/abcde="
TOKENS = f"# Teams\nann {ANN}\nann {ANN_TOO}\n\nbob\t{BOB}  # Until March\n"


@pytest.fixture
def tokens(tmp_path):
    (tmp_path / "tokens").write_text(TOKENS)
    return f"--tokens={tmp_path / 'tokens'}"


def code_of(caller):
    return caller.stub.ListPlans.future(catalog.ListPlansRequest(), timeout=60).code()


def assert_told_to_retry(call, request, words):
    error = failure(call, request)
    assert error.code() == StatusCode.RESOURCE_EXHAUSTED and words in error.details()
    return detail(error, error_details_pb2.RetryInfo).retry_delay.ToTimedelta().total_seconds()


def test_only_health_is_open(start_mocked, tokens, tmp_path):
    with (tmp_path / "log").open("w") as log:
        server = start_mocked(tokens, "--log_level=info", "--health_listen=127.0.0.1:0", stderr=log)
    services = (planner_pb2.DESCRIPTOR, operations_pb2.DESCRIPTOR)
    paths = [
        f"/{service.full_name}/{method.name}"
        for file in services
        for service in file.services_by_name.values()
        for method in service.methods
    ]
    paths += [
        f"/grpc.reflection.{v}.ServerReflection/ServerReflectionInfo" for v in ("v1", "v1alpha")
    ]
    for token in (None, ANN[:-1], ANN + "0", ANN.upper()):
        stranger = Caller(server.address, token)
        assert stranger.serves()
        # The request is malformed, which it would say if it had read it.
        codes = {failure(stranger.channel.unary_unary(path), b"\xff").code() for path in paths}
        assert codes == {StatusCode.UNAUTHENTICATED}
    probe = Caller(server.health_address, ANN)
    codes = {failure(probe.channel.unary_unary(path), b"").code() for path in paths}
    assert codes == {StatusCode.UNIMPLEMENTED}

    listing = [
        "grpcurl",
        "-plaintext",
        "-H",
        f"authorization: bearer {BOB}",
        server.address,
        "list",
    ]
    assert "google.longrunning.Operations" in subprocess.check_output(listing, text=True)
    Caller(server.address, ANN).stub.Plan(plan_request())
    server.stop()
    text = (tmp_path / "log").read_text()
    assert "ann" in {json.loads(line).get("tenant") for line in text.splitlines()}
    assert "0123456789" not in text


def test_another_tenants_names_are_not_found(start_server, store, tokens):
    server = start_server(store.flag, tokens)
    ann, ann_too, bob = (Caller(server.address, token) for token in (ANN, ANN_TOO, BOB))
    request, measured = plan_request(cluster="cpu:1x1"), analyze_request(device="cpu", measure=True)
    for each in measured.graph.inputs:
        each.type.shape[:] = [size // 128 for size in each.type.shape]
    ann.stub.Analyze(measured)
    graph = ann.stub.PutGraph(catalog.PutGraphRequest(graph=request.graph)).info.fingerprint
    name = ann.stub.StartPlan(request).name
    plan = ann_too.plan_of(name)
    run = {"run_id": "1", "peak_bytes": 1}
    for call, argument in (
        (bob.stub.GetPlan, planner_pb2.GetPlanRequest(id=plan.id)),
        (bob.stub.DeletePlan, catalog.DeletePlanRequest(id=plan.id)),
        (bob.stub.ReportRun, catalog.ReportRunRequest(plan_id=plan.id, run=run)),
        (bob.stub.GetGraph, catalog.GetGraphRequest(fingerprint=graph)),
        (bob.stub.Plan, planner_pb2.PlanRequest(graph_fingerprint=graph, cluster="cpu:1x1")),
        (next, bob.stub.WatchOperation(planner_pb2.WatchOperationRequest(name=name))),
        *((call, name) for call in (bob.get, bob.wait, bob.cancel)),
    ):
        assert failure(call, argument).code() == StatusCode.NOT_FOUND
    assert not bob.stub.ListPlans(catalog.ListPlansRequest()).plans
    assert not bob.stub.ListGraphs(catalog.ListGraphsRequest()).graphs
    assert not bob.operations.ListOperations(operations_pb2.ListOperationsRequest()).operations
    own = bob.stub.Plan(request)
    assert not own.from_store
    assert plan.measured_on and not own.plan.measured_on


def test_tenants_take_turns_and_each_has_its_share_of_the_queue(start_mocked, mock, store, tokens):
    server = start_mocked(store.flag, tokens, "--max_tenant_jobs=3")
    ann, bob = Caller(server.address, ANN), Caller(server.address, BOB)
    mock.hold(ann, numbered(1), "StartPlan")
    names = {number: ann.stub.StartPlan(numbered(number)).name for number in (2, 3, 4)}
    for call in (ann.stub.Plan, Caller(server.address, ANN_TOO).stub.StartPlan):
        assert_told_to_retry(call, numbered(5), "the tenant has 3 jobs")
    assert ann.stub.StartPlan(numbered(4)).name
    last = [bob.stub.StartPlan(numbered(number)).name for number in (11, 12)][-1]
    assert [ann.progress(name).queue_position for name in names.values()] == [1, 3, 5]
    assert bob.progress(last).queue_position == 4
    mock.clear("hold")
    ann.wait(names[4])
    assert mock.budgets() == [1, 2, 11, 3, 12, 4]


def test_a_token_has_a_rate_but_stored_and_shared_answers_are_free(start_mocked, mock, tokens):
    server = start_mocked(tokens, "--max_job_rate=0.001", "--max_job_burst=2")
    ann = Caller(server.address, ANN)
    ann.stub.Plan(numbered(1))
    mock.hold(ann, numbered(2), "StartPlan")
    assert 900 < assert_told_to_retry(ann.stub.Plan, numbered(3), "new jobs a second") <= 1000
    for _ in range(5):
        assert ann.stub.Plan(numbered(1)).from_store
        assert ann.stub.StartPlan(numbered(2)).name
    assert Caller(server.address, ANN_TOO).stub.StartPlan(numbered(3)).name
    mock.clear("hold")


def test_tokens_change_without_a_restart(start_mocked, tokens, tmp_path):
    with (tmp_path / "log").open("w") as log:
        server = start_mocked(tokens, stderr=log)
    ann, bob = Caller(server.address, ANN), Caller(server.address, BOB)
    (tmp_path / "tokens").write_bytes(f"\ufeffbob {BOB} \r\n".encode())
    wait_for(lambda: code_of(ann) == StatusCode.UNAUTHENTICATED)
    (tmp_path / "tokens").write_text("bob\n")
    wait_for(lambda: "cannot read the tokens" in (tmp_path / "log").read_text())
    assert code_of(bob) == StatusCode.OK


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "no token"),
        (TOKENS.encode("utf-16"), "UTF-8"),
        (f"\n{ANN}".encode(), "line 2"),
        (f"ann,{ANN}".encode(), "two words"),
        (f"ann: {ANN}".encode(), "tenant's name"),
        (f'ann "{ANN}"'.encode(), "a token has"),
        (b"ann 0123456789", "at least 16"),
        (f"ann {ANN}\nbob {ANN}".encode(), "line 1 has the same"),
    ],
)
def test_a_bad_file_of_tokens_is_refused_without_quoting_them(tokens, tmp_path, data, words):
    (tmp_path / "tokens").write_bytes(data)
    message = refusal(tokens)
    assert words in message and "0123456789" not in message


def test_under_tls_a_token_or_a_certificate_names_the_tenant(start_mocked, tokens, tmp_path):
    own, ann, stranger = (certify(tmp_path, name) for name in ("server", "ann", "bob"))
    tls = [f"--tls_cert={own[0]}", f"--tls_key={own[1]}"]
    assert "--tokens or --tls_ca" in refusal(*tls)
    assert "--insecure" in refusal(tokens, "--listen=0.0.0.0:0")

    def connect(server, token=None, identity=()):
        files = [path.read_bytes() for path in (own[0], *identity[::-1])]
        return Caller(server.address, token, grpc.ssl_channel_credentials(*files))

    server = start_mocked(*tls, tokens, f"--tls_ca={ann[0]}")
    plan = connect(server, ANN).stub.Plan(plan_request()).plan
    assert connect(server, identity=ann).stub.GetPlan(planner_pb2.GetPlanRequest(id=plan.id))
    assert connect(server).serves()
    assert code_of(connect(server)) == StatusCode.UNAUTHENTICATED
    assert code_of(connect(server, identity=stranger)) != StatusCode.OK
    assert code_of(Caller(server.address, ANN)) == StatusCode.UNAVAILABLE
    only_tokens = start_mocked(*tls, tokens)
    assert code_of(connect(only_tokens, identity=ann)) == StatusCode.UNAUTHENTICATED
    assert code_of(connect(only_tokens, BOB)) == StatusCode.OK


def test_a_renewed_certificate_and_authority_are_used_with_no_restart(start_mocked, tmp_path):
    own, ann = certify(tmp_path, "server"), certify(tmp_path, "ann")
    server = start_mocked(f"--tls_cert={own[0]}", f"--tls_key={own[1]}", f"--tls_ca={ann[0]}")

    def credentials():
        return grpc.ssl_channel_credentials(*(x.read_bytes() for x in (own[0], *ann[::-1])))

    old = credentials()
    connected = Caller(server.address, tls=old)
    assert code_of(connected) == StatusCode.OK
    certify(tmp_path, "server"), certify(tmp_path, "ann")
    wait_for(lambda: code_of(Caller(server.address, tls=credentials())) == StatusCode.OK)
    assert code_of(Caller(server.address, tls=old)) == StatusCode.UNAVAILABLE
    assert code_of(connected) == StatusCode.OK


@pytest.mark.parametrize("fault", ["missing", "empty", "no_pem"])
@pytest.mark.parametrize("flag", ["tls_cert", "tls_key", "tls_ca"])
def test_a_server_does_not_start_with_a_tls_file_that_it_cannot_use(tmp_path, flag, fault):
    certificate, key = certify(tmp_path, "server")
    (tmp_path / "empty").touch()
    (tmp_path / "no_pem").write_text("text")
    files = {"tls_cert": certificate, "tls_key": key, "tls_ca": certificate, flag: tmp_path / fault}
    assert str(files[flag]) in refusal(*(f"--{name}={path}" for name, path in files.items()))
