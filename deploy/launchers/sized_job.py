"""Prints kubernetes.yaml with the pods and resources that a stored plan needs.

python sized_job.py PLAN_ID | kubectl apply -f -
"""

import sys
from pathlib import Path
from typing import Any

import yaml

import meshplan

PROCESS_BYTES = 2 << 30  # What a rank takes of its host beside its tensors.


def resize(job: dict[str, Any], plan: meshplan.Plan) -> None:
    cluster = plan.proto.cluster
    if cluster.parts:
        sys.exit("the pods of one Job are alike, but this plan is for nodes that differ")
    ranks, on_gpus = cluster.devices_per_node, cluster.device.type == "cuda"
    memory = ranks * (PROCESS_BYTES + (plan.proto.host_bytes if on_gpus else plan.peak_bytes))
    job["spec"] |= {"completions": cluster.nodes, "parallelism": cluster.nodes}
    [container] = job["spec"]["template"]["spec"]["containers"]
    container["resources"] = {"requests": {"cpu": str(ranks), "memory": str(memory)}}
    if on_gpus:
        container["resources"]["limits"] = {"nvidia.com/gpu": ranks}
    sizes = {"DEVICE": cluster.device.name, "NODES": cluster.nodes, "RANKS_PER_NODE": ranks}
    for variable in container["env"]:
        if variable["name"] in sizes:
            variable["value"] = str(sizes[variable["name"]])


def main(plan_id: str) -> None:
    job, service = yaml.safe_load_all(Path(__file__).with_name("kubernetes.yaml").read_text())
    with meshplan.Client() as client:
        resize(job, client.get_plan(plan_id))
    yaml.safe_dump_all([job, service], sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
