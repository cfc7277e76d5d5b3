"""Has rank 0 show the progress of a job's long calls."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any, TypeVar

from meshplan._distributed import ranks
from meshplan._render import progress

Item = TypeVar("Item")

_UPDATES = 50  # Drawing the line for each of many thousand tensors would take longer than they do.


def showing(activity: str) -> contextlib.AbstractContextManager[Any]:
    return progress.showing(activity) if ranks.rank() == 0 else contextlib.nullcontext()


def counting(activity: str, items: Collection[Item]) -> Iterator[Item]:
    with showing(activity) if items else contextlib.nullcontext() as update:
        for index, item in enumerate(items):
            if update and index % (len(items) // _UPDATES + 1) == 0:
                update(f"{activity}, {index} of {len(items)}")
            yield item
