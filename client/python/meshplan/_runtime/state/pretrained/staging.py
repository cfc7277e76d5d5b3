"""Replaces several files of a folder together: if anything fails, the old ones are put back.

The folder's other files are left alone.
"""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

_WORK_FOLDER = ".unfinished-export"


@contextlib.contextmanager
def staged(folder: Path, stale: Callable[[Path], Iterable[Path]]) -> Iterator[Path]:
    """An empty draft of `folder`, whose files move there at the end, unless anything fails.

    `stale(draft)` names the files of `folder` that are then to go, besides those replaced.
    """
    made, work = missing_folders(folder), folder / _WORK_FOLDER
    draft, aside = work / "new", work / "old"
    shutil.rmtree(draft, ignore_errors=True)  # That of a process that was killed.
    try:
        draft.mkdir(parents=True)
        yield draft
        _exchange(folder, draft, aside, stale(draft))
        shutil.rmtree(aside, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        remove_empty([work, *made])


def missing_folders(folder: Path) -> list[Path]:
    """The folders that `mkdir(parents=True)` would create, innermost first."""
    return [each for each in (folder, *folder.parents) if not each.exists()]


def remove_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


def _exchange(folder: Path, draft: Path, aside: Path, stale: Iterable[Path]) -> None:
    """Weights leave first and arrive last, so a process that is killed leaves no mix that loads."""
    new = {file.relative_to(draft) for file in draft.rglob("*") if file.is_file()}
    for name in new:
        with (draft / name).open("rb") as file:
            os.fsync(file.fileno())
    old = {*new, *(file.relative_to(folder) for file in stale)}
    with contextlib.ExitStack() as undo:
        for name in sorted(old, key=_is_weights, reverse=True):
            if (folder / name).is_file() or (folder / name).is_symlink():
                _move(folder / name, aside / name, undo)
        for name in sorted(new, key=_is_weights):
            _move(draft / name, folder / name, undo)
        undo.pop_all()


def _move(source: Path, target: Path, undo: contextlib.ExitStack) -> None:
    undo.callback(remove_empty, missing_folders(target.parent))
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)
    undo.callback(target.replace, source)


def _is_weights(name: Path) -> bool:
    return name.suffix == ".safetensors"
