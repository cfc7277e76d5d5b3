"""Reads and writes safetensors files a tensor at a time.

The library maps a file as one allocation of PyTorch's, and writes only tensors that are all in
memory. Either would hold a whole model.
"""

import json
import math
import mmap
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from meshplan._errors import InvalidRequest
from meshplan._model.tensor_types import as_bytes

MODEL_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_FILE = "adapter_model.safetensors"
DIFFUSERS_FILE = "diffusion_pytorch_model.safetensors"

# What reading JSON of an unexpected form can raise.
_BAD_JSON = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


@dataclass(frozen=True)
class _Entry:
    file: Path
    dtype: torch.dtype
    shape: list[int]
    begin: int
    end: int


@dataclass(frozen=True, eq=False)
class LazyTensors(Mapping[str, Tensor]):
    """Tensors by name, each of which is read only when it is asked for."""

    names: Collection[str]
    read: Callable[[str], Tensor]

    def __getitem__(self, key: str) -> Tensor:
        return self.read(key)

    def __contains__(self, key: object) -> bool:
        return key in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def open_tensors(path: Path) -> LazyTensors:
    """The tensors of a folder or a file. Only the elements that are used are read from disk."""
    entries: dict[str, _Entry] = {}
    for file in _files(path):
        for key, entry in _read_header(file).items():
            if (other := entries.setdefault(key, entry)) is not entry:
                raise InvalidRequest(f"{key!r} is in both {other.file} and {file}")
    return LazyTensors(entries, lambda key: _map_tensor(entries[key]))


def _map_tensor(entry: _Entry) -> Tensor:
    if entry.begin == entry.end:
        return torch.empty(entry.shape, dtype=entry.dtype)
    skipped = entry.begin % mmap.ALLOCATIONGRANULARITY
    start = entry.begin - skipped
    with entry.file.open("rb") as file:
        data = mmap.mmap(file.fileno(), entry.end - start, access=mmap.ACCESS_COPY, offset=start)
    raw = torch.frombuffer(data, dtype=torch.uint8, offset=skipped)
    aligned = raw.clone() if skipped % entry.dtype.itemsize else raw  # Old files are not aligned.
    return aligned.view(entry.dtype).view(entry.shape)


def _files(path: Path) -> list[Path]:
    """Those that transformers, diffusers and PEFT would read, or else all."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InvalidRequest(f"there is no folder {path}")
    main = DIFFUSERS_FILE if any(path.glob(f"{DIFFUSERS_FILE}*")) else MODEL_FILE
    if (path / main).exists():
        names = {main}
    elif (index := path / f"{main}.index.json").exists():
        try:
            names = {str(name) for name in json.loads(index.read_bytes())["weight_map"].values()}
        except _BAD_JSON:
            raise InvalidRequest(f"{index} is no JSON with a weight_map") from None
        if lacking := sorted(names.difference(os.listdir(path))):
            raise InvalidRequest(f"{index} names {lacking[0]!r}, which is not in its folder")
    else:
        names = {file.name for file in path.glob("*.safetensors")}
    if (path / ADAPTER_FILE).exists():
        names.add(ADAPTER_FILE)
    if not names:
        raise InvalidRequest(f"{path} has no .safetensors file")
    return [path / name for name in sorted(names)]


def _read_header(path: Path) -> dict[str, _Entry]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        text = file.read(length if length <= _MAX_HEADER_BYTES else 0)
    entries, size = {}, path.stat().st_size
    try:
        header = json.loads(text)
        header.pop("__metadata__", None)
        for key, fields in header.items():
            begin, end = (8 + length + int(offset) for offset in fields["data_offsets"])
            shape = [int(each) for each in fields["shape"]]
            entries[key] = _Entry(path, _DTYPES[fields["dtype"]], shape, begin, end)
    except _BAD_JSON as error:
        raise InvalidRequest(f"{path} has no valid safetensors header: {error!r}") from None
    for key, entry in entries.items():
        # An empty tensor's other sizes take no bytes, but make its strides.
        is_shape = min(entry.shape, default=0) >= 0 and math.prod(filter(None, entry.shape)) < 2**63
        is_inside = is_shape and length < entry.begin and entry.end <= size
        if (
            not is_inside
            or entry.end - entry.begin != math.prod(entry.shape) * entry.dtype.itemsize
        ):
            raise InvalidRequest(f"{path} is cut short or damaged: {key!r} does not fit in it")
    return entries


class Writer:
    """Writes tensors like those of `types` to an open file, in any order."""

    def __init__(self, file: BinaryIO, types: Mapping[str, Tensor]) -> None:
        names = {dtype: name for name, dtype in _DTYPES.items()}
        self._file, self._offsets = file, dict[str, int]()
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        end = 0
        # Wide types go first, which aligns all.
        for key, like in sorted(types.items(), key=lambda item: -item[1].itemsize):
            if like.dtype not in names:
                raise InvalidRequest(f"{key!r} is {like.dtype}, which safetensors cannot hold")
            self._offsets[key], end = end, end + like.nbytes
            offsets = self._offsets[key], end
            header[key] = {"dtype": names[like.dtype], "shape": like.shape, "data_offsets": offsets}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        self._start = file.write(len(text).to_bytes(8, "little") + text)

    def write(self, key: str, tensor: Tensor) -> None:
        self._file.seek(self._start + self._offsets[key])
        self._file.write(as_bytes(tensor.cpu().contiguous()).numpy().data)
