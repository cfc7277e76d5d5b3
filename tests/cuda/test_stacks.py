"""The other stacks' own parsers and checks accept the settings that a plan gives them."""

import json
import os
import shlex
import subprocess
import sys

import pytest
import torch

import meshplan
from meshplan._cli.models import from_config
from tests.cuda.processes import in_new_process
from tests.examples import ROOT

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(torch.__version__ < "2.16", reason="the stacks need the newest PyTorch"),
]

# Only what their parsers import. All that they ask for would replace PyTorch.
PACKAGES = "torchtitan==0.4.0 megatron-core==0.21.0 deepspeed==0.20.4 spmd_types==0.3.1 "
PACKAGES += "torch_remat==0.2.2 einops hjson msgpack py-cpuinfo"
RANKS, ROWS, TOKENS = 32, 32, 8192
DENSE = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672}
DENSE |= {"num_attention_heads": 64, "num_key_value_heads": 8, "num_hidden_layers": 16}
MODELS = {
    "dense": DENSE,
    "experts": DENSE | {"model_type": "mixtral", "intermediate_size": 4096, "num_hidden_layers": 8},
    "28 heads": DENSE | {"hidden_size": 7168, "num_attention_heads": 28, "num_key_value_heads": 4},
}


@pytest.fixture(scope="module")
def stacks(tmp_path_factory):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target"]
    folder = tmp_path_factory.mktemp("stacks")
    subprocess.run([*pip, folder, "--no-deps", *PACKAGES.split()], check=True, cwd=ROOT)
    subprocess.run([*pip, folder, "pydantic"], check=True, cwd=ROOT)
    return str(folder)


def torchtitan(settings, fields):
    from torchtitan.config import ParallelismConfig, TrainingConfig
    from torchtitan.distributed.parallelism_context import DistributedTopology, ParallelismContext

    config, scope = type("Config", (), {}), {}
    config.training, config.parallelism = TrainingConfig(), ParallelismConfig()
    exec(settings["text"], scope)
    scope["planned"](config)  # Their classes have slots, so an unknown name raises.
    training, parallelism = config.training, config.parallelism
    training.__post_init__()
    parallelism.__post_init__()
    assert fields["num_key_value_heads"] % parallelism.tensor_parallel_degree == 0
    context = ParallelismContext.from_config(
        parallelism, DistributedTopology(RANKS), dump_folder=""
    )
    each = training.num_tokens_per_microbatch_per_dp_rank * parallelism.num_pp_microbatches
    assert (
        training.num_tokens_per_train_step % (each * context.dp_replicate * context.dp_shard) == 0
    )
    return training.num_tokens_per_train_step // TOKENS


def megatron(settings, fields):
    from megatron.training import arguments

    exported = dict(x.removeprefix("export ").split("=") for x in settings["notes"])
    os.environ.update(exported, WORLD_SIZE=str(RANKS), RANK="0")
    sys.argv[1:] = shlex.split(settings["text"].replace("\\\n", ""))
    sys.argv += f"""--num-layers {fields["num_hidden_layers"]} --hidden-size {fields["hidden_size"]}
        --num-attention-heads {fields["num_attention_heads"]} --group-query-attention
        --num-query-groups {fields["num_key_value_heads"]} --max-position-embeddings {TOKENS}
        --disable-bias-linear""".split()
    sys.argv += ["--num-experts", "8"] * (fields["model_type"] == "mixtral")
    args = arguments.validate_args(arguments.parse_args())
    arguments.core_transformer_config_from_args(args)
    return args.global_batch_size


def deepspeed(settings, fields):
    from deepspeed.runtime import config

    config.dist.get_rank, config.dist.get_world_size = lambda: 0, lambda: RANKS
    parsed = config.DeepSpeedConfig(json.loads(settings["text"]))
    tp = max(parsed.tensor_parallel_config.autotp_size, 1)
    assert fields["num_key_value_heads"] % tp == 0
    return parsed.train_batch_size // tp


def accept(folder, settings, fields):
    sys.path.insert(0, folder)
    return globals()[settings["target"]](settings, fields)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("target", ["torchtitan", "megatron", "deepspeed"])
def test_a_stack_accepts_its_settings(client, null_gpu, stacks, tmp_path, target, model):
    (tmp_path / "config.json").write_text(json.dumps(MODELS[model] | {"dtype": "bfloat16"}))
    graph = meshplan.capture(*from_config(tmp_path, ROWS, TOKENS), evaluation=False)
    plan = client.plan(graph, "h100-80gb:4x8", target=target, memory_budget="24GiB")
    print(plan.layout)
    assert in_new_process(accept, stacks, plan.settings(), MODELS[model]) == ROWS
