"""Writes and reads a checkpoint's entries with `torch.distributed.checkpoint`.

It has its own planners because PyTorch's know one box for each rank and tensor, and `TensorSlices`
can have several. It has its own writer to add checksums, and to keep the last checkpoint valid
until the new one is complete.
"""

import contextlib
import dataclasses
import io
import uuid
import warnings
import zlib
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import filesystem, metadata, planner, planner_helpers
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from meshplan._distributed import failures, ranks
from meshplan._model.slices import TensorSlices
from meshplan._runtime.state.checkpoints import checksums, folders
from meshplan._runtime.state.pretrained import staging
from meshplan._torch.checkpoint import StoragePrefix, WriterTransforms, create_read_items

Entries = Iterator[tuple[str, Any]]  # What a rank writes, by key.


def write(folder: Path, entries: Mapping[str, Any], replaced: Metadata | None) -> str:
    """Saves a checkpoint, and returns its id. Every rank calls it, with its own entries.

    An entry that is no `TensorSlices` is pickled. On rank 0, `replaced` is the metadata that the
    folder has now.
    """
    new = ranks.from_rank(0, str(uuid.uuid4()))
    old = None if replaced is None else folders.save_id(replaced)
    is_first, made = ranks.rank() == 0, staging.missing_folders(folder)
    with failures.agreeing():
        if is_first:
            folder.mkdir(parents=True, exist_ok=True)
            folders.sweep(folder, old)
            folders.mark(folder, new)
    with _plain_errors():
        try:
            save(
                {},
                storage_writer=_Writer(folder, new),
                planner=_SavePlanner(entries),
                process_group=ranks.host_group(),
                no_dist=not ranks.has_peers(),
            )
        except CheckpointException:  # All ranks get it, once none is writing any more.
            if ranks.from_rank(0, folders.is_marked(folder, new)):
                _abandon(folder, new, old, made)
            raise
    with failures.agreeing(), contextlib.suppress(OSError):  # The checkpoint is good regardless.
        if old is not None:
            folders.mark(folder, old)
            folders.sweep(folder, new)
    return new


class SavedCheckpoint:
    """A checkpoint whose files are intact, with the entries that are no tensors already read."""

    def __init__(self, folder: Path, contents: Metadata) -> None:
        self._folder, self._metadata = folder, contents
        self.has_checksums = checksums.are_in(contents)
        types = contents.state_dict_metadata
        self.tensors = {
            key: x for key, x in types.items() if isinstance(x, metadata.TensorStorageMetadata)
        }
        self.objects: dict[str, Any] = {key: None for key in types if key not in self.tensors}
        self.read(self.objects)

    def empty(self, key: str, device: torch.device | str = "cpu") -> Tensor:
        entry = self.tensors[key]
        return torch.empty(entry.size, dtype=entry.properties.dtype, device=device)

    def read(self, entries: MutableMapping[str, Any]) -> None:
        """Fills the `TensorSlices`, and replaces the other entries. It needs no other rank."""
        with _plain_errors():
            reader = _Reader(self._folder, self._metadata)
            load({}, storage_reader=reader, planner=_LoadPlanner(entries), no_dist=True)


