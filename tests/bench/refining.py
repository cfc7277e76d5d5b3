"""Five reported runs mend a profile of this machine's CPU that is wrong by a factor of two."""

import os
import statistics
import time

import torch
import transformers as hf

import meshplan
from meshplan._runtime.run_report import TIMED_STEPS, WARM_UP_STEPS
from meshplan.v1 import cluster_pb2
from tests.bench import calls
from tests.servers import Server, wait_for

# The family, the width, the layers, and the batch's rows and length.
REPORTED = [
    ("llama", 256, 2, 4, 128),
    ("llama", 512, 1, 2, 128),
    ("gpt_neox", 384, 2, 2, 128),
    ("qwen3", 256, 3, 2, 192),
    ("mistral", 384, 1, 8, 64),
]
OTHERS = [("gemma", 320, 2, 4, 96), ("olmo2", 448, 2, 2, 160), ("phi", 256, 4, 3, 128)]


def profile():
    """With the measured rates of one thread, each halved."""
    left, large = torch.randn(1024, 1024), torch.randn(1 << 24)
    product = min(calls.seconds(torch.mm, left, left) for _ in range(5))
    copy = min(calls.seconds(large.add_, 1) for _ in range(5))
    device = {"float_flop_per_second": 2 * 1024**3 / product / 2, "matmul_efficiency": 1}
    device |= {"memory_bytes_per_second": 2 * large.nbytes / copy / 2, "memory_efficiency": 1}
    return cluster_pb2.Cluster(preset="cpu", nodes=1, devices_per_node=1, device=device)


def train(cluster, family, width, layers, rows, length, reports=False):
    """The plan, and the median time of its steps."""
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": width // 4}
    config = hf.AutoConfig.for_model(family, vocab_size=2048, pad_token_id=0, **sizes)
    batch = dict.fromkeys(("input_ids", "labels"), torch.randint(2048, (rows, length)))
    model = hf.AutoModelForCausalLM.from_config(config)
    planned = meshplan.parallelize(
        model, kwargs=batch, cluster=cluster, evaluation=False, report_run=reports
    )
    optimizer, times = torch.optim.AdamW(planned.parameters()), []
    for _ in range(WARM_UP_STEPS + TIMED_STEPS + 1):
        start = time.perf_counter()
        planned.step(**batch)
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
    return planned.plan, statistics.median(times[WARM_UP_STEPS:])


def run():
    print(__doc__, "The target for the others is 0.85 to 1.15.")
    torch.set_num_threads(1)
    cluster = profile()
    with Server() as server, meshplan.Client(server.address) as client:
        os.environ["MESHPLAN_SERVER"] = server.address
        try:
            for model in REPORTED:
                plan, seconds = train(cluster, *model, reports=True)
                wait_for(lambda plan=plan: client.plan_info(plan.id).runs)
                print(f"  reported {model[0]:10} {plan.step_seconds / seconds:5.2f} of its step")
            for model in OTHERS:
                plan, seconds = train(cluster, *model)
                print(f"  then     {model[0]:10} {plan.step_seconds / seconds:5.2f}")
        finally:
            del os.environ["MESHPLAN_SERVER"]
