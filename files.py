"""Writing files so that nobody sees half of one."""

import contextlib
import functools
import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

DRAFT_PREFIX = ".h3-kiln-draft-"
ABANDONED_SECONDS = 600


@functools.cache
def remove_abandoned(folder: Path) -> None:
    """Delete the drafts that killed processes left there. Once for each folder in a process, since it may be large."""
    for draft in folder.glob(f"{DRAFT_PREFIX}*"):
        with contextlib.suppress(OSError):
            if time.time() - draft.stat().st_mtime > ABANDONED_SECONDS:
                shutil.rmtree(draft)


@contextlib.contextmanager
def atomic_write(path: Path, drafts: Path | None = None) -> Iterator[Path]:
    """Yields a file name to write to, which then replaces `path`. `drafts` is a folder on the same disk."""
    remove_abandoned(drafts or path.parent)
    # A folder of its own, because safetensors writes a further temporary file beside the one it is given.
    with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=drafts or path.parent) as folder:
        draft = Path(folder, "draft")
        yield draft
        os.replace(draft, path)


@contextlib.contextmanager
def drafted(folder: Path, data: bytes) -> Iterator[Path]:
    """Yields a hidden file in that folder with the data safely on disk, to be renamed once its name is settled."""
    folder.mkdir(parents=True, exist_ok=True)
    remove_abandoned(folder)
    with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=folder) as hidden:
        draft = Path(hidden, "draft")
        _write(draft, data, sync=True)
        yield draft


def numbered(path: Path) -> Iterator[Path]:
    """That name, then the same with -2, -3 and so on."""
    yield path
    for number in itertools.count(2):
        yield path.with_stem(f"{path.stem}-{number}")


def claim(path: Path) -> bool:
    """Creates an empty file, unless the name is taken."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def write_new(path: Path, data: bytes) -> Path:
    """Under the first free one of its `numbered` names. It never replaces a file."""
    with drafted(path.parent, data) as draft:
        return draft.replace(next(filter(claim, numbered(path))))


def write_bytes(path: Path, data: bytes, sync: bool = False) -> None:
    """Replaces the file. With `sync`, it also survives a power cut."""
    with atomic_write(path) as draft:
        _write(draft, data, sync)


def _write(path: Path, data: bytes, sync: bool) -> None:
    with path.open("wb") as file:
        file.write(data)
        if sync:
            file.flush()
            os.fsync(file.fileno())
