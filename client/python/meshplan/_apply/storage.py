"""Writes and reads patchworks with `torch.distributed.checkpoint`.

Its own planners know one box for each rank and tensor, and a split in blocks has several.
"""

import contextlib
import dataclasses
import io
import pickle
import warnings
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import filesystem, metadata, planner, planner_helpers
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.checkpoint.storage import WriteResult

from meshplan._apply import ranks
from meshplan._apply.ranks import has_peers
from meshplan._errors import InvalidRequest
from meshplan._files import replacing
from meshplan._weights.patchwork import Patchwork

Contents = Mapping[str, metadata.STORAGE_TYPES]

_METADATA_FILE = ".metadata"


def write(folder: Path, entries: Mapping[str, Any]) -> None:
    """Every rank gives its own patches. An entry that is no patchwork is pickled."""
    with _plain_errors():
        save(
            {},
            storage_writer=_Writer(folder),
            planner=_SavePlanner(entries),
            process_group=ranks.host_group(),
            no_dist=not has_peers(),
        )


def contents(folder: Path) -> Contents | None:
    """The type of each entry, or None if no save to this folder has finished."""
    try:
        return filesystem.FileSystemReader(folder).read_metadata().state_dict_metadata
    except FileNotFoundError:
        return None
    except (pickle.UnpicklingError, EOFError) as error:
        raise InvalidRequest(f"{folder / _METADATA_FILE} is damaged: {error}") from None


def read(folder: Path, entries: MutableMapping[str, Any]) -> None:
    """Fills the patchworks, and replaces the other entries. It needs no other rank."""
    with _plain_errors():
        reader = filesystem.FileSystemReader(folder)
        load({}, storage_reader=reader, planner=_LoadPlanner(entries), no_dist=True)


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Every rank gets the errors of all, in an exception that `except Exception` misses."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except CheckpointException as errors:
        raise errors.failures[min(errors.failures)][0] from None


def _chunks(patchwork: Patchwork) -> list[metadata.ChunkStorageMetadata]:
    patches = patchwork.patches.items()
    return [metadata.ChunkStorageMetadata(torch.Size(at), patch.shape) for at, patch in patches]


class _SavePlanner(DefaultSavePlanner):
    def __init__(self, entries: Mapping[str, Any]) -> None:
        super().__init__(flatten_state_dict=False)
        self._entries = entries

    def create_local_plan(self) -> planner.SavePlan:
        items = []
        for key, entry in self._entries.items():
            if not isinstance(entry, Patchwork):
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
        return entry.patches[tuple(index.offset or ())] if isinstance(entry, Patchwork) else entry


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
                items += planner_helpers._create_read_items(key, saved, entry)
        return planner.LoadPlan(items)

    def lookup_tensor(self, index: metadata.MetadataIndex) -> Tensor:
        patchwork: Patchwork = self._entries[index.fqn]
        return patchwork.patches[tuple(index.offset or ())]

    def load_bytes(self, read_item: planner.ReadItem, value: io.BytesIO) -> None:
        self._entries[read_item.dest_index.fqn] = torch.load(value, "cpu", weights_only=False)


class _Writer(filesystem.FileSystemWriter):
    """The stock one overwrites the last checkpoint's files while that is still the valid one.

    Here each save has files of its own, and takes effect when its metadata is renamed into place.
    """

    def prepare_local_plan(self, plan: planner.SavePlan) -> planner.SavePlan:
        self.fs.mkdir(self.path)
        return plan

    def prepare_global_plan(self, plans: list[planner.SavePlan]) -> list[planner.SavePlan]:
        prefixes = (filesystem._StoragePrefix(f"{self.save_id}_{i}_") for i in range(len(plans)))
        return [dataclasses.replace(plan, storage_data=next(prefixes)) for plan in plans]

    def finish(self, metadata: metadata.Metadata, results: list[list[WriteResult]]) -> None:
        folder = Path(self.path)
        metadata.version, metadata.storage_meta = (
            filesystem.CURRENT_DCP_VERSION,
            self.storage_meta(),
        )
        metadata.storage_data = {each.index: each.storage_data for own in results for each in own}
        files = {folder / each.relative_path for each in metadata.storage_data.values()}
        if not all(file.exists() for file in files):
            raise InvalidRequest(f"{folder} must be on a file system that all ranks share")
        with replacing(folder / _METADATA_FILE) as file:
            pickle.dump(metadata, file)
        for old in folder.glob(f"*{filesystem.DEFAULT_SUFFIX}"):
            if not old.name.startswith(self.save_id):
                old.unlink()
