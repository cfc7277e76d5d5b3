"""Runs a stage's segments forward for one micro-batch, and recomputes regions during backward."""

import dataclasses
import weakref
from collections import deque
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, UntypedStorage
from torch.utils.checkpoint import checkpoint

from meshplan._distributed.mesh import Mesh
from meshplan._distributed.shares import Shares
from meshplan._runtime.parameters import fp8
from meshplan._runtime.parameters.groups import Body, gathering, local
from meshplan._runtime.program import offload
from meshplan._runtime.program.calls import Call, Calls
from meshplan._runtime.program.randomness import Randomness
from meshplan._runtime.program.segments import Part, Region, Segment, Stage
from meshplan._runtime.program.selective_recompute import ResultCache, Save
from meshplan._runtime.step.parameter_access import ParameterAccess


@dataclasses.dataclass(frozen=True)
class _Context:
    """What a run of parts lies in."""

    again: bool = False  # A recomputation.
    save: Save = offload.in_place
    cache: ResultCache | None = None


_OUTERMOST = _Context()


class ForwardPass:
    """The forward pass of one micro-batch through one stage.

    Checkpointed regions keep this object alive until backward, so it must hold no activation.
    Without gradients it is an evaluation, which neither recomputes nor offloads.
    """

    def __init__(
        self,
        access: ParameterAccess,
        mesh: Mesh,
        key: tuple[int, ...],
        calls: Calls,
        shares: Shares,
    ) -> None:
        self._shares = shares
        # Backward fills it, with each deferred gradient and the groups of its segment.
        self.deferred = deque[tuple[Tensor, Sequence[int]]]()
        self._access, self._mesh, self._key, self._calls = access, mesh, key, calls
        self._evaluates = not torch.is_grad_enabled()
        self._parameters: dict[str, Tensor] = {}
        self._randomness: dict[int, Randomness] = {}
        self._resident = weakref.WeakSet[UntypedStorage]()
        self._offloader = offload.Offloader(self._resident, mesh.device)

    def run_stage(self, stage: Stage, values: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """Returns what the stage sends, or the loss, and then its outputs. It empties `values`."""
        ungrouped = self._access.ungrouped
        self._parameters = {n: local(ungrouped[n]) for n in stage.reads if n in ungrouped}
        self.run(stage.prologue, values)

        def body(shared: dict[str, Tensor]) -> tuple[Tensor, ...]:
            self._parameters |= shared
            self._stay(self._parameters | values)
            self.run(stage.parts, values)
            self._offloader.free_what_has_left()
            return values[stage.result], *(values[each.value].detach() for each in stage.outputs)

        results = gathering(self._callers(stage.shared_groups, _OUTERMOST), body)({})
        values.clear()
        return results

    def run(
        self, parts: Sequence[Part], values: dict[str, Tensor], context: _Context = _OUTERMOST
    ) -> None:
        """Adds the parts' outputs to `values`, and drops each after its last reader."""
        for part in parts:
            if isinstance(part, Segment):
                values.update(zip(part.outputs, self._call(part, values, context), strict=True))
            elif isinstance(part, Region) and self._evaluates:
                self.run(part.parts, values)
            elif isinstance(part, Region) and part.offloads:
                with self._offloader.region(part.overlaps) as save:
                    self.run(part.parts, values, dataclasses.replace(context, save=save))
            elif isinstance(part, Region):
                values.update(
                    zip(part.outputs, self._checkpoint(part, values, context), strict=True)
                )
            for name in part.dropped:
                values.pop(name, None)

    def _stay(self, tensors: Mapping[str, Tensor]) -> None:
        self._resident.update(fp8.values_of(x).untyped_storage() for x in tensors.values())

    def _checkpoint(
        self, region: Region, values: Mapping[str, Tensor], context: _Context
    ) -> Sequence[Tensor]:
        # What it writes, such as a batch norm's statistics, must advance once. So it saves copies
        # to recompute from, and only the first run gets the originals.
        originals = {name: values[name] for name in region.inputs if name in region.written}
        saved = [values[n].clone() if n in originals else values[n] for n in region.inputs]
        cache = ResultCache(context.save)
        runs = [
            (_Context(again=True, cache=cache), {}),
            (_Context(context.again, cache=cache), originals),
        ]

        def body(*given: Tensor) -> list[Tensor]:
            inside, replaced = runs.pop()
            inner = dict(zip(region.inputs, given, strict=True)) | replaced
            self.run(region.parts, inner, inside)
            return [inner[name] for name in region.outputs]

        # `Randomness` repeats the random numbers.
        outputs: list[Tensor] = checkpoint(
            body, *saved, use_reentrant=False, preserve_rng_state=False, early_stop=True
        )
        return outputs

    def _call(
        self, segment: Segment, values: Mapping[str, Tensor], context: _Context
    ) -> Sequence[Tensor]:
        # FSDP2 reduces a group's gradients once those of these inputs are ready.
        passed = [name for name in dict.fromkeys(segment.inputs) if name in values]
        randomness = Randomness(self._mesh, (*self._key, segment.number))
        randomness = self._randomness.setdefault(segment.number, randomness)

        deferred = self.deferred

        def defer(start: Tensor) -> None:
            deferred.append((start, segment.groups))

        def body(gathered: dict[str, Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
            self._stay(gathered)
            given = gathered | dict(zip(passed, inputs, strict=True))
            return segment.code(
                Call(randomness, self._shares, context.cache, context.again, self._calls, defer),
                *(given[n] if n in given else self._parameters[n] for n in segment.inputs),
            )

        callers = self._callers(segment.groups, context)
        outputs = gathering(callers, body)({}, *(values[name] for name in passed))
        self._offloader.free_what_has_left()
        return outputs

    def _callers(self, indices: Sequence[int], context: _Context) -> list[Body]:
        groups = (self._access.groups[index] for index in indices)
        return [
            group.call_directly if context.again or self._evaluates else group for group in groups
        ]
