"""Requests at real sizes, most of which fill their card."""

from dataclasses import dataclass, replace

import torch

import meshplan
from meshplan.v1 import cluster_pb2
from tests.cuda.cases import CASES


@dataclass(frozen=True)
class Job:
    """Of a job with several ranks, one runs, on the `fake` process group."""

    name: str  # Of its case.
    batch: int
    size: int
    request: dict
    rank: int
    card_bytes: int | None  # What a smaller card would leave to the allocator.

    @property
    def case(self):
        return replace(CASES[self.name], batch=self.batch, size=self.size)

    def capture(self):
        with torch.device("meta"):
            return meshplan.capture(self.case.build(), (), self.case.example(), evaluation=False)

    def plan(self, client):
        ask = client.estimate if "layout" in self.request else client.plan
        return ask(self.capture(), **self.request)


def job(name, nodes="1x1", batch=None, size=None, rank=0, card_bytes=None, **request):
    case, request = CASES[name], {"cluster": f"h100-80gb:{nodes}", **request}
    return Job(name, batch or case.batch, size or case.size, request, rank, card_bytes)


MIXED = {"precision": "bf16-mixed"}
CARD_24GB = {"memory_budget": 21_600_000_000, "card_bytes": 23_400_000_000}
RTX_4090 = {"cluster": "rtx-4090-24gb:1x1", "card_bytes": 24_700_000_000}
FASTEST = {"compile": True, "optimizer": "adamw-fused"}
DEALT = {"*.experts.*": {"placement": "S0RR"}}
QUERIES_KEPT = {"*.self_attn": {"queries": "RRS0R", "keep": "attention"}}
LAST_OF_FOUR = {"pp": 4, "dp": 2, "zero": 1, "micro_batch": 1}
SPLIT = {"schedule": "ZeroBubble", "advise": False}
FOLDED = {"layout": LAST_OF_FOUR | {"interleave": 2}, "schedule": "ZeroBubbleV", "advise": False}
SLICED = {"layout": {"tp": 4, "fsdp": 2, "sequence_parallel": True, "overlap": True}}
ACROSS_NODES = {"dp": 8, "tp": 2, "ep": 16, "zero": 1, "sequence_parallel": True}
ACROSS_NODES |= {"recompute": "full"}
ON_HOST = {"host_memory": "64GB"}
SLOW_NETWORK = cluster_pb2.Cluster(
    preset="h100-80gb",
    nodes=2,
    devices_per_node=2,
    inter_node={"bytes_per_second": 1e9},
    device={"half_flop_per_second": 1e12},
)
WITHOUT_CUDNN = cluster_pb2.Cluster(  # With the workspace of the H100 that it runs on.
    preset="a100-80gb", nodes=1, devices_per_node=1, device={"blas_workspace_bytes": 2**25}
)
SHARDS_ON_HOST = {"*.mlp.*": {"storage": "host", "placement": "RR"}}
MLP_ON_HOST = {"*.mlp.*": {"storage": "host"}}

