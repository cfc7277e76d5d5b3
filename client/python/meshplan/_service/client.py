"""`Client`: the planner's API as Python methods.

A method builds its request with `requests`, sends it through a `Connection`, and wraps the
response.
"""

import contextlib
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from meshplan._errors import Infeasible, require_type
from meshplan._formats import files
from meshplan._formats.analysis import Analysis, add_plan_fields
from meshplan._formats.graph import Graph
from meshplan._formats.hub import HfConfig
from meshplan._formats.plan import Plan, received_plan
from meshplan._service import requests
from meshplan._service.channel import Credentials
from meshplan._service.connection import Connection, ServerFull
from meshplan._service.operation import OnProgress, Operation
from meshplan.v1 import catalog_pb2, layout_pb2, planner_pb2


class Client:
    """A connection to the server at `address`, "HOST:PORT" or "unix:PATH". Thread-safe.

    Without an address it takes the one in MESHPLAN_SERVER, or else starts a private server, which
    ends with it. Without `credentials` it takes them from MESHPLAN_TOKEN, MESHPLAN_TLS_CA and so
    on. A server that is unreachable or busy is tried again for `retry_seconds`.

    Wherever a call takes a graph, it also takes the fingerprint that `put_graph` gave, or an
    `HfConfig`.

    Calls raise InvalidRequest for bad input or an unknown name, ConnectionError when the server
    stays unreachable, PermissionError when it refuses the credentials, TimeoutError when the time
    limit leaves no result, and RuntimeError for other faults.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        retry_seconds: float = 15,
        credentials: Credentials | None = None,
    ) -> None:
        address = requests.text("address", address or os.getenv("MESHPLAN_SERVER", "")).strip()
        self._connection = Connection(address, credentials, retry_seconds)
        self._call, self._stub = self._connection.call, self._connection.planner

    def analyze(
        self,
        graph: requests.Model,
        device: str = "cpu",
        measure: bool = False,
        *,
        plan: Plan | None = None,
    ) -> Analysis:
        """Each node's MetaInfo, and totals, on "cpu" or a preset such as "h100-80gb".

        With `measure`, the nodes run on a worker that has this device. It raises RuntimeError if
        the server has none. With a `plan` for this graph, they also say how it splits them, what
        they communicate and whether they are recomputed.
        """
        request = planner_pb2.AnalyzeRequest(**requests.graph_field(graph), measure=bool(measure))
        request.device = requests.text("device", device)
        analysis = self._call(self._stub.Analyze, request).analysis
        if plan is not None:
            add_plan_fields(analysis, plan)
        return Analysis(analysis)

    def plan(
        self,
        graph: requests.Model,
        cluster: requests.Cluster,
        *,
        batch: int | None = None,
        seq: int | None = None,
        mesh: Iterable[int] | None = None,
        memory_budget: float | str | None = None,
        optimizer: str = "adamw",
        precision: requests.Precision | None = None,
        micro_batches: int | None = None,
        per_micro_batch: bool = False,
        compile: bool = False,
        accumulate: bool = False,
        schedule: str | None = None,
        target: str | None = None,
        pins: requests.Pins | None = None,
        time_limit: float | None = None,
        measure: bool = False,
        host_memory: float | str | None = None,
        labels: Mapping[str, str] | None = None,
        progress: OnProgress | None = None,
    ) -> Plan:
        """The fastest plan within the budget. Raises Infeasible if there is none.

        Args:
            graph: The model, captured with the global batch.
            cluster: "PRESET:NODESxDEVICES", such as "h100-80gb:8x8"; a YAML or JSON file; or a
                message.
            batch: For a graph captured with `pad`, another largest number of rows.
            seq: The same for their length.
            mesh: The sizes of its axes, outermost first. Left out, mesh and pipeline are searched.
            memory_budget: The limit on `peak_bytes`, in bytes or as "72GiB". Left out, what fits
                the device.
            optimizer: Such as "adamw", "adamw-fused", "sgd" or "none". A wrong name gets the list.
            precision: "bf16-mixed", "fp8" or a message. Left out, the model keeps its own dtypes.
            micro_batches: The parts in which the batch is accumulated. Left out, it is searched.
                Where the batch's rows interact, as in a batch norm, the plan has one part.
            per_micro_batch: Accept that such a model takes its statistics over each micro-batch,
                so that it may accumulate and be pipelined.
            compile: Plan for blocks of cheap operators that are fused, with their memory and time.
                `apply` then compiles them.
            accumulate: Leave room for a loop that runs several steps for each of the optimizer's,
                so that a step starts with gradients.
            schedule: The order of a pipeline's passes, if the plan has one. It is "1F1B",
                "ZeroBubble", "ZeroBubbleV" or "GPipe". Left out, the search chooses.
            target: "torchtitan", "megatron" or "deepspeed": search only the layouts that this stack
                can run. See `Plan.layout` and `Plan.settings`.
            pins: Choices by name pattern, as in `{"*.q_proj.weight": {"placement": "S1R"},
                "*.mlp": {"keep": "input"}, "*": {"storage": "sharded"}}`.
            time_limit: Seconds after which the best plan so far is returned.
            measure: First measure the plan's nodes, on a worker that has the cluster's device.
                Measurements that the server has stored are used either way.
            host_memory: How much the devices of a node may offload to it, as `memory_budget` is
                given. Left out, only pins such as `{"*.mlp": {"offload": True}}` offload.
            labels: By these `list_plans` finds the plan, and the server does not evict it.
            progress: Is given each change of phase, place in the queue, best step time and gap.
        """
        request = requests.plan_request(
            graph,
            cluster,
            batch=batch,
            seq=seq,
            mesh=mesh,
            memory_budget=memory_budget,
            optimizer=optimizer,
            precision=precision,
            micro_batches=micro_batches,
            per_micro_batch=per_micro_batch,
            compile=compile,
            accumulate=accumulate,
            schedule=schedule,
            target=target,
            pins=pins,
            time_limit=time_limit,
            measure=measure,
            host_memory=host_memory,
            labels=labels,
        )
        if progress is not None:
            try:
                operation = self._start(request)
            except ServerFull:
                pass  # An operation must be stored, but a plain call needs no room in the store.
            else:
                with _attending(operation):
                    return operation.result(progress)
        return received_plan(self._call(self._stub.Plan, request).plan)

    def estimate(
        self,
        graph: requests.Model,
        cluster: requests.Cluster,
        layout: Mapping[str, Any] | layout_pb2.StandardLayout,
        *,
        advise: bool = True,
        **options: Any,
    ) -> Plan:
        """The plan for a layout given by hand. If it does not fit, `over_budget` says so.

        Args:
            layout: Such as `{"fsdp": 8, "tp": 8, "micro_batch": 1, "recompute": "full"}`. The keys
                are the fields of `meshplan.v1.StandardLayout`.
            advise: Also find the best plan's step time, and the one change to the layout that gains
                most. That takes most of the time.
            options: Those of `plan`, such as `precision` and `memory_budget`.
        """
        request = requests.plan_request(graph, cluster, **options)
        request.layout.CopyFrom(requests.layout_message(layout))
        request.skip_advice = not advise
        return received_plan(self._call(self._stub.Estimate, request).plan)

    def fit(
        self,
        graph: requests.Model,
        device: requests.Cluster,
        devices_per_node: int,
        max_devices: int,
        **options: Any,
    ) -> list[planner_pb2.FitRow]:
        """A stored plan for each size of cluster that fits, smallest first.

        The sizes double, and end with the largest that `max_devices` allows. One that has no plan
        for another reason than memory gets a warning. Raises Infeasible if none fits.

        Args:
            device: A preset such as "h100-80gb", or a cluster whose counts are ignored.
            options: `memory_budget`, `optimizer`, `precision`, `micro_batches`, `target`, `labels`,
                `per_micro_batch`, `compile`, `accumulate`, `batch`, `seq` and `time_limit`, as in
                `plan`. The time limit is for each size.
        """
        request = requests.fit_request(graph, device, devices_per_node, max_devices, **options)
        response = self._call(self._stub.Fit, request)
        for warning in response.warnings:
            warnings.warn(warning, stacklevel=2)
        return list(response.rows)

    def choose(
        self,
        graph: requests.Model,
        offers: Iterable[Mapping[str, Any]],
        steps: int,
        deadline: float | None = None,
        *,
        progress: OnProgress | None = None,
        **options: Any,
    ) -> list[planner_pb2.ChoiceRow]:
        """The ways to run a job in time, cheapest first, but for those that another beats in both.

        Each row has a `cluster`, the `plan_id` of a stored plan, and the predicted `seconds` and
        `cost` of the whole job. If none is fast enough, there is no row, and a warning gives the
        fastest. Raises Infeasible if the model fits no offer.

        Args:
            offers: Such as `[{"cluster": "h100-80gb:8x8", "price": 2.5}]`: up to so many nodes,
                at that price for a device and hour.
            steps: How many the job has.
            deadline: The most seconds that they may take.
            progress: As in `plan`, for each size in turn.
            options: Those of `plan`, but for `mesh`. The time limit is for each size.
        """
        request = requests.choose_request(graph, offers, steps, deadline, **options)
        if progress is None:
            response = self._call(self._stub.Choose, request)
        else:
            operation = self.operation(self._call(self._stub.StartChoose, request).name)
            with _attending(operation):
                response = planner_pb2.ChooseResponse.FromString(operation.wait(progress))
        for warning in response.warnings:
            warnings.warn(warning, stacklevel=2)
        return list(response.rows)

    def start_plan(
        self, graph: requests.Model, cluster: requests.Cluster, **options: Any
    ) -> Operation:
        """As `plan`, but it returns once the server has promised to do the work."""
        return self._start(requests.plan_request(graph, cluster, **options))

    def operation(self, name: str) -> Operation:
        """The operation with this `Operation.name`."""
        return Operation(self._connection, requests.text("name", name))

    def get_plan(self, id: str) -> Plan:
        """The stored plan with this `Plan.id`. Raises InvalidRequest if there is none."""
        request = planner_pb2.GetPlanRequest(
            id=requests.text("id", id), view=planner_pb2.PLAN_VIEW_FULL
        )
        return received_plan(self._call(self._stub.GetPlan, request).plan)

    def plan_info(self, id: str) -> catalog_pb2.PlanInfo:
        """When that plan was stored, and its labels and reported runs."""
        request = planner_pb2.GetPlanRequest(id=requests.text("id", id))
        info: catalog_pb2.PlanInfo = self._call(self._stub.GetPlan, request).info
        return info

    def list_plans(
        self, graph_fingerprint: str = "", labels: Mapping[str, str] | None = None
    ) -> Iterator[catalog_pb2.StoredPlan]:
        """Summaries of the stored plans of this graph with all these labels, newest first."""
        request = catalog_pb2.ListPlansRequest(
            graph_fingerprint=requests.text("graph_fingerprint", graph_fingerprint),
            labels=requests.labels_of(labels),
        )
        return (each for page in self._pages(self._stub.ListPlans, request) for each in page.plans)

    def delete_plan(self, id: str) -> None:
        """Deletes a stored plan, with its labels and runs."""
        self._call(self._stub.DeletePlan, catalog_pb2.DeletePlanRequest(id=requests.text("id", id)))

    def report_run(
        self,
        plan_id: str,
        run_id: str,
        *,
        step_seconds: float | None = None,
        peak_bytes: int | None = None,
        out_of_memory: bool = False,
    ) -> None:
        """Notes how a plan did in a real run. The same report again changes nothing."""
        request = requests.run_report(plan_id, run_id, step_seconds, peak_bytes, out_of_memory)
        self._call(self._stub.ReportRun, request)

    def put_graph(self, graph: Graph | HfConfig) -> str:
        """Stores a graph, and returns its fingerprint."""
        require_type("graph", graph, Graph | HfConfig, "one from meshplan.capture or Graph.load")
        request = catalog_pb2.PutGraphRequest(**requests.graph_field(graph))
        return str(self._call(self._stub.PutGraph, request).info.fingerprint)

    def get_graph(self, fingerprint: str) -> Graph:
        """The stored graph with this fingerprint."""
        request = catalog_pb2.GetGraphRequest(fingerprint=requests.text("fingerprint", fingerprint))
        proto = self._call(self._stub.GetGraph, request).graph
        files.check_version(proto.format_version, "the server's graph")
        return Graph(proto)

    def list_graphs(self) -> Iterator[catalog_pb2.GraphInfo]:
        """The stored graphs in short, newest first."""
        pages = self._pages(self._stub.ListGraphs, catalog_pb2.ListGraphsRequest())
        return (each for page in pages for each in page.graphs)

    def close(self) -> None:
        """Closes the connection, and ends the private server if there is one."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, request: planner_pb2.PlanRequest) -> Operation:
        return self.operation(self._call(self._stub.StartPlan, request).name)

    def _pages(self, method: Any, request: Any) -> Iterator[Any]:
        while True:
            yield (page := self._call(method, request))
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token


