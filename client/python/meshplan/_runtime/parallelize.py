"""`meshplan.parallelize`: captures a model, gets a plan for it and applies that, in one call."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from meshplan._capture.capture import record
from meshplan._capture.convert.rules import Rule
from meshplan._distributed import detect, failures, ranks
from meshplan._formats import cluster_file
from meshplan._formats.graph import Graph
from meshplan._formats.plan import Plan
from meshplan._model import arguments
from meshplan._render.progress import progress_line
from meshplan._runtime.apply import apply_plan
from meshplan._runtime.planned_model import PlannedModel
from meshplan._runtime.state.pretrained.reader import Source


def parallelize(
    model: nn.Module,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    pad: Mapping[str, float] | None = None,
    loss: str | int | None = None,
    outputs: Iterable[str] = (),
    evaluation: bool = True,
    rules: Mapping[Any, Rule] | None = None,
    cluster: Any = None,
    weights: Source | None = None,
    seed: int | None = None,
    compile: bool = False,
    custom_ops: Iterable[object] | None = None,
    plan_ahead: Iterable[Any] = (),
    report_run: bool = False,
    **options: Any,
) -> PlannedModel:
    """Makes `model` ready to train on the ranks of the process group. Every rank calls it.

    Rank 0 captures the model, and asks the server in MESHPLAN_SERVER or a private one for a plan.
    Every rank then applies that plan, or raises the same error.

    The arguments are those of `capture` and `apply`, and `options` those of `Client.plan`. Left
    out, `cluster` is that of the ranks, and `custom_ops` are the operators that have `rules`.
    The server goes on to plan for each cluster in `plan_ahead`, so that a job which restarts on one
    of those finds its plan stored. `report_run` calls the method of that name.
    """
    plan, options["compile"] = None, compile
    with failures.communicating():
        nodes = detect.nodes() if any(ranks.from_all(cluster is None)) else []
        with failures.agreeing() as claims:
            if isinstance(outputs, Iterator):  # It is read twice.
                outputs = list(outputs)
            shared: dict[str, object] = {"pad": pad, "loss": loss, "evaluation": evaluation}
            shared |= {"outputs": outputs, "report_run": report_run}
            shared |= {} if cluster_file.is_path(cluster) else {"cluster": cluster}
            shared |= {k: x for k, x in options.items() if k not in ("progress", "labels")}
            shared["args or kwargs"] = _types(args, kwargs)
            claims |= {
                f"the ranks were given different values for {k}": x for k, x in shared.items()
            }
        with failures.agreeing():
            if ranks.rank() == 0:
                with progress_line("capturing the model"):
                    graph = record(
                        model,
                        args,
                        kwargs,
                        pad,
                        loss,
                        outputs,
                        evaluation,
                        rules,
                        is_for_steps=True,
                    )
                own = detect.cluster(nodes) if cluster is None else cluster
                plan = _plan(graph, own, plan_ahead, options)
        plan = ranks.from_rank(0, plan)
    assert plan is not None
    trusted = (rules or ()) if custom_ops is None else custom_ops
    planned = apply_plan(model, plan, weights, seed, False, trusted, rules or {})
    if report_run:
        planned.report_run()
    return planned


def _types(args: object, kwargs: object) -> dict[str, object]:
    """What counts of an example. Capture refuses a malformed one."""
    if not (isinstance(args, tuple | list) and isinstance(kwargs, Mapping | None)):
        return {}
    leaves = arguments.leaves(args, kwargs or {}).items()
    return {place: (x.shape, x.dtype) if isinstance(x, Tensor) else x for place, x in leaves}


def _plan(graph: Graph, cluster: Any, later: Iterable[Any], options: Mapping[str, Any]) -> Plan:
    from meshplan._service.client import Client  # The other ranks need no gRPC.

    # Closed at once, since a data loader may fork.
    with Client() as client, progress_line("planning") as progress:
        plan = client.plan(graph, cluster, **{"progress": progress, **options})
        for other in [later] if isinstance(later, str) else later:
            client.start_plan(graph, other, **{k: x for k, x in options.items() if k != "progress"})
    for warning in plan.warnings:
        warnings.warn(warning, stacklevel=3)
    return plan
