"""`meshplan._torch` has the private names that the client uses, and the libraries have them all."""

import ast
import importlib
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.examples import ROOT

PACKAGE = ROOT / "client/python/meshplan"
HOME = [x for x in sorted((PACKAGE / "_torch").rglob("[a-z]*.py")) if x.parent.name != "trainers"]

# By owner, its private or undocumented attributes.
# A bar separates names of which a version needs only one.
NAMES = {
    "torch": "_C _check _dynamo _foreach_mul_ _foreach_norm",
    "torch._dynamo": "mark_static maybe_mark_dynamic",
    "torch._dynamo.config": "accumulated_recompile_limit recompile_limit",
    "torch._C": "_accelerator_setAllocatorSettings _dispatch_get_all_op_names _set_grad_enabled "
    "_storage_Use_Count _swap_tensor_impl",
    "torch.nn.init": "_no_grad_trunc_normal_",
    "torch.amp.autocast_mode": "_enter_autocast _exit_autocast",
    "torch.fx.proxy.TracerBase": "_filter_traceback_frames",
    "torch.nn.modules.module": "_global_backward_hooks _global_backward_pre_hooks "
    "_global_buffer_registration_hooks _global_forward_hooks _global_forward_pre_hooks",
    "torch.nn.utils.clip_grad": "_get_total_norm",
    "torch.nn.MultiheadAttention": "_reset_parameters",
    "torch.distributed.distributed_c10d": "_get_default_store _world",
    "torch.distributed.distributed_c10d._world": "pg_map",
    "torch.distributed.DeviceMesh": "_concatenate _flatten",
    "torch.utils._python_dispatch": "_disable_current_modes",
    "torch.ops.aten.add": "_qualified_op_name",
    "torch.ops.aten.add.Tensor": "_opname _schema",
    "type('Own', (torch.autograd.Function,), {})": "_backward_cls",
    "torch.distributed.tensor._redistribute": "_StridedShardNotDecodableError|_StridedShard "
    "_get_flattened_mesh_by_layout",
    "custom_op": "_opoverload",
    "tensor": "_backward_hooks _make_subclass _make_wrapper_subclass "
    "_post_accumulate_grad_hooks _version",
    "tensor.untyped_storage()": "_cdata",
    "tensor.grad_fn": "_sequence_nr _set_sequence_nr",
    "module": "_buffers _get_fsdp_state _modules _parameters",
    "module.weight": "_local_tensor _op_dispatcher _spec",
    "module.weight._op_dispatcher": "_allow_implicit_replication _custom_op_handlers "
    "_dispatch_fast_path_python_tail _dispatch_get_local_results_slow_path "
    "_propagate_op_sharding_dispatch_slow_path",
    "state": "_comm_ctx _fsdp_param_groups|_fsdp_param_group _is_root _state_ctx _training_state",
    "group": "_partial_reduce_output _to_sharded _training_state",
    "group.fsdp_params[0]": "_init_extensions _sharded_local_tensor _sharded_param_data "
    "_unsharded_param",
    "transformers.PreTrainedModel": "_from_config _init_weights _keep_in_fp32_modules_strict "
    "_keys_to_ignore_on_load_missing _keys_to_ignore_on_save",
    "transformers.LlamaConfig()": "_commit_hash|name_or_path _decode_special_floats",
    "transformers.GenerationConfig()": "_from_model_config",
    "inside('masking_utils')": "ALL_MASK_ATTENTION_FUNCTIONS find_packed_sequence_indices "
    "is_tracing fast_all|is_tracing",
    "inside('utils')": "is_torchdynamo_compiling is_torchdynamo_exporting",
    "inside('models.mixtral.modeling_mixtral')": "load_balancing_loss_func",
    "inside('models.qwen3_vl.modeling_qwen3_vl')": "get_vision_position_ids "
    "is_flash_attention_requested",
    "inside('models.qwen3_vl.modeling_qwen3_vl').Qwen3VLTextModel": "_deepstack_process",
    "inside('utils.generic')": "maybe_autocast",
    "inside('core_model_loading')": "WeightRenaming dot_natural_key rename_source_key",
    "inside('core_model_loading').WeightConverter": "add_tensor convert rename_source_key "
    "reverse_transform",
    "inside('models.recurrent_gemma.modeling_recurrent_gemma').RecurrentGemmaRglru": "_rnn_scan",
    "moe.ExpertsInterface": "_global_mapping",
    "moe.use_experts_implementation(type('Experts', (torch.nn.Module,), {}))": "_apply_gate",
}

