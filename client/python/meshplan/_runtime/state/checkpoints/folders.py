"""Manages the files in a checkpoint's folder, so that an interrupted save destroys nothing.

    ID_RANK_0.distcp    what a rank wrote in the save with that id
    .metadata           says which save is the checkpoint, and what is where in its files
    .ID.discard         says that the files of that save are no checkpoint

A save starts by making its `.ID.discard`, and ends by filling that with the metadata and renaming
it to `.metadata`. So wherever it is killed, its files are either the checkpoint or marked. Data
files that are neither may be someone's only copy, so they are never deleted.
"""

import contextlib
import os
from pathlib import Path

from torch.distributed.checkpoint.filesystem import DEFAULT_SUFFIX
from torch.distributed.checkpoint.metadata import Metadata

from meshplan._errors import require, some_of
from meshplan._formats.atomic_write import sync_folder
from meshplan._runtime.state.checkpoints import checksums

_METADATA_FILE = ".metadata"


def read_metadata(folder: Path) -> Metadata | None:
    """None if no save to this folder has finished."""
    file = folder / _METADATA_FILE
    with contextlib.suppress(FileNotFoundError):
        return checksums.unpack(file.read_bytes(), file)
    names = sorted(each.name for each in folder.glob(f"*{DEFAULT_SUFFIX}"))
    unmarked = [name for name in names if not _mark(folder, name.partition("_")[0]).exists()]
    require(
        not unmarked,
        f"{file} is missing, but the folder has a checkpoint's {some_of(unmarked)}. Copy it again "
        "with its dot files, or delete those files to start afresh",
    )
    return None


def save_id(metadata: Metadata) -> str:
    return str(metadata.storage_meta and metadata.storage_meta.save_id)


def mark(folder: Path, save: str) -> None:
    _mark(folder, save).touch()


def is_marked(folder: Path, save: str) -> bool:
    return _mark(folder, save).exists()


def commit(folder: Path, metadata: Metadata) -> None:
    """Makes a marked save the checkpoint."""
    names = {piece.relative_path for piece in checksums.pieces(metadata)}
    is_shared = all((folder / name).exists() for name in names)
    require(is_shared, f"{folder} must be on a file system that all ranks share")
    draft = _mark(folder, save_id(metadata))
    with draft.open("wb") as file:
        file.write(checksums.pack(metadata))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(folder / _METADATA_FILE)
    sync_folder(folder)


def delete_data(folder: Path, save: str) -> None:
    for file in folder.glob(f"{save}_*{DEFAULT_SUFFIX}"):
        file.unlink(missing_ok=True)


def sweep(folder: Path, kept: str | None) -> None:
    """Deletes the marked saves, but never the checkpoint, whose id is `kept`."""
    for file in folder.glob(_mark(folder, "????????-????-????-????-????????????").name):
        if (save := file.stem.removeprefix(".")) != kept:
            delete_data(folder, save)
        file.unlink()


def _mark(folder: Path, save: str) -> Path:
    return folder / f".{save}.discard"
