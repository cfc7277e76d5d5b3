"""`Operation`: a handle on a plan that a server is still working on."""

from collections.abc import Callable

from google.longrunning import operations_pb2

from meshplan._formats.plan import Plan, received_plan
from meshplan._service.connection import Connection, exception_for
from meshplan.v1 import planner_pb2

OnProgress = Callable[[planner_pb2.Progress], object]


class Operation:
    """A search on the server, which goes on even if its caller ends.

    `Client.operation(name)` finds it again, on any replica.
    """

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection = connection
        self.name = name

    def progress(self) -> planner_pb2.Progress:
        """Its phase, its place in the queue, and the best step time and gap so far."""
        request = operations_pb2.GetOperationRequest(name=self.name)
        operation = self._connection.call(self._connection.operations.GetOperation, request)
        return planner_pb2.Progress.FromString(operation.metadata.value)

    def done(self) -> bool:
        """Whether it has ended, with a result or an error."""
        return self.progress().phase == planner_pb2.PHASE_DONE

    def result(self, progress: OnProgress | None = None) -> Plan:
        """Waits, and returns or raises as `Client.plan` does. `progress` is given each change."""
        plan = planner_pb2.PlanResponse.FromString(self.wait(progress)).plan
        if not plan.HasField("program"):  # Whoever started it asked for a summary.
            request = planner_pb2.GetPlanRequest(id=plan.id, view=planner_pb2.PLAN_VIEW_FULL)
            plan = self._connection.call(self._connection.planner.GetPlan, request).plan
        return received_plan(plan)

    def wait(self, progress: OnProgress | None = None) -> bytes:
        """As `result`, for an operation of any kind: it returns the response, serialized."""
        request = planner_pb2.WatchOperationRequest(name=self.name)
        watch, report = self._connection.planner.WatchOperation, progress or (lambda _: None)
        done = self._connection.watch(watch, request, lambda x: report(x.progress)).operation
        if done.HasField("error"):
            raise exception_for(done.error.code, done.error.message, done.error.details)
        return bytes(done.response.value)

    def cancel(self) -> None:
        """Ends it unless it is done. The search goes on if others wait for the same plan."""
        request = operations_pb2.CancelOperationRequest(name=self.name)
        self._connection.call(self._connection.operations.CancelOperation, request)

    def __repr__(self) -> str:
        return f"<Operation {self.name!r}>"
