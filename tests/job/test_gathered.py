"""A distributed model can be called and can generate, with the weights that it is training."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers as hf

import meshplan
from meshplan._verify.ranks import on_gloo

LAYOUTS = {"fsdp": {"fsdp": 2}, "tp": {"tp": 2}, "pp": {"pp": 2, "micro_batch": 2}}


def build():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = hf.LlamaConfig(
        vocab_size=64, num_hidden_layers=2, tie_word_embeddings=True, eos_token_id=None, **sizes
    )
    tokens = torch.randint(64, (4, 8))
    return hf.LlamaForCausalLM(config), (), {"input_ids": tokens, "labels": tokens.clone()}


def train_and_generate(plan, folder, has_room):
    model, _, batch = build()
    twin = copy.deepcopy(model)
    plan.proto.memory_budget *= has_room
    planned = meshplan.apply(model, plan)
    optimizers = [torch.optim.SGD(x.parameters(), lr=0.5) for x in (planned, twin)]
    # Each rank has another prompt, and ends at another time.
    prompt = {"input_ids": batch["input_ids"][dist.get_rank()][None], "do_sample": False}
    prompt["max_new_tokens"] = 3 + 2 * dist.get_rank()
    for _ in range(2):
        loss, expected = planned.step(**batch), twin(**batch).loss
        torch.testing.assert_close(loss, expected)
        expected.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        with planned.gathered() as in_lockstep:
            assert in_lockstep != has_room
            logits = model(prompt["input_ids"]).logits
            with pytest.raises(meshplan.InvalidRequest, match="inside `gathered`"):
                planned.step(**batch)
        torch.testing.assert_close(logits, twin(prompt["input_ids"]).logits)
        assert not logits.requires_grad
        generated = planned.generate(**prompt)
    assert model.training and planned.plan is plan
    planned.save_pretrained(folder)
    exported = hf.AutoModelForCausalLM.from_pretrained(folder)
    assert generated.tolist() == exported.generate(**prompt).tolist()


@pytest.mark.parametrize("has_room", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_generates_what_its_export_does(client, tmp_path, layout, has_room):
    graph = meshplan.capture(*build(), evaluation=False)
    plan = client.estimate(graph, "cpu:1x2", LAYOUTS[layout], advise=False)
    on_gloo(2, train_and_generate, plan, tmp_path, has_room)