IN_SOME_MODELS = {"_apply_post_expert_norm"}  # tests/capture has it, if transformers does.


@pytest.fixture(scope="module")
def owners():
    @torch.library.custom_op("private_names::same", mutates_args=())
    def custom_op(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        module = fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))
        module.unshard()
        module.reshard()
        state = module._get_fsdp_state()
        yield {
            "torch": torch,
            "transformers": importlib.import_module("transformers"),
            "inside": lambda name: importlib.import_module(f"transformers.{name}"),
            "moe": importlib.import_module("transformers.integrations.moe"),
            "custom_op": custom_op,
            "tensor": torch.ones(1, requires_grad=True) * 2,
            "module": module,
            "state": state,
            "group": state._fsdp_param_group,
        }
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("owner", NAMES)
def test_pytorch_has_the_private_attributes_of(owner, owners):
    found = eval(owner, owners)
    names = NAMES[owner].split()
    assert [x for x in names if not any(hasattr(found, y) for y in x.split("|"))] == []


def nodes_of(path):
    return ast.walk(ast.parse(path.read_text()))


@pytest.mark.parametrize("path", HOME, ids=lambda path: path.name)
def test_pytorch_has_what_is_imported_by(path):
    for node in nodes_of(path):
        if isinstance(node, ast.ImportFrom):
            exec(ast.unparse(node), {})


def is_private(name):
    return bool(re.fullmatch(r"_[a-zA-Z]\w*", name))


def test_the_table_has_every_private_attribute_that_is_used():
    nodes = [node for path in HOME for node in nodes_of(path)]
    used = {x.attr for x in nodes if isinstance(x, ast.Attribute)}
    used |= {x.value for x in nodes if isinstance(x, ast.Constant) and isinstance(x.value, str)}
    listed = set(re.findall(r"\w+", " ".join(NAMES.values())))
    assert set(filter(is_private, used)) <= listed | IN_SOME_MODELS | {
        "_replace"
    }  # A named tuple's.


def test_the_trainer_has_the_private_methods_that_are_replaced():
    import transformers

    from meshplan._torch.trainers.hooks import HookedTrainer

    names = [x for x in vars(HookedTrainer) if is_private(x) and x != "_abc_impl"]
    assert len(names) == 7
    assert [x for x in (*names, "_prepare_input") if not hasattr(transformers.Trainer, x)] == []


def private_uses(source):
    """What it imports from private modules, and the private attributes that it does not define."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                yield from filter(is_internal, (x.name for x in names))
            case ast.ImportFrom(module, names):
                yield from filter(is_internal, (f"{module}.{x.name}" for x in names))
            case ast.Attribute(_, name) | ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(str(name)), *_]
            ) if is_private(name):
                is_own = re.search(rf"(def |self\.|^ +){name}\b", source, re.MULTILINE)
                if not is_own and not re.search(NOT_PRIVATE, ast.unparse(node)):
                    yield ast.unparse(node)


def is_internal(path):
    package, *parts = path.split(".")
    is_undocumented = path.startswith("transformers.") and parts[0] not in DOCUMENTED
    return package in ("torch", "transformers") and (is_undocumented or any(map(is_private, parts)))


DOCUMENTED = {"dynamic_module_utils"}  # What may be imported from transformers anywhere.
# ATen's operators, which graphs name anyway, and the names of Python and NumPy.
NOT_PRIVATE = (
    r"(aten\._\w+|os\._exit|sys\._getframe|random\._inst|mtrand\._rand|\._replace)$"
    r"|'_(fields|make)'"
)


def test_no_private_name_is_used_elsewhere():
    paths = (x for x in PACKAGE.rglob("*.py") if {"_torch", "v1"}.isdisjoint(x.parts))
    found = {str(x.relative_to(PACKAGE)): [*private_uses(x.read_text())] for x in paths}
    assert len(found) > 100
    assert {name: uses for name, uses in found.items() if uses} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch._ops import OpOverload",
        "from torch.utils import _pytree",
        "from transformers import core_model_loading",
        "def f(op):\n    return op._schema",
        "getattr(model, '_tied_weights_keys', None)",
    ],
)
def test_a_private_name_would_be_found(source):
    assert len([*private_uses(source)]) == 1
