"""Maps the tensors in a transformers checkpoint to those of its model.

Some are stored under other names, or in several parts such as one for each expert. transformers has
a table of these conversions, which is followed here one tensor at a time.
"""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from meshplan._model.slices import TensorSlices
from meshplan._torch.huggingface import weights as hf_weights


@dataclass(frozen=True)
class LoadRule:
    """How one of a model's tensors is made of stored ones."""

    keys: Collection[str]
    read: Callable[[], TensorSlices]

    @staticmethod
    def as_stored(stored: Mapping[str, Tensor], key: str) -> "LoadRule":
        return LoadRule([key], lambda: TensorSlices.whole(stored[key]))


def is_pretrained(module: nn.Module) -> bool:
    """Whether it is a model of transformers."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(module, kind)


def find_pretrained(model: nn.Module) -> tuple[str, Any] | None:
    """The start of its tensors' names and the model of transformers, if `model` has just one."""
    outermost: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        if is_pretrained(module) and not path.startswith(tuple(outermost)):
            outermost[f"{path}." if path else ""] = module
    return outermost.popitem() if len(outermost) == 1 else None


def load_rules(
    model: Any, names: Collection[str], stored: Mapping[str, Tensor]
) -> dict[str, LoadRule]:
    """How to load each of the model's `names` that the `stored` tensors have a value for."""
    found, parts = {}, defaultdict[str, dict[str, str]](dict)
    for key, name, pattern in hf_weights.match_stored_keys(model, names, stored):
        if name in names and pattern is None:
            found[name] = LoadRule.as_stored(stored, key)
        elif name in names and pattern is not None:
            parts[name][key] = pattern
    converters = hf_weights.converters(model)
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    for name, patterns in parts.items():
        converter = by_pattern[next(iter(patterns.values()))]
        found |= _Conversion(model, converter, name, patterns, stored).load_rules()
    return found


def stored_together(model: Any, names: Iterable[str]) -> list[list[str]]:
    """The names in the sets that `to_stored` needs at once, such as a query, key and value."""
    reverses = [each.reverse_transform() for each in reversed(hf_weights.converters(model))]
    sets = defaultdict(list)
    for name in names:
        matches = (reverse.rename_source_key(name) for reverse in reverses)
        sets[next((key for key, pattern in matches if pattern is not None), name)].append(name)
    return list(sets.values())


@dataclass(frozen=True)
class _Conversion:
    """One use of a converter. `name` is that of its first result."""

    model: Any
    converter: Any
    name: str
    patterns: Mapping[str, str]  # Which of the converter's each stored key matches.
    stored: Mapping[str, Tensor]

    def load_rules(self) -> dict[str, LoadRule]:
        match [type(operation).__name__ for operation in self.converter.operations]:
            case ["MergeModulelist"] | ["MergeModulelist", "Concatenate"]:
                return {self.name: LoadRule(self.patterns, self._stack)}
        return {
            name: LoadRule(self.patterns, functools.partial(self._convert_one, name))
            for name in self._convert("meta")
        }

    def _stack(self) -> TensorSlices:
        """A layer's experts can be far larger than a rank's share, so they are not put together."""
        first, last = self.converter.operations[0], self.converter.operations[-1]
        stacks = []
        for pattern in self.converter.source_patterns:
            keys = [key for key, matched in self.patterns.items() if matched == pattern]
            if slices := [
                TensorSlices.whole(self.stored[key].unsqueeze(first.dim)) for key in keys
            ]:
                stacks.append(TensorSlices.cat(slices, first.dim))
        return TensorSlices.cat(stacks, last.dim)

    def _convert_one(self, name: str) -> TensorSlices:
        return TensorSlices.whole(self._convert("cpu")[name])

    def _convert(self, device: str) -> dict[str, Tensor]:
        parts = ((key, x, self.stored[key].to(device)) for key, x in self.patterns.items())
        return hf_weights.convert(self.model, self.converter, self.name, parts)
