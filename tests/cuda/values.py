"""Small jobs that together use each implementation and schedule, to compare a GPU's numbers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

import meshplan
from meshplan.v1 import cluster_pb2
from tests.cuda.jobs import FASTEST, MIXED, MLP_ON_HOST, SHARDS_ON_HOST
from tests.scale import expert_models
from tests.training.harness import without_dropout
from tests.training.models import tiny

STEPS = 2  # The second runs on what the first has left in buffers and on streams.
QUERIES_SPLIT = {"*.self_attn": {"queries": "RRS0R"}}


@dataclass(frozen=True)
class Job:
    build: Callable
    devices: int
    request: dict
    shows: str  # What its plan must hold, as protobuf prints it.
    pad: dict | None

    def plan(self, client):
        """For H100s that are said to be slow, so that small kernels gain as large ones do."""
        rates = {"half_flop_per_second": 1e10, "fp8_flop_per_second": 1e11}
        device = rates | {"memory_bytes_per_second": 1e9}
        cluster = cluster_pb2.Cluster(
            preset="h100-80gb", device=device, nodes=1, devices_per_node=self.devices
        )
        graph = meshplan.capture(*self.build(), pad=self.pad, evaluation=False)
        if "layout" in self.request:
            plan = client.estimate(graph, cluster, advise=False, **self.request)
        else:
            plan = client.plan(graph, cluster, **{"micro_batches": 1} | self.request)
        assert self.shows in f"{plan.proto.program} {plan.proto.blocks}", self.shows
        return plan


def job(build, shows="", devices=1, pad=None, **request):
    return Job(build, devices, {"optimizer": "sgd"} | request, shows, pad)


def decoder(kind="llama", batch=8, seq=256, layers=2, masked=False, **changes):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 2048, "head_dim": 64}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": 4, "num_key_value_heads": 2}
    model, args, kwargs = tiny(kind, batch, seq, **sizes | changes)
    if masked:
        lengths = torch.linspace(seq, seq // 3, batch)[:, None]
        kwargs["attention_mask"] = (torch.arange(seq) < lengths).long()
    return model, args, kwargs


def experts(name, **changes):
    return partial(expert_models.build, name, length=64, **changes)


def pipeline(schedule, **layout):
    layout = {"pp": 4, "micro_batch": 1} | layout
    return job(partial(decoder, layers=8), devices=4, layout=layout, schedule=schedule)


def zoo(name):
    """Without updates, which would magnify rounding in ReLUs and batch norms."""
    return job(partial(without_dropout, name), optimizer="none")


LONG = partial(decoder, batch=1, seq=4096)
DENSE = {"first_k_dense_replace": 2}  # In bfloat16, some tokens would choose other experts.
LATENT = experts("deepseek", qk_rope_head_dim=64, qk_nope_head_dim=128, v_head_dim=128, **DENSE)
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
SLICED = {"tp": 2, "fsdp": 2, "sequence_parallel": True, "overlap": True}
DEALT = {"fsdp": 4, "ep": 4}
FP8 = {"precision": "fp8", "compile": True}
FOR_TOKENS = {"input_ids": 0, "labels": -100}

JOBS = {
    "float32": job(decoder),
    "cudnn": job(decoder, "cudnn", **MIXED),
    "any-length": job(decoder, "flash", pad=FOR_TOKENS, **MIXED),
    "padded": job(partial(decoder, masked=True), "masked_attention", **MIXED),
    "checked-mask": job(partial(decoder, batch=1, seq=16384, masked=True), "checked", **MIXED),
    "soft-capped": job(partial(decoder, "gemma2", sliding_window=64), **MIXED),
    "compiled": job(decoder, **MIXED, **FASTEST),
    "fp8": job(decoder, "_scaled_mm", **FP8),
    "recomputed": job(decoder, pins={"*.layers.*": {"keep": "input"}}, micro_batches=2, **MIXED),
    "offloaded": job(decoder, "offload", pins={"*.mlp": {"offload": True}}, micro_batches=2),
    "on-host": job(decoder, "on_host", pins=MLP_ON_HOST),
    "optimizer-on-host": job(decoder, "on_host", pins=MLP_ON_HOST, micro_batches=8, **MIXED),
    "linear-attention": job(partial(decoder, "qwen3_5_text", **HYBRID), "delta"),
    "latent": job(LATENT, **MIXED),
    **{name: job(experts(name)) for name in expert_models.CONFIGS},
    **{name: zoo(name) for name in ("gpt2", "bert", "t5", "vit", "resnet50", "unet", "lstm")},
    "fsdp": job(decoder, devices=2, layout={"fsdp": 2, "micro_batch": 2}),
    "shards-on-host": job(decoder, "on_host", 2, mesh=(2,), pins=SHARDS_ON_HOST, micro_batches=2),
    "sliced": job(decoder, "overlaps", 4, layout=SLICED),
    "fp8-gathers": job(decoder, "gathers_fp8", 4, layout=SLICED, **FP8),
    "split-queries": job(LONG, "causal_blocks", 2, mesh=(2,), pins=QUERIES_SPLIT, **MIXED),
    "dealt-experts": job(experts("qwen3"), "ALL_TO_ALL", 4, layout=DEALT),
    "one-expert": job(experts("mixtral", is_skewed=True), "later_rounds", 4, layout=DEALT),
    "compiled-experts": job(experts("gpt_oss"), "ALL_TO_ALL", 4, layout=DEALT, compile=True),
    "1f1b": pipeline("1F1B", pp=2, fsdp=2),
    "interleaved": pipeline(None, interleave=2),
    "zero-bubble": pipeline("ZeroBubble"),
    "folded": pipeline("ZeroBubbleV", interleave=2),
}