def _abandon(folder: Path, new: str, old: str | None, made: list[Path]) -> None:
    """Each rank cleans up, since the cause may be that they do not share the folder."""
    with failures.agreeing(), contextlib.suppress(OSError):
        folders.delete_data(folder, new)
    with failures.agreeing(), contextlib.suppress(OSError):
        if ranks.rank() == 0:
            folders.sweep(folder, old)
    with failures.agreeing():
        staging.remove_empty(made)


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Every rank gets the errors of all, in an exception that `except Exception` misses."""
    try:
        # Undoing this would not be safe in a save's own thread.
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        yield
    except CheckpointException as errors:
        raise errors.failures[min(errors.failures)][0] from None


def _chunks(slices: TensorSlices) -> list[metadata.ChunkStorageMetadata]:
    boxes = slices.boxes.items()
    return [metadata.ChunkStorageMetadata(torch.Size(at), box.shape) for at, box in boxes]


class _SavePlanner(DefaultSavePlanner):
    def __init__(self, entries: Mapping[str, Any]) -> None:
        super().__init__(flatten_state_dict=False)
        self._entries = entries

    def create_local_plan(self) -> planner.SavePlan:
        items = []
        for key, entry in self._entries.items():
            if not isinstance(entry, TensorSlices):
                index = metadata.MetadataIndex(key)
                items.append(planner.WriteItem(index, planner.WriteItemType.BYTE_IO))
                continue
            properties = metadata.TensorProperties(entry.dtype)
            items += [
                planner.WriteItem(
                    metadata.MetadataIndex(key, chunk.offsets),
                    planner.WriteItemType.SHARD,
                    tensor_data=planner.TensorWriteData(chunk, properties, torch.Size(entry.shape)),
                )
                for chunk in _chunks(entry)
            ]
        return planner.SavePlan(items)

    def lookup_object(self, index: metadata.MetadataIndex) -> Any:
        entry = self._entries[index.fqn]
        return entry.boxes[tuple(index.offset or ())] if isinstance(entry, TensorSlices) else entry


class _LoadPlanner(DefaultLoadPlanner):
    def __init__(self, entries: MutableMapping[str, Any]) -> None:
        super().__init__(flatten_state_dict=False)
        self._entries = entries

    def create_local_plan(self) -> planner.LoadPlan:
        assert self.metadata is not None
        items = []
        for key, entry in self._entries.items():
            saved = self.metadata.state_dict_metadata[key]
            if isinstance(saved, metadata.TensorStorageMetadata):
                items += planner_helpers.create_read_items_for_chunk_list(
                    key, saved, _chunks(entry)
                )
            else:
                items += create_read_items(key, saved, entry)
        return planner.LoadPlan(items)

    def lookup_tensor(self, index: metadata.MetadataIndex) -> Tensor:
        slices: TensorSlices = self._entries[index.fqn]
        return slices.boxes[tuple(index.offset or ())]

    def load_bytes(self, read_item: planner.ReadItem, value: io.BytesIO) -> None:
        self._entries[read_item.dest_index.fqn] = torch.load(value, "cpu", weights_only=False)


class _Reader(filesystem.FileSystemReader):
    """It goes by the metadata that has been checked."""

    def __init__(self, folder: Path, contents: Metadata) -> None:
        super().__init__(folder)
        self._metadata = contents

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._metadata


class _SummingStream(io.IOBase):
    """Passes one piece on to its file, and leaves that open."""

    def __init__(self, file: io.IOBase) -> None:
        self._file, self.crc32 = file, 0

    def write(self, data: Any) -> int:
        self.crc32 = zlib.crc32(data, self.crc32)
        return int(self._file.write(data))


class _Summing(WriterTransforms):
    def __init__(self) -> None:
        self.streams: dict[metadata.MetadataIndex, _SummingStream] = {}

    def transform_save_stream(self, write_item: planner.WriteItem, raw_stream: io.IOBase) -> Any:
        self.streams[write_item.index] = _SummingStream(raw_stream)
        return self.streams[write_item.index], []


class _Writer(filesystem.FileSystemWriter):
    """The stock one overwrites the last checkpoint's files while that is still the valid one."""

    transforms: _Summing

    def __init__(self, folder: Path, save: str) -> None:
        super().__init__(folder)
        self._folder, self.save_id, self.transforms = folder, save, _Summing()

    def reset(self, checkpoint_id: Any = None) -> None:
        """The stock one draws another id."""

    def prepare_local_plan(self, plan: planner.SavePlan) -> planner.SavePlan:
        self.fs.mkdir(self.path)
        return plan

    def prepare_global_plan(self, plans: list[planner.SavePlan]) -> list[planner.SavePlan]:
        prefixes = (StoragePrefix(f"{self.save_id}_{i}_") for i in range(len(plans)))
        return [dataclasses.replace(plan, storage_data=next(prefixes)) for plan in plans]

    def write_data(self, plan: planner.SavePlan, planner: Any) -> Future[list[WriteResult]]:
        self.single_file_per_rank = bool(plan.items)  # Or a rank without any writes an empty file.
        results = super().write_data(plan, planner)
        for result in results.wait():
            result.storage_data.crc32 = self.transforms.streams[result.index].crc32
        return results

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        metadata.version = filesystem.CURRENT_DCP_VERSION
        metadata.storage_meta = self.storage_meta()
        metadata.storage_data = {each.index: each.storage_data for own in results for each in own}
        folders.commit(self._folder, metadata)
