"""Tokens a GPU second of large jobs on H100s: as published, and as predicted for two layouts."""

import time

import meshplan
from tests.language_models import capture

OPTIONS = {"compile": True, "optimizer": "adamw-fused", "per_micro_batch": True}
ONE, FULL = {"micro_batch": 1}, {"recompute": "full"}
MEGATRON = ONE | {"zero": 1, "sequence_parallel": True}
# The model and its batch, the nodes, the precision, the published rate, and a layout. Those of
# Llama are the published runs'. For the others it is that of the nearest run that states one.
JOBS = [
    (("qwen3-30b-a3b", 1024, 4096), 2, "bf16-mixed", 13_011, {"fsdp": 16, "ep": 8} | ONE),
    (
        ("gpt-oss-120b", 1280, 4096),
        8,
        "bf16-mixed",
        7_626,
        {"fsdp": 64, "ep": 8, "micro_batch": 2} | FULL,
    ),
    (
        ("deepseek-v3", 8192, 4096),
        128,
        "bf16-mixed",
        1_061,
        {"fsdp": 256, "pp": 4, "ep": 64, "interleave": 8} | ONE | FULL,
    ),
    (("llama3-8b", 128, 8192), 1, "fp8", 14_451, {"fsdp": 8} | ONE),
    (
        ("llama3-70b", 128, 8192),
        8,
        "fp8",
        1_602,
        {"dp": 2, "tp": 4, "pp": 8, "interleave": 5} | MEGATRON,
    ),
    (
        ("llama3-405b", 512, 8192),
        128,
        "fp8",
        292,
        {"dp": 8, "tp": 8, "pp": 8, "cp": 2, "interleave": 8} | MEGATRON,
    ),
    (("llama3-8b", 8, 131_072), 8, "bf16-mixed", None, {"fsdp": 8, "cp": 8} | FULL),
]


def run():
    print(__doc__)
    print(f"{'':36} published    layout      plan     gap  planning")
    with meshplan.Client() as client:
        for model, nodes, precision, published, layout in JOBS:
            options = OPTIONS | {"precision": precision}
            job = client.put_graph(capture(*model)), f"h100-80gb:{nodes}x8"
            given = client.estimate(*job, layout | {"chunked_loss": True}, advise=False, **options)
            start = time.perf_counter()
            plan = client.plan(*job, **options)
            rates = (f"{x.tokens_per_second / nodes / 8:9,.0f}" for x in (given, plan))
            print(
                "{:14} {:5,} x {:7,}".format(*model),
                f"{8 * nodes:5} {f'{published:,}' if published else '':>9}",
                *rates,
                f"{plan.proto.gap:7.1%} {time.perf_counter() - start:7.1f} s",
                "the layout does not fit" * given.proto.over_budget,
                flush=True,
            )