@contextlib.contextmanager
def _attending(operation: Operation) -> Iterator[None]:
    """For an operation whose name nobody else has: an interrupt cancels it."""
    try:
        yield
    except KeyboardInterrupt:
        operation.cancel()
        raise


def replan(client: Client, graph: Graph, first: Plan, residence: planner_pb2.Residence) -> Plan:
    """A plan for a job that is running under `first`, and whose model now has this graph."""
    plan = first.proto
    request = requests.plan_request(
        graph,
        plan.cluster,
        mesh=[axis.size for axis in plan.program.mesh.axes],
        memory_budget=max(plan.memory_budget, plan.peak_bytes),  # An estimate may be over it.
        micro_batches=plan.micro_batches or 1,
        schedule=plan.schedule,
        **requests.options_of(plan),
    )
    request.residence.CopyFrom(residence)
    rows = (x.type.shape[0] for x in graph.proto.inputs if x.HasField("pad") and x.type.shape)
    if (count := next(rows, 0)) % request.micro_batches:  # It is for a batch with fewer rows.
        request.micro_batches = math.gcd(count, plan.micro_batches) if plan.per_micro_batch else 0
    offloaded = plan.host_bytes * plan.cluster.devices_per_node  # Pins need no host_memory.
    request.custom_cluster.host_memory_bytes = max(plan.cluster.host_memory_bytes, offloaded)
    try:
        return received_plan(client._call(client._stub.Plan, request).plan)
    except Infeasible:
        if plan.per_micro_batch:  # Another number of them would train another model.
            raise
    request.micro_batches = 0
    return received_plan(client._call(client._stub.Plan, request).plan)
