"""The internals of transformers: its private names, and public ones that it does not document.

transformers is optional. A function here imports it only when it is given one of its models.
"""

import contextlib
import copy
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

# The method with which a model initializes each module inside it. Other libraries use the name too.
INIT_WEIGHTS = "_init_weights"
# The arguments with which the function that makes a mask never returns None in its place.
ALWAYS_BUILD_MASK = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}


class MaskStructure(NamedTuple):
    """Which keys a query sees, padding aside.

    Attributes:
        window: If not 0, it sees only those that are less than so many positions away.
        documents: (rows, positions), ascending in each row. It sees only those of its own.
    """

    is_causal: bool = False
    window: int = 0
    documents: Tensor | None = None


def float32_submodules(module: nn.Module) -> Collection[str]:
    """The names of the submodules that stay in float32, whatever the model's dtype."""
    return getattr(module, "_keep_in_fp32_modules_strict", None) or ()


def optional_weights(model: nn.Module | None) -> Collection[str]:
    """Regular expressions for the tensors that a checkpoint of the model may lack."""
    return getattr(model, "_keys_to_ignore_on_load_missing", None) or ()


def unsaved_weights(model: Any) -> Collection[str]:
    """The names of the tensors that `save_pretrained` leaves out."""
    return model._keys_to_ignore_on_save or ()


def is_from_model_config(generation_config: Any) -> bool:
    """Whether it was derived from the model's configuration, and not read from its own file."""
    return bool(generation_config._from_model_config)


def hub_revision(config: Any) -> str | None:
    """The commit on the Hub that a configuration was read from. Newer versions do not keep it."""
    return getattr(config, "_commit_hash", None)


def config_from(fields: dict[str, Any]) -> Any:
    """What `AutoConfig.from_pretrained` makes of a config.json that holds these fields."""
    from transformers import CONFIG_MAPPING

    if fields["model_type"] == "mistral" and "layer_types" in fields:
        fields = fields | {"model_type": "ministral"}
    kind: Any = CONFIG_MAPPING[fields["model_type"]]
    return kind.from_dict(kind._decode_special_floats(fields))


def model_from(kind: Any, config: Any) -> Any:
    """A new model of a class, or of the one that an `AutoModel` chooses. It runs no remote code."""
    if issubclass(kind, nn.Module):
        return kind._from_config(config)
    return kind.from_config(config, trust_remote_code=False)


def label_names(model: nn.Module) -> list[str]:
    """The arguments with which it computes a loss."""
    from transformers.utils.generic import find_labels

    return list(find_labels(type(model)))


def gated(experts: Any, projected: Tensor) -> Tensor:
    """What a module of experts does between its two matrix products."""
    result: Tensor = experts._apply_gate(projected)
    return result


