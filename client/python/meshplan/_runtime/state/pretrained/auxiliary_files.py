"""Copies the tokenizer, processor and generation files from a model's source into its export.

It never replaces a file that the user has put in the export's folder.
"""

import contextlib
import copy
import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

from torch import nn

from meshplan._formats.files import StrPath
from meshplan._runtime.state.pretrained import conversions
from meshplan._torch.huggingface import configs as hf_configs

_GENERATION_FILE = "generation_config.json"
# The names and hashes of the files that an export copied, which tell them from the user's own.
_RECORD_FILE = ".copied.json"

# The files of one kind fit only each other, so they all come from one folder.
_KINDS = (
    (
        *("*tokenizer*", "tokenization_*.py", "added_tokens.json", "special_tokens_map.json"),
        *("*vocab*", "merges.txt", "*.model", "*.spm", "*.tiktoken", "bpe.codes", "tekken.json"),
        *("normalizer.json", "chat_template.*", "additional_chat_templates/*"),
    ),
    ("*processor_config.json", "*processing_*.py", "feature_extraction_*.py"),
    (_GENERATION_FILE,),
)


def origins(model: nn.Module, source: StrPath | None) -> list[Path]:
    """The folder of the `weights`, then the one that transformers had the model from."""
    paths = [] if source is None else [Path(source)]
    _, pretrained = conversions.find_pretrained(model) or ("", None)
    if pretrained is not None and (name := pretrained.name_or_path):
        paths.append(Path(name) if Path(name).exists() else _in_hub_cache(name, pretrained.config))
    return [path.parent if path.is_file() else path for path in paths if path.exists()]


def copy_to(draft: Path, folder: Path, sources: list[Path]) -> None:
    """Adds each kind that neither the draft has, nor the user has put in `folder`."""
    copied, record = set(_copied_before(folder)), {}
    for kind in _KINDS:
        if _files(draft, kind) or not copied.issuperset(_files(folder, kind)):
            continue
        for source in [each for each in sources if _files(each, kind)][:1]:
            for file in _files(source, kind):
                (target := draft / file.relative_to(source)).parent.mkdir(exist_ok=True)
                record[str(file.relative_to(source))] = _hash(shutil.copyfile(file, target))
    if record:
        (draft / _RECORD_FILE).write_text(json.dumps(record, indent=2))


def superseded(draft: Path, folder: Path) -> list[Path]:
    """The files in `folder` of those kinds that the draft brings, which an export had copied."""
    brought = (file for kind in _KINDS if _files(draft, kind) for file in _files(folder, kind))
    return list(set(_copied_before(folder)).intersection(brought))


def _copied_before(folder: Path) -> list[Path]:
    """The files that an export copied there, and that have not changed since."""
    try:
        record = dict(json.loads((folder / _RECORD_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return []
    files = ((folder / name, digest) for name, digest in record.items())
    return [file for file, digest in files if file.is_file() and _hash(file) == digest]


def write_generation_config(model: Any, draft: Path, sources: list[Path]) -> None:
    """The model's own. One that only follows from its configuration yields to the source's."""
    own, kind = model.generation_config, type(model.generation_config)
    for source in [each for each in sources if (each / _GENERATION_FILE).is_file()][:1]:
        stored = kind.from_pretrained(source)
        if hf_configs.is_from_model_config(own):
            derived, fields = kind.from_model_config(model.config).to_dict(), own.to_dict()
            changes = {key: vars(own)[key] for key in fields if fields[key] != derived.get(key)}
            vars(own := copy.deepcopy(stored)).update(changes)
        if own == stored:  # transformers refuses to write many a file that it reads.
            shutil.copyfile(source / _GENERATION_FILE, draft / _GENERATION_FILE)
            return
    own.save_pretrained(draft)


def _in_hub_cache(name: str, config: Any) -> Path:
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):  # It is the name of a folder that is gone.
        file = try_to_load_from_cache(name, "config.json", revision=hf_configs.hub_revision(config))
        if isinstance(file, str):
            return Path(file)
    return Path(name)


def _files(folder: Path, patterns: tuple[str, ...]) -> set[Path]:
    return {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
