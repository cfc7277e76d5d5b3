"""The private parts of `torch.distributed.checkpoint` that a custom writer and planner need."""

from torch.distributed.checkpoint.filesystem import _StoragePrefix as StoragePrefix
from torch.distributed.checkpoint.filesystem import _StorageWriterTransforms as WriterTransforms
from torch.distributed.checkpoint.planner_helpers import _create_read_items as create_read_items