JOBS = {
    "llama-1b": job("llama-1b", batch=32, **MIXED),
    "llama-3b": job("llama-3b", batch=8, **MIXED),
    "llama-8b-lora": job("llama-8b-lora", batch=4, size=4096),
    "llama-1b-32k": job("llama-1b", batch=1, size=32768, **MIXED),
    "gemma3-1b": job("gemma3-1b", batch=4, size=8192, **MIXED),
    "gpt2-xl": job("gpt2-xl", batch=32, **MIXED),
    "mixtral-2-layers": job("mixtral-2-layers", batch=8, **MIXED),
    "bert-large": job("bert-large", batch=256, **MIXED),
    "t5": job("t5", batch=128, **MIXED),
    "vit-l": job("vit-l", batch=512, **MIXED),
    "resnet50": job("resnet50", batch=2048, **MIXED),
    "unet": job("unet", batch=128, **MIXED),
    "lstm": job("lstm"),
    "llama-8b-lora-24gb": job("llama-8b-lora", batch=2, **CARD_24GB),
    "resnet50-24gb": job("resnet50", batch=1024, **MIXED, **CARD_24GB),
    "unet-24gb": job("unet", batch=48, **MIXED, **CARD_24GB),
    "llama-1b-24gb": job("llama-1b", batch=2, size=6144, **CARD_24GB),
    "llama-1b-offload": job("llama-1b", micro_batches=1, pins={"*.mlp": {"offload": True}}),
    "qwen3-1.7b": job("qwen3-1.7b", batch=2, size=16384, **MIXED),
    "densenet121": job("densenet121", batch=1536, time_limit=15, **MIXED),
    "clip-b16": job("clip-b16", batch=1536, **MIXED),
    "demo": job("llama-8b", "8x8"),
    "llama-8b-on-8": job("llama-8b", "1x8", batch=16, size=8192, **MIXED),
    "llama-8b-20gib": job("llama-8b", "8x8", memory_budget="20GiB"),
    "llama-8b-128k": job("llama-8b", "8x8", batch=1, size=131072, rank=63, **MIXED),
    "llama-1b-queries-kept": job(
        "llama-1b", "1x8", batch=1, size=32768, rank=7, mesh=(8,), pins=QUERIES_KEPT, **MIXED
    ),
    "llama-8b-pipeline": job("llama-8b", "1x8", batch=128, size=8192, **MIXED),
    "llama-8b-zero-bubble": job(
        "llama-8b", "1x8", batch=16, size=2048, rank=7, layout=LAST_OF_FOUR, **SPLIT, **MIXED
    ),
    "llama-8b-folded": job("llama-8b", "1x8", batch=16, size=2048, **FOLDED, **MIXED),
    "llama-8b-sliced": job("llama-8b", "1x8", batch=4, size=4096, **SLICED, **MIXED),
    "llama-8b-fp8-gathers": job(
        "llama-8b", "1x8", batch=4, size=4096, precision="fp8", **SLICED, **FASTEST
    ),
    "llama-8b-ring": job("llama-8b", "8x8", batch=1, size=2**20, rank=9, **MIXED),
    "llama-1b-on-host": job("llama-1b", batch=1, memory_budget="16GiB", **MIXED, **ON_HOST),
    "llama-8b-lora-on-host": job("llama-8b-lora", memory_budget="14GiB", **RTX_4090, **ON_HOST),
    "llama-small-on-host": job("llama-small", "1x2", pins=MLP_ON_HOST, micro_batches=2, **MIXED),
    "llama-small-optimizer-on-host": job(
        "llama-small", batch=64, micro_batches=16, pins=MLP_ON_HOST, accumulate=True, **MIXED
    ),
    "llama-small-stages-on-host": job(
        "llama-small", rank=3, cluster=SLOW_NETWORK, micro_batches=4, pins=MLP_ON_HOST, **MIXED
    ),
    "llama-1b-shards-on-host": job(
        "llama-1b", "1x4", batch=4, memory_budget="4GiB", **MIXED, **ON_HOST
    ),
    "llama-1b-summing-on-host": job(
        "llama-1b", "1x4", batch=16, mesh=(4,), micro_batches=2, pins=SHARDS_ON_HOST, **MIXED
    ),
    "llama-70b": job("llama-70b", "8x8", mesh=(8, 8), **MIXED),
    "mixtral-8x7b": job("mixtral-8x7b", "8x8", mesh=(8, 8), **MIXED),
    "mixtral-experts": job("mixtral-2-layers", "1x8", batch=32, mesh=(8,), pins=DEALT, **MIXED),
    "experts-across-nodes": job(
        "qwen3-30b-a3b", "2x8", 32, 4096, rank=9, layout=ACROSS_NODES, **MIXED, **FASTEST
    ),
    "experts-beyond-32-bits": job("many-choices", micro_batches=1, **MIXED, **FASTEST),
    "llama-8b-lora-8k": job("llama-8b-lora", batch=1, size=8192, **RTX_4090),
    "llama-1b-8k": job("llama-1b", batch=1, size=8192, **RTX_4090),
    "llama-1b-tiled": job("llama-1b", batch=1, size=65536, memory_budget="16GiB", **RTX_4090),
    "qwen3-0.6b-32k": job("qwen3-0.6b", **RTX_4090),
    "llama-1b-compiled": job("llama-1b", batch=32, memory_budget="44.6GiB", **MIXED, **FASTEST),
    "gemma3-1b-compiled": job("gemma3-1b", batch=4, size=8192, **MIXED, **FASTEST),
    "gpt2-compiled": job("gpt2", **MIXED, **FASTEST),
    "demo-compiled": job("llama-8b", "8x8", **FASTEST),
    "llama-3b-fp8": job("llama-3b", batch=8, precision="fp8", **FASTEST),
    "repeated-heads": job("attention-float32", micro_batches=1),
    "padded-values": job("attention-latent", micro_batches=1, cluster=WITHOUT_CUDNN),
    "latent-heads": job("attention-latent", micro_batches=1),
    "wide-heads": job("attention-wide", micro_batches=1),
    "llama-1b-muon": job("llama-1b", batch=1, size=512, optimizer="muon", **MIXED),
    "resnet50-momentum": job("resnet50", batch=8, optimizer="sgd-momentum"),
    # Steps that the host bounds, or whose kernels no job above has.
    "bert-base": job("bert-base"),
    "gpt2": job("gpt2", **MIXED),
    "llama-1b-short": job("llama-1b", batch=1, size=128),
    "llama-1b-masked-32k": job("llama-1b-masked", batch=1, size=32768, **MIXED),
    "llama-1b-masked": job("llama-1b-masked"),
    "swin-t": job("swin-t", **MIXED),
    "efficientnet-b0": job("efficientnet-b0", **MIXED),
}
