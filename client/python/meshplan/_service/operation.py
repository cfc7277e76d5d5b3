"""`Operation`: a handle on a plan that a server is still working on."""

from collections.abc import Callable
from typing import Any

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
        return self.progress().phase == planner_pb2.PHASE_DONE

    def result(self, progress: OnProgress | None = None) -> Plan:
        """Waits, and returns or raises as `Client.plan` does. `progress` is given each change."""
        request = planner_pb2.WatchOperationRequest(name=self.name)
        watch, report = self._connection.planner.WatchOperation, progress or (lambda _: None)
        last = self._connection.watch(watch, request, lambda update: report(update.progress))
        return self._plan_of(last.operation)

    def cancel(self) -> None:
        """Ends it unless it is done. The search goes on if others wait for the same plan."""
        request = operations_pb2.CancelOperationRequest(name=self.name)
        self._connection.call(self._connection.operations.CancelOperation, request)

    def __repr__(self) -> str:
        return f"<Operation {self.name!r}>"

    def _plan_of(self, operation: Any) -> Plan:
        if operation.HasField("error"):
            error = operation.error
            raise exception_for(error.code, error.message, error.details)
        plan = planner_pb2.PlanResponse.FromString(operation.response.value).plan
        if not plan.HasField("program"):  # Whoever started it asked for a summary.
            request = planner_pb2.GetPlanRequest(id=plan.id, view=planner_pb2.PLAN_VIEW_FULL)
            plan = self._connection.call(self._connection.planner.GetPlan, request).plan
        return received_plan(plan)