def output_norm(experts: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    """What some experts apply to their results before the gates, given each row's expert."""
    has_norm = getattr(experts, "has_post_expert_norm", False)
    return experts._apply_post_expert_norm if has_norm else None


@contextlib.contextmanager
def patched_for_capture(
    model: nn.Module,
    is_tracing: Callable[..., bool],
    experts: Callable[..., Tensor],
    wrap_balancing_loss: Callable[[Any], Any],
) -> Iterator[None]:
    """Replaces the functions of transformers that behave differently under a trace.

    Args:
        is_tracing: Tells the code for attention masks whether a tensor's values cannot be read.
        experts: Runs in place of the `grouped_mm` implementation of experts.
        wrap_balancing_loss: Is given a router's balancing loss, and returns its replacement.
    """
    with contextlib.ExitStack() as stack:

        def replace(module: object, name: str, value: Any) -> None:
            if hasattr(module, name):
                stack.enter_context(mock.patch.object(module, name, value))

        masking = sys.modules.get("transformers.masking_utils")
        replace(masking, "is_tracing", is_tracing)
        replace(
            masking, "fast_all", lambda mask: not is_tracing(mask) and mask.sum() == mask.numel()
        )
        replace(masking, "is_torchdynamo_exporting", lambda: False)
        if masking is not None:
            makers = masking.ALL_MASK_ATTENTION_FUNCTIONS._global_mapping
            stack.enter_context(mock.patch.dict(makers, sdpa=_without_vmap(makers["sdpa"])))
            replace(masking, "sdpa_mask", _without_vmap(masking.sdpa_mask))
        moe = sys.modules.get("transformers.integrations.moe")
        known = getattr(getattr(moe, "ExpertsInterface", None), "_global_mapping", {})
        # With gradients, "auto" chooses "grouped_mm".
        replaced = dict.fromkeys(known.keys() & {"grouped_mm", "auto"}, experts)
        stack.enter_context(mock.patch.dict(known, replaced))
        for module in {sys.modules.get(type(each).__module__) for each in model.modules()}:
            if balance := getattr(module, "load_balancing_loss_func", None):
                replace(module, "load_balancing_loss_func", wrap_balancing_loss(balance))
            # It turns autocast off only if that is on, and a precision is chosen after capture.
            replace(module, "maybe_autocast", torch.autocast)
            # Some models keep a second algorithm for exporters.
            if hasattr(module, "is_torchdynamo_exporting"):
                replace(module, "is_torchdynamo_exporting", lambda: False)
                replace(module, "is_torchdynamo_compiling", lambda: False)
        yield


def _without_vmap(make_mask: Callable[..., Any]) -> Callable[..., Any]:
    """A trace cannot hold `vmap`. transformers' own functions of positions also broadcast."""

    def is_own(function: Any) -> bool:
        return getattr(function, "__module__", "").startswith("transformers.") and all(
            map(is_own, inspect.getclosurevars(function).nonlocals.get("mask_functions", ()))
        )

    @functools.wraps(make_mask)
    def make(*args: Any, **given: Any) -> Any:
        if given.get("use_vmap") and is_own(given.get("mask_function")):
            given["use_vmap"] = False
        return make_mask(*args, **given)

    return make


@contextlib.contextmanager
def wrapping_attention(
    make_mask: Callable[..., Any], attend: Callable[..., Any], find_documents: Callable[..., Any]
) -> Iterator[None]:
    """Replaces three functions of "sdpa" attention. Each new one is first given the original."""
    masking = sys.modules.get("transformers.masking_utils")
    modeling = sys.modules.get("transformers.modeling_utils")
    with contextlib.ExitStack() as stack:
        if masking is not None and modeling is not None:
            for known, key, wrapper in (
                (masking.ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, "sdpa", make_mask),
                (modeling.ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", attend),
                (vars(masking), "find_packed_sequence_indices", find_documents),
            ):
                if known[key].__module__.startswith("transformers."):  # Not the user's own.
                    stack.callback(known.__setitem__, key, known[key])
                    known[key] = functools.partial(wrapper, known[key])
        yield


def mask_request(given: Mapping[str, Any]) -> tuple[Any, MaskStructure, Tensor | None, Any] | None:
    """Reads the arguments for a mask: its shape, its structure, the keys that count, its device.

    None if it has another structure, or is for queries after a cache of keys.
    """
    shape = given.get("batch_size"), 1, given.get("q_length"), given.get("kv_length")
    offsets, keys = (
        (given.get("q_offset", 0), given.get("kv_offset", 0)),
        given.get("attention_mask"),
    )
    if any(x is None for x in shape) or any(type(x) is not int or x for x in offsets):
        return None
    structure = _structure_of(given.get("mask_function"), MaskStructure(), shape[3])
    if structure is None or (keys is not None and keys.shape != (shape[0], shape[3])):
        return None
    is_square = structure.is_causal or structure.window or structure.documents is not None
    if (is_square and shape[2] != shape[3]) or (keys is not None and keys.dtype != torch.bool):
        return None
    return shape, structure, keys, given.get("device", "cpu")


def _structure_of(function: Any, known: MaskStructure, length: Any) -> MaskStructure | None:
    """`known`, narrowed by one of the functions from which transformers composes a mask."""
    if getattr(function, "__module__", "") != "transformers.masking_utils":
        return None
    bound = inspect.getclosurevars(function).nonlocals
    match function.__qualname__.partition(".")[0]:
        case "and_masks":
            found: MaskStructure | None = known
            # A window that reaches only back is one of these only under a causal mask.
            for each in sorted(bound["mask_functions"], key=lambda x: "causal" not in repr(x)):
                found = found and _structure_of(each, found, length)
            return found
        case "bidirectional_mask_function":
            return known
        case "causal_mask_function":
            return known._replace(is_causal=True)
        case "sliding_window_overlay" if known.is_causal and not known.window:
            return known._replace(window=bound["sliding_window"])
        case "sliding_window_bidirectional_overlay" if not known.window:
            return known._replace(window=bound["sliding_window"] + 1)
        case "packed_sequence_mask_function" if known.documents is None:
            return known._replace(documents=bound["packed_sequence_mask"])
        case "chunked_overlay" if known.documents is None:
            start = bound["left_padding"][:, None]
            positions = torch.arange(length, device=start.device)
            return known._replace(documents=(positions - start) // bound["chunk_size"])
    return None


def match_stored_keys(
    model: Any, names: Collection[str], keys: Iterable[str]
) -> Iterator[tuple[str, str, str | None]]:
    """Yields each key of a checkpoint, the model's name for it, and the pattern that it matches.

    The pattern is one of a converter's `source_patterns`, or None if the tensor is only renamed.
    The keys come in the order in which a converter must be given them.
    """
    from transformers import core_model_loading as loading

    table = _conversions(model, loading.WeightRenaming), converters(model)
    known = dict.fromkeys(names, True)
    for key in sorted(keys, key=loading.dot_natural_key):
        yield key, *loading.rename_source_key(key, *table, model.base_model_prefix, known)


def converters(model: Any) -> list[Any]:
    """The model's `WeightConverter`s. Each joins or splits stored tensors into the model's."""
    from transformers.core_model_loading import WeightConverter

    return _conversions(model, WeightConverter)


def convert(
    model: Any, converter: Any, name: str, parts: Iterable[tuple[str, str, Tensor]]
) -> dict[str, Tensor]:
    """Runs a converter on stored tensors, each with its key and pattern. `name` is a result's."""
    converter = copy.deepcopy(converter)
    for part in parts:
        converter.add_tensor(name, *part)
    results = converter.convert(name, model=model, config=model.config)
    return {key: x[0] if isinstance(x, list) else x for key, x in results.items()}


def to_stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some of the model's tensors, under the keys and in the parts that its checkpoints have."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, tensors))


def _conversions(model: Any, kind: type) -> list[Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping

    return [each for each in get_model_conversion_mapping(model) if isinstance(each, kind)]
