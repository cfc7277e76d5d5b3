"""`meshplan.apply`: distributes a model's tensors as a plan says, and builds the plan's code."""

import hashlib
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from meshplan._capture.convert.rules import Rule
from meshplan._distributed import failures, ranks
from meshplan._distributed.devices import choose_device
from meshplan._distributed.mesh import Mesh, world_size
from meshplan._errors import InvalidRequest, require_type
from meshplan._formats.plan import Plan
from meshplan._operators.names import operator_name
from meshplan._runtime import allocator
from meshplan._runtime.data.batch import BatchReader
from meshplan._runtime.dispatch.dispatcher import Dispatcher
from meshplan._runtime.dispatch.traces import Traces
from meshplan._runtime.dispatch.variants import Variants
from meshplan._runtime.parameters import clipping, matching
from meshplan._runtime.parameters.weights import Weights
from meshplan._runtime.planned_model import PlannedModel
from meshplan._runtime.program import validate
from meshplan._runtime.program.randomness import Seed
from meshplan._runtime.state import loading
from meshplan._runtime.state.pretrained.reader import Source
from meshplan._runtime.step.executor import Programs
from meshplan._torch.tracing import unset_fake_temporarily


def apply(
    model: nn.Module,
    plan: Plan,
    *,
    weights: Source | None = None,
    seed: int | None = None,
    compile: bool = False,
    custom_ops: Iterable[object] = (),
) -> PlannedModel:
    """Makes `model` ready to train with `plan`. Every rank calls it, after `init_process_group`.

    Each rank keeps only its part of the model's tensors, in the same `Parameter` objects. It raises
    InvalidRequest on every rank, and leaves the model as it was, for a plan that is malformed or
    for other tensors or another world size, and for a tensor that gets no value. The first step
    traces the model, and gets a new program if it no longer computes what the plan was made for.

    Args:
        weights: A folder of safetensors files, a model's name on the Hub, or a mapping of tensors,
            of which each rank reads its part. Several models each get a folder by their
            submodule's name. Left out, a real model keeps rank 0's values, and one on meta is
            initialized.
        seed: Seeds that initialization, and on a mesh the random operators. Left out, it is drawn
            from rank 0's generator, so `torch.manual_seed` decides it.
        compile: For a plan that was made without `compile`: each segment goes through
            `torch.compile`, and the promised peak does not hold. Any other compiles by itself.
        custom_ops: The operators that the plan may call besides PyTorch's own.
    """
    return apply_plan(model, plan, weights, seed, compile, custom_ops, rules=None)


def apply_plan(
    model: nn.Module,
    plan: Plan,
    source: Source | None,
    seed: int | None,
    compile: bool,
    custom_ops: Iterable[object],
    rules: Mapping[Any, Rule] | None,
) -> PlannedModel:
    """Does the work of `apply`. `rules` are those of the capture, if it has just been made."""
    with torch.device("cpu"), failures.communicating():  # The caller's device may still be meta.
        with failures.agreeing() as claims:
            _check_types(model, plan, seed, custom_ops)
            trusted = {operator_name("each of custom_ops", op) for op in custom_ops}
            validate.check_plan(plan.proto)
            digest = hashlib.sha256(
                plan.proto.program.SerializeToString(deterministic=True)
            ).digest()
            claims["the ranks were given different plans or seeds"] = (
                digest,
                plan.proto.format_version,
                seed is None or int(seed),
            )
            claims["the ranks were given different values for compile"] = bool(compile)
        with failures.agreeing():
            weights, traces = Weights(model, plan.proto), Traces(model, plan.proto, rules)
            device = choose_device(model, (cluster := plan.proto.cluster).device.type)
            is_alone = world_size(plan.proto.program) == 1 and not ranks.has_peers()
            if (
                not is_alone
                or plan.proto.HasField("precision")
                or any(x.device != device for x in model.parameters())
            ):
                matching.check_separate(weights.held.values())
        mesh = Mesh(plan.proto.program, device, cluster.nodes * cluster.devices_per_node)
        with failures.agreeing():
            compile = compile and not plan.proto.compile
            variants = Variants(plan, lambda x: Programs(x, mesh, trusted, compile), weights, mesh)
            batch = BatchReader(model, plan.proto, mesh)
        needs_seed = not is_alone or any(held.tensor.is_meta for held in weights.held.values())
        drawn = Seed(_draw_seed(needs_seed) if seed is None else int(seed), seed is not None)
        pools = plan.proto.main_pool_bytes
        with allocator.placing(device, pools[mesh.index] if mesh.index < len(pools) else 0):
            loading.load(model, weights, mesh, source, drawn.value)
        if mesh.is_partial or (mesh.axes and any(x.on_host for x in plan.proto.program.parameters)):
            clipping.extend_stock_norm(weights, device)
        return PlannedModel(model, plan, Dispatcher(batch, traces, variants, weights, mesh), drawn)


def _draw_seed(is_needed: bool) -> int:
    """If nothing needs it the generator stays as it is, so that one device draws as eager does."""
    with unset_fake_temporarily(), torch.random.fork_rng(devices=[], enabled=not is_needed):
        return ranks.from_rank(0, int(torch.randint(2**62, ())))


def _check_types(model: object, plan: object, seed: object, custom_ops: object) -> None:
    require_type("model", model, nn.Module, "a torch.nn.Module")
    require_type("plan", plan, Plan, "a meshplan.Plan")
    if not isinstance(seed, numbers.Integral | None):
        raise InvalidRequest(f"seed must be an integer, not {seed!r}")
    if isinstance(custom_ops, str) or not isinstance(custom_ops, Iterable):
        raise InvalidRequest(f"custom_ops must be a list of operators, not {custom_ops!r}")
