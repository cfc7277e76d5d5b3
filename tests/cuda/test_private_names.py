"""`meshplan._torch` has the private names that the client uses, and this PyTorch has them all."""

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
HOME = sorted((PACKAGE / "_torch").glob("[a-z]*.py"))

# By owner, its private attributes. A bar separates a name from those of earlier versions.
NAMES = {
    "torch": "_C _foreach_mul_ _foreach_norm",
    "torch._C": "_accelerator_setAllocatorSettings _set_grad_enabled _storage_Use_Count "
    "_swap_tensor_impl",
    "torch.nn.init": "_no_grad_trunc_normal_",
    "torch.amp.autocast_mode": "_enter_autocast _exit_autocast",
    "torch.fx.proxy.TracerBase": "_filter_traceback_frames",
    "torch.nn.modules.module": "_global_backward_hooks _global_backward_pre_hooks "
    "_global_buffer_registration_hooks _global_forward_hooks _global_forward_pre_hooks",
    "torch.nn.utils.clip_grad": "_get_total_norm",
    "torch.utils._python_dispatch": "_disable_current_modes",
    "torch.ops.aten.add": "_qualified_op_name",
    "torch.ops.aten.add.Tensor": "_opname _schema",
    "type('Own', (torch.autograd.Function,), {})": "_backward_cls",
    "torch.distributed.tensor._redistribute": "_StridedShardNotDecodableError|_StridedShard",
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
    "group.fsdp_params[0]": "_sharded_param_data _unsharded_param",
    "transformers.PreTrainedModel": "_keep_in_fp32_modules_strict",
    "moe.ExpertsInterface": "_global_mapping",
    "moe.use_experts_implementation(type('Experts', (torch.nn.Module,), {}))": "_apply_gate",
}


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
    assert set(filter(is_private, used)) <= set(re.findall(r"\w+", " ".join(NAMES.values())))


def private_uses(path):
    """Imports from private modules, and private attributes that the package does not define."""
    source = path.read_text()
    for node in nodes_of(path):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(("torch", "transformers")):
            parts = [*node.module.split("."), *(x.name for x in node.names)]
            yield from filter(is_private, parts)
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            is_own = re.search(rf"(def |self\.|    ){node.attr}\b", source)
            if not is_own and not re.fullmatch(NOT_PRIVATE, ast.unparse(node)):
                yield ast.unparse(node)


# ATen's operators, which graphs name anyway, and names of other libraries.
NOT_PRIVATE = (
    r"(torch\.ops\.|_)aten\._\w+|sys\._getframe|random\._inst|numpy\.random\.mtrand\._rand"
)


@pytest.mark.parametrize("folder", ["_capture", "_verify"])
def test_no_private_name_is_used_in(folder):
    found = {x.name: [*private_uses(x)] for x in (PACKAGE / folder).rglob("*.py")}
    assert {name: uses for name, uses in found.items() if uses} == {}
