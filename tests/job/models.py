"""Tiny stock models whose sizes divide by 2 and by 3, their data, and plans for them."""

import math

import torch
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

import meshplan
from tests.training import programs

ROWS, COLUMNS, VOCABULARY = 6, 12, 53
PAD = {"input_ids": 0, "labels": -100}

_IDS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_DECODER = {"hidden_size": 24, "num_attention_heads": 6, "num_hidden_layers": 2, **_IDS}
_LLAMA = _DECODER | {"intermediate_size": 48, "num_key_value_heads": 6}
_NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
CONFIGS = {
    "llama": ("llama", _LLAMA),
    "lora": ("llama", _LLAMA),
    "gpt2": ("gpt2", _DECODER | _NO_DROPOUT | {"n_positions": COLUMNS}),
    "mixtral": ("mixtral", _LLAMA | {"num_local_experts": 11}),
    "gpt_neox": ("gpt_neox", _DECODER | {"intermediate_size": 48}),
}
_VARIANTS = {"twelve_experts": ("mixtral", _LLAMA | {"num_local_experts": 12})}
_SPLITS = {
    "gpt2": {"*.c_attn.weight": "RS0", "*.c_proj.weight": "S0R", "*.c_fc.weight": "RS0"},
    "mixtral": {"*.q_proj.weight": "S0R", "*.gate_up_proj": "RS0R", "*.down_proj": "RRS0"},
    "gpt_neox": {"*.query_key_value.weight": "S0R", "*.dense.weight": "RS0"},
    "llama": {"*.q_proj.weight": "S0R", "*.o_proj.weight": "RS0"},
    "lora": {"*.q_proj.base_layer.weight": "S0R", "*.q_proj.lora_B.*.weight": "S0R"},
}


def base(name, device="cpu", **changes):
    kind, fields = (CONFIGS | _VARIANTS)[name]
    with torch.device(device):
        return hf.AutoModelForCausalLM.from_config(
            hf.AutoConfig.for_model(kind, **fields | changes)
        )


def adapted(name, model, **options):
    if name != "lora":
        return model
    import peft

    options = {"r": 4, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def build(name, device="meta", **changes):
    return adapted(name, base(name, device, **changes))


def largest(rows=ROWS):
    return {name: torch.zeros(rows, COLUMNS, dtype=torch.long, device="meta") for name in PAD}


def ragged(count):
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(2, COLUMNS + 1, (count,), generator=generator).tolist()
    return [torch.randint(3, VOCABULARY, (length,), generator=generator) for length in lengths]


def collate(rows):
    return {name: pad_sequence(rows, True, value) for name, value in PAD.items()}


def capture(model, rows=ROWS, evaluation=False, **options):
    return meshplan.capture(model, kwargs=largest(rows), pad=PAD, evaluation=evaluation, **options)


def sharded(client, graph, *mesh, **options):
    """Each rank has its own rows, and a part of every parameter."""
    hidden = f"S{''.join(map(str, range(len(mesh))))}RR"
    pins = {"*": {"storage": "sharded", "input": hidden}} if math.prod(mesh) > 1 else {}
    options = {"micro_batches": 1, "pins": pins} | options
    plan = client.plan(graph, f"cpu:1x{math.prod(mesh)}", mesh=mesh, **options)
    assert plan.proto.data_axes == [axis for axis, size in enumerate(mesh) if size > 1]
    return plan


def split(client, graph, name, ranks):
    """Tensor parallelism."""
    pins = {pattern: {"placement": spec} for pattern, spec in _SPLITS[name].items()}
    return client.plan(graph, f"cpu:1x{ranks}", mesh=(ranks,), pins=pins, micro_batches=1)


def plan_for(model):
    """A plan for one device that only holds the model's tensors, and needs no capture."""
    plan = programs.empty_plan(1)
    program, names = plan.proto.program, {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    for parameter, (name, *aliases) in names.items():
        dtype = str(parameter.dtype).removeprefix("torch.")
        value = {"name": name, "aliases": aliases, "requires_grad": parameter.requires_grad}
        value |= {
            "kind": "INPUT_KIND_PARAMETER",
            "type": {"dtype": dtype, "shape": parameter.shape},
        }
        program.parameters.add(input=value, placement=[{}], gradient_placement=[{}])
    program.loss = "the loss"
    program.inputs.add(name="x")
    program.graphs.add(inputs=[{"name": "x"}], outputs=["x"])
    program.stages[0].segments.add(graph=1, inputs=["x"], outputs=[program.loss])
    return plan


def apply(model, **options):
    return meshplan.apply(model, plan_for(model), **options)


def assert_same(found, expected, tolerance=1e-3):
    """Each tensor within `tolerance` of its norm."""
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        distance = (found[name].double() - tensor.double()).norm()
        assert distance <= tolerance * tensor.double().norm(), name


def tensors(model):
    return dict(model.named_buffers()) | model.state_dict()


def assert_drawn_alike(model, real):
    """What the constructor sets is equal, and what it draws has its mean and spread."""
    found = tensors(model)
    for name, expected in tensors(real).items():
        if expected.numel() < 2 or not expected.is_floating_point() or not expected.std():
            assert expected.numel() == 1 or torch.equal(found[name], expected), name
        elif name not in real.state_dict():
            assert torch.equal(found[name], expected), name
        else:
            error = 6 * expected.std() / expected.numel() ** 0.5
            assert abs(found[name].mean() - expected.mean()) < 1.5 * error, name
            assert abs(found[name].std() - expected.std()) < error, name


def snapshot(folder):
    """Everything in it, with None for a folder."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }
