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
        yield (draft := Path(folder, "draft"))
        os.replace(draft, path)


def write_new(path: Path, data: bytes) -> Path:
    """Under that name, or with -2, -3 and so on after it. It never replaces a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(path.parent)
    with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=path.parent) as folder:
        with (draft := Path(folder, "draft")).open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        for number in itertools.count(1):
            with contextlib.suppress(FileExistsError):
                (free := path.with_stem(f"{path.stem}-{number}") if number > 1 else path).touch(exist_ok=False)
                break
        return draft.replace(free)


def write_bytes(path: Path, data: bytes, sync: bool = False) -> None:
    with atomic_write(path) as draft, draft.open("wb") as file:
        file.write(data)
        if sync:
            file.flush()
            os.fsync(file.fileno())
