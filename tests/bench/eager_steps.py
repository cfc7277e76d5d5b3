"""Predicted steps of eager PyTorch on one GPU, beside those that others timed.

A row gives the model, the input, the precision and the GPU. Its `source` and `id` only label it.
The assumed efficiencies and the hosts' speeds were chosen on the rows that are not `is_held_out`.
"""

import json
import statistics
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import timm
import torch
import torchvision
import transformers as hf
from torch import Tensor, nn

import meshplan
from meshplan.v1 import cluster_pb2
from tests.bench.kernel_samples import PRESETS
from tests.examples import DATA
from tests.zoo import CrossEntropy

STEPS = DATA / "gpu/eager_steps.json"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

Row = dict[str, Any]


class LanguageModel(nn.Module):
    """With `labels` it takes embeddings. Without, the timer left the loss out."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        if labels is None:
            return self.model(x)[0].mean()
        logits = self.model(inputs_embeds=x).logits
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def classifier(row: Row, dtype: torch.dtype) -> tuple[nn.Module, tuple[Tensor, ...]]:
    about, size = row["model"], row["input"]
    make = timm.create_model if "timm" in about["library"] else torchvision.models.get_model
    with torch.device("cpu"):  # RegNet computes its widths with tensors.
        model = make(about["name"])
    layout = torch.channels_last if size["channels_last"] else torch.contiguous_format
    images = torch.empty(size["batch"], *size["image"], dtype=dtype, memory_format=layout)
    labels = torch.empty(size["batch"], dtype=torch.long)
    return CrossEntropy(model.to("meta", dtype, memory_format=layout)), (images, labels)


def language_model(row: Row, dtype: torch.dtype) -> tuple[nn.Module, tuple[Tensor, ...]]:
    about, size = row["model"], row["input"]
    options = dict(about["config"])
    config = hf.AutoConfig.for_model(options.pop("model_type", "llama"), **options)
    kind = getattr(hf, about["class"]) if "Auto" in about["class"] else hf.AutoModelForCausalLM
    attention = row["attention"].partition("_")[0]
    model = LanguageModel(kind.from_config(config, dtype=dtype, attn_implementation=attention))
    ids = torch.empty(size["batch"], size["seq"], dtype=torch.long)
    if size.get("inputs_embeds"):
        return model, (torch.empty(*ids.shape, config.hidden_size, dtype=dtype), ids)
    return model, (ids,)


def capture(row: Row) -> meshplan.Graph:
    build = classifier if "image" in row["input"] else language_model
    with torch.device("meta"):
        model, args = build(row, DTYPES.get(row["precision"], torch.float32))
    with torch.autocast("cpu", torch.float16, enabled=row["precision"].startswith("autocast")):
        return meshplan.capture(model.train(), args, evaluation=False)


def predict(client: meshplan.Client, graph: meshplan.Graph, row: Row) -> meshplan.Plan:
    """The run recomputed nothing, so the plan gets all the memory that it wants."""
    cluster = cluster_pb2.Cluster(
        preset=PRESETS[row["gpu"]], device={"memory_bytes": 1 << 40}, nodes=1, devices_per_node=1
    )
    optimizer = "sgd" if row["optimizer"] else "none"
    return client.estimate(graph, cluster, {}, advise=False, optimizer=optimizer)


def is_held_out(row: Row) -> bool:
    return zlib.crc32(row["id"].encode()) % 3 == 0


def summary(errors: list[tuple[Row, float]]) -> Iterator[str]:
    groups = defaultdict(list)
    for row, error in errors:
        groups[row["source"]].append(error)
    groups["all"] = [error for _, error in errors]
    groups["held out"] = [error for row, error in errors if is_held_out(row)]
    yield f"{'source':12} {'steps':>5} {'mean error':>11} {'bias':>7} {'worst':>7}"
    for name, some in groups.items():
        mean, bias = statistics.mean(map(abs, some)), statistics.mean(some)
        yield f"{name:12} {len(some):5} {mean:11.1%} {bias:+7.1%} {max(some, key=abs):+7.1%}"


def run() -> None:
    """Prints a line of JSON for each row, and a summary to standard error."""
    if not STEPS.exists():
        print(f"eager-steps: skipped, since there is no {STEPS}", file=sys.stderr)
        return
    errors = []
    with meshplan.Client() as client:
        for row in json.loads(STEPS.read_text()):
            seconds = predict(client, capture(row), row).step_seconds
            errors.append((row, seconds / row["measured"]["step_seconds"] - 1))
            print(json.dumps({"id": row["id"], "step_seconds": seconds}), flush=True)
    print(*summary(errors), sep="\n", file=sys.stderr)
