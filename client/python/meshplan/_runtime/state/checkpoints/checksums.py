"""Finds damage to a checkpoint before any of it is unpickled.

A data file is a series of pieces, each a `torch.save`. The metadata has the place and the CRC-32
of every piece, and starts with a CRC-32 of its own. PyTorch's tools read past both.
"""

import io
import itertools
import pickle
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint.metadata import Metadata

from meshplan._errors import InvalidRequest, require

# How the metadata of version 0.1 starts, which has no checksums.
_BARE_PICKLE = pickle.PROTO + b"\x04" + pickle.FRAME
_BLOCK_BYTES = 1 << 22


def pack(metadata: Metadata) -> bytes:
    body = pickle.dumps(metadata)
    return _header(body) + body


def unpack(data: bytes, file: Path) -> Metadata:
    if not data.startswith(_BARE_PICKLE):
        size = len(_header(b""))
        require(
            data[:size] == _header(data[size:]),
            f"{file} is damaged: its checksum is wrong",
        )
    try:
        metadata: Metadata = pickle.loads(data)
        is_complete = all(
            piece.relative_path and piece.offset + piece.length for piece in pieces(metadata)
        )
    except Exception as error:
        raise InvalidRequest(f"{file} is damaged: {error!r}") from None
    lacks_header = data.startswith(_BARE_PICKLE) and are_in(metadata)
    require(is_complete and not lacks_header, f"{file} is damaged: a part of it is lost")
    return metadata


def pieces(metadata: Metadata) -> Iterable[Any]:
    """DCP's record of each piece: `relative_path`, `offset`, `length` and, after 0.1, `crc32`."""
    return list(metadata.storage_data.values())


def are_in(metadata: Metadata) -> bool:
    return any(hasattr(piece, "crc32") for piece in pieces(metadata))


def check_share(folder: Path, metadata: Metadata, index: int, count: int) -> None:
    """Checks the size of every file, and the pieces in part `index` of `count` about equal ones."""
    ordered = sorted(pieces(metadata), key=lambda piece: (piece.relative_path, piece.offset))
    for name, size in {x.relative_path: x.offset + x.length for x in ordered}.items():
        file = folder / name
        require(file.is_file(), f"{file} is missing, so the checkpoint is incomplete")
        found = file.stat().st_size
        require(found == size, f"{file} is damaged: it has {found} bytes, and not {size}")
    *starts, total = itertools.accumulate((piece.length for piece in ordered), initial=0)
    own = (x for x, start in zip(ordered, starts, strict=True) if start * count // total == index)
    for name, in_file in itertools.groupby(own, lambda piece: piece.relative_path):
        with (folder / name).open("rb") as stream:
            for piece in in_file:
                stream.seek(piece.offset)
                require(
                    _is_intact(stream, piece),
                    f"{folder / name} is damaged: the checksum of the {piece.length} bytes from "
                    f"byte {piece.offset} is wrong",
                )


def _header(body: bytes) -> bytes:
    """Instructions for pickle to push the checksum and drop it again."""
    return pickle.SHORT_BINBYTES + b"\x04" + zlib.crc32(body).to_bytes(4) + pickle.POP


def _is_intact(stream: io.BufferedReader, piece: Any) -> bool:
    if not hasattr(piece, "crc32"):
        return _is_intact_archive(stream.read(piece.length))
    crc32 = 0
    for start in range(0, piece.length, _BLOCK_BYTES):
        crc32 = zlib.crc32(stream.read(min(_BLOCK_BYTES, piece.length - start)), crc32)
    return bool(crc32 == piece.crc32)


def _is_intact_archive(data: bytes) -> bool:
    """`torch.save` writes a zip archive, whose checksums `torch.load` ignores."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            # They are 0 after `torch.serialization.set_crc32_options(False)`.
            return not any(each.CRC for each in archive.infolist()) or not archive.testzip()
    except Exception:
        return False
